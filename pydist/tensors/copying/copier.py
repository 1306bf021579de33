"""Copies between two sets of buffers, compiled once and replayed on any addresses."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydist import _native
from pydist.core import dtypes
from pydist.core.geometry.views import Views, cut_stream, groups
from pydist.core.planning.schedule import ALIGN_BYTES
from pydist.tensors.copying import fallback
from pydist.tensors.copying.kernels import kernels_for
from pydist.tensors.copying.memory import DTYPES, Memory

_LARGEST_AREA_BYTES = 8 << 20
_CASTABLE = [dtypes.CODES[name] for name in dtypes.CASTABLE]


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
        self.area_bytes = max(area_bytes // ALIGN_BYTES, 1) * ALIGN_BYTES
        self._areas: dict[torch.device, Memory] = {}

    def on(self, device: torch.device) -> Memory:
        if device not in self._areas:
            areas = torch.empty((3, self.area_bytes), dtype=torch.uint8, device=device)
            self._areas[device] = Memory(areas.unbind(), streamed=False)
        return self._areas[device]

    @property
    def nbytes(self) -> int:
        return 3 * self.area_bytes * len(self._areas)


class _Relay(NamedTuple):
    """Gather into scratch, let torch cast, move or blend all of it at once, and scatter."""

    near: Memory
    far: Memory
    gather: _Table
    gather_old: _Table | None
    scatter: _Table
    gathered: Tensor
    new: Tensor
    old: Tensor

    def run(self, src: Memory, dst: Memory, blend: float | None) -> None:
        self.gather.run(src, self.near)
        self.new.copy_(self.gathered)
        if self.gather_old and blend is not None:
            self.gather_old.run(dst, self.far)
            torch.lerp(self.old, self.new, blend, out=self.new)
        self.scatter.run(self.far, dst)


def _relays(
    src: Views, dst: Views, devices: list[torch.device], scratch: Scratch, blending: bool
) -> list[_Relay]:
    """Copies that all have the same pair of dtypes and of devices."""
    near, far = map(scratch.on, devices)
    step = scratch.area_bytes // int(dtypes.ITEMSIZES[[src.dtype[0], dst.dtype[0]]].max())
    number, (src, dst) = cut_stream(np.cumsum(src.numel) - src.numel, step, src, dst)
    relays = []
    for _, index in groups(number):
        a, b = src[index], dst[index]
        ends, packed, flat = np.cumsum(a.numel), [], []
        for area, (memory, dtype) in enumerate([(near, a.dtype), (far, b.dtype), (far, b.dtype)]):
            offset = (ends - a.numel) * dtypes.ITEMSIZES[dtype]
            packed.append(Views.packed(area, dtype, offset, a.shape))
            flat.append(memory.tensors[area].view(DTYPES[dtype[0]])[: ends[-1]])
        gather_old = _Table(b, packed[2], devices[1]) if blending else None
        gather, scatter = _Table(a, packed[0], devices[0]), _Table(packed[1], b, devices[1])
        relays.append(_Relay(near, far, gather, gather_old, scatter, *flat))
    return relays


class Copier:
    """Runs on any memories that have the signatures of the two it was made for."""

    def __init__(
        self,
        views: tuple[Views, Views],
        memories: tuple[Memory, Memory],
        scratch: Scratch,
        *,
        blending: bool = False,
    ) -> None:
        self._tables: list[_Table] = []
        self._relays: list[_Relay] = []
        if not len(views[0]):
            return
        src, dst = memories[0].locate(*views)
        dst, src = memories[1].locate(dst, src)
        (src_devices, src_on), (dst_devices, dst_on) = (m.device_numbers for m in memories)
        for pair, index in groups(src_on[src.buffer] * len(dst_devices) + dst_on[dst.buffer]):
            devices = [src_devices[pair // len(dst_devices)], dst_devices[pair % len(dst_devices)]]
            a, b = src[index], dst[index]
            blended = np.isin(b.dtype, _CASTABLE) if blending else np.zeros(len(b), bool)
            plain = (a.dtype == b.dtype) & ~blended & (devices[0] == devices[1])
            for kind, alike in groups(np.where(plain, -1, a.dtype * len(DTYPES) + b.dtype)):
                if kind < 0:
                    self._tables.append(_Table(a[alike], b[alike], devices[0]))
                else:
                    self._relays += _relays(a[alike], b[alike], devices, scratch, blended[alike[0]])

    def run(self, src: Memory, dst: Memory, blend: float | None = None) -> None:
        for table in self._tables:
            table.run(src, dst)
        for relay in self._relays:
            relay.run(src, dst, blend)
