"""Timeouts, and the polling loop by which pydist waits for what cannot wake it.

A *deadline* is a value of `time.monotonic()`.
"""

import math
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TypeAlias

from pydist.core.errors import PydistError

Timeout: TypeAlias = float | timedelta
"""Seconds, or a timedelta."""

TIMEOUT = timedelta(minutes=30)
"""The timeout where neither the caller nor the group gives one."""

# torch counts milliseconds, and takes zero to mean no limit.
_SHORTEST_TIMEOUT_SECONDS = 0.001
_LONGEST_TIMEOUT_SECONDS = 1e6

_FIRST_PAUSE_SECONDS = 0.0005
_LONGEST_PAUSE_SECONDS = 0.2
_PAUSE_GROWTH = 1.3


def as_timedelta(timeout: Timeout) -> timedelta:
    """Check a user's timeout, and bring it into the range that torch takes."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise PydistError(f"timeout must be a positive, finite number of seconds, not {timeout!r}")
    seconds = max(seconds, _SHORTEST_TIMEOUT_SECONDS)
    return timedelta(seconds=min(seconds, _LONGEST_TIMEOUT_SECONDS))


def time_left(deadline: float) -> timedelta:
    """The time until a deadline, as a timeout for torch. It is never zero."""
    return timedelta(seconds=max(deadline - time.monotonic(), _SHORTEST_TIMEOUT_SECONDS))


def polling(deadline: float, *, pause_seconds: float | None = None) -> Iterator[None]:
    """Yield at once, and then after each pause, until the deadline has passed.

    The pauses grow from under a millisecond to 0.2 s, unless `pause_seconds` fixes them.
    """
    yield
    growing_pause = _FIRST_PAUSE_SECONDS
    while time.monotonic() < deadline:
        if pause_seconds is None:
            growing_pause = min(_PAUSE_GROWTH * growing_pause, _LONGEST_PAUSE_SECONDS)
            time.sleep(growing_pause)
        else:
            time.sleep(pause_seconds)
        yield


def wait_until(
    condition: Callable[[], object], deadline: float, *, pause_seconds: float | None = None
) -> bool:
    """Poll a condition, and return whether it came true by the deadline."""
    return any(condition() for _ in polling(deadline, pause_seconds=pause_seconds))
