"""Builds csrc/ with `torch.utils.cpp_extension`, once per machine however many ranks ask."""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from filelock import FileLock

SOURCES = Path(__file__).parents[1] / "csrc"
_LOCK_SECONDS = 600
_LONGEST_COMPLAINT = 2000
_BUILDER = """
import sys
from torch.utils import cpp_extension

source, folder, *flags = sys.argv[1:]
cpp_extension.load(
    "pydist_kernels",
    [source],
    extra_cuda_cflags=flags,
    extra_ldflags=["-L."],
    build_directory=folder,
    is_python_module=False,
)
"""


def find_toolkit() -> Path | None:
    """CUDA_HOME, else the toolkit of the `cuda` extra, else one on PATH or in /usr/local/cuda."""
    major = (torch.version.cuda or "").partition(".")[0]
    homes = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    homes += [Path(folder, "nvidia", f"cu{major}") for folder in sys.path]
    if nvcc := shutil.which("nvcc"):
        homes.append(Path(nvcc).resolve().parent.parent)
    homes.append(Path("/usr/local/cuda"))
    return next((home for home in homes if (home / "bin" / "nvcc").is_file()), None)


def find_ninja() -> str | None:
    """Also where pip puts it, since a virtual environment need not be on PATH."""
    return shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))


def _library_in(folder: Path) -> Path:
    """Each toolkit has its own. A host with none takes what another has built in a shared cache."""
    if (toolkit := find_toolkit()) is None:
        return max(folder.glob("kernels-*.so"), key=os.path.getmtime, default=folder / "none")
    version = subprocess.check_output([toolkit / "bin" / "nvcc", "--version"])
    return folder / f"kernels-{hashlib.sha256(bytes(toolkit) + version).hexdigest()[:16]}.so"


def build(architectures: Sequence[int]) -> Path:
    """The kernels' shared library for compute capabilities such as 90, built if need be."""
    flags = ["-O3", *(f"-gencode=arch=compute_{n},code=sm_{n}" for n in architectures)]
    key = hashlib.sha256(repr((flags, torch.__version__, sysconfig.get_platform())).encode())
    for source in sorted(SOURCES.iterdir()):
        key.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_extensions")
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache, f"pydist-{key.hexdigest()[:16]}")
    library = _library_in(folder)
    if library.exists():
        return library
    folder.mkdir(parents=True, exist_ok=True)
    # The system frees this lock when its holder dies. Each attempt builds in a folder of its own,
    # so a killed builder's lock file, half-written objects and orphaned compilers harm nobody.
    with FileLock(folder / "builder.lock", timeout=_LOCK_SECONDS):
        if not library.exists():
            for stale in folder.glob("attempt-*"):
                shutil.rmtree(stale, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix="attempt-", dir=folder) as attempt:
                _compile(Path(attempt), flags).replace(library)
    return library


def _compile(folder: Path, flags: list[str]) -> Path:
    toolkit, ninja = find_toolkit(), find_ninja()
    if toolkit is None or ninja is None:
        raise FileNotFoundError(f"{'ninja' if toolkit else 'nvcc'} was not found")
    # pip's toolkit has the runtime only under its versioned name.
    runtime = next(toolkit.glob("lib*/libcudart.so.*"), None)
    if runtime:
        (folder / "libcudart.so").symlink_to(runtime)
    # torch finds its tools through the environment, so it builds in a process that has its own.
    environment = os.environ | {
        "CUDA_HOME": str(toolkit),
        "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(ninja).parent)]),
        "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path))),
    }
    command = [sys.executable, "-P", "-c", _BUILDER, str(SOURCES / "copy.cu"), str(folder), *flags]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr[-_LONGEST_COMPLAINT:].strip())
    return next(folder.glob("pydist_kernels*.so"))
