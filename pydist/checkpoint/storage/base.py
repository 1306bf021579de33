"""The two interfaces of this package: `Storage` moves bytes, and `Commit` makes them visible."""

import os
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import ClassVar, NamedTuple, TypeAlias, TypeVar

from pydist.checkpoint.formats.versions import MANIFESTS
from pydist.checkpoint.storage.maps import REQUEST_BYTES, FileMap
from pydist.core.errors import PydistError

_Result = TypeVar("_Result")

PathLike: TypeAlias = str | os.PathLike[str]

REQUESTS_AT_ONCE = 8


class StoreError(PydistError):
    """A store has not answered a request. That says nothing of what its files hold."""


@contextmanager
def ignoring_damage() -> Iterator[None]:
    """Suppress the error of a file that is missing or broken, but never that of an outage.

    A save that took an outage for an empty folder would destroy what the folder holds.
    """
    try:
        yield
    except StoreError:
        raise
    except PydistError:
        pass


def in_parallel(calls: Sequence[Callable[[], _Result]]) -> list[_Result]:
    """Make a few requests at a time, and return their results. After a failure none is begun."""
    if len(calls) < 2:
        return [call() for call in calls]
    waiting = iter(range(len(calls)))
    results: dict[int, _Result] = {}
    failures: list[BaseException] = []

    def work() -> None:
        try:
            for number in waiting:
                if not failures:
                    results[number] = calls[number]()
        except BaseException as error:
            failures.append(error)

    # Not an executor, which takes no work once a script has ended before its background save.
    count = min(len(calls), REQUESTS_AT_ONCE)
    threads = [threading.Thread(target=work, daemon=True) for _ in range(count - 1)]
    for thread in threads:
        thread.start()
    work()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return [results[number] for number in range(len(calls))]


class FileStamp(NamedTuple):
    """What changes when a file is written or replaced."""

    identity: int | str
    """The file's inode, or its tag in a bucket."""
    nbytes: int
    modified_ns: int
    """0 in a bucket, whose tags change with the contents."""


