"""Any layout in block FP8. Each local tensor of codes gets one of scales, which is cut like it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from pydist.core.dtypes import NAMES
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.views import Ints, row_major, widen
from pydist.core.layouts import records
from pydist.core.layouts.groups import EngineSettings, LocalTensor, RankGroup
from pydist.core.layouts.kinds.grid import GridLayout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.block_fp8 import SCALE_SUFFIX, BlockFp8
from pydist.core.models.quantized import (
    quantized_model,
    quantized_names,
    require_room_for_scales,
    weights_to_quantize,
)
from pydist.core.models.spec import ModelSpec, catalog_of
from pydist.core.schema import Key, RecordCodec, pairs

_LARGEST_SUGGESTED_DEGREE = 64


class _CutBlockError(PydistError):
    """A local tensor would hold part of a block. Other degrees of parallelism may avoid that."""


class _GroupQuantizer:
    """Turns the groups of a plain layout into those of the quantised one."""

    def __init__(self, base: Layout, model: ModelSpec, block: tuple[int, int]) -> None:
        self._base = index_of(base)
        self._block = block
        ids = catalog_of(model).ids
        names = self._base.names
        quantized = set(quantized_names(model))

        # These three are by the plain model's numbers, and PADDING finds their last item.
        self._new_number = np.array([*(ids[name] for name in names), PADDING])
        """Each tensor's number in the quantised model."""
        scales = [ids[name + SCALE_SUFFIX] if name in quantized else PADDING for name in names]
        self._scale_number = np.array([*scales, PADDING])
        """The number of each tensor's scales in the quantised model, or PADDING if it has none."""
        shapes = [*self._base.catalog.shapes.values(), ()]
        self._shapes = np.array([widen(shape, self._base.catalog.ndim, 1) for shape in shapes])

    def convert(self, group: RankGroup) -> tuple[list[LocalTensor], Pieces]:
        """A group's local tensors and pieces, followed by those of their scales."""
        pieces = group.pieces()
        plain_locals = [self._base.renamed(local) for local in group.locals()]
        new_locals = [
            local._replace(tensor=int(self._new_number[local.tensor])) for local in plain_locals
        ]
        renumbered = Pieces(pieces.rows.copy())
        renumbered.tensor[:] = self._new_number[pieces.tensor]
        row_blocks = [renumbered.rows]

        by_local = np.argsort(pieces.local, kind="stable")
        bounds = np.searchsorted(pieces.local[by_local], np.arange(len(plain_locals) + 1))
        for number, local in enumerate(plain_locals):
            local_pieces = pieces[by_local[bounds[number] : bounds[number + 1]]]
            # Find a quantised tensor among those that it holds. An empty one has no pieces.
            tensors = np.append(local_pieces.tensor, local.tensor)
            weight = int(tensors[self._scale_number[tensors].argmax()])
            scale = int(self._scale_number[weight])
            if scale == PADDING:
                continue
            self._check_all_quantized(local.name, weight, local_pieces)
            shape, scale_pieces = self._scales_of(local, local_pieces)
            scale_pieces.local[:] = len(new_locals)
            row_blocks.append(scale_pieces.rows)
            aliases = tuple(alias + SCALE_SUFFIX for alias in local.aliases)
            new_locals.append(LocalTensor(local.name + SCALE_SUFFIX, shape, scale, None, aliases))
        return new_locals, Pieces.join(row_blocks, pieces.ndim)

    def _check_all_quantized(self, name: str, weight: int, pieces: Pieces) -> None:
        """Refuse a local tensor that holds a plain tensor beside the quantised `weight`."""
        is_plain = (pieces.tensor != PADDING) & (self._scale_number[pieces.tensor] == PADDING)
        if is_plain.any():
            names = self._base.names
            plain = names[int(pieces.tensor[is_plain][0])]
            raise PydistError(
                f"{name} holds both {names[weight]} and {plain}; quantise both or neither"
            )

    def _scales_of(self, local: LocalTensor, pieces: Pieces) -> tuple[tuple[int, ...], Pieces]:
        """The shape of a local tensor's scales, and their pieces. It refuses a cut block."""
        local_shape = np.array(widen(local.shape, 2, 1))
        local_strides = np.array(row_major(local_shape.tolist()))
        # By piece, logical dim and local dim: whether the one dim runs along the other.
        runs_along = pieces.strides[:, :, None] == local_strides
        runs_along &= (local_shape > 1) & (pieces.shape[:, :, None] > 1)
        has_local_dim = runs_along.any(axis=2)

        # The size of a block along each logical dim, and along each local dim.
        block = np.array(widen(self._block, pieces.ndim, 1))
        is_transposed = (runs_along[:, -1, -2] | runs_along[:, -2, -1]).any()
        local_sides = self._block[::-1] if is_transposed else self._block
        local_block = np.array(widen(local_sides, len(local_shape), 1))

        # Each piece as a box of the local tensor.
        corner = pieces.offset[:, None] // local_strides % local_shape
        end = corner + np.maximum((runs_along * pieces.shape[:, :, None]).max(axis=1), 1)

        is_padding = pieces.tensor == PADDING
        is_box = (has_local_dim == (pieces.shape > 1)).all(axis=1)
        is_box &= (end <= local_shape).all(axis=1)
        blocks_match = (~runs_along | (block[:, None] == local_block)).all(axis=(1, 2))
        is_aligned = (corner % local_block == 0).all(axis=1)
        self._require(is_box & (is_padding | blocks_match), local, pieces, "flatten a")
        self._require(is_padding | self._has_whole_blocks(pieces, block), local, pieces, "cut a")
        self._require(is_padding | is_aligned, local, pieces, "put a ragged edge before a")

        # The same boxes, counted in blocks.
        scales_shape = -(-local_shape // local_block)
        low = -(-corner // local_block)
        high = -(-end // local_block)
        scales_strides = np.array(row_major(scales_shape.tolist()))
        block_counts = (runs_along * (high - low)[:, None]).sum(axis=2)
        columns = [
            self._scale_number[pieces.tensor],
            pieces.local,
            low @ scales_strides,  # The offset.
            pieces.start // block,
            np.where(has_local_dim, block_counts, 1),  # The shape.
            runs_along @ scales_strides,  # The strides.
        ]
        # Padding that only fills up another piece's last block has no scale of its own.
        has_blocks = (high > low).all(axis=1)
        return tuple(scales_shape.tolist()), Pieces(np.column_stack(columns)[has_blocks])

    def _has_whole_blocks(self, pieces: Pieces, block: Ints) -> NDArray[np.bool_]:
        """Which pieces begin at a block's edge, and end at one or at the end of their tensor."""
        end = pieces.start + pieces.shape
        begins_at_edge = pieces.start % block == 0
        ends_at_edge = (end % block == 0) | (end == self._shapes[pieces.tensor])
        return np.asarray((begins_at_edge & ends_at_edge).all(axis=1))

    def _require(
        self, fits: NDArray[np.bool_], local: LocalTensor, pieces: Pieces, harm: str
    ) -> None:
        """Refuse the first piece that does not fit. `harm` is what it would do to a block."""
        if fits.all():
            return
        tensor = int(pieces.tensor[fits.argmin()])
        name = "padding" if tensor == PADDING else self._base.names[tensor]
        rows, columns = self._block
        raise _CutBlockError(f"{local.name} would {harm} {rows} x {columns} block of {name}")


def _quantized_group(quantizer: _GroupQuantizer, group: RankGroup) -> RankGroup:
    """A group with scales beside its codes. It is converted once, when it is first read."""
    convert = cache(partial(quantizer.convert, group))

    def local_tensors() -> list[LocalTensor]:
        converted_locals, _ = convert()
        return converted_locals

    def pieces() -> Pieces:
        _, converted_pieces = convert()
        return Pieces(converted_pieces.rows.copy())

    return replace(group, pieces=pieces, locals=local_tensors, chunk=None)


def _working_degrees(base: Layout, model: ModelSpec, block: tuple[int, int]) -> Iterator[str]:
    """Suggestions, such as "tp=1, 2, 4", for degrees at which the layout cuts no block."""
    if not isinstance(base, GridLayout):
        return
    for axis in ("tp", "dp", "etp"):
        current = getattr(base, axis, None) or 0  # Only Megatron's layout has an etp.
        working = []
        for degree in range(1, min(2 * current, _LARGEST_SUGGESTED_DEGREE) + 1):
            with suppress(ValueError):
                other = base.model_copy(update={axis: degree, "ranks": None})
                quantizer = _GroupQuantizer(other, model, block)
                for group in index_of(other).groups:
                    quantizer.convert(group)
                working.append(degree)
        if working:
            yield f"{axis}={abbreviate(working, 12)}"


def _model_of(base: Layout, scheme: BlockFp8) -> ModelSpec:
    """The quantised model. Tensors that stay plain have the dtypes that `base` gives them."""
    index = index_of(base)
    dtypes = {name: NAMES[code] for name, code in zip(index.names, index.dtypes, strict=False)}
    return quantized_model(base.model, weights_to_quantize(base.model, scheme), scheme, dtypes)


class QuantizedLayout(Layout):
    """What `Layout.quantized` returns."""

    base: Layout
    """The plain layout."""
    scheme: BlockFp8
    model: ModelSpec = Field(repr=False)

    @model_validator(mode="before")
    @classmethod
    def _with_model(cls, given: Any) -> Any:
        """Derive the model where it is not given, as in JSON."""
        base = given.get("base")
        scheme = given.get("scheme")
        if "model" in given or not (isinstance(base, Layout) and isinstance(scheme, BlockFp8)):
            return given
        return {"model": _model_of(base, scheme), **given}

    @classmethod
    def of(cls, base: Layout, scheme: BlockFp8) -> Layout:
        """Quantise a layout, and check at once that none of its ranks holds part of a block."""
        if not isinstance(scheme, BlockFp8):
            raise PydistError(f"a scheme must be a BlockFp8, not {scheme!r:.60}")
        require_room_for_scales(base.model, scheme)
        if quantized_names(base.model):
            raise PydistError("the layout is quantised already")
        layout = cls(base=base, scheme=scheme, model=_model_of(base, scheme), ranks=base.ranks)
        try:
            for group in index_of(layout).groups:
                group.pieces()
        except _CutBlockError as error:
            fixes = [*_working_degrees(base, layout.model, scheme.block), "a block that divides it"]
            raise PydistError(f"{error}; use {', or '.join(fixes)}") from None
        return layout

    @property
    def _size(self) -> int:
        return len(self.base.ranks)

    def _validate(self) -> None:
        if self.dtype or self.dtypes:
            raise PydistError("give a layout its dtypes before quantising it")

    def _settings(self) -> EngineSettings:
        return index_of(self.base).settings

    def _make_groups(self) -> Iterable[RankGroup]:
        quantizer = _GroupQuantizer(self.base, self.model, self.scheme.block)
        for group in index_of(self.base).groups:
            yield _quantized_group(quantizer, group)


_SCHEME = RecordCodec(
    BlockFp8, {key: Key(key) for key in ("block", "only", "skip", "power_of_two")}
)
# Its model and dtypes follow from its base, so it lacks keys that `stored_as` would give it.
records.KINDS["quantized"] = RecordCodec(
    QuantizedLayout,
    {
        "ranks": Key("ranks"),
        "renames": pairs("renames"),
        "base": Key("base", records.NestedLayout()),
        "scheme": Key("scheme", _SCHEME),
    },
)
