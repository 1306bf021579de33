"""The trainer's side of an update: which engine gets which command, and what follows a failure.

Every rank of the trainer has a `Coordinator`. Its procedures yield steps, and are sent the outcomes
of all ranks. They decide from nothing else, so all ranks decide alike.

Engines that hold a model alike form a *replica group*, with one connection and one plan. If a
group's update fails, its engines are tried apart, so that one engine cannot hold the others back.
The limit of that is a *lockstep unit*, which is never split: engines that compute for one another,
or else a single engine.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import count
from typing import Literal, NamedTuple, TypeAlias

from pydist.core.errors import abbreviate
from pydist.serving.protocol.commands import Command, CommandName, Status, WeightVersion
from pydist.serving.protocol.machine import WEIGHTS_CHANGED
from pydist.serving.protocol.steps import CommandStep, Procedure, StepFault, StepOutcome, WorkerId

EngineNames: TypeAlias = tuple[str, ...]
Standing: TypeAlias = Literal["current", "stale", "torn", "away"]
"""How an engine stands to the trainer's last update. `Engines.status` explains each."""

_SERVES_NOTHING = "serves nothing until an update succeeds"


class UpdateFailure(NamedTuple):
    """Why one engine has missed an update."""

    fault: StepFault
    fate: str
    """What is known of the engine now, as a clause of the error message."""
    may_be_changed: bool
    """Whether any of the engine's weights may have been written."""


class ConnectFailure(NamedTuple):
    """The first engine that could not be added, and why."""

    engine: str
    fault: StepFault


@dataclass
class _Problems:
    """What went wrong in one step, on all ranks together. It is false if nothing did."""

    silent: dict[str, StepFault] = field(default_factory=dict)
    """The engines that gave no status."""
    refused: dict[str, StepFault] = field(default_factory=dict)
    """The engines that replied, and did not carry the command out."""
    workers_unreached: set[str] = field(default_factory=set)
    """Those of `refused` that could not pass the command on to their workers."""
    transfer: StepFault | None = None
    """The failure of the trainer's own part on the connection."""

    def __bool__(self) -> bool:
        return bool(self.silent or self.refused or self.transfer)

    @property
    def by_engine(self) -> dict[str, StepFault]:
        return self.silent | self.refused

    def cause(self, engine: str) -> StepFault:
        """The best explanation of why the step failed for an engine."""
        if self.transfer is None:
            # An engine with no fault of its own has failed for another's.
            own = self.silent.get(engine) or self.refused.get(engine)
            return own or next(iter(self.by_engine.values()))

        # The transfer's fault says more than the refusals and timeouts that follow from it. But it
        # cannot know why an engine was out of reach, or why the workers never got the command.
        silence = self.silent.get(engine)
        if silence and not silence.timed_out:
            return self.transfer._replace(text=f"{self.transfer.text}; {silence.text}")
        if engine in self.workers_unreached:
            return self.transfer._replace(text=self.refused[engine].text)
        return self.transfer


def _group_by(engines: Iterable[str], key: Callable[[str], object]) -> list[EngineNames]:
    groups: dict[object, list[str]] = {}
    for engine in engines:
        groups.setdefault(key(engine), []).append(engine)
    return [tuple(group) for group in groups.values()]


