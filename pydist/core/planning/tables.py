"""The tables that go into the native planner and come out of it, with their columns named.

Going in, tensors that move alike form a *batch*, which is planned once. A batch has one *want* for
each destination kind that its tensors are needed as, so usually one for each destination layout.

Coming out, one rank's share is a table of boxes and a table of hops. Each box belongs to a leg, and
stands for the same box in a range of a want's tensors. `Legs.transfers` expands them.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pydist.core.dtypes import ITEMSIZES
from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import Pieces
from pydist.core.geometry.views import Ints, repeat_with_index
from pydist.core.layouts.index import LayoutIndex
from pydist.core.limits import MAX_TRANSFERS
from pydist.core.planning.pairing import UNMOVED

SOURCE, DESTINATION = 0, 1
"""The two sides of a plan. They index every pair that has one item for each side."""
OWN_MESSAGE_BYTES = 256 << 10
"""A transfer this large is worth a message of its own, which can then skip the staging."""

NativeLayout: TypeAlias = tuple[list[list[int]], Ints]
"""A layout as the native planner takes it: the ranks of each group, and its box table's rows."""
_Needs: TypeAlias = dict[tuple[int, int], list[tuple[int, int]]]
"""For each (source tensor, destination dtype), every (destination kind, tensor) that it feeds."""


class PairedLayout(NamedTuple):
    """A layout in a plan, and the source tensor behind each of its tensors."""

    layout: LayoutIndex
    source_ids: Ints
    """The source's number for each of the layout's tensors, or UNMOVED."""


class Wants(NamedTuple):
    """The columns of the table of wants."""

    batch: Ints
    src_kind: Ints
    dst_kind: Ints
    dtype: Ints
    """The dtype code that the tensors have in the destination."""
    tensor_count: Ints

    def native_rows(self) -> Ints:
        """The table as the native planner takes it, with an element's size for its dtype."""
        columns = self.batch, self.src_kind, self.dst_kind, ITEMSIZES[self.dtype], self.tensor_count
        return np.ascontiguousarray(np.column_stack(columns))


class TensorBatches(NamedTuple):
    """A plan's tensors, sorted into batches that move alike."""

    destinations: NativeLayout
    """All destination layouts as one, with their kinds and groups numbered through."""
    wants: Wants
    tensors: Ints
    """The tensors of each want in turn. A row has one's number in SOURCE and in DESTINATION."""
    first_tensor: Ints
    """For each want, the row at which it begins in `tensors`."""


def _join_destinations(
    destinations: Sequence[PairedLayout], ndim: int
) -> tuple[NativeLayout, _Needs]:
    """Join the destinations' box tables into one, and list what they need of each source tensor."""
    group_ranks: list[list[int]] = []
    tables: list[Ints] = []
    needs: _Needs = {}
    first_kind = 0
    for layout, source_ids in destinations:
        table = layout.box_table.widened(ndim)
        table.kind[:] += first_kind
        table.group[:] += len(group_ranks)
        tables.append(table.rows)

        moved = np.flatnonzero((source_ids != UNMOVED) & (table.kinds > 0))
        columns = source_ids[moved], layout.dtypes[moved], table.kinds[moved] + first_kind, moved
        for source, dtype, kind, tensor in np.stack(columns, axis=1).tolist():
            needs.setdefault((source, dtype), []).append((kind, tensor))

        group_ranks += layout.members
        first_kind += table.kinds.max() + 1
    return (group_ranks, np.concatenate(tables)), needs


def batches_of(
    src_kinds: Ints, src_dtypes: Ints, destinations: Sequence[PairedLayout], ndim: int
) -> TensorBatches:
    """Sort the moved tensors into batches: those that have the same dtypes and kinds everywhere."""
    joined, needs = _join_destinations(destinations, ndim)

    # For each batch, a row for each tensor: its number in the source, then in each destination.
    batches: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
    kind_of = src_kinds.tolist()
    dtype_of = src_dtypes.tolist()
    for (source, dst_dtype), needers in needs.items():
        needed_kinds, dst_tensors = zip(*needers, strict=True)
        key = dtype_of[source], dst_dtype, kind_of[source], *needed_kinds
        batches.setdefault(key, []).append((source, *dst_tensors))

    want_rows = []
    tensors = [np.empty((0, 2), np.int64)]
    for batch, (key, rows) in enumerate(batches.items()):
        _, dst_dtype, src_kind, *dst_kinds = key
        numbers = np.array(rows, np.int64)
        for column, dst_kind in enumerate(dst_kinds, start=1):
            want_rows.append((batch, src_kind, dst_kind, dst_dtype, len(numbers)))
            tensors.append(numbers[:, [0, column]])
    wants = Wants(*np.array(want_rows, np.int64).reshape(-1, len(Wants._fields)).T)
    first_tensor = np.cumsum(wants.tensor_count) - wants.tensor_count
    return TensorBatches(joined, wants, np.concatenate(tensors), first_tensor)


