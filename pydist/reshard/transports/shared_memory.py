"""Staging buffers that both ends of a link map, for ranks on one host. No message is sent.

The sender owns a link's buffer and packs into it, and the receiver unpacks out of it. Two counters
keep them apart: each rank publishes how many rounds it has ever packed, and how many it has
unpacked, in a segment of host memory that its peers can see.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pydist.core.job.messages import checked
from pydist.core.planning.routing import SHARED_MEMORY
from pydist.reshard.executor.rounds import PeerMessages, Wait, at_once
from pydist.reshard.transports.regions import part_of
from pydist.reshard.transports.transport import (
    StagedLink,
    StagedLinks,
    StagedTransport,
    check_probe,
    write_probe,
)
from pydist.shell.collective import Collective
from pydist.shell.segment import CounterName, Segment, SegmentAddress


class _BufferOffer(NamedTuple):
    """What leads a rank's peers to its counters and its outbound buffers."""

    segment: SegmentAddress
    handle: object
    """The subclass's name for the memory that holds all the buffers."""
    places: dict[int, tuple[int, list[int]]]
    """For each receiver, the offset of its buffer, and the test bytes that it should find there."""


class SharedBuffers(StagedTransport, ABC):
    """The protocol of shared staging buffers. A subclass says in which memory they lie."""

    stages_all = True

    def __init__(self, call: Collective, links: StagedLinks, device: torch.device) -> None:
        super().__init__(call, links, device)
        self.segments: dict[int, Segment] = {}
        """The segments of this rank and of its peers, by rank."""
        self._rounds_done: dict[CounterName, int] = {"packed": 0, "unpacked": 0}

    @abstractmethod
    def _export(self, nbytes: int) -> tuple[Segment, Tensor, object]:
        """Allocate this rank's segment and the memory of its outbound buffers, with a handle."""

    @abstractmethod
    def _import(self, peer: int, handle: object) -> Tensor:
        """Map the memory of a peer's outbound buffers."""

    def offer(self) -> object:
        links = self.links.outbound
        segment, memory, handle = self._export(sum(2 * link.slot_bytes for link in links.values()))
        self.segments[self.call.rank] = segment
        places = {}
        offset = 0
        for peer, link in links.items():
            buffer = part_of(memory, offset, 2 * link.slot_bytes)
            self.outbound[peer] = buffer
            places[peer] = (offset, write_probe(buffer))
            offset += len(buffer)
        return _BufferOffer(segment.address, handle, places)

    def open(self, peer: int, offer: object) -> None:
        address, handle, places = checked(offer, _BufferOffer, peer)
        self.segments[peer] = Segment.open(address)
        link = self.links.inbound.get(peer)
        if link is None:
            return
        # If the peer has no buffer for this rank, `part_of` refuses the offset -1.
        offset, probe = places.get(self.call.rank, (-1, []))
        buffer = part_of(self._import(peer, handle), offset, 2 * link.slot_bytes)
        check_probe(buffer, probe)
        self.inbound[peer] = buffer

    def close(self) -> None:
        super().close()
        for segment in self.segments.values():
            segment.close()

    def slot_free(self, round_: int) -> Wait:
        # The first two slots are free, since every rank has finished the run before.
        if round_ < 2:
            return at_once
        return self._until(self.links.outbound, round_, "unpacked", self._rounds_done["packed"] - 1)

    def send(self, round_: int, sends: PeerMessages) -> None:
        self._announce("packed")

    def arrival(self, round_: int) -> Wait:
        return self._until(self.links.inbound, round_, "packed", self._rounds_done["unpacked"] + 1)

    def release(self, round_: int) -> None:
        self._announce("unpacked")

    def _announce(self, counter: CounterName) -> None:
        self._rounds_done[counter] += 1
        self.segments[self.call.rank].publish(counter, self._rounds_done[counter])

    def _until(
        self, links: Mapping[int, StagedLink], round_: int, counter: CounterName, count: int
    ) -> Wait:
        """A wait for `counter` to reach `count` at each peer whose link has data in the round."""

        def wait() -> bool:
            for peer, link in links.items():
                if round_ in link.rounds:
                    self.segments[peer].wait(counter, count, peer, self.call.timeout)
            return True

        return wait


class SharedMemory(SharedBuffers):
    """Shared buffers in host memory. They lie in the same segment as the counters."""

    route = SHARED_MEMORY

    def _export(self, nbytes: int) -> tuple[Segment, Tensor, object]:
        segment = Segment.create(nbytes)
        return segment, torch.from_numpy(segment.contents), None

    def _import(self, peer: int, handle: object) -> Tensor:
        return torch.from_numpy(self.segments[peer].contents)
