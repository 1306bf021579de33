import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pydist
from pydist import (
    Layout,
    MegatronLayout,
    ModelSpec,
    Piece,
    PydistError,
    TorchLayout,
    VllmLayout,
    plan_reshard,
)
from pydist.core.planning import planner, schedule, streams
from pydist.core.planning.plan import planner_of
from pydist.core.planning.routing import GLOO, SHARED_MEMORY
from tests.core.planning.helpers import check, scale_down
from tests.models import expected, spec, weights
from tests.strategies import layout_pairs, zero_layout


@given(
    layout_pairs(),
    st.sampled_from([6000, 1 << 20]),
    st.sampled_from([16, 200, 1 << 18]),
    st.integers(1, 9),
    st.sampled_from([None, "float64"]),
)
def test_any_layout_to_any_other(pair, staging_bytes, own_message_bytes, per_node, dtype):
    src, dst = pair
    with pytest.MonkeyPatch.context() as patch:
        scale_down(patch, own_message_bytes)
        nodes = [rank // per_node for rank in range(99)]
        cast = {"dtype": dtype, "dtypes": {"*": dtype}} if dtype else {}
        check(src, dst.model_copy(update=cast), staging_bytes, nodes=nodes)


@pytest.mark.slow
@given(layout_pairs())
def test_a_rank_receives_just_what_it_needs_and_lacks(pair):
    src, dst = pair
    full, plan = weights(src.model), plan_reshard(src, dst)

    def elements(layout, rank):
        if rank not in layout.ranks:
            return torch.empty(0)
        own = [t for n, t in expected(full, layout, rank).items() if n not in layout.aliases(rank)]
        values = torch.cat([torch.empty(0), *(tensor.flatten() for tensor in own)])
        return values[values != 0]

    for row in plan.summary().ranks:
        own, has = (
            plan.for_rank(row.rank),
            torch.isin(elements(dst, row.rank), elements(src, row.rank)),
        )
        assert (own.kept_bytes, own.received_bytes) == (4 * has.sum(), 4 * (~has).sum())
        assert (own.kept_bytes, own.sent_bytes, own.received_bytes) == row[3:]


@pytest.mark.parametrize("only", [None, ["*.k_proj.weight"], ["lm_head.weight", "*.up_proj.*"]])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_local_shard_is_as_a_plan_sees_it(only, is_quantized):
    layout = VllmLayout(model=spec(), tp=2, pp=2)
    if is_quantized:
        layout = layout.quantized(pydist.BlockFp8(block=(1, 1)))
    for rank in (0, 3, 4):
        wanted, _ = planner.Planner(layout, [layout], None, only).ends(rank)
        got = planner.local_shard_of(layout, rank, only)
        assert (got.shard.locals, got.used.tolist()) == (wanted.shard.locals, wanted.used.tolist())
    with pytest.raises(PydistError, match="only= is empty"):
        planner.local_shard_of(layout, 0, [])


def test_local_numbers_are_not_taken_as_global():
    model = spec("qwen3_moe", num_local_experts=12, num_hidden_layers=5)
    src = MegatronLayout(model=model, dp=2, ep=2, pp=2, stages=[3, 2])
    check(src, MegatronLayout(model=model, dp=4, ep=4, pp=3, stages=[1, 2, 2]))


def test_a_flat_zero_shard_to_vllm_and_back():
    model = spec("gpt2")
    zero, vllm = zero_layout(model, range(7)), VllmLayout(model=model, tp=2)
    assert zero.shapes(6) == {"flat": (-(-model.numel // 7),)}
    check(zero, vllm)
    check(vllm, zero)


def test_several_engines_with_their_own_dtypes():
    model = spec("mixtral")
    engines = [
        VllmLayout(
            model=model, tp=2, ranks=[1, 2], dtype="bfloat16", dtypes={"*.gate.weight": "float32"}
        ),
        VllmLayout(model=model, tp=4, ranks=range(3, 7), expert_parallel=True),
    ]
    got = check(TorchLayout(model=model, dp=3, fsdp=True), engines)
    assert got[1]["model.layers.0.block_sparse_moe.gate.weight"].dtype == torch.float32
    assert (got[1]["lm_head.weight"].dtype, got[3]["lm_head.weight"].dtype) == (
        torch.bfloat16,
        torch.float32,
    )
    with pytest.raises(PydistError, match="share ranks"):
        plan_reshard(engines[0], [engines[1], engines[1]])


def test_the_same_rank_then_the_same_node_is_preferred():
    src = TorchLayout(model=spec(), dp=2, ranks=[0, 2])
    dst = TorchLayout(model=spec(), dp=4, ranks=[0, 1, 3, 4])
    summary = plan_reshard(src, dst, nodes="aabbc").summary()
    assert [link[:2] for link in summary.links] == [(0, 1), (0, 4), (2, 3), (2, 4)]
    size = 4 * spec().numel
    assert (summary.kept_bytes, summary.cross_node_bytes, summary.broadcast_bytes) == (
        size,
        size,
        3 * size,
    )


@pytest.mark.parametrize(("replicas", "engines"), [(4, 1), (3, 2), (7, 5), (2, 3)])
def test_equally_near_replicas_send_equally(replicas, engines):
    src = MegatronLayout(model=spec(), tp=2, dp=replicas)
    dst = VllmLayout(model=spec(), tp=4, dp=engines, ranks=range(50, 50 + 4 * engines))
    sent = [plan_reshard(src, dst).for_rank(rank).sent_bytes for rank in src.ranks]
    for same_shard in (sent[0::2], sent[1::2]):
        assert max(same_shard) <= 1.1 * sum(same_shard) / replicas


GRID = ModelSpec.from_shapes({"w": (4, 3)})


def columns(*spans):
    pieces = [Piece("w", (0, a), (4, b - a), "w", a, (3, 1), (4, 3)) for a, b in spans]
    return Layout.from_pieces(GRID, {1: pieces})


@pytest.mark.parametrize(
    ("src", "dst", "message"),
    [
        (
            columns((0, 3)),
            columns((0, 1), (2, 3)),
            "gap: element 1 of w on rank 1 is never written",
        ),
        (
            columns((0, 3)),
            columns((0, 2), (1, 3)),
            "overlap: element 1 of w on rank 1 is written twice",
        ),
        (
            columns((0, 3)),
            Layout.from_pieces(GRID, {1: [Piece("w", (0, 0), (3, 3), "w", local_shape=(4, 3))]}),
            "gap: element 9 of w on rank 1 is never written",
        ),
        (columns((0, 1), (2, 3)), columns((0, 3)), r"gap: no rank holds w\[0:4, 1:2\]"),
    ],
)
def test_the_proof_can_fail(src, dst, message):
    assert (
        plan_reshard(columns((0, 2), (1, 3)), columns((0, 1), (1, 3))).for_rank(1).kept_bytes == 48
    )
    with pytest.raises(PydistError, match=message):
        plan_reshard(src, dst).for_rank(1)


CRITIC = {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}


@pytest.mark.parametrize(
    ("src", "dst", "options", "message"),
    [
        ({}, CRITIC, {}, "source's model lacks score.weight.*only="),
        ({"num_hidden_layers": 3}, {}, {}, "destination's model lacks model.layers.2"),
        ({}, {"vocab_size": 51}, {}, r"\(50, 20\) in the source's model"),
        ({}, {"tie_word_embeddings": True}, {}, "keeps them apart"),
        ({}, {}, {"only": ["*.typo"]}, "matches no tensor"),
        ({}, {}, {"only": []}, "empty"),
        ({}, {}, {"nodes": []}, "lacks rank 0"),
        ({}, {"dtype": "int32"}, {}, "cannot cast"),
    ],
)
def test_plans_that_would_be_wrong(src, dst, options, message):
    with pytest.raises(PydistError, match=message):
        plan_reshard(TorchLayout(model=spec(**src)), TorchLayout(model=spec(**dst)), **options)


def test_a_tied_source_fills_an_untied_destination():
    src = TorchLayout(model=spec(tie_word_embeddings=True))
    full = weights(src.model)
    got = pydist.simulate(plan_reshard(src, TorchLayout(model=spec())), {0: full})
    assert got[0]["lm_head.weight"].equal(full["model.embed_tokens.weight"])


@pytest.mark.slow
@given(layout_pairs(), st.integers(6000, 50_000), st.integers(1, 9), st.sampled_from([16, 200]))
def test_buffers_fit_the_budget(pair, staging_bytes, per_node, message_bytes):
    nodes = [rank // per_node for rank in range(99)]
    plan = planner_of(plan_reshard(*pair, nodes=nodes))

    def routed(rank, each):
        routes = [SHARED_MEMORY if nodes[p] == nodes[rank] else GLOO for p in each.peers]
        return schedule.RoutedStreams(rank, each, routes)

    with pytest.MonkeyPatch.context() as patch:
        scale_down(patch, message_bytes)
        ranks = [[routed(r, x) for x in streams.streams_of(plan.work(r))] for r in plan.ranks]
        agreed = schedule.schedule_for(ranks, staging_bytes)
    for both in ranks:
        buffers = sum(2 * schedule.Timetable(each, agreed).slots_bytes.sum() for each in both)
        assert buffers + schedule.StagingBudget.of(staging_bytes).scratch_bytes <= staging_bytes


def test_a_replica_on_the_same_gpu_comes_first():
    model = pydist.ModelSpec.from_shapes({"w": (8, 8)}, split_dims={"w": 0})
    src = pydist.TorchLayout(model=model, dp=3)
    dst = pydist.TorchLayout(model=model, tp=2, ranks=[3, 4])
    plan = pydist.plan_reshard(src, dst, nodes="aabaa", devices=[0, 1, 2, 1, 2])
    for each in (plan, pickle.loads(pickle.dumps(plan))):
        assert each.summary().links == ((0, 4, 64), (1, 3, 128), (1, 4, 64))
