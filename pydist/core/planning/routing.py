"""Which routes can serve a pair of ranks. Both ends decide alike from the same facts.

A route is what planning knows of a transport. Each has one file in `shell/transports/`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

TransportOption: TypeAlias = Literal["auto", "p2p", "shared"]


class Route(NamedTuple):
    name: str
    is_shared: bool
    """Whether both ends see the same memory, so that no message is sent."""
    best_slot_bytes: int | None
    """Lanes in host memory gain nothing from being larger. A GPU takes all that it may."""
    has_lanes: bool = True
    """Without any, the receiver reads the sender's own tensors, and each direction stands apart."""


PULL = Route("direct pull", True, None, has_lanes=False)
SHARED_MEMORY = Route("shared memory", True, 4 << 20)
CUDA_IPC = Route("CUDA IPC", True, None)
GLOO = Route("gloo", False, 32 << 20)
NCCL = Route("NCCL", False, None)

NCCL_HOST = "NCCL's host"
"""The entry of a location's `device_backend` that says which ranks NCCL takes to share a host."""
_SETTINGS_OF_A_HOST = frozenset(["NCCL_CUMEM_ENABLE", "NCCL_P2P_DISABLE"])
"""These decide how GPUs of one host map each other's buffers, so hosts may differ in them."""


class Location(NamedTuple):
    """Where a rank runs."""

    host: str
    """Equal for ranks that can open one another's memory."""
    process: int
    gpu: str | None
    """The identity of the accelerator that it would use, if it has one."""
    on_gpu: bool
    """Whether its tensors are there."""
    has_ipc: bool
    device_backend: dict[str, str] | None
    """The settings that both ends of a link between devices must share, if it can have one."""


def share_gpu_memory(a: Location, b: Location) -> bool:
    """Whether each may be able to map the other's, on one GPU or across two."""
    return a.host == b.host and all(end.on_gpu and end.has_ipc for end in (a, b))


class Proxies(NamedTuple):
    """Who may use NCCL. It takes one rank for each GPU, and they must all be set up alike."""

    by_rank: Mapping[int, int]
    """For each rank that may, the proxy that posts its messages: itself, or another on its GPU."""
    refusals: Mapping[int, str]
    """Why each other rank that has a GPU may not."""

    def connect(self, a: int, b: int) -> bool:
        return a in self.by_rank and b in self.by_rank and self.by_rank[a] != self.by_rank[b]


def _conflicts(locations: Sequence[Location], ranks: Sequence[int]) -> dict[int, str]:
    """Why each rank that is set up unlike the first of `ranks`, or of its host, cannot join."""
    conflicts: dict[int, str] = {}
    first_of_host: dict[str | None, int] = {}
    settings = {rank: locations[rank].device_backend or {} for rank in ranks}
    for rank in ranks:
        host = settings[rank].get(NCCL_HOST)
        names = {*settings[ranks[0]], *settings[rank]} - {NCCL_HOST}
        for name in sorted(names):
            first = first_of_host.get(host, rank) if name in _SETTINGS_OF_A_HOST else ranks[0]
            wanted, found = settings[first].get(name), settings[rank].get(name)
            if wanted != found:
                conflicts[rank] = (
                    f"{name} is {wanted!r} on rank {first} and {found!r} on rank {rank}"
                )
                break
        else:
            first_of_host.setdefault(host, rank)
    return conflicts


def _proxies(locations: Sequence[Location], order: Iterable[int]) -> Proxies:
    """The first rank in `order` on each GPU is its proxy, whatever its settings."""
    proxy_of_gpu: dict[str, int] = {}
    by_rank: dict[int, int] = {}
    refusals: dict[int, str] = {}
    for rank in order:
        location = locations[rank]
        if location.gpu is None:
            continue
        if location.device_backend is None:
            refusals[rank] = f"rank {rank} has no NCCL, or was told to use gloo"
            continue
        proxy = proxy_of_gpu.setdefault(location.gpu, rank)
        if proxy == rank or share_gpu_memory(locations[proxy], location):
            by_rank[rank] = proxy
        else:
            refusals[rank] = (
                f"ranks {proxy} and {rank} share a GPU but not its memory, and NCCL takes only one"
            )
    return Proxies(by_rank, refusals if by_rank else {})


def proxies_of(locations: Sequence[Location], far_bytes: Sequence[int]) -> Proxies:
    """A GPU's proxy is the rank that exchanges the most with other hosts.

    If those differ in their settings it is the lowest rank, so that one job has them all. A proxy
    that still differs does without NCCL, as do the ranks on its GPU, and the others keep it.
    """
    ranks = range(len(locations))
    busiest = _proxies(locations, sorted(ranks, key=lambda rank: -far_bytes[rank]))
    if not _conflicts(locations, sorted(set(busiest.by_rank.values()))):
        return busiest
    lowest = _proxies(locations, ranks)
    conflicts = _conflicts(locations, sorted(set(lowest.by_rank.values())))
    by_rank: dict[int, int] = {}
    refusals = dict(lowest.refusals)
    for rank, proxy in lowest.by_rank.items():
        if proxy in conflicts:
            refusals[rank] = conflicts[proxy]
        else:
            by_rank[rank] = proxy
    return Proxies(by_rank, refusals)


def routes_between(
    a: Location, b: Location, option: TransportOption, *, have_nccl: bool, is_encoded: bool
) -> tuple[Route, ...]:
    """The best first. There is none where "shared" is asked of ranks on different hosts.

    Values that are encoded in fewer bytes are pulled only within one memory.
    """
    is_one_memory = a.on_gpu == b.on_gpu and (a.gpu == b.gpu or not a.on_gpu)
    is_possible = {
        PULL: a.host == b.host and (is_one_memory or not is_encoded),
        CUDA_IPC: share_gpu_memory(a, b),
        NCCL: have_nccl and (a.on_gpu or b.on_gpu),
        SHARED_MEMORY: a.host == b.host,
        GLOO: True,
    }
    wanted = {"auto": (True, False), "shared": (True,), "p2p": (False,)}[option]
    return tuple(route for route in is_possible if is_possible[route] and route.is_shared in wanted)
