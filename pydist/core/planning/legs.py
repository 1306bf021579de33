"""One rank's part as the native planner gives it, and the transfers that this stands for.

A *leg* is some boxes, each of one or more tensors of a batch. A *hop* takes a leg to a rank.
"""

from typing import NamedTuple

import numpy as np

from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import Pieces
from pydist.core.geometry.views import Ints, counting
from pydist.core.limits import MAX_TRANSFERS
from pydist.core.planning.batches import Batches

SOURCE, DESTINATION = 0, 1


class Hops(NamedTuple):
    leg: Ints
    src: Ints
    dst: Ints
    step: Ints
    is_relayed: Ints
    nbytes: Ints


class Transfers(NamedTuple):
    hop: Ints
    row: Ints
    """The piece of this rank's shard that each lies in."""
    tensor: Ints
    """By the source's numbers."""
    dtype: Ints
    """The destination's."""
    start: Ints
    shape: Ints


class Legs:
    def __init__(self, rank: int, batches: Batches, boxes: Ints, hops: Ints) -> None:
        self._rank, self._batches, self._boxes, self.hops = rank, batches, boxes, Hops(*hops.T)
        self._bounds = np.searchsorted(boxes[:, 0], np.arange(boxes[:, 0].max(initial=-1) + 2))
        self.keeps = np.asarray(self.hops.src == self.hops.dst)
        self.sends = np.asarray((self.hops.src == rank) & ~self.keeps)
        self.receives = np.asarray((self.hops.dst == rank) & ~self.keeps)

    @property
    def traffic_bytes(self) -> tuple[int, int, int]:
        """Kept, sent and received."""
        chosen = self.keeps, self.sends, self.receives
        kept, sent, received = (sum(self.hops.nbytes[each].tolist()) for each in chosen)
        return kept, sent, received

    def check_size(self) -> None:
        sizes = np.diff(np.append(0, np.cumsum(self._boxes[:, 5]))[self._bounds])
        if (count := sizes[self.hops.leg].sum()) > MAX_TRANSFERS:
            raise PydistError(
                f"rank {self._rank} would make {count} transfers, over the limit of 2^25; give "
                "plan_reshard nodes=, so that receivers relay, or move a part at a time with only="
            )

    def transfers(self, hops: Ints, side: int, pieces: Pieces) -> Transfers:
        """Those of some hops, within this rank's pieces on one side."""
        legs = self.hops.leg[hops]
        hop, nth = counting(self._bounds[legs + 1] - self._bounds[legs])
        boxes = self._boxes[self._bounds[legs][hop] + nth]
        box, nth = counting(boxes[:, 5])
        want = boxes[box, 1]
        tensors = self._batches.tensors[self._batches.firsts[want] + boxes[box, 4] + nth]
        order = np.argsort(pieces.tensor, kind="stable")
        row = order[np.searchsorted(pieces.tensor[order], tensors[:, side]) + boxes[box, 2 + side]]
        start, shape = np.hsplit(boxes[box, 6:], 2)
        low = start - pieces.start[row]
        assert ((low >= 0) & (low + shape <= pieces.shape[row])).all(), "a box is outside its piece"
        assert (pieces.tensor[row] == tensors[:, side]).all(), "a box is in another tensor's piece"
        dtype = self._batches.dtypes[want]
        return Transfers(hops[hop[box]], row, tensors[:, SOURCE], dtype, start, shape)
