"""vLLM's FP8 layers and loaders as they are, with plain torch where a GPU's kernel would run."""

import torch

from tests.fp8 import spread


class Kernel:
    def __init__(self, **_):
        pass

    def input_quant_key(self):
        return None

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        scales = spread(layer.weight_scale_inv, layer.weight_block_size, layer.weight.shape)
        return torch.nn.functional.linear(x, (layer.weight.float() * scales).to(x.dtype), bias)


def install():
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
    from vllm.model_executor.layers.quantization import fp8

    fp8.init_fp8_linear_kernel = Kernel
    fp8.select_fp8_moe_backend = lambda **_: (Fp8MoeBackend.TRITON, TritonExperts)
    fp8.Fp8Config.get_supported_act_dtypes = classmethod(lambda _: [torch.float32, torch.bfloat16])
