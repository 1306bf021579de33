"""Checksums of live tensors. They are read with torch, so they owe nothing to the copy engines."""

import zlib

import numpy as np
import torch

from pydist.core.dtypes import ITEMSIZES
from pydist.core.geometry.views import Ints, Views, boxes_of_ranges, cut_at_multiples
from pydist.tensors.copying.memory import DTYPES, Memory, as_array

_NUMEL_AT_ONCE = 1 << 20


def checksums(views: Views, memory: Memory, before: Ints, after: Ints) -> Ints:
    """The CRC-32 of each view's values in the dtype `after`, to which they go from `before`."""
    sums = [0] * len(views)
    index, _, low, high = cut_at_multiples(0 * views.numel, views.numel, _NUMEL_AT_ONCE)
    part, start, shape = boxes_of_ranges(views.shape[index], low, high)
    index = index[part]
    boxes = views.narrow(index, start, shape)
    itemsize = ITEMSIZES[boxes.dtype]
    offsets, strides = (boxes.offset // itemsize).tolist(), boxes.strides // itemsize[:, None]
    current, flat = -1, torch.empty(0)
    for box in np.argsort(boxes.buffer, kind="stable").tolist():
        if boxes.buffer[box] != current:
            current = boxes.buffer[box]
            flat = memory.tensors[current].detach().contiguous().view(-1)
        view = index[box]
        values = flat[offsets[box] :].as_strided(shape[box].tolist(), strides[box].tolist())
        values = values.to(DTYPES[after[view]])
        if before[view] != after[view]:
            # A cast keeps a NaN a NaN, but its bits vary with the kernel.
            values = values.masked_fill(values.isnan(), torch.nan)
        sums[view] = zlib.crc32(as_array(values.cpu().contiguous()).data, sums[view])
    return np.array(sums, np.int64)
