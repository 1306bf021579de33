"""Direct pull: a receiver maps the sender's live tensors, and copies out of them in one pass.

A mapping keeps memory alive after its owner has freed it, and goes on giving the old values. So
every run begins with each sender looking at its allocations again, and ends with no mapping left,
unless they are to be kept.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydist.copy.memory import CPU, Memory, spans_of
from pydist.copy.spans import Joined, Spans, Strided
from pydist.copy.table import Table, has_engine
from pydist.core.dtypes import CODES
from pydist.core.errors import PydistError
from pydist.core.geometry.series import Members, buffers_spanned
from pydist.core.geometry.views import Ints, Views, groups
from pydist.core.planning.routing import PULL, share_gpu_memory
from pydist.core.planning.scaling import UNSCALED
from pydist.core.planning.streams import without
from pydist.reshard.codecs.codec import Copies, Encoding
from pydist.reshard.codecs.run_tensors import RunTensors, device_for_own
from pydist.reshard.executor.carrier import Carrier
from pydist.reshard.transports.regions import Kind, Region, map_region, region_of
from pydist.reshard.transports.topology import Topology
from pydist.reshard.transports.transport import PROBE_BYTES, check_probe
from pydist.shell.channel import Collective


class Offer(NamedTuple):
    regions: list[Region]
    spans: list[tuple[int, int, int]]
    """Each buffer's region, offset and size."""
    strided: dict[int, Strided]
    views: list[list[int]]
    """The link's boxes, in those buffers and then in the members."""
    places: list[list[int]]
    members: list[list[int]]
    """Of its series. A buffer of -1 is the sender's `own`, which it sends for each run."""
    own_numel: int
    probe: list[int]
    """The first bytes of the first buffer."""


class _Reach(NamedTuple):
    """What a peer can map."""

    is_here: bool
    has_ipc: bool


_Place = tuple[Region, int] | str | None
"""A region and an offset; or why there is none; or None where that is no surprise."""


def _places(memory: Memory, buffers: Iterable[int], reach: _Reach) -> dict[int, _Place]:
    """Many tensors lie in one region, which is asked about once."""
    places: dict[int, _Place] = {}
    region, base, device = None, 0, CPU
    for index in sorted(buffers, key=memory.addresses.__getitem__):
        address, tensor = memory.addresses[index], memory.tensors[index]
        end = address + memory.sizes_bytes[index]
        if region is None or end > base + region.nbytes or device != memory.devices[index]:
            device = memory.devices[index]
            kind: Kind = "local" if reach.is_here else "file" if device == CPU else "cuda"
            if not (reach.is_here or (tensor.is_shared() if kind == "file" else reach.has_ipc)):
                region = places[index] = None
                continue
            try:
                region, base = region_of(tensor, kind)
            except OSError as error:
                region, places[index] = None, str(error)
                continue
        places[index] = region, address - base
    return places


def _renumbered(
    views: Views, members: Members, count: int, own: int
) -> tuple[Ints, Views, Members]:
    """The tensors that views lie in, and the views and members by those alone."""
    members = Members.join([members.rows, np.array([[own, 0, 0, 0]])])
    views = Views(views.rows.copy())
    views.buffer[views.buffer == own] = count + len(members) - 1
    edges = np.zeros(count + len(members) + 1, np.int64)
    np.add.at(edges, views.buffer, 1)
    np.add.at(edges, views.buffer + buffers_spanned(views), -1)
    is_used = edges.cumsum()[:-1] > 0
    members = Members(members.rows[is_used[count:]])
    is_used[members.buffer[members.buffer != own]] = True
    numbers = is_used.cumsum() - 1
    views.buffer[:] = numbers[views.buffer]
    members.buffer[:] = np.where(members.buffer == own, -1, numbers[members.buffer])
    return np.flatnonzero(is_used[:count]), views, members


