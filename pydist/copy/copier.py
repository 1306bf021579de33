"""Copies between two sets of buffers, compiled once and replayed on any addresses."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, singledispatch
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pydist.copy.cuda_streams import on_stream
from pydist.copy.kernels import do_without
from pydist.copy.memory import CPU, DTYPES, Memory
from pydist.copy.scratch import Scratch
from pydist.copy.table import Table, can_convert, has_engine
from pydist.core.dtypes import CODES, ITEMSIZES
from pydist.core.geometry.views import Views, cut_stream, groups
from pydist.core.planning.transforms import CAST, Blend, Cast, Transform


def working_dtype(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """Holds every value of two floating dtypes."""
    return torch.float64 if torch.float64 in (a, b) else torch.float32


@singledispatch
def convert(transform: Transform, new: Tensor, out: Tensor, spare: Tensor) -> None:
    """Write `out` from `new`, which may have another dtype and device. Nothing is allocated.

    `out` holds the old values if the transform reads them. `spare` has a row for each of its
    spare values, in the working dtype and on the device of `out`.
    """
    raise NotImplementedError(f"{transform} has no arithmetic")


@convert.register
def _cast(transform: Cast, new: Tensor, out: Tensor, spare: Tensor) -> None:
    out.copy_(new)


@convert.register
def _blend(transform: Blend, new: Tensor, out: Tensor, spare: Tensor) -> None:
    source, blended, summed = spare[0].copy_(new), spare[1].copy_(out), spare[2]
    # lerp keeps equal ends exact, but makes a NaN of an infinity. The plain sum serves there.
    torch.mul(blended, 1 - transform.weight, out=summed).add_(source, alpha=transform.weight)
    blended.lerp_(source, transform.weight)
    is_number = torch.eq(blended, blended, out=source.view(torch.bool)[: len(out)])
    out.copy_(torch.where(is_number, blended, summed, out=blended))


class Crossing:
    """Each side has one dtype. A value is converted on the side that lets fewer bytes cross."""

    def __init__(
        self,
        views: tuple[Views, Views],
        devices: tuple[torch.device, torch.device],
        scratch: Scratch,
        transform: Transform,
    ) -> None:
        src, dst = views
        self._gpu, self._is_upward = devices[devices[0] == CPU], devices[0] == CPU
        self._ring = scratch.ring(self._gpu)
        changes = bool(transform.changes(src.dtype[:1], dst.dtype[:1]).any())
        before, after = ITEMSIZES[[src.dtype[0], dst.dtype[0]]].tolist()
        is_early = after < before and not transform.reads_destination
        self._itemsize = after if is_early else before
        self._step, self._numel = scratch.slot_bytes // self._itemsize, int(src.numel.sum())
        chunk, (src, dst) = cut_stream(np.cumsum(src.numel) - src.numel, self._step, src, dst)
        offset = (np.cumsum(src.numel) - src.numel) % self._step * self._itemsize
        wire = (dst if is_early else src).dtype
        slots = Views.packed(chunk % scratch.slots, wire, offset, src.shape)
        self._converts = is_early, changes and not is_early
        self._gather = Table(src, slots, devices[0], converts=self._converts[0])
        self._scatter = Table(slots, dst, devices[1], converts=self._converts[1])

    def _carry(self, slot: int, src: Memory, dst: Memory, transform: Transform) -> None:
        host, device, streams = self._ring
        near, far = (host, device) if self._is_upward else (device, host)
        wait = streams[slot].synchronize
        with on_stream(streams[slot]), torch.inference_mode():
            for low in range(slot * self._step, self._numel, len(streams) * self._step):
                high = min(low + self._step, self._numel)
                in_bytes = low * self._itemsize, high * self._itemsize
                first, second = ((low, high) if each else in_bytes for each in self._converts)
                self._gather.run(src, near, CAST, first)
                size = in_bytes[1] - in_bytes[0]
                far.tensors[slot][:size].copy_(near.tensors[slot][:size], non_blocking=True)
                if not self._is_upward:
                    wait()
                self._scatter.run(far, dst, transform, second)
                wait()

    def run(self, src: Memory, dst: Memory, transform: Transform) -> None:
        for memory in (dst if self._is_upward else src, self._ring.device):
            memory.addresses_on(self._gpu)
        torch.cuda.current_stream(self._gpu).synchronize()
        busy = min(len(self._ring.streams), -(-self._numel // self._step))
        with ThreadPoolExecutor(busy) as pool:
            others = [pool.submit(self._carry, n, src, dst, transform) for n in range(1, busy)]
            self._carry(0, src, dst, transform)
            for other in others:
                other.result()


@cache
def is_sound(device: torch.device) -> bool:
    """Whether many small chunks go there and back as `Tensor.to` moves them."""
    values, scratch = torch.arange(9999, dtype=torch.int64, device=CPU), Scratch(1 << 15)
    there, back = torch.zeros_like(values, device=device), torch.zeros_like(values)
    views = Views.packed(0, np.array([CODES["int64"]]), 0, np.array([values.shape]))
    for src, dst, devices in ((values, there, (CPU, device)), (there, back, (device, CPU))):
        Crossing((views, views), devices, scratch, CAST).run(Memory([src]), Memory([dst]), CAST)
    return there.to(CPU).equal(values) and back.equal(values)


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
