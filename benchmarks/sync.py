"""A weight sync on two ranks, beside torch's own ways to do it and a memcpy of the shard."""

import ctypes
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import pydist
from benchmarks import ranks
from benchmarks.measure import check, in_ms, medians, report

Tensors = Mapping[str, Tensor]


def split_dims(layout: pydist.Layout) -> dict[str, int | None]:
    """The dim along which each logical tensor is cut, if any."""
    local_shapes = layout.shapes(0)
    dims: dict[str, int | None] = {}
    for name, whole in layout.model.shapes.items():
        cut = (dim for dim, size in enumerate(whole) if local_shapes[name][dim] != size)
        dims[name] = next(cut, None)
    return dims


def _torch_ways(
    rank: int,
    src: pydist.TorchLayout,
    dst: pydist.Layout,
    source: Tensors,
    target: Tensors,
    folder: str,
) -> dict[str, Callable[[], None]]:
    """torch's ways to write `target`. They gather into existing buffers wherever torch can."""
    shapes = src.model.shapes
    dims = split_dims(dst)
    mesh = init_device_mesh("cpu", (2,))
    largest = max(torch.Size(shape).numel() for shape in shapes.values())
    room = next(iter(source.values())).new_zeros(largest)
    first_stage = src.shapes(0)

    def keep_own(name: str, whole: Tensor) -> None:
        dim = dims[name]
        target[name].copy_(whole if dim is None else whole.chunk(2, dim)[rank])

    def broadcast_and_slice() -> None:
        for name, shape in shapes.items():
            whole = room[: torch.Size(shape).numel()].view(shape)
            if src.fsdp:
                whole.chunk(2)[rank].copy_(source[name])
                for owner, part in enumerate(whole.chunk(2)):
                    dist.broadcast(part, owner)
            else:
                owner = int(name not in first_stage)
                whole = source[name] if owner == rank else whole
                dist.broadcast(whole, owner)
            keep_own(name, whole)

    def by_dcp() -> None:
        dcp.save(sharded, storage_writer=dcp.FileSystemWriter(folder, sync_files=False))
        dcp.load(placed, checkpoint_id=folder)

    placed = {
        name: DTensor.from_local(target[name], mesh, [Replicate() if dim is None else Shard(dim)])
        for name, dim in dims.items()
    }
    sharded: dict[str, Any] = {name: source[name] for name in shapes if name in source}
    ways = {"broadcast and slice": broadcast_and_slice, "DCP through shared memory": by_dcp}
    if not src.fsdp:  # A DTensor cannot say that a tensor lives on one stage.
        return ways
    sharded = {name: DTensor.from_local(local, mesh, [Shard(0)]) for name, local in sharded.items()}

    def redistribute() -> None:
        for name, dim in dims.items():
            placement = Replicate() if dim is None else Shard(dim)
            target[name].copy_(sharded[name].redistribute(mesh, [placement]).to_local())

    def full_tensor() -> None:
        for name in shapes:
            keep_own(name, sharded[name].full_tensor())

    return ways | {"redistribute": redistribute, "full_tensor": full_tensor}


def _case(rank: int, folder: Path, label: str, src: pydist.TorchLayout, p2p_goal: float) -> None:
    dst = pydist.TorchLayout(model=src.model, tp=2)
    source, wanted = (pydist.load_checkpoint(folder, layout) for layout in (src, dst))
    target = pydist.allocate(dst, rank)
    plan = pydist.plan_reshard(src, dst)
    (buffer,) = target.buffers.values()
    (spare,) = pydist.allocate(dst, rank).buffers.values()
    shared = pydist.load_checkpoint(folder, src, into=pydist.allocate(src, rank, shared=True))
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as scratch,
        pydist.Resharder(plan) as auto,
        pydist.Resharder(plan, transport="p2p") as p2p,
        pydist.Resharder(plan) as pull,
        pydist.Resharder(plan, keep_mapped=True) as kept,
    ):
        peers = _torch_ways(rank, src, dst, source, target, pydist.share(scratch, 0))
        contenders: dict[str, Callable[[], object]] = {
            "auto": partial(auto.run, source, target),
            "p2p": partial(p2p.run, source, target),
            "pull": partial(pull.run, shared, target),
            "pull, kept": partial(kept.run, shared, target),
            **peers,
        }
        for name, contender in contenders.items():
            buffer.fill_(torch.nan)
            contender()
            check(all(target[key].equal(wanted[key]) for key in wanted), name)
        contenders["memcpy"] = partial(
            ctypes.memmove, buffer.data_ptr(), spare.data_ptr(), spare.nbytes
        )
        times = medians(contenders, repeats=9, fence=pydist.barrier)
    if rank == 0:
        best = min(times[name] for name in peers)
        report(f"{label}, auto: times the fastest peer", best / times["auto"], least=4)
        report(f"{label}, auto: time over memcpy's", times["auto"] / times["memcpy"], most=1.5)
        report(f"{label}, p2p: times the fastest peer", best / times["p2p"], least=p2p_goal)
        for name in ("pull", "pull, kept"):
            goal = 1.3 if src.fsdp else None
            report(f"{label}, {name}: time over memcpy's", times[name] / times["memcpy"], most=goal)
        print(f"    {in_ms(times)}", flush=True)


