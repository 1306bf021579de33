"""What publishing needs of a folder or a bucket. A key is a path within it."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import ClassVar, NamedTuple

from pydist.checkpoint.formats.versions import MANIFESTS
from pydist.core.errors import PydistError

REQUEST_BYTES = 8 << 20
REQUESTS_AT_ONCE = 8


class Listed(NamedTuple):
    nbytes: int
    changed: object
    """Differs once the file has been replaced."""


class Read(NamedTuple):
    key: str
    offset_bytes: int
    into: memoryview


def _requests(reads: Iterable[Read]) -> Iterator[list[Read]]:
    """Neighbours are read together, and a large range in parts."""
    batch = list[Read]()
    for key, offset, into in sorted(reads, key=lambda read: read[:2]):
        for at in range(0, len(into), REQUEST_BYTES):
            read = Read(key, offset + at, into[at : at + REQUEST_BYTES])
            if batch:
                first, last = batch[0], batch[-1]
                follows = (key, read.offset_bytes) == (last.key, last.offset_bytes + len(last.into))
                if not follows or offset + at + len(read.into) > first.offset_bytes + REQUEST_BYTES:
                    yield batch
                    batch = []
            batch.append(read)
    if batch:
        yield batch


class Storage(ABC):
    """Every failure is a `PydistError` that names the file and the cause."""

    EXCLUSIVE_WRITES: ClassVar[str]
    """What `create` relies on, for messages."""

    def __init__(self, name: str) -> None:
        self.name = name.rstrip("/")

    def path(self, key: str) -> str:
        return f"{self.name}/{key}"

    @abstractmethod
    def files(self, folder: str) -> dict[str, Listed]:
        """Those directly in it, by name. A folder that is not there has none."""

    @abstractmethod
    def folders(self) -> list[str]: ...

    @abstractmethod
    def read(self, key: str, offset_bytes: int, nbytes: int) -> memoryview:
        """Less where the file ends."""

    @abstractmethod
    def write(self, key: str, chunks: Iterable[memoryview]) -> None:
        """Once this returns, the file would survive a crash."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """All at once, and only if no file has that key. Returns whether it now has this data."""

    @abstractmethod
    def remove(self, key: str) -> None:
        """A file, or a folder of files, if it is there."""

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

    def _request(self, batch: list[Read]) -> None:
        (key, begin, _), nbytes = batch[0], sum(len(read.into) for read in batch)
        if len(data := self.read(key, begin, nbytes)) < nbytes:
            raise PydistError(f"{self.path(key)} is cut short")
        for _, offset, into in batch:
            into[:] = data[offset - begin :][: len(into)]

    def fill(self, reads: Iterable[Read]) -> None:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            list(pool.map(self._request, _requests(reads)))
