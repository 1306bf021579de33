"""`pydist doctor`: what this process would find if it ran a job, or what some servers lack.

With no URL, it runs a list of *checks*. Each returns a finding to print, or raises if it has found
a problem. Under a launcher, the ranks also send to one another by every route.
"""

import os
import shutil
import statistics
from collections.abc import Callable, Sequence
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
from pydist.core.errors import PydistError, RankError, abbreviate
from pydist.core.job.devices import backend_for
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.plan import plan_reshard
from pydist.core.planning.routing import TransportOption
from pydist.core.planning.summary import in_units
from pydist.integrations.compat import library_reports
from pydist.reshard.resharder import Resharder
from pydist.serving.client import EngineClient
from pydist.serving.protocol.commands import Command, Status
from pydist.serving.trainer.builtin import client_for, listed_engines
from pydist.shell import devices
from pydist.shell.collective import collective
from pydist.shell.identity import get_dist_setting
from pydist.shell.process import process_group
from pydist.shell.segment import FOLDER, Segment
from pydist.shell.session import INTERFACE_VARIABLE

_LABEL_WIDTH = 15
_PROBLEM = "PROBLEM: "
_MEETING_SECONDS = 60
_ROUTE_SECONDS = 120
_SERVER_TIMEOUT = timedelta(seconds=60)


def examine_machine() -> bool:
    """Print the report, and return whether all is well. Other ranks print only their problems."""
    checks: dict[str, Callable[[], str]] = {
        "versions": _versions,
        "launcher": _launcher,
        "gloo": _network,
        "devices": _devices,
        "native module": _native_module,
        "compiler": _compiler,
        "kernels": _kernels,
        "shared memory": _shared_memory,
    }
    is_master = True
    with suppress(ValueError):  # The launcher's check reports variables that are malformed.
        setting = get_dist_setting()
        if setting.is_distributed:
            checks["routes"] = _routes
            is_master = setting.is_master
    if is_master:
        # It imports each library, which takes seconds, so no other rank is left waiting for it.
        checks["libraries"] = _libraries

    is_well = True
    for label, check in checks.items():
        try:
            finding = check()
        except (ValueError, RuntimeError) as error:
            finding = f"{_PROBLEM}{error}"
        has_problem = any(line.startswith(_PROBLEM) for line in finding.splitlines())
        if has_problem:
            is_well = False
        if is_master or has_problem:
            indented = finding.replace("\n", "\n" + " " * _LABEL_WIDTH)
            print(f"{label:<{_LABEL_WIDTH}}{indented}", flush=True)
    return is_well


def _versions() -> str:
    return f"pydist {version('pydist')}, torch {torch.__version__}"


def _launcher() -> str:
    setting = get_dist_setting()
    if not setting.is_distributed:
        return "none: one process"
    return (
        f"rank {setting.rank} of {setting.world_size}, "
        f"local rank {setting.local_rank} of {setting.local_world_size}, "
        f"node {setting.node_rank} of {setting.num_nodes}, "
        f"master {setting.master_addr}:{setting.master_port}"
    )


def _devices() -> str:
    device = devices.get_device()
    backend = backend_for(device.type)
    if not dist.is_backend_available(backend):
        raise RuntimeError(f"{device} needs {backend}, which this torch lacks")
    visible = devices.get_device_count()
    physical = devices.get_physical_device_count()
    return f"{device} with {backend}; {visible} of {physical} accelerators visible"


def _try_copy(device: torch.device) -> None:
    """Raise unless the copy engine works on a device."""
    copied = slice_intervals(torch.arange(9, device=device), [(7, 9), (1, 3)]).tolist()
    if copied != [7, 8, 1, 2]:
        raise RuntimeError(f"a test copy on {device} gave {copied}")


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
    device = devices.get_device()
    if device.type == "cpu":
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
    if chosen:
        return f"{INTERFACE_VARIABLE}={chosen}"
    return f"the interface that reaches the master; {INTERFACE_VARIABLE} chooses another"


def _libraries() -> str:
    """A line for each installed library. Only a missing name that pydist needs is a problem."""
    lines = []
    for report in library_reports():
        prefix = _PROBLEM if report.missing else ""
        lines.append(f"{prefix}{report}")
    return "\n".join(lines)


