"""Trainers and engines in one process, under a schedule of mishaps.

The coordinator and the state machine are the real ones. The network, the scheduler and the weights
are simulated, and the invariants are checked after everything that happens.
"""

import random
from itertools import count
from typing import NamedTuple

from pydist.serving.protocol.commands import Activity, Command, Lockstep, Profile, WorkerReport
from pydist.serving.protocol.coordinator import Coordinator
from pydist.serving.protocol.machine import EngineStateMachine
from pydist.serving.protocol.steps import StepFault, StepOutcome

RANKS, WORKERS = 2, 2
LOCKSTEP = "lockstep"
"""The replica key of two engines that compute for one another."""
COMMANDS = ["status", "join", "stage", "pause", "write", "commit", "release"]
KINDS = [
    *("order is lost", "order is late", "reply is lost"),
    *("engine dies", "engine restarts", "engine forgets", "user pauses", "user resumes"),
    *("trainer dies", "trainer is interrupted", "worker fails", "worker stalls"),
]
_numbers = count()


class Mishap(NamedTuple):
    """It strikes once, at the first such command to that engine."""

    command: str
    kind: str
    is_after: bool = False
    engine: str = "a"


class TrainerEnded(Exception):
    pass


class Engine:
    def __init__(self, key):
        self._key, self.user_pause, self.partners = key, False, []
        self.was_written_running, self.needs_staging, self.staged = False, False, None
        self.restart()

    def restart(self):
        profile = Profile(
            instance=str(next(_numbers)),
            workers=WORKERS,
            dtype="",
            replica_key=self._key,
            lockstep=Lockstep(name="", workers=2 * WORKERS) if self._key == LOCKSTEP else None,
        )
        self.machine, self.weights = EngineStateMachine(profile, self), ["start"] * WORKERS
        self.is_up, self.is_paused, self.is_joined, self.user_pause = True, False, False, False
        self.drains, self.fate = [], "lost"

    @property
    def serves(self):
        return self.is_up and not self.is_paused and not self.user_pause

    def activity(self):
        return Activity()

    def pause(self, pause, on_paused):
        self.is_paused = True
        self.drains.append(on_paused)

    def drain(self):
        while self.drains:
            self.drains.pop(0)(None)

    def resume(self):
        self.is_paused = False

    def reject_requests(self):
        assert self.is_paused

    def set_label(self, version):
        assert set(self.weights) == {version}

    def run_on_workers(self, command):
        """`fate` is how the step goes for all who take part in it."""
        fate, self.fate = self.fate, "lost"
        self.is_joined = fate == "done" and command.name != "leave"
        if command.name == "write" and fate != "lost":
            self.was_written_running |= self.needs_staging and self.staged != command.update
            is_running = not self.is_paused or self.drains
            # Not asserted here, where the machine would take it for a worker's failure.
            self.was_written_running |= bool(is_running) or any(x.serves for x in self.partners)
            self.weights = [command.version, command.version if fate == "done" else "half"]
        self.staged = command.update if (command.name, fate) == ("stage", "done") else None
        failure = None if fate == "done" else "a worker failed"
        return [WorkerReport(failure, command.name == "write" and fate != "lost")] * WORKERS


