"""How legs travel as patches: cut into pages, whose patches are framed as parcels.

A *page* is up to 1 MiB of a leg, and has one patch. A *parcel* is the patches of some of a leg's
pages as they travel. A leg has the same boxes on all its hops, so both ends of a link and every
relay find the same pages. A page is kept and encoded once, and its patch is passed on as it is.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from pydist.core.dtypes import ITEMSIZES, NAMES, itemsize
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Ints, Views, cut_stream, indices_by_key
from pydist.core.planning.rank_work import Flow

LARGEST_PAGE_BYTES = 1 << 20
TURNS = 16
"""A leg travels in this many parcels, so that one is checked while the next is encoded."""

_EXPONENT_BITS = {
    "float8_e4m3fn": (3, 4),
    "float8_e4m3fnuz": (3, 4),
    "float8_e5m2": (2, 5),
    "float8_e5m2fnuz": (2, 5),
    "float16": (10, 5),
    "bfloat16": (7, 8),
    "float32": (23, 8),
    "float64": (52, 8),
}
"""For each floating dtype, the lowest bit of its exponent, and how many bits the codec uses."""

_PARCEL_HEADER = struct.Struct("<II")
"""The rank that made the patches, and its number for the leg."""
_PAGE_HEADER = struct.Struct("<QI")
"""The digest of the new page, and the length of the patch that follows, or _NO_PATCH."""
_NO_PATCH = 0xFFFF_FFFF


def form_of(dtype: int) -> tuple[int, int, int]:
    """A dtype as the codec sees it: a word's bytes, and its exponent's lowest bit and bit count."""
    word_bytes = min(int(ITEMSIZES[dtype]), 8)  # A complex128 is two words.
    lowest_bit, bit_count = _EXPONENT_BITS.get(NAMES[dtype], (0, 0))
    return word_bytes, lowest_bit, bit_count


def page_bytes_for(staging_bytes: int) -> int:
    """The size of a page: a 64th of the staging, as a multiple of 64 bytes.

    Where every word changes, the codec needs some 16 times the size of a page.
    """
    return min(max(staging_bytes // 4096, 1) * 64, LARGEST_PAGE_BYTES)


def patch_share(changed: float, dtype: str) -> float:
    """The patches' bytes over the dense bytes, if a small step changes that share of the values.

    The bytes for each change are fitted to AdamW steps of SmolLM2 in bfloat16.
    """
    if changed > 0.5:
        return 1
    fitted_bytes = 0.49 + 0.076 * math.log2(1 / changed) if changed else 0
    bytes_per_change = max(fitted_bytes, 0.75)
    return changed * bytes_per_change / itemsize(dtype) + _PAGE_HEADER.size / LARGEST_PAGE_BYTES


PageKey: TypeAlias = tuple[int, int]
"""A rank's number for a leg, and the number of a page in that leg."""


class Page(NamedTuple):
    """Some values of a leg that have one dtype, and are patched together."""

    live: Views
    """Where the values lie in the rank's local tensors."""
    packed: Views
    """Where they lie in the page."""
    places: list[Views]
    """The places of the live views, as in `Scaling`. It is empty if the flow has none."""
    form: tuple[int, int, int]
    """The dtype, as `form_of` gives it."""
    nbytes: int


def _one_hop_of_each_leg(flow: Flow) -> Flow:
    """The transfers of each leg's first hop. Its other hops repeat the same boxes."""
    _, first_transfer, leg = np.unique(flow.leg, return_index=True, return_inverse=True)
    first_of_leg = first_transfer[leg]
    return flow[(flow.peer == flow.peer[first_of_leg]) & (flow.step == flow.step[first_of_leg])]


def _section_starts(flow: Flow) -> Ints:
    """The transfers at which the leg or the dtype changes."""
    is_new_leg = np.diff(flow.leg, prepend=-1) != 0
    is_new_dtype = np.diff(flow.wire, prepend=-1) != 0
    return np.flatnonzero(is_new_leg | is_new_dtype)


