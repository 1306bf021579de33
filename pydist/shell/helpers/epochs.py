"""A new order for each pass over a dataset, with no `set_epoch`, that stays in step on all ranks.

The sampler begins a new epoch whenever it is iterated. But one rank alone may take just the first
batch, to log a sample or find a shape, and would then be an epoch ahead of the others. So there are
two kinds of iteration:

- A *look* goes no further than the first batch. The next iteration repeats its epoch.
- A *pass* goes further, and uses its epoch up.

The ranks take an epoch's samples in turn, so their place in it is one number, at any world size.

Users' pickles of a loader hold the attributes of `Epochs` by name, so those must not be renamed.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, Sampler

from pydist.core.errors import PydistError
from pydist.core.job import sampling
from pydist.core.values import as_int

T = TypeVar("T")

_MOST_LOOKS = 2
"""How many looks in a row repeat an epoch. Code that only ever takes a first batch must still get
new ones."""


class Position(NamedTuple):
    """A place in the data, which is the same on all ranks."""

    epoch: int
    taken: int
    """How many of the epoch's samples all ranks together have used."""


_NOT_RESUMED = Position(epoch=-1, taken=0)


class Epochs(Sampler[int]):
    """The sampler of `pydist.loader`, which gives one rank's samples in each epoch.

    Args:
        share: The dataset's length, this process's rank, and the world size.
        seed: With an epoch's number, it decides that epoch's order.
        epoch: The first epoch.
        drop_last: To give all ranks equally many samples, drop the last few, and repeat none.
    """

    # These defaults also serve the pickles of earlier releases, which lack some attributes.
    shuffle = True
    look_size: float = 1
    """How many samples a look draws. It is infinite where the loader itself calls `count_pass`."""
    began = Position(0, 0)
    """Where the latest iteration began."""
    position: Position | None = None
    """Where the loader is, if that is within an epoch."""
    loads = 0
    """How many states have been loaded. A pass that began before a load must begin again."""
    _is_looking = False
    """Whether the latest iteration has been only a look so far."""
    _looks = 0
    """How many looks in a row came before the latest iteration."""
    _resumed = _NOT_RESUMED
    """The position that was loaded, until a pass goes on from there."""

    def __init__(self, share: tuple[int, int, int], seed: int, epoch: int, drop_last: bool) -> None:
        self._share = share
        self._seed = seed
        self._drop_last = drop_last
        self._first_epoch = epoch
        self._epoch = epoch
        """The epoch of the next iteration, unless the latest one turns out to be a look."""

    def __len__(self) -> int:
        size, _, world_size = self._share
        if not self.shuffle:
            return len(sampling.evaluation_samples(*self._share))
        return sampling.training_count(size, world_size, drop_last=self._drop_last)

    def __iter__(self) -> Iterator[int]:
        # This must stay a generator, which does nothing until it is started: a DataLoader with
        # workers makes an iterator that it never starts.
        epoch = self._begin_epoch()
        taken = self._resumed.taken if epoch == self._resumed.epoch else 0
        self.began = Position(epoch, taken)
        for count, sample in enumerate(self._samples_from(self.began)):
            if count >= self.look_size:
                self.count_pass()
            yield sample
        if self.look_size < math.inf:
            self.count_pass()

    def _begin_epoch(self) -> int:
        """Choose the epoch of an iteration, which counts as a look until `count_pass`."""
        if self._is_looking:
            self._looks += 1
            if self._looks <= _MOST_LOOKS:
                self._epoch -= 1
        else:
            self._looks = 0
        epoch = self._epoch
        self._epoch += 1
        self._is_looking = True
        return epoch

    def _samples_from(self, position: Position) -> Sequence[int]:
        """This rank's samples, from a position to the end of its epoch."""
        if not self.shuffle:
            return sampling.evaluation_samples(*self._share, position.taken)
        return sampling.training_samples(
            *self._share,
            seed=self._seed,
            epoch=position.epoch,
            drop_last=self._drop_last,
            taken=position.taken,
        )

    def count_pass(self) -> None:
        """Count the latest iteration as a pass, since more than its first batch was asked for."""
        self._is_looking = False
        self._resumed = _NOT_RESUMED

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. Scripts need not call this, but trainers do."""
        self._epoch = epoch
        self._is_looking = False
        self.position = self._resumed if epoch == self._resumed.epoch else None

    @property
    def is_resuming(self) -> bool:
        """Whether a state was loaded from the middle of an epoch, and no pass has followed yet."""
        return self._resumed.taken > 0

    @property
    def resumes_later_epoch(self) -> bool:
        """Whether a state was loaded from after the first epoch, and no pass has followed yet."""
        return self._resumed.epoch > self._first_epoch

    def position_after(self, began: Position, samples_per_rank: int) -> Position:
        """Where an iteration is once each rank has taken so many samples."""
        size, _, world_size = self._share
        taken = began.taken + samples_per_rank * world_size
        return Position(began.epoch, min(taken, size))

    def state(self) -> dict[str, int]:
        """The position, with the settings that give it its meaning."""
        position = self.position
        if position is None:
            next_epoch = self._epoch - 1 if self._is_looking else self._epoch
            position = Position(next_epoch, taken=0)
        size, _, _ = self._share
        return {
            "samples": size,
            "shuffle": self.shuffle,
            "seed": self._seed,
            "epoch": position.epoch,
            "taken": position.taken,
        }

    def resume(self, state: Mapping[str, int]) -> None:
        """Have the next pass go on from a `state`, with the seed that it was saved with."""
        current = self.state()
        if state.keys() != current.keys():
            raise PydistError(
                f"a loader's state has {', '.join(current)}, and not {', '.join(state)}"
            )
        for key in ("samples", "shuffle"):
            if state[key] != current[key]:
                raise PydistError(
                    f"the loader has {key}={current[key]}, and was saved with {state[key]}"
                )
        seed = as_int(state["seed"], "seed", least=0)
        epoch = as_int(state["epoch"], "epoch", least=0)
        taken = as_int(state["taken"], "taken", least=0)

        self._seed = seed
        self._resumed = Position(epoch, taken)
        self.loads += 1
        self.set_epoch(epoch)


class _Batches:
    """One iteration over an `EpochLoader`, which keeps the sampler's position up to date.

    Workers draw samples ahead, so only this iterator knows how many batches were asked for.
    `begin` makes the DataLoader's own iterator.
    """

    def __init__(self, begin: Callable[[], Any], epochs: Epochs, batch_size: int) -> None:
        self._batches = begin()
        self._begin = begin
        self._epochs = epochs
        self._batch_size = batch_size
        self._loads = epochs.loads
        self._batches_asked = 0

    def __iter__(self) -> "_Batches":
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        epochs = self._epochs
        if self._loads != epochs.loads:
            self._begin_again()
        self._batches_asked += 1
        is_first = self._batches_asked == 1
        if self._batches_asked == 2:
            epochs.count_pass()

        try:
            batch = next(self._batches)
        except StopIteration:
            if is_first:  # The epoch has no batch for this rank.
                epochs.count_pass()
            epochs.position = None
            _iterations.pop(epochs, None)
            raise

        if is_first:
            self._began = epochs.began
        # A look in the middle of another pass does not move the loader.
        is_look_within_pass = is_first and _iterations.get(epochs, self) is not self
        if not is_look_within_pass:
            _iterations[epochs] = self
            samples_taken = self._batches_asked * self._batch_size
            epochs.position = epochs.position_after(self._began, samples_taken)
        return batch

    def _begin_again(self) -> None:
        """The script made this iterator before it loaded a state, and workers have read ahead."""
        with torch.random.fork_rng([]):
            self._batches = self._begin()
        self._loads = self._epochs.loads
        self._batches_asked = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


_iterations: weakref.WeakValueDictionary[Epochs, _Batches] = weakref.WeakValueDictionary()
"""For each sampler, the iteration that is under way and that decides its position."""


class EpochLoader(DataLoader[T]):
    """The `DataLoader` that `pydist.loader` returns, which can resume in the middle of an epoch.

    Its state is the same on all ranks, and loads at any world size and any batch size. List the
    loader in `save_state` and `load_state`, or call its two methods yourself.
    """

    def __iter__(self) -> Any:
        epochs = self.sampler
        if not isinstance(epochs, Epochs):
            return super().__iter__()
        # A DataLoader draws a seed for each pass, and the unbroken run has drawn this one's.
        # With workers that persist, it has drawn the only one.
        has_drawn = epochs.is_resuming or (self.persistent_workers and epochs.resumes_later_epoch)
        with torch.random.fork_rng([], enabled=has_drawn):
            return _Batches(super().__iter__, epochs, self.batch_size or 1)

    def _resumable_sampler(self) -> Epochs:
        if not isinstance(self.sampler, Epochs) or not self.in_order:
            raise PydistError("only a loader with its own sampler and in_order=True has a place")
        return self.sampler

    def state_dict(self) -> dict[str, int]:
        """Where the ranks are in the data, by the batches that they were given."""
        return self._resumable_sampler().state()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Have the next pass go on from a saved place, with any number of ranks and batch size.

        Args:
            state: What `state_dict` returned.

        Raises:
            PydistError: It was saved with another length of dataset, or another `shuffle`.

        Example:
            >>> before = pydist.loader(range(5), batch_size=2)
            >>> next(iter(before)).tolist()
            [0, 1]
            >>> after = pydist.loader(range(5), batch_size=3)
            >>> after.load_state_dict(before.state_dict())
            >>> [batch.tolist() for batch in after]
            [[2, 3, 4]]
        """
        epochs = self._resumable_sampler()
        epochs.resume(state)
        _iterations.pop(epochs, None)
