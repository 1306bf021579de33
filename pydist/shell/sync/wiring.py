"""Gives each of a rank's links a transport and a lane. Collective, and done once for many runs."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from pydist.core.errors import PydistError
from pydist.core.geometry.partition import ceil_div
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.routing import (
    Route,
    Station,
    TransportOption,
    can_use_device_backend,
    routes_between,
)
from pydist.core.planning.schedule import Demand, Pace, Streams, streams_of
from pydist.shell.group.channel import Channel
from pydist.shell.group.devices import get_current_device, get_device, get_device_module
from pydist.shell.group.groups import CPU, backend_name
from pydist.shell.group.identity import host_identity
from pydist.shell.transports.builtin import TRANSPORTS
from pydist.shell.transports.transport import Link, Links, Transport
from pydist.tensors.copying.memory import Memory
from pydist.tensors.running.program import Lanes, RunTensors

_STEP = "Resharder.run"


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
    devices = run.accelerators
    has_backend = backend_name(channel.group, (devices or [get_device(0)])[0]) not in (None, "gloo")
    device, gpu = CPU, None
    if devices or has_backend:
        device = devices[0] if devices else get_current_device()
        describe = getattr(get_device_module(), "get_device_properties", lambda _: None)
        gpu = str(getattr(describe(device), "uuid", None) or f"{host_identity()} {device}")
    host = f"{host_identity()} node {node}"
    return Station(host, gpu, bool(devices), device.type == "cuda", has_backend), device


def _links(streams: Sequence[Streams], pace: Pace, peers: set[int]) -> Links:
    def links(each: Streams) -> dict[int, Link]:
        rows = zip(each.peers, each.sizes_bytes, pace.quotas(each), strict=True)
        return {p: Link(quota, ceil_div(size, quota)) for p, size, quota in rows if p in peers}

    return Links(*map(links, streams))


def _open(channel: Channel, transports: Sequence[Transport]) -> tuple[dict[int, str], bool]:
    """Why the links to some peers failed at either end, and whether any rank's did."""
    offers, failures = dict[str, Hashable](), dict[int, str]()
    for each in transports:
        try:
            offers[each.route.name] = each.offer()
        except (OSError, RuntimeError) as error:
            reason = f"rank {channel.rank} got no staging for {each.route.name}: {error}"
            failures |= dict.fromkeys(each.peers, reason)
    offered = channel.gather(_STEP, tuple(offers.items()))
    for each in transports:
        for peer in each.peers - failures.keys():
            try:
                if each.route.name in (theirs := dict(offered[peer])):
                    each.open(peer, theirs[each.route.name])
            except (OSError, RuntimeError) as error:
                failures[peer] = f"rank {channel.rank} cannot open rank {peer}'s staging: {error}"
    reports = channel.gather(_STEP, tuple(failures.items()))
    for rank, reported in enumerate(reports):
        if reason := dict(reported).get(channel.rank, ""):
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
    with channel.together(_STEP) as ballot:
        station, device = _station(channel, run, node)
        ballot.vote("station", (channel.rank, station))
    stations: list[Station] = [station for _, station in ballot.tally("station")]
    device_backend = can_use_device_backend(stations)
    choices = {
        peer: routes_between(station, stations[peer], option, device_backend)
        for peer in sorted({*streams[0].peers, *streams[1].peers})
    }
    failures: dict[int, str] = {}
    while True:
        with channel.together(_STEP) as ballot:
            peers = _first_routes(choices, failures, option, channel.rank)
            best = max((route.best_slot_bytes or staging_bytes for route in peers), default=None)
            ballot.vote("demand", Demand.of(work.rank, streams, staging_bytes, best))
            ballot.vote("routes", tuple(route.name for route in peers))
        pace = Pace.of(ballot.tally("demand"))
        transports = [
            TRANSPORTS[route](channel, _links(streams, pace, its_peers), device)
            for route, its_peers in peers.items()
        ]
        with ExitStack() as cleanup:
            for transport in transports:
                cleanup.callback(transport.close)
            failures, retry = _open(channel, transports)
            if not retry:
                for route, kind in TRANSPORTS.items():
                    if any(route.name in names for names in ballot.tally("routes")):
                        kind.start(channel, device)
                cleanup.pop_all()
                outbound = _lanes(streams[0], transports, outbound=True)
                return Wiring(
                    pace, transports, (outbound, _lanes(streams[1], transports, outbound=False))
                )
        choices |= {peer: choices[peer][1:] for peer in failures}
