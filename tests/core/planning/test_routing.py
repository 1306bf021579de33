import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pydist.core.planning.routing import (
    CUDA_IPC,
    GLOO,
    NCCL,
    SHARED_MEMORY,
    Station,
    routes_between,
    seats_of,
)


def station(host, gpu=None):
    return Station(host, 0, gpu, gpu is not None, gpu is not None, gpu and {"NCCL_PROTO": ""})


@pytest.mark.parametrize(
    ("option", "stations", "routes"),
    [
        ("auto", [station("a"), station("a")], (SHARED_MEMORY, GLOO)),
        ("shared", [station("a"), station("a")], (SHARED_MEMORY,)),
        ("p2p", [station("a"), station("a")], (GLOO,)),
        ("auto", [station("a"), station("b")], (GLOO,)),
        ("shared", [station("a"), station("b")], ()),
        ("auto", [station("a", "0"), station("a", "1")], (CUDA_IPC, NCCL, SHARED_MEMORY, GLOO)),
        ("shared", [station("a", "0"), station("a", "1")], (CUDA_IPC, SHARED_MEMORY)),
        ("p2p", [station("a", "0"), station("a", "1")], (NCCL, GLOO)),
        ("auto", [station("a", "0")._replace(on_gpu=False), station("b", "1")], (NCCL, GLOO)),
        ("auto", [station("a", "0"), station("a", "0")], (CUDA_IPC, SHARED_MEMORY, GLOO)),
        ("p2p", [station("a", "0"), station("a", "0")], (GLOO,)),
        ("auto", [station("a", "0"), station("a")], (SHARED_MEMORY, GLOO)),
        ("auto", [station("a", "0"), station("b", "1"), station("b", "1")], (NCCL, GLOO)),
        ("auto", [station("a", "0"), station("b", "1"), station("b")], (NCCL, GLOO)),
    ],
)
def test_both_ends_list_the_same_routes(option, stations, routes):
    seated, (a, b) = seats_of(stations, [0] * 3).connect(0, 1), stations[:2]
    assert routes_between(a, b, option, seated) == routes_between(b, a, option, seated) == routes


@pytest.mark.parametrize(
    ("other", "conflict"),
    [
        ({"NCCL_PROTO": "Simple"}, "NCCL_PROTO is '' on rank 0 and 'Simple' on rank 1"),
        (None, "rank 1 has no NCCL, or was told to use gloo"),
    ],
)
def test_jobs_that_set_nccl_up_differently_do_without_it(other, conflict):
    seats = seats_of([station("a", "0"), station("b", "1")._replace(device_backend=other)], [0, 0])
    assert (1 in seats.holders, seats.refusals[1]) == (False, conflict)


def test_one_job_takes_every_seat_where_two_set_nccl_up_differently():
    trainers = [station("a", "0"), station("b", "1")]
    engines = [each._replace(device_backend={"NCCL_PROTO": "Simple"}) for each in trainers]
    assert seats_of(trainers + engines, [9, 0, 0, 9]) == ({0: 0, 1: 1, 2: 0, 3: 1}, {})


places = st.tuples(st.sampled_from("abc"), st.sampled_from([None, 0, 1, 2]), st.integers(0, 3))


@given(st.lists(places, min_size=2, max_size=16))
def test_in_any_cluster_no_pair_takes_a_slow_route_that_it_could_avoid(ranks):
    stations = [station(host, None if gpu is None else f"{host}{gpu}") for host, gpu, _ in ranks]
    seats = seats_of(stations, far := [nbytes for _, _, nbytes in ranks])
    holders = {stations[rank].gpu: rank for rank in seats.holders.values()}
    assert len(set(seats.holders.values())) == len({each.gpu for each in stations} - {None})
    for (i, a), (j, b) in itertools.permutations(enumerate(stations), 2):
        routes = routes_between(a, b, "auto", seats.connect(i, j))
        assert routes[-1] == GLOO
        assert NCCL not in routes or a.gpu != b.gpu
        if a.gpu and b.gpu:
            assert far[i] <= far[holders[a.gpu]]
            assert routes[0] == (CUDA_IPC if a.host == b.host else NCCL)
