import json
import pickle

import pytest
import torch
from hypothesis import given
from safetensors.torch import load_file

import pydist
from pydist import Layout, MegatronLayout, ModelSpec, Piece, PydistError, TorchLayout, VllmLayout
from pydist.cli.layout_string import layout_from_string
from tests.models import CASES, REFERENCE, assert_same, expected, spec, weights
from tests.strategies import layout_pairs


def recorded(name):
    folder = REFERENCE / "shards" / name
    case = json.loads((folder / "case.json").read_text())
    layout = getattr(pydist, case["layout"])(model=pydist.read_model(folder), **case["args"])
    shards = {rank: load_file(folder / f"rank{rank}.safetensors") for rank in layout.ranks}
    return folder, case, layout, shards


@pytest.mark.parametrize("name", CASES)
def test_the_engines_hold_exactly_this(name):
    folder, case, layout, shards = recorded(name)
    full = load_file(folder / "model.safetensors")
    for rank, shard in shards.items():
        assert_same(expected(full, layout, rank), shard)
        assert_same(pydist.load_checkpoint(folder, layout, rank=rank), shard)
        assert layout.aliases(rank) == {a: b for a, b in case["aliases"].items() if a in shard}
        if "te_names" in case:
            te = layout.model_copy(update={"layer_spec": "te"})
            renamed = {case["te_names"].get(key, key): value for key, value in shard.items()}
            assert_same(pydist.shard_state_dict(full, te, rank), renamed)


@pytest.mark.parametrize("name", CASES)
def test_to_the_other_engine_and_back(name):
    folder, _, layout, shards = recorded(name)
    kind = VllmLayout if isinstance(layout, MegatronLayout) else MegatronLayout
    other = kind(model=layout.model, tp=2, dp=2)
    there = pydist.simulate(pydist.plan_reshard(layout, other), shards)
    for rank in other.ranks:
        assert_same(there[rank], expected(load_file(folder / "model.safetensors"), other, rank))
    for rank, shard in pydist.simulate(pydist.plan_reshard(other, layout), there).items():
        assert_same(shard, shards[rank])


def test_kv_heads_are_replicated_when_there_are_too_few():
    model = spec()
    full, layout = weights(model), VllmLayout(model=model, tp=4)
    for rank, head in enumerate([0, 0, 1, 1]):
        qkv = pydist.shard_state_dict(full, layout, rank)[
            "model.layers.0.self_attn.qkv_proj.weight"
        ]
        assert qkv[8:12].equal(full["model.layers.0.self_attn.k_proj.weight"].chunk(2)[head])


def test_nested_and_uneven_shards():
    def rows(size, **grid):
        layout = TorchLayout(
            model=ModelSpec.from_shapes({"w": [size]}, split_dims={"w": 0}), fsdp=True, **grid
        )
        return [expected({"w": torch.arange(size)}, layout, r)["w"].tolist() for r in layout.ranks]

    assert rows(6, tp=2, dp=2) == [[0, 1], [3, 4], [2], [5]]
    assert rows(5, dp=4) == [[0, 1], [2, 3], [4], []]


def held(layout, rank, word):
    return sorted(
        {
            int(p.tensor.split(word)[1].split(".")[1])
            for p in layout.pieces(rank)
            if word in (p.tensor or "")
        }
    )


@pytest.mark.parametrize(
    ("kind", "grid", "layers"),
    [
        (VllmLayout, {"pp": 3}, [[0, 1, 2], [3, 4, 5], [6, 7]]),
        (VllmLayout, {"pp": 7}, [[0], [1], [2], [3], [4], [5, 6], [7]]),
        (VllmLayout, {"pp": 2, "dp": 2, "stages": [7, 1]}, [[*range(7)], [7]] * 2),
        (TorchLayout, {"pp": 2, "dp": 2}, [[0, 1, 2, 3]] * 2 + [[4, 5, 6, 7]] * 2),
        (MegatronLayout, {"pp": 2, "cp": 2}, [[0, 1, 2, 3]] * 2 + [[4, 5, 6, 7]] * 2),
        (MegatronLayout, {"pp": 2, "vpp": 2}, [[0, 1, 4, 5], [2, 3, 6, 7]]),
        (MegatronLayout, {"pp": 2, "vpp": 2, "stages": [2, 6]}, [[0, 4], [1, 2, 3, 5, 6, 7]]),
        (MegatronLayout, {"pp": 2, "vpp": 2, "stages": [1, 3, 4, 0]}, [[0, 4, 5, 6, 7], [1, 2, 3]]),
    ],
)
def test_which_rank_has_which_layers(kind, grid, layers):
    layout = kind(model=spec(num_hidden_layers=8), **grid)
    assert [held(layout, rank, "layers") for rank in layout.ranks] == layers


def test_virtual_chunks_number_their_layers_from_zero():
    layout = MegatronLayout(model=spec(num_hidden_layers=8, tie_word_embeddings=True), pp=2, vpp=2)
    homes = {piece.tensor: piece.local for piece in layout.pieces(1)}
    assert (
        homes["model.layers.7.mlp.down_proj.weight"] == "1.decoder.layers.1.mlp.linear_fc2.weight"
    )
    assert homes["model.embed_tokens.weight"] == "1.output_layer.weight"


