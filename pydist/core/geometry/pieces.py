"""Pieces as one array: boxes of logical tensors, and where each lies in a local tensor.

Tensors on both sides are given by their numbers, and all counts are in elements.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pydist.core.dtypes import ITEMSIZES
from pydist.core.errors import PydistError
from pydist.core.geometry.partition import ceil_div
from pydist.core.geometry.views import Ints, Views

PADDING = -1
"""In place of a logical tensor's number: the piece is padding, which no logical tensor fills."""
UNCUT = -1
"""In place of a dim in `Slabs`: chunking the local tensor does not cut the piece."""


@dataclass(frozen=True, eq=False)
class Pieces:
    """A table with a row for each piece. The properties are writable views of its columns.

    The columns are `tensor`, `local` and `offset`, and then `ndim` each of `start`, `shape` and
    `strides`.
    """

    rows: Ints

    @classmethod
    def join(cls, blocks: Sequence[Ints], ndim: int) -> Self:
        """One table from some blocks of rows, of which there may be none."""
        no_rows = np.empty((0, 3 + 3 * ndim), np.int64)
        return cls(np.concatenate([no_rows, *blocks]))

    @classmethod
    def of_wholes(cls, placed: Ints, shapes: Ints) -> Self:
        """Whole logical tensors that lie row-major in their local ones.

        `placed` has each piece's first three columns, and `shapes` a row for every logical tensor.
        """
        first_columns = placed.reshape(-1, 3)
        shape = shapes[first_columns[:, 0]]
        strides = np.ones_like(shape)
        strides[:, :-1] = np.cumprod(shape[:, :0:-1], axis=1)[:, ::-1]
        return cls(np.hstack([first_columns, np.zeros_like(shape), shape, strides]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Ints | NDArray[np.bool_]) -> Self:
        return type(self)(self.rows[index])

    @property
    def ndim(self) -> int:
        return int(self.rows.shape[1]) // 3 - 1

    @property
    def tensor(self) -> Ints:
        """The logical tensor's number, or PADDING."""
        return self.rows[:, 0]

    @property
    def local(self) -> Ints:
        """The local tensor's number."""
        return self.rows[:, 1]

    @property
    def offset(self) -> Ints:
        """Where the box's first element lies in the flattened local tensor."""
        return self.rows[:, 2]

    @property
    def start(self) -> Ints:
        """Where the box begins in each dim of the logical tensor."""
        return self.rows[:, 3 : 3 + self.ndim]

    @property
    def shape(self) -> Ints:
        return self.rows[:, 3 + self.ndim : 3 + 2 * self.ndim]

    @property
    def strides(self) -> Ints:
        """How far one step along each dim of the box moves in the flattened local tensor."""
        return self.rows[:, 3 + 2 * self.ndim :]

    def widened(self, ndim: int) -> Self:
        """The same pieces with `ndim` dims. The new dims lead, and have size one."""
        if ndim == self.ndim:
            return self
        zeros = np.zeros((len(self), ndim - self.ndim), np.int64)
        ones = zeros + 1
        columns = [self.rows[:, :3], zeros, self.start, ones, self.shape, zeros, self.strides]
        return type(self)(np.hstack(columns))

    def views(self, dtypes: Ints) -> Views:
        """The pieces as views of their local tensors. `dtypes` has each local tensor's code."""
        dtype = dtypes[self.local]
        itemsize = ITEMSIZES[dtype]
        offset_bytes = self.offset * itemsize
        strides_bytes = self.strides * itemsize[:, None]
        return Views.of(self.local, dtype, offset_bytes, self.shape, strides_bytes)

    def check(self, logical_shapes: Ints, local_shapes: Sequence[tuple[int, ...]]) -> None:
        """Raise unless every piece lies within both of its tensors. It is for untrusted rows.

        `logical_shapes` has a row of `ndim` sizes for each logical tensor.
        """
        fits = (self.rows[:, 1:] >= 0).all(axis=1)
        fits &= (self.shape > 0).all(axis=1)
        fits &= self.tensor < len(logical_shapes)
        fits &= self.local < len(local_shapes)

        # Only now is it safe to look the tensors up by their numbers.
        if fits.all():
            # PADDING is -1, and so finds the last row.
            limits = np.vstack([logical_shapes, np.full(self.ndim, 1 << 62)])
            fits &= (self.start + self.shape <= limits[self.tensor]).all(axis=1)

            # In floats, since huge strides could overflow an int64 and seem to fit.
            last_element = self.offset + ((self.shape - 1.0) * self.strides).sum(axis=1)
            local_numels = np.array([math.prod(shape) for shape in local_shapes])
            fits &= last_element < local_numels[self.local]

        if not fits.all():
            raise PydistError(f"piece {fits.argmin()} lies outside its logical or its local tensor")


class Slabs(NamedTuple):
    """For each piece, its *slab*: the rows (indices of dim 0) of its local tensor that it spans.

    A piece of a tensor that is not chunked is in every chunk. Its slab says so by spanning one
    imaginary row for each chunk.
    """

    dim: Ints
    """The piece's own dim that runs along the rows, or UNCUT."""
    first: Ints
    """The first row."""
    rows: Ints
    """The number of rows."""
    step: Ints
    """The number of rows in each chunk of the local tensor."""


class ChunkedPieces:
    """The pieces of `parts` ranks that chunk the same local tensors by rows, as FSDP2's do.

    It keeps the pieces as they are before `torch.chunk`, and derives a rank's by arithmetic. So a
    thousand ranks cost no more than one.

    Args:
        pieces: Gives the pieces before chunking. It is called only when they are needed.
        shapes: Likewise gives the local tensors' shapes before chunking.
        is_chunked: For each local tensor, whether it is chunked. If not, every rank has all of it.
        parts: The number of chunks.
    """

    def __init__(
        self,
        pieces: Callable[[], Pieces],
        shapes: Callable[[], Sequence[tuple[int, ...]]],
        is_chunked: Sequence[bool],
        parts: int,
    ) -> None:
        self._pieces = pieces
        self._shapes = shapes
        self._is_chunked = np.array(is_chunked, bool)
        self.parts = parts

    @cached_property
    def whole(self) -> Pieces:
        """The pieces before chunking, without the empty ones."""
        pieces = self._pieces()
        return pieces[np.asarray((pieces.shape > 0).all(axis=1))]

    @cached_property
    def _row_sizes(self) -> Ints:
        """For each local tensor, its number of rows and the elements in a row.

        A tensor that is not chunked has 0 and all its elements.
        """
        sizes = [
            (shape[0], math.prod(shape[1:])) if is_chunked else (0, math.prod(shape))
            for shape, is_chunked in zip(self._shapes(), self._is_chunked.tolist(), strict=True)
        ]
        return np.array(sizes, np.int64).reshape(-1, 2)

    @cached_property
    def slabs(self) -> Slabs | None:
        """The slabs of `whole`, or None if some piece's chunks would not be boxes."""
        pieces = self.whole
        row_count, row_numel = self._row_sizes[pieces.local].T
        is_chunked = self._is_chunked[pieces.local]

        # A chunk of a piece is a box if at most one of the piece's dims steps from row to row, and
        # its other dims stay within a row.
        steps_by_row = (pieces.strides == row_numel[:, None]) & (pieces.shape > 1)
        steps_by_row &= is_chunked[:, None]
        extent_in_row = ((pieces.shape - 1) * pieces.strides * ~steps_by_row).sum(axis=1)
        leaves_row = pieces.offset % row_numel + extent_in_row >= row_numel
        if (is_chunked & (leaves_row | (steps_by_row.sum(axis=1) > 1))).any():
            return None

        rows_spanned = np.where(steps_by_row, pieces.shape, 1).max(axis=1)
        rows_per_chunk = -(-row_count // self.parts)  # Rounded up.
        return Slabs(
            dim=np.where(steps_by_row.any(axis=1), steps_by_row.argmax(axis=1), UNCUT),
            first=np.where(is_chunked, pieces.offset // row_numel, 0),
            rows=np.where(is_chunked, rows_spanned, self.parts),
            step=np.where(is_chunked, rows_per_chunk, 1),
        )

    def chunk(self, index: int) -> Pieces:
        """The pieces of the rank that has chunk `index`. `slabs` must not be None."""
        assert self.slabs is not None
        dim, first_row, row_count, rows_per_chunk = self.slabs

        # The rows of each slab that lie in the chunk, counted from the slab's first row.
        chunk_begin = index * rows_per_chunk
        low = np.clip(chunk_begin - first_row, 0, row_count)
        high = np.clip(chunk_begin + rows_per_chunk - first_row, 0, row_count)

        pieces = Pieces(self.whole.rows.copy())
        narrow_boxes(pieces.start, pieces.shape, dim, low, high)
        # A piece now begins `low` rows later, in a local tensor that begins at the chunk.
        row_numel = self._row_sizes[pieces.local, 1] * self._is_chunked[pieces.local]
        pieces.offset[:] += (low - chunk_begin) * row_numel
        return pieces[np.asarray(low < high)]

    def nbytes(self, dtypes: Ints) -> list[int]:
        """The bytes of each chunk's local tensors. `dtypes` has each local tensor's code."""
        tensors = np.column_stack([self._row_sizes, self._is_chunked, ITEMSIZES[dtypes]])
        distinct, counts = np.unique(tensors, axis=0, return_counts=True)

        totals = np.zeros(self.parts, object)  # Python's integers, which cannot overflow.
        chunks = np.arange(self.parts)
        for tensor, count in zip(distinct.tolist(), counts.tolist(), strict=True):
            row_count, row_numel, is_chunked, itemsize = tensor
            bytes_per_row = row_numel * itemsize * count
            if is_chunked:
                rows_per_chunk = ceil_div(row_count, self.parts)
                rows_held = np.clip(row_count - chunks * rows_per_chunk, 0, rows_per_chunk)
                totals += rows_held.astype(object) * bytes_per_row
            else:
                totals += bytes_per_row
        return list(totals)


def narrow_boxes(start: Ints, shape: Ints, dim: Ints, low: Ints, high: Ints) -> None:
    """Narrow each box in place to `[low, high)` along its `dim`, unless that is UNCUT."""
    cut = np.flatnonzero(dim != UNCUT)
    start[cut, dim[cut]] += low[cut]
    shape[cut, dim[cut]] = (high - low)[cut]
