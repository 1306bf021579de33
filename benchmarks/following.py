"""A 1% version from a folder to a serving vLLM, beside vLLM's own `sparse_disk` backend.

Two servers have the same model. They take turns to go from one real step's weights to the next's,
and back. Either pause is timed by the caller, from its request to pause until the server resumes.
"""

import importlib
import os
import secrets
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import pydist
from benchmarks.delta import MODEL, at_one_percent, real_step
from benchmarks.engines import poster
from benchmarks.measure import check, in_ms, report
from pydist.checkpoint.storage.lookup import locate, open_storage
from pydist.serving.trainer.follower import Follower, FollowOptions

_ROUNDS = 7
_RATE = 1e-5


class _Cost(NamedTuple):
    """What one version took."""

    read_bytes: int
    paused_seconds: float
    seconds: float
    """From the moment at which its files are there until the engine serves it."""


class _SparseDisk:
    """The trainer's side of vLLM's backend, which starts from the server's own checkpoint."""

    def __init__(self, post: Callable[..., Any], folder: Path, weights: Mapping[str, Tensor]):
        self._post = post
        self._folder = folder
        self._held = {name: weight.clone() for name, weight in weights.items()}
        self._version = 0
        folder.mkdir()
        post("init_weight_transfer_engine", init_info={"patch_dir": str(folder)})

    def _publish(self, weights: Mapping[str, Tensor]) -> int:
        from vllm.distributed.weight_transfer.sparse_disk_engine import save_sparse_patches
        from vllm.distributed.weight_transfer.sparse_nccl_engine import SparseWeightPatch

        patches = []
        for name, weight in weights.items():
            changed = (weight != self._held[name]).view(-1).nonzero().view(-1)
            patches.append(
                SparseWeightPatch(
                    name=name,
                    indices=changed.int(),
                    values=weight.view(-1)[changed],
                    full_shape=tuple(weight.shape),
                )
            )
            self._held[name].copy_(weight)
        self._version += 1
        return int(save_sparse_patches(patches, self._folder, self._version).stat().st_size)

    def serve(self, weights: Mapping[str, Tensor]) -> _Cost:
        nbytes = self._publish(weights)
        began = time.perf_counter()
        self._post("pause?mode=wait")
        self._post("start_weight_update")
        self._post("update_weights", update_info={"version": self._version})
        self._post("finish_weight_update")
        self._post("resume")
        seconds = time.perf_counter() - began
        return _Cost(nbytes, seconds, seconds)


def _follow(publisher: pydist.Publisher, follower: Follower) -> _Cost:
    published = publisher.publish((publisher.version or 0) + 1)
    began = time.perf_counter()
    news = follower.step()
    seconds = time.perf_counter() - began
    assert news is not None
    check(news.version == published.version and news.updated, "the follower's version")
    return _Cost(published.nbytes, news.metrics["pydist/paused_seconds"], seconds)


def _start(stack: ExitStack, servers: Any, folder: Path, *flags: str) -> Any:
    folder.mkdir()
    flags += ("--dtype=bfloat16", "--max-model-len=256", "--skip-tokenizer-init")
    # The peer's routes exist only in development mode.
    env = {"PYDIST_API_KEY": os.environ["PYDIST_API_KEY"], "VLLM_SERVER_DEV_MODE": "1"}
    server = servers.Server(folder, locate(MODEL), *flags, env=env, has_controls=False).start()
    stack.callback(server.end)
    return server


def _measure(stack: ExitStack, folder: Path) -> dict[str, list[_Cost]]:
    servers = importlib.import_module("tests.engines.servers")
    ours = _start(stack, servers, folder / "ours")
    backend = '--weight-transfer-config={"backend": "sparse_disk"}'
    theirs = _start(stack, servers, folder / "theirs", backend)

    versions = at_one_percent(real_step(_RATE))
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    peer = _SparseDisk(poster(theirs.wait().url, 0), folder / "patches", weights)
    publisher = stack.enter_context(pydist.Publisher(folder / "run", model))

    def become(flat: Tensor) -> None:
        parts = flat.split([weight.numel() for weight in weights.values()])
        for weight, part in zip(weights.values(), parts, strict=True):
            weight.view(-1).copy_(part)

    costs = defaultdict[str, list[_Cost]](list)
    for label, delta in (("pydist follow", False), ("pydist follow --delta", True)):
        options = FollowOptions(connecting={"delta": delta})
        with closing(
            Follower(open_storage(folder / "run"), [ours.wait().url], options)
        ) as follower:
            for number in range(_ROUNDS + 2):
                become(versions[(publisher.version or 0) % 2])
                own_cost = _follow(publisher, follower)
                peers_cost = peer.serve(weights)
                if number >= 2:
                    costs[label].append(own_cost)
                    costs["sparse_disk"].append(peers_cost)
        answers = [servers.generate(server.url, 2, [1, 2, 3]) for server in (ours, theirs)]
        check(answers[0] == answers[1], "the two servers' log-probabilities")
    return costs


def main() -> None:
    print(f"{MODEL}, one worker of vLLM for each, 1% of the weights changed", flush=True)
    with ExitStack() as stack:
        os.environ.update(PYDIST_API_KEY=secrets.token_urlsafe(), ENGINE_PLAIN_KERNELS="1")
        costs = _measure(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
    middle = {label: _Cost(*map(median, zip(*rows, strict=True))) for label, rows in costs.items()}

    peer = middle.pop("sparse_disk")
    ratio = middle["pydist follow"].read_bytes / peer.read_bytes
    report("a version's bytes, over sparse_disk's", ratio, most=0.2)
    for label, cost in middle.items():
        ratio = cost.paused_seconds / peer.paused_seconds
        report(f"{label}: the pause, over sparse_disk's", ratio, most=0.5)
    for label, cost in (middle | {"sparse_disk": peer}).items():
        times = {"paused": cost.paused_seconds, "from the files to serving": cost.seconds}
        print(f"    {label}: {cost.read_bytes / 1e6:.2f} MB, {in_ms(times)}")
