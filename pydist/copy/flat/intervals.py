"""Gather a flat tensor's intervals into one packed tensor, and scatter them back."""

import numpy as np
import torch
from torch import Tensor

from pydist import _native
from pydist.copy import fallback
from pydist.copy.copier import Copier
from pydist.copy.kernels import kernels_for
from pydist.copy.launchers import DeviceIntervals
from pydist.copy.memory import (
    STREAM_BYTES,
    Memory,
    as_array,
    as_bytes,
    check_apart,
    check_plain,
)
from pydist.copy.scratch import Scratch
from pydist.core import dtypes
from pydist.core.buffers.intervals import Intervals, as_pairs
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Ints, Views, boxes_of_ranges, row_major


class IntervalTable:
    """Intervals that are checked once, and accepted wherever intervals are.

    Args:
        intervals: Half-open pairs: a list, a numpy array or a tensor.
        device: Where a copy is kept, so that calls on that GPU do not wait for it.

    Raises:
        PydistError: They are not pairs of integers, or one ends before it begins.

    Example:
        >>> pydist.IntervalTable([(0, 2), (5, 6)]).numel
        3
    """

    def __init__(self, intervals: Intervals, *, device: torch.device | str | int = "cpu") -> None:
        self._native = _native.Intervals(as_pairs(intervals))
        self._uploads: dict[torch.device, DeviceIntervals] = {}
        # Making a tensor turns "cuda" into the current GPU, with its index.
        resolved = torch.empty(0, device=device).device
        if resolved.type == "cuda" and kernels_for(resolved):
            self._uploaded_to(resolved)

    @property
    def numel(self) -> int:
        """The size of the packed data."""
        return self._native.numel

    def __reduce__(self) -> tuple[object, ...]:
        return IntervalTable, (np.asarray(self),)

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Ints:
        """The non-empty intervals, with shape (N, 2)."""
        starts, packed_ends = self._native.rows().T
        return np.stack([starts, starts + np.diff(packed_ends, prepend=0)], axis=1)

    def _uploaded_to(self, device: torch.device) -> DeviceIntervals:
        if device not in self._uploads:
            self._uploads[device] = DeviceIntervals.of(self._native.rows(), device)
        return self._uploads[device]


def slice_intervals(src: Tensor, intervals: Intervals, *, out: Tensor | None = None) -> Tensor:
    """Gather intervals of a tensor into one flat tensor, which takes no part in autograd.

    Args:
        src: Of any dtype, strides and device.
        intervals: Half-open pairs that index `src.flatten()`, in the order wanted.
        out: Where to write. By default a new tensor.

    Raises:
        PydistError: An interval is out of bounds, or `out` does not fit or overlaps `src`.

    Example:
        >>> pydist.slice_intervals(torch.arange(9), [(7, 9), (1, 3)])
        tensor([7, 8, 1, 2])
    """
    table = _table(intervals)
    check_plain(src, "src")
    if out is None:
        table._native.check(src.numel(), table.numel, False)
        out = torch.empty(table.numel, dtype=src.dtype, device=src.device)
    _copy(table, src, check_plain(out, "out"), scatter=False)
    return out


def set_intervals(src: Tensor, dst: Tensor, intervals: Intervals) -> None:
    """Scatter a packed tensor into intervals of another: the reverse of `slice_intervals`.

    Args:
        src: The packed values.
        dst: Written in place.
        intervals: Half-open pairs that index `dst.flatten()`.

    Raises:
        PydistError: The intervals overlap or do not fit either tensor. Nothing is written.

    Example:
        >>> pydist.set_intervals(torch.ones(2), dst := torch.zeros(4), [(3, 4), (0, 1)])
        >>> dst
        tensor([1., 0., 0., 1.])
    """
    _copy(_table(intervals), check_plain(dst, "dst"), check_plain(src, "src"), scatter=True)


def _table(intervals: Intervals) -> IntervalTable:
    return intervals if isinstance(intervals, IntervalTable) else IntervalTable(intervals)


def _copy(table: IntervalTable, flat: Tensor, packed: Tensor, *, scatter: bool) -> None:
    """Check a gather, or with `scatter` a scatter, and run it by the fastest way."""
    src, dst = (packed, flat) if scatter else (flat, packed)
    if src.dtype != dst.dtype or src.device != dst.device:
        raise PydistError(
            f"the source has dtype {src.dtype} on device {src.device}, "
            f"but the destination has {dst.dtype} on {dst.device}"
        )
    table._native.check(flat.numel(), packed.numel(), scatter)
    check_apart(Memory([dst]), Memory([src]), (lambda _: "the destination", lambda _: "the source"))
    if not table.numel:
        return
    itemsize = flat.element_size()
    with torch.inference_mode():
        if not (flat.is_contiguous() and packed.is_contiguous()):
            _copy_strided(table, flat, packed, scatter=scatter)
        elif flat.is_cpu:
            options = torch.get_num_threads(), packed.nbytes >= STREAM_BYTES
            table._native.copy(as_array(flat), as_array(packed), itemsize, scatter, options)
        elif kernels := kernels_for(flat.device):
            kernels.intervals(table._uploaded_to(flat.device), flat, packed, scatter)
        else:
            rows = table._native.rows()
            fallback.copy_intervals(rows, as_bytes(flat), as_bytes(packed), itemsize, scatter)
    # The engines write behind autograd's back.
    torch.autograd.graph.increment_version(dst)


def _copy_strided(table: IntervalTable, flat: Tensor, packed: Tensor, *, scatter: bool) -> None:
    """Copy intervals of tensors that are not contiguous, by cutting them into boxes."""
    begin, end = np.asarray(table).T
    whole = flat.shape or (1,)
    _, start, shape = boxes_of_ranges(np.tile(whole, (len(begin), 1)), begin, end)
    itemsize = flat.element_size()
    numel = shape.prod(axis=1)
    # Only bytes move, so any dtype of this size serves.
    dtype = np.full(len(shape), dtypes.ITEMSIZES.tolist().index(itemsize))
    strides = np.array(row_major(whole)) * itemsize
    flat_views = Views.of(0, dtype, start @ strides, shape, strides)
    packed_views = Views.packed(0, dtype, (np.cumsum(numel) - numel) * itemsize, shape)
    if scatter:
        views = packed_views, flat_views
        memories = Memory([packed]), Memory([flat])
    else:
        views = flat_views, packed_views
        memories = Memory([flat]), Memory([packed])
    Copier(views, memories, Scratch()).run(*memories)
