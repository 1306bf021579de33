"""One rank's part as the native planner gives it, and the transfers that this stands for.

A *leg* is some boxes, each of one or more tensors of a batch. A *hop* takes a leg to a rank.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydist.core.dtypes import ITEMSIZES
from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import Pieces
from pydist.core.geometry.views import Ints, counting
from pydist.core.layouts.index import LayoutIndex
from pydist.core.limits import MAX_TRANSFERS
from pydist.core.planning.pairing import UNMOVED


class Side(NamedTuple):
    layout: LayoutIndex
    ids: Ints
    """The source's number for each of the layout's tensors, or UNMOVED."""


class Batches(NamedTuple):
    """A batch has a *want* for each kind that its tensors are needed as."""

    box_table: tuple[list[list[int]], Ints]
    """Of all the destinations together: each group's ranks, and the rows."""
    wants: Ints
    """Batch, source kind, destination kind, itemsize, and number of tensors."""
    dtypes: Ints
    """By want."""
    firsts: Ints
    """Where each want begins in `tensors`."""
    tensors: Ints
    """Rows of a tensor's numbers in the source and in its destination."""


def batches_of(src_kinds: Ints, src_dtypes: Ints, sides: Sequence[Side], ndim: int) -> Batches:
    members, tables, count = list[list[int]](), list[Ints](), 0
    needs: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for layout, ids in sides:
        kinds, rows = layout.box_table.widened(ndim)
        rows[:, :2] += (count, len(members))
        moved = np.flatnonzero((ids != UNMOVED) & (kinds > 0))
        columns = (ids[moved], layout.dtypes[moved], kinds[moved] + count, moved)
        for source, dtype, kind, tensor in np.stack(columns, 1).tolist():
            needs.setdefault((source, dtype), []).append((kind, tensor))
        members, count = members + layout.members, count + kinds.max() + 1
        tables.append(rows)

    batches: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
    kind_of, dtype_of = src_kinds.tolist(), src_dtypes.tolist()
    for (source, dtype), its in needs.items():
        its_kinds, its_tensors = zip(*its, strict=True)
        key = dtype_of[source], dtype, kind_of[source], *its_kinds
        batches.setdefault(key, []).append((source, *its_tensors))
    wants, tensors = [], [np.empty((0, 2), np.int64)]
    for number, ((_, dtype, src_kind, *dst_kinds), listed) in enumerate(batches.items()):
        table = np.array(listed, np.int64)
        for column, kind in enumerate(dst_kinds, 1):
            wants.append((number, src_kind, kind, ITEMSIZES[dtype], len(table), dtype))
            tensors.append(table[:, [0, column]])
    table = np.array(wants, np.int64).reshape(-1, 6)
    return Batches(
        (members, np.concatenate(tables)),
        table[:, :5].copy(),
        table[:, 5],
        np.cumsum(table[:, 4]) - table[:, 4],
        np.concatenate(tensors),
    )


SOURCE, DESTINATION = 0, 1
OWN_MESSAGE_BYTES = 256 << 10
"""A transfer this large is worth a message of its own, which can then skip the staging."""


class Hops(NamedTuple):
    leg: Ints
    src: Ints
    dst: Ints
    step: Ints
    is_relayed: Ints
    nbytes: Ints


class Series(NamedTuple):
    """The members of some series, in order."""

    rows: Ints
    """Their pieces."""
    tensors: Ints
    firsts: Ints
    """Where each series begins."""


class Transfers(NamedTuple):
    """Where one is a series, `row` and `tensor` are those of its first tensor."""

    hop: Ints
    row: Ints
    """The piece of this rank's shard that each lies in."""
    tensor: Ints
    """By the source's numbers."""
    dtype: Ints
    """The destination's."""
    start: Ints
    shape: Ints
    tensors: Ints
    """How many each is of."""
    member: Ints
    """Where a series begins among `members`."""
    members: Series


class Legs:
    def __init__(self, rank: int, batches: Batches, boxes: Ints, hops: Ints) -> None:
        self._rank, self._batches, self._boxes, self.hops = rank, batches, boxes, Hops(*hops.T)
        self._bounds = np.searchsorted(boxes[:, 0], np.arange(boxes[:, 0].max(initial=-1) + 2))
        self.keeps = np.asarray(self.hops.src == self.hops.dst)
        self.sends = np.asarray((self.hops.src == rank) & ~self.keeps)
        self.receives = np.asarray((self.hops.dst == rank) & ~self.keeps)
        self.relays = bool(self.hops.is_relayed[self.sends].any())
        sizes = np.hsplit(boxes[:, 6:], 2)[1].prod(axis=1) * ITEMSIZES[batches.dtypes[boxes[:, 1]]]
        self._is_large = sizes >= OWN_MESSAGE_BYTES

    @property
    def traffic_bytes(self) -> tuple[int, int, int]:
        """Kept, sent and received."""
        chosen = self.keeps, self.sends, self.receives
        kept, sent, received = (sum(self.hops.nbytes[each].tolist()) for each in chosen)
        return kept, sent, received

    def check_size(self) -> None:
        counts = np.where(self._is_large, self._boxes[:, 5], 1)
        sizes = np.diff(np.append(0, np.cumsum(counts))[self._bounds])
        if (count := sizes[self.hops.leg].sum()) > MAX_TRANSFERS:
            raise PydistError(
                f"rank {self._rank} would make {count} distinct transfers, over the limit of 2^25; "
                "give plan_reshard nodes=, so that receivers relay, or move a part with only="
            )

    def transfers(self, hops: Ints, side: int, pieces: Pieces, *, apart: bool = False) -> Transfers:
        """Those of some hops, within this rank's pieces on one side.

        Unless they are wanted `apart`, only boxes that are worth a message each are.
        """
        batches, legs, order = (
            self._batches,
            self.hops.leg[hops],
            pieces.tensor.argsort(kind="stable"),
        )

        def rows_of(tensors: Ints, nth: Ints) -> Ints:
            rows: Ints = order[np.searchsorted(pieces.tensor[order], tensors[:, side]) + nth]
            assert (pieces.tensor[rows] == tensors[:, side]).all(), "a box has another's piece"
            return rows

        hop, nth = counting(self._bounds[legs + 1] - self._bounds[legs])
        index = self._bounds[legs][hop] + nth
        is_apart = self._is_large[index] | apart
        box, nth = counting(np.where(is_apart, self._boxes[index, 5], 1))
        boxes = self._boxes[index[box]]
        want, piece, first = boxes[:, 1], boxes[:, 2 + side], boxes[:, 4] + nth
        count, (start, shape) = np.where(is_apart[box], 1, boxes[:, 5]), np.hsplit(boxes[:, 6:], 2)
        row = rows_of(tensors := batches.tensors[batches.firsts[want] + first], piece)
        low = start - pieces.start[row]
        assert ((low >= 0) & (low + shape <= pieces.shape[row])).all(), "a box is outside its piece"

        keys, series = np.unique((want * len(pieces) + piece)[count > 1], return_inverse=True)
        its_want, its_piece = np.divmod(keys, max(len(pieces), 1))
        which, nth = counting(sizes := batches.wants[its_want, 4])
        listed, firsts = (
            batches.tensors[batches.firsts[its_want][which] + nth],
            sizes.cumsum() - sizes,
        )
        members = Series(rows_of(listed, its_piece[which]), listed[:, SOURCE], firsts)
        first[count > 1] += firsts[series]
        found = hops[hop[box]], row, tensors[:, SOURCE], batches.dtypes[want], start, shape
        return Transfers(*found, count, first, members)
