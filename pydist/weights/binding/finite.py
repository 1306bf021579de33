"""Finds weights that have a NaN or an infinity, in one pass over their bytes."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pydist import _native
from pydist.copy.launchers import FORMATS
from pydist.copy.memory import CPU, as_array
from pydist.core.dtypes import dtype_name
from pydist.core.errors import some

_CHECKED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FLOAT16_OVERFLOW = 65520.0
"""The least magnitude that rounds to an infinity in float16."""


def _largest_on_cpu(tensor: Tensor) -> float:
    dtype = dtype_name(tensor.dtype)
    if tensor.is_contiguous() and dtype in FORMATS:
        return _native.largest(as_array(tensor), dtype, torch.get_num_threads())
    return tensor.abs().amax().item()


@torch.no_grad()
def largest_magnitudes(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """The largest magnitude in each floating tensor that has elements, or NaN if it has a NaN."""
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if tensor.dtype in _CHECKED and tensor.numel():
            by_device.setdefault(tensor.device, {})[name] = tensor

    magnitudes: dict[str, float] = {}
    for device, named in by_device.items():
        if device == CPU:
            largest = [_largest_on_cpu(tensor) for tensor in named.values()]
        else:
            # One launch and one wait serve all of a device's tensors.
            norms = torch._foreach_norm(list(named.values()), math.inf)
            largest = torch.stack(norms).double().tolist()
        magnitudes.update(zip(named, largest, strict=True))
    return magnitudes


def first_fault(
    tensors: Mapping[str, Tensor],
    may_be_infinite: Callable[[str], bool],
    *,
    as_float16: bool = False,
) -> str | None:
    """Says which tensors are not finite, as in "w has a NaN", or returns None if all are.

    Args:
        tensors: Plain tensors, by name.
        may_be_infinite: Says whether a name is that of a mask or a bound. No tensor may have a NaN.
        as_float16: Whether a value that overflows float16 counts as an infinity.
    """
    limit = _FLOAT16_OVERFLOW if as_float16 else math.inf
    faults: dict[str, list[str]] = {}
    for name, largest in largest_magnitudes(tensors).items():
        if math.isnan(largest):
            faults.setdefault("a NaN", []).append(name)
        elif largest >= limit and not may_be_infinite(name):
            fault = "an infinity" if largest == math.inf else "a value too large for float16"
            faults.setdefault(fault, []).append(name)
    if not faults:
        return None
    fault, names = next(iter(faults.items()))
    return f"{some(names)} has {fault}"
