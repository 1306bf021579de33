"""A new order for each pass over a dataset, with no `set_epoch`, that stays in step on all ranks.

A look at the first batch is no pass. One rank alone may take one, to log a sample or find a shape.
The ranks take an epoch's samples in turn, so their place is one number, at any size.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, Sampler

from pydist.core.errors import PydistError
from pydist.core.job import sampling
from pydist.core.values import as_int

T = TypeVar("T")

_MOST_LOOKS = 2
"""In a row. Code that only ever takes a first batch must still get new ones."""


class Position(NamedTuple):
    epoch: int
    taken: int
    """Of its samples, by all ranks."""


class Epochs(Sampler[int]):
    look_size: float = 1
    """How many samples a look draws. Infinite where the loader itself calls `passing`."""
    shuffle = True
    began = Position(0, 0)
    """Where the last pass did."""
    position: Position | None = None
    """Where the loader is, if that is within an epoch."""
    loads = 0
    """How many states have been loaded. A pass that began before one must begin again."""
    _looks, _is_looking, _resumed = 0, False, Position(-1, 0)

    def __init__(self, share: tuple[int, int, int], seed: int, epoch: int, drop_last: bool) -> None:
        self._share, self._seed, self._epoch, self._drop_last = share, seed, epoch, drop_last
        self._first_epoch = epoch

    def __len__(self) -> int:
        size, _, world_size = self._share
        if not self.shuffle:
            return len(sampling.evaluation_samples(*self._share))
        return sampling.training_count(size, world_size, drop_last=self._drop_last)

    def __iter__(self) -> Iterator[int]:
        # A generator: a DataLoader with workers makes an iterator that it never starts.
        self._looks = self._looks + 1 if self._is_looking else 0
        if self._is_looking and self._looks <= _MOST_LOOKS:
            self._epoch -= 1
        epoch, self._epoch, self._is_looking = self._epoch, self._epoch + 1, True
        taken = self._resumed.taken if epoch == self._resumed.epoch else 0
        self.began, options = (
            Position(epoch, taken),
            {"seed": self._seed, "epoch": epoch, "taken": taken},
        )
        samples = (
            sampling.training_samples(*self._share, drop_last=self._drop_last, **options)
            if self.shuffle
            else sampling.evaluation_samples(*self._share, taken)
        )
        for count, sample in enumerate(samples):
            if count >= self.look_size:
                self.passing()
            yield sample
        if self.look_size < math.inf:
            self.passing()

    def passing(self) -> None:
        """More than the first batch has been asked for."""
        self._is_looking, self._resumed = False, Epochs._resumed

    def set_epoch(self, epoch: int) -> None:
        """Never needed, but trainers call it."""
        self._epoch, self._is_looking = epoch, False
        self.position = self._resumed if epoch == self._resumed.epoch else None

    @property
    def is_resuming(self) -> bool:
        return self._resumed.taken > 0

    @property
    def resumes_later_epoch(self) -> bool:
        return self._resumed.epoch > self._first_epoch

    def after(self, began: Position, samples: int) -> Position:
        """Once each rank has taken so many."""
        size, _, world_size = self._share
        return Position(began.epoch, min(began.taken + samples * world_size, size))

    def state(self) -> dict[str, int]:
        epoch, taken = self.position or (self._epoch - self._is_looking, 0)
        facts = {"samples": self._share[0], "shuffle": self.shuffle, "seed": self._seed}
        return facts | {"epoch": epoch, "taken": taken}

    def resume(self, state: Mapping[str, int]) -> None:
        if state.keys() != (ours := self.state()).keys():
            raise PydistError(f"a loader's state has {', '.join(ours)}, and not {', '.join(state)}")
        for key in (key for key in ("samples", "shuffle") if state[key] != ours[key]):
            raise PydistError(f"the loader has {key}={ours[key]}, and was saved with {state[key]}")
        self._seed, epoch, taken = (
            as_int(state[x], x, least=0) for x in ("seed", "epoch", "taken")
        )
        self._resumed = Position(epoch, taken)
        self.loads += 1
        self.set_epoch(epoch)


class _Batches:
    """One pass of an `EpochLoader`. `begin` makes the DataLoader's own iterator."""

    def __init__(self, begin: Callable[[], Any], epochs: Epochs, batch_size: int) -> None:
        self._batches = begin()
        self._begin = begin
        self._epochs = epochs
        self._batch_size = batch_size
        self._loads = epochs.loads
        self._asked = 0

    def __iter__(self) -> "_Batches":
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        epochs = self._epochs
        if self._loads != epochs.loads:
            # The script made this iterator before it resumed, and workers have read ahead since.
            with torch.random.fork_rng([]):
                self._batches = self._begin()
            self._loads = epochs.loads
            self._asked = 0
        self._asked += 1
        if self._asked == 2:
            epochs.passing()
        try:
            batch = next(self._batches)
        except StopIteration:
            if self._asked == 1:
                epochs.passing()
            epochs.position = None
            _passes.pop(epochs, None)
            raise
        if self._asked == 1:
            self._began = epochs.began
        # A look in the middle of a pass does not move the loader.
        if _passes.setdefault(epochs, self) is self or self._asked > 1:
            _passes[epochs], epochs.position = (
                self,
                epochs.after(self._began, self._asked * self._batch_size),
            )
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


_passes: weakref.WeakValueDictionary[Epochs, _Batches] = weakref.WeakValueDictionary()
"""Those that are under way."""


class EpochLoader(DataLoader[T]):
    """Workers draw samples ahead, so only the loader knows how many batches were asked for."""

    def __iter__(self) -> Any:
        if not isinstance(epochs := self.sampler, Epochs):
            return super().__iter__()
        # A DataLoader draws a seed for each pass, and the unbroken run has drawn this one's.
        # With workers that persist, it has drawn the only one.
        has_drawn = epochs.is_resuming or (self.persistent_workers and epochs.resumes_later_epoch)
        with torch.random.fork_rng([], enabled=has_drawn):
            return _Batches(super().__iter__, epochs, self.batch_size or 1)

    def _epochs(self) -> Epochs:
        if not isinstance(self.sampler, Epochs) or not self.in_order:
            raise PydistError("only a loader with its own sampler and in_order=True has a place")
        return self.sampler

    def state_dict(self) -> dict[str, int]:
        """Where the ranks are in the data, by the batches that they were given."""
        return self._epochs().state()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Have the next pass go on from there, with any number of ranks and any batch size."""
        self._epochs().resume(state)
        _passes.pop(self._epochs(), None)
