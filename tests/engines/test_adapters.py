"""`lora="adapter"` against real vLLM."""

import pytest

from pydist import PydistError
from tests.engines import adapters
from tests.engines.in_flight import MODES

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    for server in adapters.serving_adapters(tmp_path_factory, "llama", "-tp=2"):
        yield server.url


def test_from_fsdp2(url):
    adapters.check_fsdp2(url)


def test_any_rank_scale_and_targets(url):
    adapters.check_forms(url)


def test_several_trainers_share_a_server(url, tmp_path):
    adapters.check_tenants(url, tmp_path)


def test_only_its_own_prefixes_are_dropped(url):
    adapters.check_caches(url)


@pytest.mark.parametrize("mode", MODES)
def test_running_requests(url, mode):
    adapters.check_running_requests(url, MODES[mode])


def test_a_torn_adapter_stops_no_other(url):
    adapters.check_a_torn_adapter(url)


def test_only_what_changed_is_sent(url):
    adapters.check_patches(url)


def test_refusals(url):
    adapters.check_refusals(url)


def test_a_base_that_changes_under_it(url):
    adapters.check_a_new_base(url)


def test_a_sleep(url):
    adapters.check_a_sleep(url)


def test_labels(url):
    adapters.check_labels(url)


def test_an_engine_without_lora_is_refused(llamas):
    with pytest.raises(PydistError, match="--enable-lora.*lora='merge'"):
        adapters.connect(llamas[0].url, adapters.adapted(1))


@pytest.mark.wide
@pytest.mark.parametrize("flags", ["-tp=2", "-tp=2 --enable-expert-parallel"])
def test_on_experts(tmp_path_factory, flags):
    worker = "--worker-cls=tests.engines.cpu_platform.adapted_experts.Worker"
    options = "qwen3_moe", worker, *flags.split()
    for server in adapters.serving_adapters(tmp_path_factory, *options, embeddings=False):
        adapters.check_experts(server.url)
