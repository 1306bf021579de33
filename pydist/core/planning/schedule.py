"""Spreads each stream over rounds that fit every rank's staging, and lists each round's work.

1. Each rank states its `StagingDemand`.
2. From all the demands, every rank makes the same list of `Schedule`s, the best first.
3. The ranks settle on the first schedule at which the buffers of all of them fit.
4. A `Timetable` cuts each stream into equal *parts*, which go in evenly spaced rounds. Both ends
   know the stream's size, and so cut alike. Where parts are messages they stay large, and the links
   take turns in one buffer.
5. `copies_by_round` and `local_copies` turn that into the copies and messages of each round.
"""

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
    cut_at_multiples,
    cut_stream,
    indices_by_key,
    repeat_with_index,
)
from pydist.core.planning.rank_work import ANY_TIME, RankWork
from pydist.core.planning.routing import Route
from pydist.core.planning.streams import ALIGN_BYTES, Streams
from pydist.core.planning.tables import OWN_MESSAGE_BYTES

STAGING_BYTES = 256 << 20
"""The default for the memory that a rank uses beyond its weights."""
PART_BYTES = 2 << 20
"""The least that a stream sends in a round, where the staging allows."""
LARGEST_GRAIN_BYTES = 256 << 10
"""The most for `Schedule.grain_bytes`."""
MEAN_MESSAGE_BYTES = 1 << 20
"""Transfers get messages of their own only while a stream's messages stay this large on average."""
STAGING = -1
"""In a message, in place of a local tensor's number: it goes through a staging buffer."""
_TURN = 0.754_877_666_246_692_7
"""Staggers the links. The fractions of its multiples spread evenly, and are unrelated to those by
which the waves of a relay take turns.
"""


