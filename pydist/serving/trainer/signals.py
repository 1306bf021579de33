"""Keeps a SIGTERM or a Ctrl-C during an update from leaving engines paused, or half written.

While an update runs, pydist's handler stands in front of the one that was there. It releases the
engines, and then does what that one would have done. If the user's handler returns, the update goes
on, and pauses the engines again. A signal that comes during a write is held back until the write
has ended, unless it comes a second time.

Only the main thread may set handlers. A trainer that updates from another thread relies on the
engines' leases.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class SignalGuard:
    """The handler of one update. `release` ends the pauses that the update holds at that moment."""

    def __init__(self, release: Callable[[], None]) -> None:
        self._release = release
        self._earlier_handlers: dict[int, Any] = {}
        self._is_writing = False
        self._held_back: int | None = None
        self._handling = threading.RLock()
        self._has_raised = False
        self._has_ended = False

    def install(self) -> None:
        """Stand in front of the present handlers, unless that has been done or cannot be."""
        if self._earlier_handlers or threading.current_thread() is not threading.main_thread():
            return
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            # None stands for a handler that was not set from Python, and so cannot be called.
            if handler not in (None, signal.SIG_IGN):
                self._earlier_handlers[number] = handler
                signal.signal(number, self)

    def uninstall(self) -> None:
        """Put the earlier handlers back. One that the user has set meanwhile stays."""
        self._has_ended = True
        self._release = lambda: None
        if threading.current_thread() is not threading.main_thread():
            return
        for number in self._earlier_handlers:
            # Updates that were started side by side may end in any order.
            present: Any = signal.getsignal(number)
            handler = present
            while isinstance(handler, SignalGuard) and handler._has_ended:
                handler = handler._earlier_handlers[number]
            if handler is not present:
                signal.signal(number, handler)

    def has_raised(self) -> bool:
        """Whether a signal has become an exception in the main thread.

        It first waits for a handler that is running, and may be about to end the process.
        """
        with self._handling:
            return self._has_raised

    @contextmanager
    def writing(self) -> Iterator[None]:
        """In this block, a first signal is held back."""
        with self._handling:
            self._is_writing = True
        try:
            yield
        finally:
            self._is_writing = False
            number = self._held_back
            self._held_back = None
            main_thread = threading.main_thread().ident
            if number is not None and main_thread is not None:
                signal.pthread_kill(main_thread, number)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_writing and self._held_back is None:
            self._held_back = number
            return
        self._held_back = None
        with self._handling:
            try:
                self._release()
                handler = self._earlier_handlers[number]
                if callable(handler):
                    handler(number, frame)
                else:
                    signal.signal(number, signal.SIG_DFL)
                    signal.raise_signal(number)
                    # A container's first process is immune to that.
                    signal.signal(number, self)
            except BaseException:
                self._has_raised = True
                raise