class Offers:
    def __init__(self, topology: Topology, run: RunTensors, peers: Iterable[int]) -> None:
        flow, own = topology.streams[0].flow, topology.locations[run.work.rank]
        links = dict(groups(flow.peer))
        self._flows = {peer: flow[links[peer]] for peer in peers}
        self._reaches: dict[int, _Reach] = {}
        self._buffers: dict[_Reach, set[int]] = {}
        for peer in self._flows:
            theirs = topology.locations[peer]
            reach = _Reach(own.process == theirs.process, share_gpu_memory(own, theirs))
            self._reaches[peer] = reach
            self._buffers.setdefault(reach, set()).update(self._own_part(peer, run)[0].tolist())
        self._places: dict[_Reach, dict[int, _Place]] = {}
        self._addresses: tuple[int, ...] = ()
        self._signature: object = None
        self._samples: dict[_Reach, dict[int, _Place]] = {}
        """Of those places, one in each region."""
        self.are_stale = True
        """Whether tensors have moved since the peers were last told."""

    def _own_part(self, peer: int, run: RunTensors) -> tuple[Ints, Views, Members]:
        source = run.source
        own = -1 if source.own is None else len(run.work.src.used)
        return _renumbered(self._flows[peer].views, source.spans.members, len(source.devices), own)

    def look(self, memory: Memory) -> None:
        """An address that is the same may belong to a new allocation."""
        is_alike = memory.signature == self._signature
        if is_alike and memory.addresses == self._addresses:
            samples = self._samples.items()
            if all(_places(memory, known, reach) == known for reach, known in samples):
                return
        places = {reach: _places(memory, its, reach) for reach, its in self._buffers.items()}
        self.are_stale |= not is_alike or places != self._places
        self._places, self._addresses, self._signature = places, memory.addresses, memory.signature
        self._samples = {
            reach: dict({x[0]: (i, x) for i, x in its.items() if isinstance(x, tuple)}.values())
            for reach, its in places.items()
        }

    def make(self, peer: int, run: RunTensors) -> Offer | str | None:
        """As of the last look. Without an offer, the reason if the user may have expected one."""
        (numbers, views, members), memory = self._own_part(peer, run), run.src.memory
        buffers, known = numbers.tolist(), self._places[self._reaches[peer]]
        regions, spans = dict[Region, int](), []
        for index in buffers:
            if not isinstance(place := known[index], tuple):
                if any(known[other] for other in buffers):
                    why = place or "it is not in shared memory, as others are"
                    return f"{run.src.label(index)} cannot be read directly, since {why}"
                return None
            number = regions.setdefault(place[0], len(regions))
            spans.append((number, place[1], memory.sizes_bytes[index]))
        strided = {new: memory.strided[x] for new, x in enumerate(buffers) if x in memory.strided}
        if not buffers:
            return None
        probe, places = memory.bytes(buffers[0])[:PROBE_BYTES].tolist(), self._flows[peer].places
        tables = views.rows.tolist(), [] if places is None else places.rows.tolist()
        own_numel = 0 if run.own is None else len(run.own)
        return Offer(
            list(regions), spans, strided, *tables, members.rows.tolist(), own_numel, probe
        )


def _spans(offers: list[Offer], bases: list[list[tuple[torch.device, int]]]) -> Spans:
    rows, strided = list[tuple[torch.device, int, int]](), dict[int, Strided]()
    for offer, its in zip(offers, bases, strict=True):
        strided |= {len(rows) + index: each for index, each in offer.strided.items()}
        rows += [(its[n][0], its[n][1] + at, size) for n, at, size in offer.spans]
    devices, addresses, sizes = zip(*rows, strict=True)
    return Spans(devices, addresses, sizes, strided)


