import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pydist.core.planning.routing import (
    CUDA_IPC,
    GLOO,
    NCCL,
    PULL,
    SHARED_MEMORY,
    Location,
    proxies_of,
    routes_between,
)


def location(host, gpu=None):
    return Location(host, 0, gpu, gpu is not None, gpu is not None, gpu and {"NCCL_PROTO": ""})


@pytest.mark.parametrize(
    ("option", "locations", "routes"),
    [
        ("auto", [location("a"), location("a")], (SHARED_MEMORY, GLOO)),
        ("shared", [location("a"), location("a")], (SHARED_MEMORY,)),
        ("p2p", [location("a"), location("a")], (GLOO,)),
        ("auto", [location("a"), location("b")], (GLOO,)),
        ("shared", [location("a"), location("b")], ()),
        ("auto", [location("a", "0"), location("a", "1")], (CUDA_IPC, NCCL, SHARED_MEMORY, GLOO)),
        ("shared", [location("a", "0"), location("a", "1")], (CUDA_IPC, SHARED_MEMORY)),
        ("p2p", [location("a", "0"), location("a", "1")], (NCCL, GLOO)),
        ("auto", [location("a", "0")._replace(on_gpu=False), location("b", "1")], (NCCL, GLOO)),
        ("auto", [location("a", "0"), location("a", "0")], (CUDA_IPC, SHARED_MEMORY, GLOO)),
        ("p2p", [location("a", "0"), location("a", "0")], (GLOO,)),
        ("auto", [location("a", "0"), location("a")], (SHARED_MEMORY, GLOO)),
        ("auto", [location("a", "0"), location("b", "1"), location("b", "1")], (NCCL, GLOO)),
        ("auto", [location("a", "0"), location("b", "1"), location("b")], (NCCL, GLOO)),
    ],
)
def test_both_ends_list_the_same_routes(option, locations, routes):
    chosen, (a, b) = proxies_of(locations, [0] * 3).connect(0, 1), locations[:2]
    pulled = (PULL,) * (a.host == b.host and option != "p2p")
    for ends in ((a, b), (b, a)):
        assert routes_between(*ends, option, have_nccl=chosen, is_encoded=False) == pulled + routes
        encoded = routes_between(*ends, option, have_nccl=chosen, is_encoded=True)
        assert encoded == pulled * (a.gpu == b.gpu) + routes


@pytest.mark.parametrize(
    ("other", "conflict"),
    [
        ({"NCCL_PROTO": "Simple"}, "NCCL_PROTO is '' on rank 0 and 'Simple' on rank 1"),
        (None, "rank 1 has no NCCL, or was told to use gloo"),
    ],
)
def test_jobs_that_set_nccl_up_differently_do_without_it(other, conflict):
    proxies = proxies_of(
        [location("a", "0"), location("b", "1")._replace(device_backend=other)], [0, 0]
    )
    assert (1 in proxies.by_rank, proxies.refusals[1]) == (False, conflict)


def test_one_job_takes_every_seat_where_two_set_nccl_up_differently():
    trainers = [location("a", "0"), location("b", "1")]
    engines = [each._replace(device_backend={"NCCL_PROTO": "Simple"}) for each in trainers]
    assert proxies_of(trainers + engines, [9, 0, 0, 9]) == ({0: 0, 1: 1, 2: 0, 3: 1}, {})


places = st.tuples(st.sampled_from("abc"), st.sampled_from([None, 0, 1, 2]), st.integers(0, 3))


@given(st.lists(places, min_size=2, max_size=16))
def test_in_any_cluster_no_pair_takes_a_slow_route_that_it_could_avoid(ranks):
    locations = [location(host, None if gpu is None else f"{host}{gpu}") for host, gpu, _ in ranks]
    proxies = proxies_of(locations, far := [nbytes for _, _, nbytes in ranks])
    by_rank = {locations[rank].gpu: rank for rank in proxies.by_rank.values()}
    assert len(set(proxies.by_rank.values())) == len({each.gpu for each in locations} - {None})
    for (i, a), (j, b) in itertools.permutations(enumerate(locations), 2):
        routes = routes_between(a, b, "auto", have_nccl=proxies.connect(i, j), is_encoded=False)
        routes = [route for route in routes if route.is_staged]
        assert routes[-1] == GLOO
        assert NCCL not in routes or a.gpu != b.gpu
        if a.gpu and b.gpu:
            assert far[i] <= far[by_rank[a.gpu]]
            assert routes[0] == (CUDA_IPC if a.host == b.host else NCCL)
