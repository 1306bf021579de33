"""`StoredPath`, by which readers and writers name a file or a folder in any storage."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import total_ordering
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from pydist.checkpoint.storage.base import FileStamp, FileStream, OpenFile, Storage
from pydist.core.errors import PydistError
from pydist.core.limits import MAX_JSON_BYTES

if TYPE_CHECKING:
    from pydist.checkpoint.storage.maps import FileMap


@total_ordering
class StoredPath:
    """A key in a storage, with those of `pathlib.Path`'s calls that every storage can serve.

    Two paths are equal if they are spelt alike. Each call is the storage's call of that name.
    """

    def __init__(self, storage: Storage, key: str = "") -> None:
        self.storage = storage
        self._key = PurePosixPath(key)
        self.key = str(self._key) if self._key.parts else ""
        self._text = storage.path(self.key)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"StoredPath({self._text!r})"

    def __fspath__(self) -> str:
        """The path for a library that opens files itself, and would take a URL for a folder."""
        if self.storage.is_remote:
            raise PydistError(f"{self} is in a bucket, and this needs a folder; download it first")
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredPath) and self._text == other._text

    def __lt__(self, other: "StoredPath") -> bool:
        return self._text < other._text

    # Spelling. None of these looks at the storage.

    def __truediv__(self, name: str) -> "StoredPath":
        return StoredPath(self.storage, str(self._key / name))

    @property
    def parent(self) -> "StoredPath":
        """The folder above. The top of a storage is its own parent."""
        return StoredPath(self.storage, str(self._key.parent))

    @property
    def name(self) -> str:
        return self._key.name

    @property
    def suffix(self) -> str:
        return self._key.suffix

    @property
    def stem(self) -> str:
        return self._key.stem

    def relative_to(self, folder: "StoredPath") -> str:
        """The rest of this path after a folder that it lies in."""
        return str(self._key.relative_to(folder.key))

    @property
    def on_disk(self) -> Path | None:
        """The path on this machine, for what only a file system has, such as links."""
        return None if self.storage.is_remote else Path(self._text)

    def resolved(self) -> str:
        """A spelling that is the same for all the names of one place."""
        return self._text if self.on_disk is None else str(self.on_disk.resolve())

    def as_storage(self) -> Storage:
        """This folder, as a storage of its own."""
        return self.storage.within(self.key)

    # Looking.

    def is_dir(self) -> bool:
        return self.storage.is_folder(self.key)

    def is_file(self) -> bool:
        return self.stamp() is not None

    def exists(self) -> bool:
        return self.storage.exists(self.key)

    def names(self, *, hidden: bool = False) -> list[str]:
        """The sorted names in a folder. Hidden ones include the `._x` that macOS adds."""
        names = sorted(self.storage.names(self.key))
        return names if hidden else [name for name in names if not name.startswith(".")]

    def stamp(self) -> FileStamp | None:
        return self.storage.stamp(self.key)

    def size(self) -> int:
        """The number of bytes in a file, which must exist."""
        stamp = self.stamp()
        if stamp is None:
            raise PydistError(f"{self} is missing")
        return stamp.nbytes

    def refresh(self) -> None:
        self.storage.refresh()

    # Reading.

    def open(self) -> AbstractContextManager[OpenFile]:
        return self.storage.open(self.key)

    def read_bytes(self, limit: int = MAX_JSON_BYTES) -> bytes:
        """All of a file. One that has more than `limit` bytes is refused unread."""
        with self.open() as file:
            if file.nbytes > limit:
                raise PydistError(f"{self} is over the limit of {limit} bytes")
            return file.read(0, file.nbytes)

    def map(self) -> "FileMap":
        return self.storage.map(self.key)

    # Writing.

    def stage(self, chunks: Iterable[bytes | memoryview]) -> None:
        self.storage.stage(self.key, chunks)

    def open_stream(self) -> FileStream:
        return self.storage.open_stream(self.key)

    def make_folder(self, *, parents: bool = False) -> None:
        self.storage.make_folder(self.key, parents=parents)

    def sync(self) -> None:
        self.storage.sync(self.key)

    def unlink(self) -> None:
        self.storage.unlink(self.key)

    def discard_folder(self) -> None:
        self.storage.discard_folder(self.key)
