"""Gives each of a rank's links a route and a lane. Collective, and done once for many runs."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from pydist.core.errors import PydistError
from pydist.core.planning.rank_work import Work
from pydist.core.planning.routing import (
    SHARED_ROUTES,
    Route,
    Station,
    Transport,
    can_use_device_backend,
    choose_route,
    p2p_route,
)
from pydist.core.planning.schedule import Demand, Pace, streams_of
from pydist.shell.group.channel import Channel
from pydist.shell.group.devices import get_current_device, get_device, get_device_module
from pydist.shell.group.groups import CPU, backend_name
from pydist.shell.group.identity import host_identity
from pydist.shell.transports.segment import FOLDER, Address, Segment
from pydist.tensors.copying.memory import Memory
from pydist.tensors.running.program import Call, Lanes, private_lane

_STEP = "Resharder.run"
_BEST_SLOT_BYTES: dict[Route, int] = {"shared memory": 4 << 20, "host p2p": 32 << 20}
"""Lanes in host memory gain nothing from being larger. A GPU takes all that it may."""


@dataclass(frozen=True, eq=False)
class Wiring:
    pace: Pace
    routes: Mapping[int, Route]
    lanes: tuple[Lanes, Lanes]
    """Outbound, then inbound."""
    segments: Mapping[int, Segment]
    """This rank's and its shared peers', by rank."""
    device: torch.device

    @property
    def nbytes(self) -> int:
        return sum(sum(lanes.memory.sizes_bytes) for lanes in self.lanes)

    def close(self) -> None:
        for segment in self.segments.values():
            segment.close()


class _Offer(NamedTuple):
    address: Address
    lanes: tuple[tuple[int, int | bytes], ...]
    """For each receiver, its lane's offset in the segment, or a CUDA IPC handle."""


def _station(channel: Channel, call: Call, node: int) -> tuple[Station, torch.device]:
    devices = [d for side in (call.src, call.dst) for d in side.memory.devices if d.type != "cpu"]
    has_backend = backend_name(channel.group, (devices or [get_device(0)])[0]) not in (None, "gloo")
    device, gpu = CPU, None
    if devices or has_backend:
        device = devices[0] if devices else get_current_device()
        describe = getattr(get_device_module(), "get_device_properties", lambda _: None)
        gpu = str(getattr(describe(device), "uuid", None) or f"{host_identity()} {device}")
    host = f"{host_identity()} node {node}"
    return Station(host, gpu, bool(devices), device.type == "cuda", has_backend), device


def _export(
    quotas: Mapping[int, int], routes: Mapping[int, Route], device: torch.device
) -> tuple[Segment, _Offer, dict[int, Tensor]]:
    """Make this rank's segment, and the lanes that its shared receivers will read."""
    in_segment = [peer for peer in quotas if routes[peer] == "shared memory"]
    segment = Segment.create(sum(2 * quotas[peer] for peer in in_segment))
    lanes, handles, offset = {}, dict[int, int | bytes](), 0
    for peer, quota in quotas.items():
        if routes[peer] == "shared memory":
            lanes[peer], handles[peer] = segment.lane(offset, 2 * quota), offset
            offset += 2 * quota
        elif routes[peer] == "cuda ipc":
            lanes[peer] = private_lane(quota, device)
            handles[peer] = pickle.dumps(reduce_tensor(lanes[peer]))
    return segment, _Offer(segment.address, tuple(handles.items())), lanes


def _import(handle: int | bytes, segment: Segment, quota: int, device: torch.device) -> Tensor:
    if isinstance(handle, int):
        return segment.lane(handle, 2 * quota)
    rebuild, arguments = pickle.loads(handle)
    # The sender's number for the GPU, which may not be ours.
    lane: Tensor = rebuild(*arguments[:6], device.index, *arguments[7:])
    return lane


def _share(
    channel: Channel,
    routes: Mapping[int, Route],
    quotas: list[dict[int, int]],
    device: torch.device,
) -> tuple[dict[int, Segment], list[dict[int, Tensor]], dict[int, str]]:
    """The segments, the outbound and inbound lanes, and why sharing failed with some peers."""
    peers = [peer for peer, route in routes.items() if route in SHARED_ROUTES]
    segments, lanes = dict[int, Segment](), [dict[int, Tensor](), dict[int, Tensor]()]
    offer: _Offer | str = "it has no shared link"
    try:
        if peers:
            segments[channel.rank], offer, lanes[0] = _export(quotas[0], routes, device)
    except (OSError, RuntimeError) as error:
        offer = f"rank {channel.rank} got no staging in {FOLDER} or on its GPU: {error}"
    offers, failures = channel.gather(_STEP, offer), {}
    for peer in peers:
        if isinstance(theirs := offers[peer], str):
            failures[peer] = theirs
            continue
        try:
            segments[peer] = Segment.open(theirs.address)
            if peer in quotas[1]:
                handle = dict(theirs.lanes)[channel.rank]
                lanes[1][peer] = _import(handle, segments[peer], quotas[1][peer], device)
        except (OSError, RuntimeError) as error:
            failures[peer] = f"rank {channel.rank} cannot open rank {peer}'s staging: {error}"
    for rank, reported in enumerate(channel.gather(_STEP, tuple(failures.items()))):
        if reason := dict(reported).get(channel.rank):
            failures[rank] = reason
    return segments, lanes, failures


def wire(
    channel: Channel, work: Work, call: Call, transport: Transport, staging_bytes: int, node: int
) -> Wiring:
    streams = streams_of(work)
    with channel.together(_STEP) as ballot:
        station, device = _station(channel, call, node)
        ballot.vote("station", (channel.rank, station))
    stations: list[Station] = [station for _, station in ballot.tally("station")]
    nccl = can_use_device_backend(stations) and any(station.on_gpu for station in stations)

    with channel.together(_STEP) as ballot:
        peers = sorted({*streams[0].peers, *streams[1].peers})
        routes = {p: choose_route(transport, stations, (channel.rank, p), nccl) for p in peers}
        best = max((_BEST_SLOT_BYTES.get(r, staging_bytes) for r in routes.values()), default=None)
        ballot.vote("demand", Demand.of(work.rank, streams, staging_bytes, best))
    pace = Pace.of(ballot.tally("demand"))
    quotas = [dict(zip(each.peers, pace.quotas(each), strict=True)) for each in streams]

    segments, shared, failures = _share(channel, routes, quotas, device)
    with channel.together(_STEP):
        for peer, reason in failures.items():
            if transport == "shared":
                raise PydistError(f"transport='shared' cannot serve rank {peer}: {reason}")
            routes[peer] = p2p_route(station, stations[peer], nccl)
            shared[1].pop(peer, None)
            segments.pop(peer, None)
        lanes = []
        for each, its_quotas, ready in zip(streams, quotas, shared, strict=True):
            tensors = []
            for peer, quota in its_quotas.items():
                where = device if routes[peer] in ("device p2p", "cuda ipc") else CPU
                usable = peer in ready and ready[peer].device == where
                tensors.append(ready[peer] if usable else private_lane(quota, where))
            carried = [routes[peer] not in SHARED_ROUTES for peer in each.peers]
            # Taking a line back from the cache of a distant core costs twice a write to memory.
            lanes.append(Lanes(each, Memory(tensors, streamed=not all(carried)), carried))
    if nccl and channel.group:
        # NCCL wants every rank in a group's first call, and ranks with no links make no other.
        channel.group.allreduce([torch.zeros(1, device=device)]).wait()
    return Wiring(pace, routes, (lanes[0], lanes[1]), segments, device)
