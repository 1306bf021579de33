"""`pydist doctor`: what this process would find if it ran a job."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version

import torch
import torch.distributed as dist

from pydist import _native
from pydist.cli.routes import try_routes
from pydist.copy import compiler
from pydist.copy.flat.intervals import slice_intervals
from pydist.copy.kernels import kernels_for
from pydist.core.job.devices import backend_for
from pydist.core.planning.summary import in_units
from pydist.shell import devices
from pydist.shell.identity import get_dist_setting
from pydist.shell.process import process_group
from pydist.shell.segment import FOLDER, Segment
from pydist.shell.session import INTERFACE_VARIABLE

_LABEL_WIDTH = 15
_MEETING_SECONDS = 60


def _launcher() -> str:
    s = get_dist_setting()
    if not s.is_distributed:
        return "none: one process"
    return (
        f"rank {s.rank} of {s.world_size}, local rank {s.local_rank} of {s.local_world_size}, "
        f"node {s.node_rank} of {s.num_nodes}, master {s.master_addr}:{s.master_port}"
    )


def _devices() -> str:
    device = devices.get_device()
    backend = backend_for(device.type)
    if not dist.is_backend_available(backend):
        raise RuntimeError(f"{device} needs {backend}, which this torch lacks")
    counts = devices.get_device_count(), devices.get_physical_device_count()
    return f"{device} with {backend}; {counts[0]} of {counts[1]} accelerators visible"


def _try_copy(device: torch.device) -> None:
    got = slice_intervals(torch.arange(9, device=device), [(7, 9), (1, 3)]).tolist()
    if got != [7, 8, 1, 2]:
        raise RuntimeError(f"a test copy on {device} gave {got}")


def _native_module() -> str:
    _try_copy(torch.device("cpu"))
    return f"{_native.__file__}, {torch.get_num_threads()} threads"


def _compiler() -> str:
    tools = {
        "nvcc": compiler.find_toolkit(),
        "ninja": compiler.find_ninja(),
        "c++": shutil.which("c++"),
    }
    found = "; ".join(f"{name}: {path or 'not found'}" for name, path in tools.items())
    return found if all(tools.values()) else f"{found}; CUDA needs the `cuda` extra and g++"


def _kernels() -> str:
    if (device := devices.get_device()).type == "cpu":
        return "not needed without an accelerator"
    _try_copy(device)
    return "built and working" if kernels_for(device) else "missing; the torch fallback works"


def _shared_memory() -> str:
    try:
        Segment.create(0).close()
    except OSError as error:
        return f"none, so ranks on one host use p2p: {error}"
    return f"{in_units(shutil.disk_usage(FOLDER).free)} free in {FOLDER}"


def _network() -> str:
    chosen = os.environ.get(INTERFACE_VARIABLE)
    default = f"the interface that reaches the master; {INTERFACE_VARIABLE} chooses another"
    return f"{INTERFACE_VARIABLE}={chosen}" if chosen else default


def _routes() -> str:
    with process_group(timeout=_MEETING_SECONDS):
        return f"\n{'':<{_LABEL_WIDTH}}".join(try_routes())


def examine() -> bool:
    """Print the report, and return whether all is well. Other ranks print only their problems."""
    checks: dict[str, Callable[[], str]] = {
        "versions": lambda: f"pydist {version('pydist')}, torch {torch.__version__}",
        "launcher": _launcher,
        "gloo": _network,
        "devices": _devices,
        "native module": _native_module,
        "compiler": _compiler,
        "kernels": _kernels,
        "shared memory": _shared_memory,
    }
    healthy, is_shown = True, True
    with suppress(ValueError):
        if (setting := get_dist_setting()).is_distributed:
            checks["routes"], is_shown = _routes, setting.is_master
    for label, check in checks.items():
        try:
            finding = check()
        except (ValueError, RuntimeError) as error:
            finding, healthy = f"PROBLEM: {error}", False
        if is_shown or finding.startswith("PROBLEM"):
            print(f"{label:<{_LABEL_WIDTH}}{finding}", flush=True)
    return healthy
