"""Block FP8 inside a copy: measures, quantises or dequantises boxes of weights.

A *bin* holds one block's largest magnitude, and later its scale. All bins are in one tensor, the
source's `Memory.own`. A box's *place* is a view into its weight's grid of blocks, which is cut
along with the box: its buffer is the grid's first bin, and its offset and strides count elements.
The engines take each matrix of a box as one *sheet* (rust/copy/fp8.rs).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pydist import _native
from pydist.copy.copier import Copier
from pydist.copy.kernels import kernels_for
from pydist.copy.launchers import FORMATS
from pydist.copy.memory import CPU, Memory, as_array
from pydist.copy.scratch import Scratch
from pydist.core.dtypes import CODES, ITEMSIZES, NAMES
from pydist.core.geometry.views import Ints, Views, cut_stream, elements_of, indices_by_key
from pydist.core.models.block_fp8 import CODE_DTYPE

_ENGINE_DTYPES = [CODES[name] for name in (*FORMATS, CODE_DTYPE)]


class Workspace(NamedTuple):
    """Where the arithmetic is done. What lies elsewhere, or is float64, passes through `spare`."""

    device: torch.device
    block: tuple[int, int]
    spare: Scratch
    scratch: Scratch
    """For the copies to and from the spare one."""


def _sheet_rows(src: Views, dst: Views, places: Views, block: tuple[int, int]) -> Ints:
    """A row for each matrix of each box, with the fields of `Sheet` in rust/copy/fp8.rs."""
    outer_shape = src.shape[:, :-2]
    box, outer_index = elements_of(np.zeros_like(outer_shape), outer_shape)
    start = np.pad(outer_index, ((0, 0), (0, 2)))
    shape = src.shape[box]
    src, dst, places = (views.narrow(box, start, shape) for views in (src, dst, places))

    grid_width = places.strides[:, -2]
    row_and_column = np.column_stack(np.divmod(places.offset, grid_width))
    first_block, corner = np.divmod(row_and_column, block)
    bin_pitch = grid_width // block[1]
    first_bin = places.buffer + first_block[:, 0] * bin_pitch + first_block[:, 1]
    columns = [
        *(src.buffer, src.offset, src.strides[:, -2:]),
        *(dst.buffer, dst.offset, dst.strides[:, -2:]),
        *(shape[:, -2:], corner, first_bin, bin_pitch),
    ]
    return np.ascontiguousarray(np.column_stack(columns))


class _Sheets:
    """Boxes of one pair of dtypes, on the workspace's device. With no `dst`, it measures them."""

    def __init__(self, src: Views, dst: Views | None, places: Views, workspace: Workspace) -> None:
        src_code = src.dtype[0]
        if dst is None:
            self._dtypes = NAMES[src_code], ""
            self._units = int(ITEMSIZES[src_code]), 0
        else:
            self._dtypes = NAMES[src_code], NAMES[dst.dtype[0]]
            self._units = int(ITEMSIZES[src_code]), int(ITEMSIZES[dst.dtype[0]])
        rows = _sheet_rows(src, src if dst is None else dst, places, workspace.block)
        self._native = _native.Sheets(rows, workspace.block)
        self._block = workspace.block
        self._kernels = None if workspace.device == CPU else kernels_for(workspace.device)
        if self._kernels:
            self._rows = self._kernels.upload_sheets(rows, workspace.block, workspace.device)

    def run(self, src: Memory, dst: Memory, bins: torch.Tensor | None) -> None:
        assert bins is not None
        if self._kernels:
            self._native.check([src.sizes, dst.sizes], self._units, len(bins))
            self._kernels.sheets(self._rows, [src, dst], bins, self._block, self._dtypes)
        else:
            sides = src.on_host, dst.on_host
            self._native.run(sides, as_array(bins), self._dtypes, torch.get_num_threads())

    def digest(self, src: Memory, sums: torch.Tensor) -> None:
        """On a GPU, add the checksums of what `run` would write to `sums`."""
        assert self._kernels is not None
        assert src.own is not None
        # It adds where it would write, so that side has no bounds.
        unbounded = np.full(len(sums), np.iinfo(np.uintp).max, np.uintp)
        self._native.check([src.sizes, unbounded], self._units, len(src.own))
        self._kernels.digest_sheets(self._rows, src, sums, src.own, self._block, self._dtypes)


class _StagedSheets(NamedTuple):
    """Sheets whose source is first gathered into scratch, or whose result is scattered from it."""

    gather: Copier | None
    sheets: _Sheets
    scatter: Copier | None
    spare: Memory

    def run(self, src: Memory, dst: Memory, bins: torch.Tensor | None) -> None:
        if self.gather:
            self.gather.run(src, self.spare)
        self.sheets.run(
            self.spare if self.gather else src, self.spare if self.scatter else dst, bins
        )
        if self.scatter:
            self.scatter.run(self.spare, dst)


def _is_direct(views: Views, memory: Memory, workspace: Workspace) -> NDArray[np.bool_]:
    """For each view, whether the engine can work on it where it lies."""
    devices, device_of = memory.device_numbers
    is_workspace = np.array([device == workspace.device for device in devices], bool)
    return np.asarray(is_workspace[device_of[views.buffer]] & np.isin(views.dtype, _ENGINE_DTYPES))


