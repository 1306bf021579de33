"""What `verify=True` compares: replicas before a run, and both ends of every transfer after it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from pydist.copy.checksums import checksums
from pydist.copy.memory import Memory
from pydist.copy.scratch import Scratch
from pydist.core.geometry.series import buffers_spanned, one_by_one
from pydist.core.geometry.views import counting, groups
from pydist.core.job.ballot import Ballot
from pydist.core.layouts.index import LayoutIndex
from pydist.core.models.block_fp8 import SCALE
from pydist.core.planning.rank_work import Flow
from pydist.core.planning.replicas import Replicas
from pydist.reshard.codecs.codec import Encoding
from pydist.reshard.codecs.run_tensors import RunTensors
from pydist.shell.channel import Collective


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


def _differences(
    channel: Collective, run: RunTensors, encoding: Encoding, sent: Flow, received: Flow
) -> list[int]:
    """Each peer's first transfer that differs. What a rank keeps has itself as the peer."""
    ours = torch.from_numpy(encoding.checksums(sent, run.source))
    sends = {peer: ours[index] for peer, index in groups(sent.peer)}
    links = dict(groups(received.peer))
    theirs = {peer: torch.from_numpy(0 * index) for peer, index in links.items()}
    own = (
        {channel.rank: sends.pop(channel.rank)}
        if theirs.pop(channel.rank, None) is not None
        else {}
    )
    channel.swap(sends.items(), theirs.items())
    found, expected = encoding.checksums(received, run.target), theirs | own
    return [
        int(x) for peer, at in links.items() for x in at[found[at] != expected[peer].numpy()][:1]
    ]


def _taken_apart(flow: Flow) -> Flow:
    views, *places = one_by_one(flow.views, *([] if flow.places is None else [flow.places]))
    each = flow[counting(buffers_spanned(flow.views))[0]]
    return replace(each, views=views, places=places[0] if places else None)


def compare_ends(
    channel: Collective, run: RunTensors, src: LayoutIndex, encoding: Encoding
) -> list[Mismatch]:
    """Send each receiver the checksums of what it was sent. Gives one mismatch for each sender."""
    work, flows = run.work, run.work.flows
    sent, received = flows.kept[0] + flows.sent, flows.kept[1] + flows.received
    wrong = _differences(channel, run, encoding, sent, received)
    peers = received.peer[wrong].tolist()
    nths = [int((received.peer[:at] == peer).sum()) for at, peer in zip(wrong, peers, strict=True)]
    with channel.all_or_raise() as ballot:
        if wrong:
            ballot.vote("wrong", (work.rank, dict(zip(peers, nths, strict=True))))
    if not (asked := ballot.values("wrong", tuple[int, dict[int, int]])):
        return []

    # A second look at just those tells which member of a series it is.
    again = [np.flatnonzero(sent.peer == to)[x[work.rank]] for to, x in asked if work.rank in x]
    sent, received = (
        _taken_apart(a[np.array(b, np.int64)]) for a, b in ((sent, again), (received, wrong))
    )
    firsts = dict(zip(received.peer[::-1].tolist(), range(len(received.peer))[::-1], strict=True))
    firsts |= {
        int(received.peer[x]): x for x in _differences(channel, run, encoding, sent, received)
    }
    found, locals_, members = [], work.dst.shard.locals, flows.members[1]
    for peer, at in firsts.items():
        local, tensor = received.views.buffer[at], received.tensor[at]
        if (member := local - len(locals_)) >= 0:
            local, tensor = members.buffer[member], members.tensor[member]
        name = src.names[tensor % len(src.names)] + SCALE * int(tensor >= len(src.names))
        text = f"{locals_[local].name} on rank {work.rank} differs from {name} on rank {peer}"
        found.append(Mismatch(peer, work.rank, text))
    return found
