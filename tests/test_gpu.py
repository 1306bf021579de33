"""Run with `pytest -m gpu`, on one card. Imports no transformers."""

import os
import time
from unittest import mock

import pytest
import torch

import pydist
from pydist.nn import to_device
from pydist.shell.sync import survey
from pydist.shell.sync.offers import Offers
from pydist.tensors.running.program import Program
from tests import ranks
from tests.fp8 import dequantized, quantized, realistic
from tests.models import assert_same, expected, spec, spoiled, weights
from tests.ranks import on_ranks
from tests.shell.transports import faulty
from tests.tensors.buffers.test_intervals import DTYPES, disjoint, noise, round_trip
from tests.tensors.copying.test_conversions import PAIRS, every_kind

pytestmark = pytest.mark.gpu
MODEL = spec("gpt2", n_embd=512, vocab_size=5001)
ON_ONE_CARD = {"per_node": 1, "group": {"backend": "gloo"}}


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
    around = pydist.slice_intervals(big, [(1, len(big))])[edge - 3 : edge + 1]
    assert around.tolist() == [1, 2, 3, 4]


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


def sync_whole(src, dst, **options):
    plan = pydist.plan_reshard(pydist.layout_of(src), pydist.layout_of(dst))
    return pydist.Resharder(plan).run(src, dst, **options)


@pytest.mark.parametrize("places", [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize("options", [{"verify": True}, {"blend": 0.3}], ids=["cast", "blend"])
def test_casts_blends_and_digests_have_the_cpus_bits(places, options):
    for before, after in PAIRS:
        src, dst = (
            {"w": x.repeat(24).view(-1, 4096), "odd": x[:9999].view(99, 101).T.clone()}
            for x in (every_kind(before), every_kind(after).flip(0))
        )
        sides = [
            {k: x.to(at, copy=True) for k, x in side.items()}
            for side, at in zip((src, dst), places, strict=True)
        ]
        sync_whole(*sides, **options)
        sync_whole(src, dst, **options)
        assert_same(to_device(sides[1], "cpu"), dst)


@pytest.mark.parametrize("places", [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_block_fp8_has_the_cpus_bits(places, dtype):
    model = pydist.ModelSpec.from_shapes({"even": (4096, 2048), "odd": (1031, 541)}, dtype=dtype)
    layout = pydist.TorchLayout(model=model)
    coded, full = layout.quantized(scheme := pydist.BlockFp8(only="*")), realistic(model)
    wanted = quantized(full, coded.model, scheme)
    back = {name: x.to(full[name].dtype) for name, x in dequantized(wanted, scheme.block).items()}
    for a, b, src, result in ((layout, coded, full, wanted), (coded, layout, wanted, back)):
        dst = pydist.allocate(b, 0, device=places[1])
        pydist.Resharder(pydist.plan_reshard(a, b)).run(to_device(src, places[0]), dst, verify=True)
        assert_same(to_device(dict(dst), "cpu"), result)


def test_verify_finds_one_wrong_bit(monkeypatch):
    monkeypatch.setattr(
        Program, "end", lambda _, run: run.dst.found["w"].view(torch.int32)[7].add_(1)
    )
    with pytest.raises(pydist.PydistError, match="verify: w on rank 0 differs"):
        sync_whole(*({"w": torch.randn(1 << 20, device="cuda")} for _ in range(2)), verify=True)


def test_a_checkpoint_goes_to_the_card_and_back(tmp_path):
    layout, full = pydist.VllmLayout(model=MODEL, tp=2), weights(MODEL)
    pydist.save_checkpoint(tmp_path, pydist.TorchLayout(model=MODEL), to_device(full, "cuda"))
    into = pydist.load_checkpoint(
        tmp_path, layout, rank=1, into=pydist.allocate(layout, 1, device=0)
    )
    assert_same(to_device(dict(into), "cpu"), expected(full, layout, 1))


def sync(rank, src_device, dst_device, **options):
    """The routes that were taken."""
    full, src = weights(MODEL), pydist.TorchLayout(model=MODEL, dp=2, fsdp=True)
    routes = set()
    for dtype in ("float32", "bfloat16"):
        dst = pydist.VllmLayout(model=MODEL, tp=2, dtype=dtype)
        source = pydist.shard_state_dict(to_device(full, src_device), src, rank)
        target = pydist.allocate(dst, rank, device=dst_device)
        plan = pydist.plan_reshard(src, dst)
        with pydist.Resharder(plan, staging_bytes=4 << 20, **options) as resharder:
            for _ in range(2):
                routes |= {*resharder.run(source, spoiled(target), verify=True).routes.values()}
                assert_same(to_device(dict(target), "cpu"), expected(full, dst, rank))
    return routes


@pytest.mark.parametrize(
    ("devices", "transport", "route"),
    [
        (("cuda:0", "cuda:0"), "auto", "direct pull"),
        (("cpu", "cuda:0"), "auto", "CUDA IPC"),
        (("cuda:0", "cpu"), "auto", "direct pull"),
        (("cuda:0", "cuda:0"), "p2p", "gloo"),
    ],
)
@on_ranks(2, **ON_ONE_CARD)
def test_two_processes_on_one_card(rank, devices, transport, route):
    assert sync(rank, *devices, transport=transport) == {route}


@on_ranks(2, **ON_ONE_CARD)
def test_expandable_segments_go_through_lanes(rank):
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    with pytest.warns(RuntimeWarning, match="expandable segments"):
        assert sync(rank, "cuda:0", "cuda:0") == {"CUDA IPC"}


def free_bytes():
    """Of the whole card, once both ranks have emptied their caches."""
    torch.cuda.empty_cache()
    pydist.barrier()
    free = torch.cuda.mem_get_info()[0]
    pydist.barrier()
    return free


def one_to_one(rank, **options):
    """A Resharder, and a function that runs it on a new gigabyte of some value."""
    layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (1 << 28,)}))
    resharder = pydist.Resharder(pydist.plan_reshard(layout, layout.with_ranks([1])), **options)

    def step(value):
        mine = {"w": torch.full((1 << 28,), -1.0 if rank else value, device="cuda")}
        report = resharder.run(*([None, mine] if rank else [mine, None]))
        assert mine["w"].min() == mine["w"].max() == value
        return report

    return resharder, step


@pytest.mark.parametrize("how", ["pulled", "kept", "staged"])
@on_ranks(2, **ON_ONE_CARD)
def test_no_mapping_is_stale_and_the_memory_comes_back(rank, how):
    if how == "staged":
        mock.patch.object(Offers, "make", return_value=None).start()
    resharder, step = one_to_one(rank, keep_mapped=how == "kept")
    step(0.0)
    resharder.release()
    before = free_bytes()
    for value in (1.0, 2.0, 3.0):
        report = step(value)
        held = before - free_bytes()
        assert report.routes == {1 - rank: "CUDA IPC" if how == "staged" else "direct pull"}
        assert (held > 32 << 20, report.staging_bytes > 0) == (how != "pulled", how == "staged")
    resharder.release()
    assert before - free_bytes() < 32 << 20


def pose_as_a_host(rank):
    """Real NCCL then takes two processes on one card, and uses loopback."""
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_NET="Socket")
    for fact in ("host_identity", "device_identity"):
        mock.patch.object(survey, fact, return_value=f"that of rank {rank}").start()


