"""Copies between two sets of buffers, compiled once and replayed on any addresses.

A `Copier` sorts its copies by devices and dtypes, and gives each group the fastest kind of step:

1. A `CopyTable`, within one device, where the engine can do any conversion itself.
2. A `Crossing`, between the host and a GPU, under the same condition.
3. Otherwise a `_TorchConversion` for each part that fits in scratch.
"""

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
from pydist.copy.table import CopyTable, can_convert, has_engine
from pydist.core.dtypes import CODES, ITEMSIZES
from pydist.core.geometry.views import Ints, Views, cut_stream, indices_by_key
from pydist.core.planning.transforms import CAST, Blend, Cast, Transform

_Devices: TypeAlias = tuple[torch.device, torch.device]
"""The source's device and the destination's."""


def working_dtype(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """A dtype that holds every value of two floating dtypes."""
    return torch.float64 if torch.float64 in (first, second) else torch.float32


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
    source = spare[0].copy_(new)
    blended = spare[1].copy_(out)
    summed = spare[2]
    # lerp keeps equal ends exact, but makes a NaN of an infinity. The plain sum serves there.
    torch.mul(blended, 1 - transform.weight, out=summed).add_(source, alpha=transform.weight)
    blended.lerp_(source, transform.weight)
    is_number = torch.eq(blended, blended, out=source.view(torch.bool)[: len(out)])
    out.copy_(torch.where(is_number, blended, summed, out=blended))


def _changes_values(src: Views, dst: Views, transform: Transform) -> bool:
    """Whether copies that all have one pair of dtypes are more than a move of bytes."""
    return bool(transform.changes(src.dtype[:1], dst.dtype[:1]).any())


def _packed_starts(views: Views) -> Ints:
    """The element at which each view begins, when all are laid end to end."""
    return np.cumsum(views.numel) - views.numel


class Crossing:
    """Copies between pageable memory and a GPU, through a ring of pinned slots.

    One thread cannot fill the link. So each pair of slots has its own, which takes every n-th
    chunk: it gathers the chunk into one slot, sends it across, and scatters it from the other.

    Each side has one dtype. A value is converted on the side that lets fewer bytes cross.
    """

    def __init__(
        self, views: tuple[Views, Views], devices: _Devices, scratch: Scratch, transform: Transform
    ) -> None:
        src, dst = views
        self._is_upward = devices[0] == CPU
        self._gpu = devices[1] if self._is_upward else devices[0]
        self._ring = scratch.ring(self._gpu)

        src_itemsize, dst_itemsize = ITEMSIZES[[src.dtype[0], dst.dtype[0]]].tolist()
        self._gather_converts = dst_itemsize < src_itemsize and transform.is_cast
        self._scatter_converts = _changes_values(src, dst, transform) and not self._gather_converts
        self._itemsize = dst_itemsize if self._gather_converts else src_itemsize
        self._chunk_numel = scratch.slot_bytes // self._itemsize
        self._numel = int(src.numel.sum())

        chunk, (src, dst) = cut_stream(_packed_starts(src), self._chunk_numel, src, dst)
        offset = _packed_starts(src) % self._chunk_numel * self._itemsize
        crossing_dtype = dst.dtype if self._gather_converts else src.dtype
        slots = Views.packed(chunk % scratch.slots, crossing_dtype, offset, src.shape)
        self._gather = CopyTable(src, slots, devices[0], converts=self._gather_converts)
        self._scatter = CopyTable(slots, dst, devices[1], converts=self._scatter_converts)

    def run(self, src: Memory, dst: Memory, transform: Transform) -> None:
        # The threads' streams must find the addresses uploaded, and the caller's work done.
        gpu_side = dst if self._is_upward else src
        gpu_side.addresses_on(self._gpu)
        self._ring.device.addresses_on(self._gpu)
        torch.cuda.current_stream(self._gpu).synchronize()

        chunks = -(-self._numel // self._chunk_numel)
        busy_slots = min(len(self._ring.streams), chunks)
        with ThreadPoolExecutor(busy_slots) as pool:
            futures = [
                pool.submit(self._carry, slot, src, dst, transform) for slot in range(1, busy_slots)
            ]
            self._carry(0, src, dst, transform)
            for future in futures:
                future.result()

    def _carry(self, slot: int, src: Memory, dst: Memory, transform: Transform) -> None:
        """Move all the chunks that go through one pair of slots."""
        host, device, streams = self._ring
        near, far = (host, device) if self._is_upward else (device, host)
        wait = streams[slot].synchronize
        ring_numel = len(streams) * self._chunk_numel
        with on_stream(streams[slot]), torch.inference_mode():
            for begin in range(slot * self._chunk_numel, self._numel, ring_numel):
                end = min(begin + self._chunk_numel, self._numel)
                # A table counts elements if it converts, and bytes if it does not.
                in_bytes = begin * self._itemsize, end * self._itemsize
                gathered = (begin, end) if self._gather_converts else in_bytes
                scattered = (begin, end) if self._scatter_converts else in_bytes
                size = in_bytes[1] - in_bytes[0]

                self._gather.run(src, near, CAST, gathered)
                far.tensors[slot][:size].copy_(near.tensors[slot][:size], non_blocking=True)
                if not self._is_upward:
                    wait()
                self._scatter.run(far, dst, transform, scattered)
                wait()


@cache
def _ring_is_sound(gpu: torch.device) -> bool:
    """Whether many small chunks go to a GPU and back as `Tensor.to` moves them."""
    values = torch.arange(9999, dtype=torch.int64, device=CPU)
    on_gpu = torch.zeros_like(values, device=gpu)
    returned = torch.zeros_like(values)
    scratch = Scratch(1 << 15)
    views = Views.packed(0, np.array([CODES["int64"]]), 0, np.array([values.shape]))
    for src, dst, devices in ((values, on_gpu, (CPU, gpu)), (on_gpu, returned, (gpu, CPU))):
        Crossing((views, views), devices, scratch, CAST).run(Memory([src]), Memory([dst]), CAST)
    return on_gpu.to(CPU).equal(values) and returned.equal(values)


class _TorchConversion(NamedTuple):
    """Gathers into scratch, lets torch convert or move all of that at once, and scatters."""

    src_scratch: Memory
    dst_scratch: Memory
    gather: CopyTable
    gather_old: CopyTable | None
    """Fetches the destination's values into `out`, for a transform that reads them."""
    scatter: CopyTable
    is_move: bool
    """Whether the values only go to another device."""
    new: Tensor
    out: Tensor
    spare: Tensor
    """These three are the arguments of `convert`, as views of the scratch."""

    def run(self, src: Memory, dst: Memory, transform: Transform) -> None:
        self.gather.run(src, self.src_scratch)
        if self.gather_old:
            self.gather_old.run(dst, self.dst_scratch)
        convert(CAST if self.is_move else transform, self.new, self.out, self.spare)
        self.scatter.run(self.dst_scratch, dst)


def _torch_conversions(
    src: Views, dst: Views, devices: _Devices, scratch: Scratch, transform: Transform
) -> Iterator[_TorchConversion]:
    """Cut copies that have one pair of dtypes and of devices into parts that fit in scratch."""
    src_device, dst_device = devices
    src_scratch = scratch.on(src_device)
    dst_scratch = scratch.on(dst_device)
    is_move = not _changes_values(src, dst, transform)
    reads_old = transform.reads_destination and not is_move
    src_dtype = DTYPES[src.dtype[0]]
    dst_dtype = DTYPES[dst.dtype[0]]
    working = working_dtype(src_dtype, dst_dtype)
    spare_rows = transform.spare_values
    widest_bytes = max(src_dtype.itemsize, dst_dtype.itemsize, spare_rows * working.itemsize)

    part, (src, dst) = cut_stream(_packed_starts(src), scratch.area_bytes // widest_bytes, src, dst)
    for _, index in indices_by_key(part):
        src_part, dst_part = src[index], dst[index]
        starts = _packed_starts(src_part)
        numel = int(src_part.numel.sum())
        # Scratch area 0 has the new values, 1 the results, and 2 the spare rows.
        new = Views.packed(0, src_part.dtype, starts * src_dtype.itemsize, src_part.shape)
        out = Views.packed(1, dst_part.dtype, starts * dst_dtype.itemsize, src_part.shape)
        spare = dst_scratch.tensors[2].view(working)[: spare_rows * numel]
        yield _TorchConversion(
            src_scratch=src_scratch,
            dst_scratch=dst_scratch,
            gather=CopyTable(src_part, new, src_device),
            gather_old=CopyTable(dst_part, out, dst_device) if reads_old else None,
            scatter=CopyTable(out, dst_part, dst_device),
            is_move=is_move,
            new=src_scratch.tensors[0].view(src_dtype)[:numel],
            out=dst_scratch.tensors[1].view(dst_dtype)[:numel],
            spare=spare.view(spare_rows, numel),
        )


_CopyStep: TypeAlias = CopyTable | Crossing | _TorchConversion


def _fastest_steps(
    src: Views, dst: Views, devices: _Devices, scratch: Scratch, transform: Transform
) -> Iterable[_CopyStep]:
    """The steps for copies with one pair of dtypes, which change their values or their device."""
    needs_torch = _changes_values(src, dst, transform) and not can_convert(src, dst, transform)
    if all(map(has_engine, devices)) and not needs_torch:
        if devices[0] == devices[1]:
            return [CopyTable(src, dst, devices[0], converts=True)]
        if CPU in devices:
            gpu = devices[1] if devices[0] == CPU else devices[0]
            if _ring_is_sound(gpu):
                return [Crossing((src, dst), devices, scratch, transform)]
            do_without(f"pydist's pinned ring is wrong on {gpu}; please report it")
    return _torch_conversions(src, dst, devices, scratch, transform)


def _steps_between(
    src: Views, dst: Views, devices: _Devices, scratch: Scratch, transform: Transform
) -> Iterator[_CopyStep]:
    """The steps for all copies between one pair of devices."""
    # Plain moves of bytes share one table, under the key -1. The rest go by their pair of dtypes.
    is_plain = ~transform.changes(src.dtype, dst.dtype) & (devices[0] == devices[1])
    for key, index in indices_by_key(np.where(is_plain, -1, src.dtype * len(DTYPES) + dst.dtype)):
        if key < 0:
            yield CopyTable(src[index], dst[index], devices[0])
        else:
            yield from _fastest_steps(src[index], dst[index], devices, scratch, transform)


class Copier:
    """Copies each source view to the destination view in the same row.

    It runs with any memories that have the signatures of those that it was made with, and with any
    transform of the same type.
    """

    def __init__(
        self,
        views: tuple[Views, Views],
        memories: tuple[Memory, Memory],
        scratch: Scratch,
        transform: Transform = CAST,
    ) -> None:
        self._steps: list[_CopyStep] = []
        src, dst = views
        if not len(src):
            return
        src_memory, dst_memory = memories
        src, dst = src_memory.locate(src, dst)
        dst, src = dst_memory.locate(dst, src)

        src_devices, src_device_of = src_memory.device_numbers
        dst_devices, dst_device_of = dst_memory.device_numbers
        device_pairs = src_device_of[src.buffer] * len(dst_devices) + dst_device_of[dst.buffer]
        for pair, index in indices_by_key(device_pairs):
            src_number, dst_number = divmod(pair, len(dst_devices))
            devices = src_devices[src_number], dst_devices[dst_number]
            self._steps += _steps_between(src[index], dst[index], devices, scratch, transform)

    def run(self, src: Memory, dst: Memory, transform: Transform = CAST) -> None:
        for step in self._steps:
            step.run(src, dst, transform)
