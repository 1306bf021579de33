"""A transformers module has the names that it is saved under, and its live names still match."""

import pickle

import pytest
import torch

import pydist
from pydist import Layout, Piece, TorchLayout, VllmLayout, layout_of, plan_reshard, simulate
from tests.models import assert_same, config, spec, transformers_model

FUSED, ROUTER = "model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.gate.weight"


@pytest.fixture(scope="module")
def module():
    return transformers_model(config("mixtral"))


def test_it_is_a_source_for_an_engine_with_no_model_given(module, tmp_path):
    layout, engine = layout_of(module), VllmLayout(model=spec("mixtral"), tp=2)
    assert dict(layout.model.shapes) == dict(engine.model.shapes)
    assert Layout.from_json(layout.to_json()) == pickle.loads(pickle.dumps(layout)) == layout
    module.save_pretrained(tmp_path)
    for rank, shard in simulate(plan_reshard(layout, engine), {0: module}).items():
        assert_same(shard, pydist.load_checkpoint(tmp_path, engine, rank=rank))


def test_plans_with_layouts_that_have_live_names(module):
    state = module.state_dict()
    for src, dst in (module, state), (state, module):
        layouts = layout_of(src), layout_of(dst)
        assert_same(simulate(plan_reshard(*layouts), {0: src})[0], state)
        assert set(simulate(plan_reshard(*layouts, only=FUSED), {0: src})[0]) == {FUSED}
    assert_same(pydist.shard_state_dict(state, layout_of(module), 0), state)


def test_live_names_in_patterns(module):
    state, model = module.state_dict(), layout_of(module).model
    dst = TorchLayout(model=model, dp=3, fsdp=True, dtypes={"*.mlp.gate.weight": "bfloat16"})
    plan = plan_reshard(layout_of(module), dst, only=[ROUTER, "*.0.mlp.experts.gate_up_proj"])
    wanted = {FUSED: state[FUSED][2:], ROUTER: state[ROUTER][2:].bfloat16()}
    assert_same(simulate(plan, {0: module})[1], wanted)
    assert model.dtype_of(FUSED) == "float32"


def test_pieces_of_live_tensors(module):
    dst = Layout.from_pieces(
        layout_of(module).model, {0: [Piece(FUSED, (1, 0, 0), (1, 96, 20), "e")]}
    )
    got = simulate(plan_reshard(layout_of(module), dst), {0: module})[0]
    assert_same(got, {"e": module.state_dict()[FUSED][1:2]})


def test_the_module_is_left_as_it_was(module):
    before, state = dict(module.named_parameters()), torch.get_rng_state()
    layout_of(module)
    assert all(parameter is before[name] for name, parameter in module.named_parameters())
    assert getattr(module, "_weight_conversions", None) is None
    assert torch.get_rng_state().equal(state)
