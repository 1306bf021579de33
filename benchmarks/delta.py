"""Patches of real Adam steps beside other encodings, and what a run that sends them costs."""

import ctypes
import math
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count, cycle
from pathlib import Path

import torch
import transformers
import zstandard
from torch import Tensor
from torch.multiprocessing.spawn import spawn

import pydist
from benchmarks import ranks
from benchmarks.cluster import MEGABITS
from benchmarks.hosts import enter, on_a_switch
from benchmarks.measure import check, in_ms, medians, report, reset_peak, status_bytes
from pydist.checkpoint.publishing.publisher import PublishReport

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 6
_Versions = list[Tensor]


def real_step(rate: float) -> _Versions:
    """The last two steps' flat bfloat16 weights, of a policy gradient on this project's manual."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = (Path(__file__).parent.parent / "docs" / "concepts.md").read_text()
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids)
    for weight in model.parameters():  # After a long run, masters lie anywhere between two values.
        noise = torch.randint(-32767, 32768, weight.shape, dtype=torch.int32)
        weight.data.view(torch.int32).add_(noise * (weight != 0))
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True)
    versions = []
    for _ in range(STEPS):
        starts = torch.randint(len(tokens) - 48, (4,))
        batch = torch.stack([tokens[start : start + 48] for start in starts])
        logprobs = model(batch).logits[:, :-1].log_softmax(-1).gather(-1, batch[:, 1:, None])
        (torch.randn(4, 1, 1) * logprobs).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        flat_weights = [weight.detach().bfloat16().view(-1) for weight in model.parameters()]
        versions.append(torch.cat(flat_weights))
        del versions[:-2]
    return versions


class _Link:
    """Rank 0 sends each version in turn to rank 1."""

    def __init__(self, rank: int, numel: int, group: pydist.Connection | None = None) -> None:
        layout = pydist.TorchLayout(
            model=pydist.ModelSpec.from_shapes({"w": (numel,)}, dtype="bfloat16")
        )
        self.rank = rank
        self.plan = pydist.plan_reshard(layout, layout.with_ranks([1]))
        self.group = group
        self.target = pydist.allocate(layout, 0)["w"].zero_()

    def sender(self, versions: _Versions, *, delta: bool) -> Callable[[], pydist.ReshardReport]:
        """A call that sends the next version. It has been warmed up, and checked."""
        sync = pydist.Resharder(self.plan, group=self.group, delta=delta)
        turns = cycle(versions)
        target = self.target.clone()

        def run() -> pydist.ReshardReport:
            source = next(turns)
            return sync.run(*((None, {"w": target}) if self.rank else ({"w": source}, None)))

        run()
        run()
        check(not self.rank or target.equal(versions[1 % len(versions)]), "the destination")
        return run


def _sizes(rank: int, rate: float, versions: _Versions) -> None:
    old, new = (each.view(torch.int16) for each in versions)
    link = _Link(rank, len(old))
    changes = int((old != new).sum())
    run = link.sender(versions, delta=True)
    run()
    bytes_per_change = run().wire_bytes / changes
    same = link.sender(versions[:1], delta=True)().wire_bytes
    if rank == 0:
        xor = len(zstandard.compress((old ^ new).numpy().data, 1)) / changes
        label = f"rate {rate:g}, {changes / len(old):.2%} changed"
        report(f"{label}: bytes for each change", bytes_per_change, most=1.25)
        report(f"{label}: over the best peer's", bytes_per_change / min(xor, 6), most=0.5)
        print(f"    XOR with zstd {xor:.2f}, index and value 6; unchanged {same} bytes", flush=True)


def at_one_percent(versions: _Versions) -> _Versions:
    """A real step, with only enough of its changes to touch 1% of the values."""
    old, new = versions
    kept = torch.rand(len(old), generator=torch.Generator().manual_seed(0))
    return [old, torch.where(kept < 0.01 * len(old) / (old != new).sum(), new, old)]


def _speed(rank: int, versions: _Versions) -> None:
    versions = [each.clone() for each in versions]  # Shared ones would be mapped, and counted.
    old, new = versions
    link = _Link(rank, len(old))
    before = reset_peak()
    run = link.sender(versions, delta=True)
    # Each rank has made a destination, and the sender a snapshot.
    extra = status_bytes("VmHWM") - before - old.nbytes * (2 - rank)
    extra = max(pydist.share(extra, each) for each in (0, 1))

    def xor() -> None:
        words = old.view(torch.int16)
        if rank == 0:
            patch = zstandard.compress((words ^ new.view(torch.int16)).numpy().data, 1)
            torch.frombuffer(
                bytearray(zstandard.decompress(patch)), dtype=words.dtype
            ).bitwise_xor_(words)

    memcpy = partial(ctypes.memmove, link.target.data_ptr(), old.data_ptr(), old.nbytes)
    times = medians({"delta": run, "XOR with zstd": xor, "memcpy": memcpy}, 7, pydist.barrier)
    if rank == 0:
        report("a whole run at 1% changed, in memcpys", times["delta"] / times["memcpy"], most=8)
        report("XOR with zstd, in memcpys", times["XOR with zstd"] / times["memcpy"])
        report("memory beyond the snapshot, over staging_bytes", extra / (256 << 20), most=1)
        print(f"    {in_ms(times)}", flush=True)


def _over_a_link(rank: int, hosts: list[str], versions: _Versions) -> None:
    enter(hosts[rank])
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    torch.set_num_threads(1)
    group = pydist.connect("192.0.2.1", 29600, rank=rank, world_size=2)
    versions = [each[: len(each) // 2] for each in versions]
    link = _Link(rank, len(versions[0]), group)
    others = [versions[0], (versions[0].view(torch.int16) + 1).view(torch.bfloat16)]
    contenders = {
        "dense": link.sender(versions, delta=False),
        "1% changed": link.sender(versions, delta=True),
        "all changed": link.sender(others, delta=True),
    }
    times = medians(contenders, 7, partial(pydist.barrier, group=group))
    worst = contenders["all changed"]().wire_bytes / versions[0].nbytes
    if rank == 0:
        report(
            f"at {MEGABITS} Mb/s: times the dense run",
            times["dense"] / times["1% changed"],
            least=20,
        )
        report("all changed: time over dense", times["all changed"] / times["dense"], most=1.1)
        report("all changed: bytes over dense", worst, most=1.01)
        print(f"    {in_ms(times)}", flush=True)


def _by_name(flat: Tensor) -> dict[str, Tensor]:
    shapes = pydist.read_model(MODEL).shapes
    tensors = zip(shapes.items(), flat.split([*map(math.prod, shapes.values())]), strict=True)
    return {name: tensor.view(shape) for (name, shape), tensor in tensors}


def _publishing_memory(_: int, versions: _Versions) -> None:
    """A publisher's peak memory, with less staging than the largest tensor takes."""
    versions = [each.clone() for each in versions]
    staging_bytes = 32 << 20
    live = versions[0].clone()
    weights = _by_name(live)
    with tempfile.TemporaryDirectory() as warm, tempfile.TemporaryDirectory() as place:
        pydist.Publisher(warm, {"w": live[:8]}).publish(0)  # Loads the code.
        before = reset_peak()
        with pydist.Publisher(place, weights, staging_bytes=staging_bytes) as publisher:
            for number in range(4):
                live.copy_(versions[number % 2])
                patch_bytes = publisher.publish(number).nbytes
    extra = status_bytes("VmHWM") - before - live.nbytes - patch_bytes
    report("published: memory beyond the copy, over staging_bytes", extra / staging_bytes, most=1)


