"""A layout whose pieces are listed as arrays, because no rule gives them.

Most come from watching a loader fill a rank's weights. `recut` makes them from another layout, by
cutting its local tensors once more: into a file's chunks, or into an optimizer's flat ranges.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pydantic import Field

from pydist.core.dtypes import CODES, NAMES, Dtype
from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.strided_copy import StridedCopy, chain, piece_rows, strided_copy
from pydist.core.geometry.views import Ints, indices_by_key, row_major, widen
from pydist.core.layouts.groups import LocalTensor, RankGroup
from pydist.core.layouts.index import dtype_options
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.layouts.records import stored_as
from pydist.core.models.block_fp8 import CODE_DTYPE, SCALE_SUFFIX, BlockFp8
from pydist.core.models.quantized import quantized_model, quantized_names
from pydist.core.models.spec import ModelSpec, catalog_of, scheme_of
from pydist.core.schema import Key, ListCodec, MatrixCodec, RecordCodec
from pydist.core.values import Count, Frozen, FrozenMatrix, Matrix, Shape


class Held(NamedTuple):
    """A local tensor, as the loader's model has it."""

    name: str
    shape: Shape
    dtype: Dtype
    aliases: tuple[str, ...]


class ShardMetadata(Frozen):
    """One rank's local tensors, and the pieces that its loader put into them."""

    tensors: tuple[Held, ...]
    pieces: Matrix
    """Rows of `Pieces`, which refer to `tensors` by position."""
    untouched: Matrix = FrozenMatrix([])
    """What the loader fills with something other than zeros or the model's values."""
    others: tuple[str, ...] = ()
    """The weights that the loader does not load."""


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Pickles of releases 0.2.0 and 0.3.0 know `ShardMetadata` by another name."""
        if name == "Holding":
            return ShardMetadata
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_SHARD_METADATA = RecordCodec(
    ShardMetadata,
    {
        "tensors": Key("tensors"),
        "pieces": Key("pieces", MatrixCodec()),
        "untouched": Key("untouched", MatrixCodec()),
        "others": Key("others"),
    },
)


def _as_pieces(model: ModelSpec, matrix: FrozenMatrix) -> Pieces:
    """A matrix as pieces of the model. They share its memory, and must not be changed."""
    return Pieces(matrix.of_width(3 + 3 * catalog_of(model).ndim))


@stored_as(
    "traced", {"holdings": Key("holdings", ListCodec(_SHARD_METADATA)), "seats": Key("seats")}
)
class TracedLayout(Layout):
    """What `trace_layout` returns."""

    holdings: tuple[ShardMetadata, ...] = Field(repr=False)
    """The distinct shards."""
    seats: tuple[Count, ...] = Field(repr=False)
    """For each rank, the position of its shard in `holdings`."""

    @property
    def _size(self) -> int:
        return len(self.seats)

    def _pieces(self, matrix: FrozenMatrix) -> Pieces:
        return Pieces(_as_pieces(self.model, matrix).rows.copy())

    def _validate(self) -> None:
        if set(self.seats) != set(range(len(self.holdings))):
            raise PydistError("every seat needs a holding, and every holding a seat")
        logical_shapes = catalog_of(self.model).padded_shapes
        for shard in self.holdings:
            local_shapes = [held.shape for held in shard.tensors]
            self._pieces(shard.pieces).check(logical_shapes, local_shapes)
            self._pieces(shard.untouched).check(logical_shapes[:0], local_shapes)

    def _locals(self, shard: ShardMetadata) -> list[LocalTensor]:
        # Any of a local tensor's logical tensors gives it its dtype. One with none has its own.
        pieces = self._pieces(shard.pieces)
        logical = np.full(len(shard.tensors), PADDING)
        np.maximum.at(logical, pieces.local, pieces.tensor)
        local_tensors = []
        for held, tensor in zip(shard.tensors, logical.tolist(), strict=True):
            own_dtype = CODES[held.dtype] if tensor == PADDING else None
            local = LocalTensor(held.name, held.shape, tensor, None, held.aliases, own_dtype)
            local_tensors.append(local)
        return local_tensors

    def _make_groups(self) -> Iterable[RankGroup]:
        members_by_shard: list[list[int]] = [[] for _ in self.holdings]
        for position, seat in enumerate(self.seats):
            members_by_shard[seat].append(position)
        for shard, members in zip(self.holdings, members_by_shard, strict=True):
            yield RankGroup(
                members=members,
                pieces=partial(self._pieces, shard.pieces),
                locals=partial(self._locals, shard),
                untouched=self._pieces(shard.untouched),
                others=shard.others,
            )


def with_codes(
    model: ModelSpec, shards: Sequence[ShardMetadata], scheme: BlockFp8 | None
) -> ModelSpec:
    """The model to trace again with, if a loader has put plain values into block FP8 weights."""
    catalog = catalog_of(model)
    names: set[str] = set()
    for shard in shards:
        pieces = _as_pieces(model, shard.pieces)
        is_code = np.array([held.dtype == CODE_DTYPE for held in shard.tensors], bool)
        tensors = set(pieces.tensor[is_code[pieces.local]].tolist()) - {PADDING}
        names.update(catalog.names[tensor] for tensor in tensors)
    if all(model.dtype_of(name) == CODE_DTYPE for name in names):
        return model
    return quantized_model(model, names, scheme or scheme_of(model) or BlockFp8())


def bounding_boxes(pieces: Pieces, tensor_count: int) -> tuple[Ints, Ints]:
    """For each logical tensor, the low and the high corner of the box around its pieces.

    The high corner of a tensor that has no piece is all zeros. PADDING finds a last row.
    """
    low = np.full((tensor_count + 1, pieces.ndim), 1 << 62)
    high = np.zeros_like(low)
    np.minimum.at(low, pieces.tensor, pieces.start)
    np.maximum.at(high, pieces.tensor, pieces.start + pieces.shape)
    return low, high


def _check_scales(model: ModelSpec, pieces: Pieces) -> None:
    """Refuse a shard whose scales are not those of the blocks of its FP8 codes.

    A loader may drop scales that it does not know, or cut them by another block size.
    """
    scheme = scheme_of(model)
    names = quantized_names(model) if scheme else ()
    if not scheme or not names:
        return
    ids = catalog_of(model).ids
    codes = [ids[name] for name in names]
    scales = [ids[name + SCALE_SUFFIX] for name in names]
    block = np.array(widen(scheme.block, pieces.ndim, 1))
    low, high = bounding_boxes(pieces, len(model.shapes))

    is_absent = high[codes] == 0
    begins_alike = (low[codes] // block == low[scales]) | is_absent
    ends_alike = -(-high[codes] // block) == high[scales]
    fits = (begins_alike & ends_alike).all(axis=1)
    if not fits.all():
        raise PydistError(
            f"cannot cast {names[fits.argmin()]} to FP8, which needs scales: the loader does not "
            f"keep those of its {scheme.block[0]} x {scheme.block[1]} blocks. pydist knows only "
            "block FP8, and takes the block size from the model's quantization_config"
        )


def traced_layout(
    model: ModelSpec, holdings: Sequence[ShardMetadata], seats: Mapping[int, int]
) -> Layout:
    """The layout in which each rank of `seats` has the shard at that position in `holdings`.

    Logical tensors take the dtypes of the weights that they were loaded into.
    """
    names = catalog_of(model).names
    code_of_tensor: dict[int, int] = {}
    for shard in holdings:
        pieces = _as_pieces(model, shard.pieces)
        _check_scales(model, pieces)
        local_codes = np.array([CODES[held.dtype] for held in shard.tensors], np.int64)
        piece_codes = local_codes[pieces.local]
        for tensor, code in zip(pieces.tensor.tolist(), piece_codes.tolist(), strict=True):
            if tensor != PADDING and code_of_tensor.setdefault(tensor, code) != code:
                raise PydistError(
                    f"the loader puts {names[tensor]} into both {NAMES[code]} and "
                    f"{NAMES[code_of_tensor[tensor]]} weights, "
                    "and a layout gives a tensor one dtype"
                )
    wanted_dtypes = {names[tensor]: NAMES[code] for tensor, code in code_of_tensor.items()}
    dtype, dtypes = dtype_options(model, wanted_dtypes)
    return TracedLayout(
        model=model,
        ranks=tuple(seats),
        dtype=dtype,
        dtypes=dtypes,
        holdings=tuple(holdings),
        seats=tuple(seats.values()),
    )


class SubTensor(NamedTuple):
    """A new local tensor that is cut out of one of a layout's."""

    held: Held
    local: int
    """The local tensor that it is a part of."""
    runs: Sequence[StridedCopy]
    """The copies from that local tensor into this one."""


