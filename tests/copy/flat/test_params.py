import copy
import io
import pickle

import pytest
import torch
from torch import nn

import pydist
from pydist import PydistError, flatten_module
from tests.models import assert_same, config, transformers_model


def tied_model():
    return transformers_model(config(hidden_size=24, tie_word_embeddings=True))


def test_training_goes_on_as_before():
    models = [tied_model(), tied_model()]
    optimizers = [torch.optim.Adam(model.parameters(), lr=0.1) for model in models]
    tokens = torch.arange(12).view(2, 6)
    for step in range(3):
        for model in models:
            model(tokens, labels=tokens).loss.backward()
        if step == 1:
            flat = flatten_module(models[1], dp_size=3, bucket_size=500, param_align=8)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    (spec,), (buffer,) = flat.specs.values(), flat.buffers.values()
    assert models[1].lm_head.weight is models[1].model.embed_tokens.weight
    assert len(spec.buckets) > 1
    for name, tensor in models[0].state_dict().items():
        span = spec.params[name]
        assert buffer[span.start_idx : span.end_idx].equal(tensor.flatten())
        assert flat[name].data_ptr() == models[1].get_parameter(name).data_ptr()


def test_parameters_that_share_their_data_stay_shared():
    module = nn.Sequential(nn.Linear(3, 2, bias=False), nn.Linear(3, 2, bias=False))
    module[1].weight.data = before = module[0].weight.data
    assert flatten_module(module).buffers[torch.float32].equal(before.flatten())
    assert module[1].weight.data_ptr() == module[0].weight.data_ptr() != before.data_ptr()


def test_a_buffer_for_each_dtype_with_zeros_between():
    module = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1).bfloat16().requires_grad_(False))
    before = copy.deepcopy(module.state_dict())
    flat = flatten_module(module, param_align=4, dp_size=7)
    assert flat.buffers[torch.float32].tolist() == [
        *before["0.bias"].tolist(),
        0,
        0,
        *before["0.weight"].flatten().tolist(),
        0,
        0,
        0,
        0,
    ]
    assert len(flat.buffers[torch.bfloat16]) == 7
    assert [p.requires_grad for p in module.parameters()] == [True, True, False, False]


@pytest.mark.parametrize("state", ["meta", "freed", "replaced"])
def test_allocating_for_a_module_without_values(state):
    with torch.device("meta" if state == "meta" else "cpu"):
        module = tied_model()
    params = dict(module.named_parameters())
    shapes = {name: param.shape for name, param in params.items()}
    for param in params.values():
        if state == "freed":
            param.untyped_storage().resize_(0)
        elif state == "replaced":
            param.data = torch.empty(0)
    options = {"shapes": shapes} if state == "replaced" else {}
    with pytest.raises(PydistError, match="allocate_only=True"):
        flatten_module(module, **options)
    flatten_module(module, allocate_only=True, **options).buffers[torch.float32].fill_(3)
    assert module.lm_head.weight is module.model.embed_tokens.weight
    for name, param in module.named_parameters():
        assert param is params[name]
        assert (type(param), param.requires_grad) == (nn.Parameter, True)
        assert param.equal(torch.full(shapes[name], 3.0))


def test_allocate_aligns_every_dtype():
    dtypes = {"a": "bfloat16", "b": "float32", "c": "bool", "d": "int64", "e": "bfloat16"}
    model = pydist.ModelSpec.from_shapes(
        {"a": [5], "b": [2], "c": [3], "d": [1], "e": [3]}, dtypes=dtypes, tied={"f": "a"}
    )
    flat = pydist.allocate(pydist.TorchLayout(model=model), 0)
    assert {name: str(flat[name].dtype)[6:] for name in dtypes} == dtypes
    assert all(t.data_ptr() % 16 == 0 and not t.any() for t in flat.values())
    assert flat["f"] is flat["a"]
    assert len(flat.buffers) == 4


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "travel", [copy.deepcopy, through_a_file, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_flat_params_travel_with_each_buffer_once(travel):
    shapes = {f"w{i}": (32, 32) for i in range(100)} | {"steps": ()}
    model = pydist.ModelSpec.from_shapes(shapes, dtypes={"steps": "int64"}, tied={"head": "w0"})
    flat = pydist.allocate(pydist.TorchLayout(model=model), 0)
    flat.buffers[torch.float32].normal_()
    other = travel(flat)
    assert_same(other, flat)
    assert list(other) == list(flat)
    other.buffers[torch.float32].zero_()
    assert (other["head"].any(), flat["head"].any()) == (False, True)
    assert len(pickle.dumps(flat)) < 1.1 * flat.buffers[torch.float32].nbytes
