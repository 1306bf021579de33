"""The two interfaces of this package: `Storage` moves bytes, and `Commit` makes them visible."""

import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import ClassVar, NamedTuple, TypeAlias

from pydist.checkpoint.formats.versions import MANIFESTS
from pydist.core.errors import PydistError

PathLike: TypeAlias = str | os.PathLike[str]

REQUEST_BYTES = 8 << 20
REQUESTS_AT_ONCE = 8


class FileInfo(NamedTuple):
    """What a listing says of one file."""

    nbytes: int
    changed: object
    """A time or a tag, which differs once the file has been replaced."""


class RangeRead(NamedTuple):
    """A request to fill a buffer with a file's bytes, from an offset on."""

    key: str
    offset_bytes: int
    into: memoryview


class FileStream(ABC):
    """A new file that is written once, from start to end. That is all that an S3 mount allows."""

    @abstractmethod
    def append(self, data: memoryview) -> None:
        """Write the next bytes. All but the last append are whole multiples of `BLOCK_BYTES`."""

    @abstractmethod
    def finish(self) -> None:
        """Make the contents durable, and close the file."""

    @abstractmethod
    def abandon(self) -> None:
        """Close the file after a failure. This never raises."""


class Storage(ABC):
    """A folder, a bucket or a hub model, whose files are named by keys.

    To read, any rank calls these, with no regard to the others:
        1. `folders` and `files`, to see what is there.
        2. `read` for a small file, or `fill` for many ranges at once.

    To publish a version:
        1. `require_exclusive_writes`, once, before the first version.
        2. Each writing rank: `write`, for each of its files.
        3. Rank 0, once all ranks have agreed that they are done: a `Commit`, which calls `create`.
        4. Rank 0: `remove`, for the versions that are no longer needed.

    To save a checkpoint or a training state:
        1. Rank 0 opens a `TempDir`, and tells the others of it.
        2. Each writing rank: `open_stream` for each of its shards, and `stage` for small files.
        3. Rank 0, once all ranks have agreed that they are done: `sync`, and then a `Commit`.

    The calls for reading and publishing raise a `PydistError` that names the file and the cause.
    The calls for saving raise the system's own `OSError`, so that a caller can tell a full disk.
    """

    EXCLUSIVE_WRITES: ClassVar[str]
    """The feature that `create` relies on, for messages."""

    def __init__(self, name: str) -> None:
        self.name = name.rstrip("/")

    def path(self, key: str) -> str:
        """A file's full name, for messages."""
        return f"{self.name}/{key}"

    # Reading.

    @abstractmethod
    def files(self, folder: str) -> dict[str, FileInfo]:
        """The files directly in a folder, by name. A folder that does not exist has none."""

    @abstractmethod
    def folders(self) -> list[str]:
        """The names of the folders at the top of the storage."""

    @abstractmethod
    def read(self, key: str, offset_bytes: int, nbytes: int) -> memoryview:
        """A range of a file's bytes. The result is shorter if the file ends first."""

    def fill(self, reads: Iterable[RangeRead]) -> None:
        """Carry out many reads, in a few parallel requests of a size that suits a bucket."""
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            list(pool.map(self._fill_adjacent, _group_into_requests(reads)))

    def _fill_adjacent(self, reads: list[RangeRead]) -> None:
        """Carry out reads that follow one another in one file, with one request."""
        key = reads[0].key
        begin = reads[0].offset_bytes
        nbytes = sum(len(read.into) for read in reads)
        data = self.read(key, begin, nbytes)
        if len(data) < nbytes:
            raise PydistError(f"{self.path(key)} is cut short")
        for _, offset, into in reads:
            start = offset - begin
            into[:] = data[start : start + len(into)]

    # Publishing.

    @abstractmethod
    def write(self, key: str, chunks: Iterable[memoryview]) -> None:
        """Write a whole file. Once this returns, the file would survive a crash."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write a file atomically, unless the key is taken. Returns whether it now holds `data`."""

    @abstractmethod
    def remove(self, key: str) -> None:
        """Remove a file, or a folder of files, if it exists."""

    def require_exclusive_writes(self) -> None:
        """Prove that `create` replaces nothing, since only that keeps a second publisher out.

        Some stores and file systems accept the request and ignore its condition.
        """
        key = f"{MANIFESTS}/.probe-{secrets.token_hex(8)}"
        advice = f"publish to a place with working {self.EXCLUSIVE_WRITES}"
        try:
            is_exclusive = self.create(key, b"first") and not self.create(key, b"second")
        except PydistError as error:
            raise PydistError(f"{error}; {advice}, and that you may write to") from None
        finally:
            # A publisher that keeps every version may have no right to delete.
            with suppress(PydistError):
                self.remove(key)
        if not is_exclusive:
            raise PydistError(
                f"{self.name} replaced a file that it was told to keep, so two publishers there "
                f"would destroy each other's versions; {advice}"
            )

    # Saving. The defaults suit an object store, which has no folders to make or to flush. To take
    # saves, a storage must add `within` and `open_stream`.

    def within(self, folder: str) -> "Storage":
        """One of this storage's folders, as a storage of its own."""
        raise NotImplementedError(f"{type(self).__name__} takes no saves")

    def open_stream(self, key: str) -> FileStream:
        """Begin a large file, which must not exist yet."""
        raise NotImplementedError(f"{type(self).__name__} takes no saves")

    def stage(self, key: str, chunks: Iterable[bytes | memoryview]) -> None:
        """Write a whole file. Its contents are durable at once, and its name after `sync`."""
        self.write(key, map(memoryview, chunks))

    def make_folder(self, key: str, *, parents: bool = False) -> None:  # noqa: B027
        """Make a folder unless it exists. With `parents`, also make the folders above it."""

    def sync(self, folder: str = "") -> None:  # noqa: B027
        """Make the names in a folder durable: those that were added, renamed or removed."""


