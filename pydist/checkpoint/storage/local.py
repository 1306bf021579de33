"""A folder as a `Storage`, and the calls by which a checkpoint's files are opened and flushed."""

import errno
import fcntl
import mmap
import os
import shutil
import stat
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING

from pydist.checkpoint.formats.batches import BLOCK_BYTES
from pydist.checkpoint.storage.base import (
    FileInfo,
    FileStamp,
    FileStream,
    OpenFile,
    RangeRead,
    Storage,
)
from pydist.core.errors import PydistError

if TYPE_CHECKING:
    from pydist.checkpoint.storage.maps import FileMap

LOCK_FILE = ".pydist-lock"
_MOST_BUFFERS = 1024
"""Linux's limit on the buffers of one read."""


@contextmanager
def translating_os_errors(path: object, verb: str = "read") -> Iterator[None]:
    """Raise an `OSError` as a `PydistError` that names the path and the system's reason.

    Libraries between here and the user tend to lose both.
    """
    try:
        yield
    except FileNotFoundError:
        raise PydistError(f"{path} is missing") from None
    except OSError as error:
        raise PydistError(f"cannot {verb} {path}: {error.strerror or error}") from error


@contextmanager
def _naming_file_in_errors(path: Path) -> Iterator[None]:
    """Give a path to an error on an open file, such as a full disk, which has none of its own."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def open_to_read(path: Path) -> Iterator[FileIO]:
    """Open a file with no buffer. Any `OSError` while it is open becomes a `PydistError`."""
    with translating_os_errors(path), path.open("rb", buffering=0) as file:
        yield file


class _DiskFile(OpenFile):
    """An open file on a disk."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.nbytes = os.fstat(descriptor).st_size

    def read(self, offset_bytes: int, nbytes: int) -> bytes:
        # The system gives at most 2 GiB at a time.
        parts = []
        end = min(offset_bytes + nbytes, self.nbytes)
        while offset_bytes < end:
            parts.append(os.pread(self._descriptor, end - offset_bytes, offset_bytes))
            if not parts[-1]:
                break
            offset_bytes += len(parts[-1])
        return b"".join(parts)


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Write a file, and wait until the disk has its contents."""
    with _naming_file_in_errors(path), path.open("wb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


def flush(folder: Path) -> None:
    """Wait until the disk has a folder's list of names."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot flush a folder, and have no need to.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


class _DirectStream(FileStream):
    """A new file that is written past the page cache, which saves a copy and the memory for it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written_bytes = 0
        with _naming_file_in_errors(path):
            self._file = path.open("xb", buffering=0)

    def append(self, data: memoryview) -> None:
        descriptor = self._file.fileno()
        offset = self._written_bytes
        whole_blocks = data[: len(data) // BLOCK_BYTES * BLOCK_BYTES]
        with _naming_file_in_errors(self._path):
            done = _write_directly(descriptor, whole_blocks, offset)
            # The page cache takes the last, partial block, and whatever could not go directly.
            while done < len(data):
                done += os.pwrite(descriptor, data[done:], offset + done)
        self._written_bytes += len(data)

    def finish(self) -> None:
        with _naming_file_in_errors(self._path):
            os.fsync(self._file.fileno())
            self._file.close()

    def abandon(self) -> None:
        with suppress(OSError):
            self._file.close()


def _write_directly(descriptor: int, blocks: memoryview, offset: int) -> int:
    """Write with O_DIRECT for as long as the file system allows it. Returns the bytes written."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    done = 0
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
        while done < len(blocks):
            done += os.pwrite(descriptor, blocks[done:], offset + done)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return done


