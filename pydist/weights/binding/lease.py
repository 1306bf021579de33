"""Tensors that a sync uses while their owner goes on: kept in place, and watched for changes."""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import compress
from operator import attrgetter, ne

from torch import Tensor

from pydist.copy.memory import Memory
from pydist.copy.pinning import Pin
from pydist.copy.sampling import Samples
from pydist.integrations.torch.dtensor import local_tensor


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    """torch's count of the writes in place to each tensor. An inference tensor has none."""
    try:
        return list(map(attrgetter("_version"), tensors))
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


class Lease:
    """One side's tensors, lent to a sync that runs between `start()` and `wait()`.

    The lease pins their storages, so that the sync never touches freed memory, whatever the owner
    does meanwhile. It cannot stop the owner from replacing or writing a tensor, but it can tell.
    Its methods go over every tensor on every run, and so are hot.

    Args:
        memory: The tensors.
        label: Gives a tensor's name in errors, from its index in `memory`.

    Attributes:
        memory: The same tensors, with their storages pinned.
        release: Ends the lease. That also happens when the lease is collected.
    """

    def __init__(self, memory: Memory, label: Callable[[int], str]) -> None:
        self._tensors = memory.tensors
        self._label = label
        self._pin = Pin(list(map(Tensor.untyped_storage, memory.tensors)))
        self.release = weakref.finalize(self, self._pin.release)
        self.memory = Memory(memory.tensors, spans=memory.spans, storages=self._pin.storages)
        self._watched: list[Tensor] = []
        self._versions: list[int] = []
        self._samples: Samples | None = None

    def watch(self, versioned: Sequence[Tensor], written: Collection["Lease"]) -> None:
        """From now on, also look out for writes.

        Args:
            versioned: The tensors whose version counters show a write to this lease's memory.
            written: The leases of what the sync itself writes. Views of one buffer share a counter,
                so a tensor in such a storage cannot be watched by its counter.
        """
        written_storages: set[int] = set()
        for lease in written:
            written_storages.update(map(id, lease._pin.storages))
        if written_storages.isdisjoint(map(id, self._pin.storages)):
            self._watched = list(versioned)
        else:
            self._watched = [
                tensor
                for tensor in versioned
                if id(local_tensor(tensor).untyped_storage()) not in written_storages
            ]
        self._versions = _versions(self._watched)
        # No counter shows a write through `.data`, or that of a fused optimizer.
        self._samples = Samples(self.memory)

    def change(self) -> str | None:
        """Describe a change to the tensors since the lease began, if any can be seen."""
        moved = self._moved()
        written = self._written()
        if moved:
            return f"{self._label(moved[0])} was given other storage between start() and wait()"
        if written:
            return f"{self._label(written[0])} was written between start() and wait()"
        return None

    def _moved(self) -> list[int]:
        """The indices of the tensors whose storage was resized or replaced."""
        addresses = tuple(map(Tensor.data_ptr, self._tensors))
        moved = self._pin.resized()
        if addresses != self.memory.addresses:
            moved += compress(range(len(addresses)), map(ne, addresses, self.memory.addresses))
        return moved

    def _written(self) -> list[int]:
        """The indices of the tensors whose version counter or sampled values have changed."""
        has_changed = map(ne, _versions(self._watched), self._versions)
        changed_ids = set(map(id, map(local_tensor, compress(self._watched, has_changed))))
        written = []
        if changed_ids:
            written = [i for i, tensor in enumerate(self._tensors) if id(tensor) in changed_ids]
        if self._samples:
            written += self._samples.changed()
        return written


def first_change(leases: Iterable[Lease | None]) -> str | None:
    """Describe the first change that any of the leases has seen."""
    for lease in leases:
        if lease is not None and (change := lease.change()):
            return change
    return None
