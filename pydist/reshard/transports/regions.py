"""Regions: whole allocations that a peer on the same host can map, named by plain data.

Two names are equal only while they mean the same memory. A mapping is a byte tensor, which keeps
the memory alive until the tensor dies. Every failure is an OSError.
"""

import mmap
import os
from typing import Literal, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from pydist.copy.memory import CPU
from pydist.copy.storage import map_file
from pydist.integrations.torch.compat import SHARED_MEMORY, TORCH
from pydist.reshard.transports import cuda_driver
from pydist.shell.segment import SegmentAddress

RegionKind: TypeAlias = Literal["file", "cuda", "local"]
"""Shared host memory; a GPU's memory; or any storage, for a peer in this very process."""

_local_storages: WeakValueDictionary[str, UntypedStorage] = WeakValueDictionary()
"""The storages of the "local" regions, by handle."""


class Region(NamedTuple):
    """The name of one allocation."""

    kind: RegionKind
    handle: str | SegmentAddress
    nbytes: int


def region_of(tensor: Tensor, kind: RegionKind) -> tuple[Region, int]:
    """The region that holds a tensor, and the address at which it starts in this process."""
    if kind == "cuda":
        handle, base, nbytes = cuda_driver.allocation_at(tensor.data_ptr(), tensor.device)
        return Region(kind, handle, nbytes), base

    storage = tensor.untyped_storage()
    base = storage.data_ptr()
    nbytes = storage.nbytes()
    if kind == "local":
        handle = f"{id(storage)} {base}"
        _local_storages[handle] = storage
        return Region(kind, handle, nbytes), base

    if not storage.is_shared():
        raise OSError("it is not in shared memory")
    TORCH.require(*SHARED_MEMORY)
    try:
        address = SegmentAddress.of(storage._get_shared_fd())  # type: ignore[attr-defined]
    except (OSError, RuntimeError):
        raise OSError("it is shared by name, and not by torch's file_descriptor strategy") from None
    return Region(kind, address, nbytes), base


def _map(region: Region, device: torch.device) -> Tensor:
    if isinstance(region.handle, SegmentAddress):
        descriptor = region.handle.open(os.O_RDONLY)
        try:
            return map_file(descriptor, mmap.MAP_SHARED)
        finally:
            os.close(descriptor)
    if region.kind == "cuda":
        return cuda_driver.open_handle(region.handle, region.nbytes, device)
    storage = _local_storages.get(region.handle)
    if storage is None or storage.device not in (CPU, device):
        raise OSError(f"this process has no such memory on {device}")
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def map_region(region: Region, device: torch.device) -> Tensor:
    """Map a peer's region for a receiver on `device`. A file's mapping cannot be written."""
    mapping = _map(region, device)
    if len(mapping) < region.nbytes:
        raise OSError("the memory is smaller than its owner says")
    return mapping


def part_of(memory: Tensor, offset_bytes: int, nbytes: int) -> Tensor:
    """A slice of shared memory, at bounds that came from a peer and so must be checked."""
    if not 0 <= offset_bytes <= len(memory) - nbytes:
        raise OSError("the buffer lies outside the shared memory")
    return memory[offset_bytes : offset_bytes + nbytes]
