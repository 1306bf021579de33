"""Copies a state's tensors to the host, so that training can go on while they are written."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pydist.core.geometry.partition import round_up
from pydist.shell.state.collecting import Collected
from pydist.shell.sync.started import Started
from pydist.tensors.copying import storage
from pydist.tensors.copying.memory import identity

_PART_BYTES = 1 << 30
"""torch rounds pinned memory up to a power of two."""


@dataclass
class Spare:
    """What one owner's background saves share. Fresh memory costs more than the copy into it."""

    started: Started[None] | None = None
    _parts: list[Tensor] = field(default_factory=list)

    def _part(self, number: int, nbytes: int, is_pinned: bool) -> Tensor:
        if number == len(self._parts) or len(self._parts[number]) < nbytes:
            self._parts[number:] = [
                torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
                if is_pinned
                else storage.empty(nbytes, torch.uint8, "cpu")
            ]
        return self._parts[number]

    @torch.no_grad()
    def snapshot(self, collected: Collected) -> Collected:
        live = {identity(x): x for its in collected.bundles.values() for x in its.tensors.values()}
        gpus = {tensor.device for tensor in live.values() if not tensor.is_cpu}
        is_pinned = any(device.type == "cuda" for device in gpus)
        left = sum(round_up(tensor.nbytes, 64) for tensor in live.values())
        copies, room, count = {}, torch.empty(0, dtype=torch.uint8, device="cpu"), 0
        for key, tensor in live.items():
            if len(room) < (size := round_up(tensor.nbytes, 64)):
                room, count = (
                    self._part(count, max(min(left, _PART_BYTES), size), is_pinned),
                    count + 1,
                )
            copy = room[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            copies[key], room, left = (
                copy.copy_(tensor, non_blocking=is_pinned),
                room[size:],
                left - size,
            )
        for device in gpus:
            torch.accelerator.current_stream(device).synchronize()
        bundles = {
            folder: its._replace(tensors={n: copies[identity(x)] for n, x in its.tensors.items()})
            for folder, its in collected.bundles.items()
        }
        return collected._replace(bundles=bundles)


_spares: WeakKeyDictionary[object, Spare] = WeakKeyDictionary()


def spare_of(owner: torch.nn.Module | None) -> Spare:
    """It lives as long as its owner."""
    return Spare() if owner is None else _spares.setdefault(owner, Spare())
