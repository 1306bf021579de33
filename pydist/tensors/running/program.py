"""One rank's work as rounds of copies. Something else carries the lanes' bytes between ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydist.core.planning.rank_work import Work
from pydist.core.planning.schedule import Batch, Message, Pace, Streams, batches, local_copies
from pydist.tensors.copying.copier import Copier, Scratch
from pydist.tensors.copying.memory import Memory
from pydist.tensors.weights.binding import Bound


@dataclass(frozen=True, eq=False)
class Lanes:
    """The staging of one direction: for each stream, a byte tensor of twice its quota."""

    streams: Streams
    memory: Memory
    carried: Sequence[bool]
    """Whether a link moves messages. If not, both its ends see the same lane."""

    def batches(self, pace: Pace, live: Memory, *, direct: bool) -> list[Batch]:
        flow, links = self.streams.flow, self.streams.link
        reachable = np.zeros(len(links), bool)
        for link in np.flatnonzero(self.carried) if direct else ():
            usable = np.array([device == self.memory.devices[link] for device in live.devices])
            usable[list(live.strided)] = False
            begin, end = np.searchsorted(links, [link, link + 1])
            reachable[begin:end] = usable[flow.views.buffer[begin:end]]
        return batches(self.streams, pace, reachable)

    def tensors(self, messages: Sequence[Message], live: Memory) -> list[tuple[int, Tensor]]:
        """The peer and the bytes of each message on a carried link."""
        return [
            (
                self.streams.peers[link],
                (self.memory.tensors[link] if local is None else live.bytes(local))[at : at + size],
            )
            for link, local, at, size in messages
            if self.carried[link]
        ]


class Call(NamedTuple):
    """The tensors of one run."""

    src: Bound
    dst: Bound
    blend: float | None

    @property
    def signature(self) -> object:
        return self.src.memory.signature, self.dst.memory.signature, self.blend is None


class Program:
    """Serves every call with the signature of the one it was compiled for."""

    def __init__(
        self, work: Work, pace: Pace, lanes: tuple[Lanes, Lanes], scratch: Scratch, call: Call
    ) -> None:
        self.signature = call.signature
        self._work, (self._out, self._in) = work, lanes
        src, dst, blending = call.src.memory, call.dst.memory, call.blend is not None
        sent = self._out.batches(pace, src, direct=True)
        received = self._in.batches(pace, dst, direct=not blending)
        self._sends = [batch.messages for batch in sent]
        self._receives = [batch.messages for batch in received]
        self._packs = [Copier((b.live, b.staged), (src, self._out.memory), scratch) for b in sent]
        self._unpacks = [
            Copier((b.staged, b.live), (self._in.memory, dst), scratch, blending=blending)
            for b in received
        ]
        self._keeps = [
            Copier((a, b), (src, dst), scratch, blending=blending)
            for a, b in local_copies(work, pace)
        ]

    def begin(self, call: Call) -> None:
        """Mark the destination as changed, and write its padding."""
        torch.autograd.graph.increment_version([*call.dst.given, *call.dst.memory.tensors])
        padding, _ = call.dst.memory.locate(self._work.padding, self._work.padding)
        for buffer, offset, *geometry in padding.as_bytes().tolist():
            half = len(geometry) // 2
            span = call.dst.memory.bytes(buffer)[offset:]
            span.as_strided(geometry[:half], geometry[half:]).zero_()

    def pack(self, round_: int, call: Call) -> None:
        self._packs[round_].run(call.src.memory, self._out.memory)

    def sends(self, round_: int, call: Call) -> list[tuple[int, Tensor]]:
        return self._out.tensors(self._sends[round_], call.src.memory)

    def receives(self, round_: int, call: Call) -> list[tuple[int, Tensor]]:
        return self._in.tensors(self._receives[round_], call.dst.memory)

    def keep(self, round_: int, call: Call) -> None:
        self._keeps[round_].run(call.src.memory, call.dst.memory, call.blend)

    def unpack(self, round_: int, call: Call) -> None:
        self._unpacks[round_].run(self._in.memory, call.dst.memory, call.blend)

    def end(self, call: Call) -> None:
        for twin, written in call.dst.twins:
            call.dst.memory.tensors[twin].copy_(call.dst.memory.tensors[written])


def private_lane(quota_bytes: int, device: torch.device | str) -> Tensor:
    return torch.empty(2 * quota_bytes, dtype=torch.uint8, device=device)
