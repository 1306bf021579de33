import pickle

import pytest
from safetensors.torch import load_file

import pydist
from pydist import Family, ModelSpec, PydistError
from tests.models import assert_same, config, spec, transformers_model, weights
from tests.strategies import FAMILIES

VARIANTS = [
    *((family, {}, "AutoModelForCausalLM") for family in FAMILIES),
    (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        "AutoModelForCausalLM",
    ),
    (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        "AutoModelForCausalLM",
    ),
    ("qwen2", {"num_labels": 1, "tie_word_embeddings": True}, "AutoModelForSequenceClassification"),
    ("llama", {"num_labels": 1}, "AutoModelForTokenClassification"),
    ("deepseek_v3", {"q_lora_rank": None, "attention_bias": True}, "AutoModelForCausalLM"),
    ("glm4_moe", {"use_qk_norm": True, "attention_bias": True}, "AutoModelForCausalLM"),
    ("gpt2", {"num_labels": 3}, "AutoModelForSequenceClassification"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "changes", "kind"), VARIANTS)
def test_names_and_shapes_are_those_of_transformers(tmp_path, family, changes, kind):
    module = transformers_model(config(family, **{"hidden_size": 24} | changes), kind)
    module.save_pretrained(tmp_path)
    model, saved = (
        ModelSpec.from_hf_config(module.config),
        load_file(tmp_path / "model.safetensors"),
    )
    assert dict(model.shapes) == {name: tensor.shape for name, tensor in saved.items()}
    live = pydist.shard_state_dict(saved, pydist.TorchLayout(model=model), 0)
    assert_same(live, module.state_dict())


def test_a_family_from_outside(tmp_path):
    layer = "model.layers.{layer}."
    phi3 = Family(
        name="phi3",
        modules={
            "model.embed_tokens": "embedding",
            layer + "self_attn.qkv_proj": "qkv",
            layer + "self_attn.o_proj": "attention_out",
            layer + "mlp.gate_up_proj": "gate_up",
            layer + "mlp.down_proj": "down",
            layer + "input_layernorm": "attention_norm",
            layer + "post_attention_layernorm": "mlp_norm",
            "model.norm": "final_norm",
            "lm_head": "head",
        },
    )
    module = transformers_model(config("phi3", hidden_size=32, pad_token_id=0, eos_token_id=0))
    with pytest.raises(PydistError, match="unknown architecture 'mine'.*family="):
        ModelSpec.from_hf_config({"model_type": "mine"})
    model, full = ModelSpec.from_hf_config(module.config, family=phi3), module.state_dict()
    layout = pydist.Layout.from_json(pydist.VllmLayout(model=model, tp=2).to_json())
    shard = pydist.shard_state_dict(full, layout, 1)
    qkv, gate_up = (
        f"model.layers.1.{n}.weight" for n in ("self_attn.qkv_proj", "mlp.gate_up_proj")
    )
    assert shard[qkv].equal(full[qkv][[*range(16, 32), *range(36, 40), *range(44, 48)]])
    assert shard[gate_up].equal(full[gate_up][[*range(24, 48), *range(72, 96)]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"modules": {"e": "embedding"}}, "needs the roles"),
        ({"modules": {"q": "q"}}, "layer"),
        ({"biases": {"router": True}}, "biases"),
    ],
)
def test_bad_families(changes, message):
    with pytest.raises(ValueError, match=message):
        Family.builtin("llama").model_copy(update=changes)


def test_config_spellings():
    assert spec(torch_dtype="bfloat16").dtype == spec(dtype="bfloat16").dtype == "bfloat16"
    renamed = spec("qwen3_moe", num_local_experts=None, num_experts=4)
    assert renamed.shapes == spec("qwen3_moe").shapes
    k_proj = "model.layers.0.self_attn.k_proj.weight"
    assert spec(head_dim=None, hidden_size=48).shapes[k_proj] == (12, 48)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "neither"),
        ({"num_hidden_layers": 10**9}, "limit of 4096"),
        ({"num_local_experts": 10**9}, "limit of 16384"),
        ({"num_local_experts": 16_000, "num_hidden_layers": 4000}, "limit of 2097152"),
        ({"hidden_size": 2**40, "vocab_size": 2**40}, "limit"),
    ],
)
def test_bad_configs(changes, message):
    with pytest.raises(ValueError, match=message):
        spec("mixtral", **changes)


def test_a_model_from_shapes_is_frozen_throughout():
    shapes = {"a": [2, 3], "steps": []}
    model = ModelSpec.from_shapes(shapes, dtypes={"st*": "int64"}, tied={"b": "a"})
    shapes["a"].append(4)
    assert dict(model.shapes) == {"a": (2, 3), "steps": ()}
    assert (model.dtype_of("b"), model.dtype_of("steps"), model.numel) == ("float32", "int64", 7)
    assert {model, pickle.loads(pickle.dumps(model))} == {model}
    assert len(weights(model)) == 2
    with pytest.raises(TypeError):
        model.dtypes["a"] = "int8"
    with pytest.raises(ValueError, match="matches no tensor"):
        ModelSpec.from_shapes(shapes, dtypes={"typo": "int64"})


def test_shared_experts_of_a_family_are_used_or_refused():
    shared = {
        f"model.layers.{{layer}}.mlp.shared_expert.{x}_proj": f"shared_{x}"
        for x in ("gate", "up", "down")
    }
    base = pydist.Family.builtin("qwen3_moe")
    family = base.model_copy(update={"modules": {**base.modules, **shared}})
    with pytest.raises(pydist.PydistError, match="has shared experts, and the config has neither"):
        pydist.ModelSpec.from_hf_config(config("qwen3_moe"), family=family)
    values = config("qwen3_moe", shared_expert_intermediate_size=7)
    shapes = pydist.ModelSpec.from_hf_config(values, family=family).shapes
    assert shapes["model.layers.1.mlp.shared_expert.up_proj.weight"] == (7, 20)
