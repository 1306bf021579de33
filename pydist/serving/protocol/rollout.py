"""One update's way through a fleet: which engines are paused when, and what follows a failure.

Groups of engines wait in a queue, with the idle ones in front. A group at the front is *admitted*:
it is connected, takes in any patches, and is told to pause. The admitted groups are then polled by
repeating the pause, which also renews their leases. Each is written and resumed as soon as it has
stopped. So busy groups drain side by side, an idle one is paused only for its own transfer, and
none waits for another's requests.

If a group's update fails, its engines go back into the queue apart, so that one engine cannot hold
the others back. An engine that is slow to answer is *put off* until the others are done.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from pydist.core.errors import abbreviate
from pydist.serving.protocol.commands import Command, CommandName
from pydist.serving.protocol.problems import Problems, UpdateFailure
from pydist.serving.protocol.roster import EngineNames, Roster
from pydist.serving.protocol.steps import Patience, Procedure, StepFault

_SERVES_NOTHING = "serves nothing until an update succeeds"

_POLL_SECONDS = 0.05
"""How long a pause waits for one engine's requests while another engine may have stopped."""
_POLLS_TOGETHER = 10
"""For so many polls, a group's stopped engines wait for the rest. Parting costs a reconnection."""
_MOST_REPEATS = 5
"""How often an engine is paused anew because its pause had ended, or had come out of date."""


class Manner(NamedTuple):
    """What a trainer decides about an update, and does not tell the engines."""

    stages: bool = False
    """Whether engines take in patches before they are paused."""
    max_unavailable: int | None = None
    waits_for_silent: bool = True
    """Whether an engine that does not even say how it is gets the whole timeout."""
    claims_current: bool = False
    """Whether engines that need no update are taken from an older owner all the same."""


