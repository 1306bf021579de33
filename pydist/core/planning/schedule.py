"""Cuts a rank's transfers into rounds that fit its staging.

All that one rank sends another is one stream of bytes. Every stream is cut into the same number
of rounds, so both ends cut alike, every link stays busy, and a round is one legal NCCL batch.
A stream passes through a lane: a buffer of two slots, which the rounds use in turn.
"""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydist.core.dtypes import ITEMSIZES
from pydist.core.errors import PydistError
from pydist.core.geometry.partition import ceil_div, round_up
from pydist.core.geometry.views import Ints, Views, cut_at_multiples, cut_stream, groups
from pydist.core.planning.rank_work import Flow, RankWork
from pydist.core.planning.transforms import CAST, Transform

STAGING_BYTES = 256 << 20
ALIGN_BYTES = 16
"""The largest element. A cut at a multiple of this never splits one."""
OWN_MESSAGE_BYTES = 256 << 10
"""A transfer this large is worth a message of its own, which can then skip the staging."""
_LARGEST_GRAIN_BYTES = 256 << 10


class Streams(NamedTuple):
    """A flow laid out as a stream per peer."""

    flow: Flow
    begin_bytes: Ints
    """Of each transfer, in its stream."""
    link: Ints
    """Each transfer's stream."""
    peers: list[int]
    sizes_bytes: list[int]


def streams_of(work: RankWork, transform: Transform = CAST) -> tuple[Streams, Streams]:
    """Outbound, then inbound."""
    return _lay_out(work.src.moved, transform), _lay_out(work.dst.moved, transform)


