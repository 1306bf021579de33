"""What a sender needs in order to quantise or dequantise: a scale for each block that it touches.

It keeps them in one buffer of *bins*, a grid of them for each of its pieces. To the planner those
grids are one more local tensor, so scales travel, and are proven, like any other values.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pydist.core.dtypes import CASTABLE, CODES
from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import Pieces
from pydist.core.geometry.views import Ints, Views, elements_of, packed_strides, widen
from pydist.core.layouts.box_table import BoxTable
from pydist.core.layouts.groups import Local, Shard
from pydist.core.layouts.index import LayoutIndex
from pydist.core.models.block_fp8 import CODE, SCALE, BlockFp8
from pydist.core.planning.replicas import overlaps

UNSCALED = -1
_FLOAT, _BYTE = CODES["float32"], CODES["uint8"]


@dataclass(frozen=True, eq=False)
class Scaling:
    """One rank's part.

    A box's *place* is a view of one-byte elements. Its buffer is its grid's first bin, or
    UNSCALED, and it lies in the elements of that grid's blocks as if they were one tensor.
    Each member of a series adds its own first bin.
    """

    scheme: BlockFp8
    bins: int
    firsts: Ints
    """Each grid's first bin."""
    names: list[str]
    """Each grid's tensor."""
    measured: tuple[Views, Views]
    """The boxes whose largest magnitudes are wanted, and their places."""
    stored: tuple[Views, Views]
    """The source's own scales, and the bins that take them."""
    shared: tuple[Ints, Ints]
    """The bins whose blocks other pieces touch too, and the number of each one's block."""
    sends: dict[int, Ints]
    """For each peer, the numbers of the blocks whose maxima it is sent."""
    receives: dict[int, Ints]


def _merged(boxes: Ints) -> Ints:
    """Of sorted rows of (piece, low, high), those that fill a piece's bounds become one.

    Whole rows are read much faster than their halves.
    """
    _, firsts, piece = np.unique(boxes[:, 0], return_index=True, return_inverse=True)
    low, high = np.hsplit(boxes[:, 1:], 2)
    least, most = np.minimum.reduceat(low, firsts), np.maximum.reduceat(high, firsts)
    fills = np.add.reduceat((high - low).prod(axis=1), firsts) >= (most - least).prod(axis=1)
    bounds = np.column_stack([boxes[firsts, 0], least, most])
    return np.concatenate([bounds[fills], boxes[~fills[piece]]])


