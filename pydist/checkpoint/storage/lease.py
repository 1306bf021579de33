"""Keeps two saves out of one folder of a bucket, which has no locks.

A *lease* is a small file that its holder writes again every few seconds, each time on the condition
that nobody else has. A second save watches the file. If it changes, the holder lives, and the
second save is refused. If it stays the same, the holder was killed, and the second takes it over.

A holder that only stalled finds that out when it next renews, and it renews just before it commits.
So the clocks and the waits here decide who saves, and never whether a save is whole.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from pydist.checkpoint.storage.bucket import BucketStorage, FileVersion
from pydist.checkpoint.storage.local import LOCK_FILE
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError

RENEWAL_SECONDS = 2.0
SILENT_SECONDS = 7.0
"""A lease that is watched for so long and does not change is a killed save's."""
_SURELY_DEAD = timedelta(minutes=2)
"""A lease that the store says is this old is not even watched."""
_LOOK_SECONDS = 0.25

_proven_stores: set[int] = set()
"""The ids of the clients whose stores honour a write's condition. No client is ever freed."""


class SaveLease:
    """The right to save to one folder of a bucket."""

    def __init__(self, storage: BucketStorage) -> None:
        self._storage = storage
        self._holder = secrets.token_hex(8).encode()
        self._version: FileVersion | None = None
        self._renewing = threading.Lock()

    def _write(self, old: FileVersion | None) -> FileVersion | None:
        # A tag is often a digest of the contents, so no two writes have the same contents.
        contents = b"%s %s\n" % (self._holder, secrets.token_hex(8).encode())
        return self._storage.swap(LOCK_FILE, contents, old)

    def _held_version(self) -> FileVersion | None:
        """The version of the lease's file, if that still names this holder."""
        found = self._storage.read_versioned(LOCK_FILE)
        return found.version if found and found.data.startswith(self._holder) else None

    def acquire(self) -> None:
        """Take the lease, or refuse if a living save has it."""
        # Looking first keeps a store that ignores conditions from overwriting a living lease.
        self._version = self._write(self._abandoned_version())
        if self._version is None:
            raise self._taken_error()

    def _taken_error(self) -> PydistError:
        return PydistError(f"another process is saving to {self._storage.name}")

    def _abandoned_version(self) -> FileVersion | None:
        """The version of a lease that a killed save has left, or None if there is no lease."""
        first = self._storage.read_versioned(LOCK_FILE)
        if first is None:
            return None
        deadline = time.monotonic() + SILENT_SECONDS
        while time.monotonic() < deadline and datetime.now(UTC) - first.written < _SURELY_DEAD:
            time.sleep(_LOOK_SECONDS)
            now = self._storage.read_versioned(LOCK_FILE)
            if now is None or now.data != first.data:
                raise self._taken_error()
        return first.version

    def require_conditions(self) -> None:
        """Prove, once for each store, that a write whose condition is false has no effect."""
        if id(self._storage.client) in _proven_stores:
            return
        outdated = self._version
        self.renew()
        if self._write(None) is not None or self._write(outdated) is not None:
            raise PydistError(
                f"{self._storage.name} replaced a file that it was told to keep, so two saves "
                "there would destroy each other; save to a store with working conditional writes "
                "(If-None-Match and If-Match), or to a folder"
            )
        _proven_stores.add(id(self._storage.client))

    def renew(self) -> None:
        """Show that the holder lives. This raises if another save has taken the lease over."""
        with self._renewing:
            version = self._write(self._version)
            if version is None:
                # An earlier renewal that seemed to fail may have landed after all.
                held = self._held_version()
                version = None if held is None else self._write(held)
            if version is None:
                raise PydistError(
                    f"another process has begun to save to {self._storage.name} while this save "
                    "was stalled, so this one was not committed"
                )
            self._version = version

    def keep_alive(self, is_over: threading.Event) -> None:
        """Renew the lease until the save is over. A failure shows when the save itself renews."""
        while not is_over.wait(RENEWAL_SECONDS):
            with suppress(PydistError):
                self.renew()

    def release(self, *, is_hurried: bool) -> None:
        """Give the lease up. If the store does not answer, the next save takes it over."""
        if is_hurried:
            self._storage = self._storage.hurried()
        with suppress(PydistError):
            if self._held_version() is not None:
                self._storage.unlink(LOCK_FILE)


@contextmanager
def leasing(folder: StoredPath) -> Iterator[SaveLease]:
    """Keep other saves out of a bucket's folder for as long as the block runs."""
    storage = folder.as_storage()
    assert isinstance(storage, BucketStorage)
    lease = SaveLease(storage)
    lease.acquire()
    is_over = threading.Event()
    has_failed = True
    try:
        lease.require_conditions()
        threading.Thread(target=lease.keep_alive, args=(is_over,), daemon=True).start()
        yield lease
        has_failed = False
    finally:
        is_over.set()
        lease.release(is_hurried=has_failed)
