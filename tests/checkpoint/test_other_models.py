"""A load or a conversion is refused if it would give another model than was saved."""

import json

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import pydist
from pydist import ModelSpec, PydistError, TorchLayout, cli, layout_of, load_checkpoint
from tests.checkpoint.helpers import all_tensors_in, blank, config_in
from tests.models import assert_same, transformers_model, weights, write_folder
from tests.models import fitting_config as config
from tests.models import fitting_spec as spec

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def convert(capsys):
    """Returns the error's line, which is empty after a success."""

    def run(*arguments):
        status = cli.main(["convert", *map(str, arguments)])
        lines = capsys.readouterr().err.splitlines()
        return lines[-1] if status else ""

    return run


def logits(module):
    return module.eval()(torch.arange(5)[None]).logits


@pytest.mark.parametrize(
    ("name", "value"), [("rope_theta", 1e6), ("rms_norm_eps", 0.1), ("hidden_act", "gelu")]
)
def test_a_model_that_computes_another_function(tmp_path, name, value):
    (saved := transformers_model(config())).save_pretrained(tmp_path)
    module = blank(config(**{name: value}))
    table = TorchLayout(model=spec(**{name: value}))
    for layout, into in [
        (layout_of(module), module),
        (TorchLayout(model=spec()), module),
        (table, None),
    ]:
        with pytest.raises(PydistError, match=f"{name} is .* for the model.*allow_different"):
            load_checkpoint(tmp_path, layout, into=into)
    assert all(tensor.isnan().all() for tensor in module.parameters())
    load_checkpoint(tmp_path, layout_of(module), into=module, allow_different=name)
    assert_same(module.state_dict(), saved.state_dict())


def test_a_config_may_differ_in_what_changes_nothing(tmp_path):
    (saved := transformers_model(config())).save_pretrained(tmp_path)
    module = blank(config(use_cache=False, attention_dropout=0.1, pad_token_id=1))
    load_checkpoint(tmp_path, layout_of(module), into=module)
    assert logits(module).equal(logits(saved))


