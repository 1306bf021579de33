"""Megatron's settings that change what its weights mean, and not their shapes."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import pydist
from pydist import MegatronLayout, PydistError, Resharder, TorchLayout, plan_reshard
from tests.models import assert_same, spec, weights

MOE = spec("qwen3_moe", moe_intermediate_size=8)
EXPERTS = "decoder.layers.0.mlp.experts."


def as_module(layout, **settings):
    module = nn.Module()
    module.config = SimpleNamespace(**{"layernorm_zero_centered_gamma": False} | settings)
    for name, tensor in pydist.shard_state_dict(weights(layout.model), layout, 0).items():
        owner = module
        for part in name.split(".")[:-1]:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        owner.register_buffer(name.rpartition(".")[2], tensor)
    return module


def send(module, src, dst, target=None):
    target = target or pydist.allocate(dst, 0)
    Resharder(plan_reshard(src, dst)).run(module, target)
    return target


@pytest.mark.parametrize(
    ("layer_spec", "grouped", "name"),
    [
        ("te", None, "linear_fc1.weight1"),
        ("te", False, "local_experts.1.linear_fc1.weight"),
        ("local", None, "local_experts.1.linear_fc1.weight"),
        ("local", True, "linear_fc1.weight1"),
    ],
)
def test_the_experts_form_is_its_own_option(layer_spec, grouped, name):
    shapes = MegatronLayout(model=MOE, layer_spec=layer_spec, grouped_experts=grouped).shapes(0)
    assert EXPERTS + name in shapes
    assert any("layer_norm_weight" in key for key in shapes) == (layer_spec == "te")


def test_gate_and_up_alternate_within_each_ranks_share():
    full, stem = weights(MOE), "model.layers.0.mlp.experts.0."
    gate, up = (full[f"{stem}{role}_proj.weight"] for role in ("gate", "up"))
    layout = MegatronLayout(model=MOE, tp=2, glu_interleave=2)
    held = pydist.shard_state_dict(full, layout, 1)[EXPERTS + "linear_fc1.weight0"]
    assert held.equal(torch.cat([gate[4:6], up[4:6], gate[6:8], up[6:8]]))
    with pytest.raises(ValueError, match="cannot divide the 4 rows"):
        layout.model_copy(update={"glu_interleave": 8})


@pytest.mark.parametrize(
    "setting",
    [
        {"moe_mlp_glu_interleave_size": 2},
        {"moe_single_grouped_weight": True},
        {"layernorm_zero_centered_gamma": True},
    ],
)
def test_a_setting_that_the_layout_does_not_describe_is_refused(tmp_path, setting):
    module = as_module(src := MegatronLayout(model=MOE), **setting)
    with pytest.raises(PydistError, match=next(iter(setting))):
        send(module, src, TorchLayout(model=MOE))
    with pytest.raises(PydistError, match=next(iter(setting))):
        pydist.save_checkpoint(tmp_path, src, module)


def test_settings_that_both_sides_share():
    layout = MegatronLayout(model=MOE, glu_interleave=2)
    settings = {"moe_mlp_glu_interleave_size": 2, "layernorm_zero_centered_gamma": True}
    actor, reference = (as_module(layout, **settings) for _ in range(2))
    for tensor in reference.buffers():
        tensor.zero_()
    assert_same(send(actor, layout, layout, reference).state_dict(), actor.state_dict())
    reference.config.layernorm_zero_centered_gamma = False
    with pytest.raises(PydistError, match="off by one"):
        send(actor, layout, layout, reference)