def pages_of(flow: Flow, page_bytes: int) -> dict[int, list[Page]]:
    """The pages of each leg in a flow."""
    flow = _one_hop_of_each_leg(flow)
    flow = flow[np.lexsort((flow.wire, flow.leg))]

    # A section is a leg's transfers of one dtype. Lay all end to end, each section on a new page.
    nbytes = flow.nbytes
    starts = _section_starts(flow)
    page_counts = -(-np.add.reduceat(nbytes, starts) // page_bytes)
    first_page = np.cumsum(page_counts) - page_counts
    begin_bytes = np.cumsum(nbytes) - nbytes
    section_shift = first_page * page_bytes - begin_bytes[starts]
    begin_bytes += section_shift.repeat(np.diff(starts, append=len(begin_bytes)))

    sides = [flow.views, Views.packed(0, flow.wire, begin_bytes, flow.views.shape)]
    if flow.places is not None:
        sides.append(flow.places)
    itemsizes = ITEMSIZES[flow.wire]
    page_of_box, sides = cut_stream(begin_bytes // itemsizes, page_bytes // itemsizes, *sides)
    all_packed = sides[1]
    all_packed.offset[:] %= page_bytes

    pages: dict[int, list[Page]] = {}
    leg_of_page = flow.leg[starts].repeat(page_counts).tolist()
    for leg, (_, boxes) in zip(leg_of_page, indices_by_key(page_of_box), strict=True):
        live, packed, *places = (side[boxes] for side in sides)
        page = Page(live, packed, places, form_of(int(packed.dtype[0])), int(packed.nbytes.sum()))
        pages.setdefault(leg, []).append(page)
    return pages


def in_turn(pages: list[Page], turn: int) -> range:
    """The numbers of a leg's pages that travel in one of its TURNS."""
    return range(turn * len(pages) // TURNS, (turn + 1) * len(pages) // TURNS)


def legs_by_hop(flow: Flow) -> dict[int, dict[int, list[int]]]:
    """A flow's legs by step and then by peer, in the order that both ends know."""
    legs: dict[int, dict[int, list[int]]] = {}
    hops = zip(flow.step.tolist(), flow.peer.tolist(), flow.leg.tolist(), strict=True)
    for step, peer, leg in dict.fromkeys(hops):
        legs.setdefault(step, {}).setdefault(peer, []).append(leg)
    return legs


class PagePatch(NamedTuple):
    """What travels for one page."""

    digest: int
    """The digest of the page's new values."""
    patch: bytes | None
    """None where a patch would not pay, so that the values must travel whole."""


class Parcel(NamedTuple):
    """The patches of some of a leg's pages."""

    origin: int
    """The rank that made the patches."""
    leg: int
    """The origin's number for the leg."""
    entries: list[PagePatch]

    def chunks(self) -> Iterator[bytes]:
        """The parcel's bytes: its header, and then each page's header and patch."""
        yield _PARCEL_HEADER.pack(self.origin, self.leg)
        for digest, patch in self.entries:
            yield _PAGE_HEADER.pack(digest, _NO_PATCH if patch is None else len(patch))
            yield patch or b""


def most_parcel_bytes(pages: int, page_bytes: int) -> int:
    """The most bytes that the parcels of so many pages can have."""
    return pages * (_PARCEL_HEADER.size + _PAGE_HEADER.size + page_bytes)


def parcels_in(message: memoryview, pages: Sequence[int]) -> Iterator[Parcel]:
    """Parse a message into parcels. `pages` has the number of pages that each parcel has."""
    offset = 0
    try:
        for page_count in pages:
            origin, leg = _PARCEL_HEADER.unpack_from(message, offset)
            offset += _PARCEL_HEADER.size
            entries = []
            for _ in range(page_count):
                digest, patch_bytes = _PAGE_HEADER.unpack_from(message, offset)
                offset += _PAGE_HEADER.size
                patch = None
                if patch_bytes != _NO_PATCH:
                    patch = bytes(message[offset : offset + patch_bytes])
                    offset += len(patch)
                entries.append(PagePatch(digest, patch))
            yield Parcel(origin, leg, entries)
    except struct.error:
        raise PydistError("a message of patches is cut short") from None
