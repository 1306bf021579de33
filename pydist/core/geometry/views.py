"""Views: strided boxes in numbered buffers. All code that moves data takes its work as views.

A *buffer* is a tensor or a stretch of staging memory, known here only by its number. Two `Views` of
equal length and shapes describe copies, row by row, from one to the other.

A *series* is the same small box of many alike tensors, such as one weight of every layer. It is a
single view whose first dim goes ACROSS buffers, so that it costs one row. Those buffers are the
series' *members*. They are numbered after a rank's own tensors, and `SeriesMembers` says for each
which tensor it stands for, and from which byte on.

The functions here work on whole arrays, as they run over every transfer of a plan.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pydist import _native
from pydist.core.dtypes import ITEMSIZES

Ints: TypeAlias = NDArray[np.int64]
ACROSS = -1
"""In place of a view's first stride: each step leads to the same offset in the next buffer."""


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a contiguous tensor, in elements."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def packed_strides(shape: Ints) -> Ints:
    """`row_major` for an array with a shape in each row."""
    strides = np.ones_like(shape)
    inner_sizes_reversed = shape[:, :0:-1]
    strides[:, :-1] = np.cumprod(inner_sizes_reversed, axis=1)[:, ::-1]
    return strides


def widen(values: Sequence[int], ndim: int, fill: int) -> tuple[int, ...]:
    """Pad per-dim values at the front with `fill`, up to `ndim` of them, as broadcasting does."""
    padding = [fill] * (ndim - len(values))
    return (*padding, *values)


def indices_by_key(keys: Ints) -> Iterable[tuple[int, Ints]]:
    """Each distinct key in ascending order, with the indices at which `keys` has it."""
    order = np.argsort(keys, kind="stable")
    distinct, firsts = np.unique(keys[order], return_index=True)
    # Not strict: with no keys at all, `np.split` still gives one part.
    return zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False)


def repeat_with_index(counts: Ints) -> tuple[Ints, Ints]:
    """Repeat each index `counts[index]` times, and number its repeats from zero.

    For counts [2, 0, 3], it gives [0, 0, 2, 2, 2] and [0, 1, 0, 1, 2]. This is the array form of
    two nested loops.
    """
    index = np.repeat(np.arange(len(counts)), counts)
    first_repeat = np.cumsum(counts) - counts
    return index, np.arange(len(index)) - first_repeat[index]


