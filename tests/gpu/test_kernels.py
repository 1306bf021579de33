"""The kernels and the pinned ring within one process, against the CPU's bits."""

import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings

import pydist
from pydist import PydistError
from pydist import _warnings as warning
from pydist.copy import compiler, fallback, kernels
from pydist.copy.cuda_streams import on_stream, own_stream
from pydist.copy.launchers import Kernels
from pydist.nn import to_device
from pydist.reshard.executor.program import Program
from tests import card
from tests.copy import helpers
from tests.copy.helpers import DTYPES, PAIRS, disjoint, every_kind, noise, round_trip
from tests.fp8 import dequantized, quantized, realistic
from tests.gpu.cards import gpu, real, simulated
from tests.models import assert_same, expected, spec, weights
from tests.strategies import layout_pairs

pytestmark = pytest.mark.gpu
SCALE = 1 if card.IS_SIMULATED else 24
every_direction = pytest.mark.parametrize("places", ["gpu gpu", "cpu gpu", "gpu cpu"])


def devices(places):
    return [gpu() if place == "gpu" else "cpu" for place in places.split()]


def sync_whole(src, dst, staging_bytes=1 << 20, **options):
    plan = pydist.plan_reshard(pydist.layout_of(src), pydist.layout_of(dst))
    return pydist.Resharder(plan, staging_bytes=staging_bytes).run(src, dst, **options)


@pytest.fixture
def afresh(monkeypatch):
    """As in a new process, and where the fallback is allowed."""
    monkeypatch.delenv(kernels.REQUIRE)
    monkeypatch.setattr(warning, "_given", set())
    monkeypatch.setattr(kernels, "_distrusted", {})
    monkeypatch.setattr(kernels, "_trusted", kernels.cache(kernels._trusted.__wrapped__))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("numel", "count"), [(50, 4), (125_001, 1), (125_001, 4000)])
