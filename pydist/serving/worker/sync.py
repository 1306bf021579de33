"""What the trainer's ranks and the engines' workers do together. Both sides run this same code.

Most tensors go shard to shard, into the places that tracing found. The rest go whole to every
worker, a batch at a time, and through its loader.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pydist._warnings import warn
from pydist.copy.flat.params import allocate
from pydist.copy.table import has_engine
from pydist.core.dtypes import itemsize
from pydist.core.errors import PydistError
from pydist.core.job.ballot import Ballot
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.plan import ReshardPlan
from pydist.core.planning.report import ReshardReport, joined
from pydist.core.planning.summary import in_units
from pydist.reshard.runner import Runner
from pydist.serving.protocol.calibration import CALIBRATION, Limit, require_fit, watched
from pydist.serving.protocol.commands import Invitation
from pydist.serving.protocol.unused import Untrained
from pydist.serving.worker.coverage import (
    Terms,
    agree_on_tensors,
    judging,
    prove_compressed,
    trace_workers,
    without,
)
from pydist.serving.worker.mirrors import Mirrors
from pydist.serving.worker.receiver import Calibrated, Receiver
from pydist.serving.worker.source import Source
from pydist.shell import communicator
from pydist.shell.channel import Collective, collective
from pydist.shell.connection import Connection
from pydist.shell.devices import device_identity, get_current_device
from pydist.shell.identity import host_identity
from pydist.weights.binding.binding import BoundTensors

_LEAST_STAGING_BYTES = 16 << 20


def _batches(model: ModelSpec, names: Sequence[str], most_bytes: int) -> Iterator[list[str]]:
    batch, total = list[str](), 0
    for name in names:
        size = math.prod(model.shapes[name]) * itemsize(model.dtype_of(name))
        if batch and total + size > most_bytes:
            yield batch
            batch, total = [], 0
        batch.append(name)
        total += size
    if batch:
        yield batch


def _whole_layout(
    model: ModelSpec, names: Sequence[str], workers: list[int], scheme: BlockFp8 | None
) -> Layout:
    """The layout in which every worker has those of the model's tensors, each of them whole."""
    part = ModelSpec.from_shapes(
        {name: model.shapes[name] for name in names},
        dtypes={name: model.dtype_of(name) for name in names},
    )
    layout = TorchLayout(model=part, dp=len(workers), ranks=workers)
    coded = sorted(set(names).intersection(scheme.only or ())) if scheme else []
    return (
        layout.quantized(scheme.model_copy(update={"only": coded})) if scheme and coded else layout
    )


def _free_bytes(device: torch.device, wanted: int) -> int:
    """Staging and NCCL cannot use what torch has cached, so that is given back if need be."""
    if (free := torch.cuda.mem_get_info(device)[0]) < wanted:
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0]
    return free


def _staging_that_fits(receiver: Receiver, wanted: int, nccl_bytes: int) -> int:
    free = _free_bytes(receiver.device, wanted + nccl_bytes)
    if (left := free - nccl_bytes) >= wanted:
        return wanted
    fact = (
        f"its GPU has {in_units(free)} free, and an update wants {in_units(wanted + nccl_bytes)}; "
        f"lower {receiver.memory_option}"
    )
    if left < _LEAST_STAGING_BYTES:
        raise PydistError(fact)
    warn(f"{fact}. It makes do with less staging, which is slower", RuntimeWarning)
    return left * 3 // 4


class _Meeting(NamedTuple):
    """What the trainer's ranks and the workers have told one another on connecting."""

    source: Layout
    skipped: list[str]
    configs: list[str]
    """The JSON of each config by which the trainer computes."""
    terms: Terms
    hosts: tuple[str, ...]
    devices: tuple[str, ...]
    """Both by rank."""
    workers: dict[int, str]
    """Each worker's type of device, by its rank."""


