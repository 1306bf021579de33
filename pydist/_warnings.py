"""Warnings that point at the user's line, however deep in pydist they arise."""

import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

Warnings: TypeAlias = dict[str, type[Warning]]
"""Each message, with its category."""
_collected: ContextVar[Warnings | None] = ContextVar("collected", default=None)
_given: set[str] = set()


def warn(message: str, category: type[Warning] = UserWarning, *, once: bool = False) -> None:
    if (collected := _collected.get()) is not None:
        collected[message] = category
    elif not (once and message in _given):
        _given.update([message] * once)
        frames = traceback.walk_stack(sys._getframe())
        names = [frame.f_globals.get("__name__", "") for frame, _ in frames]
        outermost = max(i for i, name in enumerate(names) if name.startswith("pydist."))
        warnings.warn(message, category, stacklevel=outermost + 2)


@contextmanager
def collecting_warnings() -> Iterator[Warnings]:
    """This thread's are kept for later, or for a user who is in another process."""
    token = _collected.set(collected := Warnings())
    try:
        yield collected
    finally:
        _collected.reset(token)
