"""Where an engine's workers meet the trainer: one port, and a part of its store for each time."""

import hmac
import socket
import time
from collections.abc import Iterable
from datetime import timedelta

import torch
import torch.distributed as dist

from pydist.core.errors import PydistError, RankError
from pydist.serving.protocol.commands import Invitation
from pydist.shell.background import run_in_thread
from pydist.shell.connection import Connection
from pydist.shell.keys import SharedKey
from pydist.shell.meeting import ends_towards, is_loopback, peek, polling
from pydist.shell.session import Session

_REACH_SECONDS = 20.0
_MEET_SECONDS = 60.0
"""An engine serves nothing while it waits, and all ranks are known to be on their way."""


def address_towards(hosts: Iterable[str]) -> str:
    """This host's address as the first remote one sees it."""
    ends = filter(None, map(ends_towards, hosts))
    return next((ours for ours, theirs in ends if not is_loopback(theirs)), "127.0.0.1")


def listen(address: str, port: int) -> dist.TCPStore:
    """Given no socket, a store would listen on every interface."""
    if not address:  # To a socket, that too means every interface.
        raise PydistError("address is blank; give one of this host's, or leave it out")
    if port > 65535:
        raise PydistError(f"port must be from 1 to 65535, not {port}")
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        raise PydistError(f"rank 0 cannot listen on {address}:{port}: {error}") from error
    port, descriptor = listener.getsockname()[1], listener.detach()
    timeout = timedelta(seconds=_REACH_SECONDS)
    return dist.TCPStore(
        address, port, None, True, timeout, wait_for_workers=False, master_listen_fd=descriptor
    )


def reach(address: str, port: int, seconds: float = _REACH_SECONDS) -> dist.TCPStore:
    """torch would try a closed port again and again, and well past its timeout."""
    try:
        socket.create_connection((address, port), seconds).close()
    except OSError as error:
        raise RankError(
            f"{address}:{port} cannot be reached ({error}); give an address= and port= that can"
        ) from None
    timeout = timedelta(seconds=seconds)
    return dist.TCPStore(address, port, None, False, timeout, wait_for_workers=False)


def signed(token: str, claim: object) -> str:
    return hmac.digest(token.encode(), str(claim).encode(), "sha256").hex()


def meeting_store(store: dist.Store, invitation: Invitation) -> dist.Store:
    """Anyone who reaches the store can list its keys, so the token is not among them."""
    return dist.PrefixStore(signed(invitation.token, "meeting"), store)


def arrive(invitation: Invitation, rank: int) -> dist.Store:
    """For a worker. Returns when the trainer has seen all of them arrive."""
    seconds = min(invitation.seconds, _REACH_SECONDS)

    def call() -> dist.Store:
        store = meeting_store(reach(invitation.address, invitation.port, seconds), invitation)
        store.set(f"here/{rank}", "1")
        for _ in polling(time.monotonic() + invitation.seconds):
            if verdict := peek(store, "all here"):
                break
        if verdict != "True":
            raise RankError("the trainer called the meeting off")
        return store

    try:
        return run_in_thread(call).result(invitation.seconds)
    except TimeoutError:
        raise RankError("the trainer did not answer in time") from None


def announce(store: dist.Store, are_all_here: bool) -> None:
    """If not, those that have arrived go back to serving."""
    store.set("all here", str(are_all_here))


def have_arrived(store: dist.Store, ranks: Iterable[int]) -> bool:
    return all(store.check([f"here/{rank}"]) for rank in ranks)


def enter(store: dist.Store, invitation: Invitation, rank: int) -> Connection:
    """Collective, among the trainer's ranks and the invited workers.

    Anyone who reaches the port can write to the store. So the token is the session's key: it signs
    the addresses that ranks leave there, and every two ranks prove to each other that they have it.
    """
    patience = timedelta(seconds=invitation.seconds)
    key = SharedKey(invitation.token)
    session = Session(store, rank, invitation.world_size, patience, host=0, key=key)
    timeout = timedelta(seconds=min(invitation.seconds, _MEET_SECONDS))
    try:
        # A store whose host has stalled answers nothing, for ever.
        run_in_thread(lambda: session.open(timeout)).result(1.1 * timeout.total_seconds())
    except TimeoutError:
        raise RankError("the trainer and the workers did not meet in time") from None
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    return Connection(session, has_nccl)
