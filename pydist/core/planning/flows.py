"""Lists a rank's transfers as views of its local tensors. Small ones that repeat stay a series."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pydist.core.dtypes import CODES
from pydist.core.geometry.series import Members
from pydist.core.geometry.views import ACROSS, Ints, Views
from pydist.core.layouts.groups import Shard
from pydist.core.models.block_fp8 import CODE
from pydist.core.planning.rank_work import Flow, Flows, prove
from pydist.core.planning.scaling import UNSCALED, Rescaling
from pydist.core.planning.tables import DESTINATION, SOURCE, Legs, Transfers


@dataclass
class _Numbering:
    """Of the buffers that a rank reads, or of those that it writes."""

    next_member: int
    members: list[Ints] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Listing:
    rank: int
    legs: Legs
    shards: tuple[Shard, Shard]
    """With the plan's number of dims, and the source with its bins."""
    dtypes: Ints
    """By the source's numbers."""
    rescaling: Rescaling | None
    others: Views
    """What no transfer writes: padding, and what `only` or a loader leaves as it is."""

    def _flow(
        self, found: Transfers, side: int, numbering: _Numbering, *, is_sent: bool = False
    ) -> Flow:
        hops, shard, rescaling = self.legs.hops, self.shards[side], self.rescaling
        hop, row, tensor, wire, start, shape, count, member, (rows, tensors, _) = found
        pieces = shard.pieces.views(shard.dtypes)
        if is_sent and side == DESTINATION:
            pieces.buffer[:] += len(self.shards[SOURCE].locals)
        views = pieces.narrow(row, start - shard.pieces.start[row], shape).stacked(count)
        origin, places, bins = self.dtypes[tensor], None, np.zeros(len(pieces), np.int64)
        series = np.flatnonzero(count > 1)
        if rescaling:
            is_scaled = (origin == CODES[CODE]) != (wire == CODES[CODE])
            origin = np.where(is_scaled, wire, origin)
            if is_sent:
                is_scaled &= side == SOURCE
                places = rescaling.places(self.shards[SOURCE], row, start, shape, is_scaled)
                places, bins = (
                    places.stacked(count),
                    rescaling.bins(shard) if side == SOURCE else bins,
                )
                places.buffer[(count > 1) & (places.buffer != UNSCALED)] = 0
        views.buffer[series] = numbering.next_member + member[series]
        views.offset[series] -= pieces.offset[row[series]]
        views.strides[series, 0] = ACROSS
        numbering.members.append(
            np.column_stack([pieces.buffer[rows], pieces.offset[rows], tensors, bins[rows]])
        )
        numbering.next_member += len(rows)
        peer = (hops.dst if is_sent else hops.src)[hop]
        return Flow(peer, hops.step[hop], hops.leg[hop], views, tensor, start, origin, wire, places)

    def _prove(self, parts: list[tuple[Transfers, Flow]], members: Members) -> None:
        """On the very views that will be written. A series' first member stands for the others.

        They have the same strides, and the native planner has shown that each gets every box once.
        """
        shard = self.shards[DESTINATION]
        is_like = np.zeros(len(shard.pieces), bool)
        for found, _ in parts:
            is_like[found.members.rows] = True
        for found, _ in parts:
            is_like[found.members.rows[found.members.firsts]] = False
        views = [shard.pieces[is_like].views(shard.dtypes), self.others]
        views = [each.stacked(1) for each in views]
        for found, flow in parts:
            views.append(members.resolved(flow.views[~is_like[found.row]], len(shard.locals)))
            views[-1].shape[:, 0] = 1
        prove(self.rank, shard, *views)

    def flows(self) -> Flows:
        legs, is_relayed = self.legs, self.legs.hops.is_relayed == 1
        legs.check_size()
        counts = [len(shard.locals) for shard in self.shards]
        reads = _Numbering(counts[SOURCE] + counts[DESTINATION] * legs.relays)
        writes = _Numbering(counts[DESTINATION])

        def find(chosen: NDArray[np.bool_], side: int) -> Transfers:
            return legs.transfers(np.flatnonzero(chosen), side, self.shards[side].pieces)

        own, passed, read = (
            self._flow(find(chosen, side), side, reads, is_sent=True)
            for chosen, side in (
                (legs.sends & ~is_relayed, SOURCE),
                (legs.sends & is_relayed, DESTINATION),
                (legs.keeps, SOURCE),
            )
        )
        found = [find(chosen, DESTINATION) for chosen in (legs.keeps, legs.receives)]
        written, received = (self._flow(each, DESTINATION, writes) for each in found)
        members = Members.join(reads.members), Members.join(writes.members)
        self._prove([*zip(found, (written, received), strict=True)], members[1])
        kept = _sorted(read), _sorted(written)
        return Flows(kept, _sorted(own + passed), _sorted(received), members)


def _sorted(flow: Flow) -> Flow:
    keys = [flow.peer, flow.step, flow.tensor, flow.wire, *flow.start.T, *flow.views.shape.T]
    return flow[np.lexsort(keys[::-1])]
