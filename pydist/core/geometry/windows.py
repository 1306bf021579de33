"""Windows: what a rank keeps of a tensor, as ranges along each dim."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from pydist.core.errors import PydistError
from pydist.core.geometry.partition import chunk
from pydist.core.values import Count, Degree

Ranges: TypeAlias = tuple[tuple[int, int], ...]
Window: TypeAlias = tuple[Ranges, ...]
"""For each dim of a tensor, the intervals that a rank keeps and joins in that order."""


def everything(shape: Sequence[int]) -> Window:
    return tuple(((0, size),) for size in shape)


def along(window: Window, dim: int, ranges: Iterable[tuple[int, int]]) -> Window:
    """`window` with other ranges for one dim."""
    return (*window[:dim], tuple(ranges), *window[dim + 1 :])


def take(ranges: Ranges, begin: int, end: int) -> Ranges:
    """The part `[begin, end)` of the joined ranges."""
    kept = []
    for low, high in ranges:
        kept.append((low + max(begin, 0), min(high, low + end)))
        begin, end = begin - (high - low), end - (high - low)
    return tidy(kept)


def tidy(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Drop empty ranges and join touching ones, so that equal selections compare equal."""
    kept: list[tuple[int, int]] = []
    for low, high in ranges:
        if low < high:
            kept.append((kept.pop()[0] if kept and kept[-1][1] == low else low, high))
    return tuple(kept)


def padded(ranges: Ranges, size: int, multiple: int) -> Ranges:
    """Round each range up to a multiple, with places past the end of a dim of this size."""
    return tidy(
        part
        for low, high in ranges
        for part in ((low, high), (size, size + (low - high) % multiple))
    )


def window_shape(window: Window) -> tuple[int, ...]:
    return tuple(sum(high - low for low, high in ranges) for ranges in window)


def placed(ranges: Ranges) -> list[tuple[int, int, int]]:
    """Each range, with where it begins once they are joined."""
    begins = accumulate((high - low for low, high in ranges), initial=0)
    return [(low, high, at) for (low, high), at in zip(ranges, begins, strict=False)]


class Cut(NamedTuple):
    """Shard `dim` over a mesh axis, as `torch.chunk` does."""

    dim: Count
    axis: Count
    """Which of a rank's coordinates picks the chunk."""
    parts: Degree
    sections: Degree = 1
    """Chunk the dim into this many sections first, and take a chunk of each."""


def in_order_applied(cuts: Sequence[Cut]) -> tuple[Cut, ...]:
    """Turn cuts in mesh order, with `_StridedShard`'s split factor as `sections`, into plain ones.

    FSDP2 over TP marks its own axis as strided, to say that the later axes cut that dim first.
    """
    applied: list[Cut] = []
    for cut in reversed(cuts):
        later = math.prod(other.parts for other in applied if other.dim == cut.dim)
        if cut.sections == 1 or later == 1:
            applied.insert(0, cut)
        elif cut.sections == later:
            applied.append(cut._replace(sections=1))
        else:
            raise PydistError(
                f"a strided shard with split factor {cut.sections} lies over {later} other "
                f"shards of dim {cut.dim}, which pydist cannot express"
            )
    return tuple(applied)


def placed_window(coordinates: Sequence[int], cuts: Sequence[Cut], shape: Sequence[int]) -> Window:
    window = tuple(map(tidy, everything(shape)))
    for dim, axis, parts, sections in cuts:
        size, kept = window_shape(window)[dim], list[tuple[int, int]]()
        for section in range(min(sections, size)):
            first, last = chunk(size, sections, section)
            begin, end = chunk(last - first, parts, coordinates[axis])
            kept += take(window[dim], first + begin, first + end)
        window = along(window, dim, tidy(kept))
    return window
