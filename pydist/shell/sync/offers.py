"""The sender's half of a direct pull: where its live tensors are, for peers that can map them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pydist.core.geometry.views import Views, groups
from pydist.core.planning.routing import share_gpu_memory
from pydist.shell.sync.survey import Survey
from pydist.shell.transports.regions import Kind, Region, region_of
from pydist.shell.transports.transport import PROBE_BYTES
from pydist.tensors.copying.memory import CPU, Memory
from pydist.tensors.copying.spans import Strided
from pydist.tensors.weights.binding import Bound


class Offer(NamedTuple):
    regions: list[Region]
    spans: list[tuple[int, int, int]]
    """Each buffer's region, offset and size."""
    strided: dict[int, Strided]
    views: list[list[int]]
    """The link's boxes, in those buffers."""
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


class Offers:
    def __init__(self, survey: Survey, rank: int, peers: Iterable[int]) -> None:
        flow, own = survey.streams[0].flow, survey.stations[rank]
        views = {peer: flow.views[index] for peer, index in groups(flow.peer)}
        self._views = {peer: views[peer] for peer in peers}
        self._reaches: dict[int, _Reach] = {}
        self._buffers: dict[_Reach, set[int]] = {}
        for peer in self._views:
            theirs = survey.stations[peer]
            reach = _Reach(own.process == theirs.process, share_gpu_memory(own, theirs))
            self._reaches[peer] = reach
            self._buffers.setdefault(reach, set()).update(views[peer].buffer.tolist())
        self._places: dict[_Reach, dict[int, _Place]] = {}
        self._addresses: tuple[int, ...] = ()
        self._signature: object = None
        self._samples: dict[_Reach, dict[int, _Place]] = {}
        """Of those places, one in each region."""
        self.are_stale = True
        """Whether tensors have moved since the peers were last told."""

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

    def make(self, peer: int, source: Bound) -> Offer | str | None:
        """As of the last look. Without an offer, the reason if the user may have expected one."""
        views, memory = Views(self._views[peer].rows.copy()), source.memory
        numbers, views.buffer[:] = np.unique(views.buffer, return_inverse=True)
        buffers, known = numbers.tolist(), self._places[self._reaches[peer]]
        regions, spans = dict[Region, int](), []
        for index in buffers:
            if not isinstance(place := known[index], tuple):
                if any(known[other] for other in buffers):
                    why = place or "it is not in shared memory, as others are"
                    return f"{source.label(index)} cannot be read directly, since {why}"
                return None
            number = regions.setdefault(place[0], len(regions))
            spans.append((number, place[1], memory.sizes_bytes[index]))
        strided = {new: memory.strided[x] for new, x in enumerate(buffers) if x in memory.strided}
        probe = memory.bytes(buffers[0])[:PROBE_BYTES].tolist()
        return Offer(list(regions), spans, strided, views.rows.tolist(), probe)
