"""An update through pydist's receiver, against SGLang's own loader, on both ranks of tp=2.

python -m tests.stacks sglang -m tests.architectures.against_sglang [CLASS ...]
"""

import logging
import multiprocessing
import sys
import traceback
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import transformers

import pydist
from pydist.engines.coverage import trace_workers
from pydist.engines.sglang.receiver import SglangReceiver
from pydist.shell.group.channel import collective
from tests.architectures.sweep import NotBuilt, by_the_library, sweep
from tests.architectures.tiny import write_checkpoint
from tests.models import assert_same
from tests.ranks import free_port
from tests.stacks import sglang_cpu  # noqa: F401

# isort: split
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader import loader
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import prepare_server_args

_FLAGS = """--device=cpu --dtype=float32 --attention-backend=torch_native --tp-size=2
    --grammar-backend=none --skip-tokenizer-init --model-impl=sglang"""


def become_a_worker(folder, rank, port):
    arguments = prepare_server_args([f"--model-path={folder}", *_FLAGS.split()])
    publish(
        arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, dp_rank=None, gpu_id=rank)
    )
    config = ModelConfig.from_server_args(arguments)
    parallel_state.init_distributed_environment(2, rank, f"tcp://127.0.0.1:{port}", rank, "gloo")
    parallel_state.initialize_model_parallel()
    initialize_dp_attention(arguments)
    return config


def loaded(config, tensors):
    module = loader._initialize_model(config, LoadConfig())
    for parameter in module.parameters():
        parameter.data.fill_(3)
    copies = ((name, tensor.clone()) for name, tensor in tensors.items())
    loader.DefaultModelLoader.load_weights_and_postprocess(module, copies, torch.device("cpu"))
    return module


def snapshot(module):
    """With plain attributes, where derived weights lie."""
    return {
        f"{path}.{name}": tensor.clone()
        for path, layer in module.named_modules()
        for name, tensor in (vars(layer) | layer._parameters | layer._buffers).items()
        if torch.is_tensor(tensor) and not tensor.is_meta and "workspace" not in name
    }


def update(module, config, model, full):
    """Returns the route."""
    unused = dict.fromkeys(["update_model_fields", "recapture_cuda_graph", "get_model_runner"])
    runner = SimpleNamespace(model=module, model_config=config, device="cpu", gpu_id=0)
    runner.weight_updater = WeightUpdater(
        tp_rank=0, device="cpu", gpu_id=0, model_config=config, custom_weight_loaders={},
        get_model=lambda: module, weight_scope=nullcontext, **unused,
    )  # fmt: skip
    receiver, before = SglangReceiver(runner), snapshot(module)
    with collective(None, "connect") as channel:
        layout = trace_workers(channel, receiver, model, is_direct=not receiver.inspect(model))
    assert_same(snapshot(module), before)
    names = list(layout.shapes(channel.rank))
    places = receiver.places(names)
    receiver.begin()
    source = pydist.TorchLayout(model=layout.model, dp=2)
    shard = pydist.shard_state_dict(full, source, channel.rank)
    pydist.Resharder(pydist.plan_reshard(source, layout)).run(shard, places)
    if rest := {n: full[n].clone() for n in model.shapes if n not in layout.model.shapes}:
        receiver.load(rest)
    receiver.finish(names)
    return f"{len(rest)} tensors whole" if rest else ""


@torch.no_grad()
def check_rank(folder, full, rank, port):
    config = by_the_library(become_a_worker, folder, rank, port)
    wanted = snapshot(by_the_library(loaded, config, full))
    old = {n: x.flip(0) + 0.5 if x.is_floating_point() and x.ndim else x for n, x in full.items()}
    module = loaded(config, old)
    note = update(module, config, pydist.read_model(folder), full)
    assert_same(snapshot(module), wanted)
    return note


def _report(results, *arguments):
    warnings.simplefilter("ignore")
    logging.disable()
    try:
        results.put(("equal", check_rank(*arguments)))
    except NotBuilt as error:
        results.put(("not built", str(error)))
    except BaseException:
        results.put(("failed", traceback.format_exc(limit=-3)))


def check(name, folder):
    """SGLang's state is its process's, so each model gets new ones."""
    full, port = by_the_library(write_checkpoint, name, folder), free_port()
    results = (context := multiprocessing.get_context("fork")).Queue()
    workers = [
        context.Process(target=_report, args=(results, folder, full, r, port)) for r in (0, 1)
    ]
    try:
        for worker in workers:
            worker.start()
        for _ in workers:
            outcome, note = results.get(timeout=120)
            if outcome != "equal":
                raise (NotBuilt if outcome == "not built" else AssertionError)(note)
    finally:
        for worker in workers:
            worker.kill()
    return note


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(
        sweep(check, sorted(set(ModelRegistry.get_supported_archs()) & set(dir(transformers))))
    )
