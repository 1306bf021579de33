"""A mapping is used as given, so one that no longer holds its module's weights is refused."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import pydist
from pydist import Resharder, plan_reshard
from tests.models import assert_same
from tests.ranks import on_ranks


@on_ranks(1)
def test_parameters_that_fsdp2_gathered_for_a_forward_pass(rank):
    module = fully_shard(nn.Linear(4, 4))
    layout, sharded = pydist.layout_of(module), dict(module.named_parameters())
    loss = module(torch.ones(4)).sum()
    gathered = dict(module.named_parameters())
    loss.backward()
    (optimizer := torch.optim.SGD(module.parameters(), lr=1)).step()
    resharder, target = Resharder(plan_reshard(layout, layout)), pydist.allocate(layout, 0)
    with pytest.raises(pydist.PydistError, match="weight has been freed.*pass the module"):
        resharder.run(gathered, target)
    with torch.no_grad():  # A forward pass with no backward leaves the copies in memory.
        module(torch.ones(4))
    resharder.run(gathered, target)  # Until the next step, they are right.
    assert_same(target, {name: p.full_tensor() for name, p in sharded.items()})
    with pytest.raises(pydist.PydistError, match="destination's weight, bias is a copy"):
        resharder.run(target, gathered)
    optimizer.step()
    with pytest.raises(pydist.PydistError, match="weight, bias is a copy.*pass the module"):
        resharder.run(gathered, target)
    for source in (module, sharded):
        resharder.run(source, target)
        assert_same(target, {name: p.full_tensor() for name, p in module.named_parameters()})


@on_ranks(1)
def test_shards_that_are_written_behind_a_gathered_copy(rank):
    module = fully_shard(nn.Linear(4, 4))
    layout, shards = pydist.layout_of(module), module.state_dict()
    resharder, zeros = Resharder(plan_reshard(layout, layout)), pydist.allocate(layout, 0)
    resharder.run(zeros, shards)
    with torch.no_grad():
        module(torch.ones(4))
        zeros["bias"].fill_(3)
        with pytest.raises(pydist.PydistError, match="hidden behind a copy.*pass the module"):
            resharder.run(zeros, shards)
        resharder.run(zeros, module)
        assert module(torch.zeros(4)).tolist() == [3] * 4


@pytest.mark.parametrize("replace", ["data", "parameter"])
def test_a_flat_view_that_its_parameter_has_left(replace):
    flat = pydist.flatten_module(module := nn.Linear(4, 4))
    layout = pydist.layout_of(module)
    resharder, target = Resharder(plan_reshard(layout, layout)), pydist.allocate(layout, 0)
    resharder.run(flat, target)
    if replace == "data":
        module.bias.data = torch.ones(4)
    else:
        module.bias = nn.Parameter(torch.ones(4))
    with pytest.raises(pydist.PydistError, match="source's bias is a view.*pass the module"):
        resharder.run(flat, target)
    resharder.run(module, target)
    assert_same(target, module.state_dict())


SPOILT = {
    "shape": (lambda t: t.view(2, 8), "has shape"),
    "dtype": (lambda t: t.view(torch.int32), "has dtype"),
    "lazy": (torch._neg_view, "lazy view"),
    "meta": (lambda t: t.to("meta"), "on meta"),
    "sparse": (torch.Tensor.to_sparse, "sparse"),
    "no tensor": (torch.Tensor.numpy, "must be a tensor"),
    "freed": (lambda t: (t.untyped_storage().resize_(0), t)[1], "has been freed"),
    "shrunk": (lambda t: (t.untyped_storage().resize_(8), t)[1], "has been freed"),
}


@pytest.mark.parametrize("how", SPOILT)
@pytest.mark.parametrize("side", [0, 1])
def test_a_repeated_run_checks_as_much_as_the_first(how, side):
    ends = [{"w": torch.rand(4, 4), "b": torch.rand(4)} for _ in range(2)]
    resharder = Resharder(plan_reshard(layout := pydist.layout_of(ends[0]), layout))
    for _ in range(2):
        resharder.run(*ends)
    ends[side]["w"] = SPOILT[how][0](ends[side]["w"])
    with pytest.raises(pydist.PydistError, match=SPOILT[how][1]):
        resharder.run(*ends)


def test_a_repeated_run_follows_strides_and_addresses():
    src, dst = {"w": torch.rand(4, 4)}, {"w": torch.rand(4, 4)}
    resharder, kept = Resharder(plan_reshard(layout := pydist.layout_of(src), layout)), []
    for change in (torch.clone, torch.t, torch.t, torch.rand_like, lambda t: t[:1].expand(4, 4)):
        kept.append(src["w"])
        src["w"] = change(src["w"])
        resharder.run(src, dst)
        assert_same(dst, src)
    src["w"] = torch.rand(4, 4, dtype=torch.complex64)
    resharder = Resharder(plan_reshard(layout := pydist.layout_of(src), layout))
    resharder.run(src, dst := pydist.allocate(layout, 0))
    with pytest.raises(pydist.PydistError, match="lazy view"):
        resharder.run({"w": src["w"].conj()}, dst)


def test_a_module_that_begins_to_hand_out_copies():
    source, target = nn.Linear(2, 2), nn.Linear(2, 2)
    resharder = Resharder(plan_reshard(layout := pydist.layout_of(source), layout))
    resharder.run(source, target)
    target.register_state_dict_post_hook(
        lambda _, found, *__: found.update(bias=nn.Parameter(found["bias"].detach().clone()))
    )
    for _ in range(2):
        with pytest.raises(pydist.PydistError, match="bias is a copy"):
            resharder.run(source, target)
