"""The memory that copies need beside their two ends. Each kind is made on its first use."""

import os
from functools import cached_property
from typing import NamedTuple

import torch

from pydist.copy.cuda_streams import own_stream
from pydist.copy.memory import Memory
from pydist.core.planning.streams import ALIGN_BYTES

_LARGEST_AREA_BYTES = 8 << 20
_LARGEST_SLOT_BYTES = 4 << 20
_MOST_SLOTS = 8


class Ring(NamedTuple):
    """Pairs of slots, one pinned on the host and one on a GPU, and a stream for each pair."""

    host: Memory
    device: Memory
    streams: list[torch.cuda.Stream]


class Scratch:
    def __init__(self, nbytes: int = 2 * _MOST_SLOTS * _LARGEST_SLOT_BYTES) -> None:
        def aligned(size: int) -> int:
            return max(size // ALIGN_BYTES, 2) * ALIGN_BYTES

        self.area_bytes = aligned(min(nbytes // 3, _LARGEST_AREA_BYTES))
        self.slots = min(_MOST_SLOTS, max(os.cpu_count() or 0, 2))
        self.slot_bytes = aligned(min(nbytes // (2 * self.slots), _LARGEST_SLOT_BYTES))
        self._nbytes = nbytes
        self._areas: dict[torch.device, Memory] = {}
        self._rings: dict[torch.device, Ring] = {}

    def on(self, device: torch.device) -> Memory:
        """Three areas, for what only torch can do."""
        if device not in self._areas:
            areas = torch.empty((3, self.area_bytes), dtype=torch.uint8, device=device)
            self._areas[device] = Memory(areas.unbind(), streamed=False)
        return self._areas[device]

    def ring(self, device: torch.device) -> Ring:
        if device not in self._rings:
            shape = self.slots, self.slot_bytes
            host = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True)
            there = torch.empty_like(host, device=device)
            self._rings[device] = Ring(
                Memory(host.unbind(), streamed=False),
                Memory(there.unbind(), streamed=False),
                [own_stream(device) for _ in range(self.slots)],
            )
        return self._rings[device]

    def afresh(self) -> "Scratch":
        return Scratch(self._nbytes)

    @cached_property
    def spare(self) -> "Scratch":
        """As much again, for work whose own copies need this one."""
        return self.afresh()

    @property
    def nbytes(self) -> int:
        ring_bytes = 2 * self.slots * self.slot_bytes
        own = 3 * self.area_bytes * len(self._areas) + ring_bytes * len(self._rings)
        return own + (self.spare.nbytes if "spare" in vars(self) else 0)
