"""A run that sends only what has changed, in two halves.

`stage` makes, passes on and checks the patches, and writes nothing. `apply` scatters them, and
fetches whole the pages for which no patch would do. If those are most, the run is dense instead.
"""

import threading
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from pydist.copy.copier import Copier
from pydist.copy.memory import CPU, Memory, as_array
from pydist.copy.sampling import Samples
from pydist.copy.scratch import Scratch
from pydist.core.errors import RankError
from pydist.core.planning.pages import TURNS, Page, in_turn, legs_by_hop, page_bytes_for, pages_of
from pydist.core.planning.parcels import Parcel, most_bytes, parcels_in
from pydist.core.planning.report import ReshardReport
from pydist.core.planning.routing import GLOO
from pydist.core.planning.transforms import CAST
from pydist.reshard.codecs.builtin import encoding_for
from pydist.reshard.codecs.patches import PageKey, Patcher, Snapshot, Workbench
from pydist.reshard.codecs.run_tensors import RunTensors
from pydist.reshard.connections import prepare_encoding
from pydist.reshard.device_waits import wait_for_streams
from pydist.reshard.executor.program import Program
from pydist.shell.channel import Collective

_Request = tuple[int, int, int]
"""A page's origin, and its leg and number there."""


def _by_key(pages: Mapping[int, list[Page]]) -> dict[PageKey, Page]:
    return {(leg, number): x for leg, its in pages.items() for number, x in enumerate(its)}


def _due(links: Mapping[int, list[int]], counts: Mapping[int, int]) -> dict[int, list[int]]:
    return {peer: due for peer, legs in links.items() if (due := [x for x in legs if counts[x]])}


@dataclass
class _Staged:
    run: RunTensors
    samples: Samples | None
    wanted: dict[PageKey, _Request]
    owed: list[tuple[int, PageKey]]
    """Whole pages that this rank must send, each with its receiver."""


@dataclass
class _Tally:
    """Of the last run."""

    sent_bytes: int = 0
    messages: int = 0
    peers: set[int] = field(default_factory=set)

    def count(self, sends: list[tuple[int, Tensor]]) -> list[tuple[int, Tensor]]:
        self.sent_bytes += sum(tensor.nbytes for _, tensor in sends)
        self.messages += len(sends)
        self.peers.update(peer for peer, _ in sends)
        return sends


