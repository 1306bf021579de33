"""Real vLLM and SGLang servers on this host's CPU, and a check of what they generate."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.error import HTTPError

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import pydist
from pydist.checkpoint.converting import convert
from tests.ranks import free_port
from tests.stacks import site

ROOT = Path(__file__).parents[2]
PROMPT = [7 * i % 311 for i in range(300)]
"""More than two blocks of the prefix cache."""
FP8_SCHEME = pydist.BlockFp8(block=(32, 32), skip="*.0.self_attn.o_proj.weight")
_GREEDY = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "return_tokens_as_token_ids": True}
_START_SECONDS = 500
API_KEY = "made-up"
_SGLANG_FLAGS = """--device=cpu --attention-backend=torch_native --sampling-backend=pytorch
    --grammar-backend=none --skip-server-warmup --sleep-on-idle --max-total-tokens=2048
    --mem-fraction-static=0.5"""
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def build(kind, seed, **changes):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 311, "hidden_size": 128, "intermediate_size": 192, "head_dim": 32}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"max_position_embeddings": 512, "initializer_range": 0.1}
    if "moe" in kind:
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    if "deepseek" in kind:
        del sizes["head_dim"]
        sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        sizes |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "moe_layer_freq": 1}
        sizes |= {
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
            "routed_scaling_factor": 1.0,
        }
        sizes |= {"q_lora_rank": 64, "kv_lora_rank": 32, "num_key_value_heads": 4}
        sizes |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():  # Otherwise every seed would give the same norms.
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return model.eval()


def _install(folder, name, group, target):
    """Install a plugin of vLLM's, as pip would, for whoever has `folder` on their path."""
    record = folder / f"{name}-0.dist-info"
    record.mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text(f"Name: {name}\nVersion: 0\n")
    (record / "entry_points.txt").write_text(f"[vllm.{group}]\n{name} = {target}\n")


def environment(folder, stack=None):
    """Also installs the CPU platform for whoever has these variables."""
    plugins = folder / "plugins"
    _install(plugins, "plain_cpu", "platform_plugins", "tests.engines.cpu_platform:platform")
    return {
        "PYTHONPATH": os.pathsep.join([*site(stack), str(plugins), str(ROOT)]),
        "ENGINE_FAULT_FILE": str(folder / "fault"),
        "DO_NOT_TRACK": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "SGLANG_CACHE_DIR": str(folder.parent / "sglang-cache"),
        "VLLM_CACHE_ROOT": str(folder.parent / "vllm-cache"),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    }


def _open(url, route, body):
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}
    request = urllib.request.Request(f"{url}/{route}", data, headers)
    return _OPENER.open(request, timeout=120)


def call(url, route, body=None):
    with _open(url, route, body) as reply:
        return json.loads(reply.read() or "null")


@cache
def is_sglang(url):
    try:
        return bool(call(url, "model_info"))
    except HTTPError as error:
        error.close()
        return False


def _request(url, count, prompt, **options):
    if not is_sglang(url):
        return _open(
            url, "v1/completions", _GREEDY | options | {"prompt": prompt, "max_tokens": count}
        )
    sampling = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
    return _open(url, "generate", body | options)


def _generated(events):
    """SGLang's events each repeat what came before."""
    if "meta_info" in events[0]:
        rows = max((x["meta_info"].get("output_token_logprobs", []) for x in events), key=len)
        return [row[1] for row in rows], [row[0] for row in rows]
    found = [each["logprobs"] for x in events for each in x["choices"] if each["logprobs"]]
    tokens = [int(token.split(":")[1]) for x in found for token in x["tokens"]]
    return tokens, [logprob for x in found for logprob in x["token_logprobs"]]


def generate(url, count=8, prompt=PROMPT):
    """Tokens and their log-probabilities."""
    with _request(url, count, prompt) as reply:
        return _generated([json.load(reply)])


