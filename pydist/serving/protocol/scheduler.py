"""The controls of an engine that its state machine needs. Each kind of engine implements them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from pydist.serving.protocol.commands import Activity, Command, InFlight, WorkerReport

REQUESTS_CANNOT_END = (
    "it has begun requests that cannot end while it is paused or asleep, and they would go on with "
    "the new weights; let them end, or pass in_flight='keep' or 'abort'"
)
"""The reason that a scheduler gives for refusing a pause that waits."""


class Pause(NamedTuple):
    """What a pause does with the requests that are running, and with what they have cached."""

    in_flight: InFlight
    keep_kv_cache: bool = False
    """Whether running requests go on over the KV that they have. It comes only with "keep"."""


class Scheduler(Protocol):
    """One engine, as its `EngineStateMachine` controls it. All calls are made in one thread.

    A good update calls `pause`, `run_on_workers` with a write, `set_label` and `resume`. One that
    is given up calls `resume` with no `set_label`, or `reject_requests` if the weights are torn.
    Between `pause` and `resume`, the engine's user must not be able to make it serve.
    """

    def pause(self, pause: Pause, on_paused: Callable[[str | None], None]) -> None:
        """Stop serving, and see to it that no later request hits what the old weights cached.

        Requests that arrive from now on wait, and no later pause aborts them or waits for them.
        A second pause may come before `resume`, and takes the place of the first: "abort" follows
        a "wait" that has run out of time, and a new trainer takes over a dead one's pause.

        `on_paused` is called once, now or later: with None, or with why the engine cannot pause.
        """

    def resume(self) -> None:
        """End pydist's pause. An engine that its user has paused stays paused."""

    def reject_requests(self) -> None:
        """End all requests, and refuse new ones until `resume`."""

    def set_label(self, version: int | str) -> None:
        """The weights are new. Stamp all that the engine generates from now on with this version.

        Two updates may bring different weights under one version.
        """

    def run_on_workers(self, command: Command) -> Sequence[WorkerReport]:
        """Have every worker join, stage, write, verify or leave, with its weights awake."""

    def activity(self) -> Activity:
        """What the engine is doing for its user. pydist's own pause is no part of that."""

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Callable[[], None]:
        """Run `callback` in the machine's thread after `seconds`, whether paused or not.

        Returns a function that cancels the timer. The callback may run all the same, if it is due.
        """
