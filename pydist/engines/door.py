"""Where an engine's workers come to meet the trainer: one port, and a room for each invitation."""

import ipaddress
import socket
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from pydist.core.errors import PydistError
from pydist.shell.group.connection import Connection
from pydist.shell.group.session import Session

_REACH = timedelta(seconds=20)
_MEET = timedelta(seconds=60)
"""An engine serves nothing while it waits, and all ranks are known to be on their way."""


class Invitation(NamedTuple):
    address: str
    port: int
    token: str
    world_size: int
    seconds: float
    staging_bytes: int
    first: int = 0
    """The rank of the engine's first worker."""

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=self.seconds)


def address_towards(hosts: Iterable[str]) -> str:
    """This host's address as the first remote one sees it. A datagram socket sends nothing."""
    for host in hosts:
        with suppress(OSError):
            family, kind, _, _, peer = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
            if not ipaddress.ip_address(peer[0]).is_loopback:
                with socket.socket(family, kind) as probe:
                    probe.connect(peer)
                    return str(probe.getsockname()[0])
    return "127.0.0.1"


def listen(address: str, port: int) -> dist.TCPStore:
    """Given no socket, a store would listen on every interface."""
    if port > 65535:
        raise PydistError(f"port must be from 1 to 65535, not {port}")
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        raise PydistError(f"rank 0 cannot listen on {address}:{port}: {error}") from error
    port, descriptor = listener.getsockname()[1], listener.detach()
    return dist.TCPStore(
        address, port, None, True, _REACH, wait_for_workers=False, master_listen_fd=descriptor
    )


def reach(address: str, port: int) -> dist.TCPStore:
    return dist.TCPStore(address, port, None, False, _REACH, wait_for_workers=False)


def room(store: dist.Store, invitation: Invitation) -> dist.Store:
    return dist.PrefixStore(invitation.token, store)


def enter(room: dist.Store, invitation: Invitation, rank: int) -> Connection:
    """Collective, among the trainer's ranks and the invited workers."""
    session = Session(room, rank, invitation.world_size, invitation.timeout, host=0)
    session.open(min(invitation.timeout, _MEET))
    return Connection(session, torch.cuda.is_available() and dist.is_nccl_available())
