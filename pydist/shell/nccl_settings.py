"""The settings that the members of an NCCL communicator must share, and no others.

NCCL refuses members of different versions. It compares none of these variables, so members that
differ in one would cut their messages differently, or fail to map each other's buffers. It settles
the rest among its members. NCCL_ALGO and NCCL_PROTO concern only collectives, and pydist only sends
and receives.
"""

import os
from contextlib import suppress

import torch

from pydist.core.planning.routing import NCCL_HOST
from pydist.shell.communicator import loaded_version
from pydist.shell.identity import machine_identity

_VARIABLES_OF_ALL_MEMBERS = (
    "NCCL_MIN_NCHANNELS",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_P2P_NCHANNELS",
    "NCCL_MAX_P2P_NCHANNELS",
    "NCCL_BUFFSIZE",
    "NCCL_P2P_NET_CHUNKSIZE",
)


def _version_text() -> str:
    # Without the library, every start fails, and says why.
    with suppress(OSError):
        major, rest = divmod(loaded_version(), 10000)
        minor, patch = divmod(rest, 100)
        return f"{major}.{minor}.{patch}"
    return ""


def _switch(name: str, *, default: str) -> str:
    """An on-or-off variable as "1" or "0", so that different spellings compare as equal."""
    value = os.environ.get(name, "").strip() or default
    return "0" if value == "0" else "1"


def nccl_settings() -> dict[str, str]:
    """This process's settings. `core/planning/routing.py` says which count only within a host."""
    settings = {name: os.environ.get(name, "") for name in _VARIABLES_OF_ALL_MEMBERS}
    settings["NCCL's version"] = _version_text()
    # To NCCL, containers of one machine are one host if they have the same host name.
    settings[NCCL_HOST] = os.environ.get("NCCL_HOSTID") or machine_identity()
    settings["NCCL_CUMEM_ENABLE"] = _switch("NCCL_CUMEM_ENABLE", default="1")
    settings["NCCL_P2P_DISABLE"] = _switch("NCCL_P2P_DISABLE", default="0")
    return settings


def why_kernels_queue() -> str | None:
    """The setting because of which this process's NCCL kernels run only in their launch order.

    Such a kernel waits for its peers. If two threads launch them, the order differs from rank to
    rank, and each GPU may wait for a kernel that is queued behind another on the next.
    """
    if not torch.cuda.is_initialized():
        return None
    for name in (
        "CUDA_DEVICE_MAX_CONNECTIONS",
        "CUDA_LAUNCH_BLOCKING",
        "NCCL_LAUNCH_ORDER_IMPLICIT",
    ):
        if os.environ.get(name, "").strip() == "1":
            return f"{name}=1"
    return None
