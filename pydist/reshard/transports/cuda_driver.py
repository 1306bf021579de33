"""The CUDA driver's own calls for sharing memory. Each raises OSError.

torch's way costs ten times as much, and holds a freed block until its exporter collects it. Memory
from here is given back when its tensor dies, so whoever uses it must wait for their stream first.
"""

import ctypes
import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from pydist.copy.storage import adopt
from pydist.core.geometry.partition import round_up
from pydist.shell.background import in_callers_thread

_HANDLE_BYTES = 64
_BLOCK_BYTES = 2 << 20
"""Smaller allocations are packed together, and a handle would reach all of them."""


def _driver() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise OSError(f"CUDA IPC needs the package cuda-bindings ({error})") from error


def _call(name: str, *arguments: object) -> Any:
    try:
        status, *results = getattr(_driver(), name)(*arguments)
    except RuntimeError as error:
        raise OSError(f"{name} failed: {error}") from error
    if status:
        raise OSError(f"{name} gave {status.name}")
    return results[0] if len(results) == 1 else results


@cache
def _context(index: int) -> object:
    """The one that torch uses."""
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


@contextmanager
def _on(device: torch.device) -> Iterator[None]:
    _call("cuCtxPushCurrent", _context(device.index or 0))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


def _end(name: str, address: int, device: torch.device) -> None:
    def end() -> None:
        with suppress(OSError), _on(device):
            _call(name, address)

    in_callers_thread(end)


def allocate(nbytes: int, device: torch.device) -> Tensor:
    """Outside torch's allocator, so it can always be shared, and no cache keeps it."""
    with _on(device):
        try:
            address = int(_call("cuMemAlloc", size := round_up(nbytes, _BLOCK_BYTES)))
        except OSError:
            torch.cuda.empty_cache()
            address = int(_call("cuMemAlloc", size))
    return adopt(address, nbytes, device, partial(_end, "cuMemFree", address, device))


def _attribute(name: str, address: int) -> int:
    attribute = getattr(_driver().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    return int(_call("cuPointerGetAttribute", attribute, address))


@lru_cache(maxsize=1 << 14)
def _export(number: int, base: int) -> str:
    """A freed allocation's address is used again, but its number never is."""
    if not _attribute("IS_LEGACY_CUDA_IPC_CAPABLE", base):
        raise OSError("it is in memory with no IPC handle, such as torch's expandable segments")
    handle = _call("cuIpcGetMemHandle", base)
    return f"{number} {ctypes.string_at(handle.getPtr(), _HANDLE_BYTES).hex()}"


def allocation_at(address: int, device: torch.device) -> tuple[str, int, int]:
    """A handle that no other allocation has ever had, the start and the size."""
    with _on(device):
        base, nbytes = map(int, _call("cuMemGetAddressRange", address))
        return _export(_attribute("BUFFER_ID", address), base), base, nbytes


def open_handle(text: str, nbytes: int, device: torch.device) -> Tensor:
    """The owner's GPU may be another, or hidden from this process."""
    handle, raw = _driver().CUipcMemHandle(), bytes.fromhex(text.partition(" ")[2])
    ctypes.memmove(handle.getPtr(), raw.ljust(_HANDLE_BYTES), _HANDLE_BYTES)
    with _on(device):
        lazy = _driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        address = int(_call("cuIpcOpenMemHandle", handle, lazy))
    return adopt(address, nbytes, device, partial(_end, "cuIpcCloseMemHandle", address, device))
