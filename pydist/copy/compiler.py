"""Builds csrc/ with `torch.utils.cpp_extension`, once per machine however many ranks ask.

The library is kept in torch's cache of extensions. Its folder is named by the sources, the flags
and torch's version, and its file by the CUDA toolkit.
"""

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
"""How many characters of the end of a compiler's output an error quotes."""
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
    """The CUDA toolkit: CUDA_HOME, else the `cuda` extra's, else on PATH or in /usr/local/cuda."""
    major = (torch.version.cuda or "").partition(".")[0]
    homes = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    homes += [Path(folder, "nvidia", f"cu{major}") for folder in sys.path]
    nvcc = shutil.which("nvcc")
    if nvcc:
        homes.append(Path(nvcc).resolve().parent.parent)
    homes.append(Path("/usr/local/cuda"))
    return next((home for home in homes if (home / "bin" / "nvcc").is_file()), None)


def find_ninja() -> str | None:
    """ninja on PATH, or else where pip puts it, since a virtual environment need not be on PATH."""
    return shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))


def _library_in(folder: Path) -> Path:
    """The path of this toolkit's library, whether or not it has been built."""
    toolkit = find_toolkit()
    if toolkit is None:
        # A host with no toolkit takes what another has built in a shared cache.
        return max(folder.glob("kernels-*.so"), key=os.path.getmtime, default=folder / "none")
    version = subprocess.check_output([toolkit / "bin" / "nvcc", "--version"])
    key = hashlib.sha256(bytes(toolkit) + version)
    return folder / f"kernels-{key.hexdigest()[:16]}.so"


def _cache_folder(flags: list[str]) -> Path:
    """The folder for builds of today's sources with these flags."""
    key = hashlib.sha256(repr((flags, torch.__version__, sysconfig.get_platform())).encode())
    for source in sorted(SOURCES.iterdir()):
        key.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_extensions")
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache, f"pydist-{key.hexdigest()[:16]}")


def build(architectures: Sequence[int]) -> Path:
    """The kernels' shared library for compute capabilities such as 90, built if need be."""
    flags = ["-O3", *(f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in architectures)]
    folder = _cache_folder(flags)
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
    """Build the library in an empty folder, and return its path."""
    toolkit = find_toolkit()
    ninja = find_ninja()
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
