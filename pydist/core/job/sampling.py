"""Which samples of a dataset each rank gets, and which saved random stream it goes on with.

Both must hold up when a run resumes on another number of ranks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydist.core.geometry.partition import ceil_div


def training_count(size: int, world_size: int, *, drop_last: bool) -> int:
    """How many of `size` samples each rank gets in training, where all must get equally many."""
    return size // world_size if drop_last else ceil_div(size, world_size)


def training_samples(
    size: int, rank: int, world_size: int, *, seed: int, epoch: int, drop_last: bool, taken: int = 0
) -> list[int]:
    """A rank's samples for the rest of an epoch, after the `taken` that all ranks have used.

    To keep the shares equal, the last few samples are dropped or the first few are repeated.
    """
    order = np.random.default_rng([seed, epoch]).permutation(size)
    remaining = max(size - taken, 0)
    per_rank = training_count(remaining, world_size, drop_last=drop_last)
    order = np.resize(order, taken + per_rank * world_size)  # It cuts short, or wraps around.
    samples: list[int] = order[taken + rank :: world_size].tolist()
    return samples


def evaluation_samples(size: int, rank: int, world_size: int, taken: int = 0) -> range:
    """A rank's samples in evaluation, where every sample goes to exactly one rank."""
    return range(taken + rank, size, world_size)


class StreamSource(NamedTuple):
    """Where one rank's random generator gets its state."""

    saved_rank: int
    branch: int | None = None
    """If no saved stream is left, the number of a new one that is seeded from `saved_rank`'s."""


def stream_sources(saved: Sequence[str], live: Sequence[str]) -> list[StreamSource]:
    """Which saved random stream each live rank goes on with.

    Some ranks must share a stream, such as those that shuffle one list alike. Others must not, such
    as replicas that draw dropout masks. The save shows which held before, and the way in which the
    new script has seeded its ranks shows which holds now. Ranks that share a stream are a *team*.

    Args:
        saved: A digest of the generator's saved state, for each rank that saved.
        live: A digest of its present state, for each live rank.
    """
    first_ranks: dict[str, int] = {}
    for rank, digest in enumerate(saved):
        first_ranks.setdefault(digest, rank)
    streams = list(first_ranks.values())  # Each distinct stream, as the first rank that saved it.

    # A script that seeds its ranks in teams, as tensor parallelism needs, has said what it wants.
    has_teams = 1 < len(set(live)) < len(live)
    if has_teams or len(saved) == 1:
        team_of_digest = {digest: team for team, digest in enumerate(dict.fromkeys(live))}
        teams = [team_of_digest[digest] for digest in live]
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
