"""`pydist doctor`: what this process would find if it ran a job."""

import os
import shutil
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from importlib.metadata import version

import torch
import torch.distributed as dist

from pydist import _native
from pydist.copy import compiler
from pydist.copy.flat.intervals import slice_intervals
from pydist.copy.flat.params import allocate
from pydist.copy.kernels import kernels_for
from pydist.core.errors import PydistError, RankError, some
from pydist.core.job.devices import backend_for
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.plan import plan_reshard
from pydist.core.planning.routing import TransportOption
from pydist.core.planning.summary import in_units
from pydist.reshard.resharder import Resharder
from pydist.serving.protocol.orders import Command
from pydist.serving.protocol.states import CHANGED
from pydist.serving.trainer.builtin import client_for, listed_engines
from pydist.shell import devices
from pydist.shell.channel import collective
from pydist.shell.devices import get_current_device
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


def examine_machine() -> bool:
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


_TIMEOUT_SECONDS = 120


def _try(shift: int, transport: TransportOption, shared: bool) -> dict[str, list[float]]:
    """For each route that was taken, the GB/s of every rank that received by it."""
    here, device = get_dist_setting(), get_current_device()
    rank, size, numel = here.rank, here.world_size, 1 << (22 if device.type == "cpu" else 26)
    model = ModelSpec.from_shapes({"w": (size, numel)}, dtype="int32")
    src = TorchLayout(model=model, dp=size, fsdp=True)
    dst = src.with_ranks([(each + shift) % size for each in range(size)])
    source = allocate(src, rank, device=device, shared=shared)
    torch.arange(rank, rank + numel, out=source["w"][0])
    target, plan = allocate(dst, rank, device=device), plan_reshard(src, dst)
    with Resharder(plan, transport=transport, timeout=_TIMEOUT_SECONDS) as sync:
        route = sync.run(source, target, verify=True).routes[(rank - shift) % size]
        seconds = statistics.median(sync.run(source, target).seconds for _ in range(3))
    speeds: dict[str, list[float]] = {}
    with collective(None, "pydist doctor") as channel:
        for name, speed in channel.gather((route, 4 * numel / seconds / 1e9), tuple[str, float]):
            speeds.setdefault(name, []).append(speed)
    return speeds


def try_routes() -> Iterator[str]:
    """Collective. Yields a line for each distance and route."""
    here = get_dist_setting()
    distances = {1: "to the next rank"}
    if here.num_nodes > 1:
        with collective(None, "pydist doctor") as channel:
            distances[max(channel.gather(here.local_world_size, int))] = "to the next node"
    ways: list[tuple[TransportOption, bool]] = [("auto", True), ("auto", False), ("p2p", False)]
    for shift, where in distances.items():
        found = {name: speeds for way in ways for name, speeds in _try(shift, *way).items()}
        for name, speeds in found.items():
            yield f"{where} by {name}: {len(speeds)} ranks, {min(speeds):.2f} GB/s at the slowest"


_TIMEOUT = timedelta(seconds=60)


def examine_servers(urls: Sequence[str], api_key: str | None) -> bool:
    """Print the report, and return whether all are ready. No server is paused or changed."""
    are_ready = True
    for url in listed_engines(urls):
        client = client_for(url, api_key, _TIMEOUT)
        try:
            remarks, status = client.examine(), client.order(Command(name="status"))
        except (PydistError, RankError) as error:
            print(f"{url}: PROBLEM: {error}")
            are_ready = False
            continue
        if status.state != "serving":
            harm = "serves nothing" if status.state in CHANGED else "is paused"
            remarks.append(f"it is {status.state}, and {harm} until an update succeeds")
        if status.adapters:
            adapters = some(status.adapters)
            remarks.append(f"it serves the adapters {adapters}, so an update needs allow_adapters")
        version = "none yet" if status.update is None else status.version
        profile = f"{status.profile.workers} workers in {status.profile.dtype}"
        print("; ".join([f"{url}: ready, with {profile}; version: {version}", *remarks]))
    return are_ready
