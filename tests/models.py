"""Small models with distinct values, and the slow, obvious reference for any layout."""

import itertools
import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file

from pydist import ModelSpec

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
    return values | changes


def spec(model_type="llama", **changes):
    return ModelSpec.from_hf_config(config(model_type, **changes))


def weights(model, first=1):
    """Every element a different number, as far as its dtype allows."""
    full = {}
    for name, shape in model.shapes.items():
        values = torch.arange(first, first + math.prod(shape)).reshape(shape)
        dtype = getattr(torch, model.dtype_of(name))
        full[name] = values % 2 == 0 if dtype == torch.bool else values.to(dtype)
        first += values.numel()
    return full


def expected(full, layout, rank):
    """A rank's tensors, written from its pieces by index."""
    shapes, flat = layout.shapes(rank), {}
    for piece in sorted(layout.pieces(rank), key=lambda piece: piece.tensor is None):
        box = tuple(slice(at, at + n) for at, n in zip(piece.start, piece.shape, strict=True))
        values = torch.zeros(piece.shape) if piece.tensor is None else full[piece.tensor][box]
        index = torch.tensor(piece.offset)
        for size, stride in zip(piece.shape, piece.strides, strict=True):
            index = index[..., None] + torch.arange(size) * stride
        blank = torch.full((math.prod(shapes[piece.local]),), 99).to(values.dtype)
        target = flat.setdefault(piece.local, blank)
        target[index.flatten()] = values.flatten().to(target.dtype)
    owners = layout.aliases(rank)
    return {
        name: flat.get(owners.get(name, name), torch.empty(0)).view(shape)
        for name, shape in shapes.items()
    }


def assert_same(got, wanted):
    assert set(got) == set(wanted)
    for name, tensor in wanted.items():
        assert got[name].shape == tensor.shape, name
        assert torch.equal(got[name], tensor.to(got[name].dtype)), name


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
