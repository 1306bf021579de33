"""A group across separate jobs, which can be made again on the same port when one comes back."""

import time
from datetime import timedelta
from typing import Literal, Self
from weakref import WeakSet

import torch
import torch.distributed as dist

from pydist.core.errors import PydistError, RankError
from pydist.core.limits import MAX_RANKS
from pydist.core.values import as_int
from pydist.shell.group.meeting import peek, polling
from pydist.shell.group.session import Session, first_line
from pydist.shell.group.timeouts import TIMEOUT, Timeout, as_timedelta

_PORT_SECONDS = 10.0
"""How long rank 0 waits for a process that is ending to give the port up."""
_ATTEMPT = timedelta(seconds=10)
"""torch's pauses between tries grow without bound, so each attempt to reach rank 0 is short."""
_BANNER_KEY = "size"
"""Release 0.1.0 has no protocol version. It reads this key first, and fails on any text."""


class Connection:
    """A group made by `connect`. It is accepted wherever pydist takes `group=`."""

    def __init__(self, session: Session, may_use_nccl: bool, *, is_side: bool = False) -> None:
        self._session: Session | None = session
        self._may_use_nccl = may_use_nccl
        if not is_side:  # That has the ranks of another group.
            _connections.add(self)

    def rank(self) -> int:
        """This process's rank in the group."""
        return session_in(self).rank

    def size(self) -> int:
        """The number of ranks in the group."""
        return session_in(self).size

    def close(self) -> None:
        """Give up the connections and the port. Close the Resharders that use it first."""
        if self._session is not None:
            self._session.close()
        self._session = None
        _connections.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_connections: WeakSet[Connection] = WeakSet()


def ranks_in_connections() -> list[int]:
    """This process's rank in each connection that is open."""
    return [connection.rank() for connection in _connections]


def session_in(connection: Connection) -> Session:
    if connection._session is None:
        raise PydistError("the connection is closed")
    return connection._session


def may_use_nccl(connection: Connection) -> bool:
    return connection._may_use_nccl


def _store(address: str, port: int, rank: int, timeout: timedelta) -> dist.Store:
    """Shared with any earlier one of this process, which a traceback may still keep alive."""
    store = dist.TCPStore(
        address, port, None, rank == 0, timeout, wait_for_workers=False, multi_tenant=True
    )
    if rank == 0:
        store.set(_BANNER_KEY, "rank 0 has a newer pydist; install the same one on both sides")
    elif peek(store, _BANNER_KEY).isdecimal():
        raise PydistError("rank 0 has an older pydist; install the same one on both sides")
    return store


def connect(
    address: str,
    port: int,
    *,
    rank: int,
    world_size: int,
    backend: Literal["gloo", "nccl"] | None = None,
    timeout: Timeout = TIMEOUT,
) -> Connection:
    """Join processes of separate jobs in one group, and leave their default groups alone.

    After a job has died, close the connection and call this again, on the same port. Either side
    may come back first.

    Args:
        address, port: Where rank 0 listens.
        rank, world_size: This process's place in the new group, and its size.
        backend: "gloo" keeps NCCL out. Otherwise the first sync between GPUs starts it.
        timeout: How long to wait for the others, in seconds or as a timedelta.

    Raises:
        PydistError: An argument is bad, the sizes or versions differ, or the rank is taken.
        RankError: Not all ranks came in time.

    Example:
        >>> group = pydist.connect("trainer-0", 29600, rank=8, world_size=12)  # doctest: +SKIP
        >>> text = pydist.share(src=0, group=group)  # doctest: +SKIP
    """
    limit = as_timedelta(timeout)
    if not as_int(rank, "rank", least=0) < as_int(world_size, "world_size") <= MAX_RANKS:
        raise PydistError(f"rank={rank} is not a rank of world_size={world_size}")
    if not 0 < as_int(port, "port") < 65536:
        raise PydistError(f"port must be from 1 to 65535, not {port}")
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    if backend not in (None, "gloo", *["nccl"] * has_nccl):
        raise PydistError(f"backend must be 'gloo', or 'nccl' with a CUDA device, not {backend!r}")
    seconds, began = limit.total_seconds(), time.monotonic()

    def left() -> timedelta:
        return timedelta(seconds=max(began + seconds - time.monotonic(), 0.001))

    reason, failed = "", tuple[int, ...]()
    for _ in polling(began + (seconds if rank else min(seconds, _PORT_SECONDS))):
        try:
            store = _store(address, port, rank, min(left(), _ATTEMPT))
            store.set_timeout(limit)
            session = Session(store, rank, world_size, limit, host=0)
            session.open(left())
            return Connection(session, has_nccl and backend != "gloo")
        except RuntimeError as error:
            # This may have been the store of a rank 0 that has not yet closed the old connection.
            reason, failed = first_line(error), getattr(error, "ranks", (0,) * bool(rank))
            if isinstance(error, RankError):
                break
    raise RankError(
        f"rank {rank} could not meet all {world_size} ranks at {address}:{port} "
        f"within {seconds:g} s: {reason}",
        ranks=failed,
    )
