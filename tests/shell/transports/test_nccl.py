"""pydist's own communicator, and what becomes of a lost peer, on a stand-in for NCCL."""

import os
import time
from unittest import mock

import pytest
import torch.distributed as dist

import pydist
from pydist import RankError, Resharder, TorchLayout, plan_reshard
from pydist.core.planning.routing import Station
from pydist.shell.group import communicator
from pydist.shell.group.groups import session_of
from pydist.tensors.copying.memory import CPU
from tests import ranks
from tests.models import assert_same, spec, spoiled, weights
from tests.ranks import on_ranks
from tests.shell.sync.test_resharder import sides, sync
from tests.shell.transports import faulty, stand_ins


def pose(rank, gpus="abcd", hosts="ABCD", make=stand_ins.Nccl, has_ipc=False):
    stand_ins.use_nccl(make)
    station = Station(hosts[rank], os.getpid(), gpus[rank], True, has_ipc, {})
    mock.patch("pydist.shell.sync.survey._station", return_value=(station, CPU)).start()
    mock.patch("pydist.shell.sync.survey.borrowed_group", return_value=None).start()


def one_to_one(rank, **options):
    src, dst = TorchLayout(model=spec()), TorchLayout(model=spec(), ranks=[1])
    resharder = Resharder(plan_reshard(src, dst), staging_bytes=3000, **options)
    return resharder, *sides(src, dst, rank, weights(spec()))


def made():
    return list(session_of(dist.group.WORLD).communicators.values())


@on_ranks(4)
def test_ranks_that_share_a_gpu_leave_nccl_to_the_others(rank):
    """A trainer and an engine share a GPU. Two more engines are on other hosts."""
    pose(rank, gpus="aacd", hosts="AACD")
    src, dst = (
        TorchLayout(model=spec(), ranks=[1]),
        TorchLayout(model=spec(), dp=3, ranks=[0, 2, 3]),
    )
    for _ in range(2):
        routes = sync(rank, src, dst, staging_bytes=3000).routes
    engines = {0: "shared memory", 2: "NCCL", 3: "NCCL"}
    assert routes == (engines if rank == 1 else {1: engines[rank]})
    assert ([each.group.size for each in made()], stand_ins.Nccl.made) == (
        [3] * (rank > 0),
        rank > 0,
    )


@on_ranks(4)
def test_a_link_with_no_seat_and_no_ipc_says_why(rank):
    pose(rank, gpus="aabb", hosts="AABB")
    src = TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (4,)}), dp=2, fsdp=True)
    dst = src.with_ranks([2, 3])
    if rank % 2:
        with pytest.warns(RuntimeWarning, match=f"ranks {rank - 1} and {rank} share a GPU"):
            assert set(sync(rank, src, dst).routes.values()) == {"gloo"}
    else:
        assert set(sync(rank, src, dst).routes.values()) == {"NCCL"}


def refuse(*_):
    raise RuntimeError("no network")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("raises", "no network"), ("hangs", "did not start"), ("deaf", "it had not arrived")],
)
@on_ranks(2)
def test_a_route_that_fails_its_trial_gives_way(rank, fault, reason):
    makers = {"raises": refuse, "hangs": lambda *_: time.sleep(99), "deaf": stand_ins.Nccl}
    pose(rank, make=makers[fault])
    stand_ins.Nccl.is_deaf = rank == 1
    resharder, source, target = one_to_one(rank, timeout=3)
    with pytest.warns(RuntimeWarning, match=f"NCCL failed on rank.*{reason}") as caught:
        reports = [resharder.run(source, target and spoiled(target)) for _ in range(2)]
    assert ([report.routes for report in reports], len(caught)) == ([{1 - rank: "gloo"}] * 2, 1)
    if rank:
        assert_same(target, weights(spec()))


def lose_the_sender(rank, fault):
    pose(rank)
    faults = {
        "dies": lambda _: rank or os._exit(1),
        "stalls": lambda _: rank or time.sleep(5),
        "is not heard": lambda _: setattr(stand_ins.Nccl, "is_deaf", rank == 1),
    }
    faulty.before("send", 2, lambda transport: faults[fault](transport))
    resharder, source, target = one_to_one(rank, timeout=2)
    with pytest.raises(RankError) as caught:
        resharder.run(source, target)
    assert (caught.value.destination, made()) == ("partial", [])
    if fault == "is not heard":
        faults[fault], stand_ins.Nccl.is_deaf = lambda _: None, False
        assert one_to_one(rank)[0].run(source, target, verify=True).routes == {1 - rank: "NCCL"}
    return caught.value.ranks


@pytest.mark.parametrize(
    "fault", ["dies", "is not heard", pytest.param("stalls", marks=pytest.mark.slow)]
)
def test_a_receive_that_failed_never_passes(fault):
    found = ranks.run(2, lose_the_sender, fault, may_die=fault == "dies")[1]
    assert found == (0,) or fault == "is not heard"


@on_ranks(2)
def test_a_communicator_that_one_rank_has_lost_is_made_again(rank):
    pose(rank)
    resharder, source, target = one_to_one(rank)
    resharder.run(source, target)
    if rank:
        made()[0].abort()
    pydist.barrier()
    assert resharder.run(source, target, verify=True).routes == {1 - rank: "NCCL"}
    assert stand_ins.Nccl.made == 2


def test_the_users_settings_come_back(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    before = dict(os.environ)
    with communicator.survivable():
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert dict(os.environ) == before
