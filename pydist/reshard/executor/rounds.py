"""The one round loop. It says what it waits for, and its caller does the waiting."""

from collections.abc import Callable, Iterator, Sequence

from pydist.reshard.codecs.run_tensors import RunTensors
from pydist.reshard.executor.carrier import Carrier, Messages, Wait
from pydist.reshard.executor.program import Program


def _of(carrier: Carrier, messages: Messages) -> Messages:
    return [message for message in messages if message[0] in carrier.peers]


def rounds(
    program: Program,
    carriers: Sequence[Carrier],
    run: RunTensors,
    on_round: Callable[[int], object] = lambda _: None,
) -> Iterator[Wait]:
    """Write one rank's destination. Each round is under way while the one before is unpacked."""
    program.begin(run)
    for carrier in carriers:
        carrier.begin(run)
    for now in range(program.rounds + 1):
        if now < program.rounds:
            sends, receives = program.sends(now, run), program.receives(now, run)
            for carrier in carriers:
                carrier.expect(now, _of(carrier, receives))
            for carrier in carriers:
                yield carrier.slot_free(now)
            program.pack(now, run)
            for carrier in carriers:
                carrier.send(now, _of(carrier, sends))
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
    waiting = {loop: wait for loop in loops if (wait := next(loop, None))}
    while waiting:
        over = [loop for loop, wait in waiting.items() if wait()]
        assert over, "deadlock: every rank waits for another"
        for loop in over:
            if wait := next(loop, None):
                waiting[loop] = wait
            else:
                del waiting[loop]
