"""Block FP8 on the way: measures, quantises or dequantises boxes, given their places."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from pydist import _native
from pydist.copy.copier import Copier
from pydist.copy.kernels import kernels_for
from pydist.copy.launchers import FORMATS
from pydist.copy.memory import CPU, Memory, as_array
from pydist.copy.scratch import Scratch
from pydist.core.dtypes import CODES, ITEMSIZES, NAMES
from pydist.core.geometry.views import Ints, Views, cut_stream, elements_of, groups
from pydist.core.models.block_fp8 import CODE

_KNOWN = [CODES[name] for name in (*FORMATS, CODE)]
_Step: TypeAlias = Callable[[Memory, Memory], None]


class Workspace(NamedTuple):
    """Where the arithmetic is done. What lies elsewhere, or is float64, passes through `spare`."""

    device: torch.device
    block: tuple[int, int]
    spare: Scratch
    scratch: Scratch
    """For the copies to and from the spare one."""


def _sheet_rows(src: Views, dst: Views, places: Views, block: tuple[int, int]) -> Ints:
    """One for each matrix of each box, as rust/copy/fp8.rs has them."""
    box, at = elements_of(0 * src.shape[:, :-2], src.shape[:, :-2])
    start, shape = np.pad(at, ((0, 0), (0, 2))), src.shape[box]
    src, dst, places = (side.narrow(box, start, shape) for side in (src, dst, places))
    width = places.strides[:, -2]
    first, corner = np.divmod(np.column_stack(np.divmod(places.offset, width)), block)
    pitch = width // block[1]
    sides = [x for side in (src, dst) for x in (side.buffer, side.offset, side.strides[:, -2:])]
    bin = places.buffer + first[:, 0] * pitch + first[:, 1]
    return np.ascontiguousarray(np.column_stack([*sides, shape[:, -2:], corner, bin, pitch]))


class _Sheets:
    """Boxes of one pair of dtypes, on the workspace's device. With no `dst`, it measures them."""

    def __init__(self, src: Views, dst: Views | None, places: Views, workspace: Workspace) -> None:
        self._dtypes = NAMES[src.dtype[0]], "" if dst is None else NAMES[dst.dtype[0]]
        self._units = (
            int(ITEMSIZES[src.dtype[0]]),
            0 if dst is None else int(ITEMSIZES[dst.dtype[0]]),
        )
        rows = _sheet_rows(src, src if dst is None else dst, places, workspace.block)
        self._native, self._block = _native.Sheets(rows, workspace.block), workspace.block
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


def _is_at_hand(views: Views, memory: Memory, workspace: Workspace) -> Ints:
    devices, numbers = memory.device_numbers
    is_here = np.array([device == workspace.device for device in devices], bool)[
        numbers[views.buffer]
    ]
    return np.asarray(is_here & np.isin(views.dtype, _KNOWN), np.int64)


def _through_scratch(
    sides: list[Views], memories: tuple[Memory, Memory], at_hand: list[bool], workspace: Workspace
) -> Iterator[_Step]:
    """`sides` are the places, the source, and the destination if there is one."""
    spare, numel = workspace.spare.on(workspace.device), sides[0].numel
    number, sides = cut_stream(np.cumsum(numel) - numel, workspace.spare.area_bytes // 4, *sides)

    def step(places: Views, *ends: Views) -> _Step:
        begins, near = np.cumsum(places.numel) - places.numel, list(ends)
        for area, end in enumerate(ends):
            if not at_hand[area]:
                dtype = np.where(np.isin(end.dtype, _KNOWN), end.dtype, CODES["float32"])
                near[area] = Views.packed(area, dtype, begins * ITEMSIZES[dtype], end.shape)
        sheets = _Sheets(near[0], near[1] if len(near) > 1 else None, places, workspace)
        gather = (
            None
            if at_hand[0]
            else Copier((ends[0], near[0]), (memories[0], spare), workspace.scratch)
        )
        scatter = (
            None
            if at_hand[1]
            else Copier((near[1], ends[1]), (spare, memories[1]), workspace.scratch)
        )

        def run(src: Memory, dst: Memory) -> None:
            if gather:
                gather.run(src, spare)
            sheets.run(spare if gather else src, spare if scatter else dst, src.own)
            if scatter:
                scatter.run(spare, dst)

        return run

    return (step(*(side[index] for side in sides)) for _, index in groups(number))


def _in_place(src: Views, dst: Views | None, places: Views, workspace: Workspace) -> _Step:
    sheets = _Sheets(src, dst, places, workspace)
    return lambda src, dst: sheets.run(src, dst, src.own)


class Scaler:
    """Like a `Copier`, for views that are no series. With no `dst`, it measures."""

    def __init__(
        self,
        src: Views,
        dst: Views | None,
        places: Views,
        memories: tuple[Memory, Memory],
        workspace: Workspace,
    ) -> None:
        self._steps: list[_Step] = []
        if not len(src):
            return
        other = src if dst is None else dst
        at_hand = [_is_at_hand(src, memories[0], workspace), np.ones(len(src), np.int64)]
        if dst is not None:
            at_hand[1] = _is_at_hand(dst, memories[1], workspace)
        kinds = np.ravel_multi_index(
            (src.dtype, other.dtype, *at_hand), (len(NAMES), len(NAMES), 2, 2)
        )
        for _, index in groups(kinds):
            ends, its = [src[index], other[index]][: 1 + (dst is not None)], places[index]
            is_near = [bool(each[index[0]]) for each in at_hand]
            # Real strides apply here to what the arithmetic touches, and to the rest in its Copier.
            for side in (side for side in range(len(ends)) if is_near[side]):
                located, its = memories[side].locate(ends[side], its)
                ends = [
                    located if i == side else memories[side].locate(ends[side], end)[1]
                    for i, end in enumerate(ends)
                ]
            if all(is_near):
                self._steps.append(
                    _in_place(ends[0], None if dst is None else ends[1], its, workspace)
                )
            else:
                self._steps += _through_scratch([its, *ends], memories, is_near, workspace)

    def run(self, src: Memory, dst: Memory) -> None:
        for step in self._steps:
            step(src, dst)
