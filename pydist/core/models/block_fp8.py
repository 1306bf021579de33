"""The one quantisation that pydist knows, and how a Hugging Face config spells it."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from pydist.core.errors import PydistError, explain
from pydist.core.values import Frozen, Row, Whole

CONFIG_KEY = "quantization_config"
CODE = "float8_e4m3fn"
SCALE = "_scale_inv"
"""What follows a quantised tensor's name in that of its scales."""

_Side = Annotated[Whole, Field(ge=1, le=1 << 16)]
_Patterns = Annotated[Row[str], BeforeValidator(lambda x: (x,) if isinstance(x, str) else x)]


class BlockFp8(Frozen):
    """Weights as float8_e4m3fn codes, with a float32 scale for each block of the whole tensor.

    In float32, for a block whose largest magnitude is m: `scale = max(m, 1e-12) / 448`, and
    `code = cast(clamp(x * (1 / scale), -448, 448))`.

    Args:
        block: Rows and columns.
        only: Patterns of the weights to quantise. By default a family's linear layers.
        skip: Patterns of weights that keep their dtype.
        power_of_two: Round each scale up to one, as DeepGEMM wants on newer GPUs.

    Raises:
        pydantic.ValidationError: `block` is not two positive numbers.

    Example:
        >>> pydist.BlockFp8(skip=["*.o_proj.weight"]).block
        (128, 128)
    """

    block: tuple[_Side, _Side] = (128, 128)
    only: _Patterns | None = None
    skip: _Patterns = ()
    power_of_two: bool = False


def scheme_in(config: Mapping[str, Any]) -> BlockFp8 | None:
    """Any other quantisation is refused by name."""
    if not (given := config.get(CONFIG_KEY)):
        return None
    found = given if isinstance(given, Mapping) else {}
    usual = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    words = {key: str(found.get(key) or default).strip().lower() for key, default in usual.items()}
    words["quant_method"] = str(found.get("quant_method")).strip().lower()
    odd = [f"{key} {words[key]!r:.40}" for key in usual if words[key] != usual[key]]
    odd += [
        f"{key} {found[key]!r:.40}" for key in ("store_dtype", "expert_dtype") if found.get(key)
    ]
    if odd or not found.get("weight_block_size"):
        raise PydistError(
            f"the config's {CONFIG_KEY} has {[*odd, 'no weight_block_size'][0]}, and of quantised "
            "weights pydist moves only block FP8; use the unquantised checkpoint"
        )
    try:
        is_rounded = str(found.get("scale_fmt")).strip().lower() == "ue8m0"
        return BlockFp8(block=found["weight_block_size"], power_of_two=is_rounded)
    except ValidationError as error:
        raise PydistError(f"the config's weight_block_size is bad: {explain(error)}") from None


def stated(scheme: BlockFp8, plain_modules: Sequence[str]) -> dict[str, object]:
    """A `quantization_config` that transformers and vLLM read."""
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(scheme.block),
        "modules_to_not_convert": list(plain_modules),
    } | ({"scale_fmt": "ue8m0"} if scheme.power_of_two else {})


def grid_shape(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    """That of a tensor's scales. Blocks lie in its last two dims, and the last may be ragged."""
    return (*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=True)))