class OpenFile(ABC):
    """One file, of which a parser reads a little here and there."""

    nbytes: int

    @abstractmethod
    def read(self, offset_bytes: int, nbytes: int) -> bytes:
        """A range of the file's bytes. The result is shorter if the file ends first."""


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

    To read a checkpoint, any rank calls these through a `StoredPath`, with no regard to the others:
        1. `names`, `is_folder`, `exists` and `stamp`, to see what is there. A bucket answers from
           listings that it keeps until `refresh`, or until it is written to.
        2. `open`, for small files and for headers.
        3. `map`, for the tensors.

    To read a published version:
        1. `folders` and `files`, which always ask anew.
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
    On a disk, the calls for saving raise the system's own `OSError`, so that a caller can tell a
    full one. A bucket that does not answer raises a `StoreError`.
    """

    EXCLUSIVE_WRITES: ClassVar[str]
    """The feature that `create` relies on, for messages."""
    is_remote: ClassVar[bool] = False
    """Whether every read is a request, so that reads are best few, large and made together."""

    def __init__(self, name: str) -> None:
        self.name = name.rstrip("/")

    def path(self, key: str) -> str:
        """A file's full name, for messages."""
        return f"{self.name}/{key}" if key else self.name

    @abstractmethod
    def within(self, folder: str) -> "Storage":
        """One of this storage's folders, as a storage of its own."""

    def run_all(self, calls: Sequence[Callable[[], _Result]]) -> list[_Result]:
        """The results of calls that each make a few small requests of this storage."""
        return in_parallel(calls) if self.is_remote else [call() for call in calls]

    # Reading a checkpoint.

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The names of the files and folders directly in a folder, in any order."""

    @abstractmethod
    def is_folder(self, key: str) -> bool:
        """Whether a folder has that key. In a bucket, a folder exists once a file lies in it."""

    @abstractmethod
    def exists(self, key: str) -> bool:
        """Whether anything has that key."""

    @abstractmethod
    def stamp(self, key: str) -> FileStamp | None:
        """A file's stamp, or None if no file has that key."""

    def keys_under(self, folder: str) -> list[str]:
        """The keys of all files in a folder and in its subfolders."""
        keys = []
        for name in self.names(folder):
            key = f"{folder}/{name}" if folder else name
            keys += self.keys_under(key) if self.is_folder(key) else [key]
        return keys

    def refresh(self) -> None:  # noqa: B027
        """Forget what has been listed, so that the next answers show other processes' writes."""

    @abstractmethod
    def open(self, key: str) -> AbstractContextManager[OpenFile]:
        """Open a file to read. All that is read comes from one version of the file."""

    @abstractmethod
    def map(self, key: str) -> FileMap:
        """Give a whole file addresses. This imports torch."""

    # Reading a published version.

    @abstractmethod
    def files(self, folder: str) -> dict[str, FileInfo]:
        """The files directly in a folder, by name. A folder that does not exist has none."""

    @abstractmethod
    def folders(self) -> list[str]:
        """The names of the folders at the top of the storage."""

    @abstractmethod
    def read(self, key: str, offset_bytes: int, nbytes: int) -> memoryview:
        """A range of a file's bytes. The result is shorter if the file ends first."""

    def files_from(self, folder: str, names: Iterable[str]) -> dict[str, FileInfo]:
        """The files of a series, at a cost that does not grow with the files before it.

        `names` rise in sorted order, and may be endless. The result has them up to the first that
        is missing, and may have any other file of the folder too.
        """
        return self.files(folder)

    def fill(self, reads: Iterable[RangeRead]) -> None:
        """Carry out many reads, in a few parallel requests of a size that suits a bucket."""
        in_parallel([partial(self._fill_adjacent, group) for group in _group_into_requests(reads)])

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

    # Saving. The defaults suit an object store, which has no folders to make or to flush.

    @abstractmethod
    def open_stream(self, key: str) -> FileStream:
        """Begin a large file, which must not exist yet."""

    @abstractmethod
    def stage(self, key: str, chunks: Iterable[bytes | memoryview]) -> None:
        """Write a whole file. Its contents are durable at once, and its name after `sync`."""

    @abstractmethod
    def unlink(self, key: str) -> None:
        """Remove one file, if it exists."""

    @abstractmethod
    def discard_folder(self, key: str) -> None:
        """Remove as much of a folder as can be removed. This never raises."""

    def remove_files(self, keys: Iterable[str]) -> None:
        """Remove those of the files that exist."""
        for key in keys:
            self.unlink(key)

    @abstractmethod
    def remove_all(self, but: Collection[str]) -> None:
        """Remove all files and folders, except the files at the top that have those names."""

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

    There are five ways to commit. The first three are in writers/commit.py, the fourth is in
    writers/bucket.py, and the last is in publishing/commit.py.
        `RenameCommit`: A model replaces a folder's old one, by renaming config.json.
        `InPlaceCommit`: A model goes into an empty folder that has no rename, with its index last.
        `StateOnlyCommit`: A training state that has no model is named by a pointer file.
        `_BucketCommit`: Either goes into a bucket, by a conditional write of one of those files.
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
    for whole in sorted(reads, key=attrgetter("key", "offset_bytes")):
        for read in _split(whole):
            if request and not _can_extend(request, read):
                yield request
                request = []
            request.append(read)
    if request:
        yield request


def _split(read: RangeRead) -> list[RangeRead]:
    """A read as parts of which none is empty, and none too large for a request."""
    key, offset, into = read
    if 0 < len(into) <= REQUEST_BYTES:
        return [read]
    starts = range(0, len(into), REQUEST_BYTES)
    return [RangeRead(key, offset + start, into[start : start + REQUEST_BYTES]) for start in starts]


def _can_extend(request: list[RangeRead], read: RangeRead) -> bool:
    """Whether a read begins where a request ends, and leaves the request within its limit."""
    last = request[-1]
    if read.key != last.key or read.offset_bytes != last.offset_bytes + len(last.into):
        return False
    return read.offset_bytes + len(read.into) <= request[0].offset_bytes + REQUEST_BYTES
