"""Pieces as one array: boxes of numbered tensors, and where they lie in other numbered tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pydist.core.dtypes import ITEMSIZES
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Ints, Views, widen

PADDING = -1


@dataclass(frozen=True, eq=False)
class Pieces:
    """A row each: logical tensor or PADDING, local tensor, offset, start, shape and strides."""

    rows: Ints

    @classmethod
    def join(cls, blocks: Sequence[Ints], ndim: int) -> Self:
        return cls(np.concatenate([np.empty((0, 3 + 3 * ndim), np.int64), *blocks]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Ints | NDArray[np.bool_]) -> Self:
        return type(self)(self.rows[index])

    @property
    def ndim(self) -> int:
        return int(self.rows.shape[1]) // 3 - 1

    @property
    def tensor(self) -> Ints:
        return self.rows[:, 0]

    @property
    def local(self) -> Ints:
        return self.rows[:, 1]

    @property
    def offset(self) -> Ints:
        return self.rows[:, 2]

    @property
    def start(self) -> Ints:
        return self.rows[:, 3 : 3 + self.ndim]

    @property
    def shape(self) -> Ints:
        return self.rows[:, 3 + self.ndim : 3 + 2 * self.ndim]

    @property
    def strides(self) -> Ints:
        return self.rows[:, 3 + 2 * self.ndim :]

    def widened(self, ndim: int) -> Self:
        """The same pieces with leading dims of size one."""
        if ndim == self.ndim:
            return self
        zeros = np.zeros((len(self), ndim - self.ndim), np.int64)
        columns = [self.rows[:, :3], zeros, self.start, zeros + 1, self.shape, zeros, self.strides]
        return type(self)(np.hstack(columns))

    def views(self, dtypes: Ints) -> Views:
        """Where the pieces lie in their local tensors, which have the dtype codes given."""
        dtype = dtypes[self.local]
        size = ITEMSIZES[dtype]
        return Views.of(
            self.local, dtype, self.offset * size, self.shape, self.strides * size[:, None]
        )

    def check(self, wholes: Sequence[tuple[int, ...]], locals_: Sequence[tuple[int, ...]]) -> None:
        """Refuse rows from outside that do not fit the shapes of the tensors on either side."""
        fits = (self.rows[:, 1:] >= 0).all(axis=1) & (self.shape > 0).all(axis=1)
        fits &= (self.tensor < len(wholes)) & (self.local < len(locals_))
        if fits.all():
            limits = np.array([*(widen(s, self.ndim, 1) for s in wholes), [1 << 62] * self.ndim])
            fits &= (self.start + self.shape <= limits[self.tensor]).all(axis=1)
            last = self.offset + ((self.shape - 1.0) * self.strides).sum(axis=1)
            fits &= last < np.array([math.prod(shape) for shape in locals_])[self.local]
        if not fits.all():
            raise PydistError(f"piece {fits.argmin()} lies outside its logical or its local tensor")


UNCUT = -1


class Slabs(NamedTuple):
    """By piece, the rows of its local tensor that it spans. An uncut piece spans every chunk."""

    dim: Ints
    """The piece's own dim that runs along them, or UNCUT."""
    first: Ints
    rows: Ints
    step: Ints
    """The rows in a chunk."""


class Stack:
    """What `parts` ranks hold between them, before `torch.chunk` cuts dim 0 of some tensors."""

    def __init__(
        self,
        pieces: Callable[[], Pieces],
        shapes: Callable[[], Sequence[tuple[int, ...]]],
        is_cut: Sequence[bool],
        parts: int,
    ) -> None:
        self._pieces, self._shapes, self.parts = pieces, shapes, parts
        self._is_cut = np.array(is_cut, bool)

    @cached_property
    def whole(self) -> Pieces:
        pieces = self._pieces()
        return pieces[np.asarray((pieces.shape > 0).all(axis=1))]

    @cached_property
    def _sizes(self) -> Ints:
        """By local tensor, the rows that are cut and the elements in each; or 0 and all."""
        pairs = zip(self._shapes(), self._is_cut.tolist(), strict=True)
        sizes = [(s[0], math.prod(s[1:])) if is_cut else (0, math.prod(s)) for s, is_cut in pairs]
        return np.array(sizes, np.int64).reshape(-1, 2)

    @cached_property
    def slabs(self) -> Slabs | None:
        """None if a piece wraps around rows, so that its chunks are no boxes."""
        pieces = self.whole
        (rows, pitch), is_cut = self._sizes[pieces.local].T, self._is_cut[pieces.local]
        along = (pieces.strides == pitch[:, None]) & (pieces.shape > 1) & is_cut[:, None]
        reach = pieces.offset % pitch + ((pieces.shape - 1) * pieces.strides * ~along).sum(axis=1)
        if (is_cut & ((reach >= pitch) | (along.sum(axis=1) > 1))).any():
            return None
        return Slabs(
            np.where(along.any(axis=1), along.argmax(axis=1), UNCUT),
            np.where(is_cut, pieces.offset // pitch, 0),
            np.where(is_cut, np.where(along, pieces.shape, 1).max(axis=1), self.parts),
            np.where(is_cut, -(-rows // self.parts), 1),
        )

    def chunk(self, index: int) -> Pieces:
        assert self.slabs is not None
        dim, first, rows, step = self.slabs
        low, high = (np.clip(n * step - first, 0, rows) for n in (index, index + 1))
        pieces = Pieces(self.whole.rows.copy())
        narrow(pieces.start, pieces.shape, dim, low, high)
        pitch = self._sizes[pieces.local, 1] * self._is_cut[pieces.local]
        pieces.offset[:] += (low - index * step) * pitch
        return pieces[np.asarray(low < high)]

    def nbytes(self, dtypes: Ints) -> list[int]:
        """Each chunk's, given the local tensors' dtype codes."""
        totals, chunks = np.zeros(self.parts, object), np.arange(self.parts)
        alike, counts = np.unique(
            np.column_stack([self._sizes, self._is_cut, ITEMSIZES[dtypes]]),
            axis=0,
            return_counts=True,
        )
        for (rows, pitch, is_cut, size), count in zip(alike.tolist(), counts.tolist(), strict=True):
            step = -(-rows // self.parts)
            held = np.clip(rows - chunks * step, 0, step).astype(object) if is_cut else 1
            totals += held * pitch * size * count
        return list(totals)


def narrow(start: Ints, shape: Ints, dim: Ints, low: Ints, high: Ints) -> None:
    """Keep of each box the part `[low, high)` along its dim, in place."""
    cut = np.flatnonzero(dim != UNCUT)
    start[cut, dim[cut]] += low[cut]
    shape[cut, dim[cut]] = (high - low)[cut]
