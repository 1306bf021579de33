"""The blocks of a published tensor, by which a rank reads and checks only its own rows.

A manifest has one digest for a whole tensor. That digest is a sum over the tensor's words, so it is
also the sum of the digests of the tensor's *blocks*. Beside each file of tensors or patches lies a
*block table*, with each block's digest and with where the block's bytes or records end. A reader
adds a tensor's entries up, and so checks them against the manifest.

A table is only a help. Without one, a reader fetches and checks the whole tensor.

A tensor is cut into a power of two of equal blocks, so that the shards of 2, 4 or 8 ranks end where
blocks do. A patch's blocks are its pages, and each costs some 60 bytes. So they are larger than an
anchor's, and each is made of whole blocks of the anchor.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import numpy as np

from pydist.core.geometry.partition import round_up
from pydist.core.geometry.views import Ints, repeat_with_index
from pydist.core.planning.pages import LARGEST_PAGE_BYTES

BLOCK_ENTRY = np.dtype([("digest", "<u8"), ("end_bytes", "<u8")])
"""A row of a table. `end_bytes` counts from the start of the tensor's part of the file."""

_USUAL_BLOCKS = 64
"""A tensor has more only if its blocks would otherwise be larger than a page may be."""
_LEAST_ANCHOR_BLOCK_BYTES = 64 << 10
_LEAST_PATCH_BLOCK_BYTES = 256 << 10
_LARGEST_ITEM_BYTES = 16


def table_name(file_name: str) -> str:
    """The name of a file's block table."""
    return f"blocks-{file_name.rpartition('.')[0]}.table"


@lru_cache(1024)
def block_bounds(tensor_bytes: int, *, of_patch: bool) -> tuple[int, ...]:
    """The byte at which each of a tensor's blocks begins, and then the tensor's size."""
    least_bytes = _LEAST_PATCH_BLOCK_BYTES if of_patch else _LEAST_ANCHOR_BLOCK_BYTES
    count = 1
    while count < _USUAL_BLOCKS and tensor_bytes >= 2 * count * least_bytes:
        count *= 2
    while tensor_bytes > count * LARGEST_PAGE_BYTES:
        count *= 2
    begins = (tensor_bytes * block // count for block in range(count))
    return (*(round_up(begin, _LARGEST_ITEM_BYTES) for begin in begins), tensor_bytes)


def blocks_of(tensors_bytes: Ints, *, of_patch: bool) -> tuple[Ints, Ints, Ints]:
    """How many blocks each of some tensors has; and where each block begins and ends in its own."""
    sizes, size_numbers = np.unique(tensors_bytes, return_inverse=True)
    bounds_by_size = [block_bounds(size, of_patch=of_patch) for size in sizes.tolist()]
    lengths = np.array(list(map(len, bounds_by_size)), np.int64)
    bounds = np.fromiter(chain.from_iterable(bounds_by_size), np.int64)

    counts = lengths[size_numbers] - 1
    tensors, blocks = repeat_with_index(counts)
    positions = (np.cumsum(lengths) - lengths)[size_numbers[tensors]] + blocks
    return counts, bounds[positions], bounds[positions + 1]


def blocks_over(bounds: Sequence[int], span: range) -> range:
    """The numbers of the blocks that a range of a tensor's bytes touches."""
    if not span:
        return range(0)
    return range(bisect_right(bounds, span.start) - 1, bisect_left(bounds, span.stop))
