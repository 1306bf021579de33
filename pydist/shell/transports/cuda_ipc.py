"""Lanes in a GPU's memory that both ends map, for ranks on one host."""

import os

import torch
from torch import Tensor

from pydist.core.job.messages import checked
from pydist.core.planning.routing import CUDA_IPC
from pydist.shell.group.segment import Counter, Segment
from pydist.shell.transports import cuda_driver
from pydist.shell.transports.regions import Region, map_region, region_of
from pydist.shell.transports.shared_lanes import SharedLanes


class CudaIpc(SharedLanes):
    route = CUDA_IPC

    def _export(self, nbytes: int) -> tuple[Segment, Tensor, object]:
        lanes = cuda_driver.allocate(max(nbytes, 1), self.device)
        far, near = region_of(lanes, "cuda")[0], region_of(lanes, "local")[0]
        return Segment.create(0), lanes, (os.getpid(), far, near)

    def _import(self, peer: int, handle: object) -> Tensor:
        # A process cannot open its own handles.
        process, far, near = checked(handle, tuple[int, Region, Region], peer)
        return map_region(near if process == os.getpid() else far, self.device)

    def _announce(self, counter: Counter) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        super()._announce(counter)
