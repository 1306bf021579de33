"""Lanes in host memory that both ends map, for ranks on one host."""

from torch import Tensor

from pydist.core.job.messages import checked
from pydist.core.planning.routing import SHARED_MEMORY
from pydist.shell.transports.segment import Segment
from pydist.shell.transports.shared_lanes import SharedLanes


class SharedMemory(SharedLanes):
    route = SHARED_MEMORY

    def _export(self) -> tuple[Segment, dict[int, int]]:
        links = self.links.outbound
        segment = Segment.create(sum(2 * link.quota_bytes for link in links.values()))
        offsets, offset = dict[int, int](), 0
        for peer, link in links.items():
            self.outbound[peer], offsets[peer] = segment.lane(offset, 2 * link.quota_bytes), offset
            offset += 2 * link.quota_bytes
        return segment, offsets

    def _import(self, peer: int, handle: object) -> Tensor:
        offset = checked(handle, int, peer)
        return self.segments[peer].lane(offset, 2 * self.links.inbound[peer].quota_bytes)
