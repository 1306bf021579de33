"""Checksums of live tensors. They are read with torch, so they owe nothing to the copy engines."""

import zlib

import numpy as np
import torch
from torch import Tensor

from pydist.core.dtypes import ITEMSIZES
from pydist.core.geometry.views import Ints, Views, boxes_of_ranges, cut_at_multiples
from pydist.tensors.copying.copier import Scratch
from pydist.tensors.copying.memory import DTYPES, Memory, as_array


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
    room = scratch.on(tensor.device).tensors[0].view(tensor.dtype)[: int(box.numel[0])]
    live, packed = memory.locate(box, Views.packed(0, box.dtype, 0, box.shape))
    for row in range(len(live)):
        _view(room, packed, row).copy_(_view(tensor, live, row))
    return room


def checksums(
    views: Views,
    memory: Memory,
    before: Ints,
    after: Ints,
    scratch: Scratch,
    most_numel: int | None = None,
) -> Ints:
    """The CRC-32 of each view's values in the dtype `after`, to which they go from `before`.

    With `most_numel`, only that many of a view's first elements count.
    """
    sums = [0] * len(views)
    numel = views.numel if most_numel is None else np.minimum(views.numel, most_numel)
    step = scratch.area_bytes // np.maximum(ITEMSIZES[views.dtype], ITEMSIZES[after])
    index, _, low, high = cut_at_multiples(0 * numel, numel, step)
    part, start, shape = boxes_of_ranges(views.shape[index], low, high)
    boxes = views.narrow(index[part], start, shape)
    with torch.inference_mode():
        for row, view in enumerate(index[part].tolist()):
            values = _packed(boxes[row : row + 1], memory, scratch)
            if before[view] != after[view]:
                _, room, mask = scratch.on(values.device).tensors
                values = room.view(DTYPES[after[view]])[: len(values)].copy_(values)
                # A cast keeps a NaN a NaN, but its bits vary with the kernel.
                is_nan = torch.ne(values, values, out=mask.view(torch.bool)[: len(values)])
                values.masked_fill_(is_nan, torch.nan)
            sums[view] = zlib.crc32(as_array(values.cpu()).data, sums[view])
    return np.array(sums, np.int64)
