"""`connect_engines` on GPUs, into an engine of plain tensors in another process."""

import os
import threading
import warnings
from unittest import mock

import pytest
import torch

import pydist
from pydist import RankError
from pydist.copy import kernels
from pydist.reshard.codecs.gpu_pages import GpuComparer
from pydist.reshard.transports import cuda_driver, nccl, topology
from pydist.serving.trainer import connect
from pydist.serving.worker import sync
from tests import card
from tests.delta import stepped
from tests.engines import toy
from tests.fp8 import realistic
from tests.gpu.cards import on_gpus, simulated
from tests.gpu.sleeping import SleepingPool
from tests.models import assert_same

pytestmark = pytest.mark.gpu


def engine_on(device, pool=None):
    mock.patch.object(sync, "host_identity", topology.host_identity).start()
    shapes = toy.SHAPES.items()
    return toy.Engine({x: pool.empty(s) for x, s in shapes} if pool else toy.values(0, device))


def trainer_on(group, device, **options):
    mock.patch.object(sync, "host_identity", topology.host_identity).start()
    torch.cuda.set_device(device)
    return toy.connected(group, weights := toy.values(0, device), **options), weights


def update(engines, weights, seed, *, started=False):
    """Returns the route, and the warnings."""
    for name, tensor in toy.values(seed).items():
        weights[name].copy_(tensor)
    with warnings.catch_warnings(record=True, action="always") as caught:
        report = engines.start().wait() if started else engines.update()
    return report.transfer.routes[1], [str(each.message) for each in caught]


@simulated
@on_gpus("aa", "AA")
def test_the_first_update_after_a_sleep_is_mended_before_the_engine_serves(rank, group, device):
    if rank:
        (engine := engine_on(device, pool := SleepingPool(device))).serve(group)
        assert torch.cuda.current_device() == device.index  # An engine's loader relies on that.
        pool.sleep()
        pool.wake()
        engine.has_slept = card.state().ipc_fault = True
        engine.serve(group)
        for seed, served in zip((1, 2, 3, 4), engine.served, strict=True):
            assert_same(served, toy.values(seed))
        return
    connecting, weights = trainer_on(group, device)
    with connecting as engines:
        assert [update(engines, weights, seed) for seed in (1, 2, 3)] == [("direct pull", [])] * 3
        toy.over(group)
        route, told = update(engines, weights, 4)
    assert route == "shared memory"
    assert f"by direct pull, w on worker 0 of {toy.URL} differs from w on rank 0 of" in told[0]


@on_gpus("ab", "AB")
def test_patches_are_scattered_on_the_card(rank, group, device):
    steps = [toy.values(1)]
    for seed in range(3):
        steps.append(stepped(steps[-1], seed))
    if rank:
        (engine := engine_on(device)).serve(group)
        for served, wanted in zip(engine.served, steps, strict=True):
            assert_same(served, wanted)
        return
    connecting, weights = trainer_on(group, device, delta=True)
    with connecting as engines, warnings.catch_warnings(action="error"):
        for number, values in enumerate(steps):
            for name, tensor in values.items():
                weights[name].copy_(tensor)
            report = engines.start().wait().transfer
            assert (report.wire_bytes < report.sent_bytes / 20) == (number > 0)


@on_gpus("ab", "AB")
def test_pages_are_compared_on_the_card(rank, group, device):
    model = pydist.ModelSpec.from_shapes({"a": (1001, 77), "b": (3,)}, dtypes={"b": "float16"})
    one, found, compare = pydist.TorchLayout(model=model), [], GpuComparer.compare
    plan = pydist.plan_reshard(one, one.with_ranks([1]))
    sync = pydist.Resharder(plan, group=group, staging_bytes=1 << 20, delta=True)
    full, live = realistic(model), pydist.allocate(one, 0, device=device)
    with mock.patch.object(
        GpuComparer, "compare", lambda *x: found.extend(y := [*compare(*x)]) or y
    ):
        for seed, (share, most) in enumerate([(0, 1.3), (0, 0), (0.01, 0.03), (1, 1.3)]):
            full, found[:] = stepped(full, seed, share), []
            source = {name: tensor.to(device) for name, tensor in full.items()}
            sync.run(*((None, live) if rank else (source, None)))
            if rank:
                assert_same({name: tensor.cpu() for name, tensor in live.items()}, full)
            else:
                assert found
                assert sum(x.words.nbytes for x in found) <= most * 4 * model.numel


@on_gpus("ab", "AB")
def test_an_engine_holds_no_staging_between_updates(rank, group, device):
    if rank:
        (engine := engine_on(device)).serve(group)
        assert engine._worker._sync._direct._connections.staging_bytes == 0
        engine.serve(group)
        assert_same(engine.served[-1], toy.values(3))
        return
    connecting, weights = trainer_on(group, device)
    with connecting as engines:
        for seed in (1, 2, 3):
            assert update(engines, weights, seed, started=True) == ("NCCL", [])
        toy.over(group)


