"""Direct pull from shared host memory. tests/gpu has it from a GPU's."""

import os
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import pydist
from pydist import PydistError, RankError, Resharder, TorchLayout, VllmLayout, plan_reshard
from pydist.reshard.transports import direct_read
from tests import ranks
from tests.fp8 import dequantized, quantized
from tests.models import assert_same, expected, spec, spoiled, weights
from tests.ranks import free_port, on_ranks

PULL = "direct pull"
ONE = TorchLayout(model=pydist.ModelSpec.from_shapes({"a": (8, 6), "b": (5,)}))
kept_or_not = pytest.mark.parametrize("keep_mapped", [False, True])


def share(tensor):
    return tensor.clone().share_memory_()


def read_only_mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return sum("r--s" in line and "/torch_" in line for line in lines)


def filled(value, share=torch.clone):
    shapes = ONE.model.shapes.items()
    return {name: share(value + torch.arange(torch.Size(s).numel()).view(s)) for name, s in shapes}


def one_to_one(**options):
    return Resharder(plan_reshard(ONE, ONE.with_ranks([1])), **options)


def step(sync, rank, source, wanted):
    target = filled(-99.0)
    report = sync.run(None if rank else source, target if rank else None)
    if rank:
        assert_same(target, wanted)
    return report


@on_ranks(3)
def test_every_rank_reads_its_peers_with_no_staging(rank):
    full = weights(spec())
    src = TorchLayout(model=spec(), dp=3, fsdp=True)
    source = {name: share(x) for name, x in pydist.shard_state_dict(full, src, rank).items()}
    for dtype in ("float32", "bfloat16", "float64"):
        dst = VllmLayout(model=spec(), tp=2, dtype=dtype)
        target = pydist.allocate(dst, rank) if rank < 2 else None
        sync = Resharder(plan_reshard(src, dst))
        for _ in range(2):
            report = sync.run(source, target and spoiled(target))
            assert_same(target or {}, expected(full, dst, rank) if target else {})
        assert report.routes == dict.fromkeys({0, 1, 2} - {rank}, PULL)
        assert (report.shared_peers, report.messages) == (tuple(report.routes), 0)
        assert report.staging_bytes == 0 or dtype == "float64"
        sync.run(source, target, verify=True)


@kept_or_not
@on_ranks(2)
def test_a_mapping_is_never_stale(rank, keep_mapped):
    sync = one_to_one(keep_mapped=keep_mapped)
    for value in (1.0, 2.0, 3.0):
        source = None  # Freed first, so that the new tensors take the same addresses.
        source = filled(value, share)
        assert step(sync, rank, source, filled(value)).routes == {1 - rank: PULL}
        source["a"] += 10
        step(sync, rank, source, source)
        source["a"] = share(source["a"].T.contiguous().T * 2)
        step(sync, rank, source, source)
    # The tensors move before a run that another rank's fault stops.
    source = filled(4.0, share)
    with pytest.raises((PydistError, RankError), match="destination lacks"):
        sync.run(None if rank else source, {})
    step(sync, rank, source, filled(4.0))


@kept_or_not
@on_ranks(2)
def test_nothing_is_held_after_a_run_or_else_after_release(rank, keep_mapped):
    sync = one_to_one(keep_mapped=keep_mapped)
    source = None if rank else filled(1.0, share)
    with mock.patch.object(direct_read, "map_region", wraps=direct_read.map_region) as mapping:
        for _ in range(3):
            step(sync, rank, source, filled(1.0))
    if rank:
        assert (mapping.call_count, read_only_mappings()) == [(6, 0), (2, 2)][keep_mapped]
        sync.release()
        assert read_only_mappings() == 0
    assert step(sync, rank, source, filled(1.0)).routes == {1 - rank: PULL}


@on_ranks(2)
def test_the_route_follows_the_source_in_and_out_of_shared_memory(rank):
    sync, shared = one_to_one(), pydist.allocate(ONE, 0, shared=True)
    for name, values in filled(2.0).items():
        shared[name].copy_(values)
    for source, route in [(filled(1.0), "shared memory"), (shared, PULL)] * 2:
        assert step(sync, rank, source, source).routes == {1 - rank: route}
    assert step(one_to_one(transport="p2p"), rank, shared, shared).routes == {1 - rank: "gloo"}


