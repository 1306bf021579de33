"""`lora="adapter"` against SGLang, and against vLLM's other versions."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from tests import ranks
from tests.engines import adapters
from tests.engines.in_flight import MODES
from tests.engines.servers import call, sharded
from tests.stacks import use_without_ray
from tests.stacks.engines import ENGINES, STACKS, tp
from tests.stacks.verl_job import Job, engine_around, model_config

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


def verls_server(url, config, model):
    """verl's own server, in front of the vLLM at `url`. Returns its arguments for vLLM too."""
    from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer

    server = object.__new__(vLLMHttpServer)
    server.config, server.model_config = config, model
    server._preprocess_engine_kwargs(arguments := {})
    config.max_model_len, model.processor = 512, None
    vars(server).update(
        _disaggregation_role=None, _submission_paused=False, _admitting=0, replica_rank=0
    )
    list_loras = mock.AsyncMock(side_effect=lambda: call(url, "lora_ids"))
    server.engine = SimpleNamespace(list_loras=list_loras, generate=mock.Mock(side_effect=EOFError))
    return server, arguments


def train_in_verl(rank, url):
    use_without_ray("verl")
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

    settings = adapters.FORMS["all linear"]
    model = sharded(adapters.adapted(0, **settings))
    config = model_config(model.config, lora_rank=16)
    job = Job(url, engine_around(FSDPEngine, model, config))
    assert "load_format" not in verls_server(url, job.config, model_config(merge=True, rank=8))[1]
    server, arguments = verls_server(url, job.config, config)
    assert arguments["load_format"] == "auto"

    for number, mode in enumerate(["hybrid", "hybrid", "standalone"], 1):
        manager = job.manager(mode, "pydist", server._resolve_sleep_level())
        adapters.step(model, number)
        if mode == "hybrid":
            manager.sleep_replicas()
        manager.update_weights(number)
        with pytest.raises(EOFError):
            asyncio.run(server.generate([1], {"max_tokens": 1}, "request"))
        name = server.engine.generate.call_args.kwargs["lora_request"].lora_name
        adapters.assert_adapts(url, adapters.adapted(number, **settings), name)
        dist.barrier()


def test_verl_sends_an_adapter_unless_it_is_told_to_merge(server):
    if server.stack != "vllm-0.24" or "verl" not in STACKS:
        pytest.skip("verl pins vLLM 0.24")
    with adapters.tidy(server.url):
        ranks.run(2, train_in_verl, server.url)


@pytest.mark.wide
@pytest.mark.skipif("sglang" not in STACKS, reason="not asked for")
def test_on_sglangs_experts(tmp_path_factory):
    spec = tmp_path_factory, "qwen3_moe", "--tp-size=2"
    for server in adapters.serving_adapters(*spec, stack="sglang", embeddings=False):
        adapters.check_experts(server.url)
