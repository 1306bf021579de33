"""Two configs are refused exactly when transformers computes different logits with them."""

import json
import sys

import pytest
import torch
import transformers

from pydist import PydistError
from pydist.core.models.function import differences
from pydist.integrations.transformers.same_function import check_same_function

SIDES = ("the trainer", "the engine")
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_hidden_layers": 2,
    "vocab_size": 64,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
DYNAMIC = {"rope_scaling": {"type": "dynamic", "factor": 2.0}}
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}

# The model type, what both configs have, what the second changes, and the setting to be named.
CASES = [
    ("llama", {}, {"rope_theta": 1e6}, "rope_theta"),
    ("llama", {"rope_theta": 1e6}, {"rope_parameters": {"rope_theta": 1e4}}, "rope_theta"),
    ("llama", {}, {"rope_scaling": YARN}, "rope_scaling"),
    ("llama", {"rope_scaling": YARN}, {"rope_scaling": YARN | {"factor": 2.0}}, "rope_scaling"),
    ("llama", DYNAMIC, {"max_position_embeddings": 8}, "max_position_embeddings"),
    ("llama", {}, {"rms_norm_eps": 1e-2}, "rms_norm_eps"),
    ("llama", {}, {"hidden_act": "gelu"}, "hidden_act"),
    ("llama", {"hidden_act": "gelu_new"}, {"model_type": "gemma"}, "model_type"),
    ("qwen2", {}, WINDOW, "sliding_window"),
    ("qwen2", WINDOW, {"max_window_layers": 0}, "layer_types"),
    ("mistral", {"sliding_window": None}, {"sliding_window": 4}, "sliding_window"),
    ("gemma2", {}, {"final_logit_softcapping": None}, "final_logit_softcapping"),
    ("gemma2", {}, {"query_pre_attn_scalar": 8}, "query_pre_attn_scalar"),
    ("gemma3_text", {}, {"rope_local_base_freq": 10.0}, "rope_theta"),
    ("granite", {}, {"residual_multiplier": 0.5}, "residual_multiplier"),
    ("phi", {}, {"partial_rotary_factor": 1.0}, "partial_rotary_factor"),
    ("qwen3_moe", EXPERTS, {"num_experts_per_tok": 1}, "num_experts_per_tok"),
    ("qwen3_moe", EXPERTS, {"norm_topk_prob": True}, "norm_topk_prob"),
    ("llama", {}, {"rope_theta": 10000, "rms_norm_eps": 1e-6, "rope_scaling": None}, None),
    ("llama", {"rope_theta": 1e6}, {"rope_parameters": {"rope_theta": 1e6}}, None),
    ("llama", {"rope_scaling": YARN}, {"rope_scaling": YARN | {"beta_fast": 32}}, None),
    ("llama", {}, {"rope_scaling": YARN | {"factor": 1.0}}, None),
    ("llama", {}, {"rope_scaling": {"type": "linear", "factor": 1.0}}, None),
    ("llama", {}, {"max_position_embeddings": 128, "use_cache": False, "eos_token_id": 5}, None),
    ("llama", {}, {"attention_dropout": 0.5, "initializer_range": 1.0, "pretraining_tp": 2}, None),
    ("llama", {"note": "a", "step": 1}, {"note": "b", "step": 2, "hidden_act": "swish"}, None),
    ("llama", {}, {"model_type": "mistral", "sliding_window": None}, None),
    ("qwen2", {}, {"sliding_window": 4, "max_window_layers": 1}, None),
    ("qwen2", {}, WINDOW | {"max_window_layers": 2}, None),
    ("mistral", {"sliding_window": None}, {"sliding_window": 64}, None),
    ("gemma3_text", {}, {"rope_local_base_freq": 1e4}, None),
    ("qwen3_moe", EXPERTS, {"router_aux_loss_coef": 0.5, "output_router_logits": True}, None),
]


def model_of(values):
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(values)))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(("model_type", "both", "change", "name"), CASES)
def test_a_config_is_refused_if_and_only_if_the_logits_change(model_type, both, change, name):
    ours = {"model_type": model_type, "tie_word_embeddings": False} | SIZES | both
    theirs = ours | change
    torch.manual_seed(0)
    trainer, engine = model_of(ours), model_of(theirs)
    engine.load_state_dict(trainer.state_dict())
    tokens = torch.arange(24)[None]
    assert torch.allclose(trainer(tokens).logits, engine(tokens).logits, atol=1e-5) == (not name)

    for pair in [(ours, theirs), (trainer.config, theirs), (engine.config, json.dumps(ours))]:
        if name is None:
            check_same_function(*pair, sides=SIDES)
            continue
        with pytest.raises(PydistError, match=f"{name}.* for the trainer .*allow_different"):
            check_same_function(*pair, sides=SIDES, allow_different="use_cache")
        check_same_function(*pair, sides=SIDES, allow_different=[name])


def test_a_multimodal_config_compares_with_its_language_model():
    whole = transformers.Gemma3Config(text_config=SIZES)
    check_same_function(whole, transformers.Gemma3TextConfig(**SIZES), sides=SIDES)
    other = transformers.Gemma3TextConfig(**SIZES, rms_norm_eps=0.1)
    with pytest.raises(PydistError, match="rms_norm_eps is 1e-06 for the trainer and 0.1 for"):
        check_same_function(whole, other, sides=SIDES)

    other = transformers.Gemma3Config(text_config=SIZES, vision_config={"layer_norm_eps": 0.1})
    with pytest.raises(PydistError, match=r"vision_config\.layer_norm_eps"):
        check_same_function(whole, other, sides=SIDES)
    check_same_function(whole, other, sides=SIDES, allow_different="vision_config")


@pytest.mark.parametrize("has_transformers", [True, False])
def test_an_unknown_architecture_is_compared_by_what_both_state(has_transformers, monkeypatch):
    if not has_transformers:
        monkeypatch.setitem(sys.modules, "transformers", None)
    ours = {
        "model_type": f"new{has_transformers}",
        "rope_theta": 1e4,
        "depth_gain": 2,
        "dtype": "a",
    }
    same = ours | {"rope_parameters": {"rope_theta": 10000}, "dtype": "b", "extra": 1}
    check_same_function(ours, same, sides=SIDES)
    with pytest.raises(PydistError, match="depth_gain is 2 for the trainer and 3 for the engine"):
        check_same_function(ours, same | {"depth_gain": 3}, sides=SIDES)


def test_the_names_that_engines_give_to_deepseeks_scaling():
    def config(**parameters):
        return {"model_type": "deepseek_v3", "rope_parameters": {"rope_theta": 1e4} | parameters}

    renamed = {"rope_type": "deepseek_yarn"}
    check_same_function(config(), config(**renamed), sides=SIDES)
    check_same_function(config(**YARN), config(**YARN | renamed), sides=SIDES)
    with pytest.raises(PydistError, match="rope_scaling"):
        check_same_function(config(), config(**YARN | renamed), sides=SIDES)


def test_a_window_beyond_the_longest_sequence_hides_nothing():
    ours, theirs = {"sliding_window": 16}, {"sliding_window": None}
    assert differences(ours, theirs, max_length=16) == []
    assert differences(ours, theirs, max_length=17) == [("sliding_window", 16, None)]


@pytest.mark.parametrize("given", [True, None, [1]])
def test_allow_different_takes_only_names(given):
    with pytest.raises(PydistError, match="allow_different takes names"):
        check_same_function(None, None, sides=SIDES, allow_different=given)
