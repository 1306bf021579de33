"""Syncs between hosts with slow links. The hosts are network namespaces, so this needs root."""

import os
import shutil
from functools import partial

import torch
from torch.multiprocessing.spawn import spawn

import pydist
from benchmarks.hosts import enter, on_a_switch
from benchmarks.measure import check, in_ms, medians, report
from benchmarks.plans import LLAMA_70B

MEGABITS = 400
HOSTS = 4
_SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 4096}
MODEL = pydist.ModelSpec.from_hf_config(LLAMA_70B | _SIZES | {"num_hidden_layers": 4})


def _compute(steps: int) -> None:
    matrix = torch.ones(512, 512)
    for _ in range(steps):
        matrix @ matrix


def _body(rank: int, hosts: list[str]) -> None:
    enter(hosts[rank])
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    torch.set_num_threads(1)
    group = pydist.connect("192.0.2.1", 29600, rank=rank, world_size=HOSTS)
    trainer = pydist.TorchLayout(model=MODEL)
    tensors = pydist.allocate(trainer, 0)
    values = torch.arange(len(flat := tensors.buffers[torch.bfloat16])) % 251

    def sides(replicas: int) -> tuple[pydist.FlatParams | None, pydist.FlatParams | None]:
        return (tensors if rank == 0 else None), (tensors if 0 < rank <= replicas else None)

    plans = {
        (replicas, relays): pydist.plan_reshard(
            trainer,
            pydist.TorchLayout(model=MODEL, dp=replicas, ranks=range(1, 1 + replicas)),
            nodes=range(HOSTS) if relays else None,
        )
        for replicas, relays in ((1, True), (3, True), (3, False))
    }
    syncs = {key: pydist.Resharder(plan, group=group) for key, plan in plans.items()}
    for key, sync in syncs.items():
        flat.copy_(values * (rank == 0))
        sync.run(*sides(key[0]))
        check(rank > key[0] or flat.eq(values).all(), f"{key[0]} replicas")

    fence = partial(pydist.barrier, group=group)
    labels = dict(zip(("1 replica", "3 replicas", "3 with no relay"), syncs, strict=True))
    times = medians({x: partial(syncs[k].run, *sides(k[0])) for x, k in labels.items()}, 3, fence)

    step = medians({"": partial(_compute, 100 * (rank == 0))}, 3, fence)[""] / 100
    steps = int(times["1 replica"] / step) * (rank == 0)

    def both() -> None:
        started = syncs[1, True].start(*sides(1))
        _compute(steps)
        started.wait()

    times |= medians({"compute": partial(_compute, steps), "both": both}, 5, fence)
    if rank == 0:
        print(f"{2 * MODEL.numel / 1e6:.0f} MB over links of {MEGABITS} Mb/s")
        report("3 replicas, over one", times["3 replicas"] / times["1 replica"], most=1.4)
        report("3 with no relay, over one", times["3 with no relay"] / times["1 replica"])
        for label in ("1 replica", "3 replicas"):
            predicted = plans[labels[label]].summary(link_gbps=MEGABITS / 1e3).predicted_seconds
            report(f"{label}, over the prediction", times[label] / (predicted or 0))
        longer = max(times["compute"], times["1 replica"])
        report("a sync behind compute, over the longer", times["both"] / longer, most=1.1)
        print(f"    {in_ms(times)}", flush=True)
    fence()


def main() -> None:
    if os.geteuid() or not shutil.which("tc"):
        print("skipped: it needs root and iproute2")
        return
    with on_a_switch(HOSTS, MEGABITS) as hosts:
        spawn(_body, (hosts,), nprocs=HOSTS)
