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
_AREAS = 3


class PinnedRing(NamedTuple):
    """Pairs of slots, one pinned on the host and one on a GPU, and a stream for each pair."""

    host: Memory
    device: Memory
    streams: list[torch.cuda.Stream]


class Scratch:
    """Areas and rings for each device, of which each takes about `nbytes` at most."""

    def __init__(self, nbytes: int = 2 * _MOST_SLOTS * _LARGEST_SLOT_BYTES) -> None:
        def aligned(size: int) -> int:
            return max(size // ALIGN_BYTES, 2) * ALIGN_BYTES

        self.area_bytes = aligned(min(nbytes // _AREAS, _LARGEST_AREA_BYTES))
        self.slots = min(_MOST_SLOTS, max(os.cpu_count() or 0, 2))
        self.slot_bytes = aligned(min(nbytes // (2 * self.slots), _LARGEST_SLOT_BYTES))
        self._nbytes = nbytes
        self._areas: dict[torch.device, Memory] = {}
        self._rings: dict[torch.device, PinnedRing] = {}

    def on(self, device: torch.device) -> Memory:
        """Three buffers of `area_bytes` on a device, for the work that only torch can do."""
        if device not in self._areas:
            areas = torch.empty((_AREAS, self.area_bytes), dtype=torch.uint8, device=device)
            self._areas[device] = Memory(areas.unbind(), streamed=False)
        return self._areas[device]

    def ring(self, device: torch.device) -> PinnedRing:
        """The slots through which copies cross between the host and this GPU."""
        if device not in self._rings:
            shape = self.slots, self.slot_bytes
            host = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True)
            on_gpu = torch.empty_like(host, device=device)
            self._rings[device] = PinnedRing(
                Memory(host.unbind(), streamed=False),
                Memory(on_gpu.unbind(), streamed=False),
                [own_stream(device) for _ in range(self.slots)],
            )
        return self._rings[device]

    def afresh(self) -> "Scratch":
        """Another scratch of the same size, which shares no memory with this one."""
        return Scratch(self._nbytes)

    @cached_property
    def spare(self) -> "Scratch":
        """A second scratch, to hold data whose own copies need the first."""
        return self.afresh()

    @property
    def nbytes(self) -> int:
        """How much has been allocated so far."""
        ring_bytes = 2 * self.slots * self.slot_bytes
        total = _AREAS * self.area_bytes * len(self._areas) + ring_bytes * len(self._rings)
        if "spare" in vars(self):
            total += self.spare.nbytes
        return total
