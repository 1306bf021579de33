"""Messages from device to device, over NCCL or another accelerator's backend.

NCCL waits for a lost peer for ever, and reports a failed receive as completed. So nothing here
blocks: every wait polls until a deadline. And each round's messages on a link end with a *stamp*,
a known word that the receiver must see arrive.

On CUDA, pydist makes a communicator of its own, which the group's session keeps. On any other
accelerator it borrows the user's process group.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from pydist.core.job.messages import PeerLost, checked
from pydist.core.planning.routing import NCCL
from pydist.integrations.torch.compat import COALESCING, TORCH
from pydist.reshard.executor.rounds import PeerMessages, Wait
from pydist.reshard.transports import cuda_driver
from pydist.reshard.transports.proxy import AddressedMessage, Proxied, Proxy
from pydist.reshard.transports.topology import Topology
from pydist.reshard.transports.transport import StagedLinks, StagedTransport
from pydist.shell.collective import Collective
from pydist.shell.communicator import Communicator, new_token
from pydist.shell.groups import borrowed_group, session_of
from pydist.shell.session import first_line
from pydist.shell.timeouts import polling

_STAMP = 0x5EED
_PAUSE_SECONDS = 1e-4
_LOOK_SECONDS = 0.25
"""How often a long wait asks whether a rank has given up."""
_LONGEST_START_SECONDS = 120.0
_BY_LINK = attrgetter("sender", "receiver")


def post_batch(group: ProcessGroup, sends: PeerMessages, receives: PeerMessages) -> list[Work]:
    """Post one round on the user's device backend.

    Like NCCL, such a backend needs all of a round in one batch, and refuses an empty batch.
    """
    if not sends and not receives:
        return []
    _, first_tensor = sends[0] if sends else receives[0]
    device = first_tensor.device
    is_batched = group._get_backend(device).supports_coalescing
    if is_batched:
        group._start_coalescing(device)
    works = [group.recv([tensor], peer, 0) for peer, tensor in receives]
    works += [group.send([tensor], peer, 0) for peer, tensor in sends]
    return [group._end_coalescing(device)] if is_batched else works


class _PostedRound(NamedTuple):
    """A round's messages, between being posted and having arrived."""

    has_ended: Callable[[], bool]
    peers: list[int]
    stamps: Tensor
    """A row for each peer, which is zero until that peer's stamp arrives."""


