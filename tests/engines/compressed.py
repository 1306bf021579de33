"""Checkpoints that compressed-tensors writes by its own route: from a whole model."""

import json

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import nn

PRESETS = ["FP8", "FP8_DYNAMIC", "W8A8", "W4A16_ASYM", "MXFP8", "NVFP4"]
"""One for each layer."""
FUSED = [{"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"}]


def _tree(tensors):
    """With experts apart, as they are stored."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, leaf, key = name.split(".")
        owner = root
        for step in path:
            owner = owner._modules.setdefault(step, nn.Module())
        layer = nn.Linear(1, 1, bias=False) if "_proj" in leaf else nn.Module()
        owner._modules.setdefault(leaf, layer).register_parameter(key, nn.Parameter(tensor, False))
    return root


def _calibrate(parent, name, layer):
    rule, whole = layer.quantization_scheme.weights, None
    if hasattr(layer, "weight_global_scale"):
        names = next((each for each in FUSED if name in each), [name])
        values = torch.cat([getattr(parent, each).weight for each in names])
        whole = layer.weight_global_scale.copy_(generate_gparam(values.min(), values.max()))
    values = layer.weight.reshape(*layer.weight_scale.shape, -1)
    if rule.strategy == "block":
        values = layer.weight.unfold(0, 128, 128).unfold(1, 128, 128).flatten(2)
    scale, zero = calculate_qparams(values.amin(-1), values.amax(-1), rule, whole)
    layer.weight_scale.copy_(scale)
    layer.weight_zero_point.copy_(zero)
    for key in ("input_scale", "input_global_scale"):
        getattr(layer, key, torch.zeros(1)).fill_(0.0371)


@torch.no_grad()
def save_compressed(model, folder, presets=PRESETS, ignore=("model.layers.1.self_attn.o_proj",)):
    model.save_pretrained(folder)
    tree = _tree(load_file(folder / "model.safetensors"))
    groups = {name: [] for name in presets}
    for layer, name in enumerate(presets):
        groups[name].append(rf"re:.*layers\.{layer}\..*_proj(_with_mqa)?$")
    config = QuantizationConfig(config_groups=groups, ignore=list(ignore))
    apply_quantization_config(tree, config, show_progress=False)
    for parent in tree.modules():
        for name, layer in parent.named_children():
            if hasattr(layer, "quantization_scheme"):
                _calibrate(parent, name, layer)
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    compressor.update_config(str(folder))
    save_file(dict(tree.state_dict()), folder / "model.safetensors")
    assert json.loads((folder / "config.json").read_text())["quantization_config"]
