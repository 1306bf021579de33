"""CUDA streams that only pydist uses. torch hands out the same 32 to everyone, in turn."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

_NON_BLOCKING = 1
_HIGH_PRIORITY = -1
"""A high priority lets copies run in between the trainer's kernels."""
_idle: defaultdict[torch.device, list[int]] = defaultdict(list)
"""The handles of streams that are not in use. torch's allocator remembers streams, so none is
ever destroyed."""


@cache
def linked(name: str) -> Any:
    """A function of cudart or NCCL, found as torch finds it: a preloaded library comes first."""
    for library in (None, torch._C.__file__):
        function = getattr(ctypes.CDLL(library), name, None)
        if function:
            return function
    raise OSError(f"this build of torch does not expose {name}")


def _create(device: torch.device) -> int:
    """Make a new stream, and return its handle."""
    name = "hipStreamCreateWithPriority" if torch.version.hip else "cudaStreamCreateWithPriority"
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        code = linked(name)(ctypes.byref(handle), _NON_BLOCKING, _HIGH_PRIORITY)
        if code:
            raise RuntimeError(f"{name} gave error {code} on {device}")
    return handle.value or 0


class _LentStream(torch.cuda.ExternalStream):
    """A stream that returns its handle to the idle ones when it is dropped.

    `weakref.finalize` cannot do that, since torch 2.11 leaves weak references to streams dangling.
    """

    give_back: Callable[[], None]

    def __del__(self) -> None:
        self.give_back()


def own_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream that nobody else is given for as long as the result lives."""
    try:
        handle = _idle[device].pop()
    except IndexError:
        handle = _create(device)
    stream = _LentStream(handle, device)  # type: ignore[no-untyped-call]
    stream.give_back = partial(_idle[device].append, handle)
    return stream


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Make a stream and its device current.

    `torch.cuda.stream` alone makes a context on the thread's device, which at first is GPU 0.
    """
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield
