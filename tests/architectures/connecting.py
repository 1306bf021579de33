"""What connecting proves of a trainer, on vLLM's real model classes and with no server.

python -m tests.architectures.connecting [CLASS ...]
"""

import sys
from contextlib import ExitStack

import torch
import transformers

import pydist
from pydist.integrations.peft.merging import with_adapters_merged
from pydist.serving.worker.coverage import trace_workers
from pydist.shell.collective import collective
from tests.architectures import tiny
from tests.architectures.against_vllm import architectures
from tests.architectures.sweep import by_the_library, sweep
from tests.architectures.tiny import write_checkpoint
from tests.architectures.vllm_rank import vllm_model


def trainer(name, folder, how, **changes):
    if how == "pretrained":
        return getattr(transformers, name).from_pretrained(folder)
    if how == "meta":
        with torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(folder)
            module = getattr(transformers, name)._from_config(config)
        pydist.nn.materialize_meta(module)
        pydist.load_checkpoint(folder, pydist.layout_of(module), into=module)
        return module
    module = tiny.model(name, **changes)
    if how == "adapted head":
        import peft

        module = peft.get_peft_model(module, peft.LoraConfig(target_modules=["lm_head"]))
    return module


def connect(name, folder, how="config", *, without=None, by_layers=False, **changes):
    """The engine has no record of what it loaded, as after `--load-format dummy`.

    Returns the route. `without` is the end of the names that the trainer lacks.
    """
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.model_loader.reload import direct

    from pydist.integrations.vllm.receiver import VllmReceiver

    full = by_the_library(write_checkpoint, name, folder, **changes)
    model = pydist.layout_of(
        with_adapters_merged(by_the_library(trainer, name, folder, how, **changes))
    ).model
    if without:
        shapes = {n: shape for n, shape in model.shapes.items() if not n.endswith(without)}
        model = pydist.ModelSpec.from_shapes(shapes, dtype=model.dtype, tied=model.tied)
    with ExitStack() as stack, collective(None, "connect") as channel:
        module = by_the_library(stack.enter_context, vllm_model(folder, 0))
        pydist.nn.materialize_meta(module)
        by_the_library(module.load_weights, full.items())
        if not by_layers:
            direct.record_checkpoint_layout(module)
        for layer in module.modules():
            if type(layer).__name__ == "MLAAttention":
                derive(layer)
        receiver = VllmReceiver(module, get_current_vllm_config(), torch.device("cpu"))
        # vLLM has rewritten parts of its config by now, which must not count as a difference.
        is_direct = receiver.inspect(model, [(folder / "config.json").read_text()]) is None
        layout, _ = trace_workers(channel, receiver, model, is_direct=is_direct)
    return (
        "whole" if layout is None else "direct" if layout.model.shapes == model.shapes else "mixed"
    )


def derive(layer):
    """vLLM's own step after loading, less the CPU kernel's packing."""
    layer.impl.process_weights_after_loading = lambda *_: None
    layer.process_weights_after_loading()
    assert isinstance(layer.W_UV, torch.nn.Parameter)


def check(name, folder):
    # transformers always gives GLM-4V these biases, and vLLM only if the config says so.
    changes = {"attention_bias": True} if name == "Glm4vForConditionalGeneration" else {}
    return connect(name, folder, "pretrained", **changes)


if __name__ == "__main__":
    sys.exit(sweep(check, architectures()))
