"""Where every rank is, each link's routes, and whether its two ends agree. Collective."""

import os
from collections import Counter
from collections.abc import Sequence, Set
from typing import NamedTuple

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
from pydist.core.planning.streams import Streams, link_hashes, link_number, streams_of, without
from pydist.core.planning.transforms import Transform
from pydist.shell.channel import Collective
from pydist.shell.devices import device_identity, get_current_device, get_device
from pydist.shell.groups import borrowed_group, device_backend
from pydist.shell.identity import host_identity


class Topology(NamedTuple):
    streams: tuple[Streams, Streams]
    """This rank's: outbound, then inbound."""
    device: torch.device
    locations: list[Location]
    proxies: Proxies
    choices: dict[int, tuple[Route, ...]]
    """Each peer's routes, with the best first."""

    def setbacks(self, rank: int) -> list[str]:
        """Why some of this rank's links between GPUs go through host memory."""
        refusals = (
            self.proxies.refusals.get(rank) or self.proxies.refusals.get(peer)
            for peer, routes in self.choices.items()
            if routes[:1] == (GLOO,) and self.locations[rank].on_gpu and self.locations[peer].gpu
        )
        return list(filter(None, refusals))

    def only_by(self, route: Route) -> "Topology":
        """With only the links that try `route` first, unless they are pulled."""
        choices = {}
        for peer, routes in self.choices.items():
            with_lanes = tuple(each for each in routes if each.has_lanes)
            if with_lanes[:1] == (route,):
                choices[peer] = with_lanes
        other_peers = self.choices.keys() - choices.keys()
        sent, received = self.streams
        streams = without(sent, other_peers), without(received, other_peers)
        return self._replace(streams=streams, choices=choices)


def _location(
    channel: Collective, devices: Sequence[torch.device], node: int
) -> tuple[Location, torch.device]:
    group = channel.group
    backend = None if group is None else device_backend(group, (devices or [get_device(0)])[0])
    device = devices[0] if devices else CPU if backend is None else get_current_device()
    gpu = None if device.type == "cpu" else device_identity(device)
    host = f"{host_identity()} node {node}"
    return Location(host, os.getpid(), gpu, bool(devices), device.type == "cuda", backend), device


def _check_links(channel: Collective, streams: tuple[Streams, Streams]) -> None:
    """The two ends of a link list its boxes alone, and may have different builds of pydist."""
    sent, received = (link_hashes(each) for each in streams)
    ends = [((channel.rank, peer), digest, 1) for peer, digest in sent.items()]
    ends += [((peer, channel.rank), digest, -1) for peer, digest in received.items()]
    # Every link's two hashes cancel, so one number from each rank covers all of them.
    balance = sum(sign * link_number(pair, digest) for pair, digest, sign in ends)
    if sum(channel.gather(balance, int)):
        kind = list[tuple[tuple[int, int], str]]
        listed = channel.gather([end[:2] for end in ends], kind)
        odd = Counter(end for each in listed for end in each)
        sender, receiver = min(pair for (pair, _), count in odd.items() if count == 1)
        raise PydistError(
            f"ranks {sender} and {receiver} disagree on what the first sends the second; "
            "install the same pydist on both sides"
        )


def topology_of(
    channel: Collective,
    work: RankWork,
    transform: Transform,
    accelerators: Sequence[torch.device],
    node: int,
    option: TransportOption,
    avoided: Set[tuple[int, Route]],
) -> Topology:
    """`accelerators` hold this rank's tensors. `avoided` has peers, each with a route to skip."""
    streams = streams_of(work, transform)
    _check_links(channel, streams)
    with channel.all_or_raise() as ballot:
        location, device = _location(channel, accelerators, node)
        ballot.vote("location", (channel.rank, location))
    locations = [location for _, location in ballot.values("location", tuple[int, Location])]
    far_bytes = sum(
        size
        for each in streams
        for link, size in zip(each.link.tolist(), each.sizes_bytes.tolist(), strict=True)
        if locations[each.peers[link]].host != location.host
    )
    has_gpus = any(each.gpu for each in locations)
    proxies = proxies_of(
        locations, channel.gather(far_bytes, int) if has_gpus else [0] * channel.size
    )
    chosen = set(proxies.by_rank.values())
    if channel.group and borrowed_group(channel.group, device) and len(chosen) < channel.size:
        proxies = proxies._replace(by_rank={})
    choices = {}
    for peer in sorted({*streams[0].peers, *streams[1].peers}):
        facts = {
            "have_nccl": proxies.connect(channel.rank, peer),
            "is_encoded": bool(work.scaling),
        }
        routes = routes_between(location, locations[peer], option, **facts)
        choices[peer] = tuple(route for route in routes if (peer, route) not in avoided)
    return Topology(streams, device, locations, proxies, choices)
