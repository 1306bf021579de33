"""One rank's share of a plan, and the proof that it writes its destination exactly once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pydist import _native
from pydist.core.dtypes import ITEMSIZES
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Ints, Views
from pydist.core.layouts.groups import Shard
from pydist.core.planning.scaling import Scaling


@dataclass(frozen=True, eq=False)
class Flow:
    """One end of some transfers, sorted by peer and then as the other end sorts them."""

    peer: Ints
    views: Views
    """Boxes of this rank's local tensors."""
    tensor: Ints
    """The logical tensor, by the source's numbers."""
    start: Ints
    """The corner of each box in that tensor."""
    origin: Ints
    """The dtype that each has at its source."""
    wire: Ints
    """The dtype in which each travels: the destination's, unless a transform says otherwise."""
    places: Views | None = None
    """At the source of a plan that quantises or dequantises: each box's place, as in `Scaling`."""

    def __getitem__(self, index: Ints | NDArray[np.bool_]) -> Self:
        columns: list[Any] = [x if x is None else x[index] for x in vars(self).values()]
        return type(self)(*columns)

    @property
    def nbytes(self) -> Ints:
        return self.views.numel * ITEMSIZES[self.wire]


@dataclass(frozen=True, eq=False)
class End:
    """What a rank does as a source, or as a destination."""

    shard: Shard
    used: NDArray[np.bool_]
    """Which local tensors the plan concerns."""
    kept: Flow
    moved: Flow


@dataclass(frozen=True, eq=False)
class RankWork:
    rank: int
    src: End
    dst: End
    padding: Views
    is_full: bool
    """Whether the plan covers the whole model."""
    within_megatron: bool
    """Whether both ends are Megatron's, and so may share a convention that no file has."""
    scaling: Scaling | None = None

    @cached_property
    def traffic_bytes(self) -> tuple[int, int, int]:
        """Kept, sent and received, in the destination's dtypes."""
        flows = (self.dst.kept, self.src.moved, self.dst.moved)
        kept, sent, received = (int(flow.nbytes.sum()) for flow in flows)
        return kept, sent, received

    @cached_property
    def casts_between_ranks(self) -> bool:
        return any((flow.origin != flow.wire).any() for flow in (self.src.moved, self.dst.moved))


def prove(work: RankWork, untouched: Views) -> None:
    """Check the copies that will run. `untouched` is what `only` or a loader leaves as it is."""
    dst = work.dst
    writes = Views.join([dst.kept.views, dst.moved.views, work.padding, untouched])
    if fault := _native.first_fault(writes.as_bytes(), dst.shard.nbytes.tolist()):
        index, at_bytes, twice = fault
        where = f"element {at_bytes // ITEMSIZES[dst.shard.dtypes[index]]}"
        where += f" of {dst.shard.locals[index].name} on rank {work.rank}"
        if twice:
            raise PydistError(f"the destination's pieces overlap: {where} is written twice")
        raise PydistError(
            f"the destination has a gap: {where} is never written; "
            "cover it with a piece, or with Piece.padding"
        )
