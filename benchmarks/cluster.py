"""Syncs between hosts with slow links. The hosts are network namespaces, so this needs root."""

import os
import shutil
from functools import partial
from typing import NamedTuple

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


class _Case(NamedTuple):
    """Rank 0 sends the whole model to ranks 1 to `replicas`."""

    replicas: int
    relays: bool

    def plan(self) -> pydist.ReshardPlan:
        trainer = pydist.TorchLayout(model=MODEL)
        ranks = range(1, 1 + self.replicas)
        engines = pydist.TorchLayout(model=MODEL, dp=self.replicas, ranks=ranks)
        # A plan relays only between nodes, so it does not if it is told of none.
        return pydist.plan_reshard(trainer, engines, nodes=range(HOSTS) if self.relays else None)

    def sides(
        self, rank: int, tensors: pydist.FlatParams
    ) -> tuple[pydist.FlatParams | None, pydist.FlatParams | None]:
        """A rank's source and destination."""
        source = tensors if rank == 0 else None
        destination = tensors if 0 < rank <= self.replicas else None
        return source, destination


_CASES = {
    "1 replica": _Case(replicas=1, relays=True),
    "3 replicas": _Case(replicas=3, relays=True),
    "3 with no relay": _Case(replicas=3, relays=False),
}


def _compute(steps: int) -> None:
    matrix = torch.ones(512, 512)
    for _ in range(steps):
        matrix @ matrix


def _body(rank: int, hosts: list[str]) -> None:
    enter(hosts[rank])
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    torch.set_num_threads(1)
    group = pydist.connect("192.0.2.1", 29600, rank=rank, world_size=HOSTS)
    fence = partial(pydist.barrier, group=group)
    tensors = pydist.allocate(pydist.TorchLayout(model=MODEL), 0)
    flat = tensors.buffers[torch.bfloat16]
    values = torch.arange(len(flat)) % 251

    resharders = {}
    syncs = {}
    for label, case in _CASES.items():
        resharders[label] = pydist.Resharder(case.plan(), group=group)
        syncs[label] = partial(resharders[label].run, *case.sides(rank, tensors))
    for label, case in _CASES.items():
        flat.copy_(values if rank == 0 else torch.zeros_like(values))
        syncs[label]()
        check(rank > case.replicas or flat.eq(values).all(), f"{case.replicas} replicas")
    times = medians(syncs, 3, fence)

    # Give the trainer as much to compute as one sync takes, and then have it do both at once.
    trial_steps = 100
    trial = partial(_compute, trial_steps if rank == 0 else 0)
    step_seconds = medians({"trial": trial}, 3, fence)["trial"] / trial_steps
    steps = int(times["1 replica"] / step_seconds) if rank == 0 else 0

    def both() -> None:
        work = resharders["1 replica"].start(*_CASES["1 replica"].sides(rank, tensors))
        _compute(steps)
        work.wait()

    times |= medians({"compute": partial(_compute, steps), "both": both}, 5, fence)
    if rank == 0:
        _report(times)
    fence()


def _report(times: dict[str, float]) -> None:
    print(f"{2 * MODEL.numel / 1e6:.0f} MB over links of {MEGABITS} Mb/s")
    report("3 replicas, over one", times["3 replicas"] / times["1 replica"], most=1.4)
    report("3 with no relay, over one", times["3 with no relay"] / times["1 replica"])
    for label in ("1 replica", "3 replicas"):
        predicted = _CASES[label].plan().summary(link_gbps=MEGABITS / 1e3).predicted_seconds
        report(f"{label}, over the prediction", times[label] / (predicted or 0))
    longer = max(times["compute"], times["1 replica"])
    report("a sync behind compute, over the longer", times["both"] / longer, most=1.1)
    print(f"    {in_ms(times)}", flush=True)


def main() -> None:
    if os.geteuid() or not shutil.which("tc"):
        print("skipped: it needs root and iproute2")
        return
    with on_a_switch(HOSTS, MEGABITS) as hosts:
        spawn(_body, (hosts,), nprocs=HOSTS)
