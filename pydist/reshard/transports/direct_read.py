"""Direct reads: a receiver maps the sender's live tensors, and copies out of them in one pass.

Reports and warnings call this route "direct pull". It needs no staging buffer and no rounds.

Each sender describes its tensors to each receiver on its host in a `MemoryHandle`. The receiver
maps the allocations that the handle names, checks a few test bytes, and compiles one copy out of
all its senders. Each direction of a link is decided by itself, and one that cannot be read
directly is left to the other transports. So is one whose many small allocations would take longer
to map than to stage.

A mapping keeps memory alive after its owner has freed it, and goes on giving the old values. So
every run begins with each sender looking at its allocations again, and ends with no mapping left,
unless the caller has asked to keep them.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pydist.copy.memory import CPU, Joined, Memory, Spans, Strided, spans_of
from pydist.copy.table import CopyTable, has_engine
from pydist.core.dtypes import CODES
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Ints, SeriesMembers, Views, buffers_spanned, indices_by_key
from pydist.core.planning.rank_work import Flow
from pydist.core.planning.routing import PULL, share_gpu_memory
from pydist.core.planning.scaling import UNSCALED
from pydist.core.planning.streams import without_peers
from pydist.reshard.codecs.codec import CompiledCopy, Encoder, RunTensors, device_for_derived
from pydist.reshard.transports.regions import Region, RegionKind, map_region, region_of
from pydist.reshard.transports.topology import Topology
from pydist.reshard.transports.transport import PROBE_BYTES, DirectTransport, check_probe
from pydist.shell.collective import Collective

_DERIVED = -1
"""In a handle's members, the buffer number of the tensor that the sender's codec has derived."""
_DERIVED_ITEM_BYTES = 4
_MEMBER_COLUMNS = 4
_BYTES_PER_MAPPING = 32 << 20
"""On an H100, to open and close a mapping of GPU memory takes as long as to stage this much."""
_FREE_MAPPINGS = 4
"""An allowance, not measured, for the time that it takes to set a link's staging up."""


class MemoryHandle(NamedTuple):
    """Plain data with which one receiver finds all that it reads from one sender.

    The buffers are those of the sender's tensors that this link uses, numbered from 0.
    """

    regions: list[Region]
    """The allocations in which the buffers lie."""
    spans: list[tuple[int, int, int]]
    """For each buffer, the number of its region, its offset there and its size, in bytes."""
    strided: dict[int, Strided]
    """The geometry of each buffer that is not contiguous."""
    views: list[list[int]]
    """The rows of the link's `Views`. They number the buffers first, and then the members."""
    places: list[list[int]]
    """The rows that place each view among FP8's blocks. Empty unless the plan quantises."""
    members: list[list[int]]
    """The rows of the `SeriesMembers` of the link's series."""
    own_numel: int
    """The size of the sender's derived tensor, which is not mapped but sent for each run."""
    probe: list[int]
    """The first bytes of the first buffer, with which the receiver tests its mapping."""


class _PeerAccess(NamedTuple):
    """What a receiver can map, beyond shared host memory."""

    is_same_process: bool
    has_cuda_ipc: bool


_Whereabouts: TypeAlias = tuple[Region, int] | str | None
"""A buffer's region and its offset there. For a buffer that cannot be mapped, the reason, or None
if the user had no cause to expect otherwise."""


def _region_kind(tensor: Tensor, device: torch.device, access: _PeerAccess) -> RegionKind | None:
    """The way in which a receiver could map a tensor, if there is one."""
    if access.is_same_process:
        return "local"
    if device == CPU:
        return "file" if tensor.is_shared() else None
    return "cuda" if access.has_cuda_ipc else None


def _locate(memory: Memory, buffers: Iterable[int], access: _PeerAccess) -> dict[int, _Whereabouts]:
    """Find the region that holds each of the buffers."""
    whereabouts: dict[int, _Whereabouts] = {}
    region: Region | None = None
    base = 0
    device = CPU
    # Many tensors lie in one region. In the order of addresses, each region is asked about once.
    for buffer in sorted(buffers, key=memory.addresses.__getitem__):
        address = memory.addresses[buffer]
        end = address + memory.sizes_bytes[buffer]
        if region is None or end > base + region.nbytes or device != memory.devices[buffer]:
            region = None
            device = memory.devices[buffer]
            kind = _region_kind(memory.tensors[buffer], device, access)
            if kind is None:
                whereabouts[buffer] = None
                continue
            try:
                region, base = region_of(memory.tensors[buffer], kind)
            except OSError as error:
                whereabouts[buffer] = str(error)
                continue
        whereabouts[buffer] = (region, address - base)
    return whereabouts


