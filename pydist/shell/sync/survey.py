"""Where every rank is, and whether the two ends of each link agree. Collective."""

import os
from collections import Counter
from typing import NamedTuple

import torch

from pydist.core.errors import PydistError
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.routing import Seats, Station, seats_of
from pydist.core.planning.streams import Streams, link_hashes, link_number, streams_of
from pydist.shell.group.channel import Channel
from pydist.shell.group.devices import device_identity, get_current_device, get_device
from pydist.shell.group.groups import borrowed_group, device_backend
from pydist.shell.group.identity import host_identity
from pydist.tensors.copying.memory import CPU
from pydist.tensors.running.run_tensors import RunTensors


class Survey(NamedTuple):
    streams: tuple[Streams, Streams]
    """This rank's: outbound, then inbound."""
    device: torch.device
    stations: list[Station]
    seats: Seats


def _station(channel: Channel, run: RunTensors, node: int) -> tuple[Station, torch.device]:
    devices, group = run.accelerators, channel.group
    backend = None if group is None else device_backend(group, (devices or [get_device(0)])[0])
    device = devices[0] if devices else CPU if backend is None else get_current_device()
    gpu = None if device.type == "cpu" else device_identity(device)
    host = f"{host_identity()} node {node}"
    return Station(host, os.getpid(), gpu, bool(devices), device.type == "cuda", backend), device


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


def take_survey(channel: Channel, work: RankWork, run: RunTensors, node: int) -> Survey:
    streams = streams_of(work, run.transform)
    _check_links(channel, streams)
    with channel.together() as ballot:
        station, device = _station(channel, run, node)
        ballot.vote("station", (channel.rank, station))
    stations = [station for _, station in ballot.values("station", tuple[int, Station])]
    far_bytes = sum(
        size
        for each in streams
        for link, size in zip(each.link.tolist(), each.sizes_bytes.tolist(), strict=True)
        if stations[each.peers[link]].host != station.host
    )
    has_gpus = any(each.gpu for each in stations)
    seats = seats_of(stations, channel.gather(far_bytes, int) if has_gpus else [0] * channel.size)
    seated = set(seats.holders.values())
    if channel.group and borrowed_group(channel.group, device) and len(seated) < channel.size:
        seats = seats._replace(holders={})
    return Survey(streams, device, stations, seats)
