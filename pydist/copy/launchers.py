"""The launchers of csrc/copy.cu, and their tables. Callers have checked every bound."""

import ctypes
import struct
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pydist.copy.memory import Memory
from pydist.core.geometry.views import Ints, groups
from pydist.core.models.block_fp8 import CODE

FORMATS = ("float16", "bfloat16", "float32")
"""The dtypes that the copy engines convert. The kernels know them by position."""
Part: TypeAlias = tuple[int, int]
"""A range of a table's units. Its bounds are bounds of rows, or past the end."""
WHOLE: Part = 0, 1 << 62
Weights: TypeAlias = tuple[float, float] | None
"""A blend's shares of the new value and of the old."""
RUN, END, PLANE, TRANSPOSES = 6, 7, 8, 13
"""Columns of a native table's rows."""


class LaunchError(RuntimeError):
    pass


class Rows(NamedTuple):
    """A native table on a device."""

    tensor: Tensor
    ends: Ints
    """Of each row, in units."""
    bounds: Ints
    """Of the rows, as the kernel counts: in bytes or in tiles."""
    item_bytes: int = 0
    """Where the rows transpose: a run's units, which in a plain copy are an item's bytes."""

    def arguments(self, part: Part) -> tuple[int, int, int, int]:
        begin, end = self.bounds[self.ends.searchsorted(part, "right")].tolist()
        return self.tensor.data_ptr(), len(self.ends), begin, end


