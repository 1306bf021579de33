"""`Resharder`: replays one plan between processes, at once or while its caller computes."""

import threading
from datetime import timedelta
from functools import partial
from typing import Any, Self, get_args

from pydist.core.errors import PydistError
from pydist.core.planning.plan import ReshardPlan, planner_of
from pydist.core.planning.report import ReshardReport
from pydist.core.planning.routing import TransportOption
from pydist.core.planning.schedule import STAGING_BYTES
from pydist.core.values import as_int
from pydist.reshard.codecs.codec import RunTensors
from pydist.reshard.runner import Runner
from pydist.reshard.started import (
    Work,
    await_end,
    gpus_of,
    in_background,
    require_waited,
    wait_if_forgotten,
)
from pydist.shell.background import capture
from pydist.shell.groups import GroupLike
from pydist.shell.nccl_settings import why_kernels_queue
from pydist.shell.timeouts import Timeout, as_timedelta
from pydist.weights.binding.binding import Weights, lease
from pydist.weights.binding.lease import Lease

_PEERS_SECONDS = 2.0
"""How long a `start` that must set up waits for the other ranks before it returns anyway. They may
be waiting for its caller to tell them to start."""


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
        group: GroupLike | None = None,
        transport: TransportOption = "auto",
        staging_bytes: int = STAGING_BYTES,
        timeout: Timeout = timedelta(minutes=10),
        name: str | None = None,
        keep_mapped: bool = False,
        delta: bool = False,
    ) -> None:
        if not isinstance(plan, ReshardPlan):
            raise PydistError(f"plan must come from plan_reshard, not be a {type(plan).__name__}")
        known = get_args(TransportOption)
        if transport not in known:
            raise PydistError(f"transport must be one of {known}, not {transport!r}")
        self._plan = planner_of(plan)
        self._group = group
        self._options: dict[str, Any] = {
            "group": group,
            "transport": transport,
            "staging_bytes": as_int(staging_bytes, "staging_bytes", least=1),
            "timeout": as_timedelta(timeout),
            "name": None if name is None else str(name),
            "keep_mapped": bool(keep_mapped),
            "delta": bool(delta),
        }
        self._runner = Runner(plan, **self._options, is_public=True)
        self._started: Work[ReshardReport] | None = None

    def run(
        self,
        src: Weights | None,
        dst: Weights | None,
        *,
        verify: bool = False,
        blend: float | None = None,
        allow_rounding: bool = False,
    ) -> ReshardReport:
        """Write `dst` in place from all ranks' `src`. Collective.

        On return every rank has finished, and the sources may change. With an accelerator, the
        first two runs and the first after `release` compare both ends without being asked, and
        send what differs again by a slower route.

        Args:
            src, dst: A module or a mapping of tensors. None for a side that this rank is not on.
            verify: Compare checksums of the source's replicas before, and of both ends after.
            blend: Write `blend * src + (1 - blend) * dst` to floating tensors.
            allow_rounding: Go on blending into a 16-bit destination whose last bit is coarser than
                the blend's steps. Such an average stops short, so its second run is refused.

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
        require_waited(self._started)
        tensors = partial(self._runner.bind, src, dst, verify, blend, allow_rounding)
        return self._runner.run(tensors, verify)

    def start(
        self,
        src: Weights | None,
        dst: Weights | None,
        *,
        verify: bool = False,
        blend: float | None = None,
        allow_rounding: bool = False,
    ) -> Work[ReshardReport]:
        """Begin a `run`, and return a handle with `done()` and `wait()`. Collective.

        Until `wait` returns, the sources may be read but not changed, and `dst` must be left
        alone. Other ranks may call `run`. Any other pydist call on the group waits its turn.

        Args:
            src, dst, verify, blend, allow_rounding: As for `run`.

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
        require_waited(self._started)
        self._runner.require_open()
        leases: list[Lease] = []

        def bind_and_lease() -> RunTensors:
            run = self._runner.bind(src, dst, verify, blend, allow_rounding)
            leases.extend(lease(run.src, run.dst))
            return run

        # Bind in the caller's thread. An error is kept for the run, which tells the other ranks.
        tensors = capture(bind_and_lease).result
        has_met = threading.Event()
        is_set_up = threading.Event()

        def call() -> ReshardReport:
            try:
                return self._runner.run(
                    tensors, verify, after_meeting=has_met.set, before_writing=is_set_up.set
                )
            finally:
                has_met.set()
                is_set_up.set()

        # To wait here for the end would be as safe, but peers may start only once this returns.
        if setting := why_kernels_queue():
            self._runner.give_up_nccl(
                f"with {setting}, NCCL could deadlock beside your collectives; call run() in the "
                "place of start(), or unset that"
            )

        # Setting up a GPU can deadlock with the caller's own collectives, so the caller stays here.
        must_set_up = gpus_of(leases) and not self._runner.is_set_up
        self._started = in_background(self._group, leases, call)
        if must_set_up and has_met.wait(_PEERS_SECONDS):
            is_set_up.wait()
        return self._started

    def release(self) -> None:
        """Free this rank's staging and mappings until the next run. Not collective.

        What two ranks share is given back once both have called this.
        """
        await_end(self._started)
        self._runner.release()

    def close(self) -> None:
        """Free everything for good, after waiting for any start. Not collective."""
        try:
            wait_if_forgotten(self._started)
        finally:
            await_end(self._started)
            self._runner.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the plan and the options. The copy has no staging, and has never run."""
        return partial(Resharder, **self._options), (ReshardPlan(*self._plan.arguments),)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
