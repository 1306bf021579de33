"""What every layout can do, given its parts."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from pydist.core import dtypes
from pydist.core.buffers.intervals import Ints
from pydist.core.dtypes import Dtype
from pydist.core.errors import PydistError, some
from pydist.core.layouts.groups import PADDING, Local, Part, Pieces, Shard
from pydist.core.layouts.piece import Piece
from pydist.core.limits import MAX_RANKS
from pydist.core.models.spec import ModelSpec
from pydist.core.values import Frozen, Map, Rank, Row

JSON_VERSION = 1


class Layout(Frozen):
    """Which boxes of which logical tensors each rank holds, and where in which local tensor."""

    _kind: ClassVar[str]

    model: ModelSpec
    given_ranks: Row[Rank] | None = Field(default=None, alias="ranks", repr=False)
    dtype: Dtype | None = None
    """Replaces the model's default floating dtype."""
    dtypes: Map[Dtype] | None = None
    """Patterns of logical names, and the dtypes that those tensors have instead."""
    renames: Map[str] | None = Field(default=None, repr=False)

    @property
    @abstractmethod
    def _size(self) -> int:
        """The number of ranks."""

    @abstractmethod
    def _validate(self) -> None:
        """Refuse arguments that describe no layout."""

    @abstractmethod
    def _make_parts(self) -> Iterable[Part]: ...

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 0 < self._size <= MAX_RANKS:
            raise PydistError(f"a layout has from 1 to {MAX_RANKS} ranks, not {self._size}")
        if len(self.ranks) != self._size:
            raise PydistError(f"the layout needs {self._size} ranks, but got {len(self.ranks)}")
        if len(self._positions) != self._size:
            raise PydistError(f"ranks lists {some(_repeated(self.ranks))} more than once")
        self._validate()
        if self.dtype or self.dtypes:
            for name, code in zip(self.model._names, self._codes.tolist(), strict=False):
                dtypes.check_cast(name, self.model.dtype_of(name), dtypes.NAMES[code])
        return self

    def _arguments(self) -> dict[str, object]:
        # Default ranks equal the same ranks spelled out, but follow a change of size in a copy.
        default = self.ranks == tuple(range(self._size))
        return {**super()._arguments(), "ranks": None if default else self.ranks}

    def __repr_args__(self) -> Iterable[tuple[str | None, object]]:
        return [*super().__repr_args__(), ("ranks", self._arguments()["ranks"])]

    @staticmethod
    def from_json(text: str | bytes) -> "Layout":
        """The layout that `to_json` wrote."""
        from pydist.core.formats.layout_string import layout_from_json

        return layout_from_json(text)

    @staticmethod
    def from_pieces(
        model: ModelSpec,
        pieces: Mapping[int, Iterable[Piece]],
        *,
        aliases: Mapping[str, str] | None = None,
        dtype: str | None = None,
        dtypes: Mapping[str, str] | None = None,
    ) -> "Layout":
        """A layout from each rank's pieces. `aliases` gives local tensors a second name."""
        from pydist.core.layouts.kinds.explicit import ExplicitLayout

        return ExplicitLayout(
            model=model,
            ranks=tuple(pieces),
            holdings=tuple(tuple(held) for held in pieces.values()),
            alias_of=aliases or {},
            dtype=dtype,
            dtypes=dtypes,
        )

    def to_json(self) -> str:
        fields = self.model_dump(mode="json", exclude={"given_ranks"})
        ranks = self._arguments()["ranks"]
        return json.dumps({"version": JSON_VERSION, "kind": self._kind, "ranks": ranks, **fields})

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that hold the layout, in the order of its own grid."""
        return tuple(range(self._size) if self.given_ranks is None else self.given_ranks)

    def shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        """The shape of each of a rank's local tensors, under every name that it has."""
        locals_ = self._shard(rank).locals
        return {name: local.shape for local in locals_ for name in (local.name, *local.aliases)}

    def aliases(self, rank: int) -> dict[str, str]:
        """The names on a rank that share another local tensor's storage, and that tensor's name."""
        return {name: local.name for local in self._shard(rank).locals for name in local.aliases}

    def pieces(self, rank: int) -> tuple[Piece, ...]:
        """A rank's pieces, padding included, in the order of its local tensors."""
        shard, names = self._shard(rank), self.model._names
        pieces = shard.pieces[np.lexsort((shard.pieces.offset, shard.pieces.local))]
        result = []
        for tensor, index, offset, *geometry in pieces.rows.tolist():
            name = None if tensor == PADDING else names[tensor]
            ndim = pieces.ndim if name is None else len(self.model.shapes[name])
            start, shape, strides = (
                tuple(geometry[group * pieces.ndim - ndim : group * pieces.ndim])
                for group in (1, 2, 3)
            )
            local = shard.locals[index]
            result.append(Piece(name, start, shape, local.name, offset, strides, local.shape))
        return tuple(result)

    def with_ranks(self, ranks: Iterable[int]) -> Self:
        """The same layout held by other ranks."""
        return self.model_copy(update={"ranks": tuple(ranks)})

    def renamed(self, names: Mapping[str, str] | Callable[[str], str]) -> Self:
        """The same layout with other local names, from a mapping of some or a function of all."""
        earlier = self.renames or {}
        current = {
            name: earlier.get(name, name)
            for part in self._parts
            for local in part.locals()
            for name in (local.name, *local.aliases)
        }
        if isinstance(names, Mapping):
            if unknown := set(names).difference(current.values()):
                raise PydistError(f"cannot rename {some(sorted(unknown))}: no rank has that name")
            new = {first: names.get(name, name) for first, name in current.items()}
        else:
            new = {first: names(name) for first, name in current.items()}
        if clashes := _repeated(new.values()):
            raise PydistError(f"renaming gives several tensors the name {some(clashes)}")
        return self.model_copy(update={"renames": {a: b for a, b in new.items() if a != b}})

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self.ranks)}

    @cached_property
    def _parts(self) -> tuple[Part, ...]:
        return tuple(self._make_parts())

    @cached_property
    def _default_dtype(self) -> str:
        floating = self.model.dtype in dtypes.CASTABLE
        return self.dtype if self.dtype and floating else self.model.dtype

    @cached_property
    def _codes(self) -> Ints:
        """Each logical tensor's dtype code. Last, so that PADDING finds it, comes the default."""
        model = self.model
        codes = np.full(len(model._names) + 1, dtypes.CODES[self._default_dtype], np.int64)
        for name, dtype in (model._own_exceptions | model._exceptions(self.dtypes or {})).items():
            codes[model._ids[name]] = dtypes.CODES[dtype]
        return codes

    def _check_rank(self, rank: int) -> None:
        if rank not in self._positions:
            raise PydistError(f"rank {rank} is not among the layout's ranks {some(self.ranks)}")

    def _shard(self, rank: int) -> Shard:
        self._check_rank(rank)
        locals_: list[Local] = []
        blocks: list[Ints] = []
        firsts = {}
        for index, part in enumerate(self._parts):
            if self._positions[rank] in part.members:
                held = part.pieces()
                held.local[:] += len(locals_)
                firsts[index] = sum(map(len, blocks))
                blocks.append(held.rows)
                locals_ += map(self._rename, part.locals())
        if clashes := _repeated(n for local in locals_ for n in (local.name, *local.aliases)):
            raise PydistError(f"rank {rank} has several tensors named {some(clashes)}")
        pieces = Pieces.join(blocks, self.model._ndim)
        codes = self._codes[[local.tensor for local in locals_]]
        mixed = (self._codes[pieces.tensor] != codes[pieces.local]) & (pieces.tensor != PADDING)
        if mixed.any():
            tensor, index = pieces.rows[mixed.argmax(), :2]
            first, other = (self.model._names[t] for t in (locals_[index].tensor, tensor))
            raise PydistError(
                f"{locals_[index].name} holds both {first} and {other}, whose dtypes differ; "
                "give them one dtype with dtypes="
            )
        return Shard(tuple(locals_), codes, pieces, firsts)

    def _rename(self, local: Local) -> Local:
        if not self.renames:
            return local
        name, *aliases = (self.renames.get(old, old) for old in (local.name, *local.aliases))
        return local._replace(name=name, aliases=tuple(aliases))


def _repeated(items: Iterable[object]) -> Sequence[object]:
    return [item for item, count in Counter(items).items() if count > 1]
