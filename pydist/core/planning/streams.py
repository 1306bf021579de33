"""All that one rank sends another in one step, laid end to end in an order that both ends know."""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pydist.core.geometry.views import Ints, indices_by_key
from pydist.core.planning.rank_work import ANY_TIME, Flow, RankWork
from pydist.core.planning.tables import OWN_MESSAGE_BYTES
from pydist.core.planning.transforms import CAST, Transform

ALIGN_BYTES = 16
"""The size of the largest element. A cut at a multiple of this never splits an element."""


class Streams(NamedTuple):
    """The streams that a rank sends, or those that it receives."""

    flow: Flow
    """The transfers, stream after stream."""
    stream: Ints
    """For each transfer, the number of its stream."""
    begin_bytes: Ints
    """For each transfer, where it begins in its stream."""
    link: Ints
    """For each stream, the position of its peer in `peers`."""
    step: Ints
    """For each stream, its step or ANY_TIME."""
    sizes_bytes: Ints
    """For each stream, its length."""
    peers: list[int]
    """For each link, the rank at its other end, in ascending order."""

    @property
    def relaying(self) -> set[int]:
        """The peers with which something must travel at a set time."""
        timed_links = self.link[self.step != ANY_TIME]
        return {self.peers[link] for link in timed_links.tolist()}


def streams_of(work: RankWork, transform: Transform = CAST) -> tuple[Streams, Streams]:
    """A rank's outbound streams and its inbound ones."""
    return _lay_out(work.flows.sent, transform), _lay_out(work.flows.received, transform)


def _lay_out(flow: Flow, transform: Transform) -> Streams:
    """Make a stream of the transfers of each peer and step."""
    flow = replace(flow, wire=transform.wire_dtypes(flow.origin, flow.wire))

    # Small transfers count as equal and go first, so that they share messages. The largest go last.
    size_key = np.maximum(flow.message_bytes, OWN_MESSAGE_BYTES - 1)
    flow = flow[np.lexsort((size_key, flow.step, flow.peer))]

    step_count = flow.step.max(initial=0) + 2  # From ANY_TIME to the last step.
    stream_key = flow.peer * step_count + flow.step
    _, first_transfer, stream = np.unique(stream_key, return_index=True, return_inverse=True)
    peers, link = np.unique(flow.peer[first_transfer], return_inverse=True)

    aligned_bytes = -(-flow.nbytes // ALIGN_BYTES) * ALIGN_BYTES
    begin_bytes = np.cumsum(aligned_bytes) - aligned_bytes
    begin_bytes -= begin_bytes[first_transfer][stream]
    return Streams(
        flow=flow,
        stream=stream,
        begin_bytes=begin_bytes,
        link=link,
        step=flow.step[first_transfer],
        sizes_bytes=np.add.reduceat(aligned_bytes, first_transfer),
        peers=peers.tolist(),
    )


def without_peers(streams: Streams, peers: Collection[int]) -> Streams:
    """The streams of all links but those to `peers`."""
    if not peers:
        return streams
    is_kept = ~np.isin(streams.flow.peer, list(peers))
    # The flow has its wire dtypes already, and a cast leaves them as they are.
    return _lay_out(streams.flow[is_kept], CAST)


def link_hashes(streams: Streams) -> dict[int, str]:
    """For each peer, a hash of the boxes in its streams, in their order and with their dtypes."""
    flow = streams.flow
    rows = np.column_stack(
        [flow.tensor, flow.wire, flow.step, streams.begin_bytes, flow.start, flow.views.shape]
    )
    return {
        peer: hashlib.sha256(rows[transfers].astype("<i8").tobytes()).hexdigest()[:16]
        for peer, transfers in indices_by_key(flow.peer)
    }


def link_number(pair: tuple[int, int], digest: str) -> int:
    """A 64-bit number for a pair of ranks and their link's hash. Ends that agree get the same."""
    hashed = hashlib.sha256(f"{pair} {digest}".encode()).digest()
    return int.from_bytes(hashed[:8], "little")
