"""`pydist convert` loses nothing, and writes only what its readers read rightly."""

import pytest
import torch
import transformers

import pydist
from pydist import BlockFp8, TorchLayout, cli
from pydist.checkpoint import converting
from pydist.checkpoint.writers import casting
from pydist.core.models.families.builtin import BUILTIN
from pydist.integrations.transformers.config import module_for
from tests import ranks
from tests.checkpoint.helpers import all_tensors_in, config_in
from tests.fp8 import dequantized, quantized, realistic
from tests.models import assert_same, cast, config, expected, fitting_config, spec, write_folder

WHOLE_BLOCKS = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 384}


def convert(rank, *arguments):
    return cli.main(["convert", *map(str, arguments)])


def test_convert_there_and_back(tmp_path, capsys):
    model, src = spec(**WHOLE_BLOCKS), tmp_path / "src"
    pydist.save_checkpoint(src, TorchLayout(model=model), full := realistic(model))
    (src / "tokenizer.model").write_bytes(bytes(range(256)))
    assert ranks.run(2, convert, src, tmp_path / "fp8", "--fp8", group=None) == [0, 0]
    coded = quantized(full, TorchLayout(model=model).quantized(BlockFp8()).model, BlockFp8())
    assert_same(all_tensors_in(tmp_path / "fp8"), coded)
    stated = config_in(tmp_path / "fp8")["quantization_config"]
    assert sorted(stated["modules_to_not_convert"]) == ["lm_head", "model.embed_tokens"]

    assert convert(0, tmp_path / "fp8", tmp_path / "same") == 0
    assert_same(all_tensors_in(tmp_path / "same"), coded)
    assert convert(0, tmp_path / "fp8", tmp_path / "back", "--dtype", " BF16") == 0
    plain = {name: x.bfloat16() for name, x in dequantized(coded, (128, 128)).items()}
    assert_same(all_tensors_in(tmp_path / "back"), plain)
    assert config_in(tmp_path / "back") == config_in(src) | {"dtype": "bfloat16"}
    assert (tmp_path / "back" / "tokenizer.model").read_bytes() == bytes(range(256))

    assert convert(0, src, src, "--fp8") == 2
    assert "the source's own folder" in capsys.readouterr().err
    full["model.layers.1.mlp.down_proj.weight"][0, 0] = torch.inf
    pydist.save_checkpoint(tmp_path / "bad", TorchLayout(model=model), full)
    assert convert(0, tmp_path / "bad", tmp_path / "fp8", "--fp8") == 2
    assert "down_proj.weight has a NaN or an infinity" in capsys.readouterr().err
    assert_same(all_tensors_in(tmp_path / "fp8"), coded)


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
    assert_same(all_tensors_in(tmp_path / "src"), full)


def source(folder, kind="llama", more=(), **changes):
    full = realistic(spec(kind, **changes)) | dict(more)
    return write_folder(folder / "src", config(kind, **changes), full), full


def test_every_tensor_and_file_is_carried(tmp_path):
    layer = {"model.layers.2.mlp.down_proj.weight": torch.rand(256, 384)}
    layer["model.layers.2.eh_proj.weight"] = torch.rand(256, 512)
    src, full = source(tmp_path, more=layer, **WHOLE_BLOCKS)
    files = ["README.md", "additional_chat_templates/tools.jinja", "2_Dense/model.safetensors"]
    for name in [*files, "consolidated.safetensors", "original/consolidated.00.pth"]:
        (src / name).parent.mkdir(exist_ok=True)
        (src / name).write_text(name)
    (src / "loop").symlink_to(src)
    for flags in (["--dtype=float64"], ["--fp8"]):
        with pytest.warns(
            UserWarning, match="consolidated.safetensors, original/.* not be carried"
        ):
            assert convert(0, src, dst := src / "out", *flags) == 0
        assert all_tensors_in(dst).keys() >= full.keys()
        assert [(dst / name).read_text() for name in files] == files
        assert not {"out", "loop", "original"} & {path.name for path in dst.iterdir()}
    assert [all_tensors_in(dst)[name].itemsize for name in layer] == [1, 4]
    assert (
        "model.layers.2.eh_proj" in config_in(dst)["quantization_config"]["modules_to_not_convert"]
    )


