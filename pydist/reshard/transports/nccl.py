"""Messages from device to device, over NCCL or its like.

NCCL waits for a lost peer for ever, and reports a failed receive as completed. So nothing here
blocks, and each round's messages on a link end with a stamp, which must be seen to arrive.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import itemgetter
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from pydist.core.job.blame import Lost
from pydist.core.job.messages import checked
from pydist.core.planning.routing import NCCL
from pydist.reshard.executor.carrier import Messages, Wait
from pydist.reshard.transports import cuda_driver
from pydist.reshard.transports.proxy import Proxied, Proxy
from pydist.reshard.transports.topology import Topology
from pydist.reshard.transports.transport import Links, Transport
from pydist.shell.channel import Collective
from pydist.shell.communicator import Communicator, new_token
from pydist.shell.groups import borrowed_group, session_of
from pydist.shell.session import first_line

_STAMP = 0x5EED
_PAUSE_SECONDS = 1e-4
_LOOK_SECONDS = 0.25
"""How often a long wait asks whether a rank has given up."""
_LONGEST_START_SECONDS = 120.0


def post_batch(group: ProcessGroup, sends: Messages, receives: Messages) -> list[Work]:
    """One round on the user's own device backend. Like NCCL, it needs one batch, and not none."""
    if not sends and not receives:
        return []
    device = (sends or receives)[0][1].device
    batched = group._get_backend(device).supports_coalescing
    if batched:
        group._start_coalescing(device)
    works = [group.recv([tensor], peer, 0) for peer, tensor in receives]
    works += [group.send([tensor], peer, 0) for peer, tensor in sends]
    return [group._end_coalescing(device)] if batched else works


class _Flight(NamedTuple):
    has_ended: Callable[[], bool]
    peers: list[int]
    stamps: Tensor
    """Zeros, until each peer's arrives."""


