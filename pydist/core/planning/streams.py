"""All that one rank sends another in one step, laid end to end in an order that both ends know."""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pydist.core.geometry.views import Ints, groups
from pydist.core.planning.rank_work import ANY_TIME, Flow, RankWork
from pydist.core.planning.tables import OWN_MESSAGE_BYTES
from pydist.core.planning.transforms import CAST, Transform

ALIGN_BYTES = 16
"""The largest element. A cut at a multiple of this never splits one."""


class Streams(NamedTuple):
    """Those of one direction."""

    flow: Flow
    stream: Ints
    """By transfer."""
    begin_bytes: Ints
    """Of each transfer, in its stream."""
    link: Ints
    """By stream, the position of its peer in `peers`."""
    step: Ints
    sizes_bytes: Ints
    peers: list[int]

    @property
    def relaying(self) -> set[int]:
        """The peers with which something must travel at a set time."""
        return {self.peers[link] for link in self.link[self.step != ANY_TIME].tolist()}


def streams_of(work: RankWork, transform: Transform = CAST) -> tuple[Streams, Streams]:
    """Outbound, then inbound."""
    return _lay_out(work.flows.sent, transform), _lay_out(work.flows.received, transform)


def _lay_out(flow: Flow, transform: Transform) -> Streams:
    """Small transfers go first, so that they share messages, and the largest last."""
    flow = replace(flow, wire=transform.wire_dtypes(flow.origin, flow.wire))
    size = np.maximum(flow.message_bytes, OWN_MESSAGE_BYTES - 1)
    flow = flow[np.lexsort((size, flow.step, flow.peer))]
    keys = flow.peer * (flow.step.max(initial=0) + 2) + flow.step
    _, firsts, stream = np.unique(keys, return_index=True, return_inverse=True)
    peers, link = np.unique(flow.peer[firsts], return_inverse=True)
    sizes = -(-flow.nbytes // ALIGN_BYTES) * ALIGN_BYTES
    begin, totals = np.cumsum(sizes) - sizes, np.add.reduceat(sizes, firsts)
    begin -= begin[firsts][stream]
    return Streams(flow, stream, begin, link, flow.step[firsts], totals, peers.tolist())


def without(streams: Streams, peers: Collection[int]) -> Streams:
    if not peers:
        return streams
    return _lay_out(streams.flow[~np.isin(streams.flow.peer, list(peers))], CAST)


def link_hashes(streams: Streams) -> dict[int, str]:
    """For each peer, a hash of the boxes in its streams, in their order and with their dtypes."""
    flow = streams.flow
    rows = np.column_stack(
        [flow.tensor, flow.wire, flow.step, streams.begin_bytes, flow.start, flow.views.shape]
    )
    return {
        peer: hashlib.sha256(rows[index].astype("<i8").tobytes()).hexdigest()[:16]
        for peer, index in groups(flow.peer)
    }


def link_number(pair: tuple[int, int], digest: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{pair} {digest}".encode()).digest()[:8], "little")
