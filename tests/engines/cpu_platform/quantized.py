"""vLLM's quantised layers and loaders as they are, with plain torch where a kernel would run."""

from contextlib import suppress
from importlib import import_module

import torch
from compressed_tensors.compressors import unpack_fp4_from_uint8, unpack_from_int32

from tests.fp8 import spread

_CHOOSERS = {
    "fp8": "init_fp8_linear_kernel",
    "online.fp8": "init_fp8_linear_kernel",
    "compressed_tensors.schemes.compressed_tensors_w8a8_fp8": "init_fp8_linear_kernel",
    "compressed_tensors.schemes.compressed_tensors_w8a8_int8": "init_int8_linear_kernel",
    "compressed_tensors.schemes.compressed_tensors_w8a8_mxfp8": "init_mxfp8_linear_kernel",
    "compressed_tensors.schemes.compressed_tensors_w4a4_nvfp4": "init_nvfp4_linear_kernel",
}
_OTHERS = [("modelopt", f"init_{kind}_linear_kernel") for kind in ("fp8", "mxfp8", "nvfp4")]


def _by_groups(codes, scales, zeros=0):
    groups = codes.float().unflatten(1, (scales.shape[1], -1))
    return ((groups - zeros) * scales.float()[..., None]).flatten(1)


def _of_awq_or_gptq(layer, shape):
    """vLLM has brought AWQ's codes into GPTQ's order, and transposed its zeros."""
    codes, scales = unpack_from_int32(layer.qweight.data.T, 4, shape), layer.scales.data.T
    if "AWQ" not in type(layer.quant_method).__name__:
        return _by_groups(codes, scales)
    zeros = unpack_from_int32(layer.qzeros.data, 4, scales.shape, packed_dim=0)
    return _by_groups(codes, scales, zeros[..., None])


def _values(layer):
    if hasattr(layer, "weight_scale_inv"):
        scales = spread(layer.weight_scale_inv, layer.weight_block_size, layer.weight.shape)
        return layer.weight.float() * scales
    shape = torch.Size((layer.output_size_per_partition, layer.input_size_per_partition))
    if hasattr(layer, "qweight"):
        return _of_awq_or_gptq(layer, shape)
    scales = layer.weight_scale.data
    if hasattr(layer, "weight_global_scale"):
        codes = unpack_fp4_from_uint8(layer.weight.data, *shape)
        return _by_groups(codes, scales) * layer.weight_global_scale
    if hasattr(layer, "weight_packed"):
        codes = unpack_from_int32(layer.weight_packed.data, 4, shape)
        zeros = unpack_from_int32(layer.weight_zero_point.data, 4, scales.shape, packed_dim=0)
        return _by_groups(codes, scales, zeros[..., None])
    if scales.dtype == torch.uint8:
        return _by_groups(layer.weight, 2 ** (scales.float() - 127))
    codes = layer.weight if layer.weight.is_contiguous() else layer.weight.T
    return codes.float() * scales.reshape(-1, 1)


class Kernel:
    def __init__(self, *_, **__):
        pass

    def input_quant_key(self):
        return None

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        if (scale := getattr(layer, "input_scale", None)) is not None:
            x = fp8_codes(x, scale.max())[0].to(x.dtype) * scale.max()
        return torch.nn.functional.linear(x, _values(layer).to(x.dtype), bias)


def fp8_codes(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def install():
    from vllm import _custom_ops
    from vllm.model_executor.layers import quantization
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
    from vllm.model_executor.layers.quantization import fp8
    from vllm.model_executor.layers.quantization.compressed_tensors import schemes

    for module, name in (*_CHOOSERS.items(), *_OTHERS):
        with suppress(ImportError):  # Older versions lack some.
            setattr(import_module(f"{quantization.__name__}.{module}"), name, Kernel)
    schemes.compressed_tensors_wNa16.choose_mp_linear_kernel = lambda _: Kernel
    for name in ("auto_awq", "auto_gptq"):
        with suppress(ImportError):
            module = import_module(f"{quantization.__name__}.{name}")
            module.choose_mp_linear_kernel = lambda _: Kernel
            module.verify_marlin_supported = lambda **_: None
    _custom_ops.scaled_fp8_quant = fp8_codes
    fp8.select_fp8_moe_backend = lambda **_: (Fp8MoeBackend.TRITON, TritonExperts)
    methods = {"fp8", "fp8_per_tensor", "auto_awq", "auto_gptq", "modelopt_mixed"}
    for method in methods & {*quantization.QUANTIZATION_METHODS}:
        config = quantization.get_quantization_config(method)
        config.get_supported_act_dtypes = classmethod(lambda _: [torch.float32, torch.bfloat16])
