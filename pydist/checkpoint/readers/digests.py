"""The digests of a training state's tensor files: how a writer makes them, and a reader checks.

A file is digested in blocks, so that a rank checks only the blocks that it reads, in any layout,
through the same mapping from which it then copies. Each file has a random seed, which only the
state's listing knows. So a file from another place or another save does not pass, even together
with its digests.

A check is one more pass over the bytes, since it must end before the first write. So a process that
loads the same untouched file again within a few minutes does not repeat it. A bucket's blocks are
checked as they arrive, every time.
"""

import os
import re
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pydist import _native
from pydist.checkpoint.formats.file_names import INDEX
from pydist.checkpoint.formats.stored import StoredTensors
from pydist.checkpoint.formats.training_state import (
    DIGEST_BLOCK_BYTES,
    DIGEST_BYTES,
    TOP_FOLDER,
    FileDigests,
)
from pydist.checkpoint.readers.base import CheckpointReader, RowRanges
from pydist.checkpoint.readers.huggingface import (
    SafetensorsReader,
    current_state,
    read_folder,
    read_listing,
)
from pydist.checkpoint.readers.mapping import MappedFiles
from pydist.checkpoint.storage.base import ignoring_damage
from pydist.checkpoint.storage.maps import RemoteMap, blocks_in, spans_of
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.storage.stamps import changed_files
from pydist.core.errors import PydistError
from pydist.core.geometry.partition import ceil_div
from pydist.core.geometry.views import Ints, indices_by_key
from pydist.core.layouts.kinds.unsharded import Reading
from pydist.core.layouts.layout import Layout
from pydist.reshard.executor.unsharded import source_of

_DIGEST = np.dtype(f"<u{DIGEST_BYTES}")
_SHARD_NUMBER = re.compile(r"model-(\d+)-of-")
_WAY_OUT = "restore the folder from a copy, or resume from another save"
_TRUSTED_SECONDS = 300
"""How long a check holds. A disk's own decay changes no timestamp, so it must not hold for ever."""
_CLOCK_TICK_SECONDS = 2
"""A file that has changed more recently could change again, and keep the same timestamps."""


def _digest_blocks(
    data: NDArray[np.uint8], numbers: NDArray[np.integer], seed: int
) -> NDArray[np.uint64]:
    """The digests of the blocks of `data` that have those numbers."""
    threads = torch.get_num_threads()
    return _native.block_digests(data, DIGEST_BLOCK_BYTES, numbers.astype(np.uintp), seed, threads)


class FileDigester:
    """Digests one file, whose bytes come in order and in pieces of any size."""

    def __init__(self) -> None:
        self.seed = secrets.randbits(53)  # Any reader of JSON keeps so many bits.
        self.table = bytearray()
        """The digests so far, as they are stored."""
        self._unfinished_block = np.empty(0, np.uint8)

    def add(self, data: NDArray[np.uint8], *, is_last: bool) -> None:
        """Digest the file's next bytes. A block that they leave unfinished waits for the rest."""
        if len(self._unfinished_block):
            lacking_bytes = DIGEST_BLOCK_BYTES - len(self._unfinished_block)
            block = np.concatenate([self._unfinished_block, data[:lacking_bytes]])
            self._digest(block, is_last=is_last)
            data = data[lacking_bytes:]
        if len(data):
            self._digest(data, is_last=is_last)

    def _digest(self, data: NDArray[np.uint8], *, is_last: bool) -> None:
        """Digest the whole blocks of `data`, which begins on a block, and keep what is left."""
        count = len(data) // DIGEST_BLOCK_BYTES
        if is_last:
            count = ceil_div(len(data), DIGEST_BLOCK_BYTES)
        digests = _digest_blocks(data, np.arange(count), self.seed)
        self.table += digests.astype(_DIGEST).tobytes()
        self._unfinished_block = data[count * DIGEST_BLOCK_BYTES :].copy()


class _RecentCheck(NamedTuple):
    """How much of one file this process has found whole, and since when."""

    began: float
    """When the first block was checked, by the monotonic clock."""
    is_checked: NDArray[np.bool_]
    """For each block of a file, whether it has been found whole."""


_recent_checks: dict[object, _RecentCheck] = {}


