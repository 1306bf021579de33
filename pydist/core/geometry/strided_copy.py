"""Runs: strided blocks of elements on their way from one flat space to another.

Runs can be chained, subtracted and cut into boxes. All three come down to dividing a block's
addresses by a stride, after cutting the block wherever a remainder would wrap around.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, product
from typing import NamedTuple, TypeAlias

import numpy as np

from pydist.core.errors import PydistError
from pydist.core.geometry.partition import ceil_div
from pydist.core.geometry.pieces import PADDING
from pydist.core.geometry.views import Ints, row_major, widen
from pydist.core.geometry.windows import Window, placed, window_shape
from pydist.core.limits import MAX_PIECES

Dim: TypeAlias = tuple[int, ...]
"""A size, and then a step for each space."""
_Block: TypeAlias = tuple[Sequence[int], Sequence[Dim]]
"""An offset for each space, and dims. The first space is the one being divided."""


class Run(NamedTuple):
    """Make one with `run_of`. It has at least one element, and no step is negative."""

    src: int
    dst: int
    dims: tuple[Dim, ...]

    @property
    def numel(self) -> int:
        return math.prod(dim[0] for dim in self.dims)

    @property
    def dst_end(self) -> int:
        return self.dst + 1 + sum((size - 1) * step for size, _, step in self.dims)

    @property
    def reversed(self) -> "Run":
        return run_of(self.dst, self.src, [(size, dst, src) for size, src, dst in self.dims])

    @property
    def reads_once(self) -> bool:
        """Whether each source step clears the smaller ones, as in slices and transposes."""
        reach = 0
        for size, step, _ in self.dims:
            if step <= reach:
                return False
            reach += (size - 1) * step
        return True


@lru_cache(maxsize=4096)
def _joined(dims: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """By rising first step, with dims that continue one another in every space made one."""
    joined: list[Dim] = []
    for dim in sorted((dim for dim in dims if dim[0] > 1), key=lambda dim: dim[1:]):
        if joined and dim[1:] == tuple(joined[-1][0] * step for step in joined[-1][1:]):
            joined[-1] = (joined[-1][0] * dim[0], *joined[-1][1:])
        else:
            joined.append(dim)
    return tuple(joined)


def run_of(src: int, dst: int, dims: Iterable[Dim]) -> Run:
    """Each dim is a size, a source step and a destination step."""
    return Run(src, dst, _joined(tuple(dims)))


def _cut(block: _Block, which: int, bounds: Iterable[int]) -> list[_Block]:
    offsets, dims = block
    (size, *steps), others = dims[which], [*dims[:which], *dims[which + 1 :]]
    return [
        (
            [at + low * step for at, step in zip(offsets, steps, strict=True)],
            [*others, (high - low, *steps)] if high - low > 1 else others,
        )
        for low, high in pairwise([0, *sorted(bounds), size])
    ]


def _clip(blocks: list[_Block], limit: int, outside: list[_Block]) -> list[_Block]:
    """The parts whose addresses lie in `[0, limit)`. The rest is added to `outside`."""
    inside = []
    while blocks:
        offsets, dims = block = blocks.pop()
        low, reach = offsets[0], sum((dim[0] - 1) * dim[1] for dim in dims)
        if low >= limit or low + reach < 0:
            outside.append(block)
        elif low >= 0 and low + reach < limit:
            inside.append(block)
        else:
            which = max(range(len(dims)), key=lambda index: dims[index][1])
            size, step, *_ = dims[which]
            inner = reach - (size - 1) * step
            edges = {ceil_div(edge - low - r, step) for edge in (0, limit) for r in (0, inner)}
            blocks += _cut(block, which, [at for at in edges if 0 < at < size] or [size // 2])
    return inside


def _unwrapped(blocks: list[_Block], stride: int) -> Iterator[_Block]:
    """Parts in which both quotient and remainder of the address by `stride` rise evenly."""
    while blocks:
        offsets, dims = block = blocks.pop()
        reach = offsets[0] % stride + sum((dim[0] - 1) * (dim[1] % stride) for dim in dims)
        if reach < stride:
            yield block
            continue
        periods = [stride // math.gcd(dim[1], stride) for dim in dims]
        repeating = [index for index, n in enumerate(periods) if n > 1 and dims[index][0] >= 2 * n]
        which = (repeating or [max(range(len(dims)), key=lambda i: dims[i][1] % stride)])[0]
        (size, *steps), period = dims[which], periods[which]
        if not repeating:
            step = steps[0] % stride
            fitting = ceil_div(stride - (reach - (size - 1) * step), step)
            blocks += _cut(block, which, [max(fitting, 1)])
        elif size % period:
            blocks += _cut(block, which, [size - size % period])
        else:
            outer = (size // period, *(period * step for step in steps))
            blocks.append((offsets, [*dims[:which], *dims[which + 1 :], outer, (period, *steps)]))


def _meet(run: Run, onward: Run) -> tuple[list[_Block], list[_Block]]:
    """The parts of `run` that `onward` reads, and the rest.

    Their spaces are: what is left of the address, the source and destination of `run`, and the
    destination of `onward`.
    """
    offsets = [run.dst - onward.src, run.src, run.dst, onward.dst]
    inside: list[_Block] = [(offsets, [(n, dst, src, dst, 0) for n, src, dst in run.dims])]
    outside: list[_Block] = []
    for size, stride, onward_step in reversed(onward.dims):
        parts, inside = _unwrapped(_clip(inside, size * stride, outside), stride), []
        for (at, src, dst, to), dims in parts:
            moved = [(n, a % stride, b, c, d + a // stride * onward_step) for n, a, b, c, d in dims]
            inside.append(([at % stride, src, dst, to + at // stride * onward_step], moved))
    return _clip(inside, 1, outside), outside


def _runs(blocks: Iterable[_Block], space: int) -> list[Run]:
    return [
        run_of(offsets[1], offsets[space], [(dim[0], dim[2], dim[space + 1]) for dim in dims])
        for offsets, dims in blocks
    ]


def _through(run: Run, onward: Run) -> Run | None:
    """The usual case, which needs no cut: `onward` is one line that has all that `run` brings."""
    if len(onward.dims) != 1 or onward.dims[0][1] != 1:
        return None
    size, _, step = onward.dims[0]
    if run.dst < onward.src or run.dst_end > onward.src + size:
        return None
    dims = [(n, src, dst * step) for n, src, dst in run.dims]
    return run_of(run.src, onward.dst + (run.dst - onward.src) * step, dims)


def chain(run: Run, onward: Run) -> list[Run]:
    """Where `onward`, which must read once, takes the elements that `run` brings."""
    if (whole := _through(run, onward)) is not None:
        return [whole]
    if (whole := _through(onward.reversed, run.reversed)) is not None:
        return [whole.reversed]
    return _runs(_meet(run, onward)[0], 3)


def without(run: Run, other: Run) -> list[Run]:
    """The elements of `run` that land where `other`, which must write once, does not."""
    inside, outside = _meet(run, other.reversed)
    return _runs(outside, 2) if inside else [run]


@lru_cache(maxsize=4096)
def _boxes(src: int, dims: tuple[Dim, ...], shape: tuple[int, ...], ndim: int) -> Ints:
    blocks: list[_Block] = [([src, 0], dims)]
    for stride in row_major(shape):
        blocks = [
            (
                [at % stride, *rest, at // stride],
                [(size, step % stride, *more, step // stride) for size, step, *more in its],
            )
            for (at, *rest), its in _unwrapped(blocks, stride)
        ]
    tables, lead = [], ndim - len(shape)
    for (_, dst, *start), its in blocks:
        rows = np.array([[dst, *[0] * lead, *start, *[1] * ndim, *[0] * ndim]], np.int64)
        for size, _, step, *moves in sorted(_joined(tuple(its)), reverse=True):
            dim = lead + moves.index(1) if sum(moves) == 1 else None
            if dim is not None and rows[0, 1 + ndim + dim] == 1:
                rows[:, 1 + ndim + dim], rows[:, 1 + 2 * ndim + dim] = size, step
                continue
            if len(rows) * size > MAX_PIECES:
                raise PydistError(f"it is scattered into over {MAX_PIECES} pieces")
            move = np.array([step, *[0] * lead, *moves, *[0] * 2 * ndim])
            rows = (rows + np.arange(size)[:, None, None] * move).reshape(-1, rows.shape[1])
        tables.append(rows)
    return np.concatenate(tables)


def boxes(run: Run, shape: tuple[int, ...], ndim: int) -> Ints:
    """A run out of a row-major tensor as rows of destination offset, start, shape and strides.

    A box has one stride for each dim, so any other step costs a box for each of its indices.
    """
    rows = _boxes(run.src, run.dims, shape, ndim).copy()
    rows[:, 0] += run.dst
    return rows


def padding_boxes(run: Run, ndim: int) -> Ints:
    """Where a run lands, whatever its source, in the form that `boxes` gives."""
    dims = run_of(0, 0, [(size, step, step) for size, _, step in run.dims]).dims
    inner, outer = dims[:ndim][::-1], dims[ndim:]
    sizes, steps = ([dim[column] for dim in inner] for column in (0, 1))
    geometry = [*[0] * ndim, *widen(sizes, ndim, 1), *widen(steps, ndim, 0)]
    offsets = np.array([run.dst])
    for size, step, _ in outer:
        offsets = np.add.outer(offsets, np.arange(size) * step).ravel()
    return np.array([[offset, *geometry] for offset in offsets], np.int64)


def piece_rows(tensor: int, local: int, run: Run, shape: tuple[int, ...], ndim: int) -> Ints:
    """A run as rows of `Pieces`. `shape` is that of `tensor`, unless that is PADDING."""
    rows = padding_boxes(run, ndim) if tensor == PADDING else boxes(run, shape, ndim)
    table = np.empty((len(rows), 3 + 3 * ndim), np.int64)
    table[:, :2], table[:, 2:] = (tensor, local), rows
    return table


def window_runs(shape: Sequence[int], window: Window) -> list[Run]:
    """From a row-major tensor to the row-major tensor that a window of it makes."""
    outer, inner = row_major(shape), row_major(window_shape(window))
    return [
        run_of(
            sum(low * step for (low, _, _), step in zip(box, outer, strict=True)),
            sum(at * step for (_, _, at), step in zip(box, inner, strict=True)),
            zip([high - low for low, high, _ in box], outer, inner, strict=True),
        )
        for box in product(*map(placed, window))
    ]
