"""Lanes in a GPU's memory that both ends map, for ranks that share the GPU."""

import pickle
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from pydist.core.planning.routing import CUDA_IPC
from pydist.shell.transports.segment import Counter, Segment
from pydist.shell.transports.shared_lanes import SharedLanes
from pydist.tensors.running.program import private_lane


class CudaIpc(SharedLanes):
    route = CUDA_IPC

    def _export(self) -> tuple[Segment, dict[int, Hashable]]:
        segment, handles = Segment.create(0), dict[int, Hashable]()
        for peer, link in self.links.outbound.items():
            self.outbound[peer] = private_lane(link.quota_bytes, self.device)
            handles[peer] = pickle.dumps(reduce_tensor(self.outbound[peer]))
        return segment, handles

    def _import(self, peer: int, handle: bytes) -> Tensor:
        rebuild, arguments = pickle.loads(handle)
        # The sender's number for the GPU, which may not be ours.
        lane: Tensor = rebuild(*arguments[:6], self.device.index, *arguments[7:])
        return lane

    def _announce(self, counter: Counter) -> None:
        torch.cuda.current_stream(self.device).synchronize()
        super()._announce(counter)
