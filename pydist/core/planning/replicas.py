"""The boxes of a rank's source that another piece holds too, and so must have the same values."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydist.core.geometry.pieces import Pieces
from pydist.core.geometry.views import Ints, Views, counting
from pydist.core.layouts.groups import Shard
from pydist.core.layouts.index import LayoutIndex


class Replicas(NamedTuple):
    boxes: Ints
    """Rows of logical tensor, start and shape. The other holder works out the very same row."""
    views: Views


def overlaps(ours: Pieces, theirs: Pieces) -> tuple[Ints, Ints, Ints, Ints]:
    """Each box that one of ours shares with one of theirs: the two, its start and its shape."""
    order = np.argsort(theirs.tensor, kind="stable")
    low, high = (
        np.searchsorted(theirs.tensor[order], ours.tensor, side) for side in ("left", "right")
    )
    a, nth = counting(high - low)
    b = order[low[a] + nth]
    start = np.maximum(ours.start[a], theirs.start[b])
    shape = np.minimum((ours.start + ours.shape)[a], (theirs.start + theirs.shape)[b]) - start
    found = (shape > 0).all(axis=1)
    return a[found], b[found], start[found], shape[found]


def replicas_of(source: LayoutIndex, shard: Shard, wanted: NDArray[np.bool_]) -> Replicas:
    """`wanted` marks the logical tensors that count. Pieces need overlap only in part."""
    ours, ndim = shard.pieces.rows.copy(), shard.pieces.ndim
    ours[~wanted[shard.pieces.tensor], 0] = len(wanted)
    tables = [np.empty((0, 1 + 2 * ndim), np.int64)]
    for index in source.box_table.groups_near(shard.pieces) if len(ours) else ():
        group = source.groups[index]
        a, b, start, shape = overlaps(Pieces(ours), group.pieces())
        is_own = len(group.members) == 1 and index in shard.firsts
        tables.append(np.column_stack([a, start, shape]))
        tables[-1] = tables[-1][a != b + shard.firsts[index]] if is_own else tables[-1]
    rows = np.unique(np.concatenate(tables), axis=0)
    piece, start, shape = rows[:, 0], rows[:, 1 : 1 + ndim], rows[:, 1 + ndim :]
    views = shard.pieces.views(shard.dtypes).narrow(piece, start - shard.pieces.start[piece], shape)
    return Replicas(np.column_stack([shard.pieces.tensor[piece], start, shape]), views)
