"""An object store as a `Storage`, through obstore, which reads its own keys and retries."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import PurePosixPath
from typing import Any

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import from_url

from pydist.checkpoint.formats.urls import StoreUrl
from pydist.checkpoint.storage.base import REQUEST_BYTES, REQUESTS_AT_ONCE, FileInfo, Storage
from pydist.checkpoint.storage.network import client_options, why_http_is_refused, without_keys
from pydist.core.errors import PydistError

_PATIENCE = timedelta(seconds=60)
"""The longest that one request may take. A failed request is retried for twice as long."""


class BucketStorage(Storage):
    """A prefix in an S3, Google or Azure bucket. It takes published versions, but no saves."""

    EXCLUSIVE_WRITES = "conditional writes (If-None-Match)"

    def __init__(self, url: StoreUrl, timeout: timedelta) -> None:
        super().__init__(str(url))
        self._url = url
        patience = min(timeout / 3, _PATIENCE)
        options: Any = client_options(url) | {"timeout": patience}
        with self._translating_errors("open", ""):
            self._store = from_url(
                url.escaped,
                client_options=options,
                retry_config={"max_retries": 10, "retry_timeout": 2 * patience},
            )

    @contextmanager
    def _translating_errors(self, verb: str, key: str) -> Iterator[None]:
        """Turn the client's errors into ours. They are not chained, as they may quote a secret."""
        try:
            yield
        except FileNotFoundError:
            raise PydistError(f"{self.path(key)} is missing") from None
        except (BaseError, NotImplementedError, OSError, ValueError) as error:
            summary, _, details = str(error).partition("Debug source")
            reason = " ".join(summary.split())
            if "TimedOut" in details:
                reason += " (timed out)"
            reason += why_http_is_refused(self._url)
            raise PydistError(f"cannot {verb} {self.path(key)}: {without_keys(reason)}") from None

    def files(self, folder: str) -> dict[str, FileInfo]:
        with self._translating_errors("list", folder):
            listing = obstore.list_with_delimiter(self._store, folder or None)["objects"]
        files = {}
        for entry in listing:
            files[PurePosixPath(entry["path"]).name] = FileInfo(entry["size"], entry["e_tag"])
        return files

    def folders(self) -> list[str]:
        with self._translating_errors("list", ""):
            return list(obstore.list_with_delimiter(self._store)["common_prefixes"])

    def read(self, key: str, offset_bytes: int, nbytes: int) -> memoryview:
        with self._translating_errors("read", key):
            data = obstore.get_range(self._store, key, start=offset_bytes, length=nbytes)
        return memoryview(data)

    def write(self, key: str, chunks: Iterable[memoryview]) -> None:
        parts = _upload_parts(chunks)
        with self._translating_errors("write", key):
            obstore.put(
                self._store, key, parts, chunk_size=REQUEST_BYTES, max_concurrency=REQUESTS_AT_ONCE
            )

    def create(self, key: str, data: bytes) -> bool:
        with self._translating_errors("write", key):
            with suppress(AlreadyExistsError):
                obstore.put(self._store, key, data, mode="create")
                return True
            # The file may be ours even so: if a reply is lost, the retry finds the first try's.
            return bytes(obstore.get(self._store, key).bytes()) == data

    def remove(self, key: str) -> None:
        # A bucket has no folders, so a key that has no files under it is itself a file.
        keys = [f"{key}/{name}" for name in self.files(key)] or [key]
        with self._translating_errors("remove", key), suppress(FileNotFoundError):
            obstore.delete(self._store, keys)


def _upload_parts(chunks: Iterable[memoryview]) -> Iterator[bytes]:
    """Copy the chunks out one request's worth at a time, so that no whole file is ever copied."""
    for chunk in chunks:
        for start in range(0, len(chunk), REQUEST_BYTES):
            yield bytes(chunk[start : start + REQUEST_BYTES])
