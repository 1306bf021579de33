"""A save drops, deletes and contradicts nothing in silence."""

import itertools
import json
import os
import resource
import sys
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import pydist
from pydist import ModelSpec, PydistError, TorchLayout, layout_of, read_model, save_checkpoint
from tests import ranks
from tests.checkpoint.helpers import (
    HEAD,
    INDEX,
    NEW,
    die_while_saving,
    from_pretrained,
    save,
    stored,
)
from tests.models import assert_same, cast, transformers_model, weights, write_folder
from tests.models import fitting_config as config
from tests.models import fitting_spec as spec
from tests.ranks import on_ranks


def saved_config(folder):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads((folder / "config.json").read_text(), parse_constant=refuse)


def test_the_only_copy_of_a_prediction_layer(tmp_path):
    module = transformers_model(config("glm4_moe"))
    module.save_pretrained(tmp_path)
    extra = {"model.layers.2.eh_proj.weight": torch.ones(2)}
    write_folder(
        tmp_path, None, cast(load_file(tmp_path / "model.safetensors"), torch.half) | extra
    )
    before = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(PydistError, match="would delete model.layers.2.eh_proj.weight from"):
        save(tmp_path, module)
    assert (tmp_path / "model.safetensors").read_bytes() == before
    save(tmp_path, module, overwrite=True)
    assert_same(from_pretrained(tmp_path), module.state_dict())


def test_other_spellings_of_the_same_tensors_are_no_loss(tmp_path):
    module = transformers_model(config("mixtral"))
    write_folder(tmp_path, None, module.state_dict())
    save(tmp_path, module)
    assert_same(from_pretrained(tmp_path), module.state_dict())


@pytest.mark.parametrize(
    ("given", "options", "named"),
    [
        (weights(spec()) | {"v_head.weight": torch.ones(2)}, {"model": spec()}, "v_head.weight"),
        ({"model": {"w": torch.ones(1)}, "optim": {}, "rng": torch.ones(2)}, {}, "model, optim"),
        ({"state.0.exp_avg": torch.ones(2), "param_groups.0.lr": 0.1}, {}, "param_groups.0.lr"),
    ],
)
def test_entries_are_left_out_only_by_name(tmp_path, given, options, named):
    layout = layout_of(given, **options)
    with pytest.raises(PydistError, match=f"no place for .*{named}, which would be lost.*skip="):
        save_checkpoint(tmp_path, layout, given)
    assert os.listdir(tmp_path) == []
    save_checkpoint(tmp_path, layout, given, skip=named.split(", "))
    assert stored(tmp_path).keys() == layout.model.shapes.keys()


def test_a_critic_made_from_an_actors_folder(tmp_path):
    transformers_model(config()).save_pretrained(tmp_path / "actor")
    kind = transformers.AutoModelForSequenceClassification
    critic = kind.from_pretrained(tmp_path / "actor", num_labels=1)
    save(tmp_path / "critic", critic)
    assert saved_config(tmp_path / "critic")["architectures"] == ["LlamaForSequenceClassification"]
    assert_same(kind.from_pretrained(tmp_path / "critic").state_dict(), critic.state_dict())
    assert critic.config.architectures == ["LlamaForCausalLM"]


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_a_vocabulary_that_has_grown(tmp_path, family):
    module = transformers_model(config(family, vocab_size=32, pad_token_id=0, eos_token_id=1))
    module.save_pretrained(tmp_path)
    module.resize_token_embeddings(40, mean_resizing=False)
    with pytest.raises(PydistError, match=r"already in .* the shape \(32, 16\), not \(40, 16\)"):
        save(tmp_path, module.state_dict())
    save(tmp_path, module)
    assert_same(from_pretrained(tmp_path), module.state_dict())


