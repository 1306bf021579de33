"""A byte enters a node once, and is passed on by those who receive it."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pydist
from pydist import BlockFp8, MegatronLayout, PydistError, TorchLayout, VllmLayout, plan_reshard
from pydist.core.planning import summary as summaries
from tests.core.planning.helpers import check, scale_down
from tests.models import assert_same, spec, weights
from tests.strategies import layout_pairs

MODEL = spec(hidden_size=64, intermediate_size=128, vocab_size=256)
SIZE = 4 * MODEL.numel
TRAINERS = {
    "fsdp": TorchLayout(model=MODEL, dp=16, fsdp=True),
    "megatron": MegatronLayout(model=MODEL, tp=2, pp=2, dp=4),
}


def engines(tp, replicas, first=16):
    return VllmLayout(model=MODEL, tp=tp, dp=replicas, ranks=range(first, first + tp * replicas))


def distinct_bytes(layout, ranks):
    pieces = {piece[:3] for rank in ranks for piece in layout.pieces(rank) if piece.tensor}
    return sum(4 * pydist.ModelSpec.from_shapes({"x": shape}).numel for _, _, shape in pieces)


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("replicas", [1, 8, 64])
@pytest.mark.parametrize(("tp", "per_node"), [(4, 4), (2, 8), (4, 2), (1, 1)])
def test_no_node_moves_much_more_than_its_share(trainer, replicas, tp, per_node):
    src, dst = TRAINERS[trainer], engines(tp, replicas)
    nodes = [rank // 8 for rank in range(16)] + [9 + n // per_node for n in range(tp * replicas)]
    summary = plan_reshard(src, dst, nodes=nodes).summary()
    assert sum(node.sent_bytes for node in summary.nodes[:2]) == SIZE
    for node in summary.nodes[:2]:
        assert node.sent_bytes <= 1.25 * SIZE / 2
    for node in summary.nodes[2:]:
        assert node.received_bytes == distinct_bytes(dst, node.ranks)
        assert node.sent_bytes <= 1.25 * node.received_bytes


def test_without_nodes_nothing_is_relayed():
    summary = plan_reshard(TRAINERS["fsdp"], engines(1, 8)).summary()
    assert sum(rank.sent_bytes for rank in summary.ranks[:16]) == summary.moved_bytes == 8 * SIZE
    assert summary.nodes == ()


def test_engines_of_other_shapes_share_a_copy_and_those_of_other_dtypes_do_not():
    half = VllmLayout(model=MODEL, ranks=[22], dtype="bfloat16")
    unlike = [engines(4, 1), engines(2, 1, first=20), half, engines(2, 1, first=23)]
    nodes = "a" * 16 + "bbbbccdee"
    summary = plan_reshard(TRAINERS["fsdp"], unlike, nodes=nodes).summary()
    assert summary.nodes[0].sent_bytes == SIZE + SIZE // 2
    check(TRAINERS["fsdp"], unlike, nodes=nodes)


@pytest.mark.slow
@settings(max_examples=40)
@given(layout_pairs(), st.integers(2, 6), st.randoms(), st.sampled_from([16, 200]))
def test_any_replicas_on_any_nodes(pair, replicas, random, message_bytes):
    (src, dst), first = pair, random.choice([0, 40])
    count = len(dst.ranks)
    replicas = max(min(replicas, 24 // count), 1)
    copies = [
        dst.with_ranks(range(first + n * count, first + (n + 1) * count)) for n in range(replicas)
    ]
    nodes = [random.randrange(9) for _ in range(120)]
    with pytest.MonkeyPatch.context() as patch:
        scale_down(patch, message_bytes)
        check(src, copies, 20_000, nodes=nodes)
        plan = plan_reshard(src, copies, nodes=nodes)
        for row in plan.summary().ranks:
            own = plan.for_rank(row.rank)
            assert (own.kept_bytes, own.sent_bytes, own.received_bytes) == row[3:]


def test_codes_and_scales_are_relayed(monkeypatch):
    scale_down(monkeypatch, 200)
    src = TorchLayout(model=MODEL, dp=3, fsdp=True)
    dst = engines(2, 6, first=3).quantized(BlockFp8(block=(1, 4)))
    plan = plan_reshard(src, dst, nodes=[rank // 3 for rank in range(15)])
    full = weights(MODEL)
    got = pydist.simulate(plan, {r: pydist.shard_state_dict(full, src, r) for r in src.ranks})
    for rank in dst.ranks:
        assert_same(got[rank], pydist.shard_state_dict(full, dst, rank))
    assert plan.summary().nodes[0].sent_bytes < SIZE


def test_the_prediction_is_the_busiest_gpus_link():
    src, dst = TorchLayout(model=MODEL), TorchLayout(model=MODEL, dp=2, fsdp=True, ranks=[1, 2])
    gbps = 8 * SIZE / 1e9
    assert plan_reshard(src, dst, nodes="abc").summary(link_gbps=gbps).predicted_seconds == 1
    assert plan_reshard(src, dst, nodes="aac").summary(link_gbps=gbps).predicted_seconds == 0.5
    back = plan_reshard(dst, dst.with_ranks([0, 3]), nodes="abbc", devices=[0, 0, 0, 0])
    assert "predicted time        1 s" in str(back.summary(link_gbps=gbps))
    assert back.summary().predicted_seconds is None
    with pytest.raises(PydistError, match="all ranks are on one node"):
        plan_reshard(src, dst).summary(link_gbps=1)
    for bad in (0, -1, float("nan"), float("inf"), "400", True):
        with pytest.raises(PydistError, match="link_gbps must be a positive number"):
            back.summary(link_gbps=bad)


def test_links_that_are_listed_late_are_the_same(monkeypatch):
    plan = plan_reshard(TRAINERS["fsdp"], engines(2, 3), nodes=[r // 4 for r in range(22)])
    eager = plan.summary()
    monkeypatch.setattr(summaries, "_LISTED_AT_ONCE", 3)
    assert str(plan.summary()) == str(eager)
    assert plan.summary().links == eager.links
    assert dict(plan.summary()) == dict(eager)
    assert plan.summary().model_dump_json() == eager.model_dump_json()
    assert pickle.loads(pickle.dumps(plan.summary())) == plan.summary() == eager
    monkeypatch.setattr(summaries, "MAX_TRANSFERS", 4)
    with pytest.raises(PydistError, match=f"has {len(eager.links)} links"):
        assert plan.summary().links
