"""The one owner of this process's background saves.

A save is *pending* from just before its thread starts until it has succeeded, or until a caller
has been given its failure. Every reader and every later save waits for the pending saves, so they
cannot queue, and nobody reads the step before. A failure that is still pending when the process
ends makes its exit status 1.
"""

import ctypes
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from pathlib import PurePosixPath

from pydist.checkpoint.storage.base import PathLike
from pydist.checkpoint.storage.lookup import stored_path
from pydist.core.errors import PydistError

_AFTER_OTHER_FINALIZERS = -1000


class BackgroundSave(Future[None]):
    """The outcome of a save that runs in a thread of its own."""

    def __init__(self, folder: PathLike, write: Callable[[], None]) -> None:
        super().__init__()
        self.folder = stored_path(folder)
        self.is_reported = False
        """Whether a caller has been given its outcome."""
        # The thread is not a daemon, so the process waits for it before exiting.
        self.thread = threading.Thread(target=self._run, args=(write,), daemon=False)

    def start(self) -> None:
        """After an interrupt in here, the save is either cancelled, or running and tracked."""
        try:
            _saves.add(self)
            self.thread.start()
        except BaseException:
            self.cancel()
            raise

    def _run(self, write: Callable[[], None]) -> None:
        if not self.set_running_or_notify_cancel():
            return
        try:
            write()
        except BaseException as error:
            logging.getLogger("pydist").error("%s", _failure_message(self, error))
            self.set_exception(error)
        else:
            self.set_result(None)

    def result(self, timeout: float | None = None) -> None:
        """Wait for the save, and raise its failure, which then no longer fails the process."""
        self.exception(timeout)
        self.is_reported = True
        super().result()


def _failure_message(save: BackgroundSave, error: BaseException | None) -> str:
    return f"the background save to {save.folder} has failed: {error}"


class _PendingSaves:
    """The background saves that are still running, or whose failure nobody has seen."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """A forked child has none of its parent's threads, and so none of its saves."""
        self._lock = threading.Lock()
        self._saves: list[BackgroundSave] = []
        self._has_exit_hook = False

    def add(self, save: BackgroundSave) -> None:
        """Track a save. The first one also installs the hook that checks them all at exit."""
        with self._lock:
            if not self._has_exit_hook:
                # Unlike atexit's hooks, these also run in the children of multiprocessing.
                multiprocessing.util.Finalize(None, _at_exit, exitpriority=_AFTER_OTHER_FINALIZERS)
                self._has_exit_hook = True
            self._saves.append(save)

    def wait(self) -> list[BackgroundSave]:
        """Wait for every save. Returns the failed ones that no caller has been told of."""
        with self._lock:
            saves = list(self._saves)
        # A save that reads a checkpoint must not wait for itself.
        if any(save.thread is threading.current_thread() for save in saves):
            return []

        failed = []
        for save in saves:
            with suppress(CancelledError):
                if save.exception() is not None and not save.is_reported:
                    failed.append(save)

        settled = set(saves) - set(failed)
        with self._lock:
            self._saves = [save for save in self._saves if save not in settled]
        return failed


_saves = _PendingSaves()
os.register_at_fork(after_in_child=_saves.reset)


def wait_for_saves() -> None:
    """Wait for this process's background saves. Their failures stay pending."""
    _saves.wait()


def wait_before_saving() -> None:
    """Wait for this process's background saves, and raise a failure that nobody has seen."""
    for save in _saves.wait():
        save.result()


def wait_before_reading(path: PathLike) -> None:
    """Wait for this process's background saves.

    If a save to `path` has failed and nobody has seen that, the read is refused once: the caller
    expects that save, and would get the one before.
    """
    for save in _saves.wait():
        if PurePosixPath(stored_path(path).resolved()).is_relative_to(save.folder.resolved()):
            save.is_reported = True
            error = save.exception()
            raise PydistError(
                f"{_failure_message(save, error)}; try again to read what the folder held before"
            ) from error


def _at_exit() -> None:
    """Check for unseen failures, once the main thread can no longer wait for a save."""
    main_thread = threading.main_thread()
    if not main_thread.is_alive():
        _fail_process_if_unreported()
        return

    # A child of multiprocessing may run its hooks before it has waited for its other threads.
    def after_main_thread() -> None:
        main_thread.join()
        _fail_process_if_unreported()

    threading.Thread(target=after_main_thread, daemon=False).start()


def _fail_process_if_unreported() -> None:
    """Make the exit status 1 if a save has failed and no caller has been told."""
    failed = _saves.wait()
    if not failed:
        return
    for save in failed:
        message = _failure_message(save, save.exception())
        print(f"pydist: the exit status is 1, because {message}", file=sys.stderr)

    is_child = multiprocessing.parent_process() is not None
    if is_child and multiprocessing.get_start_method() != "spawn":
        # A forked child is about to call os._exit itself, with a status of 0.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)

    # Python has no way for an exit hook to set the status, and os._exit would skip the hooks that
    # come later. So the C library is told to call _exit(1) once Python has finished.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
