"""A layout as the code reads it: numbered tensors, their dtypes, and each rank's shard."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from pydist.core.dtypes import CASTABLE, CODES, ITEMSIZES, NAMES, check_cast, usual_dtype
from pydist.core.errors import PydistError, repeated, some
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.stack import Stack
from pydist.core.geometry.views import Ints
from pydist.core.layouts.box_table import BoxTable, box_table_of, check_count
from pydist.core.layouts.groups import Local, RankGroup, Shard
from pydist.core.models.spec import ModelSpec, catalog_of, scheme_of


def dtype_codes(model: ModelSpec, dtype: str | None, *patterns: Mapping[str, str]) -> Ints:
    """Each logical tensor's dtype code. Last, so that PADDING finds it, comes the default."""
    catalog = catalog_of(model)
    default = dtype if dtype and model.dtype in CASTABLE else model.dtype
    codes = np.full(len(catalog.names) + 1, CODES[default], np.int64)
    for each in (model.dtypes, *patterns):
        for number, name in catalog.dtypes_from(each).items():
            codes[number] = CODES[name]
    return codes


def dtype_options(model: ModelSpec, wanted: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The `dtype` and `dtypes` of a layout in which logical tensors have the dtypes `wanted`."""
    for name, dtype in wanted.items():
        check_cast(name, model.dtype_of(name), dtype)
    usual = usual_dtype((model.shapes[name], dtype) for name, dtype in wanted.items())
    return usual, {
        name: dtype
        for name, dtype in wanted.items()
        if dtype != usual or model.dtype_of(name) != model.dtype
    }


class LayoutIndex:
    """Derived from a `Layout`, which stays a small description. Get it with `index_of`."""

    def __init__(
        self,
        model: ModelSpec,
        ranks: Sequence[int],
        dtypes: Ints,
        renames: Mapping[str, str],
        make_groups: Callable[[], Iterable[RankGroup]],
        settings: Mapping[str, tuple[object, str]],
        least_boxes: Callable[[], int] = int,
    ) -> None:
        self._least_boxes = least_boxes
        self._model, self.catalog = model, catalog_of(model)
        self.names = self.catalog.names
        self.scheme = scheme_of(model)
        self.ranks = ranks
        self.dtypes = dtypes
        """As `dtype_codes` gives them."""
        self._positions = {rank: position for position, rank in enumerate(ranks)}
        self.settings = settings
        """As in `Shard`."""
        self._renames, self._make_groups = renames, make_groups
        self._last: tuple[int, Shard] | None = None

    @cached_property
    def groups(self) -> tuple[RankGroup, ...]:
        return tuple(self._make_groups())

    @property
    def default_dtype(self) -> str:
        return NAMES[int(self.dtypes[PADDING])]

    def repeated_on(self, ranks: Sequence[int]) -> "LayoutIndex":
        """Several copies as one. `ranks` has those of each in turn."""
        if len(firsts := range(0, len(ranks), len(self.ranks))) == 1:
            return self

        def groups() -> Iterable[RankGroup]:
            for group in self.groups:
                yield replace(group, members=[at + x for at in firsts for x in group.members])

        return LayoutIndex(self._model, ranks, self.dtypes, self._renames, groups, self.settings)

    def holds(self, rank: int) -> bool:
        return rank in self._positions

    def check_rank(self, rank: int) -> None:
        if not self.holds(rank):
            raise PydistError(f"rank {rank} is not among the layout's ranks {some(self.ranks)}")

    def shard(self, rank: int) -> Shard:
        """A process asks for its own again and again."""
        if (last := self._last) is None or last[0] != rank:
            last = self._last = rank, self._shard(rank)
        return last[1]

    def _shard(self, rank: int) -> Shard:
        self.check_rank(rank)
        locals_: list[Local] = []
        blocks: list[Ints] = []
        untouched: list[Ints] = []
        firsts, others = {}, set[str]()
        for index, group in enumerate(self.groups):
            if self._positions[rank] in group.members:
                held = group.pieces()
                held.local[:] += len(locals_)
                firsts[index] = sum(map(len, blocks))
                blocks.append(held.rows)
                if group.untouched is not None:
                    untouched.append(group.untouched.rows.copy())
                    Pieces(untouched[-1]).local[:] += len(locals_)
                others.update(self._renames.get(name, name) for name in group.others)
                locals_ += map(self.renamed, group.locals())
        if clashes := repeated(n for local in locals_ for n in (local.name, *local.aliases)):
            raise PydistError(f"rank {rank} has several tensors named {some(clashes)}")
        pieces = Pieces.join(blocks, self.catalog.ndim)
        codes = self.dtypes_of(locals_)
        mixed = (self.dtypes[pieces.tensor] != codes[pieces.local]) & (pieces.tensor != PADDING)
        if mixed.any():
            tensor, index = pieces.rows[mixed.argmax(), :2]
            first, other = (self.names[t] for t in (locals_[index].tensor, tensor))
            raise PydistError(
                f"{locals_[index].name} holds both {first} and {other}, whose dtypes differ; "
                "give them one dtype with dtypes="
            )
        kept = Pieces.join(untouched, self.catalog.ndim)
        return Shard(tuple(locals_), codes, pieces, firsts, kept, frozenset(others), self.settings)

    def dtypes_of(self, locals_: Sequence[Local]) -> Ints:
        own = np.array([-1 if x.dtype is None else x.dtype for x in locals_], np.int64)
        return np.where(own < 0, self.dtypes[[x.tensor for x in locals_]], own)

    @cached_property
    def box_table(self) -> BoxTable:
        check_count(self._least_boxes())
        return box_table_of(self.groups, len(self.names), self.catalog.ndim)

    @cached_property
    def members(self) -> list[list[int]]:
        """Each group's ranks."""
        return [[self.ranks[position] for position in group.members] for group in self.groups]

    @cached_property
    def held(self) -> set[int]:
        """The logical tensors of which some rank has a piece."""
        return set(np.flatnonzero(self.box_table.kinds).tolist())

    def nbytes(self) -> dict[int, int]:
        """Of each rank's local tensors."""
        totals, stacks = dict.fromkeys(self.ranks, 0), dict[Stack, list[int]]()
        for group, members in zip(self.groups, self.members, strict=True):
            if group.chunk:
                if (stack := group.chunk.stack) not in stacks:
                    stacks[stack] = stack.nbytes(self.dtypes_of(group.locals()))
                nbytes = stacks[stack][group.chunk.number]
            else:
                sizes = ITEMSIZES[self.dtypes_of(locals_ := group.locals())].tolist()
                nbytes = sum(math.prod(x.shape) * n for x, n in zip(locals_, sizes, strict=True))
            for rank in members:
                totals[rank] += nbytes
        return totals

    def renamed(self, local: Local) -> Local:
        if not self._renames:
            return local
        name, *aliases = (self._renames.get(old, old) for old in (local.name, *local.aliases))
        return local._replace(name=name, aliases=tuple(aliases))
