"""Each rank of a trainer holds a `vllm.LLM` of its own, as in colocated RL."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import pydist
from pydist.reshard.runner import Runner
from tests import ranks
from tests.engines.in_flight import KEEP_KV, fate_of, wait_until
from tests.engines.servers import PROMPT, become, build, environment, gap, sharded

pytestmark = pytest.mark.engines


def colocated(rank, folder):
    os.environ.update(environment(folder), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    sys.path.append(str(folder / "plugins"))
    import vllm

    from pydist.integrations.vllm import receiver

    llm = vllm.LLM(
        str(folder / "model"),
        dtype="float32",
        enforce_eager=True,
        skip_tokenizer_init=True,
        enable_sleep_mode=True,
        tensor_parallel_size=2,
        distributed_executor_backend="external_launcher",
        weight_transfer_config={"backend": "pydist"},
    )

    def assert_serves(model):
        options = vllm.SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
        (output,) = llm.generate({"prompt_token_ids": PROMPT}, options, use_tqdm=False)[0].outputs
        tokens = list(output.token_ids)
        logprobs = [each[t].logprob for t, each in zip(tokens, output.logprobs, strict=True)]
        assert gap(model, tokens, logprobs) < 1e-4

    model, fault = sharded(build("qwen3", 0)), Path(os.environ["ENGINE_FAULT_FILE"])
    with (
        mock.patch.object(receiver, "NEWEST_TESTED", "0.23"),
        pytest.warns(
            RuntimeWarning, match="newer than any tested, so its first update is verified"
        ),
    ):
        engines = pydist.connect_engines(llm, model)
    with engines, mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as runs:
        for step in (1, 2, 3):
            whole = become(model, step)
            if step == 3:
                llm.sleep(level=2)
            engines.update(version=step)
            if step == 3:
                llm.wake_up(["kv_cache"])
            assert_serves(whole)
        verified = [call.args[-1] for call in runs.call_args_list]
        assert verified == [True] * 2 + [False] * 4  # Of the trainer's rank and of its worker.
        pydist.barrier()
        fault.touch()
        with pytest.raises(pydist.RankError, match="the LLM was not updated.*serves nothing"):
            engines.update()
        with pytest.raises(pydist.PydistError, match="serves nothing"):
            assert_serves(whole)
        fault.unlink(missing_ok=True)
        engines.update()
        assert_serves(whole)


def generate_through_an_update(rank, folder):
    os.environ.update(environment(folder), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    sys.path.append(str(folder / "plugins"))
    import vllm

    llm = vllm.LLM(
        str(folder / "model"),
        dtype="float32",
        enforce_eager=True,
        skip_tokenizer_init=True,
        weight_transfer_config={"backend": "pydist"},
    )

    def generate(count):
        options = vllm.SamplingParams(temperature=0, max_tokens=count, logprobs=0, ignore_eos=True)
        (output,) = llm.generate({"prompt_token_ids": PROMPT}, options, use_tqdm=False)[0].outputs
        tokens = list(output.token_ids)
        return tokens, [each[t].logprob for t, each in zip(tokens, output.logprobs, strict=True)]

    def has_tokens():
        requests = llm.llm_engine.engine_core.engine_core.scheduler.requests
        return any(request.num_output_tokens for request in list(requests.values()))

    with pydist.connect_engines(llm, model := build("qwen3", 0)) as engines:
        engines.update()
        new = become(model, 1)
        with ThreadPoolExecutor() as pool:
            running = pool.submit(generate, 200)
            wait_until(has_tokens)
            engines.update(**KEEP_KV)
    assert fate_of(build("qwen3", 0), new, PROMPT, *running.result()) == "kept"
    assert gap(new, *generate(8)) < 1e-4


@pytest.mark.wide
def test_an_llm_generates_in_one_thread_while_another_updates_it(tmp_path):
    build("qwen3", 0).save_pretrained(tmp_path / "model")
    ranks.run(1, generate_through_an_update, tmp_path, seconds=500)


def test_llms_that_share_the_trainers_processes(tmp_path):
    build("qwen3", 0).save_pretrained(tmp_path / "model")
    ranks.run(2, colocated, tmp_path, seconds=500)
