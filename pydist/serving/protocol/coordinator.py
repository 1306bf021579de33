"""The trainer's side of an update: which engine gets which order, and what follows from a failure.

Its methods yield steps, and are sent the outcomes of all ranks. It decides from nothing else, so
all ranks decide alike. Engines that are alike form a replica group, with one connection and one
plan. If that fails they are tried apart, so that one engine cannot hold the others back. Engines
in lockstep form one unit, which is never split.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import count
from typing import Literal, NamedTuple, TypeAlias

from pydist.core.errors import some
from pydist.serving.protocol.commands import UNHEARD, Command, CommandName, Status, Version
from pydist.serving.protocol.states import CHANGED
from pydist.serving.protocol.steps import Fault, Outcome, Step, Steps, WorkerName

Group: TypeAlias = tuple[str, ...]
Standing: TypeAlias = Literal["current", "stale", "torn", "away"]

_BARRED = "serves nothing until an update succeeds"


class Failure(NamedTuple):
    fault: Fault
    fate: str
    """What is known of the engine now."""
    may_be_changed: bool


class _Round(NamedTuple):
    """What went wrong in a step, for all ranks together."""

    silent: dict[str, Fault]
    refused: dict[str, Fault]
    fault: Fault | None

    def __bool__(self) -> bool:
        return any(self[:])

    def cause(self, engine: str) -> Fault:
        """The transfer's own fault says more than what followed from it."""
        own = self.silent.get(engine)
        if self.fault and own and not own.timed_out:
            return self.fault._replace(text=f"{self.fault.text}; {own.text}")
        if (
            self.fault
            and (refusal := self.refused.get(engine))
            and refusal.text.startswith(UNHEARD)
        ):
            return self.fault._replace(text=refusal.text)
        found = self.fault or own or self.refused.get(engine)
        return found or next(iter((self.silent | self.refused).values()))


def _grouped(engines: Iterable[str], key: Callable[[str], object]) -> list[Group]:
    found: dict[object, list[str]] = {}
    for engine in engines:
        found.setdefault(key(engine), []).append(engine)
    return [tuple(group) for group in found.values()]


