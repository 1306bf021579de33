"""A new order for each pass over a dataset, with no `set_epoch`, that stays in step on all ranks.

A look at the first batch is no pass. One rank alone may take one, to log a sample or find a shape.
"""

import math
from collections.abc import Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader, Sampler

from pydist.core.job import sampling

T = TypeVar("T")

_MOST_LOOKS = 2
"""In a row. Code that only ever takes a first batch must still get new ones."""


class Epochs(Sampler[int]):
    look_size: float = 1
    """How many samples a look draws. Infinite where the loader itself calls `passing`."""
    _looks, _is_looking = 0, False

    def __init__(self, share: tuple[int, int, int], seed: int, epoch: int, drop_last: bool) -> None:
        self._share, self._seed, self._epoch, self._drop_last = share, seed, epoch, drop_last

    def __len__(self) -> int:
        size, _, world_size = self._share
        return sampling.training_count(size, world_size, drop_last=self._drop_last)

    def __iter__(self) -> Iterator[int]:
        # A generator: a DataLoader with workers makes an iterator that it never starts.
        self._looks = self._looks + 1 if self._is_looking else 0
        if self._is_looking and self._looks <= _MOST_LOOKS:
            self._epoch -= 1
        epoch, self._epoch, self._is_looking = self._epoch, self._epoch + 1, True
        samples = sampling.training_samples(
            *self._share, seed=self._seed, epoch=epoch, drop_last=self._drop_last
        )
        for count, sample in enumerate(samples):
            if count >= self.look_size:
                self.passing()
            yield sample
        if self.look_size < math.inf:
            self.passing()

    def passing(self) -> None:
        """More than the first batch has been asked for."""
        self._is_looking = False

    def set_epoch(self, epoch: int) -> None:
        """Never needed, but trainers call it."""
        self._epoch, self._is_looking = epoch, False


class _Batches:
    def __init__(self, batches: Any, epochs: Epochs) -> None:
        self._batches, self._epochs, self._asked = batches, epochs, 0

    def __iter__(self) -> "_Batches":
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        self._asked += 1
        if self._asked == 2:
            self._epochs.passing()
        return next(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


class EpochLoader(DataLoader[T]):
    """Workers draw samples ahead, so only the loader knows how many batches were asked for."""

    def __iter__(self) -> Any:
        batches = super().__iter__()
        return _Batches(batches, self.sampler) if isinstance(self.sampler, Epochs) else batches
