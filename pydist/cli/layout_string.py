"""The command line's short form of a layout."""

import re

from pydantic import ValidationError

from pydist.core.errors import PydistError, explain
from pydist.core.layouts.engines.megatron import MegatronLayout
from pydist.core.layouts.engines.vllm import VllmLayout
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.spec import ModelSpec

_GRIDS: dict[str, type[Layout]] = {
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


def _value(text: str) -> object:
    if re.fullmatch(r"[0-9]{1,18}", text):
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _read_sizes_of_flags(fields: dict[str, object], text: str) -> None:
    """`fsdp=4` and vLLM's `ep=4` are flags whose sizes other options give."""
    if type(size := fields.get("fsdp")) is int and size > 1:
        if fields.setdefault("dp", size) != size:
            raise PydistError(f"in {text!r}, write fsdp with no size: it shards over all of dp")
        fields["fsdp"] = True
    if type(size := fields.get("expert_parallel")) is int and size > 1:
        dp, tp = fields.get("dp", 1), fields.get("tp", 1)
        if not (isinstance(dp, int) and isinstance(tp, int) and dp * tp == size):
            raise PydistError(
                f"in {text!r}, write ep with no size: vLLM spreads experts over dp x tp"
            )
        fields["expert_parallel"] = True


def layout_from_string(text: str, model: ModelSpec) -> Layout:
    """Parse `megatron:tp=8,pp=2,stages=3/2` or `torch:dp=8,fsdp`, and `fp8` on either."""
    name, options = [*re.split(r"\s*[:\s]\s*", text.strip().lower(), maxsplit=1), ""][:2]
    if name in ("fsdp", "fsdp2"):
        name, options = "torch", options if "fsdp" in options else f"{options},fsdp"
    if (kind := _GRIDS.get(name)) is None:
        raise PydistError(f"unknown layout {name!r}; use {', '.join(_GRIDS)}, as in vllm:tp=4,dp=2")
    known = [key for key in kind.model_fields if key not in Layout.model_fields or key == "dtype"]
    known.append("fp8")
    fields: dict[str, object] = {}
    for option in filter(None, re.split(r"[\s,;]+", re.sub(r"\s*([=/])\s*", r"\1", options))):
        key, equals, value = option.partition("=")
        key = key.lstrip("-").replace("-", "_")
        key = key if key in known else _SPELLINGS.get(key, key)
        if key not in known or key in fields:
            fault = "is given twice" if key in fields else f"is not one of {', '.join(known)}"
            raise PydistError(f"in {text!r}, the option {option.partition('=')[0]!r} {fault}")
        if key == "fp8":
            fields[key] = _value(value) if equals else True
        elif key == "stages":
            fields[key] = [_value(count) for count in value.split("/")]
        elif not equals and kind.model_fields[key].annotation not in (bool, bool | None):
            raise PydistError(f"in {text!r}, the option {key!r} needs a value, as in {key}=2")
        else:
            fields[key] = _value(value) if equals else True
    _read_sizes_of_flags(fields, text)
    if not isinstance(is_fp8 := fields.pop("fp8", False), bool):
        raise PydistError(f"in {text!r}, write fp8 with no value")
    try:
        layout = kind.model_validate({"model": model, **fields})
        return layout.quantized(BlockFp8()) if is_fp8 else layout
    except ValidationError as error:
        raise PydistError(f"{name} layout: {explain(error)}") from error
