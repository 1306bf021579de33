"""A rank of a quantised model in vLLM after an update, against a fresh load."""

from importlib import import_module
from unittest import mock

import torch
from safetensors.torch import load_file

import pydist
from tests.architectures.vllm_rank import vllm_model
from tests.engines.compressed import save_compressed
from tests.engines.cpu_platform import quantized
from tests.engines.formats import save_as
from tests.engines.servers import build
from tests.models import assert_same

_EXPERTS = {
    "w8a8_fp8": "fp8",
    "w8a8_int8": "int8",
    "wna16": "wna16",
    "w4a4_nvfp4": "nvfp4",
    "w8a8_mxfp8": "mxfp8",
}


def experts_without_kernels():
    """Their weights then stay as the loader leaves them."""
    package = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe"
    for suffix, kind in _EXPERTS.items():
        module = import_module(f"{package}.compressed_tensors_moe_{suffix}")
        setattr(module, f"select_{kind}_moe_backend", lambda *_, **__: (mock.Mock(), mock.Mock()))
        for method in vars(module).values():
            if isinstance(method, type) and method.__module__ == module.__name__:
                method.process_weights_after_loading = lambda *_: None


def gpt_oss_without_kernels():
    from vllm.model_executor.layers.quantization import mxfp4

    mxfp4.select_mxfp4_moe_backend = lambda *_, **__: (mxfp4.Mxfp4MoeBackend.NONE, None)


def loaded(folder, module):
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    module.load_weights(load_file(folder / "model.safetensors").items())
    config = get_current_vllm_config()
    process_weights_after_loading(module, config.model_config, torch.device("cpu"))
    return config


@torch.no_grad()
def check(folder, preset, kind="qwen3_moe"):
    """`preset` is one of compressed-tensors', or else another format."""
    from pydist.integrations.vllm.receiver import VllmReceiver
    from pydist.serving.worker.coverage import prove_compressed
    from pydist.shell.collective import collective

    quantized.install()
    experts_without_kernels()
    gpt_oss_without_kernels()
    sizes = {"head_dim": 128, "hidden_size": 256, "intermediate_size": 256}
    sizes |= {"num_local_experts": 4} if kind == "gpt_oss" else {"moe_intermediate_size": 256}
    for seed in (0, 1):
        trainer = build(kind, seed, **sizes).bfloat16()
        if preset.isupper():
            save_compressed(trainer, folder / str(seed), [preset] * 2)
        else:
            save_as(preset, trainer, folder / str(seed))
    trainer.save_pretrained(folder / "plain")
    model, full = pydist.read_model(folder / "plain"), load_file(folder / "plain/model.safetensors")
    with vllm_model(folder / "1", 1, tp=2) as module:
        loaded(folder / "1", module)
        wanted = dict(module.named_parameters())
    with vllm_model(folder / "0", 1, tp=2) as module, collective(None, "connect") as channel:
        receiver = VllmReceiver(module, loaded(folder / "0", module), torch.device("cpu"))
        assert "its quantisation" in receiver.inspect(model)
        prove_compressed(channel, receiver, model)
        receiver.begin()
        for name in model.shapes:
            receiver.load({name: full[name].float()})
        receiver.finish([])
        assert_same(dict(module.named_parameters()), wanted)
