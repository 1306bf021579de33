"""A rank's local tensors, cut once more: into a file's chunks, or an optimizer's flat ranges."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pydist.core.geometry.matrix import FrozenMatrix
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.runs import Run, chain, piece_rows, run_of
from pydist.core.geometry.views import groups, row_major, widen
from pydist.core.layouts.kinds.traced import Held, Holding
from pydist.core.layouts.layout import Layout, index_of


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
