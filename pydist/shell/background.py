"""Calls that run in other threads: ones that may never return, and ones that are only started."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeAlias, TypeVar

T = TypeVar("T")

DeferredCalls: TypeAlias = list[Callable[[], object]]
"""Calls that a background thread leaves for the user's thread to make."""

_deferred_calls: ContextVar[DeferredCalls | None] = ContextVar("deferred_calls", default=None)


def _call_into(future: Future[T], call: Callable[[], T], caught: type[BaseException]) -> Future[T]:
    """Make a call, and put its result in `future`, or its error if that is of type `caught`."""
    try:
        future.set_result(call())
    except caught as error:
        future.set_exception(error)
    return future


def capture(call: Callable[[], T]) -> Future[T]:
    """Make a call now, and keep its result or its error for later. An interrupt is not kept."""
    return _call_into(Future(), call, Exception)


def run_in_thread(call: Callable[[], T], *, daemon: bool = True) -> Future[T]:
    """Make a call in a new thread, so that the caller can stop waiting for it.

    An executor's threads would keep the process from ending. This one does so only if `daemon` is
    False.
    """
    future = Future[T]()
    threading.Thread(target=_call_into, args=(future, call, BaseException), daemon=daemon).start()
    return future


@contextmanager
def deferring(deferred_calls: DeferredCalls) -> Iterator[None]:
    """Within this block, `run_or_defer` adds this thread's calls to a list, and makes none."""
    token = _deferred_calls.set(deferred_calls)
    try:
        yield
    finally:
        _deferred_calls.reset(token)


def is_in_background() -> bool:
    """Whether this thread is inside `deferring`, and so works beside the user's."""
    return _deferred_calls.get() is not None


def run_or_defer(call: Callable[[], object]) -> None:
    """Make a call now, or inside `deferring`, leave it for the user's thread.

    This is for calls that wait on a whole GPU. In a background thread, beside the user's own
    collectives, such a wait can deadlock.
    """
    deferred_calls = _deferred_calls.get()
    if deferred_calls is None:
        call()
    else:
        deferred_calls.append(call)


class SerialQueue:
    """Runs calls in the background, one at a time, in the order in which they were started.

    All ranks must make a group's calls in one order. So the calls that are only started go through
    the group's queue, and a blocking call first waits for that queue to empty.
    """

    def __init__(self) -> None:
        self._last_done: threading.Event | None = None
        self._thread_state = threading.local()
        self._lock = threading.Lock()

    def start(self, call: Callable[[], T]) -> Future[T]:
        """Run a call in a thread of its own, once all the earlier ones have ended.

        The thread is not a daemon, so the process waits for it before exiting. Otherwise peers
        would be left half written.
        """
        done = threading.Event()

        def run_after(previous_done: threading.Event | None) -> T:
            self._thread_state.is_queued_call = True
            try:
                if previous_done:
                    previous_done.wait()
                return call()
            finally:
                done.set()

        # Two threads that start calls at once must not both queue behind the same one.
        with self._lock:
            future = run_in_thread(partial(run_after, self._last_done), daemon=False)
            self._last_done = done
        return future

    def wait(self) -> None:
        """Wait until every started call has ended. Within one of those calls, return at once."""
        if self._last_done and not hasattr(self._thread_state, "is_queued_call"):
            self._last_done.wait()
