"""Plans run inside one process: all ranks at once, or one rank fed from whole tensors."""

from collections import deque
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError, some
from pydist.core.geometry.partition import ceil_div
from pydist.core.layouts.kinds.unsharded import absent_tensors, recognise, whole_layout
from pydist.core.layouts.layout import Layout
from pydist.core.planning.plan import ReshardPlan, plan_reshard
from pydist.core.planning.rank_work import Work
from pydist.core.planning.schedule import STAGING_BYTES, Budget, Demand, Pace, Streams, streams_of
from pydist.tensors.buffers.params import allocate_shard
from pydist.tensors.copying.copier import Scratch
from pydist.tensors.copying.memory import Memory
from pydist.tensors.running.program import Call, Lanes, Program, private_lane
from pydist.tensors.running.progress import progress_bar
from pydist.tensors.weights.binding import Weights, bind

_PROGRESS_STEP_BYTES = 256 << 20


def _program(
    work: Work, streams: tuple[Streams, Streams], pace: Pace, scratch: Scratch, call: Call
) -> Program:
    def lanes(each: Streams, live: Memory) -> Lanes:
        tensors = [private_lane(quota, live.devices[0]) for quota in pace.quotas(each)]
        return Lanes(each, Memory(tensors, streamed=False), [True] * len(tensors))

    both = lanes(streams[0], call.src.memory), lanes(streams[1], call.dst.memory)
    return Program(work, pace, both, scratch, call)


def simulate(
    plan: ReshardPlan, shards: Mapping[int, Weights], *, staging_bytes: int = STAGING_BYTES
) -> dict[int, dict[str, Tensor]]:
    """Run every rank's real plan in this process, and return each destination rank's tensors.

    Under `only`, the tensors that the plan does not concern are left out.
    """
    works = {rank: plan._work(rank) for rank in plan._ranks}
    results = {
        rank: dict(allocate_shard(work.dst.shard, "cpu", chosen=work.dst.used))
        for rank, work in works.items()
        if any(rank in side.layout._positions for side in plan._dst)
    }
    streams = {rank: streams_of(work) for rank, work in works.items()}
    pace = Pace.of([Demand.of(rank, its, staging_bytes) for rank, its in streams.items()])
    scratch, ranks = Scratch(Budget.of(staging_bytes).scratch_bytes), []
    for rank, work in works.items():
        try:
            call = Call(*bind(work, shards.get(rank), results.get(rank)), None)
        except PydistError as error:
            raise PydistError(f"on rank {rank}, {error}") from None
        ranks.append((rank, _program(work, streams[rank], pace, scratch, call), call))
    with torch.inference_mode():
        for _, program, call in ranks:
            program.begin(call)
        for round_ in range(pace.rounds):
            wires: dict[tuple[int, int], deque[Tensor]] = {}
            for rank, program, call in ranks:
                program.pack(round_, call)
                program.keep(round_, call)
                for peer, message in program.sends(round_, call):
                    wires.setdefault((rank, peer), deque()).append(message)
            for rank, program, call in ranks:
                for peer, message in program.receives(round_, call):
                    message.copy_(wires[peer, rank].popleft())
                program.unpack(round_, call)
            assert not any(wires.values()), "a message was sent that nobody receives"
    return results


def fill_from_whole(
    full: Mapping[str, Tensor],
    layout: Layout,
    rank: int,
    into: Weights | None,
    *,
    only: str | Iterable[str] | None = None,
    progress: bool = False,
) -> Mapping[str, Tensor]:
    """Write a rank's tensors from whole ones, touching only the bytes that it needs."""
    layout._check_rank(rank)
    names = recognise(layout.model, [k for k, value in full.items() if isinstance(value, Tensor)])
    tensors = {name: full[key] for name, key in names.items()}
    if (absent := absent_tensors(layout.model, tensors)) and (only is None or not tensors):
        unknown = some(sorted(full.keys() - names.values()), 3)
        instead = f"; it has {unknown}, which the model lacks, so the names may differ"
        raise PydistError(f"the source lacks {some(absent)}{instead if unknown else ''}")
    kinds = {name: (tuple(t.shape), dtype_name(t.dtype)) for name, t in tensors.items()}
    # Every rank of the layout holds the whole tensors, so each serves itself and nothing is sent.
    whole = whole_layout(layout.model, kinds, layout.ranks)
    work = plan_reshard(whole, layout, only=only)._work(rank)
    if into is None:
        device = next(iter(tensors.values())).device
        into = allocate_shard(work.dst.shard, device, chosen=work.dst.used, zeros=not work.is_full)
    call = Call(*bind(work, tensors, into), None)
    total = int(work.dst.kept.nbytes.sum())
    pace = Pace.of([])._replace(rounds=max(ceil_div(total, _PROGRESS_STEP_BYTES), 1))
    program = _program(work, streams_of(work), pace, Scratch(), call)
    with torch.inference_mode(), progress_bar("load", total, shown=progress) as advance:
        program.begin(call)
        for round_ in range(pace.rounds):
            program.keep(round_, call)
            advance(total * (round_ + 1) // pace.rounds - total * round_ // pace.rounds)
        program.end(call)
    return into if isinstance(into, Mapping) else call.dst.found


def shard_state_dict(full: Mapping[str, Tensor], layout: Layout, rank: int) -> dict[str, Tensor]:
    """A rank's local tensors, as new tensors, from `full`: whole tensors by their logical names."""
    return dict(fill_from_whole(full, layout, rank, None))
