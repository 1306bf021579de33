"""All that can be checked of the CUDA kernels with no GPU."""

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
from hypothesis import given, settings
from hypothesis import strategies as st

import pydist
from pydist import PydistError, _native
from pydist.tensors.copying import compiler, copier, fallback, kernels
from pydist.tensors.copying.memory import as_bytes
from tests import ranks
from tests.core.planning.test_plan import check
from tests.strategies import layout_pairs
from tests.tensors.buffers.test_intervals import DTYPES, bits, disjoint, noise

pytestmark = pytest.mark.slow

HOST = Path(__file__).with_name("host_cuda")
needs_nvcc = pytest.mark.skipif(not torch.version.cuda, reason="this torch has no CUDA")


def run_on_host(folder, header):
    (folder / "copy.cuh").write_text(header)
    flags = [
        "-std=c++17",
        "-O1",
        "-fno-strict-aliasing",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
    ]
    subprocess.run(
        ["g++", *flags, f"-I{folder}", HOST / "check.cpp", "-o", folder / "check"], check=True
    )
    return subprocess.run([folder / "check"], capture_output=True, text=True)


def test_the_kernel_body_under_sanitizers(tmp_path):
    result = run_on_host(tmp_path, (compiler.SOURCES / "copy.cuh").read_text())
    assert (result.returncode, result.stdout) == (0, "all passed\n"), result.stderr


def test_the_host_check_catches_spans_that_overlap(tmp_path):
    header = (
        (compiler.SOURCES / "copy.cuh")
        .read_text()
        .replace("begin + launch.span,", "begin + launch.span + 1,")
    )
    assert "exactly once" in run_on_host(tmp_path, header).stdout


class HostKernels(kernels.Kernels):
    def _run(self, name, rows, *arguments):
        self.launch(name, rows.data_ptr(), len(rows), *arguments, 0)


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    path = tmp_path_factory.mktemp("host") / "kernels.so"
    flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", f"-I{HOST}", "-xc++"]
    subprocess.run(["g++", *flags, compiler.SOURCES / "copy.cu", "-o", path], check=True)
    return HostKernels(path)


@settings(max_examples=30)
@given(layout_pairs(), st.sampled_from(DTYPES), st.integers(1, 99))
def test_the_launchers_take_the_tables_that_pydist_makes(on_host, pair, dtype, count):
    src, pairs = noise(9000, dtype), disjoint(9000, count, count)
    rows, wanted = (
        torch.from_numpy(_native.Intervals(pairs).rows()),
        pydist.slice_intervals(src, pairs),
    )
    packed, back = noise(len(wanted), dtype), noise(9000, dtype)
    on_host.copy_intervals(rows, src, packed, False)
    on_host.copy_intervals(rows, back, packed, True)
    assert bits(pydist.slice_intervals(back, pairs)).equal(bits(wanted))

    def run(table, *sides):
        rows = torch.from_numpy(table._native.rows())
        on_host.copy_strided(rows, int(rows[-1, 7]), *(torch.tensor(s.addresses) for s in sides))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copier._Table, "run", run)
        check(*pair)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("extensions")))
        return compiler.build([80, 90])


@needs_nvcc
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a driver")
def test_a_launch_reports_the_missing_driver(library):
    with pytest.raises(RuntimeError, match="CUDA error (35|100), .*(driver|device)"):
        kernels.Kernels(library).launch("intervals", 0, 1, 16, 0, 0, 1, 0, 0)


@needs_nvcc
def test_the_machine_code_has_wide_accesses_and_no_spills(library):
    folders = [str(path) for root in sys.path for path in Path(root).glob("nvidia/cu*/bin")]
    path = os.pathsep.join([*folders, os.environ["PATH"]])

    def dump(option):
        command = [shutil.which("cuobjdump", path=path), option, library]
        return subprocess.check_output(command, text=True, env={"PATH": path})

    code = dump("-sass")
    functions = code.split("Function : ")[1:]
    assert (set(re.findall(r"arch = (sm_\d+)", code)), len(functions)) == ({"sm_80", "sm_90"}, 4)
    for function in functions:
        assert "LDG.E.128" in function
        assert "STG.E.128" in function
        assert not re.search(r"\b(LDL|STL)\b", function)
    assert re.findall(r"STACK:(\d+)", dump("-res-usage")) == ["0"] * 4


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
    return bool(kernels.Kernels(compiler.build([90]))), len(built)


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
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [kernels.kernels_for(torch.device("cuda", i)) for i in (0, 0, 1)] == [None] * 3
    assert ["`cuda` extra" in str(warning.message) for warning in caught] == [True]
    monkeypatch.setenv("PYDIST_REQUIRE_KERNELS", "1")
    for device in ("cuda", "mps"):
        with pytest.raises(PydistError, match="PYDIST_REQUIRE_KERNELS is set"):
            kernels.kernels_for(torch.device(device))
    kernels._load.cache_clear()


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
        patch.setattr(
            copier._Table,
            "run",
            lambda self, *sides: fallback.copy_table(self._native.rows(), *sides),
        )
        check(*pair)
