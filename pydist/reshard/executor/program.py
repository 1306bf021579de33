"""One rank's work as rounds of copies. `rounds` puts them in order."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pydist.copy.copier import Copier
from pydist.copy.memory import Memory
from pydist.copy.scratch import Scratch
from pydist.core.geometry.views import Ints
from pydist.core.planning.pace import Both, Pace, Routed, Timetable
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.routing import GLOO
from pydist.core.planning.schedule import LANE, Batch, batches, local_copies
from pydist.core.planning.streams import streams_of
from pydist.core.planning.transforms import CAST
from pydist.reshard.codecs.builtin import encoding_for
from pydist.reshard.codecs.run_tensors import RunTensors


@dataclass(frozen=True, eq=False)
class Lanes:
    """The staging of one direction: a byte tensor for each lane."""

    table: Timetable
    memory: Memory
    staged: Collection[int] = ()
    """The peers with which no live tensor is exchanged as it is."""

    def batches(self, live: Memory, *, direct: bool) -> list[Batch]:
        streams = self.table.routed.streams
        link, buffer = streams.link[streams.stream], streams.flow.views.buffer
        devices, on = live.device_numbers
        usable = [devices.index(x) if direct and x in devices else -1 for x in self.memory.devices]
        reachable = np.array(usable, np.int64)[self.table.lanes[link]] == on[buffer]
        reachable &= np.array([peer not in self.staged for peer in streams.peers], bool)[link]
        return batches(self.table, reachable & ~live.spans.is_strided[buffer])

    def sent(self, batches: Sequence[Batch]) -> list[Ints]:
        """The two ends of a shared route see the same lane, and send nothing."""
        is_sent = np.array([not route.is_shared for route in self.table.routed.routes], bool)
        return [batch.messages[is_sent[batch.messages[:, 0]]] for batch in batches]

    def tensors(self, messages: Ints, live: Memory) -> list[tuple[int, Tensor]]:
        """The peer and the bytes of each message."""
        peers, lanes, staging = (
            self.table.routed.streams.peers,
            self.table.lanes,
            self.memory.tensors,
        )
        return [
            (
                peers[link],
                (staging[lanes[link]] if local == LANE else live.bytes(local))[at : at + n],
            )
            for link, local, at, n in messages.tolist()
        ]


class Program:
    """Serves every run with the signature of the one it was compiled for."""

    def __init__(
        self,
        work: RankWork,
        lanes: tuple[Lanes, Lanes],
        scratch: Scratch,
        run: RunTensors,
    ) -> None:
        self.signature, self.rounds = run.signature, lanes[0].table.pace.rounds
        self.lanes: tuple[Lanes, ...] = lanes
        """Outbound and inbound. Others of the same timetable and devices may take their place."""
        src, dst, transform = run.source, run.target, run.transform
        self.encoding = encoding = encoding_for(run, scratch)
        sent = self._out.batches(src, direct=True)
        received = self._in.batches(dst, direct=not transform.reads_destination)
        self._sends, self._receives = self._out.sent(sent), self._in.sent(received)
        self._packs = [
            encoding.reader([b.live, b.staged, *b.places], (src, self._out.memory), CAST)
            for b in sent
        ]
        self._unpacks = [
            Copier((b.staged, b.live), (self._in.memory, dst), scratch, transform) for b in received
        ]
        self._keeps = [
            encoding.reader(views, (src, dst), transform)
            for views in local_copies(work, self.rounds)
        ]

    @property
    def _out(self) -> Lanes:
        return self.lanes[0]

    @property
    def _in(self) -> Lanes:
        return self.lanes[1]

    @property
    def messages(self) -> int:
        """How many a run sends."""
        return sum(map(len, self._sends))

    @staticmethod
    def begin(run: RunTensors) -> None:
        """Mark the destination as changed, and write its padding."""
        torch.autograd.graph.increment_version(run.dst.versioned)
        padding, _ = run.dst.memory.locate(run.work.padding, run.work.padding)
        for buffer, offset, *geometry in padding.as_bytes().tolist():
            half = len(geometry) // 2
            span = run.dst.memory.bytes(buffer)[offset:]
            span.as_strided(geometry[:half], geometry[half:]).zero_()

    def pack(self, round_: int, run: RunTensors) -> None:
        self._packs[round_].run(run.source, self._out.memory)

    def sends(self, round_: int, run: RunTensors) -> list[tuple[int, Tensor]]:
        return self._out.tensors(self._sends[round_], run.source)

    def receives(self, round_: int, run: RunTensors) -> list[tuple[int, Tensor]]:
        return self._in.tensors(self._receives[round_], run.target)

    def keep(self, round_: int, run: RunTensors) -> None:
        self._keeps[round_].run(run.source, run.target, run.transform)

    def unpack(self, round_: int, run: RunTensors) -> None:
        self._unpacks[round_].run(self._in.memory, run.target, run.transform)

    @staticmethod
    def end(run: RunTensors) -> None:
        for twin, written in run.dst.twins:
            run.dst.memory.tensors[twin].copy_(run.dst.memory.tensors[written])


def private_lane(slot_bytes: int, device: torch.device | str) -> Tensor:
    return torch.empty(2 * slot_bytes, dtype=torch.uint8, device=device)


def private_routes(work: RankWork) -> Both:
    """For ranks that all live in this process."""
    sent, received = (Routed(work.rank, x, [GLOO] * len(x.peers)) for x in streams_of(work))
    return sent, received


def private_program(both: Both, pace: Pace, scratch: Scratch, run: RunTensors) -> Program:
    """A program whose lanes lie beside its tensors, and which no other process sees."""

    def lanes(routed: Routed, live: Memory) -> Lanes:
        table = Timetable(routed, pace)
        tensors = [private_lane(n, live.devices[0]) for n in table.slots_bytes.tolist()]
        return Lanes(table, Memory(tensors, streamed=False))

    return Program(
        run.work, (lanes(both[0], run.source), lanes(both[1], run.dst.memory)), scratch, run
    )
