"""Runs each kernel beside the CPU's engine, on a device where they have yet to be trusted."""

from collections.abc import Iterator
from itertools import chain, product

import numpy as np
import torch
from torch import Tensor

from pydist import _native
from pydist.copy.launchers import FORMATS, WHOLE, DeviceIntervals, Kernels
from pydist.copy.memory import CPU, Memory, as_array
from pydist.core.dtypes import itemsize
from pydist.core.models.block_fp8 import CODE

_BYTES = 1 << 17


def _table(units: tuple[int, int]) -> _native.Table:
    """Aligned runs, longer than a tile; ragged runs in two planes; and a transposed matrix."""
    boxes = [[0, 0, 1, 30, 512, 0, 520, 1], [0, 15701, 2, 4, 77, 400, 83, 1]]
    turned = [[0, 16512, 1, 139, 70, 0, 72, 1]], [[0, 16512, 1, 139, 70, 0, 1, 144]]
    src, dst = (
        np.array(boxes + last) * [1, unit, 1, 1, 1, unit, unit, unit]
        for unit, last in zip(units, turned, strict=True)
    )
    return _native.Table(src, dst, units)


def _trials(kernels: Kernels, device: torch.device) -> Iterator[tuple[str, Tensor, Tensor]]:
    """A name, what the device made, and what the CPU did. Random bits have every kind of value."""
    bits = np.random.default_rng(0).integers(256, size=(2, _BYTES), dtype=np.uint8)
    src, ours = torch.from_numpy(bits)
    new, theirs = src.to(device, copy=True), ours.to(device, copy=True)
    there, here = [Memory([new]), Memory([theirs])], (Memory([src]).on_host, Memory([ours]).on_host)

    kernels.copy(
        kernels.upload_by_kernel(_table((1, 1)).rows(), device, tiled=False), WHOLE, *there
    )
    _table((1, 1)).copy(here, WHOLE, (1, False))
    yield "copy", theirs, ours

    for dtype, run, scatter in product((torch.uint8, torch.int16), (13, 701), (False, True)):
        starts = range(3, 80 * run, 2 * run + 1)
        table = _native.Intervals(np.array([(start, start + run) for start in starts]))
        (flat, packed), (near, far) = (
            (a.view(dtype), b.view(dtype)[: table.numel])
            for a, b in ([(ours, src), (theirs, new)] if scatter else [(src, ours), (new, theirs)])
        )
        kernels.intervals(DeviceIntervals.of(table.rows(), device), near, far, scatter)
        table.copy(as_array(flat), as_array(packed), dtype.itemsize, scatter, (1, False))
        yield "interval", theirs, ours

    for before, after in product(FORMATS, FORMATS):
        boxes = _table((itemsize(before), itemsize(after)))
        tables = kernels.upload_by_kernel(boxes.rows(), device, tiled=True)
        for weights in ((0.25, 0.75), (0.7, 0.3), None):
            kernels.convert(tables, WHOLE, there, (before, after), weights)
            boxes.convert(here, WHOLE, (before, after), weights, 1)
            yield f"{before} to {after}", theirs, ours
        cast = torch.zeros_like(src)
        boxes.convert((here[0], Memory([cast]).on_host), WHOLE, (before, after), None, 1)
        sums = torch.zeros(1, dtype=torch.int64, device=device)
        rows = kernels.upload(boxes.rows(), device, tiled=True)
        kernels.digest(rows, there[0], sums, (before, after))
        yield "digest", sums, _digest(cast, itemsize(after))

    for unit in (1, 2, 4, 8):
        offsets = np.arange(300) * 3 * unit
        kernels.scatter(torch.from_numpy(offsets + theirs.data_ptr()).to(device), new[: 300 * unit])
        ours.view(-1, unit)[:900:3] = src[: 300 * unit].view(-1, unit)
        yield "scatter", theirs, ours

    for unit in (1, 2, 4):
        whole = np.array([[0, 0, _BYTES // unit, unit]])
        rows = kernels.upload(_native.Table(whole, whole, (unit, unit)).rows(), device, tiled=True)
        kernels.digest(rows, there[0], sums := sums.zero_(), unit)
        yield "digest", sums, _digest(src, unit)


def _fp8_trials(kernels: Kernels, device: torch.device) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Two sheets that begin inside a block: one aligned, with a whole block, and one ragged."""
    block, values = (128, 128), torch.from_numpy(np.random.default_rng(0).normal(size=(290, 256)))
    for name in FORMATS:
        plain = values.pow(5).to(getattr(torch, name))
        ours = [
            plain,
            torch.zeros_like(plain, dtype=torch.uint8),
            plain.new_zeros(8, dtype=torch.float32),
        ]
        theirs = [tensor.to(device, copy=True) for tensor in ours]
        for dtypes, a, b in (((name, ""), 0, 0), ((name, CODE), 0, 1), ((CODE, name), 1, 0)):
            src, dst = (
                np.array([[0, 0, 256, 1], [0, 270 * 256 + 3, 256, 1]]) * ours[i].itemsize
                for i in (a, b)
            )
            rows = np.column_stack([src, dst, [[270, 256, 5, 0, 0, 2], [20, 201, 0, 3, 6, 2]]])
            there = [Memory([theirs[a]]), Memory([theirs[b]])]
            kernels.sheets(
                kernels.upload_sheets(rows, block, device), there, theirs[2], block, dtypes
            )
            here = Memory([ours[a]]).on_host, Memory([ours[b]]).on_host
            _native.Sheets(rows, block).run(here, as_array(ours[2]), dtypes, 1)
            yield from (("FP8", x, y) for x, y in zip(theirs, ours, strict=True))
            if not dtypes[1]:
                theirs[2].copy_(ours[2].div_(448))


def _digest(words: Tensor, unit: int) -> Tensor:
    total = np.array([_native.digest(as_array(words), unit, 0)], np.uint64)
    return torch.from_numpy(total.view(np.int64))


def faulty_kernel(kernels: Kernels, device: torch.device) -> str | None:
    """The name of the first kernel whose bits differ from the CPU's."""
    trials = chain(_trials(kernels, device), _fp8_trials(kernels, device))
    return next((name for name, theirs, ours in trials if not theirs.to(CPU).equal(ours)), None)
