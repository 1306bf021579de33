"""Copies between two sets of buffers, compiled once and replayed on any addresses."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydist import _native
from pydist.core.geometry.views import Views, cut_stream, groups
from pydist.core.planning.schedule import ALIGN_BYTES
from pydist.core.planning.transforms import CAST, Transform
from pydist.tensors.copying import fallback
from pydist.tensors.copying.convert import convert, working_dtype
from pydist.tensors.copying.kernels import kernels_for
from pydist.tensors.copying.memory import DTYPES, Memory

_LARGEST_AREA_BYTES = 8 << 20


class _Table:
    """Byte copies on one device: a single call or launch, however many there are."""

    def __init__(self, src: Views, dst: Views, device: torch.device) -> None:
        self._native = _native.Table(src.as_bytes(), dst.as_bytes())
        self._device = device
        if device.type != "cpu":
            self._kernels, self._rows = kernels_for(device), self._native.rows()
            if self._kernels:
                self._rows_on_device = torch.from_numpy(self._rows).to(device)

    def run(self, src: Memory, dst: Memory) -> None:
        if self._device.type == "cpu":
            self._native.copy(src.on_host, dst.on_host, (torch.get_num_threads(), dst.is_streamed))
            return
        self._native.check(src.sizes_bytes, dst.sizes_bytes)
        if self._kernels is None:
            fallback.copy_table(self._rows, src, dst)
            return
        bases = (memory.addresses_on(self._device) for memory in (src, dst))
        self._kernels.copy_strided(self._rows_on_device, int(self._rows[-1, 7]), *bases)


class Scratch:
    """Three areas on each device that needs them, for what a byte copy cannot do."""

    def __init__(self, nbytes: int = 3 * _LARGEST_AREA_BYTES) -> None:
        area_bytes = min(nbytes // 3, _LARGEST_AREA_BYTES)
        self.area_bytes = max(area_bytes // ALIGN_BYTES, 2) * ALIGN_BYTES
        self._areas: dict[torch.device, Memory] = {}

    def on(self, device: torch.device) -> Memory:
        if device not in self._areas:
            areas = torch.empty((3, self.area_bytes), dtype=torch.uint8, device=device)
            self._areas[device] = Memory(areas.unbind(), streamed=False)
        return self._areas[device]

    @property
    def nbytes(self) -> int:
        return 3 * self.area_bytes * len(self._areas)


class _Conversion(NamedTuple):
    """Gather into scratch, let torch convert or move all of it at once, and scatter."""

    near: Memory
    far: Memory
    gather: _Table
    gather_old: _Table | None
    scatter: _Table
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
    src: Views, dst: Views, devices: list[torch.device], scratch: Scratch, transform: Transform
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
            _Table(a, new, devices[0]),
            _Table(b, out, devices[1]) if transform.reads_destination and not is_move else None,
            _Table(out, b, devices[1]),
            is_move,
            near.tensors[0].view(before)[:size],
            far.tensors[1].view(after)[:size],
            far.tensors[2].view(working)[: rows * size].view(rows, size),
        )


class Copier:
    """Runs with any memories of the same signatures, and any transform of the same type."""

    def __init__(
        self,
        views: tuple[Views, Views],
        memories: tuple[Memory, Memory],
        scratch: Scratch,
        transform: Transform = CAST,
    ) -> None:
        self._tables: list[_Table] = []
        self._conversions: list[_Conversion] = []
        if not len(views[0]):
            return
        src, dst = memories[0].locate(*views)
        dst, src = memories[1].locate(dst, src)
        (src_devices, src_on), (dst_devices, dst_on) = (m.device_numbers for m in memories)
        for pair, index in groups(src_on[src.buffer] * len(dst_devices) + dst_on[dst.buffer]):
            devices = [src_devices[pair // len(dst_devices)], dst_devices[pair % len(dst_devices)]]
            a, b = src[index], dst[index]
            plain = ~transform.changes(a.dtype, b.dtype) & (devices[0] == devices[1])
            for kind, alike in groups(np.where(plain, -1, a.dtype * len(DTYPES) + b.dtype)):
                if kind < 0:
                    self._tables.append(_Table(a[alike], b[alike], devices[0]))
                else:
                    self._conversions += _conversions(
                        a[alike], b[alike], devices, scratch, transform
                    )

    def run(self, src: Memory, dst: Memory, transform: Transform = CAST) -> None:
        for table in self._tables:
            table.run(src, dst)
        for conversion in self._conversions:
            conversion.run(src, dst, transform)
