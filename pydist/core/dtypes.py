"""Dtypes without torch.

A dtype is held as its name in torch, such as "bfloat16". In an array it is held as a *code*: the
position of that name in `NAMES`.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Protocol, TypeAlias

import numpy as np
from pydantic import BeforeValidator

from pydist.core.errors import PydistError

# name: (bytes per element, name in safetensors)
_DTYPES = {
    "bool": (1, "BOOL"),
    "uint8": (1, "U8"),
    "int8": (1, "I8"),
    "uint16": (2, "U16"),
    "int16": (2, "I16"),
    "uint32": (4, "U32"),
    "int32": (4, "I32"),
    "uint64": (8, "U64"),
    "int64": (8, "I64"),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e5m2": (1, "F8_E5M2"),
    "float8_e4m3fnuz": (1, "F8_E4M3FNUZ"),
    "float8_e5m2fnuz": (1, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": (1, "F8_E8M0"),
    "float16": (2, "F16"),
    "bfloat16": (2, "BF16"),
    "float32": (4, "F32"),
    "float64": (8, "F64"),
    "complex64": (8, "C64"),
    "complex128": (16, None),
}
_SPELLINGS = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
    "double": "float64",
    "fp64": "float64",
    "long": "int64",
}

NAMES = tuple(_DTYPES)
"""The name of each code."""
CODES = {name: code for code, name in enumerate(NAMES)}
"""The code of each name."""
ITEMSIZES = np.array([size for size, _ in _DTYPES.values()], dtype=np.int64)
"""The bytes per element of each code."""
IN_SAFETENSORS = {name: stored for name, (_, stored) in _DTYPES.items() if stored}
"""What a safetensors header calls each dtype that it can store."""
CASTABLE = ("float16", "bfloat16", "float32", "float64")
"""The only dtypes that are cast or blended. fp8 values mean nothing without their scales."""


class _TorchDtype(Protocol):
    """Enough of `torch.dtype` for a type checker to recognise it, with no import of torch."""

    @property
    def is_floating_point(self) -> bool: ...
    @property
    def itemsize(self) -> int: ...
    def to_real(self) -> object: ...


DtypeLike: TypeAlias = str | _TorchDtype


def dtype_name(dtype: object) -> str:
    """The name of a dtype given as "bfloat16", "bf16", "torch.bfloat16" or `torch.bfloat16`."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    name = _SPELLINGS.get(name, name)
    if name not in _DTYPES:
        raise PydistError(f"unknown dtype {dtype!r}; use one of {', '.join(NAMES)}")
    return name


def itemsize(name: str) -> int:
    """The bytes per element of a dtype."""
    return _DTYPES[name][0]


def usual_dtype(tensors: Iterable[tuple[tuple[int, ...], str]]) -> str:
    """The castable dtype that the most elements have, or float32 if no tensor has such a dtype.

    `tensors` gives each tensor's shape and dtype.
    """
    numel_by_dtype = Counter[str]()
    for shape, dtype in tensors:
        if dtype in CASTABLE:
            numel_by_dtype[dtype] += math.prod(shape)
    if not numel_by_dtype:
        return "float32"
    dtype, _ = numel_by_dtype.most_common(1)[0]
    return dtype


def check_cast(tensor: str, src: str, dst: str) -> None:
    """Raise if the tensor of this name cannot go from dtype `src` to dtype `dst`."""
    if src == dst or (src in CASTABLE and dst in CASTABLE):
        return
    involves_fp8 = "float8" in src or "float8" in dst
    reason = "fp8 needs scales and is never a plain cast; " if involves_fp8 else ""
    raise PydistError(
        f"cannot cast {tensor} from {src} to {dst}: {reason}"
        f"only {', '.join(CASTABLE)} are cast to one another"
    )


Dtype: TypeAlias = Annotated[str, BeforeValidator(dtype_name)]
"""A field that accepts any spelling of a dtype, and holds its name."""
