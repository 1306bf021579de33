"""How soon input past each limit of docs/limits.md is refused, and how much memory that takes."""

import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import pydist
from benchmarks.measure import check, report, status_bytes
from benchmarks.plans import KIMI_K2, LLAMA_70B
from pydist import ModelSpec, Piece, TorchLayout, plan_reshard
from pydist.cli.command import main as command
from pydist.core.geometry.strided_copy import boxes_of_copy, chain, strided_copy
from pydist.core.planning.plan import planner_of


def _model(shapes: Sequence[tuple[int, ...]]) -> ModelSpec:
    """Tensors called t0, t1 and so on, whose columns tensor parallelism splits."""
    named = {f"t{index}": shape for index, shape in enumerate(shapes)}
    return ModelSpec.from_shapes(named, split_dims=dict.fromkeys(named, 1))


def _unlike_tensors(count: int, rows: int) -> ModelSpec:
    """Each has a shape of its own, so that no two are planned together."""
    return _model([(rows, columns) for columns in range(1, count + 1)])


def _plan_command(src: str, dst: str, *flags: str, padding: int = 0) -> None:
    """Run `pydist plan` on a config with `padding` spaces. Raises ValueError if it refuses."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B) + " " * padding)
        if command(["plan", folder, "--src", src, "--dst", dst, *flags]):
            raise ValueError


def _rows_into_columns(rows: int, columns: int, kinds: int = 1) -> pydist.ReshardPlan:
    """A plan in which each of `rows` ranks overlaps each of `columns`, in `kinds` shapes."""
    model = _model([(rows, columns * (kind + 1)) for kind in range(kinds)])
    src = TorchLayout(model=model, dp=rows, fsdp=True)
    return plan_reshard(src, TorchLayout(model=model, tp=columns))


def _crossing_on_one_rank() -> None:
    """Plan one rank that has a tensor as single rows, and needs it as single columns."""
    side = 4096
    model = _model([(side, side)])
    rows = [Piece("t0", (row, 0), (1, side), "w", side * row) for row in range(side)]
    columns = [Piece("t0", (0, column), (side, 1), "w", side * column) for column in range(side)]
    src = pydist.Layout.from_pieces(model, {0: rows})
    dst = pydist.Layout.from_pieces(model, {0: columns})
    plan_reshard(src, dst).for_rank(0)


def _transposed_and_reshaped() -> None:
    """What a trace of `weight.t().reshape(weight.shape).t()` works out."""
    rows, columns = 1 << 23, (1 << 23) - 1
    transpose = strided_copy(0, 0, [(rows, columns, 1), (columns, 1, rows)])
    chain(transpose, transpose)


def _gathering(model: ModelSpec, ranks: int) -> pydist.ReshardPlan:
    """The plan that brings the shards of `ranks` ranks to one."""
    return plan_reshard(TorchLayout(model=model, dp=ranks, fsdp=True), TorchLayout(model=model))


def _links() -> object:
    """List the links of a plan in which every rank sends to every other."""
    model = _model([(8192, 8)])
    src = TorchLayout(model=model, dp=8192, fsdp=True)
    return plan_reshard(src, TorchLayout(model=model, dp=8192)).summary().links


CASES: dict[str, Callable[[], object]] = {
    "layers": lambda: ModelSpec.from_hf_config(LLAMA_70B | {"num_hidden_layers": 10**9}),
    "experts": lambda: ModelSpec.from_hf_config(KIMI_K2 | {"n_routed_experts": 10**9}),
    "tensors": lambda: ModelSpec.from_hf_config(KIMI_K2 | {"n_routed_experts": 16_000}),
    "tensors with scales": lambda: pydist.VllmLayout(
        model=ModelSpec.from_hf_config(KIMI_K2 | {"n_routed_experts": 8000})
    ).quantized(pydist.BlockFp8()),
    "ranks of two sides": lambda: _plan_command(
        "torch:dp=1048576", "torch:dp=1048576", "--disjoint"
    ),
    "a config": lambda: _plan_command("torch", "torch", padding=101 * 10**6),
    "a traced copy": lambda: boxes_of_copy(strided_copy(0, 0, [(1 << 24, 2, 1)]), (1 << 25,), 1),
    "a traced transpose and reshape": _transposed_and_reshaped,
    "pieces, by kinds": lambda: _gathering(_unlike_tensors(1100, rows=8192), 8192).summary(),
    "pieces, by ranks": lambda: _gathering(_unlike_tensors(9, rows=1 << 20), 1 << 20).summary(),
    "overlaps of a plan": lambda: _rows_into_columns(4096, 4096).summary(),
    "overlaps of a plan, by kinds": lambda: _rows_into_columns(1024, 1024, 9).summary(),
    "overlaps of one rank": _crossing_on_one_rank,
    "transfers": lambda: (
        planner_of(_gathering(_model([(8192, 1 << 16)] * 4200), 8192)).work(0).flows
    ),
    "links": _links,
    "intervals": lambda: pydist.merge_intervals(np.broadcast_to([0, 1], (2**36, 2))),
}


def _refusal(name: str) -> tuple[float | None, int]:
    """The seconds until a case is refused, or None if it is not, and the peak bytes."""
    began = time.perf_counter()
    try:
        CASES[name]()
    except ValueError:
        return time.perf_counter() - began, status_bytes("VmHWM")
    return None, 0


def main() -> None:
    for name in CASES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, peak_bytes = pool.apply(_refusal, (name,))
        check(seconds, f"too many {name} were not refused")
        report(f"{name}: seconds", seconds or 0, most=1.5)
        report(f"{name}: peak GiB", peak_bytes / 2**30, most=1)
