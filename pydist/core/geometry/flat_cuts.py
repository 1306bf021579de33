"""Flat shards: a rank keeps one range of a tensor's elements, counted in row-major order.

ZeRO-3 flattens each parameter and gives every rank an equal run of it. FSDP1 does the same to
several parameters laid end to end. Such a range ignores the tensor's rows, so it is no window. It
is a few boxes: the end of a row, some whole rows, and the start of another.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import Pieces
from pydist.core.geometry.views import Ints, boxes_of_ranges
from pydist.core.values import Count, Degree


class FlatCut(NamedTuple):
    """A flat buffer is cut into equal shards over a mesh axis. A tensor lies somewhere in it."""

    axis: Count
    """The mesh axis. A rank's coordinate on it picks the rank's shard."""
    parts: Degree
    """The size of that axis."""
    shard_numel: Count
    start: Count = 0
    """Where the tensor begins in the whole buffer."""


def range_in_shard(
    shape: Sequence[int], start: int, shard_numel: int, position: int
) -> tuple[int, int]:
    """The elements of a tensor that lie in one shard of a buffer. It is (0, 0) if none do."""
    begin = max(position * shard_numel - start, 0)
    end = min((position + 1) * shard_numel - start, math.prod(shape))
    return (begin, end) if begin < end else (0, 0)


def pieces_in_ranges(pieces: Pieces, begins: Ints, ends: Ints) -> Pieces:
    """What is left of some pieces once each local tensor is cut down to a flat range of itself.

    `begins` and `ends` have the range of each local tensor, by its number.
    """
    begin = begins[pieces.local]
    end = ends[pieces.local]
    last_element = pieces.offset + ((pieces.shape - 1) * pieces.strides).sum(axis=1)
    may_overlap = np.asarray((pieces.offset < end) & (last_element >= begin))
    pieces = pieces[may_overlap]
    begin = begin[may_overlap]
    end = end[may_overlap]

    # With its dims sorted by falling stride, a piece's elements lie at rising addresses. So those
    # within a range of addresses are one run of the piece's own elements.
    dim_order = np.argsort(-pieces.strides, axis=1, kind="stable")
    shape = np.take_along_axis(pieces.shape, dim_order, axis=1)
    strides = np.take_along_axis(pieces.strides, dim_order, axis=1)
    _require_nested(shape, strides)
    low = _elements_before(begin - pieces.offset, shape, strides)
    high = _elements_before(end - pieces.offset, shape, strides)
    rows = np.flatnonzero(low < high)
    of_row, box_start, box_shape = boxes_of_ranges(shape[rows], low[rows], high[rows])
    rows = rows[of_row]

    original_order = np.argsort(dim_order[rows], axis=1)
    boxes = pieces[rows]
    boxes.offset[:] += (box_start * strides[rows]).sum(axis=1) - begin[rows]
    boxes.start[:] += np.take_along_axis(box_start, original_order, axis=1)
    boxes.shape[:] = np.take_along_axis(box_shape, original_order, axis=1)
    return boxes


def _require_nested(shape: Ints, strides: Ints) -> None:
    """Refuse a piece in which a dim does not step clear over the dims after it."""
    reaches = (shape - 1) * strides
    inner_reach = reaches[:, ::-1].cumsum(axis=1)[:, ::-1] - reaches
    if ((shape > 1) & (strides <= inner_reach)).any():
        raise PydistError("a tensor's parts are interleaved, so no flat shard of it is some boxes")


def _elements_before(address: Ints, shape: Ints, strides: Ints) -> Ints:
    """How many elements of each piece lie before an address, which is relative to its first."""
    count = np.zeros_like(address)
    remainder = np.maximum(address, 0)
    for dim in range(shape.shape[1]):
        # The address lies in the slice at this index, or past the end of it.
        index = np.minimum(remainder // np.maximum(strides[:, dim], 1), shape[:, dim] - 1)
        count = count * shape[:, dim] + index
        remainder = remainder - index * strides[:, dim]
    return count + (remainder > 0)