def test_berts_pretraining_heads_may_stay_behind(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    settings = transformers.BertConfig(num_hidden_layers=1, **sizes)
    transformers.BertForPreTraining(settings).save_pretrained(tmp_path)
    published = config_in(tmp_path) | {"architectures": ["BertForMaskedLM"]}
    (tmp_path / "config.json").write_text(json.dumps(published))
    module = transformers.BertForMaskedLM(settings)
    load_checkpoint(tmp_path, layout_of(module), into=module)
    wanted = transformers.BertForMaskedLM.from_pretrained(tmp_path)
    assert_same(module.state_dict(), wanted.state_dict())


def test_one_tower_of_a_model_loads_alone(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    whole = transformers.CLIPConfig(
        text_config=sizes | {"num_hidden_layers": 1},
        vision_config=sizes | {"num_hidden_layers": 2, "image_size": 8, "patch_size": 4},
    )
    transformers.CLIPModel(whole).save_pretrained(tmp_path)
    module = transformers.CLIPVisionModel(whole.vision_config)
    load_checkpoint(tmp_path, layout_of(module), into=module)
    wanted = transformers.CLIPVisionModel.from_pretrained(tmp_path)
    assert_same(module.state_dict(), wanted.state_dict())


@pytest.mark.parametrize(
    ("stray", "is_refused"),
    [
        ("model.layers.0.self_attn.q_norm.weight", True),
        ("model.layers.0.mlp.up_proj.weight_scale", True),
        ("model.layers.3.mlp.up_proj.weight", True),
        ("lm_head.bias", True),
        ("v_head.weight", True),
        ("model.layers.2.eh_proj.weight", False),
        ("mtp.fc.weight", False),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", False),
    ],
)
def test_a_stored_tensor_that_has_no_place(tmp_path, stray, is_refused):
    full = weights(spec())
    write_folder(tmp_path, config(num_nextn_predict_layers=1), full | {stray: torch.ones(2)})
    layout = TorchLayout(model=pydist.read_model(tmp_path))
    if is_refused:
        with pytest.raises(PydistError, match=f"holds {stray}, which .* no place for.*skip="):
            load_checkpoint(tmp_path, layout)
    assert_same(load_checkpoint(tmp_path, layout, skip=[stray] * is_refused), full)


def test_a_tensor_in_two_shards_must_have_one_value(tmp_path):
    write_folder(tmp_path, None, full := {"a": torch.ones(2), "b": torch.zeros(2)}, files=2)
    layout, last = layout_of(full), max(tmp_path.glob("*.safetensors"))
    save_file(full, last)
    assert_same(load_checkpoint(tmp_path, layout), full)
    save_file({"a": torch.full((2,), 2.0), "b": torch.full((2,), 2.0)}, last)
    with pytest.raises(PydistError, match="is in both .* with different values"):
        load_checkpoint(tmp_path, layout)


def test_adapters(tmp_path, convert):
    (base := transformers_model(config())).save_pretrained(tmp_path / "both")
    plain = {name: tensor.clone() for name, tensor in base.state_dict().items()}
    options = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(base, options)
    for name in ("adapter", "both"):
        adapted.save_pretrained(tmp_path / name, save_embedding_layers=False)
    dcp.save(adapted.state_dict(), checkpoint_id=tmp_path / "dcp")

    lone = tmp_path / "adapter" / "adapter_model.safetensors"
    for reason, source, *flags in (
        ("holds a peft adapter", tmp_path / "adapter"),
        ("holds a peft adapter", lone),
        ("nothing there gives its scale", tmp_path / "dcp", "--model", tmp_path / "both"),
    ):
        assert reason in convert(source, tmp_path / "out", *flags)
        assert not (tmp_path / "out").exists()
    layout = TorchLayout(model=pydist.read_model(tmp_path / "adapter"))
    assert_same(load_checkpoint(tmp_path / "adapter", layout), load_file(lone))

    assert not convert(tmp_path / "both", tmp_path / "out")
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert logits(opened).equal(logits(adapted))
    with pytest.raises(PydistError, match="has a peft adapter beside its model"):
        load_checkpoint(tmp_path / "both", TorchLayout(model=spec()))
    got = load_checkpoint(tmp_path / "both", TorchLayout(model=spec()), skip="adapter_config.json")
    assert_same(got, plain)

    # Neither a lone file nor --model brings an adapter's config without its weights.
    with pytest.warns(UserWarning, match="adapter_config.json.* will not be carried"):
        assert not convert(tmp_path / "both" / "model.safetensors", tmp_path / "base")
    dcp.save(plain, checkpoint_id=tmp_path / "plain")
    assert not convert(tmp_path / "plain", tmp_path / "given", "--model", tmp_path / "both")
    assert not [*tmp_path.glob("base/adapter*"), *tmp_path.glob("given/adapter*")]


def test_folders_that_are_for_other_readers(tmp_path, convert):
    (tmp_path / "unet").mkdir()
    (tmp_path / "unet" / "config.json").write_text('{"_class_name": "UNet2DModel"}')
    save_file({"w": torch.ones(2)}, tmp_path / "unet" / "diffusion_pytorch_model.safetensors")
    assert "is a folder for diffusers" in convert(tmp_path / "unet", tmp_path / "out")

    source = write_folder(tmp_path / "modelopt", config(), weights(spec()))
    (source / "hf_quant_config.json").write_text("{}")
    save_file({"w": torch.ones(2)}, source / "model-draft.safetensors")
    assert "is quantised as its hf_quant_config" in convert(
        source, tmp_path / "out", "--dtype=bf16"
    )
    assert not convert(source, tmp_path / "out")
    assert {"hf_quant_config.json", "model-draft.safetensors"} < {
        file.name for file in (tmp_path / "out").iterdir()
    }

    with pytest.warns(UserWarning, match="will not be carried"):
        assert not convert(source / "model-draft.safetensors", tmp_path / "draft")
    assert not (tmp_path / "draft" / "config.json").exists()


def test_the_config_that_convert_is_given(tmp_path, convert):
    transformers_model(config()).save_pretrained(tmp_path / "source")
    transformers_model(config(rope_theta=1e6)).save_pretrained(tmp_path / "other")
    arguments = [tmp_path / "source", tmp_path / "out", "--model", tmp_path / "other"]
    assert "rope_theta is 1000000.0 for --model" in convert(*arguments)
    assert not (tmp_path / "out").exists()
    assert not convert(*arguments, "--allow-different", "rope_theta")
    assert config_in(tmp_path / "out")["rope_parameters"]["rope_theta"] == 1e6


@pytest.mark.parametrize("family", ["llama", "olmo2", "olmoe"])
def test_a_trainers_files_are_written_as_their_config_names_them(tmp_path, convert, family):
    saved = transformers_model(config(family))
    saved.save_pretrained(tmp_path / "right")
    for name, layers in (("fewer", 1), ("more", 3)):
        transformers_model(config(family, num_hidden_layers=layers)).save_pretrained(
            tmp_path / name
        )
    wrapped = {f"_orig_mod.{name}": tensor for name, tensor in saved.state_dict().items()}
    dcp.save(wrapped, checkpoint_id=tmp_path / "dcp")

    arguments = [tmp_path / "dcp", tmp_path / "out", "--model"]
    assert "which the config lacks" in convert(*arguments, tmp_path / "fewer")
    assert "model.layers.2." in convert(*arguments, tmp_path / "more")
    assert not convert(*arguments, tmp_path / "right")
    assert_same(all_tensors_in(tmp_path / "out"), all_tensors_in(tmp_path / "right"))

    arguments = [tmp_path / "dcp", tmp_path / "cut", "--model", tmp_path / "fewer"]
    assert not convert(*arguments, "--leave-out", "*.layers.1.*")
    assert all_tensors_in(tmp_path / "cut").keys() == all_tensors_in(tmp_path / "fewer").keys()


def test_a_dtype_that_is_only_in_a_part_of_the_config(tmp_path, capsys):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    values = {
        "model_type": "llava",
        "architectures": ["LlavaForConditionalGeneration"],
        "text_config": config(dtype="bfloat16"),
        "vision_config": sizes | {"model_type": "clip_vision_model", "num_hidden_layers": 1},
    }
    (tmp_path / "config.json").write_text(json.dumps(values))
    halves = {name: tensor.half() for name, tensor in weights(spec()).items()}
    write_folder(tmp_path / "silent", config(), halves)
    for folder, dtype in ((tmp_path, "bfloat16"), (tmp_path / "silent", "float16")):
        assert cli.main(["plan", str(folder), "--src=torch:dp=2,fsdp", "--dst=torch"]) == 0
        assert f"parameters, {dtype}" in capsys.readouterr().out
    nested = config(text_config={"torch_dtype": "bfloat16"})
    assert ModelSpec.from_hf_config(nested).dtype == "bfloat16"