def test_vllm_spreads_experts_over_dp_and_tp():
    model = spec("mixtral", num_local_experts=6)
    layout = VllmLayout(model=model, tp=2, dp=2, expert_parallel=True)
    assert [held(layout, rank, "experts") for rank in range(4)] == [[0, 1], [2, 3], [4], [5]]
    down = [p for p in VllmLayout(model=model, tp=2, dp=2).pieces(2) if "w2" in p.local]
    assert {(p.start, p.shape) for p in down} == {((0, 24), (20, 12))}


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        (
            "vllm:tp=2",
            {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 192},
            "use tp=1, 3$",
        ),
        ("vllm:tp=3", {"num_attention_heads": 9, "num_key_value_heads": 3}, "padded vocabulary"),
        ("vllm:tp=16", {}, "8 attention heads; use tp=1, 2, 4, 8"),
        ("vllm:pp=3", {}, "2 layers, too few for pp=3"),
        ("vllm:dp=5", {"model_type": "mixtral"}, "rows of each expert"),
        ("vllm:dp=5,expert_parallel", {"model_type": "mixtral"}, "none of 4 experts"),
        ("megatron:pp=2", {"num_hidden_layers": 9}, "use pp=1, 3, 9"),
        ("megatron:pp=2,stages=1/2", {}, "add up to the model's 2 layers"),
        ("megatron:pp=2,vpp=2", {"num_hidden_layers": 6}, "use vpp=1, 3"),
        ("megatron:vpp=2", {}, "needs a pipeline"),
        ("megatron:padded_vocab=49", {}, "less than the vocabulary"),
        ("megatron:tp=4,padded_vocab=50", {}, "use tp=1, 2$"),
        ("megatron:ep=2,dp=2", {}, "has none"),
        ("megatron:ep=3,dp=6", {"model_type": "mixtral"}, "use ep=1, 2$"),
        ("megatron:ep=2,tp=2", {"model_type": "mixtral"}, "etp groups"),
        ("torch:dp=100000,tp=100000", {}, "from 1 to 1048576 ranks"),
        ("torch:dtype=float8_e4m3fn", {}, "never a plain cast"),
        ("torch:tp=0", {}, "tp: "),
        ("torch:tp=2,tp=4", {}, "twice"),
        ("torch:ep=2", {}, "not one of"),
        ("sglang", {}, "unknown layout"),
    ],
)
def test_what_an_engine_would_refuse(text, changes, message):
    with pytest.raises(PydistError, match=message):
        layout_from_string(text, spec(**changes))


def test_bad_ranks_and_models():
    with pytest.raises(ValueError, match="needs 2 ranks"):
        TorchLayout(model=spec(), tp=2, ranks=[0])
    with pytest.raises(ValueError, match="more than once"):
        TorchLayout(model=spec(), tp=2, ranks=[1, 1])
    with pytest.raises(PydistError, match="rank 2 is not among"):
        TorchLayout(model=spec(), tp=2).shapes(2)
    with pytest.raises(ValueError, match="family="):
        VllmLayout(model=ModelSpec.from_shapes({"w": [2]}))
    with pytest.raises(PydistError, match="qkv_proj.weight holds both"):
        VllmLayout(model=spec(), dtypes={"*k_proj*": "float16"}).shapes(0)


@given(layout_pairs())
def test_json_pickle_and_pieces_give_the_same_layout(pair):
    layout = pair[0]
    rank = layout.ranks[-1]
    for copy in (Layout.from_json(layout.to_json()), pickle.loads(pickle.dumps(layout))):
        assert copy == layout
        assert hash(copy) == hash(layout)
        assert copy.to_json() == layout.to_json()
        assert copy.pieces(rank) == layout.pieces(rank)
    assert Layout.from_pieces(layout.model, {rank: layout.pieces(rank)}).pieces(
        rank
    ) == layout.pieces(rank)


def test_renaming():
    layout = TorchLayout(model=spec(tie_word_embeddings=True), ranks=[4])
    renamed = layout.renamed(lambda name: f"actor.{name}").renamed({"actor.lm_head.weight": "out"})
    assert Layout.from_json(renamed.to_json()).aliases(4) == {
        "out": "actor.model.embed_tokens.weight"
    }
    with pytest.raises(PydistError, match="no rank has"):
        layout.renamed({"typo": "x"})
    with pytest.raises(PydistError, match="several tensors"):
        layout.renamed(lambda name: "same")


@pytest.mark.parametrize(
    ("piece", "message"),
    [
        (Piece("x", (0, 0), (1, 1), "w"), "names no tensor"),
        (Piece("w", (3, 0), (2, 3), "w"), "outside"),
        (Piece("w", (0,), (2,), "w"), "outside"),
        (Piece("w", (0, 0), (2, 3), "w", strides=(1,)), "for each dim"),
        (Piece("w", (0, 0), (2, 3), "w", 1, local_shape=(2, 3)), "past its end"),
        (Piece("w", (0, 0), (2, 3), "w", -1), "greater than or equal to 0"),
    ],
)
def test_bad_pieces(piece, message):
    with pytest.raises(ValueError, match=message):
        Layout.from_pieces(ModelSpec.from_shapes({"w": (4, 3)}), {0: [piece]})


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_experts_that_a_kernel_pads(expert_parallel):
    model = spec("qwen3_moe")
    plain = pydist.VllmLayout(model=model, tp=2, expert_parallel=expert_parallel)
    padded = plain.model_copy(update={"expert_multiple": 25, "expert_hidden_multiple": 50})
    small, large = (pydist.shard_state_dict(weights(model), each, 1) for each in (plain, padded))

    def pad(x, rows, columns):
        return torch.nn.functional.pad(x, (0, -x.shape[2] % columns, 0, -x.shape[1] % rows))

    for name, tensor in small.items():
        if name.endswith("w13_weight"):
            small[name] = torch.cat([pad(half, 25, 50) for half in tensor.chunk(2, 1)], 1)
        elif name.endswith("w2_weight"):
            small[name] = pad(tensor, 50, 25)
    assert_same(large, small)
    assert padded.shapes(1) != plain.shapes(1)
    assert pydist.Layout.from_json(padded.to_json()) == padded
