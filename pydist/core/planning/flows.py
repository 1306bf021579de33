"""Lists a rank's transfers as views of its local tensors."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydist.core.dtypes import CODES
from pydist.core.geometry.views import Ints, Views
from pydist.core.layouts.groups import Shard
from pydist.core.models.block_fp8 import CODE
from pydist.core.planning.legs import DESTINATION, SOURCE, Legs
from pydist.core.planning.rank_work import Flow, Flows, prove
from pydist.core.planning.scaling import Rescaling


class Listing(NamedTuple):
    rank: int
    legs: Legs
    shards: tuple[Shard, Shard]
    """With the plan's number of dims, and the source with its bins."""
    dtypes: Ints
    """By the source's numbers."""
    rescaling: Rescaling | None
    others: Views
    """What no transfer writes: padding, and what `only` or a loader leaves as it is."""

    def _flow(self, chosen: NDArray[np.bool_], side: int, *, is_sent: bool) -> Flow:
        hops, shard, rescaling = self.legs.hops, self.shards[side], self.rescaling
        found = self.legs.transfers(np.flatnonzero(chosen), side, shard.pieces)
        hop, row, tensor, wire, start, shape = found
        views = shard.pieces.views(shard.dtypes).narrow(row, start - shard.pieces.start[row], shape)
        origin, places = self.dtypes[tensor], None
        if rescaling:
            is_scaled = (origin == CODES[CODE]) != (wire == CODES[CODE])
            origin = np.where(is_scaled, wire, origin)
            if is_sent:
                is_scaled &= side == SOURCE
                places = rescaling.places(self.shards[SOURCE], row, start, shape, is_scaled)
        if is_sent and side == DESTINATION:
            views.buffer[:] += len(self.shards[SOURCE].locals)
        peer = (hops.dst if is_sent else hops.src)[hop]
        return Flow(peer, hops.step[hop], views, tensor, start, origin, wire, places)

    def flows(self) -> Flows:
        """Proven on the very views that will be written."""
        legs, is_relayed = self.legs, self.legs.hops.is_relayed == 1
        legs.check_size()
        own = self._flow(legs.sends & ~is_relayed, SOURCE, is_sent=True)
        passed = self._flow(legs.sends & is_relayed, DESTINATION, is_sent=True)
        received = self._flow(legs.receives, DESTINATION, is_sent=False)
        read, written = (self._flow(legs.keeps, x, is_sent=x == SOURCE) for x in range(2))
        prove(self.rank, self.shards[DESTINATION], written.views, received.views, self.others)
        return Flows((_sorted(read), _sorted(written)), _sorted(own + passed), _sorted(received))


def _sorted(flow: Flow) -> Flow:
    keys = [flow.peer, flow.step, flow.tensor, flow.wire, *flow.start.T, *flow.views.shape.T]
    return flow[np.lexsort(keys[::-1])]
