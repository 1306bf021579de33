"""CUDA streams that only pydist uses. torch hands out the same 32 to everyone, in turn."""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

_NON_BLOCKING = 1
_HIGH_PRIORITY = -1
"""It lets copies in between the trainer's kernels."""
_idle: defaultdict[torch.device, list[int]] = defaultdict(list)
"""torch's allocator remembers streams, so none is ever destroyed."""


@cache
def linked(name: str) -> Any:
    """A function of cudart or NCCL, found as torch finds it: a preloaded library comes first."""
    for library in (None, torch._C.__file__):
        if function := getattr(ctypes.CDLL(library), name, None):
            return function
    raise OSError(f"this build of torch does not expose {name}")


def _create(device: torch.device) -> int:
    create, handle = (
        f"{'hip' if torch.version.hip else 'cuda'}StreamCreateWithPriority",
        ctypes.c_void_p(),
    )
    with torch.cuda.device(device):
        if code := linked(create)(ctypes.byref(handle), _NON_BLOCKING, _HIGH_PRIORITY):
            raise RuntimeError(f"{create} gave error {code} on {device}")
    return handle.value or 0


def own_stream(device: torch.device) -> torch.cuda.Stream:
    """Nobody else is given it for as long as the result lives."""
    try:
        handle = _idle[device].pop()
    except IndexError:
        handle = _create(device)
    stream = torch.cuda.ExternalStream(handle, device)
    weakref.finalize(stream, _idle[device].append, handle)
    return stream


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """`torch.cuda.stream` alone makes a context on the thread's device, which at first is GPU 0."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield
