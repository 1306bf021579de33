"""Every kind of bad model is refused by every entry, and its valid neighbour by none."""

import json

import pytest
import torch
from torch import nn
from torch.distributed import fsdp

import pydist
from pydist import Layout, MegatronLayout, ModelSpec, PydistError
from tests import entries
from tests.architectures.megatron_rank import gpt_model, on_the_cpu
from tests.entries import assert_refused, assert_refused_once_spoilt, assert_taken
from tests.models import fitting_config as config
from tests.models import transformers_model
from tests.ranks import on_ranks

SIZES = {"hidden_size": 32, "rms_norm_eps": 1e-6, "max_position_embeddings": 16}
SKIPPING = (entries.engines, entries.publisher, entries.checkpoint)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))


def parameters(module):
    return {name: parameter.detach().clone() for name, parameter in module.named_parameters()}


@pytest.mark.parametrize("as_mapping", [False, True])
@pytest.mark.parametrize(("value", "message"), [(torch.nan, "NaN"), (-torch.inf, "infinit")])
def test_a_weight_that_is_not_finite(tmp_path, as_mapping, value, message):
    module = network()
    weights = module.state_dict() if as_mapping else module

    def spoil():
        module[2].weight.data[1, 3] = value

    assert_refused_once_spoilt(tmp_path, f"2.weight .*{message}", weights, spoil)


@pytest.mark.parametrize("as_mapping", [False, True])
def test_masks_and_bounds_may_be_infinite(tmp_path, as_mapping):
    module = network()
    module.register_buffer("causal", torch.full((3, 3), -torch.inf).triu(1))
    module.register_buffer("padding_mask", torch.full((3,), -torch.inf))
    module.register_buffer("bound", torch.tensor(torch.inf))
    assert_taken(tmp_path, module.state_dict() if as_mapping else module, module.state_dict())


def test_a_value_that_float16_cannot_hold(tmp_path):
    module = network()
    module[0].weight.data[1, 0] = -6e4
    publisher = pydist.Publisher(tmp_path, module, dtype="float16")
    publisher.publish(1)
    module[0].weight.data[1, 0] = -7e4
    with pytest.raises(PydistError, match="0.weight has a value too large for float16"):
        publisher.publish(2)


@pytest.mark.parametrize("as_mapping", [False, True])
def test_a_parameter_that_is_added_later(tmp_path, as_mapping):
    weights = network().state_dict() if as_mapping else network()
    layout, wanted = pydist.layout_of(weights), parameters(network())

    def spoil():
        if as_mapping:
            weights["v_head.weight"] = torch.ones(1, 2)
        else:
            weights.add_module("v_head", nn.Linear(2, 1, bias=False))

    message = "no place for the parameters v_head.weight.*skip="
    assert_refused_once_spoilt(tmp_path / "bad", message, weights, spoil, layout=layout)
    assert_taken(tmp_path / "meant", weights, wanted, SKIPPING, layout=layout, skip="v_head.*")


@pytest.mark.parametrize("with_model", [False, True])
def test_a_skipped_head_is_not_published_and_not_judged(tmp_path, with_model):
    module = transformers_model(config())
    model, wanted = ModelSpec.from_hf_config(module.config), parameters(module)
    module.add_module("v_head", nn.Linear(2, 1))
    module.v_head.weight.data.fill_(torch.nan)
    options = {"skip": ["v_head.*"], "model": model if with_model else None}
    assert_taken(tmp_path, module, wanted, SKIPPING[:2], **options)
    assert pydist.read_model(tmp_path / "publisher").shapes == model.shapes
    with pytest.raises(PydistError, match="skip must be patterns"):
        pydist.Publisher(tmp_path / "other", module, skip=[module.v_head])


def test_tensors_without_values(tmp_path):
    assert_refused(tmp_path, "on meta", network().to("meta"))
    assert_refused(tmp_path, "weight, bias has no shape yet", nn.LazyLinear(2))


def test_a_layout_of_another_model(tmp_path):
    layout = pydist.layout_of(nn.Linear(4, 6))
    assert_refused(tmp_path, r"has shape \(2, 4\)", nn.Linear(4, 2), layout=layout)
    assert_refused(tmp_path, "has rank 1, but the group has 1", {}, layout=layout.with_ranks([1]))


