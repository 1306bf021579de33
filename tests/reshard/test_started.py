"""`start` returns while the sync runs, and what its caller does meanwhile never goes unseen."""

import gc
import os
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import pydist
from pydist import PydistError, RankError, Resharder, TorchLayout, VllmLayout, plan_reshard
from tests import ranks
from tests.models import assert_same, expected, spec, spoiled, weights
from tests.ranks import on_ranks
from tests.reshard.helpers import both_transports, sides
from tests.reshard.transports import faulty

CHANGES = {
    "in place": (lambda p: p.detach()[3, 77].add_(1), "written"),
    "through data": (lambda p: p.data.mul_(2), "written"),
    "new data": (lambda p: setattr(p, "data", torch.zeros_like(p)), "given other storage"),
    "freed": (lambda p: p.untyped_storage().resize_(0), "given other storage"),
}


def linear(seed):
    torch.manual_seed(seed)
    return nn.Linear(256, 64)


def one_to_one(rank, **options):
    layout = TorchLayout(model=pydist.ModelSpec.from_shapes({"weight": (64, 256), "bias": (64,)}))
    sync = Resharder(plan_reshard(layout, layout.with_ranks([1])), staging_bytes=8192, **options)
    module = linear(rank)
    return sync, module, (None, module) if rank else (module, None)


@both_transports
@on_ranks(3)
def test_it_gives_what_run_gives_and_mixes_with_it(rank, transport):
    src, dst = TorchLayout(model=spec(), dp=3, fsdp=True), VllmLayout(model=spec(), tp=2)
    with Resharder(plan_reshard(src, dst), transport=transport, staging_bytes=3000) as sync:
        for step in range(4):
            source, target = sides(src, dst, rank, full := weights(spec(), step + 1))
            if rank == step:
                report = sync.run(source, target, verify=True)
            else:
                report = (started := sync.start(source, target, verify=True)).wait()
                assert started.done()
                assert started.wait() is report
            if target:
                assert_same(target, expected(full, dst, rank))
                assert set(report.written) == set(target)


