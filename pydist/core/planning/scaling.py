"""What a sender needs in order to quantise or dequantise: a scale for each block that it touches.

A *bin* is a float32 in which a sender keeps one block's largest magnitude, and then its scale. Each
piece that is rescaled has a *grid* of bins, one for each block that it touches. All grids lie in
one buffer, which the planner takes as one more local tensor of the source. So scales travel, and
are proven, like any other values. The grid of tensor n counts as a piece of a new logical tensor,
whose number is n plus the number of the source's tensors.

To dequantise, a sender copies the source's own scales into its bins. To quantise, it measures its
values. Where a block is cut between ranks, they first exchange their maxima for it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydist.core.dtypes import CASTABLE, CODES
from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.views import Ints, Views, elements_of, packed_strides, widen
from pydist.core.layouts.box_table import BoxTable
from pydist.core.layouts.groups import LocalTensor, Shard
from pydist.core.layouts.index import LayoutIndex
from pydist.core.models.block_fp8 import CODE_DTYPE, SCALE_SUFFIX, BlockFp8
from pydist.core.planning.replicas import overlaps

UNSCALED = -1
"""The buffer of the place of a box that is copied without scaling."""
_FLOAT = CODES["float32"]
_BYTE = CODES["uint8"]


@dataclass(frozen=True, eq=False)
class Scaling:
    """One rank's part in quantising or dequantising.

    A box's *place* says which block each of its elements is in. It is a view of one-byte elements,
    so that it can be cut along with the box. Its buffer is its grid's first bin, or UNSCALED, and
    it lies in the elements of that grid's blocks as if they were one tensor. Each member of a
    series adds its own first bin.
    """

    scheme: BlockFp8
    bins: int
    """The number of bins."""
    firsts: Ints
    """Each grid's first bin."""
    names: list[str]
    """The name of each grid's logical tensor."""
    measured: tuple[Views, Views]
    """The boxes whose largest magnitudes are wanted, and their places."""
    stored: tuple[Views, Views]
    """The source's own scales, and the bins that take them."""
    shared: tuple[Ints, Ints]
    """The bins whose blocks other pieces touch too, and the number of each one's block."""
    sends: dict[int, Ints]
    """For each peer, the numbers of the shared blocks whose maxima it is sent."""
    receives: dict[int, Ints]
    """For each peer, the numbers of the shared blocks whose maxima it sends to this rank."""


class _SharedBlocks(NamedTuple):
    """The blocks of a rank's grids that another box touches too. The columns may have repeats."""

    grid: Ints
    bin: Ints
    block: Ints
    """The block's number among all blocks of the model."""
    sends: dict[int, list[Ints]]
    """For each peer, the blocks whose maxima it is sent."""
    receives: dict[int, list[Ints]]


