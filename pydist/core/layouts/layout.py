"""What every layout can do, given its groups of ranks."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import InitVar
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import Field, model_validator

from pydist.core import dtypes
from pydist.core.dtypes import Dtype, DtypeLike
from pydist.core.errors import PydistError, repeated, some
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts import records
from pydist.core.layouts.groups import RankGroup
from pydist.core.layouts.index import LayoutIndex, dtype_codes
from pydist.core.layouts.piece import Piece
from pydist.core.limits import MAX_RANKS
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.spec import ModelSpec, catalog_of, live_form
from pydist.core.values import Frozen, Map, Ranks, at_most


class _Normalised:
    """For type checkers: what comes back from those of a layout's fields that take more types."""

    if TYPE_CHECKING:

        @property
        def ranks(self) -> tuple[int, ...]:
            """The ranks that hold the layout, in the order of its own grid."""

        @property
        def dtype(self) -> str | None:
            """Replaces the model's default floating dtype."""

        @property
        def dtypes(self) -> Mapping[str, str] | None:
            """Patterns of logical names, and the dtypes that those tensors have instead."""


class Layout(Frozen, _Normalised):
    """Which boxes of which logical tensors each rank holds, and where in which local tensor."""

    model: ModelSpec
    if TYPE_CHECKING:
        ranks: InitVar[Sequence[int] | None] = None
        dtype: InitVar[DtypeLike | None] = None
        dtypes: InitVar[Mapping[str, DtypeLike] | None] = None
    else:
        given_ranks: Ranks | None = Field(default=None, alias="ranks", repr=False)
        dtype: Dtype | None = None
        dtypes: Map[Dtype] | None = None

        @cached_property
        def ranks(self) -> tuple[int, ...]:
            """The ranks that hold the layout, in the order of its own grid."""
            return tuple(range(self._size) if self.given_ranks is None else self.given_ranks)

    renames: Map[str] | None = Field(default=None, repr=False)

    @property
    @abstractmethod
    def _size(self) -> int:
        """The number of ranks."""

    @abstractmethod
    def _validate(self) -> None:
        """Refuse arguments that describe no layout."""

    @abstractmethod
    def _make_groups(self) -> Iterable[RankGroup]: ...

    def _least_boxes(self) -> int:
        """A number of distinct pieces that it surely has, and that costs nothing to find."""
        return 0

    def _own_dtypes(self) -> Mapping[str, str]:
        """Patterns of the tensors whose dtypes an engine fixes, unless `dtypes` says otherwise."""
        return {}

    def _settings(self) -> Mapping[str, tuple[object, str]]:
        """An engine's options that change its weights and not their shapes, as in `Shard`."""
        return {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 0 < self._size <= MAX_RANKS:
            raise PydistError(f"a layout has from 1 to {MAX_RANKS} ranks, not {self._size}")
        if len(self.ranks) != self._size:
            raise PydistError(f"the layout needs {self._size} ranks, but got {len(self.ranks)}")
        if len(set(self.ranks)) != self._size:
            raise PydistError(f"ranks lists {some(repeated(self.ranks))} more than once")
        self._validate()
        if self.dtype or self.dtypes:
            for name, code in zip(self._index.names, self._index.dtypes.tolist(), strict=False):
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
        """The layout that `to_json` wrote, in this release or an earlier one.

        Args:
            text: The JSON, as a string or as a file's bytes.

        Raises:
            PydistError: It is no layout. The message names the field.

        Example:
            >>> layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (4,)}))
            >>> pydist.Layout.from_json(layout.to_json()) == layout
            True
        """
        layout: Layout = records.from_json(text)
        return layout

    @staticmethod
    def from_pieces(
        model: ModelSpec,
        pieces: Mapping[int, Iterable[Piece]],
        *,
        aliases: Mapping[str, str] | None = None,
        dtype: DtypeLike | None = None,
        dtypes: Mapping[str, DtypeLike] | None = None,
    ) -> "Layout":
        """A layout of your own, written out piece by piece.

        Args:
            model: Whose tensors the pieces are boxes of.
            pieces: Each rank's.
            aliases: Second names for local tensors, each with the name that it stands for.
            dtype: Replaces the model's default floating dtype.
            dtypes: Patterns of logical names, and the dtypes that those tensors have instead.

        Raises:
            ValueError: A piece lies outside its logical or its local tensor.

        Example:
            >>> model = pydist.ModelSpec.from_shapes({"w": (4, 3)})
            >>> top = pydist.Piece("w", start=(0, 0), shape=(2, 3), local="mine")
            >>> pydist.Layout.from_pieces(model, {0: [top]}).shapes(0)
            {'mine': (2, 3)}
        """
        holdings, catalog = tuple(tuple(held) for held in pieces.values()), catalog_of(model)
        names = (piece[0] for held in holdings for piece in held) if catalog.live else ()
        is_live = any(name in catalog.live and name not in catalog.ids for name in names)
        layout: Layout = records.kind_named("pieces")(
            model=live_form(model) if is_live else model,
            ranks=tuple(pieces),
            holdings=holdings,
            alias_of=aliases or {},
            dtype=dtype,
            dtypes=dtypes,
        )
        return layout

    def to_json(self) -> str:
        """The whole layout, model included, as JSON whose keys may be in any order.

        Example:
            >>> model = pydist.ModelSpec.from_shapes({"w": (4,)})
            >>> pydist.TorchLayout(model=model).to_json()[:30]
            '{"version": 2, "kind": "torch"'
        """
        return records.to_json(self)

    def shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        """The shape of each of a rank's local tensors, under every name that it has.

        Args:
            rank: One of `ranks`.

        Raises:
            PydistError: The layout has no such rank.

        Example:
            >>> model = pydist.ModelSpec.from_shapes({"w": (5, 2)})
            >>> pydist.TorchLayout(model=model, dp=2, fsdp=True).shapes(1)
            {'w': (2, 2)}
        """
        locals_ = self._index.shard(rank).locals
        return {name: local.shape for local in locals_ for name in (local.name, *local.aliases)}

    def aliases(self, rank: int) -> dict[str, str]:
        """The names on a rank that share another local tensor's storage, and that tensor's name.

        Args:
            rank: One of `ranks`.

        Raises:
            PydistError: The layout has no such rank.

        Example:
            >>> model = pydist.ModelSpec.from_shapes({"embed": (5, 2)}, tied={"head": "embed"})
            >>> pydist.TorchLayout(model=model).aliases(0)
            {'head': 'embed'}
        """
        return {
            name: local.name for local in self._index.shard(rank).locals for name in local.aliases
        }

    def pieces(self, rank: int) -> tuple[Piece, ...]:
        """A rank's pieces, padding included, in the order of its local tensors.

        Args:
            rank: One of `ranks`.

        Raises:
            PydistError: The layout has no such rank.

        Example:
            >>> model = pydist.ModelSpec.from_shapes({"w": (5, 2)})
            >>> (piece,) = pydist.TorchLayout(model=model, dp=2, fsdp=True).pieces(1)
            >>> piece.start, piece.shape
            ((3, 0), (2, 2))
        """
        shard, names = self._index.shard(rank), self._index.names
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
        """The same layout held by other ranks.

        Args:
            ranks: As many as it has, in the order of its own grid.

        Raises:
            ValueError: Their number is wrong, or one is there twice.

        Example:
            >>> model = pydist.ModelSpec.from_shapes({"w": (4,)})
            >>> pydist.TorchLayout(model=model, dp=2).with_ranks(range(8, 10)).ranks
            (8, 9)
        """
        return self.model_copy(update={"ranks": at_most(ranks, MAX_RANKS, "ranks")})

    def renamed(self, names: Mapping[str, str] | Callable[[str], str]) -> Self:
        """The same layout with other local names. Logical names stay.

        Args:
            names: A mapping of some names, or a function of all.

        Raises:
            PydistError: No rank has a given name, or two tensors would get the same one.

        Example:
            >>> layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (4,)}))
            >>> layout.renamed(lambda name: f"actor.{name}").shapes(0)
            {'actor.w': (4,)}
        """
        earlier = self.renames or {}
        current = {
            name: earlier.get(name, name)
            for group in self._index.groups
            for local in group.locals()
            for name in (local.name, *local.aliases)
        }
        if isinstance(names, Mapping):
            if unknown := set(names).difference(current.values()):
                raise PydistError(f"cannot rename {some(sorted(unknown))}: no rank has that name")
            new = {first: names.get(name, name) for first, name in current.items()}
        else:
            new = {first: names(name) for first, name in current.items()}
        if clashes := repeated(new.values()):
            raise PydistError(f"renaming gives several tensors the name {some(clashes)}")
        return self.model_copy(update={"renames": {a: b for a, b in new.items() if a != b}})

    def quantized(self, scheme: BlockFp8) -> "Layout":
        """The same layout in block FP8. Each quantised weight gains a `_scale_inv` beside it.

        A plan into it quantises on the way, and one out of it dequantises.

        Args:
            scheme: Which weights, and in what blocks.

        Raises:
            PydistError: A rank would hold a part of a block. The message says which sizes work.

        Example:
            >>> layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (256, 200)}))
            >>> layout.quantized(pydist.BlockFp8(only="w")).shapes(0)
            {'w': (256, 200), 'w_scale_inv': (2, 2)}
        """
        layout: Layout = records.kind_named("quantized").of(self, scheme)
        return layout

    @cached_property
    def _index(self) -> LayoutIndex:
        dtypes = dtype_codes(self.model, self.dtype, self._own_dtypes(), self.dtypes or {})
        more = self.renames or {}, self._make_groups, self._settings(), self._least_boxes
        return LayoutIndex(self.model, self.ranks, dtypes, *more)

    @cached_property
    def _digest(self) -> str:
        record = records.to_record(self)
        del record.get("base", record)["model"]["config_json"]
        return hashlib.sha256(json.dumps(record).encode()).hexdigest()


def digest_of(layout: Layout) -> str:
    """Configs may differ in what moves no byte, and so are left out."""
    return layout._digest


def index_of(layout: Layout) -> LayoutIndex:
    return layout._index


def require_within(layout: Layout, group_size: int) -> None:
    if (last := max(layout.ranks)) >= group_size:
        raise PydistError(f"the layout has rank {last}, but the group has {group_size} ranks")
