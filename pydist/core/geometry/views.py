"""Strided boxes in numbered buffers, as one array. All that moves data speaks in these."""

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
"""In place of a view's first stride: each step leads to the same place in the next buffer."""


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def widen(values: Sequence[int], ndim: int, fill: int) -> tuple[int, ...]:
    """Pad per-dim values at the front, as broadcasting does."""
    return (*[fill] * (ndim - len(values)), *values)


def groups(keys: Ints) -> Iterable[tuple[int, Ints]]:
    """Each distinct key in ascending order, with the positions that have it."""
    order = np.argsort(keys, kind="stable")
    distinct, firsts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False)


@dataclass(frozen=True, eq=False)
class Views:
    """A row each: buffer, dtype code, offset in bytes, shape, and strides in bytes."""

    rows: Ints

    @classmethod
    def of(
        cls, buffer: ArrayLike, dtype: ArrayLike, offset: ArrayLike, shape: Ints, strides: ArrayLike
    ) -> Self:
        views = cls(np.empty((len(shape), 3 + 2 * shape.shape[1]), np.int64))
        views.buffer[:], views.dtype[:], views.offset[:] = buffer, dtype, offset
        views.shape[:], views.strides[:] = shape, strides
        return views

    @classmethod
    def packed(cls, buffer: ArrayLike, dtype: Ints, offset: ArrayLike, shape: Ints) -> Self:
        """Views whose elements lie one after another."""
        return cls.of(buffer, dtype, offset, shape, packed_strides(shape) * ITEMSIZES[dtype, None])

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        return cls(np.concatenate([part.rows for part in parts]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | Ints | NDArray[np.bool_]) -> Self:
        return type(self)(self.rows[index])

    @property
    def buffer(self) -> Ints:
        return self.rows[:, 0]

    @property
    def dtype(self) -> Ints:
        return self.rows[:, 1]

    @property
    def offset(self) -> Ints:
        return self.rows[:, 2]

    @property
    def shape(self) -> Ints:
        return self.rows[:, 3 : (3 + self.rows.shape[1]) // 2]

    @property
    def strides(self) -> Ints:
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
        packed = Views.packed(0, self.dtype, 0, self.shape)
        return np.asarray(((self.strides == packed.strides) | (self.shape == 1)).all(axis=1))

    def narrow(self, index: Ints, start: Ints, shape: Ints) -> Self:
        """A box within each of the views at `index`."""
        views = self[index]
        hops = start[:, 0] * (views.strides[:, 0] == ACROSS)
        views.buffer[:] += hops
        views.offset[:] += (start * views.strides).sum(axis=1) - ACROSS * hops
        views.shape[:] = shape
        return views

    def stacked(self, count: ArrayLike) -> Self:
        """With one more dim in front, along which they stay in place."""
        ndim = self.shape.shape[1]
        views = type(self)(np.insert(self.rows, [3, 3 + ndim], 0, axis=1))
        views.shape[:, 0] = count
        return views

    def as_bytes(self, unit: int = 1) -> Ints:
        """The native module's form: an element's bytes, in units, are one more dim."""
        last = [ITEMSIZES[self.dtype] // unit, self.strides, np.full(len(self), unit, np.int64)]
        return np.ascontiguousarray(np.column_stack([self.buffer, self.offset, self.shape, *last]))


def packed_strides(shape: Ints) -> Ints:
    strides = np.ones_like(shape)
    strides[:, :-1] = np.cumprod(shape[:, :0:-1], axis=1)[:, ::-1]
    return strides


def counting(counts: Ints) -> tuple[Ints, Ints]:
    """Count up to each of `counts` in turn. Gives which one, and the number reached."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - (np.cumsum(counts) - counts)[index]


def elements_of(start: Ints, shape: Ints) -> tuple[Ints, Ints]:
    """Every element of some boxes: its box, and its coordinates."""
    box, at = counting(shape.prod(axis=1))
    return box, start[box] + at[:, None] // packed_strides(shape)[box] % shape[box]


def cut_at_multiples(begin: Ints, size: Ints, step: Ints | int) -> tuple[Ints, Ints, Ints, Ints]:
    """Cut the non-empty ranges `[begin, begin + size)` wherever they cross a multiple of `step`.

    For each part: the range it is from, the step it lies in, and its bounds within the range.
    """
    steps = np.broadcast_to(step, begin.shape)
    first = begin // steps
    index, nth = counting((begin + size - 1) // steps - first + 1)
    number = first[index] + nth
    low = number * steps[index] - begin[index]
    return index, number, np.maximum(low, 0), np.minimum(low + steps[index], size[index])


def boxes_of_ranges(shape: Ints, low: Ints, high: Ints) -> tuple[Ints, Ints, Ints]:
    """Row-major element ranges of boxes as smaller boxes: range index, start and shape."""
    boxes = _native.cut_ranges(np.ascontiguousarray(np.column_stack([low, high, shape])))
    start, size = np.hsplit(boxes[:, 1:], 2)
    return boxes[:, 0], start, size


def cut_stream(begin: Ints, step: Ints | int, *sides: Views) -> tuple[Ints, list[Views]]:
    """Lay each box's elements out from position `begin`, and cut at every multiple of `step`.

    Returns the step that each new box lies in, and the new boxes of each side.
    """
    index, number, low, high = cut_at_multiples(begin, sides[0].numel, step)
    part, start, shape = boxes_of_ranges(sides[0].shape[index], low, high)
    return number[part], [side.narrow(index[part], start, shape) for side in sides]


def restride(
    views: Views, others: Views, shape: Sequence[int], strides_bytes: Sequence[int]
) -> tuple[Views, Views]:
    """Move views of a contiguous tensor onto a tensor of the same shape with other strides.

    A view that wraps around a dim of the tensor is halved until it does not, and so is its
    counterpart in `others`.
    """
    radix, limit, real = np.array(row_major(shape)), np.array(shape), np.array(strides_bytes)
    done = []
    while True:
        itemsize = ITEMSIZES[views.dtype]
        corner = (views.offset // itemsize)[:, None] // radix % limit
        steps = (views.strides // itemsize[:, None])[:, :, None] // radix % limit
        reach = corner + ((views.shape - 1)[:, :, None] * steps).sum(axis=1)
        fits = np.asarray((reach < limit).all(axis=1))
        moved = Views.of(views.buffer, views.dtype, corner @ real, views.shape, steps @ real)
        done.append((moved[fits], others[fits]))
        if fits.all():
            return Views.join(pair[0] for pair in done), Views.join(pair[1] for pair in done)
        index = np.flatnonzero(~fits)
        whole = views.shape[index]
        outermost = np.arange(whole.shape[1]) == (whole > 1).argmax(axis=1)[:, None]
        half = whole // 2 * outermost
        starts = np.concatenate([0 * half, half])
        shapes = np.concatenate([np.where(outermost, half, whole), whole - half])
        views, others = (s.narrow(np.tile(index, 2), starts, shapes) for s in (views, others))


@dataclass(frozen=True, eq=False)
class Members:
    rows: Ints

    @classmethod
    def join(cls, blocks: Iterable[Ints] = ()) -> Self:
        return cls(np.concatenate([np.empty((0, 4), np.int64), *blocks]))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def buffer(self) -> Ints:
        return self.rows[:, 0]

    @property
    def offset(self) -> Ints:
        """In bytes."""
        return self.rows[:, 1]

    @property
    def tensor(self) -> Ints:
        """The logical tensor, by the source's numbers."""
        return self.rows[:, 2]

    @property
    def bin(self) -> Ints:
        """What it adds to the buffer of a place, in a plan that quantises."""
        return self.rows[:, 3]

    def resolved(self, views: Views, first: int) -> Views:
        """Views of one buffer each, on the tensors themselves. `first` is the first member's."""
        views, index = Views(views.rows.copy()), np.flatnonzero(views.buffer >= first)
        member = views.buffer[index] - first
        views.buffer[index] = self.buffer[member]
        views.offset[index] += self.offset[member]
        views.strides[index, 0] = 0
        return views


def buffers_spanned(views: Views) -> Ints:
    return np.where(views.strides[:, 0] == ACROSS, views.shape[:, 0], 1)


def one_by_one(views: Views, *others: Views) -> list[Views]:
    """Each series as a view of each of its members, and `others` cut to match."""
    index, nth = counting(buffers_spanned(views))
    start, shape = np.zeros_like(views.shape[index]), views.shape[index]
    start[:, 0], shape[views.strides[index, 0] == ACROSS, 0] = nth, 1
    return [side.narrow(index, start, shape) for side in (views, *others)]
