"""Copies in torch operations alone, for devices that pydist's kernels cannot serve."""

import numpy as np
import torch
from torch import Tensor

from pydist.copy.launchers import END, PLANE, RUN, TRANSPOSES
from pydist.copy.memory import Memory
from pydist.core.geometry.views import Ints, counting, groups

_INDICES_AT_ONCE = 1 << 18
_OWN_COPY_BYTES = 1 << 16
_UNITS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def copy_table(rows: Ints, src: Memory, dst: Memory) -> None:
    """Run the rows of a native table."""
    index, nth = counting(np.diff(rows[:, END], prepend=0) // rows[:, PLANE])
    planes = rows[index]
    planes[:, :4] += nth[:, None] * planes[:, PLANE + 1 : TRANSPOSES]
    copies = planes[:, [2, 3, 4, 5, RUN, PLANE]]
    for _, index in groups(planes[:, 0] * len(dst.sizes) + planes[:, 1]):
        first, second = planes[index[0], :2].tolist()
        _copy(copies[index], src.bytes(first), dst.bytes(second))


def copy_intervals(rows: Ints, flat: Tensor, packed: Tensor, itemsize: int, scatter: bool) -> None:
    """Run the rows of native intervals between two byte tensors."""
    starts, ends = rows.T * itemsize
    sizes = np.diff(ends, prepend=0)
    offsets = (ends - sizes, starts) if scatter else (starts, ends - sizes)
    copies = np.column_stack([*offsets, 0 * sizes, 0 * sizes, sizes, sizes])
    _copy(copies, *((packed, flat) if scatter else (flat, packed)))


def _copy(copies: Ints, src: Tensor, dst: Tensor) -> None:
    """`copies` has rows of two offsets, two pitches, a run and a total, all in bytes."""
    bits = int(np.bitwise_or.reduce(copies, axis=None))
    bits |= int(src.storage_offset()) | int(dst.storage_offset()) | src.data_ptr() | dst.data_ptr()
    unit = next(size for size in _UNITS if bits % size == 0)
    src, dst = (t[: len(t) // unit * unit].view(_UNITS[unit]) for t in (src, dst))
    large = copies[:, 5] >= _OWN_COPY_BYTES
    for src_at, dst_at, src_pitch, dst_pitch, run, total in (copies[large] // unit).tolist():
        block = src[src_at:].as_strided((total // run, run), (src_pitch, 1))
        dst[dst_at:].as_strided(block.shape, (dst_pitch, 1)).copy_(block)

    small = copies[~large] // unit
    table = torch.from_numpy(small).to(src.device)
    ends, count = table[:, 5].cumsum(0), int(small[:, 5].sum())
    for begin in range(0, count, _INDICES_AT_ONCE):
        at = torch.arange(begin, min(begin + _INDICES_AT_ONCE, count), device=src.device)
        row = torch.searchsorted(ends, at, right=True)
        own = table[row]
        into = at - ends[row] + own[:, 5]
        step, rest = into // own[:, 4], into % own[:, 4]
        dst[own[:, 1] + step * own[:, 3] + rest] = src[own[:, 0] + step * own[:, 2] + rest]
