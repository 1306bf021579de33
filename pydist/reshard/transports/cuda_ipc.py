"""Lanes in a GPU's memory that both ends map, for ranks on one host."""

import os

import torch
from torch import Tensor

from pydist.core.job.messages import checked
from pydist.core.planning.routing import CUDA_IPC
from pydist.reshard.transports import cuda_driver
from pydist.reshard.transports.regions import Region, map_region, region_of
from pydist.reshard.transports.shared_lanes import SharedLanes
from pydist.shell.segment import Counter, Segment


def export_lanes(nbytes: int, device: torch.device) -> tuple[Tensor, object]:
    """The memory, and plain data that leads a peer to it."""
    lanes = cuda_driver.allocate(max(nbytes, 1), device)
    return lanes, (os.getpid(), region_of(lanes, "cuda")[0], region_of(lanes, "local")[0])


def import_lanes(handle: object, peer: int, device: torch.device) -> Tensor:
    # A process cannot open its own handles.
    process, far, near = checked(handle, tuple[int, Region, Region], peer)
    return map_region(near if process == os.getpid() else far, device)


def finish_copies(device: torch.device) -> None:
    """Before another process is told that it may use the lanes."""
    torch.cuda.current_stream(device).synchronize()


class CudaIpc(SharedLanes):
    route = CUDA_IPC

    def _export(self, nbytes: int) -> tuple[Segment, Tensor, object]:
        return Segment.create(0), *export_lanes(nbytes, self.device)

    def _import(self, peer: int, handle: object) -> Tensor:
        return import_lanes(handle, peer, self.device)

    def _announce(self, counter: Counter) -> None:
        finish_copies(self.device)
        super()._announce(counter)
