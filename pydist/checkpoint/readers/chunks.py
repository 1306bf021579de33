"""Tensors that are stored in chunks, each of which is a window of the whole."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pydist.checkpoint.readers.archives import View
from pydist.core.dtypes import itemsize
from pydist.core.errors import PydistError
from pydist.core.geometry.runs import window_runs
from pydist.core.geometry.windows import Window, everything, window_shape

if TYPE_CHECKING:
    from torch import Tensor


class Chunk(NamedTuple):
    window: Window
    view: Callable[[], View]
    """Finding it may take a read."""


def _row(chunk: Chunk, index: int) -> View:
    return chunk.view().row(index)


class Chunked(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    chunks: Sequence[Chunk]

    @classmethod
    def of(cls, view: View) -> "Chunked":
        return cls(view.shape, view.dtype, [Chunk(everything(view.shape), lambda: view)])

    def rows(self) -> "list[Chunked]":
        found: dict[int, list[Chunk]] = {}
        for chunk in self.chunks:
            for index, row in enumerate(x for span in chunk.window[0] for x in range(*span)):
                found.setdefault(row, []).append(
                    Chunk(chunk.window[1:], partial(_row, chunk, index))
                )
        return [Chunked(self.shape[1:], self.dtype, found.get(x, [])) for x in range(self.shape[0])]

    def views(self, name: str) -> dict[Window, View]:
        """Without replicas and empty ones."""
        chunks = {x.window: x for x in reversed(self.chunks) if all(window_shape(x.window))}
        views = {window: chunk.view() for window, chunk in sorted(chunks.items())}
        for window, view in views.items():
            ends = zip(window, self.shape, strict=False)
            is_within = all(low >= 0 and high <= size for its, size in ends for low, high in its)
            fits = (view.shape, view.dtype, len(window)) == (
                window_shape(window),
                self.dtype,
                len(self.shape),
            )
            if not (is_within and fits):
                raise PydistError(f"{view.file} has a chunk that does not fit {name}")
        if sum(math.prod(view.shape) for view in views.values()) != math.prod(self.shape):
            raise PydistError(f"the chunks of {name} do not add up to its shape {self.shape}")
        return views


class Maps:
    """Read-only maps of the files, each made when it is first needed."""

    def __init__(self) -> None:
        self._maps: dict[Path, Tensor] = {}

    def tensor(self, view: View) -> "Tensor":
        """Writing to it kills the process, so it never reaches a user."""
        import torch

        from pydist.checkpoint.readers.mapping import mapped_file
        from pydist.copy.memory import as_array

        if view.file not in self._maps:
            self._maps[view.file] = mapped_file(view.file)
        data, dtype = as_array(self._maps[view.file]), getattr(torch, view.dtype)
        flat = torch.frombuffer(data, dtype=dtype, count=view.span, offset=view.offset_bytes)
        return flat.as_strided(view.shape, view.strides)

    def data(self, view: View) -> "Tensor":
        """Its bytes. It may lie at any byte of its file, which torch's own kernels cannot take."""
        return self.tensor(View(*view[:2], (view.span * itemsize(view.dtype),), (1,), "uint8"))

    def whole(self, stored: Chunked, name: str) -> "Tensor":
        """A new tensor."""
        import torch

        views = stored.views(name)
        whole = torch.zeros(stored.shape, dtype=getattr(torch, stored.dtype), device="cpu")
        for window, view in views.items():
            span = self.data(view).clone().view(whole.dtype)
            part = span.as_strided(view.shape, view.strides).contiguous()
            for src, dst, dims in window_runs(stored.shape, window):
                sizes, outer, inner = zip(*dims, strict=True) if dims else ((), (), ())
                whole.as_strided(sizes, outer, src).copy_(part.as_strided(sizes, inner, dst))
        return whole

    def forget(self) -> None:
        from pydist.copy.storage import forget

        for mapping in self._maps.values():
            forget(mapping)
