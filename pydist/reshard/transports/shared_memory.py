"""Lanes in host memory that both ends map, for ranks on one host."""

import torch
from torch import Tensor

from pydist.core.planning.routing import SHARED_MEMORY
from pydist.reshard.transports.shared_lanes import SharedLanes
from pydist.shell.segment import Segment


class SharedMemory(SharedLanes):
    route = SHARED_MEMORY

    def _export(self, nbytes: int) -> tuple[Segment, Tensor, object]:
        segment = Segment.create(nbytes)
        return segment, torch.from_numpy(segment.contents), None

    def _import(self, peer: int, handle: object) -> Tensor:
        return torch.from_numpy(self.segments[peer].contents)
