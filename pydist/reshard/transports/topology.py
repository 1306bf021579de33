"""Finds where every rank runs, which routes each link may take, and that its two ends agree."""

import os
from collections import Counter
from collections.abc import Sequence, Set
from typing import NamedTuple, NoReturn, TypeAlias

import torch

from pydist.copy.memory import CPU
from pydist.core.errors import PydistError
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.routing import (
    GLOO,
    Location,
    Proxies,
    Route,
    TransportOption,
    proxies_of,
    routes_between,
)
from pydist.core.planning.streams import (
    Streams,
    link_hashes,
    link_number,
    streams_of,
    without_peers,
)
from pydist.core.planning.transforms import Transform
from pydist.shell.collective import Collective
from pydist.shell.devices import device_identity, get_current_device, get_device
from pydist.shell.groups import borrowed_group, device_backend
from pydist.shell.identity import host_identity


class Topology(NamedTuple):
    """One rank's links, and all that decides how they can be served."""

    streams: tuple[Streams, Streams]
    """This rank's outbound streams, and its inbound ones."""
    device: torch.device
    """Where this rank's transports keep their staging."""
    locations: list[Location]
    """By rank."""
    proxies: Proxies
    choices: dict[int, tuple[Route, ...]]
    """The routes to each peer, with the best first."""

    def setbacks(self, rank: int) -> list[str]:
        """Why some of this rank's links between GPUs go through host memory."""
        refusals = self.proxies.refusals
        reasons = []
        for peer, routes in self.choices.items():
            is_between_gpus = self.locations[rank].on_gpu and self.locations[peer].gpu
            reason = refusals.get(rank) or refusals.get(peer)
            if routes[:1] == (GLOO,) and is_between_gpus and reason:
                reasons.append(reason)
        return reasons

    def only_by(self, route: Route) -> "Topology":
        """This topology with only the links whose best staged route is `route`."""
        choices = {}
        for peer, routes in self.choices.items():
            staged_routes = tuple(choice for choice in routes if choice.is_staged)
            if staged_routes[:1] == (route,):
                choices[peer] = staged_routes
        other_peers = self.choices.keys() - choices.keys()
        sent, received = self.streams
        streams = (without_peers(sent, other_peers), without_peers(received, other_peers))
        return self._replace(streams=streams, choices=choices)


def _own_location(
    call: Collective, accelerators: Sequence[torch.device], node: int, *, has_nccl: bool
) -> tuple[Location, torch.device]:
    """Where this rank runs, and the device for its staging."""
    backend = None
    if call.group is not None and has_nccl:
        backend = device_backend(call.group, accelerators[0] if accelerators else get_device(0))

    # A rank whose tensors are on the host may still reach a GPU's rank through its own GPU.
    if accelerators:
        device = accelerators[0]
    elif backend is None:
        device = CPU
    else:
        device = get_current_device()

    gpu = None if device.type == "cpu" else device_identity(device)
    host = f"{host_identity()} node {node}"
    on_gpu = bool(accelerators)
    has_ipc = device.type == "cuda"
    return Location(host, os.getpid(), gpu, on_gpu, has_ipc, backend), device


_LinkEnd: TypeAlias = tuple[tuple[int, int], str]
"""A link's sender and receiver, and a hash of the boxes that one of them has listed for it."""


def _link_ends(rank: int, streams: tuple[Streams, Streams]) -> tuple[list[_LinkEnd], int]:
    """This rank's ends of its links, and their balance.

    A sender adds a link's hash and its receiver subtracts it, so one number from each rank covers
    all the links.
    """
    sent = [((rank, peer), digest) for peer, digest in link_hashes(streams[0]).items()]
    received = [((peer, rank), digest) for peer, digest in link_hashes(streams[1]).items()]
    balance = sum(link_number(*end) for end in sent) - sum(link_number(*end) for end in received)
    return sent + received, balance


def _refuse_links(call: Collective, own_ends: list[_LinkEnd]) -> NoReturn:
    """Collective. Name a link whose two ends do not list the same boxes in the same order.

    Each end makes its list alone, and the two may have different builds of pydist.
    """
    ends_by_rank = call.gather(own_ends, list[_LinkEnd])
    counts = Counter(end for ends in ends_by_rank for end in ends)
    sender, receiver = min(pair for (pair, _), count in counts.items() if count == 1)
    raise PydistError(
        f"ranks {sender} and {receiver} disagree on what the first sends the second; "
        "install the same pydist on both sides"
    )


def _choose_proxies(
    call: Collective,
    streams: tuple[Streams, Streams],
    locations: list[Location],
    device: torch.device,
) -> Proxies:
    """Collective. Decide which rank on each GPU posts NCCL's messages."""
    host = locations[call.rank].host
    far_bytes = 0
    for direction in streams:
        sizes = direction.sizes_bytes.tolist()
        for link, nbytes in zip(direction.link.tolist(), sizes, strict=True):
            if locations[direction.peers[link]].host != host:
                far_bytes += nbytes

    has_gpus = any(location.gpu for location in locations)
    far_bytes_by_rank = call.gather(far_bytes, int) if has_gpus else [0] * call.size
    proxies = proxies_of(locations, far_bytes_by_rank)

    # A borrowed group has all the ranks as members, so it serves only if each has its own device.
    is_borrowed = call.group and borrowed_group(call.group, device)
    if is_borrowed and len(set(proxies.by_rank.values())) < call.size:
        return proxies._replace(by_rank={})
    return proxies


def topology_of(
    call: Collective,
    work: RankWork,
    transform: Transform,
    accelerators: Sequence[torch.device],
    node: int,
    option: TransportOption,
    avoided: Set[tuple[int, Route]],
    *,
    has_nccl: bool = True,
) -> Topology:
    """Collective. Find this rank's links and their routes.

    `accelerators` hold this rank's tensors. `avoided` has peers, each with a route to skip.
    Without `has_nccl`, none of this rank's links takes NCCL.
    """
    streams = streams_of(work, transform)
    with call.all_or_raise() as ballot:
        own_ends, balance = _link_ends(call.rank, streams)
        ballot.vote("balance", (call.rank, balance))
        own_location, device = _own_location(call, accelerators, node, has_nccl=has_nccl)
        ballot.vote("location", (call.rank, own_location))
    if sum(balance for _, balance in ballot.values("balance", tuple[int, int])) != 0:
        _refuse_links(call, own_ends)
    locations = [location for _, location in ballot.values("location", tuple[int, Location])]
    proxies = _choose_proxies(call, streams, locations, device)

    choices = {}
    for peer in sorted({*streams[0].peers, *streams[1].peers}):
        routes = routes_between(
            own_location,
            locations[peer],
            option,
            have_nccl=proxies.connect(call.rank, peer),
            is_encoded=bool(work.scaling),
        )
        choices[peer] = tuple(route for route in routes if (peer, route) not in avoided)
    return Topology(streams, device, locations, proxies, choices)
