"""`lora="adapter"` against SGLang, and against vLLM's other versions."""

import pytest

from tests.engines import adapters
from tests.engines.in_flight import MODES
from tests.stacks.engines import ENGINES, tp

pytestmark = pytest.mark.stacks


@pytest.fixture(scope="module", params=ENGINES)
def server(request, tmp_path_factory):
    stack = request.param
    yield from adapters.serving_adapters(tmp_path_factory, "llama", tp(stack), stack=stack)


@pytest.fixture
def url(server):
    return server.url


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


def test_the_base_does_not_answer_for_it(url):
    adapters.check_no_answer_from_the_base(url)


def test_a_base_that_changes_under_it(url):
    adapters.check_a_new_base(url)


def test_a_sleep(url):
    adapters.check_a_sleep(url)


def test_labels(server):
    if server.stack == "vllm-0.24":
        pytest.skip("it labels no output")
    adapters.check_labels(server.url)
