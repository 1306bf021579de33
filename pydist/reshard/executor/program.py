"""Compiles one rank's work into the copies and messages of each round."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pydist.copy.copier import Copier
from pydist.copy.memory import Memory
from pydist.copy.scratch import Scratch
from pydist.core.geometry.views import Ints
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.routing import GLOO, Route
from pydist.core.planning.schedule import (
    STAGING,
    RankStreams,
    RoundCopies,
    RoutedStreams,
    Schedule,
    Timetable,
    copies_by_round,
    local_copies,
)
from pydist.core.planning.streams import streams_of
from pydist.core.planning.transforms import CAST
from pydist.reshard.codecs.codec import RunTensors


@dataclass(frozen=True, eq=False)
class StagingBuffers:
    """The staging buffers of one direction of a rank's links, and the timetable of their use."""

    table: Timetable
    memory: Memory
    """A byte tensor for each buffer."""
    always_staged: Collection[int] = ()
    """The peers whose transport cannot take a live tensor as a message."""

    def copies(self, live: Memory, *, may_skip_staging: bool) -> list[RoundCopies]:
        """Each round's copies between these buffers and the live tensors.

        A transfer can be a message as it lies if its tensor is contiguous, is on the device of its
        link's buffer, and has a transport that allows it.
        """
        streams = self.table.routed.streams
        link_of_transfer = streams.link[streams.stream]
        tensor_of_transfer = streams.flow.views.buffer

        # Devices go by their numbers in `live`, and -1 matches none.
        live_devices, device_of_tensor = live.device_numbers
        device_of_buffer = [
            live_devices.index(device) if may_skip_staging and device in live_devices else -1
            for device in self.memory.devices
        ]
        staging_device = np.array(device_of_buffer, np.int64)[
            self.table.buffer_of_link[link_of_transfer]
        ]
        link_allows = np.array([peer not in self.always_staged for peer in streams.peers], bool)

        is_reachable = staging_device == device_of_tensor[tensor_of_transfer]
        is_reachable &= link_allows[link_of_transfer]
        is_reachable &= ~live.spans.is_strided[tensor_of_transfer]
        return copies_by_round(self.table, is_reachable)

    def message_rows(self, rounds: Sequence[RoundCopies]) -> list[Ints]:
        """Each round's messages. A shared route has none, since both ends see the same buffer."""
        link_sends = np.array([not route.is_shared for route in self.table.routed.routes], bool)
        return [copies.messages[link_sends[copies.messages[:, 0]]] for copies in rounds]

    def messages(self, rows: Ints, live: Memory) -> list[tuple[int, Tensor]]:
        """The peer and the bytes of each of a round's messages. This runs in every round."""
        peers = self.table.routed.streams.peers
        buffer_of_link = self.table.buffer_of_link
        buffers = self.memory.tensors
        messages = []
        for link, tensor, offset, nbytes in rows.tolist():
            memory = buffers[buffer_of_link[link]] if tensor == STAGING else live.bytes(tensor)
            messages.append((peers[link], memory[offset : offset + nbytes]))
        return messages


class Program:
    """A rank's compiled rounds. It serves every run with the signature that it was made for."""

    def __init__(
        self,
        work: RankWork,
        staging: tuple[StagingBuffers, StagingBuffers],
        scratch: Scratch,
        run: RunTensors,
    ) -> None:
        outbound, inbound = staging
        self.signature = run.signature
        self.rounds = outbound.table.schedule.rounds
        self.staging: tuple[StagingBuffers, ...] = staging
        """Outbound and inbound. Others with the same timetables and devices may replace them."""
        source = run.source
        target = run.target
        self.encoder = encoder = run.codec.encoder(run, scratch)

        sent = outbound.copies(source, may_skip_staging=True)
        # A message that landed in the destination would go around any other transform.
        received = inbound.copies(target, may_skip_staging=run.transform.is_cast)
        self._send_rows = outbound.message_rows(sent)
        self._receive_rows = inbound.message_rows(received)

        # A sender only casts. The run's transform is applied where the values land.
        self._packs = [
            encoder.reader(
                [copies.live, copies.staged, *copies.places], (source, outbound.memory), CAST
            )
            for copies in sent
        ]
        self._unpacks = [
            Copier((copies.staged, copies.live), (inbound.memory, target), scratch, run.transform)
            for copies in received
        ]
        self._keeps = [
            encoder.reader(views, (source, target), run.transform)
            for views in local_copies(work, self.rounds)
        ]

    @property
    def _outbound(self) -> StagingBuffers:
        return self.staging[0]

    @property
    def _inbound(self) -> StagingBuffers:
        return self.staging[1]

    @property
    def message_count(self) -> int:
        """How many messages a run sends."""
        return sum(map(len, self._send_rows))

    @staticmethod
    def begin(run: RunTensors) -> None:
        run.begin_writing()

    def pack(self, round_: int, run: RunTensors) -> None:
        self._packs[round_].run(run.source, self._outbound.memory)

    def sends(self, round_: int, run: RunTensors) -> list[tuple[int, Tensor]]:
        return self._outbound.messages(self._send_rows[round_], run.source)

    def receives(self, round_: int, run: RunTensors) -> list[tuple[int, Tensor]]:
        return self._inbound.messages(self._receive_rows[round_], run.target)

    def keep(self, round_: int, run: RunTensors) -> None:
        self._keeps[round_].run(run.source, run.target, run.transform)

    def unpack(self, round_: int, run: RunTensors) -> None:
        self._unpacks[round_].run(self._inbound.memory, run.target, run.transform)

    @staticmethod
    def end(run: RunTensors) -> None:
        run.end_writing()


def new_staging_buffer(slot_bytes: int, device: torch.device | str) -> Tensor:
    """A buffer of two slots that no other process sees."""
    return torch.empty(2 * slot_bytes, dtype=torch.uint8, device=device)


def private_routes(work: RankWork, route: Route = GLOO) -> RankStreams:
    """A rank's streams, for ranks that all live in this process. They are cut as for `route`."""
    sent, received = (
        RoutedStreams(work.rank, streams, [route] * len(streams.peers))
        for streams in streams_of(work)
    )
    return sent, received


def private_program(
    streams: RankStreams, schedule: Schedule, scratch: Scratch, run: RunTensors
) -> Program:
    """A program whose staging buffers are on its tensors' device, and are not shared."""

    def staging_for(routed: RoutedStreams, live: Memory) -> StagingBuffers:
        table = Timetable(routed, schedule)
        buffers = [new_staging_buffer(size, live.devices[0]) for size in table.slots_bytes.tolist()]
        return StagingBuffers(table, Memory(buffers, streamed=False))

    sent, received = streams
    staging = (staging_for(sent, run.source), staging_for(received, run.dst.memory))
    return Program(run.work, staging, scratch, run)
