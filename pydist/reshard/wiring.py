"""Gives each of a rank's links a transport and a lane. Collective, and done once for many runs."""

from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass

from pydist.copy.memory import Memory
from pydist.core.errors import PydistError
from pydist.core.geometry.views import groups
from pydist.core.planning.pace import Both, Demand, Pace, Routed, Timetable, common_fit, first_fit
from pydist.core.planning.routing import (
    Route,
)
from pydist.reshard.executor.program import Lanes
from pydist.reshard.transports.builtin import TRANSPORTS
from pydist.reshard.transports.topology import Topology
from pydist.reshard.transports.transport import Link, Links, Transport
from pydist.shell.channel import Collective


@dataclass(frozen=True, eq=False)
class Wiring:
    transports: Sequence[Transport]
    lanes: tuple[Lanes, Lanes]
    """Outbound, then inbound."""
    setbacks: Sequence[str]
    """Why some links do not take their best route."""
    stuck: Set[int]
    """The peers whose route is their last."""

    @property
    def nbytes(self) -> int:
        return sum(sum(lanes.memory.sizes_bytes) for lanes in self.lanes)

    @property
    def signature(self) -> object:
        """All that a program depends on, among wirings of the same streams."""
        routes = {peer: each.route for each in self.transports for peer in each.peers}
        return routes, [(x.table.pace, x.staged, x.memory.signature) for x in self.lanes]

    def close(self) -> None:
        for transport in self.transports:
            transport.close()


def _links(tables: Sequence[Timetable], peers: set[int]) -> Links:
    def links(table: Timetable) -> dict[int, Link]:
        slots, its_peers = table.slots_bytes[table.lanes].tolist(), table.routed.streams.peers
        return {
            its_peers[link]: Link(slots[link], set(table.round[parts].tolist()))
            for link, parts in groups(table.link)
            if its_peers[link] in peers
        }

    return Links(*map(links, tables))


def _agree_on_pace(channel: Collective, both: Both, demand: Demand, all_: list[Demand]) -> Pace:
    choices = Pace.choices(all_)

    def fits(least: int) -> list[int]:
        with channel.all_or_raise() as ballot:
            ballot.vote("fit", first_fit(both, demand, choices, least))
        return ballot.values("fit", int)

    return choices[common_fit(fits) if len(choices) > 1 else 0]


def _open(channel: Collective, transports: Sequence[Transport]) -> tuple[dict[int, str], bool]:
    """Why the links to some peers failed at either end, and whether any rank's did."""
    offers, failures = dict[str, object](), dict[int, str]()
    for each in transports:
        try:
            offers[each.route.name] = each.offer()
        except (OSError, RuntimeError) as error:
            reason = f"rank {channel.rank} cannot set up {each.route.name}: {error}"
            failures |= dict.fromkeys(each.peers, reason)
    offered = channel.gather(offers, dict[str, object])
    for each in (each for each in transports if each.route.name in offers):
        name = each.route.name
        joining = {rank: theirs[name] for rank, theirs in enumerate(offered) if name in theirs}
        try:
            each.join(joining)
        except OSError as error:
            failures |= dict.fromkeys(each.peers, f"{name} failed on rank {channel.rank}: {error}")
        for peer in (each.peers & joining.keys()) - failures.keys():
            try:
                each.open(peer, joining[peer])
            except (OSError, RuntimeError, ValueError) as error:
                failures[peer] = f"rank {channel.rank} cannot open rank {peer}'s staging: {error}"
    reports = channel.gather(failures, dict[int, str])
    for rank, reported in enumerate(reports):
        if reason := reported.get(channel.rank, ""):
            failures.setdefault(rank, reason)
    return failures, any(reports)


def _lanes(table: Timetable, transports: Sequence[Transport], *, outbound: bool) -> Lanes:
    held = {p: x for t in transports for p, x in (t.outbound if outbound else t.inbound).items()}
    peers = dict(zip(table.lanes.tolist(), table.routed.streams.peers, strict=True))
    # Taking a line back from the cache of a distant core costs twice a write to memory.
    is_shared = any(route.is_shared for route in table.routed.routes)
    memory = Memory([held[peer] for peer in peers.values()], streamed=is_shared)
    staged = {peer for each in transports if each.stages_all for peer in each.peers}
    return Lanes(table, memory, staged)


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


def wire(channel: Collective, topology: Topology, option: str, staging_bytes: int) -> Wiring:
    """Try each link's best route. Where one fails, all start again with that link's next."""
    streams, device, rank = topology.streams, topology.device, channel.rank
    choices, failures, reasons = dict(topology.choices), dict[int, str](), topology.setbacks(rank)
    while True:
        with channel.all_or_raise() as ballot:
            peers = _first_routes(choices, failures, option, rank)
            sent, received = (Routed(rank, x, [choices[p][0] for p in x.peers]) for x in streams)
            ballot.vote("demand", demand := Demand.of((sent, received), staging_bytes))
            ballot.vote("routes", tuple(route.name for route in peers))
            helpers = {x.name: TRANSPORTS[x].helper(rank, topology) for x in peers}
            ballot.vote("helpers", [pair for pair in helpers.items() if pair[1] is not None])
        asked = set().union(*ballot.values("helpers", set[tuple[str, int]]))
        peers |= {x: set() for x in TRANSPORTS if (x.name, rank) in asked and x not in peers}
        pace = _agree_on_pace(channel, (sent, received), demand, ballot.values("demand", Demand))
        tables = Timetable(sent, pace), Timetable(received, pace)
        used = set().union(*ballot.values("routes", set[str]))
        transports = [
            TRANSPORTS[route].make(channel, _links(tables, its_peers), topology)
            for route, its_peers in peers.items()
        ]
        with ExitStack() as cleanup:
            for transport in transports:
                cleanup.callback(transport.close)
            with channel.abort_on_error():
                for kind in (kind for route, kind in TRANSPORTS.items() if route.name in used):
                    kind.start(channel, device)
                failures, retry = _open(channel, transports)
            if not retry:
                cleanup.pop_all()
                outbound = _lanes(tables[0], transports, outbound=True)
                inbound = _lanes(tables[1], transports, outbound=False)
                stuck = {peer for peer, routes in choices.items() if len(routes) == 1}
                return Wiring(transports, (outbound, inbound), reasons, stuck)
        reasons += failures.values()
        choices |= {peer: choices[peer][1:] for peer in failures}