class Patching:
    """One rank's part, kept from run to run."""

    def __init__(self, staging_bytes: int) -> None:
        self._staging_bytes, self._page_bytes = staging_bytes, 0
        self._signature: object = None
        self._staged: _Staged | None = None
        self._reading, self._is_spoilt = threading.Lock(), False
        self._tally = _Tally()

    @property
    def is_staged(self) -> bool:
        """The same on all ranks. If not, the run is dense."""
        return self._staged is not None

    def expect(self) -> None:
        """Before `stage`, in the thread that may call `invalidate`."""
        self._staged, self._is_spoilt, self._tally = None, False, _Tally()

    def invalidate(self) -> None:
        """The destination is about to change or to go. Once this returns, it is not read."""
        with self._reading:
            self._is_spoilt = True

    def _lay_out(self, run: RunTensors, page_bytes: int) -> None:
        flows = run.work.flows
        self._page_bytes, self._hops = (
            page_bytes,
            (legs_by_hop(flows.sent), legs_by_hop(flows.received)),
        )
        self._incoming = pages_of(flows.received, page_bytes)
        self._own = pages_of(flows.sent[~np.isin(flows.sent.leg, flows.received.leg)], page_bytes)
        self._snapshot = Snapshot(_by_key(self._own))
        self._bench, self._signature = Workbench(page_bytes, self._staging_bytes), None

    def _compile(self, run: RunTensors) -> None:
        scratch, (read, written) = Scratch(4 * self._page_bytes), run.work.flows.kept
        self.encoding = encoding_for(run, scratch)
        self._snapshot.compile(self.encoding, run.source, self._bench)
        self._patcher = Patcher(_by_key(self._incoming), run.target, self._bench, scratch)
        views = [read.views, written.views, *([] if read.places is None else [read.places])]
        self._keep = self.encoding.reader(views, (run.source, run.target), CAST)
        self._signature = run.signature

    def _pass_on(self, channel: Collective, turn: int, parcels: dict[int, Parcel]) -> None:
        """Step by step, so that a relay has each parcel before it must send it."""
        counts = {leg: len(in_turn(x, turn)) for leg, x in (self._own | self._incoming).items()}
        for step in sorted({*self._hops[0], *self._hops[1]}):
            going, coming = (_due(hops.get(step, {}), counts) for hops in self._hops)
            sends = []
            for peer, legs in going.items():
                data = bytearray().join(chain.from_iterable(parcels[x].chunks() for x in legs))
                sends.append((peer, torch.frombuffer(data, dtype=torch.uint8)))
            lengths = [(peer, torch.tensor([len(x)], device=CPU)) for peer, x in sends]
            sizes = {peer: torch.zeros(1, dtype=torch.int64, device=CPU) for peer in coming}
            channel.swap(self._tally.count(lengths), sizes.items())
            pages = {peer: [counts[x] for x in legs] for peer, legs in coming.items()}
            for peer, size in sizes.items():
                if not 0 < size <= most_bytes(sum(pages[peer]), self._page_bytes):
                    raise RankError(
                        f"rank {peer} announced {int(size)} bytes of patches", ranks=[peer]
                    )
            got = {x: torch.empty(int(n), dtype=torch.uint8, device=CPU) for x, n in sizes.items()}
            channel.swap(self._tally.count(sends), got.items())
            for peer, message in got.items():
                parcels |= zip(
                    coming[peer], parcels_in(as_array(message).data, pages[peer]), strict=True
                )
            self._tally.peers.update(coming)

    def _take_turn(
        self, channel: Collective, run: RunTensors, turn: int
    ) -> dict[PageKey, _Request]:
        """Returns the pages that must come whole."""

        def read(copier: Copier, buffer: Memory) -> None:
            with self._reading:
                if not self._is_spoilt:
                    copier.run(run.target, buffer)

        own = {leg: [(leg, n) for n in in_turn(x, turn)] for leg, x in self._own.items()}
        made = self._snapshot.advance([*chain(*own.values())], run.source)
        parcels = {
            leg: Parcel(channel.rank, leg, [made[x] for x in keys]) for leg, keys in own.items()
        }
        self._pass_on(channel, turn, parcels)
        entries = {
            (leg, number): parcels[leg].entries[at]
            for leg, pages in self._incoming.items()
            for at, number in enumerate(in_turn(pages, turn))
        }
        keys = self._patcher.check(entries, read)
        return {(leg, n): (parcels[leg].origin, parcels[leg].leg, n) for leg, n in keys}

    def stage(self, channel: Collective, run: RunTensors) -> None:
        """Collective."""
        with channel.all_or_raise() as ballot:
            ballot.vote("page", page_bytes_for(self._staging_bytes))
        with channel.all_or_raise():
            if (page_bytes := min(ballot.values("page", int))) != self._page_bytes:
                self._lay_out(run, page_bytes)
            if run.signature != self._signature:
                self._compile(run)
        self._tally.sent_bytes += prepare_encoding(channel, self.encoding, run)
        with channel.abort_on_error():
            self._snapshot.rewind()
            self._patcher.forget()
            with self._reading:
                staged = _Staged(run, None if self._is_spoilt else Samples(run.dst.memory), {}, [])
                wait_for_streams(run.accelerators, channel.timeout)
            for turn in range(TURNS):
                staged.wanted |= self._take_turn(channel, run, turn)
        whole_bytes = sum(self._patcher.pages[key].nbytes for key in staged.wanted)
        totals = np.sum(channel.gather((whole_bytes, self._snapshot.nbytes), tuple[int, int]), 0)
        if 2 * totals[0] > totals[1]:
            self._patcher.forget()
            return
        if totals[0]:
            for rank, requests in enumerate(
                channel.gather([*staged.wanted.values()], list[_Request])
            ):
                staged.owed += [
                    (rank, (leg, n)) for origin, leg, n in requests if origin == channel.rank
                ]
        self._staged = staged

    def _fetch(self, channel: Collective, staged: _Staged) -> None:
        sends = [(rank, self._snapshot.held[key]) for rank, key in staged.owed]
        pending, buffer = channel.post(self._tally.count(sends), send=True), self._bench.buffers[0]
        for key, (origin, _, _) in staged.wanted.items():
            channel.swap([], [(origin, buffer.tensors[0][: self._patcher.pages[key].nbytes])])
            self._patcher.write(key, buffer, staged.run.target)
        channel.wait(pending)

    def apply(self, channel: Collective, now: RunTensors) -> RunTensors | None:
        """Collective. Returns the staged run, unless any destination has changed since."""
        staged, self._staged = self._staged, None
        assert staged is not None
        with channel.all_or_raise() as ballot:
            found, expected = now.dst.memory, staged.run.dst.memory
            is_same = found.addresses == expected.addresses and found.strided == expected.strided
            if self._is_spoilt or not (is_same and staged.samples and not staged.samples.changed()):
                ballot.vote("spoilt", True)
        if ballot.values("spoilt", bool):
            self._patcher.forget()
            return None
        with channel.abort_on_error():
            Program.begin(run := staged.run)
            self._patcher.apply(run.target)
            self._fetch(channel, staged)
            self._keep.run(run.source, run.target)
            Program.end(run)
            wait_for_streams(run.accelerators, channel.timeout)
        return run

    def confirm(self, dense: ReshardReport, *, is_patched: bool) -> ReshardReport:
        """Every receiver now holds the snapshot's values, however they came."""
        snapshot, (sent_bytes, messages, peers) = self._snapshot, astuple(self._tally)
        snapshot.confirm()
        report = replace(
            dense,
            staging_bytes=dense.staging_bytes + self._bench.nbytes + self.encoding.scratch.nbytes,
            messages=messages + dense.messages * (not is_patched),
            wire_bytes=sent_bytes + dense.wire_bytes * (not is_patched),
            changed_share=snapshot.changed_bytes / snapshot.nbytes if snapshot.nbytes else None,
        )
        if not is_patched:
            return report
        routes = dict.fromkeys(sorted(peers), GLOO.name)
        return replace(report, shared_peers=(), p2p_peers=tuple(routes), routes=routes)