def _in_area(area: int, views: Views, starts: Ints) -> Views:
    """Where views lie in an area of scratch. A dtype that the engines lack becomes float32."""
    dtype = np.where(np.isin(views.dtype, _ENGINE_DTYPES), views.dtype, CODES["float32"])
    return Views.packed(area, dtype, starts * ITEMSIZES[dtype], views.shape)


def _staged_steps(
    ends: list[Views],
    places: Views,
    is_direct: list[bool],
    memories: tuple[Memory, Memory],
    workspace: Workspace,
) -> Iterator[_StagedSheets]:
    """Cut boxes into parts that fit in scratch. `ends` has the source, and any destination."""
    spare = workspace.spare.on(workspace.device)
    part_numel = workspace.spare.area_bytes // torch.float32.itemsize
    starts = np.cumsum(places.numel) - places.numel
    part, (places, *ends) = cut_stream(starts, part_numel, places, *ends)
    for _, index in indices_by_key(part):
        part_places = places[index]
        starts = np.cumsum(part_places.numel) - part_places.numel
        src = ends[0][index]
        dst = ends[1][index] if len(ends) > 1 else None
        gather = scatter = None
        if not is_direct[0]:
            staged = _in_area(0, src, starts)
            gather = Copier((src, staged), (memories[0], spare), workspace.scratch)
            src = staged
        if dst is not None and not is_direct[1]:
            staged = _in_area(1, dst, starts)
            scatter = Copier((staged, dst), (spare, memories[1]), workspace.scratch)
            dst = staged
        yield _StagedSheets(gather, _Sheets(src, dst, part_places, workspace), scatter, spare)


def _apply_strides(
    side: int, memory: Memory, ends: list[Views], places: Views
) -> tuple[list[Views], Views]:
    """Apply the tensors' real strides to one of `ends`, and cut the rest to match."""
    located, places = memory.locate(ends[side], places)
    ends = [
        located if index == side else memory.locate(ends[side], end)[1]
        for index, end in enumerate(ends)
    ]
    return ends, places


def scaled_checksums(
    src: Views, places: Views, positions: Views, memory: Memory, workspace: Workspace
) -> Ints | None:
    """The checksums of boxes as they would be scaled, if a kernel can take them where they lie.

    `positions` is as `packed` is in checksums.py. There is one launch for each pair of dtypes.
    """
    has_kernels = workspace.device != CPU and kernels_for(workspace.device) is not None
    is_direct = _is_direct(src, memory, workspace) & np.isin(positions.dtype, _ENGINE_DTYPES)
    if not has_kernels or not is_direct.all():
        return None
    sums = torch.zeros(positions.buffer.max() + 1, dtype=torch.int64, device=workspace.device)
    for _, rows in indices_by_key(src.dtype * len(NAMES) + positions.dtype):
        ends, alike_places = _apply_strides(0, memory, [src[rows], positions[rows]], places[rows])
        _Sheets(ends[0], ends[1], alike_places, workspace).digest(memory, sums)
    return sums.cpu().numpy()


class Scaler:
    """Like a `Copier`, but scales each block on the way. With no `dst`, it measures the blocks.

    None of its views may be a series.
    """

    def __init__(
        self,
        src: Views,
        dst: Views | None,
        places: Views,
        memories: tuple[Memory, Memory],
        workspace: Workspace,
    ) -> None:
        self._steps: list[_Sheets | _StagedSheets] = []
        if not len(src):
            return
        src_is_direct = _is_direct(src, memories[0], workspace)
        if dst is None:
            dst_dtype, dst_is_direct = src.dtype, np.ones(len(src), bool)
        else:
            dst_dtype, dst_is_direct = dst.dtype, _is_direct(dst, memories[1], workspace)
        keys = np.ravel_multi_index(
            (src.dtype, dst_dtype, src_is_direct, dst_is_direct), (len(NAMES), len(NAMES), 2, 2)
        )
        for _, index in indices_by_key(keys):
            ends = [src[index]] if dst is None else [src[index], dst[index]]
            is_direct = [bool(src_is_direct[index[0]]), bool(dst_is_direct[index[0]])]
            self._add_steps(ends, places[index], is_direct, memories, workspace)

    def _add_steps(
        self,
        ends: list[Views],
        places: Views,
        is_direct: list[bool],
        memories: tuple[Memory, Memory],
        workspace: Workspace,
    ) -> None:
        """Compile boxes that have the same dtypes, and are direct on the same sides."""
        # A staged side gets its real strides in its `Copier`.
        for side in range(len(ends)):
            if is_direct[side]:
                ends, places = _apply_strides(side, memories[side], ends, places)
        if all(is_direct):
            dst = ends[1] if len(ends) > 1 else None
            self._steps.append(_Sheets(ends[0], dst, places, workspace))
        else:
            self._steps += _staged_steps(ends, places, is_direct, memories, workspace)

    def run(self, src: Memory, dst: Memory) -> None:
        for step in self._steps:
            step.run(src, dst, src.own)
