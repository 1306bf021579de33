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
from pydist.core.geometry.views import Ints, SeriesMembers, Views
from pydist.core.layouts.groups import Shard
from pydist.core.planning.scaling import Scaling

ANY_TIME = -1
"""The step of a transfer that may take the whole run, since no relay waits for it."""


@dataclass(frozen=True, eq=False)
class Flow:
    """One end of some transfers, as columns with an item for each transfer.

    They are sorted by peer and step, and then in the order in which the other end has them.
    """

    peer: Ints
    """The rank at the other end."""
    step: Ints
    """When the transfer travels: ANY_TIME, unless it is relayed before or after."""
    leg: Ints
    """The transfers of one leg have the same boxes for each peer, and are relayed together."""
    views: Views
    """Boxes of this rank's local tensors, or series of them. The first dim counts tensors."""
    tensor: Ints
    """The logical tensor, or the first one of a series, by the source's numbers."""
    start: Ints
    """The corner of the box in that tensor."""
    origin: Ints
    """The dtype that the transfer has at its source."""
    wire: Ints
    """The dtype in which it travels: the destination's, unless a transform says otherwise."""
    places: Views | None = None
    """At the source of a plan that quantises or dequantises: each box's place, as in `Scaling`."""

    def __getitem__(self, index: Ints | NDArray[np.bool_]) -> Self:
        columns: list[Any] = [
            None if column is None else column[index] for column in vars(self).values()
        ]
        return type(self)(*columns)

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(_join_columns, vars(self).values(), vars(other).values()))

    @property
    def nbytes(self) -> Ints:
        """The size of each transfer as it travels."""
        return self.views.numel * ITEMSIZES[self.wire]

    @property
    def message_bytes(self) -> Ints:
        """The size of each transfer as a message of its own; 0 for a series, which is never one."""
        return np.where(self.views.shape[:, 0] == 1, self.nbytes, 0)


def _join_columns(first: Any, second: Any) -> Any:
    if first is None:
        return None
    if isinstance(first, Views):
        return Views.join([first, second])
    return np.concatenate([first, second])


class Flows(NamedTuple):
    """All of one rank's transfers."""

    kept: tuple[Flow, Flow]
    """The copies within the rank: where they read the source, and where they write."""
    sent: Flow
    """Its buffers are the source's, then any bins, and then the destination's, for relaying."""
    received: Flow
    members: tuple[SeriesMembers, SeriesMembers]
    """The members of the series that are read, and of those that are written."""


@dataclass(frozen=True, eq=False)
class LocalShard:
    """What a rank holds of a plan's source, or of its destination."""

    shard: Shard
    used: NDArray[np.bool_]
    """Which of the shard's local tensors the plan reads or writes."""


@dataclass(frozen=True, eq=False)
class RankWork:
    """Everything that one rank must do to carry out a plan."""

    rank: int
    src: LocalShard
    dst: LocalShard
    padding: Views
    """The parts of the destination that are written as zeros."""
    is_full: bool
    """Whether the plan covers the whole model."""
    within_megatron: bool
    """Whether both sides are Megatron's, and so may share a convention that no file has."""
    scaling: Scaling | None
    """The rank's part in quantising or dequantising, if the plan does either."""
    traffic_bytes: tuple[int, int, int]
    """The bytes kept, sent and received, in the destination's dtypes."""
    relays: bool
    """Whether the rank sends anything that it has received."""
    make_flows: Callable[[], Flows]

    @cached_property
    def flows(self) -> Flows:
        """Every transfer, listed. Only a run needs the list, so it is made on first use."""
        return self.make_flows()

    @cached_property
    def casts_between_ranks(self) -> bool:
        """Whether anything that the rank sends or receives changes its dtype on the way."""
        flows = self.flows
        return any((flow.origin != flow.wire).any() for flow in (flows.sent, flows.received))

    def local_tensors_read(self) -> set[str]:
        """The names of the source's local tensors from which the rank keeps or sends anything."""
        names = [local.name for local in self.src.shard.locals]
        if self.scaling is not None:
            return set(names)  # Any of them may be measured for a scale.
        flows = self.flows
        buffers = [flows.kept[0].views.buffer, flows.sent.views.buffer, flows.members[0].buffer]
        return {
            names[number] for number in np.unique(np.concatenate(buffers)) if number < len(names)
        }


def prove(rank: int, shard: Shard, *parts: Views) -> None:
    """Check that the views cover the local tensors of a destination shard exactly once."""
    writes = Views.join(parts)
    fault = _native.first_fault(writes.as_bytes(), shard.nbytes.tolist())
    if fault is None:
        return
    local, offset_bytes, is_written_twice = fault
    element = offset_bytes // ITEMSIZES[shard.dtypes[local]]
    where = f"element {element} of {shard.locals[local].name} on rank {rank}"
    if is_written_twice:
        raise PydistError(f"the destination's pieces overlap: {where} is written twice")
    raise PydistError(
        f"the destination has a gap: {where} is never written; "
        "cover it with a piece, or with Piece.padding"
    )
