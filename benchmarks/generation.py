"""What one update costs a live vLLM that is generating, beside TRL's asynchronous sync.

The server has 16 running requests of over 1,000 tokens: two groups of eight, as in GRPO. Its worker
notes when each step begins and ends. The *lost* time of an update is how much longer than usual the
worker idled between steps, and how much longer than usual it took over steps that computed old
tokens again. The trainer's own use of the cores is not in it, since a GPU would not feel that.
"""

import importlib
import json
import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from statistics import median
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import pydist
from benchmarks import engines
from benchmarks.measure import check, in_ms, report
from benchmarks.ranks import MODEL, free_port
from pydist.shell.background import run_in_thread

GROUPS = 2
REQUESTS = 16
PROMPT_TOKENS = 1030
REPEATS = 5


class Step(NamedTuple):
    """One step of the engine."""

    began: float
    ended: float
    requests: int
    tokens: int


class Extension(engines.Extension):
    """vLLM mixes this into its worker."""

    def log_steps(self: Any, path: str) -> None:
        """From now on, write a line to that file for each step."""
        execute = self.execute_model
        sample = self.sample_tokens
        begun: list[tuple[float, int, int]] = []

        def execute_and_note(batch: Any) -> Any:
            tokens = batch.num_scheduled_tokens.values()
            begun[:] = [(time.monotonic(), len(tokens), sum(tokens))]
            return execute(batch)

        def sample_and_log(grammar: Any) -> Any:
            output = sample(grammar)
            began, requests, tokens = begun[0]
            with open(path, "a") as log:
                print(json.dumps([began, time.monotonic(), requests, tokens]), file=log)
            return output

        self.execute_model = execute_and_note
        self.sample_tokens = sample_and_log


class Load:
    """Rank 0's running requests, and the steps that the engine takes for them."""

    def __init__(self, url: str, log: Any) -> None:
        self._url = url
        self._log = log
        self._steps: list[Step] = []
        self._streams = [run_in_thread(partial(self._stream, number)) for number in range(REQUESTS)]

    def _stream(self, number: int) -> None:
        """One request, which outlasts the benchmark unless it fails."""
        prompt = [1000 + number % GROUPS + 7 * position for position in range(PROMPT_TOKENS)]
        body = {"prompt": prompt, "max_tokens": 900, "ignore_eos": True, "stream": True}
        headers = {"Content-Type": "application/json"}
        data = json.dumps(body).encode()
        request = urllib.request.Request(f"{self._url}/v1/completions", data, headers)
        with urllib.request.urlopen(request) as reply:
            for _ in reply:
                pass

    @property
    def failures(self) -> int:
        return sum(map(Future.done, self._streams))

    def await_decoding(self) -> int:
        """Wait for a step that begins after now and only decodes. Returns its number."""
        now = time.monotonic()
        while True:
            self._steps += [Step(*json.loads(line)) for line in self._log.readlines()]
            for last in self._steps[-1:]:
                if last.began > now and last.tokens == last.requests == REQUESTS:
                    return len(self._steps) - 1
            check(not self.failures, "a request has failed")
            time.sleep(0.05)

    def steps(self, first: int, last: int) -> Sequence[Step]:
        return self._steps[first : last + 1]


def _gaps(steps: Sequence[Step]) -> list[float]:
    return [later.began - earlier.ended for earlier, later in pairwise(steps)]


def _lost_seconds(steps: Sequence[Step], usual: Sequence[Step]) -> float:
    usual_gap = median(_gaps(usual))
    usual_seconds = median(step.ended - step.began for step in usual)
    idled = sum(gap - usual_gap for gap in _gaps(steps))
    recomputing = [step for step in steps if step.tokens > step.requests]
    return idled + sum(step.ended - step.began - usual_seconds for step in recomputing)


def _trl(url: str, model: Any, send_weights: Callable[[Any], object]) -> Any:
    """TRL's own trainer, as far as its sync needs one. gloo stands in for its NCCL."""
    from trl.generation.async_vllm_client import AsyncVLLMClient

    client = AsyncVLLMClient(url)
    transfer = SimpleNamespace(pause=client.pause, resume=client.resume, send_weights=send_weights)
    trainer: Any = object.__new__(importlib.import_module("trl").AsyncGRPOTrainer)
    vars(trainer).update(
        model=model,
        accelerator=importlib.import_module("accelerate").Accelerator(cpu=True),
        weight_transfer=transfer,
        model_version=0,
        rollout_worker=None,
    )
    return trainer