def test_intervals(device, dtype, numel, count):
    numel, count = numel * SCALE, count * SCALE
    src, dst = noise(numel + 1, dtype, device)[1:], noise(numel, dtype, device)
    round_trip(src, dst, disjoint(numel, count, 1))
    round_trip(src[::2], dst[::2], disjoint(numel // 2, count, 2))


@every_direction
@settings(max_examples=30)
@helpers.transposes
def test_transposes(places, rows, columns, dtypes, skew, at_source):
    helpers.transpose(rows, columns, dtypes, skew, at_source, devices(places))


def test_a_series_may_lie_on_several_devices(device):
    src, dst = helpers.alike(1, device), helpers.alike(0, device)
    src["w3"], dst["w40"] = src["w3"].cpu(), dst["w40"].cpu()
    helpers.sync(src, dst)
    assert_same(to_device(dst, "cpu"), helpers.alike(1))


@real
def test_offsets_beyond_32_bits(device):
    big, edge = torch.zeros(2**32 + 64, dtype=torch.uint8, device=device), 2**32
    big[edge - 2 : edge + 2] = torch.arange(1, 5)
    around = pydist.slice_intervals(big, [(1, len(big))])[edge - 3 : edge + 1]
    assert around.tolist() == [1, 2, 3, 4]


@real
def test_a_table_runs_in_a_graph(device):
    src, out = torch.zeros(1 << 20, device=device), torch.zeros(100, device=device)
    table = pydist.IntervalTable([(5, 105)], device=device)
    pydist.slice_intervals(src, table, out=out)
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # It fails on a wait.
            pydist.slice_intervals(src, table, out=out)
        src.fill_(3)
        graph.replay()
    assert out.eq(3).all()


def test_a_table_outlives_its_launch_on_another_stream(device):
    src, out = torch.arange(999.0, device=device), torch.zeros(100, device=device)
    table = pydist.IntervalTable([(5, 105)], device=device)
    torch.cuda.synchronize(device)
    with on_stream(side := own_stream(device)):
        torch.cuda._sleep(10**8)
        pydist.slice_intervals(src, table, out=out)
    del table
    others = [pydist.IntervalTable([(500, 600)], device=device) for _ in range(9)]
    side.synchronize()
    assert (out.tolist(), len(others)) == (list(range(5, 105)), 9)


def in_a_new_thread(function):
    """Its device is GPU 0. torch leaves an older thread on the last device that it used."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(function).result()


def test_a_new_thread_launches_on_the_tensors_device(device):
    src, out = torch.arange(999.0, device=device), torch.zeros(100, device=device)
    table = pydist.IntervalTable([(5, 105)], device=device)
    pydist.slice_intervals(src.flip(0), table, out=out)
    in_a_new_thread(lambda: pydist.slice_intervals(src, table, out=out))
    assert out.tolist() == list(range(5, 105))


def test_its_streams_are_nobody_elses(device):
    ours = in_a_new_thread(lambda: [own_stream(device) for _ in range(40)])
    torchs = [torch.cuda.Stream(device, priority) for priority in (0, -1) for _ in range(32)]
    handles = {stream.cuda_stream for stream in ours}
    assert len(handles - {stream.cuda_stream for stream in torchs}) == 40
    ours.clear()
    assert own_stream(device).cuda_stream in handles


@every_direction
@pytest.mark.parametrize("options", [{"verify": True}, {"blend": 0.3}], ids=["cast", "blend"])
def test_casts_blends_and_digests_have_the_cpus_bits(places, options):
    for before, after in [*PAIRS, (torch.float64, torch.bfloat16), (torch.float32, torch.float64)]:
        src, dst = (
            {"w": x.repeat(SCALE).view(-1, 4096), "odd": x[:9999].view(99, 101).T.clone()}
            for x in (values_of(before), values_of(after).flip(0))
        )
        sides = [
            {name: x.to(at, copy=True) for name, x in side.items()}
            for side, at in zip((src, dst), devices(places), strict=True)
        ]
        sync_whole(*sides, **options)
        sync_whole(src, dst, **options)
        assert_same(to_device(sides[1], "cpu"), dst)


def values_of(dtype):
    if dtype == torch.float64:
        return torch.linspace(-9, 9, 1 << 16, dtype=dtype)
    return every_kind(dtype)[:: len(every_kind(dtype)) >> 16][: 1 << 16].clone()


@pytest.mark.parametrize("places", ["cpu gpu", "gpu cpu"])
def test_the_ring_follows_the_callers_stream(places):
    src, dst = ({"w": torch.zeros(1 << 18, device=at)} for at in devices(places))
    new = torch.rand(1 << 18, device=gpu())
    with torch.cuda.device(gpu()):
        resharder = pydist.Resharder(pydist.plan_reshard(x := pydist.layout_of(src), x))
    for _ in range(3):
        (src if src["w"].is_cuda else dst)["w"].copy_(new.add_(1))
        resharder.run(src, dst)
        assert dst["w"].cpu().equal(src["w"].cpu())


def check_fp8(places, dtype):
    shapes = {"even": (256 * SCALE, 384), "odd": (131, 541)}
    layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes(shapes, dtype=dtype))
    coded, full = layout.quantized(scheme := pydist.BlockFp8(only="*")), realistic(layout.model)
    wanted = quantized(full, coded.model, scheme)
    back = {name: x.to(full[name].dtype) for name, x in dequantized(wanted, scheme.block).items()}
    for a, b, src, result in ((layout, coded, full, wanted), (coded, layout, wanted, back)):
        dst = pydist.allocate(b, 0, device=devices(places)[1])
        resharder = pydist.Resharder(pydist.plan_reshard(a, b), staging_bytes=1 << 20)
        resharder.run(to_device(src, devices(places)[0]), dst, verify=True)
        assert_same(to_device(dict(dst), "cpu"), result)


@every_direction
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_block_fp8_has_the_cpus_bits(places, dtype):
    check_fp8(places, dtype)


def check_layouts(src, dst):
    full = weights(src.model)
    sources = {r: to_device(pydist.shard_state_dict(full, src, r), gpu()) for r in src.ranks}
    for rank, target in pydist.simulate(pydist.plan_reshard(src, dst), sources).items():
        assert_same(to_device(dict(target), "cpu"), expected(full, dst, rank))


@settings(max_examples=12)
@given(layout_pairs())
def test_any_layout_to_any_other(pair):
    check_layouts(*pair)


@pytest.mark.filterwarnings("ignore:it has none")
@pytest.mark.parametrize("own_copy_bytes", [64, 1 << 16])
def test_the_fallback_gives_the_same(afresh, monkeypatch, own_copy_bytes):
    monkeypatch.setattr(kernels, "_trusted", lambda device: "it has none")
    monkeypatch.setattr(fallback, "_OWN_COPY_BYTES", own_copy_bytes)
    settings(max_examples=8)(given(layout_pairs())(lambda pair: check_layouts(*pair)))()
    check_fp8("gpu gpu", "bfloat16")


def test_a_checkpoint_goes_to_the_card_and_back(device, tmp_path):
    model = spec("gpt2", n_embd=64 * SCALE, vocab_size=5001)
    layout, full = pydist.VllmLayout(model=model, tp=2), weights(model)
    pydist.save_checkpoint(tmp_path, pydist.TorchLayout(model=model), to_device(full, device))
    into = pydist.allocate(layout, 1, device=device)
    pydist.load_checkpoint(tmp_path, layout, rank=1, into=into)
    assert_same(to_device(dict(into), "cpu"), expected(full, layout, 1))


def test_a_run_on_the_card_is_published_saved_and_resumed(device, tmp_path):
    def trainer(seed):
        model = torch.nn.ParameterDict({"w": torch.full((300, 70), float(seed), device=device)})
        return model, {
            "model": model,
            "optimizer": torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=False),
        }

    def step(model, state):
        model["w"].grad = torch.zeros_like(model["w"])
        model["w"].grad[0] = 1
        state["optimizer"].step()

    first, second = trainer(1), trainer(2)
    with pydist.Publisher(tmp_path / "run", first[0], dtype="float16") as publisher:
        publisher.publish(0)
        step(*first)
        started = pydist.save_state(tmp_path / "state", first[1], background=True)
        step(*first)
        assert not publisher.publish(1).is_anchor
    started.wait()
    pydist.load_state(tmp_path / "state", second[1])
    step(*second)
    assert second[0]["w"].equal(first[0]["w"])
    pydist.load_checkpoint(tmp_path / "run", pydist.layout_of(second[0]), into=second[0])
    assert second[0]["w"].equal(first[0]["w"].half().float())


@pytest.mark.parametrize("verify", [False, True])
def test_a_wrong_bit_that_nothing_mends_is_an_error(afresh, monkeypatch, device, verify):
    def spoil(_, run):
        run.dst.found["w"].view(torch.int32)[7].add_(1)

    monkeypatch.setattr(Program, "end", spoil)
    with pytest.raises(PydistError, match="verify: w on rank 0 differs"):
        sync_whole(*({"w": torch.randn(1 << 16, device=device)} for _ in range(2)), verify=verify)
    assert kernels.kernels_for(device)


def assert_falls_back(device, reason):
    src, dst = ({"w": torch.randn(999, device=device)} for _ in range(2))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            sync_whole(src, dst)
            assert dst["w"].equal(src["w"])
            src["w"] += 1
    assert reason in str(caught[0].message)
    return len(caught)


def test_a_kernel_that_goes_wrong_later_gives_way(afresh, monkeypatch, device):
    kernels.kernels_for(device)
    monkeypatch.setattr(Kernels, "copy", lambda *_: None)
    assert_falls_back(device, "copied again without pydist's kernels")


@simulated
def test_a_kernel_that_does_not_start_gives_way(afresh, device):
    card.state().launch_error = 209
    try:
        assert assert_falls_back(device, "kernel did not start: CUDA error 209") == 1
    finally:
        card.state().launch_error = 0


@simulated
@pytest.mark.parametrize(
    ("file", "right", "wrong", "kernel"),
    [
        ("floats.cuh", " + (bits >> 16 & 1)", "", "float16 to bfloat16"),
        # Only in a block of more than 64 rows does the loop come round again.
        ("fp8.cuh", "y += kRowsInFlight * kDown", "y += 2 * kRowsInFlight * kDown", "FP8"),
    ],
)
def test_a_wrong_kernel_is_not_trusted(afresh, monkeypatch, tmp_path, file, right, wrong, kernel):
    path = shutil.copytree(compiler.SOURCES, tmp_path / "csrc") / file
    path.write_text(path.read_text().replace(right, wrong))
    monkeypatch.setattr(kernels, "_load", lambda _: Kernels(card.kernels(path.parent, "-O0")))
    assert assert_falls_back(gpu(), f"{kernel} kernel is wrong on {gpu()}") == 1
