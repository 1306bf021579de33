"""Copies a state's tensors to the host, so that training can go on while they are written."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from pydist.checkpoint.state.collecting import Collected
from pydist.copy import storage
from pydist.copy.copier import Copier
from pydist.copy.memory import Memory, identity
from pydist.copy.scratch import Scratch
from pydist.core.dtypes import CODES, dtype_name
from pydist.core.geometry.partition import round_up
from pydist.core.geometry.views import Views

_PART_BYTES = 1 << 30
"""torch rounds pinned memory up to a power of two."""
_ALIGNMENT_BYTES = 64


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """A GPU copies straight into pinned memory. On the host, one table writes past the cache."""
    for tensor, copy in (pair for pair in pairs if not pair[0].is_cpu):
        copy.copy_(tensor, non_blocking=True)
    if near := [pair for pair in pairs if pair[0].is_cpu]:
        src, dst = map(Memory, zip(*near, strict=True))
        rows = np.array([[CODES[dtype_name(x.dtype)], x.numel()] for x, _ in near])
        views = Views.packed(np.arange(len(near)), rows[:, 0], 0, rows[:, 1:])
        Copier((views, views), (src, dst), Scratch()).run(src, dst)
    for device in {tensor.device for tensor, _ in pairs if not tensor.is_cpu}:
        torch.accelerator.current_stream(device).synchronize()


@dataclass
class Spare:
    """What one owner's background saves share. Fresh memory costs more than the copy into it."""

    _parts: list[Tensor] = field(default_factory=list)

    def _part(self, number: int, nbytes: int, gpu: torch.device | None) -> Tensor:
        if number < len(self._parts) and len(self._parts[number]) >= nbytes:
            return self._parts[number]
        del self._parts[number:]
        if gpu is None:
            self._parts.append(storage.empty(nbytes, torch.uint8, "cpu"))
        else:
            with torch.cuda.device(gpu):  # Pinning makes a context on the current one.
                self._parts.append(
                    torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
                )
        return self._parts[number]

    @torch.no_grad()
    def snapshot(self, collected: Collected) -> Collected:
        """The same state, with copies in this memory for its tensors."""
        live = {}
        for bundle in collected.bundles.values():
            live.update({identity(tensor): tensor for tensor in bundle.tensors.values()})
        gpu = next((tensor.device for tensor in live.values() if tensor.is_cuda), None)

        left_bytes = sum(round_up(tensor.nbytes, _ALIGNMENT_BYTES) for tensor in live.values())
        room = torch.empty(0, dtype=torch.uint8, device="cpu")
        parts_used = 0
        copies = {}
        for key, tensor in live.items():
            nbytes = round_up(tensor.nbytes, _ALIGNMENT_BYTES)
            if len(room) < nbytes:
                room = self._part(parts_used, max(min(left_bytes, _PART_BYTES), nbytes), gpu)
                parts_used += 1
            copies[key] = room[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            room = room[nbytes:]
            left_bytes -= nbytes
        _copy([(tensor, copies[key]) for key, tensor in live.items() if tensor.numel()])

        bundles = {}
        for folder, bundle in collected.bundles.items():
            tensors = {name: copies[identity(tensor)] for name, tensor in bundle.tensors.items()}
            bundles[folder] = bundle._replace(tensors=tensors, weights=None)
        return collected._replace(bundles=bundles)


_spares: WeakKeyDictionary[torch.nn.Module, list[Spare]] = WeakKeyDictionary()


def idle_spares(owner: torch.nn.Module | None) -> list[Spare]:
    """An owner's memory that no save is using. It lives as long as the owner.

    A save takes its memory out of this list, and only its thread puts it back, once it has ended.
    So no snapshot can land in memory that is still being written to disk.
    """
    return [] if owner is None else _spares.setdefault(owner, [])
