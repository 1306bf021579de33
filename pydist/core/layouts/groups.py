"""What a layout is made of: groups of ranks, each holding one list of pieces alike."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pydist.core.dtypes import ITEMSIZES
from pydist.core.geometry.pieces import Pieces
from pydist.core.geometry.stack import Stack
from pydist.core.geometry.views import Ints
from pydist.core.geometry.windows import Window

ZERO_CENTERED = "layernorm_zero_centered_gamma"


class Local(NamedTuple):
    """One of a rank's own tensors."""

    name: str
    shape: tuple[int, ...]
    tensor: int
    """A logical tensor that it holds part of, which gives it its dtype."""
    window: Window | None = None
    """What a DTensor in its place must hold of its global tensor, where that is known."""
    aliases: tuple[str, ...] = ()
    dtype: int | None = None
    """Its own dtype code, where it holds no logical tensor and so cannot take one's."""


@dataclass(frozen=True, eq=False)
class RankGroup:
    """Contents are made on demand: a plan needs every group's pieces but only its own names."""

    members: Sequence[int]
    """Positions in the layout's `ranks`."""
    pieces: Callable[[], Pieces] = field(repr=False)
    locals: Callable[[], Sequence[Local]] = field(repr=False)
    untouched: Pieces | None = None
    """Parts of the local tensors that keep their values, in the form of padding."""
    others: Sequence[str] = ()
    """Tensors that these ranks have, and that are meant to stay as they are."""
    chunk: "Chunk | None" = None
    """Set where the pieces follow from those of many ranks together."""


class Chunk(NamedTuple):
    stack: Stack
    number: int


@dataclass(frozen=True, eq=False)
class Shard:
    """All that one rank holds. Pieces refer to `locals` and `dtypes` by position."""

    locals: tuple[Local, ...]
    dtypes: Ints
    pieces: Pieces
    firsts: Mapping[int, int]
    """For each of the rank's groups, by its position in the layout, the row of its first piece."""
    untouched: Pieces
    others: frozenset[str] = frozenset()
    settings: Mapping[str, tuple[object, str]] = field(default_factory=dict)
    """What the module's config must say, where it says anything, and the fix where it does not."""

    @cached_property
    def nbytes(self) -> Ints:
        numel = np.array([math.prod(local.shape) for local in self.locals], np.int64)
        return numel * ITEMSIZES[self.dtypes]
