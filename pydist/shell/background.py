"""Calls that may never return, made where the caller can stop waiting for them."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Chores: TypeAlias = list[Callable[[], object]]

_chores: ContextVar[Chores | None] = ContextVar("chores", default=None)


def _settle(future: Future[T], call: Callable[[], T], caught: type[BaseException]) -> Future[T]:
    try:
        future.set_result(call())
    except caught as error:
        future.set_exception(error)
    return future


def capture(call: Callable[[], T]) -> Future[T]:
    """Call it now, and keep any error for later."""
    return _settle(Future(), call, Exception)


def run_in_thread(call: Callable[[], T], *, daemon: bool = True) -> Future[T]:
    """Unlike an executor's, its thread does not keep the process from ending, unless told to."""
    future = Future[T]()
    threading.Thread(target=_settle, args=(future, call, BaseException), daemon=daemon).start()
    return future


@contextmanager
def putting_off(chores: Chores) -> Iterator[None]:
    """What this thread gives to `in_callers_thread` is added to `chores`."""
    token = _chores.set(chores)
    try:
        yield
    finally:
        _chores.reset(token)


def in_callers_thread(chore: Callable[[], object]) -> None:
    """For what waits on a whole GPU. Beside the caller's own collectives, that can deadlock."""
    if (chores := _chores.get()) is None:
        chore()
    else:
        chores.append(chore)


class SerialQueue:
    """Keeps a group's calls in the order in which they were made, when some are only started."""

    def __init__(self) -> None:
        self._last: threading.Event | None = None
        self._thread = threading.local()
        self._queueing = threading.Lock()

    def start(self, call: Callable[[], T]) -> Future[T]:
        """The process does not end before it has, since peers would be left half written."""
        over = threading.Event()

        def in_turn(before: threading.Event | None) -> T:
            self._thread.has_turn = True
            try:
                if before:
                    before.wait()
                return call()
            finally:
                over.set()

        # Two threads that start calls at once must not both queue behind the same one.
        with self._queueing:
            future = run_in_thread(partial(in_turn, self._last), daemon=False)
            self._last = over
        return future

    def wait(self) -> None:
        """Until every started call has ended, unless this is one of them."""
        if self._last and not hasattr(self._thread, "has_turn"):
            self._last.wait()
