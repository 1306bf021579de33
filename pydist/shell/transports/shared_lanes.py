"""What the shared routes have in common: the sender owns a lane, and counters order its use.

Each rank counts the rounds that it has ever packed and unpacked, where its peers can see them.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from pydist.core.job.messages import checked
from pydist.shell.group.channel import Channel
from pydist.shell.transports.segment import Address, Counter, Segment
from pydist.shell.transports.transport import Link, Links, Transport
from pydist.tensors.running.carrier import Messages, Wait, at_once


class SharedLanes(Transport, ABC):
    def __init__(self, channel: Channel, links: Links, device: torch.device) -> None:
        super().__init__(channel, links, device)
        self.segments: dict[int, Segment] = {}
        """This rank's and its peers', by rank."""
        self._done: dict[Counter, int] = {"packed": 0, "unpacked": 0}

    @abstractmethod
    def _export(self) -> tuple[Segment, Mapping[int, object]]:
        """Make this rank's segment and outbound lanes. Returns a handle for each receiver."""

    @abstractmethod
    def _import(self, peer: int, handle: object) -> Tensor:
        """The lane that a peer sends through."""

    def offer(self) -> object:
        segment, handles = self._export()
        self.segments[self.channel.rank] = segment
        return segment.address, tuple(handles.items())

    def open(self, peer: int, offer: object) -> None:
        address, handles = checked(offer, tuple[Address, list[tuple[int, object]]], peer)
        self.segments[peer] = Segment.open(address)
        if peer in self.links.inbound:
            self.inbound[peer] = self._import(peer, dict(handles).get(self.channel.rank))

    def close(self) -> None:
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
                if round_ < link.rounds:
                    self.segments[peer].wait(counter, value, peer, self.channel.timeout)
            return True

        return wait
