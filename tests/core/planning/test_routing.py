import pytest

from pydist.core.planning.routing import (
    CUDA_IPC,
    GLOO,
    NCCL,
    SHARED_MEMORY,
    Station,
    backend_conflict,
    can_use_device_backend,
    routes_between,
)


def station(host, gpu=None):
    return Station(host, gpu, gpu is not None, gpu is not None, gpu and {"NCCL_PROTO": ""})


@pytest.mark.parametrize(
    ("option", "stations", "routes"),
    [
        ("auto", [station("a"), station("a")], (SHARED_MEMORY, GLOO)),
        ("shared", [station("a"), station("a")], (SHARED_MEMORY,)),
        ("p2p", [station("a"), station("a")], (GLOO,)),
        ("auto", [station("a"), station("b")], (GLOO,)),
        ("shared", [station("a"), station("b")], ()),
        ("auto", [station("a", "0"), station("a", "1")], (NCCL,)),
        ("shared", [station("a", "0"), station("a", "1")], (SHARED_MEMORY,)),
        ("auto", [station("a", "0"), station("b", "1")], (NCCL,)),
        ("auto", [station("a", "0")._replace(on_gpu=False), station("b", "1")], (NCCL,)),
        ("auto", [station("a", "0"), station("a", "0")], (CUDA_IPC, GLOO)),
        ("p2p", [station("a", "0"), station("a", "0")], (GLOO,)),
        ("auto", [station("a", "0"), station("a")], (SHARED_MEMORY, GLOO)),
        ("auto", [station("a", "0"), station("b", "1"), station("b", "1")], (GLOO,)),
    ],
)
def test_both_ends_list_the_same_routes(option, stations, routes):
    nccl, (a, b) = can_use_device_backend(stations), stations[:2]
    assert routes_between(a, b, option, nccl) == routes_between(b, a, option, nccl) == routes


@pytest.mark.parametrize(
    ("other", "conflict"),
    [
        ({"NCCL_PROTO": "Simple"}, "NCCL_PROTO is '' on rank 0 and 'Simple' on rank 1"),
        (None, "rank 1 has no NCCL, or was told to use gloo"),
    ],
)
def test_jobs_that_set_nccl_up_differently_do_without_it(other, conflict):
    stations = [station("a", "0"), station("b", "1")._replace(device_backend=other)]
    assert (can_use_device_backend(stations), backend_conflict(stations)) == (False, conflict)
    assert backend_conflict([station("a", "0"), station("b")]) is None
