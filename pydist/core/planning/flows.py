"""Lists a rank's transfers as views of its local tensors, and proves the ones that write.

A view names its tensor by a buffer number. The buffers that a rank reads are numbered: the source's
local tensors, any bins, the destination's local tensors if the rank relays, and then the members of
series. Those that it writes are numbered: the destination's local tensors, and then the members.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pydist.core.dtypes import CODES
from pydist.core.geometry.views import ACROSS, Ints, SeriesMembers, Views
from pydist.core.layouts.groups import Shard
from pydist.core.models.block_fp8 import CODE_DTYPE
from pydist.core.planning.rank_work import Flow, Flows, prove
from pydist.core.planning.scaling import UNSCALED, Rescaling
from pydist.core.planning.tables import DESTINATION, SOURCE, Legs, Transfers


@dataclass
class _MemberNumbers:
    """Hands out buffer numbers to the members of the series that a rank reads, or writes."""

    next_buffer: int
    blocks: list[Ints] = field(default_factory=list)

    def add(self, rows: Ints) -> int:
        """Take rows of `SeriesMembers`, and return the buffer number of the first."""
        first_buffer = self.next_buffer
        self.blocks.append(rows)
        self.next_buffer += len(rows)
        return first_buffer


@dataclass(frozen=True, eq=False)
class FlowBuilder:
    """All that is needed to list one rank's flows, which is put off until a run asks for them."""

    rank: int
    legs: Legs
    shards: tuple[Shard, Shard]
    """The rank's shard on each side, widened to the plan's dims. The source's has its bins."""
    src_dtypes: Ints
    """The dtype code of each source tensor, and of each scale that is made on the way."""
    rescaling: Rescaling | None
    unwritten: Views
    """What no transfer writes: padding, and what `only` or a loader leaves as it is."""

    def flows(self) -> Flows:
        """List and prove everything that the rank keeps, sends and receives."""
        legs = self.legs
        legs.check_size()
        src_count, dst_count = (len(shard.locals) for shard in self.shards)

        read_numbers = _MemberNumbers(src_count + dst_count if legs.relays else src_count)
        is_relayed = legs.hops.is_relayed == 1
        own = self._read_flow(legs.sends & ~is_relayed, SOURCE, read_numbers)
        relayed = self._read_flow(legs.sends & is_relayed, DESTINATION, read_numbers)
        kept_src = self._read_flow(legs.keeps, SOURCE, read_numbers)

        write_numbers = _MemberNumbers(dst_count)
        kept_transfers = self._transfers(legs.keeps, DESTINATION)
        received_transfers = self._transfers(legs.receives, DESTINATION)
        kept_dst = self._write_flow(kept_transfers, write_numbers)
        received = self._write_flow(received_transfers, write_numbers)

        written_members = SeriesMembers.join(write_numbers.blocks)
        self._prove([(kept_transfers, kept_dst), (received_transfers, received)], written_members)
        return Flows(
            kept=(_sorted(kept_src), _sorted(kept_dst)),
            sent=_sorted(own + relayed),
            received=_sorted(received),
            members=(SeriesMembers.join(read_numbers.blocks), written_members),
        )

    def _transfers(self, is_chosen: NDArray[np.bool_], side: int) -> Transfers:
        return self.legs.transfers(np.flatnonzero(is_chosen), side, self.shards[side].pieces)

    def _read_flow(self, is_chosen: NDArray[np.bool_], side: int, numbers: _MemberNumbers) -> Flow:
        """The reading end of the chosen hops. A relay reads on the DESTINATION side."""
        transfers = self._transfers(is_chosen, side)
        source = self.shards[SOURCE]
        first_buffer = len(source.locals) if side == DESTINATION else 0
        bins = self.rescaling.bins(source) if self.rescaling and side == SOURCE else None
        views = self._views(transfers, side, numbers, first_buffer, bins)

        places = None
        if self.rescaling:
            # What a relay passes on has been scaled already.
            is_scaled = self._is_scaled(transfers) & (side == SOURCE)
            places = self.rescaling.places(
                source, transfers.piece, transfers.start, transfers.shape, is_scaled
            )
            places = places.stacked(transfers.tensor_count)
            # Each member of a series adds its own first bin.
            places.buffer[(transfers.tensor_count > 1) & (places.buffer != UNSCALED)] = 0
        return self._flow(transfers, self.legs.hops.dst, views, places)

    def _write_flow(self, transfers: Transfers, numbers: _MemberNumbers) -> Flow:
        """The writing end of some transfers."""
        views = self._views(transfers, DESTINATION, numbers, first_buffer=0, bins=None)
        return self._flow(transfers, self.legs.hops.src, views, places=None)

    def _is_scaled(self, transfers: Transfers) -> NDArray[np.bool_]:
        """Which transfers have FP8 codes at exactly one of their two ends."""
        src_is_code = self.src_dtypes[transfers.tensor] == CODES[CODE_DTYPE]
        dst_is_code = transfers.dtype == CODES[CODE_DTYPE]
        return np.asarray(src_is_code != dst_is_code)

    def _views(
        self,
        transfers: Transfers,
        side: int,
        numbers: _MemberNumbers,
        first_buffer: int,
        bins: Ints | None,
    ) -> Views:
        """Where the transfers lie in one side's local tensors, which count from `first_buffer`.

        The members of series are entered in `numbers`, each with its piece's item of `bins`.
        """
        shard = self.shards[side]
        pieces = shard.pieces.views(shard.dtypes)
        pieces.buffer[:] += first_buffer
        corner = transfers.start - shard.pieces.start[transfers.piece]
        views = pieces.narrow(transfers.piece, corner, transfers.shape)
        views = views.stacked(transfers.tensor_count)

        rows, tensors, _ = transfers.members
        first_bin = np.zeros(len(rows), np.int64) if bins is None else bins[rows]
        members = np.column_stack([pieces.buffer[rows], pieces.offset[rows], tensors, first_bin])
        first_member_buffer = numbers.add(members)

        # A series steps ACROSS its members' buffers, each of which begins where its piece does.
        series = np.flatnonzero(transfers.tensor_count > 1)
        views.buffer[series] = first_member_buffer + transfers.first_member[series]
        views.offset[series] -= pieces.offset[transfers.piece[series]]
        views.strides[series, 0] = ACROSS
        return views

    def _flow(
        self, transfers: Transfers, peer_by_hop: Ints, views: Views, places: Views | None
    ) -> Flow:
        hops = self.legs.hops
        origin = self.src_dtypes[transfers.tensor]
        if self.rescaling:
            # Scaling gives the destination's dtype, so it does not count as a cast.
            origin = np.where(self._is_scaled(transfers), transfers.dtype, origin)
        return Flow(
            peer=peer_by_hop[transfers.hop],
            step=hops.step[transfers.hop],
            leg=hops.leg[transfers.hop],
            views=views,
            tensor=transfers.tensor,
            start=transfers.start,
            origin=origin,
            wire=transfers.dtype,
            places=places,
        )

    def _prove(self, writes: Sequence[tuple[Transfers, Flow]], members: SeriesMembers) -> None:
        """Prove, on the very views that will be written, that they cover the destination once.

        The first tensor of a list of members stands for the others. They have the same strides,
        and the native planner has shown that each of them gets every box once.
        """
        shard = self.shards[DESTINATION]
        is_represented = np.zeros(len(shard.pieces), bool)
        for transfers, _ in writes:
            is_represented[transfers.members.piece] = True
        for transfers, _ in writes:
            is_represented[transfers.members.piece[transfers.members.list_starts]] = False

        # A piece that another stands for counts as written whole.
        represented = shard.pieces[is_represented].views(shard.dtypes)
        covering = [represented.stacked(1), self.unwritten.stacked(1)]
        for transfers, flow in writes:
            views = flow.views[~is_represented[transfers.piece]]
            first_members = members.resolved(views, len(shard.locals))
            first_members.shape[:, 0] = 1
            covering.append(first_members)
        prove(self.rank, shard, *covering)


def _sorted(flow: Flow) -> Flow:
    """The flow by peer and step, and then by keys that are the same at both ends of a link."""
    keys = [flow.peer, flow.step, flow.tensor, flow.wire, *flow.start.T, *flow.views.shape.T]
    return flow[np.lexsort(keys[::-1])]
