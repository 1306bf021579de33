import contextlib
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import pydist
from pydist import (
    ModelSpec,
    PydistError,
    RankError,
    Resharder,
    TorchLayout,
    VllmLayout,
    plan_reshard,
)
from pydist.reshard.executor.program import Program
from pydist.reshard.transports.builtin import TRANSPORTS
from tests import ranks
from tests.models import assert_same, expected, spec, weights
from tests.ranks import on_ranks
from tests.reshard.helpers import both_transports, sides, sync
from tests.reshard.transports import faulty

NORM, DOWN = "model.norm.weight", "model.layers.1.mlp.down_proj.weight"
SRC, DST = TorchLayout(model=spec(), dp=3, fsdp=True), VllmLayout(model=spec(), tp=2, ranks=[1, 2])


def without(tensors, name):
    return {key: value for key, value in tensors.items() if key != name}


BAD_INPUT = [
    (lambda s, d: (without(s, DOWN), d), f"source lacks {DOWN}"),
    (lambda s, d: (s, without(d, NORM)), f"destination lacks {NORM}"),
    (lambda s, d: ({**s, DOWN: s[DOWN].T}, d), f"{DOWN} has shape"),
    (lambda s, d: ({**s, DOWN: s[DOWN].half()}, d), f"{DOWN} has dtype torch.float16"),
    (lambda s, d: (s, {**d, NORM: d[NORM].to("meta")}), f"{NORM} is on meta"),
    (lambda s, d: (s, {**d, NORM: "text"}), f"{NORM} must be a tensor"),
    (lambda s, d: (s, {**d, "bias": nn.Parameter(torch.ones(1))}), "parameters bias unwritten"),
    (lambda s, d: (s, None), "destination is None"),
    (lambda s, d: ([s], d), "a list of modules or a mapping"),
    (lambda s, d: (s, {**d, NORM: s[DOWN][0, :20]}), f"{NORM} and the source's {DOWN} overlap"),
    (
        lambda s, d: (s, {**d, NORM: d[DOWN][0, :20]}),
        "destination's .* and the destination's .* overlap",
    ),
]


def assert_untouched_and_usable(target):
    assert all(tensor.isnan().all() for tensor in (target or {}).values())
    dist.all_reduce(total := torch.ones(1))
    assert total == 3


@both_transports
@on_ranks(3)
def test_bad_input_on_one_rank_raises_on_all(rank, transport):
    full = weights(spec())
    source, target = sides(SRC, DST, rank, full)
    resharder = Resharder(plan_reshard(SRC, DST), transport=transport)
    for spoil, message in BAD_INPUT:
        with pytest.raises(
            PydistError if rank == 1 else RankError,
            match=message if rank == 1 else f"rank 1 .*{message}",
        ) as caught:
            resharder.run(*(spoil(source, target) if rank == 1 else (source, target)))
        assert caught.value.destination == "untouched"
        assert rank == 1 or caught.value.ranks == (1,)
        assert_untouched_and_usable(target)
    resharder.run(source, target)
    if rank:
        assert_same(target, expected(full, DST, rank))


@on_ranks(3)
def test_ranks_that_disagree(rank):
    source, target = sides(SRC, DST, rank, weights(spec()))
    plan, other = plan_reshard(SRC, DST), plan_reshard(SRC, DST.with_ranks([2, 1]))
    for odd, options, run, message in [
        (other, {}, {}, "disagree on the plan"),
        (plan, {"transport": "p2p"}, {}, "disagree on the options"),
        (plan, {}, {"verify": True}, "disagree on the options"),
        (plan, {}, {"blend": 1.5}, "blend must be from 0 to 1"),
        (plan, {"staging_bytes": 9}, {}, "staging_bytes=9 is too small"),
        (plan_reshard(SRC, DST.with_ranks([2, 3])), {}, {}, "group has 3 ranks"),
    ]:
        resharder = Resharder(odd, **options) if rank == 2 else Resharder(plan)
        with pytest.raises((PydistError, RankError), match=message):
            resharder.run(source, target, **run if rank == 2 else {})
        assert_untouched_and_usable(target)


def fail_mid_transfer(rank, transport, fault, culprit):
    full = weights(spec())
    source, target = sides(SRC, DST, rank, full)

    def fail(_):
        if fault == "raises":
            raise MemoryError
        time.sleep(4) if fault == "stalls" else os.kill(os.getpid(), signal.SIGKILL)

    sound = dict(TRANSPORTS)
    if rank == culprit:
        faulty.before("send", 3, fail)
    # Only a stall needs the timeout. Were it needed otherwise, the test would be seen to hang.
    timeout = 2 if fault == "stalls" else 600
    resharder = Resharder(
        plan_reshard(SRC, DST), transport=transport, staging_bytes=3000, timeout=timeout
    )
    with pytest.raises((RankError, MemoryError), match="destination is incomplete") as caught:
        resharder.run(source, target)
    assert_same(source, expected(full, SRC, rank))
    with pytest.raises(PydistError, match="failed part-way"):
        resharder.run(source, target)
    assert caught.value.destination == "partial"
    if rank != culprit:
        assert caught.value.ranks == (culprit,)
    if fault == "dies":
        with pytest.raises(RankError, match=f"rank {culprit} died.*earlier"):
            pydist.barrier()
    else:  # Every rank lives, so the user's group and pydist's both still work.
        dist.all_reduce(total := torch.ones(1))
        assert total == 3
        TRANSPORTS.update(sound)
        sync(rank, SRC, DST, transport=transport)
    return caught.type


