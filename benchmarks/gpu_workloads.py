"""On one card: an adapter, a mixture of experts, a delta and a background save."""

import tempfile
from collections.abc import Mapping
from functools import partial
from multiprocessing.reduction import ForkingPickler
from statistics import median
from time import perf_counter

import torch
from torch import Tensor, nn

import pydist
from benchmarks import ranks
from benchmarks.measure import Contenders, check, in_ms, medians, report

_RANK = 32
_CHANGED_EVERY = 100


def _random(model: pydist.ModelSpec, device: torch.device) -> dict[str, Tensor]:
    return {
        name: torch.randn(shape, dtype=torch.bfloat16, device=device)
        for name, shape in model.shapes.items()
    }


def _totals(tensors: Mapping[str, Tensor]) -> list[int]:
    sums = [tensor.view(torch.int16).sum() for tensor in tensors.values()]
    return torch.stack(sums).tolist()


def _one_to_one(model: pydist.ModelSpec) -> pydist.ReshardPlan:
    layout = pydist.TorchLayout(model=model)
    return pydist.plan_reshard(layout, layout.with_ranks([1]))


def _fence(device: torch.device) -> None:
    torch.cuda.synchronize(device)
    pydist.barrier()


def _adapter(rank: int, device: torch.device, base: pydist.ModelSpec) -> None:
    """A LoRA's factors on every linear layer, from rank 0 to rank 1."""
    shapes = {}
    for name, shape in base.shapes.items():
        if name.endswith("_proj.weight"):
            shapes[f"{name}.A"] = _RANK, shape[1]
            shapes[f"{name}.B"] = shape[0], _RANK
    model = pydist.ModelSpec.from_shapes(shapes, dtype="bfloat16")
    factors = _random(model, device)
    sides = (None, factors) if rank else (factors, None)

    def through_ipc() -> None:
        handles = pydist.share(None if rank else bytes(ForkingPickler.dumps(factors)))
        mapped = ForkingPickler.loads(handles) if rank else {}
        for name, factor in mapped.items():
            factors[name].copy_(factor)
        _fence(device)

    with pydist.Resharder(_one_to_one(model)) as sync:
        sync.run(*sides)
        check(_totals(factors) == pydist.share(_totals(factors)), "the adapter")
        contenders: Contenders = {
            "ours": partial(sync.run, *sides),
            "a handle for each": through_ipc,
        }
        times = medians(contenders, repeats=5, fence=partial(_fence, device))
    if rank == 0:
        ratio = times["a handle for each"] / times["ours"]
        report("an adapter: times a copy_ of each factor through IPC", ratio, least=2)
        print(f"    {in_ms(times)}", flush=True)


def _delta(rank: int, device: torch.device, model: pydist.ModelSpec) -> None:
    weights = _random(model, device)
    sides = (None, weights) if rank else (weights, None)
    last_bit = torch.ones((), dtype=torch.int16, device=device)
    seconds = []
    with pydist.Resharder(_one_to_one(model), delta=True) as sync:
        for step in range(5):
            for weight in () if rank else weights.values():
                weight.view(torch.int16).view(-1)[step::_CHANGED_EVERY] ^= last_bit
            _fence(device)
            seconds.append(sync.run(*sides).seconds)
    check(_totals(weights) == pydist.share(_totals(weights)), "the patched weights")
    if rank == 0:
        # The first run sends everything, and the first two are verified.
        report("delta, 1% changed: GB/s", 2 * model.numel / median(seconds[2:]) / 1e9, least=10)


def _mixture(device: torch.device, dense: pydist.ModelSpec, experts: int) -> None:
    """Two layers of experts, from a tensor for each projection into vLLM's stacks."""
    hidden_size = dense.shapes["model.norm.weight"][0]
    config = {
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "hidden_size": hidden_size,
        "intermediate_size": hidden_size,
        "moe_intermediate_size": hidden_size // 8,
        "num_experts": experts,
        "num_experts_per_tok": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "num_hidden_layers": 2,
        "vocab_size": 1024,
    }
    model = pydist.ModelSpec.from_hf_config(config)
    engine = pydist.VllmLayout(model=model)
    source = _random(model, device)
    target = pydist.allocate(engine, 0, device=device)
    copies = []
    for piece in engine.pieces(0):
        if piece.tensor is not None and piece.strides is not None:
            flat = target[piece.local].view(-1)[piece.offset :]
            copies.append((flat.as_strided(piece.shape, piece.strides), source[piece.tensor]))

    def copy_each() -> None:
        for view, tensor in copies:
            view.copy_(tensor)

    trainer = pydist.layout_of(source, model=model)
    with pydist.Resharder(pydist.plan_reshard(trainer, engine)) as sync:
        sync.run(source, target)
        check(all(view.equal(tensor) for view, tensor in copies), "the experts")
        contenders: Contenders = {
            "ours": partial(sync.run, source, target),
            "copy_ of each": copy_each,
        }
        times = medians(contenders, repeats=5, fence=pydist.synchronize)
    report("a mixture: times a copy_ of each", times["copy_ of each"] / times["ours"], least=2)
    print(f"    {in_ms(times)}", flush=True)


def _background_save(device: torch.device, model: pydist.ModelSpec) -> None:
    module = nn.ParameterList(_random(model, device).values()).requires_grad_(False)
    weights = module.state_dict()
    wanted = _totals(weights)
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(3):
            pydist.synchronize()
            began = perf_counter()
            work = pydist.save_state(folder, {"model": module}, background=True)
            seconds.append(perf_counter() - began)
            work.wait()
        for weight in weights.values():
            weight.zero_()
        pydist.load_state(folder, {"model": module})
    check(_totals(weights) == wanted, "the saved state")
    report("a background save's hold: GB/s", 2 * model.numel / min(seconds[1:]) / 1e9, least=20)


def _two_processes(rank: int, device: torch.device, model: pydist.ModelSpec) -> None:
    _adapter(rank, device, model)
    _delta(rank, device, model)


def compare(device: torch.device, model: pydist.ModelSpec, experts: int) -> None:
    ranks.run(2, _two_processes, device, model)
    _mixture(device, model, experts)
    _background_save(device, model)
    torch.cuda.empty_cache()
