"""Builds and checks the CUDA kernels, and says so once where a device must do without them."""

import os
import subprocess
from collections.abc import Callable
from functools import cache

import torch

from pydist._warnings import warn
from pydist.copy import compiler
from pydist.copy.launchers import Kernels, LaunchError
from pydist.copy.self_check import faulty_kernel
from pydist.core.errors import PydistError

REQUIRE = "PYDIST_REQUIRE_KERNELS"
_distrusted: dict[torch.device, str] = {}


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
def _trusted(device: torch.device) -> Kernels | str:
    if device.type != "cuda" or torch.version.hip:
        return "pydist has kernels for NVIDIA GPUs only, so there is none to install"
    major, minor = torch.cuda.get_device_capability(device)
    if isinstance(loaded := _load(10 * major + minor), str):
        return loaded
    try:
        name = faulty_kernel(loaded, device)
    except LaunchError as error:
        return f"on {device}, {error}"
    return f"pydist's {name} kernel is wrong on {device}; please report it" if name else loaded


def do_without(reason: str) -> None:
    if os.environ.get(REQUIRE, "").lower() not in ("", "0", "false"):
        raise PydistError(f"{REQUIRE} is set, and {reason}")
    message = f"{reason}. Copies use slower torch operations; {REQUIRE}=1 makes this an error."
    warn(message, RuntimeWarning, once=True)


def distrust(device: torch.device) -> Callable[[], object] | None:
    """Do without the kernels there. Returns how to undo that, unless they were not in use."""
    if device in _distrusted or isinstance(_trusted(device), str):
        return None
    _distrusted[device] = f"pydist's kernels gave a wrong value on {device}; please report it"
    return lambda: _distrusted.pop(device)


def kernels_for(device: torch.device) -> Kernels | None:
    """The kernels for an accelerator, or None where the torch fallback must serve."""
    if isinstance(found := _distrusted.get(device) or _trusted(device), str):
        do_without(found)
        return None
    return found
