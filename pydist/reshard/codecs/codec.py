"""The `Codec` interface, with the types that its calls take and give."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from pydist.copy.checksums import checksums
from pydist.copy.copier import Copier
from pydist.copy.memory import CPU, Joined, Memory
from pydist.copy.paging import Pager
from pydist.copy.scratch import Scratch
from pydist.copy.table import has_engine
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Ints, SeriesMembers, Views
from pydist.core.planning.planner import Planner
from pydist.core.planning.rank_work import Flow, RankWork
from pydist.core.planning.report import ReshardReport
from pydist.core.planning.routing import Route
from pydist.core.planning.transforms import CAST, Transform
from pydist.shell.collective import Collective
from pydist.weights.binding.binding import BoundTensors
from pydist.weights.binding.lease import first_change


class CodecRequest(NamedTuple):
    """What a run has been asked to do. The options are the user's, and have yet to be checked."""

    plan: Planner
    work_for: Callable[[Transform], RankWork]
    """Gives this rank's work. That depends on the transform, since not every one can be relayed."""
    verify: bool = False
    blend: float | None = None
    allow_rounding: bool = False
    delta: bool = False


class Courier(Protocol):
    """Takes a codec's messages in host memory to its peers, by the transports of their links."""

    def route_to(self, peer: int) -> Route:
        """The route that the messages to and from a peer take."""

    def post(
        self,
        call: Collective,
        sends: Sequence[tuple[int, Tensor]],
        receives: Sequence[tuple[int, Tensor]],
    ) -> Callable[[], None]:
        """Start messages, each a peer and contiguous bytes. Returns a call that waits for them."""


class Codec:
    """What happens to values on their way. This base class casts them to the destination's dtype.

    For each run, a `Runner` makes these calls in this order:

    1. `serves`, on each rank alone. The first codec that says yes gets the other calls.
    2. `transform`, on each rank alone.
    3. `check`, on each rank alone, once its tensors have been found.

    An error in those reaches every rank before any writes. All ranks must choose the same codec.

    4. `reset`, on each rank alone, in the thread of the destination's owner.
    5. `stage`, on all ranks together. It may run long before the rest, and in another thread.
    6. If `is_staged`: `write_staged`, on all ranks together.
    7. Otherwise, or if that gave up, the run is dense. Each rank calls `encoder` unless it still
       has one that fits, all ranks `prepare` theirs together, and the rounds copy through it.
    8. `finish`, on each rank alone, if the run has succeeded.

    `derive` is called when a run's source is first read, and `invalidate` at any time.
    """

    def serves(self, request: CodecRequest) -> bool:
        """Whether this is the codec that a run asks for."""
        return True

    def transform(self, request: CodecRequest) -> Transform:
        """The arithmetic where values land. Raises if the options do not go together."""
        return CAST

    def check(self, request: CodecRequest, run: "RunTensors") -> None:
        """Raise or warn if the codec cannot do right by these tensors."""

    def derive(self, run: "RunTensors") -> Tensor | None:
        """Allocate the float32 tensor that the plan adds to the source. An encoder fills it."""
        return None

    def scratch_bytes(self, budget_bytes: int) -> int:
        """The size of the scratch to give an encoder, so that all it uses stays within a budget."""
        return budget_bytes

    def encoder(self, run: "RunTensors", scratch: Scratch) -> "Encoder":
        """Compile the codec for the tensors of a run, and of any other with the same signature."""
        return Encoder(run, scratch)

    def reset(self) -> None:
        """Forget what was staged or invalidated, before a new run is staged."""

    def stage(self, call: Collective, run: "RunTensors", courier: Courier) -> None:
        """Collective. Do ahead whatever can replace a dense run. It must write no weight."""

    @property
    def is_staged(self) -> bool:
        """Whether `stage` has left something for `write_staged`. It is the same on all ranks."""
        return False

    def invalidate(self) -> None:
        """The destination is about to change or to go. Once this returns, it must not be read."""

    def write_staged(self, call: Collective, run: "RunTensors") -> "StagedWrite | None":
        """Collective. Write what is staged, or return None on all ranks to have a dense run."""
        return None

    def finish(self, run: "RunTensors", dense: ReshardReport, *, was_staged: bool) -> ReshardReport:
        """Note that the run has succeeded, and return its report.

        `dense` is the report of a dense run, and `was_staged` says that none took place.
        """
        return dense


class StagedWrite(NamedTuple):
    """What a staged run was written from. With these its two ends can be compared."""

    run: "RunTensors"
    encoder: "Encoder"


