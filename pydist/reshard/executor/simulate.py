"""Runs every rank of a plan in one process, through the same rounds as real ranks."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from pydist.copy.flat.params import allocate_shard
from pydist.copy.scratch import Scratch
from pydist.core.errors import PydistError
from pydist.core.planning.plan import ReshardPlan, planner_of
from pydist.core.planning.schedule import STAGING_BYTES, StagingBudget, schedule_for
from pydist.reshard.codecs.builtin import bind_once
from pydist.reshard.codecs.codec import HostExchange, prepare_in_process
from pydist.reshard.executor.program import private_program, private_routes
from pydist.reshard.executor.rounds import Carrier, PeerMessages, Wait, drive, rounds
from pydist.weights.binding.binding import Weights


class SimulatedWire:
    """One direction of a link. It reads a message as late as a real transport may."""

    def __init__(self) -> None:
        self.sends: deque[Tensor] = deque()
        self.receives: deque[Tensor] = deque()
        self.delivered = 0

    def deliver(self, count: int) -> bool:
        """Deliver what has been posted at both ends, up to `count` in all. Returns if all came."""
        while self.delivered < count and self.sends and self.receives:
            sent = self.sends.popleft()
            received = self.receives.popleft()
            assert len(sent) == len(received), "the two ends cut a stream differently"
            received.copy_(sent)
            self.delivered += 1
        return self.delivered >= count


class InMemory(Carrier):
    """The carrier of one simulated rank."""

    def __init__(
        self, rank: int, peers: Collection[int], wires: defaultdict[tuple[int, int], SimulatedWire]
    ) -> None:
        """All ranks share `wires`, which is keyed by sender and receiver."""
        self.peers = peers
        self._rank = rank
        self._wires = wires
        self._due: defaultdict[int, dict[SimulatedWire, int]] = defaultdict(dict)
        """For each round, how many messages each wire must have delivered by its end."""

    def _post(
        self, round_: int, wire: SimulatedWire, queue: deque[Tensor], message: Tensor
    ) -> None:
        queue.append(message)
        self._due[round_][wire] = wire.delivered + len(queue)

    def expect(self, round_: int, receives: PeerMessages) -> None:
        for peer, message in receives:
            wire = self._wires[peer, self._rank]
            self._post(round_, wire, wire.receives, message)

    def send(self, round_: int, sends: PeerMessages) -> None:
        for peer, message in sends:
            wire = self._wires[self._rank, peer]
            self._post(round_, wire, wire.sends, message)

    def arrival(self, round_: int) -> Wait:
        due = self._due.pop(round_, {})
        return lambda: all(wire.deliver(count) for wire, count in due.items())


def simulate(
    plan: ReshardPlan, shards: Mapping[int, Weights], *, staging_bytes: int = STAGING_BYTES
) -> dict[int, dict[str, Tensor]]:
    """Run every rank's real plan in this process, and return each destination rank's tensors.

    Under `only`, the tensors that the plan does not concern are left out.

    Args:
        plan: From `plan_reshard`.
        shards: Each source rank's weights.
        staging_bytes: As for `Resharder`.

    Raises:
        PydistError: A rank's tensors do not fit its layout. The message names the rank.

    Example:
        >>> model = pydist.ModelSpec.from_shapes({"w": (2,)})
        >>> halves = pydist.TorchLayout(model=model, dp=2, fsdp=True)
        >>> plan = pydist.plan_reshard(halves, pydist.TorchLayout(model=model))
        >>> pydist.simulate(plan, {0: {"w": torch.zeros(1)}, 1: {"w": torch.ones(1)}})
        {0: {'w': tensor([0., 1.])}}
    """
    planner = planner_of(plan)
    works = {rank: planner.work(rank) for rank in planner.ranks}
    results = {}
    for rank in sorted(rank for layout in planner.dst for rank in layout.ranks):
        destination = works[rank].dst
        results[rank] = dict(allocate_shard(destination.shard, "cpu", chosen=destination.used))

    routes = {rank: private_routes(work) for rank, work in works.items()}
    schedule = schedule_for(list(routes.values()), staging_bytes)
    scratch = Scratch(StagingBudget.of(staging_bytes).scratch_bytes)
    loops = []
    preparations: dict[int, Iterator[HostExchange]] = {}
    wires: defaultdict[tuple[int, int], SimulatedWire] = defaultdict(SimulatedWire)
    for rank, work in works.items():
        try:
            run = bind_once(planner, work, shards.get(rank), results.get(rank))
            program = private_program(routes[rank], schedule, scratch, run)
            preparations[rank] = program.encoder.prepare(run)
        except PydistError as error:
            raise PydistError(f"on rank {rank}, {error}") from None
        loops.append(rounds(program, [InMemory(rank, works, wires)], run))
    with torch.inference_mode():
        prepare_in_process(preparations)
        drive(*loops)
    return results
