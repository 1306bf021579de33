"""Gives each of a rank's links a transport and a lane. Collective, and done once for many runs."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from pydist.core.errors import PydistError
from pydist.core.geometry.partition import ceil_div
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.routing import (
    GLOO,
    Route,
    Station,
    TransportOption,
    backend_conflict,
    can_use_device_backend,
    routes_between,
)
from pydist.core.planning.schedule import (
    Demand,
    Pace,
    Streams,
    link_hashes,
    link_number,
    streams_of,
)
from pydist.shell.group.channel import Channel
from pydist.shell.group.devices import device_identity, get_current_device, get_device
from pydist.shell.group.groups import device_backend
from pydist.shell.group.identity import host_identity
from pydist.shell.transports.builtin import TRANSPORTS
from pydist.shell.transports.transport import Link, Links, Transport
from pydist.tensors.copying.memory import CPU, Memory
from pydist.tensors.running.program import Lanes, RunTensors


@dataclass(frozen=True, eq=False)
class Wiring:
    pace: Pace
    transports: Sequence[Transport]
    lanes: tuple[Lanes, Lanes]
    """Outbound, then inbound."""

    @property
    def nbytes(self) -> int:
        return sum(sum(lanes.memory.sizes_bytes) for lanes in self.lanes)

    def peers(self, *, shared: bool) -> tuple[int, ...]:
        chosen = (each for each in self.transports if each.route.is_shared == shared)
        return tuple(sorted(peer for each in chosen for peer in each.peers))

    def close(self) -> None:
        for transport in self.transports:
            transport.close()


def _station(channel: Channel, run: RunTensors, node: int) -> tuple[Station, torch.device]:
    devices, group = run.accelerators, channel.group
    backend = None if group is None else device_backend(group, (devices or [get_device(0)])[0])
    device = devices[0] if devices else CPU if backend is None else get_current_device()
    gpu = None if device.type == "cpu" else device_identity(device)
    host = f"{host_identity()} node {node}"
    return Station(host, gpu, bool(devices), device.type == "cuda", backend), device


def _check_links(channel: Channel, streams: tuple[Streams, Streams]) -> None:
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


def _links(streams: Sequence[Streams], pace: Pace, peers: set[int]) -> Links:
    def links(each: Streams) -> dict[int, Link]:
        rows = zip(each.peers, each.sizes_bytes, pace.quotas(each), strict=True)
        return {p: Link(quota, ceil_div(size, quota)) for p, size, quota in rows if p in peers}

    return Links(*map(links, streams))


def _open(channel: Channel, transports: Sequence[Transport]) -> tuple[dict[int, str], bool]:
    """Why the links to some peers failed at either end, and whether any rank's did."""
    offers, failures = dict[str, object](), dict[int, str]()
    for each in transports:
        try:
            offers[each.route.name] = each.offer()
        except (OSError, RuntimeError) as error:
            reason = f"rank {channel.rank} got no staging for {each.route.name}: {error}"
            failures |= dict.fromkeys(each.peers, reason)
    offered = channel.gather(offers, dict[str, object])
    for each in transports:
        for peer in each.peers - failures.keys():
            try:
                if each.route.name in (theirs := offered[peer]):
                    each.open(peer, theirs[each.route.name])
            except (OSError, RuntimeError, ValueError) as error:
                failures[peer] = f"rank {channel.rank} cannot open rank {peer}'s staging: {error}"
    reports = channel.gather(failures, dict[int, str])
    for rank, reported in enumerate(reports):
        if reason := reported.get(channel.rank, ""):
            failures.setdefault(rank, reason)
    return failures, any(reports)


def _lanes(streams: Streams, transports: Sequence[Transport], *, outbound: bool) -> Lanes:
    of_peer = {peer: each for each in transports for peer in each.peers}
    tensors = [(of_peer[p].outbound if outbound else of_peer[p].inbound)[p] for p in streams.peers]
    messages = [not of_peer[peer].route.is_shared for peer in streams.peers]
    # Taking a line back from the cache of a distant core costs twice a write to memory.
    return Lanes(streams, Memory(tensors, streamed=not all(messages)), messages)


def _first_routes(
    choices: Mapping[int, Sequence[Route]], failures: Mapping[int, str], option: str, rank: int
) -> dict[Route, set[int]]:
    """The peers of each route that is some link's best."""
    peers: dict[Route, set[int]] = {}
    for peer, routes in choices.items():
        if not routes:
            pair = f"ranks {min(rank, peer)} and {max(rank, peer)}"
            far = "which are on different hosts; use 'auto'"
            reason = f"since {failures[peer]}" if peer in failures else far
            raise PydistError(f"transport={option!r} cannot serve {pair}, {reason}")
        peers.setdefault(routes[0], set()).add(peer)
    return peers


def wire(
    channel: Channel,
    work: RankWork,
    run: RunTensors,
    option: TransportOption,
    staging_bytes: int,
    node: int,
) -> Wiring:
    """Try each link's best route. Where one fails, all start again with that link's next."""
    streams = streams_of(work, run.transform)
    _check_links(channel, streams)
    with channel.together() as ballot:
        station, device = _station(channel, run, node)
        ballot.vote("station", (channel.rank, station))
    stations = [station for _, station in ballot.values("station", tuple[int, Station])]
    has_backend = can_use_device_backend(stations)
    choices = {
        peer: routes_between(station, stations[peer], option, has_backend)
        for peer in sorted({*streams[0].peers, *streams[1].peers})
    }
    failures: dict[int, str] = {}
    conflict = station.on_gpu and backend_conflict(stations)
    while True:
        with channel.together() as ballot:
            peers = _first_routes(choices, failures, option, channel.rank)
            if reason := next(iter(failures.values()), GLOO in peers and conflict):
                warnings.warn(f"{reason}; some links take a slower route", RuntimeWarning, 4)
            best = max((route.best_slot_bytes or staging_bytes for route in peers), default=None)
            ballot.vote("demand", Demand.of(work.rank, streams, staging_bytes, best))
            ballot.vote("routes", tuple(route.name for route in peers))
        pace = Pace.of(ballot.values("demand", Demand))
        transports = [
            TRANSPORTS[route](channel, _links(streams, pace, its_peers), device)
            for route, its_peers in peers.items()
        ]
        with ExitStack() as cleanup:
            for transport in transports:
                cleanup.callback(transport.close)
            failures, retry = _open(channel, transports)
            if not retry:
                used = set().union(*ballot.values("routes", set[str]))
                with channel.midway():
                    for kind in (kind for route, kind in TRANSPORTS.items() if route.name in used):
                        kind.start(channel, device)
                cleanup.pop_all()
                outbound = _lanes(streams[0], transports, outbound=True)
                return Wiring(
                    pace, transports, (outbound, _lanes(streams[1], transports, outbound=False))
                )
        choices |= {peer: choices[peer][1:] for peer in failures}
