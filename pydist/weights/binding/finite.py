"""Finds weights that have a NaN or an infinity, in one pass over their bytes."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pydist import _native
from pydist.copy.launchers import FORMATS
from pydist.copy.memory import CPU, as_array
from pydist.core.dtypes import dtype_name
from pydist.core.errors import abbreviate
from pydist.integrations.torch.compat import foreach_norm

_CHECKED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FLOAT16_OVERFLOW = 65520.0
"""The least magnitude that rounds to an infinity in float16."""


def _largest_on_cpu(tensor: Tensor) -> float:
    """A tensor's largest magnitude. The native code needs no temporary, unlike torch's."""
    dtype = dtype_name(tensor.dtype)
    if tensor.is_contiguous() and dtype in FORMATS:
        return _native.largest(as_array(tensor), dtype, torch.get_num_threads())
    return tensor.abs().amax().item()


def _largest_on_accelerator(tensors: list[Tensor]) -> list[float]:
    """The largest magnitude of each of one device's tensors, with one wait for all of them."""
    if foreach_norm is None:
        norms = [torch.linalg.vector_norm(tensor, math.inf) for tensor in tensors]
    else:
        norms = foreach_norm(tensors, math.inf)  # This also makes do with one launch.
    return torch.stack(norms).double().tolist()


@torch.no_grad()
def largest_magnitudes(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """The largest magnitude in each floating tensor that has elements, or NaN if it has a NaN."""
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if tensor.dtype in _CHECKED_DTYPES and tensor.numel():
            by_device.setdefault(tensor.device, {})[name] = tensor

    magnitudes: dict[str, float] = {}
    for device, named in by_device.items():
        if device == CPU:
            largest = [_largest_on_cpu(tensor) for tensor in named.values()]
        else:
            largest = _largest_on_accelerator(list(named.values()))
        magnitudes.update(zip(named, largest, strict=True))
    return magnitudes


def first_fault(
    tensors: Mapping[str, Tensor],
    may_be_infinite: Callable[[str], bool],
    *,
    as_float16: bool = False,
) -> str | None:
    """Say which tensors are not finite, as in "w has a NaN", or return None if all are.

    Args:
        tensors: Plain tensors, by name.
        may_be_infinite: Says whether a name is that of a mask or a bound. No tensor may have a NaN.
        as_float16: Whether a value that overflows float16 counts as an infinity.
    """
    limit = _FLOAT16_OVERFLOW if as_float16 else math.inf
    names_by_fault: dict[str, list[str]] = {}
    for name, largest in largest_magnitudes(tensors).items():
        if math.isnan(largest):
            names_by_fault.setdefault("a NaN", []).append(name)
        elif largest >= limit and not may_be_infinite(name):
            fault = "an infinity" if largest == math.inf else "a value too large for float16"
            names_by_fault.setdefault(fault, []).append(name)
    if not names_by_fault:
        return None
    fault, names = next(iter(names_by_fault.items()))
    return f"{abbreviate(names)} has {fault}"


def looks_like_a_mask(name: str, tensor: Tensor) -> bool:
    """Whether a tensor is called a mask, or has only zeros and minus infinities.

    This is a guess for the entries of a mapping, in which buffers cannot be told from parameters.
    """
    if "mask" in name.rpartition(".")[2].lower():
        return True
    is_zero = tensor == 0
    return bool(is_zero.any() and (is_zero | tensor.isneginf()).all())
