"""Messages from device to device, over NCCL or its like.

NCCL waits for a lost peer for ever, and reports a failed receive as completed. So nothing here
blocks, and each round's messages on a link end with a stamp, which must be seen to arrive.
"""

import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import itemgetter
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from pydist.core.job.blame import Lost
from pydist.core.job.messages import checked
from pydist.core.planning.routing import NCCL
from pydist.shell.group import communicator
from pydist.shell.group.background import meanwhile
from pydist.shell.group.channel import Channel
from pydist.shell.group.communicator import Communicator
from pydist.shell.group.groups import borrowed_group, session_of
from pydist.shell.group.session import first_line
from pydist.shell.transports.guests import Guests
from pydist.shell.transports.transport import Links, Transport
from pydist.tensors.running.carrier import Messages, Wait

_STAMP = 0x5EED
_PAUSE_SECONDS = 1e-4
_LOOK_SECONDS = 0.25
"""How often a long wait asks whether a rank has given up."""
_LONGEST_START_SECONDS = 120.0


def post_batch(group: ProcessGroup, sends: Messages, receives: Messages) -> list[Work]:
    """One round on the device backend. NCCL deadlocks unless it is one batch, and refuses none."""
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
    works: list[Work]
    peers: list[int]
    stamps: Tensor
    """Zeros, until each peer's arrives."""


