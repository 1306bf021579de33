"""Intersects layouts. It hands their pieces to the native planner, and reads back transfers."""

import hashlib
import json
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pydist import _native
from pydist.core.dtypes import CODES, ITEMSIZES
from pydist.core.errors import PydistError, some
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.views import Ints, Views
from pydist.core.layouts.groups import ZERO_CENTERED, Shard
from pydist.core.layouts.index import LayoutIndex
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.layouts.records import to_record
from pydist.core.models.block_fp8 import CODE
from pydist.core.planning.pairing import UNMOVED, pair_tensors
from pydist.core.planning.rank_work import End, Flow, RankWork, prove
from pydist.core.planning.scaling import Rescaling
from pydist.core.planning.summary import PlanSummary, summarise

Nodes: TypeAlias = Sequence[Hashable] | Mapping[int, Hashable]


class _Side(NamedTuple):
    layout: LayoutIndex
    ids: Ints
    """The source's number for each of the layout's tensors, or UNMOVED."""

    def shard(self, rank: int) -> Shard:
        if self.layout.holds(rank):
            return self.layout.shard(rank)
        return Shard((), np.empty(0, np.int64), Pieces.join([], 1), {}, Pieces.join([], 1))


class _Offer(NamedTuple):
    """Pieces as the native planner takes them, numbered in a way that keeps their order."""

    groups: list[tuple[list[int], Ints]]
    rows: Ints
    """By that number, a piece's row in the planning rank's shard, if it is there."""
    dtypes: Ints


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
            self._tiers = np.stack([numbers, self.nodes])
        self._dst = tuple(
            _Side(index, pair_tensors(self.source, index, only)) for index in map(index_of, dst)
        )
        self._ndim = max(x.catalog.ndim for x in (self.source, *(s.layout for s in self._dst)))
        self._rescaling = Rescaling.of(self.source, self._dst, self._ndim)
        self._dtypes = self.source.dtypes
        """The source's, and then those of the scales that are made."""
        if self._rescaling:
            made = np.full(len(self.source.names), CODES["float32"])
            self._dtypes = np.insert(self._dtypes, -1, made)
        self._src = _Side(self.source, np.full(len(self._dtypes), UNMOVED))
        for side in self._dst:
            self._src.ids[side.ids] = side.ids

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Those that make an equal plan."""
        *devices, nodes = self._tiers.tolist()
        return self.src, self.dst, nodes, self.only, *devices

    @property
    def moves(self) -> NDArray[np.bool_]:
        """Whether the plan reads each of the source's tensors. PADDING finds a last False."""
        return np.append(self._src.ids[: len(self.source.names)] != UNMOVED, False)

    def summary(self) -> PlanSummary:
        wanted, count = np.asarray(self._src.ids != UNMOVED), len(self.source.names)
        src, dst = (self._offer(sides, wanted, None) for sides in ([self._src], self._dst))
        sides = [(layout, np.where(ids < count, ids, UNMOVED)) for layout, ids in self._dst]
        return summarise(self.source, sides, self.nodes, self._intersect(src, dst, None))

    @cached_property
    def digest(self) -> str:
        """Equal on ranks that made the same plan. Configs may differ in what moves no byte."""
        records = [to_record(layout) for layout in (self.src, *self.dst)]
        for record in records:
            del record.get("base", record)["model"]["config_json"]
        scheme = self._rescaling and self._rescaling.scheme
        facts = json.dumps([records, repr(scheme), self._tiers.tolist(), self.only is None])
        ids = b"".join(side.ids.tobytes() for side in self._dst)
        return hashlib.sha256(facts.encode() + ids).hexdigest()[:16]

    def _offer(
        self,
        sides: Sequence[_Side],
        wanted: NDArray[np.bool_],
        own: tuple[_Side, Shard] | None,
    ) -> _Offer:
        """The planning rank's own pieces, and those of the other groups' that are `wanted`."""
        groups, count = [], 0
        rows, dtypes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for side in sides:
            ranks = np.array(side.layout.ranks)
            firsts = own[1].firsts if own and own[0] is side else {}
            for index, group in enumerate(side.layout.groups):
                if index not in firsts and not wanted.any():
                    continue
                pieces = group.pieces().widened(self._ndim)
                if self._rescaling and side is self._src:
                    pieces = self._rescaling.with_scales(pieces)
                ids = side.ids[pieces.tensor]
                chosen = np.flatnonzero(ids != UNMOVED if index in firsts else wanted[ids])
                pieces, numbers = pieces[chosen], count + np.arange(len(chosen))
                rows.append(chosen + firsts.get(index, 0))
                dtypes.append(
                    (self._dtypes if side is self._src else side.layout.dtypes)[pieces.tensor]
                )
                table = [ids[chosen], numbers, ITEMSIZES[dtypes[-1]], pieces.start, pieces.shape]
                members = ranks[np.asarray(group.members)].tolist()
                groups.append((members, np.ascontiguousarray(np.column_stack(table))))
                count += len(chosen)
        return _Offer(groups, np.concatenate(rows), np.concatenate(dtypes))

    def _intersect(self, src: _Offer, dst: _Offer, rank: int | None) -> Ints:
        return _native.plan(src.groups, dst.groups, self._tiers, self.source.names * 2, rank)

    def work(self, rank: int) -> RankWork:
        """One rank's transfers, proven to write every element of its destination exactly once."""
        dst_side = next((s for s in self._dst if s.layout.holds(rank)), self._dst[0])
        given, dst, rescaling = self._src.shard(rank), dst_side.shard(rank), self._rescaling
        src, scaling = rescaling.extend(given) if rescaling else given, None
        held, needed = np.zeros((2, len(self._src.ids)), bool)
        held[self._src.ids[src.pieces.tensor]] = needed[dst_side.ids[dst.pieces.tensor]] = True
        held[UNMOVED] = needed[UNMOVED] = False
        src_offer = self._offer([self._src], held | needed, (self._src, src))
        dst_offer = self._offer(self._dst, held, (dst_side, dst))
        transfers = self._intersect(src_offer, dst_offer, rank)

        def end(side: _Side, shard: Shard, offer: _Offer, column: int) -> End:
            """`column` is 0 for the sending end of the transfers and 1 for the receiving end."""
            nonlocal scaling
            mine = transfers[transfers[:, column] == rank]
            start, shape = np.hsplit(mine[:, 4:], 2)
            order = np.lexsort((*start.T[::-1], mine[:, 3], mine[:, 1 - column]))
            mine, start, shape = mine[order], start[order], shape[order]
            pieces, row = shard.pieces.widened(self._ndim), offer.rows[mine[:, 2 + column]]
            views = pieces.views(shard.dtypes).narrow(row, start - pieces.start[row], shape)
            tensor = side.ids[pieces.tensor[row]]
            origin, wire, places = self._dtypes[tensor], dst_offer.dtypes[mine[:, 3]], None
            if rescaling:
                is_scaled = (origin == CODES[CODE]) != (wire == CODES[CODE])
                origin = np.where(is_scaled, wire, origin)
                if column == 0:
                    places = rescaling.places(shard, row, start, shape, is_scaled)
                    scaling = rescaling.work(rank, shard, row, start, shape)
            flow = Flow(mine[:, 1 - column], views, tensor, start, origin, wire, places)
            used = np.full(len(shard.locals), self.only is None)
            used[pieces.local[side.ids[pieces.tensor] != UNMOVED]] = True
            if column == 0 and scaling:
                used[scaling.stored[0].buffer] = True
                shard, used = given, used[:-1]
            return End(shard, used, flow[flow.peer == rank], flow[flow.peer != rank])

        sending, receiving = end(self._src, src, src_offer, 0), end(dst_side, dst, dst_offer, 1)
        views = dst.pieces.widened(self._ndim).views(dst.dtypes)
        padding = (dst.pieces.tensor == PADDING) & receiving.used[dst.pieces.local]
        alike = all(ZERO_CENTERED in side.layout.settings for side in (self._src, *self._dst))
        work = RankWork(rank, sending, receiving, views[padding], self.only is None, alike, scaling)
        unmoved = views[(dst_side.ids[dst.pieces.tensor] == UNMOVED) & ~padding]
        prove(work, Views.join([unmoved, dst.untouched.widened(self._ndim).views(dst.dtypes)]))
        return work


def _number(nodes: Nodes | None, ranks: Sequence[int], what: str) -> Ints:
    numbers = np.zeros(ranks[-1] + 1, np.int64)
    if nodes is not None:
        labels = nodes if isinstance(nodes, Mapping) else dict(enumerate(nodes))
        if absent := [rank for rank in ranks if rank not in labels]:
            raise PydistError(
                f"{what}s must give every rank's {what}, but lacks rank {some(absent)}"
            )
        known: dict[Hashable, int] = {}
        numbers[list(ranks)] = [known.setdefault(labels[rank], len(known)) for rank in ranks]
    return numbers
