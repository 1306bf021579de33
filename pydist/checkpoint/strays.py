"""Stored tensors that a model has no place for: which of them a load may pass over.

A stray layer, bias or scale means that the model is not the one that was saved, and would compute
something else. Other strays change nothing that the model computes.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from pydist.core.errors import PydistError, some
from pydist.core.layouts.kinds.unsharded import worth_naming
from pydist.core.models.block_fp8 import CONFIG_KEY
from pydist.core.models.config import language_part
from pydist.core.models.skipping import Skip
from pydist.core.models.spec import ModelSpec
from pydist.core.models.wrappers import unwrapped
from pydist.integrations.transformers.config import module_for
from pydist.weights.binding.binding import Weights
from pydist.weights.binding.modules import class_of, pretrained_in

_NOT_WEIGHTS = re.compile(r"(\.(cos|sin)_cached|\.(q|k|v|kv|prob|input)_scale|_extra_state)$")
"""Caches, the scales with which an engine may quantise activations, and a kernel's own state."""
_PRETRAINING_HEADS = r"(^|\.)(pooler\.dense|cls\.seq_relationship)\."
"""BERT and its kin are published with these, under the name of a class that has neither."""
_PREDICTION_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def _is_prediction_layer(name: str, config: Mapping[str, Any]) -> bool:
    """Layers for multi-token prediction only make drafts, which the model itself then verifies."""
    if any(re.fullmatch(r"mtp(_\w+)?", step) for step in name.split(".")):
        return True
    # DeepSeek's and GLM's are numbered on from the model's own layers.
    number = re.search(r"(?:^|\.)layers\.(\d+)\.", name)
    layers = config.get("num_hidden_layers")
    if number is None or not isinstance(layers, int):
        return False
    counts = [config[key] for key in _PREDICTION_COUNTS if isinstance(config.get(key), int)]
    return layers <= int(number[1]) < layers + max(counts, default=0)


def meaningful(
    names: Collection[str], config: Mapping[str, Any] | None, skip: Sequence[str]
) -> list[str]:
    """The strays that may be a part of the saved model's function, less those in `skip`."""
    language, skipped = language_part(config or {}), Skip(skip)
    return [
        name
        for name in worth_naming(names)
        if not skipped.matches(name)
        if not _NOT_WEIGHTS.search(name) and not _is_prediction_layer(name, language)
    ]


def _part_of(name: str) -> tuple[str, ...]:
    """The large module that a tensor is in, such as ("model", "layers") or ("lm_head",)."""
    modules = unwrapped(name).split(".")[:-1]
    return tuple(takewhile(lambda step: not step.isdecimal(), modules[:2]))


def _transformers_module(model: ModelSpec, into: Weights | None) -> Any:
    if (module := pretrained_in(into)) is not None:
        return module
    config = json.loads(model.config_json or "{}")
    config.pop(CONFIG_KEY, None)
    if config.get("model_type"):
        with suppress(PydistError):  # transformers may be absent, or not know the architecture.
            return module_for(config)
    return None


def refuse_strays(
    stored: Collection[str],
    used: Collection[str],
    config: Mapping[str, Any] | None,
    model: ModelSpec,
    into: Weights | None,
    skip: Sequence[str],
) -> None:
    """Refuse a load that would leave out a part of the saved model, whose config is `config`."""
    strays = meaningful(set(stored).difference(used), config, skip)
    module = _transformers_module(model, into) if strays else None
    if module is not None:
        ignored = module._keys_to_ignore_on_load_unexpected or ()
        ignored = (*ignored, _PRETRAINING_HEADS)
        strays = [name for name in strays if not any(re.search(x, name) for x in ignored)]

        # Whoever asks for a base model, or for another class than was saved, means to do without
        # the heads and towers that it lacks.
        saved_classes = (config or {}).get("architectures") or ()
        is_other_class = bool(saved_classes) and class_of(module).__name__ not in saved_classes
        if is_other_class or module.base_model is module:
            own_parts = {_part_of(name) for name in (*used, *model.shapes, *model.tied)}
            strays = [name for name in strays if _part_of(name) in own_parts]

    if strays:
        raise PydistError(
            f"it holds {some(strays)}, which the model has no place for, so the model is not the "
            f"one that was saved; if leaving them out is meant, name them with skip=, as in "
            f"skip={strays[0]!r}"
        )
