"""The training states and the published place that a release records.

Every value is a small whole number from a seeded generator, so any processor makes the same bits.
"""

import random
from pathlib import Path

import numpy as np
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import pydist
from tests import ranks

CONFIG = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 300,
    "tie_word_embeddings": True,
}
VALUES = {"step": 7, "best": {"loss": 0.25, "file": Path("a/b")}, "seen": (b"\x00", {3})}
VERSIONS = (1, 2, 5, 6)


@torch.no_grad()
def _fill(tensors, seed):
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors:
        whole = torch.randint(1, 99, tensor.shape, generator=generator).to(tensor.dtype)
        if isinstance(tensor, DTensor):
            whole = distribute_tensor(whole, tensor.device_mesh, tensor.placements)
        tensor.copy_(whole)


def llama(seed):
    import transformers

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG))
    _fill(model.parameters(), seed)
    return model


def trainer(seed):
    """A run's objects after `seed` steps. In a process group, the model is under FSDP2."""
    model, rank = llama(seed), pydist.get_global_rank()
    if torch.distributed.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (pydist.get_world_size(),)))
    groups = [
        {"params": [x for x in model.parameters() if x.ndim > 1]},
        {"params": [x for x in model.parameters() if x.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.5, weight_decay=0.125)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
    for _ in range(seed):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        scheduler.step()
    moments = [x for its in optimizer.state.values() for x in its.values() if x.ndim]
    _fill([*model.parameters(), *moments], seed)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "torch": torch.Generator().manual_seed(seed + rank),
        "numpy": np.random.default_rng(seed + rank),
        "python": random.Random(seed + rank),
    }


def _save(rank, folder):
    pydist.save_state(folder, trainer(2) | VALUES)


def save(release):
    _save(0, release / "state")
    ranks.run(2, _save, release / "state-of-2-ranks")


@torch.no_grad()
def versions():
    """Each version's number, with the one module that has been brought to that version."""
    model = llama(0)
    for version in VERSIONS:
        model.model.embed_tokens.weight[version] = version
        yield version, model


def publish(place):
    """The reports of two anchors and two patches."""
    publisher, reports = None, []
    for version, model in versions():
        publisher = publisher or pydist.Publisher(place, model, dtype="bfloat16", anchor_every=2)
        reports.append(publisher.publish(version))
    publisher.close()
    return reports
