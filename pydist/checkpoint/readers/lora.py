"""Finds the LoRA in a trainer's checkpoint of a peft model, whose names are the live module's.

Such a checkpoint has each adapted weight under `base_layer`, with its two factors beside it. Their
scale is in a small file: peft's own config, or the few settings that verl writes.
"""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pydist.checkpoint.formats.file_names import ADAPTER_CONFIG
from pydist.checkpoint.readers.chunks import ChunkedTensor
from pydist.checkpoint.readers.huggingface import read_json
from pydist.checkpoint.readers.nearby import is_within_run
from pydist.checkpoint.readers.trees import ChunkedTensors
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError, abbreviate
from pydist.core.models.adapter import ADAPTER_PREFIX
from pydist.core.models.names import unwrapped

VERL_SETTINGS = "lora_train_meta.json"
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.(?!weight$)([^.]+))?(?:\.weight)?")
"""The groups are the module, whether it is an embedding, the factor and the adapter's name."""
_TRAINED_COPY = re.compile(r"(.+)\.modules_to_save\.[^.]+\.(.+)")
_WAY_OUT = "resume it into the peft model with load_state, and save_state then writes it merged"


def has_lora(names: Collection[str]) -> bool:
    """Whether some tensors' names include those of a LoRA's factors."""
    return any(".lora_" in name and _FACTOR.fullmatch(name) for name in names)


def has_only_lora(names: Collection[str]) -> bool:
    """Whether they are a LoRA's without the weights that it changes."""
    return has_lora(names) and not any(".base_layer." in name for name in names)


def with_adapters_name(tensors: ChunkedTensors) -> ChunkedTensors:
    """The tensors by a live peft model's names. peft's own files leave the adapter's name out."""
    unnamed = re.compile(r"(\.lora_(?:embedding_)?[AB])(\.weight|)$")
    return {unnamed.sub(r"\1.default\2", name): tensor for name, tensor in tensors.items()}


def lora_settings(folder: StoredPath) -> dict[str, Any] | None:
    """The adapter's settings, by peft's names, if the checkpoint has them."""
    files = [folder / ADAPTER_CONFIG, folder / "lora_adapter" / ADAPTER_CONFIG]
    files += [folder / VERL_SETTINGS, folder.parent / VERL_SETTINGS]
    if is_within_run(folder):
        files.append(folder.parent / ADAPTER_CONFIG)
    return next((read_json(file) for file in files if file.is_file()), None)


class LowRankChange(NamedTuple):
    """What a LoRA adds to one weight: `scale * b @ a`, or the transpose of that."""

    a: ChunkedTensor
    b: ChunkedTensor
    scale: float
    is_transposed: bool


class SplitModel(NamedTuple):
    """A peft model's tensors, by the names that they have without peft."""

    weights: dict[str, ChunkedTensor]
    changes: dict[str, LowRankChange]


def _setting_for(module: str, settings: Mapping[str, Any], key: str, patterns: str) -> Any:
    """A module's rank or alpha. As in peft, the first pattern that fits its name's end counts."""
    for pattern, value in (settings.get(patterns) or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", module):
            return value
    return settings.get(key)


def _scale_of(module: str, rank: int, settings: Mapping[str, Any]) -> float:
    stated_rank = _setting_for(module, settings, "r", "rank_pattern")
    alpha = _setting_for(module, settings, "lora_alpha", "alpha_pattern")
    if stated_rank != rank:
        raise PydistError(
            f"{module}'s LoRA has rank {rank}, and its settings say {stated_rank!r:.40}; put the "
            f"run's own {ADAPTER_CONFIG} in the folder"
        )
    if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
        raise PydistError(f"its LoRA's lora_alpha is {alpha!r:.40}, and must be a positive number")
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def split_lora(
    tensors: ChunkedTensors, settings: Mapping[str, Any], *, has_transposed_layers: bool
) -> SplitModel:
    """Tell a peft model's weights from its factors. Only a plain LoRA is taken."""
    weights, trained_copies = {}, {}
    factors: dict[str, dict[str, ChunkedTensor]] = {}
    embeddings, adapters, unknown = set(), set(), []
    for saved_name, tensor in tensors.items():
        name = unwrapped(saved_name).replace(ADAPTER_PREFIX, "", 1)
        factor = _FACTOR.fullmatch(name)
        trained_copy = _TRAINED_COPY.fullmatch(name)
        if factor:
            module, is_embedding, letter, adapter = factor.groups()
            factors.setdefault(module, {})[letter] = tensor
            adapters.add(adapter)
            if is_embedding:
                embeddings.add(module)
        elif trained_copy:
            trained_copies[".".join(trained_copy.groups())] = tensor
        elif ".lora_" in name or ".token_adapter." in name:
            unknown.append(name)
        else:
            weights[re.sub(r"\.(base_layer|original_module)\.", ".", name)] = tensor
    if len(adapters) > 1:
        raise PydistError(
            f"it has the adapters {abbreviate(sorted(map(str, adapters)))}; {_WAY_OUT}"
        )

    weights |= trained_copies
    changes = {}
    for module, pair in factors.items():
        name = f"{module}.weight"
        is_transposed = module in embeddings or has_transposed_layers
        if not _fit_together(weights.get(name), pair, is_transposed=is_transposed):
            unknown.append(f"{module}.lora_A")
            continue
        scale = _scale_of(module, pair["A"].shape[0], settings)
        # A tied weight may be the very same tensor under another name, where it does not change.
        weights[name] = ChunkedTensor(*weights[name])
        changes[name] = LowRankChange(pair["A"], pair["B"], scale, is_transposed)
    if unknown:
        raise PydistError(
            f"{abbreviate(unknown, 3)} is no plain LoRA of one matrix, which is all that pydist "
            f"merges from files; {_WAY_OUT}"
        )
    return SplitModel(weights, changes)


def _fit_together(
    weight: ChunkedTensor | None, pair: Mapping[str, ChunkedTensor], *, is_transposed: bool
) -> bool:
    if weight is None or len(pair) < 2 or any(len(item.shape) != 2 for item in pair.values()):
        return False
    (rank, columns), (rows, other_rank) = pair["A"].shape, pair["B"].shape
    shape = (columns, rows) if is_transposed else (rows, columns)
    return 0 < rank == other_rank and weight.shape == shape and all(shape)
