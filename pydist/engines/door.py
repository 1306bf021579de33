"""Where an engine's workers come to meet the trainer: one port, and a room for each invitation."""

import hmac
import secrets
import socket
from collections.abc import Iterable
from contextlib import ExitStack
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from pydist.core.errors import PydistError, RankError
from pydist.shell.group.channel import collective
from pydist.shell.group.connection import Connection
from pydist.shell.group.meeting import is_loopback, route_to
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
    """This host's address as the first remote one sees it."""
    routes = filter(None, map(route_to, hosts))
    return next((ours for ours, theirs in routes if not is_loopback(theirs)), "127.0.0.1")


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


def _proof(invitation: Invitation, claim: object) -> str:
    return hmac.digest(invitation.token.encode(), str(claim).encode(), "sha256").hex()


def room(store: dist.Store, invitation: Invitation) -> dist.Store:
    """Anyone who reaches the store can list its keys, so the token is not among them."""
    return dist.PrefixStore(_proof(invitation, "room"), store)


def _admit(connection: Connection, invitation: Invitation) -> None:
    """Every rank shows that it has the token, and nothing that it says can be used again."""
    with collective(connection, "connect_engines", min(invitation.timeout, _MEET)) as channel:
        challenge = channel.gather(secrets.token_hex(8), str)
        proofs = channel.gather(_proof(invitation, (channel.rank, challenge)), str)
    for rank, proof in enumerate(proofs):
        if not hmac.compare_digest(proof.encode(), _proof(invitation, (rank, challenge)).encode()):
            raise RankError(f"the process that joined as rank {rank} was not invited", ranks=[rank])


def enter(room: dist.Store, invitation: Invitation, rank: int) -> Connection:
    """Collective, among the trainer's ranks and the invited workers."""
    session = Session(room, rank, invitation.world_size, invitation.timeout, host=0)
    session.open(min(invitation.timeout, _MEET))
    with ExitStack() as cleanup:
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        _admit(connection := cleanup.enter_context(Connection(session, has_nccl)), invitation)
        cleanup.pop_all()
    return connection
