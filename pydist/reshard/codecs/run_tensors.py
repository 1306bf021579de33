"""The tensors of one run, and what is done to their values."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat

import torch
from torch import Tensor

from pydist.copy.memory import CPU, Memory
from pydist.copy.spans import Joined
from pydist.copy.table import has_engine
from pydist.core.geometry.series import Members
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.transforms import CAST, Transform
from pydist.weights.binding.binding import BoundTensors
from pydist.weights.binding.lease import first_change


@dataclass(frozen=True, eq=False)
class RunTensors:
    work: RankWork
    src: BoundTensors
    dst: BoundTensors
    transform: Transform = CAST

    @property
    def accelerators(self) -> list[torch.device]:
        devices = dict.fromkeys(
            self.src.memory.device_numbers[0] + self.dst.memory.device_numbers[0]
        )
        return [device for device in devices if device.type != "cpu"]

    def change(self) -> str | None:
        """What the caller of a started run can be seen to have done to its tensors."""
        return first_change([self.src.lease, self.dst.lease])

    @property
    def signature(self) -> object:
        return self.src.memory.signature, self.dst.memory.signature, type(self.transform)

    @cached_property
    def own(self) -> Tensor | None:
        """What the encoding makes of the source for this run: FP8's bins."""
        if not self.work.scaling:
            return None
        device = device_for_own(self.src.memory)
        return torch.zeros(self.work.scaling.bins, dtype=torch.float32, device=device)

    @cached_property
    def source(self) -> Memory:
        """What is read: the source's tensors, any `own`, and the destination's if it is relayed."""
        parts = [(self.src.memory, len(self.work.src.used))]
        parts += [] if self.own is None else [(Memory([self.own]), 1)]
        parts += [(self.dst.memory, len(self.work.dst.used))] if self.work.relays else []
        return _joined(parts, self.work.flows.members[0], self.own)

    @cached_property
    def target(self) -> Memory:
        """What is written."""
        return _joined([(self.dst.memory, len(self.work.dst.used))], self.work.flows.members[1])


def device_for_own(memory: Memory) -> torch.device:
    devices = (device for device in memory.device_numbers[0] if device != CPU)
    return next(filter(has_engine, devices), CPU)


def _joined(parts: list[tuple[Memory, int]], members: Members, own: Tensor | None = None) -> Memory:
    if len(parts) == 1 and not len(members):
        return parts[0][0]
    tensors = sum((memory.tensors[:count] for memory, count in parts), ())
    storages = [*chain.from_iterable(x.storages[:n] or repeat(None, n) for x, n in parts)]
    spans = Joined([(memory.spans, count) for memory, count in parts], members)
    return Memory(tensors, spans=spans, own=own, storages=storages)