@pytest.mark.slow
@both_transports
@pytest.mark.parametrize(
    ("fault", "culprit", "outcome"),
    [
        ("dies", 0, ranks.DIED),
        ("dies", 2, ranks.DIED),
        ("stalls", 1, RankError),
        ("raises", 1, MemoryError),
    ],
)
def test_a_rank_fails_mid_transfer(transport, fault, culprit, outcome):
    before = ranks.shared_memory_files()
    results = ranks.run(3, fail_mid_transfer, transport, fault, culprit, may_die=True)
    assert results == [outcome if rank == culprit else RankError for rank in range(3)]
    assert ranks.shared_memory_files() <= before


@on_ranks(3)
def test_a_rank_that_never_calls(rank):
    if rank:
        with pytest.raises(RankError, match="did not answer in time"):
            Resharder(plan_reshard(SRC, DST), timeout=0.5).run(
                *sides(SRC, DST, rank, weights(spec()))
            )


@both_transports
@pytest.mark.parametrize("sender", [0, 1])
@on_ranks(3)
def test_verify_names_a_bit_that_flips_on_the_way(rank, transport, sender):
    model = ModelSpec.from_shapes({"w": (8, 3)}, split_dims={"w": 0})
    src, dst = TorchLayout(model=model, tp=2), TorchLayout(model=model, ranks=[2])
    source, target = sides(src, dst, rank, weights(model))
    flips = [1, 0]
    if rank == sender:
        faulty.before("send", 0, lambda self: self.outbound[2][5].bitwise_xor_(flips.pop(0)))
    resharder = Resharder(plan_reshard(src, dst), transport=transport)
    with pytest.raises(PydistError, match=f"w on rank 2 differs from w on rank {sender}"):
        resharder.run(source, target, verify=True)
    resharder.run(source, target, verify=True)


def test_verify_names_a_bit_that_flips_in_a_local_copy(monkeypatch):
    layout = TorchLayout(model=spec())
    source, target = sides(layout, layout, 0, weights(spec()))
    monkeypatch.setattr(Program, "end", lambda *_: target[DOWN].view(torch.int32)[19].add_(1))
    with pytest.raises(PydistError, match=f"{DOWN} on rank 0 differs from {DOWN} on rank 0"):
        Resharder(plan_reshard(layout, layout)).run(source, target, verify=True)


@on_ranks(3)
def test_verify_names_replicas_that_have_drifted(rank):
    src = TorchLayout(model=spec(), dp=3)
    source, target = sides(src, DST, rank, weights(spec()))
    source[NORM].view(torch.int32)[5] ^= rank == 2
    with pytest.raises(PydistError, match=f"{NORM} differs between rank 0 and rank 2"):
        Resharder(plan_reshard(src, DST)).run(source, target, verify=True)
    assert_untouched_and_usable(target)


@pytest.mark.parametrize(("row", "is_caught"), [(1, False), (2, True), (3, True), (4, False)])
@on_ranks(2)
def test_verify_compares_replicas_that_overlap_in_part(rank, row, is_caught):
    model = ModelSpec.from_shapes({"w": (6, 3)})
    halves = {r: [pydist.Piece("w", start=(2 * r, 0), shape=(4, 3), local="w")] for r in (0, 1)}
    src, dst = pydist.Layout.from_pieces(model, halves), TorchLayout(model=model)
    whole = torch.zeros(6, 3)
    whole[row, 1] = rank
    resharder = Resharder(plan_reshard(src, dst))
    fault = pytest.raises(PydistError, match="w differs between rank 0 and rank 1")
    with fault if is_caught else contextlib.nullcontext():
        resharder.run(
            {"w": whole[2 * rank :][:4]}, sides(src, dst, rank, {"w": whole})[1], verify=True
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_verify_makes_no_tensor_larger_than_staging(dtype):
    model = ModelSpec.from_shapes({"w": (1024, 2048)})
    src, dst = TorchLayout(model=model), TorchLayout(model=model, dtype=dtype)
    source, target = {"w": torch.randn(2048, 1024).T}, pydist.allocate(dst, 0)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        Resharder(plan_reshard(src, dst), staging_bytes=1 << 20).run(source, target, verify=True)
    assert max(event.cpu_memory_usage for event in profile.events()) <= 1 << 20
    assert target["w"].equal(source["w"].to(target["w"].dtype))


def test_a_state_dict_of_copies_is_refused_as_a_destination():
    module = nn.Linear(2, 3, bias=False)
    module.register_state_dict_post_hook(
        lambda _, state, *rest: state.update(weight=state["weight"].clone())
    )
    layout = TorchLayout(model=ModelSpec.from_shapes({"weight": (3, 2)}))
    with pytest.raises(PydistError, match="is a copy"):
        Resharder(plan_reshard(layout, layout)).run({"weight": torch.ones(3, 2)}, module)


@pytest.mark.parametrize("options", [{"transport": "rdma"}, {"timeout": 0}, {"staging_bytes": 1.5}])
def test_bad_options(options):
    with pytest.raises(PydistError, match=next(iter(options))):
        Resharder(plan_reshard(SRC, DST), **options)
