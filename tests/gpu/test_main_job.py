"""FSDP2's float32 masters of SmolLM2-135M into a bfloat16 engine at tp=2 that sleeps in between."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import pydist
from pydist.checkpoint.storage.lookup import locate
from pydist.cli.demo import DEFAULT_MODEL
from tests import ranks
from tests.gpu.cards import run_on_gpus
from tests.gpu.sleeping import SleepingPool

pytestmark = pytest.mark.gpu
CONFIG = {"model_type": "llama", "num_hidden_layers": 30, "tie_word_embeddings": True}
CONFIG |= {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
CONFIG |= {"num_attention_heads": 9, "num_key_value_heads": 3}
CONFIG |= {"rope_theta": 100000, "rms_norm_eps": 1e-5}
MODEL = pydist.ModelSpec.from_hf_config(CONFIG)
WHOLE = pydist.TorchLayout(model=MODEL)
ENGINE = pydist.TorchLayout(model=MODEL, tp=2, dtype="bfloat16", ranks=[2, 3])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """On a machine with no network, random weights of its shapes."""
    try:
        return locate(DEFAULT_MODEL)
    except pydist.PydistError:
        values = {name: torch.randn(shape) for name, shape in MODEL.shapes.items()}
        pydist.save_checkpoint(path := tmp_path_factory.mktemp("model"), WHOLE, values)
        return path


def trainer(rank, device, full, port):
    torch.cuda.set_device(device)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    root = nn.Module()
    for name in MODEL.shapes:
        *path, leaf = name.split(".")
        module = root
        for part in path:
            module = module._modules.setdefault(part, nn.Module())
        setattr(module, leaf, nn.Parameter(full[name].to(device)))
    return fully_shard(root, mesh=dist.DeviceMesh.from_group(dist.group.WORLD, "cuda"))


def job(rank, group, device, folder, port, keep_mapped):
    full, pool = dict(pydist.load_checkpoint(folder, WHOLE, rank=0)), SleepingPool(device)
    module = trainer(rank, device, full, port) if rank < 2 else None
    shapes = ENGINE.shapes(rank) if rank > 1 else {}
    engine = {n: pool.empty(s, torch.bfloat16) for n, s in shapes.items() if n in MODEL.shapes}
    plan = pydist.plan_reshard(pydist.layout_of(module, model=MODEL, group=group), ENGINE)
    with pydist.Resharder(plan, group=group, keep_mapped=keep_mapped) as resharder, torch.no_grad():
        for _ in range(3):
            for tensor in module.parameters() if module else (full[name] for name in MODEL.shapes):
                tensor.mul_(1.013)
            report, checked = resharder.run(module, engine or None), 0
            for name, tensor in engine.items():
                cut = [d for d, size in enumerate(tensor.shape) if size != full[name].shape[d]]
                wanted = full[name].chunk(2, *cut)[rank - 2] if cut else full[name]
                assert tensor.cpu().equal(wanted.bfloat16()), name
                checked += tensor.numel() if cut or rank == 2 else 0
            pool.sleep()
            pool.wake()
    return set(report.routes.values()), checked


@pytest.mark.parametrize(
    ("gpus", "hosts", "route"),
    [("abab", "AAAA", "direct pull"), ("abab", "AAAA", "CUDA IPC"), ("aabb", "AABB", "NCCL")],
)
def test_every_element_arrives(folder, gpus, hosts, route):
    """Its allocations are so small that they are pulled only if their mappings are kept."""
    options = {"port": ranks.free_port(), "keep_mapped": route == "direct pull"}
    found = run_on_gpus(gpus, hosts, job, folder=folder, **options)
    assert [routes for routes, _ in found] == [{route}] * 4
    assert sum(checked for _, checked in found) == 134_515_008
