"""The `Transport` interface, and its two kinds: direct and staged."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from pydist.core.planning.routing import Route
from pydist.reshard.codecs.codec import Encoder, RunTensors
from pydist.reshard.executor.program import new_staging_buffer
from pydist.reshard.executor.rounds import Carrier, PeerMessages
from pydist.reshard.transports.topology import Topology
from pydist.shell.collective import Collective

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


class Transport(Carrier):
    """One rank's part in one route. In a run it gets the calls of a `Carrier`.

    How it is set up depends on its kind, so subclass `DirectTransport` or `StagedTransport`.
    """

    route: ClassVar[Route]
    carries_host_messages: ClassVar[bool] = False
    """Whether it has `post_host_messages`, and so carries its links' patches."""

    peers: set[int]

    def carries(self, peer: int, *, is_inbound: bool) -> bool:
        """Whether this transport serves one direction of the link to a peer."""
        return peer in self.peers

    @classmethod
    def post_host_messages(
        cls, call: Collective, sends: PeerMessages, receives: PeerMessages
    ) -> Callable[[], None]:
        """Start messages of any size in host memory, and return a call that waits for them.

        Only the ranks concerned make this call, and a pair's messages must keep their order. It
        comes while no staging is set up, and while the GPU may be busy with an engine's work.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Free all that this transport holds. Not collective."""


class DirectTransport(Transport, ABC):
    """A transport whose receivers read the senders' own tensors. Its route has no staging.

    Every rank of the group has one, and it is given these calls:

    1. The constructor, on each rank alone, whenever there is a new topology.
    2. `needs`, on each rank alone, before each later run.
    3. `claim`, on all ranks together, if it is new or any rank needs something.
    4. `remaining`, on each rank alone, to find the links that other transports must serve.
    5. `compile`, on each rank alone, if anything but the mappings has changed.
    6. `share_derived`, on all ranks together, before each run.
    7. `Carrier.begin`, in which a receiver copies all that it reads.
    8. `unmap`, on each rank alone, after each run unless mappings are to be kept.
    """

    def __init__(self, topology: Topology, run: RunTensors, *, keeps_mapped: bool) -> None:
        """`keeps_mapped` says that a mapping serves many runs, and not one."""
        self.peers = set()
        self.setbacks: list[str] = []
        """Why some links could not take this route. The caller reports these and clears them."""

    @abstractmethod
    def needs(self, run: RunTensors) -> set[str]:
        """Has "offers" if this rank's source has moved, and "mappings" if it has any link."""

    @abstractmethod
    def claim(self, call: Collective, run: RunTensors, *, renew: bool) -> bool:
        """Collective. Take the links that can be read directly, and map what is to be read.

        With `renew`, senders say afresh where their tensors are, and receivers try a few bytes.
        Returns whether the links of any rank have changed.
        """

    @abstractmethod
    def remaining(self) -> Topology:
        """The topology without the streams that were claimed, and without this route."""

    @abstractmethod
    def compile(self, run: RunTensors, encoder: Encoder) -> None:
        """Compile this rank's copy out of its senders, unless the last one still fits."""

    @abstractmethod
    def share_derived(self, call: Collective, run: RunTensors) -> int:
        """Collective. Give receivers their senders' derived tensors. Returns the bytes sent."""

    @abstractmethod
    def unmap(self) -> None:
        """Let go of the senders' memory until the next `claim`."""

    @abstractmethod
    def forget_copies(self) -> None:
        """Drop what `compile` made, since the encoder's scratch is being freed."""

    def close(self) -> None:
        self.unmap()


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


class StagedTransport(Transport):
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

    stages_all: ClassVar[bool] = False
    """Whether every byte must pass through staging. Otherwise a message may be a live tensor."""

    def __init__(self, call: Collective, links: StagedLinks, device: torch.device) -> None:
        self.call = call
        self.links = links
        self.device = device
        self.peers = {*links.outbound, *links.inbound}
        # The staging buffers, by peer. `offer` and `open` fill these in.
        self.outbound: dict[int, Tensor] = {}
        self.inbound: dict[int, Tensor] = {}

    @classmethod
    def helper(cls, rank: int, topology: Topology) -> int | None:
        """Another rank that must take the route too, if `rank` does."""
        return None

    @classmethod
    def make(cls, call: Collective, links: StagedLinks, topology: Topology) -> "StagedTransport":
        """This rank's transport. It allocates nothing yet."""
        return cls(call, links, topology.device)

    @classmethod
    def start(cls, call: Collective, device: torch.device) -> None:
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
        self.outbound.clear()
        self.inbound.clear()
