"""The three models of the matrix, as folders and as FSDP2 trainers."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from pydist.checkpoint.storage.lookup import locate

KINDS = ("tiny", "dense", "mixture")
_DENSE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}


def _config(kind: str) -> Any:
    if kind == "tiny":
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
        return transformers.AutoConfig.for_model("llama", vocab_size=512, **sizes, **_ATTENTION)
    # It stores 9,435 tensors, nearly all of 8,192 elements.
    sizes = {"hidden_size": 256, "moe_intermediate_size": 32, "num_hidden_layers": 24}
    experts = {"num_experts": 128, "num_experts_per_tok": 2}
    return transformers.AutoConfig.for_model(
        "qwen3_moe", vocab_size=4096, **sizes, **experts, **_ATTENTION
    )


def folder_of(kind: str, scratch: Path) -> Path:
    """A Hugging Face folder of the model in bfloat16. A random one is written under `scratch`."""
    if kind == "dense":
        return locate(_DENSE)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(_config(kind), dtype=torch.bfloat16)
    model.save_pretrained(scratch / kind)
    return scratch / kind


def pretrained(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def sharded(model: Any) -> Any:
    """The model under FSDP2, on all ranks."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    return model


def trainer_of(model: Any) -> tuple[dict[str, Any], list[Tensor]]:
    """The state of a model under FSDP2 after one step of AdamW, and this rank's tensors."""
    sharded(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach()
    optimizer.step()
    optimizer.zero_grad()

    tensors = list(model.parameters())
    for state in optimizer.state.values():
        tensors += [value for value in state.values() if value.ndim]
    local_tensors = [tensor.detach().to_local() for tensor in tensors]
    return {"model": model, "optimizer": optimizer}, local_tensors
