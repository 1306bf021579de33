"""Pieces as one array: boxes of numbered tensors, and where they lie in other numbered tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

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