def _routes() -> str:
    """Collective. A line for each route, by which every rank sends to a neighbour."""
    lines = []
    with process_group(timeout=_MEETING_SECONDS) as setting:
        neighbours = {1: "to the next rank"}  # By how many ranks away they are.
        if setting.num_nodes > 1:
            with collective(None, "pydist doctor") as call:
                node_sizes = call.gather(setting.local_world_size, int)
            neighbours[max(node_sizes)] = "to the next node"

        for distance, neighbour in neighbours.items():
            # These three lead to a direct read, to the best other route, and to the backend's.
            speeds_by_route = _time_routes(distance, "auto", shared=True)
            speeds_by_route |= _time_routes(distance, "auto", shared=False)
            speeds_by_route |= _time_routes(distance, "p2p", shared=False)
            for route, speeds in speeds_by_route.items():
                lines.append(
                    f"{neighbour} by {route}: {len(speeds)} ranks, "
                    f"{min(speeds):.2f} GB/s at the slowest"
                )
    return "\n".join(lines)


def _time_routes(
    distance: int, transport: TransportOption, *, shared: bool
) -> dict[str, list[float]]:
    """Collective. Each rank sends a row to the rank `distance` further on, checked and timed.

    Returns, for each route that was taken, the GB/s of every rank that received by it.
    """
    setting = get_dist_setting()
    rank = setting.rank
    world_size = setting.world_size
    device = devices.get_current_device()
    row_numel = 1 << (22 if device.type == "cpu" else 26)

    model = ModelSpec.from_shapes({"w": (world_size, row_numel)}, dtype="int32")
    src = TorchLayout(model=model, dp=world_size, fsdp=True)
    dst = src.with_ranks([(sender + distance) % world_size for sender in range(world_size)])
    source = allocate(src, rank, device=device, shared=shared)
    torch.arange(rank, rank + row_numel, out=source["w"][0])
    target = allocate(dst, rank, device=device)

    plan = plan_reshard(src, dst)
    with Resharder(plan, transport=transport, timeout=_ROUTE_SECONDS) as resharder:
        report = resharder.run(source, target, verify=True)
        own_route = report.routes[(rank - distance) % world_size]
        seconds = statistics.median(resharder.run(source, target).seconds for _ in range(3))
    own_speed = row_numel * torch.int32.itemsize / seconds / 1e9

    speeds_by_route: dict[str, list[float]] = {}
    with collective(None, "pydist doctor") as call:
        for route, speed in call.gather((own_route, own_speed), tuple[str, float]):
            speeds_by_route.setdefault(route, []).append(speed)
    return speeds_by_route


def examine_servers(urls: Sequence[str], api_key: str | None) -> bool:
    """Print the report, and return whether all are ready. No server is paused or changed."""
    are_ready = True
    for url in listed_engines(urls):
        client = client_for(url, api_key, _SERVER_TIMEOUT)
        try:
            remarks = client.examine()
            status = client.send(Command(name="status"))
        except (PydistError, RankError) as error:
            print(f"{url}: {_PROBLEM}{error}")
            are_ready = False
            continue
        if status.state != "serving":
            are_ready = False
        if status.adapters:
            adapters = abbreviate(status.adapters)
            remarks.append(f"it serves the adapters {adapters}, so an update needs allow_adapters")
        for name, adapter in _trainers_adapters(client, status.adapters).items():
            are_ready &= adapter.state == "serving"
            remarks.append(f"{name} is {_condition(adapter)}, at version {adapter.version}")
        served_version = "none yet" if status.update is None else status.version
        profile = f"{status.profile.workers} workers in {status.profile.dtype}"
        headline = f"{url}: {_condition(status)}, with {profile}; version: {served_version}"
        print("; ".join([headline, *remarks]))
    return are_ready


def _trainers_adapters(client: EngineClient, names: Sequence[str]) -> dict[str, Status]:
    """The statuses of those of a server's adapters that trainers have sent."""
    statuses = {}
    for name in names:
        # A server refuses any command about an adapter that was loaded from a file.
        with suppress(PydistError, RankError):
            statuses[name] = client.send(Command(name="status", adapter=name))
    return {name: status for name, status in statuses.items() if status.epoch}


def _condition(status: Status) -> str:
    """Whether a server would answer a request now, or else what keeps it from that."""
    if status.state == "torn":
        return f"{_PROBLEM}torn by a failed update, and serves nothing until an update succeeds"
    if status.state != "serving":
        owner = status.owner.name if status.owner else "a trainer"
        return (
            f"{status.state} in an update by {owner}; requests wait, and it serves again by "
            "itself if that process has ended"
        )
    if status.activity.is_asleep:
        return "put to sleep by its user"
    if status.activity.is_paused_by_user:
        return "paused by its user"
    return "ready"
