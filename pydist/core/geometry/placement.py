"""DTensor placements as plain data, and the window that they give a rank."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pydist.core.errors import PydistError
from pydist.core.geometry.partition import chunk
from pydist.core.geometry.windows import Window, along, everything, take, tidy, window_shape
from pydist.core.values import Count, Degree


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
