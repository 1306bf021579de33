"""A layout that was learnt by watching a loader. Its pieces stay arrays throughout."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from pydantic import Field

from pydist.core.dtypes import CODES, NAMES, Dtype
from pydist.core.errors import PydistError
from pydist.core.geometry.matrix import FrozenMatrix, Matrix
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.runs import Run, chain, piece_rows, run_of
from pydist.core.geometry.views import groups, row_major, widen
from pydist.core.layouts.groups import Local, RankGroup
from pydist.core.layouts.index import dtype_options
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.layouts.records import stored_as
from pydist.core.models.block_fp8 import CODE, SCALE, BlockFp8
from pydist.core.models.quantized import quantized_model, quantized_names
from pydist.core.models.spec import ModelSpec, catalog_of, scheme_of
from pydist.core.schema import Each, Key, Record, Rows
from pydist.core.values import Count, Frozen, Shape


class Held(NamedTuple):
    """A local tensor, as the loader's model has it."""

    name: str
    shape: Shape
    dtype: Dtype
    aliases: tuple[str, ...]


class Holding(Frozen):
    """What one rank's loader did."""

    tensors: tuple[Held, ...]
    pieces: Matrix
    untouched: Matrix = FrozenMatrix([])
    """What it fills with something other than zeros or the model's values."""
    others: tuple[str, ...] = ()
    """The weights that it does not load."""


_HOLDING = Record(
    Holding,
    {
        "tensors": Key("tensors"),
        "pieces": Key("pieces", Rows()),
        "untouched": Key("untouched", Rows()),
        "others": Key("others"),
    },
)


@stored_as("traced", {"holdings": Key("holdings", Each(_HOLDING)), "seats": Key("seats")})
class TracedLayout(Layout):
    holdings: tuple[Holding, ...] = Field(repr=False)
    """The distinct ones."""
    seats: tuple[Count, ...] = Field(repr=False)
    """Each rank's holding."""

    @property
    def _size(self) -> int:
        return len(self.seats)

    def _pieces(self, matrix: FrozenMatrix) -> Pieces:
        return Pieces(matrix.of_width(3 + 3 * catalog_of(self.model).ndim).copy())

    def _validate(self) -> None:
        if set(self.seats) != set(range(len(self.holdings))):
            raise PydistError("every seat needs a holding, and every holding a seat")
        wholes = list(self.model.shapes.values())
        for holding in self.holdings:
            shapes = [held.shape for held in holding.tensors]
            self._pieces(holding.pieces).check(wholes, shapes)
            self._pieces(holding.untouched).check([], shapes)

    def _locals(self, holding: Holding) -> list[Local]:
        pieces, tensors = self._pieces(holding.pieces), np.full(len(holding.tensors), PADDING)
        np.maximum.at(tensors, pieces.local, pieces.tensor)
        return [
            Local(name, shape, tensor, None, aliases, CODES[dtype] if tensor == PADDING else None)
            for (name, shape, dtype, aliases), tensor in zip(
                holding.tensors, tensors.tolist(), strict=True
            )
        ]

    def _make_groups(self) -> Iterable[RankGroup]:
        members: list[list[int]] = [[] for _ in self.holdings]
        for position, seat in enumerate(self.seats):
            members[seat].append(position)
        for holding, its_members in zip(self.holdings, members, strict=True):
            pieces, locals_ = partial(self._pieces, holding.pieces), partial(self._locals, holding)
            untouched = self._pieces(holding.untouched)
            yield RankGroup(its_members, pieces, locals_, untouched, holding.others)


def with_codes(model: ModelSpec, holdings: Sequence[Holding], scheme: BlockFp8 | None) -> ModelSpec:
    """The model to trace again with, if a loader has put plain values into block FP8 weights."""
    catalog, names = catalog_of(model), set[str]()
    for holding in holdings:
        pieces = Pieces(holding.pieces.of_width(3 + 3 * catalog.ndim))
        is_code = np.array([held.dtype == CODE for held in holding.tensors], bool)
        numbers = set(pieces.tensor[is_code[pieces.local]].tolist()) - {PADDING}
        names.update(catalog.names[number] for number in numbers)
    if all(model.dtype_of(name) == CODE for name in names):
        return model
    return quantized_model(model, names, scheme or scheme_of(model) or BlockFp8())