@dataclass(frozen=True, eq=False)
class RunTensors:
    """One rank's tensors for one run. `dataclasses.replace` gives a copy with nothing derived."""

    work: RankWork
    src: BoundTensors
    dst: BoundTensors
    codec: Codec
    transform: Transform
    """The arithmetic that the copy engine does where values land."""
    pager: Pager | None = None
    """Given if the source must be fetched as it is read. An encoder's `prepare` then does so."""

    @property
    def accelerators(self) -> list[torch.device]:
        """The devices other than the CPU that hold any of the tensors, the source's first."""
        devices = self.src.memory.device_numbers[0] + self.dst.memory.device_numbers[0]
        return [device for device in dict.fromkeys(devices) if device.type != "cpu"]

    def change(self) -> str | None:
        """What the caller of a started run can be seen to have done to its tensors, if anything."""
        return first_change([self.src.lease, self.dst.lease])

    @property
    def signature(self) -> object:
        """Equal for runs that can use the same compiled copies."""
        kinds = type(self.codec), type(self.transform)
        return self.src.memory.signature, self.dst.memory.signature, kinds

    @cached_property
    def derived(self) -> Tensor | None:
        """One more source tensor, which the codec derives from the others for this run."""
        return self.codec.derive(self)

    @cached_property
    def source(self) -> Memory:
        """All that is read: the source, any derived tensor, and the destination if it relays."""
        parts = [(self.src.memory, len(self.work.src.used))]
        if self.derived is not None:
            parts.append((Memory([self.derived]), 1))
        if self.work.relays:
            parts.append((self.dst.memory, len(self.work.dst.used)))
        return _join_memories(parts, self.work.flows.members[0], self.derived)

    @cached_property
    def target(self) -> Memory:
        """All that is written."""
        parts = [(self.dst.memory, len(self.work.dst.used))]
        return _join_memories(parts, self.work.flows.members[1])

    def begin_writing(self) -> None:
        """Mark the destination as changed for autograd, and write zeros to its padding."""
        torch.autograd.graph.increment_version(self.dst.versioned)
        padding, _ = self.dst.memory.locate(self.work.padding, self.work.padding)
        # A row has the tensor, the offset, then the shape, and then as many strides.
        for tensor, offset, *geometry in padding.as_bytes().tolist():
            ndim = len(geometry) // 2
            span = self.dst.memory.bytes(tensor)[offset:]
            span.as_strided(geometry[:ndim], geometry[ndim:]).zero_()

    def end_writing(self) -> None:
        """Fill each tensor that the layout ties to a written one, but that has its own memory."""
        for twin, written in self.dst.twins:
            self.dst.memory.tensors[twin].copy_(self.dst.memory.tensors[written])


def device_for_derived(memory: Memory) -> torch.device:
    """The first of some tensors' accelerators on which pydist's kernels run, or else the CPU."""
    for device in memory.device_numbers[0]:
        if device != CPU and has_engine(device):
            return device
    return CPU


def _join_memories(
    parts: list[tuple[Memory, int]], members: SeriesMembers, derived: Tensor | None = None
) -> Memory:
    """One `Memory` with the first so many tensors of each part, followed by the series' members."""
    if len(parts) == 1 and not len(members):
        memory, _ = parts[0]
        return memory
    tensors: tuple[Tensor, ...] = ()
    storages: list[UntypedStorage | None] = []
    for memory, count in parts:
        tensors += memory.tensors[:count]
        storages += memory.storages[:count] or [None] * count
    spans = Joined([(memory.spans, count) for memory, count in parts], members)
    return Memory(tensors, spans=spans, own=derived, storages=storages)


class HostExchange(NamedTuple):
    """Tensors on the host to swap, by peer. One exchange may tell the sizes of the next."""

    sends: Mapping[int, Tensor]
    receives: Mapping[int, Tensor]


class CompiledCopy(Protocol):
    """A copy that has been compiled once, and runs on any memories of the same signatures."""

    def run(self, src: Memory, dst: Memory, transform: Transform = ...) -> None: ...


class Encoder:
    """Turns a rank's source values into those that travel.

    It serves every run with the signature that it was made for. This base class changes each value
    by itself, as casts and blends do.
    """

    exchanges = 0
    """How many times `prepare` yields. It is the same on all ranks."""

    def __init__(self, run: RunTensors, scratch: Scratch) -> None:
        self.scratch = scratch

    def prepare(self, run: RunTensors) -> Iterator[HostExchange]:
        """Do whatever comes before a run's first write, and yield what must be swapped with peers.

        Until its last exchange, it may refuse the run by raising.
        """
        return iter(())

    def reader(
        self, views: Sequence[Views], memories: tuple[Memory, Memory], transform: Transform
    ) -> CompiledCopy:
        """Compile a copy out of a source, into a staging buffer, a page or the destination.

        `views` has what is read, what is written, and any places among FP8's blocks.
        """
        return Copier((views[0], views[1]), memories, self.scratch, transform)

    def checksums(self, flow: Flow, memory: Memory) -> Ints:
        """The checksum of each transfer's values, in the form in which they travel."""
        # A box that goes to several replicas is read once.
        boxes = np.column_stack([flow.views.rows, flow.origin, flow.wire])
        _, firsts, inverse = np.unique(boxes, axis=0, return_index=True, return_inverse=True)
        distinct = flow[firsts]
        sums = checksums(distinct.views, memory, distinct.origin, distinct.wire, self.scratch)
        return sums[inverse.reshape(-1)]


def prepare_with_peers(call: Collective, encoder: Encoder, run: RunTensors) -> int:
    """Collective. Carry out an encoder's `prepare`. Returns the bytes that this rank has sent."""
    preparation = encoder.prepare(run)
    sent_bytes = 0
    for _ in range(encoder.exchanges):
        with call.all_or_raise():
            sends, receives = next(preparation)
        with call.abort_on_error():
            call.swap(sends.items(), receives.items())
        sent_bytes += sum(tensor.nbytes for tensor in sends.values())
    with call.abort_on_error():
        next(preparation, None)
    return sent_bytes


def prepare_in_process(preparations: Mapping[int, Iterator[HostExchange]]) -> None:
    """Carry out the `prepare` of each of some ranks that all live in this process."""
    while True:
        exchanges = {}
        for rank, preparation in preparations.items():
            try:
                exchanges[rank] = next(preparation)
            except StopIteration:
                continue
            except PydistError as error:
                message = f"on rank {rank}, {error}" if len(preparations) > 1 else error
                raise PydistError(message) from None
        if not exchanges:
            return
        for rank, exchange in exchanges.items():
            for peer, tensor in exchange.receives.items():
                if peer in exchanges:
                    tensor.copy_(exchanges[peer].sends[rank])
