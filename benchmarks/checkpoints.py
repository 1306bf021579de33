"""Loading at tp=2 from a warm cache, and saving from tp=2 with every byte flushed."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import pydist
from benchmarks import ranks
from benchmarks.measure import check, in_ms, medians, report
from benchmarks.sync import Tensors, split_dims


def _loading(rank: int, folder: Path, layout: pydist.Layout) -> Tensors:
    """Time three ways to load this rank's shard into the same tensors. Returns the shard."""
    dims = split_dims(layout)
    target = pydist.allocate(layout, rank)
    mesh = init_device_mesh("cpu", (2,))
    sharded = {
        name: DTensor.from_local(target[name], mesh, [Replicate() if dim is None else Shard(dim)])
        for name, dim in dims.items()
    }

    def with_safe_open() -> None:
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    box = [slice(None)] * target[name].ndim
                    dim = dims[name]
                    if dim is not None:
                        size = target[name].shape[dim]
                        box[dim] = slice(rank * size, (rank + 1) * size)
                    target[name].copy_(file.get_slice(name)[tuple(box)])

    contenders: dict[str, Callable[[], object]] = {
        "safe_open": with_safe_open,
        "DCP": lambda: dcp.load(sharded, storage_reader=dcp.HuggingFaceStorageReader(str(folder))),
        "ours": lambda: pydist.load_checkpoint(folder, layout, into=target),
    }
    wanted = pydist.load_checkpoint(folder, layout)
    for label, contender in contenders.items():
        for buffer in target.buffers.values():
            buffer.fill_(torch.nan)
        contender()
        check(all(target[name].equal(wanted[name]) for name in wanted), label)
    times = medians(contenders, repeats=15, fence=pydist.barrier)
    if rank == 0:
        report("load: times safe_open with slicing", times["safe_open"] / times["ours"], least=1.3)
        report("load: times DCP's Hugging Face reader", times["DCP"] / times["ours"], least=2)
        print(f"    {in_ms(times)}", flush=True)
    return wanted


def _saving(rank: int, layout: pydist.Layout, shard: Tensors, scratch: Path) -> None:
    """Time a save against gathering each tensor on rank 0 and writing one file there."""
    dims = split_dims(layout)
    full = {name: shard[name].new_zeros(shape) for name, shape in layout.model.shapes.items()}
    # Halves that are cut along a later dim are gathered here, and then joined.
    largest_numel = max(tensor.numel() for tensor in full.values())
    room = next(iter(full.values())).new_zeros(largest_numel)
    saves = iter(range(1000))

    def gather_and_save() -> None:
        for name, dim in dims.items():
            if dim is None:
                full[name].copy_(shard[name])
                continue
            halves = full[name] if dim == 0 else room[: full[name].numel()]
            parts = list(halves.view(2, *shard[name].shape))
            dist.gather(shard[name], parts if rank == 0 else None)
            if dim and rank == 0:
                torch.cat(parts, dim, out=full[name])
        path = scratch / f"{next(saves)}.safetensors"
        if rank == 0:
            save_file(full, path)
            with path.open("rb") as file:
                os.fsync(file.fileno())

    def ours() -> None:
        pydist.save_checkpoint(scratch / str(next(saves)), layout, shard)

    contenders = {"gather and save_file": gather_and_save, "ours": ours}
    times = medians(contenders, repeats=5, fence=pydist.barrier)
    if rank == 0:
        # The contenders take turns, so save 0 is the gathered one and save 1 is pydist's.
        gathered = load_file(scratch / "0.safetensors")
        saved = {}
        for path in scratch.glob("1/*.safetensors"):
            saved.update(load_file(path))
        has_same_names = saved.keys() == gathered.keys()
        check(has_same_names and all(saved[name].equal(gathered[name]) for name in saved), "save")
        speedup = times["gather and save_file"] / times["ours"]
        report("save: times gather with save_file", speedup, least=2)
        print(f"    {in_ms(times)}", flush=True)


def _body(rank: int, folder: Path) -> None:
    layout = pydist.TorchLayout(model=pydist.read_model(folder), tp=2)
    shard = _loading(rank, folder, layout)
    scratch = Path(pydist.share(tempfile.mkdtemp() if rank == 0 else None))
    try:
        _saving(rank, layout, shard, scratch)
    finally:
        if rank == 0:
            shutil.rmtree(scratch)


def main() -> None:
    ranks.run_on_model(_body)
