import pytest

from pydist.core.planning.routing import (
    CUDA_IPC,
    GLOO,
    NCCL,
    SHARED_MEMORY,
    Station,
    can_use_device_backend,
    routes_between,
)


def station(host, gpu=None):
    return Station(host, gpu, *[gpu is not None] * 3)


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
