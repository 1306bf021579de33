"""What the trainer's ranks and the engines' workers do together. Both sides run this same code.

Most tensors go shard to shard, into the places that tracing found. The rest go whole to every
worker, a batch at a time, and through its loader.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch
from torch import Tensor

from pydist.core.dtypes import itemsize
from pydist.core.errors import PydistError
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.plan import ReshardPlan
from pydist.core.planning.report import ReshardReport, joined
from pydist.core.planning.summary import in_units
from pydist.core.serving.orders import Invitation
from pydist.engines.coverage import prove_compressed, trace_workers
from pydist.engines.mirrors import Mirrors
from pydist.engines.receiver import Receiver
from pydist.shell.group import communicator
from pydist.shell.group.channel import collective
from pydist.shell.group.connection import Connection
from pydist.shell.group.devices import device_identity, get_current_device
from pydist.shell.group.identity import host_identity
from pydist.shell.sync.runner import Runner
from pydist.tensors.buffers.params import allocate
from pydist.tensors.copying.table import has_engine
from pydist.tensors.warning import warn
from pydist.tensors.weights.binding import Bound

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


class EngineSync:
    def __init__(
        self,
        connection: Connection,
        invitation: Invitation,
        source: Layout | None,
        receiver: Receiver | None,
    ) -> None:
        """Collective. The trainer's ranks give `source`, and the workers `receiver`."""
        self._connection, self._receiver = connection, receiver
        self.has_begun = False
        """Whether the last run got as far as writing."""
        self._runs, staging_bytes, self._wanted_bytes = 0, invitation.staging_bytes, 0
        device = receiver.device if receiver else get_current_device()
        with collective(connection, "connect_engines") as channel:
            with channel.together() as ballot:
                if source is not None and channel.rank == 0:
                    ballot.vote("source", source.to_json())
                ballot.vote("place", (channel.rank, host_identity(), device_identity(device)))
                if receiver:
                    ballot.vote("worker", (channel.rank, device.type))
            _, hosts, devices = zip(*ballot.values("place", tuple[int, str, str]), strict=True)
            workers = dict(ballot.values("worker", tuple[int, str]))
            with channel.together() as answers:
                source = Layout.from_json(ballot.tally("source", str)[0])
                if receiver and (reason := receiver.inspect(source.model)):
                    answers.vote("reason", reason)
                if receiver and receiver.compressed(source.model):
                    answers.vote("compresses", True)
                if receiver and receiver.doubt:
                    answers.vote("doubt", receiver.doubt)
                if receiver and device.type == "cuda":
                    has_engine(device)  # It builds the kernels now, and not in the first pause.
                    nccl_bytes = communicator.MOST_BYTES * (len(set(hosts)) > 1)
                    staging_bytes = _staging_that_fits(receiver, staging_bytes, nccl_bytes)
                    self._wanted_bytes = staging_bytes + nccl_bytes
            reasons, model = answers.values("reason", str), source.model
            if reasons and not receiver:
                spite = ", in spite of delta" * invitation.delta
                warn(f"{reasons[0]}, so every tensor is sent whole{spite}", RuntimeWarning)
            self._doubts = answers.values("doubt", str)
            if self._doubts and not receiver:
                warn(f"{self._doubts[0]}, so its first update is verified", RuntimeWarning)
            traced = scheme = None
            if answers.values("compresses", bool):
                prove_compressed(channel, receiver, model)
            else:
                traced, scheme = trace_workers(channel, receiver, model, is_direct=not reasons)
        self._has_gpus = set(workers.values()) != {"cpu"}

        def runner(dst: Layout) -> Runner:
            only = None if dst.model.shapes == model.shapes else list(dst.model.shapes)
            return Runner(
                ReshardPlan(source, [dst], hosts, only, devices),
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
            part = ModelSpec.from_shapes(
                {name: model.shapes[name] for name in names},
                dtypes={name: model.dtype_of(name) for name in names},
            )
            layout: Layout = TorchLayout(model=part, dp=len(workers), ranks=list(workers))
            if scheme and (coded := sorted({*names} & {*(scheme.only or ())})):
                layout = layout.quantized(scheme.model_copy(update={"only": coded}))
            self._whole.append((layout, runner(layout)))

    @property
    def is_settled(self) -> bool:
        """Whether a run now sets little up, and frees its staging only once."""
        return self._runs > 0 and len(self._whole) < 2

    @contextmanager
    def _together(self) -> Iterator[None]:
        with collective(self._connection, "Engines.update") as channel, channel.together():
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
            self.spoil()

    def first_half(self, source: Bound | None) -> Callable[[], None]:
        """With `delta`, the collective call that comes before `run`. Any thread may make it."""
        if not (direct := self._direct):
            return lambda: None
        return direct.first_half(lambda: direct.bind(source, self._places()))

    def spoil(self) -> None:
        """The weights are about to change or to go, and must not be read."""
        if self._direct:
            self._direct.spoil()

    def run(self, source: Bound | None, verify: bool, *, has_slept: bool = False) -> ReshardReport:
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

        if receiver and self._wanted_bytes:
            _free_bytes(receiver.device, self._wanted_bytes)
        if self._direct:
            if has_slept:
                self._direct.distrust()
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
        for sync in filter(None, [self._direct, *(sync for _, sync in self._whole)]):
            sync.close()
        self._connection.close()
