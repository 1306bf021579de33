"""One suite for every transport that can run with no GPU, and the choice among them."""

import os
import time
from unittest import mock

import pytest
import torch

import pydist
from pydist import ModelSpec, TorchLayout, VllmLayout
from pydist.core.planning import routing
from pydist.reshard.transports.builtin import TRANSPORTS
from pydist.reshard.transports.nccl import post_batch
from pydist.shell import segment
from tests.delta import stepped
from tests.models import assert_same, spec, weights
from tests.ranks import on_ranks
from tests.reshard.helpers import sync
from tests.reshard.transports import faulty

ROUTES = [route for route in TRANSPORTS if route != routing.CUDA_IPC]
every_route = pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)


def force(route):
    """NCCL's transport then runs on the group's own backend, which here is gloo."""
    mock.patch("pydist.reshard.transports.topology.routes_between", return_value=(route,)).start()


def test_every_route_has_a_transport():
    routes = {value for value in vars(routing).values() if isinstance(value, routing.Route)}
    assert routes == set(TRANSPORTS)


@every_route
@on_ranks(3)
def test_all_to_all_in_many_rounds(rank, route):
    force(route)
    src, dst = TorchLayout(model=spec(), dp=3, fsdp=True), VllmLayout(model=spec(), tp=2)
    report = sync(rank, src, dst, staging_bytes=3000, shared=not route.is_staged)
    assert set(report.routes.values()) == {route.name}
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
    report = sync(
        rank, TorchLayout(model=model), dst, staging_bytes=1 << 20, shared=not route.is_staged
    )
    assert route.is_staged <= report.staging_bytes <= 1 << 20


@every_route
@on_ranks(2)
def test_patches_take_their_links_transport_if_it_carries_them(rank, route):
    force(route)
    src, dst = TorchLayout(model=spec()), TorchLayout(model=spec(), ranks=[1])
    full, target = weights(spec()), pydist.allocate(dst, 1)
    source = {name: tensor.clone().share_memory_() for name, tensor in full.items()}
    resharder = pydist.Resharder(pydist.plan_reshard(src, dst), delta=True)

    def step(seed):
        new = stepped(full, seed)
        for name, tensor in source.items():
            tensor.copy_(new[name])
        report = resharder.run(*((None, target) if rank else (source, None)))
        if rank:
            assert_same(target, new)
        return report.routes[1 - rank]

    assert (step(0), step(1)) == (route.name, "gloo")
    post = mock.Mock(wraps=TRANSPORTS[routing.GLOO].post_host_messages)
    calls = {"carries_host_messages": True, "post_host_messages": post}
    TRANSPORTS[route] = type("Carrying", (TRANSPORTS[route],), calls)
    assert (step(2), post.called) == (route.name, True)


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
def test_a_buffer_that_does_not_carry_its_test_bytes_gives_way(rank):
    src, dst = TorchLayout(model=spec()), TorchLayout(model=spec(), ranks=[1])
    other = torch.zeros(1 << 20, dtype=torch.uint8)
    mock.patch.object(TRANSPORTS[routing.SHARED_MEMORY], "_import", return_value=other).start()
    with pytest.warns(RuntimeWarning, match="test bytes did not come through"):
        assert sync(rank, src, dst).routes == {1 - rank: "gloo"}
