"""Timers for vLLM's `EngineCore`, whose one thread sleeps on its queue of inputs while paused."""

import logging
import threading
from collections.abc import Callable
from typing import Any

_CALLBACK = "pydist callback"
"""The type of an input that is a timer's callback. vLLM's own types are members of an enum."""


class CoreTimers:
    """Has a core's own thread run callbacks, in turn with its other inputs."""

    def __init__(self, core: Any) -> None:
        self._inputs = core.input_queue
        self._handle_input = core._handle_client_request
        core._handle_client_request = self._handle

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Callable[[], None]:
        """As `Scheduler.call_later`."""
        timer = threading.Timer(seconds, self._inputs.put_nowait, [(_CALLBACK, callback)])
        timer.daemon = True
        timer.start()
        return timer.cancel

    def _handle(self, kind: object, content: Any) -> None:
        if kind != _CALLBACK:
            self._handle_input(kind, content)
            return
        try:
            content()
        except Exception:
            # An exception here would end the core, and with it the server.
            logging.getLogger("pydist").exception("a timer of the engine's pause has failed")