class Hops(NamedTuple):
    """The columns of the native planner's table of hops. A hop takes a leg to a rank."""

    leg: Ints
    src: Ints
    """The rank that sends the leg. It equals `dst` where a rank keeps the leg."""
    dst: Ints
    step: Ints
    """When the hop travels, or ANY_TIME."""
    is_relayed: Ints
    """1 where the sender passes on what it has received, and so reads its destination tensors."""
    nbytes: Ints


class LegBoxes(NamedTuple):
    """The columns of the native planner's table of boxes, which is sorted by leg."""

    leg: Ints
    want: Ints
    nth_piece: Ints
    """Which of this rank's pieces of the tensor holds the box, with a column for each side."""
    first_tensor: Ints
    """The box is in `tensor_count` of the want's tensors, from this one on."""
    tensor_count: Ints
    start: Ints
    shape: Ints

    @staticmethod
    def of(rows: Ints) -> "LegBoxes":
        start, shape = np.hsplit(rows[:, 6:], 2)
        return LegBoxes(
            leg=rows[:, 0],
            want=rows[:, 1],
            nth_piece=rows[:, 2:4],
            first_tensor=rows[:, 4],
            tensor_count=rows[:, 5],
            start=start,
            shape=shape,
        )


class MemberLists(NamedTuple):
    """The tensors that series cross. Series of one want and one piece share a list of them."""

    piece: Ints
    """For each member, the row of its piece in this rank's shard."""
    tensor: Ints
    """For each member, its logical tensor, by the source's numbers."""
    list_starts: Ints
    """Where each list begins."""


class Transfers(NamedTuple):
    """Some transfers of one rank, seen from one side. A series goes by its first tensor."""

    hop: Ints
    piece: Ints
    """The row, in this rank's shard, of the piece that each transfer lies in."""
    tensor: Ints
    """The logical tensor, by the source's numbers."""
    dtype: Ints
    """The dtype in which the destination holds each transfer."""
    start: Ints
    shape: Ints
    tensor_count: Ints
    """How many tensors each transfer crosses. It is a series if that is more than one."""
    first_member: Ints
    """For a series, where it begins in `members`."""
    members: MemberLists


class _PieceFinder:
    """Finds the rows of a shard's pieces, from a tensor and a position among its pieces."""

    def __init__(self, pieces: Pieces, side: int) -> None:
        self.pieces = pieces
        self._side = side
        self._by_tensor = pieces.tensor.argsort(kind="stable")

    def rows(self, tensor_pairs: Ints, nth_piece: Ints) -> Ints:
        """The row of the n-th piece of each tensor. A pair is a row of `TensorBatches.tensors`."""
        tensors = tensor_pairs[:, self._side]
        first_piece = np.searchsorted(self.pieces.tensor[self._by_tensor], tensors)
        rows: Ints = self._by_tensor[first_piece + nth_piece]
        assert (self.pieces.tensor[rows] == tensors).all(), "a box has another's piece"
        return rows


