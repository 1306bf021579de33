"""Each round's copies between local tensors and lanes, and its messages."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pydist.core.dtypes import ITEMSIZES
from pydist.core.geometry.partition import ceil_div
from pydist.core.geometry.views import (
    Ints,
    Views,
    boxes_of_ranges,
    cut_at_multiples,
    cut_stream,
    groups,
)
from pydist.core.planning.legs import OWN_MESSAGE_BYTES
from pydist.core.planning.pace import LARGEST_GRAIN_BYTES, Timetable
from pydist.core.planning.rank_work import RankWork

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
