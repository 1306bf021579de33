"""How an engine's workers and the trainer's ranks find one another, and open a connection.

The trainer's rank 0 hosts a TCPStore on one port, and each connection uses a part of that store.

1. Each invited worker calls `arrive`, which marks it as present, and waits.
2. The trainer polls `have_arrived`, and then rank 0 calls `announce`.
3. If all were present, the trainer's ranks and the workers call `enter` together.
"""

import hmac
import socket
import time
from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from pydist.core.errors import PydistError, RankError
from pydist.serving.protocol.commands import Invitation
from pydist.shell.background import run_in_thread
from pydist.shell.connection import Connection, has_nccl
from pydist.shell.keys import SharedKey
from pydist.shell.session import Session
from pydist.shell.stores import dial_store, ends_towards, is_loopback, peek, serve_store
from pydist.shell.timeouts import wait_until

_REACH_SECONDS = 20.0
_MEET_SECONDS = 60.0
"""An engine serves nothing while it waits, and all ranks are known to be on their way."""


def address_towards(hosts: Iterable[str]) -> str:
    """This host's address as the first remote one of `hosts` sees it, or else loopback."""
    for own_address, host_address in filter(None, map(ends_towards, hosts)):
        if not is_loopback(host_address):
            return own_address
    return "127.0.0.1"


def listen(address: str, port: int) -> dist.TCPStore:
    """Host the trainer's store on that address alone. Port 0 takes a free one."""
    if not address:  # To a socket, that means every interface.
        raise PydistError("address is blank; give one of this host's, or leave it out")
    if port > 65535:
        raise PydistError(f"port must be from 1 to 65535, not {port}")
    try:
        return serve_store(address, port, timedelta(seconds=_REACH_SECONDS))
    except OSError as error:
        raise PydistError(f"rank 0 cannot listen on {address}:{port}: {error}") from error


def reach(address: str, port: int, seconds: float = _REACH_SECONDS) -> dist.TCPStore:
    """Connect to the store that the trainer hosts."""
    # torch would try a closed port again and again, and well past its timeout.
    try:
        socket.create_connection((address, port), seconds).close()
    except OSError as error:
        raise RankError(
            f"{address}:{port} cannot be reached ({error}); give an address= and port= that can"
        ) from None
    return dial_store(address, port, timedelta(seconds=seconds))


def signed(token: str, claim: object) -> str:
    """A name or a key for `claim` that only the holders of `token` can make."""
    return hmac.digest(token.encode(), str(claim).encode(), "sha256").hex()


def meeting_store(store: dist.Store, invitation: Invitation) -> dist.Store:
    """The part of the trainer's store that is for one connection."""
    # Anyone who reaches the store can list its keys, so the token is not among them.
    return dist.PrefixStore(signed(invitation.token, "meeting"), store)


def arrive(invitation: Invitation, rank: int) -> dist.Store:
    """Mark a worker as present. Returns the meeting's store once all the workers are."""
    seconds = min(invitation.seconds, _REACH_SECONDS)

    def arrive_and_wait() -> dist.Store:
        store = meeting_store(reach(invitation.address, invitation.port, seconds), invitation)
        store.set(f"here/{rank}", "1")
        wait_until(lambda: peek(store, "all here"), time.monotonic() + invitation.seconds)
        if peek(store, "all here") != "True":
            raise RankError("the trainer called the meeting off")
        return store

    try:
        return run_in_thread(arrive_and_wait).result(invitation.seconds)
    except TimeoutError:
        raise RankError.timeout("the trainer did not answer in time") from None


def announce(store: dist.Store, *, are_all_here: bool) -> None:
    """Tell the workers whether all have arrived. If not, those that have go back to serving."""
    store.set("all here", str(are_all_here))


def have_arrived(store: dist.Store, ranks: Iterable[int]) -> bool:
    return all(store.check([f"here/{rank}"]) for rank in ranks)


def enter(store: dist.Store, invitation: Invitation, rank: int) -> Connection:
    """Open the connection. Collective, among the trainer's ranks and the invited workers.

    Anyone who reaches the port can write to the store. So the token is the session's key: it signs
    the addresses that ranks leave there, and every two ranks prove to each other that they have it.
    """
    connection_timeout = timedelta(seconds=invitation.seconds)
    key = SharedKey(invitation.token)
    session = Session(store, rank, invitation.world_size, connection_timeout, host=0, key=key)
    timeout = timedelta(seconds=min(invitation.seconds, _MEET_SECONDS))
    try:
        # A store whose host has stalled answers nothing, for ever.
        run_in_thread(lambda: session.open(timeout)).result(1.1 * timeout.total_seconds())
    except TimeoutError:
        raise RankError.timeout("the trainer and the workers did not meet in time") from None
    return Connection(session, has_nccl())