def _lay_out(flow: Flow, transform: Transform) -> Streams:
    """Small transfers go first, so that they share messages."""
    flow = replace(flow, wire=transform.wire_dtypes(flow.origin, flow.wire))
    flow = flow[np.lexsort((flow.nbytes >= OWN_MESSAGE_BYTES, flow.peer))]
    peers, firsts, link = np.unique(flow.peer, return_index=True, return_inverse=True)
    sizes = -(-flow.nbytes // ALIGN_BYTES) * ALIGN_BYTES
    begin = np.cumsum(sizes) - sizes
    totals = np.add.reduceat(sizes, firsts)
    return Streams(flow, begin - begin[firsts][link], link, peers.tolist(), totals.tolist())


def without(streams: Streams, peers: Collection[int]) -> Streams:
    return _lay_out(streams.flow[~np.isin(streams.flow.peer, list(peers))], CAST)


def link_hashes(streams: Streams) -> dict[int, str]:
    """For each peer, a hash of the boxes in its stream, in their order and with their dtypes."""
    flow = streams.flow
    rows = np.column_stack(
        [flow.tensor, flow.wire, streams.begin_bytes, flow.start, flow.views.shape]
    )
    return {
        peer: hashlib.sha256(rows[index].astype("<i8").tobytes()).hexdigest()[:16]
        for peer, index in groups(flow.peer)
    }


def link_number(pair: tuple[int, int], digest: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{pair} {digest}".encode()).digest()[:8], "little")


class Budget(NamedTuple):
    """A rank's staging: two slots for all its links, and scratch for casts and device changes."""

    slot_bytes: int
    scratch_bytes: int

    @staticmethod
    def of(staging_bytes: int) -> "Budget":
        return Budget(staging_bytes * 3 // 8, staging_bytes // 4)


class Demand(NamedTuple):
    """What one rank asks of the common pace."""

    nbytes: int
    links: int
    slot_bytes: int

    @staticmethod
    def of(
        rank: int,
        streams: Iterable[Streams],
        staging_bytes: int,
        best_slot_bytes: int | None = None,
    ) -> "Demand":
        """A transport may have no use for as large a slot as the budget allows."""
        sizes = [size for each in streams for size in each.sizes_bytes]
        slot_bytes = Budget.of(staging_bytes).slot_bytes
        least = max(len(sizes), 2) * 2 * ALIGN_BYTES
        if slot_bytes < least:
            raise PydistError(
                f"staging_bytes={staging_bytes} is too small for rank {rank}'s "
                f"{len(sizes)} links; use at least {ceil_div(least * 8, 3)}"
            )
        if best_slot_bytes:
            slot_bytes = min(slot_bytes, max(best_slot_bytes, len(sizes) * OWN_MESSAGE_BYTES))
        return Demand(sum(sizes), len(sizes), slot_bytes)


class Pace(NamedTuple):
    """What all ranks agree on. A short stream moves a grain at a time and ends early."""

    rounds: int
    grain_bytes: int

    @staticmethod
    def of(demands: Iterable[Demand]) -> "Pace":
        busy = [demand for demand in demands if demand.links]
        grain = min([_LARGEST_GRAIN_BYTES, *(d.slot_bytes // (8 * d.links) for d in busy)])
        grain = max(grain // ALIGN_BYTES, 1) * ALIGN_BYTES
        # Rounding a link's quota up to a grain can cost each link one.
        rounds = (ceil_div(d.nbytes, d.slot_bytes - d.links * grain) for d in busy)
        return Pace(max(rounds, default=1), grain)

    def quotas(self, streams: Streams) -> list[int]:
        """The bytes that each stream moves in a round: half of its lane."""
        return [
            min(size, round_up(ceil_div(size, self.rounds), self.grain_bytes))
            for size in streams.sizes_bytes
        ]


class Message(NamedTuple):
    link: int
    local: int | None
    """The local tensor that it leaves or enters directly, or None for the link's lane."""
    offset_bytes: int
    nbytes: int


@dataclass(frozen=True, eq=False)
class Batch:
    """One round in one direction: copies between local tensors and lanes, and the messages."""

    live: Views
    staged: Views
    places: list[Views]
    """Those of the live views, if the flow has any."""
    messages: list[Message]


def _messages(streams: Streams, pace: Pace, direct: NDArray[np.bool_]) -> list[list[Message]]:
    """Bounds follow from sizes alone, so each end decides for itself what goes `direct`."""
    flow, quotas = streams.flow, np.array(pace.quotas(streams), np.int64)
    opens = (flow.nbytes >= OWN_MESSAGE_BYTES) | (streams.begin_bytes == 0)
    firsts, lasts = np.flatnonzero(opens), np.flatnonzero(np.roll(opens, -1))
    begin = streams.begin_bytes[firsts]
    size = (streams.begin_bytes + flow.nbytes)[lasts] - begin
    index, number, low, high = cut_at_multiples(begin, size, quotas[streams.link[firsts]])
    first = firsts[index]
    link = streams.link[first]
    in_lane = (begin[index] + low) % (2 * quotas[link])
    offset = np.where(direct[first], flow.views.offset[first] + low, in_lane)
    local = np.where(direct[first], flow.views.buffer[first], -1)
    rounds: list[list[Message]] = [[] for _ in range(pace.rounds)]
    for n, to, buffer, at, nbytes in np.stack(
        [number, link, local, offset, high - low], 1
    ).tolist():
        rounds[n].append(Message(to, None if buffer < 0 else buffer, at, nbytes))
    return rounds


def _by_round(number: Ints, rounds: int, sides: list[Views]) -> list[list[Views]]:
    chosen, nothing = dict(groups(number)), np.empty(0, np.int64)
    return [[side[chosen.get(n, nothing)] for side in sides] for n in range(rounds)]


def batches(streams: Streams, pace: Pace, reachable: NDArray[np.bool_]) -> list[Batch]:
    """`reachable` marks the transfers whose local tensor the transport could use as it is."""
    flow = streams.flow
    direct = reachable & (flow.nbytes >= OWN_MESSAGE_BYTES)
    direct &= flow.views.is_packed & (flow.views.dtype == flow.wire)
    quotas = np.array(pace.quotas(streams), np.int64)
    link, begin, rest = streams.link[~direct], streams.begin_bytes[~direct], flow[~direct]
    packed, itemsize = Views.packed(link, rest.wire, begin, rest.views.shape), ITEMSIZES[rest.wire]
    places = [] if rest.places is None else [rest.places]
    number, sides = cut_stream(
        begin // itemsize, quotas[link] // itemsize, rest.views, packed, *places
    )
    sides[1].offset[:] %= 2 * quotas[sides[1].buffer]
    rounds = zip(
        _by_round(number, pace.rounds, sides), _messages(streams, pace, direct), strict=True
    )
    return [Batch(x[0], x[1], x[2:], messages) for x, messages in rounds]


def local_copies(work: RankWork, pace: Pace) -> list[list[Views]]:
    """What a rank keeps, spread over the rounds to fill waits: both ends, and any places."""
    src, dst = work.src.kept.views, work.dst.kept.views
    numel = src.numel
    step = max(ceil_div(int(numel.sum()), pace.rounds), _LARGEST_GRAIN_BYTES)
    places = [] if work.src.kept.places is None else [work.src.kept.places]
    number, sides = cut_stream(np.cumsum(numel) - numel, step, src, dst, *places)
    return _by_round(number, pace.rounds, sides)