def _one_buffer_per_region(whereabouts: dict[int, _Whereabouts]) -> dict[int, _Whereabouts]:
    buffer_of_region = {
        found[0]: buffer for buffer, found in whereabouts.items() if isinstance(found, tuple)
    }
    return {buffer: whereabouts[buffer] for buffer in buffer_of_region.values()}


class _LinkViews(NamedTuple):
    """One link's transfers, numbered by only the buffers and members that they use."""

    buffers: list[int]
    """The source's number for each of those buffers."""
    views: Views
    members: SeriesMembers


def _link_views(flow: Flow, run: RunTensors) -> _LinkViews:
    """Renumber one link's transfers, so that its handle names no tensor that it does not need."""
    source = run.source
    buffer_count = len(source.devices)
    derived = _DERIVED if source.own is None else len(run.work.src.used)

    # The derived tensor is not mapped, so a view of it becomes a view of one more member.
    members = SeriesMembers.join([source.spans.members.rows, np.array([[derived, 0, 0, 0]])])
    views = Views(flow.views.rows.copy())
    views.buffer[views.buffer == derived] = buffer_count + len(members) - 1

    # Each view uses a range of numbers. A running sum of the ranges' ends marks all that are used.
    edges = np.zeros(buffer_count + len(members) + 1, np.int64)
    np.add.at(edges, views.buffer, 1)
    np.add.at(edges, views.buffer + buffers_spanned(views), -1)
    is_used = edges.cumsum()[:-1] > 0
    members = SeriesMembers(members.rows[is_used[buffer_count:]])
    is_used[members.buffer[members.buffer != derived]] = True

    new_numbers = is_used.cumsum() - 1
    views.buffer[:] = new_numbers[views.buffer]
    members.buffer[:] = np.where(members.buffer == derived, _DERIVED, new_numbers[members.buffer])
    return _LinkViews(np.flatnonzero(is_used[:buffer_count]).tolist(), views, members)


class HandleExporter:
    """The sender's side. It makes the handles, and notices when they have gone out of date."""

    def __init__(self, topology: Topology, run: RunTensors, receivers: Iterable[int]) -> None:
        sent = topology.streams[0].flow
        transfers_to = dict(indices_by_key(sent.peer))
        self._flows = {peer: sent[transfers_to[peer]] for peer in receivers}

        # Receivers with the same access see the same regions, so they share one search.
        self._access: dict[int, _PeerAccess] = {}
        self._buffers: dict[_PeerAccess, set[int]] = {}
        sender = topology.locations[run.work.rank]
        for peer, flow in self._flows.items():
            receiver = topology.locations[peer]
            access = _PeerAccess(
                is_same_process=sender.process == receiver.process,
                has_cuda_ipc=share_gpu_memory(sender, receiver),
            )
            self._access[peer] = access
            self._buffers.setdefault(access, set()).update(_link_views(flow, run).buffers)

        # What the last `look` found.
        self._whereabouts: dict[_PeerAccess, dict[int, _Whereabouts]] = {}
        self._samples: dict[_PeerAccess, dict[int, _Whereabouts]] = {}
        self._addresses: tuple[int, ...] = ()
        self._signature: object = None

        self.is_stale = True
        """Whether tensors have moved since the receivers last got their handles."""

    def look(self, memory: Memory) -> None:
        """Find where the source's tensors are now."""
        has_same_geometry = memory.signature == self._signature
        if has_same_geometry and memory.addresses == self._addresses:
            # An unchanged address may belong to a new allocation, so ask once about each region.
            samples = self._samples.items()
            if all(_locate(memory, known, access) == known for access, known in samples):
                return

        whereabouts = {
            access: _locate(memory, buffers, access) for access, buffers in self._buffers.items()
        }
        if not has_same_geometry or whereabouts != self._whereabouts:
            self.is_stale = True
        self._whereabouts = whereabouts
        self._addresses = memory.addresses
        self._signature = memory.signature
        self._samples = {
            access: _one_buffer_per_region(found) for access, found in whereabouts.items()
        }

    def handle_for(self, peer: int, run: RunTensors) -> MemoryHandle | str | None:
        """A receiver's handle, as of the last `look`.

        If its tensors cannot all be mapped, this returns the reason, or None if the user had no
        cause to expect a direct read.
        """
        flow = self._flows[peer]
        buffers, views, members = _link_views(flow, run)
        if not buffers:
            return None

        memory = run.src.memory
        whereabouts = self._whereabouts[self._access[peer]]
        region_numbers: dict[Region, int] = {}
        spans = []
        for buffer in buffers:
            found = whereabouts[buffer]
            if not isinstance(found, tuple):
                if not any(whereabouts[other] for other in buffers):
                    return None
                reason = found or "it is not in shared memory, as others are"
                return f"{run.src.label(buffer)} cannot be read directly, since {reason}"
            region, offset = found
            region_number = region_numbers.setdefault(region, len(region_numbers))
            spans.append((region_number, offset, memory.sizes_bytes[buffer]))

        strided = {
            number: memory.strided[buffer]
            for number, buffer in enumerate(buffers)
            if buffer in memory.strided
        }
        return MemoryHandle(
            regions=list(region_numbers),
            spans=spans,
            strided=strided,
            views=views.rows.tolist(),
            places=[] if flow.places is None else flow.places.rows.tolist(),
            members=members.rows.tolist(),
            own_numel=0 if run.derived is None else len(run.derived),
            probe=memory.bytes(buffers[0])[:PROBE_BYTES].tolist(),
        )


