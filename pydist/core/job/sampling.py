"""Which samples of a dataset a rank gets."""

import numpy as np

from pydist.core.geometry.partition import ceil_div


def training_count(size: int, world_size: int, *, drop_last: bool) -> int:
    return size // world_size if drop_last else ceil_div(size, world_size)


def training_samples(
    size: int, rank: int, world_size: int, *, seed: int, epoch: int, drop_last: bool
) -> list[int]:
    """A rank's share of the epoch's order, which repeats or loses a few to keep shares equal."""
    order = np.random.default_rng([seed, epoch]).permutation(size)
    total = training_count(size, world_size, drop_last=drop_last) * world_size
    samples: list[int] = np.resize(order, total)[rank::world_size].tolist()
    return samples


def evaluation_samples(size: int, rank: int, world_size: int) -> range:
    """Every sample goes to exactly one rank."""
    return range(rank, size, world_size)
