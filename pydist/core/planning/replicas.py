"""The boxes of a rank's source that another piece holds too, and so must have the same values."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydist.core.geometry.pieces import Pieces
from pydist.core.geometry.views import Ints, Views, repeat_with_index
from pydist.core.layouts.groups import Shard
from pydist.core.layouts.index import LayoutIndex


class Overlaps(NamedTuple):
    """The boxes that two lists of pieces have in common, as columns."""

    left: Ints
    """The row of the piece in the first list that holds the box."""
    right: Ints
    """The row of the piece in the second list that holds it."""
    start: Ints
    shape: Ints

    def select(self, index: Ints | NDArray[np.bool_]) -> "Overlaps":
        return Overlaps(*(column[index] for column in self))


def overlaps(left: Pieces, right: Pieces) -> Overlaps:
    """Every box that a piece of `left` shares with a piece of `right`."""
    # Pair each piece on the left with every piece of the same tensor on the right.
    by_tensor = np.argsort(right.tensor, kind="stable")
    sorted_tensors = right.tensor[by_tensor]
    begin = np.searchsorted(sorted_tensors, left.tensor, "left")
    end = np.searchsorted(sorted_tensors, left.tensor, "right")
    left_row, nth = repeat_with_index(end - begin)
    right_row = by_tensor[begin[left_row] + nth]

    start = np.maximum(left.start[left_row], right.start[right_row])
    stop = np.minimum((left.start + left.shape)[left_row], (right.start + right.shape)[right_row])
    shape = stop - start
    is_overlap = np.asarray((shape > 0).all(axis=1))
    return Overlaps(left_row, right_row, start, shape).select(is_overlap)


class Replicas(NamedTuple):
    """The boxes of a rank's shard that are held more than once."""

    boxes: Ints
    """Rows of logical tensor, start and shape. The other holder works out the very same row."""
    views: Views
    """Where each box lies in the rank's local tensors."""


def replicas_of(source: LayoutIndex, shard: Shard, wanted: NDArray[np.bool_]) -> Replicas:
    """The boxes in which a shard's pieces overlap any other piece of the layout, even in part.

    `wanted` marks the logical tensors that count.
    """
    ndim = shard.pieces.ndim
    pieces = Pieces(shard.pieces.rows.copy())
    # Pieces that do not count keep their rows, and get a number that no tensor has.
    pieces.tensor[~wanted[shard.pieces.tensor]] = len(wanted)

    tables = [np.empty((0, 1 + 2 * ndim), np.int64)]  # Rows of piece, start and shape.
    near_groups = source.box_table.groups_near(shard.pieces) if len(pieces) else []
    for number in near_groups:
        group = source.groups[number]
        shared = overlaps(pieces, group.pieces())
        if len(group.members) == 1 and number in shard.first_rows:
            # Only this rank is in the group, and a piece is no replica of itself.
            shared = shared.select(shared.left != shared.right + shard.first_rows[number])
        tables.append(np.column_stack([shared.left, shared.start, shared.shape]))

    rows = np.unique(np.concatenate(tables), axis=0)
    piece = rows[:, 0]
    start, shape = np.hsplit(rows[:, 1:], 2)
    views = shard.pieces.views(shard.dtypes).narrow(piece, start - shard.pieces.start[piece], shape)
    return Replicas(np.column_stack([shard.pieces.tensor[piece], start, shape]), views)
