"""Every call that moves weights with no engine, on a tiny model, a dense one and a mixture.

    python -m benchmarks.matrix [MODEL...] [GROUP...]

The trainer is FSDP2 on 2 ranks in float32, with AdamW. `live_matrix` has the other calls.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import pydist
from benchmarks import models, ranks
from benchmarks.cells import Later, Row
from benchmarks.measure import check

_PATCHES = 11
_REPEATS = 5
_CHANGED_SHARE = 0.01
_JOB_VARIABLES = ("RANK", "WORLD_SIZE")
_CONVERT = """
import sys, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float16")
model.save_pretrained(sys.argv[2])
"""


class _Bench:
    """A trainer on this rank, and a folder that the ranks share."""

    def __init__(self, row: Row, folder: Path, scratch: Path) -> None:
        self.row = row
        self.folder = folder
        self.state, self.tensors = models.trainer_of(models.pretrained(folder))
        self.model = self.state["model"]
        self.weights = [weight.detach().to_local() for weight in self.model.parameters()]
        self.scratch = scratch
        self._numbers = count()

    def new_path(self) -> Path:
        return self.scratch / "new" / str(next(self._numbers))

    def tidy(self) -> None:
        pydist.barrier()
        if self.row.rank == 0:
            shutil.rmtree(self.scratch / "new", ignore_errors=True)

    def gathered(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.model.named_parameters():
            yield name, weight.to(dtype).full_tensor()

    def gather_and_save(self, dtype: torch.dtype) -> None:
        """One file of the live tensors, which is less work than `save_pretrained` does."""
        whole = dict(self.gathered(dtype))
        path = self.new_path()
        if self.row.rank == 0:
            path.mkdir(parents=True)
            save_file(whole, path / "model.safetensors")
            with (path / "model.safetensors").open("rb") as file:
                os.fsync(file.fileno())

    def require_restored_by(self, load: Callable[[], object], tensors: Sequence[Tensor]) -> None:
        """Check that a load brings back tensors which have been zeroed."""
        wanted = _checksums(tensors)
        for tensor in tensors:
            tensor.zero_()
        load()
        check(_checksums(tensors) == wanted, "a load")


def _checksums(tensors: Sequence[Tensor]) -> list[float]:
    return [tensor.view(torch.int16).sum().item() for tensor in tensors]


def _slicing(
    folder: Path, layout: pydist.Layout, shard: Mapping[str, Tensor]
) -> Callable[[], None]:
    """A load by `safe_open`, which is told beforehand what slice goes where."""
    copies: dict[str, list[tuple[tuple[slice, ...], Tensor]]] = {}
    for piece in layout.pieces(dist.get_rank()):
        if piece.tensor is not None and piece.strides is not None:
            box = tuple(map(slice, piece.start, map(int.__add__, piece.start, piece.shape)))
            flat = shard[piece.local].view(-1)[piece.offset :]
            target = flat.as_strided(piece.shape, piece.strides)
            copies.setdefault(piece.tensor, []).append((box, target))

    def load() -> None:
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    for box, target in copies.get(name, ()):
                        target.copy_(file.get_slice(name)[box])

    return load


def _syncs(bench: _Bench) -> None:
    row = bench.row
    layout = row.time("layout_of", lambda: pydist.layout_of(bench.model), bench.weights)
    row.goal("mixture", "layout_of again, over the first", layout.ours / layout.first, most=0.1)

    model = pydist.read_model(bench.folder)
    src = pydist.layout_of(bench.model, model=model)
    dst = pydist.VllmLayout(model=model, pp=2, dtype="bfloat16")
    target = pydist.allocate(dst, row.rank)
    with pydist.Resharder(pydist.plan_reshard(src, dst)) as sync:
        gather = {"full_tensor alone": lambda: list(bench.gathered(torch.bfloat16))}
        plain = row.time(
            "Resharder.run", lambda: sync.run(bench.model, target), bench.weights, gather
        )
        verified = row.time(
            "the same with verify",
            lambda: sync.run(bench.model, target, verify=True),
            bench.weights,
        )
    row.goal("mixture", "a run with verify, over a plain one", verified.ours / plain.ours, most=3)


def _checkpoints(bench: _Bench) -> None:
    row = bench.row
    layout = pydist.layout_of(bench.model)
    row.time(
        "save_checkpoint",
        lambda: pydist.save_checkpoint(bench.new_path(), layout, bench.model),
        bench.weights,
        {"gather and save_file": lambda: bench.gather_and_save(torch.float32)},
        before=bench.tidy,
    )

    engine = pydist.VllmLayout(model=pydist.read_model(bench.folder), pp=2)
    shard = pydist.load_checkpoint(bench.folder, engine)
    slicing = _slicing(bench.folder, engine, shard)
    bench.require_restored_by(slicing, list(shard.values()))
    loaded = row.time(
        "load_checkpoint",
        lambda: pydist.load_checkpoint(bench.folder, engine, into=shard),
        shard.values(),
        {"safe_open with slicing": slicing},
    )
    row.goal("dense", "load_checkpoint, times safe_open with slicing", loaded.speedup, least=1.3)

    def python(*arguments: object) -> None:
        """Run a command on rank 0, outside the job, with a new path as its last argument."""
        command = [sys.executable, *map(str, arguments), str(bench.new_path())]
        alone = {key: value for key, value in os.environ.items() if key not in _JOB_VARIABLES}
        if row.rank == 0:
            subprocess.run(command, check=True, env=alone, capture_output=True)

    row.time(
        "pydist convert",
        lambda: python("-m", "pydist", "convert", "--dtype=float16", bench.folder),
        bench.weights,
        {"from_pretrained and save_pretrained": lambda: python("-c", _CONVERT, bench.folder)},
        before=bench.tidy,
        repeats=1,
    )


def _states(bench: _Bench) -> None:
    row = bench.row
    state = bench.state
    dcp_group: Any = dist.new_group()

    def for_dcp() -> dict[str, Any]:
        model_state, optimizer_state = get_state_dict(bench.model, state["optimizer"])
        return {"model": model_state, "optimizer": optimizer_state}

    def async_save() -> Later:
        future: Any = dcp.async_save(
            for_dcp(), checkpoint_id=bench.new_path(), process_group=dcp_group
        )
        return Later(future.result)

    def dcp_load() -> None:
        loaded = for_dcp()
        dcp.load(loaded, checkpoint_id=bench.scratch / "dcp")
        set_state_dict(
            bench.model,
            state["optimizer"],
            model_state_dict=loaded["model"],
            optim_state_dict=loaded["optimizer"],
        )

    saved = row.time(
        "save_state",
        lambda: pydist.save_state(bench.new_path(), state),
        bench.tensors,
        {"dcp.save": lambda: dcp.save(for_dcp(), checkpoint_id=bench.new_path())},
        before=bench.tidy,
    )
    held = row.time(
        "the same in the background",
        lambda: Later(pydist.save_state(bench.new_path(), state, background=True).wait),
        bench.tensors,
        {"dcp.async_save": async_save},
        before=bench.tidy,
    )

    pydist.save_state(bench.scratch / "state", state)
    dcp.save(for_dcp(), checkpoint_id=bench.scratch / "dcp")

    def load() -> None:
        pydist.load_state(bench.scratch / "state", state)

    loaded = row.time("load_state", load, bench.tensors, {"dcp.load": dcp_load})
    bench.require_restored_by(load, bench.weights)
    row.goal("mixture", "save_state, times DCP's", saved.speedup, least=2)
    row.goal("mixture", "load_state, times DCP's", loaded.speedup, least=2)
    row.goal("mixture", "a background save, in memcpys", held.memcpys, most=2)
    row.goal("dense", "a background save, in memcpys", held.memcpys, most=1.5)


def _versions(bench: _Bench) -> None:
    row = bench.row
    place = bench.scratch / "versions"
    versions = count()
    words = [weight.view(torch.int32).view(-1) for weight in bench.weights]

    def step() -> None:
        """Change the last bit that bfloat16 keeps, in some of the weights."""
        bench.tidy()
        for weight in words:
            weight[torch.randint(len(weight), (int(len(weight) * _CHANGED_SHARE),))] ^= 1 << 16

    with ExitStack() as stack:
        publishers: list[pydist.Publisher] = []

        def publish() -> None:
            if not publishers:
                publisher = pydist.Publisher(place, bench.model, dtype="bfloat16")
                publishers.append(stack.enter_context(publisher))
            publishers[0].publish(next(versions))

        peers = {"gather and save_file": lambda: bench.gather_and_save(torch.bfloat16)}
        published = row.time(
            "publish", publish, bench.weights, peers, before=step, repeats=_REPEATS
        )
        for _ in range(_PATCHES - _REPEATS):
            step()
            publish()

    layout = pydist.layout_of(bench.model)

    def load() -> None:
        pydist.load_checkpoint(place, layout, into=bench.model)

    loaded = row.time("a load of the 11th patch", load, bench.weights)
    bench.require_restored_by(load, bench.weights)
    row.goal("mixture", "a publish, in memcpys", published.memcpys, most=10)
    row.goal("mixture", "a load of the 11th patch, in memcpys", loaded.memcpys, most=40)


_GROUPS = {"syncs": _syncs, "checkpoints": _checkpoints, "states": _states, "versions": _versions}


def _body(rank: int, kind: str, folder: Path, scratch: Path, groups: Sequence[str]) -> None:
    transformers.logging.disable_progress_bar()
    bench = _Bench(Row(kind, rank), folder, scratch)
    for group in groups:
        _GROUPS[group](bench)
    bench.row.report_goals()


def main(chosen: Sequence[str] = ()) -> None:
    transformers.logging.disable_progress_bar()
    groups = [group for group in _GROUPS if group in chosen] or list(_GROUPS)
    for kind in [kind for kind in models.KINDS if kind in chosen] or models.KINDS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = models.folder_of(kind, Path(scratch))
            ranks.run(2, _body, kind, folder, Path(scratch), groups)


if __name__ == "__main__":
    main(sys.argv[1:])
