"""What must stay bounded: memory during a run, bytes received, the load on senders, messages."""

import math

import torch

import pydist
from benchmarks import ranks
from benchmarks.measure import check, report, reset_peak, status_bytes
from benchmarks.plans import LLAMA_70B, disjoint_plan
from pydist.core.planning.routing import TransportOption

STAGING_BYTES = 16 << 20


def _extra_memory(rank: int, layers: int, transport: TransportOption) -> None:
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 1024, "dtype": "float32"}
    model = pydist.ModelSpec.from_hf_config({**LLAMA_70B, **sizes, "num_hidden_layers": layers})
    src = pydist.TorchLayout(model=model, dp=2, fsdp=True)
    dst = pydist.TorchLayout(model=model, tp=2, dtype="bfloat16")
    source, target = pydist.allocate(src, rank), pydist.allocate(dst, rank)
    source.buffers[torch.float32].fill_(3)
    plan = pydist.plan_reshard(src, dst)
    before = reset_peak()
    with pydist.Resharder(plan, transport=transport, staging_bytes=STAGING_BYTES) as resharder:
        result = resharder.run(source, target)
    extra = status_bytes("VmHWM") - before
    check(all(tensor.eq(3).all() for tensor in target.values()), "the sync")

    # Half of the rows and half of the columns share a quarter.
    needed = sum(math.prod(piece.shape) for piece in dst.pieces(rank))
    held = {piece.tensor: piece for piece in src.pieces(rank)}
    for piece in dst.pieces(rank):
        own = held[piece.tensor]
        spans = zip(piece.start, piece.shape, own.start, own.shape, strict=True)
        needed -= math.prod(
            max(min(start + size, own_start + own_size) - max(start, own_start), 0)
            for start, size, own_start, own_size in spans
        )
    if rank == 0:
        label = f"{model.numel * 4 >> 20} MiB model, {transport}"
        report(
            f"{label}: extra MiB, with {STAGING_BYTES >> 20} of staging",
            extra / 2**20,
            most=16 + 16,
        )
        report(
            f"{label}: bytes received over bytes lacked",
            result.received_bytes / (2 * needed),
            most=1,
        )


def _tiny_tensors(rank: int) -> None:
    layout = pydist.TorchLayout(
        model=pydist.ModelSpec.from_shapes({f"t{i}": [8] for i in range(10_000)})
    )
    tensors = pydist.allocate(layout, 0)
    tensors.buffers[torch.float32].fill_(1 - rank)
    with pydist.Resharder(
        pydist.plan_reshard(layout, layout.with_ranks([1])), transport="p2p"
    ) as sync:
        results = [sync.run(*((None, tensors) if rank else (tensors, None))) for _ in range(2)]
    check(all(tensor.eq(1).all() for tensor in tensors.values()), "tiny tensors")
    if rank == 0:
        report("10,000 tiny tensors: messages", results[1].messages, most=1)
        print(f"    {results[1].seconds * 1e3:.0f} ms a run")


def main() -> None:
    # Fresh processes each time: memory that an earlier case freed would hide the next one's.
    for transport in ("shared", "p2p"):
        for layers in (2, 23):
            ranks.run(2, _extra_memory, layers, transport)
    ranks.run(2, _tiny_tensors)
    plan, senders = disjoint_plan(LLAMA_70B, "megatron:tp=8,pp=4,dp=7", "vllm:tp=4,dp=3")
    sent = torch.tensor([rank.sent_bytes for rank in plan.summary().ranks[:senders]]).view(4, 7, 8)
    worst = (sent / sent.double().mean(dim=1, keepdim=True)).max().item()
    report("7 replicas feed 3 engines: busiest sender over the mean", worst, most=1.1)
