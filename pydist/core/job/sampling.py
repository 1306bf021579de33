"""Which samples of a dataset a rank gets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydist.core.geometry.partition import ceil_div


def training_count(size: int, world_size: int, *, drop_last: bool) -> int:
    return size // world_size if drop_last else ceil_div(size, world_size)


def training_samples(
    size: int, rank: int, world_size: int, *, seed: int, epoch: int, drop_last: bool, taken: int = 0
) -> list[int]:
    """A rank's share of what is left of the epoch. A few repeat or go, to keep shares equal."""
    order = np.random.default_rng([seed, epoch]).permutation(size)
    total = training_count(max(size - taken, 0), world_size, drop_last=drop_last) * world_size
    samples: list[int] = np.resize(order, taken + total)[taken + rank :: world_size].tolist()
    return samples


def evaluation_samples(size: int, rank: int, world_size: int, taken: int = 0) -> range:
    """Every sample goes to exactly one rank."""
    return range(taken + rank, size, world_size)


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
