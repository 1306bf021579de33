"""One rank's share of a plan, and the proof that it writes its destination exactly once."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pydist import _native
from pydist.core.buffers.intervals import Ints
from pydist.core.dtypes import ITEMSIZES
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Views
from pydist.core.layouts.groups import Shard


@dataclass(frozen=True, eq=False)
class Flow:
    """One end of some transfers, sorted by peer and then as the other end sorts them."""

    peer: Ints
    views: Views
    """Boxes of this rank's local tensors."""
    wire: Ints
    """The dtype in which each travels: the destination's."""
    tensor: Ints
    """The logical tensor, by the source's numbers."""

    def __getitem__(self, index: Ints | NDArray[np.bool_]) -> Self:
        return type(self)(self.peer[index], self.views[index], self.wire[index], self.tensor[index])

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
class Work:
    rank: int
    src: End
    dst: End
    padding: Views
    is_full: bool
    """Whether the plan covers the whole model."""


def prove(work: Work, untouched: Views) -> None:
    """Check the copies that will run. `untouched` is what `only` leaves as it is."""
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
