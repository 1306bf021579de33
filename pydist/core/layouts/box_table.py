"""Which groups hold which boxes. Tensors that lie alike are one kind, and are listed once."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.stack import UNCUT, Slabs, Stack, narrow
from pydist.core.geometry.views import Ints, counting, cut_at_multiples
from pydist.core.layouts.groups import RankGroup
from pydist.core.limits import MAX_BOXES

_ABSENT = -1
_MOST_LISTED = 32 * MAX_BOXES
_BATCH_ROWS = 1 << 17


class BoxTable(NamedTuple):
    kinds: Ints
    """By logical tensor. Kind 0 has no boxes, and PADDING finds a last 0."""
    rows: Ints
    """Kind, group, start and shape; by kind, then as a rank's shard orders a tensor's pieces."""

    @property
    def start(self) -> Ints:
        return self.rows[:, 2 : 1 + self.rows.shape[1] // 2]

    @property
    def shape(self) -> Ints:
        return self.rows[:, 1 + self.rows.shape[1] // 2 :]

    def widened(self, ndim: int) -> "BoxTable":
        zeros = np.zeros((len(self.rows), ndim - self.start.shape[1]), np.int64)
        columns = [self.rows[:, :2], zeros, self.start, zeros + 1, self.shape]
        return BoxTable(self.kinds, np.hstack(columns))

    def groups_near(self, pieces: Pieces, margin: Ints | int = 0) -> list[int]:
        """Those that may hold something within `margin` of one of the pieces."""
        box_table, kinds = self.widened(pieces.ndim), self.kinds[pieces.tensor]
        low, high = (np.full((self.kinds.max() + 1, pieces.ndim), x) for x in (1 << 62, -1 << 62))
        np.minimum.at(low, kinds, pieces.start - margin)
        np.maximum.at(high, kinds, pieces.start + pieces.shape + margin)
        kind = self.rows[:, 0]
        is_near = (box_table.start < high[kind]) & (box_table.start + box_table.shape > low[kind])
        found: list[int] = np.unique(self.rows[is_near.all(axis=1), 1]).tolist()
        return found


def _sources(groups: Sequence[RankGroup]) -> Iterator[tuple[Pieces, Slabs, list[int]]]:
    """Pieces, how they are chunked, and the group that holds each chunk."""
    stacks: dict[Stack, list[int]] = {}
    for number, group in enumerate(groups):
        if group.chunk and (stack := group.chunk.stack).slabs:
            if stack not in stacks:
                stacks[stack] = [_ABSENT] * stack.parts
            stacks[stack][group.chunk.number] = number
        else:
            ones = np.ones(len(pieces := group.pieces()), np.int64)
            yield pieces, Slabs(UNCUT * ones, 0 * ones, ones, ones), [number]
    for stack, holders in stacks.items():
        assert stack.slabs is not None
        yield stack.whole, stack.slabs, holders


def check_count(pieces: int, limit: int = MAX_BOXES) -> None:
    if pieces > limit:
        raise PydistError(f"the layout has over {limit} distinct pieces, which is the limit")


def _batches(groups: Sequence[RankGroup], holders: list[int]) -> Iterator[Ints]:
    """Rows of tensor, place in `holders`, start, shape, strides and slabs. It fills `holders`."""
    tables, count, flushed = list[Ints](), 0, 0
    for pieces, slabs, its_holders in _sources(groups):
        check_count(count := count + len(pieces), _MOST_LISTED)
        first_holder = np.full(len(pieces), len(holders))
        table = np.column_stack([pieces.tensor, first_holder, pieces.rows[:, 3:], *slabs])
        tables.append(table if (is_real := pieces.tensor != PADDING).all() else table[is_real])
        holders += its_holders
        if count - flushed >= _BATCH_ROWS:
            yield np.concatenate(tables)
            tables, flushed = [], count
    if tables:
        yield np.concatenate(tables)


def _by_kind(table: Ints, tensors: int) -> tuple[NDArray[np.int32], Ints]:
    """Each tensor's kind in one batch, and the rows of each kind in turn, which begin with it."""
    table = table.take(np.argsort(table[:, 0], kind="stable"), axis=0)
    tensor, table[:, 0] = table[:, 0].copy(), 0
    firsts = np.flatnonzero(np.diff(tensor, prepend=-1))
    bounds = np.append(firsts, len(table)) * table.shape[1] * table.itemsize
    data, known = table.reshape(-1).view(np.uint8).data, {b"": 0}
    listed = (data[begin:end].tobytes() for begin, end in pairwise(bounds.tolist()))
    kinds, is_sample = np.zeros(tensors + 1, np.int32), np.zeros(tensors + 1, bool)
    kinds[tensor[firsts]] = [known.setdefault(its, len(known)) for its in listed]
    is_sample[np.unique(kinds, return_index=True)[1]] = True
    table[:, 0] = kinds[tensor]
    return kinds, table[is_sample[tensor]]


def _distinct(batches: Iterable[Ints], tensors: int, width: int) -> tuple[Ints, Ints]:
    """As `_by_kind`, for them all. Only one batch is ever listed in full."""
    kinds, found, count = np.zeros(tensors + 1, np.int64), [], 0
    for batch in batches:
        found.append(its := _by_kind(batch, tensors))
        kinds = np.unique(kinds * (tensors + 1) + its[0], return_inverse=True)[1]
        check_count(count := count + len(its[1]))
    samples, tables, count = np.unique(kinds, return_index=True)[1], [np.empty((0, width), int)], 0
    for its_kinds, table in found:
        begins, ends = (np.searchsorted(table[:, 0], its_kinds[samples] + n) for n in (0, 1))
        check_count(count := count + int((ends - begins).sum()))
        kind, nth = counting(ends - begins)
        tables.append(table[begins[kind] + nth])
        tables[-1][:, 0] = kind
    return kinds, np.concatenate(tables)


def box_table_of(groups: Sequence[RankGroup], tensors: int, ndim: int) -> BoxTable:
    kinds, table = _distinct(_batches(groups, holders := list[int]()), tensors, 6 + 3 * ndim)
    dim, first, rows, step = table[:, -4:].T
    check_count(((first + rows - 1) // step - first // step + 1).sum())
    index, chunk, low, high = cut_at_multiples(first, rows, step)
    box_table = BoxTable(kinds, table[index, : -4 - ndim])
    narrow(box_table.start, box_table.shape, dim[index], low, high)
    group = box_table.rows[:, 1] = np.array(holders, np.int64)[box_table.rows[:, 1] + chunk]
    order = np.lexsort((group, box_table.rows[:, 0]))
    return BoxTable(kinds, box_table.rows[order[group[order] != _ABSENT]])
