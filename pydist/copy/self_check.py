"""Runs each kernel beside the CPU's engine, on a device where they have yet to be trusted.

Each *trial* does the same small job on the GPU and on the CPU. Most write into the same pair of
destinations one after another, so a stray write shows too.
"""

from collections.abc import Iterator
from itertools import chain, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydist import _native
from pydist.copy.launchers import FORMATS, WHOLE, DeviceIntervals, Kernels
from pydist.copy.memory import CPU, Memory, as_array
from pydist.core.dtypes import itemsize
from pydist.core.geometry.views import Ints
from pydist.core.models.block_fp8 import CODE_DTYPE

_BYTES = 1 << 17


class _Trial(NamedTuple):
    kernel: str
    on_gpu: Tensor
    on_cpu: Tensor


def _table(units: tuple[int, int]) -> _native.Table:
    """A table with aligned runs, longer than a tile; ragged runs in two planes; a transposition."""
    # The columns are buffer, offset, three extents and three strides, all in elements.
    aligned = [0, 0, 1, 30, 512, 0, 520, 1]
    ragged = [0, 15701, 2, 4, 77, 400, 83, 1]
    matrix = [0, 16512, 1, 139, 70, 0, 72, 1]
    transposed = [0, 16512, 1, 139, 70, 0, 1, 144]

    def in_bytes(rows: list[list[int]], unit: int) -> Ints:
        return np.array(rows, np.int64) * np.array([1, unit, 1, 1, 1, unit, unit, unit], np.int64)

    src = in_bytes([aligned, ragged, matrix], units[0])
    dst = in_bytes([aligned, ragged, transposed], units[1])
    return _native.Table(src, dst, units)


def _digest(words: Tensor, unit: int) -> Tensor:
    total = np.array([_native.digest(as_array(words), unit, 0)], np.uint64)
    return torch.from_numpy(total.view(np.int64))


