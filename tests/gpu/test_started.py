"""`start` beside the caller's own work on the GPU."""

import os
import threading
import warnings
from unittest import mock

import pytest
import torch

import pydist
from pydist.reshard import connections
from pydist.reshard.transports import cuda_driver
from tests.gpu.cards import OneToOne, never_pull, on_gpus

pytestmark = pytest.mark.gpu


def test_it_follows_the_callers_stream_and_sees_a_write(device):
    src, dst = ({"w": torch.zeros(1 << 20, device=device)} for _ in range(2))
    resharder = pydist.Resharder(pydist.plan_reshard(layout := pydist.layout_of(src), layout))
    for value in (1, 2, 3):
        new = torch.full_like(src["w"], value)
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            src["w"].copy_(new)
            resharder.start(src, dst).wait()
        assert dst["w"].eq(value).all()
    started = resharder.start(src, dst)
    src["w"].data.add_(1)
    with pytest.raises(pydist.PydistError, match="w was written"):
        started.wait()


@pytest.mark.parametrize("route", ["direct pull", "CUDA IPC", "NCCL"])
@on_gpus("ab", "AA")
def test_nothing_waits_for_the_whole_gpu_while_the_caller_computes(rank, group, device, route):
    events, call, wire = [], cuda_driver._call, connections.wire

    def watched(name, *arguments):
        if name in ("cuMemFree", "cuIpcCloseMemHandle"):
            events.append(threading.current_thread().name)
        return call(name, *arguments)

    if route == "CUDA IPC":
        never_pull()
    pair = OneToOne(group, transport="p2p" if route == "NCCL" else "auto")
    pydist.slice_intervals(tensor := torch.zeros(1 << 18, device=device), [(0, 1)])
    pydist.barrier(group=group)
    with mock.patch.object(connections, "wire", lambda *x: (wire(*x), events.append("set up"))[0]):
        started = pair.resharder.start(*pair.sides(tensor))
        assert events.pop() == "set up"
    started.wait()
    mock.patch.object(cuda_driver, "_call", watched).start()
    mock.patch.object(torch.accelerator, "synchronize", side_effect=AssertionError).start()
    for first in (1, 2):
        if rank == 0:  # The other rank then gives up its buffers within its started run.
            pair.resharder.release()
        assert pair.step(tensor, first, started=True) == route
    assert set(events) == ({"MainThread"} if rank or route != "direct pull" else set())


@on_gpus("aa", "AA")
def test_a_first_start_returns_though_its_peer_has_yet_to_be_called(rank, group, device):
    pair, tensor = OneToOne(group), torch.full((1 << 18,), 1.0 - rank, device=device)
    store = pydist.shell.groups.session_of(group).meeting.store
    if rank:
        store.wait(["go"])
    started = pair.resharder.start(*pair.sides(tensor))
    store.set("go", "1")
    started.wait()
    assert tensor.eq(1).all()


@on_gpus("ab", "AB")
def test_host_tensors_travel_through_the_callers_gpu(rank, group, device):
    torch.cuda.set_device(device)
    place = device if rank else torch.device("cpu")
    assert OneToOne(group).step(place, 0, started=True) == "NCCL"


@pytest.mark.parametrize("is_offloaded", [False, True])
@on_gpus("ab", "AB")
def test_a_start_keeps_nccl_out_of_a_queue_that_it_shares_with_the_caller(
    rank, group, device, is_offloaded
):
    torch.cuda.set_device(device)
    device = torch.device("cpu") if is_offloaded and rank == 0 else device
    pair = OneToOne(group)
    assert pair.step(device, 0, started=True) == "NCCL"
    if rank == 0:
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    assert pair.step(device, 1) == "NCCL"
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [pair.step(device, first, started=True) for first in (2, 3)] == ["gloo"] * 2
    if rank == 0:
        (warning,) = caught
        assert "CUDA_DEVICE_MAX_CONNECTIONS=1, NCCL could deadlock" in str(warning.message)
