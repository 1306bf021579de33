"""Intersects layouts. It hands their boxes to the native planner, and reads back transfers."""

import hashlib
import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pydist import _native
from pydist.core.dtypes import CODES
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.views import Ints, Views
from pydist.core.layouts.box_table import BoxTable
from pydist.core.layouts.groups import ZERO_CENTERED, Shard
from pydist.core.layouts.layout import Layout, digest_of, index_of
from pydist.core.memo import recall
from pydist.core.planning.flows import FlowBuilder
from pydist.core.planning.pairing import UNMOVED, pair_tensors
from pydist.core.planning.rank_work import LocalShard, RankWork, prove
from pydist.core.planning.scaling import Rescaling, Scaling
from pydist.core.planning.summary import PlanSummary, summarise
from pydist.core.planning.tables import (
    SOURCE,
    Legs,
    NativeLayout,
    PairedLayout,
    TensorBatches,
    batches_of,
)
from pydist.core.values import arguments_of

Nodes: TypeAlias = Sequence[Hashable] | Mapping[int, Hashable]
"""A label for each rank, which is equal for ranks on the same node, or on the same device."""

WAVE_BYTES = 5 << 18
"""Relayed data travels in waves, and this is the least that is worth a wave of its own."""


class _NativeJob(NamedTuple):
    """The native planner's input."""

    source: NativeLayout
    destinations: NativeLayout
    wants: Ints
    names: list[str]
    """For each want, the name of one of its tensors, for error messages."""
    locations: Ints
    wave_bytes: int
    """0 turns relaying off."""