class _ByteTrials:
    """The trials that work on random bits, among which is every kind of value."""

    def __init__(self, kernels: Kernels, device: torch.device) -> None:
        self._kernels = kernels
        self._device = device
        bits = np.random.default_rng(0).integers(256, size=(2, _BYTES), dtype=np.uint8)
        self._cpu_src, self._cpu_dst = torch.from_numpy(bits)
        self._gpu_src = self._cpu_src.to(device, copy=True)
        self._gpu_dst = self._cpu_dst.to(device, copy=True)
        self._cpu_sides = Memory([self._cpu_src]).on_host, Memory([self._cpu_dst]).on_host
        self._gpu_sides = [Memory([self._gpu_src]), Memory([self._gpu_dst])]

    def __iter__(self) -> Iterator[_Trial]:
        yield self._copy()
        for dtype, run, scatter in product((torch.uint8, torch.int16), (13, 701), (False, True)):
            yield self._intervals(dtype, run, scatter)
        for dtypes in product(FORMATS, FORMATS):
            yield from self._conversions(dtypes)
        for word_bytes in (1, 2, 4, 8):
            yield self._scatter(word_bytes)
        for word_bytes in (1, 2, 4):
            yield self._raw_digest(word_bytes)

    def _destinations(self, kernel: str) -> _Trial:
        return _Trial(kernel, self._gpu_dst, self._cpu_dst)

    def _gpu_digest(self, table: _native.Table, words: tuple[str, str] | int) -> Tensor:
        sums = torch.zeros(1, dtype=torch.int64, device=self._device)
        uploaded = self._kernels.upload(table.rows(), self._device, tiled=True)
        self._kernels.digest(uploaded, self._gpu_sides[0], sums, words)
        return sums

    def _copy(self) -> _Trial:
        table = _table((1, 1))
        uploaded = self._kernels.upload_by_kernel(table.rows(), self._device, tiled=False)
        self._kernels.copy(uploaded, WHOLE, *self._gpu_sides)
        table.copy(self._cpu_sides, WHOLE, (1, False))
        return self._destinations("copy")

    def _intervals(self, dtype: torch.dtype, run: int, scatter: bool) -> _Trial:
        starts = range(3, 80 * run, 2 * run + 1)
        intervals = _native.Intervals(np.array([(start, start + run) for start in starts]))

        def flat_and_packed(src: Tensor, dst: Tensor) -> tuple[Tensor, Tensor]:
            flat, packed = (dst, src) if scatter else (src, dst)
            return flat.view(dtype), packed.view(dtype)[: intervals.numel]

        flat, packed = flat_and_packed(self._gpu_src, self._gpu_dst)
        uploaded = DeviceIntervals.of(intervals.rows(), self._device)
        self._kernels.intervals(uploaded, flat, packed, scatter)
        flat, packed = flat_and_packed(self._cpu_src, self._cpu_dst)
        intervals.copy(as_array(flat), as_array(packed), dtype.itemsize, scatter, (1, False))
        return self._destinations("interval")

    def _conversions(self, dtypes: tuple[str, str]) -> Iterator[_Trial]:
        """A blend from each end, a cast, and the digest of that cast."""
        before, after = dtypes
        table = _table((itemsize(before), itemsize(after)))
        uploaded = self._kernels.upload_by_kernel(table.rows(), self._device, tiled=True)
        for weights in ((0.25, 0.75), (0.7, 0.3), None):
            self._kernels.convert(uploaded, WHOLE, self._gpu_sides, dtypes, weights)
            table.convert(self._cpu_sides, WHOLE, dtypes, weights, 1)
            yield self._destinations(f"{before} to {after}")

        # The zeros between the boxes add nothing to a digest.
        cast = torch.zeros_like(self._cpu_src)
        table.convert((self._cpu_sides[0], Memory([cast]).on_host), WHOLE, dtypes, None, 1)
        yield _Trial("digest", self._gpu_digest(table, dtypes), _digest(cast, itemsize(after)))

    def _scatter(self, word_bytes: int) -> _Trial:
        """Write the source's first 300 words to every third word."""
        addresses = self._gpu_dst.data_ptr() + np.arange(300) * 3 * word_bytes
        nbytes = 300 * word_bytes
        self._kernels.scatter(torch.from_numpy(addresses).to(self._device), self._gpu_src[:nbytes])
        self._cpu_dst.view(-1, word_bytes)[:900:3] = self._cpu_src[:nbytes].view(-1, word_bytes)
        return self._destinations("scatter")

    def _raw_digest(self, word_bytes: int) -> _Trial:
        whole = np.array([[0, 0, _BYTES // word_bytes, word_bytes]])
        table = _native.Table(whole, whole, (word_bytes, word_bytes))
        on_gpu = self._gpu_digest(table, word_bytes)
        return _Trial("digest", on_gpu, _digest(self._cpu_src, word_bytes))


def _sheet_rows(src_itemsize: int, dst_itemsize: int) -> Ints:
    """Two sheets that begin inside a block: one aligned, with a whole block, and one ragged."""
    # Buffer, offset, row stride and column stride, in elements.
    side = np.array([[0, 0, 256, 1], [0, 270 * 256 + 3, 256, 1]])
    # Rows, columns, the corner within the first block, that block's bin, and the bins' pitch.
    grid = [[270, 256, 5, 0, 0, 2], [20, 201, 0, 3, 6, 2]]
    return np.column_stack([side * src_itemsize, side * dst_itemsize, grid])


def _fp8_trials(kernels: Kernels, device: torch.device) -> Iterator[_Trial]:
    """Measure, quantise and dequantise a matrix of each format."""
    block = 128, 128
    normal = torch.from_numpy(np.random.default_rng(0).normal(size=(290, 256)))
    for name in FORMATS:
        # The fifth power spreads the values over many exponents.
        values = normal.pow(5).to(getattr(torch, name))
        on_cpu = {
            "values": values,
            "codes": torch.zeros_like(values, dtype=torch.uint8),
            "bins": values.new_zeros(8, dtype=torch.float32),
        }
        on_gpu = {key: tensor.to(device, copy=True) for key, tensor in on_cpu.items()}
        measure = (name, ""), "values", "values"
        quantize = (name, CODE_DTYPE), "values", "codes"
        dequantize = (CODE_DTYPE, name), "codes", "values"
        for dtypes, src, dst in (measure, quantize, dequantize):
            rows = _sheet_rows(on_cpu[src].itemsize, on_cpu[dst].itemsize)
            uploaded = kernels.upload_sheets(rows, block, device)
            gpu_sides = [Memory([on_gpu[src]]), Memory([on_gpu[dst]])]
            kernels.sheets(uploaded, gpu_sides, on_gpu["bins"], block, dtypes)
            cpu_sides = Memory([on_cpu[src]]).on_host, Memory([on_cpu[dst]]).on_host
            _native.Sheets(rows, block).run(cpu_sides, as_array(on_cpu["bins"]), dtypes, 1)
            for key in on_cpu:
                yield _Trial("FP8", on_gpu[key], on_cpu[key])
            if src == dst:
                # Turn the largest magnitudes into scales. 448 is the largest code's value.
                on_gpu["bins"].copy_(on_cpu["bins"].div_(448))


def faulty_kernel(kernels: Kernels, device: torch.device) -> str | None:
    """The name of the first kernel whose bits differ from the CPU's, or None if all are right."""
    for trial in chain(_ByteTrials(kernels, device), _fp8_trials(kernels, device)):
        if not trial.on_gpu.to(CPU).equal(trial.on_cpu):
            return trial.kernel
    return None
