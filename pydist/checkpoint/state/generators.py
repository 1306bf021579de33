"""Gives each rank its random streams back, in the saved layout or in another."""

import hashlib
from collections.abc import Mapping
from typing import Any

from pydist.checkpoint.state.entries.generators import seeded_like, streams_in
from pydist.checkpoint.state.saved import Value
from pydist.core.job.random_streams import stream_sources
from pydist.shell.channel import Collective
from pydist.shell.packing import to_file

_Digests = dict[str, str]
"""Of one rank's streams, by their names."""


def _digests(streams: Mapping[str, Any]) -> _Digests:
    digests = {}
    for name, stream in streams.items():
        data, _ = to_file(stream, name)
        digests[name] = hashlib.sha256(data).hexdigest()[:16]
    return digests


def resumed_streams(
    channel: Collective, saved: Value, saved_size: int, live: Mapping[str, Any], *, is_same: bool
) -> dict[str, Any]:
    """Collective. The streams that this rank goes on with, by name.

    Args:
        channel: The load.
        saved: A generator's saved state.
        saved_size: The number of ranks that saved it.
        live: The streams that it has now.
        is_same: Whether the layout is the one that was saved.
    """
    if is_same:
        with channel.all_or_raise():
            return streams_in(saved.read(channel.rank))

    # The ranks divide the saved files among them, so that none reads them all.
    with channel.all_or_raise() as ballot:
        own_share = range(channel.rank, saved_size, channel.size)
        read = {rank: _digests(streams_in(saved.read(rank))) for rank in own_share}
        ballot.vote("streams", (channel.rank, _digests(live), list(read.items())))
    votes = ballot.values("streams", tuple[int, _Digests, list[tuple[int, _Digests]]])
    live_digests = [digests for _, digests, _ in votes]
    saved_digests = dict(pair for _, _, pairs in votes for pair in pairs)

    streams = {}
    with channel.all_or_raise():
        for name in live:
            savers = [rank for rank in range(saved_size) if name in saved_digests[rank]]
            if not savers:
                continue
            holders = [rank for rank in range(channel.size) if name in live_digests[rank]]
            before = [saved_digests[rank][name] for rank in savers]
            now = [live_digests[rank][name] for rank in holders]
            source = stream_sources(before, now)[holders.index(channel.rank)]
            stream = streams_in(saved.read(savers[source.saved_rank]))[name]
            if source.branch is not None:
                # The seed depends on the saved state, so a later resume repeats no numbers.
                text = f"{before[source.saved_rank]} {source.branch}"
                seed = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])
                stream = seeded_like(stream, seed)
            streams[name] = live[name] if stream is None else stream
    return streams