def _blocks_checked(
    paths: Sequence[StoredPath], listed: FileDigests, count: int
) -> NDArray[np.bool_]:
    """The flags of which of a file's `count` blocks need no check. The caller updates them.

    `paths` are the file's and its digest table's. If either has changed, the flags start afresh.
    """
    now = time.monotonic()
    for key, check in list(_recent_checks.items()):
        if now - check.began > _TRUSTED_SECONDS:
            _recent_checks.pop(key, None)

    fresh = _RecentCheck(now, np.zeros(count, bool))
    stamps = []
    for path in paths:
        status = os.stat(path)
        if time.time() - status.st_ctime < _CLOCK_TICK_SECONDS:
            return fresh.is_checked
        stamps.append((status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
    return _recent_checks.setdefault((listed, count, *stamps), fresh).is_checked


class _FileChecker:
    """Checks the blocks of one mapped file: a disk's when it is asked, a bucket's on arrival."""

    def __init__(
        self, path: StoredPath, listed: FileDigests, state_folder: StoredPath, maps: MappedFiles
    ) -> None:
        self._path = path
        self._file = maps[path]
        self._seed = listed.seed
        self._table_path = state_folder / listed.table
        self._way_out = _WAY_OUT
        if path.parent == state_folder.parent:
            self._way_out += f". If the change is meant, give load_checkpoint the path of {INDEX}"

        count = ceil_div(len(self._file.data), DIGEST_BLOCK_BYTES)
        table = maps[self._table_path]
        own_part = range(listed.first * DIGEST_BYTES, (listed.first + count) * DIGEST_BYTES)
        if len(table.data) < own_part.stop:
            raise PydistError(f"{self._table_path} has been cut short; {_WAY_OUT}")
        self._digests = table.data[own_part.start : own_part.stop].view(_DIGEST)

        address = self._digests.ctypes.data
        self.table_addresses = range(address, address + self._digests.nbytes)
        """In a bucket, these must be fetched before any of the file's blocks."""

        if isinstance(self._file, RemoteMap):
            self._file.check_blocks(DIGEST_BLOCK_BYTES, self._check_blocks)
        else:
            self._is_checked = _blocks_checked([path, self._table_path], listed, count)

    @property
    def has_unchecked(self) -> bool:
        """Whether `check` may have anything to do."""
        return not self._file.is_remote and not self._is_checked.all()

    def check(self, spans: Ints) -> None:
        """Refuse damage in the blocks that have those bytes, unless their arrival will."""
        if self._file.is_remote:
            return
        numbers = blocks_in(spans, DIGEST_BLOCK_BYTES)
        numbers = numbers[~self._is_checked[numbers]]
        self._check_blocks(numbers)
        self._is_checked[numbers] = True

    def _check_blocks(self, numbers: NDArray[np.int64]) -> None:
        found = _digest_blocks(self._file.data, numbers, self._seed)
        damaged = numbers[found != self._digests[numbers]]
        if len(damaged):
            raise PydistError(
                f"{self._path} is damaged: the block at byte {damaged[0] * DIGEST_BLOCK_BYTES} "
                f"does not have the digest that {self._table_path.name} records; {self._way_out}"
            )


def _spans_of(stored: StoredTensors, wanted: RowRanges) -> tuple[Ints, Ints]:
    """For each of the wanted tensors that is stored, its file's number, and its rows' bytes."""
    names = list(filter(stored.headers.__contains__, wanted))
    places = stored.places_of(names)
    cuts: list[int] = []  # A tensor that is wanted whole counts as one row.
    for name in names:
        rows = wanted[name]
        shape, _ = stored.headers[name]
        cuts += (0, 1, 1) if rows is None else (rows.start, rows.stop, max(shape[0], 1))
    first_row, end_row, row_count = np.array(cuts, np.int64).reshape(-1, 3).T
    row_bytes = places.nbytes // row_count
    begins = places.offset_bytes + first_row * row_bytes
    ends = places.offset_bytes + end_row * row_bytes
    return places.file, np.column_stack([begins, ends])


@dataclass
class _Announcement:
    """The one mutable field of a frozen reader."""

    is_made: bool = False
    """Whether a `hold` has said, and has checked, all that the next `source` is read for."""


@dataclass(frozen=True, eq=False)
class _DigestCheckingReader(SafetensorsReader):
    """Reads safetensors files, and checks each block's digest before it hands the block out."""

    checkers: Mapping[StoredPath, _FileChecker]
    """The checker of each file. A state of format 1 has no digests, and so none."""
    announcement: _Announcement = field(default_factory=_Announcement)

    def _check(self, wanted: RowRanges) -> None:
        if not any(checker.has_unchecked for checker in self.checkers.values()):
            return
        files, spans = _spans_of(self.stored, wanted)
        for file, rows in indices_by_key(files):
            self.checkers[self.stored.files[file]].check(spans[rows])

    def hold(self, wanted: RowRanges) -> None:
        self._check(wanted)
        self.announcement.is_made = True

    def source(self, reading: Reading, ranks: Iterable[int]) -> tuple[Layout, dict[str, Tensor]]:
        names = reading.names.values()
        if not self.announcement.is_made:
            self._check(dict.fromkeys(names))
        self.announcement.is_made = False
        views = self.maps.views({name: self.stored[name] for name in names})
        return source_of(views, reading, ranks, self.pager)

    def source_to_load(
        self, reading: Reading, ranks: Iterable[int]
    ) -> tuple[Layout, dict[str, Tensor]]:
        if not self.announcement.is_made:
            return self.source(reading, ranks)
        source = super().source_to_load(reading, ranks)
        self.announcement.is_made = False
        return source

    def whole(self) -> Mapping[str, Tensor]:
        self._check(dict.fromkeys(self.stored))
        return self.maps.views(self.stored)

    def require_unchanged(self) -> None:
        """The files were mapped when they were opened, so no later save can change them."""


def _digests_of(path: StoredPath, digests: Sequence[FileDigests]) -> FileDigests:
    """A shard's own digests, by the number in its name."""
    match = _SHARD_NUMBER.match(path.name)
    if match is None or not 1 <= int(match[1]) <= len(digests):
        raise PydistError(f"{path} was not saved with the training state; {_WAY_OUT}")
    return digests[int(match[1]) - 1]


def checked_tensors(
    folder: StoredPath, digests: Sequence[FileDigests] | None, state_folder: StoredPath
) -> CheckpointReader:
    """One of a state's folders of tensors, whose bytes are checked before they are handed out."""
    config, stored = read_folder(folder)
    if stored is None:
        raise PydistError(f"{folder} has no safetensors file; {_WAY_OUT}")

    # A file's header ends where its first tensor begins. It is checked now, as it is used now.
    header_bytes = {
        stored.files[file]: int(stored.places.offset_bytes[rows].min())
        for file, rows in indices_by_key(stored.places.file)
    }
    stamps = {file: file.stamp() for file in header_bytes}
    maps = MappedFiles()
    checkers = {}
    addresses = []
    for file, nbytes in header_bytes.items():
        address = maps[file].data.ctypes.data
        if digests is not None:
            checkers[file] = _FileChecker(file, _digests_of(file, digests), state_folder, maps)
            checkers[file].check(spans_of([range(nbytes)]))
            addresses.append(range(address, address + nbytes))
    maps.fetch(spans_of([checker.table_addresses for checker in checkers.values()]))
    maps.fetch(spans_of(addresses))
    files = frozenset(stamps)
    return _DigestCheckingReader(
        config, stored.headers, files, stored, checkers, stamps=stamps, maps=maps
    )


def with_states_digests(reader: CheckpointReader, path: StoredPath) -> CheckpointReader:
    """The checkpoint at `path`, checked by its training state's digests if it has such a state."""
    state = None
    all_digests = None
    with ignoring_damage():  # The model is of use even where the state is broken or removed.
        state = current_state(path) if path.is_dir() else None
        all_digests = read_listing(state).digests if state else None
    if state is None or all_digests is None or TOP_FOLDER not in all_digests:
        return reader

    # If a save lands meanwhile, the caller learns that from the stamps of `reader`.
    try:
        checking_reader = checked_tensors(path, all_digests[TOP_FOLDER], state)
    except PydistError:
        if changed_files(reader.stamps):
            return reader
        raise
    if changed_files(reader.stamps):
        return reader
    return replace(checking_reader, stamps=reader.stamps)
