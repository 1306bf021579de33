"""Process groups as handles: the default one, a user's, or one made across separate jobs.

pydist calls a group's own methods, never `torch.distributed`'s functions: those answer wrongly
for a group that the default world does not know.
"""

import math
from datetime import timedelta
from typing import Self, TypeAlias
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from pydist.core.errors import PydistError, RankError
from pydist.core.limits import MAX_RANKS
from pydist.core.values import as_int

Timeout: TypeAlias = float | timedelta
"""Seconds, or a timedelta."""
TIMEOUT = timedelta(minutes=30)
CPU = torch.device("cpu")

_companions: WeakKeyDictionary[ProcessGroup, ProcessGroup] = WeakKeyDictionary()


def as_timedelta(timeout: Timeout) -> timedelta:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise PydistError(f"timeout must be a positive, finite number of seconds, not {timeout!r}")
    # torch counts milliseconds, and takes zero to mean no limit.
    return timedelta(seconds=min(max(seconds, 0.001), 1e6))


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


def fresh_prefix(store: dist.Store, purpose: str, rank: int) -> dist.Store:
    """A part of the store that no earlier call has used. All ranks get the same one."""
    return dist.PrefixStore(
        f"pydist/{purpose}/{store.add(f'pydist/{purpose}/by/{rank}', 1)}", store
    )


def _gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    group, gloo = ProcessGroup(store, rank, size), ProcessGroup.BackendType.GLOO
    backend = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)
    group._register_backend(CPU, gloo, backend)
    group._set_default_backend(gloo)
    return group


class Connection:
    """A group made by `connect`. It is accepted wherever pydist takes `group=`."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group: ProcessGroup | None = group
        _connections.add(self)

    def rank(self) -> int:
        """This process's rank in the group."""
        return self._open().rank()

    def size(self) -> int:
        """The number of ranks in the group."""
        return self._open().size()

    def close(self) -> None:
        """Give up the connections and the port. Close the Resharders that use it first."""
        if self._group is not None:
            self._group.shutdown()
        self._group = None
        _connections.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> ProcessGroup:
        if self._group is None:
            raise PydistError("the connection is closed")
        return self._group


Group: TypeAlias = ProcessGroup | Connection
_connections: WeakSet[Connection] = WeakSet()


def ranks_in_connections() -> list[int]:
    """This process's rank in each connection that is open."""
    return [connection.rank() for connection in _connections]


def connect(
    address: str,
    port: int,
    *,
    rank: int,
    world_size: int,
    backend: str | None = None,
    timeout: Timeout = TIMEOUT,
) -> Connection:
    """Join processes of separate jobs in one group, and leave their default groups alone.

    Args:
        address, port: Where rank 0 listens.
        rank, world_size: This process's place in the new group, and its size.
        backend: "gloo", or "nccl", which also has gloo and is the default with a CUDA device.
        timeout: How long to wait for the others, in seconds or as a timedelta.

    Raises:
        PydistError: An argument is bad, the sizes differ, or the rank is taken.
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
    try:
        store = dist.TCPStore(address, port, None, rank == 0, limit, wait_for_workers=False)
        if rank == 0:
            store.set("size", str(world_size))
        if (expected := int(store.get("size"))) != world_size:
            raise PydistError(f"world_size is {world_size} here, but {expected} on rank 0")
        if store.add(f"joined/{rank}", 1) > 1:
            raise PydistError(f"another process has already joined {address}:{port} as rank {rank}")
        group = _gloo_group(store, rank, world_size, limit)
    except RuntimeError as error:
        raise RankError(
            f"rank {rank} could not meet all {world_size} ranks at {address}:{port} "
            f"within {limit.total_seconds():g} s: {first_line(error)}"
        ) from error
    if has_nccl and backend != "gloo":
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = limit
        nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, world_size, options)
        group._register_backend(torch.device("cuda"), ProcessGroup.BackendType.NCCL, nccl)
    return Connection(group)


def resolve(group: Group | None) -> ProcessGroup | None:
    """The process group that a `group=` argument means, or None for a process that is alone."""
    if isinstance(group, Connection):
        return group._open()
    if group is None:
        return dist.group.WORLD if dist.is_initialized() else None
    if not isinstance(group, ProcessGroup):
        raise PydistError(f"group must be a process group that this rank is in, not {group!r}")
    return group


def backend_name(group: ProcessGroup | None, device: torch.device) -> str | None:
    if group is None or all(device.type != served.type for served in group._device_types):
        return None
    return str(group._get_backend(device).name())


def on_host(group: ProcessGroup, timeout: timedelta) -> ProcessGroup:
    """The group itself if it has gloo. Otherwise a gloo companion, made once and collectively."""
    if backend_name(group, CPU) == "gloo":
        return group
    if group not in _companions:
        store = fresh_prefix(group.get_group_store(), "companion", group.rank())
        _companions[group] = _gloo_group(store, group.rank(), group.size(), timeout)
    return _companions[group]
