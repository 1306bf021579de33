"""The progress bar of saves, loads, publishes and conversions. It costs nothing unless it shows."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from pydist.shell.identity import get_global_rank

Advance: TypeAlias = Callable[[int], object]
"""Adds the bytes that have just been done to a bar."""

DELAY_SECONDS = 2.0
"""A bar that nobody has asked for appears only once its work has taken so long."""

_enclosing: ContextVar[Advance | None] = ContextVar("enclosing_bar", default=None)


class _Bar:
    """Counts bytes, and draws them from when `appear` is called."""

    def __init__(self, label: str, total_bytes: int) -> None:
        self._label = label
        self._total_bytes = total_bytes
        self._done_bytes = 0
        self._is_closed = False
        self._drawn: Any = None
        self._lock = threading.Lock()

    def appear(self) -> None:
        # Even a disabled tqdm starts a thread and makes a named semaphore, which a crash leaves.
        from tqdm.auto import tqdm

        with self._lock:
            if not self._is_closed:
                self._drawn = tqdm(
                    desc=self._label,
                    total=self._total_bytes,
                    initial=self._done_bytes,
                    unit="B",
                    unit_scale=True,
                )

    def advance(self, nbytes: int) -> None:
        with self._lock:
            self._done_bytes += nbytes
            if self._drawn is not None:
                self._drawn.update(nbytes)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._drawn is not None:
                self._drawn.close()


def _is_watched() -> bool:
    """Whether this is the job's first process, and somebody sees what it writes as it happens."""
    return sys.stderr is not None and sys.stderr.isatty() and get_global_rank() == 0


def _ignore(nbytes: int) -> None:
    """The `Advance` of a bar that does not show."""


@contextmanager
def _drawing(label: str, total_bytes: int, shown: bool | None) -> Iterator[Advance]:
    if not (_is_watched() if shown is None else shown):
        yield _ignore
        return
    bar = _Bar(label, total_bytes)
    timer = threading.Timer(DELAY_SECONDS, bar.appear)
    timer.daemon = True
    try:
        if shown:
            bar.appear()
        else:
            timer.start()
        yield bar.advance
    finally:
        timer.cancel()
        bar.close()


@contextmanager
def progress_bar(label: str, total_bytes: int, *, shown: bool | None = None) -> Iterator[Advance]:
    """Show a bar while the block runs. A bar within another's block only advances that one.

    By default the bar appears on rank 0's terminal, once the block has taken a few seconds. With
    `shown` it appears at once and anywhere, or never.
    """
    enclosing = _enclosing.get()
    if enclosing is not None:
        yield enclosing
        return
    with _drawing(label, total_bytes, shown) as advance:
        token = _enclosing.set(advance)
        try:
            yield advance
        finally:
            _enclosing.reset(token)