class World:
    def __init__(self, keys, mishaps=(), seed=0):
        """`keys` has each engine's replica key. With None, each rank has a part of an LLM."""
        self.parts = {
            x: [Engine(key) for _ in range(1 if key else RANKS)] for x, key in keys.items()
        }
        pair = [self.parts[name][0] for name, key in keys.items() if key == LOCKSTEP]
        for engine in pair:
            engine.partners = pair
        self.stages = seed % 2 == 1 or any(mishap.command == "stage" for mishap in mishaps)
        for engine in self.engines():
            engine.needs_staging = self.stages
        self.mishaps, self.late, self.random = list(mishaps), [], random.Random(seed)
        self.trainer, self.struck, self.paused_now, self.pauses = None, [], set(), {}

    def engines(self):
        return [part for parts in self.parts.values() for part in parts]

    def check(self):
        for engine in self.engines():
            assert not engine.was_written_running, "it was written while it or its partner ran"
            assert not engine.serves or len(set(engine.weights)) == 1, "it serves a mixture"
            assert engine.user_pause == self.pauses.get(engine, False), "a user's pause has changed"

    def deliver_late(self, share):
        for message in [x for x in self.late if self.random.random() < share]:
            self.late.remove(message)
            if (engine := message[0]).is_up:
                engine.machine.handle(message[1], lambda _: None)
                self.check()

    def _strike(self, step, is_after):
        """The kinds that strike each engine, once those that act at once have acted."""
        due = [x for x in self.mishaps if x.command == step.name and x.engine in step.commands]
        kinds = {name: set() for name in step.commands}
        for mishap in (x for x in due if x.is_after == is_after):
            self.mishaps.remove(mishap)
            self.struck.append(mishap)
            kinds[mishap.engine].add(kind := mishap.kind)
            for engine in self.parts[mishap.engine]:
                if kind in ("engine dies", "engine restarts"):
                    engine.restart()
                    engine.is_up, self.pauses[engine] = kind == "engine restarts", False
                elif kind.startswith("user"):
                    engine.user_pause = self.pauses[engine] = kind == "user pauses"
                engine.is_joined &= kind != "engine forgets"
        ends = [x for its in kinds.values() for x in its if x.startswith("trainer")]
        return kinds, next(iter(ends), None)

    def _transfer(self, steps, kinds):
        """The fault of a join or a write, and each engine's fate in it."""
        name, absent, failed = steps[0].name, [], []
        for engine in kinds:
            for rank, part in enumerate(self.parts[engine]):
                is_cut = kinds[engine] & {"order is lost", "order is late"} or not part.is_up
                is_out = not part.machine._allows(steps[rank].commands[engine]) or not (
                    part.is_joined or name == "join"
                )
                absent += [engine] * bool(is_cut or is_out)
            failed += [engine] * bool(kinds[engine] & {"worker fails", "worker stalls"})
        if not absent and not failed:
            return None, "done"
        is_late = any("worker stalls" in its for its in kinds.values())
        blamed = tuple(absent + failed) if self.random.random() < 0.8 else ()
        fate = "lost" if absent or name != "write" else "partly"
        return StepFault("the transfer failed", timed_out=is_late, engines=blamed), fate

    def _ask(self, engine, command, kinds, fate):
        if "order is late" in kinds:
            self.late.append((engine, command))
        if not engine.is_up or kinds & {"order is lost", "order is late"}:
            return StepFault("no answer")
        replies, engine.fate = [], fate
        engine.machine.handle(command, replies.append)
        engine.fate = "lost"
        if "worker stalls" not in kinds:
            engine.drain()
        if not replies or kinds & {"reply is lost", "worker stalls"}:
            return StepFault("no answer", timed_out="worker stalls" in kinds)
        return replies[0]

    def _take(self, steps):
        first = steps[0]
        assert {(x.name, tuple(x.commands), x.connection, x.in_haste) for x in steps} == {
            (first.name, tuple(first.commands), first[2], first.in_haste)
        }, "the ranks part ways"
        self.deliver_late(0.3)
        self.paused_now |= {*first.commands} if first.name == "pause" else set()
        kinds, end = self._strike(first, is_after=False)
        if not end:
            fault, fate = (
                self._transfer(steps, kinds)
                if first.name in ("join", "stage", "write")
                else (None, "lost")
            )
            outcomes = [StepOutcome({}, fault) for _ in steps]
            for name in first.commands:
                for rank, part in enumerate(self.parts[name]):
                    outcomes[rank].replies[name] = self._ask(
                        part, steps[rank].commands[name], kinds[name], fate
                    )
                    self.check()
            _, end = self._strike(first, is_after=True)
        self.check()
        if end:
            self._end_trainer(is_interrupted=end == "trainer is interrupted")
        return dict(enumerate(outcomes))

    def _end_trainer(self, is_interrupted):
        for rank, coordinator in enumerate(self.trainer if is_interrupted else ()):
            for name, command in coordinator.abandon().items():
                for part in self.parts[name][rank : rank + 1]:
                    self._ask(part, command, set(), "lost")
        self.trainer = None
        self.check()
        raise TrainerEnded

    def run(self, call):
        """What `call(coordinator)` returns, which must be the same on all ranks."""
        loops, outcomes = list(map(call, self.trainer)), None
        for _ in range(200):
            steps, results = [], []
            for loop in loops:
                try:
                    steps.append(loop.send(outcomes))
                except StopIteration as end:
                    results.append(end.value)
            if results:
                assert results == results[:1] * RANKS, "the ranks part ways"
                return results[0]
            outcomes = self._take(steps)
        raise AssertionError("it does not end")

    def connect(self):
        name = f"trainer {next(_numbers)}"
        self.trainer = [
            Coordinator(name, rank, lambda _: None, stages=self.stages) for rank in range(RANKS)
        ]
        if self.run(lambda coordinator: coordinator.add(list(self.parts)))[1]:
            self.trainer = None

    def update(self, version):
        """Its failures, or None if the trainer has ended or cannot connect."""
        try:
            if self.trainer is None:
                self.connect()
            if self.trainer is None:
                return None
            before, self.paused_now = {x: (x.machine, x.weights) for x in self.engines()}, set()
            struck, command = len(self.struck), Command(name="status", version=version)
            failures = self.run(lambda coordinator: coordinator.update(command))
        except TrainerEnded:
            return None
        touched = {mishap.engine for mishap in self.struck[struck:]}
        for name, parts in self.parts.items():
            unit = {x: its for x, its in self.parts.items() if its[0] in parts[0].partners}
            is_well = all(
                x not in touched and part.is_up
                for x, its in (unit or {name: parts}).items()
                for part in its
            )
            assert not (is_well and name in failures), "one engine has held another back"
            # An engine may restart just after its last word.
            if all(part.machine is before[part][0] for part in parts):
                self._check_claim(name, failures.get(name), version, before)
        return failures

    def _check_claim(self, name, failure, version, before):
        parts = [part for part in self.parts[name] if part.is_up]
        has_new = [set(part.weights) == {version} for part in parts]
        is_stopped = [part.is_paused for part in parts]
        is_same = [part.weights == before[part][1] for part in parts]
        if failure is None:
            assert (all(has_new), any(is_stopped)) == (True, False), "it is not up to date"
        elif failure.fate.startswith("its weights are as they were"):
            assert (all(is_same), failure.may_be_changed) == (True, False), failure
            assert "paused" in failure.fate or name not in self.paused_now or not any(is_stopped), (
                failure
            )
        elif failure.fate.startswith("it serves nothing"):
            assert not parts or any(is_stopped), failure
        elif failure.fate.startswith("if a write has reached it"):
            assert all(
                same or stopped for same, stopped in zip(is_same, is_stopped, strict=True)
            ), failure
        else:
            assert failure.fate.startswith("it has not confirmed the new weights"), failure
            assert all(has_new), failure

    def heal(self, version):
        """With no more mishaps, one update heals every engine, whatever commands come late."""
        self.mishaps.clear()
        for engine in self.engines():
            engine.is_up = True
            engine.drain()
        assert self.update(version) == {}, "the next update does not heal"
        self.deliver_late(1)
        for engine in self.engines():
            assert (set(engine.weights), engine.is_paused) == ({version}, False), "it is not healed"
        standings = self.run(Coordinator.standings)
        assert set(standings.values()) == {("current", version)}