def untie(module):
    module.lm_head.weight = nn.Parameter(-module.lm_head.weight)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (untie, f"it ties model.embed_tokens.weight to {HEAD}, which are apart"),
        (lambda m: m.model.layers.pop(1), "it calls for model.layers.1."),
        (lambda m: m.model.layers.append(nn.Linear(2, 1)), "it has no place for model.layers.2."),
    ],
)
def test_a_module_that_has_left_its_config_behind(tmp_path, family, change, message):
    change(module := transformers_model(config(family, tie_word_embeddings=True)))
    for call in (save, lambda folder, model: pydist.save_state(folder, {"model": model})):
        with pytest.raises(PydistError, match=f"does not describe these tensors: {message}"):
            call(tmp_path, module)
    assert os.listdir(tmp_path) == []
    save(tmp_path, module.state_dict())


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
def test_a_head_beside_the_configs_model_is_saved_with_it(tmp_path, family):
    module = transformers_model(config(family, tie_word_embeddings=True))
    wanted = module.state_dict()
    module.v_head = nn.Linear(2, 1)
    for _ in range(2):
        save(tmp_path, module)
    assert stored(tmp_path)["v_head.bias"].equal(module.v_head.bias)
    reopened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(reopened.state_dict(), wanted)


def test_a_config_that_is_not_the_models_is_not_saved_or_kept(tmp_path):
    inner = transformers_model(config())
    inner.save_pretrained(tmp_path)
    wrapper = nn.ModuleDict({"actor": inner, "critic": nn.Linear(2, 1)})
    wrapper.config = inner.config
    pydist.save_state(tmp_path, {"model": wrapper}, overwrite=True)
    assert not (tmp_path / "config.json").exists()
    pydist.save_state(tmp_path, {"model": wrapper})
    assert pydist.load_state(tmp_path, {"model": wrapper}) == {}


def test_configs_are_strict_json(tmp_path):
    model = spec(time_step_limit=[0.0, float("inf")])
    save_checkpoint(tmp_path, TorchLayout(model=model), weights(model))
    assert saved_config(tmp_path)["time_step_limit"] == [0.0, {"__float__": "Infinity"}]
    assert transformers.AutoConfig.from_pretrained(tmp_path).time_step_limit[1] == float("inf")


OWN_CODE = """
import torch, transformers

class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"

class Own(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.linear = torch.nn.Linear(2, 3)
        self.post_init()
"""


def test_companions(tmp_path, monkeypatch):
    module = transformers_model(config())
    module.generation_config.eos_token_id = [2, 7]
    save(tmp_path / "stops", torch.compile(nn.ModuleDict({"module": module})))
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "stops").eos_token_id == [2, 7]
    assert_same(from_pretrained(tmp_path / "stops"), module.state_dict())

    (tmp_path / "modeling_own.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    code = __import__("modeling_own")
    monkeypatch.setitem(sys.modules, "modeling_own", code)
    code.OwnConfig.register_for_auto_class()
    code.Own.register_for_auto_class("AutoModel")
    save(tmp_path / "ours", own := code.Own(code.OwnConfig()))
    own.save_pretrained(tmp_path / "theirs")
    assert saved_config(tmp_path / "ours") == saved_config(tmp_path / "theirs")
    assert (tmp_path / "ours" / "modeling_own.py").read_text() == OWN_CODE


@pytest.mark.parametrize("name", ["pytorch_model.bin", "consolidated.safetensors"])
def test_old_weights_that_a_reader_could_prefer_do_not_stay(tmp_path, name):
    (tmp_path / name).write_bytes(b"old")
    with pytest.raises(PydistError, match=f"also has {name}.*overwrite=True"):
        save(tmp_path, nn.Linear(2, 2))
    assert os.listdir(tmp_path) == [name]
    save(tmp_path, nn.Linear(2, 2), overwrite=True)
    assert name not in os.listdir(tmp_path)


def as_vllm_reads(folder):
    """Every safetensors file, unless an index says which."""
    files = {path.name for path in folder.glob("*.safetensors")}
    if (folder / INDEX).exists():
        files = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    pairs = [pair for file in files for pair in load_file(folder / file).items()]
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)


