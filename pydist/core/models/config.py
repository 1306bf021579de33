"""A Hugging Face config as plain JSON values, read without transformers.

A multimodal model's config is a *composite*: it nests a config for each of its *parts*.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from pydist.core.errors import PydistError
from pydist.core.limits import MAX_EXPERTS, MAX_LAYERS
from pydist.core.models.block_fp8 import QUANTIZATION_KEY, scheme_in

_FLOAT_TAG = "__float__"
_DTYPE_KEYS = ("dtype", "torch_dtype")
_COUNT_LIMITS = {r"(^|_)(layers?|blocks|depth)$": MAX_LAYERS, r"(^|_)experts$": MAX_EXPERTS}
"""The limit on the value of each key that matches a pattern."""


class ConfigObject(Protocol):
    """A transformers config."""

    def to_dict(self) -> dict[str, Any]: ...


def plain_config(config: Mapping[str, object] | ConfigObject) -> dict[str, Any]:
    """A config as plain JSON values. One with a quantisation other than block FP8 is refused."""
    if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
        raise PydistError(
            f"a config is a mapping or a transformers config, not {type(config).__name__}; "
            "for a folder or a hub name, use read_model"
        )
    given = dict(config) if isinstance(config, Mapping) else config.to_dict()
    try:
        # What JSON lacks is written as text, and so `torch.bfloat16` becomes "bfloat16".
        text = json.dumps(given, default=lambda value: str(value).removeprefix("torch."))
    except (TypeError, ValueError, RecursionError) as error:
        raise PydistError(f"the config cannot be written as JSON: {error}") from error
    values: dict[str, Any] = json.loads(text)
    scheme_in(values)  # It raises for any other quantisation.
    return values


def _map_nested(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a JSON value, and then to everything within the result."""
    value = change(value)
    if isinstance(value, dict):
        return {key: _map_nested(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_nested(inner, change) for inner in value]
    return value


def in_strict_json(config: dict[str, Any]) -> Any:
    """The config with infinity and NaN, which JSON lacks, as the tagged objects of transformers."""

    def tag(value: Any) -> Any:
        is_special = isinstance(value, float) and not math.isfinite(value)
        return {_FLOAT_TAG: json.dumps(value)} if is_special else value

    return _map_nested(config, tag)


def with_real_floats(config: dict[str, Any]) -> Any:
    """Undo `in_strict_json`."""

    def untag(value: Any) -> Any:
        is_tagged = isinstance(value, dict) and list(value) == [_FLOAT_TAG]
        return float(value[_FLOAT_TAG]) if is_tagged else value

    return _map_nested(config, untag)


def language_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config of a multimodal model's language model, or else the config itself."""
    for key in ("text_config", "llm_config", "language_config", "thinker_config"):
        if isinstance(config.get(key), Mapping):
            return language_part(config[key])
    return config


def stated_dtype(config: Mapping[str, Any]) -> str | None:
    """The dtype that a config gives its model, if any.

    A composite may leave that to its language part, or else to its parts if they all agree.
    """
    for part in (config, language_part(config)):
        for key in _DTYPE_KEYS:
            if part.get(key):
                return str(part[key])
    dtypes = set()
    for key, part in config.items():
        if isinstance(part, Mapping) and key != QUANTIZATION_KEY:
            dtypes.add(stated_dtype(part))
    dtypes.discard(None)
    return dtypes.pop() if len(dtypes) == 1 else None


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The config with `dtype` at its top, and in place of every dtype that its parts state."""

    def replace_stated(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return value | {key: dtype for key in _DTYPE_KEYS if value.get(key)}

    top_keys = [key for key in _DTYPE_KEYS if key in config] or ["dtype"]
    return {**_map_nested(config, replace_stated), **dict.fromkeys(top_keys, dtype)}


def check_sizes(config: Mapping[str, Any]) -> None:
    """Refuse counts of layers or experts that would keep a model's constructor busy for ever."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            check_sizes(value)
        for pattern, limit in _COUNT_LIMITS.items():
            if isinstance(value, int) and value > limit and re.search(pattern, key):
                raise PydistError(f"the config's {key} is {value}, over the limit of {limit}")
