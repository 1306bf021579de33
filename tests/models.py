"""Small models with distinct values, and the slow, obvious reference for any layout."""

import itertools
import json
import math
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from safetensors.torch import save_file

from pydist import ModelSpec, VllmLayout

REFERENCE = Path(__file__).parent / "reference"
CASES = sorted(path.name for path in (REFERENCE / "shards").iterdir())


def config(model_type="llama", **changes):
    if model_type == "gpt2":
        sizes = {"n_embd": 24, "n_head": 4, "n_layer": 2, "n_positions": 10, "vocab_size": 50}
        return {"model_type": "gpt2", "bos_token_id": 0, "eos_token_id": 0, **sizes, **changes}
    values = {
        "model_type": model_type,
        "hidden_size": 20,
        "intermediate_size": 48,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "num_hidden_layers": 2,
        "vocab_size": 50,
    }
    if model_type in ("mixtral", "qwen3_moe"):
        values |= {"num_local_experts": 4, "num_experts_per_tok": 2}
    if model_type == "qwen3_moe":
        values |= {"moe_intermediate_size": 24}
    if model_type in ("deepseek_v3", "glm4_moe"):
        values |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
        values |= {"first_k_dense_replace": 1, "n_shared_experts": 2, "n_group": 1, "topk_group": 1}
    if model_type == "deepseek_v3":
        values |= {"q_lora_rank": 8, "kv_lora_rank": 12, "num_key_value_heads": 8}
        values |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 5}
    if model_type == "qwen2_moe":
        values |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
        values |= {"shared_expert_intermediate_size": 48}
    if model_type == "phi3":
        values |= {"pad_token_id": 0}
    return values | changes


def spec(model_type="llama", **changes):
    return ModelSpec.from_hf_config(config(model_type, **changes))


def fitting_config(model_type="llama", **changes):
    """transformers wants the heads to divide the hidden size."""
    return config(model_type, **{"hidden_size": 16} | changes)


def fitting_spec(model_type="llama", **changes):
    return ModelSpec.from_hf_config(fitting_config(model_type, **changes))


def distinct(count, dtype, seed=1):
    """Seeded numbers, none zero, that differ even as bfloat16 until its 64,000 values run out."""
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.randint(2, (count,), generator=generator).bool()
    if not dtype.is_floating_point or dtype.itemsize == 1:
        size = (count * dtype.itemsize,)
        return torch.randint(1, 120, size, generator=generator, dtype=torch.uint8).view(dtype)
    half = torch.float16 if dtype == torch.float16 else torch.bfloat16
    pool = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half)
    pool = pool[pool.isfinite() & (pool.abs() >= torch.finfo(half).tiny)]
    at = torch.arange(count)
    values = pool[torch.randperm(len(pool), generator=generator)][at % len(pool)]
    if dtype.itemsize == 2:
        return values
    # Low bits on either side, so that a cast must round, and a repeat of the pool still differs.
    low = (at // len(pool) + at % len(pool) * 7919) % 0x7FFF - 0x3FFF
    return (values.float().view(torch.int32) + low.int()).view(torch.float32).to(dtype)


def weights(model, seed=1):
    pools, full, at = {}, {}, 0
    for name, shape in model.shapes.items():
        dtype, size = getattr(torch, model.dtype_of(name)), math.prod(shape)
        if dtype not in pools:
            pools[dtype] = distinct(model.numel, dtype, seed)
        full[name] = pools[dtype][at : at + size].reshape(shape).clone()
        at += size
    return full


def dtype_in(layout, name):
    """The dtype that a layout gives a logical tensor, or padding."""
    model = layout.model
    dtype = layout.dtype if layout.dtype and "float" in model.dtype else model.dtype
    names = [name, *(alias for alias, target in model.tied.items() if target == name)]
    wide = {"*.mlp.gate.weight": "float32"} if "glm4_moe" in (model.config_json or "") else {}
    wide["score.*"] = "float32"
    patterns = [model.dtypes, wide if isinstance(layout, VllmLayout) else {}, layout.dtypes or {}]
    for pattern, its in (pair for each in patterns for pair in each.items() if name):
        if any(fnmatchcase(each, pattern) for each in names):
            dtype = its
    return getattr(torch, dtype)


def expected(full, layout, rank):
    """A rank's tensors, written from its pieces by index."""
    shapes, flat = layout.shapes(rank), {}
    for piece in sorted(layout.pieces(rank), key=lambda piece: piece.tensor is None):
        box = tuple(slice(at, at + n) for at, n in zip(piece.start, piece.shape, strict=True))
        values = torch.zeros(piece.shape) if piece.tensor is None else full[piece.tensor][box]
        index = torch.tensor(piece.offset)
        for size, stride in zip(piece.shape, piece.strides, strict=True):
            index = index[..., None] + torch.arange(size) * stride
        if piece.local not in flat:
            blank = torch.full((math.prod(shapes[piece.local]),), 99)
            flat[piece.local] = blank.to(dtype_in(layout, piece.tensor))
        flat[piece.local][index.flatten()] = values.flatten().to(flat[piece.local].dtype)
    owners, nothing = layout.aliases(rank), torch.empty(0, dtype=dtype_in(layout, None))
    return {
        name: flat.get(owners.get(name, name), nothing).view(shape)
        for name, shape in shapes.items()
    }


def bits(tensor):
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same(got, wanted):
    """The same names, shapes, dtypes and bits."""
    assert set(got) == set(wanted)
    for name, tensor in wanted.items():
        assert (got[name].shape, got[name].dtype) == (tensor.shape, tensor.dtype), name
        assert bits(got[name]).equal(bits(tensor)), name


def cast(tensors, dtype):
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def spoiled(tensors):
    """Set every bit, which is NaN for floats, so that what is left unwritten shows."""
    for tensor in tensors.values():
        tensor.detach().view(-1).view(torch.uint8).fill_(1 if tensor.dtype == torch.bool else 255)
    return tensors


def write_folder(folder, values, tensors, files=1):
    folder.mkdir(parents=True, exist_ok=True)
    if values is not None:
        (folder / "config.json").write_text(json.dumps(values))
    if files == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    names = (f"model-{i + 1:05}-of-{files:05}.safetensors" for i in range(files))
    homes = dict(zip(tensors, itertools.cycle(names)))
    for file in set(homes.values()):
        save_file({name: tensors[name] for name in homes if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": homes})
    )
    return folder


def transformers_model(values, kind="AutoModelForCausalLM", seed=0):
    import transformers

    torch.manual_seed(seed)
    module = getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(**values))
    for param in module.parameters():
        if not param.is_meta:
            torch.nn.init.normal_(param, std=0.2)
    return module.eval()
