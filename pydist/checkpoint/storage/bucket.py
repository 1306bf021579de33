"""An object store as a `Storage`, through obstore, which reads its own keys and retries.

A reader asks many small questions of a folder, and each request takes milliseconds. So a folder is
listed once, and that listing answers them until `refresh`. Each read then names the tag that the
listing gave, so that all of a file's ranges come from one version of it.
"""

import copy
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from pydist.checkpoint.formats.urls import StoreUrl
from pydist.checkpoint.storage.base import (
    REQUESTS_AT_ONCE,
    FileInfo,
    FileStamp,
    FileStream,
    OpenFile,
    Storage,
    StoreError,
)
from pydist.checkpoint.storage.clients import client_for, require_own_threads
from pydist.checkpoint.storage.maps import REQUEST_BYTES
from pydist.checkpoint.storage.network import why_http_is_refused, without_keys
from pydist.core.errors import PydistError

if TYPE_CHECKING:
    from pydist.checkpoint.storage.maps import FileMap

_PATIENCE = timedelta(seconds=60)
"""The longest that one request may take. A failed request is retried for twice as long."""
_HURRIED_PATIENCE = timedelta(seconds=2)
_NEARBY_BYTES = 2048
"""A small read also gets so many bytes on either side, where a parser is likely to look next."""


class FileVersion(NamedTuple):
    """One state of a file, which a write can demand to be the one that it replaces."""

    tag: str | None
    generation: str | None
    """Google's conditions go by this, and the other stores' by the tag."""


class VersionedFile(NamedTuple):
    """A small file as one request has found it."""

    data: bytes
    version: FileVersion
    written: datetime


class _Listing(NamedTuple):
    """What lies directly in a folder, by name."""

    files: dict[str, FileStamp]
    folders: list[str]


