"""A connection listens only where it was asked to, and its key decides who may join it."""

import dataclasses
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pydist
from pydist import PydistError, RankError
from pydist.shell import keys
from pydist.shell.groups import session_of
from pydist.shell.helpers import collectives
from tests import ranks
from tests.models import spec
from tests.ranks import on_ranks

KEY = "a key that only this test knows"


@dataclasses.dataclass
class Pickled:
    number: int


def connect(rank, address="127.0.0.1", **options):
    port = int(os.environ["MASTER_PORT"])
    return pydist.connect(address, port, rank=rank, world_size=2, **{"timeout": 60} | options)


def listening_addresses():
    """Those of this process's TCP sockets."""
    own_sockets = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            own_sockets.add(os.readlink(descriptor))
    addresses = set()
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        path = Path("/proc/self/net", table)
        for line in path.read_text().splitlines()[1:] if path.exists() else ():
            columns = line.split()
            if columns[3] == "0A" and f"socket:[{columns[9]}]" in own_sockets:
                words = bytes.fromhex(columns[1].partition(":")[0])
                packed = b"".join(words[at : at + 4][::-1] for at in range(0, len(words), 4))
                addresses.add(socket.inet_ntop(family, packed))
    return addresses


@on_ranks(2, group=None)
def test_only_the_given_address_is_listened_on(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "another"
    for address, wanted in (("127.0.0.2", "127.0.0.2"), ("localhost", "127.0.0.1")):
        with connect(rank, address) as group:
            assert listening_addresses() == {wanted}
            assert pydist.average([rank], group=group) == [0.5]
        assert not listening_addresses()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with pydist.process_group("gloo", 60):
        assert pydist.average([rank]) == [0.5]
        assert listening_addresses() == {"127.0.0.1"}


def test_an_address_that_serves_nobody_is_explained():
    port = ranks.free_port()
    with pytest.raises(PydistError, match="cannot listen on 192.0.2.77.*'0.0.0.0'"):
        pydist.connect("192.0.2.77", port, rank=0, world_size=2)
    with pytest.raises(RankError, match="listened only on 127.0.0.1") as caught:
        pydist.connect("localhost", port, rank=0, world_size=2, timeout=0.2)
    with socket.create_server(("127.0.0.1", port)):  # The error does not keep the port.
        assert caught.value.ranks == (1,)
        with pytest.raises(RankError, match="is in use"):
            pydist.connect("127.0.0.1", port, rank=0, world_size=2, timeout=0.2)


@on_ranks(2, group=None)
def test_with_no_key_plain_data_is_shared_and_no_pickle_is(rank):
    layout = pydist.VllmLayout(model=spec(), tp=2)
    plain = {"a": (1, 2.5, None), 3: [b"x" * 99, {"y"}], "ours": [layout, spec()]}
    plain["setting"] = pydist.DistSetting(rank=1, world_size=2)
    tensor = torch.arange(60, dtype=torch.bfloat16).view(6, 10).T
    with connect(rank) as group:
        assert pydist.share(plain if rank else None, src=1, group=group) == plain
        assert pydist.share(None if rank else tensor, group=group).equal(tensor)
        with pytest.raises(RankError if rank else PydistError, match="is a Pickled.*api_key"):
            pydist.share([Pickled(1)], group=group)

        # A sender that pickles all the same is not believed.
        if rank == 0:
            collectives.is_open_to_anyone = lambda _: False
            pydist.share(Pickled(1), group=group)
        else:
            with pytest.raises(RankError, match="rank 0 sent a bad object"):
                pydist.share(group=group)


@on_ranks(2, group=None)
def test_only_a_process_with_the_key_joins(rank):
    if rank == 0:
        os.environ["PYDIST_API_KEY"] = KEY
        group = connect(rank)
    else:
        with pytest.raises(PydistError, match="rank 0 has a key, and this rank has none"):
            connect(rank)
        with pytest.raises(PydistError, match="another key than rank 0; give every rank the same"):
            connect(rank, api_key="a guess")
        group = connect(rank, api_key=KEY)
    assert pydist.share(Pickled(rank), group=group) == Pickled(0)

    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    contents = b"".join(name.encode() + store.get(name) for name in store.list_keys())
    assert b"gloo" in contents
    assert KEY.encode() not in contents
    pydist.barrier(group=group)

    # The second set of connections, for background saves, is guarded alike.
    side = session_of(group).side()
    side.open(timedelta(seconds=60))
    assert side.key is session_of(group).key
    pydist.barrier(group=group)


@on_ranks(2, group=None)
def test_to_copy_the_fingerprint_of_the_key_is_not_enough(rank):
    keys.SharedKey.fingerprint = keys.SharedKey(KEY).fingerprint
    with pytest.raises(RankError, match="lacks the key"):
        connect(rank, api_key="a guess" if rank else KEY)


def test_a_peer_that_has_got_past_the_store_must_still_answer_the_challenge():
    store, timeout = dist.HashStore(), timedelta(seconds=60)
    connections = []

    def join(rank):
        connections.append(gloo := dist.ProcessGroupGloo(store, rank, 2, timeout))
        keys.challenge_peers(gloo, keys.SharedKey("a guess" if rank else KEY), "meeting", timeout)

    with ThreadPoolExecutor(2) as threads:
        first, _ = (threads.submit(join, rank) for rank in range(2))
    with pytest.raises(RankError, match="joined as rank 1 lacks the key"):
        first.result()


@pytest.mark.parametrize("key", ["", b"bytes", {"url": "key"}])
def test_a_key_that_is_no_text_is_refused(key):
    with pytest.raises(PydistError, match="api_key must be a string"):
        pydist.connect("127.0.0.1", ranks.free_port(), rank=0, world_size=1, api_key=key)
