"""An NCCL communicator that only pydist uses, so that it can be aborted when a peer is lost."""

import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

_SURVIVABLE = ("ASYNC_ERROR_HANDLING", "BLOCKING_WAIT", "DUMP_ON_TIMEOUT", "PROPAGATE_ERROR")
_NEVER = timedelta(days=20)
"""pydist keeps the deadlines itself."""


@contextmanager
def survivable() -> Iterator[None]:
    """A backend that is made meanwhile neither ends the process nor blocks in a wait."""
    before = {name: os.environ.get(name) for name in (f"TORCH_NCCL_{x}" for x in _SURVIVABLE)}
    os.environ.update(dict.fromkeys(before, "0"))
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def nccl_group(store: dist.Store, rank: int, size: int, device: torch.device) -> ProcessGroup:
    """Collective. Newer backends start at once, on whichever GPU they are told."""
    torch.cuda.set_device(device)
    backend: Any = dist.ProcessGroupNCCL
    options = backend.Options()
    options._timeout = _NEVER
    named = [device] if backend is getattr(dist, "ProcessGroupNCCL2", None) else []
    nccl, group = backend(store, rank, size, options, *named), ProcessGroup(store, rank, size)
    group._register_backend(torch.device("cuda"), ProcessGroup.BackendType.NCCL, nccl)
    group._set_default_backend(ProcessGroup.BackendType.NCCL)
    # NCCL wants every rank in a group's first call.
    group.allreduce([torch.zeros(1, device=device)])
    return group


class Communicator:
    def __init__(self, group: ProcessGroup, members: Sequence[int], token: str) -> None:
        """`token` is the same on all its members, and on no other communicator."""
        self.group, self.token = group, token
        self.seats = {rank: seat for seat, rank in enumerate(members)}
        # A peer may be gone, and an orderly shutdown would wait for it.
        self.abort = weakref.finalize(self, group.abort)

    @property
    def is_alive(self) -> bool:
        return self.abort.alive
