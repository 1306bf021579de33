"""Keeps storages from being freed in place, as offloading does, while another thread uses them.

A reference does not prevent that, and torch has no lock for it. So while anything is pinned, the
methods that move a storage's memory are wrapped. They leave storages that are not pinned as they
would be, and pinning costs the same for any number of storages.

To shrink a pinned storage is put off until its last pin has gone. Meanwhile the storage reports the
size that it was asked to take, because code such as FSDP's allocates only a storage that it finds
empty. Any other move is refused.
"""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from pydist.core.errors import PydistError

_REFUSAL = "a started sync holds this storage, so it cannot move; call wait() first"

_lock = threading.RLock()
_pins: list["Pin"] = []
_resized: dict[int, "_Resized"] = {}
"""The pinned storages that have been asked to take another size, by id."""
_shadowed: dict[tuple[type, str], Any] = {}
"""What each class had under a name that is now wrapped, or None if it inherited the method."""


class _Resized(UntypedStorage):
    """The class of a pinned storage while it has more memory than its owner has asked for."""

    wanted_bytes: int

    def nbytes(self) -> int:
        return self.wanted_bytes

    def size(self) -> int:
        return self.wanted_bytes

    def __len__(self) -> int:
        return self.wanted_bytes


def _held_bytes(storage: UntypedStorage) -> int:
    """The size of a storage's memory, whatever size it reports."""
    return UntypedStorage.nbytes(storage)


def _is_pinned(storage: UntypedStorage) -> bool:
    return any(id(storage) in pin.places for pin in list(_pins))


def _put_off_resize(storage: Any, nbytes: int) -> None:
    """Make a pinned storage report a new size, while it keeps its memory. It cannot grow."""
    if nbytes > _held_bytes(storage):
        raise PydistError(_REFUSAL)
    if id(storage) not in _resized and nbytes == _held_bytes(storage):
        return
    storage.wanted_bytes = nbytes
    storage.__class__ = _Resized
    _resized[id(storage)] = storage


def _resize_now(storage: Any) -> None:
    """Carry out a resize that was put off."""
    wanted_bytes = storage.wanted_bytes
    storage.__class__ = UntypedStorage
    del storage.wanted_bytes
    if wanted_bytes != storage.nbytes():
        storage.resize_(wanted_bytes)


def _make_room(tensor: Tensor, numel: int) -> None:
    """A tensor that is resized past the end of its storage resizes that storage too."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return
    if tensor.layout != torch.strided or not numel:
        return
    storage = tensor.untyped_storage()
    end_bytes = (tensor.storage_offset() + numel) * tensor.itemsize
    if end_bytes > storage.nbytes() and _is_pinned(storage):
        _put_off_resize(storage, int(end_bytes))


def _wrap() -> None:
    """Replace the methods of tensors and storages that can move a storage's memory."""
    resize_storage = UntypedStorage.resize_
    share_storage = UntypedStorage.share_memory_
    resize_tensor = Tensor.resize_
    resize_tensor_as = Tensor.resize_as_

    def storage_resize_(storage: UntypedStorage, nbytes: int) -> object:
        with _lock:
            if not (_is_pinned(storage) and storage.resizable()):
                return resize_storage(storage, nbytes)
            _put_off_resize(storage, nbytes)
            return storage

    def storage_share_memory_(storage: UntypedStorage) -> object:
        with _lock:
            if _is_pinned(storage) and not storage.is_shared():
                raise PydistError(_REFUSAL)
            return share_storage(storage)

    def tensor_resize_(tensor: Tensor, *size: Any, **options: Any) -> Tensor:
        # Resizing a meta tensor lets torch read the arguments, in whichever form they are.
        resized = resize_tensor(torch.empty(0, device="meta"), *size, **options)
        with _lock:
            _make_room(tensor, resized.numel())
            return resize_tensor(tensor, *size, **options)

    def tensor_resize_as_(tensor: Tensor, the_template: Tensor, **options: Any) -> Tensor:
        with _lock:
            _make_room(tensor, the_template.numel())
            return resize_tensor_as(tensor, the_template, **options)

    wrappers: dict[tuple[type, str], object] = {
        (UntypedStorage, "resize_"): storage_resize_,
        (UntypedStorage, "share_memory_"): storage_share_memory_,
        (Tensor, "resize_"): tensor_resize_,
        (Tensor, "resize_as_"): tensor_resize_as_,
    }
    for (owner, name), wrapper in wrappers.items():
        _shadowed[owner, name] = vars(owner).get(name)
        setattr(owner, name, wrapper)


def _unwrap() -> None:
    while _shadowed:
        (owner, name), original = _shadowed.popitem()
        if original is None:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


class Pin:
    """Keeps some storages' memory in place, until `release` is called."""

    def __init__(self, storages: Sequence[UntypedStorage]) -> None:
        self.storages = storages
        with _lock:
            # The garbage collector may release another pin at any moment, so this one counts first.
            _pins.append(self)
            if not _shadowed:
                _wrap()

    @cached_property
    def places(self) -> dict[int, int]:
        """A position of each storage, by its id."""
        return dict(zip(map(id, self.storages), range(len(self.storages)), strict=True))

    def resized(self) -> list[int]:
        """The positions of the storages that have been asked to take another size."""
        with _lock:
            return sorted(self.places[key] for key in list(_resized) if key in self.places)

    def release(self) -> None:
        """Let the storages go, and resize those that were waiting for their last pin."""
        with _lock:
            _pins.remove(self)
            if not _pins:
                _unwrap()
            for key, storage in _resized.copy().items():
                if not _is_pinned(storage) and _resized.pop(key, None) is not None:
                    _resize_now(storage)
