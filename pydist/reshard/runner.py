"""Runs a plan between processes: check on every rank, move, and agree that it is done."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta

import torch

from pydist.core.errors import PydistError, RankError
from pydist.core.job.ballot import Ballot
from pydist.core.models.quantized import quantized_names
from pydist.core.planning.plan import ReshardPlan, planner_of
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.replicas import Replicas, replicas_of
from pydist.core.planning.report import ReshardReport
from pydist.core.planning.routing import TransportOption
from pydist.core.planning.transforms import CAST, Blend, Transform
from pydist.reshard import verification
from pydist.reshard.codecs import blend as options
from pydist.reshard.codecs.delta import Patching
from pydist.reshard.codecs.run_tensors import RunTensors
from pydist.reshard.connections import Paths
from pydist.reshard.device_waits import wait_for_devices, wait_for_streams
from pydist.reshard.identity import Identity
from pydist.reshard.retry import move, patch
from pydist.shell.background import capture
from pydist.shell.channel import Collective, collective
from pydist.shell.groups import Group, resolve
from pydist.weights.binding.binding import BoundTensors, Weights, bind

_STEP = "Resharder.run"
_INCOMPLETE = "the destination is incomplete, and the sources are unchanged"
_RUNS_TO_PROVE = 2
"""The second is the first that reuses mappings, lanes and tables."""


class Runner:
    """What is inside a `Resharder`, whose options these are. Engines and saves use it directly."""

    def __init__(
        self,
        plan: ReshardPlan,
        *,
        group: Group | None,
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
        self._plan, self._group, self._transport = planner_of(plan), group, transport
        self._timeout, self._delta = timeout, delta
        self._identity: Identity | None = None
        if is_public:
            self._identity = Identity(self._plan, group, name)
        self._works: dict[bool, RankWork] = {}
        self._replicas: Replicas | None = None
        self._paths = Paths(self._plan, transport, staging_bytes, keep_mapped)
        self._patching = Patching(staging_bytes) if delta else None
        self._runs_to_prove = _RUNS_TO_PROVE
        self._ended: str | None = None
        self._has_blended_coarsely = False

    @property
    def is_set_up(self) -> bool:
        return self._paths.is_set_up

    def require_open(self) -> None:
        if self._ended:
            raise PydistError(f"this Resharder {self._ended}")

    def _work(self, rank: int, transform: Transform) -> RankWork:
        """A blended destination has not the source's values, and so cannot pass them on."""
        may_relay = not (transform.reads_destination and self._plan.nodes.any())
        if may_relay not in self._works:
            work = self._plan.work(rank, may_relay=may_relay)
            _ = work.flows  # Listing them can fail, and here that reaches every rank.
            self._works[may_relay] = work
        return self._works[may_relay]

    @torch.no_grad()
    def bind(
        self,
        src: Weights | BoundTensors | None,
        dst: Weights | None,
        verify: bool = False,
        blend: float | None = None,
        allow_rounding: bool = False,
    ) -> RunTensors:
        """The checks that need no other rank."""
        group = resolve(self._group)
        rank, size = (0, 1) if group is None else (group.rank(), group.size())
        if (last := self._plan.ranks[-1]) >= size:
            raise PydistError(f"the plan has rank {last}, but the process group has {size} ranks")
        transform = options.transform_for(blend)
        if verify and transform != CAST:
            raise PydistError("verify cannot go with blend, which leaves the two ends unequal")
        if self._delta and transform != CAST:
            raise PydistError("blend cannot go with delta, which needs the two ends equal")
        work = self._work(rank, transform)
        run = RunTensors(work, *bind(work, src, dst), transform)
        if isinstance(transform, Blend):
            if work.scaling or quantized_names(self._plan.src.model):
                raise PydistError("blend cannot go with quantised weights")
            if not allow_rounding:
                options.check_blend(transform, work, is_repeated=self._has_blended_coarsely)
        return run

    def start_nccl(self, device: torch.device) -> None:
        """Collective, and optional. Spare the first run the wait for NCCL to start, or to fail.

        `device` is where this rank's tensors will be.
        """
        self.require_open()
        accelerators = [] if device.type == "cpu" else [device]
        with collective(self._group, _STEP, self._timeout) as channel, torch.inference_mode():
            with channel.all_or_raise():
                work = self._work(channel.rank, CAST)
            self._paths.start_nccl(channel, work, accelerators)

    @torch.no_grad()
    def _check(
        self,
        channel: Collective,
        tensors: Callable[[], RunTensors],
        verify: bool,
        *,
        is_busy: bool = False,
    ) -> tuple[RunTensors, Ballot]:
        """`is_busy` says that a destination's GPU goes on computing, and is only to be read."""
        if self._identity:
            self._identity.is_tried = True
        with channel.all_or_raise() as ballot:
            work, transform = (run := tensors()).work, run.transform
            if change := run.change():
                raise PydistError(change)
            # Peers read the sources as soon as they have this vote.
            goes_on = run.src.lease or (is_busy and not run.src.given)
            (wait_for_streams if goes_on else wait_for_devices)(run.accelerators, self._timeout)
            if run.accelerators and transform == CAST:
                ballot.vote("runs to prove", self._runs_to_prove)
            if self._identity:
                self._identity.vote(ballot)
            ballot.vote("the plan", self._plan.digest)
            ballot.vote("the options", f"{verify=}, {transform}, transport={self._transport!r}")
            ballot.vote("delta", self._delta)
            for bound in (run.src, run.dst):
                for name, value in bound.conventions.items():
                    ballot.vote(f"{name} of the {bound.side}", value)
            self._paths.vote(ballot, work, run)
            if verify:
                source, moves = self._plan.source, self._plan.moves
                self._replicas = self._replicas or replicas_of(source, work.src.shard, moves)
                verification.vote_on_replicas(
                    ballot, self._replicas, run.src.memory, self._paths.scratch
                )
        ballot.require_same("the plan")
        if self._identity:
            self._identity.confirm(ballot, channel.call)
        ballot.require_same("the options")
        ballot.require_same("delta")
        options.check_conventions(ballot)
        for name, ranks in verification.unequal_replicas(ballot, self._plan.source).items():
            raise PydistError(
                f"verify: {name} differs between rank {ranks[0]} and rank {ranks[1]}, "
                "which the source layout calls replicas"
            )
        return run, ballot

    def prefetch(self, tensors: Callable[[], RunTensors]) -> Callable[[], None]:
        """Of a run with `delta`. It gives a collective call that any thread may make."""
        self.require_open()
        patching = self._patching
        assert patching is not None
        patching.expect()
        found = capture(tensors).result

        def stage() -> None:
            try:
                with collective(self._group, _STEP, self._timeout) as channel:
                    run, _ = self._check(channel, found, False, is_busy=True)
                    with torch.inference_mode():
                        patching.stage(channel, run)
            except BaseException as error:
                vars(error)["destination"] = "untouched"
                raise

        return stage

    def invalidate(self) -> None:
        """The destination is about to change or to go, so what is staged must not be applied."""
        if self._patching:
            self._patching.invalidate()

    def run(
        self,
        tensors: Callable[[], RunTensors],
        verify: bool = False,
        *,
        after_meeting: Callable[[], None] = lambda: None,
        before_writing: Callable[[], None] = lambda: None,
        follows_first_half: bool = False,
    ) -> ReshardReport:
        """Collective. If `tensors` raises, every rank learns of it before any writes."""
        self.require_open()
        began, is_writing, patching = time.perf_counter(), False, self._patching
        try:
            with collective(self._group, _STEP, self._timeout) as channel:
                run, ballot = self._check(channel, tensors, verify)
                after_meeting()
                with torch.inference_mode():
                    if patching and not follows_first_half:
                        patching.expect()
                        patching.stage(channel, replace(run))
                    if not (patching and patching.is_staged):
                        self._prepare(channel, run, ballot)
                    is_writing = True
                    with channel.abort_on_error():
                        before_writing()
                    faults, is_patched = self._write(channel, run, ballot, verify)
                    run.dst.write_back()
        except BaseException as error:
            vars(error)["destination"] = "partial" if is_writing else "untouched"
            if is_writing:
                self._end("failed part-way through a run; make a new one")
                if isinstance(error, RankError):
                    error.args = (f"{error}; {_INCOMPLETE}",)
                else:
                    error.add_note(f"pydist: {_INCOMPLETE}")
            raise
        if faults:
            (mismatch := PydistError(faults[0])).destination = "partial"
            raise mismatch
        if isinstance(run.transform, Blend) and options.stall_of(run.transform, run.work):
            self._has_blended_coarsely = True
        report = self._report(run, time.perf_counter() - began)
        return patching.confirm(report, is_patched=is_patched) if patching else report

    def _prepare(self, channel: Collective, run: RunTensors, ballot: Ballot) -> None:
        self._paths.prepare(channel, set().union(*ballot.values("needs", set[str])), run)

    def _write(
        self, channel: Collective, run: RunTensors, ballot: Ballot, verify: bool
    ) -> tuple[list[str], bool]:
        """What is wrong afterwards, and whether patches alone did the work."""
        is_due = ballot.values("runs to prove", int)
        compare, faults = verify or any(is_due), None
        if self._patching and self._patching.is_staged:
            faults = patch(channel, self._patching, run, self._plan.source, compare)
            if faults is None:
                self._prepare(channel, run, ballot)
        is_patched = faults is not None
        if faults is None:
            faults = move(channel, self._paths, run, compare, may_mend=bool(is_due))
        if compare and not faults:
            self._runs_to_prove = max(self._runs_to_prove - 1, 0)
        return faults, is_patched

    def _report(self, run: RunTensors, seconds: float) -> ReshardReport:
        kept_bytes, sent_bytes, received_bytes = run.work.traffic_bytes
        return ReshardReport(
            written=run.dst.names,
            ignored=tuple(map(str, run.src.extras | run.dst.extras)),
            kept_bytes=kept_bytes,
            sent_bytes=sent_bytes,
            received_bytes=received_bytes,
            staging_bytes=self._paths.staging_bytes,
            messages=self._paths.messages,
            shared_peers=tuple(self._paths.routes(shared=True)),
            p2p_peers=tuple(self._paths.routes(shared=False)),
            seconds=seconds,
            routes=self._paths.routes(),
            wire_bytes=self._paths.wire_bytes,
        )

    def force_verify(self) -> None:
        """Have the next run on an accelerator proven, as the memory may have been asleep."""
        self._runs_to_prove = max(self._runs_to_prove, 1)

    def free_staging(self) -> None:
        """`release`, but mappings that are to be kept stay, and so does the trust in the routes."""
        self._paths.free_staging()

    def release(self) -> None:
        self._paths.free_staging()
        self._paths.unmap()
        self.force_verify()

    def close(self) -> None:
        self._end("is closed")

    def _end(self, fate: str) -> None:
        self._paths.drop()
        self._works.clear()
        self._replicas = self._identity = self._patching = None
        self._ended = fate
