"""vLLM's CPU worker with plain torch for kernels, and with the habits of those on a GPU."""

import os
from importlib import import_module
from importlib.util import find_spec

import torch
from vllm.v1.worker import cpu_worker

# isort: split
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers import activation, layernorm, linear
from vllm.model_executor.layers.fused_moe.experts import cpu_moe

from tests.engines import draft_probe
from tests.engines.cpu_platform import convolutions, drafts, kernels, quantized
from tests.engines.faults import fail_if_asked

_ops = import_module("vllm._cpu_ops" if find_spec("vllm._cpu_ops") else "vllm._custom_ops")
for name in kernels.__all__:
    setattr(_ops, name, getattr(kernels, name))
quantized.install()
CpuCommunicator.all_gatherv = kernels.all_gatherv
CpuCommunicator.reduce_scatterv = kernels.reduce_scatterv
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.compute_slot_mapping_kernel_impl = kernels.compute_slot_mapping
torch.ops._C.causal_conv1d_update_cpu_vec = convolutions.step
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
torch.ops._C.silu_and_mul = torch.ops._C.gelu_tanh_and_mul = None  # 0.29 looks, and never calls.
# From 0.33, each dp rank would want a NUMA node to itself.
cpu_worker.get_visible_memory_node = cpu_worker.get_worker_memory_nodes = lambda *_: [0]
if _experts := getattr(cpu_moe, "CPUUnquantizedExperts", None):
    if _experts.is_monolithic():
        cpu_moe.cpu_prepack_moe_weight = lambda weight, _: weight
        cpu_moe.cpu_fused_moe = kernels.fused_experts
    else:
        _experts.process_weights_after_loading, _experts.apply = lambda *_: None, kernels.experts
else:  # 0.24 has a plain way of its own, but for the activation.
    _acts = import_module("vllm.model_executor.layers.fused_moe.cpu_fused_moe")._CPU_MOE_ACT_FN
    _acts[type(next(iter(_acts))).SILU] = activation.SiluAndMul.forward_native

_METHOD = linear.UnquantizedLinearMethod
_prepare, _apply = _METHOD.process_weights_after_loading, _METHOD.apply
_captured = {}
"""For each layer, the memory of its derived tensors that a CUDA graph would go on reading."""


def _is_renamed(layer):
    """Kernels did that before 0.35."""
    return "ENGINE_RENAMES" in os.environ and isinstance(layer, linear.QKVParallelLinear)


def reorder(self, layer):
    """A write outside vLLM's reload bracket is wrong for these weights."""
    fail_if_asked()
    if _is_renamed(layer):
        layer.packed = torch.nn.Parameter(layer.weight.data.T.contiguous(), requires_grad=False)
        return delattr(layer, "weight")
    if not isinstance(layer, linear.RowParallelLinear):
        return _prepare(self, layer)
    weight = layer.weight.data
    layer.weight.data = weight.copy_(weight.flip(0)).view(2, len(weight) // 2, -1)
    # As Marlin's workspace and MLA's absorbed weights are, these are bound to new memory.
    layer.first_row, self.last_row = weight[0].clone(), weight[-1].clone()
    return None


def apply(self, layer, x, bias=None):
    if _is_renamed(layer):
        assert vars(layer).setdefault("address", layer.packed.data_ptr()) == layer.packed.data_ptr()
        return torch.nn.functional.linear(x, layer.packed.T, bias)
    if not isinstance(layer, linear.RowParallelLinear):
        return _apply(self, layer, x, bias)
    address = layer.weight.data_ptr()  # A CUDA graph would keep the first one.
    assert vars(layer).setdefault("address", address) == address
    first_row, last_row = _captured.setdefault(layer, (layer.first_row.data, self.last_row.data))
    if not layer.weight.isnan().any():  # After a sleep, nothing is expected of them.
        assert first_row.equal(layer.weight[0, 0])
        assert last_row.equal(layer.weight[-1, -1])
    return torch.nn.functional.linear(x, layer.weight.flatten(0, 1).flip(0), bias)


if not os.environ.get("ENGINE_PLAIN_KERNELS"):
    _METHOD.process_weights_after_loading, _METHOD.apply = reorder, apply


_build_norm = layernorm.GemmaRMSNorm.__init__


def build_norm(self, *arguments, **options):
    """Its loader does arithmetic, as those of Mamba layers do, and so cannot be traced."""
    _build_norm(self, *arguments, **options)
    self.weight.weight_loader = lambda weight, value: weight.data.copy_(value.exp().log())


layernorm.GemmaRMSNorm.__init__ = build_norm


class Worker(cpu_worker.CPUWorker):
    """Waking discards the weights, so whatever was written while it slept is lost."""

    def load_model(self, *arguments, **options):
        super().load_model(*arguments, **options)
        self._draft = drafts.prepare(self)

    def wake_up(self, tags=None):
        fail_if_asked()
        if tags is None or "weights" in tags:
            for parameter in self.get_model().parameters():
                parameter.data.fill_(torch.nan if parameter.is_floating_point() else 1)
            if self._draft is not None:
                draft_probe.discard(self._draft, self.get_model())