class Pull(Carrier):
    """One rank's part, as sender and as receiver. Each direction of a link is decided apart."""

    route = PULL

    def __init__(self, topology: Topology, run: RunTensors) -> None:
        self._topology, self._rank = topology, run.work.rank
        self._near_out, self._near_in = (
            {peer for peer in each.peers if PULL in topology.choices[peer]} - each.relaying
            for each in topology.streams
        )
        """The peers with which a pull has not failed."""
        self.offers = Offers(topology, run, self._near_out)
        self.peers: set[int] = set()
        self.outbound: set[int] = set()
        self.inbound: dict[int, Offer] = {}
        self.setbacks: list[str] = []
        self._mapped: dict[Region, Tensor] = {}
        self._copier: Copies | None = None
        self._members = Members.join()
        self._lent: Tensor | None = None
        """The `own` of all the senders, end to end."""
        self._compiled_for: object = None
        self._spans: Spans | None = None
        self._spanned: object = None

    @property
    def rest(self) -> Topology:
        """With only the streams that are not pulled, and the routes that are left for them."""
        sent, received = self._topology.streams
        streams = without(sent, self.outbound), without(received, self.inbound)
        choices = {
            peer: tuple(route for route in self._topology.choices[peer] if route.has_lanes)
            for peer in sorted({*streams[0].peers, *streams[1].peers})
        }
        return self._topology._replace(streams=streams, choices=choices)

    def _renew(self, channel: Collective, run: RunTensors) -> None:
        made = {peer: self.offers.make(peer, run) for peer in self._near_out}
        offers = {peer: [x] if isinstance(x, Offer) else [] for peer, x in made.items()}
        self.setbacks += [f"on rank {self._rank}, {x}" for x in made.values() if isinstance(x, str)]
        got = channel.exchange(offers, self._near_in, list[Offer])
        self.outbound = {peer for peer, offer in offers.items() if offer}
        self.inbound = {peer: offer for peer in sorted(got) for offer in got[peer]}
        self.offers.are_stale = False

    def settle(self, channel: Collective, run: RunTensors, *, renew: bool) -> bool:
        """Collective. Map all that is to be read. Returns whether any rank's pulled links changed.

        With `renew`, senders say afresh where their tensors are, and receivers try a few bytes.
        """
        before, failures = (set(self.outbound), set(self.inbound)), dict[int, str]()
        with channel.abort_on_error():
            if renew:
                self._renew(channel, run)
                self._unmap_others()
        with channel.all_or_raise() as ballot:
            for peer, offer in self.inbound.items():
                try:
                    self._map(offer, probe=renew)
                except (OSError, ValueError) as error:
                    failures[peer] = f"rank {self._rank} cannot read rank {peer}'s tensors: {error}"
            ballot.vote("failures", [(peer, self._rank, why) for peer, why in failures.items()])
            ballot.vote("changed", bool(failures) or before != (self.outbound, set(self.inbound)))
        for failed in ballot.values("failures", list[tuple[int, int, str]]):
            for sender, receiver, reason in failed:
                if self._rank == sender:
                    self._near_out.discard(receiver)
                    self.outbound.discard(receiver)
                elif self._rank == receiver:
                    self._near_in.discard(sender)
                    del self.inbound[sender]
                    self.setbacks.append(reason)
                    self._unmap_others()
        self.peers = self.outbound | self.inbound.keys()
        return any(ballot.values("changed", bool))

    def _unmap_others(self) -> None:
        wanted = {region for offer in self.inbound.values() for region in offer.regions}
        self._mapped = {region: x for region, x in self._mapped.items() if region in wanted}

    def _map(self, offer: Offer, *, probe: bool) -> None:
        for region in (region for region in offer.regions if region not in self._mapped):
            self._mapped[region] = map_region(region, self._topology.device)
        if not probe:
            return
        sizes = dict(enumerate(region.nbytes for region in offer.regions))
        if not all(0 <= at <= at + size <= sizes.get(n, -1) for n, at, size in offer.spans):
            raise OSError("they lie outside the memory that is shared")
        memory = self._memory([offer])
        if not all(map(has_engine, memory.device_numbers[0])):
            raise OSError("that needs pydist's kernels")
        got = ~torch.tensor(offer.probe, dtype=torch.uint8, device=memory.devices[0])
        views = Views.packed(0, np.array([CODES["uint8"]]), 0, np.array([got.shape]))
        Table(views, views, memory.devices[0]).run(memory, Memory([got]))
        check_probe(got, offer.probe)

    def _memory(self, offers: list[Offer]) -> Memory:
        mappings = [[self._mapped[region] for region in offer.regions] for offer in offers]
        bases = [[(mapping.device, mapping.data_ptr()) for mapping in each] for each in mappings]
        if self._spans is None or (offers, bases) != self._spanned:
            self._spans, self._spanned = _spans(offers, bases), (offers, bases)
        return Memory((), spans=self._spans)

    def _source(self) -> Memory:
        """All the senders' buffers, then what they have lent, and then their members."""
        spans = self._memory(list(self.inbound.values())).spans
        if self._lent is None and not len(self._members):
            return Memory((), spans=spans)
        parts = [(spans, len(spans.devices))]
        parts += [] if self._lent is None else [(spans_of([self._lent]), 1)]
        return Memory((), spans=Joined(parts, self._members), own=self._lent)

    def compile(self, run: RunTensors, encoding: Encoding) -> None:
        if not self.inbound:
            return
        offers = list(self.inbound.values())
        key = list(self.inbound), self._memory(offers).signature, run.signature
        if key == self._compiled_for:
            return
        flow, count = self._topology.streams[1].flow, sum(len(offer.spans) for offer in offers)
        links, sides, blocks = dict(groups(flow.peer)), list[list[Views]](), list[Ints]()
        first, first_member, first_own = 0, count + (run.own is not None), 0
        for peer, offer in self.inbound.items():
            views, ours = Views(np.array(offer.views, np.int64)), flow[links[peer]]
            places = [Views(np.array(offer.places, np.int64))] if offer.places else []
            is_plain = places[0].buffer == UNSCALED if places else np.ones(len(views), bool)
            if len(views) != len(ours.peer) or (views.dtype != ours.origin)[is_plain].any():
                raise PydistError(f"rank {peer} offers other tensors than the plan's")
            is_member = views.buffer >= len(offer.spans)
            views.buffer[:] += np.where(is_member, first_member - len(offer.spans), first)
            for each in places:
                each.buffer[~is_plain] += first_own
            members = Members(np.array(offer.members, np.int64).reshape(-1, 4))
            members.offset[members.buffer < 0] += 4 * first_own
            members.buffer[:] = np.where(members.buffer < 0, count, members.buffer + first)
            sides.append([views, ours.views, *places])
            blocks.append(members.rows)
            first, first_member = first + len(offer.spans), first_member + len(members)
            first_own += offer.own_numel
        self._members = Members.join(blocks)
        if run.own is not None:
            self._lent = run.own.new_zeros(first_own, device=device_for_own(run.target))
        joined = [Views.join(side) for side in zip(*sides, strict=True)]
        self._copier = encoding.reader(joined, (self._source(), run.target), run.transform)
        self._compiled_for = key

    def lend(self, channel: Collective, run: RunTensors) -> int:
        """Receivers get what each sender's encoding has made. Returns the bytes sent."""
        if run.own is None:
            return 0
        sizes = [offer.own_numel for offer in self.inbound.values()]
        lent, own = torch.empty(sum(sizes), dtype=run.own.dtype, device=CPU), run.own.to(CPU)
        receives = [x for x in zip(self.inbound, lent.split(sizes), strict=False) if len(x[1])]
        channel.swap([(peer, own) for peer in sorted(self.outbound) if len(own)], receives)
        if self.inbound and self._lent is not None:
            self._lent.copy_(lent)
        return own.nbytes * len(self.outbound)

    def begin(self, run: RunTensors) -> None:
        if self.inbound:
            assert self._copier is not None
            self._copier.run(self._source(), run.target, run.transform)

    def forget_copies(self) -> None:
        self._copier = self._compiled_for = None

    def unmap(self) -> None:
        self._mapped = {}
