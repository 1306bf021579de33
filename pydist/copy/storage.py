"""Getting storage for tensors, and putting it under a parameter that others already refer to."""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pydist.core.errors import PydistError
from pydist.core.geometry.partition import round_up
from pydist.integrations.torch.compat import SHARED_MEMORY, STORAGE_AT_ADDRESS, TORCH

_HUGE_PAGE_BYTES = 2 << 20
# Python's mmap module lacks these two.
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def empty(numel: int, dtype: torch.dtype, device: torch.device | str | int) -> Tensor:
    """`torch.empty`, on huge pages where Linux offers them: small ones cost more than a copy."""
    tensor = torch.empty(numel, dtype=dtype, device=device)
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE_BYTES:
        # madvise takes only whole pages.
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        size = (tensor.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(tensor.data_ptr() + skip, size, mmap.MADV_HUGEPAGE)
    return tensor


@contextmanager
def _aligned_gap(nbytes: int) -> Iterator[None]:
    """Steer the next mapping of that size to the start of a huge page, or it cannot use any.

    Linux puts a mapping at the top of the highest gap that fits, so the top of one is plugged.
    """
    size = round_up(nbytes, mmap.PAGESIZE)
    gap = _reserve(size + _HUGE_PAGE_BYTES)
    plug = round_up(gap, _HUGE_PAGE_BYTES) + size
    _libc.munmap(gap, plug - gap)
    try:
        yield
    finally:
        _libc.munmap(plug, gap + size + _HUGE_PAGE_BYTES - plug)


def shared(numel: int, dtype: torch.dtype) -> Tensor:
    """A tensor in shared memory, made with no copy and whatever torch's sharing strategy is."""
    TORCH.require(*SHARED_MEMORY)
    nbytes = max(numel * dtype.itemsize, 1)
    try:
        with _aligned_gap(nbytes):
            memory = torch.UntypedStorage._new_using_fd_cpu(nbytes)
    except (OSError, RuntimeError) as error:
        raise PydistError(f"there is no shared memory for {numel} x {dtype}: {error}") from error
    if memory.nbytes() >= 2 * _HUGE_PAGE_BYTES:
        # A peer maps huge pages in no time, and small ones cost it half as much as its copy.
        view = map_file(memory._get_shared_fd(), mmap.MAP_SHARED)  # type: ignore[attr-defined]
        _libc.madvise(view.data_ptr(), len(view), _MADV_COLLAPSE)
    return torch.empty(0, dtype=dtype, device="cpu").set_(memory, 0, (numel,), (1,))


def adopt(address: int, nbytes: int, device: torch.device, end: Callable[[], object]) -> Tensor:
    """Wrap bytes that torch did not allocate. `end` is called once its last view has gone."""
    TORCH.require(*STORAGE_AT_ADDRESS)
    memory = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    weakref.finalize(memory, end).atexit = False
    return torch.empty(0, dtype=torch.uint8, device=device).set_(memory, 0, (nbytes,), (1,))


def _mmap(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    mapped = _libc.mmap(address, size, protection, flags, descriptor, 0)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(mapped)


def _reserve(size: int) -> int:
    """Take a range of addresses with no memory behind it, and return its start."""
    return _mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)


def map_file(descriptor: int, flags: int) -> Tensor:
    """Map a whole file as bytes, from the start of a huge page. Writing to it kills the process.

    Python's `mmap` would keep a descriptor for each file. torch takes only a map that may be
    written, and the kernel refuses one of those that is larger than memory.
    """
    size = os.fstat(descriptor).st_size
    gap = _reserve(size + _HUGE_PAGE_BYTES)
    address = round_up(gap, _HUGE_PAGE_BYTES)
    unmap = partial(_libc.munmap, gap, size + _HUGE_PAGE_BYTES)
    mapping = adopt(address, size, torch.device("cpu"), unmap)
    _mmap(address, size, mmap.PROT_READ, flags | _MAP_FIXED, descriptor)
    return mapping


def forget(view: Tensor) -> None:
    """Let the pages that a view of `map_file` has touched stop counting as this process's."""
    skip = view.data_ptr() % mmap.PAGESIZE
    _libc.madvise(view.data_ptr() - skip, view.nbytes + skip, mmap.MADV_DONTNEED)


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
