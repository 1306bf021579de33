"""Tensors that are stored in chunks, each of which is a window of the whole."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from pydist.checkpoint.readers.archives import ArchivedTensor
from pydist.core.errors import PydistError
from pydist.core.geometry.windows import Window, whole_window, window_shape


class TensorChunk(NamedTuple):
    """One stored window of a tensor."""

    window: Window
    locate: Callable[[], ArchivedTensor]
    """Finds the chunk's bytes. That may take a read, so it is done only if they are wanted."""

    @classmethod
    def located(cls, window: Window, tensor: ArchivedTensor) -> "TensorChunk":
        """A chunk whose bytes have already been found."""
        return cls(window, lambda: tensor)


class ChunkedTensor(NamedTuple):
    """A whole tensor, as the chunks in which it is stored."""

    shape: tuple[int, ...]
    dtype: str
    chunks: Sequence[TensorChunk]

    @classmethod
    def of(cls, tensor: ArchivedTensor) -> "ChunkedTensor":
        """A tensor that is stored in one piece."""
        chunk = TensorChunk.located(whole_window(tensor.shape), tensor)
        return cls(tensor.shape, tensor.dtype, [chunk])

    def rows(self) -> "list[ChunkedTensor]":
        """The tensor's slices along its first dim, such as the layers of a stack."""
        chunks_by_row: dict[int, list[TensorChunk]] = {}
        for chunk in self.chunks:
            rows: list[int] = []
            for begin, end in chunk.window[0]:
                rows += range(begin, end)
            for index_in_chunk, row in enumerate(rows):
                part = TensorChunk(chunk.window[1:], partial(_locate_row, chunk, index_in_chunk))
                chunks_by_row.setdefault(row, []).append(part)
        return [
            ChunkedTensor(self.shape[1:], self.dtype, chunks_by_row.get(row, []))
            for row in range(self.shape[0])
        ]

    def views(self, name: str) -> dict[Window, ArchivedTensor]:
        """Locate each window's bytes, and check that they add up. `name` is for messages.

        Empty chunks are left out. Of several replicas of a window, the first counts.
        """
        chunks: dict[Window, TensorChunk] = {}
        for chunk in self.chunks:
            if all(window_shape(chunk.window)):
                chunks.setdefault(chunk.window, chunk)
        views = {window: chunks[window].locate() for window in sorted(chunks)}

        for window, view in views.items():
            if not self._fits(window, view):
                raise PydistError(f"{view.file} has a chunk that does not fit {name}")
        if sum(math.prod(view.shape) for view in views.values()) != math.prod(self.shape):
            raise PydistError(f"the chunks of {name} do not add up to its shape {self.shape}")
        return views

    def _fits(self, window: Window, view: ArchivedTensor) -> bool:
        """Whether a window lies within this tensor, and `view` has its shape and dtype."""
        if len(window) != len(self.shape):
            return False
        for spans, size in zip(window, self.shape, strict=True):
            if any(begin < 0 or end > size for begin, end in spans):
                return False
        return view.shape == window_shape(window) and view.dtype == self.dtype


def _locate_row(chunk: TensorChunk, index: int) -> ArchivedTensor:
    return chunk.locate().row(index)
