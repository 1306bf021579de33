"""Run with `pytest -m gpu`. Needs one GPU, and two for NCCL. Imports no transformers."""

import pytest
import torch

import pydist
from tests import ranks
from tests.models import assert_same, expected, spec, spoiled, weights
from tests.tensors.buffers.test_intervals import DTYPES, disjoint, noise, round_trip

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _kernels_only(monkeypatch):
    assert torch.cuda.is_available(), "these tests need a CUDA device"
    monkeypatch.setenv("PYDIST_REQUIRE_KERNELS", "1")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("numel", "count"), [(50, 4), (3_000_001, 1), (3_000_001, 100_000)])
def test_intervals(dtype, numel, count):
    src, dst = noise(numel + 1, dtype, "cuda")[1:], noise(numel, dtype, "cuda")
    round_trip(src, dst, disjoint(numel, count, 1))
    round_trip(src[::2], dst[::2], disjoint(numel // 2, count, 2))


def test_offsets_beyond_32_bits():
    big, edge = torch.zeros(2**32 + 64, dtype=torch.uint8, device="cuda"), 2**32
    big[edge - 2 : edge + 2] = torch.arange(1, 5)
    assert pydist.slice_intervals(big, [(1, len(big))])[edge - 3 : edge + 1].tolist() == [
        1,
        2,
        3,
        4,
    ]


def test_a_table_runs_on_the_current_stream_with_no_host_sync():
    src, out = torch.zeros(1 << 20, device="cuda"), torch.zeros(100, device="cuda")
    table = pydist.IntervalTable([(5, 105)], device="cuda")
    pydist.slice_intervals(src, table, out=out)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # A capture fails on a sync, and misses other streams' work.
        pydist.slice_intervals(src, table, out=out)
    src.fill_(3)
    graph.replay()
    assert out.eq(3).all()


def sync(rank, transport, src_device, dst_device):
    src_device, dst_device = (
        pydist.get_current_device() if d == "own" else d for d in (src_device, dst_device)
    )
    model = spec("gpt2", n_embd=512, vocab_size=5001)
    full = weights(model)
    src = pydist.TorchLayout(model=model, dp=2, fsdp=True)
    reports = []
    for dtype in ("float32", "bfloat16"):
        dst = pydist.VllmLayout(model=model, tp=2, dtype=dtype)
        source = pydist.shard_state_dict(pydist.nn.to_device(full, src_device), src, rank)
        target = pydist.allocate(dst, rank, device=dst_device)
        with pydist.Resharder(
            pydist.plan_reshard(src, dst), transport=transport, staging_bytes=4 << 20
        ) as resharder:
            for _ in range(2):
                reports.append(resharder.run(source, spoiled(target), verify=True))
                assert_same(pydist.nn.to_device(dict(target), "cpu"), expected(full, dst, rank))
    return {bool(report.shared_peers) for report in reports}


@pytest.mark.parametrize("transport", ["auto", "p2p"])
@pytest.mark.parametrize("devices", [("cuda:0", "cuda:0"), ("cpu", "cuda:0"), ("cuda:0", "cpu")])
def test_two_processes_on_one_gpu(transport, devices):
    results = ranks.run(2, sync, transport, *devices, per_node=1, group={"backend": "gloo"})
    assert results == [{transport == "auto"}] * 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl():
    assert ranks.run(2, sync, "auto", "own", "own", group={"backend": "nccl"}) == [{False}] * 2
