"""A series is the same small box of many alike tensors, such as one weight of every layer.

It is one view, whose first dim goes ACROSS buffers. Those buffers are *members*: they are numbered
after a rank's own tensors, and each is one of these from some byte on.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from pydist.core.geometry.views import ACROSS, Ints, Views, counting


@dataclass(frozen=True, eq=False)
class Members:
    rows: Ints

    @classmethod
    def join(cls, blocks: Iterable[Ints] = ()) -> Self:
        return cls(np.concatenate([np.empty((0, 4), np.int64), *blocks]))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def buffer(self) -> Ints:
        return self.rows[:, 0]

    @property
    def offset(self) -> Ints:
        """In bytes."""
        return self.rows[:, 1]

    @property
    def tensor(self) -> Ints:
        """The logical tensor, by the source's numbers."""
        return self.rows[:, 2]

    @property
    def bin(self) -> Ints:
        """What it adds to the buffer of a place, in a plan that quantises."""
        return self.rows[:, 3]

    def resolved(self, views: Views, first: int) -> Views:
        """Views of one buffer each, on the tensors themselves. `first` is the first member's."""
        views, index = Views(views.rows.copy()), np.flatnonzero(views.buffer >= first)
        member = views.buffer[index] - first
        views.buffer[index] = self.buffer[member]
        views.offset[index] += self.offset[member]
        views.strides[index, 0] = 0
        return views


def buffers_spanned(views: Views) -> Ints:
    return np.where(views.strides[:, 0] == ACROSS, views.shape[:, 0], 1)


def one_by_one(views: Views, *others: Views) -> list[Views]:
    """Each series as a view of each of its members, and `others` cut to match."""
    index, nth = counting(buffers_spanned(views))
    start, shape = np.zeros_like(views.shape[index]), views.shape[index]
    start[:, 0], shape[views.strides[index, 0] == ACROSS, 0] = nth, 1
    return [side.narrow(index, start, shape) for side in (views, *others)]
