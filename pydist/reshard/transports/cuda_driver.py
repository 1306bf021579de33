"""The CUDA driver's own calls for sharing memory. Each raises OSError when it fails.

Sharing through torch costs ten times as much, and holds a freed block until its exporter collects
it. Memory from this module is given back as soon as its tensor dies, so whoever uses it must wait
for their CUDA stream before dropping the tensor.
"""

import ctypes
import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from pydist.copy.storage import adopt
from pydist.core.geometry.partition import round_up
from pydist.shell.background import run_or_defer

_HANDLE_BYTES = 64
_BLOCK_BYTES = 2 << 20
"""Smaller allocations are packed together, and a handle would reach all of them."""


def _driver() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise OSError(f"CUDA IPC needs the package cuda-bindings ({error})") from error


def _call(name: str, *arguments: object) -> Any:
    """Call a function of the driver, and return its results without the status."""
    try:
        status, *results = getattr(_driver(), name)(*arguments)
    except RuntimeError as error:
        raise OSError(f"{name} failed: {error}") from error
    if status:
        raise OSError(f"{name} gave {status.name}")
    return results[0] if len(results) == 1 else results


@cache
def _context(index: int) -> object:
    """The primary context of a device, which is the one that torch uses."""
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


@contextmanager
def _context_of(device: torch.device) -> Iterator[None]:
    """Make a device's context current in this thread, without changing torch's current device."""
    _call("cuCtxPushCurrent", _context(device.index or 0))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


def _give_back(function: str, address: int, device: torch.device) -> None:
    """Free or unmap memory with one of the driver's functions.

    That waits for the whole device, so a background thread leaves the call to the user's thread.
    """

    def call() -> None:
        with suppress(OSError), _context_of(device):
            _call(function, address)

    run_or_defer(call)


class StagingReserve:
    """Memory for a sync in the background, which the user's thread allocates beforehand.

    An allocation keeps the kernels before it from running beside those after it. In a background
    thread, beside the user's own collectives, that can deadlock.
    """

    def __init__(self) -> None:
        self._wanted: list[tuple[int, torch.device]] = []
        """The size and the device of all that the last sync allocated."""
        self._ready: dict[tuple[int, torch.device], list[Tensor]] = {}

    def fill(self) -> None:
        """Allocate what the last sync did, as far as there is room."""
        with suppress(OSError):
            for wanted in self._wanted:
                self._ready.setdefault(wanted, []).append(_allocate(*wanted))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The block of one sync, in which `allocate` takes from here. What is left is freed."""
        self._wanted = []
        token = _reserve.set(self)
        try:
            yield
        finally:
            _reserve.reset(token)
            self._ready = {}

    def take(self, nbytes: int, device: torch.device) -> Tensor:
        self._wanted.append((nbytes, device))
        ready = self._ready.get((nbytes, device))
        return ready.pop() if ready else _allocate(nbytes, device)


_reserve: ContextVar[StagingReserve | None] = ContextVar("reserve", default=None)


def allocate(nbytes: int, device: torch.device) -> Tensor:
    """Allocate outside torch's allocator, so the memory can be shared and no cache keeps it."""
    reserve = _reserve.get()
    return reserve.take(nbytes, device) if reserve else _allocate(nbytes, device)


def _allocate(nbytes: int, device: torch.device) -> Tensor:
    rounded_bytes = round_up(nbytes, _BLOCK_BYTES)
    with _context_of(device):
        try:
            address = int(_call("cuMemAlloc", rounded_bytes))
        except OSError:
            torch.cuda.empty_cache()
            address = int(_call("cuMemAlloc", rounded_bytes))
    return adopt(address, nbytes, device, partial(_give_back, "cuMemFree", address, device))


def _attribute(name: str, address: int) -> int:
    attribute = getattr(_driver().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    return int(_call("cuPointerGetAttribute", attribute, address))


@lru_cache(maxsize=1 << 14)
def _export(buffer_id: int, base: int) -> str:
    """An allocation's id and IPC handle, as text.

    The id is part of the cache's key, since the driver reuses an address but never an id.
    """
    if not _attribute("IS_LEGACY_CUDA_IPC_CAPABLE", base):
        raise OSError("it is in memory with no IPC handle, such as torch's expandable segments")
    handle = _call("cuIpcGetMemHandle", base)
    return f"{buffer_id} {ctypes.string_at(handle.getPtr(), _HANDLE_BYTES).hex()}"


def allocation_at(address: int, device: torch.device) -> tuple[str, int, int]:
    """The allocation around an address: a handle that no other has had, its start and its size."""
    with _context_of(device):
        base, nbytes = map(int, _call("cuMemGetAddressRange", address))
        return _export(_attribute("BUFFER_ID", address), base), base, nbytes


def open_handle(text: str, nbytes: int, device: torch.device) -> Tensor:
    """Map an allocation of another process, whose GPU may be another or hidden from this one."""
    _, _, digits = text.partition(" ")
    handle = _driver().CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), bytes.fromhex(digits).ljust(_HANDLE_BYTES), _HANDLE_BYTES)
    with _context_of(device):
        flags = _driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        address = int(_call("cuIpcOpenMemHandle", handle, flags))
    close = partial(_give_back, "cuIpcCloseMemHandle", address, device)
    return adopt(address, nbytes, device, close)
