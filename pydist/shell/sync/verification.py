"""What `verify=True` compares: replicas before a run, and both ends of every transfer after it."""

from typing import NamedTuple

import numpy as np
import torch

from pydist.core.geometry.views import Ints, groups
from pydist.core.job.ballot import Ballot
from pydist.core.layouts.index import LayoutIndex
from pydist.core.models.block_fp8 import SCALE
from pydist.core.planning.rank_work import Flow
from pydist.core.planning.replicas import Replicas
from pydist.shell.group.channel import Channel
from pydist.tensors.copying.checksums import checksums
from pydist.tensors.copying.memory import Memory
from pydist.tensors.copying.scratch import Scratch
from pydist.tensors.running.run_tensors import RunTensors
from pydist.tensors.running.scales import Scales


class Mismatch(NamedTuple):
    sender: int
    receiver: int
    text: str


def vote_on_replicas(
    ballot: Ballot,
    replicas: Replicas,
    memory: Memory,
    scratch: Scratch,
    most_numel: int | None = None,
) -> None:
    views = replicas.views
    sums = checksums(views, memory, views.dtype, views.dtype, scratch, most_numel)
    ballot.vote("replicas", np.column_stack([replicas.boxes, sums]).tolist())


def unequal_replicas(ballot: Ballot, src: LayoutIndex) -> dict[str, tuple[int, int]]:
    """The tensors whose copies differ, each with two ranks that show it."""
    seen: dict[tuple[int, ...], tuple[int, int]] = {}
    found: dict[str, tuple[int, int]] = {}
    for rank, rows in ballot.tally("replicas", list[list[int]]).items():
        for *box, checksum in rows:
            expected, other = seen.setdefault(tuple(box), (checksum, rank))
            if expected != checksum:
                found.setdefault(src.names[box[0]], (other, rank))
    return found


def compare_ends(
    channel: Channel, run: RunTensors, src: LayoutIndex, scratch: Scratch, scales: Scales | None
) -> list[Mismatch]:
    """Send each receiver the checksums of what it was sent. Gives one mismatch for each sender."""
    work, names = run.work, [*src.names, *(name + SCALE for name in src.names if scales)]
    flows = work.flows

    def sums(flow: Flow, memory: Memory) -> Ints:
        if scales and flow.places is not None:
            return scales.checksums(flow, run)
        return checksums(flow.views, memory, flow.origin, flow.wire, scratch)

    sent = torch.from_numpy(sums(flows.sent, run.source))
    arrivals = {
        peer: torch.empty(len(index), dtype=torch.int64, device="cpu")
        for peer, index in groups(flows.received.peer)
    }
    channel.swap([(peer, sent[index]) for peer, index in groups(flows.sent.peer)], arrivals.items())
    moved = np.concatenate([np.empty(0, np.int64), *(each.numpy() for each in arrivals.values())])
    kept = sums(flows.kept[0], run.src.memory)
    found: dict[int, Mismatch] = {}
    for flow, expected in ((flows.kept[1], kept), (flows.received, moved)):
        for index in np.flatnonzero(sums(flow, run.dst.memory) != expected):
            local, peer = (
                work.dst.shard.locals[flow.views.buffer[index]].name,
                int(flow.peer[index]),
            )
            origin = f"{names[flow.tensor[index]]} on rank {peer}"
            text = f"{local} on rank {work.rank} differs from {origin}"
            found.setdefault(peer, Mismatch(peer, work.rank, text))
    return list(found.values())