def generating(pool, url, count, prompt=PROMPT):
    """A future of the same, once the first token has come."""
    reply = _request(url, count, prompt, stream=True)

    def read(first):
        with reply:
            return _generated([json.loads(x[5:]) for x in (first, *reply) if x[:7] == b"data: {"])

    return pool.submit(read, reply.readline())


def gap(model, tokens, logprobs, prompt=PROMPT):
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    wanted = logits.float().log_softmax(-1)[range(len(tokens)), tokens]
    return (wanted - torch.tensor(logprobs)).abs().max().item()


def assert_serves(url, model):
    assert (found := gap(model, *generate(url))) < 1e-4, f"{url} is off by {found}"


class Server:
    """It is started as the README says: with PYDIST_API_KEY, no flag and no development mode.

    `env` changes its variables. With `has_controls`, vLLM also gets the routes by which a test
    pauses it and puts it to sleep.
    """

    def __init__(
        self, folder, model, *flags, has_gpu=False, stack=None, env=None, has_controls=True
    ):
        self._env = {"PYDIST_API_KEY": API_KEY} | (env or {})
        self._has_controls = has_controls and stack != "sglang"
        self.folder, self.port, self._has_gpu, self.stack = folder, free_port(), has_gpu, stack
        self.url = f"http://127.0.0.1:{self.port}"
        if stack == "sglang":
            command = ["tests.stacks.sglang_cpu", f"--model-path={model}", *_SGLANG_FLAGS.split()]
        else:
            command = ["vllm.entrypoints.cli.main", "serve", str(model)]
            command += ["--enforce-eager"] * (not self._has_gpu)
        self._command = [sys.executable, "-m", *command, "--host=127.0.0.1", f"--port={self.port}"]
        self._command += flags

    def start(self):
        env = os.environ | environment(self.folder, self.stack) | self._env
        if self._has_gpu:  # Without the CPU platform.
            env |= {
                "PYTHONPATH": os.getenv("PYTHONPATH", ""),
                "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
            }
        if self._has_controls:
            controls = self.folder / "controls"
            _install(controls, "controls", "general_plugins", "tests.engines.controls:register")
            env["PYTHONPATH"] = os.pathsep.join([env["PYTHONPATH"], str(controls), str(ROOT)])
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                self._command, env=env, stdout=log, stderr=log, start_new_session=True
            )
        return self

    def wait(self):
        for _ in range(2 * _START_SECONDS):
            with suppress(OSError):
                call(self.url, "model_info" if self.stack == "sglang" else "health")
                return self
            if self.process.poll() is not None:
                break
            time.sleep(0.5)
        raise AssertionError((self.folder / "log").read_text()[-6000:])

    def end(self):
        """Asked first, it removes its files from /dev/shm."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def tiny_server(folder, kind, *flags, **options):
    build(kind.removesuffix("-fp8"), 0).save_pretrained(model := folder / "model")
    if kind == "gemma2":  # A training state opens as it is.
        optimizer = torch.optim.Adagrad((module := build(kind, 0)).parameters())
        pydist.save_state(model := folder / "state", {"model": module, "optimizer": optimizer})
    if kind.endswith("-fp8"):
        convert(folder / "model", model := folder / "fp8", None, FP8_SCHEME)
    return Server(folder, model, "--skip-tokenizer-init", "--dtype=float32", *flags, **options)


def serving(factory, *specs, **options):
    servers = [tiny_server(factory.mktemp("engine"), *x, **options).start() for x in specs]
    try:
        yield [server.wait() for server in servers]
    finally:
        for server in servers:
            server.end()


def become(model, seed):
    """Give a model, sharded or not, new weights in place. Returns a plain model that has them."""
    whole = build(model.config.model_type, seed)
    for live, new in zip(model.parameters(), whole.parameters(), strict=True):
        if hasattr(live, "to_local"):
            live, new = live.to_local(), new.chunk(dist.get_world_size())[dist.get_rank()]
        live.detach().copy_(new.detach())
    return whole


def sharded(model):
    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
