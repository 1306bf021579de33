"""The launchers of csrc/copy.cu, and their tables. Callers have checked every bound.

A native table's rows count *units*: bytes for a plain copy, and elements for a conversion. A kernel
divides its work among threads by bytes, by *tiles* of elements or, for a transposition, by
*squares*. So a table is uploaded with each row's end counted in that way (csrc/access.cuh).
"""

import ctypes
import struct
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pydist.copy.memory import Memory
from pydist.core.geometry.views import Ints, indices_by_key
from pydist.core.models.block_fp8 import CODE_DTYPE

FORMATS = ("float16", "bfloat16", "float32")
"""The dtypes that the copy engines convert. The kernels know them by position."""
UnitRange: TypeAlias = tuple[int, int]
"""A range of a table's units. Its bounds are bounds of rows, or past the end."""
WHOLE: UnitRange = 0, 1 << 62
BlendWeights: TypeAlias = tuple[float, float] | None
"""A blend's shares of the new value and of the old."""

# The columns of a native table, which are the fields of `Row` in rust/copy/table.rs.
SRC_BUFFER, DST_BUFFER, SRC_OFFSET, DST_OFFSET, SRC_PITCH, DST_PITCH = range(6)
RUN, END, PLANE = 6, 7, 8
LEAPS = slice(9, 13)
"""What the next plane adds to each of the first four columns."""
TRANSPOSES = 13

# Two pairs of columns of a table of sheets, which are fields of `Sheet` in rust/copy/fp8.rs.
_SHEET_SHAPE = slice(8, 10)
_SHEET_CORNER = slice(10, 12)
_MEASURE, _QUANTIZE, _DEQUANTIZE = range(3)
"""The passes of `pydist_sheets`."""
_LARGEST_TRANSPOSED_ITEM = 4


class LaunchError(RuntimeError):
    """A kernel did not start."""


class DeviceTable(NamedTuple):
    """A native table on a device."""

    tensor: Tensor
    ends: Ints
    """The end of each row, in units."""
    bounds: Ints
    """0 and then the end of each row, as the kernel counts its work."""
    item_bytes: int = 0
    """If the rows transpose, a run's units, which in a plain copy are an item's bytes. Else 0."""

    def arguments(self, part: UnitRange) -> tuple[int, int, int, int]:
        """A launcher's first arguments: the table's address and rows, and the range of its work."""
        begin, end = self.bounds[self.ends.searchsorted(part, "right")].tolist()
        return self.tensor.data_ptr(), len(self.ends), begin, end


class DeviceIntervals(NamedTuple):
    """Native intervals on a device, with an index that spares the kernel a search."""

    rows: Tensor
    firsts: Tensor
    """The row in which every `grain`-th packed element lies."""
    grain: int

    @classmethod
    def of(cls, rows: Ints, device: torch.device) -> Self:
        packed_ends = rows[:, 1]
        numel = int(packed_ends[-1]) if len(rows) else 0
        # The grain is a power of two near the mean length, from 64 to 1024.
        mean_numel = numel // max(len(rows), 1)
        grain = 1 << (min(max(mean_numel, 64), 1024).bit_length() - 1)
        firsts = packed_ends.searchsorted(np.arange(0, numel, grain), "right").astype(np.int32)
        return cls(torch.from_numpy(rows).to(device), torch.from_numpy(firsts).to(device), grain)


def _lanes_and_span(mean_bytes: int) -> tuple[int, int]:
    """How many threads copy intervals together, and the bytes that they take. Timed on an H200."""
    if mean_bytes < 512:
        return 8, 512
    return 32, 2048 if mean_bytes < 4096 else 4096


