"""Which groups hold which boxes. Tensors that lie alike are one *kind*, and are listed once.

The table is built in three steps, none of which lists every piece of every rank:

1. List the groups' pieces as *drafts*, a batch at a time. Where many groups are chunks of one
   stack, as under FSDP, a draft is the piece before it is chunked, with the rule for chunking it.
2. Give tensors that have equal drafts one kind, and keep the drafts of only one of them.
3. Cut the drafts that are left into their chunks.

A draft is a row of: the logical tensor, or later its kind; where its holders begin in the list of
holders; the piece's start, shape and strides; and the four columns of `Slabs`.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import PADDING, UNCUT, ChunkedPieces, Pieces, Slabs, narrow_boxes
from pydist.core.geometry.views import Ints, cut_at_multiples, repeat_with_index
from pydist.core.layouts.groups import RankGroup
from pydist.core.limits import MAX_BOXES

_KEY = 0
"""The column of a draft that has its tensor or its kind."""
_SLAB_COLUMNS = len(Slabs._fields)
_NO_HOLDER = -1
_MOST_DRAFTS = 32 * MAX_BOXES
_BATCH_ROWS = 1 << 17
_FAR = 1 << 62
"""A coordinate beyond the end of any tensor."""


class BoxTable(NamedTuple):
    """The boxes of each kind of tensor, and the group that holds each box."""

    kinds: Ints
    """The kind of each logical tensor. Kind 0 has no boxes, and PADDING finds a last 0."""
    rows: Ints
    """A row for each box, with the columns `kind`, `group`, `start` and `shape`.

    They are sorted by kind, and then in the order that a tensor's pieces have in a rank's shard.
    """

    @property
    def ndim(self) -> int:
        return int(self.rows.shape[1]) // 2 - 1

    @property
    def kind(self) -> Ints:
        return self.rows[:, 0]

    @property
    def group(self) -> Ints:
        return self.rows[:, 1]

    @property
    def start(self) -> Ints:
        return self.rows[:, 2 : 2 + self.ndim]

    @property
    def shape(self) -> Ints:
        return self.rows[:, 2 + self.ndim :]

    def widened(self, ndim: int) -> "BoxTable":
        """The same boxes with leading dims of size one. The rows are always a copy."""
        zeros = np.zeros((len(self.rows), ndim - self.ndim), np.int64)
        columns = [self.rows[:, :2], zeros, self.start, zeros + 1, self.shape]
        return BoxTable(self.kinds, np.hstack(columns))

    def groups_near(self, pieces: Pieces, margin: Ints | int = 0) -> list[int]:
        """The groups that may hold something within `margin` elements of one of the pieces."""
        # For each kind, the box that bounds the pieces of all its tensors.
        piece_kinds = self.kinds[pieces.tensor]
        low = np.full((self.kinds.max() + 1, pieces.ndim), _FAR)
        high = np.full_like(low, -_FAR)
        np.minimum.at(low, piece_kinds, pieces.start - margin)
        np.maximum.at(high, piece_kinds, pieces.start + pieces.shape + margin)

        boxes = self.widened(pieces.ndim)
        is_near = (boxes.start < high[self.kind]) & (boxes.start + boxes.shape > low[self.kind])
        groups: list[int] = np.unique(self.group[is_near.all(axis=1)]).tolist()
        return groups


def check_piece_count(pieces: int, limit: int = MAX_BOXES) -> None:
    """Refuse a layout with too many pieces, before any memory is spent on listing them."""
    if pieces > limit:
        raise PydistError(f"the layout has over {limit} distinct pieces, which is the limit")


def box_table_of(groups: Sequence[RankGroup], tensor_count: int, ndim: int) -> BoxTable:
    """The box table of a layout's groups."""
    holders: list[int] = []
    batches = _draft_batches(groups, holders)
    kinds, drafts = _distinct_drafts(batches, tensor_count, width=2 + 3 * ndim + _SLAB_COLUMNS)

    slabs = Slabs(*drafts[:, -_SLAB_COLUMNS:].T)
    first_chunk = slabs.first // slabs.step
    last_chunk = (slabs.first + slabs.rows - 1) // slabs.step
    check_piece_count((last_chunk - first_chunk + 1).sum())
    draft, chunk, low, high = cut_at_multiples(slabs.first, slabs.rows, slabs.step)

    # A draft begins like a row of the table, with its first holder in place of the group.
    table = BoxTable(kinds, drafts[draft, : 2 + 2 * ndim])
    narrow_boxes(table.start, table.shape, slabs.dim[draft], low, high)
    table.group[:] = np.array(holders, np.int64)[table.group + chunk]
    order = np.lexsort((table.group, table.kind))
    is_held = table.group[order] != _NO_HOLDER
    return BoxTable(kinds, table.rows[order[is_held]])


