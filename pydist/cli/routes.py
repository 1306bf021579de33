"""`pydist doctor` in a job: each rank sends to a neighbour by every route, checked and timed."""

import statistics
from collections.abc import Iterator

import torch

from pydist.copy.flat.params import allocate
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.plan import plan_reshard
from pydist.core.planning.routing import TransportOption
from pydist.reshard.resharder import Resharder
from pydist.shell.channel import collective
from pydist.shell.devices import get_current_device
from pydist.shell.identity import get_dist_setting

_TIMEOUT_SECONDS = 120


def _try(shift: int, transport: TransportOption, shared: bool) -> dict[str, list[float]]:
    """For each route that was taken, the GB/s of every rank that received by it."""
    here, device = get_dist_setting(), get_current_device()
    rank, size, numel = here.rank, here.world_size, 1 << (22 if device.type == "cpu" else 26)
    model = ModelSpec.from_shapes({"w": (size, numel)}, dtype="int32")
    src = TorchLayout(model=model, dp=size, fsdp=True)
    dst = src.with_ranks([(each + shift) % size for each in range(size)])
    source = allocate(src, rank, device=device, shared=shared)
    torch.arange(rank, rank + numel, out=source["w"][0])
    target, plan = allocate(dst, rank, device=device), plan_reshard(src, dst)
    with Resharder(plan, transport=transport, timeout=_TIMEOUT_SECONDS) as sync:
        route = sync.run(source, target, verify=True).routes[(rank - shift) % size]
        seconds = statistics.median(sync.run(source, target).seconds for _ in range(3))
    speeds: dict[str, list[float]] = {}
    with collective(None, "pydist doctor") as channel:
        for name, speed in channel.gather((route, 4 * numel / seconds / 1e9), tuple[str, float]):
            speeds.setdefault(name, []).append(speed)
    return speeds


def try_routes() -> Iterator[str]:
    """Collective. Yields a line for each distance and route."""
    here = get_dist_setting()
    distances = {1: "to the next rank"}
    if here.num_nodes > 1:
        with collective(None, "pydist doctor") as channel:
            distances[max(channel.gather(here.local_world_size, int))] = "to the next node"
    ways: list[tuple[TransportOption, bool]] = [("auto", True), ("auto", False), ("p2p", False)]
    for shift, where in distances.items():
        found = {name: speeds for way in ways for name, speeds in _try(shift, *way).items()}
        for name, speeds in found.items():
            yield f"{where} by {name}: {len(speeds)} ranks, {min(speeds):.2f} GB/s at the slowest"
