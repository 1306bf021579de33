"""Any layout in block FP8. Each local tensor of codes gets one of scales, which is cut like it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from pydantic import Field, model_validator

from pydist.core.dtypes import NAMES
from pydist.core.errors import PydistError, some
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.views import Ints, row_major, widen
from pydist.core.layouts import records
from pydist.core.layouts.groups import Local, RankGroup
from pydist.core.layouts.kinds.grid import GridLayout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.block_fp8 import SCALE, BlockFp8
from pydist.core.models.quantized import quantized_model, quantized_names, selection
from pydist.core.models.spec import ModelSpec, catalog_of
from pydist.core.schema import Key, Record, pairs

_MOST_TRIED = 64


class _CutBlock(PydistError):
    """Other sizes may do."""


class _Blocks:
    """Turns a group of a plain layout into that of the quantised one."""

    def __init__(self, base: Layout, model: ModelSpec, block: tuple[int, int]) -> None:
        self._index, ids, self._block = index_of(base), catalog_of(model).ids, block
        names, codes = self._index.names, set(quantized_names(model))
        self._same = np.array([*(ids[name] for name in names), PADDING])
        self._scales = np.array(
            [*(ids[n + SCALE] if n in codes else PADDING for n in names), PADDING]
        )
        ndim = self._index.catalog.ndim
        shapes = [*self._index.catalog.shapes.values(), ()]
        self._wholes = np.array([widen(shape, ndim, 1) for shape in shapes])

    def _cut(self, name: str, tensor: int, why: str) -> PydistError:
        what = self._index.names[tensor] if tensor != PADDING else "padding"
        rows, columns = self._block
        return _CutBlock(f"{name} would {why} {rows} x {columns} block of {what}")

    def _grid(self, local: Local, pieces: Pieces) -> tuple[tuple[int, ...], Ints]:
        """The shape of a local tensor's scales, and their pieces."""
        ndim, real = pieces.ndim, pieces.tensor != PADDING
        if (plain := real & (self._scales[pieces.tensor] == PADDING)).any():
            first, other = (self._index.names[t] for t in (local.tensor, pieces.tensor[plain][0]))
            raise PydistError(
                f"{local.name} holds both {first} and {other}; quantise both or neither"
            )
        shape = np.array(widen(local.shape, 2, 1))
        steps = np.array(row_major(shape.tolist()))
        # Which of the local tensor's dims each logical dim runs along.
        runs = (pieces.strides[:, :, None] == steps) & (shape > 1) & (pieces.shape[:, :, None] > 1)
        is_turned = bool((runs[:, -1, -2] | runs[:, -2, -1]).any())
        block = np.array(widen(self._block, ndim, 1))
        sides = np.array(widen(self._block[:: -1 if is_turned else 1], len(shape), 1))
        corner = pieces.offset[:, None] // steps % shape
        end = corner + np.maximum((runs * pieces.shape[:, :, None]).max(axis=1), 1)
        is_box = (runs.any(axis=2) == (pieces.shape > 1)).all(axis=1) & (end <= shape).all(axis=1)
        is_box &= ~real | (~runs | (block[:, None] == sides)).all(axis=(1, 2))
        last = pieces.start + pieces.shape
        is_whole = (pieces.start % block == 0) & (
            (last % block == 0) | (last == self._wholes[pieces.tensor])
        )
        for fits, why in (
            (is_box, "flatten a"),
            (~real | is_whole.all(axis=1), "cut a"),
            (~real | (corner % sides == 0).all(axis=1), "put a ragged edge before a"),
        ):
            if not fits.all():
                raise self._cut(local.name, pieces.tensor[fits.argmin()], why)
        grid, low, high = (-(-x // sides) for x in (shape, corner, end))
        pitches = np.array(row_major(grid.tolist()))
        sizes = np.where(runs.any(axis=2), (runs * (high - low)[:, None]).sum(axis=2), 1)
        columns = [self._scales[pieces.tensor], pieces.local, low @ pitches, pieces.start // block]
        rows: Ints = np.column_stack([*columns, sizes, runs @ pitches])
        return tuple(grid.tolist()), rows[(high > low).all(axis=1)]

    def convert(self, group: RankGroup) -> tuple[list[Local], Pieces]:
        pieces, locals_ = group.pieces(), [*map(self._index.renamed, group.locals())]
        order, blocks = np.argsort(pieces.local, kind="stable"), [pieces.rows.copy()]
        bounds = np.searchsorted(pieces.local[order], np.arange(len(locals_) + 1))
        found = [x._replace(tensor=int(self._same[x.tensor])) for x in locals_]
        blocks[0][:, 0] = self._same[pieces.tensor]
        for number, local in enumerate(locals_):
            own = pieces[order[bounds[number] : bounds[number + 1]]]
            held = np.append(own.tensor, local.tensor)
            codes = int(held[self._scales[held].argmax()])
            if (scale := int(self._scales[codes])) == PADDING:
                continue
            shape, rows = self._grid(local._replace(tensor=codes), own)
            rows[:, 1] = len(found)
            blocks.append(rows)
            aliases = tuple(alias + SCALE for alias in local.aliases)
            found.append(Local(local.name + SCALE, shape, scale, None, aliases))
        return found, Pieces.join(blocks, pieces.ndim)


def _lazily(group: RankGroup, made: Callable[[], tuple[list[Local], Pieces]]) -> RankGroup:
    return replace(
        group, pieces=lambda: Pieces(made()[1].rows.copy()), locals=lambda: made()[0], chunk=None
    )


def _other_sizes(base: Layout, model: ModelSpec, block: tuple[int, int]) -> Iterator[str]:
    for key in ("tp", "dp", "etp") if isinstance(base, GridLayout) else ():
        working = []
        for size in range(1, min(2 * (getattr(base, key, None) or 0), _MOST_TRIED) + 1):
            with suppress(ValueError):
                other = base.model_copy(update={key: size, "ranks": None})
                blocks = _Blocks(other, model, block)
                for group in index_of(other).groups:
                    blocks.convert(group)
                working.append(size)
        if working:
            yield f"{key}={some(working, 12)}"


def _model_of(base: Layout, scheme: BlockFp8) -> ModelSpec:
    index = index_of(base)
    dtypes = {name: NAMES[code] for name, code in zip(index.names, index.dtypes, strict=False)}
    return quantized_model(base.model, selection(base.model, scheme), scheme, dtypes)


class QuantizedLayout(Layout):
    base: Layout
    scheme: BlockFp8
    model: ModelSpec = Field(repr=False)

    @model_validator(mode="before")
    @classmethod
    def _with_model(cls, given: Any) -> Any:
        base, scheme = given.get("base"), given.get("scheme")
        if "model" in given or not (isinstance(base, Layout) and isinstance(scheme, BlockFp8)):
            return given
        return {"model": _model_of(base, scheme), **given}

    @classmethod
    def of(cls, base: Layout, scheme: BlockFp8) -> Layout:
        if not isinstance(scheme, BlockFp8):
            raise PydistError(f"a scheme must be a BlockFp8, not {scheme!r:.60}")
        if quantized_names(base.model):
            raise PydistError("the layout is quantised already")
        layout = cls(base=base, scheme=scheme, model=_model_of(base, scheme), ranks=base.ranks)
        try:
            for group in index_of(layout).groups:
                group.pieces()
        except _CutBlock as error:
            fixes = [*_other_sizes(base, layout.model, scheme.block), "a block that divides it"]
            raise PydistError(f"{error}; use {', or '.join(fixes)}") from None
        return layout

    @property
    def _size(self) -> int:
        return len(self.base.ranks)

    def _validate(self) -> None:
        if self.dtype or self.dtypes:
            raise PydistError("give a layout its dtypes before quantising it")

    def _settings(self) -> Mapping[str, tuple[object, str]]:
        return index_of(self.base).settings

    def _make_groups(self) -> Iterable[RankGroup]:
        blocks = _Blocks(self.base, self.model, self.scheme.block)
        for group in index_of(self.base).groups:
            yield _lazily(group, cache(partial(blocks.convert, group)))


_SCHEME = Record(BlockFp8, {key: Key(key) for key in ("block", "only", "skip", "power_of_two")})
records.KINDS["quantized"] = Record(
    QuantizedLayout,
    {
        "ranks": Key("ranks"),
        "renames": pairs("renames"),
        "base": Key("base", records.Nested()),
        "scheme": Key("scheme", _SCHEME),
    },
)
