"""Windows: what a rank keeps of a tensor, as ranges along each dim.

The second half of the file works out the window that DTensor's placements give a rank.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from pydist.core.errors import PydistError
from pydist.core.geometry.partition import chunk
from pydist.core.values import Count, Degree

Ranges: TypeAlias = tuple[tuple[int, int], ...]
"""The intervals of one dim that a rank keeps. It concatenates them in this order."""
Window: TypeAlias = tuple[Ranges, ...]
"""The ranges of each dim of a tensor."""


def whole_window(shape: Sequence[int]) -> Window:
    """The window that keeps all of a tensor."""
    return tuple(((0, size),) for size in shape)


def with_ranges(window: Window, dim: int, ranges: Iterable[tuple[int, int]]) -> Window:
    """`window` with other ranges for one dim."""
    return (*window[:dim], tuple(ranges), *window[dim + 1 :])


def window_shape(window: Window) -> tuple[int, ...]:
    """The shape of the tensor that a window keeps."""
    return tuple(sum(high - low for low, high in ranges) for ranges in window)


def slice_ranges(ranges: Ranges, begin: int, end: int) -> Ranges:
    """The ranges that make up the slice `[begin, end)` of the concatenation of `ranges`."""
    kept = []
    for low, high in ranges:
        kept.append((low + max(begin, 0), min(high, low + end)))
        # From here on, the slice is counted from the start of the next range.
        begin -= high - low
        end -= high - low
    return merge_ranges(kept)


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Drop empty ranges and join touching ones, so that equal selections compare equal."""
    merged: list[tuple[int, int]] = []
    for low, high in ranges:
        if low >= high:
            continue
        if merged and merged[-1][1] == low:
            merged[-1] = (merged[-1][0], high)
        else:
            merged.append((low, high))
    return tuple(merged)


def pad_ranges(ranges: Ranges, size: int, multiple: int) -> Ranges:
    """Pad each range of a dim of this `size` to a multiple of `multiple`.

    Indices from `size` on are past the end of the dim, and stand for padding.
    """
    with_padding = []
    for low, high in ranges:
        padding = -(high - low) % multiple
        with_padding += [(low, high), (size, size + padding)]
    return merge_ranges(with_padding)


def ranges_with_offsets(ranges: Ranges) -> list[tuple[int, int, int]]:
    """Each range's two bounds, and the offset at which it begins in the concatenation."""
    located = []
    offset = 0
    for low, high in ranges:
        located.append((low, high, offset))
        offset += high - low
    return located


class ShardPlacement(NamedTuple):
    """DTensor's `Shard` as plain data: a dim is chunked over a mesh axis, as by `torch.chunk`."""

    dim: Count
    axis: Count
    """The mesh axis. A rank's coordinate on it picks the rank's chunk."""
    parts: Degree
    """The size of that axis."""
    sections: Degree = 1
    """The dim is first chunked into this many sections, and a rank keeps its chunk of each."""


def in_order_applied(placements: Sequence[ShardPlacement]) -> tuple[ShardPlacement, ...]:
    """Reorder a DTensor's placements, from the mesh's order to that in which they cut the tensor.

    On input, `sections` is `_StridedShard`'s split factor. FSDP2 over TP marks its own axis as
    strided, to say that the later axes cut that dim first. Such a placement moves behind those, and
    becomes a plain one.
    """
    applied: list[ShardPlacement] = []
    for placement in reversed(placements):
        later_parts = math.prod(later.parts for later in applied if later.dim == placement.dim)
        if placement.sections == 1 or later_parts == 1:
            applied.insert(0, placement)
        elif placement.sections == later_parts:
            applied.append(placement._replace(sections=1))
        else:
            raise PydistError(
                f"a strided shard with split factor {placement.sections} lies over {later_parts} "
                f"other shards of dim {placement.dim}, which pydist cannot express"
            )
    return tuple(applied)


def placed_window(
    coordinates: Sequence[int], placements: Sequence[ShardPlacement], shape: Sequence[int]
) -> Window:
    """The window of the rank at these mesh coordinates. `placements` are in the order applied."""
    window = tuple(map(merge_ranges, whole_window(shape)))
    for dim, axis, parts, sections in placements:
        size = window_shape(window)[dim]
        kept: list[tuple[int, int]] = []
        for section in range(min(sections, size)):
            section_begin, section_end = chunk(size, sections, section)
            begin, end = chunk(section_end - section_begin, parts, coordinates[axis])
            kept += slice_ranges(window[dim], section_begin + begin, section_begin + end)
        window = with_ranges(window, dim, merge_ranges(kept))
    return window
