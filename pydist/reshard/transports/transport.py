"""What every transport is: a carrier between processes that sets up its own lanes."""

import secrets
from collections.abc import Collection, Mapping
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from pydist.core.planning.routing import Route
from pydist.reshard.executor.carrier import Carrier
from pydist.reshard.executor.program import private_lane
from pydist.reshard.transports.topology import Topology
from pydist.shell.channel import Collective

PROBE_BYTES = 16
"""What a pair sends to try its route. No lane is smaller."""


def write_probe(lane: Tensor) -> list[int]:
    """Put random bytes at its start, for a peer that maps it to find."""
    probe = list(secrets.token_bytes(PROBE_BYTES))
    lane[:PROBE_BYTES].copy_(torch.tensor(probe, dtype=torch.uint8, device="cpu"))
    return probe


def check_probe(lane: Tensor, probe: list[int]) -> None:
    if lane[:PROBE_BYTES].tolist() != probe:
        raise OSError("a few test bytes did not come through")


class Link(NamedTuple):
    """One direction between this rank and a peer."""

    slot_bytes: int
    """Half of its lane."""
    rounds: Collection[int]
    """Those in which it has data."""


class Links(NamedTuple):
    """The links that one transport serves, by peer."""

    outbound: Mapping[int, Link]
    inbound: Mapping[int, Link]


class Transport(Carrier):
    """Every rank offers, joins, and then opens the offers of its peers.

    If a step raises OSError or RuntimeError, the links concerned take their next route.
    """

    route: ClassVar[Route]
    stages_all: ClassVar[bool] = False
    """Whether all its bytes must pass through its lanes."""

    def __init__(self, channel: Collective, links: Links, device: torch.device) -> None:
        self.channel, self.links, self.device = channel, links, device
        self.peers: set[int] = {*links.outbound, *links.inbound}
        self.outbound: dict[int, Tensor] = {}
        """The lanes, by peer."""
        self.inbound: dict[int, Tensor] = {}

    @classmethod
    def make(cls, channel: Collective, links: Links, topology: Topology) -> "Transport":
        return cls(channel, links, topology.device)

    @classmethod
    def helper(cls, rank: int, topology: Topology) -> int | None:
        """Another rank that must take the route too, if this one does."""
        return None

    @classmethod
    def start(cls, channel: Collective, device: torch.device) -> None:
        """Called on every rank of the group, when some link is about to try the route."""

    @property
    def pooled_slots_bytes(self) -> list[int]:
        """Outbound and inbound, where the links of a direction share one lane."""
        return [max((x.slot_bytes for x in links.values()), default=0) for links in self.links]

    def offer(self) -> object:
        """Make lanes, and return the plain data that leads peers to them.

        Here they are private, and the links of a direction share one.
        """
        both = self.outbound, self.inbound
        for lanes, links, size in zip(both, self.links, self.pooled_slots_bytes, strict=True):
            if size:
                lanes |= dict.fromkeys(links, self._new_lane(size))
        return None

    def _new_lane(self, slot_bytes: int) -> Tensor:
        return private_lane(slot_bytes, self.device)

    def join(self, offers: Mapping[int, object]) -> None:
        """Set up what all who take the route share. They all get here with the same offers."""

    def open(self, peer: int, offer: object) -> None:
        """Reach a peer's lanes. Its offer has come as JSON, and has yet to be checked."""

    @property
    def is_usable(self) -> bool:
        """False once another's failure has broken what it needs."""
        return True

    def close(self) -> None:
        """Not collective."""
        self.outbound.clear()
        self.inbound.clear()
