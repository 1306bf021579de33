"""Gives each of a rank's links a transport and a staging buffer, once for many runs.

All ranks try their links' best routes together. The size of a buffer depends on the number of
rounds, and that on everyone's routes. So if any link fails to open, all ranks start again, and that
link takes its next route.
"""

from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from pydist.copy.memory import Memory
from pydist.core.errors import PydistError
from pydist.core.geometry.views import indices_by_key
from pydist.core.planning.routing import Route
from pydist.core.planning.schedule import (
    RankStreams,
    RoutedStreams,
    Schedule,
    StagingDemand,
    Timetable,
    common_fit,
    first_fit,
)
from pydist.core.planning.streams import Streams
from pydist.reshard.executor.program import StagingBuffers
from pydist.reshard.transports.builtin import staged_transports
from pydist.reshard.transports.topology import Topology
from pydist.reshard.transports.transport import StagedLink, StagedLinks, StagedTransport
from pydist.shell.collective import Collective


@dataclass(frozen=True, eq=False)
class Wiring:
    """A rank's open transports, with their staging buffers."""

    transports: Sequence[StagedTransport]
    staging: tuple[StagingBuffers, StagingBuffers]
    """Outbound, then inbound."""
    setbacks: Sequence[str]
    """Why some links do not take their best route."""
    on_last_route: Set[int]
    """The peers for which no slower route is left."""

    @property
    def nbytes(self) -> int:
        return sum(sum(buffers.memory.sizes_bytes) for buffers in self.staging)

    @property
    def signature(self) -> object:
        """Equal for wirings of the same streams that can use the same program."""
        routes: dict[int, Route] = {}
        for transport in self.transports:
            routes |= dict.fromkeys(transport.peers, transport.route)
        directions = [
            (buffers.table.schedule, buffers.always_staged, buffers.memory.signature)
            for buffers in self.staging
        ]
        return routes, directions

    def takes(self, route: Route) -> bool:
        return any(transport.route == route for transport in self.transports)

    def close(self) -> None:
        for transport in self.transports:
            transport.close()


class _WiringAttempt(NamedTuple):
    """What the ranks have agreed to try."""

    peers_by_route: dict[Route, set[int]]
    """This rank's. A route has no peers if this rank takes it only as another's helper."""
    routes_in_use: set[str]
    """The names of the routes that any rank takes."""
    tables: tuple[Timetable, Timetable]
    """Outbound, then inbound."""


def wire(call: Collective, topology: Topology, option: str, staging_bytes: int) -> Wiring:
    """Collective. Open each link by the best of its routes that works."""
    kinds = staged_transports()
    choices = dict(topology.choices)
    setbacks = topology.setbacks(call.rank)
    failures: dict[int, str] = {}
    while True:
        attempt = _agree_on_attempt(call, topology, choices, failures, option, staging_bytes)
        transports = [
            kinds[route].make(call, _links_to(peers, attempt.tables), topology)
            for route, peers in attempt.peers_by_route.items()
        ]
        with ExitStack() as cleanup:
            for transport in transports:
                cleanup.callback(transport.close)
            with call.abort_on_error():
                for route, kind in kinds.items():
                    if route.name in attempt.routes_in_use:
                        kind.start(call, topology.device)
                failures, has_any_failed = _open(call, transports)
            if not has_any_failed:
                cleanup.pop_all()
                outbound = _staging_of(transports, attempt.tables[0], is_outbound=True)
                inbound = _staging_of(transports, attempt.tables[1], is_outbound=False)
                on_last_route = {peer for peer, routes in choices.items() if len(routes) == 1}
                return Wiring(transports, (outbound, inbound), setbacks, on_last_route)

        for peer, reason in failures.items():
            setbacks.append(reason)
            choices[peer] = choices[peer][1:]


def _agree_on_attempt(
    call: Collective,
    topology: Topology,
    choices: Mapping[int, Sequence[Route]],
    failures: Mapping[int, str],
    option: str,
    staging_bytes: int,
) -> _WiringAttempt:
    """Collective. Take each link's first remaining route, and agree on the rounds."""
    rank = call.rank
    kinds = staged_transports()

    def routed(streams: Streams) -> RoutedStreams:
        return RoutedStreams(rank, streams, [choices[peer][0] for peer in streams.peers])

    with call.all_or_raise() as ballot:
        peers_by_route = _first_routes(choices, failures, option, rank)
        sent, received = map(routed, topology.streams)
        demand = StagingDemand.of((sent, received), staging_bytes)
        helpers = []
        for route in peers_by_route:
            helper = kinds[route].helper(rank, topology)
            if helper is not None:
                helpers.append((route.name, helper))
        ballot.vote("demand", demand)
        ballot.vote("routes", tuple(route.name for route in peers_by_route))
        ballot.vote("helpers", helpers)

    all_helpers = set().union(*ballot.values("helpers", set[tuple[str, int]]))
    for route in kinds:
        if (route.name, rank) in all_helpers:
            peers_by_route.setdefault(route, set())

    all_demands = ballot.values("demand", StagingDemand)
    schedule = _agree_on_schedule(call, (sent, received), demand, all_demands)
    tables = (Timetable(sent, schedule), Timetable(received, schedule))
    return _WiringAttempt(peers_by_route, set().union(*ballot.values("routes", set[str])), tables)


