"""One rank's share of a plan, and the proof that it writes its destination exactly once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pydist import _native
from pydist.core.dtypes import ITEMSIZES
from pydist.core.errors import PydistError
from pydist.core.geometry.series import Members
from pydist.core.geometry.views import Ints, Views
from pydist.core.layouts.groups import Shard
from pydist.core.planning.scaling import Scaling

ANY_TIME = -1


@dataclass(frozen=True, eq=False)
class Flow:
    """One end of some transfers, sorted by peer and step, and then as the other end sorts them."""

    peer: Ints
    step: Ints
    """When it travels: ANY_TIME, unless it is relayed before or after."""
    leg: Ints
    """Those with one number have the same boxes for each peer, and come and go on together."""
    views: Views
    """Boxes of this rank's local tensors, or series of them. The first dim counts tensors."""
    tensor: Ints
    """The logical tensor, or a series' first, by the source's numbers."""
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

    def __add__(self, other: Self) -> Self:
        def join(a: Any, b: Any) -> Any:
            if isinstance(a, Views):
                return Views.join([a, b])
            return None if a is None else np.concatenate([a, b])

        return type(self)(*map(join, vars(self).values(), vars(other).values()))

    @property
    def nbytes(self) -> Ints:
        return self.views.numel * ITEMSIZES[self.wire]

    @property
    def message_bytes(self) -> Ints:
        """What each would have as a message of its own, which a series cannot be."""
        return np.where(self.views.shape[:, 0] == 1, self.nbytes, 0)


@dataclass(frozen=True, eq=False)
class End:
    """What a rank does as a source, or as a destination."""

    shard: Shard
    used: NDArray[np.bool_]
    """Which local tensors the plan concerns."""


class Flows(NamedTuple):
    kept: tuple[Flow, Flow]
    """In the source, and in the destination."""
    sent: Flow
    """Its buffers are the source's, then any bins, and then the destination's, for relaying."""
    received: Flow
    members: tuple[Members, Members]
    """Of the series that are read, and of those that are written."""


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
    scaling: Scaling | None
    traffic_bytes: tuple[int, int, int]
    """Kept, sent and received, in the destination's dtypes."""
    relays: bool
    """Whether it sends anything that it has received."""
    make_flows: Callable[[], Flows]

    @cached_property
    def flows(self) -> Flows:
        """Every transfer, listed. Only a run needs them."""
        return self.make_flows()

    @cached_property
    def casts_between_ranks(self) -> bool:
        return any((x.origin != x.wire).any() for x in (self.flows.sent, self.flows.received))


def prove(rank: int, shard: Shard, *parts: Views) -> None:
    """Check that the views cover a destination exactly once."""
    writes = Views.join(parts)
    if fault := _native.first_fault(writes.as_bytes(), shard.nbytes.tolist()):
        index, at_bytes, twice = fault
        where = f"element {at_bytes // ITEMSIZES[shard.dtypes[index]]}"
        where += f" of {shard.locals[index].name} on rank {rank}"
        if twice:
            raise PydistError(f"the destination's pieces overlap: {where} is written twice")
        raise PydistError(
            f"the destination has a gap: {where} is never written; "
            "cover it with a piece, or with Piece.padding"
        )
