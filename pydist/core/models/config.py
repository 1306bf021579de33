"""A Hugging Face config as plain JSON values."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from pydist.core.errors import PydistError
from pydist.core.limits import MAX_EXPERTS, MAX_LAYERS
from pydist.core.models.block_fp8 import CONFIG_KEY, scheme_in

_FLOAT_TAG = "__float__"
_DTYPE_KEYS = ("dtype", "torch_dtype")


class ConfigObject(Protocol):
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
        text = json.dumps(given, default=lambda value: str(value).removeprefix("torch."))
    except (TypeError, ValueError, RecursionError) as error:
        raise PydistError(f"the config cannot be written as JSON: {error}") from error
    values: dict[str, Any] = json.loads(text)
    scheme_in(values)
    return values


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    value = change(value)
    if isinstance(value, dict):
        return {key: _mapped(inner, change) for key, inner in value.items()}
    return [_mapped(inner, change) for inner in value] if isinstance(value, list) else value


def in_strict_json(config: dict[str, Any]) -> Any:
    """JSON has no infinity and no NaN. transformers writes them as tagged objects."""

    def tagged(value: Any) -> Any:
        is_special = isinstance(value, float) and not math.isfinite(value)
        return {_FLOAT_TAG: json.dumps(value)} if is_special else value

    return _mapped(config, tagged)


def with_real_floats(config: dict[str, Any]) -> Any:
    def real(value: Any) -> Any:
        is_tagged = isinstance(value, dict) and list(value) == [_FLOAT_TAG]
        return float(value[_FLOAT_TAG]) if is_tagged else value

    return _mapped(config, real)


def language_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config of a multimodal model's language model, or else the config itself."""
    for key in ("text_config", "llm_config", "language_config", "thinker_config"):
        if isinstance(config.get(key), Mapping):
            return language_part(config[key])
    return config


def stated_dtype(config: Mapping[str, Any]) -> str | None:
    """The dtype that a config gives its model, which a composite's may leave to its parts."""
    for part in (config, language_part(config)):
        for key in _DTYPE_KEYS:
            if part.get(key):
                return str(part[key])
    parts = [
        part for key, part in config.items() if isinstance(part, Mapping) and key != CONFIG_KEY
    ]
    dtypes = {stated_dtype(part) for part in parts} - {None}
    return dtypes.pop() if len(dtypes) == 1 else None


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The config with every dtype in it replaced, those of its parts too."""

    def replaced(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return value | {key: dtype for key in _DTYPE_KEYS if value.get(key)}

    keys = [key for key in _DTYPE_KEYS if key in config] or ["dtype"]
    return {**_mapped(config, replaced), **dict.fromkeys(keys, dtype)}


def check_sizes(config: Mapping[str, Any]) -> None:
    """Refuse counts of layers or experts that would keep a constructor busy for ever."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            check_sizes(value)
        for pattern, most in ((r"layers?|blocks|depth", MAX_LAYERS), ("experts", MAX_EXPERTS)):
            if isinstance(value, int) and value > most and re.search(f"(^|_)({pattern})$", key):
                raise PydistError(f"the config's {key} is {value}, over the limit of {most}")
