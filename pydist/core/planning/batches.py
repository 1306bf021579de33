"""Sorts a plan's tensors into batches that move alike, which the native planner takes as one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydist.core.dtypes import ITEMSIZES
from pydist.core.geometry.views import Ints
from pydist.core.layouts.index import LayoutIndex
from pydist.core.planning.pairing import UNMOVED


class Side(NamedTuple):
    layout: LayoutIndex
    ids: Ints
    """The source's number for each of the layout's tensors, or UNMOVED."""


class Batches(NamedTuple):
    """A batch has a *want* for each kind that its tensors are needed as."""

    box_table: tuple[list[list[int]], Ints]
    """Of all the destinations together: each group's ranks, and the rows."""
    wants: Ints
    """Batch, source kind, destination kind, itemsize, and number of tensors."""
    dtypes: Ints
    """By want."""
    firsts: Ints
    """Where each want begins in `tensors`."""
    tensors: Ints
    """Rows of a tensor's numbers in the source and in its destination."""


def batches_of(src_kinds: Ints, src_dtypes: Ints, sides: Sequence[Side], ndim: int) -> Batches:
    members, tables, count = list[list[int]](), list[Ints](), 0
    needs: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for layout, ids in sides:
        kinds, rows = layout.box_table.widened(ndim)
        rows[:, :2] += (count, len(members))
        moved = np.flatnonzero((ids != UNMOVED) & (kinds > 0))
        columns = (ids[moved], layout.dtypes[moved], kinds[moved] + count, moved)
        for source, dtype, kind, tensor in np.stack(columns, 1).tolist():
            needs.setdefault((source, dtype), []).append((kind, tensor))
        members, count = members + layout.members, count + kinds.max() + 1
        tables.append(rows)

    batches: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
    kind_of, dtype_of = src_kinds.tolist(), src_dtypes.tolist()
    for (source, dtype), its in needs.items():
        its_kinds, its_tensors = zip(*its, strict=True)
        key = dtype_of[source], dtype, kind_of[source], *its_kinds
        batches.setdefault(key, []).append((source, *its_tensors))
    wants, tensors = [], [np.empty((0, 2), np.int64)]
    for number, ((_, dtype, src_kind, *dst_kinds), listed) in enumerate(batches.items()):
        table = np.array(listed, np.int64)
        for column, kind in enumerate(dst_kinds, 1):
            wants.append((number, src_kind, kind, ITEMSIZES[dtype], len(table), dtype))
            tensors.append(table[:, [0, column]])
    table = np.array(wants, np.int64).reshape(-1, 6)
    return Batches(
        (members, np.concatenate(tables)),
        table[:, :5].copy(),
        table[:, 5],
        np.cumsum(table[:, 4]) - table[:, 4],
        np.concatenate(tensors),
    )