def most_mappings(read_bytes: int) -> int:
    """With more allocations than this, a link's GPU memory is faster staged than mapped."""
    return _FREE_MAPPINGS + read_bytes // _BYTES_PER_MAPPING


def _is_worth_mapping(handle: MemoryHandle) -> bool:
    """Whether a handle's regions are worth mapping for a single run."""
    read_bytes = int(Views(np.array(handle.views, np.int64)).nbytes.sum())
    return sum(region.kind == "cuda" for region in handle.regions) <= most_mappings(read_bytes)


_RegionBases: TypeAlias = list[tuple[torch.device, int]]
"""For each region of a handle, the device and the address at which this rank has mapped it."""


def _mapped_spans(handles: list[MemoryHandle], bases: list[_RegionBases]) -> Spans:
    """The buffers of all the handles, end to end, at their addresses in this process."""
    rows: list[tuple[torch.device, int, int]] = []
    strided: dict[int, Strided] = {}
    for handle, region_bases in zip(handles, bases, strict=True):
        for buffer, geometry in handle.strided.items():
            strided[len(rows) + buffer] = geometry
        for region, offset, nbytes in handle.spans:
            device, base = region_bases[region]
            rows.append((device, base + offset, nbytes))
    devices, addresses, sizes = zip(*rows, strict=True)
    return Spans(devices, addresses, sizes, strided)


class _JoinedHandles:
    """Numbers the views of several handles as those of one source.

    That source has all the senders' buffers, then one buffer with their derived tensors end to
    end if there are any, and then all their members.
    """

    def __init__(self, buffer_count: int, has_derived: bool) -> None:
        self._derived_buffer = buffer_count
        self._next_buffer = 0
        self._next_member = buffer_count + int(has_derived)
        self.derived_numel = 0
        self.member_rows: list[Ints] = []
        self.copies: list[list[Views]] = []
        """For each handle, the views that are read, those that are written, and any places."""

    def add(self, peer: int, handle: MemoryHandle, received: Flow) -> None:
        """Append a sender's handle, which must fit the transfers that this rank expects of it."""
        views = Views(np.array(handle.views, np.int64))
        places = [Views(np.array(handle.places, np.int64))] if handle.places else []
        is_unscaled = places[0].buffer == UNSCALED if places else np.ones(len(views), bool)
        if len(views) != len(received.peer) or (views.dtype != received.origin)[is_unscaled].any():
            raise PydistError(f"rank {peer} offers other tensors than the plan's")

        buffer_count = len(handle.spans)
        is_member = views.buffer >= buffer_count
        views.buffer[:] += np.where(is_member, self._next_member - buffer_count, self._next_buffer)
        if places:
            places[0].buffer[~is_unscaled] += self.derived_numel

        members = SeriesMembers(np.array(handle.members, np.int64).reshape(-1, _MEMBER_COLUMNS))
        is_derived = members.buffer < 0
        members.offset[is_derived] += _DERIVED_ITEM_BYTES * self.derived_numel
        members.buffer[:] += self._next_buffer
        members.buffer[is_derived] = self._derived_buffer

        self.copies.append([views, received.views, *places])
        self.member_rows.append(members.rows)
        self._next_buffer += buffer_count
        self._next_member += len(members)
        self.derived_numel += handle.own_numel


