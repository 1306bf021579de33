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
from pydist.shell.collective import TAKING_TURNS, collective
from pydist.shell.groups import Group, resolve
from pydist.shell.identity import get_dist_setting
from pydist.shell.timeouts import Timeout, as_timedelta

_barriers_disabled = ContextVar("barriers_disabled", default=False)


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
def _locked(key: str | None, timeout: timedelta) -> Iterator[None]:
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
    group: Group | None = None,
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
    limit, resolved = as_timedelta(timeout), resolve(group)
    if resolved is None or resolved.size() == 1 or not use_barrier or _barriers_disabled.get():
        with _locked(key, limit):
            yield
        return
    with collective(resolved, TAKING_TURNS, limit) as channel:
        with channel.all_or_raise() as ballot:
            ballot.vote("node", (socket.gethostname(), get_dist_setting().node_rank))
        node_masters = ballot.tally("node", tuple[str, int])
        mine = 0 if channel.rank == 0 else 1 if channel.rank in node_masters else 2
        for turn in range(3):
            # The others are waiting, so a main_first inside the body cannot wait for them.
            with channel.all_or_raise(), disable_barriers():
                if turn == mine:
                    yield
