"""Installs pydist as users do, into a folder of its own, and uses it from outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.models import config, spec, weights, write_folder

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
SCRIPTS = sysconfig.get_path("scripts")
SHIPPED = ["csrc/copy.cu", "csrc/copy.cuh", "py.typed", "__init__.pyi", "_native.pyi"]


def call(*command, cwd, **env):
    env = {**os.environ, "PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}", **env}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def from_sdist(folder):
    call("maturin", "sdist", "--out", folder, cwd=ROOT)
    return next(folder.glob("*.tar.gz"))


def from_git(folder):
    """The work tree as it is now, in a new repository."""
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name) and not name.startswith("tests/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        call("git", *command, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("package", [pytest.param(from_sdist, marks=pytest.mark.wide), from_git])
def test_an_installed_wheel_runs_the_main_job(tmp_path, package):
    (tmp_path / "source").mkdir()
    site, source = tmp_path / "site", package(tmp_path / "source")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-cache-dir",
    ]
    cache = {"CARGO_TARGET_DIR": str(ROOT / "target" / "installs")}
    # An sdist's files all have one old date, so cargo would take an earlier build for fresh.
    call("cargo", "clean", "--release", "--package", "pydist", cwd=ROOT, **cache)
    call(*pip, "--target", site, source, cwd=tmp_path, **cache)
    assert [name for name in SHIPPED if not (site / "pydist" / name).is_file()] == []

    installed = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert str(site) in call(
        sys.executable, "-c", "import pydist._native as n; print(n)", **installed
    )
    plugin = (
        "import sys, importlib.metadata as m; "
        "[entry] = m.entry_points(group='vllm.general_plugins', name='pydist'); "
        "print(entry.load().__code__.co_filename, 'pydantic' in sys.modules)"
    )
    assert (
        call(sys.executable, "-c", plugin, **installed)
        == f"{site}/pydist/integrations/vllm/plugin.py False\n"
    )
    folder = write_folder(tmp_path / "model", config(), weights(spec()))
    assert "match the checkpoint" in call(site / "bin" / "pydist", "demo", folder, **installed)


def test_a_downstream_program_is_fully_typed(tmp_path):
    program = Path(shutil.copy(ROOT / "tests" / "downstream.py", tmp_path))
    command = [sys.executable, "-m", "mypy", "--strict", "--disallow-any-expr", program.name]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    flagged = {
        int(line) for line in re.findall(r"^downstream.py:(\d+): error", report, re.MULTILINE)
    }
    lines = enumerate(program.read_text().splitlines(), 1)
    assert flagged == {number for number, line in lines if line.endswith("# wrong")}, report
