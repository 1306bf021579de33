"""Says what a trainer is waiting for, when that takes long."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger("pydist")

_FIRST_SECONDS, _MOST_SECONDS = 3.0, 60.0


@contextmanager
def telling_of_waits(what: Callable[[], str], *, is_told: bool = True) -> Iterator[None]:
    began, has_ended = time.monotonic(), threading.Event()

    def tell() -> None:
        pause = _FIRST_SECONDS
        while not has_ended.wait(pause):
            logger.warning("waiting for %.0f s now for %s", time.monotonic() - began, what())
            pause = min(2 * pause, _MOST_SECONDS)

    if is_told:
        threading.Thread(target=tell, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
