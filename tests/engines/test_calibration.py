"""Static scales are kept for weights near their checkpoint's, and refused for other weights."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import pydist
from pydist import PydistError
from pydist.serving.protocol.calibration import require_fit, watched_weights
from pydist.serving.worker.quantized.checkpoint import OF_INPUTS, QuantizedCheckpoint
from pydist.serving.worker.source import TrainerModel
from pydist.shell.collective import collective
from pydist.weights.sharded_model import ShardedModel
from tests.engines.requantizing import compressed, smooth
from tests.engines.servers import build

CACHE_SCALES = ["model.layers.0.self_attn.k_scale"]


def judge(folder, trainer, *, cache_only=False):
    with collective(None, "test") as channel:
        model = ShardedModel(channel, trainer)
    checkpoint, spec = QuantizedCheckpoint(nn.Module(), str(folder), None), model.layout.model
    inputs = list(filter(OF_INPUTS.search, checkpoint.calibration(spec, torch.device("cpu"))))
    limits = checkpoint.limits(spec, *(([], CACHE_SCALES) if cache_only else (inputs, [])))
    assert limits
    sets = watched_weights(limits)
    magnitudes = TrainerModel(model).magnitudes(model.bind(), sets)
    require_fit(limits, dict(zip(sets, magnitudes, strict=True)))


@torch.no_grad()
def smooth_outliers(model):
    """Two channels between the MLP's matrices, of which no norm shows anything."""
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight[:2] /= 20
    mlp.down_proj.weight[:, :2] *= 20


@torch.no_grad()
def smooth_attention(model):
    layer, factors = model.model.layers[0], torch.logspace(0, 1, 128)
    layer.input_layernorm.weight /= factors
    for name in ("q_proj", "k_proj", "v_proj"):
        getattr(layer.self_attn, name).weight *= factors


def trained(kind="llama"):
    model = build(kind, 0)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(
    ("kind", "preset"), [("llama", "FP8"), ("llama", "NVFP4"), ("qwen3_moe", "FP8")]
)
def test_training_keeps_the_scales_until_a_weight_has_grown(kind, preset, tmp_path):
    compressed(build(kind, 0), tmp_path, presets=[preset] * 2)
    judge(tmp_path, model := trained(kind))
    attention = model.model.layers[0].self_attn
    attention.o_proj.weight.data *= 4
    judge(tmp_path, model)
    attention.v_proj.weight.data *= 4
    with pytest.raises(PydistError, match=r"v_proj.weight is [34].* times as large \(for .*input"):
        judge(tmp_path, model)


@pytest.mark.parametrize("change", [lambda x: smooth(x, 3), smooth_outliers, smooth_attention])
def test_a_smoothed_checkpoint_fits_only_a_trainer_in_its_own_form(change, tmp_path):
    change(smoothed := build("llama", 0))
    compressed(smoothed, tmp_path, presets=["FP8"] * 2)
    judge(tmp_path, smoothed)
    with pytest.raises(PydistError, match="calibrated on other weights.*allow_different"):
        judge(tmp_path, trained())
    # Smoothing leaves the keys and values as they were.
    judge(tmp_path, trained(), cache_only=True)


@pytest.mark.parametrize("preset", ["W4A16", "W8A8", "FP8_BLOCK", "MXFP8"])
@pytest.mark.parametrize("grown", ["self_attn.k_proj", "input_layernorm"])
def test_the_caches_scales_fit_until_keys_have_grown(preset, grown, tmp_path):
    sizes = {"intermediate_size": 256, "head_dim": 64}
    compressed(model := build("llama", 0, **sizes), tmp_path, presets=[preset] * 2)
    judge(tmp_path, model, cache_only=True)
    model.model.layers[0].get_submodule(grown).weight.data *= 5
    with pytest.raises(PydistError, match="times as large .for model.layers.0.self_attn.k_scale"):
        judge(tmp_path, model, cache_only=True)


def test_factors_that_the_engine_applies_to_activations(tmp_path):
    engine = nn.ModuleDict({"mlp": nn.ParameterDict({"pre_quant_scale": torch.ones(2)})})
    model, file = pydist.ModelSpec.from_shapes({"w": (2,)}), tmp_path / "model.safetensors"

    def calibration(factors):
        save_file({"mlp.pre_quant_scale": torch.tensor(factors)}, file)
        return QuantizedCheckpoint(engine, str(tmp_path), None).calibration(model, "cpu")

    assert calibration([1.0, 1.0]) == {}
    with pytest.raises(PydistError, match="scales activations by mlp.pre_quant_scale"):
        calibration([1.0, 3.0])
