"""Llama-8B on one card, beside a device copy and the usual peers. The goals are for an H100."""

import os
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

import pydist
from benchmarks import gpu_intervals, gpu_workloads, ranks
from benchmarks.measure import check, in_ms, medians, report

_LLAMA = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
}
_Contenders = dict[str, Callable[[], object]]


def _filled(layout: pydist.Layout, device: torch.device) -> pydist.FlatParams:
    tensors = pydist.allocate(layout, 0, device=device)
    _flat(tensors).normal_()
    return tensors


def _flat(tensors: pydist.FlatParams) -> Tensor:
    return next(iter(tensors.buffers.values()))


def _copy_each(dst: Mapping[str, Tensor], src: Mapping[str, Tensor]) -> None:
    for name, tensor in src.items():
        dst[name].copy_(tensor)


def _within_a_process(device: torch.device, model: pydist.ModelSpec) -> None:
    narrow = pydist.TorchLayout(model=model, dtype="bfloat16")
    wide = pydist.TorchLayout(model=model, dtype="float32")
    masters, source, target = (_filled(layout, device) for layout in (wide, narrow, narrow))
    _flat(source).copy_(_flat(masters))
    cast, blend, plain = (
        pydist.Resharder(pydist.plan_reshard(src, narrow)) for src in (wide, narrow, narrow)
    )
    contenders: _Contenders = {
        "device copy": partial(_flat(target).copy_, _flat(source)),
        "fp32 to bf16": partial(cast.run, masters, target),
        "copy_ of each": partial(_copy_each, target, masters),
        "blend": partial(blend.run, source, target, blend=0.25),
        "lerp_ of each": lambda: [target[name].lerp_(new, 0.25) for name, new in source.items()],
        "verify=True": partial(plain.run, source, target, verify=True),
    }
    for name, contender in contenders.items():
        _flat(target).zero_()
        contender()
        share = 0.25 if name in ("blend", "lerp_ of each") else 1
        check(all(target[key].equal(new * share) for key, new in source.items()), name)
    times = medians(contenders, repeats=5, fence=pydist.synchronize)
    for name, goal in {"fp32 to bf16": 20, "blend": 20, "verify=True": 40}.items():
        report(f"{name}: ms", 1e3 * times[name], most=goal)
    print(f"    {in_ms(times)}", flush=True)


def _through_a_bucket(rank: int, tensors: Mapping[str, Tensor], bucket: Tensor) -> None:
    """The usual colocated sync: the trainer fills a shared bucket, and the engine empties it."""
    batches: list[list[tuple[Tensor, Tensor]]] = [[]]
    offset = 0
    for tensor in tensors.values():
        if offset + tensor.numel() > len(bucket):
            batches.append([])
            offset = 0
        batches[-1].append((tensor, bucket[offset : offset + tensor.numel()].view(tensor.shape)))
        offset += tensor.numel()
    for batch in batches:
        for turn in (0, 1):
            if rank == turn == 0:
                for tensor, slot in batch:
                    slot.copy_(tensor)
            elif rank == turn == 1:
                for tensor, slot in batch:
                    tensor.copy_(slot)
            torch.cuda.synchronize(bucket.device)
            pydist.barrier()


def _two_processes(rank: int, device: torch.device, model: pydist.ModelSpec) -> None:
    layout = pydist.TorchLayout(model=model)
    plan = pydist.plan_reshard(layout, layout.with_ranks([1]))
    tensors = {
        name: torch.randn(shape, dtype=torch.bfloat16, device=device)
        for name, shape in model.shapes.items()
    }
    sides = (None, tensors) if rank else (tensors, None)
    bucket = torch.empty(min(1 << 30, model.numel), dtype=torch.bfloat16, device=device)
    handle = pydist.share(None if rank else bytes(ForkingPickler.dumps(bucket)))
    bucket = ForkingPickler.loads(handle) if rank else bucket
    fresh, kept = (pydist.Resharder(plan, keep_mapped=keep) for keep in (False, True))

    def total() -> list[float]:
        return [tensor.sum(dtype=torch.float64).item() for tensor in tensors.values()]

    times: dict[str, float] = {}
    wanted = pydist.share(total())
    contenders: _Contenders = {
        "nothing kept": partial(fresh.run, *sides),
        "a 2 GiB bucket": partial(_through_a_bucket, rank, tensors, bucket),
        "mappings kept": partial(kept.run, *sides),
    }
    # In turn, since a mapping that one keeps would speed up the other.
    for name, contender in contenders.items():
        if rank:
            for tensor in tensors.values():
                tensor.zero_()
        times |= medians({name: contender}, repeats=5, fence=pydist.barrier)
        check(total() == wanted, name)
    last = kept.run(*sides)
    if rank == 0:
        for name, goal in {"mappings kept": 20, "nothing kept": 50}.items():
            report(f"two processes, {name}: ms", 1e3 * times[name], most=goal)
        print(
            f"    {in_ms(times)}; by {last.routes[1]}, {last.staging_bytes} B of staging",
            flush=True,
        )


def _from_the_host(device: torch.device, model: pydist.ModelSpec, folder: Path) -> None:
    layout = pydist.TorchLayout(model=model)
    card = _filled(layout, device)
    host = pydist.allocate(layout, 0)
    wanted = _flat(card).clone()
    pydist.save_checkpoint(folder, layout, card)
    down, up = (pydist.Resharder(pydist.plan_reshard(layout, layout)) for _ in range(2))

    def by_safetensors() -> None:
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                _copy_each(card, {name: file.get_tensor(name) for name in file.offset_keys()})

    contenders: _Contenders = {
        "the card to pageable memory": partial(down.run, card, host),
        "copy_ down": partial(_copy_each, host, card),
        "pageable memory to the card": partial(up.run, host, card),
        "copy_ up": partial(_copy_each, card, host),
        "a cached checkpoint to the card": partial(
            pydist.load_checkpoint, folder, layout, into=card
        ),
        "safetensors": by_safetensors,
    }
    for number, (name, contender) in enumerate(contenders.items()):
        written = host if number < 2 else card
        for tensor in written.values():
            tensor.zero_()
        contender()
        check(_flat(written).to(device).equal(wanted), name)
    times = medians(contenders, repeats=3, fence=pydist.synchronize)
    for name in list(times)[::2]:
        report(f"{name}: GB/s", wanted.nbytes / times[name] / 1e9, least=20)
    print(f"    {in_ms(times)}", flush=True)


def compare(device: torch.device, config: Mapping[str, object], experts: int = 128) -> None:
    model = pydist.ModelSpec.from_hf_config(config)
    _within_a_process(device, model)
    torch.cuda.empty_cache()
    ranks.run(2, _two_processes, device, model)
    with tempfile.TemporaryDirectory() as folder:
        smaller = pydist.ModelSpec.from_hf_config({**config, "num_hidden_layers": 8})
        _from_the_host(device, smaller, Path(folder))
    torch.cuda.empty_cache()
    gpu_workloads.compare(device, smaller, experts)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this suite needs a CUDA device")
    os.environ["PYDIST_REQUIRE_KERNELS"] = "1"
    print(torch.cuda.get_device_name())
    device = torch.device("cuda", 0)
    compare(device, _LLAMA)
    gpu_intervals.compare(device)
