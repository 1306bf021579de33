"""The trainer's side of the protocol: a procedure for each thing that a trainer can ask for.

Every rank of the trainer has a `Coordinator`. Its procedures yield steps, and are sent the outcomes
of all ranks. They decide from nothing else, so all ranks decide alike.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from pydist.serving.protocol.commands import Command, Owner, WeightVersion
from pydist.serving.protocol.machine import ASLEEP
from pydist.serving.protocol.problems import ConnectFailure, UpdateFailure
from pydist.serving.protocol.rollout import Manner, Rollout
from pydist.serving.protocol.roster import EngineNames, Roster
from pydist.serving.protocol.steps import Difference, Patience, Procedure, StepFault

Standing: TypeAlias = Literal["current", "stale", "torn", "away"]
"""How an engine stands to the trainer's last update. `Engines.status` explains each."""

_PLAIN = Command(name="status")
"""The template of commands that are no part of an update."""


class UpdateOutcome(NamedTuple):
    """What an update did to each engine. One that is not named here had the weights already."""

    updated: list[str]
    asleep: list[str]
    """The engines that were left alone, since the update was not to wake them."""
    failures: dict[str, UpdateFailure]


class Coordinator:
    """Decides what the trainer tells its engines, in `add`, `standings`, `verify` and `update`.

    Args:
        roster: The trainer's engines.
        log: Gets a message whenever a procedure has to reconnect.
    """

    def __init__(self, roster: Roster, log: Callable[[str], None]) -> None:
        self.roster = roster
        self._log = log
        self._rollout: Rollout | None = None
        """That of the update that is running, or else of the last one."""

    # Adding engines

    def add(
        self, engines: Sequence[str], claim: Owner
    ) -> Procedure[tuple[dict[str, str], ConnectFailure | None]]:
        """Connect to all these engines, or to none, and take them from any older trainer.

        Returns the aliases, each with the name by which its engine was first known, and the first
        failure.
        """
        roster = self.roster
        names_by_instance = {
            roster.first_status(engine).profile.instance: engine for engine in roster.statuses
        }
        earlier_connections = dict(roster.connections)

        aliases: dict[str, str] = {}
        faults = (yield from roster.send("status", engines, _PLAIN)).by_engine
        failed = [engine for engine in engines if engine in faults]
        failure = ConnectFailure(failed[0], faults[failed[0]]) if failed else None
        if not failure:
            for engine in engines:
                instance = roster.first_status(engine).profile.instance
                first_name = names_by_instance.setdefault(instance, engine)
                if first_name == engine:
                    roster.claims[engine] = self._outbidding(engine, claim)
                else:
                    aliases[engine] = first_name
                    roster.remove([engine])
            failure = yield from self._join_new([name for name in engines if name not in aliases])

        if failure:
            # Those that did join go back to their earlier owners.
            for group in roster.connections.keys() - earlier_connections.keys():
                yield from roster.send(
                    "leave", group, _PLAIN, connection=roster.connections[group], patience="brief"
                )
            roster.remove(engines)
            roster.connections = earlier_connections
        return aliases, failure

    def claim(self, engines: Sequence[str], claim: Owner) -> Procedure[None]:
        """Command engines under this claim from now on, and meet those that are new.

        Unlike `add`, it connects to none, minds none that is away, and outbids no owner.
        """
        self.roster.claims |= dict.fromkeys(engines, claim)
        new = [engine for engine in engines if engine not in self.roster.statuses]
        yield from self.roster.send("status", new, _PLAIN, patience="brief")

    def _outbidding(self, engine: str, claim: Owner) -> Owner:
        """The claim, made later than any that the engine has. Two hosts' clocks may differ."""
        owners = [status.owner for status in self.roster.all_statuses(engine) if status.owner]
        since = max([claim.since, *(owner.since + 1 for owner in owners)])
        return claim._replace(since=since)

    def _join_new(self, engines: Sequence[str]) -> Procedure[ConnectFailure | None]:
        """Check and connect engines that have just given their first statuses."""
        roster = self.roster
        unfit = roster.lacking_partners(engines) | roster.serving_adapters(engines)
        if unfit:
            return ConnectFailure(*next(iter(unfit.items())))
        for group in roster.replica_groups(engines):
            failure = yield from self._join_together_or_apart(group)
            if failure:
                return failure
        return None

    def _join_together_or_apart(self, group: EngineNames) -> Procedure[ConnectFailure | None]:
        """Connect a group. If that fails, and each of its engines has answered, try them apart."""
        roster = self.roster
        problems = yield from roster.join(group, _PLAIN)
        if not problems:
            return None
        units = roster.lockstep_units(group)
        if len(units) == 1:
            return ConnectFailure(group[0], problems.cause(group[0]))
        if problems.silent:
            engine = next(iter(problems.silent))
            return ConnectFailure(engine, problems.cause(engine))

        for unit in units:
            unit_problems = yield from roster.join(unit, _PLAIN)
            if unit_problems:
                return ConnectFailure(unit[0], unit_problems.cause(unit[0]))
        roster.unjoinable[group] = problems.cause(group[0]).text
        return None

    # Asking, and changing nothing

    def standings(self) -> Procedure[dict[str, tuple[Standing, WeightVersion]]]:
        """Ask every engine how it stands, and which version it serves."""
        roster = self.roster
        away = (yield from roster.send("status", roster.statuses, _PLAIN)).by_engine
        standings: dict[str, tuple[Standing, WeightVersion]] = {}
        for engine in roster.statuses:
            version = roster.first_status(engine).version
            if engine in away:
                standings[engine] = ("away", None)
            elif roster.is_torn(engine):
                standings[engine] = ("torn", None)
            elif self._rollout and roster.has_weights(engine, self._rollout.template.weights_id):
                standings[engine] = ("current", version)
            else:
                standings[engine] = ("stale", version)
        return standings

    def verify(self) -> Procedure[list[Difference]]:
        """Compare every engine's weights with the trainer's. Returns why any may not be equal."""
        roster = self.roster
        away = (yield from roster.send("status", roster.statuses, _PLAIN)).by_engine
        differences = [Difference(engine, away[engine].text, is_certain=False) for engine in away]
        differences += yield from self._compare([x for x in roster.statuses if x not in away])
        return differences

    def _compare(self, engines: Sequence[str]) -> Procedure[list[Difference]]:
        """`verify`, for engines that have just given their statuses. None is paused or woken."""
        roster = self.roster
        obstacles = {engine: fault.text for engine, fault in roster.superseded(engines).items()}
        for engine in engines:
            if roster.is_torn(engine):
                obstacles.setdefault(engine, "it is torn: an update failed midway, so update again")
            elif roster.are_weights_asleep(engine):
                obstacles.setdefault(engine, f"{ASLEEP}; wake its weights first")
        differences = [Difference(name, text, is_certain=False) for name, text in obstacles.items()]

        # Connections are used as they are, though the next update may group the engines otherwise.
        remaining = [engine for engine in engines if engine not in obstacles]
        groups = [
            group
            for group in roster.connections
            if roster.is_connected(group) and set(group) <= set(remaining)
        ]
        connected = set[str]().union(*groups)
        groups += roster.replica_groups(engine for engine in remaining if engine not in connected)
        for group in groups:
            differences += yield from self._compare_group(group)
        return differences

    def _compare_group(self, group: EngineNames) -> Procedure[list[Difference]]:
        roster = self.roster
        template = _PLAIN.model_copy(update={"wakes": False})
        was_connected = roster.is_connected(group)
        problems = None if was_connected else (yield from roster.join(group, template))
        if not problems:
            connection = roster.connections[group]
            problems = yield from roster.send("verify", group, template, connection=connection)
        if not problems:
            return problems.differences

        roster.forget_connections(group)
        if was_connected and problems.transfer and not problems.transfer.timed_out:
            # An idle connection may have been cut.
            return (yield from self._compare_group(group))
        return [Difference(name, problems.cause(name).text, is_certain=False) for name in group]

    # Updating

    def update(
        self, template: Command, manner: Manner, engines: Sequence[str] | None = None
    ) -> Procedure[UpdateOutcome]:
        """Update some engines, by default all, with the user's options in `template`.

        An engine that has the template's `weights_id` is left alone. So is one that proves to have
        the trainer's weights, when the update only repeats the last one for the sake of others.
        """
        roster = self.roster
        engines = list(roster.statuses if engines is None else engines)
        roster.most_together = manner.max_unavailable
        update_id = roster.new_id()
        ids = {"update": update_id, "weights_id": template.weights_id or update_id}
        last_template = self._rollout.template if self._rollout else None
        rollout = Rollout(roster, template.model_copy(update=ids), manner, self._log)
        self._rollout = rollout

        # The first round is for the engines that answer promptly, and the second for the rest.
        is_alone = len(engines) == 1 and manner.waits_for_silent
        answered, slow = yield from self._ask(rollout, engines, "full" if is_alone else "brief")
        if not manner.waits_for_silent:
            for engine, fault in slow.items():
                rollout.fail(engine, fault, is_silent=True)
            slow = {}
        later = [*slow, *(name for name in roster.with_partners(slow) if name in answered)]
        answered = [engine for engine in answered if engine not in later]

        if last_template and not template.weights_id:
            yield from self._recognise_repeat(rollout, last_template, answered)
        outcome = UpdateOutcome([], [], rollout.failures)
        yield from self._bring(rollout, answered, outcome, may_put_off=True)
        patience: Patience = "rest" if manner.waits_for_silent else "brief"
        answered, slow = yield from self._ask(rollout, [*later, *rollout.put_off], patience)
        for engine, fault in slow.items():
            rollout.fail(engine, fault, is_silent=True)
        yield from self._bring(rollout, answered, outcome, may_put_off=False)
        if manner.claims_current:
            yield from self._claim_current(rollout, engines)

        failures = {name: rollout.failures[name] for name in engines if name in rollout.failures}
        roster.suspects.difference_update(engines)
        for engine, failure in failures.items():
            if not failure.fault.is_the_trainers:
                roster.suspects.add(engine)
        return outcome._replace(failures=failures)

    def _ask(
        self, rollout: Rollout, engines: Sequence[str], patience: Patience
    ) -> Procedure[tuple[list[str], dict[str, StepFault]]]:
        """Get statuses. Returns the engines that answered, and those that may yet do so."""
        problems = yield from self.roster.send("status", engines, _PLAIN, patience=patience)
        slow = {}
        for engine, fault in problems.by_engine.items():
            if fault.timed_out and patience == "brief":
                slow[engine] = fault
            else:
                rollout.fail(engine, fault, is_silent=True)

        # A follower names engines that it has never added, and two names may be of one engine.
        names_by_instance: dict[str, str] = {}
        for engine in engines:
            if engine not in problems.by_engine:
                instance = self.roster.first_status(engine).profile.instance
                names_by_instance.setdefault(instance, engine)
        return list(names_by_instance.values()), slow

    def _recognise_repeat(
        self, rollout: Rollout, last_template: Command, engines: Sequence[str]
    ) -> Procedure[None]:
        """Give the update the last one's `weights_id`, if it brings the same weights.

        That is looked into only if some engines have those and some lack them, as after one has
        been added or has restarted. An equal version alone proves nothing.
        """
        weights_id = last_template.weights_id
        current = [engine for engine in engines if self.roster.has_weights(engine, weights_id)]
        is_same_version = rollout.template.version == last_template.version
        if not is_same_version or not 0 < len(current) < len(engines):
            return
        if not (yield from self._compare(current)):
            rollout.template = rollout.template.model_copy(update={"weights_id": weights_id})

    def _bring(
        self, rollout: Rollout, engines: Sequence[str], outcome: UpdateOutcome, *, may_put_off: bool
    ) -> Procedure[None]:
        """Update those of the engines that need it, and note in `outcome` what became of them."""
        roster = self.roster
        weights_id = rollout.template.weights_id
        lacking = roster.with_partners(x for x in engines if not roster.has_weights(x, weights_id))
        due = [engine for engine in engines if engine in lacking]
        if not rollout.template.wakes:
            asleep = roster.with_partners(filter(roster.are_weights_asleep, due))
            outcome.asleep.extend(engine for engine in due if engine in asleep)
            due = [engine for engine in due if engine not in asleep]
        if not due:
            return
        yield from rollout.run(due, may_put_off=may_put_off)
        outcome.updated.extend(engine for engine in due if roster.has_weights(engine, weights_id))

    def _claim_current(self, rollout: Rollout, engines: Sequence[str]) -> Procedure[None]:
        """Connect to those of the engines that have the update's weights, and another owner."""
        roster = self.roster
        unclaimed = [
            engine
            for engine in engines
            if engine not in rollout.failures
            and roster.has_weights(engine, rollout.template.weights_id)
            and roster.first_status(engine).owner != roster.claims[engine]
            and not roster.are_weights_asleep(engine)
        ]
        superseded = roster.superseded(unclaimed)
        for engine, fault in superseded.items():
            rollout.fail(engine, fault, is_silent=False)
        for group in roster.replica_groups(name for name in unclaimed if name not in superseded):
            # One that cannot be joined now serves the right weights. Its next update tries again.
            yield from roster.join(group, rollout.template)

    def releases(self) -> Mapping[str, Command]:
        """The commands that a rank should send if it may take no more steps, as after a signal."""
        return self._rollout.releases() if self._rollout else {}
