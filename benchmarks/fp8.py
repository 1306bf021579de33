"""A sync into block FP8 beside gather and quantise, and beside bf16; and a real model's error."""

from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import pydist
from benchmarks import ranks
from benchmarks.measure import check, in_ms, medians, report
from benchmarks.sync import split_dims

_CONFIG = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 1024,
    "intermediate_size": 2560,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 30,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
"""SmolLM2-360M's size, in shapes that two ranks can hold in whole blocks."""
_TEXT = (
    "A reinforcement learning run alternates between two kinds of work. First the model writes "
    "answers to a batch of questions, and each answer is given a score. Then the weights are moved "
    "a little towards the answers that scored well, and the new weights are sent back to the "
    "machines that write the next batch. The sooner they arrive, the less time is wasted."
)


def _quantize(whole: Tensor) -> tuple[Tensor, Tensor]:
    blocks = whole.float().view(len(whole) // 128, 128, -1, 128)
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-12) / 448
    codes = blocks.mul_(1 / scales).clamp_(-448, 448).to(torch.float8_e4m3fn)
    return codes.view(whole.shape), scales.squeeze((1, 3))


def _body(rank: int) -> None:
    model = pydist.ModelSpec.from_hf_config(_CONFIG)
    src = pydist.TorchLayout(model=model, dp=2, fsdp=True)
    plain = pydist.TorchLayout(model=model, tp=2)
    coded = plain.quantized(pydist.BlockFp8())
    dims = split_dims(plain)
    mesh = init_device_mesh("cpu", (2,))
    source = pydist.allocate(src, rank)
    source.buffers[torch.bfloat16].normal_(std=0.02, generator=torch.Generator().manual_seed(rank))
    sharded = {name: DTensor.from_local(local, mesh, [Shard(0)]) for name, local in source.items()}
    by_pydist = pydist.allocate(coded, rank)
    by_torch = pydist.allocate(coded, rank)
    wide = pydist.allocate(plain, rank)

    def gathered() -> None:
        for name, dim in dims.items():
            parts = {name: sharded[name].full_tensor()}
            scales = f"{name}_scale_inv"
            if scales in by_torch:
                parts[name], parts[scales] = _quantize(parts[name])
            for key, whole in parts.items():
                by_torch[key].copy_(whole if dim is None else whole.chunk(2, dim)[rank])

    shared = pydist.allocate(src, rank, shared=True)
    shared.buffers[torch.bfloat16].copy_(source.buffers[torch.bfloat16])
    contenders: dict[str, Callable[[], object]] = {
        "FP8, pulled": partial(
            pydist.Resharder(pydist.plan_reshard(src, coded)).run, shared, by_pydist
        ),
        "FP8": partial(pydist.Resharder(pydist.plan_reshard(src, coded)).run, source, by_pydist),
        "bf16": partial(pydist.Resharder(pydist.plan_reshard(src, plain)).run, source, wide),
        "gather, quantise and slice": gathered,
    }
    times = medians(contenders, repeats=7, fence=pydist.barrier)
    for dtype, buffer in by_pydist.buffers.items():
        expected = by_torch.buffers[dtype].view(torch.uint8)
        check(buffer.view(torch.uint8).equal(expected), "codes and scales")
    if rank == 0:
        peer = times["gather, quantise and slice"]
        report("FSDP2 to FP8 tp=2: times gather, quantise and slice", peer / times["FP8"], least=5)
        report("FSDP2 to FP8 tp=2: time over bf16's", times["FP8"] / times["bf16"], most=1.25)
        report("FSDP2 to FP8 tp=2: pulled, time over staged", times["FP8, pulled"] / times["FP8"])
        print(f"    {model.numel / 1e6:.0f}M parameters; {in_ms(times)}", flush=True)


def _error() -> None:
    """The error that FP8 makes in the weights alone. Both models compute in float32."""
    module = transformers.AutoModelForCausalLM.from_pretrained(ranks.MODEL, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(ranks.MODEL)(_TEXT, return_tensors="pt")
    plain = pydist.layout_of(module, model=pydist.read_model(ranks.MODEL))
    coded = plain.quantized(pydist.BlockFp8())
    with torch.no_grad():
        before = module(**tokens).logits[0]
        codes = pydist.allocate(coded, 0)
        pydist.Resharder(pydist.plan_reshard(plain, coded)).run(module, codes)
        pydist.Resharder(pydist.plan_reshard(coded, plain)).run(codes, module)
        after = module(**tokens).logits[0]
    old, new = before.log_softmax(-1), after.log_softmax(-1)
    print(f"{ranks.MODEL} in FP8 against bf16, on {len(old)} tokens")
    report("logits: relative RMS error, %", 100 * float((after - before).norm() / before.norm()))
    report(
        "KL divergence, millinats a token", 1e3 * float((old.exp() * (old - new)).sum(-1).mean())
    )
    report(
        "same likeliest token, %", 100 * float((old.argmax(-1) == new.argmax(-1)).float().mean())
    )


def main() -> None:
    ranks.run(2, _body)
    _error()
