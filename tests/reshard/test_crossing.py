"""Ranks that are not in the same call, on the same object, raise before a byte moves."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import pydist
from pydist import PydistError, Resharder, plan_reshard
from pydist.shell import session
from tests.ranks import on_ranks
from tests.reshard.helpers import both_transports, one_way
from tests.reshard.transports import faulty

PLAN = plan_reshard(*one_way({"w": (64, 64)}))


def send(rank, resharder, value):
    """Rank 0 sends `value`. Rank 1 must then have it, or, after an error, still have nothing."""
    tensors = {"w": torch.full((64, 64), -1.0 if rank else value)}
    try:
        resharder.run(*((None, tensors) if rank else (tensors, None)), verify=True)
    except PydistError:
        value = -1.0 if rank else value
        raise
    finally:
        assert (tensors["w"] == value).all()


@both_transports
@pytest.mark.parametrize("have_run", [0, 1, 2])
@on_ranks(2)
def test_two_resharders_in_opposite_orders(rank, transport, have_run):
    pair = {value: Resharder(PLAN, transport=transport) for value in (1.0, 2.0)}
    for value in list(pair)[:have_run]:
        send(rank, pair[value], value)
    for value in sorted(pair, reverse=rank == 1):
        with pytest.raises(PydistError, match="are running different Resharders"):
            send(rank, pair[value], value)
    for value in (2.0, 1.0, 2.0):
        send(rank, pair[value], value)


@on_ranks(2)
def test_names_pair_resharders_that_were_made_in_other_orders(rank):
    names = sorted(["actor", "reference"], reverse=rank == 1)
    pair = {name: Resharder(PLAN, name=name) for name in names}
    with pytest.raises(PydistError, match="name: rank 0 has actor, and rank 1 has reference"):
        send(rank, pair[names[0]], 1.0)
    send(rank, pair["actor"], 1.0)
    send(rank, pair["reference"], 2.0)


@on_ranks(2)
def test_one_rank_may_make_its_resharder_anew(rank):
    resharder = Resharder(PLAN)
    for value in (1.0, 2.0, 3.0):
        resharder = Resharder(PLAN) if rank else resharder
        send(rank, resharder, value)


@on_ranks(2)
def test_one_rank_has_made_more_resharders_than_the_other(rank):
    first, second = Resharder(PLAN), None if rank else Resharder(PLAN)
    with pytest.raises(PydistError, match="may be running different Resharders.*name="):
        send(rank, second or first, 2.0)
    send(rank, first, 1.0)
    if second:
        second.close()

    # One whose run has failed is no rival, though a traceback may keep it alive on one rank.
    failed = Resharder(PLAN)
    with pytest.raises(PydistError, match="lacks w"):
        failed.run({}, {})
    if rank:
        failed.close()
    send(rank, Resharder(PLAN), 3.0)


@on_ranks(2)
def test_different_calls(rank, tmp_path):
    calls = [
        lambda: send(rank, Resharder(PLAN), 1.0),
        pydist.barrier,
        pydist.share,
        lambda: pydist.average([1]),
        lambda: pydist.layout_of({"w": torch.ones(1)}),
        lambda: pydist.is_shared_disk(tmp_path),
        lambda: pydist.main_first().__enter__(),
    ]
    for index in range(len(calls)):
        with pytest.raises(PydistError, match="disagree on which call they are in"):
            calls[index - rank]()
    assert (pydist.share(rank, 1), list(tmp_path.iterdir())) == (1, [])


@both_transports
@on_ranks(2)
def test_a_second_thread_on_a_group_is_refused(rank, transport):
    is_inside, may_go = threading.Event(), threading.Event()
    faulty.before("send", 0, lambda _: (is_inside.set(), may_go.wait(60)))
    first, second = (Resharder(PLAN, transport=transport) for _ in range(2))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(send, rank, first, 1.0)
        assert is_inside.wait(60)
        with pytest.raises(PydistError, match="give each thread a group of its own"):
            send(rank, second, 2.0)
        may_go.set()
        running.result()
    send(rank, second, 2.0)


@both_transports
@on_ranks(2)
def test_threads_with_groups_of_their_own(rank, transport):
    def syncs(first, group):
        with Resharder(PLAN, group=group, transport=transport, staging_bytes=8000) as resharder:
            for step in range(20):
                send(rank, resharder, first + step)

    with ThreadPoolExecutor() as pool:
        list(pool.map(syncs, [100.0, 200.0], [dist.new_group(), dist.new_group()]))


@on_ranks(2)
def test_two_groups_may_connect_in_opposite_orders(rank):
    """Each rank's first thread waits in the store for what the other's second has yet to say."""
    groups, connect, turns = [dist.new_group(), dist.new_group()], session._gloo, threading.local()

    def late(*arguments):
        time.sleep(0.3 + 0.3 * (turns.index == rank))
        return connect(*arguments)

    def first_call(index):
        turns.index = index
        return pydist.share(index, group=groups[index])

    session._gloo = late
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(first_call, [0, 1])) == [0, 1]
