"""Block FP8 folders: reading and writing."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import pydist
from pydist import PydistError, TorchLayout, VllmLayout, cli
from tests import ranks
from tests.checkpoint.helpers import all_tensors_in, config_in
from tests.fp8 import SMALL, dequantized, quantized, realistic
from tests.models import assert_same, config, expected, fitting_config, spec, write_folder

STATED = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [4, 4]}


@pytest.fixture
def published(tmp_path):
    """Written with no help from pydist. Some publishers keep the scales in bfloat16."""
    model = spec("qwen3_moe", dtype="bfloat16")
    full = quantized(realistic(model), TorchLayout(model=model).quantized(SMALL).model, SMALL)
    full |= {name: x.bfloat16() for name, x in full.items() if "o_proj.weight_" in name}
    save_file(full, tmp_path / "model.safetensors")
    values = config("qwen3_moe", dtype="bfloat16", quantization_config=STATED)
    (tmp_path / "config.json").write_text(json.dumps(values))
    return tmp_path, full


def test_a_folder_loads_as_it_is_or_dequantised(published):
    folder, full = published
    model = pydist.read_model(folder)
    assert (model.shapes, model.dtype) == (spec("qwen3_moe").shapes, "bfloat16")
    engine, trainer = (
        VllmLayout(model=model, tp=2).quantized(SMALL),
        TorchLayout(model=model, dp=3, fsdp=True),
    )
    assert_same(pydist.load_checkpoint(folder, engine, rank=1), expected(full, engine, 1))
    plain = dequantized(full, SMALL.block)
    assert_same(pydist.load_checkpoint(folder, trainer, rank=1), expected(plain, trainer, 1))
    name = "model.layers.0.self_attn.o_proj.weight"
    assert list(pydist.load_checkpoint(folder, trainer, rank=0, only=name)) == [name]

    whole = TorchLayout(model=model)
    pydist.save_checkpoint(folder, whole, pydist.load_checkpoint(folder, whole))
    assert "quantization_config" not in config_in(folder)
    again = quantized({name: x.bfloat16() for name, x in plain.items()}, engine.model, SMALL)
    assert_same(pydist.load_checkpoint(folder, engine, rank=0), expected(again, engine, 0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_method": "awq"}, "quant_method 'awq'"),
        ({"activation_scheme": "static"}, "activation_scheme 'static'"),
        ({"weight_block_size": None}, "no weight_block_size"),
        ({"weight_block_size": [4]}, "weight_block_size is bad"),
        ({"weight_block_size": [8, 4]}, "weight_scale_inv has shape"),
        (None, "has no _scale_inv beside it"),
    ],
)
def test_what_is_refused(published, change, message):
    folder, full = published
    values = config_in(folder) | {"quantization_config": STATED | (change or {})}
    (folder / "config.json").write_text(json.dumps(values))
    if change is None:
        del full["model.layers.1.self_attn.k_proj.weight_scale_inv"]
        save_file(full, folder / "model.safetensors")
    with pytest.raises(PydistError, match=message):
        pydist.load_checkpoint(folder, TorchLayout(model=spec("qwen3_moe")))


def save_from_an_engine(rank, folder, values):
    model = pydist.ModelSpec.from_hf_config(values)
    layout = VllmLayout(model=model, tp=2).quantized(SMALL)
    pydist.save_checkpoint(folder, layout, pydist.shard_state_dict(realistic(model), layout, rank))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_transformers_reads_what_is_saved(tmp_path, kind):
    values = fitting_config(kind, tie_word_embeddings=kind == "llama")
    ranks.run(2, save_from_an_engine, tmp_path, values)
    model = pydist.ModelSpec.from_hf_config(values)
    wanted = quantized(realistic(model), TorchLayout(model=model).quantized(SMALL).model, SMALL)
    assert_same(all_tensors_in(tmp_path), wanted)
    # With no GPU, transformers dequantises as it loads.
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    plain = expected(dequantized(wanted, SMALL.block), TorchLayout(model=model), 0)
    assert_same({name: x.detach() for name, x in module.state_dict().items()}, plain)


@pytest.mark.parametrize("form", [torch.float8_e8m0fnu, torch.uint8])
def test_scales_that_are_stored_as_exponents_load(tmp_path, form):
    scheme = SMALL.model_copy(update={"power_of_two": True})
    plain = TorchLayout(model=(model := spec()))
    coded = quantized(realistic(model), (layout := plain.quantized(scheme)).model, scheme)
    scales = {n: x.to(torch.float8_e8m0fnu).view(form) for n, x in coded.items() if "scale" in n}
    write_folder(tmp_path, json.loads(layout.model.config_json), coded | scales)
    assert_same(pydist.load_checkpoint(tmp_path, layout), coded)
    assert_same(pydist.load_checkpoint(tmp_path, plain), dequantized(coded, scheme.block))


def test_plan_takes_fp8(tmp_path, capsys):
    (tmp_path / "config.json").write_text(
        json.dumps(config(hidden_size=256, head_dim=128, intermediate_size=512))
    )
    moved = []
    for dst in ("vllm:tp=2,dtype=bf16", "vllm:tp=2,dtype=bf16, FP8"):
        assert (
            cli.main(
                ["plan", str(tmp_path), "--src=fsdp:dp=3", f"--dst={dst}", "--disjoint", "--json"]
            )
            == 0
        )
        moved.append(json.loads(capsys.readouterr().out)["moved_bytes"])
    assert 0.5 < moved[1] / moved[0] < 0.52
