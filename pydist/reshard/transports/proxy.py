"""NCCL for ranks that share a GPU, as a trainer and an engine do. It takes only one, their proxy.

A proxied rank's lanes lie where its proxy can map them. In each round it lists its messages in
shared memory, and the proxy posts them with its own. No byte leaves the GPU's memory.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pydist.core.geometry.views import Ints
from pydist.core.planning.legs import OWN_MESSAGE_BYTES
from pydist.core.planning.routing import NCCL
from pydist.reshard.executor.carrier import Messages, Wait
from pydist.reshard.transports.cuda_ipc import export_lanes, finish_copies, import_lanes
from pydist.reshard.transports.regions import part_of
from pydist.reshard.transports.transport import (
    Links,
    Transport,
    check_probe,
    write_probe,
)
from pydist.shell.channel import Collective
from pydist.shell.segment import Address, Segment

Addressed: TypeAlias = list[tuple[int, int, Tensor]]
"""Each message's sender, receiver and bytes."""
_COLUMNS = 4
_MOST_ODD_MESSAGES = 6
"""Of one link in one round: it has two parts at most, and each may begin and end with a few."""


class _Request(NamedTuple):
    segment: Address
    handle: object
    probe: list[int]
    peers: list[int]


def _listing(segment: Segment, round_: int) -> Ints:
    """A row with the count, then rows of (sender, receiver, offset, size). Rounds take turns."""
    rows: Ints = segment.contents.view(np.int64).reshape(2, -1, _COLUMNS)[round_ % 2]
    return rows


class Proxied(Transport):
    route, stages_all = NCCL, True

    def __init__(self, channel: Collective, links: Links, device: torch.device, proxy: int) -> None:
        super().__init__(channel, links, device)
        self._proxy, self._listed, self._landed = proxy, 0, 0
        self._receives: Messages = ()
        self._segments: list[Segment] = []
        """Its own, and then the proxy's."""

    def offer(self) -> object:
        slots = self.pooled_slots_bytes
        rows = 1 + sum(slots) // OWN_MESSAGE_BYTES + _MOST_ODD_MESSAGES * sum(map(len, self.links))
        self._segments = [Segment.create(2 * rows * _COLUMNS * 8)]
        memory, handle = export_lanes(2 * sum(slots), self.device)
        both = memory[: 2 * slots[0]], memory[2 * slots[0] :]
        for lanes, links, lane in zip((self.outbound, self.inbound), self.links, both, strict=True):
            lanes |= dict.fromkeys(links, lane)
        probe, self._base = write_probe(memory), memory.data_ptr()
        finish_copies(self.device)
        self._request = _Request(self._segments[0].address, handle, probe, sorted(self.peers))
        return None

    def join(self, offers: Mapping[int, object]) -> None:
        if (proxy := self._proxy) not in offers:
            raise OSError(f"rank {proxy}, this GPU's proxy for NCCL, could not start it")
        self.channel.exchange({proxy: self._request}, [], object)
        answer = self.channel.exchange({}, [proxy], tuple[Address | None, str])[proxy]
        if answer[0] is None:
            raise OSError(f"rank {proxy}, this GPU's proxy for NCCL, says: {answer[1]}")
        self._segments.append(Segment.open(answer[0]))

    def close(self) -> None:
        super().close()
        for segment in self._segments:
            segment.close()

    def expect(self, round_: int, receives: Messages) -> None:
        self._receives = receives

    def send(self, round_: int, sends: Messages) -> None:
        rank, listing = self.channel.rank, _listing(self._segments[0], self._listed)
        messages = [(rank, *x) for x in sends] + [(peer, rank, x) for peer, x in self._receives]
        rows = [(len(messages), 0, 0, 0)]
        rows += [(a, b, data.data_ptr() - self._base, len(data)) for a, b, data in messages]
        listing[: len(rows)], self._receives = rows, ()
        finish_copies(self.device)
        self._listed += 1
        self._segments[0].publish("packed", self._listed)

    def arrival(self, round_: int) -> Wait:
        def wait() -> bool:
            self._landed += 1
            self._segments[1].wait("unpacked", self._landed, self._proxy, self.channel.timeout)
            return True

        return wait


class Proxy:
    """The proxy's side. Each proxied rank gets an answer, whatever fails."""

    def __init__(self, channel: Collective, ranks: Iterable[int], device: torch.device) -> None:
        self._channel, self._listed, self._landed = channel, 0, 0
        requests = channel.exchange({}, ranks, _Request)
        self.peers = {peer for request in requests.values() for peer in request.peers}
        self._own: Segment | None = None
        self._mapped: dict[int, tuple[Segment, Tensor]] = {}
        self._refused: dict[int, str] = {}
        for rank, (address, handle, probe, _) in requests.items():
            try:
                self._own = self._own or Segment.create(0)
                memory = import_lanes(handle, rank, device)
                check_probe(memory, probe)
                self._mapped[rank] = Segment.open(address), memory
            except (OSError, RuntimeError, ValueError) as error:
                self._refused[rank] = str(error)

    def answer(self, failure: str | None) -> None:
        address = self._own.address if self._own and not failure else None
        answers: dict[int, object] = dict.fromkeys(self._mapped, (address, failure or ""))
        answers |= {rank: (None, reason) for rank, reason in self._refused.items()}
        self._channel.exchange(answers, [], object)

    def next_round(self) -> tuple[Addressed, Addressed]:
        """Their sends and their receives, once they are ready for both."""
        sends, receives = Addressed(), Addressed()
        for rank, (segment, memory) in self._mapped.items():
            segment.wait("packed", self._listed + 1, rank, self._channel.timeout)
            listing = _listing(segment, self._listed)
            for a, b, offset, nbytes in listing[1 : 1 + listing[0, 0]].tolist():
                (sends if a == rank else receives).append((a, b, part_of(memory, offset, nbytes)))
        self._listed += 1
        return sends, receives

    def tell_of_arrival(self) -> None:
        self._landed += 1
        if self._own:
            self._own.publish("unpacked", self._landed)

    def close(self) -> None:
        for segment in filter(None, [self._own, *(x for x, _ in self._mapped.values())]):
            segment.close()
        self._mapped.clear()