class Commit(ABC):
    """Makes written files a storage's checkpoint, so that readers see all of them or none.

    The writing ranks first make their files durable, and all ranks agree that they have. Then rank
    0 alone calls, in this order:
        1. `prepare`, which does all that may fail for lack of space. Readers notice nothing.
        2. `switch`, in which a single atomic step makes readers see the new checkpoint.
        3. `clean_up`, which removes what only the old checkpoint needed.

    If the process is killed at any point, readers find the old checkpoint or the new one, whole.

    There are four ways to commit. The first three are in writers/commit.py, and the last is in
    publishing/committer.py.
        `RenameCommit`: A model replaces a folder's old one, by renaming config.json.
        `InPlaceCommit`: A model goes into an empty folder that has no rename, with its index last.
        `StateOnlyCommit`: A training state that has no model is named by a pointer file.
        `ManifestCommit`: A version is published by creating its manifest, exclusively.
    """

    @abstractmethod
    def prepare(self) -> None:
        """Write and check whatever the switch needs."""

    @abstractmethod
    def switch(self) -> None:
        """Make readers see the new checkpoint."""

    def clean_up(self) -> None:  # noqa: B027
        """Remove the files that the switch has left unused."""

    def run(self) -> None:
        """Take all three steps."""
        self.prepare()
        self.switch()
        self.clean_up()


def _group_into_requests(reads: Iterable[RangeRead]) -> Iterator[list[RangeRead]]:
    """Split large reads and join adjacent ones, into requests of at most `REQUEST_BYTES`."""
    request: list[RangeRead] = []
    for key, offset, into in sorted(reads, key=lambda read: (read.key, read.offset_bytes)):
        for start in range(0, len(into), REQUEST_BYTES):
            read = RangeRead(key, offset + start, into[start : start + REQUEST_BYTES])
            if request and not _can_extend(request, read):
                yield request
                request = []
            request.append(read)
    if request:
        yield request


def _can_extend(request: list[RangeRead], read: RangeRead) -> bool:
    """Whether a read begins where a request ends, and leaves the request within its limit."""
    last = request[-1]
    if read.key != last.key or read.offset_bytes != last.offset_bytes + len(last.into):
        return False
    return read.offset_bytes + len(read.into) <= request[0].offset_bytes + REQUEST_BYTES
