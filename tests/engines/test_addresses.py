"""Whatever an engine's steps bind to new memory ends at the address that a graph has kept."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pydist import PydistError
from pydist.serving.worker.addresses import Addresses

CPU = torch.device("cpu")


def load(model, value):
    """As engines' steps after loading do it, every tensor is made anew."""
    layer = model[0]
    layer.weight.data = torch.full((2, 2), value)
    layer.bias = nn.Parameter(torch.full((2,), value))
    layer.absorbed = torch.full((3, 2), value).T
    layer.scales = torch.tensor([value]).expand(4)
    layer.method = SimpleNamespace(kernel=SimpleNamespace(workspace=torch.full((5,), value)))
    layer.method.layer = layer


def tensors_of(model):
    layer = model[0]
    return [layer.weight, layer.bias, layer.absorbed, layer.scales, layer.method.kernel.workspace]


@pytest.mark.parametrize("is_built_for_inference", [False, True])
@pytest.mark.parametrize("is_updated_for_inference", [False, True])
def test_new_values_end_at_the_old_addresses(is_built_for_inference, is_updated_for_inference):
    model = nn.Sequential(nn.Linear(2, 2))
    with torch.inference_mode(is_built_for_inference):
        load(model, 0.0)
    shared_with_a_draft = tensors_of(model)
    captured = [tensor.data for tensor in shared_with_a_draft]
    addresses = Addresses(model, CPU)
    for value in (1.0, 2.0):
        with torch.inference_mode(is_updated_for_inference):
            # The first attempt fails before it has put anything back.
            for _ in range(2):
                addresses.note()
                load(model, value)
            addresses.restore(has_graphs=True)
        for live, memory, drafts in zip(
            tensors_of(model), captured, shared_with_a_draft, strict=True
        ):
            assert (live.data_ptr(), live.stride()) == (memory.data_ptr(), memory.stride())
            assert (memory == value).all()
            assert live is drafts


@pytest.mark.parametrize("new", [None, torch.ones(7), torch.ones(2, 3, dtype=torch.int8)])
def test_what_cannot_be_put_back_is_refused_only_under_graphs(new):
    model = nn.Sequential(nn.Linear(2, 2))
    load(model, 0.0)
    addresses = Addresses(model, CPU)
    for _ in range(2):
        addresses.note()
        model[0].absorbed = new
        with pytest.raises(PydistError, match=r"dropped or reshaped 0\.absorbed, so its CUDA"):
            addresses.restore(has_graphs=True)
    addresses.restore(has_graphs=False)
    assert model[0].absorbed is new
