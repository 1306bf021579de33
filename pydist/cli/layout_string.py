"""The command line's short form of a layout, such as `megatron:tp=8,pp=2`.

It is a kind of layout, and then options that are that layout's fields. People type it, so case,
spaces and vLLM's own spellings are accepted.
"""

import re

from pydantic import ValidationError

from pydist.core.errors import PydistError, explain
from pydist.core.layouts.engines.megatron import MegatronLayout
from pydist.core.layouts.engines.vllm import VllmLayout
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.spec import ModelSpec

_LAYOUT_TYPES: dict[str, type[Layout]] = {
    "torch": TorchLayout,
    "megatron": MegatronLayout,
    "vllm": VllmLayout,
}
_SPELLINGS = {
    "ep": "expert_parallel",
    "enable_expert_parallel": "expert_parallel",
    "expert_parallel": "ep",
    "data_parallel_size": "dp",
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
}
"""What an option is taken to mean where the layout has no field of that name."""


def layout_from_string(text: str, model: ModelSpec) -> Layout:
    """Parse `megatron:tp=8,pp=2,stages=3/2` or `torch:dp=8,fsdp`, and `fp8` on either."""
    name, options = _split_name(text)
    if name not in _LAYOUT_TYPES:
        names = ", ".join(_LAYOUT_TYPES)
        raise PydistError(f"unknown layout {name!r}; use {names}, as in vllm:tp=4,dp=2")
    layout_type = _LAYOUT_TYPES[name]

    fields = _parse_options(options, layout_type, text)
    _turn_sizes_into_flags(fields, text)
    is_fp8 = fields.pop("fp8", False)
    if not isinstance(is_fp8, bool):
        raise PydistError(f"in {text!r}, write fp8 with no value")
    try:
        layout = layout_type.model_validate({"model": model, **fields})
        return layout.quantized(BlockFp8()) if is_fp8 else layout
    except ValidationError as error:
        raise PydistError(f"{name} layout: {explain(error)}") from error


def _split_name(text: str) -> tuple[str, str]:
    """The layout's name and its options, which a colon or a space divides."""
    name, *rest = re.split(r"\s*[:\s]\s*", text.strip().lower(), maxsplit=1)
    options = rest[0] if rest else ""
    if name not in ("fsdp", "fsdp2"):
        return name, options
    if "fsdp" not in options:
        options += ",fsdp"
    return "torch", options


def _parse_options(options: str, layout_type: type[Layout], text: str) -> dict[str, object]:
    """The fields that the options give. `text` is the whole string, for errors to quote."""
    # Of the fields that all layouts have, only the dtype is the user's to give here.
    known = [
        key for key in layout_type.model_fields if key not in Layout.model_fields or key == "dtype"
    ]
    known.append("fp8")

    # Spaces divide options, except around "=" and "/".
    options = re.sub(r"\s*([=/])\s*", r"\1", options)
    fields: dict[str, object] = {}
    for option in filter(None, re.split(r"[\s,;]+", options)):
        typed_key, equals, value = option.partition("=")
        key = typed_key.lstrip("-").replace("-", "_")
        if key not in known:
            key = _SPELLINGS.get(key, key)
        if key in fields:
            raise PydistError(f"in {text!r}, the option {typed_key!r} is given twice")
        if key not in known:
            raise PydistError(
                f"in {text!r}, the option {typed_key!r} is not one of {', '.join(known)}"
            )

        if key == "stages":
            fields[key] = [_parse_value(count) for count in value.split("/")]
        elif equals:
            fields[key] = _parse_value(value)
        elif key == "fp8" or layout_type.model_fields[key].annotation in (bool, bool | None):
            fields[key] = True
        else:
            raise PydistError(f"in {text!r}, the option {key!r} needs a value, as in {key}=2")
    return fields


def _parse_value(text: str) -> object:
    """A whole number, a truth value, or else the text itself."""
    if re.fullmatch(r"[0-9]{1,18}", text):
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _turn_sizes_into_flags(fields: dict[str, object], text: str) -> None:
    """Accept `fsdp=4` and vLLM's `ep=4`. Both are flags, whose sizes other options give."""
    fsdp_size = fields.get("fsdp")
    if type(fsdp_size) is int and fsdp_size > 1:
        if fields.setdefault("dp", fsdp_size) != fsdp_size:
            raise PydistError(f"in {text!r}, write fsdp with no size: it shards over all of dp")
        fields["fsdp"] = True

    ep_size = fields.get("expert_parallel")
    if type(ep_size) is int and ep_size > 1:
        dp = fields.get("dp", 1)
        tp = fields.get("tp", 1)
        if not (isinstance(dp, int) and isinstance(tp, int) and dp * tp == ep_size):
            raise PydistError(
                f"in {text!r}, write ep with no size: vLLM spreads experts over dp x tp"
            )
        fields["expert_parallel"] = True
