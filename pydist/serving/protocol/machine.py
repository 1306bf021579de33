"""The engine's side of an update: the table of its states, and the machine that follows the table.

The machine runs inside the engine, and so outlives any trainer. No event but a whole write leads
from mixed weights back to serving. The manual draws its picture from the table.

Every pause is *leased*. A trainer renews the lease by asking for the pause again, as it does while
requests drain. When the lease runs out, the machine releases the engine as the trainer would have.

After a whole write, an engine *commits* by itself, and serves without waiting for the trainer. Only
one that is in lockstep with others waits to be told.

An engine has one *owner*: the newest trainer that has joined it. Older ones get only its status.

A pause or a sleep of the user's own is not a state. The `Scheduler` sets it aside during pydist's
pause, and applies it again on `resume`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, TypeAlias

from pydist.serving.protocol.commands import (
    Activity,
    Command,
    EngineState,
    Owner,
    Profile,
    Status,
    WeightVersion,
    WorkerReport,
    label_of,
)
from pydist.serving.protocol.scheduler import Pause, Scheduler

EngineEvent: TypeAlias = Literal[
    "pause", "drained", "wrote nothing", "wrote part", "wrote all", "commit", "release"
]
SchedulerAction: TypeAlias = Literal["pause", "resume", "reject requests"]
_Reply: TypeAlias = Callable[[Status], None]
_TimerName: TypeAlias = Literal["lease", "drain", "give up", "reply"]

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
    # A write ends with a vote of all on its connection, so the new weights are whole everywhere.
    "written": {
        "pause": ("draining", "pause"),
        "commit": ("serving", "resume"),
        "release": ("serving", "resume"),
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
"""The states in which an engine no longer has the weights that it last served."""

ASLEEP = "its user has put it to sleep"
_OUT_OF_TURN = "it has restarted, or another trainer is giving it orders"
_RELEASED = "its pause has ended, since it was released or heard nothing from the trainer for long"


@dataclass
class _Hold:
    """One update's pause of the engine, from its first pause command to its commit or release."""

    update: str
    attempt: object = None
    """A token for the scheduler's pause that is under way, by which an older one knows itself."""
    is_ready: bool = False
    """Whether the engine has stopped, and no write has been tried since."""
    refusal: str | None = None
    """Why the engine could not stop, until the trainer has been told."""
    waiting: list[_Reply] = field(default_factory=list)
    """The pause commands that have had no reply yet."""
    timers: dict[_TimerName, Callable[[], None]] = field(default_factory=dict)
    """What cancels each timer that is running."""


