"""Which saved random stream each rank goes on with, when a run resumes in another layout.

Some ranks must share a stream, such as those that shuffle one list alike. Others must not, such as
replicas that draw dropout masks. A save shows which held before, and the way in which the new
script has seeded its ranks shows which holds now.
"""

from collections.abc import Sequence
from typing import NamedTuple


class StreamSource(NamedTuple):
    """Where one rank's generator gets its state."""

    saved_rank: int
    branch: int | None = None
    """If no saved stream is left, the number of a new one that is seeded from `saved_rank`'s."""


def stream_sources(saved: Sequence[str], live: Sequence[str]) -> list[StreamSource]:
    """Each live rank's source, from digests of one generator's saved and live states by rank."""
    first_ranks: dict[str, int] = {}
    for rank, digest in enumerate(saved):
        first_ranks.setdefault(digest, rank)
    streams = list(first_ranks.values())

    # A script that seeds its ranks in teams, as tensor parallelism needs, has said what it wants.
    has_teams = 1 < len(set(live)) < len(live)
    if has_teams or len(saved) == 1:
        numbers = {digest: number for number, digest in enumerate(dict.fromkeys(live))}
        teams = [numbers[digest] for digest in live]
    elif len(saved) == len(live):
        return [StreamSource(rank) for rank in range(len(live))]
    elif len(streams) == 1:
        teams = [0] * len(live)
    else:
        teams = list(range(len(live)))

    sources = []
    for team in teams:
        branch = None if team < len(streams) else team
        sources.append(StreamSource(streams[team % len(streams)], branch))
    return sources
