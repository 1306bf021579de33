from collections.abc import Sequence
from typing import Self, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

__all__ = [
    "Buffers",
    "Intervals",
    "Sheets",
    "Table",
    "cut_ranges",
    "digest",
    "first_fault",
    "largest",
    "legs",
    "merge",
    "publish",
    "reaches",
    "traffic",
]

_Ints: TypeAlias = NDArray[np.int64]
_Bytes: TypeAlias = NDArray[np.uint8]
_Manner: TypeAlias = tuple[int, bool]
_BoxTable: TypeAlias = tuple[Sequence[Sequence[int]], _Ints]
_Job: TypeAlias = tuple[_BoxTable, _BoxTable, _Ints, Sequence[str], _Ints, int]

def merge(pairs: _Ints, out: _Ints) -> int: ...
def cut_ranges(ranges: _Ints) -> _Ints: ...
def first_fault(writes: _Ints, sizes: Sequence[int] | None) -> tuple[int, int, bool] | None: ...
def legs(job: _Job, rank: int) -> list[_Ints]: ...
def traffic(job: _Job, most_links: int) -> tuple[_Ints, _Ints, int, list[int] | None]: ...
def digest(words: _Bytes, unit: int, first: int) -> int: ...
def largest(values: _Bytes, dtype: str, threads: int) -> float: ...
def publish(counter: _Bytes, value: int) -> None: ...
def reaches(counter: _Bytes, value: int, milliseconds: int) -> bool: ...

@final
class Intervals:
    def __new__(cls, pairs: _Ints) -> Self: ...
    @property
    def numel(self) -> int: ...
    def rows(self) -> _Ints: ...
    def check(self, flat: int, packed: int, scatter: bool) -> None: ...
    def copy(
        self, flat: _Bytes, packed: _Bytes, itemsize: int, scatter: bool, manner: _Manner
    ) -> None: ...

@final
class Buffers:
    def __new__(cls, arrays: Sequence[_Bytes]) -> Self: ...
    @staticmethod
    def joined(parts: Sequence[tuple[Buffers, int]], tails: _Ints) -> Buffers: ...

@final
class Sheets:
    def __new__(cls, rows: _Ints, block: tuple[int, int]) -> Self: ...
    def check(
        self, sizes: Sequence[NDArray[np.uintp]], units: tuple[int, int], bins: int
    ) -> None: ...
    def run(
        self, sides: tuple[Buffers, Buffers], bins: _Bytes, dtypes: tuple[str, str], threads: int
    ) -> None: ...

@final
class Table:
    def __new__(cls, src: _Ints, dst: _Ints, units: tuple[int, int]) -> Self: ...
    def rows(self) -> _Ints: ...
    def check(self, src_sizes: NDArray[np.uintp], dst_sizes: NDArray[np.uintp]) -> None: ...
    def copy(
        self, sides: tuple[Buffers, Buffers], part: tuple[int, int], manner: _Manner
    ) -> None: ...
    def convert(
        self,
        sides: tuple[Buffers, Buffers],
        part: tuple[int, int],
        dtypes: tuple[str, str],
        weights: tuple[float, float] | None,
        threads: int,
    ) -> None: ...
