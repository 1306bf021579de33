"""A mapping is used as given, so one that no longer holds its module's weights is warned of."""

import warnings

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
    optimizer.step()
    with pytest.warns(UserWarning, match="weight, bias is a copy.*pass the module"):
        resharder.run(gathered, target)
    for source in (module, sharded):
        with warnings.catch_warnings(action="error"):
            resharder.run(source, target)
        assert_same(target, {name: p.full_tensor() for name, p in module.named_parameters()})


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
    with pytest.warns(UserWarning, match="source's bias is a view.*pass the module"):
        resharder.run(flat, target)
    resharder.run(module, target)
    assert_same(target, module.state_dict())
