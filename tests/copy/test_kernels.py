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
from hypothesis import given
from hypothesis import strategies as st

import pydist
from pydist import PydistError, _native
from pydist.copy import compiler, fallback, kernels
from pydist.copy.launchers import Kernels
from pydist.copy.memory import as_bytes
from tests import card, ranks
from tests.copy.helpers import DTYPES, bits, disjoint, noise

pytestmark = pytest.mark.slow

ARCHITECTURES = [80, 89, 90, 100, 120]
needs_nvcc = pytest.mark.skipif(not torch.version.cuda, reason="this torch has no CUDA")


def changed(folder, name, right, wrong):
    shutil.copytree(compiler.SOURCES, folder / "csrc")
    text = (path := folder / "csrc" / name).read_text()
    assert right in text
    path.write_text(text.replace(right, wrong))
    return folder / "csrc"


def run_on_host(folder, sources):
    flags = [*card.KERNEL_FLAGS, "-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(
        [
            "g++",
            *flags,
            f"-I{sources}",
            Path(__file__).with_name("check.cpp"),
            "-o",
            folder / "check",
        ],
        check=True,
    )
    return subprocess.run([folder / "check"], capture_output=True, text=True)


def test_the_kernels_under_sanitizers(tmp_path):
    result = run_on_host(tmp_path, compiler.SOURCES)
    assert (result.returncode, result.stdout) == (0, "all passed\n"), result.stderr


def test_the_host_check_catches_spans_that_overlap(tmp_path):
    sources = changed(tmp_path, "copy.cuh", "begin + launch.span,", "begin + launch.span + 1,")
    assert "exactly once" in run_on_host(tmp_path, sources).stdout


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("extensions")))
        return compiler.build(ARCHITECTURES)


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
    assert set(re.findall(r"arch = (sm_\d+)", code)) == {f"sm_{n}" for n in ARCHITECTURES}
    for function in (each for each in functions if "scatter" not in each.split()[0]):
        name = function.split()[0]
        reads_bytes, writes_bytes = ("RawIh" in name or f"{x}NS_4E4m3" in name for x in "IE")
        assert ("LDG.E.64" if reads_bytes else "LDG.E.128") in function
        # Of a sheet's uses, only the second writes.
        if "digest" not in name and not re.search("sheet.*UseE[02]", name):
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


def test_each_toolkit_has_its_own_build_and_a_host_with_none_takes_any(monkeypatch, tmp_path):
    def compile_(folder, flags):
        (folder / "made").write_text(nvcc.read_text())
        return folder / "made"

    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "_compile", compile_)
    (nvcc := tmp_path / "bin" / "nvcc").parent.mkdir()
    for release in ("13.0", "13.2"):
        nvcc.write_text(f"#!/bin/sh\necho release {release}")
        nvcc.chmod(0o755)
        assert compiler.build([90]).read_text().endswith(release)
    monkeypatch.setattr(compiler, "find_toolkit", lambda: None)
    assert compiler.build([90]).exists()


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