def _check_scales(model: ModelSpec, pieces: Pieces) -> None:
    """A loader may drop scales that it does not know, or cut them by another block size."""
    if not (scheme := scheme_of(model)) or not (names := quantized_names(model)):
        return
    ids, block = catalog_of(model).ids, np.array(widen(scheme.block, pieces.ndim, 1))
    low, high = (np.full((len(model.shapes) + 1, pieces.ndim), x) for x in (1 << 62, 0))
    np.minimum.at(low, pieces.tensor, pieces.start)
    np.maximum.at(high, pieces.tensor, pieces.start + pieces.shape)
    codes, scales = ([ids[name + suffix] for name in names] for suffix in ("", SCALE))
    fits = (low[codes] // block == low[scales]) | (high[codes] == 0)
    fits = (fits & (-(-high[codes] // block) == high[scales])).all(axis=1)
    if not fits.all():
        raise PydistError(
            f"cannot cast {names[fits.argmin()]} to FP8, which needs scales: the loader does not "
            f"keep those of its {scheme.block[0]} x {scheme.block[1]} blocks. pydist knows only "
            "block FP8, and takes the block size from the model's quantization_config"
        )


def traced_layout(
    model: ModelSpec, holdings: Sequence[Holding], seats: Mapping[int, int]
) -> Layout:
    """`seats` gives each rank's holding. Logical tensors take the dtypes of the weights."""
    catalog, found = catalog_of(model), dict[int, int]()
    for holding in holdings:
        pieces = Pieces(holding.pieces.of_width(3 + 3 * catalog.ndim))
        _check_scales(model, pieces)
        codes = np.array([CODES[held.dtype] for held in holding.tensors], np.int64)
        for tensor, code in zip(pieces.tensor.tolist(), codes[pieces.local].tolist(), strict=True):
            if tensor != PADDING and found.setdefault(tensor, code) != code:
                raise PydistError(
                    f"the loader puts {catalog.names[tensor]} into both {NAMES[code]} and "
                    f"{NAMES[found[tensor]]} weights, and a layout gives a tensor one dtype"
                )
    dtype, dtypes = dtype_options(model, {catalog.names[t]: NAMES[c] for t, c in found.items()})
    return TracedLayout(
        model=model,
        ranks=tuple(seats),
        dtype=dtype,
        dtypes=dtypes,
        holdings=tuple(holdings),
        seats=tuple(seats.values()),
    )


class Cutting(NamedTuple):
    held: Held
    local: int
    """The local tensor that it is a part of."""
    runs: Sequence[Run]
    """From that one to this."""


def recut(layout: Layout, rank: int, cuttings: Iterable[Cutting]) -> Holding:
    index = index_of(layout)
    pieces, shapes = index.shard(rank).pieces, list(index.catalog.shapes.values())
    rows, ndim = dict(groups(pieces.local)), pieces.ndim
    ends = pieces.offset + ((pieces.shape - 1) * pieces.strides).sum(axis=1)
    held, tables = [], []
    for number, (its, local, runs) in enumerate(cuttings):
        held.append(its)
        for onward in runs if local in rows else ():
            near = rows[local]
            near = near[
                (ends[near] >= onward.src) & (pieces.offset[near] < onward.reversed.dst_end)
            ]
            for tensor, _, offset, *geometry in pieces.rows[near].tolist():
                start, shape, strides = (geometry[at * ndim :][:ndim] for at in range(3))
                whole = () if tensor == PADDING else shapes[tensor]
                steps = strides if tensor == PADDING else widen(row_major(whole), ndim, 0)
                first = sum(at * step for at, step in zip(start, steps, strict=True))
                run = run_of(first, offset, zip(shape, steps, strides, strict=True))
                tables += [piece_rows(tensor, number, x, whole, ndim) for x in chain(run, onward)]
    return Holding(tensors=tuple(held), pieces=FrozenMatrix(Pieces.join(tables, ndim).rows))
