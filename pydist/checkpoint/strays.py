"""Stored tensors that a model has no place for: which of them a load may pass over.

A stray layer, bias or scale means that the model is not the one that was saved, and would compute
something else. Other strays change nothing that the model computes.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from pydist.checkpoint.formats.checkpoint import without_quantization
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.kinds.unsharded import worth_naming
from pydist.core.models.config import language_part
from pydist.core.models.names import SkipPatterns, unwrapped
from pydist.core.models.spec import ModelSpec
from pydist.integrations.transformers.compat import TRANSFORMERS
from pydist.integrations.transformers.config import module_for
from pydist.weights.binding.binding import Weights
from pydist.weights.binding.modules import class_of, pretrained_in

_NOT_WEIGHTS = re.compile(r"(\.(cos|sin)_cached|\.(q|k|v|kv|prob|input)_scale|_extra_state)$")
"""Caches, the scales with which an engine may quantise activations, and a kernel's own state."""
_PRETRAINING_HEADS = r"(^|\.)(pooler\.dense|cls\.seq_relationship)\."
"""BERT and its kin are published with these, under the name of a class that has neither."""
_PREDICTION_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def _is_prediction_layer(name: str, config: Mapping[str, Any]) -> bool:
    """Whether a tensor is in a layer for multi-token prediction.

    Such layers only make drafts, which the model itself then verifies.
    """
    if any(re.fullmatch(r"mtp(_\w+)?", step) for step in name.split(".")):
        return True
    # DeepSeek's and GLM's are numbered on from the model's own layers.
    number = re.search(r"(?:^|\.)layers\.(\d+)\.", name)
    layers = config.get("num_hidden_layers")
    if number is None or not isinstance(layers, int):
        return False
    counts = [config[key] for key in _PREDICTION_COUNTS if isinstance(config.get(key), int)]
    return layers <= int(number[1]) < layers + max(counts, default=0)


def meaningful_strays(
    names: Collection[str], config: Mapping[str, Any] | None, skip: Sequence[str]
) -> list[str]:
    """The strays that may be a part of the saved model's function, less those in `skip`."""
    language_config = language_part(config or {})
    skipped = SkipPatterns(skip)
    strays = []
    for name in worth_naming(names):
        if skipped.matches(name) or _NOT_WEIGHTS.search(name):
            continue
        if not _is_prediction_layer(name, language_config):
            strays.append(name)
    return strays


def _part_of(name: str) -> tuple[str, ...]:
    """The large module that a tensor is in, such as ("model", "layers") or ("lm_head",)."""
    modules = unwrapped(name).split(".")[:-1]
    return tuple(takewhile(lambda step: not step.isdecimal(), modules[:2]))


def _transformers_module(model: ModelSpec, into: Weights | None) -> Any:
    """The transformers model that is loaded into, or else an empty one of the model's config."""
    module = pretrained_in(into)
    if module is not None:
        return module
    config = without_quantization(json.loads(model.config_json or "{}"))
    if config.get("model_type"):
        with suppress(PydistError):  # transformers may be absent, or not know the architecture.
            return module_for(config)
    return None


def _not_ignored_by(module: Any, strays: Iterable[str]) -> list[str]:
    """The strays that a transformers model's class does not expect to find in its checkpoints."""
    own_patterns = TRANSFORMERS.read(module, "_keys_to_ignore_on_load_unexpected") or ()
    patterns = (*own_patterns, _PRETRAINING_HEADS)
    unexpected = []
    for name in strays:
        if not any(re.search(pattern, name) for pattern in patterns):
            unexpected.append(name)
    return unexpected


def refuse_strays(
    stored: Collection[str],
    used: Collection[str],
    config: Mapping[str, Any] | None,
    model: ModelSpec,
    into: Weights | None,
    skip: Sequence[str],
) -> None:
    """Refuse a load that would leave out a part of the saved model.

    Args:
        stored: The names of the checkpoint's tensors.
        used: Those of them that the load reads.
        config: The checkpoint's config.
        model: The model that is loaded.
        into: The module or mapping that is loaded into, if any.
        skip: Patterns of the stored tensors that the user means to leave out.
    """
    strays = meaningful_strays(set(stored).difference(used), config, skip)
    module = _transformers_module(model, into) if strays else None
    if module is not None:
        strays = _not_ignored_by(module, strays)

        # Whoever asks for a base model, or for another class than was saved, means to do without
        # the heads and towers that it lacks.
        saved_classes = (config or {}).get("architectures") or ()
        is_other_class = bool(saved_classes) and class_of(module).__name__ not in saved_classes
        if is_other_class or module.base_model is module:
            own_parts = {_part_of(name) for name in (*used, *model.shapes, *model.tied)}
            strays = [name for name in strays if _part_of(name) in own_parts]

    if strays:
        raise PydistError(
            f"it holds {abbreviate(strays)}, which the model has no place for, so the model is "
            "not the one that was saved; if leaving them out is meant, name them with skip=, as "
            "in "
            f"skip={strays[0]!r}"
        )
