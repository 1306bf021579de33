"""Launches the CUDA kernels, and says so once where a device must do without them."""

import ctypes
import os
import subprocess
import warnings
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from pydist.core.errors import PydistError
from pydist.tensors.copying import compiler

REQUIRE = "PYDIST_REQUIRE_KERNELS"


class Kernels:
    """The launchers of csrc/copy.cu. Callers have checked every bound."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.pydist_error_text.restype = ctypes.c_char_p

    def launch(self, name: str, *arguments: int) -> None:
        """Every argument, address or number, is 64 bits wide. The last is the stream."""
        launcher = getattr(self._library, f"pydist_copy_{name}")
        if code := launcher(*map(ctypes.c_int64, arguments)):
            text = self._library.pydist_error_text(code).decode()
            raise RuntimeError(f"pydist's copy kernel did not start: CUDA error {code}, {text}")

    def copy_intervals(self, rows: Tensor, flat: Tensor, packed: Tensor, scatter: bool) -> None:
        addresses = flat.data_ptr(), packed.data_ptr()
        self._run("intervals", rows, packed.nbytes, *addresses, flat.itemsize, scatter)

    def copy_strided(self, rows: Tensor, total_bytes: int, src: Tensor, dst: Tensor) -> None:
        """`src` and `dst` hold the addresses of each side's buffers."""
        self._run("strided", rows, total_bytes, src.data_ptr(), dst.data_ptr())

    def _run(self, name: str, rows: Tensor, *arguments: int) -> None:
        with torch.cuda.device(rows.device):
            stream = torch.cuda.current_stream()
            rows.record_stream(stream)
            self.launch(name, rows.data_ptr(), len(rows), *arguments, stream.cuda_stream)


@cache
def _load(architecture: int) -> Kernels | str:
    """The kernels, or why there are none."""
    try:
        return Kernels(compiler.build([architecture]))
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        return (
            f"pydist's CUDA kernels could not be built: {error}. Install pydist's `cuda` extra "
            "(nvcc and ninja) and g++, and point TORCH_EXTENSIONS_DIR to a folder you can write to"
        )


@cache
def _warn_once(reason: str) -> None:
    message = f"{reason}. Copies use slower torch operations; {REQUIRE}=1 makes this an error."
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def kernels_for(device: torch.device) -> Kernels | None:
    """The kernels for an accelerator, or None where the torch fallback must serve."""
    loaded: Kernels | str = "pydist has kernels for NVIDIA GPUs only, so there is none to install"
    if device.type == "cuda" and not torch.version.hip:
        major, minor = torch.cuda.get_device_capability(device)
        loaded = _load(10 * major + minor)
    if not isinstance(loaded, str):
        return loaded
    if os.environ.get(REQUIRE, "").lower() not in ("", "0", "false"):
        raise PydistError(f"{REQUIRE} is set, and {loaded}")
    _warn_once(loaded)
    return None
