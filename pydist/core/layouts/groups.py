"""What a layout is made of: groups of ranks, each holding one list of pieces alike."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pydist.core.dtypes import ITEMSIZES
from pydist.core.geometry.views import Ints, Views
from pydist.core.geometry.windows import Window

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


class Local(NamedTuple):
    """One of a rank's own tensors."""

    name: str
    shape: tuple[int, ...]
    tensor: int
    """A logical tensor that it holds part of, which gives it its dtype."""
    window: Window | None = None
    """What a DTensor in its place must hold of its global tensor, where that is known."""
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class RankGroup:
    """Contents are made on demand: a plan needs every group's pieces but only its own names."""

    members: Sequence[int]
    """Positions in the layout's `ranks`."""
    pieces: Callable[[], Pieces] = field(repr=False)
    locals: Callable[[], Sequence[Local]] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Shard:
    """All that one rank holds. Pieces refer to `locals` and `dtypes` by position."""

    locals: tuple[Local, ...]
    dtypes: Ints
    pieces: Pieces
    firsts: Mapping[int, int]
    """For each of the rank's groups, by its position in the layout, the row of its first piece."""

    @property
    def nbytes(self) -> Ints:
        numel = np.array([math.prod(local.shape) for local in self.locals], np.int64)
        return numel * ITEMSIZES[self.dtypes]
