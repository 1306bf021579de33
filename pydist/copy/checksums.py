"""Checksums of live tensors: rust/digest.rs, of each view's values in row-major order.

On a GPU a kernel reads the values where they lie. Elsewhere torch reads and casts them.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from pydist import _native
from pydist.copy.kernels import kernels_for
from pydist.copy.launchers import Kernels
from pydist.copy.memory import CPU, DTYPES, Memory, as_array
from pydist.copy.scratch import Scratch
from pydist.copy.table import can_convert
from pydist.core.dtypes import NAMES, itemsize
from pydist.core.geometry.views import (
    Ints,
    Views,
    boxes_of_ranges,
    cut_stream,
    groups,
)
from pydist.core.planning.transforms import CAST

_LARGEST_WORD_BYTES = 4
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _view(tensor: Tensor, views: Views, row: int) -> Tensor:
    size = tensor.element_size()
    offset = tensor.storage_offset() + int(views.offset[row]) // size
    return tensor.as_strided(
        views.shape[row].tolist(), (views.strides[row] // size).tolist(), offset
    )


def _packed(box: Views, memory: Memory, scratch: Scratch) -> Tensor:
    """One box's values in row-major order, copied only if they do not lie that way."""
    tensor = memory.tensors[box.buffer[0]].detach()
    if box.buffer[0] not in memory.strided and (values := _view(tensor, box, 0)).is_contiguous():
        return values.view(-1)
    area = scratch.on(tensor.device).tensors[0].view(tensor.dtype)[: int(box.numel[0])]
    live, packed = memory.locate(box, Views.packed(0, box.dtype, 0, box.shape))
    for row in range(len(live)):
        _view(area, packed, row).copy_(_view(tensor, live, row))
    return area


def _in_torch(
    views: Views, places: Views, is_cast: bool, memory: Memory, scratch: Scratch
) -> Iterator[tuple[int, int]]:
    """Yields the number of a sum, and what to add to it."""
    after = DTYPES[places.dtype[0]]
    unit = min(after.itemsize, _LARGEST_WORD_BYTES)
    step = scratch.area_bytes // max(DTYPES[views.dtype[0]].itemsize, after.itemsize)
    _, (views, places) = cut_stream(0 * views.numel, step, views, places)
    views, places = memory.apart(views, places)
    for row, (number, _, offset) in enumerate(places.rows[:, :3].tolist()):
        values = _packed(views[row : row + 1], memory, scratch)
        if is_cast:
            _, area, mask = scratch.on(values.device).tensors
            values = area.view(after)[: len(values)].copy_(values)
            # A cast keeps a NaN a NaN, but its bits vary. These are the copy engines'.
            is_nan = torch.ne(values, values, out=mask.view(torch.bool)[: len(values)])
            integer = _INTEGERS[after.itemsize]
            values.view(integer).masked_fill_(is_nan, torch.iinfo(integer).max)
        yield number, _native.digest(as_array(values.cpu()), unit, offset // unit)


def _in_kernel(
    views: Views, places: Views, is_cast: bool, memory: Memory, kernels: Kernels
) -> Iterable[tuple[int, int]]:
    devices, on = memory.device_numbers
    device, count = devices[on[views.buffer[0]]], int(places.buffer.max()) + 1
    dtypes = NAMES[views.dtype[0]], NAMES[places.dtype[0]]
    before, after = (min(itemsize(dtype), _LARGEST_WORD_BYTES) for dtype in dtypes)
    views, places = memory.locate(views, places)
    table = _native.Table(views.as_bytes(before), places.as_bytes(after), (before, after))
    table.check(memory.sizes, np.full(count, np.iinfo(np.uintp).max, np.uintp))
    sums = torch.zeros(count, dtype=torch.int64, device=device)
    rows = kernels.upload(table.rows(), device, tiled=True)
    kernels.digest(rows, memory, sums, dtypes if is_cast else before)
    return enumerate(sums.tolist())


def checksums(
    views: Views,
    memory: Memory,
    before: Ints,
    after: Ints,
    scratch: Scratch,
    most_numel: int | None = None,
    firsts: Ints | int = 0,
) -> Ints:
    """Of each view's values in the dtype `after`, to which they go from `before`.

    With `most_numel`, only that many of a view's first elements count. `firsts` makes each view
    a part of some larger one, from that byte on.
    """
    sums = [0] * len(views)
    numel = views.numel if most_numel is None else np.minimum(views.numel, most_numel)
    parts = boxes_of_ranges(views.shape, 0 * numel, numel)
    places = Views.packed(np.arange(len(views)), after, firsts, views.shape).narrow(*parts)
    views, places = memory.uniform(views.narrow(*parts), places)
    is_cast = (before != after)[places.buffer]
    devices, on = memory.device_numbers
    keys = (on[views.buffer], views.dtype, places.dtype, is_cast)
    for _, index in groups(np.ravel_multi_index(keys, (len(devices) or 1, *[len(NAMES)] * 2, 2))):
        device = devices[on[views.buffer[index[0]]]]
        alike = views[index], places[index], bool(is_cast[index[0]]), memory
        kernels = None if device == CPU else kernels_for(device)
        with torch.inference_mode():
            if kernels and (not alike[2] or can_convert(*alike[:2], CAST)):
                terms = _in_kernel(*alike, kernels)
            else:
                terms = _in_torch(*alike, scratch)
            for number, term in terms:
                sums[number] = (sums[number] + term) % (1 << 64)
    return np.array(sums, np.uint64).view(np.int64)
