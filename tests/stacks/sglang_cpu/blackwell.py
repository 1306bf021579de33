"""SGLang's own steps for block FP8 on Blackwell, which pack the scales for DeepGEMM.

Only DeepGEMM's packing has a stand-in, and that is SGLang's own version of it in torch. Such a
server cannot generate, so it shows a test its tensors instead.
"""

import sys
from types import SimpleNamespace

import torch
from sglang.srt.layers.quantization import fp8, fp8_utils
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.model_loader import utils

from tests.engines import draft_probe

_process = fp8.Fp8LinearMethod.process_weights_after_loading_block_quant


def _align(size, unit):
    return -(-size // unit) * unit


def _as_for_deep_gemm(method, layer):
    method.w8a8_block_fp8_linear = fp8_utils.deepgemm_w8a8_block_fp8_linear_with_fallback
    _process(method, layer)


def install():
    """Call this after `habits.install`."""
    pack = fp8_utils._get_mn_major_tma_aligned_packed_ue8m0_tensor_torch_impl
    layout = SimpleNamespace(get_mn_major_tma_aligned_packed_ue8m0_tensor=pack)
    helpers = SimpleNamespace(layout=layout, align=_align)
    helpers.get_tma_aligned_size = lambda size, itemsize: _align(size, 16 // itemsize)
    sys.modules["deep_gemm"] = SimpleNamespace(utils=helpers, __spec__=None)
    sys.modules["deep_gemm.utils"] = helpers
    sys.modules["deep_gemm.utils.layout"] = layout

    utils.should_deepgemm_weight_requant_ue8m0 = lambda *_, **__: True
    fp8.Fp8LinearMethod.process_weights_after_loading_block_quant = _as_for_deep_gemm
    fp8.Fp8MoEMethod.is_deepgemm_moe_runner_backend_enabled = staticmethod(lambda *_: True)

    made = SchedulerWeightUpdaterManager.__post_init__

    def watch(updater):
        made(updater)
        draft_probe.watch(updater.tp_worker.model_runner.model, torch.distributed.get_rank())

    SchedulerWeightUpdaterManager.__post_init__ = watch
