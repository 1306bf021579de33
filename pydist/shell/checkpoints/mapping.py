"""Stored tensors as read-only views of their files, so that only the bytes in use are read."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pydist.core.formats.checkpoint import Stored
from pydist.shell.checkpoints.folder import reading

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def _map(path: Path) -> Any:
    """Python's `mmap` would keep a descriptor for each file. torch takes only a map that may be
    written, and the kernel refuses one of those that is larger than memory.
    """
    with reading(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    view = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(view, _libc.munmap, address, size)
    return view


def mapped(stored: Mapping[str, Stored]) -> dict[str, Tensor]:
    """Writing to one of these kills the process, so they never reach a user."""
    maps = {file: _map(Path(file)) for file in {tensor.file for tensor in stored.values()}}
    tensors = {}
    for name, (file, offset, shape, dtype_name) in stored.items():
        dtype, numel = getattr(torch, dtype_name), torch.Size(shape).numel()
        if numel:
            flat = torch.frombuffer(maps[file], dtype=dtype, count=numel, offset=offset)
        tensors[name] = flat.view(shape) if numel else torch.empty(shape, dtype=dtype, device="cpu")
    return tensors
