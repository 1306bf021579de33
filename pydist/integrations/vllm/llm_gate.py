"""Lets one thread generate with a `vllm.LLM` while another updates it.

An `LLM` runs only when it is called, and takes one call at a time. So its user's calls and pydist's
commands take turns here, and the user's wait while an update has paused the engine.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from pydist.core.errors import PydistError
from pydist.serving.protocol.commands import Command, EngineState
from pydist.serving.unavailable import NO_WHOLE_ADAPTER

_USERS_METHODS = ("add_request", "step")
"""The methods of vLLM's `LLMEngine` that all generation goes through."""


class LlmGate:
    """The turns at one `LLMEngine`. `gate_of` makes it."""

    def __init__(self) -> None:
        self._turn = threading.Condition()
        self._queue = threading.Lock()
        """A command holds it while it waits for its turn, so that a loop of steps lets it in."""
        self._states: dict[str, EngineState] = {}
        """By adapter. "" is the base model."""
        self._lease_seconds: float | None = None
        self._last_command_time = 0.0

    @contextmanager
    def turn_for_command(self) -> Iterator[None]:
        """Keep the user's calls out while a command is carried out."""
        with self._queue, self._turn:
            yield

    def note_reply(self, command: Command, state: EngineState) -> None:
        """Note the state that a command has left the engine in, during that command's turn."""
        self._states[command.adapter] = state
        if command.name == "pause":
            self._lease_seconds = command.lease_seconds
        if command.name != "status":
            self._last_command_time = time.monotonic()
        self._turn.notify_all()

    def call_when_serving(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Make one of the user's calls, once no update is holding the engine."""
        with self._queue:
            pass
        with self._turn:
            while self._is_held:
                self._wait_for_command()
            asked_for = getattr(options.get("lora_request"), "lora_name", None)
            if asked_for and self._states.get(asked_for) == "torn":
                raise PydistError(NO_WHOLE_ADAPTER)
            return method(*arguments, **options)

    @property
    def _is_held(self) -> bool:
        """Whether an update is holding the engine. A torn adapter refuses only its own requests."""
        return any(
            state != "serving" and not (adapter and state == "torn")
            for adapter, state in self._states.items()
        )

    def _wait_for_command(self) -> None:
        if self._states.get("") == "torn":
            raise PydistError(
                "an update failed midway, so this LLM serves nothing until one succeeds"
            )
        seconds_left = None
        if self._lease_seconds is not None:
            seconds_left = self._last_command_time + self._lease_seconds - time.monotonic()
            if seconds_left <= 0:
                raise PydistError(
                    "an update was interrupted, and has left this LLM paused; update it again"
                )
        self._turn.wait(seconds_left)


def gate_of(engine: Any) -> LlmGate:
    """The gate of an `LLMEngine`. The first call puts it in front of the engine's methods."""
    if "pydist_gate" not in vars(engine):
        engine.pydist_gate = LlmGate()
        # With a strong reference to itself, a deleted engine would keep its GPU's memory.
        proxy = weakref.proxy(engine)
        for name in _USERS_METHODS:
            method = getattr(type(engine), name)
            setattr(engine, name, partial(engine.pydist_gate.call_when_serving, method, proxy))
    gate: LlmGate = engine.pydist_gate
    return gate
