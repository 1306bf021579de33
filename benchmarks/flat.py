"""A sync from real ZeRO-3 and FSDP1 trainers to tp=2, beside their own gather and a slice."""

import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import fsdp

import pydist
from benchmarks import ranks
from benchmarks.measure import check, in_ms, medians, report
from benchmarks.sync import split_dims

KeepOwn = Callable[[Iterable[tuple[str, Tensor]]], None]
"""Copies this rank's slice of each whole tensor into the target."""
Gathers = Mapping[str, Callable[[KeepOwn], None]]


def _zero_3(model: Any) -> tuple[nn.Module, Gathers]:
    sys.path.insert(0, str(Path(sys.prefix, "stacks", "deepspeed")))
    os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": "2", "LOCAL_RANK": os.environ["RANK"]}
    vars(torch.jit).setdefault("script", lambda function: function)
    deepspeed = importlib.import_module("deepspeed")

    # Plain gloo, so that nothing is compiled.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3},
    }
    engine, *_ = deepspeed.initialize(model=model, config=settings)
    named = list(model.named_parameters())

    def in_batches(size: int, keep_own: KeepOwn) -> None:
        for start in range(0, len(named), size):
            batch = named[start : start + size]
            with deepspeed.zero.GatheredParameters([parameter for _, parameter in batch]):
                keep_own(batch)

    # TRL and OpenRLHF gather one parameter at a time.
    sizes = {"one by one": 1, "by layers": 9, "all at once": len(named)}
    return engine, {name: partial(in_batches, size) for name, size in sizes.items()}


def _fsdp1(model: Any) -> tuple[nn.Module, Gathers]:
    unit_class = fsdp.FullyShardedDataParallel
    layers = fsdp.wrap.ModuleWrapPolicy([type(model.model.layers[0])])
    root = unit_class(model, auto_wrap_policy=layers, device_id=torch.device("cpu"))
    units = [(path, unit) for path, unit in root.named_modules() if isinstance(unit, unit_class)]

    def by_state_dict(keep_own: KeepOwn) -> None:
        keep_own(root.state_dict().items())

    def by_units(keep_own: KeepOwn) -> None:
        """As TRL does."""
        for path, unit in units:
            with unit_class.summon_full_params(unit, recurse=False, writeback=False):
                named = unit.named_parameters(prefix=path)
                keep_own((name.replace("_fsdp_wrapped_module.", ""), x) for name, x in named)

    return root, {"state_dict": by_state_dict, "unit by unit": by_units}


def _case(rank: int, folder: Path, label: str, shard: Callable[[Any], tuple[Any, Gathers]]) -> None:
    import transformers

    layout = pydist.TorchLayout(model=pydist.read_model(folder), tp=2)
    dims = split_dims(layout)
    wanted = pydist.load_checkpoint(folder, layout)
    target = pydist.allocate(layout, rank)
    (buffer,) = target.buffers.values()
    trainer, gathers = shard(transformers.AutoModelForCausalLM.from_pretrained(folder))

    def keep_own(wholes: Iterable[tuple[str, Tensor]]) -> None:
        for name, whole in wholes:
            if name in dims:
                dim = dims[name]
                target[name].copy_(whole if dim is None else whole.chunk(2, dim)[rank])

    with pydist.Resharder(pydist.plan_reshard(pydist.layout_of(trainer), layout)) as sync:
        contenders: dict[str, Callable[[], object]] = {"pydist": partial(sync.run, trainer, target)}
        contenders |= {name: partial(gather, keep_own) for name, gather in gathers.items()}
        for name, contender in contenders.items():
            buffer.fill_(torch.nan)
            contender()
            check(all(target[key].equal(wanted[key]) for key in wanted), name)
        times = medians(contenders, repeats=5, fence=pydist.barrier)
    if rank == 0:
        best = min(times[name] for name in gathers)
        report(f"{label} to tp=2: times its own fastest gather", best / times["pydist"], least=5)
        print(f"    {in_ms(times)}", flush=True)


def _body(rank: int, folder: Path) -> None:
    warnings.simplefilter("ignore")
    _case(rank, folder, "FSDP1", _fsdp1)
    _case(rank, folder, "ZeRO-3", _zero_3)


def main() -> None:
    ranks.run_on_model(_body)
