"""Copies a state's tensors to the host, so that training can go on while they are written."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from pydist.core.dtypes import CODES, dtype_name
from pydist.core.geometry.partition import round_up
from pydist.core.geometry.views import Views
from pydist.shell.state.collecting import Collected
from pydist.shell.sync.started import Started
from pydist.tensors.copying import storage
from pydist.tensors.copying.copier import Copier
from pydist.tensors.copying.memory import Memory, identity
from pydist.tensors.copying.scratch import Scratch

_PART_BYTES = 1 << 30
"""torch rounds pinned memory up to a power of two."""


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

    started: Started[None] | None = None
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
        live = {identity(x): x for its in collected.bundles.values() for x in its.tensors.values()}
        gpu = next((tensor.device for tensor in live.values() if tensor.is_cuda), None)
        left = sum(round_up(tensor.nbytes, 64) for tensor in live.values())
        copies, room, count = {}, torch.empty(0, dtype=torch.uint8, device="cpu"), 0
        for key, tensor in live.items():
            if len(room) < (size := round_up(tensor.nbytes, 64)):
                room = self._part(count, max(min(left, _PART_BYTES), size), gpu)
                count += 1
            copies[key] = room[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            room, left = room[size:], left - size
        _copy([(x, copies[key]) for key, x in live.items() if x.numel()])
        bundles = {
            folder: its._replace(tensors={n: copies[identity(x)] for n, x in its.tensors.items()})
            for folder, its in collected.bundles.items()
        }
        return collected._replace(bundles=bundles)


_spares: WeakKeyDictionary[object, Spare] = WeakKeyDictionary()


def spare_of(owner: torch.nn.Module | None) -> Spare:
    """It lives as long as its owner."""
    return Spare() if owner is None else _spares.setdefault(owner, Spare())
