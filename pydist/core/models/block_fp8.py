"""The one quantisation that pydist knows, and how a Hugging Face config spells it."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from pydist.core.errors import PydistError, explain
from pydist.core.geometry.partition import ceil_div
from pydist.core.values import Frozen, Row, Whole

QUANTIZATION_KEY = "quantization_config"
"""The key under which a config states its quantisation."""
CODE_DTYPE = "float8_e4m3fn"
"""The dtype of a quantised tensor."""
SCALE_SUFFIX = "_scale_inv"
"""A tensor's scales have its name, with this added."""

_FORMAT = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
"""The entries of a `quantization_config` that mean block FP8."""
_E4M3 = re.compile(r"(torch\.)?((float|fp|f)8[_-]?)?e4m3(fn)?")
"""The ways in which configs spell that format. "fnuz" and "e5m2" are other formats."""


def _one_or_many(patterns: object) -> object:
    return (patterns,) if isinstance(patterns, str) else patterns


_BlockSide = Annotated[Whole, Field(ge=1, le=1 << 16)]
_Patterns = Annotated[Row[str], BeforeValidator(_one_or_many)]


class BlockFp8(Frozen):
    """Weights as float8_e4m3fn codes, with a float32 scale for each block of the whole tensor.

    In float32, for a block whose largest magnitude is m: `scale = max(m, 1e-12) / 448`, and
    `code = cast(clamp(x * (1 / scale), -448, 448))`.

    Args:
        block: The rows and columns of a block.
        only: Patterns of the weights to quantise. By default a family's linear layers.
        skip: Patterns of weights that keep their dtype.
        power_of_two: Round each scale up to a power of two, as DeepGEMM wants on newer GPUs.

    Raises:
        pydantic.ValidationError: `block` is not two positive numbers.

    Example:
        >>> pydist.BlockFp8(skip=["*.o_proj.weight"]).block
        (128, 128)
    """

    block: tuple[_BlockSide, _BlockSide] = (128, 128)
    only: _Patterns | None = None
    skip: _Patterns = ()
    power_of_two: bool = False


def scheme_in(config: Mapping[str, Any]) -> BlockFp8 | None:
    """The quantisation that a config states, if any. It raises for all but block FP8."""
    stated = config.get(QUANTIZATION_KEY)
    if not stated:
        return None
    entries = stated if isinstance(stated, Mapping) else {}
    mismatch = _first_mismatch(entries)
    if mismatch:
        raise PydistError(
            f"the config's {QUANTIZATION_KEY} has {mismatch}, and of quantised "
            "weights pydist moves only block FP8; use the unquantised checkpoint"
        )
    power_of_two = _normalized(entries.get("scale_fmt")) == "ue8m0"
    try:
        return BlockFp8(block=entries["weight_block_size"], power_of_two=power_of_two)
    except ValidationError as error:
        raise PydistError(f"the config's weight_block_size is bad: {explain(error)}") from None


def _normalized(word: object) -> str:
    return str(word).strip().lower()


def _first_mismatch(entries: Mapping[str, Any]) -> str | None:
    """What shows that a `quantization_config` is not block FP8, in words, or None if it is."""
    for key, expected in _FORMAT.items():
        value = entries.get(key)
        if not value and key != "quant_method":  # Only the method must be stated.
            continue
        is_same = _E4M3.fullmatch(_normalized(value)) if key == "fmt" else None
        if not is_same and _normalized(value) != expected:
            return f"{key} {_normalized(value)!r:.40}"
    for key in ("store_dtype", "expert_dtype"):
        if entries.get(key):
            return f"{key} {entries[key]!r:.40}"
    if not entries.get("weight_block_size"):
        return "no weight_block_size"
    return None


def quantization_config(scheme: BlockFp8, plain_modules: Sequence[str]) -> dict[str, object]:
    """A scheme as transformers and vLLM read it. `plain_modules` are those that it leaves out."""
    entries: dict[str, object] = {
        **_FORMAT,
        "weight_block_size": list(scheme.block),
        "modules_to_not_convert": list(plain_modules),
    }
    if scheme.power_of_two:
        entries["scale_fmt"] = "ue8m0"
    return entries


def scales_shape(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    """The shape of a tensor's scales. Blocks tile its last two dims, and may be cut at the edge."""
    blocks = [ceil_div(size, side) for size, side in zip(shape[-2:], block, strict=True)]
    return (*shape[:-2], *blocks)
