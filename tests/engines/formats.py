"""Checkpoints in other formats, made from compressed-tensors' own with vLLM's packers.

Where a library can read a format back, that proves what is written here.
"""

import json

import torch
from compressed_tensors.compressors import BaseCompressor, unpack_from_int32
from compressed_tensors.entrypoints.convert import converters
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.engines.compressed import save_compressed

PLAIN = "model.layers.1.self_attn.o_proj"
MODELOPT = {
    "FP8": "FP8",
    "NVFP4": "NVFP4",
    "MXFP8": "MXFP8",
    "FP8_PER_CHANNEL_PER_TOKEN": "FP8_DYNAMIC",
    "FP8_PB_WO": "FP8_BLOCK",
}


def _unsigned(parts):
    shape = torch.Size(parts["weight_shape"].tolist())
    bits = 32 * parts["weight_packed"].shape[1] // shape[1]
    return unpack_from_int32(parts["weight_packed"], bits, shape).T.int() + 2 ** (bits - 1), bits


def _awq(parts):
    from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack

    (codes, bits), scales = _unsigned(parts), parts["weight_scale"]
    zeros = unpack_from_int32(parts["weight_zero_point"], bits, scales.shape, packed_dim=0).T + 8
    made = {"qweight": codes, "qzeros": zeros}
    made = {key: awq_pack(x, bits, *x.shape) for key, x in made.items()} | {"scales": scales.T}
    back = converters.AutoAWQConverter().process({f"a.{key}": x for key, x in made.items()})
    assert all(back[f"a.{key}"].equal(x) for key, x in parts.items())
    return made


def _gptq(parts):
    from vllm.model_executor.layers.quantization.utils.quant_utils import pack_cols, pack_rows

    (codes, bits), scales = _unsigned(parts), parts["weight_scale"].T
    zeros = torch.full(scales.shape, 2 ** (bits - 1) - 1)
    return {
        "qweight": pack_rows(codes, bits, *codes.shape),
        "qzeros": pack_cols(zeros, bits, *zeros.shape),
        "scales": scales,
        "g_idx": torch.arange(len(codes), dtype=torch.int32) // 128,
    }


def _modelopt(parts):
    scales = parts["weight_scale"]
    if "weight_packed" in parts:
        made = {"weight": parts["weight_packed"], "weight_scale": scales}
        made["weight_scale_2"] = 1 / parts["weight_global_scale"][0]
        made["input_scale"] = 1 / parts["input_global_scale"][0]
        converter = converters.ModelOptNvfp4Converter(targets=["a"])
        back = converter.process({f"a.{key}": x for key, x in made.items()})
        torch.testing.assert_close(back["a.weight_global_scale"], parts["weight_global_scale"][0])
        return made
    if scales.dtype != torch.uint8:
        is_block = scales.ndim == 2 and len(scales) < len(parts["weight"])
        scales = (scales[:, None, :, None] if is_block else scales.squeeze()).float()
    return {key: x for key, x in parts.items() if "zero" not in key} | {"weight_scale": scales}


def _gpt_oss(tensors):
    scheme = preset_name_to_scheme("MXFP4A16", [])
    library = BaseCompressor.get_value_from_registry("mxfp4-pack-quantized")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "experts.down_proj"))]:
        stack = tensors.pop(name)
        weight = stack.mT.flatten(0, 1)
        groups = weight.unflatten(1, (-1, 32))
        scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        made = library.compress({"weight": weight, "weight_scale": scale}, scheme)
        scales = made["weight_scale"].unflatten(0, (len(stack), -1))
        blocks = made["weight_packed"].view(*scales.shape, 16)
        assert (convert_moe_packed_tensors(blocks, scales) - stack).norm() < 0.15 * stack.norm()
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return tensors


def _plan(name, layers):
    """The library's preset for each layer, the format's tensors, and its config."""
    method, _, variant = name.partition("-")
    config = {"quant_method": method}
    if method == "awq":
        config |= {"bits": 4, "group_size": 128, "zero_point": True, "version": "GEMM"}
        return ["W4A16_ASYM"] * layers, _awq, config | {"modules_to_not_convert": [PLAIN]}
    if method == "gptq":  # Only its files say which layer is plain.
        config |= {"bits": 4, "group_size": 128, "desc_act": False, "sym": True}
        config["dynamic"] = {r"+:.*\.0\..*": {"bits": 8}, f"-:{PLAIN}": {}} if variant else {}
        return ["W8A16" if variant else "W4A16"] + ["W4A16"] * (layers - 1), _gptq, config
    kinds = [[*MODELOPT][n % 3] if variant == "mixed" else variant for n in range(layers)]
    config |= {"quant_algo": variant, "ignore": ["lm_head", "model.layers.1.self_attn.o_*"]}
    if variant == "mixed":
        leaves = [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
        config["quant_algo"] = "MIXED_PRECISION"
        config["quantized_layers"] = {
            path: {"quant_algo": kind}
            for number, kind in enumerate(kinds)
            for leaf in leaves
            if (path := f"model.layers.{number}.{leaf}_proj") != PLAIN
        }
    return [MODELOPT[kind] for kind in kinds], _modelopt, config


def save_as(name, model, folder):
    file = folder / "model.safetensors"
    if name == "mxfp4":
        model.save_pretrained(folder)
        tensors, stated = _gpt_oss(load_file(file)), {"quant_method": name}
    else:
        presets, respell, stated = _plan(name, model.config.num_hidden_layers)
        save_compressed(model, folder, presets)
        tensors = load_file(file)
        for path in [x.removesuffix("weight_scale") for x in tensors if x.endswith("weight_scale")]:
            parts = {x.removeprefix(path): tensors.pop(x) for x in [*tensors] if x.startswith(path)}
            tensors |= {path + key: x.contiguous() for key, x in respell(parts).items()}
    save_file(tensors, file)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": stated}
    (folder / "config.json").write_text(json.dumps(config))