class StagingBudget(NamedTuple):
    """How a rank divides its staging memory: into two slots, and scratch."""

    slot_bytes: int
    """The most that one round may hold, in all buffers together."""
    scratch_bytes: int
    """The room for casts and for moves between devices."""

    @staticmethod
    def of(staging_bytes: int) -> "StagingBudget":
        return StagingBudget(slot_bytes=staging_bytes * 3 // 8, scratch_bytes=staging_bytes // 4)


class RoutedStreams(NamedTuple):
    """A rank's streams in one direction, and the route that each link takes."""

    rank: int
    streams: Streams
    routes: Sequence[Route]

    @property
    def buffer_of_link(self) -> Ints:
        """Each link's buffer. A link in shared memory has its own; any other route has just one."""
        numbers: dict[int | Route, int] = {}
        buffers = []
        for link, route in enumerate(self.routes):
            owner = link if route.is_shared else route
            buffers.append(numbers.setdefault(owner, len(numbers)))
        return np.array(buffers, np.int64)


RankStreams: TypeAlias = tuple[RoutedStreams, RoutedStreams]
"""A rank's outbound streams and its inbound ones."""


def _peak_bytes(buffer: Ints, time: Ints, nbytes: Ints, buffer_count: int) -> Ints:
    """The most that each buffer holds at once, given the buffer, time and size of each load."""
    time_count = time.max(initial=0) + 1
    keys, key_of_load = np.unique(buffer * time_count + time, return_inverse=True)
    totals = np.zeros(len(keys), np.int64)
    np.add.at(totals, key_of_load, nbytes)
    peaks = np.zeros(buffer_count, np.int64)
    np.maximum.at(peaks, keys // time_count, totals)
    return peaks


class StagingDemand(NamedTuple):
    """What one rank asks of the common schedule. The ranks exchange these."""

    free_bytes: int
    """The bytes that may travel at any time."""
    step_bytes: int
    """The most bytes that must travel within one step."""
    steps: int
    streams: int
    """The most streams that are under way at once."""
    slot_bytes: int
    """The most that the rank wants to hold in one round."""
    sends_messages: bool
    """Whether any of its links takes a route without shared memory."""

    @staticmethod
    def of(rank_streams: RankStreams, staging_bytes: int) -> "StagingDemand":
        free_bytes = step_bytes = step_count = stream_count = 0
        for routed in rank_streams:
            streams = routed.streams
            is_free = streams.step == ANY_TIME
            is_timed = ~is_free
            peaks = _peak_bytes(
                buffer=routed.buffer_of_link[streams.link[is_timed]],
                time=streams.step[is_timed],
                nbytes=streams.sizes_bytes[is_timed],
                buffer_count=len(streams.peers),
            )
            free_bytes += int(streams.sizes_bytes[is_free].sum())
            step_bytes += int(peaks.sum())
            step_count = max(step_count, int(streams.step.max(initial=0)) + 1)
            stream_count += int(is_free.sum()) + len(streams.relaying)

        outbound, inbound = rank_streams
        slot_bytes = StagingBudget.of(staging_bytes).slot_bytes
        least_slot_bytes = max(stream_count, 2) * 2 * ALIGN_BYTES
        if slot_bytes < least_slot_bytes:
            raise PydistError(
                f"staging_bytes={staging_bytes} is too small for rank {outbound.rank}'s "
                f"{stream_count} links; use at least {ceil_div(least_slot_bytes * 8, 3)}"
            )

        # Take no more than the routes gain from, but leave room for a message on every stream.
        routes = {*outbound.routes, *inbound.routes}
        useful_bytes = max((route.best_slot_bytes or slot_bytes for route in routes), default=0)
        useful_bytes = max(useful_bytes, stream_count * OWN_MESSAGE_BYTES)
        return StagingDemand(
            free_bytes=free_bytes,
            step_bytes=step_bytes,
            steps=step_count,
            streams=stream_count,
            slot_bytes=min(slot_bytes, useful_bytes),
            sends_messages=not all(route.is_shared for route in routes),
        )

    def rounds_per_step(self, step_count: int, grain_bytes: int) -> int:
        """The rounds that each step needs if every stream moves a little in every round."""
        needed_bytes = self.step_bytes + ceil_div(self.free_bytes, step_count)
        # Rounding a part up to a whole grain can cost each stream one grain.
        usable_bytes = self.slot_bytes - self.streams * grain_bytes
        return ceil_div(needed_bytes, usable_bytes)


class Schedule(NamedTuple):
    """How a run is divided into rounds. All ranks agree on it."""

    rounds: int
    steps: int = 1
    """The number of relay steps, each of which has the same number of rounds."""
    grain_bytes: int = LARGEST_GRAIN_BYTES
    """Streams are cut only at multiples of this."""
    part_bytes: int = 0
    """The least that a stream of messages sends at a time. With 0, it moves in every round."""

    @staticmethod
    def choices(demands: Iterable[StagingDemand]) -> "list[Schedule]":
        """The schedules to try, the best first.

        The last one fits every rank, since all links move a little in each round.
        """
        busy = [demand for demand in demands if demand.streams]
        step_count = max((demand.steps for demand in busy), default=1)

        # Rounding to grains may waste an eighth of a slot.
        grain_limits = [demand.slot_bytes // (8 * demand.streams) for demand in busy]
        grain_bytes = min([LARGEST_GRAIN_BYTES, *grain_limits])
        grain_bytes = max(grain_bytes // ALIGN_BYTES, 1) * ALIGN_BYTES

        needs = (demand.rounds_per_step(step_count, grain_bytes) for demand in busy)
        least_rounds = max(needs, default=1)
        fallback = Schedule(least_rounds * step_count, step_count, grain_bytes)
        message_slots = [demand.slot_bytes for demand in busy if demand.sends_messages]
        if not message_slots or fallback.rounds == 1:
            return [fallback]

        # Large parts fill the rounds unevenly. Try up to twice the rounds, then smaller parts.
        largest_part = min(PART_BYTES, min(message_slots) // 4)
        round_counts = sorted({ceil_div(least_rounds * eighths, 8) for eighths in (8, 9, 11, 16)})
        choices = []
        for part_bytes in (largest_part, largest_part // 2, largest_part // 4):
            for rounds in round_counts:
                choices.append(Schedule(rounds * step_count, step_count, grain_bytes, part_bytes))
        return [*choices, fallback]


class Timetable:
    """When each part of one direction's streams travels, and where it lies in its buffer meanwhile.

    Parts are numbered stream after stream.

    Attributes:
        buffer_of_link: For each link, its buffer.
        part_bytes: For each stream, the size of its parts. The last may be smaller.
        part_counts: For each stream, the number of its parts.
        first_part: For each stream, the number of its first part.
        round: For each part, the round in which it travels.
        link: For each part, its link.
        offset_bytes: For each part, where it lies in its buffer.
        slots_bytes: For each buffer, the size of one of its two slots.
    """

    def __init__(self, routed: RoutedStreams, schedule: Schedule) -> None:
        self.routed = routed
        self._schedule = schedule
        self.buffer_of_link = routed.buffer_of_link
        streams = routed.streams
        sizes = streams.sizes_bytes

        # A stream's span is the number of rounds that it may use: all, or those of its step.
        rounds_per_step = schedule.rounds // schedule.steps
        span = np.where(streams.step == ANY_TIME, schedule.rounds, rounds_per_step)
        first_round = np.maximum(streams.step, 0) * rounds_per_step

        self.part_bytes: Ints = self._part_sizes(span)
        self.part_counts: Ints = -(-sizes // self.part_bytes)
        self.first_part: Ints = np.cumsum(self.part_counts) - self.part_counts

        # Space the parts evenly over the span, and shift each link's by an amount that both of its
        # ends know, so that links take turns.
        stream, nth_part = repeat_with_index(self.part_counts)
        link_phase = (routed.rank + np.array(streams.peers, np.int64)) * _TURN % 1
        shift = (link_phase[streams.link] * span).astype(np.int64)
        round_in_span = (nth_part * span[stream] + shift[stream]) // self.part_counts[stream]
        self.round: Ints = first_round[stream] + round_in_span
        self.link: Ints = streams.link[stream]

        full_bytes = self.part_bytes[stream]
        nbytes = np.minimum(full_bytes, sizes[stream] - nth_part * full_bytes)
        buffer = self.buffer_of_link[self.link]
        buffer_count = self.buffer_of_link.max(initial=-1) + 1
        self.slots_bytes = _peak_bytes(buffer, self.round, nbytes, buffer_count)
        self.offset_bytes: Ints = self._offsets(buffer, nbytes)

    @property
    def schedule(self) -> Schedule:
        return self._schedule

    def _part_sizes(self, span: Ints) -> Ints:
        """Each stream's part size: as small as its span allows, except that messages stay large."""
        streams, schedule = self.routed.streams, self.schedule
        sizes = streams.sizes_bytes
        is_shared = np.array([route.is_shared for route in self.routed.routes], bool)
        most_messages = np.clip(sizes // max(schedule.part_bytes, 1), 1, span)
        most_parts = np.where(is_shared[streams.link], span, most_messages)
        grains = -(-sizes // (most_parts * schedule.grain_bytes))
        part_bytes: Ints = np.minimum(sizes, grains * schedule.grain_bytes)
        return part_bytes

    def _offsets(self, buffer: Ints, nbytes: Ints) -> Ints:
        """Lay the parts of each buffer and round end to end, in the slot that the round uses."""
        offsets: Ints = self.round % 2 * self.slots_bytes[buffer]
        key = buffer * self.schedule.rounds + self.round
        order = np.argsort(key, kind="stable")
        begin = np.cumsum(nbytes[order]) - nbytes[order]
        first_with_key = np.searchsorted(key[order], key[order])
        offsets[order] += begin - begin[first_with_key]
        return offsets


def first_fit(
    rank_streams: RankStreams, demand: StagingDemand, choices: Sequence[Schedule], least: int
) -> int:
    """The number of the first of `choices`, from `least` on, at which this rank's buffers fit."""
    for number, schedule in enumerate(choices[least:-1], start=least):
        needed_bytes = sum(Timetable(routed, schedule).slots_bytes.sum() for routed in rank_streams)
        if needed_bytes <= demand.slot_bytes:
            return number
    return len(choices) - 1


def common_fit(fits: Callable[[int], Iterable[int]]) -> int:
    """The number of the first schedule that fits all ranks.

    `fits(least)` gives every rank's `first_fit`. A rank that fits one schedule need not fit a later
    one, so the ranks are asked again until they all give the same answer.
    """
    answers = set(fits(0))
    while len(answers) > 1:
        answers = set(fits(max(answers)))
    return answers.pop()


def schedule_for(ranks: Sequence[RankStreams], staging_bytes: int) -> Schedule:
    """The schedule that the ranks would agree on, worked out in one process."""
    demands = [StagingDemand.of(rank_streams, staging_bytes) for rank_streams in ranks]
    choices = Schedule.choices(demands)

    def fits(least: int) -> Iterable[int]:
        for rank_streams, demand in zip(ranks, demands, strict=True):
            yield first_fit(rank_streams, demand, choices, least)

    return choices[common_fit(fits)]


@dataclass(frozen=True, eq=False)
class RoundCopies:
    """One round in one direction: the copies into or out of staging, and the messages."""

    live: Views
    """Boxes of the local tensors."""
    staged: Views
    """Where each of those boxes lies in a staging buffer."""
    places: list[Views]
    """The places of the live views, as in `Scaling`. It is empty if the flow has none."""
    messages: Ints
    """A row for each message: its link; the local tensor that it leaves or enters directly, or
    STAGING; its offset in that tensor or buffer, in bytes; and its size in bytes.
    """


def copies_by_round(table: Timetable, reachable: NDArray[np.bool_]) -> list[RoundCopies]:
    """The copies and messages of each round.

    `reachable` marks the transfers whose local tensor the transport could use as it is. Those skip
    the buffer if they are also a message of their own, contiguous, and in the dtype that travels.
    """
    flow = table.routed.streams.flow
    is_alone = _has_own_message(table)
    is_direct = reachable & is_alone & flow.views.is_packed & (flow.views.dtype == flow.wire)
    copies = _staged_copies(table, ~is_direct)
    messages = _messages(table, is_alone, is_direct)
    return [
        RoundCopies(live, staged, places, round_messages)
        for (live, staged, *places), round_messages in zip(copies, messages, strict=True)
    ]


def local_copies(work: RankWork, rounds: int) -> list[list[Views]]:
    """What a rank keeps, spread over the rounds so that it fills their waits.

    Each round has the source's views, the destination's, and the places if there are any.
    """
    src, dst = work.flows.kept
    numel = src.views.numel
    numel_per_round = max(ceil_div(int(numel.sum()), rounds), LARGEST_GRAIN_BYTES)
    sides = [src.views, dst.views]
    if src.places is not None:
        sides.append(src.places)
    round_of_box, sides = cut_stream(np.cumsum(numel) - numel, numel_per_round, *sides)
    return _split_by_round(round_of_box, rounds, sides)


def _has_own_message(table: Timetable) -> NDArray[np.bool_]:
    """Which transfers share no message: a stream's largest, for as long as messages stay large."""
    streams = table.routed.streams
    stream = streams.stream
    transfer_counts = np.bincount(stream, minlength=len(streams.sizes_bytes))
    # The largest transfers are the last of their stream.
    last_transfer = np.cumsum(transfer_counts) - 1
    place_from_end = last_transfer[stream] - np.arange(len(stream))

    # Each part is a message already, and each transfer that is set apart adds one.
    extra_messages = np.maximum(streams.sizes_bytes // MEAN_MESSAGE_BYTES - table.part_counts, 0)
    # If only one transfer is left over, it is alone at no cost.
    extra_messages += extra_messages == transfer_counts - 1
    is_large = streams.flow.message_bytes >= OWN_MESSAGE_BYTES
    return np.asarray(is_large & (place_from_end < extra_messages[stream]))


def _staged_copies(table: Timetable, is_staged: NDArray[np.bool_]) -> list[list[Views]]:
    """For each round, the live views, their views in staging, and the places if there are any."""
    streams = table.routed.streams
    flow = streams.flow[is_staged]
    stream = streams.stream[is_staged]
    begin_bytes = streams.begin_bytes[is_staged]
    buffer = table.buffer_of_link[streams.link[stream]]
    sides = [flow.views, Views.packed(buffer, flow.wire, begin_bytes, flow.views.shape)]
    if flow.places is not None:
        sides.append(flow.places)

    # Cut each transfer wherever a part ends, and each of the resulting ranges into boxes.
    itemsize = ITEMSIZES[flow.wire]
    part_bytes = table.part_bytes[stream]
    transfer, nth_part, low, high = cut_at_multiples(
        begin_bytes // itemsize, flow.views.numel, part_bytes // itemsize
    )
    range_of_box, start, shape = boxes_of_ranges(flow.views.shape[transfer], low, high)
    transfer = transfer[range_of_box]
    nth_part = nth_part[range_of_box]
    live, staged, *places = (side.narrow(transfer, start, shape) for side in sides)

    # The staged offsets count from the start of the stream. Move them to where each part lies.
    part = table.first_part[stream[transfer]] + nth_part
    staged.offset[:] += table.offset_bytes[part] - nth_part * part_bytes[transfer]
    return _split_by_round(table.round[part], table.schedule.rounds, [live, staged, *places])


def _messages(
    table: Timetable, is_alone: NDArray[np.bool_], is_direct: NDArray[np.bool_]
) -> list[Ints]:
    """Each round's `RoundCopies.messages`.

    Their bounds follow from sizes alone, so each end decides for itself what skips its buffer.
    """
    streams = table.routed.streams
    flow = streams.flow

    # A bundle is the transfers that share messages: one that is alone, or those at a stream's head.
    opens_bundle = is_alone | (streams.begin_bytes == 0)
    firsts = np.flatnonzero(opens_bundle)
    lasts = np.flatnonzero(np.roll(opens_bundle, -1))
    bundle_begin = streams.begin_bytes[firsts]
    bundle_bytes = (streams.begin_bytes + flow.nbytes)[lasts] - bundle_begin

    # A message is what a bundle has in one part.
    bundle, nth_part, low, high = cut_at_multiples(
        bundle_begin, bundle_bytes, table.part_bytes[streams.stream[firsts]]
    )
    transfer = firsts[bundle]
    stream = streams.stream[transfer]
    part = table.first_part[stream] + nth_part
    buffer_offset = (
        table.offset_bytes[part] + (bundle_begin[bundle] + low) % table.part_bytes[stream]
    )
    offset = np.where(is_direct[transfer], flow.views.offset[transfer] + low, buffer_offset)
    local = np.where(is_direct[transfer], flow.views.buffer[transfer], STAGING)
    rows = np.stack([table.link[part], local, offset, high - low], axis=1)

    round_of_message = table.round[part]
    round_ends = np.bincount(round_of_message, minlength=table.schedule.rounds).cumsum()
    return np.split(rows[round_of_message.argsort(kind="stable")], round_ends[:-1])


def _split_by_round(round_of_box: Ints, rounds: int, sides: list[Views]) -> list[list[Views]]:
    """For each round, the boxes that it has of each side."""
    idle = [side[:0] for side in sides]
    by_round = [idle] * rounds
    for number, boxes in indices_by_key(round_of_box):
        by_round[number] = [side[boxes] for side in sides]
    return by_round