def _publishing(versions: _Versions) -> None:
    """A publish's cost, with the model's own tensors, since each has an entry in the manifest."""
    live = versions[0].clone()
    weights = _by_name(live)
    changes = int((versions[0] != versions[1]).sum())
    spare = live.clone()
    numbers = count()
    with tempfile.TemporaryDirectory() as place, pydist.Publisher(place, weights) as publisher:
        _, same = (publisher.publish(next(numbers)).nbytes for _ in range(2))
        published: list[PublishReport] = []

        def step() -> None:
            live.copy_(versions[1 - len(published) % 2])
            published.append(publisher.publish(next(numbers)))

        memcpy = partial(ctypes.memmove, spare.data_ptr(), live.data_ptr(), live.nbytes)
        times = medians({"step": step, "memcpy": memcpy}, 6)
        loaded = pydist.load_checkpoint(place, pydist.layout_of(weights))
        check(all(loaded[name].equal(weights[name]) for name in weights), "the newest version")
    seconds = statistics.median(each.seconds for each in published)
    report(
        "published at 1% changed: bytes for each change", published[0].nbytes / changes, most=1.25
    )
    report("published at 1% changed: a publish, in memcpys", seconds / times["memcpy"])
    print(f"    {in_ms({'publish': seconds, 'memcpy': times['memcpy']})}; unchanged {same} bytes")


def _body(rank: int, steps: dict[float, _Versions], sparse: _Versions) -> None:
    for rate, versions in steps.items():
        _sizes(rank, rate, versions)
    _speed(rank, sparse)


def main() -> None:
    steps = {rate: real_step(rate) for rate in (1e-6, 1e-5)}
    sparse = at_one_percent(steps[1e-5])
    ranks.run(2, _body, steps, sparse)
    _publishing(sparse)
    ranks.run(1, _publishing_memory, sparse)
    if os.geteuid() or not shutil.which("tc"):
        print("the slow link is skipped: it needs root and iproute2")
        return
    with on_a_switch(2, MEGABITS) as hosts:
        spawn(_over_a_link, (hosts, sparse), nprocs=2)
