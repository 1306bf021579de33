"""NCCL for ranks that share a GPU, as a trainer and an engine do.

NCCL takes only one rank from each GPU. That rank is the GPU's *proxy*, and the others are
*proxied*. A proxied rank's staging buffers lie where its proxy can map them. In each round it lists
its messages in shared host memory, and the proxy posts them together with its own. No byte of the
weights leaves the GPU's memory on the way.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydist.core.geometry.views import Ints
from pydist.core.planning.routing import NCCL
from pydist.core.planning.tables import OWN_MESSAGE_BYTES
from pydist.reshard.executor.rounds import PeerMessages, Wait
from pydist.reshard.transports.cuda_ipc import export_buffers, finish_copies, import_buffers
from pydist.reshard.transports.regions import part_of
from pydist.reshard.transports.transport import (
    StagedLinks,
    StagedTransport,
    check_probe,
    write_probe,
)
from pydist.shell.collective import Collective
from pydist.shell.segment import Segment, SegmentAddress

_LISTING_COLUMNS = 4
_LISTING_ROW_BYTES = 8 * _LISTING_COLUMNS
_MOST_SMALL_MESSAGES = 6
"""For one link in one round. It has two parts at most, and each may begin and end with a few."""


class AddressedMessage(NamedTuple):
    """A message between two ranks, neither of which need be the one that posts it."""

    sender: int
    receiver: int
    data: Tensor


class _ProxyRequest(NamedTuple):
    """What a proxied rank sends its proxy when they are set up."""

    segment: SegmentAddress
    """Where its listings and its counter are."""
    handle: object
    """For `import_buffers`."""
    probe: list[int]
    peers: list[int]


def _listing(segment: Segment, round_: int) -> Ints:
    """A round's table of messages. Rounds use the segment's two tables in turn.

    The first row starts with the number of messages. Each later row has a message's sender, its
    receiver, its offset in the staging memory, and its size.
    """
    tables: Ints = segment.contents.view(np.int64).reshape(2, -1, _LISTING_COLUMNS)
    table: Ints = tables[round_ % 2]
    return table


class Proxied(StagedTransport):
    """The NCCL transport of a rank whose messages another rank posts."""

    route = NCCL
    stages_all = True

    def __init__(
        self, call: Collective, links: StagedLinks, device: torch.device, proxy: int
    ) -> None:
        super().__init__(call, links, device)
        self._proxy = proxy
        self._rounds_listed = 0
        self._rounds_arrived = 0
        self._receives: PeerMessages = ()
        self._segments: list[Segment] = []
        """This rank's segment, and then the proxy's."""

    def offer(self) -> object:
        outbound_bytes, inbound_bytes = self.pooled_slots_bytes
        slots_bytes = outbound_bytes + inbound_bytes
        link_count = len(self.links.outbound) + len(self.links.inbound)
        most_messages = slots_bytes // OWN_MESSAGE_BYTES + _MOST_SMALL_MESSAGES * link_count
        segment = Segment.create(2 * (1 + most_messages) * _LISTING_ROW_BYTES)
        self._segments = [segment]

        memory, handle = export_buffers(2 * slots_bytes, self.device)
        self.outbound |= dict.fromkeys(self.links.outbound, memory[: 2 * outbound_bytes])
        self.inbound |= dict.fromkeys(self.links.inbound, memory[2 * outbound_bytes :])
        self._base_address = memory.data_ptr()
        probe = write_probe(memory)
        finish_copies(self.device)
        self._request = _ProxyRequest(segment.address, handle, probe, sorted(self.peers))
        return None

    def join(self, offers: Mapping[int, object]) -> None:
        proxy = self._proxy
        if proxy not in offers:
            raise OSError(f"rank {proxy}, this GPU's proxy for NCCL, could not start it")
        self.call.exchange({proxy: self._request}, [], object)
        address, refusal = self.call.exchange({}, [proxy], tuple[SegmentAddress | None, str])[proxy]
        if address is None:
            raise OSError(f"rank {proxy}, this GPU's proxy for NCCL, says: {refusal}")
        self._segments.append(Segment.open(address))

    def close(self) -> None:
        super().close()
        for segment in self._segments:
            segment.close()

    def expect(self, round_: int, receives: PeerMessages) -> None:
        self._receives = receives

    def send(self, round_: int, sends: PeerMessages) -> None:
        rank = self.call.rank
        base = self._base_address
        rows = [(len(sends) + len(self._receives), 0, 0, 0)]
        rows += [(rank, peer, data.data_ptr() - base, len(data)) for peer, data in sends]
        rows += [(peer, rank, data.data_ptr() - base, len(data)) for peer, data in self._receives]
        _listing(self._segments[0], self._rounds_listed)[: len(rows)] = rows
        self._receives = ()
        finish_copies(self.device)
        self._rounds_listed += 1
        self._segments[0].publish("packed", self._rounds_listed)

    def arrival(self, round_: int) -> Wait:
        def wait() -> bool:
            self._rounds_arrived += 1
            proxy_segment = self._segments[1]
            proxy_segment.wait("unpacked", self._rounds_arrived, self._proxy, self.call.timeout)
            return True

        return wait


class Proxy:
    """The proxy's view of the ranks that it posts for. Each gets an answer, whatever fails."""

    def __init__(self, call: Collective, ranks: Iterable[int], device: torch.device) -> None:
        self._call = call
        self._rounds_listed = 0
        self._rounds_arrived = 0
        self._segment: Segment | None = None
        self._mapped: dict[int, tuple[Segment, Tensor]] = {}
        """Each proxied rank's segment and staging memory."""
        self._refusals: dict[int, str] = {}

        requests = call.exchange({}, ranks, _ProxyRequest)
        self.peers = {peer for request in requests.values() for peer in request.peers}
        """The peers of the proxied ranks."""
        for rank, request in requests.items():
            try:
                if self._segment is None:
                    self._segment = Segment.create(0)
                memory = import_buffers(request.handle, rank, device)
                check_probe(memory, request.probe)
                self._mapped[rank] = (Segment.open(request.segment), memory)
            except (OSError, RuntimeError, ValueError) as error:
                self._refusals[rank] = str(error)

    def answer(self, failure: str | None) -> None:
        """Send each proxied rank the address of this proxy's counter, or why it is not served."""
        address = self._segment.address if self._segment and not failure else None
        answers: dict[int, object] = dict.fromkeys(self._mapped, (address, failure or ""))
        for rank, reason in self._refusals.items():
            answers[rank] = (None, reason)
        self._call.exchange(answers, [], object)

    def next_round(self) -> tuple[list[AddressedMessage], list[AddressedMessage]]:
        """Wait until the proxied ranks are ready for a round. Returns their sends and receives."""
        sends = []
        receives = []
        for rank, (segment, memory) in self._mapped.items():
            segment.wait("packed", self._rounds_listed + 1, rank, self._call.timeout)
            listing = _listing(segment, self._rounds_listed)
            count = listing[0, 0]
            for sender, receiver, offset, nbytes in listing[1 : 1 + count].tolist():
                message = AddressedMessage(sender, receiver, part_of(memory, offset, nbytes))
                if sender == rank:
                    sends.append(message)
                else:
                    receives.append(message)
        self._rounds_listed += 1
        return sends, receives

    def announce_arrival(self) -> None:
        """Tell the proxied ranks that one more round has arrived."""
        self._rounds_arrived += 1
        if self._segment:
            self._segment.publish("unpacked", self._rounds_arrived)

    def close(self) -> None:
        if self._segment:
            self._segment.close()
        for segment, _ in self._mapped.values():
            segment.close()
        self._mapped.clear()
