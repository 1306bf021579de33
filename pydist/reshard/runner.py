"""Runs a plan between processes: check on every rank, move the bytes, and agree that it is done."""

import time
from collections.abc import Callable
from datetime import timedelta

import torch

from pydist.core.errors import PydistError, RankError
from pydist.core.job.messages import Ballot
from pydist.core.layouts.groups import ZERO_CENTERED
from pydist.core.planning.plan import ReshardPlan, planner_of
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.replicas import Replicas, replicas_of
from pydist.core.planning.report import ReshardReport
from pydist.core.planning.routing import TransportOption
from pydist.core.planning.transforms import Transform
from pydist.reshard.codecs.builtin import CodecSet
from pydist.reshard.codecs.codec import CodecRequest, RunTensors
from pydist.reshard.comparison import Comparison
from pydist.reshard.connections import Connections
from pydist.reshard.identity import ResharderIdentity
from pydist.reshard.retry import write_dense, write_staged
from pydist.shell.background import capture
from pydist.shell.collective import Collective, collective
from pydist.shell.device_waits import wait_for_devices, wait_for_streams
from pydist.shell.groups import GroupLike, resolve
from pydist.weights.binding.binding import BoundTensors, Weights
from pydist.weights.replicas import unequal_replicas, vote_on_replicas

_STEP = "Resharder.run"
_INCOMPLETE = "the destination is incomplete, and the sources are unchanged"
_RUNS_TO_PROVE = 2
"""How many runs on an accelerator are verified unasked. The second is the first that reuses
mappings, staging buffers and compiled copies."""


