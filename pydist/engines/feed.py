"""What the trainer's ranks and the engines' workers do together. Both sides run this same code.

Most tensors go shard to shard, into the places that tracing found. The rest go whole to every
worker, a batch at a time, and through its loader.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pydist.core.dtypes import itemsize
from pydist.core.errors import PydistError, RankError, some
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.kinds.traced import Holding, traced_layout, with_codes
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.quantized import quantized_like
from pydist.core.models.spec import ModelSpec, catalog_of, model_without
from pydist.core.planning.plan import ReshardPlan
from pydist.core.planning.report import ReshardReport, joined
from pydist.engines.door import Invitation
from pydist.shell.group.channel import Channel, collective
from pydist.shell.group.connection import Connection
from pydist.shell.group.devices import device_identity, get_current_device
from pydist.shell.group.groups import session_of
from pydist.shell.group.identity import host_identity
from pydist.shell.sync.resharder import Resharder, run_after
from pydist.tensors.buffers.params import allocate
from pydist.tensors.warning import warn
from pydist.tensors.weights.binding import Bound
from pydist.tensors.weights.tracing import needing_values


class Absent(RankError):
    """Some rank had left the connection before the update began."""


class State(NamedTuple):
    is_torn: bool
    """Whether an update has begun to write, and none has succeeded since."""
    is_open: bool
    """Whether the engine has been told to start an update, and not to finish it."""


class Receiver(Protocol):
    """A worker's model."""

    def inspect(self, model: ModelSpec) -> str | None:
        """Refuse what cannot be right. Returns why only its loader may write it, if that is so."""

    def scheme(self) -> BlockFp8 | None: ...

    def state(self) -> State: ...

    def trace(self, model: ModelSpec, kept: ModelSpec) -> Holding: ...

    def check(self, holding: Holding, *, is_whole: bool) -> None:
        """Refuse a last trace that leaves weights out. Unless `is_whole`, its loader gets more."""

    def places(self, names: Sequence[str]) -> Mapping[str, Tensor]:
        """Those weights' memory, as the loader sees it. Asking changes nothing."""

    def device(self) -> str: ...

    def begin(self) -> None:
        """Called just before the first write."""

    def load(self, tensors: Mapping[str, Tensor]) -> None: ...

    def finish(self, written: Sequence[str]) -> None: ...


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


def _trace(channel: Channel, receiver: Receiver | None, model: ModelSpec) -> Layout:
    """The workers' layout, of those of the model's tensors that every loader only moves.

    The first trace of an engine in block FP8 shows which weights it holds so.
    """
    skipped, holding = set[str](), None
    while True:
        kept = model_without(model, [name for name in model.shapes if name in skipped])
        with channel.together() as ballot:
            try:
                if receiver:
                    ballot.vote("holding", holding := receiver.trace(model, kept))
                    ballot.vote("scheme", [scheme] if (scheme := receiver.scheme()) else [])
            except PydistError as error:
                if skipped.issuperset(names := needing_values(error)):
                    raise
                ballot.vote("skip", names)
        if more := ballot.values("skip", set[str]):
            skipped.update(*more)
            continue
        holdings, schemes = (
            ballot.values("holding", Holding),
            ballot.values("scheme", list[BlockFp8]),
        )
        if len(schemes) > 1:
            raise PydistError("the workers are not all quantised alike")
        if not schemes[0] or (coded := with_codes(kept, holdings, schemes[0][0])) is kept:
            break
        model = quantized_like(model, coded)
    with channel.together():
        if receiver and holding:
            receiver.check(holding, is_whole=not skipped)
    seats = channel.gather([holdings.index(holding)] if holding else [], list[int])
    tensors = np.concatenate([each.pieces.rows[:, :1].ravel() for each in holdings])
    loaded = set(tensors[tensors != PADDING].tolist())
    unused = [name for name in kept.shapes if catalog_of(kept).ids[name] not in loaded]
    if not loaded:
        raise PydistError(f"it loads none of the trainer's tensors, such as {some(unused, 3)}")
    used = kept.shapes.keys() - unused
    if biases := [n for n in unused if n.endswith(".bias") and f"{n[:-4]}weight" in used]:
        raise PydistError(f"its layers have no place for the trainer's {some(biases)}")
    if unused and not receiver:
        warn(f"the engine does not load {some(unused)}")
    return traced_layout(kept, holdings, {r: seat[0] for r, seat in enumerate(seats) if seat})


