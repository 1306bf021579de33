"""What travels as patches, cut into pages that both ends of a link, and every relay, find alike.

A leg has the same boxes on all its hops, so it is kept and encoded once, and passed on as it is.
"""

import math
from typing import NamedTuple

import numpy as np

from pydist.core.dtypes import ITEMSIZES, NAMES, itemsize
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