def _meet(
    channel: Collective, invitation: Invitation, source: Source | None, device: torch.device
) -> _Meeting:
    """Collective. `source` is None on a worker."""
    with channel.all_or_raise() as ballot:
        ballot.vote("place", (channel.rank, host_identity(), device_identity(device)))
        if source is None:
            ballot.vote("worker", (channel.rank, device.type))
        else:
            if channel.rank == 0:
                ballot.vote("source", source.layout.to_json())
                ballot.vote("skipped", source.skipped)
            if config := source.live_config():
                ballot.vote("config", config)
            untrained = source.untrained()
            ballot.vote("buffers", sorted(untrained.buffers))
            ballot.vote("frozen", sorted(untrained.frozen))
    with channel.all_or_raise():
        layout = Layout.from_json(ballot.tally("source", str)[0])

    _, hosts, devices = zip(*ballot.values("place", tuple[int, str, str]), strict=True)
    configs = ballot.values("config", str)
    if not configs and layout.model.config_json:
        configs = [layout.model.config_json]
    untrained = Untrained(
        buffers=set[str]().union(*ballot.values("buffers", list[str])),
        frozen=set[str]().union(*ballot.values("frozen", list[str])),
    )
    return _Meeting(
        source=layout,
        skipped=ballot.tally("skipped", list[str])[0],
        configs=configs,
        terms=Terms(untrained, invitation.allow_different),
        hosts=hosts,
        devices=devices,
        workers=dict(ballot.values("worker", tuple[int, str])),
    )


