"""What the shared routes have in common: the sender owns a lane, and counters order its use.

Each rank counts the rounds that it has ever packed and unpacked, where its peers can see them.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pydist.core.job.messages import checked
from pydist.reshard.executor.carrier import Messages, Wait, at_once
from pydist.reshard.transports.regions import part_of
from pydist.reshard.transports.transport import (
    Link,
    Links,
    Transport,
    check_probe,
    write_probe,
)
from pydist.shell.channel import Collective
from pydist.shell.segment import Address, Counter, Segment


class _Offer(NamedTuple):
    segment: Address
    handle: object
    places: dict[int, tuple[int, list[int]]]
    """For each receiver, its lane's offset, and the bytes that it should find there."""


class SharedLanes(Transport, ABC):
    stages_all = True

    def __init__(self, channel: Collective, links: Links, device: torch.device) -> None:
        super().__init__(channel, links, device)
        self.segments: dict[int, Segment] = {}
        """This rank's and its peers', by rank."""
        self._done: dict[Counter, int] = {"packed": 0, "unpacked": 0}

    @abstractmethod
    def _export(self, nbytes: int) -> tuple[Segment, Tensor, object]:
        """This rank's segment, the memory of all its outbound lanes, and a handle for that."""

    @abstractmethod
    def _import(self, peer: int, handle: object) -> Tensor:
        """The memory of a peer's outbound lanes."""

    def offer(self) -> object:
        links, offset, places = self.links.outbound, 0, dict[int, tuple[int, list[int]]]()
        segment, memory, handle = self._export(sum(2 * x.slot_bytes for x in links.values()))
        self.segments[self.channel.rank] = segment
        for peer, link in links.items():
            lane = self.outbound[peer] = part_of(memory, offset, 2 * link.slot_bytes)
            places[peer], offset = (offset, write_probe(lane)), offset + len(lane)
        return _Offer(segment.address, handle, places)

    def open(self, peer: int, offer: object) -> None:
        address, handle, places = checked(offer, _Offer, peer)
        self.segments[peer] = Segment.open(address)
        if link := self.links.inbound.get(peer):
            offset, probe = places.get(self.channel.rank, (-1, []))
            lane = part_of(self._import(peer, handle), offset, 2 * link.slot_bytes)
            check_probe(lane, probe)
            self.inbound[peer] = lane

    def close(self) -> None:
        super().close()
        for segment in self.segments.values():
            segment.close()

    def slot_free(self, round_: int) -> Wait:
        # The first two slots are free, since every rank has finished the run before.
        if round_ < 2:
            return at_once
        return self._until(self.links.outbound, round_, "unpacked", self._done["packed"] - 1)

    def send(self, round_: int, sends: Messages) -> None:
        self._announce("packed")

    def arrival(self, round_: int) -> Wait:
        return self._until(self.links.inbound, round_, "packed", self._done["unpacked"] + 1)

    def release(self, round_: int) -> None:
        self._announce("unpacked")

    def _announce(self, counter: Counter) -> None:
        self._done[counter] += 1
        self.segments[self.channel.rank].publish(counter, self._done[counter])

    def _until(self, links: Mapping[int, Link], round_: int, counter: Counter, value: int) -> Wait:
        def wait() -> bool:
            for peer, link in links.items():
                if round_ in link.rounds:
                    self.segments[peer].wait(counter, value, peer, self.channel.timeout)
            return True

        return wait
