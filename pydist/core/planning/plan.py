"""Plans: what each rank keeps, sends and receives to turn one layout into another."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pydist import _native
from pydist.core.buffers.intervals import Ints
from pydist.core.dtypes import ITEMSIZES
from pydist.core.errors import PydistError, some
from pydist.core.layouts.groups import PADDING, Pieces, Shard
from pydist.core.layouts.layout import Layout
from pydist.core.planning.pairing import UNMOVED, pair_tensors
from pydist.core.planning.rank_work import End, Flow, Work, prove
from pydist.core.planning.summary import PlanSummary, summarise
from pydist.core.values import whole

Nodes: TypeAlias = Sequence[Hashable] | Mapping[int, Hashable]
_NO_PART_OF_A_PLAN: dict[str, Any] = {"given_ranks": True, "model": {"config_json"}}


@dataclass(frozen=True, eq=False)
class RankPlan:
    """One rank's share of a plan. Bytes are counted in the destination's dtypes."""

    rank: int
    kept_bytes: int
    sent_bytes: int
    received_bytes: int
    _work: Work = field(repr=False)


class _Side(NamedTuple):
    layout: Layout
    ids: Ints
    """The source's number for each of the layout's tensors, or UNMOVED."""

    def shard(self, rank: int) -> Shard:
        if rank in self.layout._positions:
            return self.layout._shard(rank)
        return Shard((), np.empty(0, np.int64), Pieces.join([], 1), {})


class _Offer(NamedTuple):
    """Pieces as the native planner takes them, numbered in a way that keeps their order."""

    parts: list[tuple[list[int], Ints]]
    rows: Ints
    """By that number, a piece's row in the planning rank's shard, if it is there."""
    dtypes: Ints


class ReshardPlan:
    """What `plan_reshard` returns. Every process can make the same plan with no communication."""

    def __init__(
        self, src: Layout, dst: Sequence[Layout], nodes: Nodes | None, only: Sequence[str] | None
    ) -> None:
        if not dst or not all(isinstance(layout, Layout) for layout in (src, *dst)):
            raise PydistError("a plan needs a source layout and at least one destination layout")
        taken = [rank for layout in dst for rank in layout.ranks]
        if len(set(taken)) < len(taken):
            raise PydistError("destination layouts share ranks; place each apart with with_ranks")
        if only is not None and not only:
            raise PydistError("only= is empty, so the plan would move nothing")
        self._ranks = tuple(sorted({*src.ranks, *taken}))
        self._nodes = _number_nodes(nodes, self._ranks)
        self._only = only
        self._ndim = max(layout.model._ndim for layout in (src, *dst))
        self._dst = tuple(_Side(layout, pair_tensors(src, layout, only)) for layout in dst)
        self._src = _Side(src, np.full(len(src._codes), UNMOVED))
        for side in self._dst:
            self._src.ids[side.ids] = side.ids

    def __repr__(self) -> str:
        return f"<ReshardPlan over {len(self._ranks)} ranks>"

    def for_rank(self, rank: int) -> RankPlan:
        """One rank's share, proven to write every element of its destination exactly once."""
        work = self._work(whole(rank, "rank", least=0))
        flows = (work.dst.kept, work.src.moved, work.dst.moved)
        kept, sent, received = (int(flow.nbytes.sum()) for flow in flows)
        return RankPlan(work.rank, kept, sent, received, work)

    def summary(self) -> PlanSummary:
        """Memory and traffic over all ranks."""
        everything = self._src.ids != UNMOVED
        src, dst = (self._offer(sides, everything, None) for sides in ([self._src], self._dst))
        traffic = self._intersect(src, dst, None)
        return summarise(self._src.layout, self._dst, self._nodes, traffic)

    @cached_property
    def _digest(self) -> str:
        """Equal on ranks that made the same plan. Configs may differ in what moves no byte."""
        texts = [
            (side.layout.ranks, side.layout.model_dump_json(exclude=_NO_PART_OF_A_PLAN))
            for side in (self._src, *self._dst)
        ]
        facts = repr((texts, self._nodes.tolist(), self._src.ids.tolist(), self._only is None))
        ids = b"".join(side.ids.tobytes() for side in self._dst)
        return hashlib.sha256(facts.encode() + ids).hexdigest()[:16]

    def _offer(
        self,
        sides: Sequence[_Side],
        wanted: NDArray[np.bool_],
        own: tuple[_Side, Shard] | None,
    ) -> _Offer:
        """The planning rank's own pieces, and those of the other parts' that are `wanted`."""
        parts, count = [], 0
        rows, dtypes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for side in sides:
            ranks = np.array(side.layout.ranks)
            firsts = own[1].firsts if own and own[0] is side else {}
            for index, part in enumerate(side.layout._parts):
                if index not in firsts and not wanted.any():
                    continue
                pieces = part.pieces().widened(self._ndim)
                ids = side.ids[pieces.tensor]
                chosen = np.flatnonzero(ids != UNMOVED if index in firsts else wanted[ids])
                pieces, numbers = pieces[chosen], count + np.arange(len(chosen))
                rows.append(chosen + firsts.get(index, 0))
                dtypes.append(side.layout._codes[pieces.tensor])
                table = [ids[chosen], numbers, ITEMSIZES[dtypes[-1]], pieces.start, pieces.shape]
                members = ranks[np.asarray(part.members)].tolist()
                parts.append((members, np.ascontiguousarray(np.column_stack(table))))
                count += len(chosen)
        return _Offer(parts, np.concatenate(rows), np.concatenate(dtypes))

    def _intersect(self, src: _Offer, dst: _Offer, rank: int | None) -> Ints:
        names = self._src.layout.model._names
        return _native.plan(src.parts, dst.parts, self._nodes, names, rank)

    def _work(self, rank: int) -> Work:
        dst_side = next((s for s in self._dst if rank in s.layout._positions), self._dst[0])
        src, dst = self._src.shard(rank), dst_side.shard(rank)
        held, needed = np.zeros((2, len(self._src.ids)), bool)
        held[self._src.ids[src.pieces.tensor]] = needed[dst_side.ids[dst.pieces.tensor]] = True
        held[UNMOVED] = needed[UNMOVED] = False
        src_offer = self._offer([self._src], held | needed, (self._src, src))
        dst_offer = self._offer(self._dst, held, (dst_side, dst))
        transfers = self._intersect(src_offer, dst_offer, rank)

        def end(side: _Side, shard: Shard, offer: _Offer, column: int) -> End:
            """`column` is 0 for the sending end of the transfers and 1 for the receiving end."""
            mine = transfers[transfers[:, column] == rank]
            start, shape = np.hsplit(mine[:, 4:], 2)
            order = np.lexsort((*start.T[::-1], mine[:, 3], mine[:, 1 - column]))
            mine, start, shape = mine[order], start[order], shape[order]
            pieces, row = shard.pieces.widened(self._ndim), offer.rows[mine[:, 2 + column]]
            views = pieces.views(shard.dtypes).narrow(row, start - pieces.start[row], shape)
            tensor = side.ids[pieces.tensor[row]]
            flow = Flow(mine[:, 1 - column], views, dst_offer.dtypes[mine[:, 3]], tensor)
            used = np.full(len(shard.locals), self._only is None)
            used[pieces.local[side.ids[pieces.tensor] != UNMOVED]] = True
            return End(shard, used, flow[flow.peer == rank], flow[flow.peer != rank])

        sending, receiving = end(self._src, src, src_offer, 0), end(dst_side, dst, dst_offer, 1)
        views = dst.pieces.widened(self._ndim).views(dst.dtypes)
        padding = (dst.pieces.tensor == PADDING) & receiving.used[dst.pieces.local]
        work = Work(rank, sending, receiving, views[padding], self._only is None)
        prove(work, views[(dst_side.ids[dst.pieces.tensor] == UNMOVED) & ~padding])
        return work


def _number_nodes(nodes: Nodes | None, ranks: Sequence[int]) -> Ints:
    numbers = np.zeros(ranks[-1] + 1, np.int64)
    if nodes is not None:
        labels = nodes if isinstance(nodes, Mapping) else dict(enumerate(nodes))
        if absent := [rank for rank in ranks if rank not in labels]:
            raise PydistError(f"nodes must give every rank's node, but lacks rank {some(absent)}")
        known: dict[Hashable, int] = {}
        numbers[list(ranks)] = [known.setdefault(labels[rank], len(known)) for rank in ranks]
    return numbers


def plan_reshard(
    src: Layout,
    dst: Layout | Sequence[Layout],
    *,
    nodes: Nodes | None = None,
    only: str | Iterable[str] | None = None,
) -> ReshardPlan:
    """Plan the move from `src` to `dst`, which may be several layouts on disjoint ranks.

    `nodes` gives each rank's node (None: all on one), so that near replicas are preferred.
    `only` selects logical tensors by shell-style patterns.
    """
    patterns = None if only is None else (only,) if isinstance(only, str) else tuple(only)
    return ReshardPlan(src, dst if isinstance(dst, Sequence) else [dst], nodes, patterns)
