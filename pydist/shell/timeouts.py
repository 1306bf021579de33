"""Timeouts, as users give them and as torch takes them."""

import math
from datetime import timedelta
from typing import TypeAlias

from pydist.core.errors import PydistError

Timeout: TypeAlias = float | timedelta
"""Seconds, or a timedelta."""
TIMEOUT = timedelta(minutes=30)


def as_timedelta(timeout: Timeout) -> timedelta:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise PydistError(f"timeout must be a positive, finite number of seconds, not {timeout!r}")
    # torch counts milliseconds, and takes zero to mean no limit.
    return timedelta(seconds=min(max(seconds, 0.001), 1e6))
