"""What a repeated update asks of an engine's GPU, counted in the plans of real models.

Nothing runs. The tests on the simulated card count real calls, for small models.
"""

from collections.abc import Mapping

import numpy as np

import pydist
from benchmarks.plans import LLAMA_70B, QWEN3_235B
from pydist.cli.layout_string import layout_from_string
from pydist.core.planning.plan import planner_of
from pydist.core.planning.routing import NCCL
from pydist.core.planning.schedule import (
    STAGING_BYTES,
    Timetable,
    schedule_for,
)
from pydist.reshard.executor.program import private_routes

_LLAMA_8B = LLAMA_70B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
}


def _count(label: str, config: Mapping[str, object], src: str, dst: str) -> None:
    model = pydist.ModelSpec.from_hf_config(config)
    trainer = layout_from_string(src, model)
    engine = layout_from_string(dst, model)
    first_worker = len(trainer.ranks)
    engine = engine.with_ranks(first_worker + rank for rank in engine.ranks)
    planner = planner_of(pydist.plan_reshard(trainer, engine))
    sender, worker = planner.work(0), planner.work(first_worker)
    streams = private_routes(sender, NCCL), private_routes(worker, NCCL)

    received_bytes = worker.traffic_bytes[2]
    senders = np.unique(worker.flows.received.peer).tolist()
    tensors = sum(len(trainer.shapes(rank)) for rank in senders)
    print(f"{label}, {src} to {dst}: a worker gets {received_bytes / 1e9:.1f} GB")
    print(f"    by direct pull: {len(senders)} senders, at most {tensors} mappings")
    for staging_bytes in (STAGING_BYTES, 16 * STAGING_BYTES):
        inbound = Timetable(streams[1][1], schedule_for(streams, staging_bytes))
        rounds = len(np.unique(inbound.round))
        print(f"    by NCCL with {staging_bytes >> 20} MiB: {rounds} rounds", flush=True)


def main() -> None:
    _count("Llama-8B", _LLAMA_8B, "torch:dp=8,fsdp", "vllm:tp=2")
    _count("Qwen3-235B", QWEN3_235B, "megatron:tp=4,pp=2,dp=8,ep=32,etp=1", "vllm:tp=8")
