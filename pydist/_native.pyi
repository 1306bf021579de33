"""The Rust module. rust/lib.rs has the overview, and each call names the file that explains it.

Tables are C-contiguous int64 arrays, and pairs are (source, destination). Bad input raises
`PydistError` before anything is written, except where a call says otherwise.
"""

from collections.abc import Sequence
from typing import Self, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

__all__ = [
    "Buffers",
    "Intervals",
    "Sheets",
    "Table",
    "add_products",
    "apply_patch",
    "apply_records",
    "block_digests",
    "cut_ranges",
    "digest",
    "digests",
    "first_fault",
    "largest",
    "legs",
    "locate",
    "make_patch",
    "make_records",
    "merge",
    "publish",
    "reaches",
    "scatter",
    "traffic",
]

_Ints: TypeAlias = NDArray[np.int64]
_Bytes: TypeAlias = NDArray[np.uint8]
_Factor: TypeAlias = NDArray[np.float32]
# The most threads to use, and whether to write past the cache.
_CopyOptions: TypeAlias = tuple[int, bool]
# A word's bytes, the lowest bit of its exponent, and the exponent's bits.
_WordFormat: TypeAlias = tuple[int, int, int]
_Positions: TypeAlias = NDArray[np.uint32]
# Each group's ranks, and rows of (kind, group, start, shape).
_BoxTable: TypeAlias = tuple[Sequence[Sequence[int]], _Ints]
# The source, the destination, wants, their names, rows of nodes and devices, and wave bytes.
_Job: TypeAlias = tuple[_BoxTable, _BoxTable, _Ints, Sequence[str], _Ints, int]

def merge(pairs: _Ints, out: _Ints) -> int:
    """Join touching intervals into `out`, and return how many rows that filled."""

def cut_ranges(ranges: _Ints) -> _Ints:
    """Cut rows of (begin, end, shape) into rows of (input row, start, shape): plan/boxes.rs."""

def first_fault(writes: _Ints, sizes: Sequence[int] | None) -> tuple[int, int, bool] | None:
    """The first (buffer, byte, is doubled) that is not written exactly once: plan/proof.rs."""

def legs(job: _Job, rank: int) -> list[_Ints]:
    """One rank's table of boxes and its table of hops: plan/legs.rs."""

def traffic(job: _Job, most_links: int) -> tuple[_Ints, _Ints, int, list[int] | None]:
    """The loads by rank, the first links, the number of links, and the busiest: plan/traffic.rs."""

def digest(words: _Bytes, unit: int, first: int) -> int:
    """The checksum of words of `unit` bytes, from position `first` on: digest.rs."""

def digests(of: Buffers, spans: _Ints, unit: int, threads: int) -> NDArray[np.uint64]:
    """The checksum of each (buffer, first byte, size, position in bytes): digest.rs."""

def block_digests(
    file: _Bytes, block_bytes: int, numbers: NDArray[np.uintp], seed: int, threads: int
) -> NDArray[np.uint64]:
    """The XXH3-64 of each of a file's blocks with these numbers: blocks.rs."""

def largest(values: _Bytes, dtype: str, threads: int) -> float:
    """The largest magnitude among the values, or a NaN if there is one."""

def add_products(
    updates: Sequence[tuple[_Bytes, _Bytes, _Factor, _Factor]], dtype: str, threads: int
) -> None:
    """For each (old, new, left, right), set new to old + left @ right: copy/low_rank.rs."""

def make_patch(old: _Bytes, new: _Bytes, form: _WordFormat) -> tuple[bytes | None, int, _Positions]:
    """A patch if one pays, the count of changes, and their positions. Both pages are changed."""

def apply_patch(words: _Bytes, patch: bytes, form: _WordFormat) -> _Positions:
    """Patch a page in place, and return the positions. After an error the page means nothing."""

def make_records(
    held: _Bytes, new: _Bytes, pages: _Ints, form: _WordFormat, threads: int
) -> list[bytes]:
    """Bring pages of `held` to their `new` values, and return their records: delta/records.rs."""

def apply_records(
    held: _Bytes, records: _Bytes, tensors: _Ints, form: _WordFormat, threads: int
) -> list[bool]:
    """Patch tensors in place, and say of each whether its records fitted: delta/records.rs."""

def locate(views: _Ints, positions: _Positions, word: int, sizes: NDArray[np.uintp]) -> _Ints:
    """Rows of (buffer, offset) for positions among the views' words: delta/scatter.rs."""

def scatter(views: _Ints, positions: _Positions, values: _Bytes, to: Buffers) -> None:
    """Write one word of `values` at each position among the views' words."""

def publish(counter: _Bytes, value: int) -> None:
    """Set a counter in shared memory, and wake those who wait for it: counter.rs."""

def reaches(counter: _Bytes, value: int, milliseconds: int) -> bool:
    """Wait until a counter is at least `value`, and return whether it was in time."""

@final
class Intervals:
    """Checked half-open intervals of a flat buffer: copy/intervals.rs."""

    def __new__(cls, pairs: _Ints) -> Self: ...
    @property
    def numel(self) -> int: ...
    def rows(self) -> _Ints:
        """Each non-empty interval's start, and its end in the packed data."""
    def check(self, flat: int, packed: int, scatter: bool) -> None:
        """Check a copy between tensors with these numbers of elements."""
    def copy(
        self, flat: _Bytes, packed: _Bytes, itemsize: int, scatter: bool, manner: _CopyOptions
    ) -> None:
        """Gather from `flat` into `packed`, or with `scatter`, copy the other way."""

@final
class Buffers:
    """Numbered buffers on the host, which this keeps alive."""

    def __new__(cls, arrays: Sequence[_Bytes]) -> Self: ...
    @staticmethod
    def joined(parts: Sequence[tuple[Buffers, int]], tails: _Ints) -> Buffers:
        """So many of each part's first buffers, then a buffer's tail for each (buffer, offset)."""

@final
class Sheets:
    """Matrices among the blocks of FP8 weights: copy/fp8.rs."""

    def __new__(cls, rows: _Ints, block: tuple[int, int]) -> Self: ...
    def check(self, sizes: Sequence[NDArray[np.uintp]], units: tuple[int, int], bins: int) -> None:
        """Check the sheets against the buffers' sizes and the number of bins, for a GPU."""
    def run(
        self, sides: tuple[Buffers, Buffers], bins: _Bytes, dtypes: tuple[str, str], threads: int
    ) -> None:
        """Quantise, dequantise, or with "" as the second dtype, find each block's maximum."""

@final
class Table:
    """Copies between two tables of views, in units of so many bytes: copy/table.rs."""

    def __new__(cls, src: _Ints, dst: _Ints, units: tuple[int, int]) -> Self: ...
    def rows(self) -> _Ints:
        """The fields of `Row` in order, as 14 columns."""
    def check(self, src_sizes: NDArray[np.uintp], dst_sizes: NDArray[np.uintp]) -> None:
        """Check the copies against the buffers' sizes, for a GPU."""
    def copy(
        self, sides: tuple[Buffers, Buffers], part: tuple[int, int], manner: _CopyOptions
    ) -> None:
        """Copy a range of the table's bytes."""
    def convert(
        self,
        sides: tuple[Buffers, Buffers],
        part: tuple[int, int],
        dtypes: tuple[str, str],
        weights: tuple[float, float] | None,
        threads: int,
    ) -> None:
        """Cast a range of the table's elements, or blend them with the new and the old weight."""
