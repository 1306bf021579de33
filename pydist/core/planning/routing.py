"""Which transport serves a pair of ranks. Both ends decide alike from the same facts."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from pydist.core.errors import PydistError

Transport: TypeAlias = Literal["auto", "p2p", "shared"]
Route: TypeAlias = Literal["shared memory", "cuda ipc", "host p2p", "device p2p"]
SHARED_ROUTES = ("shared memory", "cuda ipc")


class Station(NamedTuple):
    """Where a rank runs."""

    host: str
    """Equal for ranks that can open one another's memory."""
    gpu: str | None
    """The identity of the accelerator that it would use, if it has one."""
    on_gpu: bool
    """Whether its tensors are there."""
    has_ipc: bool
    has_device_backend: bool


def can_use_device_backend(stations: Sequence[Station]) -> bool:
    """NCCL needs every rank of the group, and refuses two ranks on one GPU."""
    gpus = {station.gpu for station in stations if station.has_device_backend and station.gpu}
    return len(gpus) == len(stations)


def p2p_route(a: Station, b: Station, device_backend: bool) -> Route:
    return "device p2p" if device_backend and (a.on_gpu or b.on_gpu) else "host p2p"


def choose_route(
    transport: Transport, stations: Sequence[Station], pair: tuple[int, int], device_backend: bool
) -> Route:
    a, b = (stations[rank] for rank in pair)
    p2p = p2p_route(a, b, device_backend)
    if transport == "shared" and a.host != b.host:
        raise PydistError(
            f"transport='shared' cannot serve ranks {min(pair)} and {max(pair)}, "
            "which are on different hosts; use 'auto'"
        )
    if transport == "p2p" or a.host != b.host:
        return p2p
    if a.gpu == b.gpu and all(end.on_gpu and end.has_ipc for end in (a, b)):
        return "cuda ipc"
    # Between two GPUs of a host, NCCL's own path beats a detour through host memory.
    return p2p if transport == "auto" and p2p == "device p2p" else "shared memory"
