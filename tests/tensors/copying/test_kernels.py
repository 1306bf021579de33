"""All that can be checked of the CUDA kernels with no GPU."""

import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import pydist
from pydist import PydistError, _native
from pydist.tensors.copying import compiler, fallback, kernels
from pydist.tensors.copying.launchers import Kernels, Spans
from pydist.tensors.copying.memory import as_bytes
from pydist.tensors.copying.self_check import faulty_kernel
from pydist.tensors.running.program import Program
from tests import ranks
from tests.core.planning.test_plan import check
from tests.fp8 import dequantized, quantized, realistic
from tests.models import assert_same
from tests.strategies import layout_pairs
from tests.tensors.buffers.test_intervals import DTYPES, bits, disjoint, noise
from tests.tensors.copying.card import CARD, FLAGS, HOST, HostKernels, on_card

pytestmark = pytest.mark.slow

needs_nvcc = pytest.mark.skipif(not torch.version.cuda, reason="this torch has no CUDA")


def changed(folder, name, right, wrong):
    shutil.copytree(compiler.SOURCES, folder / "csrc")
    text = (path := folder / "csrc" / name).read_text()
    assert right in text
    path.write_text(text.replace(right, wrong))
    return folder / "csrc"


def run_on_host(folder, sources):
    flags = [*FLAGS, "-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(
        ["g++", *flags, f"-I{sources}", HOST / "check.cpp", "-o", folder / "check"], check=True
    )
    return subprocess.run([folder / "check"], capture_output=True, text=True)


def test_the_kernels_under_sanitizers(tmp_path):
    result = run_on_host(tmp_path, compiler.SOURCES)
    assert (result.returncode, result.stdout) == (0, "all passed\n"), result.stderr


def test_the_host_check_catches_spans_that_overlap(tmp_path):
    sources = changed(tmp_path, "copy.cuh", "begin + launch.span,", "begin + launch.span + 1,")
    assert "exactly once" in run_on_host(tmp_path, sources).stdout


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    return HostKernels(tmp_path_factory.mktemp("host"))


def test_a_card_with_a_wrong_kernel_is_not_trusted(on_host, tmp_path, monkeypatch):
    assert faulty_kernel(on_host, CARD) is None
    wrong = HostKernels(tmp_path, changed(tmp_path, "floats.cuh", " + (bits >> 16 & 1)", ""))
    monkeypatch.setattr(kernels, "_load", lambda architecture: wrong)
    monkeypatch.setattr(kernels, "faulty_kernel", lambda found, _: faulty_kernel(found, CARD))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with pytest.warns(RuntimeWarning, match="float16 to bfloat16 kernel is wrong on cuda:7"):
        assert kernels.kernels_for(torch.device("cuda", 7)) is None


@settings(max_examples=60)
@given(st.sampled_from(DTYPES), st.sampled_from([90, 9000, 90000]), st.integers(1, 40))
def test_intervals_of_every_element_size(on_host, dtype, numel, count):
    src, pairs = noise(numel + 1, dtype)[1:], disjoint(numel, count, count)
    wanted, spans = (
        pydist.slice_intervals(src, pairs),
        Spans.of(_native.Intervals(pairs).rows(), CARD),
    )
    assume(len(wanted))
    packed, (ours, theirs) = noise(len(wanted), dtype), noise(numel, dtype).repeat(2, 1)
    on_host.intervals(spans, src, packed, False)
    on_host.intervals(spans, ours, packed, True)
    pydist.set_intervals(wanted, theirs, pairs)
    assert bits(packed).equal(bits(wanted))
    assert bits(ours).equal(bits(theirs))


