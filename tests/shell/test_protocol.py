"""What ranks say to one another is versioned, plain, checked and bounded."""

import os
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import pydist
from pydist import PydistError, RankError, TorchLayout, VllmLayout
from pydist.core.job.messages import FailureNote, blame
from pydist.reshard.transports import topology
from pydist.shell import collective, meeting
from tests import ranks
from tests.models import spec, weights
from tests.ranks import on_ranks
from tests.reshard.helpers import sync

SRC, DST = TorchLayout(model=spec(), dp=2, fsdp=True), VllmLayout(model=spec(), tp=2)


def connect(rank, size=2):
    port = int(os.environ["MASTER_PORT"])
    return pydist.connect("127.0.0.1", port, rank=rank, world_size=size, timeout=60)


@pytest.mark.parametrize("odd", [0, 2])
@on_ranks(3, group=None)
def test_another_version_is_refused_on_every_rank(rank, odd):
    meeting.PROTOCOL += rank == odd
    with pytest.raises(PydistError, match="speaks version .*install the same pydist"):
        connect(rank, 3)


@on_ranks(2)
def test_the_ends_of_a_link_list_other_boxes(rank):
    real = topology.streams_of

    def reordered(work, transform):
        sent, received = real(work, transform)
        return sent._replace(flow=sent.flow[np.arange(len(sent.stream))[::-1]]), received

    topology.streams_of = reordered if rank else real
    with pytest.raises(PydistError, match="ranks 1 and 0 disagree on what the first") as caught:
        sync(rank, SRC, DST)
    assert caught.value.destination == "untouched"


@on_ranks(2, group=None)
def test_nothing_is_unpickled(rank, tmp_path):
    never = mock.Mock(side_effect=AssertionError)
    for name in ("pickle.loads", "pickle.load", "pickle.Unpickler", "torch.load"):
        mock.patch(name, never).start()
    mock.patch.object(dist.distributed_c10d, "_unpickler", never).start()
    with connect(rank) as group:
        for transport in ("p2p", "shared"):
            sync(rank, SRC, DST, group=group, transport=transport, verify=True)
        pydist.layout_of(torch.nn.Linear(2, 2), group=group)
        pydist.average({"loss": rank}, group=group)
        shard = pydist.shard_state_dict(weights(spec()), SRC, rank)
        pydist.save_checkpoint(tmp_path, SRC, shard, group=group)
        assert pydist.share([1, SRC], group=group) == [1, SRC]
        never.assert_not_called()


def framed(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        (framed(pickle.dumps({})), "rank 1 sent a bad message"),
        (framed(b'{"topic": 1}'), "rank 1 sent a bad message: topic"),
        (framed(b"[" * 1000), "rank 1 sent a bad message"),
        ((2**40).to_bytes(8, "little"), "rank 1 announced 1099511627776 bytes, over the limit"),
    ],
    ids=["a pickle", "another type", "nested", "too long"],
)
@on_ranks(2)
def test_a_bad_message_names_its_sender(rank, message, fault):
    if rank:
        data = torch.frombuffer(bytearray(message.ljust(1024)), dtype=torch.uint8)
        with collective.collective(None, "average") as call:
            call.swap([(0, data)], [(0, torch.empty_like(data))])
    else:
        with pytest.raises(RankError, match=fault):
            pydist.average([1])


@on_ranks(2)
def test_votes_over_the_limit_are_refused_by_their_sender(rank):
    collective.MAX_MESSAGE_BYTES = 5000
    with pytest.raises(PydistError if rank else RankError, match="over the limit of 5000 bytes"):
        pydist.average({"x" * 9999 * rank: 1})
    assert pydist.average([rank]) == [0.5]


def join_as(rank, jobs):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"):
        del os.environ[name]
    os.environ.update(
        OMPI_COMM_WORLD_RANK=str(rank), OMPI_COMM_WORLD_SIZE="2", PMIX_NAMESPACE=jobs[rank]
    )
    try:
        with pydist.process_group("gloo", 2 if len(set(jobs)) > 1 else 60):
            return pydist.share(f"data of {jobs[rank]}")
    except (PydistError, RankError) as error:
        return str(error)


@pytest.mark.slow
def test_a_rank_never_joins_another_job_on_its_port():
    assert ranks.run(2, join_as, "aa", group=None) == ["data of a"] * 2
    first, second = ranks.run(2, join_as, "ab", group=None)
    assert "rank 1 did not answer" in first
    assert "give each job its own MASTER_PORT" in second


@pytest.mark.parametrize(
    ("notes", "verdict"),
    [
        ({0: FailureNote("closed", 1), 1: FailureNote("closed", 2)}, "rank 2 died"),
        ({0: FailureNote("closed", 1), 1: FailureNote("late", 2, True)}, "rank 2 did not answer"),
        (
            {0: FailureNote("closed", 1), 1: FailureNote("MemoryError")},
            "rank 1 failed: MemoryError",
        ),
        ({0: FailureNote("closed", 1), 1: FailureNote("late", 0, True)}, "rank 0 did not answer"),
    ],
)
def test_blame_follows_who_waited_for_whom(notes, verdict):
    assert blame(0, notes[0], notes.get).reason.startswith(verdict)
