"""Lanes in a GPU's memory that both ends map, for ranks that share the GPU."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor
from torch.storage import TypedStorage

from pydist.core.job.messages import checked
from pydist.core.planning.routing import CUDA_IPC
from pydist.shell.transports.segment import Counter, Segment
from pydist.shell.transports.shared_lanes import SharedLanes
from pydist.tensors.running.program import private_lane


class Handle(NamedTuple):
    """What torch needs in order to open another process's tensor, with its bytes in hexadecimal."""

    tensor_offset: int
    block: str
    size_bytes: int
    offset_bytes: int
    counter_file: str
    counter_slot: int
    event: str | None
    must_wait: bool


def handle_of(lane: Tensor) -> Handle:
    arguments = reduce_tensor(lane)[1]
    block, size, offset, _, counter, slot, event, must_wait = arguments[7:]
    return Handle(
        arguments[3],
        block.hex(),
        size,
        offset,
        counter.hex(),
        slot,
        None if event is None else event.hex(),
        must_wait,
    )


def open_handle(handle: Handle, nbytes: int, device: torch.device) -> Tensor:
    """`device` has our number for the GPU, which may not be the sender's."""
    if not 0 <= handle.tensor_offset <= handle.size_bytes - nbytes:
        raise OSError("the lane lies outside the memory that is shared")
    event = None if handle.event is None else bytes.fromhex(handle.event)
    lane: Tensor = rebuild_cuda_tensor(
        *(Tensor, torch.Size([nbytes]), (1,), handle.tensor_offset, TypedStorage, torch.uint8),
        *(device.index, bytes.fromhex(handle.block), handle.size_bytes, handle.offset_bytes, False),
        *(bytes.fromhex(handle.counter_file), handle.counter_slot, event, handle.must_wait),
    )
    return lane


class CudaIpc(SharedLanes):
    route = CUDA_IPC

    def _export(self) -> tuple[Segment, dict[int, Handle]]:
        for peer, link in self.links.outbound.items():
            self.outbound[peer] = private_lane(link.quota_bytes, self.device)
        return Segment.create(0), {peer: handle_of(lane) for peer, lane in self.outbound.items()}

    def _import(self, peer: int, handle: object) -> Tensor:
        nbytes = 2 * self.links.inbound[peer].quota_bytes
        return open_handle(checked(handle, Handle, peer), nbytes, self.device)

    def _announce(self, counter: Counter) -> None:
        torch.cuda.current_stream(self.device).synchronize()
        super()._announce(counter)
