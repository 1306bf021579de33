"""SGLang with DP attention: each worker has its own requests and KV, and they share the experts."""

import pytest

from tests import ranks
from tests.engines import in_flight
from tests.engines.servers import serving
from tests.stacks.engines import STACKS, train

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.wide,
    pytest.mark.skipif("sglang" not in STACKS, reason="not asked for"),
]
_FLAGS = "--tp-size=2", "--attn-dp-size=2"
_EXPERT_PARALLEL = "--ep-size=2", "--enable-dp-lm-head"


@pytest.fixture(scope="module", params=[(), _EXPERT_PARALLEL], ids=["tp", "ep"])
def server(request, tmp_path_factory):
    spec = ("qwen3_moe", *_FLAGS, *request.param)
    for (server,) in serving(tmp_path_factory, spec, stack="sglang"):
        yield server


def test_fsdp2_into_both_attention_ranks(server):
    ranks.run(2, train, "qwen3_moe", [server.url])


def test_running_requests_keep_their_kv(server):
    in_flight.check_kept_kv(server)


def test_each_token_has_the_version_that_made_it(server):
    in_flight.check_each_token_is_labelled(server, in_flight.KEEP_KV)


@pytest.mark.parametrize("mode", ["wait", "keep"])
def test_one_rank_has_a_request_and_the_other_is_idle(server, mode):
    in_flight.check_arrivals_wait(server, in_flight.MODES[mode])


def test_drain_timeout(server):
    in_flight.check_drain_timeout(server)


def test_a_torn_engine(server):
    in_flight.check_a_torn_engine(server)


def test_a_lease_that_runs_out(server):
    in_flight.check_a_lease_that_runs_out(server)


def test_a_sleeping_engine(server):
    in_flight.check_a_sleep_during_an_update(server)
