"""One suite for every transport that can run with no GPU, and the choice among them."""

import inspect
import os
import time
from unittest import mock

import pytest
import torch

import pydist
from pydist import ModelSpec, TorchLayout, VllmLayout
from pydist.core.job.messages import decode, encode
from pydist.core.planning import routing
from pydist.shell.transports import cuda_ipc, segment
from pydist.shell.transports.builtin import TRANSPORTS
from pydist.shell.transports.nccl import post_batch
from pydist.tensors.running.program import RunTensors
from tests.models import assert_same, spec, spoiled, weights
from tests.ranks import on_ranks
from tests.shell.sync.test_resharder import sides, sync
from tests.shell.transports import faulty

ROUTES = [route for route in TRANSPORTS if route != routing.CUDA_IPC]
every_route = pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)


def force(route):
    """NCCL's transport then runs on the group's own backend, which here is gloo."""
    mock.patch("pydist.shell.sync.wiring.routes_between", return_value=(route,)).start()


def test_every_route_has_a_transport():
    routes = {value for value in vars(routing).values() if isinstance(value, routing.Route)}
    assert routes == set(TRANSPORTS)


@every_route
@on_ranks(3)
def test_all_to_all_in_many_rounds(rank, route):
    force(route)
    src, dst = TorchLayout(model=spec(), dp=3, fsdp=True), VllmLayout(model=spec(), tp=2)
    report = sync(rank, src, dst, staging_bytes=3000)
    assert (bool(report.shared_peers), report.messages > 1) == (
        route.is_shared,
        not route.is_shared,
    )


@pytest.mark.slow
@every_route
@pytest.mark.parametrize(("late", "step"), [(0, "send"), (2, "arrival")])
@on_ranks(3)
def test_a_tensor_larger_than_staging_and_a_late_peer(rank, route, late, step):
    force(route)
    model = ModelSpec.from_shapes({"w": (640, 1024)}, split_dims={"w": 1})
    if rank == late:
        faulty.before(step, 1, lambda _: time.sleep(0.2))
    dst = TorchLayout(model=model, tp=2, ranks=[1, 2], dtype="float64")
    report = sync(rank, TorchLayout(model=model), dst, staging_bytes=1 << 20)
    assert 0 < report.staging_bytes <= 1 << 20


@on_ranks(4)
def test_auto_picks_for_each_pair(rank):
    src, dst = TorchLayout(model=spec(), dp=4, fsdp=True), VllmLayout(model=spec(), tp=4)
    report = sync(rank, src, dst, nodes="aabb", staging_bytes=3000)
    assert (report.shared_peers, report.p2p_peers) == ((rank ^ 1,), (2, 3) if rank < 2 else (0, 1))
    with pytest.raises(
        pydist.PydistError, match="cannot serve ranks . and ., which are on different hosts"
    ):
        sync(rank, src, dst, nodes="aabb", transport="shared")


@pytest.mark.parametrize("fault", ["posix_fallocate", "open"])
@on_ranks(3)
def test_without_shared_memory_one_rank_falls_back(rank, fault):
    src, dst = TorchLayout(model=spec(), dp=3, fsdp=True), TorchLayout(model=spec(), tp=3)
    if rank == 1:
        owner = os if fault == "posix_fallocate" else segment.Segment
        mock.patch.object(owner, fault, side_effect=OSError(28, "No space left on device")).start()
    with pytest.warns(RuntimeWarning, match="rank 1 .*No space left.* slower route"):
        assert sync(rank, src, dst, staging_bytes=3000).p2p_peers == [(1,), (0, 2), (1,)][rank]
    with pytest.raises(pydist.PydistError, match="cannot serve rank.*No space left"):
        sync(rank, src, dst, transport="shared")


def test_a_device_round_is_one_batch_and_never_an_empty_one():
    group, data = mock.Mock(), torch.zeros(1)
    assert post_batch(group, [], []) == group.method_calls == []
    works = post_batch(group, [(1, data), (2, data)], [(1, data)])
    calls = [call[0] for call in group.method_calls[1:]]
    assert calls == ["_start_coalescing", "recv", "send", "send", "_end_coalescing"]
    assert works == [group._end_coalescing.return_value]


@on_ranks(2)
def test_routes_follow_the_tensors_to_another_device(rank):
    """The stations and the choice are real. The device is a name, and gloo carries NCCL's route."""
    src, dst = TorchLayout(model=spec()), TorchLayout(model=spec(), ranks=[1])
    source, target = sides(src, dst, rank, full := weights(spec()))
    resharder, gpu = pydist.Resharder(pydist.plan_reshard(src, dst)), torch.device("cpu", 0)
    assert resharder.run(source, target).shared_peers == (1 - rank,)
    station = routing.Station("host", f"gpu {rank}", rank == 1, False, {})
    with (
        mock.patch.object(RunTensors, "accelerators", [gpu] * rank),
        mock.patch("pydist.shell.sync.wiring._station", return_value=(station, gpu)),
    ):
        assert resharder.run(source, target and spoiled(target)).p2p_peers == (1 - rank,)
    if rank:
        assert_same(target, full)
    assert resharder.run(source, target).shared_peers == (1 - rank,)


def test_an_ipc_handle_travels_as_plain_data():
    """With no GPU, this shows that torch's own arguments come through JSON unchanged."""
    given = dict.fromkeys(inspect.signature(cuda_ipc.rebuild_cuda_tensor).parameters) | {
        "tensor_cls": torch.Tensor,
        "tensor_size": torch.Size([64]),
        "tensor_stride": (1,),
        "tensor_offset": 16,
        "storage_cls": torch.storage.TypedStorage,
        "dtype": torch.uint8,
        "storage_device": 3,
        "storage_handle": b"\x00\xff",
        "storage_size_bytes": 80,
        "storage_offset_bytes": 512,
        "requires_grad": False,
        "ref_counter_handle": b"/torch_1",
        "ref_counter_offset": 7,
        "event_handle": b"\x80",
        "event_sync_required": True,
    }
    with mock.patch.object(cuda_ipc, "reduce_tensor", return_value=(None, (*given.values(),))):
        handle = decode(encode(cuda_ipc.handle_of(None)), cuda_ipc.Handle, 0)
    with mock.patch.object(cuda_ipc, "rebuild_cuda_tensor") as rebuild:
        cuda_ipc.open_handle(handle, 64, torch.device("cuda", 1))
    rebuild.assert_called_once_with(*(given | {"storage_device": 1}).values())
    with pytest.raises(OSError, match="outside the memory"):
        cuda_ipc.open_handle(handle, 65, torch.device("cuda", 1))
