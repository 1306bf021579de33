"""Compares both ends of every transfer after a run, by checksums.

The first pass has one checksum for each transfer. A transfer may be a series, which crosses many
tensors, so a second pass takes the wrong ones apart to name the very tensor.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from pydist.core.geometry.views import (
    Ints,
    buffers_spanned,
    indices_by_key,
    repeat_with_index,
    split_series,
)
from pydist.core.layouts.index import LayoutIndex
from pydist.core.models.block_fp8 import SCALE_SUFFIX
from pydist.core.planning.rank_work import Flow, RankWork
from pydist.reshard.codecs.codec import Encoder, RunTensors
from pydist.shell.collective import Collective


class Mismatch(NamedTuple):
    """A transfer whose two ends differ. For a local copy, the sender is the receiver."""

    sender: int
    receiver: int
    text: str


def compare_ends(
    call: Collective, run: RunTensors, src: LayoutIndex, encoder: Encoder
) -> list[Mismatch]:
    """Collective. Returns this rank's first wrong transfer from each sender."""
    rank = run.work.rank
    flows = run.work.flows
    sent = flows.kept[0] + flows.sent
    received = flows.kept[1] + flows.received
    wrong = _first_differences(call, run, encoder, sent, received)

    # Both ends list a link's transfers in the same order, so a position in the link names one.
    positions = {}
    for transfer in wrong:
        sender = int(received.peer[transfer])
        positions[sender] = int((received.peer[:transfer] == sender).sum())
    with call.all_or_raise() as ballot:
        if wrong:
            ballot.vote("wrong", (rank, positions))
    complaints = ballot.values("wrong", tuple[int, dict[int, int]])
    if not complaints:
        return []

    resent = [
        np.flatnonzero(sent.peer == receiver)[position_by_sender[rank]]
        for receiver, position_by_sender in complaints
        if rank in position_by_sender
    ]
    sent = split_members(sent[np.array(resent, np.int64)])
    received = split_members(received[np.array(wrong, np.int64)])

    # If the second pass finds nothing from a sender, the first member takes the blame.
    blamed = {}
    for transfer in reversed(range(len(received.peer))):
        blamed[int(received.peer[transfer])] = transfer
    for transfer in _first_differences(call, run, encoder, sent, received):
        blamed[int(received.peer[transfer])] = transfer
    return [_describe(run.work, src, received, transfer) for transfer in blamed.values()]


def _first_differences(
    call: Collective, run: RunTensors, encoder: Encoder, sent: Flow, received: Flow
) -> list[int]:
    """Swap checksums with the peers, and find each sender's first transfer that differs.

    What a rank keeps has the rank itself as its peer.
    """
    sent_sums = torch.from_numpy(encoder.checksums(sent, run.source))
    sends = {peer: sent_sums[transfers] for peer, transfers in indices_by_key(sent.peer)}
    transfers_from = dict(indices_by_key(received.peer))
    receives = {
        peer: torch.from_numpy(np.zeros_like(transfers))
        for peer, transfers in transfers_from.items()
        if peer != call.rank
    }
    expected = dict(receives)
    if call.rank in transfers_from:
        expected[call.rank] = sends.pop(call.rank)
    call.swap(sends.items(), receives.items())

    found = encoder.checksums(received, run.target)
    differences = []
    for peer, transfers in transfers_from.items():
        differing = transfers[found[transfers] != expected[peer].numpy()]
        if len(differing):
            differences.append(int(differing[0]))
    return differences


def split_members(flow: Flow) -> Flow:
    """The same flow, with a transfer for each member of each series."""
    if flow.places is None:
        (views,) = split_series(flow.views)
        places = None
    else:
        views, places = split_series(flow.views, flow.places)
    transfer_of_member, _ = repeat_with_index(buffers_spanned(flow.views))
    return replace(flow[transfer_of_member], views=views, places=places)


def ends_of(work: RankWork, received: Flow) -> tuple[Ints, Ints]:
    """For each received transfer, the number of its local tensor, and that of its logical one."""
    local = received.views.buffer.copy()
    logical = received.tensor.copy()
    # The members of series are numbered after the tensors.
    member = local - len(work.dst.shard.locals)
    is_member = member >= 0
    if is_member.any():
        members = work.flows.members[1]
        local[is_member] = members.buffer[member[is_member]]
        logical[is_member] = members.tensor[member[is_member]]
    return local, logical


def source_name_of(src: LayoutIndex, logical: int) -> str:
    """The name of a logical tensor. Scales that the sender made are numbered after its tensors."""
    name = src.names[logical % len(src.names)]
    return name + SCALE_SUFFIX if logical >= len(src.names) else name


def _describe(work: RankWork, src: LayoutIndex, received: Flow, transfer: int) -> Mismatch:
    """Name the tensors at the two ends of a received transfer."""
    local, logical = ends_of(work, received)
    local_name = work.dst.shard.locals[local[transfer]].name
    source_name = source_name_of(src, logical[transfer])
    sender = int(received.peer[transfer])
    text = f"{local_name} on rank {work.rank} differs from {source_name} on rank {sender}"
    return Mismatch(sender, work.rank, text)