class Nccl(Transport):
    route = NCCL

    def __init__(
        self, channel: Collective, links: Links, device: torch.device, proxies: Mapping[int, int]
    ) -> None:
        """`proxies` gives the rank that posts each rank's messages."""
        super().__init__(channel, links, device)
        self._proxies = proxies
        self._proxy: Proxy | None = None
        assert channel.group is not None
        self._session = session_of(channel.group)
        self._borrowed = borrowed_group(channel.group, device)
        self._own: Communicator | None = None
        self._receives: Messages = ()
        self._flights: dict[int, _Flight] = {}

    @classmethod
    def make(cls, channel: Collective, links: Links, topology: Topology) -> Transport:
        if (proxy := cls.helper(channel.rank, topology)) is not None:
            return Proxied(channel, links, topology.device, proxy)
        return cls(channel, links, topology.device, topology.proxies.by_rank)

    @classmethod
    def helper(cls, rank: int, topology: Topology) -> int | None:
        return None if (proxy := topology.proxies.by_rank.get(rank, rank)) == rank else proxy

    @classmethod
    def start(cls, channel: Collective, device: torch.device) -> None:
        # A backend may want every rank in its first call, and ranks with no links make no other.
        if channel.group and (group := borrowed_group(channel.group, device)):
            group.allreduce([torch.zeros(1, device=device)]).wait()

    def offer(self) -> object:
        if self._session.nccl_failure is not None:
            raise OSError(f"it failed to start earlier ({self._session.nccl_failure})")
        super().offer()
        self._stamp = torch.full((1,), _STAMP, dtype=torch.int32, device=self.device)
        return [each.token for each in self._session.communicators.values() if each.is_alive]

    def _new_lane(self, slot_bytes: int) -> Tensor:
        """torch's cache would keep it after `release`."""
        with suppress(OSError):
            if self.device.type == "cuda":
                return cuda_driver.allocate(2 * slot_bytes, self.device)
        return super()._new_lane(slot_bytes)

    def join(self, offers: Mapping[int, object]) -> None:
        rank, proxy_of = self.channel.rank, self._proxy_of
        proxied = [other for other in offers if proxy_of(other) == rank != other]
        self._proxy = Proxy(self.channel, proxied, self.device)
        members = {other: x for other, x in offers.items() if proxy_of(other) == other}
        peers = {proxy_of(peer) for peer in self.peers | self._proxy.peers if peer in offers}
        try:
            self._try(members, sorted(peers.intersection(members)))
        except OSError as error:
            self._proxy.answer(str(error))
            raise
        self._proxy.answer(None)

    def _proxy_of(self, rank: int) -> int:
        return self._proxies.get(rank, rank)

    def _try(self, offers: Mapping[int, object], peers: list[int]) -> None:
        """Take the communicator that all of them still have, or make one. Then try each link."""
        if len(offers) < 2:
            raise OSError("no rank on another GPU can take it")
        held_tokens = [checked(tokens, list[str], rank) for rank, tokens in offers.items()]
        seconds = min(self.channel.timeout.total_seconds() / 2, _LONGEST_START_SECONDS)
        deadline = time.monotonic() + seconds
        if self._borrowed is None:
            self._own = self._communicator_of(tuple(offers), held_tokens)
        try:
            if self._own and not self._comes_true(self._own.is_ready, deadline):
                raise OSError(f"it did not start within {seconds:g} s")
            self._land(self._post((), (), peers, deadline), deadline)
        except (Lost, OSError, RuntimeError) as error:
            self._abort()
            reason = error.note.reason if isinstance(error, Lost) else first_line(error)
            # Staging is set up again for each update of an engine, which must not wait again.
            self._session.nccl_failure = reason
            raise OSError(reason) from error

    def _communicator_of(
        self, members: tuple[int, ...], held_tokens: list[list[str]]
    ) -> Communicator:
        known = self._session.communicators
        if members in known and all(known[members].token in tokens for tokens in held_tokens):
            return known[members]
        token = self._share_token(members)
        try:
            known[members] = Communicator(token, members, self.channel.rank, self.device)
        except OSError as error:
            self._session.nccl_failure = str(error)
            raise
        return known[members]

    def _share_token(self, members: tuple[int, ...]) -> str:
        first, token, failure = members[0], "", ""
        if self.channel.rank == first:
            try:
                token = new_token()
            except OSError as error:
                failure = str(error)
            self.channel.exchange(dict.fromkeys(members[1:], (token, failure)), [], object)
        else:
            token, failure = self.channel.exchange({}, [first], tuple[str, str])[first]
        if failure:
            raise OSError(failure)
        return token

    @property
    def is_usable(self) -> bool:
        return self._own is None or self._own.is_alive

    def close(self) -> None:
        if self._flights:
            self._abort()
        if self._proxy:
            self._proxy.close()
        super().close()

    def expect(self, round_: int, receives: Messages) -> None:
        self._receives = receives

    def send(self, round_: int, sends: Messages) -> None:
        assert self._proxy is not None
        rank, (out, into) = self.channel.rank, self._proxy.next_round()
        out += [(rank, peer, data) for peer, data in sends]
        into += [(peer, rank, data) for peer, data in self._receives]
        # Two proxies may carry several links, and must post their messages in the same order.
        sends = [(self._proxy_of(b), data) for _, b, data in sorted(out, key=itemgetter(0, 1))]
        receives = [(self._proxy_of(a), data) for a, _, data in sorted(into, key=itemgetter(0, 1))]
        peers = sorted({peer for peer, _ in (*sends, *receives)})
        self._receives = ()
        self._flights[round_] = self._post(sends, receives, peers, self._deadline())

    def _deadline(self) -> float:
        return time.monotonic() + self.channel.timeout.total_seconds()

    def arrival(self, round_: int) -> Wait:
        def wait() -> bool:
            self._land(self._flights[round_], self._deadline())
            del self._flights[round_]
            if self._proxy:
                self._proxy.tell_of_arrival()
            return True

        return wait

    def _post(
        self, sends: Messages, receives: Messages, peers: list[int], deadline: float
    ) -> _Flight:
        stamps = torch.zeros((len(peers), 1), dtype=torch.int32, device=self.device)
        sends = [*sends, *((peer, self._stamp) for peer in peers)]
        receives = [*receives, *zip(peers, stamps.unbind(), strict=True)]
        if (own := self._own) is None:
            assert self._borrowed is not None
            works = post_batch(self._borrowed, sends, receives)
            return _Flight(lambda: False not in [work.wait() for work in works], peers, stamps)
        try:
            own.post(sends, receives)
            is_launched = self._comes_true(own.is_ready, deadline)
        except OSError as error:
            self._give_up(peers, stamps, f"NCCL failed: {error}")
        if not is_launched:
            self._give_up(peers, stamps, None)
        end = own.stream.record_event()
        return _Flight(lambda: own.is_ready() and end.query(), peers, stamps)

    def _comes_true(self, condition: Callable[[], bool], deadline: float) -> bool:
        look = time.monotonic() + _LOOK_SECONDS
        while not condition():
            if (now := time.monotonic()) > deadline:
                return False
            if now > look:
                look = now + _LOOK_SECONDS
                if (quitter := self._session.quitter()) is not None:
                    raise Lost(quitter, "it gave up", timed_out=False)
            time.sleep(_PAUSE_SECONDS)
        return True

    def _unheard(self, peers: list[int], stamps: Tensor, deadline: float) -> list[int]:
        stamps = stamps.to("cpu", non_blocking=True)
        if self.device.type != "cpu":
            copied = torch.get_device_module(self.device).current_stream(self.device).record_event()
            if not self._comes_true(copied.query, deadline):
                return peers
        return [peer for peer, (x,) in zip(peers, stamps.tolist(), strict=True) if x != _STAMP]

    def _land(self, flight: _Flight, deadline: float) -> None:
        """Returns only if all has arrived. No stream ever waits for NCCL's, which may stall."""
        has_ended, peers, stamps = flight
        if not peers:
            return
        reason: str | None = "NCCL reported a transfer as completed, and it had not arrived"
        try:
            if self._comes_true(has_ended, deadline) and not self._unheard(peers, stamps, deadline):
                return
        except (OSError, RuntimeError) as error:
            reason = f"NCCL failed: {first_line(error)}"
        self._give_up(peers, stamps, None if time.monotonic() > deadline else reason)

    def _give_up(self, peers: list[int], stamps: Tensor, reason: str | None) -> NoReturn:
        """With no reason, the time has run out."""
        with suppress(RuntimeError):
            peers = self._unheard(peers, stamps, time.monotonic() + _LOOK_SECONDS / 2) or peers
        self._abort()
        suspect = next(iter(peers), self.channel.rank)
        raise Lost(suspect, reason or "NCCL got no answer", timed_out=reason is None)

    def _abort(self) -> None:
        if self._own:
            self._own.abort()
