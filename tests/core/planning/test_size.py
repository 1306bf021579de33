"""Plans for large clusters, and input that is past a limit."""

import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pydist
from pydist import MegatronLayout, ModelSpec, PydistError, TorchLayout, VllmLayout, plan_reshard
from pydist.core.layouts import box_table
from pydist.core.layouts.layout import index_of
from pydist.core.planning import schedule
from pydist.core.planning.plan import planner_of
from pydist.core.planning.routing import NCCL
from pydist.core.planning.streams import streams_of
from tests.models import spec
from tests.strategies import layout_pairs

LARGE = {"hidden_size": 8192, "head_dim": 128, "num_attention_heads": 64, "dtype": "bfloat16"}
LARGE |= {"intermediate_size": 28672, "num_key_value_heads": 8, "vocab_size": 128256}
ONE = TorchLayout(model=ModelSpec.from_shapes({"w": (4,)}))
ENDLESS = range(10**10)


@pytest.mark.slow
def test_a_grid_of_16384_shards_is_listed_once_for_all_layers():
    model = spec(**LARGE, num_hidden_layers=80)
    src = TorchLayout(model=model, dp=16384, fsdp=True)
    dst = VllmLayout(model=model, tp=8, dp=2, ranks=range(16384, 16400))
    plan = plan_reshard(src, dst, nodes=[rank // 8 for rank in range(16400)])
    needed = sum(2 * math.prod(shape) for shape in dst.shapes(16399).values())
    assert plan.for_rank(16399).received_bytes == needed
    assert sum(node.sent_bytes for node in plan.summary().nodes[:-2]) == 2 * model.numel
    assert len(index_of(src).box_table.rows) < 9 * 16384


@pytest.mark.slow
@pytest.mark.parametrize("as_list", [False, True])
def test_many_experts_go_to_2048_replicas(as_list):
    model = spec("qwen3_moe", num_local_experts=128, num_hidden_layers=48)
    src, one = TorchLayout(model=model, dp=8, fsdp=True), TorchLayout(model=model)
    dst = TorchLayout(model=model, dp=2048, ranks=range(8, 2056))
    dst = [one.with_ranks([rank]) for rank in dst.ranks] if as_list else dst
    assert plan_reshard(src, dst).summary().moved_bytes == 2048 * 4 * model.numel
    relayed = plan_reshard(src, dst, nodes=[rank // 8 for rank in range(2056)])
    assert sum(relayed.for_rank(rank).sent_bytes for rank in range(8)) == 4 * model.numel


@pytest.mark.slow
@pytest.mark.parametrize(
    ("replicas", "staging_bytes"), [(1, 256 << 20), (1, 32 << 20), (3, 256 << 20)]
)
def test_many_senders_take_turns_with_large_messages(replicas, staging_bytes):
    model = spec(**LARGE, num_hidden_layers=8)
    src = TorchLayout(model=model, dp=512, fsdp=True)
    dst = VllmLayout(model=model, tp=8, dp=replicas, ranks=range(512, 512 + 8 * replicas))
    plan = planner_of(plan_reshard(src, dst, nodes=[rank // 8 for rank in range(600)]))
    ranks = [
        [
            schedule.RoutedStreams(rank, x, [NCCL] * len(x.peers))
            for x in streams_of(plan.work(rank))
        ]
        for rank in (0, 300, 512, 515)
    ]
    agreed = schedule.schedule_for(ranks, staging_bytes)
    for both in ranks:
        tables = [schedule.Timetable(each, agreed) for each in both]
        assert sum(2 * table.slots_bytes.sum() for table in tables) <= 0.75 * staging_bytes
        for table in tables:
            sizes = {}
            for batch in schedule.copies_by_round(
                table, np.ones(len(table.routed.streams.stream), bool)
            ):
                for link, _, _, nbytes in batch.messages.tolist():
                    sizes.setdefault(link, []).append(nbytes)
            large = [size for each in sizes.values() if sum(each) >= 10**6 for size in each]
            assert sum(large) >= 10**6 * len(large)
    assert ranks[2][1].streams.sizes_bytes.sum() > 10**9


@pytest.mark.slow
def test_experts_that_are_cut_over_512_ranks():
    sizes = {"num_local_experts": 128, "num_hidden_layers": 94, "moe_intermediate_size": 512}
    model = spec("qwen3_moe", **sizes)
    plan = plan_reshard(TorchLayout(model=model), dst := VllmLayout(model=model, dp=512))
    needed = sum(4 * math.prod(piece.shape) for piece in dst.pieces(511) if piece.tensor)
    assert plan.for_rank(511).received_bytes == needed


@given(layout_pairs(), st.sampled_from([1, 30]))
def test_a_box_table_made_in_batches_has_every_piece(pair, rows):
    for index in map(index_of, pair):
        with mock.patch.object(box_table, "_BATCH_ROWS", rows):
            found = box_table.box_table_of(index.groups, len(index.names), index.catalog.ndim)
        for tensor, (a, b) in enumerate(zip(found.kinds, index.box_table.kinds, strict=True)):
            ours = found.rows[found.rows[:, 0] == a, 1:].tolist()
            assert ours == index.box_table.rows[index.box_table.rows[:, 0] == b, 1:].tolist(), (
                tensor
            )


def test_too_many_transfers_are_counted_before_they_are_listed():
    def plan(shapes):
        model = ModelSpec.from_shapes({f"t{n}": shape for n, shape in enumerate(shapes)})
        return plan_reshard(TorchLayout(model=model, dp=8192, fsdp=True), TorchLayout(model=model))

    small, large = plan([(8192, 2)] * 4200), plan([(8192, 1 << 16)] * 4200)
    assert small.for_rank(0).received_bytes == 4200 * 8191 * 8
    assert len(planner_of(small).work(0).flows.received.peer) == 8191
    with pytest.raises(PydistError, match="34406400 distinct transfers, over the limit"):
        assert planner_of(large).work(0).flows
    with pytest.raises(PydistError, match="distinct pieces, which is the limit"):
        plan([(8192, 2 + n) for n in range(1100)]).for_rank(0)


def rows_of(count):
    buffer, options = pydist.build_param_spec({"w": (count, 2)}), {"split_dims": {"w": 1}}
    return lambda size: pydist.param_intervals_from_keys(
        buffer, ["w"], **options, portion_size=size, portion_rank=0
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda: TorchLayout(model=ONE.model, ranks=ENDLESS),
        lambda: TorchLayout(model=ONE.model, stages=ENDLESS),
        lambda: ONE.with_ranks(iter(ENDLESS)),
        lambda: ModelSpec.from_shapes({"w": ENDLESS}),
        lambda: pydist.partition_balanced(ENDLESS, 2),
        lambda: rows_of(2**36)(2),
        lambda: pydist.merge_intervals(np.broadcast_to([0, 1], (2**36, 2))),
        lambda: pydist.merge_intervals(ENDLESS),
        lambda: MegatronLayout(model=spec(), padded_vocab=2**48).shapes(0),
        lambda: VllmLayout(model=spec("mixtral"), expert_multiple=2**48).pieces(0),
    ],
)
def test_input_past_a_limit_is_refused(call):
    with pytest.raises(ValueError, match="limit"):
        call()


def test_large_input_that_needs_no_list_is_taken():
    assert rows_of(2**36)(1).tolist() == [[0, 2**37]]
    assert plan_reshard(ONE, ONE, nodes=ENDLESS, devices=ENDLESS).summary().kept_bytes == 16


def test_totals_are_exact_or_refused():
    model = ModelSpec.from_shapes({f"t{n}": (1 << 24, 1 << 24) for n in range(100)})
    many, total = TorchLayout(model=model, dp=1000), 1000 * 400 << 48
    summary = plan_reshard(many, many.with_ranks(range(1000, 2000))).summary()
    assert summary.moved_bytes == summary.broadcast_bytes == total > 2**63
    from_one = plan_reshard(TorchLayout(model=model, ranks=[1000]), many)
    assert from_one.for_rank(1000).sent_bytes == total
    with pytest.raises(PydistError, match="over 2.60 bytes"):
        from_one.summary()
