"""A whole update of a live vLLM, beside the usual gather, broadcast and `load_weights`."""

import json
import os
import subprocess
import sys
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import pydist
from benchmarks.measure import check, in_ms, medians, report
from benchmarks.ranks import MODEL, free_port
from pydist.shell.collective import collective


def _join(
    port: int, rank: int, weights: Any, load: Any, workers: int
) -> tuple[Any, pydist.Resharder]:
    """A bare Resharder from the trainer, ranks 0 and 1, to the engine, which gives `load`."""
    group = pydist.connect("127.0.0.1", port, rank=rank, world_size=2 + workers)
    src = pydist.layout_of(None if load else weights, group=group)
    dst = pydist.trace_layout(weights if load else None, load, model=src.model, group=group)
    return group, pydist.Resharder(pydist.plan_reshard(src, dst), group=group, keep_mapped=True)


def _broadcast(group: pydist.Connection, tensors: Any) -> Iterator[tuple[str, Tensor]]:
    """Send tensors over gloo, from the trainer's rank 0 to all workers at once."""
    with collective(group, "broadcast") as channel:
        for name, tensor in tensors:
            if channel.rank == 0:
                channel.swap([(worker, tensor) for worker in range(2, channel.size)], [])
            elif channel.rank > 1:
                channel.swap([], [(0, tensor)])
            yield name, tensor


def join_as_trainer(port: int, rank: int, model: Any, workers: int) -> tuple[Any, pydist.Resharder]:
    """The trainer's side of `Extension.join`."""
    group, sync = _join(port, rank, model, None, workers)
    pydist.share({name: weight.shape for name, weight in model.named_parameters()}, group=group)
    return group, sync


def broadcast_all(group: pydist.Connection, tensors: Any) -> None:
    """The trainer's side of `Extension.gathered`."""
    for _ in _broadcast(group, tensors):
        pass


class Extension:
    """The engine's half of the two other contenders. vLLM mixes it into each worker."""

    def join(self: Any, port: str) -> None:
        module = self.get_model()
        workers = self.parallel_config.world_size
        self.group, self.sync = _join(
            int(port), 2 + self.rank, module, module.load_weights, workers
        )
        self.shapes = pydist.share(group=self.group)

    def bare(self: Any) -> None:
        pydist.barrier(group=self.group)
        self.sync.run(None, self.get_model())

    def gathered(self: Any) -> None:
        most_numel = max(shape.numel() for shape in self.shapes.values())
        room = torch.empty(most_numel, dtype=torch.bfloat16)
        empty = ((name, room[: shape.numel()].view(shape)) for name, shape in self.shapes.items())
        self.get_model().load_weights(_broadcast(self.group, empty))

    def reloaded(self: Any) -> None:
        """`gathered`, inside the reload that vLLM's own weight transfer begins and ends."""
        from vllm.model_executor.model_loader.reload import lifecycle

        module = self.get_model()
        lifecycle.start_reload(module)
        self.gathered()
        lifecycle.finish_reload(module, self.model_config, torch.device("cpu"))

    def overwrite(self: Any) -> None:
        for parameter in self.get_model().parameters():
            parameter.data.fill_(1)

    def total(self: Any) -> float:
        return sum(weight.double().sum().item() for weight in self.get_model().parameters())


def poster(url: str, rank: int, api_key: str = "") -> Callable[..., Any]:
    """A function that posts to one of the server's routes on rank 0, and does nothing elsewhere."""
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {api_key}"}

    def post(route: str, **body: object) -> Any:
        if rank == 0:
            request = urllib.request.Request(f"{url}/{route}", json.dumps(body).encode(), headers)
            with urllib.request.urlopen(request) as reply:
                return json.loads(reply.read() or "null")
        return None

    return post


def sharded_model() -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def _trl(model: Any, rank: int, client: object) -> Any:
    """TRL's own sync. Its client needs NCCL, so another stands in."""
    from trl.generation.vllm_generation import VLLMGeneration

    trl: Any = object.__new__(VLLMGeneration)
    vars(trl).update(
        model=model,
        mode="server",
        vllm_client=client,
        accelerator=SimpleNamespace(is_main_process=rank == 0, device="cpu"),
        _dist=SimpleNamespace(is_fsdp=True, fsdp_version=2),
        _weight_metadata=None,
    )
    return trl


