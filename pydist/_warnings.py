"""Warnings that point at the user's line, however deep in pydist they arise."""

import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

Warnings: TypeAlias = dict[str, type[Warning]]
"""The category of each warning, by its message."""

_collected: ContextVar[Warnings | None] = ContextVar("collected", default=None)
"""Where this thread's warnings go while it is inside `collecting_warnings`."""
_given: set[str] = set()
"""The messages that were to be given only once, and have been."""


def warn(message: str, category: type[Warning] = UserWarning, *, once: bool = False) -> None:
    """Warn at the line that called pydist. With `once`, a process gives the message only once."""
    collected = _collected.get()
    if collected is not None:
        collected[message] = category
        return
    if once:
        if message in _given:
            return
        _given.add(message)

    # Another library's frames may lie between pydist's, so look for the outermost of pydist's.
    frames = traceback.walk_stack(sys._getframe())
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    outermost = max(depth for depth, module in enumerate(modules) if module.startswith("pydist."))
    # Depths count from 0 and stack levels from 1, and the user's frame is one further out.
    warnings.warn(message, category, stacklevel=outermost + 2)


@contextmanager
def collecting_warnings() -> Iterator[Warnings]:
    """Collect this thread's warnings, to give them later or to a user in another process."""
    collected: Warnings = {}
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)
