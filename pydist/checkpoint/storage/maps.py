"""Files as ranges of addresses, so that a stored tensor is a view and is never put together.

The system fills the map of a file on a disk as it is read. Nothing does so for a bucket's file, so
whoever reads a map first *fetches* the spans that they will read, and *releases* them afterwards.
Only what is fetched and not yet released takes memory. On a disk, both calls do nothing.
"""

import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from pydist.core.geometry.partition import ceil_div, round_up
from pydist.core.geometry.views import Ints, repeat_with_index

Request: TypeAlias = Callable[[], None]
"""A read that is yet to be made, in any thread."""
BlockCheck: TypeAlias = Callable[[Ints], None]
"""Raises unless the blocks with those numbers, which have just arrived, are undamaged."""

REQUEST_BYTES = 8 << 20
"""The most that one request reads or writes."""
_MAP_NORESERVE = 0x4000
"""Python's mmap module lacks it. Without it, Linux refuses a map that is larger than memory."""
_MADV_POPULATE_WRITE = 23
"""Makes many pages at once, which costs far less than a fault for each."""
_LARGEST_GAP_BYTES = 256 << 10
"""A gap of this size takes about as long to read as one more request takes."""
_SPARE_SHARE = 0.02
"""How much more than the wanted bytes is read, in gaps, to save requests."""


def spans_of(ranges: Sequence[range]) -> Ints:
    """Ranges of bytes as *spans*: an array with a begin and an end in each row."""
    return np.array([(span.start, span.stop) for span in ranges], np.int64).reshape(-1, 2)


def blocks_in(spans: Ints, block_bytes: int) -> Ints:
    """The numbers of the blocks that have any of those bytes, each once and in rising order."""
    spans = spans[spans[:, 1] > spans[:, 0]]
    spans = spans[np.argsort(spans[:, 0])]
    ends = np.maximum.accumulate(-(-spans[:, 1] // block_bytes))
    firsts = spans[:, 0] // block_bytes
    firsts[1:] = np.maximum(firsts[1:], ends[:-1])
    span, step = repeat_with_index(ends - firsts)
    return firsts[span] + step


class FileMap:
    """A file that the system has mapped. Writing to it kills the process."""

    is_remote = False

    def __init__(self, data: NDArray[np.uint8]) -> None:
        self.data = data

    def requests_for(self, spans: Ints) -> list[Request]:
        """Begin to fetch spans. They may be read once these requests and all before have ended."""
        return []

    def release(self, spans: Ints) -> None:
        """Undo one fetch of these very spans, and free the blocks that no other fetch holds."""


class RemoteMap(FileMap):
    """Addresses for a file in a bucket. What has not been fetched reads as zeros.

    One thread makes all the calls. Only the requests may run in others.

    Args:
        nbytes: The file's size.
        read: Gives so many of the file's bytes from an offset on, or raises.
    """

    is_remote = True

    def __init__(self, nbytes: int, read: Callable[[int, int], memoryview]) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        self._memory = mmap.mmap(-1, round_up(max(nbytes, 1), mmap.PAGESIZE), flags)
        super().__init__(np.frombuffer(self._memory, np.uint8, nbytes))
        self._read = read
        self.check_blocks(mmap.PAGESIZE, lambda numbers: None)

    def check_blocks(self, block_bytes: int, check: BlockCheck) -> None:
        """Fetch in blocks of that size, and check each one. Nothing may have been fetched yet."""
        self._block_bytes = round_up(block_bytes, mmap.PAGESIZE)
        self._checked_per_block = self._block_bytes // block_bytes
        self._checked_count = ceil_div(len(self.data), block_bytes)
        self._check = check
        self._holds = np.zeros(ceil_div(len(self.data), self._block_bytes), np.int32)
        """For each block, the number of fetches that have not released it."""

    def requests_for(self, spans: Ints) -> list[Request]:
        blocks = blocks_in(spans, self._block_bytes)
        missing = blocks[self._holds[blocks] == 0]
        self._holds[blocks] += 1
        return [partial(self._download, group) for group in self._group_into_requests(missing)]

    def release(self, spans: Ints) -> None:
        blocks = blocks_in(spans, self._block_bytes)
        self._holds[blocks] -= 1
        for begin, end in self._runs(blocks[self._holds[blocks] == 0]):
            self._memory.madvise(mmap.MADV_DONTNEED, begin, end - begin)

    def _runs(self, blocks: Ints) -> list[tuple[int, int]]:
        """Where each run of consecutive blocks begins and ends, in bytes."""
        if not len(blocks):
            return []
        breaks = np.flatnonzero(np.diff(blocks) > 1)
        begins = blocks[np.append(0, breaks + 1)] * self._block_bytes
        ends = (blocks[np.append(breaks, -1)] + 1) * self._block_bytes
        return list(zip(begins.tolist(), np.minimum(ends, len(self.data)).tolist(), strict=True))

    def _group_into_requests(self, blocks: Ints) -> list[Ints]:
        """Divide blocks among requests, which read across the smallest gaps between them."""
        if not len(blocks):
            return []
        gaps = np.diff(blocks) - 1
        breaks = np.flatnonzero(gaps)
        breaks = breaks[np.argsort(gaps[breaks], kind="stable")]
        is_affordable = np.cumsum(gaps[breaks]) <= _SPARE_SHARE * len(blocks)
        is_bridged = is_affordable & (gaps[breaks] * self._block_bytes <= _LARGEST_GAP_BYTES)

        groups = []
        for stretch in np.split(blocks, np.sort(breaks[~is_bridged]) + 1):
            nbytes = (int(stretch[-1] - stretch[0]) + 1) * self._block_bytes
            groups += np.array_split(stretch, min(ceil_div(nbytes, REQUEST_BYTES), len(stretch)))
        return groups

    def _download(self, blocks: Ints) -> None:
        """Read blocks with one request. The gaps between them are dropped, as nobody holds them."""
        runs = self._runs(blocks)
        first = runs[0][0]
        received = np.frombuffer(self._read(first, runs[-1][1] - first), np.uint8)
        for begin, end in runs:
            with suppress(OSError):  # Linux has had this since 5.14.
                self._memory.madvise(_MADV_POPULATE_WRITE, begin, end - begin)
            self.data[begin:end] = received[begin - first : end - first]

        # Memory is freed by the page, which may have several of the blocks that are checked.
        steps = np.arange(self._checked_per_block)
        checked = (blocks[:, None] * self._checked_per_block + steps).ravel()
        self._check(checked[checked < self._checked_count])