class LocalStorage(Storage):
    """A folder that this machine has mounted.

    Beyond what every storage does, it has the rename and the lock with which a save replaces an old
    checkpoint.
    """

    EXCLUSIVE_WRITES = "hard links"

    def __init__(self, root: Path) -> None:
        super().__init__(str(root))
        self.root = root

    def path(self, key: str) -> str:
        return str(self.root / key)

    def within(self, folder: str) -> "LocalStorage":
        return LocalStorage(self.root / folder)

    # Reading a checkpoint.

    def names(self, folder: str) -> list[str]:
        path = self.root / folder
        with translating_os_errors(path):
            return os.listdir(path)

    def is_folder(self, key: str) -> bool:
        path = self.root / key
        with translating_os_errors(path):
            return path.is_dir()

    def exists(self, key: str) -> bool:
        path = self.root / key
        with translating_os_errors(path):
            return path.exists()

    def stamp(self, key: str) -> FileStamp | None:
        try:
            status = os.stat(os.path.join(self.root, key))
        except (OSError, ValueError):
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        return FileStamp(status.st_ino, status.st_size, status.st_mtime_ns)

    @contextmanager
    def _open_regular(self, key: str) -> Iterator[FileIO]:
        """Open what must be a file. Opening a pipe would wait for its writer."""
        path = self.root / key
        with translating_os_errors(path):
            if not stat.S_ISREG(path.stat().st_mode):
                raise PydistError(f"{path} is missing: something other than a file has its name")
        with open_to_read(path) as file:
            yield file

    @contextmanager
    def open(self, key: str) -> Iterator[OpenFile]:
        with self._open_regular(key) as file:
            yield _DiskFile(file.fileno())

    def map(self, key: str) -> "FileMap":
        from pydist.checkpoint.storage.maps import FileMap
        from pydist.copy.memory import as_array
        from pydist.copy.storage import map_file

        with self._open_regular(key) as file:
            return FileMap(as_array(map_file(file.fileno(), mmap.MAP_PRIVATE)))

    # Reading a published version.

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        path = self.root / folder
        with translating_os_errors(path), suppress(FileNotFoundError):
            return list(os.scandir(path))
        return []

    def files(self, folder: str) -> dict[str, FileInfo]:
        files = {}
        for entry in self._entries(folder):
            # A publisher may have pruned the file since it was listed.
            with translating_os_errors(Path(entry.path)), suppress(FileNotFoundError):
                if entry.is_file():
                    status = entry.stat()
                    files[entry.name] = FileInfo(status.st_size, status.st_mtime_ns)
        return files

    def files_from(self, folder: str, names: Iterable[str]) -> dict[str, FileInfo]:
        path = self.root / folder
        files = {}
        with translating_os_errors(path), suppress(FileNotFoundError):
            # Opening the folder makes NFS ask its server again about names that were missing.
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                for name in names:
                    status = os.stat(name, dir_fd=descriptor)
                    files[name] = FileInfo(status.st_size, status.st_mtime_ns)
            finally:
                os.close(descriptor)
        return files

    def folders(self) -> list[str]:
        return [entry.name for entry in self._entries("") if entry.is_dir()]

    def read(self, key: str, offset_bytes: int, nbytes: int) -> memoryview:
        with open_to_read(self.root / key) as file:
            return memoryview(os.pread(file.fileno(), nbytes, offset_bytes))

    def _fill_adjacent(self, reads: list[RangeRead]) -> None:
        """A disk reads straight into place, which spares a copy."""
        with open_to_read(self.root / reads[0].key) as file:
            for first in range(0, len(reads), _MOST_BUFFERS):
                some = reads[first : first + _MOST_BUFFERS]
                buffers = [read.into for read in some]
                if os.preadv(file.fileno(), buffers, some[0].offset_bytes) < sum(map(len, buffers)):
                    raise PydistError(f"{self.path(some[0].key)} is cut short")

    # Publishing.

    def write(self, key: str, chunks: Iterable[memoryview]) -> None:
        path = self.root / key
        with translating_os_errors(path, "write"):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(path, chunks)
            flush(path.parent)
            flush(self.root)

    def create(self, key: str, data: bytes) -> bool:
        """Write a hidden file and link it to the key. A link, unlike a rename, replaces nothing."""
        path = self.root / key
        hidden = path.with_name(f".{uuid.uuid4().hex}")
        try:
            self.write(str(hidden.relative_to(self.root)), [memoryview(data)])
            with translating_os_errors(path, "write"):
                with suppress(FileExistsError):
                    path.hardlink_to(hidden)
                flush(path.parent)
                return path.read_bytes() == data
        finally:
            hidden.unlink(missing_ok=True)

    def remove(self, key: str) -> None:
        path = self.root / key
        with translating_os_errors(path, "remove"), suppress(FileNotFoundError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    # Saving.

    def open_stream(self, key: str) -> FileStream:
        return _DirectStream(self.root / key)

    def stage(self, key: str, chunks: Iterable[bytes | memoryview]) -> None:
        write_file(self.root / key, chunks)

    def make_folder(self, key: str, *, parents: bool = False) -> None:
        (self.root / key).mkdir(parents=parents, exist_ok=True)

    def sync(self, folder: str = "") -> None:
        flush(self.root / folder)

    def rename(self, old_key: str, new_key: str) -> None:
        """Atomically move a file, over any file that has the new key."""
        (self.root / old_key).replace(self.root / new_key)

    def move_folder(self, old_key: str, new_key: str) -> None:
        """Give a folder a key that is free. Some mounts rename only files, so it is not atomic."""
        old = self.root / old_key
        new = self.root / new_key
        with suppress(OSError):
            old.replace(new)
            return
        new.mkdir(exist_ok=True)
        for name in os.listdir(old):
            move = self.move_folder if (old / name).is_dir() else self.rename
            move(f"{old_key}/{name}", f"{new_key}/{name}")
        flush(new)

    def unlink(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    def remove_all(self, but: Collection[str]) -> None:
        for entry in self._entries(""):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path)
            elif entry.name not in but:
                self.unlink(entry.name)

    def discard_folder(self, key: str) -> None:
        shutil.rmtree(self.root / key, ignore_errors=True)

    @contextmanager
    def lock(self) -> Iterator[bool]:
        """Keep other saves out of the folder. Yields False if the file system has no locks."""
        path = self.root / LOCK_FILE
        # Over NFS, only a file that is open for writing can be locked.
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The save before may have removed this file between our opening and our locking it.
                if not (path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())):
                    raise BlockingIOError
                is_locked = True
            except BlockingIOError:
                raise PydistError(f"another process is saving to {self.root}") from None
            except OSError:
                is_locked = False
            try:
                yield is_locked
            finally:
                with suppress(OSError):
                    path.unlink()
