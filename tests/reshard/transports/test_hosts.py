"""Run with `pytest -m netns`, as root: two hosts as network namespaces, joined by a bridge."""

import os

import pytest

import pydist
from benchmarks.hosts import enter, on_a_switch
from tests import ranks
from tests.models import spec
from tests.reshard.helpers import sync

pytestmark = pytest.mark.netns


@pytest.fixture
def hosts():
    with on_a_switch(2) as names:
        yield names


def on_a_host(rank, hosts, listens_on):
    enter(hosts[rank // 2])
    if listens_on:  # With no hint, gloo alone would bind to loopback.
        del os.environ["GLOO_SOCKET_IFNAME"]
        address = "192.0.2.1" if rank else listens_on
        group = pydist.connect(address, 29600, rank=rank, world_size=4, timeout=60, api_key="key")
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


@pytest.mark.parametrize("listens_on", [None, "192.0.2.1", "0.0.0.0"])
def test_auto_mixes_both_transports(hosts, listens_on):
    results = ranks.run(4, on_a_host, hosts, listens_on, per_node=2, group=None)
    assert results == [((1,), (2, 3)), ((0,), (2, 3)), ((3,), (0, 1)), ((2,), (0, 1))]