def _unchunked_pieces(groups: Sequence[RankGroup]) -> Iterator[tuple[Pieces, Slabs, list[int]]]:
    """Lists of pieces, each with how it is chunked, and the group that holds each chunk."""
    holders_by_stack: dict[ChunkedPieces, list[int]] = {}
    for number, group in enumerate(groups):
        if group.chunk and group.chunk.stack.slabs:
            stack = group.chunk.stack
            if stack not in holders_by_stack:
                holders_by_stack[stack] = [_NO_HOLDER] * stack.parts
            holders_by_stack[stack][group.chunk.number] = number
        else:
            # Any other group counts as a stack with a single chunk.
            pieces = group.pieces()
            ones = np.ones(len(pieces), np.int64)
            yield pieces, Slabs(UNCUT * ones, np.zeros_like(ones), ones, ones), [number]
    for stack, holders in holders_by_stack.items():
        assert stack.slabs is not None
        yield stack.whole, stack.slabs, holders


def _draft_batches(groups: Sequence[RankGroup], holders: list[int]) -> Iterator[Ints]:
    """The drafts of all pieces but padding, in batches. It appends their holders to `holders`."""
    pending: list[Ints] = []
    pending_count = total_count = 0
    for pieces, slabs, chunk_holders in _unchunked_pieces(groups):
        total_count += len(pieces)
        check_piece_count(total_count, _MOST_DRAFTS)
        first_holder = np.full(len(pieces), len(holders))
        holders.extend(chunk_holders)

        geometry = pieces.rows[:, 3:]  # Start, shape and strides.
        drafts = np.column_stack([pieces.tensor, first_holder, geometry, *slabs])
        is_real = pieces.tensor != PADDING
        pending.append(drafts if is_real.all() else drafts[is_real])
        pending_count += len(pieces)
        if pending_count >= _BATCH_ROWS:
            yield np.concatenate(pending)
            pending = []
            pending_count = 0
    if pending:
        yield np.concatenate(pending)


def _kinds_in_batch(drafts: Ints, tensor_count: int) -> tuple[NDArray[np.int32], Ints]:
    """Each tensor's kind, as far as one batch can tell, and each kind's drafts in turn."""
    drafts = drafts.take(np.argsort(drafts[:, _KEY], kind="stable"), axis=0)
    tensor = drafts[:, _KEY].copy()
    drafts[:, _KEY] = 0  # So that alike tensors have equal bytes.
    first_rows = np.flatnonzero(np.diff(tensor, prepend=-1))

    # This runs for each tensor, so its drafts are compared as one string of bytes.
    row_bytes = drafts.shape[1] * drafts.itemsize
    bounds = np.append(first_rows, len(drafts)) * row_bytes
    data = drafts.reshape(-1).view(np.uint8).data
    strings = (data[begin:end].tobytes() for begin, end in pairwise(bounds.tolist()))
    known = {b"": 0}
    kinds = np.zeros(tensor_count + 1, np.int32)
    kinds[tensor[first_rows]] = [known.setdefault(string, len(known)) for string in strings]

    # The first tensor of each kind stands for it.
    _, samples = np.unique(kinds, return_index=True)
    is_sample = np.zeros(tensor_count + 1, bool)
    is_sample[samples] = True
    drafts[:, _KEY] = kinds[tensor]
    return kinds, drafts[is_sample[tensor]]


def _distinct_drafts(batches: Iterable[Ints], tensor_count: int, width: int) -> tuple[Ints, Ints]:
    """Each tensor's kind, and the drafts of each kind. Only one batch is ever held in full."""
    # Two tensors are of one kind if they are so in every batch.
    kinds = np.zeros(tensor_count + 1, np.int64)
    reduced_batches = []
    draft_count = 0
    for batch in batches:
        batch_kinds, drafts = _kinds_in_batch(batch, tensor_count)
        reduced_batches.append((batch_kinds, drafts))
        _, kinds = np.unique(kinds * (tensor_count + 1) + batch_kinds, return_inverse=True)
        draft_count += len(drafts)
        check_piece_count(draft_count)

    # Each kind gets the drafts that its first tensor has in each batch.
    _, samples = np.unique(kinds, return_index=True)
    tables = [np.empty((0, width), np.int64)]
    draft_count = 0
    for batch_kinds, drafts in reduced_batches:
        begins = np.searchsorted(drafts[:, _KEY], batch_kinds[samples], "left")
        ends = np.searchsorted(drafts[:, _KEY], batch_kinds[samples], "right")
        draft_count += int((ends - begins).sum())
        check_piece_count(draft_count)
        kind, nth = repeat_with_index(ends - begins)
        table = drafts[begins[kind] + nth]
        table[:, _KEY] = kind
        tables.append(table)
    return kinds, np.concatenate(tables)
