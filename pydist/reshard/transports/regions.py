"""Whole allocations that a peer on the host can map, named by plain data.

A region's name is equal only while it means the same memory. A mapping is a byte tensor, which
keeps the memory alive until it dies. Every failure is an OSError.
"""

import mmap
import os
from typing import Literal, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from pydist.copy.memory import CPU
from pydist.copy.storage import map_file
from pydist.reshard.transports import cuda_driver
from pydist.shell.segment import Address

Kind: TypeAlias = Literal["file", "cuda", "local"]
"""Shared host memory; a GPU's; or any storage, for a peer in this very process."""

_offered: WeakValueDictionary[str, UntypedStorage] = WeakValueDictionary()


class Region(NamedTuple):
    kind: Kind
    handle: str | Address
    nbytes: int


def region_of(tensor: Tensor, kind: Kind) -> tuple[Region, int]:
    """The region that holds a tensor, and its address here."""
    if kind == "cuda":
        handle, base, nbytes = cuda_driver.allocation_at(tensor.data_ptr(), tensor.device)
        return Region(kind, handle, nbytes), base
    storage = tensor.untyped_storage()
    base, nbytes = storage.data_ptr(), storage.nbytes()
    if kind == "local":
        _offered[key := f"{id(storage)} {base}"] = storage
        return Region(kind, key, nbytes), base
    if not storage.is_shared():
        raise OSError("it is not in shared memory")
    try:
        return Region(kind, Address.of(storage._get_shared_fd()), nbytes), base  # type: ignore[attr-defined]
    except (OSError, RuntimeError):
        raise OSError("it is shared by name, and not by torch's file_descriptor strategy") from None


def _map(region: Region, device: torch.device) -> Tensor:
    if isinstance(region.handle, Address):
        descriptor = region.handle.open(os.O_RDONLY)
        try:
            return map_file(descriptor, mmap.MAP_SHARED)
        finally:
            os.close(descriptor)
    if region.kind == "cuda":
        return cuda_driver.open_handle(region.handle, region.nbytes, device)
    if (storage := _offered.get(region.handle)) is None or storage.device not in (CPU, device):
        raise OSError(f"this process has no such memory on {device}")
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def map_region(region: Region, device: torch.device) -> Tensor:
    """`device` is the receiver's. A file's mapping cannot be written."""
    if len(mapping := _map(region, device)) < region.nbytes:
        raise OSError("the memory is smaller than its owner says")
    return mapping


def part_of(memory: Tensor, offset_bytes: int, nbytes: int) -> Tensor:
    if not 0 <= offset_bytes <= len(memory) - nbytes:
        raise OSError("the lane lies outside the shared memory")
    return memory[offset_bytes : offset_bytes + nbytes]
