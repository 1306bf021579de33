"""The engine's side of an update: the table of its states, and the machine that follows the table.

The machine runs inside the engine, and so outlives any trainer. No event but a commit leads from
changed weights back to serving. The manual draws its picture from the table.

A pause or a sleep of the user's own is not a state. The `Scheduler` sets it aside during pydist's
pause, and applies it again on `resume`.
"""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeAlias

from pydist.serving.protocol.commands import (
    Command,
    EngineState,
    InFlight,
    Profile,
    Status,
    WeightVersion,
    WorkerReport,
    label_of,
)

EngineEvent: TypeAlias = Literal[
    "pause", "drained", "wrote nothing", "wrote part", "wrote all", "commit", "release"
]
SchedulerAction: TypeAlias = Literal["pause", "resume", "reject requests"]

TRANSITIONS: dict[EngineState, dict[EngineEvent, tuple[EngineState, SchedulerAction | None]]] = {
    # state: {event: (the next state, what the scheduler is told)}
    "serving": {
        "pause": ("draining", "pause"),
        "release": ("serving", None),
    },
    "draining": {
        "pause": ("draining", "pause"),
        "drained": ("paused", None),
        "release": ("serving", "resume"),
    },
    "paused": {
        "pause": ("draining", "pause"),
        "wrote nothing": ("paused", None),
        "wrote part": ("torn", "reject requests"),
        "wrote all": ("written", None),
        "release": ("serving", "resume"),
    },
    "written": {
        "pause": ("torn", "pause"),
        "commit": ("serving", "resume"),
        "release": ("torn", "reject requests"),
    },
    "torn": {
        "pause": ("torn", "pause"),
        "wrote nothing": ("torn", None),
        "wrote part": ("torn", "reject requests"),
        "wrote all": ("written", None),
        "release": ("torn", "reject requests"),
    },
}

WEIGHTS_CHANGED: frozenset[EngineState] = frozenset({"written", "torn"})
"""The states in which an engine serves nothing until an update succeeds."""

REQUESTS_CANNOT_END = (
    "it has begun requests that cannot end while it is paused or asleep, and they would go on with "
    "the new weights; let them end, or pass in_flight='keep' or 'abort'"
)
"""The reason that a scheduler gives for refusing a pause that waits."""


class Scheduler(Protocol):
    """The controls of an engine that the state machine needs. Each kind of engine implements them.

    Between `pause` and `resume`, the engine's user must not be able to make it serve.
    """

    def pause(self, in_flight: InFlight, on_paused: Callable[[str | None], None]) -> None:
        """Stop serving, and drop what was cached from the weights.

        `on_paused` is called once, now or later: with None, or with why the engine cannot pause.
        """

    def resume(self) -> None:
        """End pydist's pause. An engine that its user has paused stays paused."""

    def reject_requests(self) -> None:
        """End all requests, and refuse new ones until `resume`."""

    def set_label(self, version: int | str) -> None:
        """Stamp all that the engine generates from now on with this version."""

    def run_on_workers(self, command: Command) -> Sequence[WorkerReport]:
        """Have every worker join, stage, write or leave, with its weights awake."""


