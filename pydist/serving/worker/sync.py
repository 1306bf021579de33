"""What the trainer's ranks and the engines' workers do together. Both sides run this same code.

On connecting, the workers judge the trainer's model and trace their loaders. In each update, most
tensors then go shard to shard, straight into the memory that tracing found: the *direct* route. The
rest go whole to every worker, a batch at a time, and through its loader.
"""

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
from pydist.core.job.messages import Ballot
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.spec import ModelSpec, sizes_bytes_of
from pydist.core.planning.plan import ReshardPlan
from pydist.core.planning.report import ReshardReport, join_reports
from pydist.reshard.runner import Runner
from pydist.serving.protocol.calibration import (
    CALIBRATION,
    ScaleLimit,
    require_fit,
    watched_weights,
)
from pydist.serving.protocol.commands import Invitation
from pydist.serving.protocol.steps import UnfitError
from pydist.serving.protocol.unused import Untrained
from pydist.serving.worker.adapter_receiver import TrainerAdapter, trace_slots
from pydist.serving.worker.audit import Audit, Finding
from pydist.serving.worker.coverage import (
    ProofOptions,
    agree_on_tensors,
    prove_compressed,
    trace_workers,
    without,
)
from pydist.serving.worker.mirrors import Mirrors
from pydist.serving.worker.receiver import Calibrated, Receiver
from pydist.serving.worker.room import free_bytes, spare_staging_bytes, staging_that_fits
from pydist.serving.worker.source import TrainerModel
from pydist.shell import communicator
from pydist.shell.collective import Collective, collective
from pydist.shell.connection import Connection
from pydist.shell.devices import device_identity, get_current_device
from pydist.shell.identity import host_identity
from pydist.weights.binding.binding import BoundTensors


def _bytes_of(model: ModelSpec, names: Sequence[str]) -> int:
    return sum(map(sizes_bytes_of(model).__getitem__, names))


def _in_batches(model: ModelSpec, names: Sequence[str], most_bytes: int) -> Iterator[list[str]]:
    """Divide tensors into batches of up to `most_bytes`. A larger tensor is a batch alone."""
    batch: list[str] = []
    total = 0
    for name in names:
        size = _bytes_of(model, [name])
        if batch and total + size > most_bytes:
            yield batch
            batch = []
            total = 0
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
    if scheme and coded:
        return layout.quantized(scheme.model_copy(update={"only": coded}))
    return layout


class _Meeting(NamedTuple):
    """What the trainer's ranks and the workers have told one another on connecting."""

    source: Layout
    """The trainer's layout."""
    skipped: list[str]
    adapter: TrainerAdapter | None
    """What the trainer's weights are, if they are a LoRA adapter's."""
    configs: list[str]
    """The JSON of each config by which the trainer computes."""
    proof_options: ProofOptions
    hosts: tuple[str, ...]
    devices: tuple[str, ...]
    """`hosts` and `devices` have an identity for each rank."""
    workers: dict[int, str]
    """Each worker's type of device, by its rank."""

    @property
    def spans_hosts(self) -> bool:
        return len(set(self.hosts)) > 1


