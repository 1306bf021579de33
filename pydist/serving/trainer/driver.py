"""Carries the coordinator's steps out on one of the trainer's ranks.

Whatever an engine does, or fails to do, becomes plain data that all ranks get. Only a failure of
the trainer's own group is raised.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import TypeAlias, TypeVar

import torch.distributed as dist

from pydist._warnings import Warnings, collecting_warnings
from pydist.core.errors import PydistError, RankError, some
from pydist.core.planning.report import ReshardReport
from pydist.serving import rendezvous
from pydist.serving.client import EngineClient
from pydist.serving.protocol.coordinator import Coordinator
from pydist.serving.protocol.commands import Command, CommandName, Invitation, Status
from pydist.serving.protocol.steps import (
    Fault,
    Outcome,
    Step,
    Steps,
    UnfitError,
    WorkerName,
    in_users_terms,
)
from pydist.serving.trainer.waiting import logger, telling_of_waits
from pydist.serving.worker.source import Source
from pydist.serving.worker.sync import EngineSync
from pydist.shell.background import run_in_thread
from pydist.shell.channel import Collective
from pydist.shell.meeting import polling
from pydist.weights.binding.binding import BoundTensors

T = TypeVar("T")
_Replies: TypeAlias = dict[str, Future[Status]]

PHASES: dict[CommandName, tuple[str, str]] = {
    "status": ("status", "to answer"),
    "join": ("connect", "to connect, and to trace its loader"),
    "stage": ("stage", "to take in and check the patches"),
    "pause": ("pause", "to end its running requests; in_flight='abort' would not wait for them"),
    "write": ("transfer", "to take the weights"),
    "commit": ("resume", "to serve again"),
    "release": ("resume", "to serve again"),
}
"""What users call each step, and what it waits for an engine to do."""
_MOST_SPARE_SECONDS = 4.0


@dataclass(frozen=True)
class Trainer:
    """The options of `connect_engines`, and where workers meet it. All ranks have the same."""

    store: dist.TCPStore
    secret: str = field(repr=False)
    staging_bytes: int
    keep_mapped: bool
    delta: bool
    timeout: timedelta
    allow_different: tuple[str, ...]
    allow_adapters: tuple[str, ...]

    @property
    def spare_seconds(self) -> float:
        """The part of `timeout` that is kept for finding out what went wrong."""
        return min(0.35 * self.timeout.total_seconds(), _MOST_SPARE_SECONDS)

    @property
    def patience_seconds(self) -> float:
        return self.timeout.total_seconds() - self.spare_seconds


class Tally:
    """What the steps of one call did on this rank."""

    def __init__(self) -> None:
        self.seconds = defaultdict[str, float](float)
        self.reports: list[ReshardReport] = []
        self.warnings = Warnings()
        self.paused_seconds, self.has_written = 0.0, False
        self._paused_since: dict[str, float] = {}

    def count(self, step: Step, outcomes: Mapping[int, Outcome], began: float) -> None:
        now = time.perf_counter()
        for reply in (reply for outcome in outcomes.values() for reply in outcome.replies.values()):
            if isinstance(reply, Status):
                self.warnings |= dict.fromkeys(reply.notes, RuntimeWarning)
        self.seconds[PHASES[step.name][0]] += now - began
        for engine in step.orders:
            if step.name == "pause":
                self._paused_since.setdefault(engine, began)
            elif step.name == "commit":
                self.paused_seconds = max(self.paused_seconds, now - self._paused_since[engine])


class Driver:
    def __init__(self, trainer: Trainer, source: Source, rank: int, size: int) -> None:
        self.source = source
        self.trainer, self._rank, self._size = trainer, rank, size
        name = rendezvous.signed(trainer.secret, "name")[:16]
        self.coordinator = Coordinator(
            name,
            rank,
            logger.warning if rank == 0 else logger.info,
            stages=trainer.delta,
            allow_adapters=trainer.allow_adapters,
        )
        self.clients: dict[str, EngineClient] = {}
        """Those of the engines that this rank gives orders."""
        self._syncs: dict[str, EngineSync] = {}
        """By connection."""
        self._workers: dict[str, Sequence[WorkerName]] = {}

    @property
    def is_settled(self) -> bool:
        groups, known = (
            self.coordinator.groups(self.coordinator.statuses),
            self.coordinator.connections,
        )
        return all(group in known and self._syncs[known[group]].is_settled for group in groups)

    def run(
        self, channel: Collective, steps: Steps[T], tally: Tally, source: BoundTensors | None = None
    ) -> T:
        """Collective."""
        try:
            step = next(steps)
            while True:
                began = time.perf_counter()
                with channel.abort_on_error():
                    outcome = self._take(channel, step, tally, source)
                outcomes = self._share(channel, outcome)
                tally.count(step, outcomes, began)
                step = steps.send(outcomes)
        except StopIteration as end:
            result: T = end.value
            return result
        except BaseException:
            # After a Ctrl-C or a lost rank, no engine stays paused that could serve.
            orders = self.coordinator.abandon()
            self._close_unused()
            wait(self._send(orders).values(), self.trainer.spare_seconds / 2)
            raise
        finally:
            self._close_unused()

    def _share(self, channel: Collective, outcome: Outcome) -> dict[int, Outcome]:
        """Most ranks have nothing to say, or the same, so a ballot stays small at any size."""
        with channel.all_or_raise() as ballot:
            ballot.vote("outcome", (outcome, self._rank if outcome.replies else None))
        return {
            rank: its
            for rank, (its, _) in ballot.tally("outcome", tuple[Outcome, int | None]).items()
        }

    def _close_unused(self) -> None:
        for connection in self._workers.keys() - self.coordinator.connections.values():
            del self._workers[connection]
            if sync := self._syncs.pop(connection, None):
                sync.close()

    def remove(self, engines: Sequence[str]) -> None:
        """Not collective. Their workers are told to free what they hold for this trainer."""
        known = self.coordinator.connections
        orders = {
            x: Command(name="leave", connection=known[group]) for group in known for x in group
        }
        self.coordinator.remove(engines)
        self._close_unused()
        replies = self._send({engine: orders[engine] for engine in engines if engine in orders})
        wait(replies.values(), self.trainer.spare_seconds)
        self.clients = {x: its for x, its in self.clients.items() if x not in engines}

    def _send(self, orders: Mapping[str, Command]) -> _Replies:
        ours = {engine: order for engine, order in orders.items() if engine in self.clients}
        return {
            x: run_in_thread(partial(self.clients[x].order, order)) for x, order in ours.items()
        }

    def _take(
        self, channel: Collective, step: Step, tally: Tally, source: BoundTensors | None
    ) -> Outcome:
        replies, fault, (phase, purpose) = _Replies(), None, PHASES[step.name]

        def awaited() -> str:
            late = [engine for engine, reply in list(replies.items()) if not reply.done()]
            return f"{some(late or step.orders)} {purpose} (phase: {phase})"

        with telling_of_waits(awaited, is_told=self._rank == 0):
            if step.name == "join":
                self._close_unused()
                self._workers[step.connection] = step.workers
                fault = self._join(channel, step, replies, tally)
            else:
                replies |= self._send(step.orders)
            if step.name == "stage":
                fault = self._attempt(
                    step, tally, lambda: self._syncs[step.connection].prefetch(source)()
                )
            if step.name == "write":
                tally.has_written = True
                sync, verify = (
                    self._syncs[step.connection],
                    any(x.verify for x in step.orders.values()),
                )
                fault = self._attempt(
                    step, tally, lambda: tally.reports.append(sync.run(source, verify))
                )
            began = time.monotonic()
            return Outcome(
                {x: self._reply(step, x, its, fault, began) for x, its in replies.items()}, fault
            )

    def _reworded(self, text: str, step: Step) -> str:
        workers = self._workers.get(step.connection)
        return in_users_terms(text, self._size, workers) if workers else text

    def _reply(
        self, step: Step, engine: str, reply: Future[Status], fault: Fault | None, began: float
    ) -> Status | Fault:
        trainer = self.trainer
        seconds = trainer.timeout.total_seconds() - trainer.spare_seconds / 3
        seconds = trainer.patience_seconds / 2 if fault else seconds
        is_to_blame = (
            fault and fault.timed_out and (engine in fault.engines or len(step.orders) == 1)
        )
        if step.in_haste or is_to_blame:
            seconds = trainer.spare_seconds / 6
        if not wait([reply], max(began + seconds - time.monotonic(), 0)).done:
            return Fault(f"it took over {seconds:.3g} s {PHASES[step.name][1]}", timed_out=True)
        if error := reply.exception():
            is_ours = isinstance(error, PydistError | RankError)
            return Fault(
                str(error) if is_ours else repr(error),
                is_bad_input=isinstance(error, PydistError),
                is_unfit=isinstance(error, UnfitError),
            )
        status, reworded = reply.result(), partial(self._reworded, step=step)
        changes = {
            "refusal": status.refusal and reworded(status.refusal),
            "notes": tuple(map(reworded, status.notes)),
        }
        return status.model_copy(update=changes)

    def _attempt(self, step: Step, tally: Tally, call: Callable[[], object]) -> Fault | None:
        """This rank's part on the connection. After a failure, nobody is left waiting there."""
        began = time.monotonic()
        try:
            with collecting_warnings() as told:
                call()
        except Exception as error:
            if sync := self._syncs.pop(step.connection, None):
                sync.close()
            return self._fault_of(error, step, time.monotonic() - began)
        names = some(step.orders)
        tally.warnings |= {
            f"{self._reworded(x, step)} (for {names})": its for x, its in told.items()
        }
        return None

    def _fault_of(self, error: Exception, step: Step, seconds: float) -> Fault:
        """An error of this rank's part in a step, which had lasted so long, as plain data."""
        is_bad_input = isinstance(error, PydistError)
        text = str(error) if is_bad_input or isinstance(error, RankError) else repr(error)
        if isinstance(error, UnfitError):
            # It does not say which engine of a group is unfit, so each is then tried alone.
            return Fault(text, is_bad_input=True, is_unfit=True)

        # On a connection, the workers' ranks follow the trainer's.
        workers = self._workers[step.connection]
        numbers = [rank - self._size for rank in getattr(error, "ranks", ())]
        engines = tuple(workers[number].engine for number in numbers if 0 <= number < len(workers))
        is_refused = is_bad_input or (bool(numbers) and not engines)
        is_early = step.name != "join" and getattr(error, "destination", None) == "untouched"
        return Fault(
            self._reworded(text, step),
            is_bad_input=is_bad_input,
            timed_out=seconds > 0.9 * self.trainer.patience_seconds,
            engines=engines,
            is_the_trainers=is_refused and is_early,
        )

    def _join(
        self, channel: Collective, step: Step, replies: _Replies, tally: Tally
    ) -> Fault | None:
        trainer = self.trainer
        invitation = Invitation(
            address=(address := trainer.store.host),
            port=trainer.store.port,
            token=rendezvous.signed(trainer.secret, step.connection),
            world_size=self._size + len(step.workers),
            seconds=trainer.patience_seconds,
            staging_bytes=trainer.staging_bytes,
            keep_mapped=trainer.keep_mapped,
            delta=trainer.delta,
            allow_different=trainer.allow_different,
        )
        store, ranks = rendezvous.meeting_store(trainer.store, invitation), dict[str, list[int]]()
        for rank, worker in enumerate(step.workers, self._size):
            if worker.commander == self._rank:
                ranks.setdefault(worker.engine, []).append(rank)
        for engine, (first, *_) in ranks.items():
            changes = {"invitation": invitation.model_copy(update={"first": first})}
            replies |= self._send({engine: step.orders[engine].model_copy(update=changes)})

        def await_workers() -> None:
            for _ in polling(time.monotonic() + invitation.seconds):
                late = [x for x, its in ranks.items() if not rendezvous.have_arrived(store, its)]
                if not late:
                    return
                if any(reply.done() for reply in replies.values()):
                    break
            raise RankError(
                f"the workers of {some(late)} did not reach {address}:{invitation.port}; "
                "see its log, and give an address= and port= that they can reach",
                ranks=[ranks[engine][0] for engine in late],
            )

        def connect() -> None:
            with ExitStack() as cleanup:
                connection = cleanup.enter_context(rendezvous.enter(store, invitation, self._rank))
                self._syncs[step.connection] = EngineSync(connection, invitation, self.source, None)
                cleanup.pop_all()

        outcomes = self._share(channel, Outcome({}, self._attempt(step, tally, await_workers)))
        absence = next((outcome.fault for outcome in outcomes.values() if outcome.fault), None)
        if self._rank == 0:
            rendezvous.announce(store, absence is None)
        return absence or self._attempt(step, tally, connect)