def _compare(url: str, rank: int, model: Any, log: Any) -> None:
    pool = ThreadPoolExecutor(1)
    post = engines.poster(url, rank)
    bare_seconds: list[float] = []

    def with_worker(method: str, trainer_side: Callable[[], Any], *arguments: str) -> Any:
        """Call a method of `Extension` in the worker, while the trainer does its own side."""
        engine_side = pool.submit(post, "collective_rpc", method=method, args=arguments)
        result = trainer_side()
        engine_side.result()
        return result

    def bare() -> None:
        pydist.barrier(group=group)
        bare_seconds.append(sync.run(model, None).seconds)

    def send_weights(whole: Any) -> None:
        with_worker("reloaded", partial(engines.broadcast_all, group, whole))

    def by_trl() -> None:
        if rank:  # The connection counts its calls on every rank.
            engines.broadcast_all(group, ())
        trl._sync_weight_merged(time.time())

    port = pydist.share(free_port())
    join = partial(engines.join_as_trainer, port, rank, model, workers=1)
    group, sync = with_worker("join", join, str(port))
    trl = _trl(url, model, send_weights)
    with pydist.connect_engines(url, model) as connected:
        contenders: dict[str, Callable[[], object]] = {
            "update": partial(connected.update, in_flight="keep", keep_kv_cache=True),
            "bare run": partial(with_worker, "bare", bare),
            "TRL's sync": by_trl,
            "keep": partial(connected.update, in_flight="keep"),
        }
        # This is each one's warm-up too.
        totals = []
        for contender in list(contenders.values())[:3]:
            post("collective_rpc", method="overwrite")
            contender()
            totals.append(post("collective_rpc", method="total"))
        check(totals == totals[:1] * 3, "the engine's weights")

        post("collective_rpc", method="log_steps", args=[log.name])
        load = Load(url, log) if rank == 0 else None
        marks = [load.await_decoding() for _ in range(2)] if load else []
        windows: dict[str, list[Sequence[Step]]] = {name: [] for name in contenders}
        # The two slow ones are taken less often.
        turns = ["update", "bare run"] * REPEATS + ["TRL's sync"] * 3 + ["keep"]
        for name in turns:
            pydist.barrier()
            contenders[name]()
            if load:
                marks.append(load.await_decoding())
                windows[name].append(load.steps(*marks[-2:]))
        pydist.barrier()
    if load:
        _report(windows, load.steps(*marks[:2]), median(bare_seconds[1:]), load.failures)


def _report(
    windows: dict[str, list[Sequence[Step]]], usual: Sequence[Step], bare: float, failures: int
) -> None:
    def computed_again(name: str) -> int:
        return max(sum(step.tokens - step.requests for step in steps) for steps in windows[name])

    lost = {}
    for name in ("update", "TRL's sync", "keep"):
        lost[name] = median(_lost_seconds(steps, usual) for steps in windows[name])
    report("generation lost to an update, in bare transfers", lost["update"] / bare, most=1.5)
    report(
        "TRL's asynchronous sync loses, times ours", lost["TRL's sync"] / lost["update"], least=10
    )
    report('"keep" without keep_kv_cache loses, times ours', lost["keep"] / lost["update"])
    report("tokens computed again", computed_again("update"), most=0)
    report('the same for "keep" without keep_kv_cache', computed_again("keep"))
    report("requests that failed", failures, most=0)
    step_seconds = median(step.ended - step.began for step in usual)
    print(f"    lost: {in_ms(lost)}\n    {in_ms({'bare run': bare, 'a step': step_seconds})}")


def _trainer(url: str) -> None:
    with pydist.process_group("gloo") as here, torch.no_grad(), NamedTemporaryFile("r") as log:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        _compare(url, here.rank, model, log)


def main() -> None:
    print(f"{MODEL}, FSDP2 on 2 ranks into a vLLM with {REQUESTS} running requests", flush=True)
    flags = (
        "--dtype=bfloat16 --max-model-len=2048 --kv-cache-memory-bytes=1G "
        f"--worker-extension-cls={__name__}.Extension"
    )
    command = [sys.executable, "-m", "tests.engines.beside", MODEL, flags, "-m", __name__]
    # TRL's sync needs /pause, and the bare run /collective_rpc.
    subprocess.run(command, check=True, env=os.environ | {"VLLM_SERVER_DEV_MODE": "1"})


if __name__ == "__main__":
    _trainer(sys.argv[1])