class BucketStorage(Storage):
    """A prefix in an S3, Google or Azure bucket."""

    EXCLUSIVE_WRITES = "conditional writes (If-None-Match)"
    is_remote = True

    def __init__(self, url: StoreUrl, timeout: timedelta) -> None:
        super().__init__(str(url))
        # Under http(s), only the client can tell how much of the name is the bucket's.
        self._top = url if url.scheme in ("http", "https") else url._replace(name="")
        self.prefix = "" if self._top is url else url.name
        """The key of this storage's folder, from the top of the bucket."""
        self.patience = min(timeout / 3, _PATIENCE)
        self._listings: dict[str, _Listing] = {}
        with self._translating_errors("open", ""):
            self.client = client_for(self._top, self.patience)

    def _at(self, prefix: str) -> Self:
        """Another folder of the bucket. It shares the client and the listings."""
        other = copy.copy(self)
        other.prefix = prefix
        other.name = f"{self._top}/{prefix}".rstrip("/")
        return other

    def within(self, folder: str) -> Self:
        return self._at(self._full(folder))

    def whole_bucket(self) -> Self:
        """The top of the bucket, in which this storage's folder has the key `prefix`."""
        return self._at("")

    def hurried(self) -> Self:
        """The same storage, which gives up within seconds. It suits tidying after a failure."""
        other = copy.copy(self)
        other.patience = min(self.patience, _HURRIED_PATIENCE)
        other.client = client_for(self._top, other.patience)
        return other

    def _full(self, key: str) -> str:
        return f"{self.prefix}/{key}".strip("/")

    @contextmanager
    def _translating_errors(self, verb: str, key: str) -> Iterator[None]:
        """Turn the client's errors into ours. They are not chained, as they may quote a secret."""
        require_own_threads(self.name)
        try:
            yield
        except PydistError:
            raise
        except FileNotFoundError:
            raise PydistError(f"{self.path(key)} is missing") from None
        except (BaseError, NotImplementedError, OSError, ValueError) as error:
            summary, _, details = str(error).partition("Debug source")
            reason = " ".join(summary.split())
            if "TimedOut" in details:
                reason += " (timed out)"
            reason += why_http_is_refused(self._top)
            raise StoreError(f"cannot {verb} {self.path(key)}: {without_keys(reason)}") from None

    @contextmanager
    def _changing(self, verb: str, key: str) -> Iterator[None]:
        """Run a write. Even one that fails may have landed, and so outdates the listings."""
        try:
            with self._translating_errors(verb, key):
                yield
        finally:
            self.refresh()

    # Looking.

    def _list(self, folder: str) -> _Listing:
        prefix = self._full(folder)
        with self._translating_errors("list", folder):
            found = obstore.list_with_delimiter(self.client, prefix or None)
        files = {}
        for entry in found["objects"]:
            # A console or a mount marks a folder with an empty file of the folder's own name.
            if entry["path"] != prefix:
                stamp = FileStamp(entry["e_tag"] or "", entry["size"], 0)
                files[posixpath.basename(entry["path"])] = stamp
        return _Listing(files, [posixpath.basename(path) for path in found["common_prefixes"]])

    def _listing(self, folder: str) -> _Listing:
        listing = self._listings.get(self._full(folder))
        if listing is None:
            listing = self._list(folder)
            self._listings[self._full(folder)] = listing
        return listing

    def refresh(self) -> None:
        self._listings.clear()

    def files(self, folder: str) -> dict[str, FileInfo]:
        stamps = self._list(folder).files
        return {name: FileInfo(stamp.nbytes, stamp.identity) for name, stamp in stamps.items()}

    def files_from(self, folder: str, names: Iterable[str]) -> dict[str, FileInfo]:
        prefix = self._full(folder)
        # A listing begins just after its offset.
        offset = f"{prefix}/{next(iter(names))[:-1]}"
        with self._translating_errors("list", folder):
            entries = obstore.list(self.client, prefix, offset=offset).collect()
        files = {}
        for entry in entries:
            parent, name = posixpath.split(entry["path"])
            if parent == prefix:
                files[name] = FileInfo(entry["size"], entry["e_tag"] or "")
        return files

    def folders(self) -> list[str]:
        return self._list("").folders

    def names(self, folder: str) -> list[str]:
        listing = self._listing(folder)
        return list({*listing.files, *listing.folders})

    def is_folder(self, key: str) -> bool:
        parent, name = posixpath.split(self._full(key))
        known = self._listings.get(parent)
        if name and known is not None and name not in known.folders:
            return False
        return bool(self.names(key))

    def stamp(self, key: str) -> FileStamp | None:
        folder, name = posixpath.split(key)
        return self._listing(folder).files.get(name) if name else None

    def exists(self, key: str) -> bool:
        if self.is_folder(key):
            return True
        folder, name = posixpath.split(key)
        if not name or self._full(folder) in self._listings:
            return self.stamp(key) is not None
        # The folder above may be huge, or closed to this user, so it is not listed for this.
        with self._translating_errors("read", key), suppress(FileNotFoundError):
            return bool(obstore.head(self.client, self._full(key)))
        return False

    def keys_under(self, folder: str) -> list[str]:
        skipped = len(self.prefix) + 1 if self.prefix else 0
        with self._translating_errors("list", folder):
            entries = obstore.list(self.client, self._full(folder) or None).collect()
        return [entry["path"][skipped:] for entry in entries]

    # Reading.

    def read(self, key: str, offset_bytes: int, nbytes: int) -> memoryview:
        full_key = self._full(key)
        with self._translating_errors("read", key):
            data = obstore.get_range(self.client, full_key, start=offset_bytes, length=nbytes)
        return memoryview(data)

    def _required_stamp(self, key: str) -> FileStamp:
        stamp = self.stamp(key)
        if stamp is None:
            raise PydistError(f"{self.path(key)} is missing")
        return stamp

    def read_stamped(self, key: str, stamp: FileStamp, offset: int, nbytes: int) -> memoryview:
        """A range that lies within the file that has that stamp, or else an error."""
        options: Any = {"range": (offset, offset + nbytes)}
        if stamp.identity:
            options["if_match"] = stamp.identity
        with self._translating_errors("read", key):
            with suppress(PreconditionError, FileNotFoundError):
                data = obstore.get(self.client, self._full(key), options=options).bytes()
                if len(data) == nbytes:
                    return memoryview(data)
            raise StoreError(
                f"{self.path(key)} changed while it was read, as another process saved there; try "
                "again, or save each step to a folder of its own"
            )

    def open(self, key: str) -> AbstractContextManager[OpenFile]:
        return nullcontext(_RemoteFile(self, key, self._required_stamp(key)))

    def map(self, key: str) -> "FileMap":
        from pydist.checkpoint.storage.maps import RemoteMap

        stamp = self._required_stamp(key)
        return RemoteMap(stamp.nbytes, partial(self.read_stamped, key, stamp))

    def read_versioned(self, key: str) -> VersionedFile | None:
        """A small file as it is now, or None if there is none."""
        with self._translating_errors("read", key), suppress(FileNotFoundError):
            reply = obstore.get(self.client, self._full(key))
            details = reply.meta
            version = FileVersion(details["e_tag"], details["version"])
            return VersionedFile(bytes(reply.bytes()), version, details["last_modified"])
        return None

    # Writing.

    def write(self, key: str, chunks: Iterable[memoryview]) -> None:
        parts = _upload_parts(chunks)
        with self._changing("write", key):
            obstore.put(
                self.client,
                self._full(key),
                parts,
                chunk_size=REQUEST_BYTES,
                max_concurrency=REQUESTS_AT_ONCE,
            )

    def stage(self, key: str, chunks: Iterable[bytes | memoryview]) -> None:
        stream = self.open_stream(key)
        for chunk in chunks:
            stream.append(memoryview(chunk))
        stream.finish()

    def open_stream(self, key: str) -> FileStream:
        with self._translating_errors("write", key):
            writer = obstore.open_writer(
                self.client,
                self._full(key),
                buffer_size=REQUEST_BYTES,
                max_concurrency=REQUESTS_AT_ONCE,
            )
        return _Upload(writer, partial(self._changing, "write", key))

    def swap(self, key: str, data: bytes, old: FileVersion | None) -> FileVersion | None:
        """Write a file only if it is still at the version `old`, or with None, is still absent.

        Returns the new version, or None if the file now has other contents than `data`.
        """
        mode: Any = "create"
        if old is not None:
            fields = {"e_tag": old.tag, "version": old.generation}
            mode = {name: value for name, value in fields.items() if value is not None}
        refusals = (AlreadyExistsError, PreconditionError, FileNotFoundError)
        with self._changing("write", key), suppress(*refusals):
            reply = obstore.put(self.client, self._full(key), data, mode=mode)
            return FileVersion(reply["e_tag"], reply["version"])
        # The file may be ours even so: if a reply is lost, the retry finds the first try's.
        found = self.read_versioned(key)
        return found.version if found is not None and found.data == data else None

    def create(self, key: str, data: bytes) -> bool:
        return self.swap(key, data, None) is not None

    def remove_files(self, keys: Iterable[str]) -> None:
        """Remove those of the files that exist, with as few requests as the store allows."""
        full_keys = [self._full(key) for key in keys]
        if full_keys:
            with self._changing("remove files from", ""), suppress(FileNotFoundError):
                obstore.delete(self.client, full_keys)

    def remove(self, key: str) -> None:
        # A bucket has no folders, so a key that has no files under it is itself a file.
        self.remove_files(self.keys_under(key) or [key])

    def unlink(self, key: str) -> None:
        self.remove_files([key])

    def remove_all(self, but: Collection[str]) -> None:
        self.remove_files(key for key in self.keys_under("") if key not in but)

    def discard_folder(self, key: str) -> None:
        with suppress(PydistError):
            self.remove_files(self.keys_under(key))


