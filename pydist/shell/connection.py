"""A group across separate jobs, which can be made again on the same port when one comes back."""

import errno
import threading
import time
from datetime import timedelta
from typing import Literal, Self
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist

from pydist.core.errors import PydistError, RankError
from pydist.core.limits import MAX_RANKS
from pydist.core.values import as_int
from pydist.shell.keys import shared_key
from pydist.shell.session import Session, first_line
from pydist.shell.stores import address_of, dial_store, dialled_as, is_loopback, serve_store
from pydist.shell.timeouts import TIMEOUT, Timeout, as_timedelta, polling, time_left

_PORT_SECONDS = 10.0
"""How long rank 0 waits for a process that is ending to give the port up."""
_ATTEMPT_TIMEOUT = timedelta(seconds=10)
"""torch's pauses between tries grow without bound, so each attempt to reach rank 0 is short."""
_WIDER_ADDRESSES = "its IP address on the network that joins the ranks, or '0.0.0.0' for all"

_connections: WeakValueDictionary[int, "Connection"] = WeakValueDictionary()
"""The open connections, by their ids."""
_servers: WeakValueDictionary[tuple[str, int], dist.TCPStore] = WeakValueDictionary()
"""The stores that this process serves, by address and port."""
_servers_lock = threading.Lock()


class Connection:
    """A group made by `connect`. It is accepted wherever pydist takes `group=`."""

    def __init__(
        self,
        session: Session,
        may_use_nccl: bool,
        *,
        is_side: bool = False,
        server: dist.TCPStore | None = None,
    ) -> None:
        self._session: Session | None = session
        self._may_use_nccl = may_use_nccl
        # Only this object refers to rank 0's server, so no traceback keeps the port after `close`.
        self._server = server
        # A side connection has the ranks of another group, and so gives this process no new rank.
        if not is_side:
            _connections[id(self)] = self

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
        self._server = None
        _connections.pop(id(self), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def ranks_in_connections() -> list[int]:
    """This process's rank in each connection that is open."""
    ranks = []
    # Other threads open and close connections, and `valuerefs` copies the table in one step.
    for reference in _connections.valuerefs():
        connection = reference()
        session = connection._session if connection else None
        if session is not None:
            ranks.append(session.rank)
    return ranks


def session_in(connection: Connection) -> Session:
    """A connection's session. This and `may_use_nccl` are no methods, as those are public."""
    if connection._session is None:
        raise PydistError("the connection is closed")
    return connection._session


def may_use_nccl(connection: Connection) -> bool:
    """Whether NCCL is there, and the user has not kept it out."""
    return connection._may_use_nccl


def _serve(host: str, port: int, seconds: float) -> dist.TCPStore:
    """Serve rank 0's store, or take over that of a connection that was dropped and not closed."""
    for _ in polling(time.monotonic() + min(seconds, _PORT_SECONDS)):
        try:
            address = address_of(host)
            with _servers_lock:
                server = _servers.get((address, port))
                if server is None:
                    server = serve_store(address, port, _ATTEMPT_TIMEOUT)
                    _servers[address, port] = server
            return server
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise PydistError(
                    f"rank 0 cannot listen on {host}:{port} ({error.strerror}); "
                    f"give rank 0 {_WIDER_ADDRESSES}"
                ) from None
    raise RankError(f"rank 0 cannot listen on {host}:{port}, which is in use; give another port")


def _loopback_hint(host: str, server: dist.TCPStore | None) -> str:
    """Advice for a rank 0 that has listened only on loopback, or else "".

    A host's own name often stands for a loopback address there, which no other host reaches.
    """
    if server is None or not is_loopback(server.host) or dialled_as(host) != host:
        return ""
    return (
        f". It listened only on {server.host}; if ranks are on other hosts, "
        f"give rank 0 {_WIDER_ADDRESSES}"
    )


def _check_arguments(port: int, rank: int, world_size: int, backend: str | None) -> None:
    if not as_int(rank, "rank", least=0) < as_int(world_size, "world_size") <= MAX_RANKS:
        raise PydistError(f"rank={rank} is not a rank of world_size={world_size}")
    if not 0 < as_int(port, "port") < 65536:
        raise PydistError(f"port must be from 1 to 65535, not {port}")
    if backend not in (None, "gloo") and not (backend == "nccl" and has_nccl()):
        raise PydistError(f"backend must be 'gloo', or 'nccl' with a CUDA device, not {backend!r}")


def has_nccl() -> bool:
    """Whether this process has a CUDA device, and a torch with NCCL."""
    return torch.cuda.is_available() and dist.is_nccl_available()


def connect(
    address: str,
    port: int,
    *,
    rank: int,
    world_size: int,
    backend: Literal["gloo", "nccl"] | None = None,
    timeout: Timeout = TIMEOUT,
    api_key: str | None = None,
) -> Connection:
    """Join processes of separate jobs in one group, and leave their default groups alone.

    After a job has died, close the connection and call this again, on the same port. Either side
    may come back first.

    Args:
        address, port: Where rank 0 listens, and it listens nowhere else. On rank 0, "0.0.0.0"
            means every interface.
        rank, world_size: This process's place in the new group, and its size.
        backend: "gloo" keeps NCCL out. Otherwise the first sync between GPUs starts it.
        timeout: How long to wait for the others, in seconds or as a timedelta.
        api_key: The same on every rank; by default PYDIST_API_KEY. Only a process that has it can
            join, and it is never sent. With no key, whoever reaches the port can join, and
            `share` carries no pickle.

    Raises:
        PydistError: An argument is bad; the sizes, versions or keys differ; or the rank is taken.
        RankError: Not all ranks came in time.

    Example:
        >>> group = pydist.connect("trainer-0", 29600, rank=8, world_size=12)  # doctest: +SKIP
        >>> text = pydist.share(src=0, group=group)  # doctest: +SKIP
    """
    limit = as_timedelta(timeout)
    _check_arguments(port, rank, world_size, backend)
    allows_nccl = has_nccl() and backend != "gloo"
    key = shared_key(api_key)
    seconds = limit.total_seconds()
    deadline = time.monotonic() + seconds

    server = _serve(address, port, seconds) if rank == 0 else None
    store_host = dialled_as(address) if server is None else server.host
    reason = ""
    absent_ranks: tuple[int, ...] = ()
    try:
        for _ in polling(deadline):
            try:
                store = dial_store(store_host, port, min(time_left(deadline), _ATTEMPT_TIMEOUT))
                store.set_timeout(limit)
                session = Session(store, rank, world_size, limit, host=0, key=key)
                session.open(time_left(deadline))
                return Connection(session, allows_nccl, server=server)
            except RankError as error:
                reason = first_line(error)
                absent_ranks = error.ranks
                break
            except RuntimeError as error:
                # This may have been the store of a rank 0 that has not yet closed its connection.
                reason = first_line(error)
                absent_ranks = () if rank == 0 else (0,)
        raise RankError(
            f"rank {rank} could not meet all {world_size} ranks at {address}:{port} "
            f"within {seconds:g} s: {reason}{_loopback_hint(address, server)}",
            ranks=absent_ranks,
        )
    finally:
        del server  # An error's traceback keeps this frame, and must not keep the port open.
