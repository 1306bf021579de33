"""Ranks of one host vote through shared memory, and lose nothing that a socket gave them."""

import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import pydist
from pydist import RankError
from pydist.shell import mailbox, segment
from pydist.shell.collective import Collective, collective
from pydist.shell.groups import session_of
from tests import ranks
from tests.ranks import on_ranks


def gather(value, timeout=None):
    with collective(None, "gather", timeout and timedelta(seconds=timeout)) as call:
        return call.gather(value, str)


def by_socket(call):
    """The peers to which it sent anything."""
    peers, post = set(), Collective.post

    def spy(self, messages, *, send):
        messages = list(messages)
        peers.update(peer for peer, _ in messages if send)
        return post(self, messages, send=send)

    with mock.patch.object(Collective, "post", spy):
        call()
    return peers


@pytest.mark.parametrize("hosts", ["AAAAA", "AAABB", "AAAA?"])
@on_ranks(5)
def test_only_other_hosts_are_told_by_socket(rank, hosts):
    mock.patch.object(mailbox, "host_identity", return_value=hosts[rank]).start()
    if hosts[rank] == "?":
        segment.FOLDER = "/nowhere"
    gather("")

    def many():
        for turn in range(30):
            time.sleep(0.002 * (turn % 5 == rank))
            assert gather(f"{turn} {rank}") == [f"{turn} {each}" for each in range(5)]

    told = {(rank + distance) % 5 for distance in (1, 2, 4)}
    assert by_socket(many) == {peer for peer in told if hosts[peer] != hosts[rank]}


@on_ranks(3)
def test_a_vote_that_fits_no_slot_goes_by_socket(rank):
    gather("")
    for size in range(mailbox.SLOT_BYTES - 200, mailbox.SLOT_BYTES + 1, 5):
        assert gather("x" * size * (rank == 1)) == ["", "x" * size, ""]


@on_ranks(2)
def test_a_repeated_run_on_one_host_uses_no_socket(rank):
    layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (4,)}), dp=2, fsdp=True)
    sync = pydist.Resharder(pydist.plan_reshard(layout, swapped := layout.with_ranks([1, 0])))
    source, target = pydist.allocate(layout, rank), pydist.allocate(swapped, rank)
    assert by_socket(lambda: sync.run(source, target)) == {1 - rank}
    assert by_socket(lambda: sync.run(source, target)) == set()


@on_ranks(2)
def test_the_vote_of_a_rank_that_gave_up_does_not_count(rank):
    gather("")
    if rank:
        dist.barrier()
    with pytest.raises(RankError, match="rank 1 did not answer in time") as caught:
        gather("", timeout=30 if rank else 0.2)
    assert caught.value.timed_out
    if not rank:
        dist.barrier()
    assert gather(str(rank)) == ["0", "1"]


def die_after_voting(rank):
    gather("")
    if rank:
        session_of(dist.group.WORLD).mailbox.fetch = lambda *_: os._exit(1)
    else:
        with pytest.raises(RuntimeError):  # It ends when rank 1 has died.
            dist.recv(torch.empty(1), 1)
        time.sleep(0.2)
    with pytest.raises(RankError) as caught:
        gather("")
    assert not caught.value.timed_out
    return caught.value.ranks


def test_nor_does_that_of_one_that_died():
    assert ranks.run(2, die_after_voting, may_die=True) == [(1,), ranks.DIED]


@pytest.mark.parametrize("early", [0, 1])
@on_ranks(2)
def test_a_meeting_that_nobody_joins_has_timed_out(rank, early):
    if rank == early:
        with pytest.raises(RankError, match="could not meet for gather") as caught:
            gather("", timeout=0.2)
        assert caught.value.timed_out
        assert caught.value.ranks == (1 - rank,)
    dist.barrier()
