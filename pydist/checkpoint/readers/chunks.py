"""Tensors that are stored in chunks, each of which is a window of the whole."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pydist.checkpoint.readers.archives import ArchivedTensor
from pydist.core.dtypes import itemsize
from pydist.core.errors import PydistError
from pydist.core.geometry.strided_copy import window_copies
from pydist.core.geometry.windows import Window, whole_window, window_shape

if TYPE_CHECKING:
    from torch import Tensor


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


class MappedFiles:
    """Read-only maps of a checkpoint's files, each made when it is first needed."""

    def __init__(self) -> None:
        self._maps: dict[Path, Tensor] = {}

    def tensor(self, view: ArchivedTensor) -> "Tensor":
        """A view of the file. Writing to it kills the process, so it never reaches a user."""
        import torch

        from pydist.checkpoint.readers.mapping import mapped_file
        from pydist.copy.memory import as_array

        if view.file not in self._maps:
            self._maps[view.file] = mapped_file(view.file)
        file_bytes = as_array(self._maps[view.file])
        dtype = getattr(torch, view.dtype)
        flat = torch.frombuffer(file_bytes, dtype=dtype, count=view.span, offset=view.offset_bytes)
        return flat.as_strided(view.shape, view.strides)

    def data(self, view: ArchivedTensor) -> "Tensor":
        """The bytes that a tensor spans.

        A tensor may lie at any byte of its file, and torch's own kernels take only aligned ones.
        """
        nbytes = view.span * itemsize(view.dtype)
        return self.tensor(ArchivedTensor(view.file, view.offset_bytes, (nbytes,), (1,), "uint8"))

    def whole(self, stored: ChunkedTensor, name: str) -> "Tensor":
        """Put a tensor together from its chunks, in new memory."""
        import torch

        views = stored.views(name)
        whole = torch.zeros(stored.shape, dtype=getattr(torch, stored.dtype), device="cpu")
        for window, view in views.items():
            aligned = self.data(view).clone().view(whole.dtype)
            chunk = aligned.as_strided(view.shape, view.strides).contiguous()
            for whole_offset, chunk_offset, dims in window_copies(stored.shape, window):
                sizes = [size for size, _, _ in dims]
                whole_strides = [stride for _, stride, _ in dims]
                chunk_strides = [stride for _, _, stride in dims]
                source = chunk.as_strided(sizes, chunk_strides, chunk_offset)
                whole.as_strided(sizes, whole_strides, whole_offset).copy_(source)
        return whole

    def forget(self) -> None:
        """Let the pages that have been read go. The maps stay valid."""
        from pydist.copy.storage import forget

        for mapping in self._maps.values():
            forget(mapping)
