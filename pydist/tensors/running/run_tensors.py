"""The tensors of one run, and what is done to their values."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.transforms import CAST, Transform
from pydist.tensors.copying.memory import CPU, Memory
from pydist.tensors.copying.spans import Spans
from pydist.tensors.copying.table import has_engine
from pydist.tensors.weights.binding import Bound
from pydist.tensors.weights.lease import first_change


@dataclass(frozen=True, eq=False)
class RunTensors:
    work: RankWork
    src: Bound
    dst: Bound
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
    def bins(self) -> Tensor:
        assert self.work.scaling is not None
        devices = (device for device in self.src.memory.device_numbers[0] if device != CPU)
        device = next(filter(has_engine, devices), CPU)
        return torch.zeros(self.work.scaling.bins, dtype=torch.float32, device=device)

    @cached_property
    def source(self) -> Memory:
        """What is read: the source's tensors, any bins, and the destination's if it is relayed."""
        if not self.work.scaling and not self.work.relays:
            return self.src.memory
        parts = [(self.src.memory, len(self.work.src.used))]
        parts += [(Memory([self.bins]), 1)] if self.work.scaling else []
        parts += [(self.dst.memory, len(self.dst.memory.tensors))] if self.work.relays else []
        tensors = chain.from_iterable(memory.tensors[:count] for memory, count in parts)
        return Memory(list(tensors), spans=Spans.joined(*((x.spans, n) for x, n in parts)))
