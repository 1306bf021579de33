"""Tensors that a sync uses while their owner goes on: kept in place, and watched for changes."""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from itertools import compress
from operator import attrgetter, ne

import numpy as np
import torch
from torch import Tensor

from pydist.core.dtypes import CODES
from pydist.core.geometry.views import Ints, Views
from pydist.tensors.copying.memory import Memory
from pydist.tensors.copying.pinning import Pin
from pydist.tensors.copying.spans import Spans
from pydist.tensors.copying.table import Table, has_engine
from pydist.tensors.weights.expected import local_tensor

_SAMPLES, _SAMPLE_BYTES = 3, 32


class _Sampler:
    """Reads a few bytes from the start, the middle and the end of each contiguous buffer."""

    def __init__(self, spans: Spans) -> None:
        self._tables: list[tuple[torch.device, Ints, Table]] = []
        (devices, numbers), sizes = spans.device_numbers, spans.sizes.astype(np.int64)
        sizes[list(spans.strided)] = 0
        for number, device in enumerate(devices):
            buffers = np.flatnonzero((numbers == number) & (sizes > 0)).repeat(_SAMPLES)
            if len(buffers) and has_engine(device):
                index, size = np.arange(len(buffers)), np.minimum(sizes[buffers], _SAMPLE_BYTES)
                offsets = (sizes[buffers] - size) * (index % _SAMPLES) // (_SAMPLES - 1)
                dtype = np.full(len(buffers), CODES["uint8"])
                there = Views.packed(buffers, dtype, offsets, size[:, None])
                here = Views.packed(0, dtype, index * _SAMPLE_BYTES, size[:, None])
                self._tables.append((device, buffers, Table(there, here, device)))

    def read(self, memory: Memory) -> list[Tensor]:
        samples = []
        for device, buffers, table in self._tables:
            samples.append(
                torch.zeros((len(buffers), _SAMPLE_BYTES), dtype=torch.uint8, device=device)
            )
            table.run(memory, Memory(samples[-1:]))
        return samples

    def changed(self, memory: Memory, before: list[Tensor]) -> list[int]:
        found = []
        for (_, buffers, _), old, new in zip(self._tables, before, self.read(memory), strict=True):
            if not old.equal(new):
                found += buffers[(old != new).any(1).tolist()].tolist()
        return found


_samplers: weakref.WeakKeyDictionary[Spans, _Sampler] = weakref.WeakKeyDictionary()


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
        self._sampled: tuple[_Sampler, list[Tensor]] | None = None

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
        if (spans := self.memory.spans) not in _samplers:
            _samplers[spans] = _Sampler(spans)
        self._sampled = _samplers[spans], _samplers[spans].read(self.memory)

    def change(self) -> str | None:
        """Describes one that can be seen."""
        everyone, addresses = range(len(self._live)), tuple(map(Tensor.data_ptr, self._live))
        moved = self._pin.resized()
        if addresses != self.memory.addresses:
            moved += compress(everyone, map(ne, addresses, self.memory.addresses))
        counted = compress(self._counted, map(ne, _versions(self._counted), self._versions))
        changed = set(map(id, map(local_tensor, counted)))
        written = [i for i in everyone if id(self._live[i]) in changed] if changed else []
        written += self._sampled[0].changed(self.memory, self._sampled[1]) if self._sampled else []
        for indices, fate in ((moved, "given other storage"), (written, "written")):
            if indices:
                return f"{self._label(indices[0])} was {fate} between start() and wait()"
        return None


def first_change(leases: Iterable[Lease | None]) -> str | None:
    return next(filter(None, (lease.change() for lease in leases if lease)), None)