class Nccl(StagedTransport):
    """The NCCL transport of a rank that posts its own messages, and those of any proxied ranks."""

    route = NCCL

    def __init__(
        self,
        call: Collective,
        links: StagedLinks,
        device: torch.device,
        proxies: Mapping[int, int],
    ) -> None:
        """`proxies` gives the rank that posts each rank's messages."""
        super().__init__(call, links, device)
        assert call.group is not None
        self._proxies = proxies
        self._proxy: Proxy | None = None
        self._session = session_of(call.group)
        self._borrowed_group = borrowed_group(call.group, device)
        self._communicator: Communicator | None = None
        self._receives: PeerMessages = ()
        self._posted: dict[int, _PostedRound] = {}

    # Setting up.

    @classmethod
    def helper(cls, rank: int, topology: Topology) -> int | None:
        proxy = topology.proxies.by_rank.get(rank, rank)
        return None if proxy == rank else proxy

    @classmethod
    def make(cls, call: Collective, links: StagedLinks, topology: Topology) -> StagedTransport:
        proxy = cls.helper(call.rank, topology)
        if proxy is not None:
            return Proxied(call, links, topology.device, proxy)
        return cls(call, links, topology.device, topology.proxies.by_rank)

    @classmethod
    def start(cls, call: Collective, device: torch.device) -> None:
        # A backend may want every rank in its first call, and ranks with no links make no other.
        group = borrowed_group(call.group, device) if call.group else None
        if group:
            TORCH.require(*COALESCING)
            group.allreduce([torch.zeros(1, device=device)]).wait()

    def offer(self) -> object:
        """Allocate the buffers, and list the tokens of the communicators that this rank has."""
        if self._session.nccl_failure is not None:
            raise OSError(f"it failed to start earlier ({self._session.nccl_failure})")
        super().offer()
        self._stamp = torch.full((1,), _STAMP, dtype=torch.int32, device=self.device)
        communicators = self._session.communicators.values()
        return [communicator.token for communicator in communicators if communicator.is_alive]

    def _new_buffer(self, slot_bytes: int) -> Tensor:
        # torch's cache would keep the memory after `release`, so ask the driver where possible.
        with suppress(OSError):
            if self.device.type == "cuda":
                return cuda_driver.allocate(2 * slot_bytes, self.device)
        return super()._new_buffer(slot_bytes)

    def join(self, offers: Mapping[int, object]) -> None:
        rank = self.call.rank
        proxied = [other for other in offers if other != rank and self._proxy_of(other) == rank]
        self._proxy = Proxy(self.call, proxied, self.device)

        # Only proxies are members of the communicator, so each peer is reached through its proxy.
        members = {other: offers[other] for other in offers if self._proxy_of(other) == other}
        peers = {self._proxy_of(peer) for peer in self.peers | self._proxy.peers if peer in offers}
        try:
            self._connect(members, sorted(peers.intersection(members)))
        except OSError as error:
            self._proxy.answer(str(error))
            raise
        self._proxy.answer(None)

    def _proxy_of(self, rank: int) -> int:
        return self._proxies.get(rank, rank)

    def _connect(self, offers: Mapping[int, object], peers: list[int]) -> None:
        """Get a communicator for the ranks of `offers`, and try each link with stamps alone."""
        if len(offers) < 2:
            raise OSError("no rank on another GPU can take it")
        held_tokens = [checked(tokens, list[str], rank) for rank, tokens in offers.items()]
        seconds = min(self.call.timeout.total_seconds() / 2, _LONGEST_START_SECONDS)
        deadline = time.monotonic() + seconds
        if self._borrowed_group is None:
            self._communicator = self._communicator_of(tuple(offers), held_tokens)
        try:
            if self._communicator and not self._comes_true(self._communicator.is_ready, deadline):
                raise OSError(f"it did not start within {seconds:g} s")
            trial = self._post((), (), peers, deadline)
            self._await_round(trial, deadline)
        except (PeerLost, OSError, RuntimeError) as error:
            self._abort()
            reason = error.note.reason if isinstance(error, PeerLost) else first_line(error)
            # Staging is set up again for each update of an engine, which must not wait again.
            self._session.nccl_failure = reason
            raise OSError(reason) from error

    def _communicator_of(
        self, members: tuple[int, ...], held_tokens: list[list[str]]
    ) -> Communicator:
        """The communicator that all the members still have, or else a new one."""
        known = self._session.communicators
        if members in known and all(known[members].token in tokens for tokens in held_tokens):
            return known[members]
        token = self._share_token(members)
        try:
            known[members] = Communicator(token, members, self.call.rank, self.device)
        except OSError as error:
            self._session.nccl_failure = str(error)
            raise
        return known[members]

    def _share_token(self, members: tuple[int, ...]) -> str:
        """The first member makes a token, and sends the others either it or why it could not."""
        first = members[0]
        token = ""
        failure = ""
        if self.call.rank == first:
            try:
                token = new_token()
            except OSError as error:
                failure = str(error)
            self.call.exchange(dict.fromkeys(members[1:], (token, failure)), [], object)
        else:
            token, failure = self.call.exchange({}, [first], tuple[str, str])[first]
        if failure:
            raise OSError(failure)
        return token

    @property
    def is_usable(self) -> bool:
        return self._communicator is None or self._communicator.is_alive

    def close(self) -> None:
        if self._posted:  # NCCL must not go on writing into buffers that are freed.
            self._abort()
        if self._proxy:
            self._proxy.close()
        super().close()

    # The rounds.

    def expect(self, round_: int, receives: PeerMessages) -> None:
        # Receives are posted in one batch with the sends.
        self._receives = receives

    def send(self, round_: int, sends: PeerMessages) -> None:
        assert self._proxy is not None
        rank = self.call.rank
        outgoing, incoming = self._proxy.next_round()
        outgoing += [AddressedMessage(rank, peer, data) for peer, data in sends]
        incoming += [AddressedMessage(peer, rank, data) for peer, data in self._receives]
        self._receives = ()

        # Two proxies may carry several links, and must post their messages in the same order.
        outgoing.sort(key=_BY_LINK)
        incoming.sort(key=_BY_LINK)
        sends = [(self._proxy_of(receiver), data) for _, receiver, data in outgoing]
        receives = [(self._proxy_of(sender), data) for sender, _, data in incoming]
        peers = sorted({peer for peer, _ in (*sends, *receives)})
        self._posted[round_] = self._post(sends, receives, peers, self._deadline())

    def arrival(self, round_: int) -> Wait:
        def wait() -> bool:
            self._await_round(self._posted[round_], self._deadline())
            del self._posted[round_]
            if self._proxy:
                self._proxy.announce_arrival()
            return True

        return wait

    def _deadline(self) -> float:
        return time.monotonic() + self.call.timeout.total_seconds()

    def _post(
        self, sends: PeerMessages, receives: PeerMessages, peers: list[int], deadline: float
    ) -> _PostedRound:
        """Post a round's messages, followed by a stamp to and from each peer."""
        stamps = torch.zeros((len(peers), 1), dtype=torch.int32, device=self.device)
        sends = [*sends, *((peer, self._stamp) for peer in peers)]
        receives = [*receives, *zip(peers, stamps.unbind(), strict=True)]

        communicator = self._communicator
        if communicator is None:
            assert self._borrowed_group is not None
            works = post_batch(self._borrowed_group, sends, receives)
            return _PostedRound(lambda: False not in [work.wait() for work in works], peers, stamps)

        try:
            communicator.post(sends, receives)
            is_launched = self._comes_true(communicator.is_ready, deadline)
        except OSError as error:
            self._give_up(peers, stamps, f"NCCL failed: {error}")
        if not is_launched:
            self._give_up(peers, stamps, None)
        end = communicator.stream.record_event()
        return _PostedRound(lambda: communicator.is_ready() and end.query(), peers, stamps)

    def _await_round(self, posted: _PostedRound, deadline: float) -> None:
        """Return once all of a round has arrived, or raise `PeerLost`.

        The host does the waiting. No CUDA stream ever waits for NCCL's, which may stall.
        """
        has_ended, peers, stamps = posted
        if not peers:
            return
        reason = "NCCL reported a transfer as completed, and it had not arrived"
        try:
            if self._comes_true(has_ended, deadline) and not self._unheard(peers, stamps, deadline):
                return
        except (OSError, RuntimeError) as error:
            reason = f"NCCL failed: {first_line(error)}"
        self._give_up(peers, stamps, None if time.monotonic() > deadline else reason)

    def _comes_true(self, condition: Callable[[], bool], deadline: float) -> bool:
        """Poll a condition until a deadline. Raises `PeerLost` if another rank gives up."""
        next_look = time.monotonic() + _LOOK_SECONDS
        for _ in polling(deadline, pause_seconds=_PAUSE_SECONDS):
            if condition():
                return True
            now = time.monotonic()
            if now > next_look:
                next_look = now + _LOOK_SECONDS
                quitter = self._session.quitter()
                if quitter is not None:
                    raise PeerLost(quitter, "it gave up", timed_out=False)
        return False

    def _unheard(self, peers: list[int], stamps: Tensor, deadline: float) -> list[int]:
        """The peers whose stamps have not arrived: all of them, if the stamps cannot be read."""
        stamps = stamps.to("cpu", non_blocking=True)
        if self.device.type != "cpu":
            copied = torch.get_device_module(self.device).current_stream(self.device).record_event()
            if not self._comes_true(copied.query, deadline):
                return peers
        rows = zip(peers, stamps.tolist(), strict=True)
        return [peer for peer, (stamp,) in rows if stamp != _STAMP]

    def _give_up(self, peers: list[int], stamps: Tensor, reason: str | None) -> NoReturn:
        """Abort, and blame the first peer that was not heard. No reason means a timeout."""
        suspects = peers
        with suppress(RuntimeError):
            suspects = self._unheard(peers, stamps, time.monotonic() + _LOOK_SECONDS / 2) or peers
        self._abort()
        suspect = suspects[0] if suspects else self.call.rank
        raise PeerLost(suspect, reason or "NCCL got no answer", timed_out=reason is None)

    def _abort(self) -> None:
        if self._communicator:
            self._communicator.abort()