class Feed:
    def __init__(
        self,
        connection: Connection,
        invitation: Invitation,
        source: Layout | None,
        receiver: Receiver | None,
    ) -> None:
        """Collective. The trainer's ranks give `source`, and the workers `receiver`."""
        self._connection, self._receiver = connection, receiver
        with collective(connection, "connect_engines") as channel:
            with channel.together() as ballot:
                if source is not None and channel.rank == 0:
                    ballot.vote("source", source.to_json())
            with channel.together() as answers:
                source = Layout.from_json(ballot.tally("source", str)[0])
                reason = receiver.inspect(source.model) if receiver else None
                answers.vote("reason", reason)
                device = torch.device(receiver.device()) if receiver else get_current_device()
                answers.vote("host", (channel.rank, host_identity(), device_identity(device)))
                if receiver:
                    answers.vote("state", (channel.rank, receiver.state()))
            self.states = dict(answers.values("state", tuple[int, State]))
            """By rank, as they were on connecting."""
            reason = next(filter(None, answers.values("reason", str | None)), None)  # type: ignore[arg-type]
            if reason and not receiver:
                warn(f"{reason}, so every tensor is sent whole", RuntimeWarning)
            traced = None if reason else _trace(channel, receiver, source.model)
        _, hosts, devices = zip(*answers.values("host", tuple[int, str, str]), strict=True)
        model, workers = source.model, list(self.states)

        def resharder(dst: Layout) -> Resharder:
            only = None if dst.model.shapes == model.shapes else list(dst.model.shapes)
            return Resharder(
                ReshardPlan(source, [dst], hosts, only, devices),
                group=connection,
                staging_bytes=invitation.staging_bytes,
                timeout=invitation.timeout,
            )

        self._direct = resharder(traced) if traced else None
        self._names = list(traced.shapes(connection.rank())) if traced and receiver else []
        self._whole: list[tuple[Layout, Resharder]] = []
        rest = [name for name in model.shapes if not traced or name not in traced.model.shapes]
        for names in _batches(model, rest, invitation.staging_bytes):
            part = ModelSpec.from_shapes(
                {name: model.shapes[name] for name in names},
                dtypes={name: model.dtype_of(name) for name in names},
            )
            layout = TorchLayout(model=part, dp=len(workers), ranks=workers)
            self._whole.append((layout, resharder(layout)))

    @contextmanager
    def _together(self) -> Iterator[None]:
        with collective(self._connection, "Engines.update") as channel, channel.together():
            yield

    def _places(self) -> Mapping[str, Tensor] | None:
        return self._receiver.places(self._names) if self._receiver else None

    def _room(self, layout: Layout, tensors: dict[str, Tensor]) -> Mapping[str, Tensor]:
        if self._receiver:
            tensors |= allocate(layout, self._connection.rank(), device=self._receiver.device())
        return tensors

    def run(self, source: Bound | None, verify: bool) -> ReshardReport:
        """Collective. Returns when every worker is ready to serve."""
        receiver, reports, has_begun = self._receiver, list[ReshardReport](), False

        def begin() -> None:
            nonlocal has_begun
            is_first, has_begun = not has_begun, True
            if receiver and is_first:
                receiver.begin()

        try:
            if self._direct:
                reports.append(run_after(begin, self._direct, source, self._places, verify))
            for layout, sync in self._whole:
                room = partial(self._room, layout, tensors := dict[str, Tensor]())
                reports.append(run_after(begin, sync, source, room, verify))
                sync.release()
                with self._together():
                    if receiver:
                        receiver.load(tensors)
        except RankError as error:
            if not has_begun and session_of(self._connection).gloo is None:
                raise Absent(str(error), ranks=error.ranks) from error
            raise
        with self._together():
            if receiver:
                receiver.finish(self._names)
        return joined(reports)

    def release(self) -> None:
        if self._direct:
            self._direct.release()

    def close(self) -> None:
        for sync in filter(None, [self._direct, *(sync for _, sync in self._whole)]):
            sync.close()
