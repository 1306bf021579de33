"""Which routes can serve a pair of ranks. Both ends decide alike from the same facts.

A route is what planning knows of a transport. Each has one file in `shell/transports/`.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

TransportOption: TypeAlias = Literal["auto", "p2p", "shared"]


class Route(NamedTuple):
    name: str
    is_shared: bool
    """Whether both ends see the same lane, so that no message is sent."""
    best_slot_bytes: int | None
    """Lanes in host memory gain nothing from being larger. A GPU takes all that it may."""


SHARED_MEMORY = Route("shared memory", True, 4 << 20)
CUDA_IPC = Route("CUDA IPC", True, None)
GLOO = Route("gloo", False, 32 << 20)
NCCL = Route("NCCL", False, None)


class Station(NamedTuple):
    """Where a rank runs."""

    host: str
    """Equal for ranks that can open one another's memory."""
    gpu: str | None
    """The identity of the accelerator that it would use, if it has one."""
    on_gpu: bool
    """Whether its tensors are there."""
    has_ipc: bool
    device_backend: dict[str, str] | None
    """The settings that both ends of a link between devices must share, if it can have one."""


def backend_conflict(stations: Sequence[Station]) -> str | None:
    """What keeps ranks that all have GPUs from NCCL, and that a user could mend."""
    if not all(station.gpu for station in stations):
        return None
    first = stations[0].device_backend
    for rank, settings in enumerate(station.device_backend for station in stations):
        if (settings is None) != (first is None):
            return f"rank {rank if settings is None else 0} has no NCCL, or was told to use gloo"
        for name in sorted({*(first or ()), *(settings or ())}):
            if (a := (first or {}).get(name)) != (b := (settings or {}).get(name)):
                return f"{name} is {a!r} on rank 0 and {b!r} on rank {rank}"
    return None


def can_use_device_backend(stations: Sequence[Station]) -> bool:
    """NCCL needs every rank of the group, set up alike, and refuses two ranks on one GPU."""
    gpus = {s.gpu for s in stations if s.device_backend is not None and s.gpu}
    return len(gpus) == len(stations) and not backend_conflict(stations)


def routes_between(
    a: Station, b: Station, option: TransportOption, device_backend: bool
) -> tuple[Route, ...]:
    """The best first. There is none where "shared" is asked of ranks on different hosts."""
    messages = NCCL if device_backend and (a.on_gpu or b.on_gpu) else GLOO
    one_gpu = a.gpu == b.gpu and all(end.on_gpu and end.has_ipc for end in (a, b))
    shared = () if a.host != b.host else (CUDA_IPC if one_gpu else SHARED_MEMORY,)
    if option == "shared":
        return shared
    # Between two GPUs of a host, NCCL's own path beats a detour through host memory.
    return (messages,) if option == "p2p" or messages is NCCL else (*shared, messages)
