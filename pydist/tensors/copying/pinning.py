"""Keeps storages from being freed in place, as offloading does, while another thread uses them.

A reference does not prevent that, and torch has no lock for it. So while anything is pinned, two
methods of `UntypedStorage` are wrapped: shrinking is put off until the last pin has gone, and other
moves are refused. Pinning costs the same for any number of storages.
"""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from unittest import mock

from torch import UntypedStorage

from pydist.core.errors import PydistError

_lock = threading.RLock()
_pins: list["Pin"] = []
_wanted_bytes: dict[int, tuple[UntypedStorage, int]] = {}
"""The sizes that pinned storages have been asked to take, by id."""
_wrapping = ExitStack()
_REFUSAL = "a started sync holds this storage, so it cannot move; call wait() first"


def _is_pinned(storage: UntypedStorage) -> bool:
    return any(id(storage) in pin.places for pin in _pins)


def _wrap() -> None:
    resize, share = UntypedStorage.resize_, UntypedStorage.share_memory_

    def resize_(storage: UntypedStorage, nbytes: int) -> object:
        with _lock:
            if not _is_pinned(storage):
                return resize(storage, nbytes)
            if nbytes > storage.nbytes():
                raise PydistError(_REFUSAL)
            _wanted_bytes[id(storage)] = storage, nbytes
            return storage

    def share_memory_(storage: UntypedStorage) -> object:
        with _lock:
            if _is_pinned(storage) and not storage.is_shared():
                raise PydistError(_REFUSAL)
            return share(storage)

    _wrapping.enter_context(
        mock.patch.multiple(UntypedStorage, resize_=resize_, share_memory_=share_memory_)
    )


class Pin:
    def __init__(self, storages: Sequence[UntypedStorage]) -> None:
        self.storages = storages
        with _lock:
            if not _pins:
                _wrap()
            _pins.append(self)

    @cached_property
    def places(self) -> dict[int, int]:
        """A position of each storage, by its id."""
        return dict(zip(map(id, self.storages), range(len(self.storages)), strict=True))

    def resized(self) -> list[int]:
        """The positions of those of which that has been asked."""
        with _lock:
            return sorted(self.places[key] for key in _wanted_bytes if key in self.places)

    def release(self) -> None:
        with _lock:
            _pins.remove(self)
            if not _pins:
                _wrapping.close()
            for storage, nbytes in [x for x in _wanted_bytes.values() if not _is_pinned(x[0])]:
                del _wanted_bytes[id(storage)]
                if storage.resizable():
                    storage.resize_(nbytes)
