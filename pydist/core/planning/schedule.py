"""Each round's copies between local tensors and lanes, and its messages."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pydist.core.dtypes import ITEMSIZES
from pydist.core.errors import PydistError
from pydist.core.geometry.partition import ceil_div
from pydist.core.geometry.views import (
    Ints,
    Views,
    boxes_of_ranges,
    counting,
    cut_at_multiples,
    cut_stream,
    groups,
)
from pydist.core.planning.rank_work import ANY_TIME, RankWork
from pydist.core.planning.routing import Route
from pydist.core.planning.streams import ALIGN_BYTES, Streams
from pydist.core.planning.tables import OWN_MESSAGE_BYTES

STAGING_BYTES = 256 << 20
PART_BYTES = 2 << 20
"""The least that a stream sends in a round, where the staging allows."""
LARGEST_GRAIN_BYTES = 256 << 10
_TURN = 0.754_877_666_246_692_7
"""Its multiples spread evenly, and are unrelated to those by which waves take turns."""


class Budget(NamedTuple):
    """A rank's staging: two slots for all its links, and scratch for casts and device changes."""

    slot_bytes: int
    scratch_bytes: int

    @staticmethod
    def of(staging_bytes: int) -> "Budget":
        return Budget(staging_bytes * 3 // 8, staging_bytes // 4)


class Routed(NamedTuple):
    """One direction of a rank's links."""

    rank: int
    streams: Streams
    routes: Sequence[Route]
    """By link."""

    @property
    def lanes(self) -> Ints:
        """By link. A shared lane is a link's own. Any other route has one for all its links."""
        known: dict[object, int] = {}
        keys = (link if route.is_shared else route for link, route in enumerate(self.routes))
        return np.array([known.setdefault(key, len(known)) for key in keys], np.int64)


Both: TypeAlias = tuple[Routed, Routed]
"""Outbound, then inbound."""


def _peaks(lane: Ints, time: Ints, nbytes: Ints, lanes: int) -> Ints:
    """The most that each lane carries at one time."""
    keys, index = np.unique(lane * (span := time.max(initial=0) + 1) + time, return_inverse=True)
    sums, peaks = np.zeros(len(keys), np.int64), np.zeros(lanes, np.int64)
    np.add.at(sums, index, nbytes)
    np.maximum.at(peaks, keys // span, sums)
    return peaks


class Demand(NamedTuple):
    """What one rank asks of the common pace."""

    free_bytes: int
    """Those that may go at any time."""
    step_bytes: int
    """The most that must go within one step."""
    steps: int
    streams: int
    """The most that are under way at once."""
    slot_bytes: int
    sends_messages: bool

    @staticmethod
    def of(both: Both, staging_bytes: int) -> "Demand":
        free = in_step = steps = count = 0
        for each in both:
            _, _, _, link, step, sizes, peers = each.streams
            is_free, lane = step == ANY_TIME, each.lanes[link]
            free += int(sizes[is_free].sum())
            in_step += int(
                _peaks(lane[~is_free], step[~is_free], sizes[~is_free], len(peers)).sum()
            )
            steps = max(steps, int(step.max(initial=0)) + 1)
            count += int(is_free.sum()) + len(each.streams.relaying)
        slot_bytes, least = Budget.of(staging_bytes).slot_bytes, max(count, 2) * 2 * ALIGN_BYTES
        if slot_bytes < least:
            raise PydistError(
                f"staging_bytes={staging_bytes} is too small for rank {both[0].rank}'s "
                f"{count} links; use at least {ceil_div(least * 8, 3)}"
            )
        routes = {*both[0].routes, *both[1].routes}
        best = max((route.best_slot_bytes or slot_bytes for route in routes), default=0)
        slot_bytes = min(slot_bytes, max(best, count * OWN_MESSAGE_BYTES))
        has_messages = not all(route.is_shared for route in routes)
        return Demand(free, in_step, steps, count, slot_bytes, has_messages)


class Pace(NamedTuple):
    """What all ranks agree on."""

    rounds: int
    steps: int = 1
    """Each has the same number of rounds."""
    grain_bytes: int = LARGEST_GRAIN_BYTES
    part_bytes: int = 0

    @staticmethod
    def choices(demands: Iterable[Demand]) -> "list[Pace]":
        """The best first. The last fits every rank, since all links move a little in each round."""
        busy = [demand for demand in demands if demand.streams]
        grain = min([LARGEST_GRAIN_BYTES, *(d.slot_bytes // (8 * d.streams) for d in busy)])
        grain = max(grain // ALIGN_BYTES, 1) * ALIGN_BYTES
        steps = max((demand.steps for demand in busy), default=1)
        # Rounding a part up to a grain can cost each stream one.
        needs = (
            ceil_div(d.step_bytes + ceil_div(d.free_bytes, steps), d.slot_bytes - d.streams * grain)
            for d in busy
        )
        least, slots = max(needs, default=1), [d.slot_bytes for d in busy if d.sends_messages]
        sure = Pace(least * steps, steps, grain)
        if not slots or sure.rounds == 1:
            return [sure]
        part = min(PART_BYTES, min(slots) // 4)
        counts = sorted({ceil_div(least * eighths, 8) for eighths in (8, 9, 11, 16)})
        return [*(Pace(n * steps, steps, grain, part >> x) for x in range(3) for n in counts), sure]


class Timetable:
    """When each part of one direction travels, and where it lies in its lane meanwhile."""

    def __init__(self, routed: Routed, pace: Pace) -> None:
        self.routed, self.pace, self.lanes = routed, pace, routed.lanes
        _, _, _, link, step, sizes, peers = routed.streams
        per_step, grain = pace.rounds // pace.steps, pace.grain_bytes
        span = np.where(step == ANY_TIME, pace.rounds, per_step)
        is_shared = np.array([route.is_shared for route in routed.routes], bool)[link]
        most = np.where(is_shared, span, np.clip(sizes // max(pace.part_bytes, 1), 1, span))
        self.part_bytes: Ints = np.minimum(sizes, -(-sizes // (most * grain)) * grain)
        """By stream."""
        self.counts: Ints = -(-sizes // self.part_bytes)
        self.firsts = np.cumsum(self.counts) - self.counts

        stream, nth = counting(self.counts)
        turn = ((routed.rank + np.array(peers, np.int64)) * _TURN % 1)[link] * span
        place = (nth * span[stream] + turn.astype(np.int64)[stream]) // self.counts[stream]
        self.round: Ints = np.maximum(step, 0)[stream] * per_step + place
        """By part."""
        self.link: Ints = link[stream]
        nbytes = np.minimum(self.part_bytes[stream], sizes[stream] - nth * self.part_bytes[stream])
        lane = self.lanes[self.link]
        self.slots_bytes = _peaks(lane, self.round, nbytes, self.lanes.max(initial=-1) + 1)
        """By lane. A lane is two slots, which the rounds use in turn."""
        order = np.argsort(key := lane * pace.rounds + self.round, kind="stable")
        begin = np.cumsum(nbytes[order]) - nbytes[order]
        self.offset_bytes: Ints = self.round % 2 * self.slots_bytes[lane]
        self.offset_bytes[order] += begin - begin[np.searchsorted(key[order], key[order])]


def first_fit(both: Both, demand: Demand, choices: Sequence[Pace], least: int) -> int:
    """The first of `choices`, from `least` on, at which this rank's lanes fit."""
    for number, pace in enumerate(choices[least:-1], least):
        if sum(Timetable(each, pace).slots_bytes.sum() for each in both) <= demand.slot_bytes:
            return number
    return len(choices) - 1


def common_fit(fits: Callable[[int], Iterable[int]]) -> int:
    """`fits` gives every rank's first fit from a number on. Returns one that suits them all."""
    least = 0
    while len(found := set(fits(least))) > 1:
        least = max(found)
    return found.pop()


def pace_for(ranks: Sequence[Both], staging_bytes: int) -> Pace:
    """What the ranks would agree on."""
    asked = [(both, Demand.of(both, staging_bytes)) for both in ranks]
    choices = Pace.choices(demand for _, demand in asked)
    return choices[common_fit(lambda least: (first_fit(*x, choices, least) for x in asked))]


MEAN_MESSAGE_BYTES = 1 << 20
LANE = -1


@dataclass(frozen=True, eq=False)
class Batch:
    """One round in one direction."""

    live: Views
    staged: Views
    places: list[Views]
    """Those of the live views, if the flow has any."""
    messages: Ints
    """Rows of link; the local tensor that it leaves or enters directly, or LANE; offset; bytes."""


def _alone(table: Timetable) -> NDArray[np.bool_]:
    """The transfers that share no message: the largest, for as long as messages stay large."""
    flow, stream, _, _, _, sizes, _ = table.routed.streams
    counts = np.bincount(stream, minlength=len(sizes))
    later = (np.cumsum(counts) - 1)[stream] - np.arange(len(stream))
    spare = np.maximum(sizes // MEAN_MESSAGE_BYTES - table.counts, 0)
    spare += spare == counts - 1
    return np.asarray((flow.message_bytes >= OWN_MESSAGE_BYTES) & (later < spare[stream]))


def _messages(table: Timetable, alone: NDArray[np.bool_], direct: NDArray[np.bool_]) -> list[Ints]:
    """Bounds follow from sizes alone, so each end decides for itself what goes `direct`."""
    streams, flow = table.routed.streams, table.routed.streams.flow
    opens = alone | (streams.begin_bytes == 0)
    firsts, lasts = np.flatnonzero(opens), np.flatnonzero(np.roll(opens, -1))
    begin = streams.begin_bytes[firsts]
    size = (streams.begin_bytes + flow.nbytes)[lasts] - begin
    index, nth, low, high = cut_at_multiples(begin, size, table.part_bytes[streams.stream[firsts]])
    first = firsts[index]
    stream = streams.stream[first]
    part = table.firsts[stream] + nth
    in_lane = table.offset_bytes[part] + (begin[index] + low) % table.part_bytes[stream]
    offset = np.where(direct[first], flow.views.offset[first] + low, in_lane)
    local = np.where(direct[first], flow.views.buffer[first], LANE)
    rows, order = np.stack([table.link[part], local, offset, high - low], 1), table.round[part]
    bounds = np.bincount(order, minlength=table.pace.rounds).cumsum()
    return np.split(rows[order.argsort(kind="stable")], bounds[:-1])


def _by_round(number: Ints, rounds: int, sides: list[Views]) -> list[list[Views]]:
    chosen, nothing = dict(groups(number)), [side[:0] for side in sides]
    return [[x[chosen[n]] for x in sides] if n in chosen else nothing for n in range(rounds)]


def batches(table: Timetable, reachable: NDArray[np.bool_]) -> list[Batch]:
    """`reachable` marks the transfers whose local tensor the transport could use as it is."""
    streams, flow, alone = table.routed.streams, table.routed.streams.flow, _alone(table)
    direct = reachable & alone & flow.views.is_packed & (flow.views.dtype == flow.wire)
    stream, begin, rest = streams.stream[~direct], streams.begin_bytes[~direct], flow[~direct]
    packed = Views.packed(table.lanes[streams.link[stream]], rest.wire, begin, rest.views.shape)
    itemsize, step = ITEMSIZES[rest.wire], table.part_bytes[stream]
    index, nth, low, high = cut_at_multiples(begin // itemsize, rest.views.numel, step // itemsize)
    box, start, shape = boxes_of_ranges(rest.views.shape[index], low, high)
    index, nth, places = index[box], nth[box], [] if rest.places is None else [rest.places]
    sides = [side.narrow(index, start, shape) for side in (rest.views, packed, *places)]
    part = table.firsts[stream[index]] + nth
    sides[1].offset[:] += table.offset_bytes[part] - nth * step[index]
    copies = _by_round(table.round[part], table.pace.rounds, sides)
    rounds = zip(copies, _messages(table, alone, direct), strict=True)
    return [Batch(x[0], x[1], x[2:], messages) for x, messages in rounds]


def local_copies(work: RankWork, rounds: int) -> list[list[Views]]:
    """What a rank keeps, spread over the rounds to fill waits: both ends, and any places."""
    src, dst = work.flows.kept
    numel = src.views.numel
    step = max(ceil_div(int(numel.sum()), rounds), LARGEST_GRAIN_BYTES)
    places = [] if src.places is None else [src.places]
    number, sides = cut_stream(np.cumsum(numel) - numel, step, src.views, dst.views, *places)
    return _by_round(number, rounds, sides)
