"""Copies between two sets of buffers, compiled once and replayed on any addresses."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pydist.copy.convert import convert, working_dtype
from pydist.copy.crossing import Crossing, is_sound
from pydist.copy.kernels import do_without
from pydist.copy.memory import CPU, DTYPES, Memory
from pydist.copy.scratch import Scratch
from pydist.copy.table import Table, can_convert, has_engine
from pydist.core.geometry.views import Views, cut_stream, groups
from pydist.core.planning.transforms import CAST, Transform

_Devices: TypeAlias = tuple[torch.device, torch.device]


class _Conversion(NamedTuple):
    """Gather into scratch, let torch convert or move all of it at once, and scatter."""

    near: Memory
    far: Memory
    gather: Table
    gather_old: Table | None
    scatter: Table
    is_move: bool
    new: Tensor
    out: Tensor
    spare: Tensor

    def run(self, src: Memory, dst: Memory, transform: Transform) -> None:
        self.gather.run(src, self.near)
        if self.gather_old:
            self.gather_old.run(dst, self.far)
        convert(CAST if self.is_move else transform, self.new, self.out, self.spare)
        self.scatter.run(self.far, dst)


def _conversions(
    src: Views, dst: Views, devices: _Devices, scratch: Scratch, transform: Transform
) -> Iterator[_Conversion]:
    """Copies that all have the same pair of dtypes and of devices."""
    near, far = map(scratch.on, devices)
    is_move = not transform.changes(src.dtype[:1], dst.dtype[:1]).any()
    before, after = DTYPES[src.dtype[0]], DTYPES[dst.dtype[0]]
    working, rows = working_dtype(before, after), transform.spare_values
    step = scratch.area_bytes // max(before.itemsize, after.itemsize, rows * working.itemsize)
    number, (src, dst) = cut_stream(np.cumsum(src.numel) - src.numel, step, src, dst)
    for _, index in groups(number):
        a, b = src[index], dst[index]
        begins, size = np.cumsum(a.numel) - a.numel, int(a.numel.sum())
        new = Views.packed(0, a.dtype, begins * before.itemsize, a.shape)
        out = Views.packed(1, b.dtype, begins * after.itemsize, a.shape)
        yield _Conversion(
            near,
            far,
            Table(a, new, devices[0]),
            Table(b, out, devices[1]) if transform.reads_destination and not is_move else None,
            Table(out, b, devices[1]),
            is_move,
            near.tensors[0].view(before)[:size],
            far.tensors[1].view(after)[:size],
            far.tensors[2].view(working)[: rows * size].view(rows, size),
        )


def _steps(
    src: Views, dst: Views, devices: _Devices, scratch: Scratch, transform: Transform
) -> Iterable[Table | Crossing | _Conversion]:
    """The fastest way for copies that are more than a move of bytes within a device."""
    changes = transform.changes(src.dtype[:1], dst.dtype[:1]).any()
    if all(map(has_engine, devices)) and (not changes or can_convert(src, dst, transform)):
        if devices[0] == devices[1]:
            return [Table(src, dst, devices[0], converts=True)]
        if CPU in devices:
            if is_sound(gpu := devices[devices[0] == CPU]):
                return [Crossing((src, dst), devices, scratch, transform)]
            do_without(f"pydist's pinned ring is wrong on {gpu}; please report it")
    return _conversions(src, dst, devices, scratch, transform)


class Copier:
    """Runs with any memories of the same signatures, and any transform of the same type."""

    def __init__(
        self,
        views: tuple[Views, Views],
        memories: tuple[Memory, Memory],
        scratch: Scratch,
        transform: Transform = CAST,
    ) -> None:
        self._steps: list[Table | Crossing | _Conversion] = []
        if not len(views[0]):
            return
        src, dst = memories[0].locate(*views)
        dst, src = memories[1].locate(dst, src)
        (src_devices, src_on), (dst_devices, dst_on) = (m.device_numbers for m in memories)
        for pair, index in groups(src_on[src.buffer] * len(dst_devices) + dst_on[dst.buffer]):
            devices = src_devices[pair // len(dst_devices)], dst_devices[pair % len(dst_devices)]
            a, b = src[index], dst[index]
            plain = ~transform.changes(a.dtype, b.dtype) & (devices[0] == devices[1])
            for kind, alike in groups(np.where(plain, -1, a.dtype * len(DTYPES) + b.dtype)):
                if kind < 0:
                    self._steps.append(Table(a[alike], b[alike], devices[0]))
                else:
                    self._steps += _steps(a[alike], b[alike], devices, scratch, transform)

    def run(self, src: Memory, dst: Memory, transform: Transform = CAST) -> None:
        for step in self._steps:
            step.run(src, dst, transform)
