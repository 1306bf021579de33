"""Staging buffers in a GPU's memory that both ends of a link map, for ranks on one host."""

import os

import torch
from torch import Tensor

from pydist.core.job.messages import checked
from pydist.core.planning.routing import CUDA_IPC
from pydist.reshard.transports import cuda_driver
from pydist.reshard.transports.regions import Region, map_region, region_of
from pydist.reshard.transports.shared_memory import SharedBuffers
from pydist.shell.segment import CounterName, Segment


def export_buffers(nbytes: int, device: torch.device) -> tuple[Tensor, object]:
    """Allocate GPU memory that can be shared. Returns it, and a handle for `import_buffers`."""
    memory = cuda_driver.allocate(max(nbytes, 1), device)
    ipc_region, _ = region_of(memory, "cuda")
    local_region, _ = region_of(memory, "local")
    return memory, (os.getpid(), ipc_region, local_region)


def import_buffers(handle: object, peer: int, device: torch.device) -> Tensor:
    """Map the memory that a peer has made with `export_buffers`."""
    process, ipc_region, local_region = checked(handle, tuple[int, Region, Region], peer)
    # A process cannot open its own IPC handles.
    return map_region(local_region if process == os.getpid() else ipc_region, device)


def finish_copies(device: torch.device) -> None:
    """Wait for this rank's copies, before another process is told that it may use the buffers."""
    torch.cuda.current_stream(device).synchronize()


class CudaIpc(SharedBuffers):
    """Shared buffers on the sender's GPU. Only the counters are in host memory."""

    route = CUDA_IPC

    def _export(self, nbytes: int) -> tuple[Segment, Tensor, object]:
        segment = Segment.create(0)
        memory, handle = export_buffers(nbytes, self.device)
        return segment, memory, handle

    def _import(self, peer: int, handle: object) -> Tensor:
        return import_buffers(handle, peer, self.device)

    def _announce(self, counter: CounterName) -> None:
        finish_copies(self.device)
        super()._announce(counter)
