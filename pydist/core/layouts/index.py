"""A layout as the code reads it: numbered tensors, their dtypes, and each rank's shard."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from pydist.core.dtypes import CASTABLE, CODES, ITEMSIZES, NAMES, check_cast, usual_dtype
from pydist.core.errors import PydistError, abbreviate, repeated
from pydist.core.geometry.pieces import PADDING, ChunkedPieces, Pieces
from pydist.core.geometry.views import Ints
from pydist.core.layouts.box_table import BoxTable, box_table_of, check_piece_count
from pydist.core.layouts.groups import EngineSettings, LocalTensor, RankGroup, Shard
from pydist.core.models.spec import ModelSpec, catalog_of, scheme_of

_NO_DTYPE = -1


def dtype_codes(model: ModelSpec, dtype: str | None, *patterns: Mapping[str, str]) -> Ints:
    """Each logical tensor's dtype code. Last, so that PADDING finds it, comes the default.

    `dtype` replaces the model's default, if that is floating. The model's own exceptions override
    it, and then each mapping of `patterns` in turn.
    """
    catalog = catalog_of(model)
    default = dtype if dtype and model.dtype in CASTABLE else model.dtype
    codes = np.full(len(catalog.names) + 1, CODES[default], np.int64)
    for overrides in (model.dtypes, *patterns):
        for tensor, name in catalog.dtypes_from(overrides).items():
            codes[tensor] = CODES[name]
    return codes


def dtype_options(model: ModelSpec, wanted: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The `dtype` and `dtypes` of a layout in which logical tensors have the dtypes `wanted`."""
    for name, dtype in wanted.items():
        check_cast(name, model.dtype_of(name), dtype)
    default = usual_dtype((model.shapes[name], dtype) for name, dtype in wanted.items())
    # A layout's default does not reach the model's own exceptions, so those are always named.
    exceptions = {
        name: dtype
        for name, dtype in wanted.items()
        if dtype != default or model.dtype_of(name) != model.dtype
    }
    return default, exceptions