class Rollout:
    """Brings engines that have just given their statuses to one update's weights.

    Args:
        roster: The trainer's engines.
        template: The fields that all the update's commands share.
        manner: How the trainer goes about it.
        log: Gets a message whenever the update has to reconnect.

    Attributes:
        failures: The engines that have missed the update.
        put_off: The engines that were too slow to pause, and have been neither updated nor failed.
    """

    def __init__(
        self, roster: Roster, template: Command, manner: Manner, log: Callable[[str], None]
    ) -> None:
        self._roster = roster
        self.template = template
        self._manner = manner
        self._log = log
        self.failures: dict[str, UpdateFailure] = {}
        self.put_off: list[str] = []

        self._commands_sent: dict[str, set[CommandName]] = {}
        self._instances_at_start: dict[str, str] = {}
        self._repeats = Counter[str]()
        self._may_put_off = False
        self._queue: deque[EngineNames] = deque()
        self._admitted: dict[EngineNames, int] = {}
        """The groups that are being paused, each with the polls that found only part stopped."""
        self._stopped: set[str] = set()
        """The engines that had stopped at the last poll."""
        self._busy: set[str] = set()
        self._reconnected: set[EngineNames] = set()
        self._unjoined: dict[EngineNames, str] = {}
        """The groups that could not be joined together, though no engine was blamed, with why."""

    def _send(
        self,
        name: CommandName,
        engines: Iterable[str],
        *,
        connection: str = "",
        patience: Patience = "full",
        template: Command | None = None,
    ) -> Procedure[Problems]:
        listed = list(engines)
        for engine in listed:
            self._commands_sent.setdefault(engine, set()).add(name)
        return self._roster.send(
            name, listed, template or self.template, connection=connection, patience=patience
        )

    def _has_committed(self, engine: str) -> bool:
        return self._roster.has_weights(engine, self.template.weights_id)

    # The queue

    def run(self, engines: Sequence[str], *, may_put_off: bool) -> Procedure[None]:
        """Update these engines. Each ends up to date, in `failures`, or in `put_off`."""
        roster = self._roster
        for engine in engines:
            instance = roster.first_status(engine).profile.instance
            self._instances_at_start.setdefault(engine, instance)
        fit = self._without_unfit(engines)
        self._may_put_off = may_put_off and len(roster.lockstep_units(fit)) > 1

        if self.template.in_flight == "wait":
            self._busy = {engine for engine in fit if roster.first_status(engine).activity.is_busy}
        roster.note_drains(fit, self._busy)

        def turn_of(group: EngineNames) -> tuple[bool, bool]:
            return not roster.suspects.isdisjoint(group), not self._busy.isdisjoint(group)

        self._queue = deque(sorted(roster.replica_groups(fit), key=turn_of))
        while self._queue or self._admitted:
            yield from self._admit()
            if self._admitted:
                yield from self._poll()
            if stopped := next(filter(self._stopped.issuperset, self._admitted), None):
                del self._admitted[stopped]
                yield from self._write(stopped)

        for group, reason in self._unjoined.items():
            if self.failures.keys().isdisjoint(group):
                roster.unjoinable[group] = reason

    def _without_unfit(self, engines: Sequence[str]) -> list[str]:
        """Fail the engines that must not be paused at all, and return the others."""
        roster = self._roster
        # An adapter may have been loaded since the last update.
        faults = roster.serving_adapters(engines) | roster.superseded(engines)
        for engine in engines:
            objection = roster.first_status(engine).profile.cannot_keep_kv
            if objection and self.template.keep_kv_cache:
                faults.setdefault(engine, StepFault(objection, is_bad_input=True, is_unfit=True))

        limit = self._manner.max_unavailable
        for unit in roster.lockstep_units(engines):
            if limit is not None and len(unit) > limit:
                text = (
                    f"it is one of {len(unit)} servers in lockstep, which can only be paused "
                    f"together; raise max_unavailable from {limit} to {len(unit)}"
                )
                faults |= dict.fromkeys(unit, StepFault(text, is_bad_input=True, is_unfit=True))

        faults |= roster.lacking_partners(engine for engine in engines if engine not in faults)
        for engine, fault in faults.items():
            self.fail(engine, fault, is_silent=False)
        return [engine for engine in engines if engine not in faults]

    def _admit(self) -> Procedure[None]:
        """Admit groups from the front of the queue, for as long as that keeps no engine waiting."""
        while self._queue and self._has_room_for(self._queue[0]):
            group = self._queue.popleft()
            problems = yield from self._prepare(group)
            if problems:
                yield from self._recover(group, problems)
            else:
                self._stopped.difference_update(group)
                self._admitted[group] = 0

    def _has_room_for(self, group: EngineNames) -> bool:
        # An admitted group that has stopped, or is about to, is written before another is paused.
        for admitted in self._admitted:
            if self._busy.isdisjoint(admitted) or self._stopped.issuperset(admitted):
                return False
        limit = self._manner.max_unavailable
        if limit is None or not self._admitted:
            return True
        # A group that has been sent back to the queue may still be paused.
        held = set(group).union(*self._admitted)
        held.update(engine for queued in self._queue for engine in queued if self._is_held(engine))
        return len(held) <= limit

    def _is_held(self, engine: str) -> bool:
        """Whether this update may have the engine paused."""
        sent = self._commands_sent.get(engine, set())
        return "pause" in sent and "commit" not in sent and not self._has_committed(engine)

    def _prepare(self, group: EngineNames) -> Procedure[Problems]:
        """Do all that comes before a group's pause: connect, and stage."""
        roster = self._roster
        if not roster.is_connected(group):
            # A follower makes even its first connections here, and so that is no news.
            if self._manner.waits_for_silent:
                self._log(f"reconnecting to {abbreviate(group)} (phase: connect)")
            self._reconnected.add(group)
            if problems := (yield from roster.join(group, self.template)):
                return problems
        if not self._manner.stages:
            return Problems()
        problems = yield from self._send("stage", group, connection=roster.connections[group])
        if problems:
            roster.forget_connections(group)
        return problems

    # Pausing

    def _poll(self) -> Procedure[None]:
        """Tell all admitted groups to pause, and deal with each that has failed or should part."""
        engines = [engine for group in self._admitted for engine in group]
        template = self.template
        if any(map(self._stopped.issuperset, self._admitted)):
            template = template.model_copy(update={"reply_seconds": 0.0})
        elif self._queue or len(self._roster.lockstep_units(engines)) > 1:
            template = template.model_copy(update={"reply_seconds": _POLL_SECONDS})
        patience: Patience = "brief" if self._may_put_off else "full"
        problems = yield from self._send("pause", engines, patience=patience, template=template)

        self._stopped = set()
        for engine in engines:
            is_pausing = any(status.is_pausing for status in self._roster.all_statuses(engine))
            if not is_pausing and engine not in problems.by_engine:
                self._stopped.add(engine)
        for engine in problems.out_of_date:
            # Its lease has run out, or a dead trainer's command has come in between.
            if self._may_repeat(engine):
                del problems.refused[engine]
        for group in list(self._admitted):
            yield from self._after_poll(group, problems)

    def _may_repeat(self, engine: str) -> bool:
        self._repeats[engine] += 1
        return self._repeats[engine] <= _MOST_REPEATS

    def _after_poll(self, group: EngineNames, problems: Problems) -> Procedure[None]:
        roster = self._roster
        silent = {engine: problems.silent[engine] for engine in group if engine in problems.silent}
        refused = {name: problems.refused[name] for name in group if name in problems.refused}
        if self._stopped.issuperset(group):
            # Draining can take minutes, in which an adapter may have been loaded.
            refused = roster.serving_adapters(group)

        slow = roster.with_partners(engine for engine, fault in silent.items() if fault.timed_out)
        if slow and self._may_put_off:
            del self._admitted[group]
            self.put_off += slow
            self._requeue([tuple(engine for engine in group if engine not in slow)])
            yield from self._send("release", slow, patience="none")
        elif silent or refused:
            del self._admitted[group]
            yield from self._recover(group, Problems(silent, refused))
        elif self.template.in_flight == "wait":
            self._part_if_draining(group)

    def _part_if_draining(self, group: EngineNames) -> None:
        """Part a group of which some engines had requests after all, so that the rest go on."""
        roster = self._roster
        draining = roster.with_partners(engine for engine in group if engine not in self._stopped)
        if not draining:
            return
        if len(roster.lockstep_units(group)) == 1:
            self._busy.update(group)
            return
        self._admitted[group] += 1
        if self._admitted[group] >= _POLLS_TOGETHER:
            del self._admitted[group]
            self._busy.update(draining)
            roster.note_drains((), draining)
            stopped = tuple(engine for engine in group if engine not in draining)
            self._requeue([stopped, *roster.lockstep_units(draining)])

    def _requeue(self, groups: Sequence[EngineNames]) -> None:
        """Put groups at the front of the queue, since they may be paused already."""
        self._queue.extendleft(group for group in reversed(groups) if group)

    # Writing

    def _write(self, group: EngineNames) -> Procedure[None]:
        """Write a group that has stopped, and have it serve the new weights."""
        roster = self._roster
        problems = yield from self._send("write", group, connection=roster.connections[group])
        # A lost reply does not matter: the workers have said on the connection that they are done.
        if problems.transfer or problems.refused:
            roster.forget_connections(group)
            yield from self._recover(group, problems)
            return

        # These are in lockstep, or their replies were lost.
        waiting = [engine for engine in group if not self._has_committed(engine)]
        problems = yield from self._send("commit", waiting)
        # The command or only its reply may have been lost, and a second one does no harm.
        unconfirmed = [engine for engine in waiting if not self._has_committed(engine)]
        retry_problems = yield from self._send("commit", unconfirmed, patience="none")
        for engine in unconfirmed:
            if not self._has_committed(engine):
                cause = (problems or retry_problems).cause(engine)
                self.fail(engine, cause, is_silent=engine in retry_problems.silent)

    # After a failure

    def _recover(self, group: EngineNames, problems: Problems) -> Procedure[None]:
        """Give up the engines of a group for which a retry cannot help, and queue the others."""
        roster = self._roster
        fault = problems.transfer or StepFault("")
        superseded = [name for name, refusal in problems.refused.items() if refusal.is_superseded]
        lost = roster.with_partners([*problems.silent, *superseded])
        if fault.is_the_trainers:
            lost = group
        if not lost and len(roster.lockstep_units(group)) == 1:
            if self._may_succeed_again(group, problems):
                self._requeue([group])
                return
            lost = group
        yield from self._release(lost, problems)

        # Retry the engines that nobody blamed together, so that they can still relay to one
        # another. Retry each of the others alone, so that it cannot fail the rest again.
        remaining = [engine for engine in group if engine not in lost]
        blamed = roster.with_partners(fault.engines if problems.transfer else problems.refused)
        suspects = set(group) & (set(lost) | set(blamed))
        healthy = tuple(name for name in remaining if name not in suspects) if suspects else ()
        alone = roster.lockstep_units(name for name in remaining if name not in healthy)
        self._requeue([healthy, *alone])

        has_failed_to_join = all(engine not in self._commands_sent for engine in group)
        if has_failed_to_join and not suspects:
            self._unjoined[group] = fault.text

    def _may_succeed_again(self, group: EngineNames, problems: Problems) -> bool:
        """Whether a transfer failed as it does when a lease or an idle connection has ended."""
        fault = problems.transfer
        if fault is None or fault.timed_out or fault.is_bad_input:
            return False
        if problems.out_of_date:
            return self._may_repeat(group[0])
        return group not in self._reconnected and not any(map(self._roster.is_torn, group))

    def _release(self, engines: Sequence[str], problems: Problems) -> Procedure[None]:
        """Give engines up. Each serves again if its weights are whole, and else nothing."""
        causes = {engine: problems.cause(engine) for engine in engines}
        is_out_of_time = any(fault.timed_out for fault in causes.values())
        patience: Patience = "none" if is_out_of_time else "full"
        silent = (yield from self._send("release", engines, patience=patience)).silent
        for engine, fault in causes.items():
            if not self._has_committed(engine):
                self.fail(engine, fault, is_silent=engine in silent)

    def releases(self) -> Mapping[str, Command]:
        """The commands that end all of this update's pauses at once. This changes nothing here."""
        return {
            engine: self._roster.command_for(engine, self.template, name="release")
            for engine, sent in list(self._commands_sent.items())
            if "pause" in sent and not self._has_committed(engine)
        }

    def fail(self, engine: str, fault: StepFault, *, is_silent: bool) -> None:
        """Note that an engine has missed the update."""
        fate, may_be_changed = self._fate_of(engine, fault, is_silent=is_silent)
        self.failures[engine] = UpdateFailure(fault, fate, may_be_changed)

    def _fate_of(self, engine: str, fault: StepFault, *, is_silent: bool) -> tuple[str, bool]:
        """What has become of an engine, and whether it may have been written.

        Of a silent one, only the commands sent can tell.
        """
        sent = self._commands_sent.get(engine, set())
        if fault.is_superseded:
            return "it is left to its new owner", "write" in sent
        if is_silent and "commit" in sent:
            return "it has not confirmed the new weights, which it serves if it is alive", True
        if is_silent and "write" in sent:
            return f"if a write has reached it in part, it {_SERVES_NOTHING}", True
        if self._roster.is_torn(engine) and is_silent:
            return f"when it last answered, it was torn, and so {_SERVES_NOTHING}", True
        if self._roster.is_torn(engine):
            return f"it {_SERVES_NOTHING}", True

        may_be_paused = "pause" in sent
        if not is_silent:
            status = self._roster.first_status(engine)
            if status.profile.instance != self._instances_at_start[engine]:
                return "it has restarted", False
            may_be_paused = status.state != "serving"
        fate = "its weights are as they were"
        if may_be_paused:
            fate += ", but it may stay paused until its lease runs out"
        return fate, False