class EngineStateMachine:
    """Handles the commands that reach one engine, from any number of trainers."""

    def __init__(self, profile: Profile, scheduler: Scheduler) -> None:
        self._profile = profile
        self._scheduler = scheduler
        self.state: EngineState = "serving"
        self._epoch = 0
        self._epoch_of_last_join = 0
        self._paused_by: str | None = None
        """The id of the update that has paused the engine. Only that one may write and commit."""
        self._committed_update: str | None = None
        self._version: WeightVersion = None
        self._connection: str | None = None

    def forget_version(self) -> None:
        """Note that the weights of the last commit have been replaced or discarded."""
        self._committed_update = None
        self._version = None

    def handle(self, command: Command, reply: Callable[[Status], None]) -> None:
        """Carry a command out, and call `reply` once. Only a pause may reply after this returns."""
        if not self._allows(command):
            reply(self._status("it has restarted, or another trainer is giving it orders"))
        elif command.name == "status":
            reply(self._status())
        elif command.name == "pause":
            self._pause(command, reply)
        elif command.name == "commit":
            self._committed_update = command.update
            self._version = command.version
            self._scheduler.set_label(label_of(command.version, command.update))
            self._end_pause("commit")
            reply(self._status())
        elif command.name == "release":
            self._end_pause("release")
            reply(self._status())
        else:
            reply(self._run_on_workers(command))

    def _allows(self, command: Command) -> bool:
        """Whether a command is neither out of date, nor out of turn, nor another trainer's."""
        # An epoch from before a restart is older than any since.
        epoch = command.epoch if command.instance == self._profile.instance else -1
        is_fresh = epoch == self._epoch
        owns_pause = command.update == self._paused_by
        is_connected = command.connection == self._connection
        possible_events = TRANSITIONS[self.state]
        return {
            "status": True,
            "join": epoch >= self._epoch_of_last_join,
            "stage": is_connected,
            "leave": is_connected,
            "pause": is_fresh,
            "write": owns_pause and is_connected and "wrote all" in possible_events,
            "commit": owns_pause and "commit" in possible_events,
            "release": owns_pause or is_fresh,
        }[command.name]

    def _transition(self, event: EngineEvent) -> None:
        """Follow the table. The action "pause" is left to `_pause`, which has its arguments."""
        self.state, action = TRANSITIONS[self.state][event]
        if action == "resume":
            self._scheduler.resume()
        elif action == "reject requests":
            self._scheduler.reject_requests()

    def _pause(self, command: Command, reply: Callable[[Status], None]) -> None:
        """Pause the engine for this command's update, which takes over any earlier pause."""
        self._epoch += 1
        epoch_of_pause = self._epoch
        self._paused_by = command.update
        self._transition("pause")

        def on_paused(refusal: str | None) -> None:
            if self._epoch != epoch_of_pause:
                refusal = "it was released before its requests had ended"
            elif self.state == "draining" and not refusal:
                self._transition("drained")
            reply(self._status(refusal))

        in_flight = command.in_flight
        if in_flight == "wait" and self.state in WEIGHTS_CHANGED:
            # The weights that its requests began on are gone.
            in_flight = "abort"
        self._scheduler.pause(in_flight, on_paused)

    def _end_pause(self, event: Literal["commit", "release"]) -> None:
        self._epoch += 1
        self._paused_by = None
        self._transition(event)

    def _run_on_workers(self, command: Command) -> Status:
        """Handle a join, a stage, a write or a leave."""
        workers_unreached = False
        try:
            reports = self._scheduler.run_on_workers(command)
        except Exception as error:
            workers_unreached = True
            reason = f"it could not command its workers: {type(error).__name__}: {error}"
            # Some may have got the command all the same.
            reports = [WorkerReport(reason, has_written=True)]
        failure = next((report.failure for report in reports if report.failure), None)

        is_disconnected = failure or command.name == "leave"
        self._connection = None if is_disconnected else command.connection
        if command.name == "join" and not failure:
            self._epoch += 1
            self._epoch_of_last_join = self._epoch
        if command.name == "write":
            if any(report.has_written for report in reports):
                self.forget_version()
                self._transition("wrote part" if failure else "wrote all")
            else:
                self._transition("wrote nothing")

        notes = [note for report in reports for note in report.notes]
        return self._status(failure, notes, workers_unreached=workers_unreached)

    def _status(
        self,
        refusal: str | None = None,
        notes: Sequence[str] = (),
        *,
        workers_unreached: bool = False,
    ) -> Status:
        return Status(
            profile=self._profile,
            state=self.state,
            epoch=self._epoch,
            update=self._committed_update,
            version=self._version,
            connection=self._connection,
            refusal=refusal,
            workers_unreached=workers_unreached,
            notes=tuple(dict.fromkeys(notes)),
        )
