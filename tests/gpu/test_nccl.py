"""Ranks of several hosts: NCCL, its failures, and GPUs that a trainer and an engine share."""

import os
import time
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch

import pydist
from pydist import ModelSpec, RankError, TorchLayout, VllmLayout
from pydist.reshard.transports import nccl, proxy
from pydist.shell import communicator
from pydist.shell.device_waits import wait_for_streams
from pydist.shell.groups import session_of
from tests import card, ranks
from tests.core.planning.helpers import scale_down
from tests.gpu.cards import OneToOne, gpu, on_gpus, pose, run_on_gpus, simulated, sync
from tests.gpu.sleeping import SleepingPool
from tests.models import spec
from tests.reshard.transports import faulty

pytestmark = pytest.mark.gpu
SRC, DST = TorchLayout(model=spec(), dp=2, fsdp=True), VllmLayout(model=spec(), tp=2, ranks=[2, 3])


def communicators(group):
    return [each for each in session_of(group).communicators.values() if each.is_alive]


def in_the_default_group(rank):
    pose(f"host {rank}", rank)
    os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"] = "0", "1"
    with mock.patch("pydist.shell.process.set_device", return_value=gpu(rank)):
        torch.cuda.set_device(gpu(rank))
        pydist.init_process_group("nccl")
    return sync(torch.distributed.group.WORLD, SRC, DST.with_ranks([0, 1]), gpu(rank)).routes


def test_beside_the_default_groups_own_nccl():
    assert ranks.run(2, in_the_default_group, per_node=1, group=None) == [{1: "NCCL"}, {0: "NCCL"}]


def with_another_gpu_in_use(rank):
    """torch returns to the current GPU only if it has a context, which hides a missing guard."""
    pose(f"host {rank}", rank)
    group = pydist.connect("127.0.0.1", int(os.environ["MASTER_PORT"]), rank=rank, world_size=2)
    torch.cuda.set_device(0)
    torch.zeros(1, device="cuda:0")
    return sync(group, SRC, DST.with_ranks([0, 1]), gpu(rank)).routes


@simulated
def test_the_current_gpu_may_be_another():
    assert ranks.run(2, with_another_gpu_in_use, group=None) == [{1: "NCCL"}, {0: "NCCL"}]


@on_gpus("ab", "AB")
def test_a_message_follows_what_its_stream_has_queued(rank, group, device):
    own = communicator.Communicator(
        pydist.share(communicator.new_token(), group=group), [0, 1], rank, device
    )
    data, new = (torch.full((99,), x, dtype=torch.uint8, device=device) for x in (0, 1 + rank))
    received = torch.zeros_like(data)
    while not own.is_ready():
        time.sleep(0.001)
    torch.cuda.synchronize(device)
    with torch.cuda.device(device):
        torch.cuda._sleep(10**8)
    data.copy_(new)
    own.post([(1 - rank, data)], [(1 - rank, received)])
    while not own.is_ready():
        time.sleep(0.001)
    own.stream.synchronize()
    assert received.tolist() == [2 - rank] * 99
    pydist.barrier(group=group)


@on_gpus("ab", "AB")
def test_after_a_sleep_the_new_pages_are_written(rank, group, device):
    weights, cache = SleepingPool(device), SleepingPool(device)
    pair, tensor, _ = OneToOne(group, 1 << 20), weights.empty(1 << 20), cache.empty(1 << 20)
    cache.sleep()  # As a kv_cache is while NCCL starts.
    # Past the runs that are proven, and with no `release` to tell of the sleep.
    for first in range(4):
        assert pair.step(tensor, first) == "NCCL"
        weights.sleep()
        weights.wake()


@on_gpus("ab", "AB")
def test_its_memory_is_bounded_and_its_start_leaves_the_environment_alone(rank, group, device):
    pair, tensor = OneToOne(group, staging_bytes=1 << 20), torch.zeros(1 << 18, device=device)
    pydist.slice_intervals(tensor, [(0, 1)])
    pydist.barrier(group=group)
    before = torch.cuda.mem_get_info(device)[0]
    with mock.patch("os.putenv", side_effect=AssertionError):
        assert pair.step(tensor, 0) == "NCCL"
    sharers = 2 if gpu(0) == gpu(1) else 1
    assert before - torch.cuda.mem_get_info(device)[0] < sharers * communicator.most_bytes()
    pair.resharder.release()
    assert (pair.step(tensor, 1), len(communicators(group))) == ("NCCL", 1)


