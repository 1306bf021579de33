"""An update through pydist's receiver, against SGLang's own loader, on both ranks of tp=2.

python -m tests.stacks sglang -m tests.architectures.against_sglang [CLASS ...]
"""

import json
import logging
import multiprocessing
import os
import sys
import traceback
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import transformers

import pydist
from pydist.checkpoint.readers.huggingface import read_json
from pydist.integrations.sglang.receiver import SglangReceiver
from pydist.serving.worker.coverage import trace_workers
from pydist.shell.collective import collective
from tests.architectures.sweep import NotBuilt, by_the_library, sweep
from tests.architectures.tiny import write_checkpoint
from tests.models import assert_same
from tests.ranks import free_port
from tests.stacks import sglang_cpu  # noqa: F401

# isort: split
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.configs.update_config import adjust_config_with_unaligned_cpu_tp
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader import loader
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import prepare_server_args

from tests.stacks.sglang_cpu import habits

_FLAGS = """--device=cpu --dtype=float32 --attention-backend=triton --tp-size=2
    --grammar-backend=none --skip-tokenizer-init --model-impl=sglang --disable-radix-cache"""
_DEEPSEEK = {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_HYBRID = {"full_attention_interval": 4}
_PUBLISHED = {
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"], _DEEPSEEK),
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], _HYBRID),
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "glm4_moe_lite": _DEEPSEEK | {"first_k_dense_replace": 1},
    "nemotron_h": {"mamba_n_groups": 1},
    "minimax_m2": {"scoring_func": "sigmoid"},
}
"""Keys that published configs have and that SGLang reads, but transformers no longer writes."""


def become_a_worker(folder, rank, port):
    arguments = prepare_server_args([f"--model-path={folder}", *_FLAGS.split()])
    publish(
        arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, dp_rank=None, gpu_id=rank)
    )
    config = ModelConfig.from_server_args(arguments)
    parallel_state.init_distributed_environment(2, rank, f"tcp://127.0.0.1:{port}", rank, "gloo")
    parallel_state.initialize_model_parallel()
    initialize_dp_attention(arguments)
    return (
        adjust_config_with_unaligned_cpu_tp(config, LoadConfig(), 2)
        if "linear_num_value_heads" in config.hf_text_config.to_dict()
        else config
    )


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
        f"{path}.{name}".lstrip("."): tensor.clone()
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
        # SGLang has rewritten parts of its config by now, which must not count as a difference.
        is_direct = receiver.inspect(model, [model.config_json]) is None
        layout, _ = trace_workers(channel, receiver, model, is_direct=is_direct)
    assert_same(snapshot(module), before)
    names = list(layout.shapes(channel.rank))
    places = receiver.weight_views(names)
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
    model = pydist.read_model(folder)
    with torch.device("meta"):  # SGLang's own config classes may have sizes of their own.
        blank = by_the_library(loader._initialize_model, config, LoadConfig())
    if (size := sum(parameter.numel() for parameter in blank.parameters())) > 100_000_000:
        raise NotBuilt(f"{size} parameters")
    wanted = snapshot(by_the_library(loaded, config, full))
    # With a head of its own, SGLang leaves that empty where a checkpoint ties it.
    if twins := {
        name: full[model.tied[name]]
        for name in model.tied
        if name in wanted and wanted[name].eq(3).all()
    }:
        wanted = snapshot(loaded(config, full | twins))
    old = {n: x.flip(0) + 0.5 if x.is_floating_point() and x.ndim else x for n, x in full.items()}
    module = loaded(config, old)
    by_the_library(module.load_weights, ((n, x.clone()) for n, x in old.items()))  # A second time.
    note = update(module, config, model, full)
    assert_same(snapshot(module), wanted)
    return note


def _report(results, *arguments):
    warnings.simplefilter("ignore")
    logging.disable()
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    try:
        results.put(("equal", check_rank(*arguments)))
    except NotBuilt as error:
        results.put(("not built", str(error)))
    except BaseException:
        results.put(("failed", traceback.format_exc(limit=-3)))


def check(name, folder):
    """SGLang's state is its process's, so each model gets new ones."""
    is_padded = name.startswith(("Qwen3Next", "Qwen3_5Moe"))  # On a CPU, to a multiple of 64.
    changes = dict.fromkeys(
        ["moe_intermediate_size", "shared_expert_intermediate_size"] * is_padded, 128
    )
    full, port = by_the_library(write_checkpoint, name, folder, **changes), free_port()
    values = read_json(folder / "config.json")
    inner = values.get("text_config") or values
    inner |= {
        key: value
        for key, value in _PUBLISHED.get(inner["model_type"], {}).items()
        if key not in inner
    }
    if "num_attention_heads_per_layer" in inner:  # SGLang would take the first for the model's.
        inner["num_attention_heads"] = inner["num_attention_heads_per_layer"][0]
    (folder / "config.json").write_text(json.dumps(values))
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
    os.environ["ENGINE_PLAIN_KERNELS"] = "1"
    habits.install()
    sys.exit(
        sweep(check, sorted(set(ModelRegistry.get_supported_archs()) & set(dir(transformers))))
    )
