"""Logs what a call is waiting for, once it has waited for some seconds."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

logger = logging.getLogger("pydist")

_LOOK_SECONDS = 0.25
_FIRST_LOG_SECONDS = 3.0
_LONGEST_LOG_SECONDS = 60.0


class _Wait(NamedTuple):
    kind: object
    began: float
    describe: Callable[[], str]


class WaitLog:
    """What one call is waiting for. A call may wait for one thing over many short steps."""

    def __init__(self) -> None:
        self._wait: _Wait | None = None

    def waiting(self, kind: object, describe: Callable[[], str]) -> None:
        """Say what is awaited from now on. A wait of the same kind as the last one continues it."""
        last = self._wait
        began = last.began if last and last.kind == kind else time.monotonic()
        self._wait = _Wait(kind, began, describe)

    @contextmanager
    def logging(self, *, is_enabled: bool) -> Iterator[None]:
        """In this block, one thread logs each long wait, at growing intervals."""
        has_ended = threading.Event()
        if is_enabled:
            threading.Thread(target=self._log_until, args=(has_ended,), daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()

    def _log_until(self, has_ended: threading.Event) -> None:
        logged_wait_began = None
        interval = _FIRST_LOG_SECONDS
        due_seconds = interval
        while not has_ended.wait(_LOOK_SECONDS):
            wait = self._wait
            if wait is None:
                continue
            if wait.began != logged_wait_began:
                logged_wait_began = wait.began
                interval = _FIRST_LOG_SECONDS
                due_seconds = interval
            seconds = time.monotonic() - wait.began
            if seconds >= due_seconds:
                logger.warning("waiting for %.0f s now for %s", seconds, wait.describe())
                interval = min(2 * interval, _LONGEST_LOG_SECONDS)
                due_seconds += interval
