"""What is sent of a peft model is what peft's own merge would leave."""

import copy

import pytest
import torch

import pydist
from pydist.tensors.weights.adapters import with_adapters_merged
from tests.models import config, transformers_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]


def adapted(kind="llama", method="LoraConfig", **options):
    import peft

    options |= {"r": 2, "lora_alpha": 5, "init_lora_weights": False} if "Lora" in method else {}
    model = transformers_model(config(kind, hidden_size=16, tie_word_embeddings=False))
    return peft.get_peft_model(model, getattr(peft, method)(**options))


def assert_merged(model):
    before = copy.deepcopy(model)
    ours = with_adapters_merged(model)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    theirs = before.merge_and_unload()
    torch.testing.assert_close(dict(ours.state_dict()), dict(theirs.state_dict()))
    assert pydist.layout_of(with_adapters_merged(model, values=False)).shapes(0) == (
        pydist.layout_of(theirs).shapes(0)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["lm_head"]},
        {"kind": "gpt2", "target_modules": ["c_attn"], "fan_in_fan_out": True},
    ],
)
def test_it_equals_pefts_merge(options):
    model = adapted(**options)
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad
    assert_merged(model)


def test_only_adapters_that_are_active_and_not_yet_merged_count():
    model = adapted(target_modules=["q_proj"])
    model.add_adapter("other", model.peft_config["default"])
    model.set_adapter("other")
    assert_merged(model)
    wanted = with_adapters_merged(model).state_dict()
    model.merge_adapter()
    torch.testing.assert_close(with_adapters_merged(model).state_dict(), wanted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["q_proj"], "use_dora": True}, "cannot merge .*q_proj.*DoRA"),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [1]}, "cannot merge .*embed"),
        ({"method": "IA3Config"}, "type IA3; only LoRA"),
    ],
)
def test_what_cannot_be_merged_is_refused(options, message):
    with pytest.raises(pydist.PydistError, match=message):
        with_adapters_merged(adapted(**options))
