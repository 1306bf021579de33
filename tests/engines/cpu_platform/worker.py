"""vLLM's CPU worker with plain torch for kernels, and with the habits of those on a GPU."""

import os
import signal
import time
from pathlib import Path

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

# isort: split
from vllm import _cpu_ops
from vllm.model_executor.layers import layernorm, linear, utils
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

from tests.engines.cpu_platform import fp8, kernels

for name in kernels.__all__:
    setattr(_cpu_ops, name, getattr(kernels, name))
fp8.install()
torch.ops._C.init_cpu_memory_env = lambda nodes: None
utils.check_cpu_sgl_kernel = lambda *_: False
CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None
CPUUnquantizedExperts.apply = kernels.experts

_METHOD = linear.UnquantizedLinearMethod
_prepare, _apply = _METHOD.process_weights_after_loading, _METHOD.apply


def _fail_if_asked():
    if (order := Path(os.environ["ENGINE_FAULT_FILE"])).exists():
        if order.read_text() == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if order.read_text() == "stall":
            while order.exists():
                time.sleep(0.05)
            return
        raise MemoryError("asked to fail")


def reorder(self, layer):
    """A write outside vLLM's reload bracket is wrong for these weights."""
    _fail_if_asked()
    if not isinstance(layer, linear.RowParallelLinear):
        return _prepare(self, layer)
    weight = layer.weight.data
    layer.weight.data = weight.copy_(weight.flip(0)).view(2, len(weight) // 2, -1)
    return None


def apply(self, layer, x, bias=None):
    if not isinstance(layer, linear.RowParallelLinear):
        return _apply(self, layer, x, bias)
    address = layer.weight.data_ptr()  # A CUDA graph would keep the first one.
    assert vars(layer).setdefault("address", address) == address
    return torch.nn.functional.linear(x, layer.weight.flatten(0, 1).flip(0), bias)


if not os.environ.get("ENGINE_PLAIN_KERNELS"):
    _METHOD.process_weights_after_loading, _METHOD.apply = reorder, apply


_build_norm = layernorm.GemmaRMSNorm.__init__


def build_norm(self, *arguments, **options):
    """Its loader does arithmetic, as those of Mamba layers do, and so cannot be traced."""
    _build_norm(self, *arguments, **options)
    self.weight.weight_loader = lambda weight, value: weight.data.copy_(value.exp().log())


layernorm.GemmaRMSNorm.__init__ = build_norm


class Worker(CPUWorker):
    """Waking discards the weights, so whatever was written while it slept is lost."""

    def wake_up(self, tags=None):
        if tags is None or "weights" in tags:
            for parameter in self.get_model().parameters():
                parameter.data.fill_(torch.nan)