class EngineStateMachine:
    """Handles the commands that reach one engine, from any number of trainers."""

    def __init__(self, profile: Profile, scheduler: Scheduler) -> None:
        self._profile = profile
        self._scheduler = scheduler
        self.state: EngineState = "serving"
        self._epoch = 0
        self._epoch_of_last_join = 0
        self._hold: _Hold | None = None
        """Only the update that holds the engine may write and commit."""
        self._released_update: str | None = None
        """The update whose pause has ended last with no commit. Its trainer may not know that."""
        self._write: Command | None = None
        """The last write. It has the version of the weights, in case no commit follows."""
        self._weights_id: str | None = None
        self._version: WeightVersion = None
        self._connection: str | None = None
        self._owner: Owner | None = None
        self._writer: Owner | None = None
        """The last owner that has written. It gets the engine back from one that leaves without."""
        self._activity = Activity()

    def forget_version(self) -> None:
        """Note that the weights of the last commit have been replaced or discarded."""
        self._weights_id = None
        self._version = None

    def note_version(self, weights_id: str, version: WeightVersion) -> None:
        """Note and label new weights, as when the engine has started on a published version."""
        self._weights_id = weights_id
        self._version = version
        self._scheduler.set_label(label_of(version, weights_id))

    def handle(self, command: Command, reply: _Reply) -> None:
        """Carry a command out, and call `reply` once. Only a pause may reply after this returns."""
        if refusal := self._refusal_of(command):
            self._turn_away(command, refusal)
            reply(self._status(refusal))
        elif command.name == "status":
            self._activity = self._scheduler.activity()
            reply(self._status())
        elif command.name == "pause":
            self._pause(command, reply)
        elif command.name in ("commit", "release"):
            self._end_pause("commit" if command.name == "commit" else "release")
            reply(self._status())
        else:
            reply(self._run_on_workers(command))

    # Which commands are carried out

    def _refusal_of(self, command: Command) -> str | None:
        """Why a command is not to be carried out, if it is not."""
        if not self._allows(command):
            return _RELEASED if command.update == self._released_update else _OUT_OF_TURN
        if command.name == "pause" and command.keep_kv_cache and self._profile.cannot_keep_kv:
            return self._profile.cannot_keep_kv
        # A write is not refused: its pause has asked just before.
        may_wake = command.name in ("join", "stage", "pause", "verify")
        if may_wake and not command.wakes:
            self._activity = self._scheduler.activity()
            if self._activity.are_weights_asleep:
                return ASLEEP
        return None

    def _allows(self, command: Command) -> bool:
        """Whether a command is neither out of date, nor out of turn, nor an older owner's."""
        if command.name == "status":
            return True
        if command.owner and self._owner and command.owner < self._owner:
            return False
        # An epoch from before a restart is older than any since. One that is ahead is another dp
        # rank's, whose timers have run differently.
        epoch = command.epoch if command.instance == self._profile.instance else -1
        is_fresh = epoch >= self._epoch
        owns_pause = self._hold is not None and command.update == self._hold.update
        is_stopped = self._hold is not None and self._hold.attempt is None
        is_connected = command.connection == self._connection
        possible_events = TRANSITIONS[self.state]
        return {
            "join": epoch >= self._epoch_of_last_join,
            "stage": is_connected,
            "verify": is_connected,
            "leave": is_connected,
            "pause": is_fresh or self._is_repeated(command),
            "write": owns_pause and is_stopped and is_connected and "wrote all" in possible_events,
            "commit": owns_pause and "commit" in possible_events,
            "release": owns_pause or is_fresh,
        }[command.name]

    def _is_repeated(self, command: Command) -> bool:
        """Whether a pause command only asks how the pause that it began before is getting on."""
        hold = self._hold
        if hold is None or hold.update != command.update:
            return False
        return hold.attempt is not None or hold.is_ready or hold.refusal is not None

    def _turn_away(self, command: Command, refusal: str) -> None:
        """Leave the connection if the trainer is waiting on it for a command that is refused."""
        is_awaited = command.name in ("stage", "write", "verify") and refusal != _OUT_OF_TURN
        if is_awaited and command.connection == self._connection:
            self._run_on_workers(command.model_copy(update={"name": "leave", "owner": None}))

    def _transition(self, event: EngineEvent) -> None:
        """Follow the table. The action "pause" is left to `_stop`, which has its arguments."""
        if self.state == "written":
            assert self._write is not None
            self.note_version(self._write.weights_id or self._write.update, self._write.version)
        self.state, action = TRANSITIONS[self.state][event]
        if action == "resume":
            self._scheduler.resume()
        elif action == "reject requests":
            self._scheduler.reject_requests()

    # Pausing

    def _pause(self, command: Command, reply: _Reply) -> None:
        """Pause the engine for this command's update, which takes over any other update's pause."""
        is_repeated = self._is_repeated(command)
        if not is_repeated:
            self._epoch = max(self._epoch, command.epoch) + 1
            self._released_update = None
            self._drop_hold()
            self._hold = _Hold(command.update)
        hold = self._hold
        assert hold is not None
        hold.waiting.append(reply)
        self._set_timer(hold, "lease", command.lease_seconds, partial(self._end_pause, "release"))

        if not is_repeated:
            self._transition("pause")
            pause = Pause(command.in_flight, command.keep_kv_cache)
            if self.state == "torn":
                # The weights that its requests began on are gone.
                pause = Pause("keep" if command.in_flight == "keep" else "abort")
            self._stop(hold, pause)
            if hold.attempt and pause.in_flight == "wait":
                abort = partial(self._stop, hold, Pause("abort"))
                self._set_timer(hold, "drain", command.drain_seconds, abort)
            if hold.attempt:
                give_up = partial(self._give_up, hold, command)
                self._set_timer(hold, "give up", command.pause_seconds, give_up)

        if hold.attempt:
            self._set_timer(hold, "reply", command.reply_seconds, partial(self._answer, hold))
        else:
            self._answer(hold)

    def _stop(self, hold: _Hold, pause: Pause) -> None:
        """Have the scheduler stop the engine, in place of any pause that it is still making."""
        attempt = object()
        hold.attempt = attempt

        def on_paused(refusal: str | None) -> None:
            if hold.attempt is attempt:
                self._end_attempt(hold, refusal)

        try:
            self._scheduler.pause(pause, on_paused)
        except Exception as error:
            on_paused(f"it could not pause: {type(error).__name__}: {error}")

    def _end_attempt(self, hold: _Hold, refusal: str | None) -> None:
        """Note that the engine has stopped, or why it has not, and tell the trainer."""
        hold.attempt = None
        hold.is_ready = refusal is None
        hold.refusal = refusal
        self._set_timer(hold, "drain", None)
        self._set_timer(hold, "give up", None)
        if hold.is_ready and self.state == "draining":
            self._transition("drained")
        self._answer(hold)

    def _give_up(self, hold: _Hold, command: Command) -> None:
        refusal = f"it took over {command.pause_seconds:.3g} s to pause"
        if command.in_flight == "wait" and command.drain_seconds is None:
            refusal = (
                f"it took over {command.pause_seconds:.3g} s to end its running requests; "
                "in_flight='abort' would not wait for them, and drain_timeout= would cut them short"
            )
        self._end_attempt(hold, refusal)

    def _answer(self, hold: _Hold) -> None:
        """Reply to the pause commands that are waiting, with how far the pause has got."""
        self._set_timer(hold, "reply", None)
        replies = hold.waiting
        if not replies:
            return
        status = self._status(hold.refusal)
        hold.waiting = []
        hold.refusal = None
        for reply in replies:
            reply(status)

    def _set_timer(
        self,
        hold: _Hold,
        name: _TimerName,
        seconds: float | None,
        action: Callable[[], None] = lambda: None,
    ) -> None:
        """Start one of a hold's timers anew, or with no `seconds`, stop it."""
        if cancel_earlier := hold.timers.pop(name, None):
            cancel_earlier()
        if seconds is None:
            return

        def act_unless_cancelled() -> None:
            if hold.timers.get(name) is cancel:
                del hold.timers[name]
                action()

        cancel = self._scheduler.call_later(seconds, act_unless_cancelled)
        hold.timers[name] = cancel

    def _drop_hold(self) -> None:
        """Stop the timers of the pause that there is, and tell whoever still waits for it."""
        hold = self._hold
        self._hold = None
        if hold is None:
            return
        for name in list(hold.timers):
            self._set_timer(hold, name, None)
        hold.attempt = None
        hold.refusal = _RELEASED
        self._answer(hold)

    def _end_pause(self, event: Literal["commit", "release"]) -> None:
        self._epoch += 1
        if self._hold and event == "release":
            self._released_update = self._hold.update
        self._drop_hold()
        self._transition(event)

    # The workers

    def _run_on_workers(self, command: Command) -> Status:
        """Handle a join, a stage, a write, a verify or a leave."""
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
            self._note_join(command)
        elif command.name == "write":
            has_written = any(report.has_written for report in reports)
            self._note_write(command, has_written=has_written, has_failed=bool(failure))
        elif command.name == "leave" and command.owner:
            self._owner = self._writer

        notes = [note for report in reports for note in report.notes]
        return self._status(failure, notes, workers_unreached=workers_unreached)

    def _note_join(self, command: Command) -> None:
        if command.owner and command.owner != self._owner:
            self._owner = command.owner
            if self._hold:
                # The older owner can neither use its pause now, nor end it.
                self._end_pause("release")
        self._epoch += 1
        self._epoch_of_last_join = self._epoch

    def _note_write(self, command: Command, *, has_written: bool, has_failed: bool) -> None:
        assert self._hold is not None
        self._hold.is_ready = False
        if not has_written:
            self._transition("wrote nothing")
            return
        self._write = command
        self._writer = self._owner
        self.forget_version()
        self._transition("wrote part" if has_failed else "wrote all")
        # Engines in lockstep can resume only together, and one of them may yet have failed.
        if self.state == "written" and self._profile.lockstep is None:
            self._end_pause("commit")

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
            update=self._weights_id,
            version=self._version,
            connection=self._connection,
            owner=self._owner,
            activity=self._activity,
            is_pausing=self._hold is not None and self._hold.attempt is not None,
            refusal=refusal,
            was_out_of_date=refusal in (_OUT_OF_TURN, _RELEASED),
            workers_unreached=workers_unreached,
            notes=tuple(dict.fromkeys(notes)),
        )