def _meet(
    channel: Collective, invitation: Invitation, source: TrainerModel | None, device: torch.device
) -> _Meeting:
    """Collective. Tell all ranks the trainer's model, and where each rank is."""
    with channel.all_or_raise() as ballot:
        ballot.vote("place", (channel.rank, host_identity(), device_identity(device)))
        if source is None:
            ballot.vote("worker", (channel.rank, device.type))
        else:
            if channel.rank == 0:
                ballot.vote("source", source.layout.to_json())
                ballot.vote("skipped", source.skipped)
                if source.adapter:
                    ballot.vote("adapter", source.adapter)
            if config := source.live_config():
                ballot.vote("config", config)
            untrained = source.untrained()
            ballot.vote("buffers", sorted(untrained.buffers))
            ballot.vote("frozen", sorted(untrained.frozen))
    with channel.all_or_raise():
        layout = source.layout if source else Layout.from_json(ballot.tally("source", str)[0])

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
        adapter=next(iter(ballot.values("adapter", TrainerAdapter)), None),
        configs=configs,
        proof_options=ProofOptions(untrained, invitation.allow_different),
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
        source: TrainerModel | None,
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
            model, traced, scheme = self._trace(channel, meeting, answers, invitation)
            rest = [name for name in model.shapes if not traced or name not in traced.model.shapes]
            batches = list(_in_batches(model, rest, invitation.staging_bytes))
            batch_bytes = max((_bytes_of(model, names) for names in batches), default=0)
            staging_bytes = self._prepare_gpu(
                channel, meeting, invitation.staging_bytes, batch_bytes
            )

        self.trainer_model = meeting.source.model
        self.skipped = meeting.skipped
        """The tensors of `trainer_model` that no engine is to get."""
        self._limits: list[ScaleLimit] = []
        for limits in answers.values("limits", list[ScaleLimit]):
            self._limits += limits
        self._doubts = answers.values("doubt", str)
        self._has_gpus = set(meeting.workers.values()) != {"cpu"}
        self._staging_bytes = staging_bytes
        self._may_grow_staging = invitation.may_grow_staging and self._has_gpus
        self._device = source.device if source else device
        slow_causes = answers.values("slow cause", str)
        if source and slow_causes:
            spite = ", in spite of delta" if invitation.delta else ""
            warn(f"{slow_causes[0]}, so every tensor is sent whole{spite}", RuntimeWarning)
        if source and self._doubts:
            warn(f"{self._doubts[0]}, so its first update is verified", RuntimeWarning)

        def runner_into(destination: Layout, *, is_direct: bool) -> Runner:
            has_all_tensors = destination.model.shapes == meeting.source.model.shapes
            only = None if has_all_tensors else list(destination.model.shapes)
            return Runner(
                ReshardPlan(meeting.source, [destination], meeting.hosts, only, meeting.devices),
                group=connection,
                staging_bytes=staging_bytes,
                timeout=timedelta(seconds=invitation.seconds),
                keep_mapped=invitation.keep_mapped and is_direct,
                delta=invitation.delta and is_direct,
            )

        self._direct = runner_into(traced, is_direct=True) if traced else None
        self._mirrors = Mirrors() if invitation.delta and traced else None
        self._direct_names = list(traced.shapes(connection.rank())) if traced and receiver else []
        """This worker's weights that the direct route writes."""

        self._batches: list[tuple[Layout, Runner]] = []
        """The tensors that are sent whole."""
        for names in batches:
            layout = _whole_layout(model, names, list(meeting.workers), scheme)
            self._batches.append((layout, runner_into(layout, is_direct=False)))

        batch_runners = [runner for _, runner in self._batches]
        self._audit = Audit(receiver, self._direct, batch_runners, self._direct_names)

        # Planning may take a second, and NCCL minutes. No engine is to be paused meanwhile.
        with collective(connection, "connect_engines") as channel, channel.all_or_raise():
            for runner in self._runners():
                runner.plan_ahead(channel.rank)
            self._audit.plan_ahead()
        if self._has_gpus and meeting.spans_hosts:
            for runner in self._runners():
                runner.start_nccl(self._device)

    def _runners(self) -> list[Runner]:
        direct = [self._direct] if self._direct else []
        return direct + [runner for _, runner in self._batches]

    # Connecting

    def _inspect(self, channel: Collective, meeting: _Meeting) -> Ballot:
        """Collective. Each worker judges the trainer's model, and votes on how to be written."""
        receiver = self._receiver
        allow_different = meeting.proof_options.allow_different
        with channel.all_or_refuse(UnfitError) as answers:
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

    def _prepare_gpu(
        self, channel: Collective, meeting: _Meeting, staging_bytes: int, batch_bytes: int
    ) -> int:
        """Collective. Returns how much staging this rank has room for, beside whole tensors."""
        receiver = self._receiver
        with channel.all_or_raise():
            if receiver and receiver.device.type == "cuda":
                # This builds the kernels now, and not in the first pause.
                has_engine(receiver.device)
                other_bytes = batch_bytes + (
                    communicator.most_bytes() if meeting.spans_hosts else 0
                )
                staging_bytes = staging_that_fits(receiver, staging_bytes, other_bytes)
                self._wanted_bytes = staging_bytes + other_bytes
        return staging_bytes

    def _trace(
        self, channel: Collective, meeting: _Meeting, answers: Ballot, invitation: Invitation
    ) -> tuple[ModelSpec, Layout | None, BlockFp8 | None]:
        """Collective. Trace the workers' loaders, and prove that they match the trainer.

        Returns the tensors to send, the layout of those that take the direct route, and the
        workers' block FP8, if they have that.
        """
        receiver = self._receiver
        if meeting.adapter:
            model = meeting.source.model
            slots = trace_slots(channel, receiver, model, meeting.adapter, invitation)
            return slots.model, slots, None
        options = meeting.proof_options
        model = agree_on_tensors(channel, receiver, meeting.source.model, meeting.skipped, options)
        if answers.values("compresses", bool):
            prove_compressed(channel, receiver, model, options)
            return model, None, None
        is_direct = not answers.values("slow cause", str)
        traced, scheme = trace_workers(channel, receiver, model, options, is_direct=is_direct)
        return model, traced, scheme

    # Updating

    @property
    def is_settled(self) -> bool:
        """Whether a run now sets little up, and frees its staging only once."""
        return self._runs > 0 and len(self._batches) < 2

    @property
    def takes_nccl(self) -> bool:
        return any(runner.takes_nccl for runner in self._runners())

    @property
    def writes_in_place(self) -> bool:
        """Whether a worker's update is known to need no memory beyond its staging."""
        return self._runs > 0 and not self._batches and not self._audit.has_repacked

    def prefetch(self, tensors: BoundTensors | None) -> Callable[[], None]:
        """With `delta`, the collective call that takes in the patches before `run`.

        It writes no weight, and any thread may make it.
        """
        direct = self._direct
        if not direct:
            return lambda: None
        return direct.prefetch(lambda: direct.bind(tensors, self._direct_targets()))

    def run(
        self, tensors: BoundTensors | None, verify: bool, *, has_slept: bool = False
    ) -> ReshardReport:
        """Collective. Send the trainer's `tensors`, and return when every worker can serve them.

        `has_slept` says that this worker's weights may have been lost since the last run.
        """
        receiver = self._receiver
        self.has_begun = False
        is_first_in_doubt = bool(self._doubts) and self._runs == 0
        verify |= is_first_in_doubt

        if self._limits:
            self._require_scales_to_fit(tensors)
        if receiver and self._wanted_bytes:
            free_bytes(receiver.device, self._wanted_bytes)

        reports = []
        if self._direct:
            if has_slept:
                self._direct.force_verify()
            if self._may_grow_staging:
                self._direct.resize_staging(self._staging_for_update(has_slept=has_slept))
            reports.append(self._send_direct(self._direct, tensors, verify))
        for layout, runner in self._batches:
            reports.append(self._send_batch(layout, runner, tensors, verify))

        with self._all_or_raise():
            if receiver:
                finish = partial(receiver.finish, self._direct_names)
                if self._mirrors:
                    finish = partial(self._mirrors.finish, finish)
                self._audit.finish(finish)
        self._runs += 1
        return join_reports(reports)

    def compare(self, tensors: BoundTensors | None) -> list[Finding]:
        """Collective. Why any worker cannot be said to hold `tensors`. Nothing is written."""
        with collective(self._connection, "Engines.verify") as channel:
            return self._audit.compare(channel, tensors)

    def _staging_for_update(self, *, has_slept: bool) -> int:
        """Collective. After a sleep, an engine's KV cache most often still leaves its GPU empty."""
        with self._all_or_raise() as ballot:
            is_serving = self._receiver is not None and not has_slept
            ballot.vote("spare", 0 if is_serving else spare_staging_bytes(self._device))
        return max(self._staging_bytes, min(ballot.values("spare", int)))

    def _require_scales_to_fit(self, tensors: BoundTensors | None) -> None:
        """Collective. Refuse weights that the workers' static scales were not calibrated for."""
        watched = watched_weights(self._limits)
        with self._all_or_raise() as ballot:
            if self._source and tensors:
                ballot.vote("magnitudes", self._source.magnitudes(tensors, watched))
        by_rank = ballot.values("magnitudes", list[float])
        largest = [max(magnitudes) for magnitudes in zip(*by_rank, strict=True)]
        require_fit(self._limits, dict(zip(watched, largest, strict=True)))

    def _send_direct(
        self, runner: Runner, tensors: BoundTensors | None, verify: bool
    ) -> ReshardReport:
        """Collective. Send tensors shard to shard, into the workers' weights."""
        report = self._reshard(runner, tensors, self._direct_targets, verify)
        # An engine wants all of its GPU while it serves.
        if self._has_gpus:
            runner.free_staging()
        if self._mirrors:
            with self._all_or_raise():
                self._mirrors.write_back()
        return report

    def _send_batch(
        self, layout: Layout, runner: Runner, tensors: BoundTensors | None, verify: bool
    ) -> ReshardReport:
        """Collective. Send some tensors whole, and pass them to each worker's loader."""
        receiver = self._receiver
        batch: dict[str, Tensor] = {}

        def allocate_batch() -> Mapping[str, Tensor]:
            if receiver:
                batch.update(allocate(layout, self._connection.rank(), device=receiver.device))
            return batch

        report = self._reshard(runner, tensors, allocate_batch, verify)
        runner.free_staging()
        with self._all_or_raise():
            if receiver:
                self._audit.note_batch(runner, batch)
                receiver.load(batch)
        return report

    def _reshard(
        self,
        runner: Runner,
        tensors: BoundTensors | None,
        get_targets: Callable[[], Mapping[str, Tensor] | None],
        verify: bool,
    ) -> ReshardReport:
        """Collective. `get_targets` is called inside the run, so that all ranks get its error."""
        return runner.run(
            lambda: runner.bind(tensors, get_targets(), verify),
            verify,
            before_writing=self._begin_writing,
            follows_first_half=True,
        )

    def _direct_targets(self) -> Mapping[str, Tensor] | None:
        """The memory into which the direct route writes on this worker."""
        if not self._receiver:
            return None
        views = self._receiver.weight_views(self._direct_names)
        self._audit.note_views(views)
        return self._mirrors.in_place_of(views) if self._mirrors and views else views

    def _begin_writing(self) -> None:
        """Each runner calls this before its first write. The first call prepares the worker."""
        if self.has_begun:
            return
        self.has_begun = True
        if not self._receiver:
            return
        self._audit.begin()
        if not self._mirrors:
            self._receiver.begin()
            return
        has_disturbed_weights = self._mirrors.begin(self._receiver.begin)
        if has_disturbed_weights:
            self.invalidate()

    @contextmanager
    def _all_or_raise(self) -> Iterator[Ballot]:
        with (
            collective(self._connection, "Engines.update") as channel,
            channel.all_or_raise() as ballot,
        ):
            yield ballot

    def invalidate(self) -> None:
        """Note that the worker's weights are about to change or to go, and must not be read."""
        if self._direct:
            self._direct.invalidate()

    def close_runners(self) -> None:
        """Free what this sync holds, and leave its connection open."""
        for runner in self._runners():
            runner.close()

    def close(self) -> None:
        self.close_runners()
        self._connection.close()