def _first_routes(
    choices: Mapping[int, Sequence[Route]], failures: Mapping[int, str], option: str, rank: int
) -> dict[Route, set[int]]:
    """Group the peers by their best route. `failures` says why a peer's last route failed."""
    peers_by_route: dict[Route, set[int]] = {}
    for peer, routes in choices.items():
        if not routes:
            pair = f"ranks {min(rank, peer)} and {max(rank, peer)}"
            if peer in failures:
                reason = f"since {failures[peer]}"
            else:
                reason = "which are on different hosts; use 'auto'"
            raise PydistError(f"transport={option!r} cannot serve {pair}, {reason}")
        peers_by_route.setdefault(routes[0], set()).add(peer)
    return peers_by_route


def _agree_on_schedule(
    call: Collective,
    streams: RankStreams,
    demand: StagingDemand,
    all_demands: list[StagingDemand],
) -> Schedule:
    """Collective. The best schedule at which every rank's buffers fit its staging."""
    schedules = Schedule.choices(all_demands)
    if len(schedules) == 1:
        return schedules[0]

    def first_fits(least: int) -> list[int]:
        with call.all_or_raise() as ballot:
            ballot.vote("fit", first_fit(streams, demand, schedules, least))
        return ballot.values("fit", int)

    return schedules[common_fit(first_fits)]


def _links_to(peers: set[int], tables: tuple[Timetable, Timetable]) -> StagedLinks:
    """What a transport must know of its links to some peers."""
    directions = []
    for table in tables:
        slot_bytes = table.slots_bytes[table.buffer_of_link].tolist()
        links = {}
        for link, parts in indices_by_key(table.link):
            peer = table.routed.streams.peers[link]
            if peer in peers:
                links[peer] = StagedLink(slot_bytes[link], set(table.round[parts].tolist()))
        directions.append(links)
    return StagedLinks(*directions)


def _open(call: Collective, transports: Sequence[StagedTransport]) -> tuple[dict[int, str], bool]:
    """Collective. Have each transport offer, join and open.

    Returns why the links to some peers failed, at either end, and whether any rank's link failed.
    """
    failures: dict[int, str] = {}
    own_offers: dict[str, object] = {}
    for transport in transports:
        name = transport.route.name
        try:
            own_offers[name] = transport.offer()
        except (OSError, RuntimeError) as error:
            reason = f"rank {call.rank} cannot set up {name}: {error}"
            failures |= dict.fromkeys(transport.peers, reason)

    all_offers = call.gather(own_offers, dict[str, object])
    for transport in transports:
        name = transport.route.name
        if name not in own_offers:
            continue
        offers = {rank: made[name] for rank, made in enumerate(all_offers) if name in made}
        try:
            transport.join(offers)
        except OSError as error:
            reason = f"{name} failed on rank {call.rank}: {error}"
            failures |= dict.fromkeys(transport.peers, reason)
        for peer in (transport.peers & offers.keys()) - failures.keys():
            try:
                transport.open(peer, offers[peer])
            except (OSError, RuntimeError, ValueError) as error:
                failures[peer] = f"rank {call.rank} cannot open rank {peer}'s staging: {error}"

    all_failures = call.gather(failures, dict[int, str])
    for peer, peer_failures in enumerate(all_failures):
        if peer_failures.get(call.rank):
            failures.setdefault(peer, peer_failures[call.rank])
    return failures, any(all_failures)


def _staging_of(
    transports: Sequence[StagedTransport], table: Timetable, *, is_outbound: bool
) -> StagingBuffers:
    """Collect one direction's buffers from the transports, in the timetable's order."""
    buffer_of_peer = {}
    always_staged: set[int] = set()
    for transport in transports:
        buffer_of_peer.update(transport.outbound if is_outbound else transport.inbound)
        if transport.stages_all:
            always_staged |= transport.peers
    # Links that share a buffer have the same number, and any of their peers leads to it.
    peer_of_buffer = dict(
        zip(table.buffer_of_link.tolist(), table.routed.streams.peers, strict=True)
    )
    buffers = [buffer_of_peer[peer] for peer in peer_of_buffer.values()]

    # Writes to a shared buffer bypass the cache: taking a line back from the cache of a distant
    # core costs twice a write to memory.
    is_shared = any(route.is_shared for route in table.routed.routes)
    return StagingBuffers(table, Memory(buffers, streamed=is_shared), always_staged)