def _pauses(url: str, rank: int, model: Any) -> None:
    """Compare the pauses of dense and delta updates.

    A patch with nothing in it shows what a pause costs whatever is sent.
    """
    words = [parameter.to_local().view(torch.int16).view(-1) for parameter in model.parameters()]

    def paused(engines: pydist.Engines, *, changes: bool) -> float:
        seconds = []
        for _ in range(16):
            if changes:
                for weight in words:
                    weight[torch.randint(len(weight), (len(weight) // 100,))] ^= 1
            seconds.append(engines.update().paused_seconds)
        return median(seconds[1:])

    with pydist.connect_engines(url, model) as engines:
        times = {"dense": paused(engines, changes=True)}
    with pydist.connect_engines(url, model, delta=True) as engines:
        times |= {
            "1% changed": paused(engines, changes=True),
            "none": paused(engines, changes=False),
        }
    if rank == 0:
        ratio = (times["1% changed"] - times["none"]) / (times["dense"] - times["none"])
        report("delta: the pause less an empty one's, over the dense one's", ratio, most=0.2)
        print(f"    {in_ms(times)}", flush=True)


def _compare(url: str, rank: int, model: Any) -> None:
    """Time an update beside each contender, once all are seen to give equal weights."""
    pool = ThreadPoolExecutor(1)
    post = poster(url, rank)
    seconds: list[float] = []

    def with_workers(method: str, trainer_side: Callable[[], Any], *arguments: str) -> Any:
        """Call a method of `Extension` in the workers, while the trainer does its own side."""
        engine_side = pool.submit(post, "collective_rpc", method=method, args=arguments)
        return trainer_side(), engine_side.result()

    def bare() -> None:
        pydist.barrier(group=group)
        seconds.append(sync.run(model, None).seconds)

    def gathered() -> None:
        post("pause?mode=wait")
        whole = ((name, parameter.full_tensor()) for name, parameter in model.named_parameters())
        with_workers("gathered", partial(broadcast_all, group, whole))
        post("resume")

    def send(_: object, whole: Any) -> None:
        with_workers("reloaded", partial(broadcast_all, group, whole))

    def by_trl() -> None:
        if rank:  # The connection counts its calls on every rank.
            broadcast_all(group, ())
        trl.sync_weights()

    def compare(label: str, engines: pydist.Engines) -> None:
        phases: list[dict[str, float]] = []
        peers = {"gather, broadcast and load": gathered, "TRL's sync over gloo": by_trl}
        contenders: dict[str, Callable[[], object]] = {
            "update": lambda: phases.append(engines.update().metrics()),
            "bare run": lambda: with_workers("bare", bare),
            **peers,
        }
        totals = []
        for contender in contenders.values():
            post("collective_rpc", method="overwrite")
            contender()
            totals.append(post("collective_rpc", method="total"))
        check(totals == totals[:1] * 4, "the engine's weights")
        times = medians(contenders, repeats=5, fence=pydist.barrier)
        times["bare run"] = median(seconds[-5:])  # Without the HTTP call that starts it.
        if rank == 0:
            least = 22 if label == "pulled" else 15
            for peer in peers:
                report(f"{label}: times {peer}", times[peer] / times["update"], least=least)
            extra = 1e3 * (times["update"] - times["bare run"])
            report(f"{label}: ms above a bare Resharder.run", extra, most=50)
            parts = {}
            for key in phases[0]:
                if key.endswith("_seconds"):
                    phase = key.removeprefix("pydist/").removesuffix("_seconds")
                    parts[phase] = median(metrics[key] for metrics in phases)
            print(f"    {in_ms(times)}\n    {in_ms(parts)}", flush=True)

    flush = partial(post, "reset_prefix_cache")
    port = pydist.share(free_port())
    trl = _trl(model, rank, SimpleNamespace(update_named_params=send, reset_prefix_cache=flush))
    join = partial(join_as_trainer, port, rank, model, workers=2)
    (group, sync), _ = with_workers("join", join, str(port))
    with pydist.connect_engines(url, model) as engines:
        compare("staged", engines)
    _pauses(url, rank, model)
    for parameter in model.parameters():  # Any GPU's memory can be mapped as it is.
        parameter.to_local().share_memory_()
    with pydist.connect_engines(url, model, keep_mapped=True) as engines:
        compare("pulled", engines)


def _trainer(url: str) -> None:
    with pydist.process_group("gloo") as here, torch.no_grad():
        _compare(url, here.rank, sharded_model())


def main() -> None:
    print(f"{MODEL}, FSDP2 on 2 ranks into 2 workers of vLLM", flush=True)
    # The model's 15 heads cannot be split in two.
    flags = "-pp=2 --dtype=bfloat16 --worker-extension-cls=benchmarks.engines.Extension"
    command = [sys.executable, "-m", "tests.engines.beside", MODEL, flags, "-m", __name__]
    # The gather that pydist is compared with needs /collective_rpc.
    subprocess.run(command, check=True, env=os.environ | {"VLLM_SERVER_DEV_MODE": "1"})


if __name__ == "__main__":
    _trainer(sys.argv[1])
