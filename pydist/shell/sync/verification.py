"""What `verify=True` compares: replicas before a run, and both ends of every transfer after it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from pydist.core.errors import PydistError
from pydist.core.geometry.views import Ints, groups
from pydist.core.layouts.index import LayoutIndex
from pydist.core.planning.rank_work import Flow, RankWork
from pydist.shell.group.channel import Channel
from pydist.tensors.copying.checksums import checksums
from pydist.tensors.copying.memory import Memory
from pydist.tensors.running.program import RunTensors


def source_checksums(
    work: RankWork, run: RunTensors, moved: NDArray[np.bool_]
) -> tuple[tuple[int, ...], ...]:
    """A row for each source piece that the plan reads: tensor, start, shape, then checksum."""
    shard = work.src.shard
    pieces = shard.pieces[moved[shard.pieces.tensor]]
    views = pieces.views(shard.dtypes)
    sums = checksums(views, run.src.memory, views.dtype, views.dtype)
    return tuple(
        map(tuple, np.column_stack([pieces.tensor, pieces.start, pieces.shape, sums]).tolist())
    )


def check_replicas(reports: Mapping[Sequence[Sequence[int]], int], src: LayoutIndex) -> None:
    """`reports` has the distinct results of `source_checksums`, and a rank that gave each."""
    seen: dict[tuple[int, ...], tuple[int, int]] = {}
    for rows, rank in reports.items():
        for *box, checksum in rows:
            expected, other = seen.setdefault(tuple(box), (checksum, rank))
            if expected != checksum:
                raise PydistError(
                    f"verify: {src.names[box[0]]} differs between rank {other} and "
                    f"rank {rank}, which the source layout calls replicas"
                )


def compare_ends(channel: Channel, work: RankWork, run: RunTensors, src: LayoutIndex) -> str | None:
    """Send each receiver the checksums of what it was sent. Describes the first mismatch here."""

    def sums(flow: Flow, memory: Memory) -> Ints:
        return checksums(flow.views, memory, flow.origin, flow.wire)

    sent = torch.from_numpy(sums(work.src.moved, run.src.memory))
    arrivals = {
        peer: torch.empty(len(index), dtype=torch.int64, device="cpu")
        for peer, index in groups(work.dst.moved.peer)
    }
    channel.swap(
        [(peer, sent[index]) for peer, index in groups(work.src.moved.peer)], arrivals.items()
    )
    moved = np.concatenate([np.empty(0, np.int64), *(each.numpy() for each in arrivals.values())])
    kept = sums(work.src.kept, run.src.memory)
    for flow, expected in ((work.dst.kept, kept), (work.dst.moved, moved)):
        for index in np.flatnonzero(sums(flow, run.dst.memory) != expected):
            local = work.dst.shard.locals[flow.views.buffer[index]].name
            return (
                f"verify: {local} on rank {work.rank} differs from "
                f"{src.names[flow.tensor[index]]} on rank {flow.peer[index]}"
            )
    return None
