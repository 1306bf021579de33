"""Which routes can serve a pair of ranks. Both ends decide alike from the same facts.

A route is what planning knows of a transport. The transport is the code that moves bytes by it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

TransportOption: TypeAlias = Literal["auto", "p2p", "shared"]


class Route(NamedTuple):
    """A way in which bytes can travel between two ranks."""

    name: str
    is_shared: bool
    """Whether both ends see the same memory, so that no message is sent."""
    best_slot_bytes: int | None
    """The size beyond which a slot in host memory gains nothing. None: a GPU takes all it may."""
    is_staged: bool = True
    """Whether it uses staging. If not, the receiver reads the sender's own tensors, and each
    direction of a link is routed by itself.
    """


PULL = Route("direct pull", is_shared=True, best_slot_bytes=None, is_staged=False)
SHARED_MEMORY = Route("shared memory", is_shared=True, best_slot_bytes=4 << 20)
CUDA_IPC = Route("CUDA IPC", is_shared=True, best_slot_bytes=None)
GLOO = Route("gloo", is_shared=False, best_slot_bytes=32 << 20)
NCCL = Route("NCCL", is_shared=False, best_slot_bytes=None)

NCCL_HOST = "NCCL's host"
"""The entry of a location's `device_backend` that says which ranks NCCL takes to share a host."""
_SETTINGS_OF_A_HOST = frozenset(["NCCL_CUMEM_ENABLE", "NCCL_P2P_DISABLE"])
"""These decide how GPUs of one host map each other's buffers, so hosts may differ in them."""


class Location(NamedTuple):
    """Where a rank runs."""

    host: str
    """A label that is equal for ranks that can open one another's memory."""
    process: int
    gpu: str | None
    """The identity of the accelerator that it would use, if it has one."""
    on_gpu: bool
    """Whether its tensors are there."""
    has_ipc: bool
    """Whether it can share GPU memory with another process."""
    device_backend: dict[str, str] | None
    """The settings that both ends of a link between devices must share, if it can have one."""


def share_gpu_memory(a: Location, b: Location) -> bool:
    """Whether two ranks may be able to map each other's GPU memory, on one GPU or across two."""
    return a.host == b.host and all(end.on_gpu and end.has_ipc for end in (a, b))


class Proxies(NamedTuple):
    """Which ranks may use NCCL, and through whom.

    NCCL takes only one rank for each GPU, and those must all be set up alike. That rank is the
    GPU's *proxy*, and posts the messages of the other ranks there.
    """

    by_rank: Mapping[int, int]
    """For each rank that may use NCCL, its proxy: itself, or another rank on its GPU."""
    refusals: Mapping[int, str]
    """Why each other rank that has a GPU may not."""

    def connect(self, a: int, b: int) -> bool:
        """Whether NCCL can carry messages between two ranks, which needs two different proxies."""
        return a in self.by_rank and b in self.by_rank and self.by_rank[a] != self.by_rank[b]


def _conflicts(locations: Sequence[Location], proxies: Proxies) -> dict[int, str]:
    """Why each proxy that is set up unlike the first proxy, or its host's first, cannot join."""
    ranks = sorted(set(proxies.by_rank.values()))
    conflicts: dict[int, str] = {}
    first_of_host: dict[str | None, int] = {}
    settings = {rank: locations[rank].device_backend or {} for rank in ranks}
    for rank in ranks:
        host = settings[rank].get(NCCL_HOST)
        names = {*settings[ranks[0]], *settings[rank]} - {NCCL_HOST}
        for name in sorted(names):
            first = first_of_host.get(host, rank) if name in _SETTINGS_OF_A_HOST else ranks[0]
            wanted = settings[first].get(name)
            found = settings[rank].get(name)
            if wanted != found:
                conflicts[rank] = (
                    f"{name} is {wanted!r} on rank {first} and {found!r} on rank {rank}"
                )
                break
        if rank not in conflicts:
            first_of_host.setdefault(host, rank)
    return conflicts


def _assign_proxies(locations: Sequence[Location], order: Iterable[int]) -> Proxies:
    """Make the first rank in `order` on each GPU its proxy, whatever its settings."""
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
    """Choose each GPU's proxy. `far_bytes` has what each rank exchanges with other hosts.

    The proxy is the rank on the GPU that exchanges the most. If those ranks differ in their
    settings, it is the lowest rank instead, so that one job has all the proxies. A proxy that still
    differs does without NCCL, as do the ranks on its GPU, and the others keep it.
    """
    ranks = range(len(locations))
    busiest = _assign_proxies(locations, sorted(ranks, key=lambda rank: -far_bytes[rank]))
    if not _conflicts(locations, busiest):
        return busiest
    lowest = _assign_proxies(locations, ranks)
    conflicts = _conflicts(locations, lowest)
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
    """The routes that can serve two ranks, the best first.

    There is none where "shared" is asked of ranks on different hosts. Values that are encoded in
    fewer bytes are pulled only within one memory.
    """
    is_one_memory = a.on_gpu == b.on_gpu and (a.gpu == b.gpu or not a.on_gpu)
    is_possible = {
        PULL: a.host == b.host and (is_one_memory or not is_encoded),
        CUDA_IPC: share_gpu_memory(a, b),
        NCCL: have_nccl and (a.on_gpu or b.on_gpu),
        SHARED_MEMORY: a.host == b.host,
        GLOO: True,
    }
    allowed_sharing = {"auto": (True, False), "shared": (True,), "p2p": (False,)}[option]
    possible = [route for route in is_possible if is_possible[route]]
    return tuple(route for route in possible if route.is_shared in allowed_sharing)
