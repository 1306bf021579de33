"""One rank's plan, from the config on, for clusters far larger than this machine."""

import multiprocessing
import statistics
import time
from collections.abc import Mapping
from typing import NamedTuple

import pydist
from benchmarks.measure import report, status_bytes
from pydist.core.formats.layout_string import layout_from_string
from pydist.core.planning.plan import planner_of

LLAMA_70B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
    "vocab_size": 128256,
}
QWEN3_235B = {
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_experts": 128,
    "head_dim": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "num_hidden_layers": 94,
    "vocab_size": 151936,
}


class Cost(NamedTuple):
    seconds: float
    transfers: int
    peak_bytes: int


def disjoint_plan(
    config: Mapping[str, object], src: str, dst: str
) -> tuple[pydist.ReshardPlan, int]:
    """The plan with eight ranks to a node, and the first destination rank."""
    model = pydist.ModelSpec.from_hf_config(config)
    trainer, engine = layout_from_string(src, model), layout_from_string(dst, model)
    first = len(trainer.ranks)
    engine = engine.with_ranks(first + rank for rank in engine.ranks)
    nodes = [rank // 8 for rank in range(first + len(engine.ranks))]
    return pydist.plan_reshard(trainer, engine, nodes=nodes), first


def _cost(config: Mapping[str, object], src: str, dst: str) -> Cost:
    """The slower of a sender and a receiver."""
    costs = []
    for receiving in (False, True):
        seconds = []
        for _ in range(3):
            began = time.perf_counter()
            plan, first = disjoint_plan(config, src, dst)
            work = planner_of(plan).work(first * receiving)
            seconds.append(time.perf_counter() - began)
        costs.append(
            (statistics.median(seconds), len(work.flows.sent.peer) + len(work.flows.received.peer))
        )
    return Cost(*max(costs), status_bytes("VmHWM"))


def cost(config: Mapping[str, object], src: str, dst: str) -> Cost:
    """In a fresh process, so that the peak memory is this plan's."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply(_cost, (config, src, dst))
    print(
        f"    {src} to {dst}: {result.seconds:.3f} s, {result.transfers} transfers, "
        f"peak {result.peak_bytes >> 20} MiB"
    )
    return result


def main() -> None:
    small = cost(LLAMA_70B, "megatron:tp=8,pp=4", "vllm:tp=4,dp=8")
    large = cost(LLAMA_70B, "megatron:tp=8,pp=4,dp=16", "vllm:tp=4,dp=128")
    report(
        "Llama-70B Megatron: time at 512 + 512 over 32 + 32", large.seconds / small.seconds, most=2
    )

    stages = "pp=8,stages=11/12/12/12/12/12/12/11"
    for label, config, pairs in [
        (
            "Llama-70B FSDP2",
            LLAMA_70B,
            [(f"torch:dp={n},fsdp", f"vllm:tp=8,dp={n // 8}") for n in (128, 512)],
        ),
        (
            "Qwen3-235B",
            QWEN3_235B,
            [
                (f"megatron:tp=4,dp={n},ep={4 * n},etp=1,{stages}", f"vllm:tp=8,dp={2 * n}")
                for n in (2, 8)
            ],
        ),
        (
            "Qwen3-235B with EP",
            QWEN3_235B,
            [
                (
                    f"megatron:tp=4,dp={n},ep={4 * n},etp=1,{stages}",
                    f"vllm:tp=8,dp={2 * n},expert_parallel",
                )
                for n in (2, 8)
            ],
        ),
    ]:
        small, large = (cost(config, *pair) for pair in pairs)
        report(f"{label}: seconds", large.seconds, most=3)
        report(f"{label}: peak GiB", large.peak_bytes / 2**30, most=1)
        report(f"{label}: time at 4x the ranks", large.seconds / small.seconds)
        report(f"{label}: transfers at 4x the ranks", large.transfers / small.transfers)
