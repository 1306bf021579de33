"""Block FP8 folders: reading, writing and `pydist convert`."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import pydist
from pydist import BlockFp8, PydistError, TorchLayout, VllmLayout, cli
from tests import ranks
from tests.fp8 import SMALL, dequantized, quantized, realistic
from tests.models import assert_same, config, expected, fitting_config, spec

STATED = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [4, 4]}


def stored(folder):
    return {n: x for path in folder.glob("*.safetensors") for n, x in load_file(path).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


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
    assert_same(stored(tmp_path), wanted)
    # With no GPU, transformers dequantises as it loads.
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    plain = expected(dequantized(wanted, SMALL.block), TorchLayout(model=model), 0)
    assert_same({name: x.detach() for name, x in module.state_dict().items()}, plain)


def convert(rank, *arguments):
    return cli.main(["convert", *map(str, arguments)])


def test_convert_there_and_back(tmp_path, capsys):
    model, src = spec(hidden_size=200, head_dim=32), tmp_path / "src"
    pydist.save_checkpoint(src, TorchLayout(model=model), full := realistic(model))
    (src / "tokenizer.model").write_bytes(bytes(range(256)))
    assert ranks.run(2, convert, src, tmp_path / "fp8", "--fp8", group=None) == [0, 0]
    coded = quantized(full, TorchLayout(model=model).quantized(BlockFp8()).model, BlockFp8())
    assert_same(stored(tmp_path / "fp8"), coded)
    stated = config_in(tmp_path / "fp8")["quantization_config"]
    assert stated["modules_to_not_convert"] == ["model.embed_tokens", "lm_head"]

    assert convert(0, tmp_path / "fp8", tmp_path / "same") == 0
    assert_same(stored(tmp_path / "same"), coded)
    assert convert(0, tmp_path / "fp8", tmp_path / "back", "--dtype", " BF16") == 0
    plain = {name: x.bfloat16() for name, x in dequantized(coded, (128, 128)).items()}
    assert_same(stored(tmp_path / "back"), plain)
    assert config_in(tmp_path / "back") == config_in(src) | {"dtype": "bfloat16"}
    assert (tmp_path / "back" / "tokenizer.model").read_bytes() == bytes(range(256))

    assert convert(0, src, src, "--fp8") == 2
    assert "the source's own folder" in capsys.readouterr().err
    full["model.layers.1.mlp.down_proj.weight"][0, 0] = torch.inf
    pydist.save_checkpoint(src, TorchLayout(model=model), full)
    assert convert(0, src, tmp_path / "fp8", "--fp8") == 2
    assert "down_proj.weight has a NaN or an infinity" in capsys.readouterr().err
    assert_same(stored(tmp_path / "fp8"), coded)


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
@pytest.mark.parametrize("dst", ["snapshot", "blobs"])
def test_convert_keeps_a_source_that_links_into_its_destination(tmp_path, capsys, link, dst):
    model = spec()
    pydist.save_checkpoint(tmp_path / "blobs", TorchLayout(model=model), full := realistic(model))
    for links, files in (("snapshot", "blobs"), ("src", "snapshot")):
        (tmp_path / links).mkdir()
        for file in (tmp_path / files).iterdir():
            getattr(tmp_path / links / file.name, link)(file)
    assert convert(0, tmp_path / "src", tmp_path / dst, "--dtype", "float16") == 2
    assert "are the same file" in capsys.readouterr().err
    assert_same(stored(tmp_path / "src"), full)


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
