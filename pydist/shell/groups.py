"""What a `group=` argument means: the default process group, a user's, or a connection.

pydist calls a group's own methods, never `torch.distributed`'s functions: those answer wrongly
for a group that the default world does not know.
"""

import threading
from datetime import timedelta
from typing import Literal, TypeAlias
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from pydist.copy.memory import CPU
from pydist.core.errors import PydistError
from pydist.integrations.torch.compat import PROCESS_GROUPS, TORCH
from pydist.shell.connection import Connection, may_use_nccl, session_in
from pydist.shell.nccl_settings import nccl_settings
from pydist.shell.session import Session
from pydist.shell.timeouts import TIMEOUT

GroupLike: TypeAlias = ProcessGroup | Connection | Literal["alone", -100]
"""What a `group=` argument may be. "alone" is a group of this process only. -100 is what
`new_group` gives a rank that is no member, and is refused."""

_sessions: WeakKeyDictionary[ProcessGroup, Session] = WeakKeyDictionary()
_sessions_lock = threading.Lock()
_ONLY_THIS_PROCESS = Connection(
    Session(dist.HashStore(), rank=0, size=1, timeout=TIMEOUT, host=0),
    may_use_nccl=False,
    is_side=True,
)


def resolve(group: GroupLike | None) -> ProcessGroup | Connection | None:
    """The group that an argument means. None if none is given, and there is no default group."""
    if group is None:
        return dist.group.WORLD if dist.is_initialized() else None
    if isinstance(group, ProcessGroup | Connection):
        return group
    if group == "alone":
        return _ONLY_THIS_PROCESS
    raise PydistError(
        f"group must be a process group that this rank is in, a connection or 'alone', "
        f"not {group!r}"
    )


def is_open_to_anyone(group: ProcessGroup | Connection | None) -> bool:
    """Whether a group is a connection with no key. A process group is its maker's to protect."""
    return isinstance(group, Connection) and session_in(group).key is None


def backend_name(group: ProcessGroup, device: torch.device) -> str | None:
    """The name of a group's backend for a device, or None if it has none.

    Every member of NCCL's family, such as "nccl2", is "nccl".
    """
    TORCH.require(*PROCESS_GROUPS)
    if all(device.type != served.type for served in group._device_types):
        return None
    name = str(group._get_backend(device).name())
    return "nccl" if name.startswith("nccl") else name


def session_of(group: ProcessGroup | Connection) -> Session:
    """A group's session, which lasts as long as the group. This does not open it."""
    if isinstance(group, Connection):
        return session_in(group)
    with _sessions_lock:
        if group not in _sessions:
            _sessions[group] = _new_session(group)
        return _sessions[group]


def _new_session(group: ProcessGroup) -> Session:
    is_gloo = backend_name(group, CPU) == "gloo"
    timeout = group._get_backend(CPU).options._timeout if is_gloo else TIMEOUT
    store_host = 0 if group is dist.group.WORLD else None
    store = group.get_group_store()
    return Session(store, group.rank(), group.size(), timeout, store_host, shares_store=True)


def side_group(group: GroupLike | None, timeout: timedelta) -> Connection | None:
    """Collective. The same ranks, for long work on the host that other calls must not wait for."""
    resolved = resolve(group)
    if resolved is None:
        return None
    side = session_of(resolved).side()
    if side.gloo is None:  # Open it now, while the group's store is surely there.
        side.open(timeout)
    return Connection(side, may_use_nccl=False, is_side=True)


def device_backend(group: ProcessGroup | Connection, device: torch.device) -> dict[str, str] | None:
    """The settings that ranks must share to send from device to device. None if this one cannot."""
    if isinstance(group, Connection):
        uses_nccl = device.type == "cuda" and may_use_nccl(group)
        return nccl_settings() if uses_nccl else None
    name = backend_name(group, device)
    if name is None or name == "gloo":
        return None
    if name == "nccl":
        return nccl_settings()
    # The job has made any other backend itself, and so has made its settings agree.
    return {"backend": name}


def borrowed_group(group: ProcessGroup | Connection, device: torch.device) -> ProcessGroup | None:
    """The user's group, if sends between devices must go through it.

    With NCCL they need not, as pydist makes communicators of its own.
    """
    if isinstance(group, Connection) or backend_name(group, device) == "nccl":
        return None
    return group
