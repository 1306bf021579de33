"""All that a receiver's first run works out before any byte moves, in a cluster of 4,096 senders.

This is one rank's real code, on address space that has no memory behind it.
"""

import mmap
import multiprocessing
import time
from collections.abc import Mapping

import pydist
from benchmarks.measure import report, status_bytes
from benchmarks.plans import KIMI_K2, LLAMA_70B
from pydist.cli.layout_string import layout_from_string
from pydist.core.planning.plan import planner_of
from pydist.core.planning.schedule import STAGING_BYTES, schedule_for
from pydist.core.planning.streams import link_hashes

SENDERS = 4096
_NO_RESERVE = 0x4000


def _cost(config: Mapping[str, object], dst: str) -> tuple[float, float, int, int]:
    """Seconds to plan and for the rest, transfers, and the peak less torch's import."""
    before = status_bytes("VmRSS")
    import torch

    from pydist.copy.memory import DTYPES
    from pydist.copy.scratch import Scratch
    from pydist.reshard.codecs.builtin import bind_once
    from pydist.reshard.executor.program import private_program, private_routes

    imported = status_bytes("VmRSS") - before
    began = time.perf_counter()
    model = pydist.ModelSpec.from_hf_config(config)
    apart = pydist.ModelSpec.from_shapes(model.shapes, dtype=model.dtype, dtypes=model.dtypes)
    trainer = pydist.TorchLayout(model=apart, dp=SENDERS, fsdp=True)  # No experts are stacked.
    engine = layout_from_string(dst, model)
    engine = engine.with_ranks(SENDERS + rank for rank in engine.ranks)
    nodes = [rank // 8 for rank in range(SENDERS + len(engine.ranks))]
    planner = planner_of(pydist.plan_reshard(trainer, engine, nodes=nodes))
    work = planner.work(SENDERS)
    planned = time.perf_counter()

    shard = work.dst.shard
    tensors = {}
    for local, code, nbytes in zip(shard.locals, shard.dtypes, shard.nbytes, strict=True):
        space = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | _NO_RESERVE)
        tensors[local.name] = torch.frombuffer(space, dtype=DTYPES[code]).view(local.shape)
    routes = private_routes(work)
    for direction in routes:
        link_hashes(direction.streams)
    run = bind_once(planner, work, None, tensors)
    private_program(routes, schedule_for([routes], STAGING_BYTES), Scratch(), run)
    transfers = sum(int(direction.streams.flow.views.shape[:, 0].sum()) for direction in routes)
    return (
        planned - began,
        time.perf_counter() - planned,
        transfers,
        status_bytes("VmHWM") - imported,
    )


def main() -> None:
    for label, config, dst, most_mib in (
        ("Llama-70B to 512 x tp=8", LLAMA_70B, "vllm:tp=8,dp=512", 200),
        ("Kimi-K2 to tp=8", KIMI_K2, "vllm:tp=8", 1024),
        ("Kimi-K2 to 4 x tp=8", KIMI_K2, "vllm:tp=8,dp=4", 1024),
        ("Kimi-K2 to 32 GPUs with EP", KIMI_K2, "vllm:tp=8,dp=4,expert_parallel", 1024),
    ):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            planning, rest, transfers, peak = pool.apply(_cost, (config, dst))
        report(f"{label}: the first run's time over the plan's", rest / planning)
        report(f"{label}: peak MiB", peak / 2**20, most=most_mib)
        print(
            f"    {transfers} transfers; plan {planning:.2f} s, first run {rest:.2f} s", flush=True
        )
