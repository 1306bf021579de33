"""A folder as a store, and the writes that survive a crash."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydist.checkpoint.storage.store import Listed, Storage
from pydist.core.errors import PydistError


@contextmanager
def reading(path: Path, verb: str = "read") -> Iterator[None]:
    """Name the path and the system's reason, which libraries in between tend to lose."""
    try:
        yield
    except FileNotFoundError:
        raise PydistError(f"{path} is missing") from None
    except OSError as error:
        raise PydistError(f"cannot {verb} {path}: {error.strerror or error}") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """An error on an open file, such as a full disk, has no path of its own."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> Path:
    with writing(path), path.open("wb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())
    return path


def flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot flush a folder, and have no need to.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


class Local(Storage):
    EXCLUSIVE_WRITES = "hard links"

    def __init__(self, root: Path) -> None:
        super().__init__(str(root))
        self._root = root

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        with reading(path := self._root / folder), suppress(FileNotFoundError):
            return list(os.scandir(path))
        return []

    def files(self, folder: str) -> dict[str, Listed]:
        found = {}
        for entry in self._entries(folder):
            with reading(Path(entry.path)), suppress(FileNotFoundError):  # It was just pruned.
                if entry.is_file():
                    found[entry.name] = Listed(entry.stat().st_size, entry.stat().st_mtime_ns)
        return found

    def folders(self) -> list[str]:
        return [entry.name for entry in self._entries("") if entry.is_dir()]

    def read(self, key: str, offset_bytes: int, nbytes: int) -> memoryview:
        with reading(path := self._root / key), path.open("rb", buffering=0) as file:
            return memoryview(os.pread(file.fileno(), nbytes, offset_bytes))

    def write(self, key: str, chunks: Iterable[memoryview]) -> None:
        with reading(path := self._root / key, "write"):
            path.parent.mkdir(parents=True, exist_ok=True)
            flush(write_file(path, chunks).parent)
            flush(self._root)

    def create(self, key: str, data: bytes) -> bool:
        """A link, unlike a rename, replaces nothing."""
        draft = (path := self._root / key).with_name(f".{uuid.uuid4().hex}")
        try:
            self.write(str(draft.relative_to(self._root)), [memoryview(data)])
            with reading(path, "write"):
                with suppress(FileExistsError):
                    path.hardlink_to(draft)
                flush(path.parent)
                return path.read_bytes() == data
        finally:
            draft.unlink(missing_ok=True)

    def remove(self, key: str) -> None:
        with reading(path := self._root / key, "remove"), suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
