"""The tensors of one run, and what is done to their values."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.transforms import CAST, Transform
from pydist.tensors.copying.memory import CPU, Memory
from pydist.tensors.copying.table import has_engine
from pydist.tensors.weights.binding import Bound


@dataclass(frozen=True, eq=False)
class RunTensors:
    work: RankWork
    src: Bound
    dst: Bound
    transform: Transform = CAST

    @property
    def accelerators(self) -> list[torch.device]:
        devices = dict.fromkeys(self.src.memory.devices + self.dst.memory.devices)
        return [device for device in devices if device.type != "cpu"]

    @property
    def signature(self) -> object:
        return self.src.memory.signature, self.dst.memory.signature, type(self.transform)

    @cached_property
    def slots(self) -> Tensor:
        assert self.work.scaling is not None
        devices = (device for device in self.src.memory.device_numbers[0] if device != CPU)
        device = next(filter(has_engine, devices), CPU)
        return torch.zeros(self.work.scaling.slots, dtype=torch.float32, device=device)

    @cached_property
    def source(self) -> Memory:
        """What is read: the source's tensors, any slots, and the destination's if it is relayed."""
        if not self.work.scaling and not self.work.relays:
            return self.src.memory
        own, slots = self.src.memory.tensors[: len(self.work.src.used)], self.work.scaling
        relayed = self.dst.memory.tensors if self.work.relays else ()
        return Memory([*own, *([self.slots] if slots else ()), *relayed])
