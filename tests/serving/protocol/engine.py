"""A simulated engine around the real state machine, and the clock by which its timers run."""

import heapq
import math
from itertools import count

from pydist.serving.protocol.commands import Activity, Lockstep, Profile, WorkerReport
from pydist.serving.protocol.machine import EngineStateMachine

WORKERS = 2
LOCKSTEP = "lockstep"
"""The replica key of two engines that compute for one another."""
_numbers = count()


class Clock:
    """Simulated time. It passes only in `run`."""

    def __init__(self):
        self.now = 0.0
        self._events = []

    def at(self, time, action):
        heapq.heappush(self._events, (time, next(_numbers), action))

    def run(self, seconds, until=lambda: False, check=lambda: None):
        """Let `seconds` pass, or stop once `until()` holds. `check` follows each event."""
        end = self.now + seconds
        while not until():
            if not self._events or self._events[0][0] > end:
                self.now = end
                break
            time, _, action = heapq.heappop(self._events)
            self.now = max(self.now, time)
            action()
            check()
        check()


class Engine:
    """A `Scheduler`. Each worker's weights are the version that it was last written.

    Attributes:
        fate: How the present step goes on the connection: "done", "partly" or "lost".
        busy_until: When its running requests end.
        frozen_until: Until then it handles no command and runs no timer, as after SIGSTOP.
        last_heard: When a trainer last asked for its pause.
        pauses: How long each of its pauses has lasted.
        sins: What was done to it that must never be. The machine would swallow an assertion.
    """

    def __init__(self, key, clock, *, needs_staging):
        self._key = key
        self._clock = clock
        self._needs_staging = needs_staging
        self.partners = []
        self.pauses = []
        self.sins = []
        self.aborts = 0
        self.restart()

    def restart(self):
        profile = Profile(
            instance=str(next(_numbers)),
            workers=WORKERS,
            dtype="",
            replica_key=self._key,
            lockstep=Lockstep(name="", workers=2 * WORKERS) if self._key == LOCKSTEP else None,
        )
        self.machine = EngineStateMachine(profile, self)
        self.weights = ["start"] * WORKERS
        self.fate = "lost"
        self.is_up = True
        self.is_joined = False
        self.is_asleep = False
        self.user_pause = False
        self.busy_until = 0
        self.frozen_until = 0
        self.last_heard = -math.inf
        self._paused_at = None
        self._drain = None
        self._staged = None
        self._newest_owner = None

    @property
    def is_paused(self):
        return self._paused_at is not None

    @property
    def is_frozen(self):
        return self._clock.now < self.frozen_until

    @property
    def is_whole(self):
        return len(set(self.weights)) == 1

    @property
    def serves(self):
        return self.is_up and not self.is_paused and not self.user_pause

    def receive(self, command, reply):
        """Handle a command, at once unless the engine is frozen."""
        if self.is_frozen:
            self.call_later(0, lambda: self.receive(command, reply))
            return
        if command.name == "pause":
            self.last_heard = self._clock.now
        self.machine.handle(command, reply)

    # The Scheduler

    def call_later(self, seconds, callback):
        machine = self.machine

        def run():
            if self.machine is not machine:
                return
            if self.is_frozen:
                self._clock.at(self.frozen_until, run)
            else:
                callback()

        self._clock.at(self._clock.now + seconds, run)
        return lambda: None  # The machine must bear a timer that runs all the same.

    def activity(self):
        return Activity(
            is_busy=self._clock.now < self.busy_until,
            is_paused_by_user=self.user_pause,
            is_asleep=self.is_asleep,
            are_weights_asleep=self.is_asleep,
        )

    def pause(self, pause, on_paused):
        if not self.is_paused:
            self._paused_at = self._clock.now
        self._drain = None
        seconds_left = self.busy_until - self._clock.now
        if pause.in_flight == "abort" and seconds_left > 0:
            self.aborts += 1
            self.busy_until = 0
        if pause.in_flight != "wait" or seconds_left <= 0:
            on_paused(None)
            return

        def end_drain():
            if self._drain is end_drain:
                self._drain = None
                on_paused(None)

        self._drain = end_drain
        self.call_later(seconds_left, end_drain)

    def resume(self):
        self.pauses.append(self._clock.now - self._paused_at)
        self._paused_at = None
        self._drain = None

    def reject_requests(self):
        assert self.is_paused

    def set_label(self, version):
        assert set(self.weights) == {version}

    def run_on_workers(self, command):
        fate = self.fate
        self.fate = "lost"
        if command.name == "leave":
            self.is_joined = False
            self._newest_owner = None if command.owner else self._newest_owner
            return [WorkerReport()] * WORKERS

        self.is_joined = fate == "done"
        if self.is_asleep and not command.wakes and command.name != "write":
            self.sins.append("it was woken")
        self.is_asleep = False
        if command.name == "join" and fate == "done":
            self._newest_owner = max(command.owner, self._newest_owner or command.owner)
        has_written = command.name == "write" and fate != "lost"
        if has_written:
            self._judge_write(command)
            self.weights = [command.version, command.version if fate == "done" else "half"]
        self._staged = command.update if (command.name, fate) == ("stage", "done") else None
        failure = None if fate == "done" else "a worker failed"
        return [WorkerReport(failure, has_written)] * WORKERS

    def _judge_write(self, command):
        if self._needs_staging and self._staged != command.update:
            self.sins.append("it was written with nothing staged")
        if not self.is_paused or self._drain or any(other.serves for other in self.partners):
            self.sins.append("it was written while it or its partner ran")
        if self._newest_owner and command.owner < self._newest_owner:
            self.sins.append("an older owner has written it")
