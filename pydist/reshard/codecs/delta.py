"""Delta: a run that sends only what has changed since the last one.

Such a run has two halves. `stage` makes the patches, passes them on and checks them, and writes
nothing, so an engine can go on generating meanwhile. `write_staged` scatters them into the
destination, and fetches whole the pages for which no patch would do. If those are more than half
of all bytes, as in a first run, nothing is staged and the run is *dense*: it sends everything.
"""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from pydist.copy.memory import CPU, Memory, as_array
from pydist.copy.sampling import Samples
from pydist.copy.scratch import Scratch
from pydist.core.errors import RankError
from pydist.core.planning.pages import (
    TURNS,
    Page,
    PageKey,
    Parcel,
    in_turn,
    legs_by_hop,
    most_parcel_bytes,
    page_bytes_for,
    pages_of,
    parcels_in,
)
from pydist.core.planning.report import ReshardReport
from pydist.core.planning.transforms import CAST, Transform
from pydist.reshard.codecs.codec import (
    Codec,
    CodecRequest,
    Courier,
    Encoder,
    RunTensors,
    StagedWrite,
    prepare_with_peers,
)
from pydist.reshard.codecs.patches import CodecPool, PatchApplier, PatchMaker
from pydist.shell.collective import Collective
from pydist.shell.device_waits import wait_for_streams

_PageRequest: TypeAlias = tuple[int, int, int]
"""A page that must come whole: the rank that made its patch, and its leg and number there."""
_LegsByPeer: TypeAlias = Mapping[int, list[int]]


def _by_key(pages_by_leg: Mapping[int, list[Page]]) -> dict[PageKey, Page]:
    pages = {}
    for leg, leg_pages in pages_by_leg.items():
        for number, page in enumerate(leg_pages):
            pages[leg, number] = page
    return pages


def _with_pages(legs_by_peer: _LegsByPeer, page_counts: Mapping[int, int]) -> _LegsByPeer:
    """Only the legs that have pages in this turn, and only the peers that have such legs."""
    due = {}
    for peer, legs in legs_by_peer.items():
        due_legs = [leg for leg in legs if page_counts[leg]]
        if due_legs:
            due[peer] = due_legs
    return due


@dataclass
class _StagedRun:
    """A run whose patches have been checked, and wait to be written."""

    run: RunTensors
    samples: Samples | None
    """Some of the destination's values as they were checked. None if it was invalidated."""
    wanted: dict[PageKey, _PageRequest] = field(default_factory=dict)
    """The whole pages that this rank must receive."""
    owed: list[tuple[int, PageKey]] = field(default_factory=list)
    """The whole pages that this rank must send, each with its receiver."""


@dataclass
class _PatchTraffic:
    """What this rank has sent as patches in the last run, for the report."""

    sent_bytes: int = 0
    messages: int = 0
    peers: set[int] = field(default_factory=set)

    def add(self, sends: list[tuple[int, Tensor]]) -> None:
        self.sent_bytes += sum(tensor.nbytes for _, tensor in sends)
        self.messages += len(sends)
        self.peers.update(peer for peer, _ in sends)


