import cmath
import collections
import dataclasses
import types

import pytest
import torch
from torch import nn

import pydist
from pydist import PydistError
from pydist import nn as pnn
from tests.models import config, transformers_model
from tests.ranks import on_ranks


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_real_model_built_on_meta_gives_the_same_logits(name, hub):
    import transformers

    folder, auto = hub(name), transformers.AutoModelForCausalLM
    with torch.device("meta"):
        module = auto.from_config(
            transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32
        )
    pnn.materialize_meta(module)
    pnn.materialize_buffers(module)
    layout = pydist.TorchLayout(model=pydist.read_model(folder), dtype="float32")
    pydist.load_checkpoint(folder, layout, into=module)
    tokens = torch.arange(100, 112)[None]
    assert module.lm_head.weight is module.get_input_embeddings().weight
    with torch.no_grad():
        wanted = auto.from_pretrained(folder, dtype=torch.float32)(tokens).logits
        torch.testing.assert_close(module.eval()(tokens).logits, wanted)


def test_materialize_meta_keeps_what_it_should():
    with torch.device("meta"):
        module = nn.Sequential(
            nn.Linear(2, 3, dtype=torch.float16), nn.BatchNorm1d(3), nn.Linear(3, 1)
        )
    module[0].bias.requires_grad_(False).marker = "kept"
    module[2].weight._fsdp_flattened = True
    module[2].bias = nn.Parameter(torch.tensor([4.0]))
    pnn.materialize_meta(module)
    assert [name for name, t in module.state_dict().items() if t.is_meta] == ["2.weight"]
    bias = module[0].bias
    assert (bias.dtype, bias.requires_grad, bias.marker, module[2].bias.item()) == (
        torch.float16,
        False,
        "kept",
        4,
    )


@on_ranks(2)
def test_materialize_meta_serves_fsdp1(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    with torch.device("meta"):
        module = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
    wrapped = FullyShardedDataParallel(
        module,
        param_init_fn=pnn.materialize_meta,
        device_id=torch.device("cpu"),
        auto_wrap_policy=wrap.ModuleWrapPolicy({nn.Linear}),
    )
    assert wrapped(torch.ones(4)).device.type == "cpu"


@on_ranks(3)
def test_fsdp2_built_on_meta_loads_and_trains(rank, tmp_path):
    from torch.distributed.fsdp import fully_shard

    values, tokens = config(hidden_size=16, tie_word_embeddings=True), torch.arange(8)[None]
    whole = transformers_model(values)
    with pydist.main_first():
        whole.save_pretrained(tmp_path)
    pydist.barrier()
    with torch.device("meta"):
        module = transformers_model(values)
    for part in (*module.model.layers, module):
        fully_shard(part)
    pnn.materialize_meta(module)
    pnn.materialize_buffers(module)
    pydist.load_checkpoint(tmp_path, pydist.layout_of(module), into=module)
    for model in (module, whole):
        model(tokens, labels=tokens).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.5).step()
    torch.testing.assert_close(module(tokens).logits, whole(tokens).logits)


@pytest.mark.parametrize("rope", [{"rope_type": "default"}, {"rope_type": "linear", "factor": 4.0}])
def test_rotary_frequencies_follow_the_config(rope):
    values = config(hidden_size=16, rope_parameters={"rope_theta": 10000.0, **rope})
    with torch.device("meta"):
        rotary = transformers_model(values).model.rotary_emb
    pnn.materialize_buffers(rotary)
    assert (rotary.inv_freq * rope.get("factor", 1)).tolist() == pytest.approx([1, 0.01])
    assert not rotary.state_dict()


class Video(nn.Module):
    def __init__(self):
        super().__init__()
        self.dim, self.num_heads, self.base = 40, 2, 10000
        self.freqs = torch.empty(7, 10, dtype=torch.complex128, device="meta")
        self.register_buffer("inv_freq", torch.empty(2, device="meta"), persistent=False)
        self.register_buffer("mask", torch.empty(2, device="meta"), persistent=False)