class Rescaling:
    """The source's tensors that a plan quantises or dequantises."""

    def __init__(self, source: LayoutIndex, scheme: BlockFp8, chosen: Ints, ndim: int) -> None:
        self._source, self.scheme, self._count = source, scheme, len(source.names)
        self._is_chosen = np.isin(np.arange(self._count + 1), chosen)
        self._is_code = source.dtypes == CODES[CODE]
        self._block = np.array(widen(scheme.block, ndim, 1))
        wholes = np.array([widen(shape, ndim, 1) for shape in source.catalog.shapes.values()])
        self._grids = -(-wholes // self._block)
        self._bases = np.cumsum(sizes := self._grids.prod(axis=1)) - sizes
        self._weights = np.full(self._count + 1, self._count)
        """For stored scales that are used up, their weight."""
        for number in np.flatnonzero(self._is_chosen & self._is_code):
            self._weights[source.catalog.ids[source.names[number] + SCALE]] = number

    @classmethod
    def of(
        cls, source: LayoutIndex, sides: Sequence[tuple[LayoutIndex, Ints]], ndim: int
    ) -> "Rescaling | None":
        """`sides` pairs each destination with its tensors' sources."""
        floats, chosen, schemes = [CODES[name] for name in CASTABLE], [], []
        for layout, ids in sides:
            moved = np.flatnonzero((ids >= 0) & (ids < len(source.names)))
            before, after = source.dtypes[ids[moved]], layout.dtypes[moved]
            for plain, coded, scheme in (
                (before, after, layout.scheme),
                (after, before, source.scheme),
            ):
                if (found := np.isin(plain, floats) & (coded == CODES[CODE])).any() and scheme:
                    chosen.append(ids[moved[found]])
                    schemes.append(scheme)
        if len(set(schemes)) > 1:
            raise PydistError(
                "one plan takes one block size and kind of scale; make a plan for each"
            )
        return cls(source, schemes[0], np.concatenate(chosen), ndim) if schemes else None

    def _grids_of(self, pieces: Pieces) -> Pieces:
        """Row for row, the blocks that pieces touch."""
        grids = Pieces(pieces.rows.copy())
        grids.start[:] = pieces.start // self._block
        grids.shape[:] = -(-(pieces.start + pieces.shape) // self._block) - grids.start
        grids.strides[:] = packed_strides(grids.shape)
        return grids

    def box_table_with_scales(self, box_table: BoxTable) -> BoxTable:
        """The source's kinds, and then one for the grids of each."""
        grids, count = BoxTable(box_table.kinds, box_table.rows.copy()), box_table.kinds.max() + 1
        grids.rows[:, 0] += count
        grids.start[:] = box_table.start // self._block
        grids.shape[:] = -(-(box_table.start + box_table.shape) // self._block) - grids.start
        kinds = np.insert(box_table.kinds, -1, box_table.kinds[:-1] + count)
        return BoxTable(kinds, np.concatenate([box_table.rows, grids.rows]))

    def _with_scales(self, pieces: Pieces) -> Pieces:
        """A group's pieces, and then their grids as pieces of the scales that are made."""
        grids = self._grids_of(pieces[self._is_chosen[pieces.tensor]])
        grids.tensor[:] += self._count
        return Pieces.join([pieces.rows, grids.rows], pieces.ndim)

    def extend(self, shard: Shard) -> Shard:
        """The shard with its bins as a last local tensor."""
        pieces, bounds = shard.pieces.widened(len(self._block)), [*shard.firsts.values()]
        blocks = [
            self._with_scales(Pieces(rows)).rows for rows in np.split(pieces.rows, bounds[1:])
        ]
        pieces = Pieces.join(blocks, pieces.ndim)
        is_grid = pieces.tensor >= self._count
        sizes = pieces.shape[is_grid].prod(axis=1)
        pieces.local[is_grid], pieces.offset[is_grid] = len(shard.locals), np.cumsum(sizes) - sizes
        return replace(
            shard,
            locals=(*shard.locals, Local("scales", (int(sizes.sum()),), 0)),
            dtypes=np.append(shard.dtypes, _FLOAT),
            pieces=pieces,
            firsts=dict(
                zip(shard.firsts, np.cumsum([0, *map(len, blocks)]).tolist(), strict=False)
            ),
        )

    def _pairs(self, shard: Shard) -> tuple[Ints, Ints]:
        """In an extended shard, the rows of the pieces that have grids, and those of the grids."""
        tensors = shard.pieces.tensor
        is_grid = tensors >= self._count
        return np.flatnonzero(self._is_chosen[np.where(is_grid, -1, tensors)]), np.flatnonzero(
            is_grid
        )

    def _places(self, grids: Pieces, start: Ints, shape: Ints) -> Views:
        strides = packed_strides(grids.shape * self._block)
        offset = ((start - grids.start * self._block) * strides).sum(axis=1)
        return Views.of(grids.offset, _BYTE, offset, shape, strides)

    def bins(self, shard: Shard) -> Ints:
        """By piece of an extended shard, the first bin of its grid."""
        (weights, grids), bins = self._pairs(shard), np.zeros(len(shard.pieces), np.int64)
        bins[weights] = shard.pieces.offset[grids]
        return bins

    def places(
        self, shard: Shard, row: Ints, start: Ints, shape: Ints, changes: NDArray[np.bool_]
    ) -> Views:
        """Of boxes in the pieces at `row`. `changes` marks those whose two ends differ in dtype."""
        weights, grids = self._pairs(shard)
        scaled = np.flatnonzero(changes & np.isin(row, weights))
        places = Views.of(UNSCALED, _BYTE, 0, shape, 0)
        its = shard.pieces[grids[np.searchsorted(weights, row[scaled])]]
        places.rows[scaled] = self._places(its, start[scaled], shape[scaled]).rows
        return places

    def _stored(self, shard: Shard, grids: Pieces) -> tuple[Views, Views]:
        is_plain = shard.pieces.tensor < self._count
        scales = shard.pieces[np.flatnonzero(is_plain)]
        scales.tensor[:] = self._weights[scales.tensor]
        a, b, start, shape = overlaps(grids, scales)
        _, once = np.unique(np.column_stack([a, start, shape]), axis=0, return_index=True)
        a, b, start, shape = a[once], b[once], start[once], shape[once]
        covered = np.bincount(a, shape.prod(axis=1), len(grids)) == grids.shape.prod(axis=1)
        for tensor in grids.tensor[~covered]:
            raise PydistError(
                f"a rank holds codes of {self._source.names[tensor]} without their scales"
            )
        src, dst = (
            each.views(shard.dtypes).narrow(index, start - each.start[index], shape)
            for each, index in ((scales, b), (grids, a))
        )
        return src, dst

    def _sharing(
        self, rank: int, owners: Ints, pieces: Pieces, grids: Pieces
    ) -> tuple[Ints, Ints, Ints, list[defaultdict[int, list[Ints]]]]:
        """For each block that another box touches too: the grid, bin and block; and who talks.

        `owners` gives each piece's group. A rank hears from one member of each other group.
        """
        source = self._source
        links = [defaultdict[int, list[Ints]](list) for _ in ("sends", "receives")]
        found = [np.empty((3, 0), np.int64)]
        for group in source.box_table.groups_near(pieces, self._block - 1):
            theirs = source.groups[group].pieces().widened(pieces.ndim)
            theirs = theirs[self._is_chosen[theirs.tensor]]
            a, b, start, shape = overlaps(grids, self._grids_of(theirs))
            differ = (
                (pieces.start[a] != theirs.start[b]) | (pieces.shape[a] != theirs.shape[b])
            ).any(axis=1)
            box, at = elements_of(start[differ], shape[differ])
            a, tensors = a[differ][box], grids.tensor[a[differ][box]]
            bins = grids.offset[a] + ((at - grids.start[a]) * grids.strides[a]).sum(axis=1)
            blocks = self._bases[tensors] + (at * packed_strides(self._grids[tensors])).sum(axis=1)
            found.append(np.stack([a, bins, blocks]))
            others = source.members[group]
            for owner in np.unique(owners[a]).tolist():
                ours = source.members[owner]
                turn, its = ours.index(rank), blocks[owners[a] == owner]
                for peer in set(others[turn :: len(ours)]).difference(ours):
                    links[0][peer].append(its)
                if rank not in others:
                    links[1][others[turn % len(others)]].append(its)
        a, bins, blocks = np.concatenate(found, axis=1)
        return a, bins, blocks, links

    def work(self, rank: int, shard: Shard, row: Ints, start: Ints, shape: Ints) -> Scaling:
        """`shard` is extended. The rank sends or keeps these boxes of the pieces at `row`."""
        weights, rows = self._pairs(shard)
        pieces, grids = shard.pieces[weights], shard.pieces[rows]
        grids.tensor[:] -= self._count
        names, firsts = [self._source.names[t] for t in grids.tensor.tolist()], grids.offset
        is_code = self._is_code[grids.tensor]
        stored = self._stored(shard, grids[is_code])
        weights, rows = weights[~is_code], rows[~is_code]
        pieces, grids = pieces[~is_code], grids[~is_code]
        owners = np.array([*shard.firsts], np.int64)[
            np.searchsorted([*shard.firsts.values()], weights, "right") - 1
        ]
        sharers, bins, blocks, links = self._sharing(rank, owners, pieces, grids)

        # A piece that shares no block is read only in the blocks that are wanted of it.
        sharers = np.unique(sharers)
        tables = [
            np.column_stack([sharers, grids.start[sharers], (grids.start + grids.shape)[sharers]])
        ]
        for own, unit in ((weights, self._block), (rows, 1)):
            index = np.flatnonzero(np.isin(row, np.delete(own, sharers)))
            low, high = start[index] // unit, -(-(start + shape)[index] // unit)
            tables.append(np.column_stack([np.searchsorted(own, row[index]), low, high]))
        table = _merged(np.unique(np.concatenate(tables), axis=0))
        index, (low, high) = table[:, 0], np.hsplit(table[:, 1:] * np.tile(self._block, 2), 2)
        low = np.maximum(low, pieces.start[index])
        size = np.minimum(high, (pieces.start + pieces.shape)[index]) - low
        views = pieces.views(shard.dtypes).narrow(index, low - pieces.start[index], size)

        known, numbers = np.unique(blocks, return_inverse=True)
        sends, receives = (
            {peer: np.searchsorted(known, np.unique(np.concatenate(x))) for peer, x in each.items()}
            for each in links
        )
        measured, count = (views, self._places(grids[index], low, size)), shard.locals[-1].shape[0]
        return Scaling(
            self.scheme, count, firsts, names, measured, stored, (bins, numbers), sends, receives
        )
