"""Tells that tensors have been replaced or wiped, from a few bytes of each."""

import math
import weakref

import numpy as np
import torch
from torch import Tensor

from pydist.copy.memory import Memory, Spans, Strided
from pydist.copy.table import Table, has_engine
from pydist.core.dtypes import CODES
from pydist.core.geometry.views import Ints, Views

_SAMPLES, _SAMPLE_BYTES = 3, 32


def _has_gaps(strided: Strided, span_bytes: int) -> bool:
    """False for a tensor that is only transposed or permuted."""
    dims = zip(strided.shape, strided.strides_bytes, strict=True)
    least_stride = min((stride for size, stride in dims if size > 1), default=0)
    return math.prod(strided.shape) * least_stride != span_bytes


class _Sampler:
    """Reads a few bytes from the start, the middle and the end of each buffer that has no gaps."""

    def __init__(self, spans: Spans) -> None:
        self._tables: list[tuple[torch.device, Ints, Table]] = []
        (devices, numbers), sizes = spans.device_numbers, spans.sizes.astype(np.int64)
        for buffer, strided in spans.strided.items():
            if _has_gaps(strided, sizes[buffer]):  # Those may hold another tensor, which changes.
                sizes[buffer] = 0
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


class Samples:
    def __init__(self, memory: Memory) -> None:
        if memory.spans not in _samplers:
            _samplers[memory.spans] = _Sampler(memory.spans)
        self._memory, self._sampler = memory, _samplers[memory.spans]
        self._before = self._sampler.read(memory)

    def changed(self) -> list[int]:
        """The buffers whose samples differ now."""
        return self._sampler.changed(self._memory, self._before)
