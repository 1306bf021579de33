"""TRL's own GRPO trainer, and the example, beside a server that has a key and nothing else."""

import contextlib
import importlib
import io
import os
import re
import runpy
import socket
import subprocess
import sys

import pytest
import tokenizers
import transformers

import pydist
from tests import ranks, stacks
from tests.engines import adapters, async_trl
from tests.engines.grpo_trl import grpo_trainer
from tests.engines.servers import PROMPT, ROOT, Server, assert_serves, build, environment, gap

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(311)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=words, eos_token="w2")
    tokenizer.chat_template = "w5 {{ messages[0].content }}"
    model = build("llama", 0)
    model.generation_config.eos_token_id = list(range(2, 40))  # So answers differ in length.
    for part in (tokenizer, model):
        part.save_pretrained(folder / "model")
    return folder


@pytest.fixture(scope="module")
def url(folder):
    flags = "--dtype=float32", "--logprobs-mode=processed_logprobs"
    server = Server(folder, folder / "model", *flags, has_controls=False).start()
    try:
        yield server.wait().url
    finally:
        server.end()


def grpo(rank, folder, url):
    os.environ.update(environment(folder), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.update(ENGINE_PLAIN_KERNELS="1")
    sys.path.append(str(folder / "plugins"))
    import trl
    import vllm

    # OnlineDPOTrainer, which has a sync of its own, needs it.
    own_sync = importlib.import_module("trl.generation.vllm_client").VLLMClient.init_communicator
    with pytest.raises(pydist.PydistError, match="options of connect_engines.*'apikey'"):
        pydist.use_in_trl(apikey="misspelt")
    pydist.use_in_trl()
    pydist.use_in_trl(delta=True)
    options = {
        "vllm_mode": "server",
        "vllm_server_base_url": url,
        "vllm_group_port": (port := ranks.free_port()),
    }
    options = options if url else {"vllm_mode": "colocate", "vllm_enable_sleep_mode": True}
    trainer = grpo_trainer(folder, options)
    trainer.train()
    trainer.vllm_generation.sync_weights()
    model = trainer.model.eval()
    assert not model.lm_head.weight.equal(build("llama", 0).lm_head.weight)
    assert trainer.state.log_history[0]["pydist/seconds"] > 0
    assert "pydist/changed_share" in trainer.state.log_history[0]
    assert trl.generation.vllm_client.VLLMClient.init_communicator is own_sync
    assert list(trainer.vllm_generation.pydist_engines.status().values()) == [("current", 2)]
    if url:
        socket.create_connection(("127.0.0.1", port)).close()
        assert_serves(url, model)
        return
    (llm := trainer.vllm_generation.llm).wake_up(["kv_cache"])
    sampling = vllm.SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)[0].outputs
    logprobs = [each[t].logprob for t, each in zip(output.token_ids, output.logprobs, strict=True)]
    assert gap(model, list(output.token_ids), logprobs) < 0.1  # vLLM runs it in bfloat16.


def test_with_a_server(folder, url):
    ranks.run(1, grpo, folder, url, group=None, seconds=500)


def test_on_zero_3(folder, url):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={ranks.free_port()}"]
    command = [*launcher, "-m", "tests.engines.grpo_trl", folder, url]
    env = os.environ | stacks.environment("deepspeed")
    subprocess.run(command, check=True, cwd=ROOT, env=env, timeout=500)


def test_the_asynchronous_trainer(folder, url):
    ranks.run(1, async_trl.train, folder, url, group=None, seconds=500)


def train_adapters(rank, folder, url):
    import peft

    # The adapter starts far from the base, so samples of the base would show.
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    async_trl.train(rank, folder, url, {}, config)
    assert adapters.listed(url) == ["policy"], "TRL sends an adapter to a server that has LoRA"

    pydist.use_in_trl(lora="adapter", adapter_name="second")
    trainer = grpo_trainer(folder, {"vllm_mode": "server", "vllm_server_base_url": url}, config)
    trainer.train()
    assert all(log[async_trl.LOGPROB_GAP] < 1e-3 for log in trainer.state.log_history[:2])
    with pytest.raises(pydist.PydistError, match="colocated vLLM generates with no adapter"):
        grpo_trainer(folder, {"vllm_mode": "colocate"}, config)


@pytest.mark.wide
def test_both_trainers_generate_with_an_adapter(folder, tmp_path):
    flags = "--dtype=float32", "--logprobs-mode=processed_logprobs", *adapters.flags_for(None)
    server = Server(tmp_path, folder / "model", *flags, env={"ENGINE_PLAIN_KERNELS": "1"}).start()
    try:
        ranks.run(1, train_adapters, folder, server.wait().url, group=None, seconds=500)
    finally:
        server.end()


def run_the_example(rank, arguments, name="grpo.py"):
    sys.argv[1:] = arguments
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / name))["main"]()
    return output.getvalue()


def test_the_example_is_stopped_and_resumed(folder, url, tmp_path):
    def run(name, length):
        arguments = [url, f"--model={folder / 'model'}", f"--save={tmp_path / name}", length]
        return ranks.run(2, run_the_example, arguments, group=None, seconds=300)[0]

    def rewards(output):
        return re.findall(r"step (\d+): reward ([\d.]+)", output)

    def saved_model(name):
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name / "step-3")

    unbroken = run("unbroken", "--steps=3")
    before = run("stopped", "--more=1")
    after = run("stopped", "--steps=3")
    assert after.startswith(f"resuming {tmp_path / 'stopped'} at step 1")
    assert len(rewards(unbroken)) == 3
    assert " 0.0 MB sent" not in unbroken
    assert rewards(before + after) == rewards(unbroken)
    resumed = saved_model("stopped")
    assert not resumed.lm_head.weight.allclose(build("llama", 0).lm_head.weight, atol=1e-5)
    for name, weight in saved_model("unbroken").named_parameters():
        assert resumed.get_parameter(name).equal(weight), name
    assert_serves(url, resumed)


def test_the_asynchronous_example(folder, url):
    arguments = [url, f"--model={folder / 'model'}", "--steps=4"]
    output = ranks.run(2, run_the_example, arguments, "async_rl.py", group=None, seconds=300)[0]
    ages = [float(age) for age in re.findall(r"tokens were ([\d.]+) versions old", output)]
    assert (len(ages), ages[0]) == (4, 0)
    assert max(ages) > 0


def test_colocated(folder):
    ranks.run(1, grpo, folder, None, group=None, seconds=500)
