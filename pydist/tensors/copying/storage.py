"""Getting storage for tensors, and putting it under a parameter that others already refer to."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

_HUGE_PAGE_BYTES = 2 << 20


def empty(numel: int, dtype: torch.dtype, device: torch.device | str | int) -> Tensor:
    """`torch.empty`, on huge pages where Linux offers them: small ones cost more than a copy."""
    tensor = torch.empty(numel, dtype=dtype, device=device)
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE_BYTES:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = (
            tensor.data_ptr() + skip,
            (tensor.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE,
        )
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


def rehome(tensor: Tensor, data: Tensor) -> None:
    """Make `tensor` hold `data`. It stays the same object, so ties and optimizers still see it."""
    if not tensor.is_meta:
        tensor.data = data
        return
    # `.data` cannot leave the meta device, but two objects can trade their contents.
    new: Tensor
    if isinstance(data, DTensor):
        new = nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
    else:
        new = Tensor._make_subclass(type(tensor), data, tensor.requires_grad)
    vars(new).update(vars(tensor))
    tensor.grad = None
    torch.utils.swap_tensors(tensor, new)
