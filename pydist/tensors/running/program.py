"""One rank's work as rounds of copies. `rounds` puts them in order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pydist.core.geometry.views import Views
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.schedule import Batch, Message, Pace, Streams, batches, local_copies
from pydist.core.planning.transforms import CAST, Transform
from pydist.tensors.copying.copier import Copier
from pydist.tensors.copying.memory import Memory
from pydist.tensors.copying.scratch import Scratch
from pydist.tensors.running.run_tensors import RunTensors
from pydist.tensors.running.scales import Scales, ScalingCopier


@dataclass(frozen=True, eq=False)
class Lanes:
    """The staging of one direction: for each stream, a byte tensor of twice its quota."""

    streams: Streams
    memory: Memory
    sends_messages: Sequence[bool]
    """Whether a link moves messages. If not, both its ends see the same lane."""

    def batches(self, pace: Pace, live: Memory, *, direct: bool) -> list[Batch]:
        flow, links = self.streams.flow, self.streams.link
        reachable = np.zeros(len(links), bool)
        for link in np.flatnonzero(self.sends_messages) if direct else ():
            usable = np.array([device == self.memory.devices[link] for device in live.devices])
            usable[list(live.strided)] = False
            begin, end = np.searchsorted(links, [link, link + 1])
            reachable[begin:end] = usable[flow.views.buffer[begin:end]]
        return batches(self.streams, pace, reachable)

    def tensors(self, messages: Sequence[Message], live: Memory) -> list[tuple[int, Tensor]]:
        """The peer and the bytes of each message on a link that sends them."""
        return [
            (
                self.streams.peers[link],
                (self.memory.tensors[link] if local is None else live.bytes(local))[at : at + size],
            )
            for link, local, at, size in messages
            if self.sends_messages[link]
        ]


class Program:
    """Serves every run with the signature of the one it was compiled for."""

    def __init__(
        self,
        work: RankWork,
        pace: Pace,
        lanes: tuple[Lanes, Lanes],
        scratch: Scratch,
        run: RunTensors,
    ) -> None:
        self.signature, self.rounds = run.signature, pace.rounds
        self._work, (self._out, self._in) = work, lanes
        src, dst, transform = run.source, run.dst.memory, run.transform
        self.scales = Scales(work.scaling, scratch, run) if work.scaling else None

        def reader(views: list[Views], to: Memory, how: Transform) -> Copier | ScalingCopier:
            if self.scales:
                return ScalingCopier(views, (src, to), self.scales.bench)
            return Copier((views[0], views[1]), (src, to), scratch, how)

        sent = self._out.batches(pace, src, direct=True)
        received = self._in.batches(pace, dst, direct=not transform.reads_destination)
        self._sends = [batch.messages for batch in sent]
        self._receives = [batch.messages for batch in received]
        self._packs = [reader([b.live, b.staged, *b.places], self._out.memory, CAST) for b in sent]
        self._unpacks = [
            Copier((b.staged, b.live), (self._in.memory, dst), scratch, transform) for b in received
        ]
        self._keeps = [reader(views, dst, transform) for views in local_copies(work, pace)]

    @property
    def messages(self) -> int:
        """How many a run sends."""
        return sum(self._out.sends_messages[m.link] for batch in self._sends for m in batch)

    def begin(self, run: RunTensors) -> None:
        """Mark the destination as changed, and write its padding."""
        torch.autograd.graph.increment_version([*run.dst.given, *run.dst.memory.tensors])
        padding, _ = run.dst.memory.locate(self._work.padding, self._work.padding)
        for buffer, offset, *geometry in padding.as_bytes().tolist():
            half = len(geometry) // 2
            span = run.dst.memory.bytes(buffer)[offset:]
            span.as_strided(geometry[:half], geometry[half:]).zero_()

    def pack(self, round_: int, run: RunTensors) -> None:
        self._packs[round_].run(run.source, self._out.memory)

    def sends(self, round_: int, run: RunTensors) -> list[tuple[int, Tensor]]:
        return self._out.tensors(self._sends[round_], run.source)

    def receives(self, round_: int, run: RunTensors) -> list[tuple[int, Tensor]]:
        return self._in.tensors(self._receives[round_], run.dst.memory)

    def keep(self, round_: int, run: RunTensors) -> None:
        self._keeps[round_].run(run.source, run.dst.memory, run.transform)

    def unpack(self, round_: int, run: RunTensors) -> None:
        self._unpacks[round_].run(self._in.memory, run.dst.memory, run.transform)

    def end(self, run: RunTensors) -> None:
        for twin, written in run.dst.twins:
            run.dst.memory.tensors[twin].copy_(run.dst.memory.tensors[written])


def private_lane(quota_bytes: int, device: torch.device | str) -> Tensor:
    return torch.empty(2 * quota_bytes, dtype=torch.uint8, device=device)


def private_program(
    work: RankWork, streams: tuple[Streams, Streams], pace: Pace, scratch: Scratch, run: RunTensors
) -> Program:
    """A program whose lanes lie beside its tensors, and which no other process sees."""

    def lanes(each: Streams, live: Memory) -> Lanes:
        tensors = [private_lane(quota, live.devices[0]) for quota in pace.quotas(each)]
        return Lanes(each, Memory(tensors, streamed=False), [True] * len(tensors))

    both = lanes(streams[0], run.source), lanes(streams[1], run.dst.memory)
    return Program(work, pace, both, scratch, run)