@simulated
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"nccl_fault": card.REFUSES}, "NCCL failed on rank.*(system error|did not start)"),
        ({"nccl_start_ms": 3000}, "NCCL failed on rank.*did not start within 2 s"),
        ({"total_bytes": 100 << 20}, "NCCL failed on rank.*(cuda error|did not start)"),
        ({"nccl_fault": card.IS_DEAF}, "NCCL failed on rank.*it had not arrived"),
        ({"nccl_fault": card.FLIPS_A_BIT}, "by NCCL, w on rank 1 differs"),
    ],
    ids=["refuses", "is late", "has no memory", "is deaf", "flips a bit"],
)
@on_gpus("ab", "AB")
def test_nccl_that_fails_gives_way_and_leaves_nothing_running(rank, group, device, fault, reason):
    pydist.slice_intervals(torch.zeros(1, device=device), [(0, 1)])
    pydist.barrier(group=group)
    for name, value in fault.items() if rank else ():
        setattr(card.state(), name, value)
    pair = OneToOne(group, timeout=4, staging_bytes=4 << 20)
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        routes = [pair.step(device, 0)]
    time.sleep(fault.get("nccl_start_ms", 0) / 2000)
    assert ([*routes, pair.step(device, 1)], len(caught)) == (["gloo"] * 2, 1)
    assert card.state().communicators == len(communicators(group))


