"""Which samples of a dataset a rank gets."""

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