class DeviceIntervals(NamedTuple):
    """Native intervals on a device, and the one in which every `grain`-th packed element lies."""

    rows: Tensor
    firsts: Tensor
    grain: int

    @classmethod
    def of(cls, rows: Ints, device: torch.device) -> Self:
        numel = int(rows[-1:, 1].sum())
        grain = 1 << min(max(numel // max(len(rows), 1), 64), 1024).bit_length() - 1
        firsts = rows[:, 1].searchsorted(np.arange(0, numel, grain), "right").astype(np.int32)
        return cls(torch.from_numpy(rows).to(device), torch.from_numpy(firsts).to(device), grain)


def _walk(mean_bytes: int) -> tuple[int, int]:
    """The lanes that copy a run together, and the bytes that they take. Timed on an H200."""
    return (8, 512) if mean_bytes < 512 else (32, 2048 if mean_bytes < 4096 else 4096)


class Kernels:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.pydist_error_text.restype = ctypes.c_char_p

    def launch(self, name: str, *arguments: int) -> None:
        """Every argument, address or number, is 64 bits wide. The last is the stream."""
        launcher = getattr(self._library, f"pydist_{name}")
        if code := launcher(*map(ctypes.c_int64, arguments)):
            text = self._library.pydist_error_text(code).decode()
            raise LaunchError(f"pydist's {name} kernel did not start: CUDA error {code}, {text}")

    def _run(self, name: str, tables: list[Tensor], *arguments: int) -> None:
        with torch.cuda.device(tables[0].device):
            stream = torch.cuda.current_stream()
            for table in tables:
                table.record_stream(stream)
            self.launch(name, *arguments, stream.cuda_stream)

    def _upload(self, rows: Ints, sizes: Ints, work: Ints, device: torch.device) -> Rows:
        """`work` is each row's, as its kernel counts."""
        table = np.column_stack([rows[:, :END], np.cumsum(work), rows[:, PLANE:TRANSPOSES], sizes])
        tensor = torch.from_numpy(np.ascontiguousarray(table)).to(device)
        return Rows(tensor, rows[:, END].copy(), np.append(0, table[:, END]))

    def upload(self, rows: Ints, device: torch.device, *, tiled: bool) -> Rows:
        """For `digest` they are tiled."""
        return self._plain(rows, np.diff(rows[:, END], prepend=0), device, tiled)

    def _plain(self, rows: Ints, sizes: Ints, device: torch.device, tiled: bool) -> Rows:
        work = -(-sizes // self._library.pydist_tile_numel()) if tiled else sizes
        return self._upload(rows, sizes, work, device)

    def upload_by_kernel(self, rows: Ints, device: torch.device, *, tiled: bool) -> list[Rows]:
        """Rows that transpose have a kernel of their own. For `convert` the others are tiled."""
        sizes, side = np.diff(rows[:, END], prepend=0), self._library.pydist_square_side()
        found = []
        for item, index in groups(rows[:, TRANSPOSES] * rows[:, RUN] * (rows[:, RUN] <= 4)):
            its, size = rows[index], sizes[index]
            if item:
                squares = -(-its[:, PLANE] // item // side) * -(-size // its[:, PLANE] // side)
                found.append(self._upload(its, size, squares, device)._replace(item_bytes=item))
            else:
                found.append(self._plain(its, size, device, tiled))
        return found

    def intervals(
        self, spans: DeviceIntervals, flat: Tensor, packed: Tensor, scatter: bool
    ) -> None:
        lanes, span_bytes = _walk(packed.nbytes // len(spans.rows))
        step = max(span_bytes // flat.itemsize // spans.grain, 1)
        src, dst = (packed, flat) if scatter else (flat, packed)
        self._run(
            "intervals",
            [spans.rows, spans.firsts],
            *(spans.rows.data_ptr(), spans.firsts.data_ptr()),
            *(step, step * spans.grain * flat.itemsize, packed.nbytes, flat.itemsize),
            *(src.data_ptr(), dst.data_ptr(), src.nbytes, scatter, lanes),
        )

    def _move(self, name: str, rows: Rows, part: Part, sides: list[Memory], *more: int) -> None:
        bases = [side.addresses_on(rows.tensor.device) for side in sides]
        self._run(name, [rows.tensor], *rows.arguments(part), *map(Tensor.data_ptr, bases), *more)

    def copy(self, tables: list[Rows], part: Part, src: Memory, dst: Memory) -> None:
        for rows in tables:
            if rows.item_bytes:
                self._move("convert", rows, part, [src, dst], -rows.item_bytes, 0, 0, True)
            else:
                self._move("strided", rows, part, [src, dst])

    def convert(
        self,
        tables: list[Rows],
        part: Part,
        sides: list[Memory],
        dtypes: tuple[str, str],
        weights: Weights,
    ) -> None:
        (bits,) = struct.unpack("q", struct.pack("ff", *weights or (0, 0)))
        formats = list(map(FORMATS.index, dtypes))
        for rows in tables:
            self._move("convert", rows, part, sides, *formats, bits, rows.item_bytes)

    def digest(self, rows: Rows, src: Memory, sums: Tensor, words: tuple[str, str] | int) -> None:
        """Adds to `sums`, by the destination's buffers. Words are cast, or of so many bytes."""
        formats = [-words, 0] if isinstance(words, int) else map(FORMATS.index, words)
        self._move("digest", rows, WHOLE, [src], sums.data_ptr(), *formats)

    def scatter(self, addresses: Tensor, values: Tensor) -> None:
        """`values` has the bytes of a word for each."""
        tables, count = [addresses, values], len(addresses)
        self._run("scatter", tables, *map(Tensor.data_ptr, tables), count, len(values) // count)

    def upload_sheets(self, rows: Ints, block: tuple[int, int], device: torch.device) -> Rows:
        tiles = np.cumsum((-(-(rows[:, 8:10] + rows[:, 10:12]) // block)).prod(axis=1))
        tensor = torch.from_numpy(np.ascontiguousarray(np.column_stack([rows, tiles]))).to(device)
        return Rows(tensor, tiles, np.append(0, tiles))

    def sheets(
        self,
        rows: Rows,
        sides: list[Memory],
        bins: Tensor,
        block: tuple[int, int],
        dtypes: tuple[str, str],
    ) -> None:
        """As `Sheets.run` of the native module."""
        before, after = dtypes
        plain, number = (after, 2) if before == CODE else (before, int(after == CODE))
        self._move(
            "sheets", rows, WHOLE, sides, bins.data_ptr(), *block, FORMATS.index(plain), number
        )