@on_ranks(2)
def test_one_direction_is_pulled_and_blended(rank):
    src = TorchLayout(model=ONE.model, dp=2, fsdp=True)
    dst, full = TorchLayout(model=ONE.model, dp=2), filled(8.0)
    source = pydist.shard_state_dict(full, src, rank)
    source = {name: x.clone().share_memory_() if rank else x for name, x in source.items()}
    report = Resharder(plan_reshard(src, dst)).run(source, target := filled(0.0), blend=0.25)
    assert report.routes == {1 - rank: "direct pull and shared memory"}
    assert_same(target, filled(2.0))


@pytest.mark.parametrize(
    ("fault", "warned", "reason"),
    [
        ("one is private", 0, "source's b cannot be read directly, since it is not in shared"),
        ("shared by name", 0, "file_descriptor strategy"),
        ("cannot map", 1, "rank 1 cannot read rank 0's tensors: forbidden"),
        ("other bytes", 1, "test bytes did not come through"),
    ],
)
@on_ranks(2)
def test_a_pull_that_cannot_be_gives_way_with_one_warning(rank, fault, warned, reason):
    source = filled(1.0, share)
    if fault == "one is private":
        source["b"] = source["b"].clone()
    elif fault == "shared by name":
        mock.patch.object(torch.UntypedStorage, "_get_shared_fd", return_value=-1).start()
    elif fault == "cannot map":
        mock.patch.object(
            direct_read, "map_region", side_effect=PermissionError("forbidden")
        ).start()
    else:
        mock.patch.object(
            direct_read, "map_region", return_value=torch.zeros(999).view(torch.uint8)
        ).start()
    sync = one_to_one()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert step(sync, rank, source, filled(1.0)).routes == {1 - rank: "shared memory"}
    assert [reason in str(each.message) for each in caught] == [True] * (rank == warned)


def lose_the_sender(rank):
    sync, source = one_to_one(keep_mapped=True), filled(1.0, share)
    step(sync, rank, source, source)
    if rank == 0:
        mock.patch.object(
            direct_read.DirectRead, "begin", side_effect=lambda run: os._exit(1)
        ).start()
    with pytest.raises(RankError, match="rank 0 died") as caught:
        step(sync, rank, source, source)
    return caught.value.destination, read_only_mappings()


def test_a_dead_senders_memory_is_let_go():
    assert ranks.run(2, lose_the_sender, may_die=True) == [ranks.DIED, ("partial", 0)]


@on_ranks(3)
def test_block_fp8_is_made_and_undone_by_whoever_pulls(rank):
    model, scheme = spec(num_hidden_layers=3), pydist.BlockFp8(block=(2, 3))
    full, rows = weights(model), TorchLayout(model=model, dp=3, fsdp=True)
    coded, stages = TorchLayout(model=model, dp=3).quantized(scheme), TorchLayout(model=model, pp=3)
    stored = quantized(full, coded.model, scheme)
    for src, given, dst, wanted in (
        (rows, full, coded, stored),
        (stages.quantized(scheme), stored, rows, dequantized(stored, scheme.block)),
    ):
        source = {name: share(x) for name, x in pydist.shard_state_dict(given, src, rank).items()}
        target, sync = pydist.allocate(dst, rank), Resharder(plan_reshard(src, dst))
        for verify in (False, True):
            report = sync.run(source, spoiled(target), verify=verify)
            assert set(report.routes.values()) == {PULL}
            assert_same(target, expected(wanted, dst, rank))


def test_ranks_in_one_process_read_any_tensor():
    port, source = free_port(), filled(1.0)

    def rank_in_a_thread(rank):
        with pydist.connect("127.0.0.1", port, rank=rank, world_size=2, timeout=30) as group:
            sync = one_to_one(group=group)
            return sync, step(sync, rank, source, source).routes

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(rank_in_a_thread, range(2)))
    assert [routes for _, routes in results] == [{1: PULL}, {0: PULL}]
    storage = weakref.ref(source.pop("a").untyped_storage())
    assert storage() is None
