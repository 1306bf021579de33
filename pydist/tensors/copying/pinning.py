"""Keeps storages from being freed in place, as offloading does, while another thread uses them.

A reference does not prevent that, and torch has no lock for it. So the storage's own methods are
shadowed: shrinking is put off until the last pin has gone, and other moves are refused.
"""

import threading
from collections.abc import Iterable
from typing import NoReturn

from torch import UntypedStorage

from pydist.core.errors import PydistError

_lock = threading.RLock()
_SHADOWED = ("resize_", "share_memory_")


def _refuse(*_: object, **__: object) -> NoReturn:
    raise PydistError("a started sync holds this storage, so it cannot move; call wait() first")


class _Pin:
    """Stands in for `resize_`."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage, self.count = storage, 0
        self.wanted_bytes: int | None = None

    def __call__(self, nbytes: int) -> UntypedStorage:
        if nbytes > self.storage.nbytes():
            _refuse()
        self.wanted_bytes = nbytes
        return self.storage


def pin(storages: Iterable[UntypedStorage]) -> None:
    with _lock:
        for storage in storages:
            if "resize_" not in (attributes := vars(storage)):
                attributes["resize_"] = _Pin(storage)
                if not storage.is_shared():
                    attributes["share_memory_"] = _refuse
            attributes["resize_"].count += 1


def was_resized(storage: UntypedStorage) -> bool:
    """Whether that has been asked of a pinned storage."""
    return vars(storage)["resize_"].wanted_bytes is not None


def unpin(storages: Iterable[UntypedStorage]) -> None:
    with _lock:
        for storage in storages:
            (held := vars(storage)["resize_"]).count -= 1
            if not held.count:
                for name in _SHADOWED:
                    vars(storage).pop(name, None)
                if held.wanted_bytes is not None and storage.resizable():
                    storage.resize_(held.wanted_bytes)
