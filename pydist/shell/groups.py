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
from pydist.shell.connection import Connection, may_use_nccl, session_in
from pydist.shell.nccl_settings import nccl_settings
from pydist.shell.session import Session
from pydist.shell.timeouts import TIMEOUT

Group: TypeAlias = ProcessGroup | Connection | Literal["alone", -100]
"""The word means a group of this process only. The number is what `new_group` gives a rank that is
no member, and is refused."""

_sessions: WeakKeyDictionary[ProcessGroup, Session] = WeakKeyDictionary()
_making = threading.Lock()
_ONLY_THIS_PROCESS = Connection(
    Session(dist.HashStore(), rank=0, size=1, timeout=TIMEOUT, host=0),
    may_use_nccl=False,
    is_side=True,
)


def resolve(group: Group | None) -> ProcessGroup | Connection | None:
    """None where no group is given, and there is no default group."""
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
    """Whether it is a connection with no key. A process group is its maker's to protect."""
    return isinstance(group, Connection) and session_in(group).key is None


def backend_name(group: ProcessGroup, device: torch.device) -> str | None:
    """Every member of NCCL's family, such as "nccl2", is "nccl"."""
    if all(device.type != served.type for served in group._device_types):
        return None
    name = str(group._get_backend(device).name())
    return "nccl" if name.startswith("nccl") else name


def session_of(group: ProcessGroup | Connection) -> Session:
    if isinstance(group, Connection):
        return session_in(group)
    with _making:
        if group not in _sessions:
            is_gloo = backend_name(group, CPU) == "gloo"
            timeout = group._get_backend(CPU).options._timeout if is_gloo else TIMEOUT
            host = 0 if group is dist.group.WORLD else None
            _sessions[group] = Session(
                group.get_group_store(),
                group.rank(),
                group.size(),
                timeout,
                host,
                shares_store=True,
            )
        return _sessions[group]


def side_group(group: Group | None, timeout: timedelta) -> Connection | None:
    """Collective. The same ranks, for long work on the host that other calls must not wait for."""
    if (resolved := resolve(group)) is None:
        return None
    side = session_of(resolved).side()
    if side.gloo is None:  # Now, while the group's store is surely there.
        side.open(timeout)
    return Connection(side, may_use_nccl=False, is_side=True)


def device_backend(group: ProcessGroup | Connection, device: torch.device) -> dict[str, str] | None:
    """The settings that ranks must share to send from device to device, if this one can at all."""
    if isinstance(group, Connection):
        name = "nccl" if device.type == "cuda" and may_use_nccl(group) else None
    else:
        name = backend_name(group, device)
    if name != "nccl":
        # The job has made any other backend itself, and so has settled all that.
        return None if name in (None, "gloo") else {"backend": str(name)}
    return nccl_settings()


def borrowed_group(group: ProcessGroup | Connection, device: torch.device) -> ProcessGroup | None:
    """pydist makes NCCL communicators of its own. Any other backend must be the user's."""
    return None if isinstance(group, Connection) or backend_name(group, device) == "nccl" else group