class DeltaCodec(Codec):
    """Sends patches of the values that another codec would send whole."""

    def __init__(self, values: Codec, staging_bytes: int) -> None:
        self._values = values
        self._staging_bytes = staging_bytes
        self._page_bytes = 0
        """The size of a page, or 0 until the pages have been laid out."""
        self._signature: object = None
        self._staged: _StagedRun | None = None
        self._traffic = _PatchTraffic()
        # Staging may run in the background while the destination's owner invalidates it.
        self._reading = threading.Lock()
        self._is_invalidated = False

    # The other codec decides what the values are, and does the dense runs.

    def serves(self, request: CodecRequest) -> bool:
        return self._values.serves(request)

    def transform(self, request: CodecRequest) -> Transform:
        return self._values.transform(request)

    def check(self, request: CodecRequest, run: RunTensors) -> None:
        self._values.check(request, run)

    def derive(self, run: RunTensors) -> Tensor | None:
        return self._values.derive(run)

    def scratch_bytes(self, budget_bytes: int) -> int:
        return self._values.scratch_bytes(budget_bytes)

    def encoder(self, run: RunTensors, scratch: Scratch) -> Encoder:
        return self._values.encoder(run, scratch)

    # The first half of a run: staging, which writes no weight.

    @property
    def is_staged(self) -> bool:
        return self._staged is not None

    def reset(self) -> None:
        self._staged = None
        self._is_invalidated = False
        self._traffic = _PatchTraffic()

    def invalidate(self) -> None:
        with self._reading:
            self._is_invalidated = True

    def stage(self, call: Collective, run: RunTensors, courier: Courier) -> None:
        """Make, pass on and check all the patches. Afterwards `is_staged` says if they pay."""
        # Work on a copy, so that a dense run that follows derives its own tensor afresh.
        run = replace(run, codec=self._values)
        self._courier = courier
        self._set_up(call, run)
        self._traffic.sent_bytes += prepare_with_peers(call, self._encoder, run)
        with call.abort_on_error():
            self._maker.rewind()
            self._applier.forget()
            with self._reading:
                samples = None if self._is_invalidated else Samples(run.dst.memory)
                wait_for_streams(run.accelerators, call.timeout)
            staged = _StagedRun(run, samples)
            for turn in range(TURNS):
                staged.wanted |= self._take_turn(call, run, turn)

        wanted_bytes = sum(self._applier.pages[key].nbytes for key in staged.wanted)
        sizes_by_rank = call.gather((wanted_bytes, self._maker.nbytes), tuple[int, int])
        all_wanted_bytes, all_bytes = np.sum(sizes_by_rank, axis=0)
        if 2 * all_wanted_bytes > all_bytes:
            self._applier.forget()
            return
        if all_wanted_bytes:
            requests_by_rank = call.gather(list(staged.wanted.values()), list[_PageRequest])
            for receiver, requests in enumerate(requests_by_rank):
                for origin, leg, number in requests:
                    if origin == call.rank:
                        staged.owed.append((receiver, (leg, number)))
        self._staged = staged

    def _set_up(self, call: Collective, run: RunTensors) -> None:
        """Collective. Agree on the size of a page, and make whatever is missing or out of date."""
        with call.all_or_raise() as ballot:
            ballot.vote("page", page_bytes_for(self._staging_bytes))
        with call.all_or_raise():
            page_bytes = min(ballot.values("page", int))
            if page_bytes != self._page_bytes:
                self._lay_out(run, page_bytes)
            if run.signature != self._signature:
                self._compile(run)

    def _lay_out(self, run: RunTensors, page_bytes: int) -> None:
        """Cut this rank's legs into pages. A relayed leg is paged only as it is received."""
        sent = run.work.flows.sent
        received = run.work.flows.received
        is_relayed = np.isin(sent.leg, received.leg)
        self._page_bytes = page_bytes
        self._sent_hops = legs_by_hop(sent)
        self._received_hops = legs_by_hop(received)
        self._received_pages = pages_of(received, page_bytes)
        self._own_pages = pages_of(sent[~is_relayed], page_bytes)
        self._maker = PatchMaker(_by_key(self._own_pages))
        self._pool = CodecPool(page_bytes, self._staging_bytes)
        self._signature = None

    def _compile(self, run: RunTensors) -> None:
        scratch = Scratch(4 * self._page_bytes)
        self._encoder = self.encoder(run, scratch)
        self._maker.compile(self._encoder, run.source, self._pool)
        self._applier = PatchApplier(_by_key(self._received_pages), run.target, self._pool, scratch)

        # What stays on this rank is copied whole, since no link is spared by a patch.
        read, written = run.work.flows.kept
        views = [read.views, written.views]
        if read.places is not None:
            views.append(read.places)
        self._local_copy = self._encoder.reader(views, (run.source, run.target), CAST)
        self._signature = run.signature

    def _take_turn(
        self, call: Collective, run: RunTensors, turn: int
    ) -> dict[PageKey, _PageRequest]:
        """Make, pass on and check one turn's patches. Returns the pages that must come whole."""
        keys_by_leg = {}
        for leg, pages in self._own_pages.items():
            keys_by_leg[leg] = [(leg, number) for number in in_turn(pages, turn)]
        made = self._maker.advance(list(chain.from_iterable(keys_by_leg.values())), run.source)
        parcels = {}
        for leg, keys in keys_by_leg.items():
            parcels[leg] = Parcel(call.rank, leg, [made[key] for key in keys])

        self._pass_on(call, turn, parcels)

        received = {}
        for leg, pages in self._received_pages.items():
            for position, number in enumerate(in_turn(pages, turn)):
                received[leg, number] = parcels[leg].entries[position]

        def read(reader: Callable[[Memory], object]) -> object:
            with self._reading:
                return None if self._is_invalidated else reader(run.target)

        return {
            (leg, number): (parcels[leg].origin, parcels[leg].leg, number)
            for leg, number in self._applier.check(received, read)
        }

    def _pass_on(self, call: Collective, turn: int, parcels: dict[int, Parcel]) -> None:
        """Send and receive one turn's parcels. Those that arrive are added to `parcels`, by leg."""
        all_pages = self._own_pages | self._received_pages
        page_counts = {leg: len(in_turn(pages, turn)) for leg, pages in all_pages.items()}
        # Go step by step, so that a relay has each parcel before it must send it.
        for step in sorted({*self._sent_hops, *self._received_hops}):
            outgoing = _with_pages(self._sent_hops.get(step, {}), page_counts)
            incoming = _with_pages(self._received_hops.get(step, {}), page_counts)

            sends = []
            for peer, legs in outgoing.items():
                data = bytearray().join(chain.from_iterable(parcels[leg].chunks() for leg in legs))
                sends.append((peer, torch.frombuffer(data, dtype=torch.uint8)))
            counts_by_peer = {}
            for peer, legs in incoming.items():
                counts_by_peer[peer] = [page_counts[leg] for leg in legs]

            for peer, message in self._swap_messages(call, sends, counts_by_peer).items():
                arrived = parcels_in(as_array(message).data, counts_by_peer[peer])
                parcels.update(zip(incoming[peer], arrived, strict=True))
            self._traffic.peers.update(incoming)

    def _swap_messages(
        self,
        call: Collective,
        sends: list[tuple[int, Tensor]],
        page_counts: Mapping[int, list[int]],
    ) -> dict[int, Tensor]:
        """Swap messages of parcels, each after its length. Returns those received, by peer.

        `page_counts` has, for each peer that sends, the number of pages in each of its parcels.
        """
        lengths = [(peer, torch.tensor([len(message)], device=CPU)) for peer, message in sends]
        announced = {peer: torch.zeros(1, dtype=torch.int64, device=CPU) for peer in page_counts}
        self._swap(call, lengths, list(announced.items()))

        messages = {}
        for peer, length in announced.items():
            nbytes = int(length)
            if not 0 < nbytes <= most_parcel_bytes(sum(page_counts[peer]), self._page_bytes):
                raise RankError(f"rank {peer} announced {nbytes} bytes of patches", ranks=[peer])
            messages[peer] = torch.empty(nbytes, dtype=torch.uint8, device=CPU)
        self._swap(call, sends, list(messages.items()))
        return messages

    def _swap(
        self,
        call: Collective,
        sends: list[tuple[int, Tensor]],
        receives: list[tuple[int, Tensor]],
    ) -> None:
        self._traffic.add(sends)
        wait = self._courier.post(call, sends, receives)
        wait()

    # The second half.

    def write_staged(self, call: Collective, run: RunTensors) -> StagedWrite | None:
        """Write the patches, unless any rank's destination has changed since they were checked."""
        staged = self._staged
        assert staged is not None
        self._staged = None
        with call.all_or_raise() as ballot:
            if not self._is_as_checked(run.dst.memory, staged):
                ballot.vote("spoilt", True)
        if ballot.values("spoilt", bool):
            self._applier.forget()
            return None

        run = staged.run
        with call.abort_on_error():
            run.begin_writing()
            self._applier.apply(run.target)
            self._fetch_whole_pages(call, staged)
            self._local_copy.run(run.source, run.target)
            run.end_writing()
            wait_for_streams(run.accelerators, call.timeout)
        return StagedWrite(run, self._encoder)

    def _is_as_checked(self, destination: Memory, staged: _StagedRun) -> bool:
        """Whether the destination is still the one against which the patches were checked."""
        checked = staged.run.dst.memory
        if self._is_invalidated or not staged.samples:
            return False
        if destination.addresses != checked.addresses or destination.strided != checked.strided:
            return False
        return not staged.samples.changed()

    def _fetch_whole_pages(self, call: Collective, staged: _StagedRun) -> None:
        """Pages with no usable patch go straight from their origin's snapshot, past any relay."""
        sends = [(receiver, self._maker.snapshot.tensor(key)) for receiver, key in staged.owed]
        self._traffic.add(sends)
        wait_for_sends = self._courier.post(call, sends, [])
        buffer = self._pool.buffers[0]
        for key, (origin, _, _) in staged.wanted.items():
            nbytes = self._applier.pages[key].nbytes
            self._swap(call, [], [(origin, buffer.tensors[0][:nbytes])])
            self._applier.write_page(key, buffer, staged.run.target)
        wait_for_sends()

    def finish(self, run: RunTensors, dense: ReshardReport, *, was_staged: bool) -> ReshardReport:
        """Every receiver now holds the snapshot's values, whether patches or a dense run did it."""
        dense = self._values.finish(run, dense, was_staged=was_staged)
        maker = self._maker
        maker.confirm()
        report = replace(
            dense,
            staging_bytes=dense.staging_bytes + self._pool.nbytes + self._encoder.scratch.nbytes,
            changed_share=maker.changed_bytes / maker.nbytes if maker.nbytes else None,
        )
        traffic = self._traffic
        if not was_staged:
            return replace(
                report,
                messages=traffic.messages + dense.messages,
                wire_bytes=traffic.sent_bytes + dense.wire_bytes,
            )
        routes = {peer: self._courier.route_to(peer) for peer in sorted(traffic.peers)}
        return replace(
            report,
            messages=traffic.messages,
            wire_bytes=traffic.sent_bytes,
            shared_peers=tuple(peer for peer, route in routes.items() if route.is_shared),
            p2p_peers=tuple(peer for peer, route in routes.items() if not route.is_shared),
            routes={peer: route.name for peer, route in routes.items()},
        )