class Nccl(Transport):
    route = NCCL

    def __init__(
        self, channel: Channel, links: Links, device: torch.device, holders: Mapping[int, int]
    ) -> None:
        """`holders` gives the rank that posts each rank's messages."""
        super().__init__(channel, links, device)
        self._holders = holders
        self._guests: Guests | None = None
        assert channel.group is not None
        self._session = session_of(channel.group)
        self._borrowed = borrowed_group(channel.group, device)
        self._own: Communicator | None = None
        self._receives: Messages = ()
        self._flights: dict[int, _Flight] = {}

    @classmethod
    def start(cls, channel: Channel, device: torch.device) -> None:
        # A backend may want every rank in its first call, and ranks with no links make no other.
        if channel.group and (group := borrowed_group(channel.group, device)):
            group.allreduce([torch.zeros(1, device=device)]).wait()

    def offer(self) -> object:
        super().offer()
        self._stamp = torch.full((1,), _STAMP, dtype=torch.int32, device=self.device)
        held = [each.token for each in self._session.communicators.values() if each.is_alive]
        return secrets.token_hex(8), held

    def join(self, offers: Mapping[int, object]) -> None:
        rank, holder = self.channel.rank, self._holder
        guests = [other for other in offers if holder(other) == rank != other]
        self._guests = Guests(self.channel, guests, self.device)
        seated = {other: x for other, x in offers.items() if holder(other) == other}
        peers = {holder(peer) for peer in self.peers | self._guests.peers if peer in offers}
        try:
            self._try(seated, sorted(peers.intersection(seated)))
        except OSError as error:
            self._guests.answer(str(error))
            raise
        self._guests.answer(None)

    def _holder(self, rank: int) -> int:
        return self._holders.get(rank, rank)

    def _try(self, offers: Mapping[int, object], peers: list[int]) -> None:
        """Take the communicator that all of them still have, or make one. Then try each link."""
        known = {rank: checked(x, tuple[str, list[str]], rank) for rank, x in offers.items()}
        members, session = tuple(known), self._session
        seconds = min(self.channel.timeout.total_seconds() / 2, _LONGEST_START_SECONDS)
        deadline, old = time.monotonic() + seconds, session.communicators.get(members)
        if old and all(old.token in held for _, held in known.values()):
            self._own = old

        def begin() -> _Flight:
            if self._own is None and self._borrowed is None:
                assert session.meeting is not None
                store = dist.PrefixStore(token := known[members[0]][0], session.meeting.store)
                place = members.index(self.channel.rank), len(members), self.device
                group = communicator.nccl_group(store.clone(), *place)
                self._own = session.communicators[members] = Communicator(group, members, token)
            return self._post((), (), peers)

        try:
            with communicator.survivable():
                flight = meanwhile(begin).result(seconds)
            self._land(flight, deadline)
        except (Lost, RuntimeError, TimeoutError) as error:
            self._abort()
            reason = error.note.reason if isinstance(error, Lost) else first_line(error)
            raise OSError(reason or f"it did not start within {seconds:g} s") from error

    @property
    def is_usable(self) -> bool:
        return self._own is None or self._own.is_alive

    def close(self) -> None:
        if self._flights:
            self._abort()
        if self._guests:
            self._guests.close()
        super().close()

    def expect(self, round_: int, receives: Messages) -> None:
        self._receives = receives

    def send(self, round_: int, sends: Messages) -> None:
        assert self._guests is not None
        rank, (out, into) = self.channel.rank, self._guests.next_round()
        out += [(rank, peer, data) for peer, data in sends]
        into += [(peer, rank, data) for peer, data in self._receives]
        # Two seats may carry several links, and must post their messages in the same order.
        sends = [(self._holder(b), data) for _, b, data in sorted(out, key=itemgetter(0, 1))]
        receives = [(self._holder(a), data) for a, _, data in sorted(into, key=itemgetter(0, 1))]
        peers = sorted({peer for peer, _ in (*sends, *receives)})
        self._flights[round_], self._receives = self._post(sends, receives, peers), ()

    def arrival(self, round_: int) -> Wait:
        def wait() -> bool:
            deadline = time.monotonic() + self.channel.timeout.total_seconds()
            self._land(self._flights[round_], deadline)
            del self._flights[round_]
            if self._guests:
                self._guests.tell_of_arrival()
            return True

        return wait

    def _post(self, sends: Messages, receives: Messages, peers: list[int]) -> _Flight:
        stamps = torch.zeros((len(peers), 1), dtype=torch.int32, device=self.device)
        sends = [*sends, *((peer, self._stamp) for peer in peers)]
        receives = [*receives, *zip(peers, stamps.unbind(), strict=True)]
        if self._own is None:
            assert self._borrowed is not None
            return _Flight(post_batch(self._borrowed, sends, receives), peers, stamps)
        seats = self._own.seats
        sends, receives = ([(seats[peer], x) for peer, x in each] for each in (sends, receives))
        return _Flight(post_batch(self._own.group, sends, receives), peers, stamps)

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

    def _catches_up(self, deadline: float) -> bool:
        """Whether the current stream gets to this point in time."""
        if self.device.type == "cpu":
            return True
        return self._comes_true(
            torch.accelerator.current_stream(self.device).record_event().query, deadline
        )

    def _unheard(self, flight: _Flight, deadline: float) -> list[int]:
        stamps = flight.stamps.to("cpu", non_blocking=True)
        if not self._catches_up(deadline):
            return flight.peers
        return [p for p, (x,) in zip(flight.peers, stamps.tolist(), strict=True) if x != _STAMP]

    def _land(self, flight: _Flight, deadline: float) -> None:
        """Returns only if all has arrived. A stream that waits on a failed work would stall."""
        if not flight.peers:
            return
        reason = "NCCL reported a transfer as completed, and it had not arrived"
        try:
            is_over = self._own is None or (
                self._comes_true(
                    lambda: all(work.is_completed() for work in flight.works), deadline
                )
                and not self._unheard(flight, deadline)
            )
            for work in flight.works if is_over else ():
                work.wait()
            if is_over and not self._unheard(flight, deadline):
                return
        except RuntimeError as error:
            reason = f"NCCL failed: {first_line(error)}"
        self._give_up(flight, reason, is_late=time.monotonic() > deadline)

    def _give_up(self, flight: _Flight, reason: str, *, is_late: bool) -> NoReturn:
        suspects = flight.peers
        with suppress(RuntimeError):
            suspects = self._unheard(flight, time.monotonic() + _LOOK_SECONDS / 2) or suspects
        self._abort()
        raise Lost(suspects[0], "NCCL got no answer" if is_late else reason, timed_out=is_late)

    def _abort(self) -> None:
        if self._own:
            self._own.abort()