@settings(max_examples=30)
@given(layout_pairs())
def test_the_launchers_take_the_tables_that_pydist_makes(on_host, pair):
    with on_card(on_host):
        check(*pair)


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("places", ["card to card", "host to card", "card to host"])
@pytest.mark.parametrize("options", [{"verify": True}, {"blend": 0.3}], ids=["cast", "blend"])
def test_a_sync_on_a_card_gives_the_cpus_bits(on_host, places, options):
    for before, after in itertools.product(FLOATS, FLOATS):
        shapes = {"even": (200, 128), "odd": (37, 41), "turned": (24, 16), "steps": (3,)}
        src, ours = (
            {name: (9 * torch.randn(shape)).to(dtype) for name, shape in shapes.items()}
            | {"turned": torch.randn(16, 24).to(dtype).T, "steps": torch.randint(1 << 60, (3,))}
            for dtype in (before, after)
        )
        src["odd"][0, :3] = torch.tensor([torch.nan, torch.inf, -0.0])
        theirs = {name: tensor.clone() for name, tensor in ours.items()}
        plan = pydist.plan_reshard(pydist.layout_of(src), pydist.layout_of(ours))
        pydist.Resharder(plan).run(src, ours, **options)
        sides = zip(places.split(" to "), (src, theirs), strict=True)
        there = {t.data_ptr() for place, side in sides if place == "card" for t in side.values()}
        on_host.launches.clear()
        with on_card(on_host, lambda tensor: tensor.data_ptr() in there):  # noqa: B023
            pydist.Resharder(plan, staging_bytes=1 << 17).run(src, theirs, **options)
        assert_same(theirs, ours)
        assert ("digest" in on_host.launches) == ("verify" in options)
        if places == "card to card" and torch.float64 not in (before, after):
            assert on_host.launches.count("convert") == (before != after or "blend" in options)


@pytest.mark.parametrize("places", ["card to card", "host to card", "card to host", "no kernels"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_block_fp8_on_a_card_gives_the_cpus_bits(on_host, places, dtype):
    model = pydist.ModelSpec.from_shapes({"even": (200, 256), "odd": (131, 141)}, dtype=dtype)
    layout = pydist.TorchLayout(model=model)
    coded, full = layout.quantized(scheme := pydist.BlockFp8(only="*")), realistic(model)
    wanted = quantized(full, coded.model, scheme)
    back = {name: x.to(dtype) for name, x in dequantized(wanted, scheme.block).items()}
    for a, b, src, result in ((layout, coded, full, wanted), (coded, layout, wanted, back)):
        dst = pydist.allocate(b, 0)
        sides = zip((places[:4], places[-4:]), (src, dst), strict=True)
        off = {t.data_ptr() for place, side in sides if place == "host" for t in side.values()}
        on_host.launches.clear()

        def is_there(tensor, off=off):
            is_slots = tensor.ndim == 1
            return places.startswith("card") if is_slots else tensor.data_ptr() not in off

        with on_card("it has none" if places == "no kernels" else on_host, is_there):
            sync = pydist.Resharder(pydist.plan_reshard(a, b), staging_bytes=1 << 20)
            sync.run(src, dst, verify=True)
        assert_same(dst, result)
        assert ("sheets" in on_host.launches) == places.startswith("card")


def test_a_digest_on_a_card_finds_one_wrong_bit(on_host, monkeypatch):
    def spoil(self, run):
        run.dst.found["w"].view(torch.int16)[7, 77] ^= 1

    monkeypatch.setattr(Program, "end", spoil)
    src, dst = {"w": torch.randn(99, 512)}, {"w": torch.zeros(99, 512, dtype=torch.bfloat16)}
    plan = pydist.plan_reshard(pydist.layout_of(src), pydist.layout_of(dst))
    with on_card(on_host), pytest.raises(PydistError, match="verify: w on rank 0 differs"):
        pydist.Resharder(plan).run(src, dst, verify=True)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("extensions")))
        return compiler.build([80, 90])


@needs_nvcc
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a driver")
def test_a_launch_reports_the_missing_driver(library):
    with pytest.raises(RuntimeError, match="CUDA error (35|100), .*(driver|device)"):
        Kernels(library).launch("strided", 0, 1, 0, 16, 0, 0, 0)


