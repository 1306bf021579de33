"""A whole update of a live SGLang, beside its own two ways, which both start with a gather."""

import os
import subprocess
import sys
from base64 import b64encode
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import pydist
from benchmarks.engines import poster, sharded_model
from benchmarks.measure import check, in_ms, medians, report
from benchmarks.ranks import MODEL, free_port


def _join(post: Callable[..., Any], pool: ThreadPoolExecutor) -> Any:
    """The group that SGLang's `init_custom_process_group` makes, on the trainer's rank 0."""
    port = free_port()
    where = {"master_address": "127.0.0.1", "master_port": port}
    engine_side = pool.submit(
        post, "init_weights_update_group", **where, rank_offset=1, world_size=2, backend="gloo"
    )
    store: dist.Store = dist.TCPStore("127.0.0.1", port, 2, True)
    for prefix in ("weight_update_group", "weight_update_group/", "cpu/"):
        store = dist.PrefixStore(prefix, store)
    group = dist.ProcessGroupGloo(store, 0, 2)
    engine_side.result()
    return group


def _compare(url: str, rank: int, model: Any, engines: pydist.Engines) -> None:
    """Time an update and both of SGLang's ways, once all three are seen to give equal weights."""
    pool = ThreadPoolExecutor(1)
    post = poster(url, rank, os.environ["PYDIST_API_KEY"])
    group = _join(post, pool) if rank == 0 else None
    torch.multiprocessing.set_sharing_strategy("file_system")
    # As with a GPU's IPC handles, the memory is shared already, and no copy is made for sharing.
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    sizes = [shape.numel() if rank == 0 else 0 for shape in shapes.values()]
    parts = torch.empty(sum(sizes), dtype=torch.bfloat16).share_memory_().split(sizes)

    def from_distributed(whole: dict[str, Tensor]) -> None:
        header = {"names": list(whole), "shapes": list(shapes.values())}
        dtypes = ["bfloat16"] * len(whole)
        engine_side = pool.submit(post, "update_weights_from_distributed", **header, dtypes=dtypes)
        for work in [group.broadcast(tensor, 0) for tensor in whole.values()]:  # type: ignore[union-attr]
            work.wait()
        engine_side.result()

    def from_tensor(whole: dict[str, Tensor]) -> None:
        shared = [
            (name, part.view(tensor.shape).copy_(tensor))
            for part, (name, tensor) in zip(parts, whole.items(), strict=True)
        ]
        text = b64encode(ForkingPickler.dumps(shared)).decode()
        post("update_weights_from_tensor", serialized_named_tensors=[text])

    def gathered(send: Callable[[dict[str, Tensor]], None]) -> None:
        post("pause_generation", mode="retract")
        post("begin_weight_update")
        whole = {name: parameter.full_tensor() for name, parameter in model.named_parameters()}
        if rank == 0:
            send(whole)
        post("end_weight_update")
        post("continue_generation", torch_empty_cache=False)

    peers: dict[str, Callable[[], object]] = {
        "from_distributed": lambda: gathered(from_distributed),
        "from_tensor": lambda: gathered(from_tensor),
    }
    contenders = {"update": engines.update, **peers}
    sums = []
    for contender in contenders.values():
        post("weights_checker", action="reset_tensors")
        contender()
        sums.append(post("weights_checker", action="checksum"))
    check(sums == sums[:1] * 3, "the engine's weights")
    times = medians(contenders, repeats=9, fence=pydist.barrier)
    if rank == 0:
        ratio = min(times[name] for name in peers) / times["update"]
        report("update: times SGLang's own faster way", ratio, least=8)
        print(f"    {in_ms(times)}", flush=True)


def _trainer(url: str) -> None:
    with pydist.process_group("gloo") as here, torch.no_grad():
        model = sharded_model()
        with pydist.connect_engines(url, model) as engines:
            _compare(url, here.rank, model, engines)


def main() -> None:
    print(f"{MODEL}, FSDP2 on 2 ranks into 1 worker of SGLang", flush=True)
    command = [sys.executable, "-m", "tests.engines.beside", MODEL, "sglang --dtype=bfloat16"]
    subprocess.run([*command, "-m", __name__], check=True)


if __name__ == "__main__":
    _trainer(sys.argv[1])
