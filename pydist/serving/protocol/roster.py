"""What a trainer knows of its engines, and the one way in which it sends them commands.

Engines that hold a model alike form a *replica group*, with one connection and one plan. All on a
connection are written at once, so an engine that would hold the others back is kept apart: one that
failed the last update, and one that has lately had requests to wait for. The limit of that is a
*lockstep unit*, which is never split: engines that compute for one another, or else a single one.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import count
from typing import TypeAlias

from pydist.core.errors import abbreviate
from pydist.serving.protocol.commands import Command, CommandName, Owner, Status
from pydist.serving.protocol.machine import ASLEEP
from pydist.serving.protocol.problems import Problems
from pydist.serving.protocol.steps import (
    CommandStep,
    Patience,
    Procedure,
    StepFault,
    StepOutcome,
    WorkerId,
)

EngineNames: TypeAlias = tuple[str, ...]

_UPDATES_APART = 3
"""For so many updates, an engine that had requests to wait for keeps a connection of its own.
Regrouping costs a reconnection, so it should not follow every change of load."""


def _group_by(engines: Iterable[str], key: Callable[[str], object]) -> list[EngineNames]:
    groups: dict[object, list[str]] = {}
    for engine in engines:
        groups.setdefault(key(engine), []).append(engine)
    return [tuple(group) for group in groups.values()]


class Roster:
    """The engines of one trainer, as one of its ranks sees them. All ranks see the same.

    Args:
        trainer_id: The same on all the trainer's ranks, and on no other trainer.
        rank: This rank of the trainer.
        allow_adapters: Patterns of the LoRA adapters whose base may change under them.
        adapter: The name of the LoRA adapter that is updated, or "" for the base model.

    Attributes:
        statuses: Each engine's last status, by the rank that asked for it. A server has one. An
            `LLM` has one for each rank, since every rank holds a part of it.
        claims: The claim under which the trainer commands each engine.
        connections: The id of each replica group's connection.
        unjoinable: The groups whose engines can be joined alone and not together, each with why.
        suspects: The engines that failed their last update. They connect apart until they succeed.
        most_together: The most engines that may share a connection, if there is a limit.
    """

    def __init__(
        self, trainer_id: str, rank: int, allow_adapters: Sequence[str] = (), adapter: str = ""
    ) -> None:
        self._ids = (f"{trainer_id}-{number}" for number in count())
        self._rank = rank
        self._allow_adapters = allow_adapters
        self._adapter = adapter

        self.statuses: dict[str, dict[int, Status]] = {}
        self.claims: dict[str, Owner] = {}
        self.connections: dict[EngineNames, str] = {}
        self.unjoinable: dict[EngineNames, str] = {}
        self.suspects: set[str] = set()
        self.most_together: int | None = None
        self._updates_left_apart: dict[str, int] = {}

    def new_id(self) -> str:
        """An id for a connection or an update, which no other has, of any trainer."""
        return next(self._ids)

    # Sending commands

    def command_for(self, engine: str, template: Command, **fields: object) -> Command:
        """The template with those fields, addressed to an engine as it was last seen."""
        fields |= {"adapter": self._adapter, "owner": self.claims.get(engine)}
        last_status = self.statuses.get(engine, {}).get(self._rank)
        if last_status:
            fields["instance"] = last_status.profile.instance
            fields["epoch"] = last_status.epoch
        return template.model_copy(update=fields)

    def send(
        self,
        name: CommandName,
        engines: Iterable[str],
        template: Command,
        *,
        connection: str = "",
        workers: Sequence[WorkerId] = (),
        patience: Patience = "full",
    ) -> Procedure[Problems]:
        """Take one step, unless there are no engines, and record the statuses that come back."""
        commands = {
            engine: self.command_for(engine, template, name=name, connection=connection)
            for engine in engines
        }
        if not commands:
            return Problems()
        outcomes = yield CommandStep(name, commands, connection, workers, patience)
        return self._record(outcomes)

    def _record(self, outcomes: Mapping[int, StepOutcome]) -> Problems:
        """Keep a step's statuses, and collect its problems. The lowest rank's account counts."""
        problems = Problems()
        for rank, outcome in outcomes.items():
            problems.differences = problems.differences or list(outcome.differences)
            for engine, reply in outcome.replies.items():
                if isinstance(reply, StepFault):
                    problems.silent.setdefault(engine, reply)
                    continue
                self.statuses.setdefault(engine, {})[rank] = reply
                if reply.refusal and engine not in problems.refused:
                    self._record_refusal(problems, engine, reply)

        # A rank whose own input was bad says it best. The others only quote that rank.
        faults = [outcome.fault for outcome in outcomes.values() if outcome.fault]
        problems.transfer = min(faults, key=lambda fault: not fault.is_bad_input, default=None)
        return problems

    def _record_refusal(self, problems: Problems, engine: str, status: Status) -> None:
        assert status.refusal is not None
        superseded = self.superseded([engine])
        problems.refused[engine] = superseded.get(engine) or StepFault(status.refusal)
        if status.workers_unreached or status.refusal == ASLEEP:
            problems.workers_unreached.add(engine)
        if status.was_out_of_date and not superseded:
            problems.out_of_date.add(engine)

    # Connections

    def join(self, group: EngineNames, template: Command) -> Procedure[Problems]:
        """Open a new connection to a group, in place of any that its engines are on."""
        self.forget_connections(group)
        workers: list[WorkerId] = []
        for engine in group:
            commanders: list[int] = []
            for rank, status in sorted(self.statuses[engine].items()):
                commanders += [rank] * status.profile.workers
            workers += [WorkerId(engine, number, rank) for number, rank in enumerate(commanders)]

        connection = self.new_id()
        problems = yield from self.send(
            "join", group, template, connection=connection, workers=workers
        )
        if not problems:
            self.connections[group] = connection
        return problems

    def forget_connections(self, engines: Iterable[str]) -> None:
        """Forget each connection that any of these engines is on. The driver then closes it."""
        leaving = set(engines)
        self.connections = {
            group: connection
            for group, connection in self.connections.items()
            if leaving.isdisjoint(group)
        }

    def is_connected(self, group: EngineNames) -> bool:
        """Whether the group has a connection, and all its engines say that they are on it."""
        if group not in self.connections:
            return False
        statuses = (status for engine in group for status in self.all_statuses(engine))
        return all(status.connection == self.connections[group] for status in statuses)

    def remove(self, engines: Sequence[str]) -> None:
        """Forget some engines. Others that shared a connection with them will reconnect."""
        self.forget_connections(engines)
        for engine in engines:
            self.statuses.pop(engine, None)
            self.claims.pop(engine, None)

    # What the last statuses say

    def all_statuses(self, engine: str) -> Iterable[Status]:
        return self.statuses.get(engine, {}).values()

    def first_status(self, engine: str) -> Status:
        return next(iter(self.statuses[engine].values()))

    def has_weights(self, engine: str, weights_id: str) -> bool:
        """Whether an engine has those weights, whole and committed."""
        return {status.update for status in self.all_statuses(engine)} == {weights_id}

    def is_torn(self, engine: str) -> bool:
        """Whether an engine has mixed weights, or parts that are at different updates."""
        statuses = self.all_statuses(engine)
        if any(status.state == "torn" for status in statuses):
            return True
        return len({status.update for status in statuses}) > 1

    def are_weights_asleep(self, engine: str) -> bool:
        return any(status.activity.are_weights_asleep for status in self.all_statuses(engine))

    @property
    def dtypes(self) -> set[str]:
        """The dtypes in which the engines hold their weights."""
        return {self.first_status(engine).profile.dtype for engine in self.statuses}

    # Grouping engines

    def _unit_of(self, engine: str) -> object:
        """A key that is equal for the engines of one lockstep unit."""
        return self.first_status(engine).profile.lockstep or engine

    def lockstep_units(self, engines: Iterable[str]) -> list[EngineNames]:
        return _group_by(engines, self._unit_of)

    def with_partners(self, engines: Iterable[str]) -> EngineNames:
        """The engines, and all others that are in lockstep with any of them."""
        units = {self._unit_of(engine) for engine in engines if engine in self.statuses}
        return tuple(engine for engine in self.statuses if self._unit_of(engine) in units)

    def note_drains(self, engines: Iterable[str], draining: Iterable[str]) -> None:
        """Count an update of these engines, in which `draining` have requests to wait for."""
        for engine in engines:
            updates_left = self._updates_left_apart.pop(engine, 0) - 1
            if updates_left > 0:
                self._updates_left_apart[engine] = updates_left
        self._updates_left_apart |= dict.fromkeys(draining, _UPDATES_APART)

    def replica_groups(self, engines: Iterable[str]) -> list[EngineNames]:
        """Divide engines into the groups that share a connection."""
        loners = self.suspects.union(self._updates_left_apart, *self.unjoinable)
        kept_apart = self.with_partners(loners)

        def group_key(engine: str) -> object:
            replica_key = self.first_status(engine).profile.replica_key
            if replica_key is None or engine in kept_apart:
                # In a tuple, an engine's name cannot be taken for a replica key.
                return (self._unit_of(engine),)
            return replica_key

        return [part for group in _group_by(engines, group_key) for part in self._parts_of(group)]

    def _parts_of(self, group: EngineNames) -> list[EngineNames]:
        """Cut a group, between its lockstep units, into parts of at most `most_together`."""
        if self.most_together is None or len(group) <= self.most_together:
            return [group]
        parts: list[EngineNames] = []
        for unit in self.lockstep_units(group):
            if parts and len(parts[-1]) + len(unit) <= self.most_together:
                parts[-1] += unit
            else:
                parts.append(unit)
        return parts

    # Engines that must not be updated

    def superseded(self, engines: Iterable[str]) -> dict[str, StepFault]:
        """The engines that a newer trainer or follower has claimed."""
        faults: dict[str, StepFault] = {}
        for engine in engines:
            claim = self.claims.get(engine)
            for status in self.all_statuses(engine):
                if claim and status.owner and status.owner > claim:
                    text = (
                        f"a newer trainer or follower, {status.owner.name}, has connected to it "
                        "since this one did; end this one, or connect again to take the engine back"
                    )
                    faults[engine] = StepFault(text, is_superseded=True)
        return faults

    def lacking_partners(self, engines: Iterable[str]) -> dict[str, StepFault]:
        """The engines that are in lockstep with some engine that is not among these."""
        faults: dict[str, StepFault] = {}
        for unit in self.lockstep_units(engines):
            lockstep = self.first_status(unit[0]).profile.lockstep
            workers = sum(self.first_status(engine).profile.workers for engine in unit)
            if lockstep and workers < lockstep.workers:
                text = (
                    f"it runs in lockstep with other servers, and {workers} of their "
                    f"{lockstep.workers} workers are here; all must be given, and answer"
                )
                faults |= dict.fromkeys(unit, StepFault(text, is_bad_input=True))
        return faults

    def serving_adapters(self, engines: Iterable[str]) -> dict[str, StepFault]:
        """The engines that, by their last statuses, serve adapters which an update would harm."""
        faults: dict[str, StepFault] = {}
        if self._adapter:
            # The base stays as it is.
            return faults
        for engine in engines:
            loaded = {name for status in self.all_statuses(engine) for name in status.adapters}
            harmed = [name for name in sorted(loaded) if not self._may_change_base_of(name)]
            if harmed:
                text = (
                    f"it serves the LoRA adapters {abbreviate(harmed)} on top of its weights, and "
                    "new weights would change their answers; unload them, or use another server. "
                    "If that is meant, name them in allow_adapters= (--allow-adapter on the "
                    "command line)"
                )
                faults[engine] = StepFault(text, is_bad_input=True, is_unfit=True)
        return faults

    def _may_change_base_of(self, adapter: str) -> bool:
        patterns = self._allow_adapters
        return adapter in patterns or any(fnmatchcase(adapter, pattern) for pattern in patterns)
