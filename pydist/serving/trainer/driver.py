"""Carries the coordinator's steps out, on one of the trainer's ranks.

Whatever an engine does, or fails to do, becomes plain data that all ranks get. Only a failure of
the trainer's own group is raised.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

import torch.distributed as dist

from pydist._warnings import Warnings, collecting_warnings
from pydist.core.errors import PydistError, RankError, abbreviate
from pydist.core.planning.report import ReshardReport
from pydist.serving import rendezvous
from pydist.serving.client import EngineClient
from pydist.serving.protocol.commands import Command, CommandName, Invitation, Status
from pydist.serving.protocol.coordinator import Coordinator
from pydist.serving.protocol.roster import Roster
from pydist.serving.protocol.steps import (
    CommandStep,
    Difference,
    Procedure,
    StepFault,
    StepOutcome,
    UnfitError,
    WorkerId,
    in_users_terms,
)
from pydist.serving.trainer.options import TrainerOptions
from pydist.serving.trainer.signals import SignalGuard
from pydist.serving.trainer.waits import WaitLog
from pydist.serving.worker.drafts import DraftingSync
from pydist.serving.worker.source import TrainerModel
from pydist.serving.worker.sync import EngineSync
from pydist.shell.background import run_in_thread
from pydist.shell.collective import Collective
from pydist.shell.timeouts import polling
from pydist.weights.binding.binding import BoundTensors

T = TypeVar("T")
_PendingReplies: TypeAlias = dict[str, Future[Status]]

logger = logging.getLogger("pydist")


class UpdatePhase(NamedTuple):
    """How logs, errors and metrics describe a step."""

    name: str
    purpose: str
    """What the step waits for an engine to do."""


PHASES: dict[CommandName, UpdatePhase] = {
    "status": UpdatePhase("status", "to answer"),
    "join": UpdatePhase("connect", "to connect, and to trace its loader"),
    "stage": UpdatePhase("stage", "to take in and check the patches"),
    "pause": UpdatePhase("pause", "to pause"),
    "write": UpdatePhase("transfer", "to take the weights"),
    "commit": UpdatePhase("resume", "to serve again"),
    "release": UpdatePhase("resume", "to serve again"),
}
"""The steps of an update."""
_ALL_PHASES: dict[CommandName, UpdatePhase] = PHASES | {
    "verify": UpdatePhase("verify", "to compare its weights with the trainer's"),
    "leave": UpdatePhase("leave", "to disconnect"),
}
_DRAINING = "to end its running requests; in_flight='abort' would not wait for them"


def _purpose_of(step: CommandStep) -> str:
    """What a step waits for an engine to do."""
    command = next(iter(step.commands.values()))
    is_drain = step.name == "pause" and command.in_flight == "wait"
    return _DRAINING if is_drain else _ALL_PHASES[step.name].purpose


class CallRecord:
    """What the steps of one call of `Engines` did on this rank."""

    def __init__(self) -> None:
        self.seconds = defaultdict[str, float](float)
        """By the name of the phase."""
        self.reports: list[ReshardReport] = []
        self.warnings = Warnings()
        self.waits = WaitLog()
        self.has_written = False
        self.paused_seconds = 0.0
        """The longest time from an engine's pause to its commit."""
        self._paused_since: dict[str, float] = {}

    def add_step(
        self, step: CommandStep, outcomes: Mapping[int, StepOutcome], began: float
    ) -> None:
        """Record a step that has just ended."""
        now = time.perf_counter()
        self.seconds[_ALL_PHASES[step.name].name] += now - began
        for outcome in outcomes.values():
            for reply in outcome.replies.values():
                if isinstance(reply, Status):
                    self.warnings |= dict.fromkeys(reply.notes, RuntimeWarning)
        for engine in step.commands:
            if step.name == "pause":
                self._paused_since.setdefault(engine, began)
            elif step.name == "release":
                self._paused_since.pop(engine, None)
            elif step.name in ("write", "commit"):
                self.paused_seconds = max(self.paused_seconds, now - self._paused_since[engine])


