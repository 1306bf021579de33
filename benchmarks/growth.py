"""Work that must grow no faster than its input, and a save that must not grow with a tensor."""

import io
import json
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch

import pydist
from benchmarks import ranks
from benchmarks.measure import check, in_ms, medians, report, reset_peak, status_bytes
from benchmarks.plans import LLAMA_70B
from pydist.cli import main as command

FILE_BYTES = 16 << 20


def _save(files: int) -> None:
    tensors = {f"t{index}": torch.ones(64) for index in range(files)}
    with tempfile.TemporaryDirectory() as folder:
        pydist.save_checkpoint(folder, pydist.layout_of(tensors), tensors, max_file_bytes=256)
        check(len(list(Path(folder).glob("*.safetensors"))) == files, "the number of files")


def _aliases(count: int) -> None:
    model = pydist.ModelSpec.from_shapes({"w": (4,)})
    names = [f"a{index}" for index in range(count)]
    piece = pydist.Piece("w", (0,), (4,), "w", 0, (1,))
    layout = pydist.Layout.from_pieces(model, {0: [piece]}, aliases=dict.fromkeys(names, "w"))
    check(len(layout.aliases(0)) == count, "the aliases")


def _plan(rank_count: int) -> None:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        src = f"--src=megatron:tp=8,pp=4,dp={rank_count // 32}"
        dst = f"--dst=vllm:tp=8,dp={rank_count // 8}"
        status = command(["plan", folder, src, dst, "--disjoint", "--ranks-per-node=8"])
        check(status == 0, "plan")


def _large_tensor(rank: int, rows: int) -> None:
    """Report the extra memory that it takes to save one tensor that is larger than a file."""
    model = pydist.ModelSpec.from_shapes({"w": (rows, 8192)}, split_dims={"w": 1})
    layout = pydist.TorchLayout(model=model, tp=2)
    shard = {"w": torch.full((rows, 4096), float(rank))}
    with tempfile.TemporaryDirectory() as own_folder:
        folder = pydist.share(own_folder)
        before = reset_peak()
        pydist.save_checkpoint(folder, layout, shard, max_file_bytes=FILE_BYTES)
        extra_bytes = status_bytes("VmHWM") - before
        check(pydist.load_checkpoint(folder, layout)["w"].equal(shard["w"]), "the save")
        pydist.barrier()
    if rank == 0:
        label = f"saving a tensor of {rows // 32} MiB in files of 16: extra MiB"
        report(label, extra_bytes / 2**20)


def main() -> None:
    cases: list[tuple[str, Callable[[int], None], int]] = [
        ("a save of 10x the files", _save, 100),
        ("from_pieces with 10x the aliases", _aliases, 5000),
        ("pydist plan on 10x the ranks", _plan, 1600),
    ]
    for label, call, size in cases:
        times = medians(
            {str(count): partial(call, count) for count in (size, 10 * size)}, repeats=3
        )
        report(f"{label}: time", times[str(10 * size)] / times[str(size)])
        print(f"    {in_ms(times)}", flush=True)
    for rows in (2048, 32768):
        ranks.run(2, _large_tensor, rows)
