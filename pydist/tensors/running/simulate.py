"""Runs every rank of a plan in one process, through the same rounds as real ranks."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from pydist.core.errors import PydistError
from pydist.core.planning.pace import STAGING_BYTES, Budget, pace_for
from pydist.core.planning.plan import ReshardPlan, planner_of
from pydist.tensors.buffers.params import allocate_shard
from pydist.tensors.copying.scratch import Scratch
from pydist.tensors.running.in_memory import InMemory, Wire
from pydist.tensors.running.program import private_program, private_routes
from pydist.tensors.running.rounds import drive, rounds
from pydist.tensors.running.run_tensors import RunTensors
from pydist.tensors.running.scales import Scales
from pydist.tensors.weights.binding import Weights, bind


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
    measured: dict[int, tuple[Scales, RunTensors, dict[int, Tensor]]] = {}
    wires: defaultdict[tuple[int, int], Wire] = defaultdict(Wire)
    for rank, work in works.items():
        try:
            run = RunTensors(work, *bind(work, shards.get(rank), results.get(rank)))
            program = private_program(routes[rank], pace, scratch, run)
            if program.scales:
                measured[rank] = program.scales, run, program.scales.measure(run)
        except PydistError as error:
            raise PydistError(f"on rank {rank}, {error}") from None
        loops.append(rounds(program, [InMemory(rank, works, wires)], run))
    with torch.inference_mode():
        for rank, (scales, run, _) in measured.items():
            scales.settle(run, [(peer, measured[peer][2][rank]) for peer in scales.inbox()])
        drive(*loops)
    return results
