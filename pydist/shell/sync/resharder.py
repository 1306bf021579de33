"""Runs a plan between processes: check on every rank, move, and agree that it is done."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Self, get_args

import torch

from pydist.core.errors import PydistError, RankError
from pydist.core.planning.plan import RankPlan, ReshardPlan
from pydist.core.planning.report import ReshardReport
from pydist.core.planning.routing import SHARED_ROUTES, Transport
from pydist.core.planning.schedule import STAGING_BYTES, Budget
from pydist.core.values import whole
from pydist.shell.group.channel import Channel
from pydist.shell.group.groups import Group, Timeout, as_timedelta
from pydist.shell.sync import verification
from pydist.shell.sync.transfer import Transfer
from pydist.shell.sync.wiring import wire
from pydist.tensors.copying.copier import Scratch
from pydist.tensors.running.program import Call, Program
from pydist.tensors.weights.binding import Weights, bind

_STEP = "Resharder.run"
_INCOMPLETE = "the destination is incomplete, and the sources are unchanged"


class Resharder:
    """Replays one plan. Every rank of the group makes one and calls `run`, in the plan or not.

    `transport="auto"` uses shared staging within a host and point-to-point calls between hosts.
    A rank's staging stays within `staging_bytes`. No wait for another rank outlasts `timeout`.
    """

    def __init__(
        self,
        plan: ReshardPlan,
        *,
        group: Group | None = None,
        transport: Transport = "auto",
        staging_bytes: int = STAGING_BYTES,
        timeout: Timeout = timedelta(minutes=10),
    ) -> None:
        if not isinstance(plan, ReshardPlan):
            raise PydistError(f"plan must come from plan_reshard, not be a {type(plan).__name__}")
        if transport not in get_args(Transport):
            raise PydistError(f"transport must be one of {get_args(Transport)}, not {transport!r}")
        self._plan, self._group, self._transport = plan, group, transport
        self._staging_bytes = whole(staging_bytes, "staging_bytes", least=1)
        self._timeout = as_timedelta(timeout)
        self._rank_plan: RankPlan | None = None
        self._transfer: Transfer | None = None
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
        """Write `dst` in place from all ranks' `src`. Pass None for a side this rank is not on.

        Bad input on any rank raises on all of them before anything is written. `verify` compares
        checksums of the live tensors. `blend` writes `blend * src + (1 - blend) * dst` to floating
        tensors. On return every rank has finished, and the sources may change.
        """
        if self._ended:
            raise PydistError(f"this Resharder {self._ended}")
        began, channel = time.perf_counter(), Channel(self._group, self._timeout)
        with torch.no_grad():
            plan, call, uncompiled = self._check(channel, src, dst, verify, blend)
        with torch.inference_mode():
            transfer, program = self._prepare(channel, plan, call, uncompiled)
            with self._ending_on_failure(channel):
                messages = transfer.run(program, call)
                source = self._plan._src.layout
                fault = verify and verification.compare_ends(channel, plan._work, call, source)
                with channel.together(_STEP) as ballot:
                    ballot.vote("fault", fault or None)
        for fault in filter(None, ballot.tally("fault")):
            raise PydistError(fault)
        routes = transfer.wiring.routes.items()
        return ReshardReport(
            written=tuple(call.dst.found),
            ignored=tuple(map(str, call.src.extras | call.dst.extras)),
            kept_bytes=plan.kept_bytes,
            sent_bytes=plan.sent_bytes,
            received_bytes=plan.received_bytes,
            staging_bytes=transfer.wiring.nbytes + self._scratch.nbytes,
            messages=messages,
            shared_peers=tuple(peer for peer, route in routes if route in SHARED_ROUTES),
            p2p_peers=tuple(peer for peer, route in routes if route not in SHARED_ROUTES),
            seconds=time.perf_counter() - began,
        )

    def release(self) -> None:
        """Free this rank's staging until the next run. Not collective."""
        if self._transfer:
            self._transfer.wiring.close()
        self._transfer = self._program = None
        self._scratch = Scratch(Budget.of(self._staging_bytes).scratch_bytes)

    def close(self) -> None:
        """Free everything for good. Not collective."""
        self.release()
        self._rank_plan, self._ended = None, "is closed"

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
    ) -> tuple[RankPlan, Call, bool]:
        """This rank's plan and tensors, and whether any rank has yet to compile its copies."""
        with channel.together(_STEP) as ballot:
            if (last := self._plan._ranks[-1]) >= channel.size:
                raise PydistError(
                    f"the plan has rank {last}, but the process group has {channel.size} ranks"
                )
            if blend is not None and not 0 <= blend <= 1:
                raise PydistError(f"blend must be from 0 to 1, not {blend}")
            blend = None if blend is None or blend == 1 else float(blend)
            if verify and blend is not None:
                raise PydistError("verify cannot go with blend, which leaves the two ends unequal")
            ballot.vote("the plan", self._plan._digest)
            ballot.vote("the options", f"{verify=}, {blend=}, transport={self._transport!r}")
            plan = self._rank_plan = self._rank_plan or self._plan.for_rank(channel.rank)
            call = Call(*bind(plan._work, src, dst), blend)
            ballot.vote("wired", self._transfer is not None)
            ballot.vote("compiled", self._is_compiled_for(call))
            if verify:
                sums = verification.source_checksums(plan._work, call, self._plan._src.ids)
                ballot.vote("checksums", sums)
        ballot.require_same("the plan")
        ballot.require_same("the options")
        verification.check_replicas(ballot.tally("checksums"), self._plan._src.layout)
        if False in ballot.tally("wired"):
            self.release()
        return plan, call, False in ballot.tally("compiled")

    def _prepare(
        self, channel: Channel, plan: RankPlan, call: Call, uncompiled: bool
    ) -> tuple[Transfer, Program]:
        """Set up what is missing. This too can fail on one rank, and comes before any write."""
        if self._transfer is None:
            nodes = self._plan._nodes
            node = int(nodes[channel.rank]) if channel.rank < len(nodes) else 0
            wiring = wire(channel, plan._work, call, self._transport, self._staging_bytes, node)
            self._transfer = Transfer(channel, wiring, self._timeout)
        if uncompiled:
            with channel.together(_STEP):
                if not self._is_compiled_for(call):
                    pace, lanes = self._transfer.wiring.pace, self._transfer.wiring.lanes
                    self._program = Program(plan._work, pace, lanes, self._scratch, call)
        assert self._program is not None
        return self._transfer, self._program

    def _is_compiled_for(self, call: Call) -> bool:
        return self._program is not None and self._program.signature == call.signature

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
