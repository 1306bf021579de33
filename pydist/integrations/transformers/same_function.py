"""Refuses two configs that compute different functions, once transformers has completed them.

A config.json may leave a setting to its default, or use an older spelling of it. Only the
architecture's config class knows which, so each config passes through its class before
`core/models/function.py` compares them. Without transformers they are compared as they are.
"""

import copy
import dataclasses
import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from pydist.core.models.config import ConfigObject, check_sizes, with_real_floats
from pydist.core.models.function import allowed_names, differences, refusal, shapes_the_output

_OFF_UNLESS_STATED = {
    "sliding_window": None,
    "is_causal": True,
    "logit_scale": 1.0,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}
"""Settings that engines honour even in an architecture whose config class does not list them."""


def check_same_function(
    ours: Mapping[str, Any] | ConfigObject | str | None,
    theirs: Mapping[str, Any] | ConfigObject | str | None,
    *,
    sides: tuple[str, str],
    allow_different: str | Iterable[str] = (),
    max_length: int | None = None,
) -> None:
    """Refuse two configs that differ in a setting which changes the model's output.

    Args:
        ours: A config, as a mapping, a transformers config or JSON text. If either config is None
            or empty, there is nothing to compare.
        theirs: The other config.
        sides: What to call the two configs' owners, such as ("the trainer", "the engine").
        allow_different: The names of settings whose difference is meant.
        max_length: The longest sequence that will be run, if known.

    Raises:
        PydistError: It names each setting that differs, with both values.
    """
    allowed = allowed_names(allow_different)
    if not ours or not theirs:
        return
    our_text, their_text = config_text(ours), config_text(theirs)
    if our_text == their_text:
        # The usual case needs no import of transformers.
        return
    different = differences(
        _completed(our_text), _completed(their_text), allow_different=allowed, max_length=max_length
    )
    if different:
        raise refusal(different, sides)


def completed_config(config: Mapping[str, Any] | ConfigObject | str) -> dict[str, Any]:
    """The entries that a model reads from a config, with its class's defaults and spellings."""
    return copy.deepcopy(_completed(config_text(config)))


def config_text(config: Mapping[str, Any] | ConfigObject | str) -> str:
    """A config as JSON text. A value that JSON lacks, such as a dtype, becomes its name."""
    if isinstance(config, str):
        return config
    values = dict(config) if isinstance(config, Mapping) else config.to_dict()
    return json.dumps(values, default=_as_json)


def _as_json(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        return value.to_dict()
    return str(value).removeprefix("torch.")


@lru_cache(maxsize=16)
def _completed(text: str) -> dict[str, Any]:
    """A config with its class's defaults and spellings. Code that it points to is never run."""
    values: dict[str, Any] = with_real_floats(json.loads(text))
    check_sizes(values)
    try:
        import transformers
    except ImportError:
        return values

    model_type = str(values.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        # An engine may have its own name for such an architecture, so the name proves nothing.
        return values | {"model_type": None}
    try:
        # The class changes what it is given, so it gets a copy.
        config = transformers.CONFIG_MAPPING[model_type].from_dict(with_real_floats(values))
        return _read_entries(config)
    except Exception:  # A class may raise anything at a config that an engine has rewritten.
        return values


def _read_entries(config: Any) -> dict[str, Any]:
    """The entries of a transformers config, less those that no model reads, such as notes."""
    declared = {"model_type"}
    if dataclasses.is_dataclass(config):
        declared |= {field.name for field in dataclasses.fields(config)}
    else:
        declared |= set(type(config)().to_dict())

    entries: dict[str, Any] = dict(_OFF_UNLESS_STATED)
    for key, value in config.to_dict().items():
        attribute = vars(config).get(key)
        is_sub_config = hasattr(attribute, "to_dict") and hasattr(attribute, "model_type")
        if is_sub_config:
            entries[key] = _read_entries(attribute)
        elif key in declared or key == "per_layer_config" or shapes_the_output(key):
            entries[key] = value
    return entries