class Legs:
    """One rank's legs and hops. `keeps`, `sends` and `receives` are masks over the hops."""

    def __init__(self, rank: int, batches: TensorBatches, box_rows: Ints, hop_rows: Ints) -> None:
        self._rank = rank
        self._batches = batches

        self.hops = Hops(*hop_rows.T)
        self.keeps = np.asarray(self.hops.src == self.hops.dst)
        self.sends = np.asarray((self.hops.src == rank) & ~self.keeps)
        self.receives = np.asarray((self.hops.dst == rank) & ~self.keeps)
        self.relays = bool(self.hops.is_relayed[self.sends].any())

        self._boxes = boxes = LegBoxes.of(box_rows)
        leg_count = boxes.leg.max(initial=-1) + 1
        self._leg_bounds = np.searchsorted(boxes.leg, np.arange(leg_count + 1))
        """Leg n has the boxes from bound n up to bound n + 1."""
        box_bytes = boxes.shape.prod(axis=1) * ITEMSIZES[batches.wants.dtype[boxes.want]]
        self._is_large = box_bytes >= OWN_MESSAGE_BYTES

    @property
    def traffic_bytes(self) -> tuple[int, int, int]:
        """The bytes that the rank keeps, sends and receives."""
        return self._bytes_of(self.keeps), self._bytes_of(self.sends), self._bytes_of(self.receives)

    def _bytes_of(self, is_chosen: NDArray[np.bool_]) -> int:
        # Python adds them up, since the total may not fit 64 bits.
        return int(sum(self.hops.nbytes[is_chosen].tolist()))

    def check_size(self) -> None:
        """Refuse a share with too many transfers, before any memory is spent on listing them."""
        per_box = np.where(self._is_large, self._boxes.tensor_count, 1)
        before_box = np.append(0, np.cumsum(per_box))
        per_leg = np.diff(before_box[self._leg_bounds])
        count = per_leg[self.hops.leg].sum()
        if count > MAX_TRANSFERS:
            raise PydistError(
                f"rank {self._rank} would make {count} distinct transfers, over the limit of 2^25; "
                "give plan_reshard nodes=, so that receivers relay, or move a part with only="
            )

    def transfers(self, hops: Ints, side: int, pieces: Pieces, *, apart: bool = False) -> Transfers:
        """The transfers of some hops, located in `pieces`, which this rank holds on `side`.

        A box that is worth a message of its own becomes one transfer for each of its tensors. A
        smaller one stays a series, unless `apart` is set.
        """
        batches, boxes = self._batches, self._boxes

        # One row for each box of each hop.
        legs = self.hops.leg[hops]
        first_box = self._leg_bounds[legs]
        hop, nth_box = repeat_with_index(self._leg_bounds[legs + 1] - first_box)
        box = first_box[hop] + nth_box
        is_apart = self._is_large[box] | apart

        # One row for each transfer.
        parent, nth_tensor = repeat_with_index(np.where(is_apart, boxes.tensor_count[box], 1))
        box = box[parent]
        want = boxes.want[box]
        nth_piece = boxes.nth_piece[box, side]
        first_tensor = boxes.first_tensor[box] + nth_tensor
        tensor_count = np.where(is_apart[parent], 1, boxes.tensor_count[box])
        start = boxes.start[box]
        shape = boxes.shape[box]

        finder = _PieceFinder(pieces, side)
        tensor_pairs = batches.tensors[batches.first_tensor[want] + first_tensor]
        piece = finder.rows(tensor_pairs, nth_piece)
        corner = start - pieces.start[piece]
        is_inside = (corner >= 0) & (corner + shape <= pieces.shape[piece])
        assert is_inside.all(), "a box is outside its piece"

        is_series = tensor_count > 1
        members, list_start = self._members(finder, want[is_series], nth_piece[is_series])
        first_member = first_tensor.copy()
        first_member[is_series] += list_start
        return Transfers(
            hop=hops[hop[parent]],
            piece=piece,
            tensor=tensor_pairs[:, SOURCE],
            dtype=batches.wants.dtype[want],
            start=start,
            shape=shape,
            tensor_count=tensor_count,
            first_member=first_member,
            members=members,
        )

    def _members(
        self, finder: _PieceFinder, want: Ints, nth_piece: Ints
    ) -> tuple[MemberLists, Ints]:
        """List all tensors of each distinct (want, piece). Also gives each series' list's start."""
        batches = self._batches
        radix = max(len(finder.pieces), 1)
        keys, list_of_series = np.unique(want * radix + nth_piece, return_inverse=True)
        list_want, list_piece = np.divmod(keys, radix)
        lengths = batches.wants.tensor_count[list_want]
        list_starts = lengths.cumsum() - lengths

        list_of_member, nth_tensor = repeat_with_index(lengths)
        tensor_pairs = batches.tensors[batches.first_tensor[list_want][list_of_member] + nth_tensor]
        piece = finder.rows(tensor_pairs, list_piece[list_of_member])
        members = MemberLists(piece, tensor_pairs[:, SOURCE], list_starts)
        return members, list_starts[list_of_series]
