"""Each engine is refused where a trainer's weights would make it wrong, and nowhere else."""

import json

import pytest

from pydist import PydistError
from tests.engines import fit
from tests.engines.servers import assert_serves, build, serving, tiny_server
from tests.stacks.engines import ENGINES, connect

pytestmark = pytest.mark.stacks


def test_another_function(dense):
    fit.another_function_is_refused(dense.url)


def test_tensors_that_reach_no_engine(dense):
    fit.a_trained_tensor_must_reach_it(dense.url)


def test_labels(dense):
    fit.the_label_follows_the_weights(dense.url, has_label=dense.stack not in ("vllm-0.24",))


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore:vLLM reloads layer by layer")
@pytest.mark.parametrize("stack", ENGINES)
def test_adapters(stack, tmp_path_factory):
    flags = ["--enable-lora"]
    if stack == "sglang":
        flags += [
            "--max-lora-rank=8",
            "--lora-target-modules=qkv_proj",
            "--lora-backend=torch_native",
        ]
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "ENGINE_PINS_NOTHING": "1"}
    for (server,) in serving(tmp_path_factory, ("llama", *flags), stack=stack, env=env):
        fit.others_adapters_are_spared(server.url, tmp_path_factory.mktemp("adapter"))


@pytest.mark.wide
@pytest.mark.parametrize("stack", ENGINES)
def test_an_engine_that_restarts_with_an_override(stack, tmp_path):
    flag = "--json-model-override-args" if stack == "sglang" else "--hf-overrides"
    server, model = tiny_server(tmp_path, "llama", stack=stack).start(), build("llama", 1)
    try:
        with connect(server.wait().url, model) as engines:
            engines.update()
            server.end()
            server._command += [flag, json.dumps(fit.OTHER_BASE)]
            server.start().wait()
            with pytest.raises(PydistError, match="rope_theta is 10000.0 for the trainer"):
                engines.update()
            assert engines.status()[server.url].state == "stale"
        with connect(server.url, model := build("llama", 2, **fit.OTHER_BASE)) as engines:
            engines.update()
        assert_serves(server.url, model)
    finally:
        server.end()
