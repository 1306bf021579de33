"""`Layout`, the base class: what every layout can do, given its groups of ranks."""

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
from pydist.core.errors import PydistError, abbreviate, repeated
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts import records
from pydist.core.layouts.groups import EngineSettings, RankGroup
from pydist.core.layouts.index import LayoutIndex, dtype_codes
from pydist.core.layouts.piece import Piece
from pydist.core.limits import MAX_RANKS
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.spec import ModelSpec, catalog_of, live_form
from pydist.core.values import Frozen, Map, Ranks, at_most


class _Normalised:
    """Tells type checkers the types of the fields that accept more types than they give back."""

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
    def _make_groups(self) -> Iterable[RankGroup]:
        """The groups of ranks that hold the same pieces. It is called once, on first use."""

    def _least_boxes(self) -> int:
        """A cheap lower bound on the distinct pieces, so that a huge layout is refused at once."""
        return 0

    def _own_dtypes(self) -> Mapping[str, str]:
        """Patterns of the tensors whose dtypes an engine fixes, unless `dtypes` says otherwise."""
        return {}

    def _settings(self) -> EngineSettings:
        """What the layout assumes of those engine options that change values and not shapes."""
        return {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 0 < self._size <= MAX_RANKS:
            raise PydistError(f"a layout has from 1 to {MAX_RANKS} ranks, not {self._size}")
        if len(self.ranks) != self._size:
            raise PydistError(f"the layout needs {self._size} ranks, but got {len(self.ranks)}")
        if len(set(self.ranks)) != self._size:
            raise PydistError(f"ranks lists {abbreviate(repeated(self.ranks))} more than once")
        self._validate()
        if self.dtype or self.dtypes:
            for name, code in zip(self._index.names, self._index.dtypes.tolist(), strict=False):
                dtypes.check_cast(name, self.model.dtype_of(name), dtypes.NAMES[code])
        return self

    def _arguments(self) -> dict[str, object]:
        # Default ranks equal the same ranks spelled out, but follow a change of size in a copy.
        is_default = self.ranks == tuple(range(self._size))
        return {**super()._arguments(), "ranks": None if is_default else self.ranks}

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
            model: The model whose tensors the pieces are boxes of.
            pieces: Each rank's pieces.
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
        holdings = tuple(tuple(held) for held in pieces.values())
        # The subclasses import this module, so they are looked up by the names that they register.
        layout: Layout = records.kind_named("pieces")(
            model=live_form(model) if _names_live_tensors(model, holdings) else model,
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
        shapes = {}
        for local in self._index.shard(rank).locals:
            for name in (local.name, *local.aliases):
                shapes[name] = local.shape
        return shapes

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
        local_tensors = self._index.shard(rank).locals
        return {alias: local.name for local in local_tensors for alias in local.aliases}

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
        shard = self._index.shard(rank)
        names = self._index.names
        pieces = shard.pieces[np.lexsort((shard.pieces.offset, shard.pieces.local))]
        width = pieces.ndim
        result = []
        for tensor, local_number, offset, *geometry in pieces.rows.tolist():
            name = None if tensor == PADDING else names[tensor]
            # The rows pad start, shape and strides with leading dims, which users do not see.
            extra_dims = 0 if name is None else width - len(self.model.shapes[name])
            start = tuple(geometry[extra_dims:width])
            shape = tuple(geometry[width + extra_dims : 2 * width])
            strides = tuple(geometry[2 * width + extra_dims :])
            local = shard.locals[local_number]
            result.append(Piece(name, start, shape, local.name, offset, strides, local.shape))
        return tuple(result)

    def with_ranks(self, ranks: Iterable[int]) -> Self:
        """The same layout held by other ranks.

        Args:
            ranks: As many ranks as the layout has, in the order of its own grid.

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
        # These mappings are all keyed by the names that the groups give, before any renaming.
        earlier = self.renames or {}
        current = {}
        for group in self._index.groups:
            for local in group.locals():
                for original in (local.name, *local.aliases):
                    current[original] = earlier.get(original, original)
        if isinstance(names, Mapping):
            unknown = set(names).difference(current.values())
            if unknown:
                raise PydistError(
                    f"cannot rename {abbreviate(sorted(unknown))}: no rank has that name"
                )
            new = {original: names.get(name, name) for original, name in current.items()}
        else:
            new = {original: names(name) for original, name in current.items()}
        clashes = repeated(new.values())
        if clashes:
            raise PydistError(f"renaming gives several tensors the name {abbreviate(clashes)}")
        renames = {original: name for original, name in new.items() if name != original}
        return self.model_copy(update={"renames": renames})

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
        return LayoutIndex(
            model=self.model,
            ranks=self.ranks,
            dtypes=dtype_codes(self.model, self.dtype, self._own_dtypes(), self.dtypes or {}),
            renames=self.renames or {},
            make_groups=self._make_groups,
            settings=self._settings(),
            least_boxes=self._least_boxes,
        )

    @cached_property
    def _digest(self) -> str:
        record = records.to_record(self)
        plain_record = record.get("base", record)  # A quantised layout has its model in its base.
        del plain_record["model"]["config_json"]
        return hashlib.sha256(json.dumps(record).encode()).hexdigest()


def _names_live_tensors(model: ModelSpec, holdings: Iterable[Iterable[Piece]]) -> bool:
    """Whether any piece is of a tensor that a converted model has only in its live form."""
    catalog = catalog_of(model)
    if not catalog.live:
        return False
    # The pieces are not validated yet, and may be plain tuples.
    names = (piece[0] for held in holdings for piece in held)
    return any(name in catalog.live and name not in catalog.ids for name in names)


def digest_of(layout: Layout) -> str:
    """A hash of a layout. It leaves out the config, which may differ in what moves no byte."""
    return layout._digest


def index_of(layout: Layout) -> LayoutIndex:
    """A layout's tensors, dtypes and shards. The index is made once, and kept with the layout."""
    return layout._index


def require_within(layout: Layout, group_size: int) -> None:
    """Refuse a layout that has a rank which a process group of this size lacks."""
    last_rank = max(layout.ranks)
    if last_rank >= group_size:
        raise PydistError(f"the layout has rank {last_rank}, but the group has {group_size} ranks")
