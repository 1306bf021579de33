"""Intersects layouts. It hands their pieces to the native planner, and reads back transfers."""

import hashlib
import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pydist import _native
from pydist.core.dtypes import CODES
from pydist.core.errors import PydistError, some
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.views import Ints, Views
from pydist.core.layouts.box_table import BoxTable
from pydist.core.layouts.groups import ZERO_CENTERED, Shard
from pydist.core.layouts.layout import Layout, digest_of, index_of
from pydist.core.planning.flows import Listing
from pydist.core.planning.pairing import UNMOVED, pair_tensors
from pydist.core.planning.rank_work import End, RankWork, prove
from pydist.core.planning.scaling import Rescaling
from pydist.core.planning.summary import PlanSummary, summarise
from pydist.core.planning.tables import SOURCE, Batches, Legs, Side, batches_of
from pydist.core.values import arguments_of

Nodes: TypeAlias = Sequence[Hashable] | Mapping[int, Hashable]
_Held: TypeAlias = tuple[list[list[int]], Ints]

WAVE_BYTES = 5 << 18
"""The least that is worth relaying apart."""


class Planner:
    """What the code reads of a `ReshardPlan`. Get it with `planner_of`."""

    def __init__(
        self,
        src: Layout,
        dst: Sequence[Layout],
        nodes: Nodes | None,
        only: Sequence[str] | None,
        devices: Nodes | None = None,
    ) -> None:
        if not dst or not all(isinstance(layout, Layout) for layout in (src, *dst)):
            raise PydistError("a plan needs a source layout and at least one destination layout")
        taken = [rank for layout in dst for rank in layout.ranks]
        if len(set(taken)) < len(taken):
            raise PydistError("destination layouts share ranks; place each apart with with_ranks")
        if only is not None and not only:
            raise PydistError("only= is empty, so the plan would move nothing")
        self.src, self.dst, self.only = src, tuple(dst), only
        self.source = index_of(src)
        self.ranks = tuple(sorted({*src.ranks, *taken}))
        self.nodes = _number(nodes, self.ranks, "node")
        """By rank."""
        self._tiers = self.nodes[None]
        if devices is not None:
            numbers = self.nodes * len(self.nodes) + _number(devices, self.ranks, "device")
            self._tiers = np.stack([self.nodes, numbers])
        self._unlike = _alike(dst)
        indices = (index_of(layout).repeated_on(ranks) for layout, ranks in self._unlike)
        self._dst = tuple(Side(index, pair_tensors(self.source, index, only)) for index in indices)
        self._ndim = max(x.catalog.ndim for x in (self.source, *(s.layout for s in self._dst)))
        self._rescaling = Rescaling.of(self.source, self._dst, self._ndim)
        self._dtypes = self.source.dtypes
        """The source's, and then those of the scales that are made."""
        if self._rescaling:
            made = np.full(len(self.source.names), CODES["float32"])
            self._dtypes = np.insert(self._dtypes, -1, made)
        self._src = Side(self.source, np.full(len(self._dtypes), UNMOVED))
        for side in self._dst:
            self._src.ids[side.ids] = side.ids

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Those that make an equal plan."""
        nodes, *devices = self._tiers.tolist()
        return self.src, self.dst, nodes, self.only, *devices

    @property
    def moves(self) -> NDArray[np.bool_]:
        """Whether the plan reads each of the source's tensors. PADDING finds a last False."""
        return np.append(self._src.ids[: len(self.source.names)] != UNMOVED, False)

    def summary(self, link_gbps: float | None = None) -> PlanSummary:
        count = len(self.source.names)
        sides = [(layout, np.where(ids < count, ids, UNMOVED)) for layout, ids in self._dst]
        traffic = partial(_native.traffic, (*self._job, WAVE_BYTES))
        return summarise(self.source, sides, self._tiers, traffic, link_gbps)

    @cached_property
    def digest(self) -> str:
        """Equal on ranks that made the same plan."""
        layouts = [digest_of(self.src), *((digest_of(x), ranks) for x, ranks in self._unlike)]
        scheme = self._rescaling and self._rescaling.scheme
        facts = json.dumps([layouts, repr(scheme), self._tiers.tolist(), self.only is None])
        ids = b"".join(side.ids.tobytes() for side in self._dst)
        return hashlib.sha256(facts.encode() + ids).hexdigest()[:16]

    @cached_property
    def _box_table(self) -> BoxTable:
        box_table = self.source.box_table.widened(self._ndim)
        return self._rescaling.box_table_with_scales(box_table) if self._rescaling else box_table

    @cached_property
    def _batches(self) -> Batches:
        return batches_of(self._box_table.kinds, self._dtypes, self._dst, self._ndim)

    @property
    def _job(self) -> tuple[_Held, _Held, Ints, list[str], Ints]:
        batches, src = self._batches, (self.source.members, self._box_table.rows)
        samples = batches.tensors[batches.firsts, SOURCE] % max(len(self.source.names), 1)
        names = [self.source.names[tensor] for tensor in samples.tolist()]
        return src, batches.box_table, batches.wants, names, self._tiers

    def _end(self, side: Side, rank: int) -> End:
        nothing = Pieces.join([], 1)
        shard = Shard((), np.empty(0, np.int64), nothing, {}, nothing)
        shard = side.layout.shard(rank) if side.layout.holds(rank) else shard
        used = np.full(len(shard.locals), self.only is None)
        used[shard.pieces.local[side.ids[shard.pieces.tensor] != UNMOVED]] = True
        return End(shard, used)

    def _dst_side(self, rank: int) -> Side:
        return next((side for side in self._dst if side.layout.holds(rank)), self._dst[0])

    def ends(self, rank: int) -> tuple[End, End]:
        """What a rank holds of the source and of the destination."""
        return self._end(self._src, rank), self._end(self._dst_side(rank), rank)

    def work(self, rank: int, *, may_relay: bool = True) -> RankWork:
        """One rank's share, proven to write every element of its destination exactly once."""
        (sending, receiving), rescaling, scaling = self.ends(rank), self._rescaling, None
        job = (*self._job, WAVE_BYTES * may_relay)
        legs = Legs(rank, self._batches, *_native.legs(job, rank))
        src, dst = (
            replace(end.shard, pieces=end.shard.pieces.widened(self._ndim))
            for end in (sending, receiving)
        )
        views, untouched = (
            x.widened(self._ndim).views(dst.dtypes) for x in (dst.pieces, dst.untouched)
        )
        prove(rank, dst, views, untouched)
        is_relayed = (legs.hops.src == rank) & (legs.hops.is_relayed == 1)
        if rescaling:
            src, reads = (
                rescaling.extend(src),
                np.flatnonzero(legs.keeps | legs.sends & ~is_relayed),
            )
            reads = reads[np.unique(legs.hops.leg[reads], return_index=True)[1]]
            read = legs.transfers(reads, SOURCE, src.pieces, apart=True)
            scaling = rescaling.work(rank, src, read.row, read.start, read.shape)
            sending.used[scaling.stored[0].buffer] = True
        unmoved = views[self._dst_side(rank).ids[dst.pieces.tensor] == UNMOVED]
        others = Views.join([unmoved, untouched])
        return RankWork(
            rank,
            sending,
            receiving,
            views[(dst.pieces.tensor == PADDING) & receiving.used[dst.pieces.local]],
            self.only is None,
            all(ZERO_CENTERED in side.layout.settings for side in (self._src, *self._dst)),
            scaling,
            legs.traffic_bytes,
            legs.relays,
            Listing(rank, legs, (src, dst), self._dtypes, rescaling, others).flows,
        )


def _alike(layouts: Sequence[Layout]) -> list[tuple[Layout, list[int]]]:
    """Layouts that differ only in their ranks, such as engines, are planned as one."""
    found: dict[object, tuple[Layout, list[int]]] = {}
    for layout in layouts:
        key = len(layouts) > 1 and (type(layout), *(arguments_of(layout) | {"ranks": 0}).values())
        found.setdefault(key, (layout, []))[1].extend(layout.ranks)
    return list(found.values())


def _number(nodes: Nodes | None, ranks: Sequence[int], what: str) -> Ints:
    numbers = np.zeros(ranks[-1] + 1, np.int64)
    if nodes is not None:
        labels = (
            nodes if isinstance(nodes, Mapping) else dict(enumerate(islice(nodes, len(numbers))))
        )
        if absent := [rank for rank in ranks if rank not in labels]:
            raise PydistError(
                f"{what}s must give every rank's {what}, but lacks rank {some(absent)}"
            )
        known: dict[Hashable, int] = {}
        numbers[list(ranks)] = [known.setdefault(labels[rank], len(known)) for rank in ranks]
    return numbers
