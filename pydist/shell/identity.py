"""This process's rank in its job, and the identity of its host.

Ranks come from a launcher's environment variables, but a live process group wins over those.
"""

import os
import socket
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from pydist.core.errors import PydistError
from pydist.core.job.setting import DistSetting, with_live_group


def get_dist_setting() -> DistSetting:
    """This process's place in its job. A live process group wins over the environment.

    Raises:
        PydistError: A launcher's variable is malformed.

    Example:
        >>> pydist.get_dist_setting().is_master
        True
    """
    setting = DistSetting.from_env(os.environ)
    if dist.is_initialized():
        return with_live_group(setting, dist.get_rank(), dist.get_world_size())
    return setting


def get_global_rank() -> int:
    """This process's rank in its job, as `get_dist_setting` finds it.

    Example:
        >>> pydist.get_global_rank()
        0
    """
    return dist.get_rank() if dist.is_initialized() else get_dist_setting().rank


def get_local_rank() -> int:
    """This process's rank on its node, as `get_dist_setting` finds it.

    Example:
        >>> pydist.get_local_rank()
        0
    """
    return get_dist_setting().local_rank


def get_world_size() -> int:
    """The number of processes in this job, as `get_dist_setting` finds it.

    Example:
        >>> pydist.get_world_size()
        1
    """
    return dist.get_world_size() if dist.is_initialized() else get_dist_setting().world_size


def launched_world_size() -> int:
    """The size of the job that a launcher started this process in, even if its variables clash.

    A size with no rank beside it was not set by a launcher, and the process is alone.
    """
    try:
        return get_world_size()
    except PydistError:
        size = os.environ.get("WORLD_SIZE", "")
        has_rank = bool(os.environ.get("RANK"))
        return int(size) if has_rank and size.isdecimal() else 1


def machine_identity() -> str:
    """A text that is equal for processes under one kernel that have the same host name."""
    facts = [socket.gethostname()]
    with suppress(OSError):
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    return " ".join(facts)


def host_identity() -> str:
    """A text that is equal for processes of one machine that can share memory and sockets.

    They must see the same processes and the same network, which two containers may not.
    """
    facts = [machine_identity()]
    with suppress(OSError):
        facts += [os.readlink(f"/proc/self/ns/{namespace}") for namespace in ("pid", "net")]
    return " ".join(facts)