@pytest.mark.parametrize(
    "fill", [lambda m: m.mask.fill_(2), lambda m: setattr(m, "mask", torch.full((2,), 2.0))]
)
def test_an_unknown_buffer_is_named_until_an_initializer_fills_it(fill):
    for initializers in (None, {Video: lambda module: None}):
        with pytest.raises(PydistError, match=r"recompute 0.mask \(Video\),"):
            pnn.materialize_buffers(nn.Sequential(Video()), initializers)
    video = Video()
    pnn.materialize_buffers(video, {Video: fill})
    assert video.mask.tolist() == [2, 2]
    assert video.inv_freq.tolist() == pytest.approx([1, 0.01])
    assert video.freqs.equal(pnn.rope_frequencies_3d(7, 20))
    video.tables = (torch.empty(1, device="meta"),)
    with pytest.raises(PydistError, match="recompute tables"):
        pnn.materialize_buffers(video)


def test_rotary_tables():
    wanted = [cmath.exp(3j * 10000 ** (-2 * k / dim)) for dim in (8, 6, 6) for k in range(dim // 2)]
    assert pnn.rope_frequencies_3d(5, 20)[3].tolist() == pytest.approx(wanted)
    assert pnn.rope_frequencies(3, 4, theta=100.0)[2].tolist() == pytest.approx(
        [cmath.exp(2j), cmath.exp(0.2j)]
    )
    with pytest.raises(PydistError, match="even dim"):
        pnn.rope_frequencies(3, 5)


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    values: object
    label: str = "x"


Pair = collections.namedtuple("Pair", "first second")


def test_nested_data_keeps_its_types():
    from transformers import BatchEncoding

    def make(floats):
        return [
            collections.defaultdict(list, a=(floats, torch.ones(1, dtype=torch.int64))),
            Pair(Batch(collections.deque([floats], maxlen=3)), "text"),
            types.MappingProxyType({"b": collections.OrderedDict(c=floats)}),
            BatchEncoding({"d": floats}),
            torch.Size([2]),
        ]

    data = make(torch.ones(1))
    assert repr(pnn.to_float_dtype(data, torch.float16)) == repr(make(torch.ones(1).half()))
    assert repr(data) == repr(make(torch.ones(1)))
    moved = pnn.to_device(data, "meta")
    assert moved[0]["a"][1].is_meta
    assert moved[1].first.values[0].is_meta


@pytest.mark.parametrize("dim", [None, 1, (0, 2)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_nanstd_is_std_without_the_nans(dim, keepdim):
    values = torch.randn(3, 4, 5) + 1000
    padded = nn.functional.pad(values, (0, 2) if dim == (0, 2) else (0, 0, 1, 1), value=torch.nan)
    torch.testing.assert_close(
        pnn.nanstd(padded, dim, keepdim), values.std(dim, keepdim=keepdim), atol=1e-4, rtol=0
    )
    assert pnn.nanstd(torch.tensor([[1, torch.nan], [torch.nan] * 2]), 1).isnan().all()


def test_last_valid_indices():
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 1, 1], [0, 1, 1, 0], [0, 0, 0, 0]])
    assert pnn.get_last_valid_indices(mask).tolist() == [1, 3, 2, -1]
    assert pnn.get_last_valid_indices(mask[:2, :0].bool()).tolist() == [-1, -1]


def test_reranker():
    head, hidden, words = (
        torch.randn(9, 4),
        torch.randn(2, 3, 4),
        {"yes": [7], "no": [2], "maybe": [1, 3]},
    )
    tokenizer = types.SimpleNamespace(encode=lambda word, add_special_tokens: words[word])
    yes, no = pnn.reranker_token_ids(tokenizer)
    logits = hidden @ head.T
    torch.testing.assert_close(
        pnn.reranker_logits(head, hidden, positive_id=yes, negative_id=no),
        logits[..., [7]] - logits[..., [2]],
    )
    with pytest.raises(PydistError, match="'maybe' is not one"):
        pnn.reranker_token_ids(tokenizer, "maybe")
    with pytest.raises(PydistError, match="outside the vocabulary"):
        pnn.reranker_logits(head, hidden, positive_id=9, negative_id=0)


def test_objects_as_tensors():
    data = pydist.object_to_tensor({"view": torch.arange(100_000)[5:7], "text": "é"})
    back = pydist.tensor_to_object(torch.cat([data, torch.full((9,), 7, dtype=torch.uint8)]))
    assert (back["view"].tolist(), back["text"]) == ([5, 6], "é")
    assert len(data) < 2000
    for cut in (3, -1):
        with pytest.raises(PydistError, match="truncated"):
            pydist.tensor_to_object(data[:cut])
