"""Tensors that a sync uses while their owner goes on: kept in place, and watched for changes."""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from itertools import compress
from operator import attrgetter, ne

from torch import Tensor

from pydist.copy.memory import Memory
from pydist.copy.pinning import Pin
from pydist.copy.sampling import Samples
from pydist.weights.binding.specs import local_tensor


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    with suppress(RuntimeError):
        return list(map(attrgetter("_version"), tensors))
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


class Lease:
    def __init__(self, memory: Memory, label: Callable[[int], str]) -> None:
        self._live, self._label = memory.tensors, label
        self._pin = Pin(list(map(Tensor.untyped_storage, memory.tensors)))
        self.release = weakref.finalize(self, self._pin.release)
        self.memory = Memory(memory.tensors, spans=memory.spans, storages=self._pin.storages)
        self._counted: list[Tensor] = []
        self._versions: list[int] = []
        self._sampled: Samples | None = None

    def watch(self, versioned: Sequence[Tensor], written: Collection["Lease"]) -> None:
        """Also look out for writes. Views of one buffer count them together, the sync's own too."""
        theirs, self._counted = set[int](), list(versioned)
        for lease in written:
            theirs.update(map(id, lease._pin.storages))
        if not theirs.isdisjoint(map(id, self._pin.storages)):
            self._counted = [
                x for x in versioned if id(local_tensor(x).untyped_storage()) not in theirs
            ]
        self._versions = _versions(self._counted)
        # Writes through `.data`, and those of fused optimizers, are not counted.
        self._sampled = Samples(self.memory)

    def change(self) -> str | None:
        """Describes one that can be seen."""
        everyone, addresses = range(len(self._live)), tuple(map(Tensor.data_ptr, self._live))
        moved = self._pin.resized()
        if addresses != self.memory.addresses:
            moved += compress(everyone, map(ne, addresses, self.memory.addresses))
        counted = compress(self._counted, map(ne, _versions(self._counted), self._versions))
        changed = set(map(id, map(local_tensor, counted)))
        written = [i for i in everyone if id(self._live[i]) in changed] if changed else []
        written += self._sampled.changed() if self._sampled else []
        for indices, fate in ((moved, "given other storage"), (written, "written")):
            if indices:
                return f"{self._label(indices[0])} was {fate} between start() and wait()"
        return None


def first_change(leases: Iterable[Lease | None]) -> str | None:
    return next(filter(None, (lease.change() for lease in leases if lease)), None)
