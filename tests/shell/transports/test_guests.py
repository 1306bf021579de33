"""A trainer and an engine on every GPU of several hosts, with stand-ins for NCCL and the driver."""

import os
import time
from unittest import mock

import pytest

from pydist import ModelSpec, RankError, TorchLayout, VllmLayout
from pydist.shell.transports import guests
from tests import ranks
from tests.core.planning.test_plan import scale_down
from tests.models import spec
from tests.ranks import on_ranks
from tests.shell.sync.test_resharder import sync
from tests.shell.transports import stand_ins
from tests.shell.transports.test_nccl import made, pose, refuse

pytestmark = stand_ins.without_a_gpu

SRC, DST = TorchLayout(model=spec(), dp=2, fsdp=True), VllmLayout(model=spec(), tp=2, ranks=[2, 3])


def colocate(rank, driver, hosts="ABAB", **options):
    stand_ins.load_driver(driver)
    pose(rank, gpus=hosts, hosts=hosts, has_ipc=True, **options)
    # The tensors are the host's, so nothing can be pulled.
    mock.patch("pydist.shell.sync.offers.share_gpu_memory", return_value=False).start()


@on_ranks(4)
def test_no_byte_goes_through_the_host(rank, driver):
    colocate(rank, driver)
    large = ModelSpec.from_shapes({"w": (2048, 1024), "b": (9,)}, split_dims={"w": 0})
    whole = TorchLayout(model=large, dp=2, ranks=[2, 3])
    for src, dst, staging_bytes in [
        (SRC, DST, 3000),
        (DST, SRC, 1 << 20),
        (SRC, DST.with_ranks([3, 0]), 3000),
        (TorchLayout(model=large, tp=2), whole, 16 << 20),
    ]:
        routes = sync(rank, src, dst, staging_bytes=staging_bytes, verify=True).routes
        assert routes == {peer: "NCCL" if (peer - rank) % 2 else "CUDA IPC" for peer in routes}
        assert bool(routes) == (rank in (*src.ranks, *dst.ranks))


@on_ranks(6)
def test_relays_between_guests(rank, driver):
    colocate(rank, driver, hosts := "ABCABC")
    scale_down(pytest.MonkeyPatch(), 2000)
    src, dst = TorchLayout(model=spec(), dp=3, fsdp=True), VllmLayout(model=spec(), dp=3)
    report = sync(rank, src, dst.with_ranks([3, 4, 5]), nodes=hosts, staging_bytes=20_000)
    assert set(report.routes.values()) <= {"NCCL", "CUDA IPC"}
    assert [each.group.size for each in made()] in ([], [3])


@pytest.mark.parametrize("fault", ["mapping", "lanes", "NCCL"])
@on_ranks(4)
def test_a_guest_that_cannot_be_served_gives_way(rank, driver, fault):
    colocate(rank, driver, make=refuse if fault == "NCCL" else stand_ins.Nccl)
    if fault != "NCCL" and rank % 2:
        step = "import_lanes" if fault == "mapping" else "export_lanes"
        mock.patch.object(guests, step, side_effect=OSError("no network")).start()
    with mock.patch("pydist.shell.sync.paths.warn") as warn:
        routes = sync(rank, SRC, DST, staging_bytes=3000, timeout=20).routes
    slow = [peer for peer in routes if routes[peer] == "gloo"]
    assert len(slow) == warn.call_count
    assert all("no network" in call.args[0] for call in warn.call_args_list)
    assert rank != 3 or slow == [0]


def lose(rank, driver, victim, fault):
    colocate(rank, driver)
    for kind in (guests.Guest, stand_ins.nccl.Nccl) if rank == victim else ():

        def send(self, round_, sends, real=kind.send):
            if round_ == 2:
                os._exit(1) if fault == "dies" else time.sleep(8)
            real(self, round_, sends)

        kind.send = send
    with pytest.raises(RankError) as caught:
        sync(rank, SRC, DST, staging_bytes=3000, timeout=5 if fault == "stalls" else 30)
    assert caught.value.destination == "partial"
    return caught.value.ranks


@pytest.mark.parametrize("victim", [1, 3])
@pytest.mark.parametrize("fault", ["dies", pytest.param("stalls", marks=pytest.mark.slow)])
def test_either_of_a_gpus_ranks_is_lost(driver, victim, fault):
    found = ranks.run(4, lose, driver, victim, fault, may_die=fault == "dies")
    # A stalled rank's partner stalls with it, so the blame is certain only for a death.
    if fault == "dies":
        assert found == [ranks.DIED if rank == victim else (victim,) for rank in range(4)]