def recut(layout: Layout, rank: int, sub_tensors: Iterable[SubTensor]) -> ShardMetadata:
    """The shard that a rank has if it holds these parts of its local tensors."""
    index = index_of(layout)
    pieces = index.shard(rank).pieces
    ndim = pieces.ndim
    logical_shapes = list(index.catalog.shapes.values())
    rows_by_local = dict(indices_by_key(pieces.local))
    last_element = pieces.offset + ((pieces.shape - 1) * pieces.strides).sum(axis=1)

    tensors = []
    blocks = []
    for number, (held, local, runs) in enumerate(sub_tensors):
        tensors.append(held)
        if local not in rows_by_local:
            continue
        rows = rows_by_local[local]
        for to_part in runs:
            read_end = to_part.reversed.dst_end
            may_overlap = (last_element[rows] >= to_part.src) & (pieces.offset[rows] < read_end)
            for tensor, _, offset, *geometry in pieces.rows[rows[may_overlap]].tolist():
                logical_shape = None if tensor == PADDING else logical_shapes[tensor]
                to_local = _run_of_piece(logical_shape, offset, geometry)
                for run in chain(to_local, to_part):
                    blocks.append(piece_rows(tensor, number, run, logical_shape or (), ndim))
    new_pieces = Pieces.join(blocks, ndim)
    return ShardMetadata(tensors=tuple(tensors), pieces=FrozenMatrix(new_pieces.rows))


def _run_of_piece(
    logical_shape: Sequence[int] | None, offset: int, geometry: list[int]
) -> StridedCopy:
    """A piece as a copy from its logical tensor into its local one. Padding has no shape.

    `geometry` has the piece's start, shape and strides in one row.
    """
    ndim = len(geometry) // 3
    start, shape, dst_strides = geometry[:ndim], geometry[ndim : 2 * ndim], geometry[2 * ndim :]
    src_strides = dst_strides if logical_shape is None else widen(row_major(logical_shape), ndim, 0)
    src_offset = sum(index * stride for index, stride in zip(start, src_strides, strict=True))
    return strided_copy(src_offset, offset, zip(shape, src_strides, dst_strides, strict=True))
