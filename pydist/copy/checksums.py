"""Checksums of live tensors: rust/digest.rs's sum of each view's values in row-major order.

That sum can be taken in parts, given each part's position. So views may be cut freely, as long as
a second table, `packed`, is cut along with them. It says where each part would lie if the values
were packed in the summed dtype: its buffer is the number of the sum, and its offset the position.

On a GPU a kernel reads the values where they lie. On the host, the copy engine packs and casts them
into scratch, a part at a time. For any other device or cast, torch does that.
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
from pydist.copy.table import CopyTable, can_convert
from pydist.core.dtypes import NAMES, itemsize
from pydist.core.geometry.views import Ints, Views, boxes_of_ranges, cut_stream, indices_by_key
from pydist.core.planning.transforms import CAST

LARGEST_WORD_BYTES = 4
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _tensor_of(tensor: Tensor, views: Views, row: int) -> Tensor:
    """One row of `views` as a torch view of `tensor`."""
    size = tensor.element_size()
    offset = tensor.storage_offset() + int(views.offset[row]) // size
    strides = (views.strides[row] // size).tolist()
    return tensor.as_strided(views.shape[row].tolist(), strides, offset)


def _flat_values(box: Views, memory: Memory, scratch: Scratch) -> Tensor:
    """One box's values in row-major order, copied only if they do not lie that way."""
    tensor = memory.tensors[box.buffer[0]].detach()
    if box.buffer[0] not in memory.strided:
        values = _tensor_of(tensor, box, 0)
        if values.is_contiguous():
            return values.view(-1)
    area = scratch.on(tensor.device).tensors[0].view(tensor.dtype)[: int(box.numel[0])]
    live, packed = memory.locate(box, Views.packed(0, box.dtype, 0, box.shape))
    for row in range(len(live)):
        _tensor_of(area, packed, row).copy_(_tensor_of(tensor, live, row))
    return area


def _cast(values: Tensor, dtype: torch.dtype, scratch: Scratch) -> Tensor:
    """Cast flat values into scratch, with the bits that the copy engines would give."""
    _, area, mask = scratch.on(values.device).tensors
    cast = area.view(dtype)[: len(values)].copy_(values)
    # torch keeps a NaN a NaN, but its bits vary. The engines set all of them but the sign.
    is_nan = torch.ne(cast, cast, out=mask.view(torch.bool)[: len(cast)])
    integer = _INTEGERS[dtype.itemsize]
    cast.view(integer).masked_fill_(is_nan, torch.iinfo(integer).max)
    return cast


