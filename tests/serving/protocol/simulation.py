"""Trainers and engines in one process, under a schedule of mishaps.

The coordinator, the state machine and the times that follow from `timeout` are the real ones. The
clock, the network, the scheduler and the weights are simulated. The invariants are checked after
everything that happens.
"""

import random
from datetime import timedelta
from itertools import count
from typing import NamedTuple

from pydist.serving.protocol.commands import Owner
from pydist.serving.protocol.coordinator import Coordinator
from pydist.serving.protocol.roster import Roster
from pydist.serving.protocol.steps import Difference, StepFault, StepOutcome
from pydist.serving.trainer.options import TrainerOptions, UpdateOptions
from tests.serving.protocol.engine import LOCKSTEP, Clock, Engine

RANKS = 2
TIMEOUT = 24
LONG = 1.5 * TIMEOUT
"""How long a stall, a freeze or an endless request lasts."""
COMMANDS = ["status", "join", "stage", "pause", "write", "commit", "release"]
KINDS = [
    *("order is lost", "order is late", "reply is lost", "worker fails", "worker stalls"),
    *("engine dies", "engine restarts", "engine forgets", "engine freezes"),
    *("user pauses", "user resumes", "user sleeps", "requests come", "requests never end"),
    *("trainer dies", "trainer is interrupted", "trainer bears a signal"),
    *("trainer stalls", "trainer is superseded"),
]
_HARMLESS = {"user pauses", "user resumes", "trainer bears a signal", "trainer stalls"}
"""An engine must get the update in spite of any one of these."""
_ON_CONNECTION = ("join", "stage", "write", "verify")
_numbers = count()


class Mishap(NamedTuple):
    """It strikes once, at the first such command to that engine."""

    command: str
    kind: str
    is_after: bool = False
    engine: str = "a"


class TrainerEnded(Exception):
    pass