class _RemoteFile(OpenFile):
    """One version of a bucket's file. It keeps what its last small read has brought."""

    def __init__(self, storage: BucketStorage, key: str, stamp: FileStamp) -> None:
        self.nbytes = stamp.nbytes
        self._read = partial(storage.read_stamped, key, stamp)
        self._kept = memoryview(b"")
        self._kept_offset = 0

    def read(self, offset_bytes: int, nbytes: int) -> bytes:
        end = min(offset_bytes + nbytes, self.nbytes)
        if end <= offset_bytes:
            return b""
        if offset_bytes < self._kept_offset or end > self._kept_offset + len(self._kept):
            begin = max(offset_bytes - _NEARBY_BYTES, 0)
            self._kept = self._read(begin, min(end + _NEARBY_BYTES, self.nbytes) - begin)
            self._kept_offset = begin
        return bytes(self._kept[offset_bytes - self._kept_offset : end - self._kept_offset])


class _Upload(FileStream):
    """A file that goes up in several parts at once, and appears only when it is finished."""

    def __init__(
        self, writer: "obstore.WritableFile", writing: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._writer = writer
        self._writing = writing

    def append(self, data: memoryview) -> None:
        with self._writing():
            for part in _upload_parts([data]):
                self._writer.write(part)

    def finish(self) -> None:
        with self._writing():
            self._writer.close()

    def abandon(self) -> None:
        """The parts of an upload that is never finished make no file."""


def _upload_parts(chunks: Iterable[memoryview]) -> Iterator[bytes]:
    """Copy the chunks out one request's worth at a time, so that no whole file is ever copied."""
    for chunk in chunks:
        for start in range(0, len(chunk), REQUEST_BYTES):
            yield bytes(chunk[start : start + REQUEST_BYTES])
