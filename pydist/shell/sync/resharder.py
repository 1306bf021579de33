"""Runs a plan between processes: check on every rank, move, and agree that it is done."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Self, get_args

import torch

from pydist.core.errors import PydistError, RankError
from pydist.core.planning.plan import ReshardPlan, planner_of
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.report import ReshardReport
from pydist.core.planning.routing import TransportOption
from pydist.core.planning.schedule import STAGING_BYTES, Budget
from pydist.core.planning.transforms import CAST, Blend
from pydist.core.values import as_int
from pydist.shell.group.channel import Channel
from pydist.shell.group.devices import synchronize
from pydist.shell.group.groups import Group, Timeout, as_timedelta
from pydist.shell.sync import verification
from pydist.shell.sync.wiring import Wiring, wire
from pydist.tensors.copying.copier import Scratch
from pydist.tensors.running.program import Program, RunTensors
from pydist.tensors.running.rounds import drive, rounds
from pydist.tensors.weights.binding import Weights, bind

_STEP = "Resharder.run"
_INCOMPLETE = "the destination is incomplete, and the sources are unchanged"


def _wiring_key(work: RankWork, run: RunTensors) -> object:
    """What routes and lanes depend on: where the tensors are, and in which dtypes they travel."""
    return run.accelerators[:1], work.casts_between_ranks and type(run.transform)


class Resharder:
    """Replays one plan. Every rank of the group makes one and calls `run`, in the plan or not.

    Args:
        plan: From `plan_reshard`, and the same on every rank.
        group: Whose ranks the plan means. By default the default process group.
        transport: "auto" uses shared staging within a host, and messages between hosts.
        staging_bytes: The most that a rank holds beyond its weights.
        timeout: The longest wait for another rank, in seconds or as a timedelta.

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
    ) -> None:
        if not isinstance(plan, ReshardPlan):
            raise PydistError(f"plan must come from plan_reshard, not be a {type(plan).__name__}")
        if transport not in (options := get_args(TransportOption)):
            raise PydistError(f"transport must be one of {options}, not {transport!r}")
        self._plan, self._group, self._transport = planner_of(plan), group, transport
        self._staging_bytes = as_int(staging_bytes, "staging_bytes", least=1)
        self._timeout = as_timedelta(timeout)
        self._work: RankWork | None = None
        self._wiring: Wiring | None = None
        self._wired_for: object = None
        self._program: Program | None = None
        self._ended: str | None = None
        self.release()

    def run(
        self,
        src: Weights | None,
        dst: Weights | None,
        *,
        verify: bool = False,
        blend: float | None = None,
    ) -> ReshardReport:
        """Write `dst` in place from all ranks' `src`. Collective.

        On return every rank has finished, and the sources may change.

        Args:
            src, dst: A module or a mapping of tensors. None for a side that this rank is not on.
            verify: Compare checksums of the source's replicas before, and of both ends after.
            blend: Write `blend * src + (1 - blend) * dst` to floating tensors.

        Raises:
            PydistError: This rank's input is bad or the ranks disagree, and nothing was written;
                or `verify` found a difference.
            RankError: Another rank failed, died or did not answer in time.

        Example:
            >>> layout = pydist.layout_of(new := {"w": torch.ones(2)})
            >>> sync = pydist.Resharder(pydist.plan_reshard(layout, layout))
            >>> report = sync.run(new, average := {"w": torch.zeros(2)}, blend=0.25)
            >>> average
            {'w': tensor([0.2500, 0.2500])}
        """
        if self._ended:
            raise PydistError(f"this Resharder {self._ended}")
        began, channel = time.perf_counter(), Channel(self._group, self._timeout)
        with torch.no_grad():
            work, run, uncompiled = self._check(channel, src, dst, verify, blend)
        with torch.inference_mode():
            wiring, program = self._prepare(channel, work, run, uncompiled)
            with self._ending_on_failure(channel):
                drive(rounds(program, wiring.transports, run))
                for device in run.accelerators:
                    synchronize(device)
                fault = verify and verification.compare_ends(channel, work, run, self._plan.source)
                with channel.together(_STEP) as ballot:
                    ballot.vote("fault", fault or None)
        for fault in filter(None, ballot.tally("fault")):
            raise PydistError(fault)
        kept_bytes, sent_bytes, received_bytes = work.traffic_bytes
        return ReshardReport(
            written=tuple(run.dst.found),
            ignored=tuple(map(str, run.src.extras | run.dst.extras)),
            kept_bytes=kept_bytes,
            sent_bytes=sent_bytes,
            received_bytes=received_bytes,
            staging_bytes=wiring.nbytes + self._scratch.nbytes,
            messages=program.messages,
            shared_peers=wiring.peers(shared=True),
            p2p_peers=wiring.peers(shared=False),
            seconds=time.perf_counter() - began,
        )

    def release(self) -> None:
        """Free this rank's staging until the next run. Not collective."""
        if self._wiring:
            self._wiring.close()
        self._wiring = self._program = None
        self._scratch = Scratch(Budget.of(self._staging_bytes).scratch_bytes)

    def close(self) -> None:
        """Free everything for good. Not collective."""
        self.release()
        self._work, self._ended = None, "is closed"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check(
        self,
        channel: Channel,
        src: Weights | None,
        dst: Weights | None,
        verify: bool,
        blend: float | None,
    ) -> tuple[RankWork, RunTensors, bool]:
        """This rank's work and tensors, and whether any rank has yet to compile its copies."""
        with channel.together(_STEP) as ballot:
            if (last := self._plan.ranks[-1]) >= channel.size:
                raise PydistError(
                    f"the plan has rank {last}, but the process group has {channel.size} ranks"
                )
            if blend is not None and not 0 <= blend <= 1:
                raise PydistError(f"blend must be from 0 to 1, not {blend}")
            blend = None if blend is None or blend == 1 else float(blend)
            if verify and blend is not None:
                raise PydistError("verify cannot go with blend, which leaves the two ends unequal")
            ballot.vote("the plan", self._plan.digest)
            ballot.vote("the options", f"{verify=}, {blend=}, transport={self._transport!r}")
            work = self._work = self._work or self._plan.work(channel.rank)
            run = RunTensors(*bind(work, src, dst), CAST if blend is None else Blend(blend))
            ballot.vote("wired", bool(self._wiring) and self._wired_for == _wiring_key(work, run))
            ballot.vote("compiled", self._is_compiled_for(run))
            if verify:
                ballot.vote("checksums", verification.source_checksums(work, run, self._plan.moves))
        ballot.require_same("the plan")
        ballot.require_same("the options")
        verification.check_replicas(ballot.tally("checksums"), self._plan.source)
        if False in ballot.tally("wired"):
            self.release()
        return work, run, False in ballot.tally("compiled") or self._wiring is None

    def _prepare(
        self, channel: Channel, work: RankWork, run: RunTensors, uncompiled: bool
    ) -> tuple[Wiring, Program]:
        """Set up what is missing. This too can fail on one rank, and comes before any write."""
        if self._wiring is None:
            nodes = self._plan.nodes
            node = int(nodes[channel.rank]) if channel.rank < len(nodes) else 0
            self._wiring = wire(channel, work, run, self._transport, self._staging_bytes, node)
            self._wired_for = _wiring_key(work, run)
        if uncompiled:
            with channel.together(_STEP):
                if not self._is_compiled_for(run):
                    pace, lanes = self._wiring.pace, self._wiring.lanes
                    self._program = Program(work, pace, lanes, self._scratch, run)
        assert self._program is not None
        return self._wiring, self._program

    def _is_compiled_for(self, run: RunTensors) -> bool:
        return self._program is not None and self._program.signature == run.signature

    @contextmanager
    def _ending_on_failure(self, channel: Channel) -> Iterator[None]:
        """Past the first write there is no way back: tell the peers at once, and stay closed."""
        try:
            yield
        except BaseException as error:
            self.release()
            channel.sever()
            self._ended = "failed part-way through a run; make a new one on a new process group"
            if isinstance(error, RankError):
                raise RankError(f"{error}; {_INCOMPLETE}") from error
            error.add_note(f"pydist: {_INCOMPLETE}")
            raise
