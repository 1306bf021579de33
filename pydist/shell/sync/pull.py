"""Direct pull: a receiver maps the sender's live tensors, and copies out of them in one pass.

A mapping keeps memory alive after its owner has freed it, and goes on giving the old values. So
every run begins with each sender looking at its allocations again, and ends with no mapping left,
unless they are to be kept.
"""

from collections.abc import Set

import numpy as np
import torch
from torch import Tensor

from pydist.core.dtypes import CODES
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Views, groups
from pydist.core.planning.routing import TransportOption
from pydist.core.planning.streams import without
from pydist.shell.group.channel import Channel
from pydist.shell.sync.offers import Offer, Offers
from pydist.shell.sync.survey import Survey
from pydist.shell.transports.regions import Region, map_region
from pydist.shell.transports.transport import check_probe
from pydist.tensors.copying.copier import Copier
from pydist.tensors.copying.memory import Memory
from pydist.tensors.copying.scratch import Scratch
from pydist.tensors.copying.spans import Spans, Strided
from pydist.tensors.copying.table import Table, has_engine
from pydist.tensors.running.run_tensors import RunTensors


def _spans(offers: list[Offer], bases: list[list[tuple[torch.device, int]]]) -> Spans:
    rows, strided = list[tuple[torch.device, int, int]](), dict[int, Strided]()
    for offer, its in zip(offers, bases, strict=True):
        strided |= {len(rows) + index: each for index, each in offer.strided.items()}
        rows += [(its[n][0], its[n][1] + at, size) for n, at, size in offer.spans]
    devices, addresses, sizes = zip(*rows, strict=True)
    return Spans(devices, addresses, sizes, strided)


class Pull:
    """One rank's part, as sender and as receiver. Each direction of a link is decided apart."""

    def __init__(
        self, survey: Survey, rank: int, option: TransportOption, avoided: Set[int]
    ) -> None:
        self._survey, self._rank = survey, rank
        host = None if option == "p2p" else survey.stations[rank].host
        self._near_out, self._near_in = (
            {peer for peer in each.peers if survey.stations[peer].host == host}
            - each.relaying
            - avoided
            for each in survey.streams
        )
        """The peers with which a pull has not failed."""
        self.offers = Offers(survey, rank, self._near_out)
        self.outbound: set[int] = set()
        self.inbound: dict[int, Offer] = {}
        self.setbacks: list[str] = []
        self._mapped: dict[Region, Tensor] = {}
        self._copier: Copier | None = None
        self._compiled_for: object = None
        self._spans: Spans | None = None
        self._spanned: object = None

    @property
    def peers(self) -> set[int]:
        return self.outbound | self.inbound.keys()

    @property
    def rest(self) -> Survey:
        """With only the streams that are not pulled."""
        sent, received = self._survey.streams
        streams = without(sent, self.outbound), without(received, self.inbound)
        return self._survey._replace(streams=streams)

    def _renew(self, channel: Channel, run: RunTensors) -> None:
        made = {peer: self.offers.make(peer, run.src) for peer in self._near_out}
        offers = {peer: [x] if isinstance(x, Offer) else [] for peer, x in made.items()}
        self.setbacks += [f"on rank {self._rank}, {x}" for x in made.values() if isinstance(x, str)]
        got = channel.exchange(offers, self._near_in, list[Offer])
        self.outbound = {peer for peer, offer in offers.items() if offer}
        self.inbound = {peer: offer for peer in sorted(got) for offer in got[peer]}
        self.offers.are_stale = False

    def settle(self, channel: Channel, run: RunTensors, *, renew: bool) -> bool:
        """Collective. Map all that is to be read. Returns whether any rank's pulled links changed.

        With `renew`, senders say afresh where their tensors are, and receivers try a few bytes.
        """
        before, failures = (set(self.outbound), set(self.inbound)), dict[int, str]()
        with channel.midway():
            if renew:
                self._renew(channel, run)
                self._unmap_others()
        with channel.together() as ballot:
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
        return any(ballot.values("changed", bool))

    def _unmap_others(self) -> None:
        wanted = {region for offer in self.inbound.values() for region in offer.regions}
        self._mapped = {region: x for region, x in self._mapped.items() if region in wanted}

    def _map(self, offer: Offer, *, probe: bool) -> None:
        for region in (region for region in offer.regions if region not in self._mapped):
            self._mapped[region] = map_region(region, self._survey.device)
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

    def compile(self, run: RunTensors, scratch: Scratch) -> None:
        if not self.inbound:
            return
        memory = self._memory(list(self.inbound.values()))
        key = list(self.inbound), memory.signature, run.signature
        if key == self._compiled_for:
            return
        flow, theirs, ours, first = self._survey.streams[1].flow, [], [], 0
        links = dict(groups(flow.peer))
        for peer, offer in self.inbound.items():
            theirs.append(views := Views(np.array(offer.views, np.int64)))
            ours.append(flow.views[links[peer]])
            if not np.array_equal(views.dtype, flow.origin[links[peer]]):
                raise PydistError(f"rank {peer} offers other tensors than the plan's")
            views.buffer[:] += first
            first += len(offer.spans)
        sides = Views.join(theirs), Views.join(ours)
        self._copier = Copier(sides, (memory, run.dst.memory), scratch, run.transform)
        self._compiled_for = key

    def copy(self, run: RunTensors) -> None:
        if self.inbound:
            assert self._copier is not None
            memory = self._memory(list(self.inbound.values()))
            self._copier.run(memory, run.dst.memory, run.transform)

    def forget_copies(self) -> None:
        self._copier = self._compiled_for = None

    def unmap(self) -> None:
        self._mapped = {}