class Driver:
    """Does the I/O for one rank's coordinator: it sends commands, and owns the connections."""

    def __init__(self, options: TrainerOptions, model: TrainerModel, rank: int, size: int) -> None:
        self.options = options
        self.model = model
        self._rank = rank
        self._size = size
        trainer_id = rendezvous.signed(options.secret, "name")[:16]
        self.roster = Roster(trainer_id, rank, options.allow_adapters, options.adapter)
        self.coordinator = Coordinator(self.roster, logger.warning if rank == 0 else logger.info)
        self.clients: dict[str, EngineClient] = {}
        """The clients of the engines to which this rank sends commands, by engine."""
        # These two are by the connection's id. A connection that has failed has no sync.
        self._syncs: dict[str, EngineSync] = {}
        self._workers: dict[str, Sequence[WorkerId]] = {}

    @property
    def is_settled(self) -> bool:
        """Whether every engine is connected, and the next update has little to set up."""
        connections = self.roster.connections
        groups = self.roster.replica_groups(self.roster.statuses)
        return all(
            group in connections and self._syncs[connections[group]].is_settled for group in groups
        )

    @property
    def may_take_nccl(self) -> bool:
        """Whether the next update may have this rank post NCCL's messages."""
        return not self.is_settled or any(sync.takes_nccl for sync in self._syncs.values())

    def run(
        self,
        channel: Collective,
        procedure: Procedure[T],
        record: CallRecord,
        tensors: BoundTensors | None = None,
        guard: SignalGuard | None = None,
    ) -> T:
        """Collective. Run a procedure of the coordinator to its end, and return its result.

        `tensors` are the weights to send or to compare. Only an update has a `guard`.
        """
        try:
            with record.waits.logging(is_enabled=self._rank == 0):
                step = next(procedure)
                while True:
                    began = time.perf_counter()
                    with channel.abort_on_error():
                        outcome = self._execute(channel, step, record, tensors, guard)
                    # Only an update in the background outlives a signal's exception. It ends
                    # where it would hold engines again, and on all ranks at once.
                    gives_up = bool(guard and guard.has_raised()) and step.name == "pause"
                    outcomes = self._gather_outcomes(channel, outcome, gives_up=gives_up)
                    record.add_step(step, outcomes, began)
                    step = procedure.send(outcomes)
        except StopIteration as end:
            result: T = end.value
            return result
        except BaseException:
            # After a Ctrl-C or a lost rank, no engine stays paused that could serve. Workers that
            # are waiting on a connection hear nothing else until it is closed.
            self.roster.connections.clear()
            self._close_unused_connections()
            if guard:
                self.release()
            raise
        finally:
            self._close_unused_connections()

    def release(self) -> None:
        """Not collective. End the pauses of the update that is running, as far as time allows."""
        wait(self._send(self.coordinator.releases()).values(), self.options.spare_seconds / 2)

    def remove(self, engines: Sequence[str]) -> None:
        """Not collective. Forget engines, and have their workers free what they hold for us."""
        leaves = {}
        for group, connection in self.roster.connections.items():
            leave = Command(name="leave", connection=connection)
            for engine in set(group).intersection(engines):
                leaves[engine] = self.roster.command_for(engine, leave)
        self.roster.remove(engines)
        self._close_unused_connections()
        wait(self._send(leaves).values(), self.options.spare_seconds)
        self.clients = {
            engine: client for engine, client in self.clients.items() if engine not in engines
        }

    def _gather_outcomes(
        self, channel: Collective, outcome: StepOutcome, *, gives_up: bool = False
    ) -> dict[int, StepOutcome]:
        """Collective. The distinct outcomes of all ranks, each by the lowest rank that had it."""
        # Equal votes are merged, and most ranks have nothing to say, so the ballot stays small at
        # any size. Replies are kept apart by adding the rank to them.
        with channel.all_or_raise() as ballot:
            ballot.vote("outcome", (outcome, self._rank if outcome.replies else None))
            if gives_up:
                ballot.vote("gives up", True)
        if ranks := list(ballot.tally("gives up", bool)):
            raise RankError(
                f"the update was given up, since a signal has interrupted rank {ranks[0]}; "
                "engines that it had not reached serve their old weights",
                ranks=ranks,
            )
        votes = ballot.tally("outcome", tuple[StepOutcome, int | None])
        return {rank: rank_outcome for rank, (rank_outcome, _) in votes.items()}

    def _close_unused_connections(self) -> None:
        for connection in self._workers.keys() - self.roster.connections.values():
            del self._workers[connection]
            self._close(connection)

    def _close(self, connection: str) -> None:
        if sync := self._syncs.pop(connection, None):
            sync.close()

    def _send(self, commands: Mapping[str, Command]) -> _PendingReplies:
        """Start to send those of the commands that are this rank's to send, each in a thread."""
        return {
            engine: run_in_thread(partial(self.clients[engine].send, command))
            for engine, command in commands.items()
            if engine in self.clients
        }

    def _execute(
        self,
        channel: Collective,
        step: CommandStep,
        record: CallRecord,
        tensors: BoundTensors | None,
        guard: SignalGuard | None,
    ) -> StepOutcome:
        """Send a step's commands, do this rank's part on the connection, and await the replies."""
        pending: _PendingReplies = {}
        differences: list[Difference] = []

        def describe_wait() -> str:
            # This runs in the logging thread, so it copies `pending`, which may be growing.
            late = [engine for engine, reply in list(pending.items()) if not reply.done()]
            phase = _ALL_PHASES[step.name].name
            return f"{abbreviate(late or step.commands)} {_purpose_of(step)} (phase: {phase})"

        def stage() -> None:
            prefetch = self._syncs[step.connection].prefetch(tensors)
            prefetch()

        def write() -> None:
            record.has_written = True
            verify = any(command.verify for command in step.commands.values())
            record.reports.append(self._syncs[step.connection].run(tensors, verify))

        def verify() -> None:
            workers = self._workers[step.connection]
            for finding in self._syncs[step.connection].compare(tensors):
                worker = workers[finding.rank - self._size]
                text = f"on worker {worker.number}, {finding.text}"
                differences.append(Difference(worker.engine, text, finding.is_certain))

        # A drain is many steps, and one wait.
        record.waits.waiting(step.name, describe_wait)
        fault = None
        if step.name == "join":
            fault = self._join(channel, step, pending, record)
        else:
            with guard.writing() if guard and step.name == "write" else nullcontext():
                pending.update(self._send(step.commands))
                if own_part := {"stage": stage, "write": write, "verify": verify}.get(step.name):
                    fault = self._attempt(step, record, own_part)

        began = time.monotonic()
        replies = {}
        for engine, reply in pending.items():
            seconds = self._seconds_for_reply(step, engine, fault)
            replies[engine] = self._await_reply(step, reply, began, seconds)
        return StepOutcome(replies, fault, tuple(differences))

    # Replies

    def _seconds_for_reply(self, step: CommandStep, engine: str, fault: StepFault | None) -> float:
        """How long to wait for an engine's reply, so that a stall is an error within `timeout`."""
        options = self.options
        has_stalled = False
        if fault and fault.timed_out:
            has_stalled = engine in fault.engines or len(step.commands) == 1
        if has_stalled:
            return options.reply_seconds("none")
        if fault:
            return options.connection_seconds / 2
        return options.reply_seconds(step.patience)

    def _await_reply(
        self, step: CommandStep, reply: Future[Status], began: float, seconds: float
    ) -> Status | StepFault:
        """An engine's status, or why there is none by `seconds` after `began`."""
        seconds_left = max(began + seconds - time.monotonic(), 0)
        if not wait([reply], seconds_left).done:
            text = f"it took over {seconds:.3g} s {_ALL_PHASES[step.name].purpose}"
            return StepFault(text, timed_out=True)
        if error := reply.exception():
            return StepFault(
                _message_of(error),
                is_bad_input=isinstance(error, PydistError),
                is_unfit=isinstance(error, UnfitError),
            )
        status = reply.result()
        refusal = self._name_ranks(status.refusal, step) if status.refusal else status.refusal
        notes = tuple(self._name_ranks(note, step) for note in status.notes)
        return status.model_copy(update={"refusal": refusal, "notes": notes})

    def _name_ranks(self, text: str, step: CommandStep) -> str:
        """A message about a step's connection, with its ranks called what users call them."""
        workers = self._workers.get(step.connection)
        return in_users_terms(text, self._size, workers) if workers else text

    # This rank's part on a connection

    def _attempt(
        self, step: CommandStep, record: CallRecord, action: Callable[[], None]
    ) -> StepFault | None:
        """Run an action on the step's connection. If it fails, close that, so that nobody waits."""
        try:
            with collecting_warnings() as warnings:
                action()
        except Exception as error:
            self._close(step.connection)
            return self._fault_of(error, step)
        engines = abbreviate(step.commands)
        for message, category in warnings.items():
            record.warnings[f"{self._name_ranks(message, step)} (for {engines})"] = category
        return None

    def _fault_of(self, error: Exception, step: CommandStep) -> StepFault:
        """An error of this rank's part on a connection, as plain data."""
        if isinstance(error, UnfitError):
            # It does not say which engine of a group is unfit, so each is then tried alone.
            return StepFault(str(error), is_bad_input=True, is_unfit=True)

        # On a connection, the workers' ranks follow the trainer's.
        workers = dict(enumerate(self._workers[step.connection], self._size))
        failed_ranks = error.ranks if isinstance(error, RankError) else ()
        failed_engines = tuple(workers[rank].engine for rank in failed_ranks if rank in workers)

        is_bad_input = isinstance(error, PydistError)
        blames_trainer = is_bad_input or (bool(failed_ranks) and not failed_engines)
        is_untouched = (
            isinstance(error, PydistError | RankError) and error.destination == "untouched"
        )
        return StepFault(
            self._name_ranks(_message_of(error), step),
            is_bad_input=is_bad_input,
            timed_out=isinstance(error, RankError) and error.timed_out,
            engines=failed_engines,
            is_the_trainers=blames_trainer and is_untouched and step.name != "join",
        )

    def _join(
        self, channel: Collective, step: CommandStep, pending: _PendingReplies, record: CallRecord
    ) -> StepFault | None:
        """Collective. Invite the step's workers, and connect if all of them arrive.

        The replies to the invitations are added to `pending`.
        """
        self._close_unused_connections()
        self._workers[step.connection] = step.workers
        invitation = self._invitation_for(step)
        store = rendezvous.meeting_store(self.options.store, invitation)

        worker_ranks: dict[str, list[int]] = {}
        for rank, worker in enumerate(step.workers, self._size):
            if worker.commander == self._rank:
                worker_ranks.setdefault(worker.engine, []).append(rank)
        for engine, ranks in worker_ranks.items():
            engine_invitation = invitation.model_copy(update={"first": ranks[0]})
            command = step.commands[engine].model_copy(update={"invitation": engine_invitation})
            pending.update(self._send({engine: command}))

        await_workers = partial(_await_workers, store, invitation, worker_ranks, pending)
        own_absence = self._attempt(step, record, await_workers)
        outcomes = self._gather_outcomes(channel, StepOutcome({}, own_absence))
        absence = next((outcome.fault for outcome in outcomes.values() if outcome.fault), None)
        if self._rank == 0:
            rendezvous.announce(store, are_all_here=absence is None)
        if absence:
            return absence
        return self._attempt(step, record, partial(self._connect, step, store, invitation))

    def _invitation_for(self, step: CommandStep) -> Invitation:
        options = self.options
        return Invitation(
            address=options.store.host,
            port=options.store.port,
            token=rendezvous.signed(options.secret, step.connection),
            world_size=self._size + len(step.workers),
            seconds=options.connection_seconds,
            staging_bytes=options.staging_bytes,
            may_grow_staging=options.may_grow_staging,
            keep_mapped=options.keep_mapped,
            delta=options.delta,
            allow_different=options.allow_different,
        )

    def _connect(self, step: CommandStep, store: dist.Store, invitation: Invitation) -> None:
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(rendezvous.enter(store, invitation, self._rank))
            self._syncs[step.connection] = DraftingSync(connection, invitation, self.model, None)
            on_failure.pop_all()


def _await_workers(
    store: dist.Store,
    invitation: Invitation,
    worker_ranks: Mapping[str, Sequence[int]],
    pending: _PendingReplies,
) -> None:
    """Wait until the workers that this rank has invited are at the rendezvous."""
    make_error: Callable[..., RankError] = RankError.timeout
    for _ in polling(time.monotonic() + invitation.seconds):
        late = [
            engine
            for engine, ranks in worker_ranks.items()
            if not rendezvous.have_arrived(store, ranks)
        ]
        if not late:
            return
        # An engine replies to a join this early only if it has failed.
        if any(reply.done() for reply in pending.values()):
            make_error = RankError
            break
    raise make_error(
        f"the workers of {abbreviate(late)} did not reach {invitation.address}:{invitation.port}; "
        "see its log, and give an address= and port= that they can reach",
        ranks=[worker_ranks[engine][0] for engine in late],
    )


def _message_of(error: BaseException) -> str:
    """pydist's own errors explain themselves. Any other needs its type as well."""
    return str(error) if isinstance(error, PydistError | RankError) else repr(error)