def _ceil_div(numbers: Ints, divisor: int | Ints | tuple[int, int]) -> Ints:
    return -(-numbers // divisor)


def _fp8_pass(dtypes: tuple[str, str]) -> tuple[int, int]:
    """The format of the plain values, and the pass, that lead from one dtype to the other."""
    src_dtype, dst_dtype = dtypes
    if src_dtype == CODE_DTYPE:
        return FORMATS.index(dst_dtype), _DEQUANTIZE
    return FORMATS.index(src_dtype), _QUANTIZE if dst_dtype == CODE_DTYPE else _MEASURE


class Kernels:
    """The compiled library. Each launch goes on the current stream of its table's device."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.pydist_error_text.restype = ctypes.c_char_p

    def launch(self, name: str, *arguments: int) -> None:
        """Call a launcher. Every argument is 64 bits wide, and the last is the stream."""
        launcher = getattr(self._library, f"pydist_{name}")
        code = launcher(*map(ctypes.c_int64, arguments))
        if code:
            text = self._library.pydist_error_text(code).decode()
            raise LaunchError(f"pydist's {name} kernel did not start: CUDA error {code}, {text}")

    def _run(self, name: str, tables: list[Tensor], *arguments: int) -> None:
        """Launch on the current stream, and keep the tables' memory from reuse until it is done."""
        with torch.cuda.device(tables[0].device):
            stream = torch.cuda.current_stream()
            for table in tables:
                table.record_stream(stream)
            self.launch(name, *arguments, stream.cuda_stream)

    def _run_table(
        self, name: str, table: DeviceTable, part: UnitRange, sides: list[Memory], *more: int
    ) -> None:
        """Launch a kernel that takes a table, then each side's addresses, and then `more`."""
        bases = [side.addresses_on(table.tensor.device) for side in sides]
        self._run(name, [table.tensor], *table.arguments(part), *map(Tensor.data_ptr, bases), *more)

    def _upload(self, rows: Ints, sizes: Ints, work: Ints, device: torch.device) -> DeviceTable:
        """Upload native rows, given the units of each, and its work as its kernel counts that."""
        table = np.column_stack([rows[:, :END], np.cumsum(work), rows[:, PLANE:TRANSPOSES], sizes])
        tensor = torch.from_numpy(np.ascontiguousarray(table)).to(device)
        return DeviceTable(tensor, rows[:, END].copy(), np.append(0, table[:, END]))

    def _upload_plain(
        self, rows: Ints, sizes: Ints, device: torch.device, tiled: bool
    ) -> DeviceTable:
        work = _ceil_div(sizes, self._library.pydist_tile_numel()) if tiled else sizes
        return self._upload(rows, sizes, work, device)

    def _upload_transposing(
        self, rows: Ints, sizes: Ints, device: torch.device, item_bytes: int
    ) -> DeviceTable:
        side = self._library.pydist_square_side()
        height = _ceil_div(rows[:, PLANE], item_bytes)
        width = _ceil_div(sizes, rows[:, PLANE])
        squares = _ceil_div(height, side) * _ceil_div(width, side)
        return self._upload(rows, sizes, squares, device)._replace(item_bytes=item_bytes)

    def upload(self, rows: Ints, device: torch.device, *, tiled: bool) -> DeviceTable:
        """Upload a native table for a single kernel. `digest` needs it `tiled`."""
        return self._upload_plain(rows, np.diff(rows[:, END], prepend=0), device, tiled)

    def upload_by_kernel(
        self, rows: Ints, device: torch.device, *, tiled: bool
    ) -> list[DeviceTable]:
        """Upload a native table in parts, since rows that transpose have kernels of their own.

        `convert` needs the other rows `tiled`, and `copy` does not.
        """
        sizes = np.diff(rows[:, END], prepend=0)
        transposes = rows[:, TRANSPOSES] * (rows[:, RUN] <= _LARGEST_TRANSPOSED_ITEM)
        tables = []
        for item_bytes, index in indices_by_key(transposes * rows[:, RUN]):
            if item_bytes:
                table = self._upload_transposing(rows[index], sizes[index], device, item_bytes)
            else:
                table = self._upload_plain(rows[index], sizes[index], device, tiled)
            tables.append(table)
        return tables

    def upload_sheets(
        self, rows: Ints, block: tuple[int, int], device: torch.device
    ) -> DeviceTable:
        """Upload a table of sheets, whose work is counted in the FP8 blocks that they touch."""
        blocks = _ceil_div(rows[:, _SHEET_SHAPE] + rows[:, _SHEET_CORNER], block).prod(axis=1)
        ends = np.cumsum(blocks)
        tensor = torch.from_numpy(np.ascontiguousarray(np.column_stack([rows, ends]))).to(device)
        return DeviceTable(tensor, ends, np.append(0, ends))

    def intervals(
        self, intervals: DeviceIntervals, flat: Tensor, packed: Tensor, scatter: bool
    ) -> None:
        """Gather intervals of `flat` into `packed`, or with `scatter`, copy the other way."""
        rows, firsts, grain = intervals
        lanes, wanted_span_bytes = _lanes_and_span(packed.nbytes // len(rows))
        grains_per_span = max(wanted_span_bytes // flat.itemsize // grain, 1)
        span_bytes = grains_per_span * grain * flat.itemsize
        src, dst = (packed, flat) if scatter else (flat, packed)
        self._run(
            "intervals",
            [rows, firsts],
            *(rows.data_ptr(), firsts.data_ptr()),
            *(grains_per_span, span_bytes, packed.nbytes, flat.itemsize),
            *(src.data_ptr(), dst.data_ptr(), src.nbytes, scatter, lanes),
        )

    def copy(self, tables: list[DeviceTable], part: UnitRange, src: Memory, dst: Memory) -> None:
        """Copy bytes by tables from `upload_by_kernel`."""
        for table in tables:
            if table.item_bytes:
                # A transposition is a conversion of raw items, which a negative format asks for.
                self._run_table("convert", table, part, [src, dst], -table.item_bytes, 0, 0, True)
            else:
                self._run_table("strided", table, part, [src, dst])

    def convert(
        self,
        tables: list[DeviceTable],
        part: UnitRange,
        sides: list[Memory],
        dtypes: tuple[str, str],
        weights: BlendWeights,
    ) -> None:
        """Cast between two of `FORMATS`, or with `weights`, blend into the destination."""
        (weight_bits,) = struct.unpack("q", struct.pack("ff", *(weights or (0, 0))))
        formats = list(map(FORMATS.index, dtypes))
        for table in tables:
            self._run_table("convert", table, part, sides, *formats, weight_bits, table.item_bytes)

    def digest(
        self, table: DeviceTable, src: Memory, sums: Tensor, words: tuple[str, str] | int
    ) -> None:
        """Add each row's checksum to the entry of `sums` that its destination buffer numbers.

        `words` is a pair of dtypes to cast between, or the bytes of words that are not cast.
        """
        formats = [-words, 0] if isinstance(words, int) else map(FORMATS.index, words)
        self._run_table("digest", table, WHOLE, [src], sums.data_ptr(), *formats)

    def scatter(self, addresses: Tensor, values: Tensor) -> None:
        """Write a word to each address. `values` has their bytes, end to end."""
        count = len(addresses)
        pointers = addresses.data_ptr(), values.data_ptr()
        self._run("scatter", [addresses, values], *pointers, count, len(values) // count)

    def sheets(
        self,
        table: DeviceTable,
        sides: list[Memory],
        bins: Tensor,
        block: tuple[int, int],
        dtypes: tuple[str, str],
    ) -> None:
        """Measure, quantise or dequantise, as `Sheets.run` of the native module does."""
        self._run_table("sheets", table, WHOLE, sides, bins.data_ptr(), *block, *_fp8_pass(dtypes))

    def digest_sheets(
        self,
        table: DeviceTable,
        src: Memory,
        sums: Tensor,
        bins: Tensor,
        block: tuple[int, int],
        dtypes: tuple[str, str],
    ) -> None:
        """As `digest`, of the values that `sheets` would write."""
        pointers = sums.data_ptr(), bins.data_ptr()
        self._run_table("digest_sheets", table, WHOLE, [src], *pointers, *block, *_fp8_pass(dtypes))
