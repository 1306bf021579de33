import gc
import weakref

import pytest

from pydist import BlockFp8, ModelSpec, PydistError, VllmLayout
from pydist.core.memo import remembered


def counted():
    calls = []

    @remembered
    def function(owner, argument):
        calls.append(argument)
        return ModelSpec.from_shapes({"result": (len(calls),)})

    return function, calls


def test_equal_arguments_share_a_result_and_changed_ones_do_not():
    function, calls = counted()
    owner, argument = ModelSpec.from_shapes({"w": (1,)}), {"a": 1, "b": 2}
    first = function(owner, argument)
    assert function(owner, {"a": 1, "b": 2}) is first
    assert function(owner, {"b": 2, "a": 1}) is not first
    argument["a"] = 3
    assert function(owner, argument) is not first
    assert len(calls) == 3
    assert owner == ModelSpec.from_shapes({"w": (1,)})


def test_few_results_are_kept_and_they_go_with_their_owner():
    function, _ = counted()
    owner = ModelSpec.from_shapes({"w": (1,)})
    results = [weakref.ref(function(owner, number)) for number in range(20)]
    gc.collect()
    assert sum(result() is not None for result in results) == 4
    del owner
    gc.collect()
    assert not any(result() for result in results)


def test_too_many_scales_are_refused_before_any_tensor_is_listed():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    counts = {"num_hidden_layers": 60, "num_attention_heads": 1, "num_experts": 8000}
    config = {"model_type": "qwen3_moe", "vocab_size": 8, "num_key_value_heads": 1}
    model = ModelSpec.from_hf_config(config | sizes | counts)
    with pytest.raises(PydistError, match="with its FP8 scales, the model is over the limit"):
        VllmLayout(model=model).quantized(BlockFp8())
    assert "_catalog" not in vars(model)