@on_ranks(2)
def test_fsdp2_trains_while_its_weights_travel(rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    for module in (*model, model):
        fully_shard(module)
    src, optimizer = pydist.layout_of(model), torch.optim.SGD(model.parameters(), lr=0.1)
    target = pydist.allocate(dst := TorchLayout(model=src.model, dp=2), rank)
    has_computed = threading.Event()
    faulty.before("send", 1, lambda _: has_computed.wait(30))
    with Resharder(plan_reshard(src, dst), staging_bytes=3000) as sync:
        for _ in range(3):
            has_computed.clear()
            started = sync.start(model, target)
            model(torch.ones(64)).sum().backward()
            assert not started.done()
            has_computed.set()
            started.wait()
            assert_same(target, {name: x.full_tensor() for name, x in model.state_dict().items()})
            optimizer.step()
        started = sync.start(model, target)
        optimizer.step()
        with pytest.raises((PydistError, RankError), match="0.weight was written"):
            started.wait()


@pytest.mark.parametrize("when", ["before the first byte", "midway", "after the last"])
@on_ranks(2)
def test_a_source_that_changes(rank, when):
    is_midway, is_changed = threading.Event(), threading.Event()
    if when == "midway" and not rank:
        faulty.before("send", 2, lambda _: (is_midway.set(), is_changed.wait(30)))
    for change, fate in CHANGES.values():
        sync, module, arguments = one_to_one(rank)
        message = f"the source's weight was {fate} between start.. and wait"
        is_midway.clear(), is_changed.clear()
        if when == "before the first byte":  # It waits its turn, behind another.
            earlier, _, its_arguments = one_to_one(rank, name="earlier")
            if rank:
                dist.barrier()
            earlier.start(*its_arguments)
        started = sync.start(*arguments)
        if when == "after the last":
            pydist.barrier()
        if not rank:
            assert when != "midway" or is_midway.wait(30)
            change(module.weight)
            is_changed.set()
            if when == "before the first byte":
                dist.barrier()
        if rank and when == "after the last":
            started.wait()
            assert_same(module.state_dict(), linear(0).state_dict())
            continue
        with pytest.raises((PydistError, RankError), match=message) as caught:
            started.wait()
        assert (caught.value.destination == "untouched") == (when == "before the first byte")
        sync.close()


def test_storages_are_held_until_wait():
    layout = pydist.layout_of(source := linear(0))
    sync, storage = Resharder(plan_reshard(layout, layout)), source.weight.untyped_storage()
    started, bias = (
        sync.start(source, target := linear(1)),
        weakref.ref(source.bias.untyped_storage()),
    )
    for move in (lambda: storage.resize_(1 << 20), source.weight.share_memory_):
        with pytest.raises(PydistError, match="call wait"):
            move()
    storage.resize_(0)
    source.bias.data = torch.zeros(64)
    assert (storage.nbytes(), storage.data_ptr() == 0, bias() is None) == (0, False, False)
    with pytest.raises(PydistError, match="given other storage"):
        started.wait()
    assert (storage.nbytes(), storage.resize_(1 << 20).nbytes()) == (0, 1 << 20)
    sync.start(source := linear(2), target).wait()
    assert_same(target.state_dict(), source.state_dict())


def test_nothing_is_held_afterwards():
    layout = pydist.layout_of(source := linear(0))
    sync, storage = (
        Resharder(plan_reshard(layout, layout)),
        weakref.ref(source.bias.untyped_storage()),
    )
    (started := sync.start(source, linear(1))).wait()
    source.bias.data = torch.zeros(64)
    gc.collect()
    assert (started.done(), storage()) == (True, None)


def test_both_sides_in_one_buffer_and_tensors_with_no_version():
    flat = torch.arange(8.0)
    layout = pydist.layout_of({"w": flat[:4]})
    sync = Resharder(plan_reshard(layout, layout))
    sync.start({"w": flat[:4]}, {"w": flat[4:]}, blend=0.5).wait()
    assert flat.tolist() == [0, 1, 2, 3, 2, 3, 4, 5]
    with torch.inference_mode():
        source, target = {"w": torch.ones(4)}, {"w": torch.zeros(4)}
    sync.start(source, target).wait()
    assert_same(target, source)


def test_a_start_must_be_waited_for():
    layout = pydist.layout_of(source := linear(0))
    sync = Resharder(plan_reshard(layout, layout))
    sync.start(source, None)
    for call in (sync.run, sync.start):
        with pytest.raises(PydistError, match="has not been waited for"):
            call(source, linear(1))
    with pytest.raises(PydistError, match="the destination is None"):
        sync.close()
    with pytest.raises(PydistError, match="is closed"):
        sync.start(source, linear(1))


@on_ranks(2)
def test_bad_input_reaches_every_rank_at_wait(rank):
    sync, module, arguments = one_to_one(rank)
    started = sync.start(*(arguments if rank else ({}, None)))
    with pytest.raises(RankError if rank else PydistError, match="source lacks") as caught:
        started.wait()
    assert caught.value.destination == "untouched"
    sync.start(*arguments).wait()
    assert_same(module.state_dict(), linear(0).state_dict())


@on_ranks(2)
def test_later_calls_on_the_group_wait_their_turn(rank):
    src, dst = TorchLayout(model=spec()), TorchLayout(model=spec(), ranks=[1])
    runs = []
    for first in (1, 2, 3):
        source, target = sides(src, dst, rank, full := weights(spec(), first))
        sync = Resharder(plan_reshard(src, dst), staging_bytes=3000, name=str(first))
        runs.append((sync.start(source, target and spoiled(target)), target, full))
    assert pydist.average([rank]) == [0.5]
    for started, target, full in runs:
        started.wait()
        if rank:
            assert_same(target, full)


def lose_the_receiver(rank):
    sync, _, arguments = one_to_one(rank)
    faulty.before("arrival", 2, lambda _: rank and os._exit(1))
    with pytest.raises(RankError) as caught:
        sync.start(*arguments).wait()
    return caught.value.ranks, caught.value.destination


def test_a_peer_dies():
    assert ranks.run(2, lose_the_receiver, may_die=True)[0] == ((1,), "partial")
