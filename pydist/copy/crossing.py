"""Copies between pageable memory and a GPU, through a ring of pinned slots.

One thread cannot fill the link. So each pair of slots has its own, which takes every n-th chunk:
it gathers the chunk into one slot, sends it across, and scatters it from the other.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch

from pydist.copy.cuda_streams import on_stream
from pydist.copy.memory import CPU, Memory
from pydist.copy.scratch import Scratch
from pydist.copy.table import Table
from pydist.core.dtypes import CODES, ITEMSIZES
from pydist.core.geometry.views import Views, cut_stream
from pydist.core.planning.transforms import CAST, Transform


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
