"""One rank's plan, from the config on, for clusters far larger than this machine."""

import multiprocessing
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import pydist
from benchmarks.measure import medians, report, status_bytes
from pydist.cli.layout_string import layout_from_string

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
LLAMA_405B = LLAMA_70B | {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_attention_heads": 128,
    "num_hidden_layers": 126,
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


DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "num_hidden_layers": 61,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 129280,
}
KIMI_K2 = DEEPSEEK_V3 | {
    "n_routed_experts": 384,
    "first_k_dense_replace": 1,
    "num_attention_heads": 64,
    "vocab_size": 163840,
}


class Cost(NamedTuple):
    """What one rank's plan takes, and then the summary of the whole plan."""

    seconds: float
    peak_bytes: int
    summary_seconds: float


def disjoint_plan(
    config: Mapping[str, object], src: str, dst: str
) -> tuple[pydist.ReshardPlan, int]:
    """The plan with eight ranks to a node, and the first destination rank."""
    model = pydist.ModelSpec.from_hf_config(config)
    trainer = layout_from_string(src, model)
    engine = layout_from_string(dst, model)
    first = len(trainer.ranks)
    engine = engine.with_ranks(first + rank for rank in engine.ranks)
    nodes = [rank // 8 for rank in range(first + len(engine.ranks))]
    return pydist.plan_reshard(trainer, engine, nodes=nodes), first


def _timed(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _cost(config: Mapping[str, object], src: str, dst: str) -> Cost:
    """The cost to the slower of a sender and a receiver."""

    def own_part(receiving: bool) -> None:
        plan, first = disjoint_plan(config, src, dst)
        plan.for_rank(first if receiving else 0)

    contenders = {"sender": partial(own_part, False), "receiver": partial(own_part, True)}
    times = medians(contenders, repeats=3)
    peak_bytes = status_bytes("VmHWM")
    plan, _ = disjoint_plan(config, src, dst)
    return Cost(max(times.values()), peak_bytes, _timed(plan.summary))


def cost(config: Mapping[str, object], src: str, dst: str) -> Cost:
    """Measure and print a plan's cost, in a fresh process so that the peak memory is its own."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply(_cost, (config, src, dst))
    print(
        f"    {src} to {dst}: {result.seconds:.3f} s, peak {result.peak_bytes >> 20} MiB; "
        f"summary {result.summary_seconds:.2f} s"
    )
    return result


def _predictions() -> None:
    """The predicted time from 256 ranks to four engines, each with its experts over 32 GPUs."""
    trainer = "megatron:tp=2,pp=8,dp=16,ep=32,etp=1,stages=7/8/8/8/8/8/7/7"
    for label, config in (("DeepSeek-V3", DEEPSEEK_V3), ("Kimi-K2", KIMI_K2)):
        model = pydist.ModelSpec.from_hf_config(config)
        engine = layout_from_string("vllm:tp=8,dp=4,expert_parallel,fp8", model)
        engines = [engine.with_ranks(range(first, first + 32)) for first in range(256, 384, 32)]
        nodes = [rank // 8 for rank in range(384)]
        plan = pydist.plan_reshard(layout_from_string(trainer, model), engines, nodes=nodes)
        summary = plan.summary(link_gbps=400)
        report(f"{label}, 256 to 128 in FP8: predicted seconds", summary.predicted_seconds or 0)
        sent = max(node.sent_bytes for node in summary.nodes[:32])
        received = max(node.received_bytes for node in summary.nodes[32:])
        print(f"    GB a node: trainer {sent / 1e9:.0f} out, engine {received / 1e9:.0f} in")


def _colocated_summary() -> None:
    model = pydist.ModelSpec.from_hf_config(LLAMA_405B)
    src = layout_from_string("torch:dp=16384,fsdp", model)
    dst = layout_from_string("vllm:tp=8,dp=2048", model)
    plan = pydist.plan_reshard(src, dst, nodes=[rank // 8 for rank in range(16384)])
    report(
        "Llama-405B on 16,384 colocated ranks: summary's seconds", _timed(plan.summary), most=2.5
    )


def _more_replicas() -> None:
    """A plan's time must hardly grow with the number of replicas."""
    small = cost(LLAMA_70B, "megatron:tp=8,pp=4", "vllm:tp=4,dp=8")
    large = cost(LLAMA_70B, "megatron:tp=8,pp=4,dp=16", "vllm:tp=4,dp=128")
    report(
        "Llama-70B Megatron: time at 512 + 512 over 32 + 32", large.seconds / small.seconds, most=2
    )


def _wide_fsdp() -> None:
    for replicas in (1, 512):
        grid = cost(LLAMA_70B, "torch:dp=4096,fsdp", f"vllm:tp=8,dp={replicas}")
        label = f"Llama-70B FSDP2 at 4096 to {replicas} x tp=8"
        report(f"{label}: seconds", grid.seconds, most=1)
        report(f"{label}: peak MiB", grid.peak_bytes / 2**20, most=300)
        report(f"{label}: summary's seconds", grid.summary_seconds, most=10)


def _growth(label: str, config: Mapping[str, object], layouts: list[tuple[str, str]]) -> None:
    """`layouts` has a source and a destination, and then both on four times the ranks."""
    small, large = (cost(config, src, dst) for src, dst in layouts)
    report(f"{label}: seconds", large.seconds, most=3)
    report(f"{label}: peak GiB", large.peak_bytes / 2**30, most=1)
    report(f"{label}: time at 4x the ranks", large.seconds / small.seconds)


def _qwen_layouts(engine_options: str = "") -> list[tuple[str, str]]:
    stages = "pp=8,stages=11/12/12/12/12/12/12/11"
    layouts = []
    for dp in (2, 8):
        trainer = f"megatron:tp=4,dp={dp},ep={4 * dp},etp=1,{stages}"
        layouts.append((trainer, f"vllm:tp=8,dp={2 * dp}{engine_options}"))
    return layouts


def main() -> None:
    _more_replicas()
    _wide_fsdp()
    _colocated_summary()
    _predictions()
    fsdp_layouts = [(f"torch:dp={dp},fsdp", f"vllm:tp=8,dp={dp // 8}") for dp in (128, 512)]
    _growth("Llama-70B FSDP2", LLAMA_70B, fsdp_layouts)
    _growth("Qwen3-235B", QWEN3_235B, _qwen_layouts())
    _growth("Qwen3-235B with EP", QWEN3_235B, _qwen_layouts(",expert_parallel"))
