"""Tells that tensors have been replaced or wiped, from a few bytes of each."""

import math
import weakref

import numpy as np
import torch
from torch import Tensor

from pydist.copy.memory import Memory, Spans, Strided
from pydist.copy.table import CopyTable, has_engine
from pydist.core.dtypes import CODES
from pydist.core.geometry.views import Ints, Views

_SAMPLES_PER_BUFFER = 3
_SAMPLE_BYTES = 32


def _has_gaps(strided: Strided, span_bytes: int) -> bool:
    """Whether a tensor's span has bytes that are not its own. A transposed tensor's has none."""
    dims = zip(strided.shape, strided.strides_bytes, strict=True)
    least_stride = min((stride for size, stride in dims if size > 1), default=0)
    return math.prod(strided.shape) * least_stride != span_bytes


def _sample_table(buffers: Ints, sizes: Ints, device: torch.device) -> CopyTable:
    """The copies of evenly spaced samples into rows. `buffers` has an entry for each sample."""
    sample = np.arange(len(buffers))
    lengths = np.minimum(sizes[buffers], _SAMPLE_BYTES)
    last_offsets = sizes[buffers] - lengths
    offsets = last_offsets * (sample % _SAMPLES_PER_BUFFER) // (_SAMPLES_PER_BUFFER - 1)
    dtype = np.full(len(buffers), CODES["uint8"])
    src = Views.packed(buffers, dtype, offsets, lengths[:, None])
    dst = Views.packed(0, dtype, sample * _SAMPLE_BYTES, lengths[:, None])
    return CopyTable(src, dst, device)


class _Sampler:
    """Reads a few bytes from the start, the middle and the end of each buffer that has no gaps."""

    def __init__(self, spans: Spans) -> None:
        self._tables: list[tuple[torch.device, Ints, CopyTable]] = []
        """For each device, the buffer of each sample, and the copies that read them."""
        devices, device_of = spans.device_numbers
        sizes = spans.sizes.astype(np.int64)
        for buffer, strided in spans.strided.items():
            # A gap may hold another tensor, which is free to change.
            if _has_gaps(strided, sizes[buffer]):
                sizes[buffer] = 0
        for number, device in enumerate(devices):
            buffers = np.flatnonzero((device_of == number) & (sizes > 0)).repeat(
                _SAMPLES_PER_BUFFER
            )
            if len(buffers) and has_engine(device):
                self._tables.append((device, buffers, _sample_table(buffers, sizes, device)))

    def read(self, memory: Memory) -> list[Tensor]:
        """For each device, a matrix with a sample in each row."""
        samples = []
        for device, buffers, table in self._tables:
            rows = torch.zeros((len(buffers), _SAMPLE_BYTES), dtype=torch.uint8, device=device)
            table.run(memory, Memory([rows]))
            samples.append(rows)
        return samples

    def changed(self, memory: Memory, before: list[Tensor]) -> list[int]:
        """The buffer of each sample that differs from an earlier `read`."""
        changed = []
        for (_, buffers, _), old, new in zip(self._tables, before, self.read(memory), strict=True):
            if not old.equal(new):
                differs = (old != new).any(1).tolist()
                changed += buffers[differs].tolist()
        return changed


_samplers: weakref.WeakKeyDictionary[Spans, _Sampler] = weakref.WeakKeyDictionary()


class Samples:
    """A few bytes of each buffer as they are now, to compare with later."""

    def __init__(self, memory: Memory) -> None:
        if memory.spans not in _samplers:
            _samplers[memory.spans] = _Sampler(memory.spans)
        self._memory = memory
        self._sampler = _samplers[memory.spans]
        self._before = self._sampler.read(memory)

    def changed(self) -> list[int]:
        """The buffers whose samples differ now."""
        return self._sampler.changed(self._memory, self._before)
