"""A piece, in the form that users read and write."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydist.core.geometry.views import boxes_of_ranges, row_major
from pydist.core.values import Count, Shape, as_int, as_shape


class Piece(NamedTuple):
    """A box of a logical tensor, and where it lies in a local tensor.

    `offset` and `strides` count elements of the local tensor in row-major order, however it
    lies in memory.
    """

    tensor: str | None
    """The logical tensor, or None for padding, which is written as zeros."""
    start: tuple[Count, ...]
    shape: Shape
    local: str
    offset: Count = 0
    strides: tuple[Count, ...] | None = None
    """A stride for each dim of the box. None: its elements follow one another."""
    local_shape: Shape | None = None
    """The local tensor's shape. None: it is flat, and ends with the last element of any piece;
    but a lone piece without strides gives it its own shape.
    """

    @staticmethod
    def padding(local: str, offset: int, numel: int) -> "Piece":
        """A run of zeros.

        Args:
            local: The local tensor.
            offset: The first of its elements that is zero.
            numel: The number of zeros.

        Example:
            >>> pydist.Piece.padding("flat", 6, 2).shape
            (2,)
        """
        return Piece(None, (0,), (numel,), local, offset)

    @staticmethod
    def flat(
        tensor: str, shape: Sequence[int], begin: int, end: int, *, local: str, offset: int = 0
    ) -> "list[Piece]":
        """The pieces that lay a range of a flattened tensor in a flat local one, as ZeRO does.

        Args:
            tensor, shape: The logical tensor, and its whole shape.
            begin, end: The range of its elements, in row-major order.
            local, offset: The local tensor, and where in it the range starts.

        Raises:
            PydistError: The range lies outside the tensor.

        Example:
            >>> [(p.start, p.shape) for p in pydist.Piece.flat("w", (3, 4), 2, 8, local="flat")]
            [((0, 2), (1, 2)), ((1, 0), (1, 4))]
        """
        whole_shape = as_shape(shape)
        low = np.array([as_int(begin, "begin")])
        high = np.array([as_int(end, "end")])
        # A leading dim of size one, which is dropped again, lets the tensor be a scalar.
        _, starts, shapes = boxes_of_ranges(np.array([(1, *whole_shape)]), low, high)
        pieces = []
        for start, box in zip(starts[:, 1:].tolist(), shapes[:, 1:].tolist(), strict=True):
            pieces.append(Piece(tensor, tuple(start), tuple(box), local, offset, row_major(box)))
            offset += math.prod(box)
        return pieces
