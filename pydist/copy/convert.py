"""The arithmetic of each transform, on flat tensors."""

from functools import singledispatch

import torch
from torch import Tensor

from pydist.core.planning.transforms import Blend, Cast, Transform


def working_dtype(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """Holds every value of two floating dtypes."""
    return torch.float64 if torch.float64 in (a, b) else torch.float32


@singledispatch
def convert(transform: Transform, new: Tensor, out: Tensor, spare: Tensor) -> None:
    """Write `out` from `new`, which may have another dtype and device. Nothing is allocated.

    `out` holds the old values if the transform reads them. `spare` has a row for each of its
    spare values, in the working dtype and on the device of `out`.
    """
    raise NotImplementedError(f"{transform} has no arithmetic")


@convert.register
def _cast(transform: Cast, new: Tensor, out: Tensor, spare: Tensor) -> None:
    out.copy_(new)


@convert.register
def _blend(transform: Blend, new: Tensor, out: Tensor, spare: Tensor) -> None:
    source, blended, summed = spare[0].copy_(new), spare[1].copy_(out), spare[2]
    # lerp keeps equal ends exact, but makes a NaN of an infinity. The plain sum serves there.
    torch.mul(blended, 1 - transform.weight, out=summed).add_(source, alpha=transform.weight)
    blended.lerp_(source, transform.weight)
    is_number = torch.eq(blended, blended, out=source.view(torch.bool)[: len(out)])
    out.copy_(torch.where(is_number, blended, summed, out=blended))
