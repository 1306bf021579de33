"""Plain torch where a GPU's kernel would run, with the habits of those kernels."""

import os
import sys
from functools import partial

import torch
from sglang.kernels.ops.kvcache import cache_move
from sglang.srt.layers import linear
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.quantization import fp8, unquant, utils
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors, schemes
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.models import lfm2
from sglang.srt.speculative.draft_utils import DraftBackendFactory

from tests.engines import draft_probe
from tests.engines.cpu_platform import convolutions
from tests.engines.faults import fail_if_asked
from tests.fp8 import spread
from tests.stacks.sglang_cpu import adapted_experts

_METHOD = unquant.UnquantizedLinearMethod
_apply, _release = _METHOD.apply, SchedulerWeightUpdaterManager.release_memory_occupation
_resume = SchedulerWeightUpdaterManager.resume_memory_occupation


def pack(self, layer):
    """A write outside SGLang's bracket is wrong for these weights."""
    fail_if_asked()
    if isinstance(layer, linear.RowParallelLinear):
        weight = layer.weight.data
        layer.weight.data = weight.copy_(weight.flip(0)).view(2, len(weight) // 2, -1)


def unpack(self, layer):
    if layer.weight.ndim == 3:
        layer.weight.data = layer.weight.data.flatten(0, 1)
        layer.weight.data.copy_(layer.weight.data.flip(0))


def apply(self, layer, x, bias=None, **options):
    if not isinstance(layer, linear.RowParallelLinear):
        return _apply(self, layer, x, bias, **options)
    address = layer.weight.data_ptr()  # A CUDA graph would keep the first one.
    assert vars(layer).setdefault("address", address) == address
    return torch.nn.functional.linear(x, layer.weight.flatten(0, 1).flip(0), bias)


def apply_fp8(self, layer, x, bias=None, **_):
    if not self.block_quant:
        return apply_by_rows(self, layer, x, bias)
    scales = spread(layer.weight_scale_inv, self.quant_config.weight_block_size, layer.weight.shape)
    return torch.nn.functional.linear(x, (layer.weight.float() * scales).to(x.dtype), bias)


def apply_by_rows(self, layer, x, bias=None, **_):
    """After the steps for a GPU, which transpose the codes."""
    if (scale := layer.input_scale) is not None:
        x = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype) * scale
    address = layer.weight.data_ptr()
    assert vars(layer).setdefault("address", address) == address
    weight = layer.weight.T.float() * layer.weight_scale.reshape(-1, 1)
    return torch.nn.functional.linear(x, weight.to(x.dtype), bias)


def fp8_codes(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def as_on_a_gpu():
    config = compressed_tensors.CompressedTensorsConfig
    config._check_scheme_supported = lambda *_, **__: True
    config.get_supported_act_dtypes = classmethod(lambda _: [torch.float32, torch.bfloat16])
    compressed_tensors._is_cpu, utils.scaled_fp8_quant = False, fp8_codes
    for scheme in (schemes.CompressedTensorsW8A8Fp8, schemes.CompressedTensorsW8A8Int8):
        sys.modules[scheme.__module__]._is_cpu = False
        scheme.apply_weights = apply_by_rows


def release(self, request):
    """On a GPU, it discards the weights."""
    result = _release(self, request)
    if "weights" in self.offload_tags:
        for parameter in self.tp_worker.model_runner.model.parameters():
            parameter.data.fill_(torch.nan if parameter.is_floating_point() else 1)
        for draft in drafts_of(self):
            draft_probe.discard(draft, self.tp_worker.model_runner.model)
    return result


def drafts_of(updater):
    runners = updater.draft_worker.weight_update_runners() if updater.draft_worker else ()
    return [runner.model for _, runner in runners]


def with_drafts():
    """A draft is built and loaded. There are no stand-ins for the kernels that would verify it."""
    made = SchedulerWeightUpdaterManager.__post_init__

    def watch(self):
        made(self)
        for draft in drafts_of(self):
            draft_probe.watch(draft, torch.distributed.get_rank())

    SchedulerWeightUpdaterManager.__post_init__ = watch
    DraftBackendFactory.create_draft_extend_backend = lambda _: None
    cache_move.copy_all_layer_kv_cache_cpu = lambda *_: None  # Only its warm-up comes here.
    torch.cuda.synchronize = lambda *_: None


def resume(self, request):
    fail_if_asked()
    return _resume(self, request)


def without_pinning():
    """SGLang's LoRA layers pin their host tensors, which takes a GPU's driver."""

    def unpinned(make, *arguments, pin_memory=False, **options):
        return make(*arguments, **options)

    for name in ("tensor", "zeros", "empty"):
        setattr(torch, name, partial(unpinned, getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor: tensor


def install():
    if os.environ.get("ENGINE_PINS_NOTHING"):
        without_pinning()
        adapted_experts.install()
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:8])  # Not only YaRN.
    lfm2.causal_conv1d_fn, lfm2.causal_conv1d_update = convolutions.prefill, convolutions.step
    # With DP attention, a rank pads its batch with requests of this length.
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1
    as_on_a_gpu()
    with_drafts()
    fp8._is_cpu = False
    fp8.Fp8LinearMethod.process_weights_after_loading_block_quant = lambda self, layer: None
    fp8.Fp8LinearMethod.apply = apply_fp8
    fp8.Fp8Config.get_supported_act_dtypes = classmethod(lambda _: [torch.float32, torch.bfloat16])
    SchedulerWeightUpdaterManager.release_memory_occupation = release
    SchedulerWeightUpdaterManager.resume_memory_occupation = resume
    if not os.environ.get("ENGINE_PLAIN_KERNELS"):
        _METHOD.process_weights_after_loading, _METHOD.apply = pack, apply
        _METHOD.restore_weights_before_loading = unpack