class DirectRead(DirectTransport):
    """One rank's part in direct reads, both as a sender and as a receiver."""

    route = PULL

    def __init__(self, topology: Topology, run: RunTensors, *, keeps_mapped: bool) -> None:
        super().__init__(topology, run, keeps_mapped=keeps_mapped)
        self._keeps_mapped = keeps_mapped
        self._topology = topology
        self._rank = run.work.rank

        # The peers that may take this route, and with which it has not failed. A relayed stream
        # must wait for its step, so it needs rounds.
        self._possible_receivers, self._possible_senders = (
            {peer for peer in streams.peers if PULL in topology.choices[peer]} - streams.relaying
            for streams in topology.streams
        )

        # As a sender.
        self._exporter = HandleExporter(topology, run, self._possible_receivers)
        self._exporter.look(run.src.memory)
        self._receivers: set[int] = set()

        # As a receiver.
        self._handles: dict[int, MemoryHandle] = {}
        self._mappings: dict[Region, Tensor] = {}
        self._members = SeriesMembers.join()
        self._derived: Tensor | None = None
        """The derived tensors of all the senders, end to end."""
        self._copy: CompiledCopy | None = None
        self._copy_key: object = None
        self._spans: Spans | None = None
        self._spans_key: object = None

    def carries(self, peer: int, *, is_inbound: bool) -> bool:
        return peer in (self._handles if is_inbound else self._receivers)

    def needs(self, run: RunTensors) -> set[str]:
        self._exporter.look(run.src.memory)
        needs = set()
        if self._exporter.is_stale:
            needs.add("offers")
        if self.peers:
            needs.add("mappings")
        return needs

    def remaining(self) -> Topology:
        sent, received = self._topology.streams
        streams = (without_peers(sent, self._receivers), without_peers(received, self._handles))
        choices = {
            peer: tuple(route for route in self._topology.choices[peer] if route != self.route)
            for peer in sorted({*streams[0].peers, *streams[1].peers})
        }
        return self._topology._replace(streams=streams, choices=choices)

    def claim(self, call: Collective, run: RunTensors, *, renew: bool) -> bool:
        receivers_before = set(self._receivers)
        senders_before = set(self._handles)
        with call.abort_on_error():
            if renew:
                self._exchange_handles(call, run)
                self._unmap_unused()

        with call.all_or_raise() as ballot:
            failures = []
            for peer, handle in self._handles.items():
                try:
                    self._map(handle)
                    if renew:
                        self._test(handle)
                except (OSError, ValueError) as error:
                    reason = f"rank {self._rank} cannot read rank {peer}'s tensors: {error}"
                    failures.append((peer, self._rank, reason))
            is_same = receivers_before == self._receivers and senders_before == set(self._handles)
            ballot.vote("failures", failures)
            ballot.vote("changed", bool(failures) or not is_same)

        for reported in ballot.values("failures", list[tuple[int, int, str]]):
            for sender, receiver, reason in reported:
                self._give_up_link(sender, receiver, reason)
        self.peers = self._receivers | self._handles.keys()
        return any(ballot.values("changed", bool))

    def _exchange_handles(self, call: Collective, run: RunTensors) -> None:
        """Send each possible receiver a list with its handle, or an empty list."""
        outgoing: dict[int, list[MemoryHandle]] = {}
        for peer in self._possible_receivers:
            outcome = self._exporter.handle_for(peer, run)
            outgoing[peer] = []
            if isinstance(outcome, MemoryHandle) and (
                self._keeps_mapped or _is_worth_mapping(outcome)
            ):
                outgoing[peer].append(outcome)
            if isinstance(outcome, str):
                self.setbacks.append(f"on rank {self._rank}, {outcome}")
        incoming = call.exchange(outgoing, self._possible_senders, list[MemoryHandle])
        self._receivers = {peer for peer, handles in outgoing.items() if handles}
        # Each receiver begins with another sender, so that they do not all queue on one GPU.
        senders = sorted(incoming)
        first = self._rank % max(len(senders), 1)
        in_turn = senders[first:] + senders[:first]
        self._handles = {peer: incoming[peer][-1] for peer in in_turn if incoming[peer]}
        self._exporter.is_stale = False

    def _give_up_link(self, sender: int, receiver: int, reason: str) -> None:
        if self._rank == sender:
            self._possible_receivers.discard(receiver)
            self._receivers.discard(receiver)
        elif self._rank == receiver:
            self._possible_senders.discard(sender)
            del self._handles[sender]
            self.setbacks.append(reason)
            self._unmap_unused()

    def _unmap_unused(self) -> None:
        used = {region for handle in self._handles.values() for region in handle.regions}
        self._mappings = {
            region: mapping for region, mapping in self._mappings.items() if region in used
        }

    def _map(self, handle: MemoryHandle) -> None:
        for region in handle.regions:
            if region not in self._mappings:
                self._mappings[region] = map_region(region, self._topology.device)

    def _test(self, handle: MemoryHandle) -> None:
        """Check a new handle's bounds, and read its test bytes in the way that a run would."""
        region_sizes = dict(enumerate(region.nbytes for region in handle.regions))
        for region, offset, nbytes in handle.spans:
            if not 0 <= offset <= offset + nbytes <= region_sizes.get(region, -1):
                raise OSError("they lie outside the memory that is shared")
        memory = self._mapped_memory([handle])
        if not all(map(has_engine, memory.device_numbers[0])):
            raise OSError("that needs pydist's kernels")

        # Every bit starts out wrong, so that a copy that does nothing cannot pass.
        device = memory.devices[0]
        arrived = ~torch.tensor(handle.probe, dtype=torch.uint8, device=device)
        views = Views.packed(0, np.array([CODES["uint8"]]), 0, np.array([arrived.shape]))
        CopyTable(views, views, device).run(memory, Memory([arrived]))
        check_probe(arrived, handle.probe)

    def _mapped_memory(self, handles: list[MemoryHandle]) -> Memory:
        """The buffers of some handles. Their spans are reused while the addresses stay the same."""
        bases = []
        for handle in handles:
            mappings = [self._mappings[region] for region in handle.regions]
            bases.append([(mapping.device, mapping.data_ptr()) for mapping in mappings])
        if self._spans is None or (handles, bases) != self._spans_key:
            self._spans = _mapped_spans(handles, bases)
            self._spans_key = (handles, bases)
        return Memory((), spans=self._spans)

    def _source(self) -> Memory:
        """All that this rank reads, in the order that `_JoinedHandles` describes."""
        spans = self._mapped_memory(list(self._handles.values())).spans
        if self._derived is None and not len(self._members):
            return Memory((), spans=spans)
        parts = [(spans, len(spans.devices))]
        if self._derived is not None:
            parts.append((spans_of([self._derived]), 1))
        return Memory((), spans=Joined(parts, self._members), own=self._derived)

    def compile(self, run: RunTensors, encoder: Encoder) -> None:
        if not self._handles:
            return
        handles = list(self._handles.values())
        key = (list(self._handles), self._mapped_memory(handles).signature, run.signature)
        if key == self._copy_key:
            return

        received = self._topology.streams[1].flow
        transfers_from = dict(indices_by_key(received.peer))
        buffer_count = sum(len(handle.spans) for handle in handles)
        joined = _JoinedHandles(buffer_count, has_derived=run.derived is not None)
        for peer, handle in self._handles.items():
            joined.add(peer, handle, received[transfers_from[peer]])

        self._members = SeriesMembers.join(joined.member_rows)
        if run.derived is not None:
            device = device_for_derived(run.target)
            self._derived = run.derived.new_zeros(joined.derived_numel, device=device)
        views = [Views.join(side) for side in zip(*joined.copies, strict=True)]
        self._copy = encoder.reader(views, (self._source(), run.target), run.transform)
        self._copy_key = key

    def share_derived(self, call: Collective, run: RunTensors) -> int:
        if run.derived is None:
            return 0
        outgoing = run.derived.to(CPU)
        sends = [(peer, outgoing) for peer in sorted(self._receivers) if len(outgoing)]

        sizes = [handle.own_numel for handle in self._handles.values()]
        incoming = torch.empty(sum(sizes), dtype=run.derived.dtype, device=CPU)
        parts = zip(self._handles, incoming.split(sizes), strict=False)
        receives = [(peer, part) for peer, part in parts if len(part)]

        call.swap(sends, receives)
        if self._handles and self._derived is not None:
            self._derived.copy_(incoming)
        return outgoing.nbytes * len(self._receivers)

    def begin(self, run: RunTensors) -> None:
        """Copy everything at once, before the other transports' first round."""
        if self._handles:
            assert self._copy is not None
            self._copy.run(self._source(), run.target, run.transform)

    def forget_copies(self) -> None:
        self._copy = None
        self._copy_key = None

    def unmap(self) -> None:
        self._mappings = {}
