"""What a repeated update asks of an engine's GPU, in the plans of real models.

These are predictions. Two small runs on the simulated card, of which one has more rounds, give each
count as a fixed part and a part for each round. The real plans give the rounds.
"""

import importlib
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import pydist
from benchmarks.plans import LLAMA_70B, QWEN3_235B
from pydist.cli.layout_string import layout_from_string
from pydist.core.geometry.views import indices_by_key
from pydist.core.planning.plan import planner_of
from pydist.core.planning.routing import NCCL
from pydist.core.planning.schedule import (
    STAGING_BYTES,
    Timetable,
    schedule_for,
)
from pydist.reshard.executor.program import private_routes
from pydist.reshard.transports.direct_read import most_mappings

_LLAMA_8B = LLAMA_70B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
}


_PLANS = {
    "Llama-8B": (_LLAMA_8B, "torch:dp=8,fsdp", "vllm:tp=2"),
    "Qwen3-235B": (QWEN3_235B, "megatron:tp=4,pp=2,dp=8,ep=32,etp=1", "vllm:tp=8,expert_parallel"),
}
_SMALL_ROWS = (1024, 4096)
_SMALL_STAGING_BYTES = 1 << 20
_SMALL_DELTA_STAGING_BYTES = 8 << 20
_COLUMNS = ("launches", "host_waits", "bytes_to_card", "bytes_to_host")


class _Job(NamedTuple):
    """A plan, and the first of its workers."""

    plan: pydist.ReshardPlan
    worker: int

    @staticmethod
    def of(trainer: pydist.Layout, engine: pydist.Layout, fp8: pydist.BlockFp8 | None) -> "_Job":
        first_worker = len(trainer.ranks)
        engine = engine.with_ranks(first_worker + rank for rank in engine.ranks)
        engine = engine.quantized(fp8) if fp8 else engine
        return _Job(pydist.plan_reshard(trainer, engine), first_worker)

    @property
    def received_bytes(self) -> int:
        return planner_of(self.plan).work(self.worker).traffic_bytes[2]

    def rounds(self, staging_bytes: int) -> int:
        """The rounds in which the worker gets anything by NCCL."""
        sender, worker = (
            private_routes(planner_of(self.plan).work(rank), NCCL) for rank in (0, self.worker)
        )
        inbound = Timetable(worker[1], schedule_for((sender, worker), staging_bytes))
        return len(np.unique(inbound.round))


def _small_runs(rank: int, group: Any, device: Any, **options: Any) -> list[list[int]]:
    costs = importlib.import_module("tests.gpu.test_costs").costs
    found = [costs(group, device, rows, **options) for rows in _SMALL_ROWS]
    return [[counts[name] for name in _COLUMNS] for counts in found]


def _small_counts(gpus: str, hosts: str, options: Mapping[str, object]) -> list[list[int]]:
    """The receiver's counts in the two small runs. Each rank has a letter in each string."""
    cards = importlib.import_module("tests.gpu.cards")
    return list(cards.run_on_gpus(gpus, hosts, _small_runs, **options)[1])


def _small_job(rows: int, *, fp8: bool) -> _Job:
    shapes = {"a": (rows, 512), "b": (rows, 512)}
    layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes(shapes, dtype="bfloat16"))
    return _Job.of(layout, layout, pydist.BlockFp8(only="*") if fp8 else None)


def _on_line(counts: list[list[int]], sizes: list[int], size: float) -> Any:
    """The counts at `size`, on the line through those at two smaller sizes."""
    first, second = np.array(counts)
    return first + np.maximum(second - first, 0) * (size - sizes[0]) / (sizes[1] - sizes[0])


def _print(label: str, counts: Any) -> None:
    launches, waits, to_card, to_host = counts
    figures = f"{launches:9.0f}{waits:9.0f}{to_card / 1e6:11.2f}{to_host / 1e6:11.2f}"
    print(f"  {label:<58}{figures}", flush=True)


def _real_jobs(*, fp8: bool) -> dict[str, _Job]:
    jobs = {}
    for label, (config, src, dst) in _PLANS.items():
        model = pydist.ModelSpec.from_hf_config(config)
        trainer, engine = (layout_from_string(text, model) for text in (src, dst))
        jobs[label] = _Job.of(trainer, engine, pydist.BlockFp8() if fp8 else None)
    return jobs


def _count_dense(*, fp8: bool) -> None:
    jobs = _real_jobs(fp8=fp8)
    small = [_small_job(rows, fp8=fp8).rounds(_SMALL_STAGING_BYTES) for rows in _SMALL_ROWS]
    rounds = {
        (label, staging_bytes): job.rounds(staging_bytes)
        for label, job in jobs.items()
        for staging_bytes in (STAGING_BYTES, 16 * STAGING_BYTES)
    }
    for verify in (False, True):
        kind = ("FP8" if fp8 else "bf16") + (", verified" if verify else "")
        options = {"fp8": fp8, "verify": verify, "staging_bytes": _SMALL_STAGING_BYTES}
        _print(f"{kind}, either by direct pull", _small_counts("aa", "AA", options)[1])
        counts = _small_counts("ab", "AB", options)
        for (label, staging_bytes), count in rounds.items():
            route = f"NCCL with {staging_bytes >> 20} MiB, {count} rounds"
            _print(f"{kind}, {label}, {route}", _on_line(counts, small, count))


def _count_delta() -> None:
    """Its launches and waits follow the bytes over the staging, and its traffic the bytes."""
    jobs = _real_jobs(fp8=False)
    small = [_small_job(rows, fp8=False).received_bytes for rows in _SMALL_ROWS]
    for verify in (False, True):
        options = {"delta": True, "verify": verify, "staging_bytes": _SMALL_DELTA_STAGING_BYTES}
        counts = _small_counts("ab", "AB", options)
        for label, job in jobs.items():
            nbytes = job.received_bytes
            calls = _on_line(counts, small, nbytes * _SMALL_DELTA_STAGING_BYTES / STAGING_BYTES)
            traffic = _on_line(counts, small, nbytes)
            kind = "delta of 1%" + (", verified" if verify else "")
            _print(f"{kind}, {label}", [*calls[:2], *traffic[2:]])


def _count_mappings() -> None:
    for label, job in _real_jobs(fp8=False).items():
        received = planner_of(job.plan).work(job.worker).flows.received
        links = [int(received.nbytes[rows].sum()) for _, rows in indices_by_key(received.peer)]
        print(
            f"{label}, {' to '.join(_PLANS[label][1:])}: a worker gets {sum(links) / 1e9:.1f} GB "
            f"from {len(links)} senders, with at most {sum(map(most_mappings, links))} mappings"
        )


def count() -> None:
    """This must run on the simulated card."""
    _count_mappings()
    print(f"{'a worker, in one update':<60} launches    waits    MB, in    MB, out")
    _count_dense(fp8=False)
    _count_dense(fp8=True)
    _count_delta()


def main() -> None:
    script = f"import {__name__}; {__name__}.count()"
    subprocess.run([sys.executable, "-m", "tests.card", "-c", script], check=True)
