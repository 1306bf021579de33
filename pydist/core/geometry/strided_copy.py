"""Strided copies: maps from elements of one flat tensor to elements of another.

A trace records what a model's loader does as such maps, and moves no data. It needs three
operations on them:

    chain(a, b)          Where the elements end up that `a` writes and `b` then reads.
    without(a, b)        What is left of `a` once `b` has overwritten some of it.
    boxes_of_copy(a)     The source elements of `a` as boxes of a tensor with a given shape.

All three come down to dividing addresses by a stride, to find the index that an address has in a
dim. They do that for a whole *block* of addresses at once: an offset, and some dims that each have
a size and a step. Dividing the offset and the steps divides all the addresses, as long as no
remainder wraps around. So a block is first cut wherever a remainder would (`_split_at_wraps`).

A block follows its elements through several address *spaces* at once, with an offset and a step in
each. The first space is always the one that is being divided.

This code is hot: it runs for every write of a loader, so blocks are plain tuples and lists.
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
from pydist.core.geometry.windows import Window, ranges_with_offsets, window_shape
from pydist.core.limits import MAX_PIECES

Dim: TypeAlias = tuple[int, ...]
"""A size, and then a step for each space. So `dim[1]` is the step in the first space."""
_Block: TypeAlias = tuple[Sequence[int], Sequence[Dim]]
"""An offset for each space, and the dims."""

# The spaces of the blocks that `_intersect` gives. Space 0 is what remains of the divided address.
_FIRST_SRC = 1
_FIRST_DST = 2
_SECOND_DST = 3


class StridedCopy(NamedTuple):
    """A copy of at least one element, with no negative step. Make one with `strided_copy`."""

    src: int
    """The source address of the first element."""
    dst: int
    """The destination address of the first element."""
    dims: tuple[Dim, ...]
    """Each is a size, a source step and a destination step. They are sorted by source step."""

    @property
    def numel(self) -> int:
        return math.prod(dim[0] for dim in self.dims)

    @property
    def dst_end(self) -> int:
        """One past the highest address that is written."""
        return self.dst + 1 + sum((size - 1) * dst_step for size, _, dst_step in self.dims)

    @property
    def reversed(self) -> "StridedCopy":
        """The copy that takes the same elements back from the destination to the source."""
        dims = [(size, dst_step, src_step) for size, src_step, dst_step in self.dims]
        return strided_copy(self.dst, self.src, dims)

    @property
    def reads_once(self) -> bool:
        """Whether each source step is past all that the smaller steps reach.

        Then no element is read twice. That holds for slices and transposes, and not for `expand`.
        """
        reach = 0
        for size, src_step, _ in self.dims:
            if src_step <= reach:
                return False
            reach += (size - 1) * src_step
        return True


def strided_copy(src: int, dst: int, dims: Iterable[Dim]) -> StridedCopy:
    """A copy in its simplest form. Each dim is a size, a source step and a destination step."""
    return StridedCopy(src, dst, _coalesced(tuple(dims)))


@lru_cache(maxsize=4096)
def _coalesced(dims: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """Sort dims by their steps, drop those of size one, and join those that continue each other."""
    coalesced: list[Dim] = []
    for dim in sorted((dim for dim in dims if dim[0] > 1), key=lambda dim: dim[1:]):
        if coalesced:
            inner_size, *inner_steps = coalesced[-1]
            if dim[1:] == tuple(inner_size * step for step in inner_steps):
                coalesced[-1] = (inner_size * dim[0], *inner_steps)
                continue
        coalesced.append(dim)
    return tuple(coalesced)


def _require_few(piece_count: int) -> None:
    if piece_count > MAX_PIECES:
        raise PydistError(f"it is scattered into over {MAX_PIECES} pieces")


def _split(block: _Block, dim_index: int, bounds: Iterable[int]) -> list[_Block]:
    """Cut a block at some indices of one of its dims."""
    offsets, dims = block
    size, *steps = dims[dim_index]
    other_dims = [*dims[:dim_index], *dims[dim_index + 1 :]]
    parts: list[_Block] = []
    for low, high in pairwise([0, *sorted(bounds), size]):
        part_offsets = [offset + low * step for offset, step in zip(offsets, steps, strict=True)]
        part_dims = [*other_dims, (high - low, *steps)] if high - low > 1 else other_dims
        parts.append((part_offsets, part_dims))
    return parts


def _clip(blocks: list[_Block], limit: int, outside: list[_Block]) -> list[_Block]:
    """The parts of `blocks` whose addresses lie in `[0, limit)`.

    It empties `blocks`, and appends the other parts to `outside`.
    """
    inside = []
    while blocks:
        block = blocks.pop()
        offsets, dims = block
        lowest = offsets[0]
        reach = sum((dim[0] - 1) * dim[1] for dim in dims)
        if lowest >= limit or lowest + reach < 0:
            outside.append(block)
            continue
        if lowest >= 0 and lowest + reach < limit:
            inside.append(block)
            continue

        # The block straddles an edge. Cut its outermost dim at the indices where the first, and the
        # last, address of a slice passes an edge. If that cuts nothing, halve it.
        outermost = max(range(len(dims)), key=lambda index: dims[index][1])
        size, step, *_ = dims[outermost]
        slice_reach = reach - (size - 1) * step
        crossings = {
            ceil_div(edge - address, step)
            for edge in (0, limit)
            for address in (lowest, lowest + slice_reach)
        }
        bounds = [index for index in crossings if 0 < index < size]
        blocks += _split(block, outermost, bounds or [size // 2])
    return inside


def _split_at_wraps(blocks: list[_Block], stride: int) -> Iterator[_Block]:
    """Cut blocks into parts in which the address modulo `stride` never wraps around.

    In such a part, both the quotient and the remainder rise evenly along each dim. It empties
    `blocks`.
    """
    while blocks:
        block = blocks.pop()
        offsets, dims = block
        last_remainder = offsets[0] % stride + sum((dim[0] - 1) * (dim[1] % stride) for dim in dims)
        if last_remainder < stride:
            yield block
        else:
            blocks += _split_once(block, stride, last_remainder)


def _split_once(block: _Block, stride: int, last_remainder: int) -> list[_Block]:
    """One step of `_split_at_wraps`, for a block whose remainders add up to `stride` or more."""
    offsets, dims = block

    # A dim's remainders repeat with some period. If the dim has several periods, it becomes two
    # dims: the outer one steps by a multiple of the stride, and so never wraps.
    for index, (size, *steps) in enumerate(dims):
        period = stride // math.gcd(steps[0], stride)
        if period == 1 or size < 2 * period:
            continue
        if size % period:
            return _split(block, index, [size - size % period])
        outer = (size // period, *(period * step for step in steps))
        inner = (period, *steps)
        return [(offsets, [*dims[:index], *dims[index + 1 :], outer, inner])]

    # Otherwise cut the dim whose remainder rises fastest, after as many indices as fit.
    fastest = max(range(len(dims)), key=lambda index: dims[index][1] % stride)
    size = dims[fastest][0]
    step = dims[fastest][1] % stride
    slice_remainder = last_remainder - (size - 1) * step
    fitting = ceil_div(stride - slice_remainder, step)
    # Each wrap will take a part, and so will each index whose slice has the first wrap within it.
    straddling = min(ceil_div(stride - offsets[0] % stride, step), size) - max(fitting, 0)
    _require_few(max(last_remainder // stride, 2 * straddling))
    return _split(block, fastest, [max(fitting, 1)])


def _intersect(first: StridedCopy, second: StridedCopy) -> tuple[list[_Block], list[_Block]]:
    """Divide what `first` writes into the blocks that `second` reads, and the other blocks.

    An address is read by `second` if it is `second.src` plus a valid index times the source step,
    for each dim. The indices are found by dividing by those steps, the largest first.
    """
    offsets = [first.dst - second.src, first.src, first.dst, second.dst]
    dims = [(size, dst_step, src_step, dst_step, 0) for size, src_step, dst_step in first.dims]
    inside: list[_Block] = [(offsets, dims)]
    outside: list[_Block] = []
    for size, stride, second_step in reversed(second.dims):
        in_range = _clip(inside, size * stride, outside)
        inside = [
            _divided(block, stride, second_step) for block in _split_at_wraps(in_range, stride)
        ]
    # Where a remainder is left, the address lies in a gap between the elements that are read.
    return _clip(inside, 1, outside), outside


def _divided(block: _Block, stride: int, second_step: int) -> _Block:
    """Keep the address's remainder, and move `second_step` in _SECOND_DST for each `stride`."""
    (address, src, dst, second_dst), dims = block
    offsets = [address % stride, src, dst, second_dst + address // stride * second_step]
    divided_dims = [
        (size, step % stride, src_step, dst_step, step_so_far + step // stride * second_step)
        for size, step, src_step, dst_step, step_so_far in dims
    ]
    return offsets, divided_dims


def _as_copies(blocks: Iterable[_Block], dst_space: int) -> list[StridedCopy]:
    """Blocks of `_intersect` as copies from _FIRST_SRC to `dst_space`."""
    copies = []
    for offsets, dims in blocks:
        copy_dims = [(dim[0], dim[1 + _FIRST_SRC], dim[1 + dst_space]) for dim in dims]
        copies.append(strided_copy(offsets[_FIRST_SRC], offsets[dst_space], copy_dims))
    return copies


def _chain_contiguous(first: StridedCopy, second: StridedCopy) -> StridedCopy | None:
    """`chain` if `second` reads one contiguous range that has all that `first` writes, else None.

    That is the usual case, and needs no cut.
    """
    if len(second.dims) != 1 or second.dims[0][1] != 1:
        return None
    length, _, second_step = second.dims[0]
    if first.dst < second.src or first.dst_end > second.src + length:
        return None
    dst = second.dst + (first.dst - second.src) * second_step
    dims = [(size, src_step, dst_step * second_step) for size, src_step, dst_step in first.dims]
    return strided_copy(first.src, dst, dims)


def chain(first: StridedCopy, second: StridedCopy) -> list[StridedCopy]:
    """The copies from the source of `first` to the destination of `second`, which must read once.

    They have the elements that `first` writes and `second` then reads.
    """
    forward = _chain_contiguous(first, second)
    if forward is not None:
        return [forward]
    backward = _chain_contiguous(second.reversed, first.reversed)
    if backward is not None:
        return [backward.reversed]
    shared, _ = _intersect(first, second)
    return _as_copies(shared, _SECOND_DST)


def without(copy: StridedCopy, other: StridedCopy) -> list[StridedCopy]:
    """The parts of `copy` that `other` does not overwrite. `other` must write no address twice."""
    overwritten, kept = _intersect(copy, other.reversed)
    return _as_copies(kept, _FIRST_DST) if overwritten else [copy]


def _with_coordinates(src: int, dims: tuple[Dim, ...], shape: tuple[int, ...]) -> list[_Block]:
    """A copy out of a row-major tensor as blocks, with the source address as coordinates.

    The spaces are: a remainder that ends as 0, the destination, and then one for each dim of
    `shape`.
    """
    blocks: list[_Block] = [([src, 0], dims)]
    for stride in row_major(shape):
        divided: list[_Block] = []
        for (address, *offsets), part_dims in _split_at_wraps(blocks, stride):
            new_offsets = [address % stride, *offsets, address // stride]
            new_dims = [
                (size, step % stride, *steps, step // stride) for size, step, *steps in part_dims
            ]
            divided.append((new_offsets, new_dims))
        blocks = divided
    return blocks


class _RepeatedBox(NamedTuple):
    """A box as a row of destination offset, start, shape and strides, and how it is repeated."""

    row: Ints
    repeats: list[tuple[int, Ints]]
    """Each is a count, and what one step adds to the row."""

    @property
    def box_count(self) -> int:
        return math.prod(count for count, _ in self.repeats)

    def rows(self) -> Ints:
        rows = self.row[None]
        for count, shift in self.repeats:
            rows = (rows + np.arange(count)[:, None, None] * shift).reshape(-1, len(self.row))
        return rows


def _boxes_of_block(block: _Block, ndim: int) -> _RepeatedBox:
    """The boxes of a block of `_with_coordinates`."""
    (_, dst, *start), dims = block
    leading_dims = ndim - len(start)
    shape_column = 1 + ndim
    strides_column = 1 + 2 * ndim

    # Begin with a box of one element, and extend it by each dim of the block, the longest first.
    row = np.array([dst, *widen(start, ndim, 0), *[1] * ndim, *[0] * ndim], np.int64)
    repeats = []
    for size, _, dst_step, *coordinate_steps in sorted(_coalesced(tuple(dims)), reverse=True):
        # A dim that goes one by one along a dim of the tensor becomes the box's size there.
        if sum(coordinate_steps) == 1:
            box_dim = leading_dims + coordinate_steps.index(1)
            if row[shape_column + box_dim] == 1:
                row[shape_column + box_dim] = size
                row[strides_column + box_dim] = dst_step
                continue

        # Any other dim repeats all the boxes at each of its indices.
        shift = np.array([dst_step, *widen(coordinate_steps, ndim, 0), *[0] * (2 * ndim)])
        repeats.append((size, shift))
    return _RepeatedBox(row, repeats)


@lru_cache(maxsize=4096)
def _boxes_from_zero(
    src: int, dims: tuple[Dim, ...], shape: tuple[int, ...], ndim: int
) -> list[_RepeatedBox]:
    """The boxes of a copy to address 0, so that all layers and experts share the result."""
    boxes = [_boxes_of_block(block, ndim) for block in _with_coordinates(src, dims, shape)]
    _require_few(sum(box.box_count for box in boxes))
    return boxes


def require_few_boxes(copies: Iterable[tuple[StridedCopy, tuple[int, ...]]], ndim: int) -> None:
    """Refuse copies, each out of a tensor of that shape, that have too many boxes together."""
    count = 0
    for copy, shape in copies:
        count += sum(box.box_count for box in _boxes_from_zero(copy.src, copy.dims, shape, ndim))
        _require_few(count)


def boxes_of_copy(copy: StridedCopy, shape: tuple[int, ...], ndim: int) -> Ints:
    """The boxes that a copy reads of a row-major tensor with this `shape`.

    Each row is a destination offset, and `ndim` each of start, shape and destination strides. A box
    has one stride for each dim, so any other step costs a box for each of its indices.
    """
    boxes = _boxes_from_zero(copy.src, copy.dims, shape, ndim)
    rows = np.concatenate([box.rows() for box in boxes])
    rows[:, 0] += copy.dst
    return rows


def _padding_boxes(copy: StridedCopy, ndim: int) -> Ints:
    """Boxes that cover what a copy writes, whatever its source, in the form of `boxes_of_copy`."""
    dims = _coalesced(tuple((size, dst_step, dst_step) for size, _, dst_step in copy.dims))

    # The innermost `ndim` dims make one box, which is repeated at each index of the other dims.
    box_dims = dims[:ndim][::-1]
    shape = widen([dim[0] for dim in box_dims], ndim, 1)
    strides = widen([dim[1] for dim in box_dims], ndim, 0)
    box = [*[0] * ndim, *shape, *strides]

    _require_few(math.prod(size for size, _, _ in dims[ndim:]))
    offsets = np.array([copy.dst])
    for size, step, _ in dims[ndim:]:
        offsets = np.add.outer(offsets, np.arange(size) * step).ravel()
    return np.array([[offset, *box] for offset in offsets], np.int64)


def piece_rows(
    tensor: int, local: int, copy: StridedCopy, shape: tuple[int, ...], ndim: int
) -> Ints:
    """A copy from a logical tensor to a local tensor, as rows of `Pieces`.

    `shape` is the logical tensor's, and is not used if `tensor` is PADDING.
    """
    boxes = _padding_boxes(copy, ndim) if tensor == PADDING else boxes_of_copy(copy, shape, ndim)
    rows = np.empty((len(boxes), 3 + 3 * ndim), np.int64)
    rows[:, :2] = (tensor, local)
    rows[:, 2:] = boxes
    return rows


def window_copies(shape: Sequence[int], window: Window) -> list[StridedCopy]:
    """The copies from a row-major tensor to the row-major tensor that a window keeps of it."""
    src_strides = row_major(shape)
    dst_strides = row_major(window_shape(window))
    copies = []
    # Each choice of one range in every dim is a box, and needs one copy.
    for box in product(*map(ranges_with_offsets, window)):
        src = dst = 0
        dims = []
        for (low, high, offset), src_stride, dst_stride in zip(
            box, src_strides, dst_strides, strict=True
        ):
            src += low * src_stride
            dst += offset * dst_stride
            dims.append((high - low, src_stride, dst_stride))
        copies.append(strided_copy(src, dst, dims))
    return copies