@dataclass(frozen=True, eq=False)
class Views:
    """A table with a row for each view.

    The columns are `buffer`, `dtype` and `offset`, and then one for each dim of `shape` and of
    `strides`. The properties of those names can be written to.
    """

    rows: Ints

    @classmethod
    def of(
        cls, buffer: ArrayLike, dtype: ArrayLike, offset: ArrayLike, shape: Ints, strides: ArrayLike
    ) -> Self:
        """Views from their columns. `shape` has a row for each view, and the others broadcast."""
        count, ndim = shape.shape
        views = cls(np.empty((count, 3 + 2 * ndim), np.int64))
        views.buffer[:] = buffer
        views.dtype[:] = dtype
        views.offset[:] = offset
        views.shape[:] = shape
        views.strides[:] = strides
        return views

    @classmethod
    def packed(cls, buffer: ArrayLike, dtype: Ints, offset: ArrayLike, shape: Ints) -> Self:
        """Contiguous views: the elements of each lie one after another."""
        strides = packed_strides(shape) * ITEMSIZES[dtype, None]
        return cls.of(buffer, dtype, offset, shape, strides)

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        return cls(np.concatenate([part.rows for part in parts]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | Ints | NDArray[np.bool_]) -> Self:
        return type(self)(self.rows[index])

    @property
    def buffer(self) -> Ints:
        """The buffer's number. For a series, its first member's."""
        return self.rows[:, 0]

    @property
    def dtype(self) -> Ints:
        """The dtype's code."""
        return self.rows[:, 1]

    @property
    def offset(self) -> Ints:
        """Where the first element lies in the buffer, in bytes."""
        return self.rows[:, 2]

    @property
    def shape(self) -> Ints:
        # A row has 3 + 2 * ndim columns, so the shape ends at 3 + ndim.
        return self.rows[:, 3 : (3 + self.rows.shape[1]) // 2]

    @property
    def strides(self) -> Ints:
        """In bytes. The first may be ACROSS."""
        return self.rows[:, (3 + self.rows.shape[1]) // 2 :]

    @property
    def numel(self) -> Ints:
        numel: Ints = self.shape.prod(axis=1)
        return numel

    @property
    def nbytes(self) -> Ints:
        return self.numel * ITEMSIZES[self.dtype]

    @property
    def is_packed(self) -> NDArray[np.bool_]:
        """Whether each view is contiguous. The stride of a dim of size one does not count."""
        packed = Views.packed(0, self.dtype, 0, self.shape)
        dim_is_packed = (self.strides == packed.strides) | (self.shape == 1)
        return np.asarray(dim_is_packed.all(axis=1))

    def narrow(self, index: Ints, start: Ints, shape: Ints) -> Self:
        """New views: for each entry of `index`, the box at `start` with `shape` of that view."""
        views = self[index]
        # In a series, a start in the first dim skips buffers, and adds nothing to the offset.
        skipped_buffers = start[:, 0] * (views.strides[:, 0] == ACROSS)
        views.buffer[:] += skipped_buffers
        views.offset[:] += (start * views.strides).sum(axis=1) - ACROSS * skipped_buffers
        views.shape[:] = shape
        return views

    def stacked(self, count: ArrayLike) -> Self:
        """The views with a new first dim of size `count` and stride 0, as after `expand`."""
        ndim = self.shape.shape[1]
        views = type(self)(np.insert(self.rows, [3, 3 + ndim], 0, axis=1))
        views.shape[:, 0] = count
        return views

    def as_bytes(self, unit: int = 1) -> Ints:
        """The native module's form, which has no dtypes: buffer, offset, shape and strides.

        An element becomes one more, innermost dim, of units that have `unit` bytes each.
        """
        units_per_element = ITEMSIZES[self.dtype] // unit
        unit_stride = np.full(len(self), unit, np.int64)
        shape = [self.shape, units_per_element]
        strides = [self.strides, unit_stride]
        return np.ascontiguousarray(np.column_stack([self.buffer, self.offset, *shape, *strides]))


def elements_of(start: Ints, shape: Ints) -> tuple[Ints, Ints]:
    """For every element of some boxes, in row-major order: its box's index, and its coordinates."""
    box, position = repeat_with_index(shape.prod(axis=1))
    within_box = position[:, None] // packed_strides(shape)[box] % shape[box]
    return box, start[box] + within_box


def cut_at_multiples(begin: Ints, size: Ints, step: Ints | int) -> tuple[Ints, Ints, Ints, Ints]:
    """Cut the non-empty ranges `[begin, begin + size)` wherever they cross a multiple of `step`.

    Returns:
        For each part: the index of its range; the number n of the segment
        `[n * step, (n + 1) * step)` that it lies in; and its two bounds, counted from `begin`.
    """
    steps = np.broadcast_to(step, begin.shape)
    first_segment = begin // steps
    last_segment = (begin + size - 1) // steps
    index, nth_part = repeat_with_index(last_segment - first_segment + 1)
    segment = first_segment[index] + nth_part
    segment_begin = segment * steps[index] - begin[index]
    low = np.maximum(segment_begin, 0)
    high = np.minimum(segment_begin + steps[index], size[index])
    return index, segment, low, high


def boxes_of_ranges(shape: Ints, low: Ints, high: Ints) -> tuple[Ints, Ints, Ints]:
    """Cover the elements `[low, high)` of each `shape`, counted in row-major order, with boxes.

    Returns:
        For each box, in the elements' order: the index of its range, its start and its shape.
    """
    boxes = _native.cut_ranges(np.ascontiguousarray(np.column_stack([low, high, shape])))
    box_start, box_shape = np.hsplit(boxes[:, 1:], 2)
    return boxes[:, 0], box_start, box_shape


def cut_stream(begin: Ints, step: Ints | int, *sides: Views) -> tuple[Ints, list[Views]]:
    """Cut views wherever their elements cross a multiple of `step` in a stream.

    Each view's elements lie in the stream in row-major order, from position `begin` on. All
    `sides` have the same shapes, and are cut alike.

    Returns:
        The segment of the stream that each new view lies in, and the new views of each side.
    """
    view, segment, low, high = cut_at_multiples(begin, sides[0].numel, step)
    part, start, shape = boxes_of_ranges(sides[0].shape[view], low, high)
    return segment[part], [side.narrow(view[part], start, shape) for side in sides]


def restride(
    views: Views, others: Views, shape: Sequence[int], strides_bytes: Sequence[int]
) -> tuple[Views, Views]:
    """Move views of a contiguous tensor onto a tensor of the same shape with other strides.

    A view that wraps around a dim of the tensor has no strides in the new tensor. It is halved
    until no part wraps, and so is its counterpart in `others`. Returns the moved views and their
    counterparts.
    """
    old_strides = np.array(row_major(shape))
    new_strides = np.array(strides_bytes)
    sizes = np.array(shape)
    moved_parts, other_parts = [], []
    while True:
        # In the tensor's coordinates: each view's first element, a step along each of the view's
        # dims, and its last element.
        itemsize = ITEMSIZES[views.dtype]
        first = (views.offset // itemsize)[:, None] // old_strides % sizes
        steps = (views.strides // itemsize[:, None])[:, :, None] // old_strides % sizes
        last = first + ((views.shape - 1)[:, :, None] * steps).sum(axis=1)
        fits = np.asarray((last < sizes).all(axis=1))

        offset = first @ new_strides
        moved = Views.of(views.buffer, views.dtype, offset, views.shape, steps @ new_strides)
        moved_parts.append(moved[fits])
        other_parts.append(others[fits])
        if fits.all():
            return Views.join(moved_parts), Views.join(other_parts)

        halves = _halves(views, np.flatnonzero(~fits))
        views = views.narrow(*halves)
        others = others.narrow(*halves)


def _halves(views: Views, index: Ints) -> tuple[Ints, Ints, Ints]:
    """The arguments of `Views.narrow` that halve the views at `index` in their outermost dim."""
    shape = views.shape[index]
    outermost_dim = (shape > 1).argmax(axis=1)
    is_outermost = np.arange(shape.shape[1]) == outermost_dim[:, None]
    middle = shape // 2 * is_outermost
    starts = np.concatenate([np.zeros_like(middle), middle])
    shapes = np.concatenate([np.where(is_outermost, middle, shape), shape - middle])
    return np.tile(index, 2), starts, shapes


@dataclass(frozen=True, eq=False)
class SeriesMembers:
    """A table with a row for each member of a rank's series. The properties are its columns."""

    rows: Ints

    @classmethod
    def join(cls, blocks: Iterable[Ints] = ()) -> Self:
        """One table from some blocks of rows, of which there may be none."""
        no_rows = np.empty((0, 4), np.int64)
        return cls(np.concatenate([no_rows, *blocks]))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def buffer(self) -> Ints:
        """The rank's own tensor that the member stands for."""
        return self.rows[:, 0]

    @property
    def offset(self) -> Ints:
        """The byte of that tensor at which the member begins."""
        return self.rows[:, 1]

    @property
    def tensor(self) -> Ints:
        """The logical tensor, by its number in the source's model."""
        return self.rows[:, 2]

    @property
    def bin(self) -> Ints:
        """In a plan that quantises, how far the member's FP8 blocks lie from the series' own.

        It is added to the `buffer` column of the view that locates a box among the blocks.
        """
        return self.rows[:, 3]

    def resolved(self, views: Views, first: int) -> Views:
        """The same views, on the rank's own tensors in place of members.

        Each view must span one buffer, as after `split_series`. `first` is the buffer number of the
        first member.
        """
        on_members = np.flatnonzero(views.buffer >= first)
        member = views.buffer[on_members] - first
        resolved = Views(views.rows.copy())
        resolved.buffer[on_members] = self.buffer[member]
        resolved.offset[on_members] += self.offset[member]
        resolved.strides[on_members, 0] = 0
        return resolved


def buffers_spanned(views: Views) -> Ints:
    """How many buffers each view touches: its number of members if it is a series, else one."""
    return np.where(views.strides[:, 0] == ACROSS, views.shape[:, 0], 1)


def split_series(views: Views, *others: Views) -> list[Views]:
    """Split each series in `views` into a view per member, and cut `others` to match."""
    index, nth_member = repeat_with_index(buffers_spanned(views))
    shape = views.shape[index]
    is_series = views.strides[index, 0] == ACROSS
    shape[is_series, 0] = 1
    start = np.zeros_like(shape)
    start[:, 0] = nth_member
    return [side.narrow(index, start, shape) for side in (views, *others)]