class Planner:
    """What the code reads of a `ReshardPlan`. Get it with `planner_of`.

    Attributes:
        src, dst, only: The arguments, as they were given.
        source: The index of `src`.
        ranks: The ranks of all the layouts, in ascending order.
        nodes: The number of each rank's node, indexed by rank.
        keeps_work: Set it on a plan that is kept for later calls, so that `work` is listed once.
    """

    keeps_work = False

    def __init__(
        self,
        src: Layout,
        dst: Sequence[Layout],
        nodes: Nodes | None,
        only: Sequence[str] | None,
        devices: Nodes | None = None,
    ) -> None:
        _check_layouts(src, dst)
        dst_ranks = [rank for layout in dst for rank in layout.ranks]
        if len(set(dst_ranks)) < len(dst_ranks):
            raise PydistError("destination layouts share ranks; place each apart with with_ranks")
        _check_only(only)
        self.src = src
        self.dst = tuple(dst)
        self.only = only
        self.source = index_of(src)
        self.ranks = tuple(sorted({*src.ranks, *dst_ranks}))

        self.nodes = _number_labels(nodes, self.ranks, "node")
        self._locations = self.nodes[None]
        """A row of each rank's node. If devices are given, a second row numbers those."""
        if devices is not None:
            device_in_node = _number_labels(devices, self.ranks, "device")
            self._locations = np.stack([self.nodes, self.nodes * len(self.nodes) + device_in_node])

        self._distinct_dst = _group_alike(dst)
        self._destinations: list[PairedLayout] = []
        for layout, ranks in self._distinct_dst:
            index = index_of(layout).repeated_on(ranks)
            self._destinations.append(PairedLayout(index, pair_tensors(self.source, index, only)))
        dst_ndims = [paired.layout.catalog.ndim for paired in self._destinations]
        self._ndim = max([self.source.catalog.ndim, *dst_ndims])

        self._rescaling = Rescaling.of(self.source, self._destinations, self._ndim)
        self._src_dtypes = self.source.dtypes
        """The dtypes of the source's tensors, and then those of any scales that are made."""
        if self._rescaling:
            scale_dtypes = np.full(len(self.source.names), CODES["float32"])
            self._src_dtypes = np.insert(self._src_dtypes, -1, scale_dtypes)

        # A source tensor is paired with itself if any destination needs it.
        moved_ids = np.full(len(self._src_dtypes), UNMOVED)
        for paired in self._destinations:
            moved_ids[paired.source_ids] = paired.source_ids
        self._paired_source = PairedLayout(self.source, moved_ids)

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The arguments that make an equal plan."""
        nodes, *devices = self._locations.tolist()
        return self.src, self.dst, nodes, self.only, *devices

    @property
    def moves(self) -> NDArray[np.bool_]:
        """Whether the plan reads each of the source's tensors. PADDING finds a last False."""
        source_ids = self._paired_source.source_ids[: len(self.source.names)]
        return np.append(source_ids != UNMOVED, False)

    def summary(self, link_gbps: float | None = None) -> PlanSummary:
        """The whole plan in numbers, as `ReshardPlan.summary` describes it."""
        # Scales that are made on the way have no tensor in the source to gather.
        tensor_count = len(self.source.names)
        destinations = [
            PairedLayout(layout, np.where(source_ids < tensor_count, source_ids, UNMOVED))
            for layout, source_ids in self._destinations
        ]
        count_traffic = partial(_native.traffic, self._job(WAVE_BYTES))
        return summarise(self.source, destinations, self._locations, count_traffic, link_gbps)

    @cached_property
    def digest(self) -> str:
        """A hash that is equal on ranks that made the same plan."""
        layouts: list[object] = [digest_of(self.src)]
        layouts += [(digest_of(layout), ranks) for layout, ranks in self._distinct_dst]
        scheme = self._rescaling.scheme if self._rescaling else None
        facts = json.dumps([layouts, repr(scheme), self._locations.tolist(), self.only is None])
        pairings = b"".join(paired.source_ids.tobytes() for paired in self._destinations)
        return hashlib.sha256(facts.encode() + pairings).hexdigest()[:16]

    def ends(self, rank: int) -> tuple[LocalShard, LocalShard]:
        """What a rank holds of the source and of the destination."""
        src = _shard_in(self._paired_source, rank, is_full=self.only is None)
        dst = _shard_in(self._destination_of(rank), rank, is_full=self.only is None)
        return src, dst

    def work(self, rank: int, *, may_relay: bool = True) -> RankWork:
        """One rank's share, proven to write every element of its destination exactly once."""
        new_work = partial(self._new_work, rank, may_relay)
        return recall(self, "work", (rank, may_relay), new_work) if self.keeps_work else new_work()

    def _new_work(self, rank: int, may_relay: bool) -> RankWork:
        local_src, local_dst = self.ends(rank)
        box_rows, hop_rows = _native.legs(self._job(WAVE_BYTES if may_relay else 0), rank)
        legs = Legs(rank, self._batches, box_rows, hop_rows)
        src = self._widened(local_src.shard)
        dst = self._widened(local_dst.shard)

        # The pieces must cover the destination once. The transfers are proven when they are listed.
        dst_views = dst.pieces.views(dst.dtypes)
        untouched = dst.untouched.widened(self._ndim).views(dst.dtypes)
        prove(rank, dst, dst_views, untouched)

        scaling = None
        if self._rescaling:
            src = self._rescaling.extend(src)
            scaling = _scaling_of(self._rescaling, rank, legs, src)
            stored_scales, _ = scaling.stored
            local_src.used[stored_scales.buffer] = True

        is_unmoved = self._destination_of(rank).source_ids[dst.pieces.tensor] == UNMOVED
        unwritten = Views.join([dst_views[is_unmoved], untouched])
        builder = FlowBuilder(rank, legs, (src, dst), self._src_dtypes, self._rescaling, unwritten)
        is_padding = (dst.pieces.tensor == PADDING) & local_dst.used[dst.pieces.local]
        sides = (self._paired_source, *self._destinations)
        return RankWork(
            rank=rank,
            src=local_src,
            dst=local_dst,
            padding=dst_views[is_padding],
            is_full=self.only is None,
            within_megatron=all(ZERO_CENTERED in side.layout.settings for side in sides),
            scaling=scaling,
            traffic_bytes=legs.traffic_bytes,
            relays=legs.relays,
            make_flows=builder.flows,
        )

    @cached_property
    def _src_box_table(self) -> BoxTable:
        box_table = self.source.box_table.widened(self._ndim)
        return self._rescaling.box_table_with_scales(box_table) if self._rescaling else box_table

    @cached_property
    def _batches(self) -> TensorBatches:
        src_kinds = self._src_box_table.kinds
        return batches_of(src_kinds, self._src_dtypes, self._destinations, self._ndim)

    def _job(self, wave_bytes: int) -> _NativeJob:
        batches = self._batches
        names = self.source.names
        # Scales that are made on the way go by the name of their weight.
        samples = batches.tensors[batches.first_tensor, SOURCE] % max(len(names), 1)
        return _NativeJob(
            source=(self.source.members, self._src_box_table.rows),
            destinations=batches.destinations,
            wants=batches.wants.native_rows(),
            names=[names[tensor] for tensor in samples.tolist()],
            locations=self._locations,
            wave_bytes=wave_bytes,
        )

    def _destination_of(self, rank: int) -> PairedLayout:
        """The destination that holds a rank. Any will do for a rank that is in none."""
        for paired in self._destinations:
            if paired.layout.holds(rank):
                return paired
        return self._destinations[0]

    def _widened(self, shard: Shard) -> Shard:
        return replace(shard, pieces=shard.pieces.widened(self._ndim))


