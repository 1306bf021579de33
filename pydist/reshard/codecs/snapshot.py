"""A host copy of what the other end should hold, and the patches that bring it up to date.

A delta run keeps a snapshot of each page that it sends. A `Publisher` keeps one of each tensor that
it writes, and whoever reads published versions rebuilds the tensors in one. The format of a patch
is in docs/delta.md, and the Rust module codes it.
"""

import mmap
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pydist import _native
from pydist.copy.memory import CPU, as_array
from pydist.copy.storage import empty
from pydist.core.errors import PydistError
from pydist.core.geometry.partition import round_up
from pydist.core.geometry.views import Ints

_Key = TypeVar("_Key")
Bytes: TypeAlias = NDArray[np.uint8]
WordForm: TypeAlias = tuple[int, int, int]
"""A dtype as `form_of` gives it: a word's bytes, and its exponent's lowest bit and bit count."""

_CACHE_LINE_BYTES = 64
_MAP_NORESERVE = 0x4000


def digest_of(data: Bytes) -> int:
    """A 64-bit digest of some bytes, taken as words of four and then any that are left."""
    whole_bytes = len(data) // 4 * 4
    words = _native.digest(data[:whole_bytes], 4, 0)
    tail = _native.digest(data[whole_bytes:], 1, whole_bytes)
    return (words + tail) % (1 << 64)


def apply_patch(page: Bytes, patch: bytes, form: WordForm) -> NDArray[np.uint32]:
    """Patch a page in place, and return the positions of the words that have changed.

    A patch that was made for other values gives a wrong page or raises PydistError, so the caller
    must compare digests afterwards.
    """
    return _native.apply_patch(page, patch, form)


class PageChange(NamedTuple):
    """How a page's new values differ from its old ones."""

    patch: bytes | None
    """Empty if nothing has changed, and None if a patch would not pay."""
    changed_words: int
    positions: NDArray[np.uint32]
    """Those of the words that have changed."""


class Snapshot(Generic[_Key]):
    """Byte arrays on the host, by key, which begin as zeros."""

    def __init__(self, sizes_bytes: Mapping[_Key, int], *, is_sparse: bool = False) -> None:
        """A sparse snapshot takes memory only where it is written, and can give that back.

        Any other takes it all at once, on huge pages where Linux offers them.
        """
        alignment = mmap.PAGESIZE if is_sparse else _CACHE_LINE_BYTES
        self._spans: dict[_Key, slice] = {}
        total_bytes = 0
        for key, nbytes in sizes_bytes.items():
            self._spans[key] = slice(total_bytes, total_bytes + nbytes)
            total_bytes = round_up(total_bytes + nbytes, alignment)

        self._map: mmap.mmap | None = None
        if is_sparse:
            try:
                self._map = mmap.mmap(-1, total_bytes or 1, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            except (OSError, OverflowError) as error:
                raise PydistError(
                    f"there is no room for a model of {total_bytes} bytes: {error}"
                ) from None
            self._memory = torch.frombuffer(self._map, dtype=torch.uint8)
        else:
            self._memory = empty(total_bytes or 1, torch.uint8, CPU).zero_()
        self.array = as_array(self._memory)
        """All the entries. `begin_of` says where each is."""

    def begin_of(self, key: _Key) -> int:
        """The first byte of one entry in `array`."""
        return int(self._spans[key].start)

    def data(self, key: _Key) -> Bytes:
        """The bytes of one entry, in place."""
        return self.array[self._spans[key]]

    def tensor(self, key: _Key) -> Tensor:
        """The bytes of one entry, in place, as a tensor."""
        return self._memory[self._spans[key]]

    def digests(self, spans: Ints, word_bytes: int) -> NDArray[np.uint64]:
        """The checksum of each span of `array`: a first byte, a size, and a position in bytes."""
        in_array = np.column_stack([np.zeros(len(spans), np.int64), spans])
        buffers = _native.Buffers([self.array])
        return _native.digests(buffers, in_array, word_bytes, torch.get_num_threads())

    def advance(self, key: _Key, begin_bytes: int, new: Bytes, form: WordForm) -> PageChange:
        """Bring one page of an entry to new values, and return its patch.

        `new` is used up: at the positions returned, it is left with the old values. Threads may
        advance different pages at once.
        """
        page = self.data(key)[begin_bytes : begin_bytes + len(new)]
        return PageChange(*_native.make_patch(page, new, form))

    def discard(self, key: _Key, begin_bytes: int, end_bytes: int) -> None:
        """Give back a part of an entry of a sparse snapshot. It must begin on a page of memory."""
        assert self._map is not None
        if begin_bytes < end_bytes:
            offset = self._spans[key].start + begin_bytes
            self._map.madvise(mmap.MADV_DONTNEED, offset, end_bytes - begin_bytes)