@pytest.mark.parametrize("connections", ["1", "8"])
@on_gpus("ab", "AB")
def test_a_started_update_neither_allocates_nor_queues_beside_the_caller(
    rank, group, device, connections
):
    if rank:
        (engine := engine_on(device)).serve(group)
        assert_same(engine.served[-1], toy.values(3))
        return
    connecting, weights = trainer_on(group, device)
    with connecting as engines:
        update(engines, weights, 1)
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = connections
        in_main_thread = {"_allocate": set(), "post": set()}

        def noting(owner, name):
            real = getattr(owner, name)

            def call(*arguments):
                in_main_thread[name].add(threading.current_thread() is threading.main_thread())
                return real(*arguments)

            return mock.patch.object(owner, name, call)

        with noting(cuda_driver, "_allocate"), noting(nccl.Communicator, "post"):
            for seed in (2, 3):
                assert update(engines, weights, seed, started=True) == ("NCCL", [])
    assert in_main_thread == {"_allocate": {True}, "post": {connections == "1"}}


@pytest.mark.parametrize("staging_bytes", [None, 1 << 17])
@on_gpus("ab", "AB")
def test_staging_grows_only_after_a_sleep_and_only_by_default(rank, group, device, staging_bytes):
    if rank:
        engine = engine_on(device)
        for has_slept in (False, True, False):
            engine.has_slept = has_slept
            engine.serve(group)
        engine.serve(group)
        for seed, served in zip((1, 2, 3), engine.served, strict=True):
            assert_same(served, toy.values(seed))
        return
    mock.patch.object(connect, "STAGING_BYTES", 1 << 17).start()
    connecting, weights = trainer_on(group, device, staging_bytes=staging_bytes)
    messages = []
    with connecting as engines:
        for seed in (1, 2, 3):
            for name, tensor in toy.values(seed).items():
                weights[name].copy_(tensor)
            messages.append(engines.update().transfer.messages)
            toy.over(group)
    awake, asleep, awake_again = messages
    assert awake == awake_again > 8
    assert asleep == awake if staging_bytes else asleep <= 2


@simulated
@pytest.mark.parametrize("route", ["NCCL", "gloo"])
@on_gpus("ab", "AB")
def test_nccl_starts_or_fails_on_connecting_and_never_in_a_pause(rank, group, device, route):
    card.state().nccl_fault = card.REFUSES if route == "gloo" else 0
    starts = mock.patch.object(nccl, "Communicator", wraps=nccl.Communicator).start()
    if rank:
        (engine := engine_on(device)).serve(group)
        assert_same(engine.served[-1], toy.values(3))
        assert starts.call_count == 1
        return
    connecting, weights = trainer_on(group, device)
    with warnings.catch_warnings(record=True, action="always") as caught, connecting as engines:
        assert (starts.call_count, bool(caught)) == (1, route == "gloo")
        assert [update(engines, weights, seed) for seed in (1, 2, 3)] == [(route, [])] * 3
    assert starts.call_count == 1


@simulated
@pytest.mark.parametrize("keep_mapped", [False, True])
@on_gpus("aa", "AA")
def test_an_engine_may_keep_its_mappings(rank, group, device, keep_mapped):
    if rank:
        engine_on(device).serve(group)
        assert (card.state().ipc_opens, card.state().mappings) == (1 if keep_mapped else 3, 0)
        return
    connecting, weights = trainer_on(group, device, keep_mapped=keep_mapped)
    with connecting as engines:
        assert [update(engines, weights, seed)[0] for seed in (1, 2, 3)] == ["direct pull"] * 3


@simulated
@pytest.mark.parametrize("free_mib", [260, 400])
@on_gpus("ab", "AB")
def test_a_full_gpu_is_noticed_on_connecting(rank, group, device, free_mib):
    if rank:
        card.state().total_bytes = free_mib << 20
        return engine_on(device).serve(group)
    message = f"worker 0 of {toy.URL}.*its GPU has .* free.*lower --gpu-memory-utilization"
    connecting, weights = trainer_on(group, device)
    if free_mib < 300:
        with pytest.raises(RankError, match=message), connecting:
            pass
        return None
    with pytest.warns(RuntimeWarning, match=message), connecting as engines:
        assert update(engines, weights, 1) == ("NCCL", [])
    return None


@on_gpus("ab", "AB")
def test_a_workers_slow_path_is_told_to_each_trainer_on_connecting(rank, group, device):
    if rank:
        mock.patch.dict("os.environ", {kernels.REQUIRE: "0"}).start()
        kernels._load = lambda _: "nvcc was not found"
        engine = engine_on(device)
    for seed in (1, 2):
        if rank:
            engine.serve(group)
            assert_same(engine.served[-1], toy.values(seed))
            continue
        connecting, weights = trainer_on(group, device)
        with pytest.warns(RuntimeWarning, match=f"on worker 0 of {toy.URL}, nvcc was not found"):
            engines = connecting.__enter__()
        assert update(engines, weights, seed) == ("NCCL", [])
        connecting.__exit__(None, None, None)


def test_a_nan_on_a_gpu_is_refused(device):
    with pydist.connect_engines([], weights := toy.values(0, device)) as engines:
        engines.update()
        weights["v"][7] = torch.nan
        with pytest.raises(pydist.PydistError, match="v has a NaN"):
            engines.update()
