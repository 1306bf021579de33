"""Slices, joins and reshapes chunked tensors, without reading any of their bytes.

Each function gives a `ChunkedTensor` whose chunks are views of parts of the given one's chunks.
That is how a trainer's fused, permuted or flattened tensors become a model's own, while a load
still copies straight from the files.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cache, partial

from pydist.checkpoint.readers.archives import ArchivedTensor
from pydist.checkpoint.readers.chunks import ChunkedTensor, TensorChunk
from pydist.core.dtypes import itemsize
from pydist.core.errors import PydistError
from pydist.core.geometry.partition import ceil_div
from pydist.core.geometry.views import row_major
from pydist.core.geometry.windows import Window, ranges_with_offsets, window_shape, with_ranges


def _moved(view: ArchivedTensor, elements: int) -> ArchivedTensor:
    return view._replace(offset_bytes=view.offset_bytes + elements * itemsize(view.dtype))


def _locate_slice(chunk: TensorChunk, dim: int, indices: range) -> ArchivedTensor:
    view = chunk.checked()
    stride = view.strides[dim]
    shape = (*view.shape[:dim], len(indices), *view.shape[dim + 1 :])
    strides = (*view.strides[:dim], stride * indices.step, *view.strides[dim + 1 :])
    return _moved(view, indices.start * stride)._replace(shape=shape, strides=strides)


def sliced(tensor: ChunkedTensor, dim: int, indices: range) -> ChunkedTensor:
    """The tensor at some indices of one dim. Their step must be positive."""
    chunks = []
    for chunk in tensor.chunks:
        for low, high, offset in ranges_with_offsets(chunk.window[dim]):
            # The positions in `indices` of those that lie in this range of the chunk.
            first = max(ceil_div(low - indices.start, indices.step), 0)
            end = min(ceil_div(high - indices.start, indices.step), len(indices))
            if first >= end:
                continue
            begin = offset + indices[first] - low
            in_chunk = range(begin, begin + (end - first) * indices.step, indices.step)
            window = with_ranges(chunk.window, dim, [(first, end)])
            chunks.append(TensorChunk(window, partial(_locate_slice, chunk, dim, in_chunk)))
    shape = (*tensor.shape[:dim], len(indices), *tensor.shape[dim + 1 :])
    return ChunkedTensor(shape, tensor.dtype, chunks)


def _locate_squeezed(chunk: TensorChunk, dim: int) -> ArchivedTensor:
    view = chunk.checked()
    shape = view.shape[:dim] + view.shape[dim + 1 :]
    return view._replace(shape=shape, strides=view.strides[:dim] + view.strides[dim + 1 :])


def selected(tensor: ChunkedTensor, dim: int, index: int) -> ChunkedTensor:
    """The tensor at one index of a dim, without that dim."""
    chunks = []
    for chunk in sliced(tensor, dim, range(index, index + 1)).chunks:
        window = chunk.window[:dim] + chunk.window[dim + 1 :]
        chunks.append(TensorChunk(window, partial(_locate_squeezed, chunk, dim)))
    return ChunkedTensor(tensor.shape[:dim] + tensor.shape[dim + 1 :], tensor.dtype, chunks)


def joined(parts: Sequence[ChunkedTensor], dim: int = 0) -> ChunkedTensor:
    """Tensors of one dtype, one after another along a dim."""
    first = parts[0]
    chunks = []
    offset = 0
    for part in parts:
        for chunk in part.chunks:
            ranges = [(offset + low, offset + high) for low, high in chunk.window[dim]]
            chunks.append(TensorChunk(with_ranges(chunk.window, dim, ranges), chunk.locate))
        offset += part.shape[dim]
    shape = (*first.shape[:dim], offset, *first.shape[dim + 1 :])
    return ChunkedTensor(shape, first.dtype, chunks)


def located_once(tensor: ChunkedTensor) -> ChunkedTensor:
    """The same tensor, for many slices to be taken of: each chunk is looked for only once."""
    chunks = [TensorChunk(chunk.window, cache(chunk.locate)) for chunk in tensor.chunks]
    return tensor._replace(chunks=chunks)


def _boxes_of_range(shape: Sequence[int], begin: int, end: int) -> Iterator[tuple[int, Window]]:
    """Cut a range of a row-major tensor's elements into boxes, each with its first element."""
    if not shape:
        yield 0, ()
        return
    strides = row_major(shape)
    while begin < end:
        corner = [begin // stride % size for size, stride in zip(shape, strides, strict=True)]
        # The box is whole in all dims after the outermost one that it can step along.
        dim = next(
            dim
            for dim, stride in enumerate(strides)
            if begin % stride == 0 and begin + stride <= end
        )
        count = min((end - begin) // strides[dim], shape[dim] - corner[dim])
        sizes = [*[1] * dim, count, *shape[dim + 1 :]]
        yield begin, tuple(((low, low + size),) for low, size in zip(corner, sizes, strict=True))
        begin += count * strides[dim]


def _locate_box(chunk: TensorChunk, offset: int, shape: tuple[int, ...]) -> ArchivedTensor:
    view = chunk.checked()
    (step,) = view.strides
    strides = tuple(step * stride for stride in row_major(shape))
    return _moved(view, offset * step)._replace(shape=shape, strides=strides)


class FlatBuffer:
    """A tensor of one dim, in which other tensors lie one after another, as optimizers keep them.

    Attributes:
        numel: Its length.
        chunk_ends: Where its chunks end, in rising order.
    """

    def __init__(self, tensor: ChunkedTensor) -> None:
        if len(tensor.shape) != 1 or any(len(chunk.window[0]) != 1 for chunk in tensor.chunks):
            raise PydistError(f"a flat buffer has the shape {tensor.shape}")
        (self.numel,) = tensor.shape
        self._dtype = tensor.dtype
        self._chunks = sorted(located_once(tensor).chunks, key=lambda chunk: chunk.window)
        self._chunk_begins = [chunk.window[0][0][0] for chunk in self._chunks]
        self.chunk_ends = [chunk.window[0][0][1] for chunk in self._chunks]

    def tensor_at(self, offset: int, shape: tuple[int, ...]) -> ChunkedTensor:
        """The row-major tensor that begins at an offset."""
        numel = math.prod(shape)
        if offset + numel > self.numel:
            raise PydistError(f"a tensor of shape {shape} goes past the end of its flat buffer")
        first = bisect_right(self.chunk_ends, offset)
        last = bisect_left(self._chunk_begins, offset + numel)
        chunks = []
        for chunk in self._chunks[first:last]:
            (((low, high),),) = chunk.window
            begin, end = max(low - offset, 0), min(high - offset, numel)
            for element, window in _boxes_of_range(shape, begin, end):
                in_chunk = offset + element - low
                locate = partial(_locate_box, chunk, in_chunk, window_shape(window))
                chunks.append(TensorChunk(window, locate))
        return ChunkedTensor(shape, self._dtype, chunks)
