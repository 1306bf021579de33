"""Builds and checks the CUDA kernels, and says so once where a device must do without them.

The kernels are built once for each architecture, and are trusted on a device only after they have
given the CPU's bits there. Each step gives either the kernels or the reason why there are none.
"""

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
"""Why the kernels were given up on a device, after they had passed their check."""


@cache
def _load(architecture: int) -> Kernels | str:
    """The kernels for a compute capability such as 90, or why there are none."""
    try:
        return Kernels(compiler.build([architecture]))
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        return (
            f"pydist's CUDA kernels could not be built: {error}. Install pydist's `cuda` extra "
            "(nvcc and ninja) and g++, and point TORCH_EXTENSIONS_DIR to a folder you can write to"
        )


@cache
def _trusted(device: torch.device) -> Kernels | str:
    """The kernels if they pass their check on this device, or why there are none."""
    if device.type != "cuda" or torch.version.hip:
        return "pydist has kernels for NVIDIA GPUs only, so there is none to install"
    major, minor = torch.cuda.get_device_capability(device)
    loaded = _load(10 * major + minor)
    if isinstance(loaded, str):
        return loaded
    try:
        name = faulty_kernel(loaded, device)
    except LaunchError as error:
        return f"on {device}, {error}"
    if name:
        return f"pydist's {name} kernel is wrong on {device}; please report it"
    return loaded


def do_without(reason: str) -> None:
    """Warn once that a slower way is taken, or raise if the user has required the kernels."""
    if os.environ.get(REQUIRE, "").lower() not in ("", "0", "false"):
        raise PydistError(f"{REQUIRE} is set, and {reason}")
    message = f"{reason}. Copies use slower torch operations; {REQUIRE}=1 makes this an error."
    warn(message, RuntimeWarning, once=True)


def disable_kernels(device: torch.device) -> Callable[[], object] | None:
    """Give up the kernels on a device. Returns how to undo that, or None if none were in use."""
    if device in _distrusted or isinstance(_trusted(device), str):
        return None
    _distrusted[device] = f"pydist's kernels gave a wrong value on {device}; please report it"
    return lambda: _distrusted.pop(device)


def kernels_for(device: torch.device) -> Kernels | None:
    """The kernels for an accelerator, or None where the torch fallback must serve."""
    found = _distrusted.get(device) or _trusted(device)
    if isinstance(found, str):
        do_without(found)
        return None
    return found