def over_nccl(rank, port):
    pose_as_a_host(rank)
    if port is None:
        pydist.init_process_group("nccl")
    group = port and pydist.connect("127.0.0.1", port, rank=rank, world_size=2)
    return sync(rank, "cuda:0", "cuda:0", group=group)


@pytest.mark.parametrize("connected", [False, True])
def test_nccl(connected):
    port = ranks.free_port() if connected else None
    assert ranks.run(2, over_nccl, port, per_node=1, group=None) == [{"NCCL"}] * 2


def colocated(rank):
    pose_as_a_host(rank % 2)
    group = pydist.connect("127.0.0.1", int(os.environ["MASTER_PORT"]), rank=rank, world_size=4)
    src, full = pydist.TorchLayout(model=MODEL, dp=2, fsdp=True), weights(MODEL)
    dst = pydist.VllmLayout(model=MODEL, tp=2, ranks=[2, 3])
    source = pydist.shard_state_dict(to_device(full, "cuda"), src, rank) if rank < 2 else None
    target = spoiled(pydist.allocate(dst, rank, device=0)) if rank > 1 else None
    with pydist.Resharder(pydist.plan_reshard(src, dst), group=group, staging_bytes=4 << 20) as it:
        routes = it.run(source, target, verify=True).routes
    if target:
        assert_same(to_device(dict(target), "cpu"), expected(full, dst, rank))
    return set(routes.values())


def test_a_trainer_and_an_engine_on_the_gpu_of_each_of_two_hosts():
    assert ranks.run(4, colocated, per_node=1, group=None) == [{"NCCL", "direct pull"}] * 4


def test_a_start_follows_the_callers_stream_and_sees_a_write():
    src, dst = ({"w": torch.zeros(1 << 26, device="cuda")} for _ in range(2))
    resharder = pydist.Resharder(pydist.plan_reshard(layout := pydist.layout_of(src), layout))
    for value in (1, 2):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            src["w"].fill_(value)
            resharder.start(src, dst).wait()
        assert dst["w"].eq(value).all()
    started = resharder.start(src, dst)
    src["w"].data.add_(1)
    with pytest.raises(pydist.PydistError, match="w was written"):
        started.wait()


def lose_the_sender(rank, port, fault):
    pose_as_a_host(rank)
    if rank == 0:
        faulty.before("send", 2, lambda _: os._exit(1) if fault == "dies" else time.sleep(25))
    group = pydist.connect("127.0.0.1", port, rank=1 - rank, world_size=2)
    layout = pydist.TorchLayout(model=MODEL, ranks=[1])
    plan = pydist.plan_reshard(layout, layout.with_ranks([0]))
    mine = pydist.allocate(layout, 1, device=0)
    resharder = pydist.Resharder(plan, group=group, timeout=20, staging_bytes=4 << 20)
    with pytest.raises(pydist.RankError) as caught:
        resharder.run(*([None, mine] if rank else [mine, None]))
    return caught.value.destination, caught.value.ranks, torch.ones(4, device="cuda").sum().item()


@pytest.mark.parametrize("fault", ["dies", "stalls"])
def test_a_peer_lost_under_nccl_is_an_error_and_the_card_still_works(fault):
    results = ranks.run(2, lose_the_sender, ranks.free_port(), fault, group=None, may_die=True)
    assert results[1] == ("partial", (1,), 4)
