"""Tensors that are stored in chunks, each of which is a window of the whole."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from pydist.checkpoint.readers.archives import ArchivedTensor
from pydist.core.errors import PydistError
from pydist.core.geometry.windows import Window, whole_window, window_shape
from pydist.core.limits import MAX_EXPERTS


class TensorChunk(NamedTuple):
    """One stored window of a tensor."""

    window: Window
    locate: Callable[[], ArchivedTensor]
    """Finds the chunk's bytes. That may take a read, so it is done only if they are wanted."""

    @classmethod
    def located(cls, window: Window, tensor: ArchivedTensor) -> "TensorChunk":
        """A chunk whose bytes have already been found."""
        return cls(window, lambda: tensor)

    def checked(self) -> ArchivedTensor:
        """Its bytes, for a part to be taken of. A part of a misshapen chunk could look right."""
        view = self.locate()
        if view.shape != window_shape(self.window):
            raise PydistError(f"{view.file} has a chunk that is not of the shape that is listed")
        return view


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
        if not self.shape or self.shape[0] > MAX_EXPERTS:
            raise PydistError(f"a stack of layers or experts cannot have the shape {self.shape}")
        for chunk in self.chunks:
            if not self._contains(chunk.window):
                raise PydistError(f"a stack of shape {self.shape} has a chunk outside it")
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
            has_form = view.shape == window_shape(window) and view.dtype == self.dtype
            if not (has_form and self._contains(window)):
                raise PydistError(f"{view.file} has a chunk that does not fit {name}")
        if sum(math.prod(view.shape) for view in views.values()) != math.prod(self.shape):
            raise PydistError(f"the chunks of {name} do not add up to its shape {self.shape}")
        return views

    def _contains(self, window: Window) -> bool:
        """Whether a window lies within this tensor."""
        if len(window) != len(self.shape):
            return False
        for spans, size in zip(window, self.shape, strict=True):
            if any(begin < 0 or end > size for begin, end in spans):
                return False
        return True


def _locate_row(chunk: TensorChunk, index: int) -> ArchivedTensor:
    return chunk.checked().row(index)
