"""Run with `pytest -m netns`, as root: two hosts as network namespaces, joined by a veth pair."""

import ctypes
import os
import subprocess
from contextlib import ExitStack

import pytest

import pydist
from tests import ranks
from tests.models import spec
from tests.shell.sync.test_resharder import sync

pytestmark = pytest.mark.netns


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def hosts():
    names = [f"pydist-{os.getpid()}-{i}" for i in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 192.0.2.{number}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names


def on_a_host(rank, hosts, is_connected):
    with open(f"/run/netns/{hosts[rank // 2]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    if is_connected:  # With no hint, gloo alone would bind to loopback.
        del os.environ["GLOO_SOCKET_IFNAME"]
        group = pydist.connect("192.0.2.1", 29600, rank=rank, world_size=4, timeout=60)
    else:
        os.environ.update(MASTER_ADDR="192.0.2.1", GLOO_SOCKET_IFNAME="wire")
        pydist.init_process_group("gloo", 60)
        group = None
    model = spec(hidden_size=512, intermediate_size=2048)
    src, dst = (
        pydist.TorchLayout(model=model, dp=4, fsdp=True),
        pydist.VllmLayout(model=model, tp=4),
    )
    report = sync(rank, src, dst, staging_bytes=1 << 20, verify=True, group=group)
    return report.shared_peers, report.p2p_peers


@pytest.mark.parametrize("is_connected", [False, True])
def test_auto_mixes_both_transports(hosts, is_connected):
    results = ranks.run(4, on_a_host, hosts, is_connected, per_node=2, group=None)
    assert results == [((1,), (2, 3)), ((0,), (2, 3)), ((3,), (0, 1)), ((2,), (0, 1))]
