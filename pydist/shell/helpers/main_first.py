"""Lets one process do a thing, such as a download, before the others do."""

import hashlib
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path

import filelock

from pydist.core.errors import PydistError, RankError
from pydist.shell.collective import MAIN_FIRST, collective
from pydist.shell.groups import GroupLike, resolve
from pydist.shell.identity import get_dist_setting
from pydist.shell.timeouts import Timeout, as_timedelta

_barriers_disabled = ContextVar("barriers_disabled", default=False)

_TURNS = ("master", "node masters", "others")


@contextmanager
def disable_barriers() -> Iterator[None]:
    """Make `main_first` use its file lock, for code that not every rank runs. It nests.

    Example:
        >>> with pydist.disable_barriers(), pydist.main_first("cache"):
        ...     print("only some ranks get here")
        only some ranks get here
    """
    token = _barriers_disabled.set(True)
    try:
        yield
    finally:
        _barriers_disabled.reset(token)


@contextmanager
def _file_lock(key: str | None, timeout: timedelta) -> Iterator[None]:
    """Hold this user's lock on `key` for this host. A process may take it again within."""
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
    path = Path(tempfile.gettempdir(), f"pydist-{os.getuid()}-{digest}.lock")
    lock = filelock.FileLock(path, is_singleton=True)
    try:
        lock.acquire(timeout.total_seconds())
    except filelock.Timeout:
        raise RankError(f"another process kept the lock on {key!r} for over {timeout}") from None
    except OSError as error:
        raise PydistError(
            f"cannot lock {path}: {error.strerror}; point TMPDIR to a local disk"
        ) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def main_first(
    key: str | None = None,
    *,
    use_barrier: bool = True,
    timeout: Timeout = timedelta(hours=6),
    group: GroupLike | None = None,
) -> Iterator[None]:
    """The master runs the body, then the other nodes' masters, then everyone else.

    All leave together. With no group or no barrier, a file lock lets this host's processes in one
    at a time.

    Args:
        key: Names that lock.
        use_barrier: False where not every rank runs this code.
        timeout: For each turn, whatever the group's own.
        group: By default the default process group.

    Raises:
        PydistError: The body makes a collective call on the same group, or no lock can be had.
        RankError: The body raised on another rank, or a turn took too long.

    Example:
        >>> with pydist.main_first("dataset"):
        ...     print("downloading")
        downloading
    """
    limit = as_timedelta(timeout)
    resolved = resolve(group)
    if resolved is None or resolved.size() == 1 or not use_barrier or _barriers_disabled.get():
        with _file_lock(key, limit):
            yield
        return

    with collective(resolved, MAIN_FIRST, limit) as call:
        with call.all_or_raise() as ballot:
            ballot.vote("node", (socket.gethostname(), get_dist_setting().node_rank))
        # A tally lists each distinct vote under the lowest rank that cast it.
        node_masters = ballot.tally("node", tuple[str, int])
        if call.rank == 0:
            own_turn = "master"
        elif call.rank in node_masters:
            own_turn = "node masters"
        else:
            own_turn = "others"

        for turn in _TURNS:
            # The others are waiting, so a main_first inside the body cannot wait for them.
            with call.all_or_raise(), disable_barriers():
                if turn == own_turn:
                    yield
