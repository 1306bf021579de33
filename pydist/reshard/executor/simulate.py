"""Runs every rank of a plan in one process, through the same rounds as real ranks."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from pydist.copy.flat.params import allocate_shard
from pydist.copy.scratch import Scratch
from pydist.core.errors import PydistError
from pydist.core.planning.pace import STAGING_BYTES, Budget, pace_for
from pydist.core.planning.plan import ReshardPlan, planner_of
from pydist.reshard.codecs.codec import Exchange, prepare_here
from pydist.reshard.codecs.run_tensors import RunTensors
from pydist.reshard.executor.carrier import Carrier, Messages, Wait
from pydist.reshard.executor.program import private_program, private_routes
from pydist.reshard.executor.rounds import drive, rounds
from pydist.weights.binding.binding import Weights, bind


class Wire:
    """One direction of a link. It reads a message as late as a real transport may."""

    def __init__(self) -> None:
        self.sends: deque[Tensor] = deque()
        self.receives: deque[Tensor] = deque()
        self.delivered = 0

    def deliver(self, count: int) -> bool:
        """Whether `count` messages have now crossed."""
        while self.delivered < count and self.sends and self.receives:
            sent, received = self.sends.popleft(), self.receives.popleft()
            assert len(sent) == len(received), "the two ends cut a stream differently"
            received.copy_(sent)
            self.delivered += 1
        return self.delivered >= count


class InMemory(Carrier):
    def __init__(
        self, rank: int, peers: Collection[int], wires: defaultdict[tuple[int, int], Wire]
    ) -> None:
        """All ranks share `wires`, which is keyed by sender and receiver."""
        self.peers, self._rank, self._wires = peers, rank, wires
        self._due: defaultdict[int, dict[Wire, int]] = defaultdict(dict)

    def _post(self, round_: int, wire: Wire, queue: deque[Tensor], message: Tensor) -> None:
        queue.append(message)
        self._due[round_][wire] = wire.delivered + len(queue)

    def expect(self, round_: int, receives: Messages) -> None:
        for peer, message in receives:
            wire = self._wires[peer, self._rank]
            self._post(round_, wire, wire.receives, message)

    def send(self, round_: int, sends: Messages) -> None:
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
    results = {
        rank: dict(allocate_shard(works[rank].dst.shard, "cpu", chosen=works[rank].dst.used))
        for rank in sorted(rank for layout in planner.dst for rank in layout.ranks)
    }
    routes = {rank: private_routes(work) for rank, work in works.items()}
    pace = pace_for(list(routes.values()), staging_bytes)
    scratch, loops = Scratch(Budget.of(staging_bytes).scratch_bytes), []
    preparations: dict[int, Iterator[Exchange]] = {}
    wires: defaultdict[tuple[int, int], Wire] = defaultdict(Wire)
    for rank, work in works.items():
        try:
            run = RunTensors(work, *bind(work, shards.get(rank), results.get(rank)))
            program = private_program(routes[rank], pace, scratch, run)
            preparations[rank] = program.encoding.prepare(run)
        except PydistError as error:
            raise PydistError(f"on rank {rank}, {error}") from None
        loops.append(rounds(program, [InMemory(rank, works, wires)], run))
    with torch.inference_mode():
        prepare_here(preparations)
        drive(*loops)
    return results
