"""What travels as patches, cut into pages that both ends of a link, and every relay, find alike.

A leg has the same boxes on all its hops, so it is kept and encoded once, and passed on as it is.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pydist.core.dtypes import ITEMSIZES, NAMES, itemsize
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Ints, Views, cut_stream, groups
from pydist.core.planning.rank_work import Flow

LARGEST_PAGE_BYTES = 1 << 20
TURNS = 16
"""A leg travels in so many parts, so that one is checked while the next is encoded."""
_EXPONENTS = {
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz"], (3, 4)),
    **dict.fromkeys(["float8_e5m2", "float8_e5m2fnuz"], (2, 5)),
    "float16": (10, 5),
    "bfloat16": (7, 8),
    "float32": (23, 8),
    "float64": (52, 8),
}
"""The lowest bit of each, and how many count."""


def form_of(dtype: int) -> tuple[int, int, int]:
    """As the codec has it. A complex128 is two words."""
    return min(int(ITEMSIZES[dtype]), 8), *_EXPONENTS.get(NAMES[dtype], (0, 0))


def page_bytes_for(staging_bytes: int) -> int:
    """Where every word changes, the codec needs some 16 times a page."""
    return min(max(staging_bytes // 4096, 1) * 64, LARGEST_PAGE_BYTES)


def patch_share(changed: float, dtype: str) -> float:
    """The patches' bytes over the dense ones, if a small step changes that share of the values.

    The bytes for each change are fitted to AdamW steps of SmolLM2 in bfloat16.
    """
    if changed > 0.5:
        return 1
    change_bytes = 0.49 + 0.076 * math.log2(1 / changed) if changed else 0
    return changed * max(change_bytes, 0.75) / itemsize(dtype) + 12 / LARGEST_PAGE_BYTES


class Page(NamedTuple):
    """Values of one dtype."""

    live: Views
    packed: Views
    """Where those lie in the page."""
    places: list[Views]
    form: tuple[int, int, int]
    nbytes: int


def _group_starts(*keys: Ints) -> Ints:
    return np.flatnonzero(np.any([np.diff(key, prepend=-1) != 0 for key in keys], axis=0))


def pages_of(flow: Flow, page_bytes: int) -> dict[int, list[Page]]:
    """By leg."""
    _, firsts, leg = np.unique(flow.leg, return_index=True, return_inverse=True)
    flow = flow[(flow.peer == flow.peer[firsts][leg]) & (flow.step == flow.step[firsts][leg])]
    flow = flow[np.lexsort((flow.wire, flow.leg))]
    starts, begin = _group_starts(flow.leg, flow.wire), np.cumsum(flow.nbytes) - flow.nbytes
    counts = -(-np.add.reduceat(flow.nbytes, starts) // page_bytes)
    shifts = (np.cumsum(counts) - counts) * page_bytes - begin[starts]
    begin += shifts.repeat(np.diff(starts, append=len(begin)))
    sides = [flow.views, Views.packed(0, flow.wire, begin, flow.views.shape)]
    sides += [] if flow.places is None else [flow.places]
    number, sides = cut_stream(
        begin // ITEMSIZES[flow.wire], page_bytes // ITEMSIZES[flow.wire], *sides
    )
    sides[1].offset[:] %= page_bytes
    pages: dict[int, list[Page]] = {}
    for leg_, (_, index) in zip(
        flow.leg[starts].repeat(counts).tolist(), groups(number), strict=True
    ):
        live, packed, *places = (side[index] for side in sides)
        pages.setdefault(leg_, []).append(
            Page(live, packed, places, form_of(int(packed.dtype[0])), int(packed.nbytes.sum()))
        )
    return pages


def in_turn(pages: list[Page], turn: int) -> range:
    """The numbers of those that travel then."""
    return range(turn * len(pages) // TURNS, (turn + 1) * len(pages) // TURNS)


def legs_by_hop(flow: Flow) -> dict[int, dict[int, list[int]]]:
    """By step and then by peer, in the order that both ends know."""
    found: dict[int, dict[int, list[int]]] = {}
    rows = zip(flow.step.tolist(), flow.peer.tolist(), flow.leg.tolist(), strict=True)
    for step, peer, leg in dict.fromkeys(rows):
        found.setdefault(step, {}).setdefault(peer, []).append(leg)
    return found


_HEAD, _ENTRY = struct.Struct("<II"), struct.Struct("<QI")
_WHOLE = 0xFFFF_FFFF


class Entry(NamedTuple):
    digest: int
    """Of the new page."""
    patch: bytes | None
    """None where it would not pay."""


class Parcel(NamedTuple):
    origin: int
    leg: int
    """By the origin's numbers."""
    entries: list[Entry]

    def chunks(self) -> Iterator[bytes]:
        yield _HEAD.pack(self.origin, self.leg)
        for digest, patch in self.entries:
            yield _ENTRY.pack(digest, _WHOLE if patch is None else len(patch))
            yield patch or b""


def most_bytes(pages: int, page_bytes: int) -> int:
    return pages * (_HEAD.size + _ENTRY.size + page_bytes)


def parcels_in(message: memoryview, pages: Sequence[int]) -> Iterator[Parcel]:
    """`pages` has the number that each should have."""
    at = 0
    try:
        for count in pages:
            (origin, leg), at = _HEAD.unpack_from(message, at), at + _HEAD.size
            parcel = Parcel(origin, leg, [])
            for _ in range(count):
                (digest, size), at = _ENTRY.unpack_from(message, at), at + _ENTRY.size
                patch = None if size == _WHOLE else bytes(message[at : at + size])
                parcel.entries.append(Entry(digest, patch))
                at += len(patch or b"")
            yield parcel
    except struct.error:
        raise PydistError("a message of patches is cut short") from None