class Rescaling:
    """The source's tensors that a plan quantises or dequantises. It is the same for all ranks."""

    def __init__(self, source: LayoutIndex, scheme: BlockFp8, rescaled: Ints, ndim: int) -> None:
        self.scheme = scheme
        self._source = source
        self._tensor_count = count = len(source.names)
        self._block = np.array(widen(scheme.block, ndim, 1))

        # These three are by logical tensor, and PADDING finds their last item.
        self._is_rescaled = np.isin(np.arange(count + 1), rescaled)
        self._is_code = source.dtypes == CODES[CODE_DTYPE]
        self._weight_of_scale = np.full(count + 1, count)
        """For stored scales that dequantising uses up, their weight. Else no tensor's number."""
        for weight in np.flatnonzero(self._is_rescaled & self._is_code):
            self._weight_of_scale[source.catalog.ids[source.names[weight] + SCALE_SUFFIX]] = weight

        # The model's blocks are numbered tensor after tensor, so that ranks can name them alike.
        shapes = np.array([widen(shape, ndim, 1) for shape in source.catalog.shapes.values()])
        self._blocks_per_dim = -(-shapes // self._block)
        block_counts = self._blocks_per_dim.prod(axis=1)
        self._first_block = np.cumsum(block_counts) - block_counts

    @classmethod
    def of(
        cls, source: LayoutIndex, destinations: Sequence[tuple[LayoutIndex, Ints]], ndim: int
    ) -> "Rescaling | None":
        """The rescaling that a plan needs, if any. Each destination has its tensors' sources."""
        floats = [CODES[name] for name in CASTABLE]
        rescaled = []
        schemes = []
        for layout, source_ids in destinations:
            moved = np.flatnonzero((source_ids >= 0) & (source_ids < len(source.names)))
            src_dtypes = source.dtypes[source_ids[moved]]
            dst_dtypes = layout.dtypes[moved]
            is_quantised = np.isin(src_dtypes, floats) & (dst_dtypes == CODES[CODE_DTYPE])
            is_dequantised = np.isin(dst_dtypes, floats) & (src_dtypes == CODES[CODE_DTYPE])
            for changes, scheme in ((is_quantised, layout.scheme), (is_dequantised, source.scheme)):
                if scheme and changes.any():
                    rescaled.append(source_ids[moved[changes]])
                    schemes.append(scheme)
        if not schemes:
            return None
        if len(set(schemes)) > 1:
            raise PydistError(
                "one plan takes one block size and kind of scale; make a plan for each"
            )
        return cls(source, schemes[0], np.concatenate(rescaled), ndim)

    def _blocks_touched(self, start: Ints, shape: Ints) -> tuple[Ints, Ints]:
        """For boxes of elements, the start and shape of the boxes of blocks that they touch."""
        first = start // self._block
        end = -(-(start + shape) // self._block)
        return first, end - first

    def _grids_of(self, pieces: Pieces) -> Pieces:
        """Row for row, the blocks that pieces touch."""
        grids = Pieces(pieces.rows.copy())
        grids.start[:], grids.shape[:] = self._blocks_touched(pieces.start, pieces.shape)
        grids.strides[:] = packed_strides(grids.shape)
        return grids

    def box_table_with_scales(self, box_table: BoxTable) -> BoxTable:
        """The source's box table, with a second kind for each of its kinds: that of the grids."""
        kind_count = box_table.kinds.max() + 1
        grids = BoxTable(box_table.kinds, box_table.rows.copy())
        grids.kind[:] += kind_count
        grids.start[:], grids.shape[:] = self._blocks_touched(box_table.start, box_table.shape)
        # The scales' tensors come after the source's, and before the item that PADDING finds.
        kinds = np.insert(box_table.kinds, -1, box_table.kinds[:-1] + kind_count)
        return BoxTable(kinds, np.concatenate([box_table.rows, grids.rows]))

    def _with_grids(self, pieces: Pieces) -> Pieces:
        """A group's pieces, and then their grids as pieces of the scales that are made."""
        grids = self._grids_of(pieces[self._is_rescaled[pieces.tensor]])
        grids.tensor[:] += self._tensor_count
        return Pieces.join([pieces.rows, grids.rows], pieces.ndim)

    def extend(self, shard: Shard) -> Shard:
        """The shard with its bins as a last local tensor, and its grids as pieces of that."""
        ndim = len(self._block)
        group_bounds = list(shard.first_rows.values())[1:]
        by_group = np.split(shard.pieces.widened(ndim).rows, group_bounds)
        extended = [self._with_grids(Pieces(rows)).rows for rows in by_group]
        first_rows = np.cumsum([0, *map(len, extended)]).tolist()
        pieces = Pieces.join(extended, ndim)

        is_grid = pieces.tensor >= self._tensor_count
        bin_counts = pieces.shape[is_grid].prod(axis=1)
        pieces.local[is_grid] = len(shard.locals)
        pieces.offset[is_grid] = np.cumsum(bin_counts) - bin_counts
        bins = LocalTensor("scales", shape=(int(bin_counts.sum()),), tensor=0)
        return replace(
            shard,
            locals=(*shard.locals, bins),
            dtypes=np.append(shard.dtypes, _FLOAT),
            pieces=pieces,
            first_rows=dict(zip(shard.first_rows, first_rows, strict=False)),
        )

    def _weight_and_grid_rows(self, shard: Shard) -> tuple[Ints, Ints]:
        """In an extended shard, the rows of the pieces that have grids, and those of the grids."""
        tensors = shard.pieces.tensor
        is_grid = tensors >= self._tensor_count
        has_grid = self._is_rescaled[np.where(is_grid, PADDING, tensors)]
        return np.flatnonzero(has_grid), np.flatnonzero(is_grid)

    def _places_in(self, grids: Pieces, start: Ints, shape: Ints) -> Views:
        """The places of some boxes, given the grid of each."""
        strides = packed_strides(grids.shape * self._block)
        offset = ((start - grids.start * self._block) * strides).sum(axis=1)
        return Views.of(grids.offset, _BYTE, offset, shape, strides)

    def bins(self, shard: Shard) -> Ints:
        """For each piece of an extended shard, the first bin of its grid, or 0 if it has none."""
        weight_rows, grid_rows = self._weight_and_grid_rows(shard)
        first_bins = np.zeros(len(shard.pieces), np.int64)
        first_bins[weight_rows] = shard.pieces.offset[grid_rows]
        return first_bins

    def places(
        self, shard: Shard, piece: Ints, start: Ints, shape: Ints, is_scaled: NDArray[np.bool_]
    ) -> Views:
        """The places of some boxes, each of which lies in the given piece of an extended shard.

        `is_scaled` marks the boxes that have FP8 codes at exactly one of their two ends.
        """
        weight_rows, grid_rows = self._weight_and_grid_rows(shard)
        scaled = np.flatnonzero(is_scaled & np.isin(piece, weight_rows))
        grids = shard.pieces[grid_rows[np.searchsorted(weight_rows, piece[scaled])]]
        places = Views.of(UNSCALED, _BYTE, 0, shape, 0)
        places.rows[scaled] = self._places_in(grids, start[scaled], shape[scaled]).rows
        return places

    def work(self, rank: int, shard: Shard, piece: Ints, start: Ints, shape: Ints) -> Scaling:
        """One rank's part. It sends or keeps these boxes of these pieces of its extended shard."""
        weight_rows, grid_rows = self._weight_and_grid_rows(shard)
        all_grids = shard.pieces[grid_rows]
        all_grids.tensor[:] -= self._tensor_count  # From here on a grid goes by its weight.

        # Weights that are FP8 codes are dequantised, with the scales that the source stores.
        is_code = self._is_code[all_grids.tensor]
        stored = self._stored_scales(shard, all_grids[is_code])

        # The other weights are quantised, and must be measured.
        weight_rows = weight_rows[~is_code]
        grid_rows = grid_rows[~is_code]
        grids = all_grids[~is_code]
        weights = shard.pieces[weight_rows]
        shared = self._shared_blocks(rank, _groups_of_rows(shard, weight_rows), weights, grids)
        blocks = self._blocks_to_measure(
            grids, np.unique(shared.grid), (weight_rows, grid_rows), piece, start, shape
        )

        shared_blocks, block_of_bin = np.unique(shared.block, return_inverse=True)
        return Scaling(
            scheme=self.scheme,
            bins=shard.locals[-1].shape[0],
            firsts=all_grids.offset,
            names=[self._source.names[tensor] for tensor in all_grids.tensor.tolist()],
            measured=self._measured(shard, weights, grids, blocks),
            stored=stored,
            shared=(shared.bin, block_of_bin),
            sends=_positions_in(shared_blocks, shared.sends),
            receives=_positions_in(shared_blocks, shared.receives),
        )

    def _stored_scales(self, shard: Shard, grids: Pieces) -> tuple[Views, Views]:
        """The copies that fill `grids` from the shard's own scales, as `Scaling.stored`."""
        scales = shard.pieces[np.flatnonzero(shard.pieces.tensor < self._tensor_count)]
        scales.tensor[:] = self._weight_of_scale[scales.tensor]
        boxes = overlaps(grids, scales)
        # A rank may hold a scale twice, and one copy is enough.
        keys = np.column_stack([boxes.left, boxes.start, boxes.shape])
        _, distinct = np.unique(keys, axis=0, return_index=True)
        grid, scale, start, shape = boxes.select(distinct)

        filled_bins = np.bincount(grid, shape.prod(axis=1), len(grids))
        lacking = grids.tensor[filled_bins != grids.shape.prod(axis=1)]
        if len(lacking):
            name = self._source.names[int(lacking[0])]
            raise PydistError(f"a rank holds codes of {name} without their scales")
        src = scales.views(shard.dtypes).narrow(scale, start - scales.start[scale], shape)
        dst = grids.views(shard.dtypes).narrow(grid, start - grids.start[grid], shape)
        return src, dst

    def _shared_blocks(
        self, rank: int, own_groups: Ints, weights: Pieces, grids: Pieces
    ) -> _SharedBlocks:
        """The blocks that the rank's weights share with other boxes, and who tells whom of them.

        `own_groups` has the group of each weight. A rank hears from one member of each other group.
        """
        source = self._source
        sends = defaultdict[int, list[Ints]](list)
        receives = defaultdict[int, list[Ints]](list)
        columns = [np.empty((3, 0), np.int64)]
        for group in source.box_table.groups_near(weights, self._block - 1):
            grid, bins, blocks = self._blocks_shared_with(group, weights, grids)
            columns.append(np.stack([grid, bins, blocks]))

            other_ranks = source.members[group]
            for own_group in np.unique(own_groups[grid]).tolist():
                common_blocks = blocks[own_groups[grid] == own_group]
                # The members of a group know the same maxima, so they divide the listeners.
                own_ranks = source.members[own_group]
                position = own_ranks.index(rank)
                listeners = set(other_ranks[position :: len(own_ranks)]).difference(own_ranks)
                for peer in listeners:
                    sends[peer].append(common_blocks)
                if rank not in other_ranks:
                    receives[other_ranks[position % len(other_ranks)]].append(common_blocks)
        grid, bins, blocks = np.concatenate(columns, axis=1)
        return _SharedBlocks(grid, bins, blocks, sends, receives)

    def _blocks_shared_with(
        self, group: int, weights: Pieces, grids: Pieces
    ) -> tuple[Ints, Ints, Ints]:
        """The grid, bin and number of each block that a weight shares with a box of `group`."""
        others = self._source.groups[group].pieces().widened(weights.ndim)
        others = others[self._is_rescaled[others.tensor]]
        boxes = overlaps(grids, self._grids_of(others))

        # A replica of the same box has the same maxima, and so nothing to tell.
        starts_differ = weights.start[boxes.left] != others.start[boxes.right]
        shapes_differ = weights.shape[boxes.left] != others.shape[boxes.right]
        boxes = boxes.select((starts_differ | shapes_differ).any(axis=1))

        box, coordinates = elements_of(boxes.start, boxes.shape)
        grid = boxes.left[box]
        tensor = grids.tensor[grid]
        bin_in_grid = ((coordinates - grids.start[grid]) * grids.strides[grid]).sum(axis=1)
        block_in_tensor = (coordinates * packed_strides(self._blocks_per_dim[tensor])).sum(axis=1)
        return grid, grids.offset[grid] + bin_in_grid, self._first_block[tensor] + block_in_tensor

    def _blocks_to_measure(
        self,
        grids: Pieces,
        sharing: Ints,
        rows: tuple[Ints, Ints],
        piece: Ints,
        start: Ints,
        shape: Ints,
    ) -> Ints:
        """Boxes of blocks, as rows of grid, low corner and high corner.

        The grids in `sharing` share a block, and are measured whole. Any other is measured only in
        the blocks whose codes or scales are wanted of it: the boxes at `piece`, `start` and
        `shape`. `rows` has the rows in the shard of the weights, and those of their grids.
        """
        grid_ends = grids.start + grids.shape
        tables = [np.column_stack([sharing, grids.start[sharing], grid_ends[sharing]])]
        weight_rows, grid_rows = rows
        # A box of a weight counts elements, and a box of scales counts blocks already.
        for piece_rows, unit in ((weight_rows, self._block), (grid_rows, 1)):
            wanted = np.flatnonzero(np.isin(piece, np.delete(piece_rows, sharing)))
            grid = np.searchsorted(piece_rows, piece[wanted])
            low = start[wanted] // unit
            high = -(-(start + shape)[wanted] // unit)
            tables.append(np.column_stack([grid, low, high]))
        return _merge_filling_boxes(np.unique(np.concatenate(tables), axis=0))

    def _measured(
        self, shard: Shard, weights: Pieces, grids: Pieces, blocks: Ints
    ) -> tuple[Views, Views]:
        """The weights' elements within rows of `_blocks_to_measure`, as `Scaling.measured`."""
        grid = blocks[:, 0]
        low_block, high_block = np.hsplit(blocks[:, 1:], 2)
        start = np.maximum(low_block * self._block, weights.start[grid])
        end = np.minimum(high_block * self._block, (weights.start + weights.shape)[grid])
        shape = end - start
        views = weights.views(shard.dtypes).narrow(grid, start - weights.start[grid], shape)
        return views, self._places_in(grids[grid], start, shape)


def _groups_of_rows(shard: Shard, rows: Ints) -> Ints:
    """The group from which each of the shard's pieces at `rows` comes."""
    groups = np.array(list(shard.first_rows), np.int64)
    return groups[np.searchsorted(list(shard.first_rows.values()), rows, "right") - 1]


def _positions_in(blocks: Ints, by_peer: Mapping[int, list[Ints]]) -> dict[int, Ints]:
    """For each peer, the positions of its distinct blocks in the sorted array `blocks`."""
    return {
        peer: np.searchsorted(blocks, np.unique(np.concatenate(peer_blocks)))
        for peer, peer_blocks in by_peer.items()
    }


def _merge_filling_boxes(boxes: Ints) -> Ints:
    """Replace the boxes of a grid by their bounding box, if they are large enough to fill it.

    Whole rows of a tensor are read much faster than their halves. `boxes` has sorted rows of grid,
    low corner and high corner.
    """
    grids, firsts, grid_of_box = np.unique(boxes[:, 0], return_index=True, return_inverse=True)
    low, high = np.hsplit(boxes[:, 1:], 2)
    lowest = np.minimum.reduceat(low, firsts)
    highest = np.maximum.reduceat(high, firsts)
    volume = np.add.reduceat((high - low).prod(axis=1), firsts)
    is_filled = volume >= (highest - lowest).prod(axis=1)
    bounding_boxes = np.column_stack([grids, lowest, highest])
    return np.concatenate([bounding_boxes[is_filled], boxes[~is_filled[grid_of_box]]])