def _conversions(rank: int, folder: Path, model: pydist.ModelSpec) -> None:
    """Casts and blends within each rank, beside torch's own operation on one flat buffer."""
    narrow = pydist.TorchLayout(model=model, dp=2, fsdp=True)
    wide = narrow.model_copy(update={"dtype": "float32"})
    masters = pydist.load_checkpoint(folder, wide)
    source = pydist.load_checkpoint(folder, narrow)
    target = pydist.load_checkpoint(folder, narrow)
    flat_masters, flat_source, flat_target = (
        next(iter(vars(tensors)["buffers"].values())) for tensors in (masters, source, target)
    )
    cast = pydist.Resharder(pydist.plan_reshard(wide, narrow))
    blend = pydist.Resharder(pydist.plan_reshard(narrow, narrow))
    contenders: dict[str, Callable[[], object]] = {
        "cast": partial(cast.run, masters, target),
        "torch's cast": partial(flat_target.copy_, flat_masters),
        "blend": partial(blend.run, source, target, blend=0.25),
        "torch's blend": partial(flat_target.lerp_, flat_source, 0.25),
    }
    for name, contender in contenders.items():
        flat_target.zero_()
        contender()
        check(flat_target.equal(flat_source * (0.25 if "blend" in name else 1)), name)
    times = medians(contenders, repeats=9, fence=pydist.barrier)
    if rank == 0:
        for name in ("cast", "blend"):
            report(f"{name}: time over torch's", times[name] / times[f"torch's {name}"])
        print(f"    {in_ms(times)}", flush=True)


def _transposes(rank: int) -> None:
    """Copies within each rank, into tensors that lie the other way round."""
    for before, after in (
        (torch.bfloat16,) * 2,
        (torch.float32,) * 2,
        (torch.float32, torch.bfloat16),
    ):
        src = {str(n): torch.randn(2560, 960 * n).to(before) for n in range(1, 7)}
        dst = {name: torch.zeros(old.shape[::-1], dtype=after).T for name, old in src.items()}
        old, new = (pydist.layout_of(side) for side in (src, dst))
        contenders: dict[str, Callable[[], object]] = {
            "pydist": partial(pydist.Resharder(pydist.plan_reshard(old, new)).run, src, dst),
            # Only this way round does torch take its own path for transposes.
            "copy_": partial(
                torch._foreach_copy_,
                [tensor.T for tensor in dst.values()],
                [tensor.T for tensor in src.values()],
            ),
        }
        contenders["pydist"]()
        check(all(dst[name].equal(src[name].to(after)) for name in src), "the transposes")
        times = medians(contenders, repeats=5, fence=pydist.barrier)
        if rank == 0:
            label = f"a transpose from {before} to {after}: time over torch's"
            report(label.replace("torch.", ""), times["pydist"] / times["copy_"], most=0.7)
            print(f"    {in_ms(times)}", flush=True)


def _body(rank: int, folder: Path) -> None:
    model = pydist.read_model(folder)
    _case(rank, folder, "FSDP2 to tp=2", pydist.TorchLayout(model=model, dp=2, fsdp=True), 3.5)
    _case(rank, folder, "pp=2 to tp=2", pydist.TorchLayout(model=model, pp=2), 2.5)
    _conversions(rank, folder, model)
    _transposes(rank)


def main() -> None:
    ranks.run_on_model(_body)
