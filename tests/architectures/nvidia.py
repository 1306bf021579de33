"""Makes vLLM choose its classes for an NVIDIA card, and lets a CPU build and load them.

Their kernels never run. Importing this module changes vLLM and torch.
"""

import importlib
import os
import sys
from functools import partial
from unittest import mock

import torch

from tests.architectures import vllm_rank  # noqa: F401

# isort: split
from vllm import ModelRegistry
from vllm.model_executor.layers import linear, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe import (
    FusedMoEConfig,
    UnquantizedFusedMoEMethod,
    unquantized_fused_moe_method,
)
from vllm.model_executor.layers.fused_moe.oracle import unquantized
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl

_PLATFORM = type(current_platform)
os.environ["VLLM_KIMI_K3_GEMM_AR"] = "0"  # It would import a compiler.

_H100 = DeviceCapability(9, 0)
_backend_for = _PLATFORM.get_attn_backend_cls


def _do_nothing(*_, **__):
    pass


def _unpinned(make, *arguments, pin_memory=False, **options):
    """Qwen4-Exp pins its table of n-grams, which takes a card's driver."""
    return make(*arguments, **options)


def _dense_backend(_, selected, attn_selector_config, **options):
    """Sparse attention has the weights of dense attention. Its indexer is a layer apart."""
    return _backend_for(selected, attn_selector_config._replace(use_sparse=False), **options)


def _check_experts(config, check=FusedMoEConfig.__post_init__):
    """Only a card has experts without a gate, which Nemotron-H's are."""
    with mock.patch.object(_PLATFORM, "is_cuda_alike", return_value=not config.is_act_and_mul):
        check(config)


FusedMoEConfig.__post_init__ = _check_experts
_CPU_EXPERTS = unquantized.UnquantizedMoeBackend.CPU, None
unquantized_fused_moe_method.select_unquantized_moe_backend = lambda *_, **__: _CPU_EXPERTS
_PLATFORM.get_attn_backend_cls = classmethod(_dense_backend)
CPUMLAImpl.is_sparse = True
torch.cuda.Stream = torch.cuda.Event = mock.Mock
torch.accelerator.empty_cache = _do_nothing
torch.empty = partial(_unpinned, torch.empty)
# These would pack the weights for a CPU's kernels.
for _packer in (
    linear.UnquantizedLinearMethod,
    vocab_parallel_embedding.UnquantizedEmbeddingMethod,
    UnquantizedFusedMoEMethod,
    CPUMLAImpl,
):
    _packer.process_weights_after_loading = _do_nothing


def class_on_a_card(architecture):
    """The class that vLLM has for an architecture on an NVIDIA card. It now has it here too."""
    entry = ModelRegistry.models[architecture]
    package = importlib.import_module(entry.module_name)
    if entry.module_name.startswith("vllm.models."):
        # The package chooses as it is imported. Its modules for the card are imported first, as on
        # a CPU, so that they ask for no compiled kernel.
        for module in ("model", "mtp", "dspark"):
            name = f"{entry.module_name}.nvidia.{module}"
            if name not in sys.modules and importlib.util.find_spec(name):
                importlib.import_module(name)
        with mock.patch.multiple(_PLATFORM, is_cuda=lambda _: True, is_cpu=lambda _: False):
            importlib.reload(package)
    if projections := sys.modules.get("vllm.models.deepseek_v4.nvidia.ops.o_proj"):
        projections.current_platform = mock.Mock(get_device_capability=lambda: _H100)
    if tables := sys.modules.get("vllm.models.qwen4_exp.common.ngram_embedding"):
        tables.get_accelerator_view_from_cpu_tensor = lambda tensor: tensor.data
    return getattr(package, entry.class_name)