class EngineSync:
    """One connection between a trainer and some engines' workers, with its plans."""

    def __init__(
        self,
        connection: Connection,
        invitation: Invitation,
        source: Source | None,
        receiver: Receiver | None,
    ) -> None:
        """Collective. The trainer's ranks give `source`, and the workers `receiver`."""
        self._connection = connection
        self._source = source
        self._receiver = receiver
        self.has_begun = False
        """Whether the last run got as far as writing."""
        self._runs = 0
        self._wanted_bytes = 0
        """How much of a worker's GPU a run wants to be free."""

        device = receiver.device if receiver else get_current_device()
        with collective(connection, "connect_engines") as channel:
            meeting = _meet(channel, invitation, source, device)
            answers = self._inspect(channel, meeting)
            staging_bytes = self._prepare_gpu(channel, meeting, invitation.staging_bytes)
            model = agree_on_tensors(
                channel, receiver, meeting.source.model, meeting.skipped, meeting.terms
            )
            slow_causes = answers.values("slow cause", str)
            traced = scheme = None
            if answers.values("compresses", bool):
                prove_compressed(channel, receiver, model, meeting.terms)
            else:
                traced, scheme = trace_workers(
                    channel, receiver, model, meeting.terms, is_direct=not slow_causes
                )

        self._limits = [limit for each in answers.values("limits", list[Limit]) for limit in each]
        self._doubts = answers.values("doubt", str)
        self._has_gpus = set(meeting.workers.values()) != {"cpu"}
        if source and slow_causes:
            spite = ", in spite of delta" if invitation.delta else ""
            warn(f"{slow_causes[0]}, so every tensor is sent whole{spite}", RuntimeWarning)
        if source and self._doubts:
            warn(f"{self._doubts[0]}, so its first update is verified", RuntimeWarning)

        def runner(dst: Layout) -> Runner:
            is_all = dst.model.shapes == meeting.source.model.shapes
            only = None if is_all else list(dst.model.shapes)
            return Runner(
                ReshardPlan(meeting.source, [dst], meeting.hosts, only, meeting.devices),
                group=connection,
                staging_bytes=staging_bytes,
                timeout=timedelta(seconds=invitation.seconds),
                keep_mapped=invitation.keep_mapped and dst is traced,
                delta=invitation.delta and dst is traced,
            )

        self._direct = runner(traced) if traced else None
        self._mirrors = Mirrors() if invitation.delta and traced else None
        self._names = list(traced.shapes(connection.rank())) if traced and receiver else []
        self._whole: list[tuple[Layout, Runner]] = []
        rest = [name for name in model.shapes if not traced or name not in traced.model.shapes]
        for names in _batches(model, rest, invitation.staging_bytes):
            layout = _whole_layout(model, names, list(meeting.workers), scheme)
            self._whole.append((layout, runner(layout)))

        # NCCL may take minutes to start, or to fail, and no engine is to be paused meanwhile.
        if self._has_gpus and len(set(meeting.hosts)) > 1:
            for sync in self._runners():
                sync.start_nccl(source.device if source else device)

    def _runners(self) -> list[Runner]:
        direct = [self._direct] if self._direct else []
        return direct + [sync for _, sync in self._whole]

    def _inspect(self, channel: Collective, meeting: _Meeting) -> Ballot:
        """Collective. Each worker judges the trainer's model, and votes on how to be written."""
        receiver, allow_different = self._receiver, meeting.terms.allow_different
        with judging(channel) as answers:
            if receiver:
                model = without(meeting.source.model, meeting.skipped)
                if cause := receiver.inspect(model, meeting.configs, allow_different):
                    answers.vote("slow cause", cause)
                if receiver.compressed(model):
                    answers.vote("compresses", True)
                if receiver.doubt:
                    answers.vote("doubt", receiver.doubt)
                if isinstance(receiver, Calibrated) and CALIBRATION not in allow_different:
                    answers.vote("limits", receiver.limits())
        return answers

    def _prepare_gpu(self, channel: Collective, meeting: _Meeting, staging_bytes: int) -> int:
        """Collective. Returns how much staging this rank has room for."""
        receiver = self._receiver
        with channel.all_or_raise():
            if receiver and receiver.device.type == "cuda":
                has_engine(
                    receiver.device
                )  # It builds the kernels now, and not in the first pause.
                nccl_bytes = communicator.MOST_BYTES if len(set(meeting.hosts)) > 1 else 0
                staging_bytes = _staging_that_fits(receiver, staging_bytes, nccl_bytes)
                self._wanted_bytes = staging_bytes + nccl_bytes
        return staging_bytes

    def _require_scales_to_fit(self, tensors: BoundTensors | None) -> None:
        """Collective. Refuse weights that the workers' static scales were not calibrated for."""
        sets = watched(self._limits)
        with (
            collective(self._connection, "Engines.update") as channel,
            channel.all_or_raise() as ballot,
        ):
            if self._source and tensors:
                ballot.vote("magnitudes", self._source.magnitudes(tensors, sets))
        by_rank = ballot.values("magnitudes", list[float])
        largest = [max(parts) for parts in zip(*by_rank, strict=True)]
        require_fit(self._limits, dict(zip(sets, largest, strict=True)))

    @property
    def is_settled(self) -> bool:
        """Whether a run now sets little up, and frees its staging only once."""
        return self._runs > 0 and len(self._whole) < 2

    @contextmanager
    def _together(self) -> Iterator[None]:
        with collective(self._connection, "Engines.update") as channel, channel.all_or_raise():
            yield

    def _places(self) -> Mapping[str, Tensor] | None:
        places = self._receiver.places(self._names) if self._receiver else None
        return self._mirrors.in_place_of(places) if self._mirrors and places else places

    def _allocate(self, layout: Layout, tensors: dict[str, Tensor]) -> Mapping[str, Tensor]:
        if self._receiver:
            tensors |= allocate(layout, self._connection.rank(), device=self._receiver.device)
        return tensors

    def _begin(self) -> None:
        is_first, self.has_begun = not self.has_begun, True
        if not (self._receiver and is_first):
            return
        if not self._mirrors:
            self._receiver.begin()
        elif self._mirrors.begin(self._receiver.begin):
            self.invalidate()

    def prefetch(self, source: BoundTensors | None) -> Callable[[], None]:
        """With `delta`, the collective call that comes before `run`. Any thread may make it."""
        if not (direct := self._direct):
            return lambda: None
        return direct.prefetch(lambda: direct.bind(source, self._places()))

    def invalidate(self) -> None:
        """The weights are about to change or to go, and must not be read."""
        if self._direct:
            self._direct.invalidate()

    def run(
        self, source: BoundTensors | None, verify: bool, *, has_slept: bool = False
    ) -> ReshardReport:
        """Collective. Returns when every worker is ready to serve."""
        receiver, reports, self.has_begun = self._receiver, list[ReshardReport](), False
        verify |= bool(self._doubts) and not self._runs

        def run(sync: Runner, target: Callable[[], Mapping[str, Tensor] | None]) -> ReshardReport:
            return sync.run(
                lambda: sync.bind(source, target(), verify),
                verify,
                before_writing=self._begin,
                follows_first_half=True,
            )

        if self._limits:
            self._require_scales_to_fit(source)
        if receiver and self._wanted_bytes:
            _free_bytes(receiver.device, self._wanted_bytes)
        if self._direct:
            if has_slept:
                self._direct.force_verify()
            reports.append(run(self._direct, self._places))
            if self._has_gpus:  # An engine wants all of its GPU while it serves.
                self._direct.free_staging()
            if self._mirrors:
                with self._together():
                    self._mirrors.write()
        for layout, sync in self._whole:
            batch = partial(self._allocate, layout, tensors := dict[str, Tensor]())
            reports.append(run(sync, batch))
            sync.free_staging()
            with self._together():
                if receiver:
                    receiver.load(tensors)
        with self._together():
            if receiver and self._mirrors:
                self._mirrors.finish(partial(receiver.finish, self._names))
            elif receiver:
                receiver.finish(self._names)
        self._runs += 1
        return joined(reports)

    def close(self) -> None:
        for sync in self._runners():
            sync.close()
        self._connection.close()