@pytest.mark.parametrize(
    ("changes", "skip", "message"),
    [
        ({"hidden_size": 192}, [], "no weight can be quantised.*whole 128 x 128 blocks"),
        ({}, ["*.k_proj.weight"], "engines join .*k_proj.weight with"),
    ],
)
def test_what_readers_would_misread_is_refused(tmp_path, changes, skip, message):
    src, _ = source(tmp_path, **WHOLE_BLOCKS | changes)
    with pytest.raises(pydist.PydistError, match=message):
        converting.convert(src, tmp_path / "dst", None, BlockFp8(skip=skip))
    assert not (tmp_path / "dst").exists()


@pytest.mark.slow
def test_ragged_weights_stay_plain_with_those_that_are_joined_to_them(tmp_path):
    sizes = WHOLE_BLOCKS | {"head_dim": 48, "moe_intermediate_size": 192}
    src, _ = source(tmp_path, "qwen3_moe", **sizes)
    with pytest.warns(UserWarning, match="q_proj.weight.* will not be quantised"):
        assert convert(0, src, tmp_path / "dst", "--fp8") == 0
    found = all_tensors_in(tmp_path / "dst")
    assert {name.split(".")[-2] for name in found if found[name].itemsize == 1} == {"o_proj"}
    plain = config_in(tmp_path / "dst")["quantization_config"]["modules_to_not_convert"]
    assert "model.layers.1.mlp.experts" in plain
    module = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "dst", dtype=torch.float32
    )
    wanted = expected(
        dequantized(found, (128, 128)), TorchLayout(model=spec("qwen3_moe", **sizes)), 0
    )
    assert_same(module.state_dict(), wanted)


@pytest.mark.parametrize("norm", [6e4, 7e4])
def test_a_cast_keeps_what_must_stay_wide_and_refuses_an_overflow(tmp_path, norm):
    src, full = source(tmp_path, "glm4_moe", {"model.norm.weight": torch.full((20,), norm)})
    layout = TorchLayout(model=spec("glm4_moe"))
    wide = [f"model.layers.1.mlp.gate.{leaf}" for leaf in ("e_score_correction_bias", "weight")]
    kept = {name: full[name] for name in wide}
    for write in (
        lambda dst: converting.convert(src, dst, "float16", None),
        lambda dst: pydist.save_checkpoint(
            dst, layout, pydist.load_checkpoint(src, layout), dtype="half"
        ),
    ):
        if norm > torch.finfo(torch.float16).max:
            with pytest.raises(pydist.PydistError, match="^model.norm.weight .* be infinite"):
                write(tmp_path / "dst")
        else:
            write(tmp_path / "dst")
            assert_same(all_tensors_in(tmp_path / "dst"), cast(full, torch.float16) | kept)


def test_old_weights_that_vllm_prefers_are_replaced_only_if_that_is_meant(tmp_path, capsys):
    src, full = source(tmp_path)
    (tmp_path / "consolidated.safetensors").touch()
    assert convert(0, src, tmp_path) == 2
    assert "consolidated.safetensors" in capsys.readouterr().err
    assert convert(0, src, tmp_path, "--overwrite") == 0
    assert_same(all_tensors_in(tmp_path), full)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", sorted(BUILTIN.keys() - {"kimi_k2"}))
def test_a_table_keeps_some_tensors_wide_just_if_transformers_does(family, dtype):
    """If it keeps none, a cast does not ask transformers. That lacks Kimi-K2's config."""
    values = fitting_config(family, dtype=dtype)
    model = pydist.ModelSpec.from_hf_config(values)
    module_for(values)  # If this fails, transformers is taken to keep none.
    assert bool(model.dtypes) == bool(casting._wide_in_transformers(values, model.shapes, dtype))