@simulated
@on_gpus("abc", "ABB")
def test_only_the_settings_that_nccl_needs_equal_are_compared(rank, group, device):
    src = TorchLayout(model=ModelSpec.from_shapes({"w": (4,)}))

    def route_and_warnings(variables):
        with (
            mock.patch.dict(os.environ, variables, NCCL_HOSTID="ABB"[rank]),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            dst = TorchLayout(model=src.model, dp=2, ranks=[1, 2])
            routes = sync(group, src, dst, device, runs=1).routes
        return routes.get(0), " ".join(str(each.message) for each in caught)

    # As SGLang sets them, and a trainer on another host does not.
    engine = {"NCCL_CUMEM_ENABLE": "0", "NCCL_ALGO": "Ring", "NCCL_P2P_DISABLE": "1"}
    assert route_and_warnings(engine if rank else {}) == ("NCCL" if rank else None, "")
    assert route_and_warnings({"NCCL_CUMEM_ENABLE": "1"} if rank == 2 else {})[1] == ""

    # A rank that differs from its own host does without NCCL, and the others keep it.
    route, told = route_and_warnings(engine if rank == 2 else {})
    assert route == [None, "NCCL", "gloo"][rank]
    assert ("NCCL_CUMEM_ENABLE is '1' on rank 1 and '0' on rank 2" in told) == (rank != 1)

    card.state().nccl_version = 22103 if rank else 22705
    route, told = route_and_warnings({})
    assert route == ("gloo" if rank else None)
    assert "NCCL's version is '2.27.5' on rank 0 and '2.21.3' on rank" in told


@simulated
@on_gpus("ab", "AB")
def test_a_start_that_has_failed_is_not_tried_again(rank, group, device):
    card.state().nccl_start_ms = 3000 * rank
    pair = OneToOne(group, timeout=4, staging_bytes=1 << 20)
    pydist.slice_intervals(torch.zeros(1, device=device), [(0, 1)])
    pydist.barrier(group=group)
    with pytest.warns(RuntimeWarning, match="did not start within 2 s"):
        assert pair.step(device, 0) == "gloo"
    with mock.patch.object(nccl, "Communicator", side_effect=AssertionError):
        pair.resharder.release()
        assert pair.step(device, 1) == "gloo"
        with pytest.warns(RuntimeWarning, match="failed to start earlier"):
            assert OneToOne(group).step(device, 2) == "gloo"


def lose_the_sender(rank, group, device, fault):
    pair, tensor = OneToOne(group, timeout=6, staging_bytes=1 << 18), torch.zeros(1 << 18)
    pydist.slice_intervals(tensor := tensor.to(device), [(0, 1)])
    pydist.barrier(group=group)
    if rank == 0:
        faulty.before("send", 2, lambda _: os._exit(1) if fault == "dies" else time.sleep(8))
    with pytest.raises(RankError) as caught:
        pair.step(tensor, 0)
    torch.cuda.synchronize(device)
    return caught.value.destination, caught.value.ranks, communicators(group)


@pytest.mark.parametrize("fault", ["dies", "stalls"])
def test_a_lost_peer_is_an_error_and_the_card_still_works(fault):
    found = run_on_gpus("ab", "AB", lose_the_sender, may_die=fault == "dies", fault=fault)
    assert found[1] == ("partial", (0,), [])


@simulated
@on_gpus("ab", "AB")
def test_a_receive_that_failed_never_passes_and_nccl_starts_again(rank, group, device):
    pair = OneToOne(group, staging_bytes=1 << 18)
    assert [pair.step(device, first) for first in range(2)] == ["NCCL"] * 2
    card.state().nccl_fault = card.IS_DEAF * rank
    with pytest.raises(RankError):
        pair.step(device, 2)
    card.state().nccl_fault, pair = 0, OneToOne(group)
    assert pair.step(device, 3) == "NCCL"
    if rank:
        communicators(group)[0].abort()
    assert pair.step(device, 4) == "NCCL"


@simulated
@on_gpus("ab", "AB")
def test_a_device_that_never_finishes_is_an_error(rank, group, device):
    """The trainer's own kernel waits for a peer that never comes."""
    pair = OneToOne(group, timeout=2)
    pair.step(tensor := torch.zeros(1 << 18, device=device), 0)
    stuck = communicators(group)[0]
    stuck.post([], [(1 - rank, tensor)])
    while not stuck.is_ready():
        time.sleep(0.001)
    with pytest.raises(RankError, match=f"{device} did not finish its work within 2 s"):
        pair.resharder.run(*pair.sides(tensor))
    torch.cuda.current_stream(device).wait_stream(stuck.stream)
    with pytest.raises(RankError, match=f"{device} did not finish its work within 2 s"):
        wait_for_streams([device], timedelta(seconds=2))


@on_gpus("abab", "ABAB")
def test_a_trainer_and_an_engine_on_each_gpu_send_no_byte_through_the_host(rank, group, device):
    large = ModelSpec.from_shapes({"w": (2048, 1024), "b": (9,)}, split_dims={"w": 0})
    for src, dst, staging_bytes in [
        (SRC, DST, 9000),
        (SRC, DST.with_ranks([3, 0]), 9000),
        (TorchLayout(model=large, tp=2), TorchLayout(model=large, dp=2, ranks=[2, 3]), 16 << 20),
    ]:
        routes = sync(group, src, dst, device, staging_bytes=staging_bytes).routes
        assert routes == {peer: "NCCL" if (peer - rank) % 2 else "direct pull" for peer in routes}
        assert bool(routes) == (rank in (*src.ranks, *dst.ranks))


@on_gpus("abcabc", "ABCABC")
def test_relays_between_ranks_that_share_gpus(rank, group, device):
    scale_down(pytest.MonkeyPatch(), 2000)
    src, dst = TorchLayout(model=spec(), dp=3, fsdp=True), VllmLayout(model=spec(), dp=3)
    report = sync(group, src, dst.with_ranks([3, 4, 5]), device, nodes="ABCABC", runs=2)
    assert not any(slow in route for route in report.routes.values() for slow in ("gloo", "memory"))
    assert sum(pydist.share(len(communicators(group)), n, group=group) for n in range(6)) == 3


@pytest.mark.parametrize("step", ["import_buffers", "export_buffers"])
@on_gpus("abab", "ABAB")
def test_a_rank_that_its_gpus_proxy_cannot_serve_gives_way(rank, group, device, step):
    if rank % 2:
        mock.patch.object(proxy, step, side_effect=OSError("no room")).start()
    with warnings.catch_warnings(record=True, action="always") as caught:
        routes = sync(group, SRC, DST, device, runs=1).routes
    slow = [peer for peer in routes if routes[peer] == "gloo"]
    assert ["no room" in str(each.message) for each in caught] == [True] * len(slow)
    assert rank != 3 or slow == [0]


@on_gpus("aabb", "AABB")
def test_ranks_that_share_a_gpu_and_not_its_memory_say_so(rank, group, device):
    mock.patch("pydist.core.planning.routing.share_gpu_memory", return_value=False).start()
    src = TorchLayout(model=ModelSpec.from_shapes({"w": (4,)}), dp=2, fsdp=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        routes = sync(group, src, src.with_ranks([2, 3]), device, runs=1).routes
    assert set(routes.values()) == {"gloo" if rank % 2 else "NCCL"}
    assert ["share a GPU" in str(each.message) for each in caught] == [True] * (rank % 2)


def lose_one(rank, group, device, victim):
    for kind in (proxy.Proxied, nccl.Nccl) if rank == victim else ():
        kind.send = lambda self, n, x, send=kind.send: os._exit(1) if n == 2 else send(self, n, x)
    with pytest.raises(RankError) as caught:
        sync(group, SRC, DST, device, staging_bytes=3000, timeout=60)
    return caught.value.destination, caught.value.ranks


@pytest.mark.parametrize("victim", [1, 3])
def test_either_of_a_gpus_ranks_dies(victim):
    found = run_on_gpus("abab", "ABAB", lose_one, may_die=True, victim=victim)
    assert found == [ranks.DIED if rank == victim else ("partial", (victim,)) for rank in range(4)]