class Runner:
    """The inside of a `Resharder`, with the same options. Engines and saves use it directly.

    A run is `bind`, which each rank does alone, and then the collective `run`.
    """

    def __init__(
        self,
        plan: ReshardPlan,
        *,
        group: GroupLike | None,
        staging_bytes: int,
        timeout: timedelta,
        transport: TransportOption = "auto",
        name: str | None = None,
        keep_mapped: bool = False,
        delta: bool = False,
        is_public: bool = False,
    ) -> None:
        """`is_public` says that the user chooses when it runs, and so could mix it up with another.

        The Runners of a save or an update run in an order that all ranks take from the same code.
        """
        self._plan = planner_of(plan)
        self._group = group
        self._transport = transport
        self._timeout = timeout
        self._delta = delta
        self._identity = ResharderIdentity(self._plan, group, name) if is_public else None
        self._connections = Connections(self._plan, transport, staging_bytes, keep_mapped)
        self._codecs = CodecSet(delta=delta, staging_bytes=staging_bytes)
        self._works: dict[bool, RankWork] = {}
        """This rank's work, by whether it may relay."""
        self._replicas: Replicas | None = None
        self._comparison: Comparison | None = None
        self._runs_to_prove = _RUNS_TO_PROVE
        self._fate: str | None = None
        """Why it can run no more, as the end of a sentence."""

    @property
    def is_set_up(self) -> bool:
        return self._connections.is_set_up

    @property
    def takes_nccl(self) -> bool:
        return self._connections.takes_nccl

    @property
    def comparison(self) -> Comparison:
        """This rank's part in comparing the plan's two ends, apart from any run."""
        if self._comparison is None:
            group = resolve(self._group)
            rank = 0 if group is None else group.rank()
            self._comparison = Comparison(self._plan, self._work(rank, may_relay=False))
        return self._comparison

    def require_open(self) -> None:
        if self._fate:
            raise PydistError(f"this Resharder {self._fate}")

    def _work(self, rank: int, *, may_relay: bool) -> RankWork:
        # Only between nodes is anything relayed, so on one node both works are the same.
        may_relay = may_relay or not self._plan.nodes.any()
        if may_relay not in self._works:
            work = self._plan.work(rank, may_relay=may_relay)
            _ = work.flows  # Listing them can fail, and here that reaches every rank.
            self._works[may_relay] = work
        return self._works[may_relay]

    def plan_ahead(self, rank: int) -> None:
        """Optional. Do now what the first run would work out without any tensor."""
        self._work(rank, may_relay=True)
        _ = self._plan.digest

    @torch.no_grad()
    def bind(
        self,
        src: Weights | BoundTensors | None,
        dst: Weights | None,
        verify: bool = False,
        blend: float | None = None,
        allow_rounding: bool = False,
    ) -> RunTensors:
        """Find this rank's tensors, and make the checks that need no other rank."""
        group = resolve(self._group)
        rank = 0 if group is None else group.rank()
        size = 1 if group is None else group.size()
        last_rank = self._plan.ranks[-1]
        if last_rank >= size:
            raise PydistError(
                f"the plan has rank {last_rank}, but the process group has {size} ranks"
            )

        def work_for(transform: Transform) -> RankWork:
            # A blended destination does not have the source's values, and so cannot pass them on.
            return self._work(rank, may_relay=transform.is_cast)

        request = CodecRequest(self._plan, work_for, verify, blend, allow_rounding, self._delta)
        return self._codecs.bind(request, src, dst)

    def start_nccl(self, device: torch.device) -> None:
        """Collective, and optional. Spare the first run the wait for NCCL to start, or to fail.

        `device` is where this rank's tensors will be.
        """
        self.require_open()
        accelerators = [] if device.type == "cpu" else [device]
        with collective(self._group, _STEP, self._timeout) as call, torch.inference_mode():
            with call.all_or_raise():
                work = self._work(call.rank, may_relay=True)
            self._connections.start_nccl(call, work, accelerators)

    def prefetch(self, tensors: Callable[[], RunTensors]) -> Callable[[], None]:
        """Bind now, and return a collective call that stages the next run and writes nothing.

        Any thread may make that call. The run must then be given `follows_first_half`.
        """
        self.require_open()
        for codec in self._codecs:
            codec.reset()
        bound = capture(tensors).result

        def stage() -> None:
            try:
                with collective(self._group, _STEP, self._timeout) as call:
                    run, ballot = self._check(call, bound, verify=False, is_busy=True)
                    courier = self._connections.courier(Connections.needs_of_all(ballot))
                    with torch.inference_mode():
                        run.codec.stage(call, run, courier)
            except BaseException as error:
                vars(error)["destination"] = "untouched"
                raise

        return stage

    def invalidate(self) -> None:
        """Say that the destination is about to change or to go. What is staged is then not used."""
        for codec in self._codecs:
            codec.invalidate()

    def run(
        self,
        tensors: Callable[[], RunTensors],
        verify: bool = False,
        *,
        after_meeting: Callable[[], None] = lambda: None,
        before_writing: Callable[[], None] = lambda: None,
        follows_first_half: bool = False,
    ) -> ReshardReport:
        """Collective. Write this rank's destination.

        Args:
            tensors: Calls `bind`. If it raises, every rank learns of it before any writes.
            verify: Compare the source's replicas before, and both ends after.
            after_meeting: Called once all ranks have come and agree.
            before_writing: Called once all is set up, just before the first write.
            follows_first_half: Whether `prefetch` has staged this run already.
        """
        self.require_open()
        began = time.perf_counter()
        is_writing = False
        try:
            with collective(self._group, _STEP, self._timeout) as call:
                run, ballot = self._check(call, tensors, verify)
                after_meeting()
                needs = Connections.needs_of_all(ballot)
                with torch.inference_mode():
                    if not follows_first_half:
                        run.codec.reset()
                        run.codec.stage(call, run, self._connections.courier(needs))
                    if not run.codec.is_staged:
                        self._connections.prepare(call, needs, run)
                    is_writing = True
                    with call.abort_on_error():
                        before_writing()
                    faults, was_staged = self._write(call, run, ballot, verify)
                    run.dst.write_back()
        except BaseException as error:
            self._note_failure(error, is_writing=is_writing)
            raise

        if faults:
            fault = PydistError(faults[0])
            fault.destination = "partial"
            raise fault
        report = self._report(run, time.perf_counter() - began)
        return run.codec.finish(run, report, was_staged=was_staged)

    @torch.no_grad()
    def _check(
        self,
        call: Collective,
        tensors: Callable[[], RunTensors],
        verify: bool,
        *,
        is_busy: bool = False,
    ) -> tuple[RunTensors, Ballot]:
        """Collective. Bind the tensors, and agree in one ballot on all that the run depends on.

        `is_busy` says that a destination's GPU goes on computing, and is only to be read.
        """
        if self._identity:
            self._identity.is_tried = True
        with call.all_or_raise() as ballot:
            run = tensors()
            change = run.change()
            if change:
                raise PydistError(change)
            # Peers read the sources as soon as they have this rank's vote, so those must be
            # written by then. A GPU that goes on computing is never idle as a whole.
            if run.src.lease or (is_busy and not run.src.given):
                wait_for_streams(run.accelerators, self._timeout)
            else:
                wait_for_devices(run.accelerators, self._timeout)
            self._vote(ballot, run, verify)
        self._require_agreement(ballot, call.number)
        return run, ballot

    def _vote(self, ballot: Ballot, run: RunTensors, verify: bool) -> None:
        transform = run.transform
        # Only a run that leaves the two ends equal can be verified.
        if run.accelerators and transform.is_cast:
            ballot.vote("runs to prove", self._runs_to_prove)
        if self._identity:
            self._identity.vote(ballot)
        ballot.vote("the plan", self._plan.digest)
        ballot.vote("the options", f"{verify=}, {transform}, transport={self._transport!r}")
        ballot.vote("delta", self._delta)
        for bound in (run.src, run.dst):
            for name, value in bound.conventions.items():
                ballot.vote(f"{name} of the {bound.side}", value)
        self._connections.vote(ballot, run)
        if verify:
            if self._replicas is None:
                self._replicas = replicas_of(
                    self._plan.source, run.work.src.shard, self._plan.moves
                )
            vote_on_replicas(ballot, self._replicas, run.src.memory, self._connections.scratch)

    def _require_agreement(self, ballot: Ballot, call_number: int) -> None:
        """Raise on every rank alike, unless the votes allow the run."""
        ballot.require_same("the plan")
        if self._identity:
            self._identity.confirm(ballot, call_number)
        ballot.require_same("the options")
        ballot.require_same("delta")

        # Two Megatron models may both store their norms less one, but not one of them alone.
        conventions = set(ballot.values(f"{ZERO_CENTERED} of the source", bool))
        conventions.update(ballot.values(f"{ZERO_CENTERED} of the destination", bool))
        if len(conventions) > 1:
            raise PydistError(
                f"the models differ in {ZERO_CENTERED}, so every norm would be off by one"
            )

        unequal = unequal_replicas(ballot, self._plan.source)
        if unequal:
            name, (first, second) = next(iter(unequal.items()))
            raise PydistError(
                f"verify: {name} differs between rank {first} and rank {second}, "
                "which the source layout calls replicas"
            )

    def _write(
        self, call: Collective, run: RunTensors, ballot: Ballot, verify: bool
    ) -> tuple[list[str], bool]:
        """Collective. Returns what is wrong afterwards, and whether what was staged did it all."""
        runs_to_prove = ballot.values("runs to prove", int)
        compare = verify or any(runs_to_prove)

        faults = None
        if run.codec.is_staged:
            faults = write_staged(call, run, self._plan.source, compare)
            if faults is None:
                self._connections.prepare(call, Connections.needs_of_all(ballot), run)
        was_staged = faults is not None
        if faults is None:
            # Only ranks with an accelerator have voted. Without one, no way is in doubt.
            may_retry = bool(runs_to_prove)
            faults = write_dense(call, self._connections, run, compare, may_retry=may_retry)

        if compare and not faults:
            self._runs_to_prove = max(self._runs_to_prove - 1, 0)
        return faults, was_staged

    def _note_failure(self, error: BaseException, *, is_writing: bool) -> None:
        """Say in the error what became of the destination. After a partial write, end for good."""
        vars(error)["destination"] = "partial" if is_writing else "untouched"
        if not is_writing:
            return
        self._end("failed part-way through a run; make a new one")
        if isinstance(error, RankError):
            error.args = (f"{error}; {_INCOMPLETE}",)
        else:
            error.add_note(f"pydist: {_INCOMPLETE}")

    def _report(self, run: RunTensors, seconds: float) -> ReshardReport:
        kept_bytes, sent_bytes, received_bytes = run.work.traffic_bytes
        connections = self._connections
        return ReshardReport(
            written=run.dst.names,
            ignored=tuple(map(str, run.src.extras | run.dst.extras)),
            kept_bytes=kept_bytes,
            sent_bytes=sent_bytes,
            received_bytes=received_bytes,
            staging_bytes=connections.staging_bytes,
            messages=connections.message_count,
            shared_peers=tuple(connections.routes(shared=True)),
            p2p_peers=tuple(connections.routes(shared=False)),
            seconds=seconds,
            routes=connections.routes(),
            wire_bytes=connections.wire_bytes,
        )

    def give_up_nccl(self, reason: str) -> None:
        """Have this rank's links take gloo in NCCL's place, with a warning if there are any."""
        self._connections.give_up_nccl(reason)

    def resize_staging(self, staging_bytes: int) -> None:
        """Give the next runs that much staging."""
        self._connections.resize_staging(staging_bytes)

    def force_verify(self) -> None:
        """Have the next run on an accelerator verified, as the memory may have been asleep."""
        self._runs_to_prove = max(self._runs_to_prove, 1)

    def free_staging(self) -> None:
        """Free the staging, but keep any mappings, and the trust in the routes."""
        self._connections.free_staging()

    def release(self) -> None:
        """Free the staging and the mappings, and verify the next run."""
        self._connections.free_staging()
        self._connections.unmap()
        self.force_verify()

    def close(self) -> None:
        self._end("is closed")

    def _end(self, fate: str) -> None:
        self._connections.drop()
        self._works.clear()
        self._replicas = None
        self._comparison = None
        self._identity = None
        self._codecs = CodecSet()  # This frees what the old ones have kept.
        self._fate = fate
