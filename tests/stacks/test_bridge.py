"""Part of the Megatron-Bridge sweep, and what is refused there."""

import pytest

import pydist
from tests import ranks
from tests.architectures import against_bridge
from tests.stacks.engines import STACKS

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.skipif("bridge" not in STACKS, reason="not asked for"),
]
GRIDS = {
    "Qwen3NextForCausalLM": "tp, pp, ep",
    "Qwen3_5ForCausalLM": "tp, pp",
    "GptOssForCausalLM": "tp, pp, ep",
    "Qwen2_5_VLForConditionalGeneration": "tp, pp",
}


def check(rank, root):
    found = against_bridge.on_a_rank(rank, GRIDS, root)
    assert found == {name: ("equal", f"TracedLayout with {its}") for name, its in GRIDS.items()}
    from megatron.bridge import AutoBridge

    folder = root / "Qwen3NextForCausalLM"
    auto, model = AutoBridge.from_hf_pretrained(str(folder)), pydist.read_model(folder)
    for changes, message in [
        ({"rotary_interleaved": True}, "has rotary_interleaved=True, and so computes"),
        ({"add_qkv_bias": True}, "linear_qkv.bias"),
        ({"moe_ffn_hidden_size": 64}, "shape"),
    ]:
        with pytest.raises(pydist.PydistError, match=message):
            pydist.connect_engines([], against_bridge.built(auto, tp=2, **changes), model=model)
    pydist.connect_engines([], against_bridge.built(auto, tp=2), model=model).close()


def test_models_that_have_no_table(tmp_path):
    ranks.run(2, check, tmp_path, seconds=500)
