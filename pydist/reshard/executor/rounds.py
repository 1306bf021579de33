"""The loop over a run's rounds, and what it asks of the carriers that move their bytes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

from torch import Tensor

from pydist.reshard.codecs.codec import RunTensors
from pydist.reshard.executor.program import Program

PeerMessages: TypeAlias = Sequence[tuple[int, Tensor]]
"""Messages, each a peer and contiguous bytes."""
Wait: TypeAlias = Callable[[], bool]
"""Returns whether a wait is over. A wait for another process blocks until it is, or raises."""


def at_once() -> bool:
    """The wait that is always over."""
    return True


class Carrier:
    """Moves the bytes of the links to `peers`. A subclass overrides the calls that it needs.

    Every rank calls `begin` once for each run, and then for each round:

    1. `expect`, with the messages that will come.
    2. `slot_free`, before it packs.
    3. `send`, once it has packed.
    4. `arrival`, before it unpacks.
    5. `release`, once it has unpacked.

    Calls 1 to 3 of round n + 1 come before calls 4 and 5 of round n.
    """

    peers: Collection[int]

    def begin(self, run: RunTensors) -> None:
        """Do what comes before the first round. The destination may be written from here on."""

    def expect(self, round_: int, receives: PeerMessages) -> None:
        """Get ready to receive a round's messages."""

    def slot_free(self, round_: int) -> Wait:
        """A wait until the outbound slots, last used two rounds ago, may be written."""
        return at_once

    def send(self, round_: int, sends: PeerMessages) -> None:
        """Start a round on its way. The outbound slots are full."""

    def arrival(self, round_: int) -> Wait:
        """A wait until the round's inbound bytes are here, and its outbound messages have left."""
        return at_once

    def release(self, round_: int) -> None:
        """Let the senders reuse the round's slots, which have been read."""


def _carried_by(carrier: Carrier, messages: PeerMessages) -> PeerMessages:
    return [message for message in messages if message[0] in carrier.peers]


def rounds(
    program: Program,
    carriers: Sequence[Carrier],
    run: RunTensors,
    on_round: Callable[[int], object] = lambda _: None,
) -> Iterator[Wait]:
    """Write one rank's destination, and yield each wait for the caller to see through.

    `on_round` is called with the number of each round that has been unpacked.
    """
    program.begin(run)
    for carrier in carriers:
        carrier.begin(run)

    # Each pass sends one round and then unpacks the round before, so there is one pass more.
    for now in range(program.rounds + 1):
        if now < program.rounds:
            sends = program.sends(now, run)
            receives = program.receives(now, run)
            for carrier in carriers:
                carrier.expect(now, _carried_by(carrier, receives))
            for carrier in carriers:
                yield carrier.slot_free(now)
            program.pack(now, run)
            for carrier in carriers:
                carrier.send(now, _carried_by(carrier, sends))
            # Local copies fill the time in which the messages travel.
            program.keep(now, run)
        if now > 0:
            for carrier in carriers:
                yield carrier.arrival(now - 1)
            program.unpack(now - 1, run)
            for carrier in carriers:
                carrier.release(now - 1)
            on_round(now - 1)
    program.end(run)


def drive(*loops: Iterator[Wait]) -> None:
    """Step loops in turn until all have ended: one of a real rank, or all of a simulated job."""
    waits: dict[Iterator[Wait], Wait] = {}
    ready = list(loops)
    while True:
        for loop in ready:
            wait = next(loop, None)
            if wait is None:
                waits.pop(loop, None)
            else:
                waits[loop] = wait
        if not waits:
            return
        ready = [loop for loop, is_over in waits.items() if is_over()]
        assert ready, "deadlock: every rank waits for another"