class Coordinator:
    """Decides what the trainer tells its engines. The procedures are `add`, `standings`, `update`.

    Args:
        trainer_id: The same on all the trainer's ranks, and on no other trainer.
        rank: This rank of the trainer.
        log: Gets a message whenever an update has to reconnect.
        stages: Whether engines take in patches before they are paused.
        allow_adapters: Patterns of the LoRA adapters whose base may change under them.
        adapter: The name of the LoRA adapter that is updated, or "" for the base model.

    Attributes:
        statuses: Each engine's last status, by the rank that asked for it. A server has one. An
            `LLM` has one for each rank, since every rank holds a part of it.
        connections: The id of each replica group's connection.
        unjoinable: The groups whose engines can be joined alone and not together, each with why.
    """

    def __init__(
        self,
        trainer_id: str,
        rank: int,
        log: Callable[[str], None],
        *,
        stages: bool = False,
        allow_adapters: Sequence[str] = (),
        adapter: str = "",
    ) -> None:
        self._ids = (f"{trainer_id}-{number}" for number in count())
        self._rank = rank
        self._log = log
        self._stages = stages
        self._allow_adapters = allow_adapters
        self._adapter = adapter

        self.statuses: dict[str, dict[int, Status]] = {}
        self.connections: dict[EngineNames, str] = {}
        self.unjoinable: dict[EngineNames, str] = {}
        self._suspects: set[str] = set()
        """The engines that failed the last update. They connect apart until they succeed."""

        # These three describe the update that is running, or else the last one.
        self._template = Command(name="status")
        """The fields that all the update's commands share."""
        self._commands_sent: dict[str, set[CommandName]] = {}
        self._instances_at_start: dict[str, str] = {}

    # Sending commands

    def _send(
        self,
        name: CommandName,
        engines: Iterable[str],
        *,
        connection: str = "",
        workers: Sequence[WorkerId] = (),
        in_haste: bool = False,
    ) -> Procedure[_Problems]:
        """Take one step, unless there are no engines, and record the statuses that come back."""
        commands = {}
        for engine in engines:
            fields: dict[str, object] = {"name": name, "connection": connection}
            fields["adapter"] = self._adapter
            last_status = self.statuses.get(engine, {}).get(self._rank)
            if last_status:
                fields["instance"] = last_status.profile.instance
                fields["epoch"] = last_status.epoch
            commands[engine] = self._template.model_copy(update=fields)
            self._commands_sent.setdefault(engine, set()).add(name)
        if not commands:
            return _Problems()
        outcomes = yield CommandStep(name, commands, connection, workers, in_haste)
        return self._record(outcomes)

    def _record(self, outcomes: Mapping[int, StepOutcome]) -> _Problems:
        """Keep a step's statuses, and collect its problems. The lowest rank's account counts."""
        problems = _Problems()
        for rank, outcome in outcomes.items():
            for engine, reply in outcome.replies.items():
                if isinstance(reply, StepFault):
                    problems.silent.setdefault(engine, reply)
                    continue
                self.statuses.setdefault(engine, {})[rank] = reply
                if reply.refusal and engine not in problems.refused:
                    problems.refused[engine] = StepFault(reply.refusal)
                    if reply.workers_unreached:
                        problems.workers_unreached.add(engine)

        # A rank whose own input was bad says it best. The others only quote that rank.
        faults = [outcome.fault for outcome in outcomes.values() if outcome.fault]
        problems.transfer = min(faults, key=lambda fault: not fault.is_bad_input, default=None)
        return problems

    # What the last statuses say

    def _all_statuses(self, engine: str) -> Iterable[Status]:
        return self.statuses[engine].values()

    def _first_status(self, engine: str) -> Status:
        return next(iter(self._all_statuses(engine)))

    def _has_committed(self, engine: str) -> bool:
        """Whether an engine has the weights of the current update."""
        return all(status.update == self._template.update for status in self._all_statuses(engine))

    def _is_torn(self, engine: str) -> bool:
        """Whether an engine has uncommitted weights, or parts that are at different updates."""
        statuses = self._all_statuses(engine)
        if any(status.state in WEIGHTS_CHANGED for status in statuses):
            return True
        return len({status.update for status in statuses}) > 1

    def _is_connected(self, group: EngineNames) -> bool:
        """Whether the group has a connection, and all its engines say that they are on it."""
        if group not in self.connections:
            return False
        statuses = (status for engine in group for status in self._all_statuses(engine))
        return all(status.connection == self.connections[group] for status in statuses)

    @property
    def dtypes(self) -> set[str]:
        """The dtypes in which the engines hold their weights."""
        return {self._first_status(engine).profile.dtype for engine in self.statuses}

    # Grouping engines

    def _unit_of(self, engine: str) -> object:
        """A key that is equal for the engines of one lockstep unit."""
        return self._first_status(engine).profile.lockstep or engine

    def _lockstep_units(self, engines: Iterable[str]) -> list[EngineNames]:
        return _group_by(engines, self._unit_of)

    def _with_partners(self, engines: Iterable[str]) -> EngineNames:
        """The engines, and all others that are in lockstep with any of them."""
        units = {self._unit_of(engine) for engine in engines if engine in self.statuses}
        return tuple(engine for engine in self.statuses if self._unit_of(engine) in units)

    def replica_groups(self, engines: Iterable[str]) -> list[EngineNames]:
        """Divide engines into the groups that share a connection."""
        kept_apart = self._with_partners(self._suspects.union(*self.unjoinable))

        def group_key(engine: str) -> object:
            replica_key = self._first_status(engine).profile.replica_key
            if replica_key is None or engine in kept_apart:
                # In a tuple, an engine's name cannot be taken for a replica key.
                return (self._unit_of(engine),)
            return replica_key

        return _group_by(engines, group_key)

    # Engines that must not be updated

    def _lacking_partners(self, engines: Iterable[str]) -> dict[str, StepFault]:
        """The engines that are in lockstep with some engine that is not among these."""
        faults: dict[str, StepFault] = {}
        for unit in self._lockstep_units(engines):
            lockstep = self._first_status(unit[0]).profile.lockstep
            workers = sum(self._first_status(engine).profile.workers for engine in unit)
            if lockstep and workers < lockstep.workers:
                text = (
                    f"it runs in lockstep with other servers, and {workers} of their "
                    f"{lockstep.workers} workers are here; all must be given, and answer"
                )
                faults |= dict.fromkeys(unit, StepFault(text, is_bad_input=True))
        return faults

    def _serving_adapters(self, engines: Iterable[str]) -> dict[str, StepFault]:
        """The engines that, by their last statuses, serve adapters which an update would harm."""
        faults: dict[str, StepFault] = {}
        if self._adapter:
            # The base stays as it is.
            return faults
        for engine in engines:
            loaded = {name for status in self._all_statuses(engine) for name in status.adapters}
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

    # Adding and removing engines

    def add(
        self, engines: Sequence[str]
    ) -> Procedure[tuple[dict[str, str], ConnectFailure | None]]:
        """Connect to all these engines, or to none.

        Returns the aliases, each with the name by which its engine was first known, and the first
        failure.
        """
        names_by_instance = {
            self._first_status(engine).profile.instance: engine for engine in self.statuses
        }
        earlier_connections = dict(self.connections)

        aliases: dict[str, str] = {}
        faults = (yield from self._send("status", engines)).by_engine
        failed = [engine for engine in engines if engine in faults]
        failure = ConnectFailure(failed[0], faults[failed[0]]) if failed else None
        if not failure:
            for engine in engines:
                instance = self._first_status(engine).profile.instance
                first_name = names_by_instance.setdefault(instance, engine)
                if first_name != engine:
                    aliases[engine] = first_name
                    del self.statuses[engine]
            failure = yield from self._join_new([name for name in engines if name not in aliases])

        if failure:
            for engine in engines:
                self.statuses.pop(engine, None)
            self.connections = earlier_connections
        return aliases, failure

    def _join_new(self, engines: Sequence[str]) -> Procedure[ConnectFailure | None]:
        """Check and connect engines that have just given their first statuses."""
        unfit = self._lacking_partners(engines) | self._serving_adapters(engines)
        if unfit:
            return ConnectFailure(*next(iter(unfit.items())))
        for group in self.replica_groups(engines):
            failure = yield from self._join_together_or_apart(group)
            if failure:
                return failure
        return None

    def _join_together_or_apart(self, group: EngineNames) -> Procedure[ConnectFailure | None]:
        """Connect a group. If that fails, and each of its engines has answered, try them apart."""
        problems = yield from self._join(group)
        if not problems:
            return None
        units = self._lockstep_units(group)
        if len(units) == 1:
            return ConnectFailure(group[0], problems.cause(group[0]))
        if problems.silent:
            engine = next(iter(problems.silent))
            return ConnectFailure(engine, problems.cause(engine))

        for unit in units:
            unit_problems = yield from self._join(unit)
            if unit_problems:
                return ConnectFailure(unit[0], unit_problems.cause(unit[0]))
        self.unjoinable[group] = problems.cause(group[0]).text
        return None

    def _join(self, group: EngineNames) -> Procedure[_Problems]:
        """Open a new connection to a group, in place of any that its engines are on."""
        self._forget_connections(group)
        workers: list[WorkerId] = []
        for engine in group:
            commanders: list[int] = []
            for rank, status in sorted(self.statuses[engine].items()):
                commanders += [rank] * status.profile.workers
            workers += [WorkerId(engine, number, rank) for number, rank in enumerate(commanders)]

        connection = next(self._ids)
        problems = yield from self._send("join", group, connection=connection, workers=workers)
        if not problems:
            self.connections[group] = connection
        return problems

    def _forget_connections(self, engines: Iterable[str]) -> None:
        """Forget each connection that any of these engines is on. The driver then closes it."""
        leaving = set(engines)
        self.connections = {
            group: connection
            for group, connection in self.connections.items()
            if leaving.isdisjoint(group)
        }

    def remove(self, engines: Sequence[str]) -> None:
        """Forget some engines. Others that shared a connection with them will reconnect."""
        self._forget_connections(engines)
        for engine in engines:
            del self.statuses[engine]

    def standings(self) -> Procedure[dict[str, tuple[Standing, WeightVersion]]]:
        """Ask every engine how it stands, and which version it serves."""
        away = (yield from self._send("status", self.statuses)).by_engine
        standings: dict[str, tuple[Standing, WeightVersion]] = {}
        for engine in self.statuses:
            version = self._first_status(engine).version
            if engine in away:
                standings[engine] = ("away", None)
            elif self._is_torn(engine):
                standings[engine] = ("torn", None)
            elif self._has_committed(engine):
                standings[engine] = ("current", version)
            else:
                standings[engine] = ("stale", version)
        return standings

    # Updating

    def update(self, template: Command) -> Procedure[dict[str, UpdateFailure]]:
        """Update every engine, with the user's options in `template`.

        Returns the engines that have missed the update. All others are up to date.
        """
        self._template = template.model_copy(update={"update": next(self._ids)})
        self._commands_sent = {}
        failures: dict[str, UpdateFailure] = {}

        def remaining() -> list[str]:
            return [engine for engine in self.statuses if engine not in failures]

        problems = yield from self._send("status", self.statuses)
        for engine, fault in problems.by_engine.items():
            failures[engine] = self._failure(engine, fault, is_silent=True)
        self._instances_at_start = {
            engine: self._first_status(engine).profile.instance for engine in self.statuses
        }

        # An adapter may have been loaded since the last update.
        for engine, fault in self._serving_adapters(remaining()).items():
            failures[engine] = self._failure(engine, fault, is_silent=False)
        for engine, fault in self._lacking_partners(remaining()).items():
            failures[engine] = self._failure(engine, fault, is_silent=False)

        for group in self.replica_groups(remaining()):
            failures |= yield from self._update_group(group)
        self._suspects = {
            engine for engine, failure in failures.items() if not failure.fault.is_the_trainers
        }
        return {engine: failures[engine] for engine in self.statuses if engine in failures}

    def _update_group(self, group: EngineNames) -> Procedure[dict[str, UpdateFailure]]:
        """Update the engines of one connection. After a failure, retry those that may succeed."""
        was_connected = self._is_connected(group)
        problems = yield from self._transfer(group)
        if not problems:
            return (yield from self._commit(group))
        fault = problems.transfer or StepFault("")
        failed_to_join = self._commands_sent[group[0]].isdisjoint(["stage", "pause"])

        # The lost engines are those for which a retry cannot help.
        lost = group if fault.is_the_trainers else self._with_partners(problems.silent)
        if not lost and len(self._lockstep_units(group)) == 1:
            if was_connected and self._looks_disconnected(group, problems):
                return (yield from self._update_group(group))
            lost = group
        failures = yield from self._release(lost, problems)

        # Retry the engines that nobody blamed together, so that they can still relay to one
        # another. Retry each of the others alone, so that it cannot fail the rest again.
        remaining = [engine for engine in group if engine not in lost]
        blamed = self._with_partners(fault.engines if problems.transfer else problems.refused)
        suspects = set(group) & (set(lost) | set(blamed))
        healthy = tuple(name for name in remaining if name not in suspects) if suspects else ()
        retries = [healthy] if healthy else []
        retries += self._lockstep_units(name for name in remaining if name not in healthy)
        for engines in retries:
            failures |= yield from self._update_group(engines)

        if failed_to_join and not suspects and not failures:
            self.unjoinable[group] = fault.text
        return failures

    def _looks_disconnected(self, group: EngineNames, problems: _Problems) -> bool:
        """Whether a transfer failed as it does when an idle connection has been cut."""
        fault = problems.transfer
        if fault is None or fault.timed_out or fault.is_bad_input:
            return False
        return not any(map(self._is_torn, group))

    def _transfer(self, group: EngineNames) -> Procedure[_Problems]:
        """Connect, stage, pause and write, up to the first step that has problems."""
        if not self._is_connected(group):
            self._log(f"reconnecting to {abbreviate(group)} (phase: connect)")
            problems = yield from self._join(group)
            if problems:
                return problems
        connection = self.connections[group]

        if self._stages:
            problems = yield from self._send("stage", group, connection=connection)
            if problems:
                self._forget_connections(group)
                return problems

        problems = yield from self._send("pause", group)
        if problems.refused and not problems.silent:
            # A dead trainer's command may have come in between, and made this one out of date.
            problems = yield from self._send("pause", problems.refused)
        if problems:
            return problems

        # Draining can take minutes, in which an adapter may have been loaded.
        unfit = self._serving_adapters(group)
        if unfit:
            return _Problems(refused=unfit)

        problems = yield from self._send("write", group, connection=connection)
        if problems.transfer or problems.refused:
            self._forget_connections(group)
            return problems
        # A lost reply does not matter: the workers have said on the connection that they are done.
        return _Problems()

    def _commit(self, group: EngineNames) -> Procedure[dict[str, UpdateFailure]]:
        """Have engines serve the weights that they were written."""
        problems = yield from self._send("commit", group)
        # The command or only its reply may have been lost, and a second one does no harm.
        retry_problems = yield from self._send("commit", problems.by_engine, in_haste=True)

        failures = {}
        for engine in group:
            if not self._has_committed(engine):
                is_silent = engine in retry_problems.silent
                failures[engine] = self._failure(
                    engine, problems.cause(engine), is_silent=is_silent
                )
        return failures

    def _release(
        self, engines: Sequence[str], problems: _Problems
    ) -> Procedure[dict[str, UpdateFailure]]:
        """Give engines up. Each serves its old weights if it still has them, and else nothing."""
        causes = {engine: problems.cause(engine) for engine in engines}
        in_haste = any(fault.timed_out for fault in causes.values())
        silent = (yield from self._send("release", engines, in_haste=in_haste)).silent
        return {
            engine: self._failure(engine, fault, is_silent=engine in silent)
            for engine, fault in causes.items()
            if not self._has_committed(engine)
        }

    def abandon(self) -> Mapping[str, Command]:
        """The releases that a rank should send if it can take no more steps, as after a Ctrl-C."""
        self.connections = {}
        paused = [
            engine
            for engine, sent in self._commands_sent.items()
            if "pause" in sent and "commit" not in sent
        ]
        step = next(self._send("release", paused), None)
        return step.commands if step else {}

    def _failure(self, engine: str, fault: StepFault, *, is_silent: bool) -> UpdateFailure:
        """Say what has become of an engine. Of a silent one, only the commands sent can tell."""
        sent = self._commands_sent[engine]
        if is_silent and "commit" in sent:
            fate = f"it has not confirmed the new weights; it serves those, or {_SERVES_NOTHING}"
            return UpdateFailure(fault, fate, may_be_changed=True)
        if is_silent and "write" in sent:
            fate = f"if a write has reached it, it {_SERVES_NOTHING}"
            return UpdateFailure(fault, fate, may_be_changed=True)
        if self._is_torn(engine):
            return UpdateFailure(fault, f"it {_SERVES_NOTHING}", may_be_changed=True)

        status = self._first_status(engine)
        if not is_silent and status.profile.instance != self._instances_at_start[engine]:
            return UpdateFailure(fault, "it has restarted", may_be_changed=False)
        may_be_paused = "pause" in sent if is_silent else status.state != "serving"
        fate = "its weights are as they were"
        if may_be_paused:
            fate += ", but it may stay paused until the next update"
        return UpdateFailure(fault, fate, may_be_changed=False)
