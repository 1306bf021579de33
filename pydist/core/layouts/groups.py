"""What a layout is made of: groups of ranks that hold the same pieces, and one rank's shard."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from pydist.core.dtypes import ITEMSIZES
from pydist.core.geometry.pieces import ChunkedPieces, Pieces
from pydist.core.geometry.views import Ints
from pydist.core.geometry.windows import Window

EngineSettings: TypeAlias = Mapping[str, tuple[object, str]]
"""An engine's options that change its weights' values and not their shapes.

For each option: the value that a module's config must have, if it has the option at all, and the
fix to suggest if it has another.
"""
ZERO_CENTERED = "layernorm_zero_centered_gamma"
"""The option by which Megatron stores a norm's weight minus one."""


class LocalTensor(NamedTuple):
    """One of a rank's own tensors."""

    name: str
    shape: tuple[int, ...]
    tensor: int
    """A logical tensor that it holds part of, which gives it its dtype."""
    window: Window | None = None
    """What a DTensor in its place must hold of its global tensor, where that is known."""
    aliases: tuple[str, ...] = ()
    """Its other names, as tied weights have."""
    dtype: int | None = None
    """Its own dtype code, where it holds no logical tensor and so cannot take one's."""
    flat_range: tuple[int, int] | None = None
    """Which elements of its global tensor it has, if it is a flat shard. It then has no window."""


class StackChunk(NamedTuple):
    """One rank's chunk of tensors whose rows are divided among many ranks, as FSDP divides them."""

    stack: ChunkedPieces
    number: int


@dataclass(frozen=True, eq=False)
class RankGroup:
    """Ranks that hold the same pieces in the same local tensors.

    Its contents are made on demand, since a rank needs the pieces of every group to plan, but the
    local tensors of only its own. Each call of `pieces` gives an array that the caller may change.
    """

    members: Sequence[int]
    """The ranks, as positions in the layout's `ranks`."""
    pieces: Callable[[], Pieces] = field(repr=False)
    locals: Callable[[], Sequence[LocalTensor]] = field(repr=False)
    untouched: Pieces | None = None
    """Parts of the local tensors that keep their values, in the form of padding."""
    others: Sequence[str] = ()
    """Tensors that these ranks have, and that are meant to stay as they are."""
    chunk: StackChunk | None = None
    """Set where the pieces of many groups follow by arithmetic from one list."""


@dataclass(frozen=True, eq=False)
class Shard:
    """All that one rank holds. Pieces refer to `locals` and `dtypes` by position."""

    locals: tuple[LocalTensor, ...]
    dtypes: Ints
    """The dtype code of each local tensor."""
    pieces: Pieces
    first_rows: Mapping[int, int]
    """For each of the rank's groups, by its position in the layout, the row of its first piece."""
    untouched: Pieces
    """As in `RankGroup`, for all the rank's groups."""
    others: frozenset[str] = frozenset()
    """As in `RankGroup`, for all the rank's groups."""
    settings: EngineSettings = field(default_factory=dict)

    @cached_property
    def nbytes(self) -> Ints:
        """The size of each local tensor."""
        numel = np.array([math.prod(local.shape) for local in self.locals], np.int64)
        return numel * ITEMSIZES[self.dtypes]
