"""The command line's short form of a layout."""

import re

from pydantic import ValidationError

from pydist.core.errors import PydistError, explain
from pydist.core.layouts.engines.megatron import MegatronLayout
from pydist.core.layouts.engines.vllm import VllmLayout
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import ModelSpec

_GRIDS: dict[str, type[Layout]] = {
    "torch": TorchLayout,
    "megatron": MegatronLayout,
    "vllm": VllmLayout,
}


def _value(text: str) -> object:
    if re.fullmatch(r"[0-9]{1,18}", text):
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def layout_from_string(text: str, model: ModelSpec) -> Layout:
    """Parse `megatron:tp=8,pp=2,stages=3/2` or `torch:dp=8,fsdp`."""
    name, _, options = text.partition(":")
    name = name.strip().lower()
    if (kind := _GRIDS.get(name)) is None:
        raise PydistError(f"unknown layout {name!r}; use {', '.join(_GRIDS)}, as in vllm:tp=4,dp=2")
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
    try:
        return kind.model_validate({"model": model, **fields})
    except ValidationError as error:
        raise PydistError(f"{name} layout: {explain(error)}") from error