class LayoutIndex:
    """All that is derived from a `Layout`, which stays a small description. Get it with `index_of`.

    Attributes:
        catalog: The model's logical tensors.
        names: Their names, by number.
        scheme: The model's block FP8 scheme, if it has one.
        ranks: The layout's ranks, in the order of its own grid.
        dtypes: Each logical tensor's dtype code, as `dtype_codes` gives them.
        settings: What the layout assumes of its engine's options.
    """

    def __init__(
        self,
        model: ModelSpec,
        ranks: Sequence[int],
        dtypes: Ints,
        renames: Mapping[str, str],
        make_groups: Callable[[], Iterable[RankGroup]],
        settings: EngineSettings,
        least_boxes: Callable[[], int] = lambda: 0,
    ) -> None:
        self.catalog = catalog_of(model)
        self.names = self.catalog.names
        self.scheme = scheme_of(model)
        self.ranks = ranks
        self.dtypes = dtypes
        self.settings = settings
        self._model = model
        self._renames = renames
        self._make_groups = make_groups
        self._least_boxes = least_boxes
        self._positions = {rank: position for position, rank in enumerate(ranks)}
        self._last_shard: tuple[int, Shard] | None = None

    @cached_property
    def groups(self) -> tuple[RankGroup, ...]:
        return tuple(self._make_groups())

    @cached_property
    def members(self) -> list[list[int]]:
        """Each group's ranks."""
        return [[self.ranks[position] for position in group.members] for group in self.groups]

    @cached_property
    def box_table(self) -> BoxTable:
        check_piece_count(self._least_boxes())
        return box_table_of(self.groups, len(self.names), self.catalog.ndim)

    @cached_property
    def held(self) -> set[int]:
        """The logical tensors of which some rank has a piece."""
        return set(np.flatnonzero(self.box_table.kinds).tolist())

    @property
    def default_dtype(self) -> str:
        return NAMES[int(self.dtypes[PADDING])]

    def repeated_on(self, ranks: Sequence[int]) -> "LayoutIndex":
        """Several copies of the layout as one. `ranks` has the ranks of each copy in turn."""
        copy_starts = range(0, len(ranks), len(self.ranks))
        if len(copy_starts) == 1:
            return self

        def groups() -> Iterable[RankGroup]:
            for group in self.groups:
                members = [start + member for start in copy_starts for member in group.members]
                yield replace(group, members=members)

        return LayoutIndex(self._model, ranks, self.dtypes, self._renames, groups, self.settings)

    def holds(self, rank: int) -> bool:
        return rank in self._positions

    def check_rank(self, rank: int) -> None:
        if not self.holds(rank):
            raise PydistError(
                f"rank {rank} is not among the layout's ranks {abbreviate(self.ranks)}"
            )

    def shard(self, rank: int) -> Shard:
        """A rank's shard. The last is kept, as a process asks for its own again and again."""
        last = self._last_shard  # Read it once: another thread may replace it.
        if last is not None and last[0] == rank:
            return last[1]
        shard = self._make_shard(rank)
        self._last_shard = rank, shard
        return shard

    def _make_shard(self, rank: int) -> Shard:
        """Join the groups that a rank is in, and number their local tensors through."""
        self.check_rank(rank)
        position = self._positions[rank]
        local_tensors: list[LocalTensor] = []
        piece_blocks: list[Ints] = []
        untouched_blocks: list[Ints] = []
        first_rows: dict[int, int] = {}
        others: set[str] = set()
        for number, group in enumerate(self.groups):
            if position not in group.members:
                continue
            group_pieces = group.pieces()
            group_pieces.local[:] += len(local_tensors)
            first_rows[number] = sum(map(len, piece_blocks))
            piece_blocks.append(group_pieces.rows)
            if group.untouched is not None:
                group_untouched = Pieces(group.untouched.rows.copy())
                group_untouched.local[:] += len(local_tensors)
                untouched_blocks.append(group_untouched.rows)
            others.update(self._renames.get(name, name) for name in group.others)
            local_tensors += map(self.renamed, group.locals())

        clashes = repeated(name for local in local_tensors for name in (local.name, *local.aliases))
        if clashes:
            raise PydistError(f"rank {rank} has several tensors named {abbreviate(clashes)}")
        shard = Shard(
            locals=tuple(local_tensors),
            dtypes=self.dtypes_of(local_tensors),
            pieces=Pieces.join(piece_blocks, self.catalog.ndim),
            first_rows=first_rows,
            untouched=Pieces.join(untouched_blocks, self.catalog.ndim),
            others=frozenset(others),
            settings=self.settings,
        )
        self._check_unmixed(shard)
        return shard

    def _check_unmixed(self, shard: Shard) -> None:
        """Refuse a local tensor that holds logical tensors of different dtypes."""
        pieces = shard.pieces
        differs = self.dtypes[pieces.tensor] != shard.dtypes[pieces.local]
        differs &= pieces.tensor != PADDING
        if differs.any():
            piece = differs.argmax()
            local = shard.locals[int(pieces.local[piece])]
            other = self.names[int(pieces.tensor[piece])]
            raise PydistError(
                f"{local.name} holds both {self.names[local.tensor]} and {other}, whose dtypes "
                "differ; give them one dtype with dtypes="
            )

    def dtypes_of(self, local_tensors: Sequence[LocalTensor]) -> Ints:
        """The dtype code of each local tensor: its own, or else that of its logical tensor."""
        own = [_NO_DTYPE if local.dtype is None else local.dtype for local in local_tensors]
        own_codes = np.array(own, np.int64)
        logical_codes = self.dtypes[[local.tensor for local in local_tensors]]
        return np.where(own_codes == _NO_DTYPE, logical_codes, own_codes)

    def nbytes(self) -> dict[int, int]:
        """For each rank, the size of all its local tensors."""
        totals = dict.fromkeys(self.ranks, 0)
        chunk_bytes: dict[ChunkedPieces, list[int]] = {}
        for group, members in zip(self.groups, self.members, strict=True):
            if group.chunk:
                stack = group.chunk.stack
                if stack not in chunk_bytes:
                    chunk_bytes[stack] = stack.nbytes(self.dtypes_of(group.locals()))
                nbytes = chunk_bytes[stack][group.chunk.number]
            else:
                nbytes = self._nbytes_of(group.locals())
            for rank in members:
                totals[rank] += nbytes
        return totals

    def _nbytes_of(self, local_tensors: Sequence[LocalTensor]) -> int:
        itemsizes: list[int] = ITEMSIZES[self.dtypes_of(local_tensors)].tolist()
        pairs = zip(local_tensors, itemsizes, strict=True)
        return sum(math.prod(local.shape) * itemsize for local, itemsize in pairs)

    def renamed(self, local: LocalTensor) -> LocalTensor:
        """A local tensor under the names that `Layout.renamed` gave it."""
        if not self._renames:
            return local
        name, *aliases = (self._renames.get(old, old) for old in (local.name, *local.aliases))
        return local._replace(name=name, aliases=tuple(aliases))
