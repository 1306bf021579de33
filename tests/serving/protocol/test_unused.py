"""Which of a trainer's tensors an engine may go without."""

import json

import pytest

from pydist import ModelSpec
from pydist.serving.protocol.unused import Untrained, missed

USED = ["model.embed_tokens.weight", "model.layers.0.mlp.weight", "model.layers.1.mlp.weight"]
DRAFTS = {"text_config": {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}}


def spec(names, config=None):
    model = ModelSpec.from_shapes(dict.fromkeys(names, (2,)))
    return model.model_copy(update={"config_json": config and json.dumps(config)})


@pytest.mark.parametrize(
    ("name", "facts", "is_missed"),
    [
        ("v_head.weight", {}, True),
        ("v_head.0.weight", {"frozen": True}, False),
        ("reward_mean", {}, True),
        ("reward_mean", {"buffer": True}, False),
        ("model.layers.0.rotary_emb.inv_freq", {}, False),
        ("model.layers.0.q_norm.weight", {}, True),
        ("model.layers.0.q_norm.weight", {"frozen": True}, True),
        ("model.layers.2.mlp.weight", {"frozen": True}, True),
        ("model.layers.2.mlp.weight", {"config": DRAFTS}, False),
        ("model.layers.3.mlp.weight", {"config": DRAFTS}, True),
        ("mtp.layers.0.mlp.weight", {}, False),
        ("model.visual.blocks.0.weight", {}, False),
        ("model.visual.extra.weight", {"used": ["model.visual.blocks.0.weight"]}, True),
        ("lm_head.weight", {}, True),
        ("lm_head.weight", {"is_native": True}, False),
    ],
)
def test_an_unused_tensor(name, facts, is_missed):
    model = spec([*USED, *facts.get("used", ()), name], facts.get("config"))
    untrained = Untrained(*({name} if key in facts else set() for key in ("buffer", "frozen")))
    checkpoint = model if "is_native" in facts else spec(USED)
    assert missed([name], model, untrained, checkpoint) == ([name] if is_missed else [])
