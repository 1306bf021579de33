"""`lora="adapter"` against real vLLM."""

import os
import sys

import pytest

from pydist import PydistError
from tests import ranks
from tests.engines import adapters
from tests.engines.in_flight import MODES
from tests.engines.servers import PROMPT, build, environment, gap, sharded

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


@pytest.mark.wide
def test_replicas_behind_one_url(tmp_path_factory):
    """Each dp rank brings an API process, and only one of them sees a command."""
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "0"}
    for server in adapters.serving_adapters(tmp_path_factory, "llama", "-dp=2", env=env):
        model = adapters.adapted(0)
        with adapters.connect(server.url, model) as engines:
            for version in (1, 2):
                adapters.step(model, version)
                engines.update()
                for _ in range(6):
                    adapters.assert_adapts(server.url, model)
                    assert adapters.listed(server.url) == ["policy"]


@pytest.mark.wide
def test_pipeline_stages_and_a_scaled_embedding(tmp_path_factory):
    forms = {"": {"target_modules": [*adapters.LINEAR, "embed_tokens"], "r": 4}}
    flags = "-pp=2", "--model-impl=transformers"
    for server in adapters.serving_adapters(tmp_path_factory, "gemma2", *flags):
        adapters.check_forms(server.url, forms, "gemma2")


def colocated(rank, folder):
    os.environ.update(environment(folder), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    sys.path.append(str(folder / "plugins"))
    import vllm
    from vllm.lora.request import LoRARequest

    llm = vllm.LLM(
        str(folder / "model"),
        dtype="float32",
        enforce_eager=True,
        skip_tokenizer_init=True,
        tensor_parallel_size=2,
        distributed_executor_backend="external_launcher",
        weight_transfer_config={"backend": "pydist"},
        enable_lora=True,
        fully_sharded_loras=True,
    )

    def assert_serves(model, lora_request):
        options = vllm.SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
        (reply,) = llm.generate({"prompt_token_ids": PROMPT}, options, lora_request=lora_request)
        tokens, logprobs = list(reply.outputs[0].token_ids), reply.outputs[0].logprobs
        logprobs = [each[token].logprob for token, each in zip(tokens, logprobs, strict=True)]
        assert gap(model, tokens, logprobs) < 2e-4

    settings = adapters.FORMS["patterns and rsLoRA"]
    model = sharded(adapters.adapted(0, "qwen3", **settings))
    with adapters.connect(llm, model) as engines:
        for version in (1, 2):
            adapters.step(model, version)
            engines.update()
            whole = adapters.adapted(version, "qwen3", **settings)
            assert_serves(whole, LoRARequest("policy", 1, "unused"))
            assert_serves(build("qwen3", 0), None)


@pytest.mark.wide
def test_llms_in_the_trainers_processes_with_fully_sharded_slots(tmp_path):
    build("qwen3", 0).save_pretrained(tmp_path / "model")
    ranks.run(2, colocated, tmp_path, seconds=500)