def test_a_view_that_its_parameter_has_left(tmp_path):
    flat = pydist.flatten_module(module := nn.Linear(4, 4))

    def spoil():
        module.bias.data = torch.ones(4)

    assert_refused_once_spoilt(tmp_path, "bias is a view", dict(flat), spoil)


@on_ranks(2)
def test_replicas_that_differ(rank, tmp_path):
    message = "0.weight.* differs between ranks 0 and 1"
    assert_refused(tmp_path / "stages", message, network(seed=rank))
    assert_refused(tmp_path / "stages", message, network(seed=rank).state_dict())

    module = network()
    module(torch.randn(8, 4) + rank)  # Each replica now has statistics of its own.
    assert_taken(tmp_path / "module", module, parameters(module))
    assert_taken(tmp_path / "mapping", module.state_dict(), parameters(module))

    def drift():
        module[0].weight.data += rank

    assert_refused_once_spoilt(tmp_path / "drift", message, module, drift)


@on_ranks(2)
def test_replicas_of_many_tensors_are_compared_in_turns(rank):
    weights = {f"w{number}": torch.ones(2) for number in range(40)}
    engines = pydist.connect_engines([], weights)
    engines.update()
    weights["w39"] += rank

    def three_updates():
        for _ in range(3):
            engines.update()

    for call in (three_updates, engines.update):  # A refused turn does not pass by trying again.
        with pytest.raises(PydistError, match="w39 differs"):
            call()


@on_ranks(2)
def test_fsdp2_with_a_layout_whose_ranks_are_swapped(rank, tmp_path):
    torch.manual_seed(0)
    wanted = parameters(module := nn.Linear(4, 6))
    live = pydist.layout_of(fsdp.fully_shard(module))
    listed = Layout.from_pieces(live.model, {each: live.pieces(each) for each in (0, 1)})
    for name, layout in {"live": live, "listed": listed}.items():
        swapped = layout.with_ranks([1, 0])
        assert_refused(tmp_path / "bad", "the layout says|contradicts", module, layout=swapped)
        assert_taken(tmp_path / name, module, wanted, layout=layout)


def traced(module, layout, rank):
    """The same places as `layout`, learnt from a loader for a model that has no family."""
    tensors = {name: x for name, x in module.state_dict().items() if torch.is_tensor(x)}

    def load(stored):
        stored = dict(stored)
        for piece in layout.pieces(rank):
            if piece.tensor:
                box = [slice(a, a + n) for a, n in zip(piece.start, piece.shape, strict=True)]
                place = tensors[piece.local].as_strided(piece.shape, piece.strides, piece.offset)
                place.copy_(stored[piece.tensor][tuple(box)])

    return pydist.trace_layout(tensors, load, model=ModelSpec.from_shapes(layout.model.shapes))


@on_ranks(2)
def test_megatron_with_a_layout_whose_ranks_are_swapped(rank, tmp_path):
    on_the_cpu()
    torch.manual_seed(0)
    reference = transformers_model(config("qwen3", **SIZES))
    model, module = ModelSpec.from_hf_config(reference.config), gpt_model(reference.config, 2)
    table = MegatronLayout(model=model, tp=2, layer_spec="local", padded_vocab=52)
    plan = pydist.plan_reshard(pydist.layout_of(reference), table)
    pydist.Resharder(plan).run(reference, module)
    listed = Layout.from_pieces(model, {each: table.pieces(each) for each in (0, 1)})
    layouts = {"table": table, "listed": listed, "traced": traced(module, table, rank)}
    for name, layout in layouts.items():
        swapped = layout.with_ranks([1, 0])
        assert_refused(tmp_path / "bad", "layout= contradicts", module, layout=swapped)
        assert_taken(tmp_path / name, [module], parameters(reference), layout=layout)

    assert_refused(tmp_path / "bad", "give model=read_model", module)
    other = ModelSpec.from_hf_config(json.loads(model.config_json) | {"rms_norm_eps": 1e-3})
    assert_refused(tmp_path / "bad", "rms_norm_eps", module, model=other)