@pytest.mark.slow
def test_a_killed_save_leaves_one_checkpoint_for_a_reader_that_globs(tmp_path):
    old, new = (weights(ModelSpec.from_hf_config(NEW), seed) for seed in (1, 9))
    for survive in itertools.count():
        folder = write_folder(tmp_path / str(survive), NEW, old)
        (outcome,) = ranks.run(1, die_while_saving, folder, survive, group=None, may_die=True)
        found = as_vllm_reads(folder)
        assert_same(found, new if found[HEAD].equal(new[HEAD]) else old)
        if outcome != ranks.DIED:
            break
    assert (survive > 6, found[HEAD].equal(new[HEAD])) == (True, True)


def test_a_peft_model_is_named_with_the_way_out(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        import peft

    base = transformers_model(config())
    base.save_pretrained(tmp_path / "base")
    wrapped = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
    model = read_model(tmp_path / "base")
    for call in (
        lambda: save(tmp_path / "new", wrapped),
        lambda: save(tmp_path / "new", base),
        lambda: pydist.load_checkpoint(tmp_path / "base", layout_of(wrapped), into=wrapped),
        lambda: layout_of(wrapped, model=model),
        lambda: pydist.plan_reshard(layout_of(wrapped), pydist.VllmLayout(model=model)),
    ):
        with pytest.raises(PydistError, match="peft model.*merge_and_unload"):
            call()
    assert not (tmp_path / "new").exists()
    save(tmp_path / "resume", wrapped.state_dict())
    pydist.load_checkpoint(tmp_path / "resume", layout_of(wrapped), into=wrapped)
    wrapped.save_pretrained(tmp_path / "adapter")
    with pytest.raises(PydistError, match="has an adapter_config.json"):
        pydist.save_state(tmp_path / "adapter", {"model": wrapped}, overwrite=True)
    save(tmp_path / "new", merged := wrapped.merge_and_unload())
    assert_same(from_pretrained(tmp_path / "new"), merged.state_dict())
    with pytest.raises(PydistError, match="would apply that adapter on top"):
        save(tmp_path / "adapter", merged)


def encoder():
    return nn.ModuleDict({"enc": nn.ModuleDict({"module": nn.Linear(2, 3, bias=False)})})


@on_ranks(2)
def test_a_child_called_module_keeps_its_name_and_a_wrappers_does_not(rank, tmp_path):
    wrapped = pydist.wrap_ddp(module := encoder())
    for name, given in enumerate([module, wrapped, module.state_dict(), wrapped.state_dict()]):
        save(tmp_path / str(name), given)
        assert_same(stored(tmp_path / str(name)), module.state_dict())


def test_the_name_without_module_still_matches(tmp_path):
    module, old = encoder(), {"enc.weight": torch.ones(3, 2)}
    pydist.load_checkpoint(write_folder(tmp_path, None, old), layout_of(module), into=module)
    assert module.enc.module.weight.eq(1).all()
    for src, dst in (module, old), (old, module):
        plan = pydist.plan_reshard(layout_of(src), layout_of(dst), only="enc.weight")
        assert plan.for_rank(0).kept_bytes == 24


def test_masters_as_bfloat16(tmp_path):
    module = transformers_model(config("mixtral"))
    module.register_buffer("steps", torch.tensor(3))
    save(tmp_path / "ours", module, dtype=torch.bfloat16)
    assert module.dtype == torch.float32
    module.bfloat16().save_pretrained(tmp_path / "theirs")
    assert_same(stored(tmp_path / "ours"), load_file(tmp_path / "theirs" / "model.safetensors"))
    assert saved_config(tmp_path / "ours") == saved_config(tmp_path / "theirs")
    with pytest.raises(PydistError, match="dtype must be one of"):
        save(tmp_path / "ours", module, dtype="int8")


def test_a_config_that_stays_gets_the_new_dtype(tmp_path):
    save(
        write_folder(tmp_path, config(dtype="float32"), weights(spec())),
        weights(spec()),
        dtype="bf16",
    )
    assert saved_config(tmp_path)["dtype"] == "bfloat16"


@on_ranks(1, group=None)
def test_a_failed_write_names_its_file(rank, tmp_path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    with pytest.raises(OSError, match=f"too large: '{tmp_path}.*safetensors'"):
        save(tmp_path, weights(spec()))
    assert os.listdir(tmp_path) == []
