"""Layouts from text: the JSON that `to_json` writes, and the command line's short form."""

import json
import re

from pydantic import ValidationError

from pydist.core.errors import PydistError
from pydist.core.layouts.engines.megatron import MegatronLayout
from pydist.core.layouts.engines.vllm import VllmLayout
from pydist.core.layouts.kinds.explicit import ExplicitLayout
from pydist.core.layouts.kinds.live import LiveLayout
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.layout import JSON_VERSION, Layout
from pydist.core.models.spec import ModelSpec

_GRIDS = (TorchLayout, MegatronLayout, VllmLayout)


def json_object(text: str | bytes, what: str) -> dict[str, object]:
    """Parse a JSON object, with or without a byte-order mark."""
    try:
        value = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise PydistError(f"{what} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise PydistError(f"{what} must hold a JSON object, not a {type(value).__name__}")
    return value


def explain(error: ValidationError) -> str:
    """The first complaint, on one line."""
    first = error.errors()[0]
    where, reason = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
    return f"{where}: {reason}" if where else reason


def _build(kind: type[Layout], fields: dict[str, object]) -> Layout:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise PydistError(f"{kind._kind} layout: {explain(error)}") from error


def layout_from_json(text: str | bytes) -> Layout:
    fields = json_object(text, "the layout")
    version, name = fields.pop("version", None), fields.pop("kind", None)
    if version != JSON_VERSION:
        raise PydistError(
            f"the layout's format version is {version!r}, and this pydist reads {JSON_VERSION}"
        )
    for kind in (*_GRIDS, ExplicitLayout, LiveLayout):
        if kind._kind == name:
            return _build(kind, fields)
    raise PydistError(f"unknown kind of layout {name!r}")


def _value(text: str) -> object:
    if re.fullmatch(r"[0-9]{1,18}", text):
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def layout_from_string(text: str, model: ModelSpec) -> Layout:
    """Parse `megatron:tp=8,pp=2,stages=3/2` or `torch:dp=8,fsdp`."""
    name, _, options = text.partition(":")
    kinds = {kind._kind: kind for kind in _GRIDS}
    if (kind := kinds.get(name.strip().lower())) is None:
        raise PydistError(f"unknown layout {name!r}; use {', '.join(kinds)}, as in vllm:tp=4,dp=2")
    known = [key for key in kind.model_fields if key not in Layout.model_fields or key == "dtype"]
    fields: dict[str, object] = {}
    for option in filter(str.strip, options.split(",")):
        key, equals, value = (word.strip() for word in option.partition("="))
        if key not in known or key in fields:
            fault = "is given twice" if key in fields else f"is not one of {', '.join(known)}"
            raise PydistError(f"in {text!r}, the option {key!r} {fault}")
        if key == "stages":
            fields[key] = [_value(count) for count in value.split("/")]
        else:
            fields[key] = _value(value) if equals else True
    return _build(kind, {"model": model, **fields})