class Coordinator:
    def __init__(
        self,
        trainer: str,
        rank: int,
        tell: Callable[[str], None],
        *,
        stages: bool = False,
        allow_adapters: Sequence[str] = (),
    ) -> None:
        """`trainer` is the same on all its ranks, and on no other's. `tell` gets reconnections.

        If it `stages`, engines take in patches before they are paused. `allow_adapters` has
        patterns of the LoRA adapters whose base may change under them.
        """
        self._stages = stages
        self._allow_adapters = allow_adapters
        self._ids, self._rank, self._tell = (f"{trainer}-{n}" for n in count()), rank, tell
        self.statuses: dict[str, dict[int, Status]] = {}
        """Each engine's last, by the rank that asked. Every rank may have a part of an `LLM`."""
        self.connections: dict[Group, str] = {}
        self.apart: dict[Group, str] = {}
        """Engines that can be joined alone and not together, with why."""
        self._suspects: set[str] = set()
        """They failed the last update, and have a connection each until they succeed."""
        self._order = Command(name="status")
        """What all orders of the last update share."""
        self._sent: dict[str, set[CommandName]] = {}
        self._instances: dict[str, str] = {}
        """As that update found them."""

    def _give(
        self, name: CommandName, engines: Iterable[str], step: Step | None = None
    ) -> Steps[_Round]:
        step, orders = step or Step(name, {}), {}
        for engine in engines:
            changes: dict[str, object] = {"name": name, "connection": step.connection}
            if known := self.statuses.get(engine, {}).get(self._rank):
                changes |= {"instance": known.profile.instance, "epoch": known.epoch}
            orders[engine] = self._order.model_copy(update=changes)
            self._sent.setdefault(engine, set()).add(name)
        return self._take_in((yield step._replace(orders=orders)) if orders else {})

    def _take_in(self, outcomes: Mapping[int, Outcome]) -> _Round:
        silent, refused = dict[str, Fault](), dict[str, Fault]()
        for rank, outcome in outcomes.items():
            for engine, reply in outcome.replies.items():
                if isinstance(reply, Fault):
                    silent.setdefault(engine, reply)
                    continue
                self.statuses.setdefault(engine, {})[rank] = reply
                if reply.refusal:
                    refused.setdefault(engine, Fault(reply.refusal))
        faults = [outcome.fault for outcome in outcomes.values() if outcome.fault]
        # A rank that has the cause itself says it best.
        return _Round(silent, refused, min(faults, key=lambda x: not x.is_bad_input, default=None))

    def _parts(self, engine: str) -> Iterable[Status]:
        return self.statuses[engine].values()

    def _first(self, engine: str) -> Status:
        return next(iter(self._parts(engine)))

    def _has(self, engine: str, update: str) -> bool:
        return all(part.update == update for part in self._parts(engine))

    def _is_changed(self, engine: str) -> bool:
        parts = list(self._parts(engine))
        return any(x.state in CHANGED or x.update != parts[0].update for x in parts)

    @property
    def dtypes(self) -> set[str]:
        return {self._first(engine).profile.dtype for engine in self.statuses}

    def _unit_of(self, engine: str) -> object:
        return self._first(engine).profile.lockstep or engine

    def _units(self, engines: Iterable[str]) -> list[Group]:
        return _grouped(engines, self._unit_of)

    def _with_partners(self, engines: Iterable[str]) -> Group:
        units = {self._unit_of(engine) for engine in engines if engine in self.statuses}
        return tuple(engine for engine in self.statuses if self._unit_of(engine) in units)

    def groups(self, engines: Iterable[str]) -> list[Group]:
        alone = self._with_partners(self._suspects.union(*self.apart))

        def likeness(engine: str) -> object:
            key = self._first(engine).profile.replica_key
            return (self._unit_of(engine),) if key is None or engine in alone else key

        return _grouped(engines, likeness)

    def _incomplete(self, engines: Iterable[str]) -> dict[str, Fault]:
        found: dict[str, Fault] = {}
        for unit in self._units(engines):
            workers = sum(self._first(engine).profile.workers for engine in unit)
            if (lockstep := self._first(unit[0]).profile.lockstep) and workers < lockstep.workers:
                text = (
                    f"it runs in lockstep with other servers, and {workers} of their "
                    f"{lockstep.workers} workers are here; all must be given, and answer"
                )
                found |= dict.fromkeys(unit, Fault(text, is_bad_input=True))
        return found

    def _serving_adapters(self, engines: Iterable[str]) -> dict[str, Fault]:
        """The engines that, by their last replies, serve adapters which an update would spoil."""
        found: dict[str, Fault] = {}
        for engine in engines:
            loaded = {name for part in self._parts(engine) for name in part.adapters}
            harmed = [name for name in sorted(loaded) if not self._may_change_base_of(name)]
            if harmed:
                text = (
                    f"it serves the LoRA adapters {some(harmed)} on top of its weights, and new "
                    "weights would change their answers; unload them, or use another server. If "
                    "that is meant, name them in allow_adapters= (--allow-adapter on the command "
                    "line)"
                )
                found[engine] = Fault(text, is_bad_input=True, is_unfit=True)
        return found

    def _may_change_base_of(self, adapter: str) -> bool:
        patterns = self._allow_adapters
        return adapter in patterns or any(fnmatchcase(adapter, pattern) for pattern in patterns)

    def _drop(self, engines: Iterable[str]) -> None:
        gone = set(engines)
        self.connections = {x: its for x, its in self.connections.items() if gone.isdisjoint(x)}

    def _join(self, group: Group) -> Steps[_Round]:
        self._drop(group)
        workers: list[WorkerName] = []
        for engine in group:
            ranks = [r for r, x in self.statuses[engine].items() for _ in range(x.profile.workers)]
            workers += [
                WorkerName(engine, number, rank) for number, rank in enumerate(sorted(ranks))
            ]
        step = Step("join", {}, next(self._ids), workers)
        if not (trouble := (yield from self._give("join", group, step))):
            self.connections[group] = step.connection
        return trouble

    def add(self, engines: Sequence[str]) -> Steps[tuple[dict[str, str], tuple[str, Fault] | None]]:
        """All or none. Returns the first name of each that has two, and the first failure."""
        names, earlier = (
            {self._first(x).profile.instance: x for x in self.statuses},
            dict(self.connections),
        )
        asked, twins = (yield from self._give("status", engines)), dict[str, str]()
        faults = asked.silent | asked.refused
        failure = next(((engine, faults[engine]) for engine in engines if engine in faults), None)
        for engine in () if failure else engines:
            if (first := names.setdefault(self._first(engine).profile.instance, engine)) != engine:
                twins[engine] = first
                del self.statuses[engine]
        new = [engine for engine in engines if engine not in twins]
        if not failure:
            unfit = self._incomplete(new) | self._serving_adapters(new)
            failure = next(iter(unfit.items()), None)
        for group in () if failure else self.groups(new):
            failure = failure or (yield from self._join_somehow(group))
        if failure:
            self.statuses = {x: its for x, its in self.statuses.items() if x not in engines}
            self.connections = earlier
        return twins, failure

    def _join_somehow(self, group: Group) -> Steps[tuple[str, Fault] | None]:
        if not (together := (yield from self._join(group))):
            return None
        for engine in together.silent if len(units := self._units(group)) > 1 else group:
            return engine, together.cause(engine)
        for unit in units:
            if alone := (yield from self._join(unit)):
                return unit[0], alone.cause(unit[0])
        self.apart[group] = together.cause(group[0]).text
        return None

    def remove(self, engines: Iterable[str]) -> None:
        self._drop(engines := list(engines))
        for engine in engines:
            del self.statuses[engine]

    def standings(self) -> Steps[dict[str, tuple[Standing, Version]]]:
        asked = yield from self._give("status", self.statuses)
        found: dict[str, tuple[Standing, Version]] = {}
        for engine in self.statuses:
            if engine in asked.silent or engine in asked.refused:
                found[engine] = "away", None
            elif self._is_changed(engine):
                found[engine] = "torn", None
            else:
                is_current = self._has(engine, self._order.update)
                found[engine] = "current" if is_current else "stale", self._first(engine).version
        return found

    def update(self, order: Command) -> Steps[dict[str, Failure]]:
        """`order` has the user's options. Every engine that is not in the result is up to date."""
        self._order, self._sent = order.model_copy(update={"update": next(self._ids)}), {}
        asked = yield from self._give("status", self.statuses)
        faults = asked.silent | asked.refused
        failures = {engine: self._failure(engine, fault, True) for engine, fault in faults.items()}
        self._instances = {x: self._first(x).profile.instance for x in self.statuses}
        # An adapter may have been loaded since the last update.
        answered = [engine for engine in self.statuses if engine not in failures]
        for engine, fault in self._serving_adapters(answered).items():
            failures[engine] = self._failure(engine, fault, False)
        incomplete = self._incomplete(engine for engine in self.statuses if engine not in failures)
        failures |= {x: self._failure(x, fault, False) for x, fault in incomplete.items()}
        for group in self.groups(engine for engine in self.statuses if engine not in failures):
            failures |= yield from self._bring(group)
        self._suspects = {x for x, failure in failures.items() if not failure.fault.is_the_trainers}
        return {engine: failures[engine] for engine in self.statuses if engine in failures}

    def _is_connected(self, group: Group) -> bool:
        ours = self.connections.get(group, "none")
        return all(part.connection == ours for engine in group for part in self._parts(engine))

    def _write(self, group: Group) -> Steps[_Round]:
        if not self._is_connected(group):
            self._tell(f"reconnecting to {some(group)} (phase: connect)")
            if trouble := (yield from self._join(group)):
                return trouble
        stage = Step("stage", {}, self.connections[group])
        if trouble := (yield from self._give("stage", group if self._stages else (), stage)):
            self._drop(group)
            return trouble
        trouble = yield from self._give("pause", group)
        if trouble.refused and not trouble.silent:
            # A dead trainer's order may have come in between.
            trouble = yield from self._give("pause", trouble.refused)
        if trouble:
            return trouble
        # Draining can take minutes, in which an adapter may have been loaded.
        if harmed := self._serving_adapters(group):
            return _Round({}, harmed, None)
        trouble = yield from self._give("write", group, Step("write", {}, self.connections[group]))
        if trouble.fault or trouble.refused:
            self._drop(group)
            return trouble
        return _Round({}, {}, None)  # The workers have said that they are done, whoever replied.

    def _bring(self, group: Group) -> Steps[dict[str, Failure]]:
        was_connected = self._is_connected(group)
        if not (trouble := (yield from self._write(group))):
            return (yield from self._commit(group))
        fault, failures = trouble.fault or Fault(""), dict[str, Failure]()
        is_at_join = self._sent[group[0]].isdisjoint(["stage", "pause"])
        lost = group if fault.is_the_trainers else self._with_partners(trouble.silent)
        if len(self._units(group)) == 1 and not lost:
            # A connection that has been idle for long may have been cut.
            is_cut = trouble.fault and not fault.timed_out and not any(map(self._is_changed, group))
            if was_connected and is_cut and not fault.is_bad_input:
                return (yield from self._bring(group))
            lost = group
        failures |= yield from self._give_up(lost, trouble)
        rest = [engine for engine in group if engine not in lost]
        blamed = self._with_partners(fault.engines if trouble.fault else trouble.refused)
        suspects = {*lost, *blamed} & {*group}
        well = tuple(engine for engine in rest if suspects and engine not in suspects)
        for part in [well] * bool(well) + self._units(x for x in rest if x not in well):
            failures |= yield from self._bring(part)
        if is_at_join and not (suspects or failures):
            self.apart[group] = fault.text
        return failures

    def _commit(self, group: Group) -> Steps[dict[str, Failure]]:
        trouble = first = yield from self._give("commit", group)
        if first:
            # The order or only its reply may have been lost, and a second does no harm.
            again = Step("commit", {}, in_haste=True)
            trouble = yield from self._give("commit", first.silent | first.refused, again)
        left = [engine for engine in group if not self._has(engine, self._order.update)]
        return {x: self._failure(x, first.cause(x), x in trouble.silent) for x in left}

    def _give_up(self, engines: Sequence[str], trouble: _Round) -> Steps[dict[str, Failure]]:
        """They serve what they had if they still have it, and otherwise nothing."""
        causes = {engine: trouble.cause(engine) for engine in engines}
        step = Step("release", {}, in_haste=any(fault.timed_out for fault in causes.values()))
        silent = (yield from self._give("release", engines, step)).silent
        return {x: self._failure(x, fault, x in silent) for x, fault in causes.items()}

    def abandon(self) -> Mapping[str, Command]:
        """For a rank that can take no more steps. These orders undo what can be undone."""
        self.connections = {}
        paused = [x for x, sent in self._sent.items() if "pause" in sent and "commit" not in sent]
        step = next(self._give("release", paused), None)
        return step.orders if step else {}

    def _failure(self, engine: str, fault: Fault, is_silent: bool) -> Failure:
        sent, is_changed = self._sent[engine], self._is_changed(engine)
        if is_silent and "commit" in sent:
            return Failure(
                fault, f"it has not confirmed the new weights; it serves those, or {_BARRED}", True
            )
        if is_silent and "write" in sent:
            return Failure(fault, f"if a write has reached it, it {_BARRED}", True)
        if is_changed:
            return Failure(fault, f"it {_BARRED}", True)
        if not is_silent and self._first(engine).profile.instance != self._instances[engine]:
            return Failure(fault, "it has restarted", False)
        is_paused = ("pause" in sent) if is_silent else self._first(engine).state != "serving"
        paused = ", but it may stay paused until the next update" * is_paused
        return Failure(fault, f"its weights are as they were{paused}", False)
