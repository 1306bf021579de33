"""The engine's side of an update. It runs inside the engine, and so outlives any trainer."""

from collections.abc import Callable, Sequence
from typing import Protocol

from pydist.serving.protocol.labels import label_of
from pydist.serving.protocol.commands import (
    UNHEARD,
    Command,
    InFlight,
    Profile,
    Status,
    Version,
    WorkerReport,
)
from pydist.serving.protocol.states import CHANGED, TRANSITIONS, Event, State

FROZEN = (
    "it has begun requests that cannot end while it is paused or asleep, and they would go on with "
    "the new weights; let them end, or pass in_flight='keep' or 'abort'"
)
"""Why a scheduler may refuse a pause that waits."""


class Scheduler(Protocol):
    """What an engine does for the machine. Between `pause` and `resume`, users cannot start it."""

    def pause(self, in_flight: InFlight, then: Callable[[str | None], None]) -> None:
        """Stop, and drop what was cached from the weights. `then` gets None, or why it cannot."""

    def resume(self) -> None:
        """Go on as its user has left it."""

    def bar(self) -> None: ...

    def label(self, version: int | str) -> None:
        """Stamp what it generates from now on with this version."""

    def on_workers(self, order: Command) -> Sequence[WorkerReport]:
        """Have them join, write or leave, with their weights awake."""


class EngineStateMachine:
    def __init__(self, profile: Profile, scheduler: Scheduler) -> None:
        self._profile, self._scheduler = profile, scheduler
        self.state: State = "serving"
        self._epoch = self._joined_at = 0
        self._owner: str | None = None
        """The update for which it is paused."""
        self._update: str | None = None
        self._label: Version = None
        self._connection: str | None = None

    def forget_version(self) -> None:
        """Something other than pydist has replaced or discarded its weights."""
        self._update = self._label = None

    def handle(self, order: Command, reply: Callable[[Status], None]) -> None:
        """It replies once, and only to a pause later than it returns."""
        if refusal := self._refusal(order):
            reply(self._status(refusal))
        elif order.name == "pause":
            self._pause(order, reply)
        elif order.name in ("join", "stage", "write", "leave"):
            reply(self._on_workers(order))
        else:
            if order.name == "commit":
                self._update, self._label = order.update, order.version
                self._scheduler.label(label_of(order.version, order.update))
            if order.name != "status":
                self._epoch, self._owner = self._epoch + 1, None
                self._step("commit" if order.name == "commit" else "release")
            reply(self._status())

    def _refusal(self, order: Command) -> str | None:
        is_owner, events = order.update == self._owner, TRANSITIONS[self.state]
        epoch = order.epoch if order.instance == self._profile.instance else -1
        is_fresh, is_connected = epoch == self._epoch, order.connection == self._connection
        is_allowed = {
            "status": True,
            "join": epoch >= self._joined_at,
            "stage": is_connected,
            "leave": is_connected,
            "pause": is_fresh,
            "write": is_owner and is_connected and "wrote all" in events,
            "commit": is_owner and "commit" in events,
            "release": is_owner or is_fresh,
        }[order.name]
        return None if is_allowed else "it has restarted, or another trainer is giving it orders"

    def _step(self, event: Event) -> None:
        self.state, action = TRANSITIONS[self.state][event]
        if action == "resume":
            self._scheduler.resume()
        elif action == "bar":
            self._scheduler.bar()

    def _pause(self, order: Command, reply: Callable[[Status], None]) -> None:
        self._epoch, self._owner = (epoch := self._epoch + 1), order.update
        self._step("pause")

        def paused(refusal: str | None) -> None:
            if self._epoch != epoch:
                refusal = "it was released before its requests had ended"
            elif self.state == "draining" and not refusal:
                self._step("drained")
            reply(self._status(refusal))

        # The weights that its requests began on are gone.
        is_too_late = self.state in CHANGED and order.in_flight == "wait"
        self._scheduler.pause("abort" if is_too_late else order.in_flight, paused)

    def _on_workers(self, order: Command) -> Status:
        try:
            reports = self._scheduler.on_workers(order)
        except Exception as error:
            reports = [
                WorkerReport(f"{UNHEARD}: {type(error).__name__}: {error}", has_written=True)
            ]
        failure = next((report.failure for report in reports if report.failure), None)
        self._connection = None if failure or order.name == "leave" else order.connection
        if order.name == "join" and not failure:
            self._epoch = self._joined_at = self._epoch + 1
        if order.name == "write":
            if has_written := any(report.has_written for report in reports):
                self.forget_version()
            self._step(
                "wrote nothing" if not has_written else "wrote part" if failure else "wrote all"
            )
        return self._status(failure, [note for report in reports for note in report.notes])

    def _status(self, refusal: str | None = None, notes: Sequence[str] = ()) -> Status:
        return Status(
            profile=self._profile,
            state=self.state,
            epoch=self._epoch,
            update=self._update,
            version=self._label,
            connection=self._connection,
            refusal=refusal,
            notes=tuple(dict.fromkeys(notes)),
        )
