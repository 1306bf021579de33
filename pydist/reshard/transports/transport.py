"""The interface of a transport: a carrier between processes that sets up its own staging."""

import secrets
from collections.abc import Collection, Mapping
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from pydist.core.planning.routing import Route
from pydist.reshard.executor.program import new_staging_buffer
from pydist.reshard.executor.rounds import Carrier
from pydist.reshard.transports.topology import Topology
from pydist.shell.channel import Collective

PROBE_BYTES = 16
"""The size of the test bytes with which two ranks try a route. No staging buffer is smaller."""


def write_probe(buffer: Tensor) -> list[int]:
    """Put random bytes at the start of a buffer, for a peer that maps it to find."""
    probe = list(secrets.token_bytes(PROBE_BYTES))
    buffer[:PROBE_BYTES].copy_(torch.tensor(probe, dtype=torch.uint8, device="cpu"))
    return probe


def check_probe(buffer: Tensor, probe: list[int]) -> None:
    """Raise OSError unless a buffer starts with the test bytes that its owner wrote."""
    if buffer[:PROBE_BYTES].tolist() != probe:
        raise OSError("a few test bytes did not come through")


class StagedLink(NamedTuple):
    """One direction between this rank and a peer."""

    slot_bytes: int
    """The size of one slot, which is half of the link's staging buffer."""
    rounds: Collection[int]
    """The rounds in which the link has data."""


class StagedLinks(NamedTuple):
    """The links that one transport serves, by peer."""

    outbound: Mapping[int, StagedLink]
    inbound: Mapping[int, StagedLink]


class StagedTransport(Carrier):
    """A transport that moves its links' streams through staging buffers, round by round.

    `wiring.wire` sets it up with these calls:

    1. `helper`, on each rank that has a link whose best remaining route is this one.
    2. `make`, on those ranks and their helpers.
    3. `start`, on every rank of the group.
    4. `offer`, on each rank that has made one. The results are then gathered.
    5. `join`, on each rank whose `offer` succeeded, with all the offers.
    6. `open`, on the same ranks, once for each peer.

    If `offer` or `open` raises OSError or RuntimeError, or `join` raises OSError, the links
    concerned take their next route.
    """

    route: ClassVar[Route]
    stages_all: ClassVar[bool] = False
    """Whether every byte must pass through staging. Otherwise a message may be a live tensor."""

    def __init__(self, channel: Collective, links: StagedLinks, device: torch.device) -> None:
        self.channel = channel
        self.links = links
        self.device = device
        self.peers: set[int] = {*links.outbound, *links.inbound}
        # The staging buffers, by peer. `offer` and `open` fill these in.
        self.outbound: dict[int, Tensor] = {}
        self.inbound: dict[int, Tensor] = {}

    @classmethod
    def helper(cls, rank: int, topology: Topology) -> int | None:
        """Another rank that must take the route too, if `rank` does."""
        return None

    @classmethod
    def make(cls, channel: Collective, links: StagedLinks, topology: Topology) -> "StagedTransport":
        """This rank's transport. It allocates nothing yet."""
        return cls(channel, links, topology.device)

    @classmethod
    def start(cls, channel: Collective, device: torch.device) -> None:
        """Do whatever needs every rank of the group, including those with no link on this route."""

    def offer(self) -> object:
        """Allocate staging buffers, and return the plain data that leads peers to them.

        By default the buffers are private, and all the links of a direction share one.
        """
        outbound_bytes, inbound_bytes = self.pooled_slots_bytes
        if outbound_bytes:
            self.outbound |= dict.fromkeys(self.links.outbound, self._new_buffer(outbound_bytes))
        if inbound_bytes:
            self.inbound |= dict.fromkeys(self.links.inbound, self._new_buffer(inbound_bytes))
        return None

    def join(self, offers: Mapping[int, object]) -> None:
        """Set up what all the ranks on this route share. They all get the same offers, by rank."""

    def open(self, peer: int, offer: object) -> None:
        """Reach a peer's staging buffers. Its offer has come as JSON, and has yet to be checked."""

    @property
    def pooled_slots_bytes(self) -> list[int]:
        """The outbound and the inbound slot size, if all links of a direction share one buffer."""
        return [
            max((link.slot_bytes for link in direction.values()), default=0)
            for direction in self.links
        ]

    def _new_buffer(self, slot_bytes: int) -> Tensor:
        return new_staging_buffer(slot_bytes, self.device)

    @property
    def is_usable(self) -> bool:
        """False once a failure elsewhere has broken something that this transport needs."""
        return True

    def close(self) -> None:
        """Free the staging buffers. Not collective."""
        self.outbound.clear()
        self.inbound.clear()
