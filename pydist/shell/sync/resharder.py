"""Runs a plan between processes: check on every rank, move, and agree that it is done."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, Self, get_args

import torch

from pydist.core.errors import PydistError, RankError
from pydist.core.job.ballot import Ballot
from pydist.core.models.quantized import quantized_names
from pydist.core.planning.pace import STAGING_BYTES
from pydist.core.planning.plan import ReshardPlan, planner_of
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.replicas import Replicas, replicas_of
from pydist.core.planning.report import ReshardReport
from pydist.core.planning.routing import TransportOption
from pydist.core.planning.transforms import CAST, Blend, Transform
from pydist.core.values import as_int
from pydist.shell.group.background import outcome
from pydist.shell.group.channel import Channel, collective
from pydist.shell.group.groups import Group, resolve
from pydist.shell.group.timeouts import Timeout, as_timedelta
from pydist.shell.sync import options, verification
from pydist.shell.sync.device_waits import wait_for_devices, wait_for_streams
from pydist.shell.sync.identity import Identity
from pydist.shell.sync.mending import move, patch
from pydist.shell.sync.patching import Patching
from pydist.shell.sync.paths import Paths
from pydist.shell.sync.started import (
    Started,
    await_end,
    gpus_of,
    in_background,
    require_waited,
    wait_if_forgotten,
)
from pydist.tensors.weights.binding import Bound, Weights, bind, lease
from pydist.tensors.weights.lease import Lease
from pydist.tensors.weights.run_tensors import RunTensors

_STEP = "Resharder.run"
_INCOMPLETE = "the destination is incomplete, and the sources are unchanged"
_RUNS_TO_PROVE = 2
"""The second is the first that reuses mappings, lanes and tables."""
_PEERS_SECONDS = 2.0
"""How long a start that must set up waits for the others. Its caller may have yet to call them."""


class Resharder:
    """Replays one plan. Every rank of the group makes one and calls `run`, in the plan or not.

    Args:
        plan: From `plan_reshard`, and the same on every rank.
        group: Whose ranks the plan means. By default the default process group.
        transport: "auto" shares memory within a host, and sends messages between hosts.
        staging_bytes: The most that a rank holds beyond its weights.
        timeout: The longest wait for another rank, in seconds or as a timedelta.
        name: The same on every rank. It tells Resharders with equal plans apart, where ranks do
            not make them in the same order.
        keep_mapped: Keep mappings of peers' tensors between runs, which is faster. Memory that a
            peer frees then stays taken until this rank's next run or `release`.
        delta: Send only what has changed since the last run. It pays on slow links, and costs a
            sender a copy of its shard in host memory.

    Raises:
        PydistError: An option is bad.

    Example:
        >>> layout = pydist.layout_of(actor := torch.nn.Linear(3, 2))
        >>> with pydist.Resharder(pydist.plan_reshard(layout, layout)) as sync:
        ...     sync.run(actor, torch.nn.Linear(3, 2)).written
        ('weight', 'bias')
    """

    def __init__(
        self,
        plan: ReshardPlan,
        *,
        group: Group | None = None,
        transport: TransportOption = "auto",
        staging_bytes: int = STAGING_BYTES,
        timeout: Timeout = timedelta(minutes=10),
        name: str | None = None,
        keep_mapped: bool = False,
        delta: bool = False,
    ) -> None:
        if not isinstance(plan, ReshardPlan):
            raise PydistError(f"plan must come from plan_reshard, not be a {type(plan).__name__}")
        if transport not in (known := get_args(TransportOption)):
            raise PydistError(f"transport must be one of {known}, not {transport!r}")
        self._plan, self._group, self._transport = planner_of(plan), group, transport
        self._staging_bytes = as_int(staging_bytes, "staging_bytes", least=1)
        self._timeout = as_timedelta(timeout)
        self._name = None if name is None else str(name)
        self._identity: Identity | None = Identity(self._plan, group, self._name)
        self._works: dict[bool, RankWork] = {}
        self._replicas: Replicas | None = None
        self._keep_mapped = bool(keep_mapped)
        self._paths = Paths(self._plan, transport, self._staging_bytes, self._keep_mapped)
        self._delta = bool(delta)
        self._patching = Patching(self._staging_bytes) if delta else None
        self._runs_to_prove = _RUNS_TO_PROVE
        self._ended: str | None = None
        self._started: Started[ReshardReport] | None = None

    def run(
        self,
        src: Weights | None,
        dst: Weights | None,
        *,
        verify: bool = False,
        blend: float | None = None,
    ) -> ReshardReport:
        """Write `dst` in place from all ranks' `src`. Collective.

        On return every rank has finished, and the sources may change. With an accelerator, the
        first two runs and the first after `release` compare both ends without being asked, and
        send what differs again by a slower route.

        Args:
            src, dst: A module or a mapping of tensors. None for a side that this rank is not on.
            verify: Compare checksums of the source's replicas before, and of both ends after.
            blend: Write `blend * src + (1 - blend) * dst` to floating tensors.

        Raises:
            PydistError: This rank's input is bad or the ranks disagree, and nothing was written;
                or `verify` found a difference.
            RankError: Another rank failed, died or did not answer in time.

        Either error's `destination` says whether writing had begun.

        Example:
            >>> layout = pydist.layout_of(new := {"w": torch.ones(2)})
            >>> sync = pydist.Resharder(pydist.plan_reshard(layout, layout))
            >>> report = sync.run(new, average := {"w": torch.zeros(2)}, blend=0.25)
            >>> average
            {'w': tensor([0.2500, 0.2500])}
        """
        self._require_ready()
        return self._run(lambda: self._bind(src, dst, verify, blend), verify)

    def start(
        self,
        src: Weights | None,
        dst: Weights | None,
        *,
        verify: bool = False,
        blend: float | None = None,
    ) -> Started[ReshardReport]:
        """Begin a `run`, and return a handle with `done()` and `wait()`. Collective.

        Until `wait` returns, the sources may be read but not changed, and `dst` must be left
        alone. Other ranks may call `run`. Any other pydist call on the group waits its turn.

        Args:
            src, dst, verify, blend: As for `run`.

        Raises:
            PydistError: The last start has not been waited for. `wait` raises what `run` would.

        Example:
            >>> layout = pydist.layout_of(actor := torch.nn.Linear(3, 2))
            >>> sync = pydist.Resharder(pydist.plan_reshard(layout, layout))
            >>> started = sync.start(actor, torch.nn.Linear(3, 2))
            >>> actor(torch.ones(3)).sum().backward()
            >>> started.wait().written
            ('weight', 'bias')
        """
        self._require_ready()
        leases: list[Lease] = []

        def leased() -> RunTensors:
            run = self._bind(src, dst, verify, blend)
            leases.extend(lease(run.src, run.dst))
            return run

        tensors, has_met, is_set_up = outcome(leased).result, threading.Event(), threading.Event()

        def call() -> ReshardReport:
            try:
                return self._run(tensors, verify, is_set_up.set, has_met.set)
            finally:
                has_met.set()
                is_set_up.set()

        # Setting up a GPU can deadlock with the caller's own collectives, so the caller stays here.
        must_set_up = gpus_of(leases) and not self._paths.is_set_up
        self._started = in_background(self._group, leases, call)
        if must_set_up and has_met.wait(_PEERS_SECONDS):
            is_set_up.wait()
        return self._started

    def _require_ready(self) -> None:
        require_waited(self._started)
        if self._ended:
            raise PydistError(f"this Resharder {self._ended}")

    def _run(
        self,
        tensors: Callable[[], RunTensors],
        verify: bool,
        before_writing: Callable[[], None] = lambda: None,
        after_meeting: Callable[[], None] = lambda: None,
        *,
        is_staged: bool = False,
    ) -> ReshardReport:
        began, is_writing, patching = time.perf_counter(), False, self._patching
        try:
            with collective(self._group, _STEP, self._timeout) as channel:
                with torch.no_grad():
                    run, ballot = self._check(channel, tensors, verify)
                after_meeting()
                with torch.inference_mode():
                    needs = set().union(*ballot.values("needs", set[str]))
                    if patching and not is_staged:
                        patching.expect()
                        patching.stage(channel, replace(run))
                    if not (is_patched := patching and patching.is_staged):
                        self._paths.prepare(channel, needs, run)
                    is_writing = True
                    with channel.midway():
                        before_writing()
                    is_due = ballot.values("runs to prove", int)
                    compare, faults = verify or any(is_due), None
                    if patching and is_patched:
                        faults = patch(channel, patching, run, self._plan.source, compare)
                        if not (is_patched := faults is not None):
                            self._paths.prepare(channel, needs, run)
                    if faults is None:
                        faults = move(channel, self._paths, run, compare, may_mend=bool(is_due))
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
        self._runs_to_prove = max(self._runs_to_prove - compare, 0)
        report = self._report(run, time.perf_counter() - began)
        return patching.confirm(report, is_patched=bool(is_patched)) if patching else report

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

    def release(self) -> None:
        """Free this rank's staging and mappings until the next run. Not collective.

        What two ranks share is given back once both have called this.
        """
        await_end(self._started)
        self._paths.free_staging()
        self._paths.unmap()
        distrust(self)

    def close(self) -> None:
        """Free everything for good, after waiting for any start. Not collective."""
        try:
            wait_if_forgotten(self._started)
        finally:
            await_end(self._started)
            self._end("is closed")

    def _end(self, fate: str) -> None:
        self._paths.drop()
        self._works.clear()
        self._replicas = self._identity = self._patching = None
        self._ended = fate

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no staging, and has never run."""
        make = partial(
            Resharder,
            group=self._group,
            transport=self._transport,
            staging_bytes=self._staging_bytes,
            timeout=self._timeout,
            name=self._name,
            keep_mapped=self._keep_mapped,
            delta=self._delta,
        )
        return make, (ReshardPlan(*self._plan.arguments),)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _work(self, rank: int, transform: Transform) -> RankWork:
        """A blended destination has not the source's values, and so cannot pass them on."""
        may_relay = not (transform.reads_destination and self._plan.nodes.any())
        if may_relay not in self._works:
            work = self._plan.work(rank, may_relay=may_relay)
            _ = work.flows  # Listing them can fail, and here that reaches every rank.
            self._works[may_relay] = work
        return self._works[may_relay]

    @torch.no_grad()
    def _bind(
        self, src: Weights | Bound | None, dst: Weights | None, verify: bool, blend: float | None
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
            options.warn_if_too_coarse(transform, work)
        return run

    def _check(
        self,
        channel: Channel,
        tensors: Callable[[], RunTensors],
        verify: bool,
        *,
        is_busy: bool = False,
    ) -> tuple[RunTensors, Ballot]:
        """`is_busy` says that a destination's GPU goes on computing, and is only to be read."""
        assert self._identity is not None
        with channel.together() as ballot:
            work, transform = (run := tensors()).work, run.transform
            if change := run.change():
                raise PydistError(change)
            # Peers read the sources as soon as they have this vote.
            (
                wait_for_streams
                if run.src.lease or (is_busy and not run.src.given)
                else wait_for_devices
            )(run.accelerators, self._timeout)
            if run.accelerators and transform == CAST:
                ballot.vote("runs to prove", self._runs_to_prove)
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


def distrust(resharder: Resharder) -> None:
    """Have its next run on an accelerator proven, as the memory may have been asleep."""
    resharder._runs_to_prove = max(resharder._runs_to_prove, 1)


def free_staging(resharder: Resharder) -> None:
    """`release`, but mappings that are to be kept stay, and so does the trust in its routes."""
    resharder._paths.free_staging()


def run_after(
    before_writing: Callable[[], None],
    resharder: Resharder,
    src: Bound | None,
    dst: Callable[[], Weights | None],
    verify: bool,
) -> ReshardReport:
    """`resharder.run`, with a step before the first write. Getting `dst` is one of its checks.

    With `delta`, it follows `first_half`.
    """
    resharder._require_ready()
    return resharder._run(
        lambda: resharder._bind(src, dst(), verify, None), verify, before_writing, is_staged=True
    )


def first_half(
    resharder: Resharder, src: Bound | None, dst: Callable[[], Weights | None]
) -> Callable[[], None]:
    """The first half of a run with `delta`: a collective call that any thread may make."""
    resharder._require_ready()
    patching = resharder._patching
    assert patching is not None
    patching.expect()
    tensors = outcome(lambda: resharder._bind(src, dst(), False, None)).result

    def stage() -> None:
        try:
            with collective(resharder._group, _STEP, resharder._timeout) as channel:
                with torch.no_grad():
                    run, _ = resharder._check(channel, tensors, False, is_busy=True)
                with torch.inference_mode():
                    patching.stage(channel, run)
        except BaseException as error:
            vars(error)["destination"] = "untouched"
            raise

    return stage


def spoil(resharder: Resharder) -> None:
    """Its destination is about to change or to go, so what is being staged must not be applied."""
    if resharder._patching:
        resharder._patching.spoil()