def local_shard_of(layout: Layout, rank: int, only: Sequence[str] | None = None) -> LocalShard:
    """What a rank holds of a layout, as a plan from it would see it, without making a plan.

    The local tensors that hold something which `only` selects are marked as used. The shard is
    empty if the layout does not have the rank.
    """
    _check_layouts(layout, [layout])
    _check_only(only)
    index = index_of(layout)
    if only is None:
        source_ids = np.append(np.arange(len(index.names)), UNMOVED)
    else:
        source_ids = pair_tensors(index, index, only)
    return _shard_in(PairedLayout(index, source_ids), rank, is_full=only is None)


def _check_layouts(src: Layout, dst: Sequence[Layout]) -> None:
    if not dst or not all(isinstance(layout, Layout) for layout in (src, *dst)):
        raise PydistError("a plan needs a source layout and at least one destination layout")


def _check_only(only: Sequence[str] | None) -> None:
    if only is not None and not only:
        raise PydistError("only= is empty, so the plan would move nothing")


def _shard_in(paired: PairedLayout, rank: int, *, is_full: bool) -> LocalShard:
    """A plan of the whole model uses every local tensor, even one that is all padding."""
    shard = paired.layout.shard(rank) if paired.layout.holds(rank) else _empty_shard()
    used = np.full(len(shard.locals), is_full)
    is_moved = paired.source_ids[shard.pieces.tensor] != UNMOVED
    used[shard.pieces.local[is_moved]] = True
    return LocalShard(shard, used)


def _empty_shard() -> Shard:
    nothing = Pieces.join([], 1)
    dtypes = np.empty(0, np.int64)
    return Shard(locals=(), dtypes=dtypes, pieces=nothing, first_rows={}, untouched=nothing)


def _scaling_of(rescaling: Rescaling, rank: int, legs: Legs, src: Shard) -> Scaling:
    """A rank's part in rescaling the legs that it reads from `src`, its extended shard."""
    hops = np.flatnonzero(legs.keeps | (legs.sends & (legs.hops.is_relayed != 1)))
    # A leg has the same boxes on all its hops, so one hop of each is enough.
    _, first_of_leg = np.unique(legs.hops.leg[hops], return_index=True)
    reads = legs.transfers(hops[first_of_leg], SOURCE, src.pieces, apart=True)
    return rescaling.work(rank, src, reads.piece, reads.start, reads.shape)


def _group_alike(layouts: Sequence[Layout]) -> list[tuple[Layout, list[int]]]:
    """Each distinct layout, with the ranks of all its copies.

    Layouts that differ only in their ranks, such as those of several engines, are planned as one.
    """
    if len(layouts) == 1:  # Spare it the hashing of its model.
        return [(layouts[0], list(layouts[0].ranks))]
    distinct: dict[object, tuple[Layout, list[int]]] = {}
    for layout in layouts:
        arguments = arguments_of(layout) | {"ranks": None}
        _, ranks = distinct.setdefault((type(layout), *arguments.values()), (layout, []))
        ranks.extend(layout.ranks)
    return list(distinct.values())


def _number_labels(labels: Nodes | None, ranks: Sequence[int], what: str) -> Ints:
    """Number the ranks' labels in order of appearance. The result is indexed by rank."""
    numbers = np.zeros(ranks[-1] + 1, np.int64)
    if labels is None:
        return numbers
    if not isinstance(labels, Mapping):
        # The sequence may be a range that no memory could hold.
        labels = dict(enumerate(islice(labels, len(numbers))))
    absent = [rank for rank in ranks if rank not in labels]
    if absent:
        raise PydistError(
            f"{what}s must give every rank's {what}, but lacks rank {abbreviate(absent)}"
        )
    known: dict[Hashable, int] = {}
    numbers[list(ranks)] = [known.setdefault(labels[rank], len(known)) for rank in ranks]
    return numbers