@needs_nvcc
def test_the_machine_code_has_wide_accesses_and_no_spills(library):
    folders = [str(path) for root in sys.path for path in Path(root).glob("nvidia/cu*/bin")]
    path = os.pathsep.join([*folders, os.environ["PATH"]])

    def dump(option):
        command = [shutil.which("cuobjdump", path=path), option, library]
        return subprocess.check_output(command, text=True, env={"PATH": path})

    code = dump("-sass")
    functions = code.split("Function : ")[1:]
    assert set(re.findall(r"arch = (sm_\d+)", code)) == {"sm_80", "sm_90"}
    for function in functions:
        name = function.split()[0]
        reads_bytes, writes_bytes = "RawIh" in name or "INS_4E4m3" in name, "ENS_4E4m3" in name
        assert ("LDG.E.64" if reads_bytes else "LDG.E.128") in function
        if "digest" not in name and not re.search("sheet.*Lb1", name):
            assert ("STG.E.64" if writes_bytes else "STG.E.128") in function
        assert not re.search(r"\b(LDL|STL)\b", function)
    assert re.findall(r"STACK:(\d+)", dump("-res-usage")) == ["0"] * len(functions)


def build_in(rank, cache, die):
    os.environ["TORCH_EXTENSIONS_DIR"] = str(cache)
    compile_, built = compiler._compile, []

    def counted(folder, flags):
        built.append(folder)
        if die:
            (folder / "lock").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.5)
        return compile_(folder, flags)

    compiler._compile = counted
    return bool(Kernels(compiler.build([90]))), len(built)


@needs_nvcc
def test_after_a_killed_builder_one_of_four_builds(tmp_path):
    assert ranks.run(1, build_in, tmp_path, True, group=None, may_die=True) == [ranks.DIED]
    assert list(tmp_path.glob("*/attempt-*/lock"))
    assert sorted(ranks.run(4, build_in, tmp_path, False, group=None)) == [(True, 0)] * 3 + [
        (True, 1)
    ]
    assert not list(tmp_path.glob("*/attempt-*"))


@pytest.mark.parametrize("missing", ["find_toolkit", "find_ninja", "a writable cache"])
def test_no_compiler_warns_once_or_raises(monkeypatch, tmp_path, missing):
    (tmp_path / "file").touch()
    cache = tmp_path if missing.startswith("find") else tmp_path / "file"
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(cache))
    monkeypatch.setattr(compiler, missing, lambda: None, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    kernels._load.cache_clear()
    kernels._trusted.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [kernels.kernels_for(torch.device("cuda", i)) for i in (0, 0, 1)] == [None] * 3
    assert ["`cuda` extra" in str(warning.message) for warning in caught] == [True]
    monkeypatch.setenv("PYDIST_REQUIRE_KERNELS", "1")
    for device in ("cuda", "mps"):
        with pytest.raises(PydistError, match="PYDIST_REQUIRE_KERNELS is set"):
            kernels.kernels_for(torch.device(device))
    kernels._load.cache_clear()
    kernels._trusted.cache_clear()


@given(
    st.sampled_from(DTYPES),
    st.sampled_from([9, 99, 300_000]),
    st.integers(1, 30),
    st.integers(0, 3),
)
def test_the_fallback_gives_the_same_intervals(dtype, numel, count, skew):
    src, pairs = noise(numel + skew, dtype)[skew:], disjoint(numel, count, count + skew)
    wanted, rows = pydist.slice_intervals(src, pairs), _native.Intervals(pairs).rows()
    if len(wanted):
        packed, (ours, theirs) = noise(len(wanted), dtype), noise(numel, dtype).repeat(2, 1)
        fallback.copy_intervals(rows, as_bytes(src), as_bytes(packed), src.element_size(), False)
        fallback.copy_intervals(rows, as_bytes(ours), as_bytes(packed), src.element_size(), True)
        pydist.set_intervals(wanted, theirs, pairs)
        assert bits(packed).equal(bits(wanted))
        assert bits(ours).equal(bits(theirs))


@settings(max_examples=30)
@given(layout_pairs(), st.sampled_from([64, 1 << 16]))
def test_the_fallback_gives_the_same_reshard(pair, own_copy_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fallback, "_OWN_COPY_BYTES", own_copy_bytes)
        with on_card("it has no kernels"):
            check(*pair)
