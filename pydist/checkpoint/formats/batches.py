"""Cuts a writer's files into loads: as many of their bytes as it holds at a time."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pydist.checkpoint.formats.checkpoint import Stored, data_bytes, file_header
from pydist.core.dtypes import itemsize
from pydist.core.geometry.partition import round_up

BLOCK_BYTES = 4096
"""Extents begin at a multiple of this, in a file and in memory, as direct writes need."""


class Extent(NamedTuple):
    file: int
    begin_bytes: int
    end_bytes: int
    at_bytes: int
    """Where it lies in its load."""
    header: bytes
    """The part of the file's header with which it begins."""
    is_last: bool


class Slice(NamedTuple):
    """A range of a flattened tensor's elements."""

    begin: int
    end: int
    dtype: str
    at_bytes: int


class Load(NamedTuple):
    extents: list[Extent]
    slices: dict[str, Slice]

    @property
    def nbytes(self) -> int:
        """Of the tensors."""
        return sum((x.end - x.begin) * itemsize(x.dtype) for x in self.slices.values())


def loads_of(files: Mapping[int, Mapping[str, Stored]], load_bytes: int) -> Iterator[Load]:
    """`files` are by number, and `load_bytes` is whole blocks."""
    load, used = Load([], {}), 0
    for number, file in files.items():
        header, waiting = file_header(file), [x for x in reversed([*file.items()]) if x[1].nbytes]
        begin, size = 0, len(header) + data_bytes(file)
        while begin < size:
            end = min(size, begin + load_bytes - used)
            load.extents.append(Extent(number, begin, end, used, header[begin:end], end == size))
            while waiting and (first := len(header) + waiting[-1][1].offset_bytes) < end:
                name, tensor = waiting[-1]
                low, high = max(begin - first, 0), min(end - first, tensor.nbytes)
                unit, at = itemsize(tensor.dtype), used + first + low - begin
                load.slices[name] = Slice(low // unit, high // unit, tensor.dtype, at)
                if high < tensor.nbytes:
                    break
                waiting.pop()
            begin, used = end, round_up(used + end - begin, BLOCK_BYTES)
            if used == load_bytes:
                yield load
                load, used = Load([], {}), 0
    if load.extents:
        yield load
