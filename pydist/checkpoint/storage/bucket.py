"""An object store, by obstore. It takes its keys from the environment, and retries by itself."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import PurePosixPath
from typing import Any

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import from_url

from pydist.checkpoint.formats.urls import StoreUrl
from pydist.checkpoint.storage.network import client_options, why_http_is_refused, without_keys
from pydist.checkpoint.storage.store import REQUEST_BYTES, REQUESTS_AT_ONCE, Listed, Storage
from pydist.core.errors import PydistError

_PATIENCE = timedelta(seconds=60)
"""The longest that a request may take, and that it is tried again for."""


class Bucket(Storage):
    EXCLUSIVE_WRITES = "conditional writes (If-None-Match)"

    def __init__(self, url: StoreUrl, timeout: timedelta) -> None:
        super().__init__(str(url))
        self._url = url
        patience = min(timeout / 3, _PATIENCE)
        options: Any = client_options(url) | {"timeout": patience}
        with self._asking("open", ""):
            self._store = from_url(
                url.escaped,
                client_options=options,
                retry_config={"max_retries": 10, "retry_timeout": 2 * patience},
            )

    @contextmanager
    def _asking(self, verb: str, key: str) -> Iterator[None]:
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

    def files(self, folder: str) -> dict[str, Listed]:
        with self._asking("list", folder):
            found = obstore.list_with_delimiter(self._store, folder or None)["objects"]
        return {PurePosixPath(x["path"]).name: Listed(x["size"], x["e_tag"]) for x in found}

    def folders(self) -> list[str]:
        with self._asking("list", ""):
            return list(obstore.list_with_delimiter(self._store)["common_prefixes"])

    def read(self, key: str, offset_bytes: int, nbytes: int) -> memoryview:
        with self._asking("read", key):
            data = obstore.get_range(self._store, key, start=offset_bytes, length=nbytes)
        return memoryview(data)

    def write(self, key: str, chunks: Iterable[memoryview]) -> None:
        size = REQUEST_BYTES
        parts = (bytes(x[at : at + size]) for x in chunks for at in range(0, len(x), size))
        with self._asking("write", key):
            obstore.put(self._store, key, parts, chunk_size=size, max_concurrency=REQUESTS_AT_ONCE)

    def create(self, key: str, data: bytes) -> bool:
        """If a reply is lost, the retry finds the file that the first try has made."""
        with self._asking("write", key):
            with suppress(AlreadyExistsError):
                obstore.put(self._store, key, data, mode="create")
                return True
            return bytes(obstore.get(self._store, key).bytes()) == data

    def remove(self, key: str) -> None:
        keys = [f"{key}/{name}" for name in self.files(key)] or [key]
        with self._asking("remove", key), suppress(FileNotFoundError):
            obstore.delete(self._store, keys)