def _terms_by_torch(
    views: Views, packed: Views, is_cast: bool, memory: Memory, scratch: Scratch
) -> Iterator[tuple[int, int]]:
    """Yield the number of a sum and what to add to it, for each part that fits in scratch."""
    summed_dtype = DTYPES[packed.dtype[0]]
    word_bytes = min(summed_dtype.itemsize, LARGEST_WORD_BYTES)
    part_numel = scratch.area_bytes // max(DTYPES[views.dtype[0]].itemsize, summed_dtype.itemsize)
    _, (views, packed) = cut_stream(np.zeros_like(views.numel), part_numel, views, packed)
    views, packed = memory.apart(views, packed)
    for row, (number, offset) in enumerate(
        zip(packed.buffer.tolist(), packed.offset.tolist(), strict=True)
    ):
        values = _flat_values(views[row : row + 1], memory, scratch)
        if is_cast:
            values = _cast(values, summed_dtype, scratch)
        yield number, _native.digest(as_array(values.cpu()), word_bytes, offset // word_bytes)


def _terms_in_place(views: Views, packed: Views, memory: Memory) -> Iterable[tuple[int, int]]:
    """The terms of views that are contiguous on the host, and have the dtype that is summed."""
    if not len(views):
        return ()
    spans = np.column_stack([views.buffer, views.offset, views.nbytes, packed.offset])
    word_bytes = min(itemsize(NAMES[packed.dtype[0]]), LARGEST_WORD_BYTES)
    terms = _native.digests(memory.on_host, spans, word_bytes, torch.get_num_threads())
    return zip(packed.buffer.tolist(), terms.tolist(), strict=True)


def _terms_on_host(
    views: Views, packed: Views, is_cast: bool, memory: Memory, scratch: Scratch
) -> Iterator[tuple[int, int]]:
    """As `_terms_by_torch`, but many views share each part, and most need no scratch."""
    size = itemsize(NAMES[packed.dtype[0]])
    if not is_cast:
        views, packed = memory.apart(views, packed)
        is_whole = views.is_packed & ~memory.spans.is_strided[views.buffer]
        yield from _terms_in_place(views[is_whole], packed[is_whole], memory)
        if is_whole.all():
            return
        views, packed = views[~is_whole], packed[~is_whole]

    area = scratch.on(CPU)
    begins = np.cumsum(views.numel) - views.numel
    parts, (views, packed) = cut_stream(begins, scratch.area_bytes // size, views, packed)
    for _, rows in indices_by_key(parts):
        part, places = views[rows], packed[rows]
        nbytes = part.numel * size
        in_area = Views.packed(0, places.dtype, np.cumsum(nbytes) - nbytes, part.shape)
        CopyTable(*memory.locate(part, in_area), CPU, converts=is_cast).run(memory, area)
        yield from _terms_in_place(in_area, places, area)


def _terms_by_kernel(
    views: Views, packed: Views, is_cast: bool, memory: Memory, kernels: Kernels
) -> Iterable[tuple[int, int]]:
    """The number of each sum and what to add to it, from one launch."""
    devices, device_of = memory.device_numbers
    device = devices[device_of[views.buffer[0]]]
    sum_count = int(packed.buffer.max()) + 1
    dtypes = NAMES[views.dtype[0]], NAMES[packed.dtype[0]]
    src_unit, dst_unit = (min(itemsize(dtype), LARGEST_WORD_BYTES) for dtype in dtypes)

    # The kernel runs a copy into `packed`, but adds where it would write, so that has no bounds.
    views, packed = memory.locate(views, packed)
    table = _native.Table(views.as_bytes(src_unit), packed.as_bytes(dst_unit), (src_unit, dst_unit))
    table.check(memory.sizes, np.full(sum_count, np.iinfo(np.uintp).max, np.uintp))
    sums = torch.zeros(sum_count, dtype=torch.int64, device=device)
    uploaded = kernels.upload(table.rows(), device, tiled=True)
    kernels.digest(uploaded, memory, sums, dtypes if is_cast else src_unit)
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
    """The checksum of each view's values, as they are in the destination's dtype.

    Args:
        views: What to sum, in `memory`.
        memory: The buffers.
        before: The code of each view's own dtype.
        after: The code of the dtype in which each view is summed. Where it differs, they are cast.
        scratch: For views that torch must pack or cast.
        most_numel: If given, only that many of each view's first elements count.
        firsts: Makes each view a part of some larger one, from that byte on.
    """
    sums = [0] * len(views)
    numel = views.numel if most_numel is None else np.minimum(views.numel, most_numel)
    counted = boxes_of_ranges(views.shape, np.zeros_like(numel), numel)
    packed = Views.packed(np.arange(len(views)), after, firsts, views.shape).narrow(*counted)
    views, packed = memory.uniform(views.narrow(*counted), packed)

    is_cast = (before != after)[packed.buffer]
    devices, device_of = memory.device_numbers
    keys = np.ravel_multi_index(
        (device_of[views.buffer], views.dtype, packed.dtype, is_cast),
        (len(devices) or 1, len(NAMES), len(NAMES), 2),
    )
    for _, index in indices_by_key(keys):
        alike, alike_packed = views[index], packed[index]
        casts = bool(is_cast[index[0]])
        device = devices[device_of[alike.buffer[0]]]
        kernels = None if device == CPU else kernels_for(device)
        has_engine = not casts or can_convert(alike, alike_packed, CAST)
        terms: Iterable[tuple[int, int]]
        with torch.inference_mode():
            if device == CPU and has_engine:
                terms = _terms_on_host(alike, alike_packed, casts, memory, scratch)
            elif kernels and has_engine:
                terms = _terms_by_kernel(alike, alike_packed, casts, memory, kernels)
            else:
                terms = _terms_by_torch(alike, alike_packed, casts, memory, scratch)
            for number, term in terms:
                sums[number] = (sums[number] + term) % (1 << 64)
    return np.array(sums, np.uint64).view(np.int64)
