"""A layout as the code reads it: numbered tensors, their dtypes, and each rank's shard."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from pydist.core.dtypes import CASTABLE, CODES, NAMES
from pydist.core.errors import PydistError, repeated, some
from pydist.core.geometry.views import Ints
from pydist.core.layouts.groups import PADDING, Local, Pieces, RankGroup, Shard
from pydist.core.models.spec import ModelSpec, catalog_of


def dtype_codes(model: ModelSpec, dtype: str | None, dtypes: Mapping[str, str]) -> Ints:
    """Each logical tensor's dtype code. Last, so that PADDING finds it, comes the default."""
    catalog = catalog_of(model)
    default = dtype if dtype and model.dtype in CASTABLE else model.dtype
    codes = np.full(len(catalog.names) + 1, CODES[default], np.int64)
    for number, name in (catalog.dtypes_from(model.dtypes) | catalog.dtypes_from(dtypes)).items():
        codes[number] = CODES[name]
    return codes


class LayoutIndex:
    """Derived from a `Layout`, which stays a small description. Get it with `index_of`."""

    def __init__(
        self,
        model: ModelSpec,
        ranks: Sequence[int],
        dtypes: Ints,
        renames: Mapping[str, str],
        make_groups: Callable[[], Iterable[RankGroup]],
    ) -> None:
        self.catalog = catalog_of(model)
        self.names = self.catalog.names
        self.ranks = ranks
        self.dtypes = dtypes
        """As `dtype_codes` gives them."""
        self._positions = {rank: position for position, rank in enumerate(ranks)}
        self._renames, self._make_groups = renames, make_groups

    @cached_property
    def groups(self) -> tuple[RankGroup, ...]:
        return tuple(self._make_groups())

    @property
    def default_dtype(self) -> str:
        return NAMES[int(self.dtypes[PADDING])]

    def holds(self, rank: int) -> bool:
        return rank in self._positions

    def check_rank(self, rank: int) -> None:
        if not self.holds(rank):
            raise PydistError(f"rank {rank} is not among the layout's ranks {some(self.ranks)}")

    def shard(self, rank: int) -> Shard:
        self.check_rank(rank)
        locals_: list[Local] = []
        blocks: list[Ints] = []
        firsts = {}
        for index, group in enumerate(self.groups):
            if self._positions[rank] in group.members:
                held = group.pieces()
                held.local[:] += len(locals_)
                firsts[index] = sum(map(len, blocks))
                blocks.append(held.rows)
                locals_ += map(self._rename, group.locals())
        if clashes := repeated(n for local in locals_ for n in (local.name, *local.aliases)):
            raise PydistError(f"rank {rank} has several tensors named {some(clashes)}")
        pieces = Pieces.join(blocks, self.catalog.ndim)
        codes = self.dtypes[[local.tensor for local in locals_]]
        mixed = (self.dtypes[pieces.tensor] != codes[pieces.local]) & (pieces.tensor != PADDING)
        if mixed.any():
            tensor, index = pieces.rows[mixed.argmax(), :2]
            first, other = (self.names[t] for t in (locals_[index].tensor, tensor))
            raise PydistError(
                f"{locals_[index].name} holds both {first} and {other}, whose dtypes differ; "
                "give them one dtype with dtypes="
            )
        return Shard(tuple(locals_), codes, pieces, firsts)

    def _rename(self, local: Local) -> Local:
        if not self._renames:
            return local
        name, *aliases = (self._renames.get(old, old) for old in (local.name, *local.aliases))
        return local._replace(name=name, aliases=tuple(aliases))