class World:
    """`keys` has each engine's replica key. With None, each rank has a part of an LLM.

    Attributes:
        trainer: The coordinator of each rank, or None if the trainer has ended.
        outcome: That of the last update.
        weights: The trainer's, which are equal to some version's.
        most_paused: The most engines that the last update had paused at once, bar failing ones.
    """

    def __init__(self, keys, mishaps=(), seed=0):
        self.clock = Clock()
        stages = seed % 2 == 1 or any(mishap.command == "stage" for mishap in mishaps)
        self.options = TrainerOptions(
            None, "", 1, False, stages, timedelta(seconds=TIMEOUT), (), ()
        )
        self.parts = {}
        for name, key in keys.items():
            self.parts[name] = [
                Engine(key, self.clock, needs_staging=stages) for _ in range(1 if key else RANKS)
            ]
        pair = [self.parts[name][0] for name, key in keys.items() if key == LOCKSTEP]
        for engine in pair:
            engine.partners = pair

        self.mishaps = list(mishaps)
        self.struck = []
        self.trainer = None
        self.outcome = None
        self.weights = None
        self.most_paused = 0
        self._successor = None
        self._random = random.Random(seed)
        self._late = []
        self._user_pauses = {}
        self._told_to_pause = set()
        self._touched = set()
        """The engines that have had trouble of their own during the present update."""

    def engines(self):
        return [part for parts in self.parts.values() for part in parts]

    # Invariants

    def check(self):
        for engine in self.engines():
            assert not engine.sins, engine.sins
            assert engine.is_whole or not engine.serves, "it serves a mixture"
            assert engine.user_pause == self._user_pauses.get(engine, False), "a user's pause"
            served = {other.weights[0] for other in engine.partners if other.serves} - {"start"}
            assert len(served) < 2, "engines in lockstep serve two versions"
            silence = self.clock.now - max(engine.last_heard, engine.frozen_until)
            if engine.is_paused and engine.is_whole:
                assert silence < TIMEOUT, "it stays paused without a live owner"
        paused = [
            name
            for name in self._told_to_pause - self._touched
            if self.parts[name][0].is_paused and self.parts[name][0].is_whole
        ]
        self.most_paused = max(self.most_paused, len(paused))

    def wait(self, seconds=TIMEOUT, until=lambda: False):
        """Let time pass."""
        self.clock.run(seconds, until, self.check)

    def _check_claim(self, name, failure, version, before):
        """What an update has said of an engine must be true."""
        parts = [part for part in self.parts[name] if part.is_up]
        has_new = [set(part.weights) == {version} for part in parts]
        is_stopped = [part.is_paused for part in parts]
        is_same = [part.weights == before[part] for part in parts]
        if name in self.outcome.asleep:
            assert all(is_same), "it is not left alone"
        elif failure is None:
            assert all(has_new), "it is not up to date"
            assert not any(is_stopped), "it is not up to date, but paused"
        elif failure.fate.startswith("its weights are as they were"):
            assert (all(is_same), failure.may_be_changed) == (True, False), failure
            is_held = name in self._told_to_pause and any(is_stopped)
            assert "paused" in failure.fate or not is_held, failure
        elif failure.fate.startswith("it serves nothing"):
            assert not parts or any(is_stopped), failure
        elif failure.fate.startswith(("if a write has reached it in part", "when it last")):
            assert all(part.is_whole or part.is_paused for part in parts), failure
        else:
            assert failure.fate.startswith("it has not confirmed the new weights"), failure
            assert all(has_new), failure

    # Mishaps

    def deliver_late(self, share):
        for engine, command in [late for late in self._late if self._random.random() < share]:
            self._late.remove((engine, command))
            if engine.is_up:
                engine.receive(command, lambda _: None)
                self.check()

    def _strike(self, step, is_after):
        """The kinds that strike each of a step's engines, once those that act at once have."""
        kinds = {name: set() for name in step.commands}
        for mishap in list(self.mishaps):
            is_due = (mishap.command, mishap.is_after) == (step.name, is_after)
            if is_due and mishap.engine in step.commands and mishap in self.mishaps:
                self.mishaps.remove(mishap)
                self.struck.append(mishap)
                kinds[mishap.engine].add(mishap.kind)
                if mishap.kind not in _HARMLESS:
                    self._touched.add(mishap.engine)
                for engine in self.parts[mishap.engine]:
                    self._strike_engine(engine, mishap.kind)
                self._strike_trainer(mishap.kind)
        return kinds

    def _strike_engine(self, engine, kind):
        if kind in ("engine dies", "engine restarts"):
            engine.restart()
            engine.is_up = kind == "engine restarts"
            self._user_pauses[engine] = False
        elif kind == "engine forgets":
            engine.is_joined = False
        elif kind == "engine freezes":
            engine.frozen_until = self.clock.now + LONG
        elif kind in ("user pauses", "user resumes"):
            engine.user_pause = self._user_pauses[engine] = kind == "user pauses"
        elif kind == "user sleeps":
            engine.is_asleep = True
        elif kind.startswith("requests") and not engine.is_paused:
            engine.busy_until = self.clock.now + (2 if kind == "requests come" else LONG)

    def _strike_trainer(self, kind):
        if kind in ("trainer is interrupted", "trainer bears a signal"):
            self._release()
        if kind in ("trainer dies", "trainer is interrupted"):
            self.trainer = None
            raise TrainerEnded
        if kind == "trainer stalls":
            self.wait(LONG)
        if kind == "trainer is superseded":
            self._supersede()

    def _release(self):
        """What a signal's handler does. Every engine that hears it serves again at once."""
        for rank, coordinator in enumerate(self.trainer):
            for name, command in coordinator.releases().items():
                for part in self.parts[name][rank : rank + 1]:
                    self._send(part, command, set(), "lost")
        for name in self._told_to_pause - self._touched if not self._successor else ():
            for part in self.parts[name]:
                assert not (part.is_paused and part.is_whole), "a signal has left it paused"

    def _supersede(self):
        """Another trainer connects and updates, while the present one is stopped."""
        older = self.trainer
        mishaps = self.mishaps
        self.mishaps = []
        self._touched.update(self.parts)
        self.connect()
        if self.trainer:
            self._successor = self.trainer
            self.roll_out(UpdateOptions(version="the successor's"))
        self.trainer = older
        self.mishaps = mishaps

    # Steps

    def _transfer(self, steps, kinds):
        """The fault of a step on the connection, and each engine's fate in it."""
        name = steps[0].name
        absent = []
        failed = []
        is_late = False
        for engine, its_kinds in kinds.items():
            for rank, part in enumerate(self.parts[engine]):
                is_cut = its_kinds & {"order is lost", "order is late"} or not part.is_up
                is_refused = part.machine._refusal_of(steps[rank].commands[engine])
                if is_cut or is_refused or part.is_frozen or not (part.is_joined or name == "join"):
                    absent.append(engine)
                is_late |= part.is_frozen
            if its_kinds & {"worker fails", "worker stalls"}:
                failed.append(engine)
            is_late |= "worker stalls" in its_kinds
        if not absent and not failed:
            return None, "done"
        blamed = tuple(absent + failed) if self._random.random() < 0.8 else ()
        fate = "lost" if absent or name != "write" else "partly"
        return StepFault("the transfer failed", timed_out=is_late, engines=blamed), fate

    def _send(self, engine, command, kinds, fate):
        """A list that will hold the reply, or why there is none."""
        if "order is late" in kinds:
            self._late.append((engine, command))
        if not engine.is_up or kinds & {"order is lost", "order is late"}:
            return [StepFault("no answer")]
        replies = []
        if kinds & {"reply is lost", "worker stalls"}:
            replies.append(StepFault("no answer", timed_out="worker stalls" in kinds))
        engine.fate = fate
        engine.receive(command, replies.append)
        engine.fate = "lost"
        self.check()
        return replies

    def _differences(self, step):
        return tuple(
            Difference(name, "it differs", is_certain=True)
            for name in step.commands
            if any(set(part.weights) != {self.weights} for part in self.parts[name])
        )

    def _take(self, steps):
        first = steps[0]
        shapes = {(x.name, tuple(x.commands), x.connection, x.patience) for x in steps}
        assert len(shapes) == 1, "the ranks part ways"
        self.deliver_late(0.3)
        kinds = self._strike(first, is_after=False)
        if first.name == "pause":
            self._told_to_pause.update(first.commands)
        is_on_connection = first.name in _ON_CONNECTION
        fault, fate = self._transfer(steps, kinds) if is_on_connection else (None, "lost")

        pending = {}
        for name in first.commands:
            for rank, part in enumerate(self.parts[name]):
                pending[rank, name] = self._send(
                    part, steps[rank].commands[name], kinds[name], fate
                )
        patience = first.patience
        if fault and fault.timed_out:
            self.wait(self.options.connection_seconds)
            patience = "none"
        self.wait(self.options.reply_seconds(patience), lambda: all(pending.values()))

        differences = self._differences(first) if first.name == "verify" and not fault else ()
        outcomes = [StepOutcome({}, fault, differences) for _ in steps]
        for (rank, name), replies in pending.items():
            silence = StepFault("no answer", timed_out=True)
            outcomes[rank].replies[name] = replies[0] if replies else silence
        self._strike(first, is_after=True)
        self.check()
        return dict(enumerate(outcomes))

    def run(self, call):
        """What `call(coordinator)` returns, which must be the same on all ranks."""
        procedures = list(map(call, self.trainer))
        outcomes = None
        for _ in range(5000):
            steps = []
            results = []
            for procedure in procedures:
                try:
                    steps.append(procedure.send(outcomes))
                except StopIteration as end:
                    results.append(end.value)
            if results:
                assert results == results[:1] * RANKS, "the ranks part ways"
                return results[0]
            outcomes = self._take(steps)
        raise AssertionError("it does not end")

    # What a trainer does

    def connect(self, names=None):
        """Make a new trainer."""
        number = next(_numbers)
        name = f"trainer {number}"
        # Its clock may be behind those of earlier ones. Only an engine that has restarted, and so
        # has forgotten its owner, must rely on the clocks.
        has_restart = any(x.kind in ("engine dies", "engine restarts") for x in self.struck)
        claim = Owner(1000 * number if has_restart else self._random.randint(0, 100), name)
        self.trainer = [Coordinator(Roster(name, rank), lambda _: None) for rank in range(RANKS)]
        _, failure = self.run(lambda coordinator: coordinator.add(names or list(self.parts), claim))
        if failure:
            self.trainer = None

    def _connect_unrivalled(self):
        """If another trainer connects at the same time, either may win, so both end."""
        try:
            self.connect()
        finally:
            if self._successor:
                self.trainer = self._successor = None

    def roll_out(self, options):
        template = options.template(self.options)
        manner = options.manner(self.options)
        return self.run(lambda coordinator: coordinator.update(template, manner))

    def update(self, version, **options):
        """Its failures, or None if the trainer has ended or cannot connect."""
        self._told_to_pause = set()
        try:
            if self.trainer is None:
                self._connect_unrivalled()
            if self.trainer is None:
                return None
            return self._checked_update(UpdateOptions(version=version, **options))
        except TrainerEnded:
            return None
        finally:
            # A trainer that has been superseded ends.
            self.trainer = self._successor or self.trainer
            self._successor = None
            self._told_to_pause = set()

    def _checked_update(self, options):
        self.weights = options.version
        self.most_paused = 0
        self._touched = {name for name, parts in self.parts.items() if any(map(self._ails, parts))}
        machines = {part: part.machine for part in self.engines()}
        before = {part: part.weights for part in self.engines()}
        self.outcome = self.roll_out(options)
        failures = self.outcome.failures
        if self._successor:
            return failures

        assert self.most_paused <= (options.max_unavailable or len(self.parts)), "too many paused"
        for name, parts in self.parts.items():
            unit = {name, *(x for x, its in self.parts.items() if its[0] in parts[0].partners)}
            is_well = unit.isdisjoint(self._touched)
            assert not (is_well and name in failures), (
                f"one engine has held another back: {failures}"
            )
            # An engine may restart just after its last word.
            if all(part.machine is machines[part] for part in parts):
                self._check_claim(name, failures.get(name), options.version, before)
        return failures

    def _ails(self, engine):
        has_long_requests = engine.busy_until > self.clock.now + TIMEOUT / 2
        return not engine.is_up or engine.is_frozen or has_long_requests or engine.is_asleep

    def heal(self, version):
        """With no more mishaps, one update heals every engine, whatever commands come late."""
        self.mishaps.clear()
        for engine in self.engines():
            engine.is_up = True
            engine.busy_until = 0
        self.wait(max(0, *(engine.frozen_until - self.clock.now for engine in self.engines())))
        assert self.update(version) == {}, "the next update does not heal"
        self.deliver_late(1)
        for engine in self.engines():
            assert (set(engine.weights), engine.is_paused) == ({version}, False), "it is not healed"
        standings = self.run(Coordinator.standings)
        assert set(standings.values()) == {("current", version)}
        assert self.run(Coordinator.verify) == []
