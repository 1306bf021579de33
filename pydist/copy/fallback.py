"""Copies in torch operations alone, for devices that pydist's kernels cannot serve.

A large copy is one strided `copy_`. Small ones would cost a launch each, so they are expanded into
indices on the device, and are done together by indexing.
"""

import numpy as np
import torch
from torch import Tensor

from pydist.copy.launchers import (
    DST_BUFFER,
    DST_OFFSET,
    DST_PITCH,
    END,
    LEAPS,
    PLANE,
    RUN,
    SRC_BUFFER,
    SRC_OFFSET,
    SRC_PITCH,
)
from pydist.copy.memory import Memory
from pydist.core.geometry.views import Ints, indices_by_key, repeat_with_index

_INDICES_AT_ONCE = 1 << 18
_OWN_COPY_BYTES = 1 << 16
"""From this size on, a copy has a `copy_` of its own."""
_UNITS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_TOTAL = 5
"""The last column of a table of copies, which are runs a pitch apart. Before it come the source's
and the destination's offset, the two pitches, and a run's length."""


def copy_table(rows: Ints, src: Memory, dst: Memory) -> None:
    """Run the rows of a native table."""
    planes_per_row = np.diff(rows[:, END], prepend=0) // rows[:, PLANE]
    row, nth_plane = repeat_with_index(planes_per_row)
    planes = rows[row]
    planes[:, :SRC_PITCH] += nth_plane[:, None] * planes[:, LEAPS]
    copies = planes[:, [SRC_OFFSET, DST_OFFSET, SRC_PITCH, DST_PITCH, RUN, PLANE]]
    for _, index in indices_by_key(planes[:, SRC_BUFFER] * len(dst.sizes) + planes[:, DST_BUFFER]):
        src_buffer, dst_buffer = planes[index[0], :SRC_OFFSET].tolist()
        _copy(copies[index], src.bytes(src_buffer), dst.bytes(dst_buffer))


def copy_intervals(rows: Ints, flat: Tensor, packed: Tensor, itemsize: int, scatter: bool) -> None:
    """Run the rows of native intervals between two byte tensors."""
    flat_starts, packed_ends = rows.T * itemsize
    sizes = np.diff(packed_ends, prepend=0)
    packed_starts = packed_ends - sizes
    offsets = (packed_starts, flat_starts) if scatter else (flat_starts, packed_starts)
    src, dst = (packed, flat) if scatter else (flat, packed)
    no_pitch = np.zeros_like(sizes)
    _copy(np.column_stack([*offsets, no_pitch, no_pitch, sizes, sizes]), src, dst)


def _copy(copies: Ints, src: Tensor, dst: Tensor) -> None:
    """Run a table of copies, in bytes, with the widest integers to which everything is aligned."""
    bits = int(np.bitwise_or.reduce(copies, axis=None))
    bits |= int(src.storage_offset()) | int(dst.storage_offset()) | src.data_ptr() | dst.data_ptr()
    unit = next(size for size in _UNITS if bits % size == 0)
    src = src[: len(src) // unit * unit].view(_UNITS[unit])
    dst = dst[: len(dst) // unit * unit].view(_UNITS[unit])
    is_large = copies[:, _TOTAL] >= _OWN_COPY_BYTES
    _copy_each(copies[is_large] // unit, src, dst)
    _copy_by_indices(copies[~is_large] // unit, src, dst)


def _copy_each(copies: Ints, src: Tensor, dst: Tensor) -> None:
    for src_offset, dst_offset, src_pitch, dst_pitch, run, total in copies.tolist():
        block = src[src_offset:].as_strided((total // run, run), (src_pitch, 1))
        dst[dst_offset:].as_strided(block.shape, (dst_pitch, 1)).copy_(block)


def _copy_by_indices(copies: Ints, src: Tensor, dst: Tensor) -> None:
    table = torch.from_numpy(copies).to(src.device)
    ends = table[:, _TOTAL].cumsum(0)
    count = int(copies[:, _TOTAL].sum())
    for begin in range(0, count, _INDICES_AT_ONCE):
        position = torch.arange(begin, min(begin + _INDICES_AT_ONCE, count), device=src.device)
        row = torch.searchsorted(ends, position, right=True)
        src_offset, dst_offset, src_pitch, dst_pitch, run, total = table[row].unbind(1)
        in_copy = position - ends[row] + total
        nth_run = in_copy // run
        in_run = in_copy % run
        values = src[src_offset + nth_run * src_pitch + in_run]
        dst[dst_offset + nth_run * dst_pitch + in_run] = values
