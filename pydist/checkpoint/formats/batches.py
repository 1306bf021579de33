"""Cuts a writer's files into batches, and describes a wave of batches as a layout.

A *batch* is as many bytes of its files as a writer holds at a time, laid out in memory just as they
will lie on the disk. Since the batches form a layout, saving is a reshard like any other.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pydist.checkpoint.formats.checkpoint import data_bytes, file_header
from pydist.checkpoint.formats.stored import StoredTensor
from pydist.core.dtypes import itemsize
from pydist.core.geometry.partition import round_up
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.strided_copy import StridedCopy, chain, piece_rows, strided_copy, without
from pydist.core.layouts.kinds.traced import Held, ShardMetadata, TracedLayout
from pydist.core.layouts.layout import Layout
from pydist.core.memo import remembered
from pydist.core.models.converted import Converted
from pydist.core.models.spec import ModelSpec, catalog_of, model_with
from pydist.core.values import FrozenMatrix

BLOCK_BYTES = 4096
"""Extents begin at a multiple of this, in a file and in memory, as direct writes need."""


class FileExtent(NamedTuple):
    """The range of one file's bytes that a batch holds."""

    file: int
    """The file's number."""
    begin_bytes: int
    end_bytes: int
    at_bytes: int
    """Where the extent begins in its batch."""
    header: bytes
    """The part of the file's header with which the extent begins, if any."""
    is_last: bool
    """Whether the file ends with this extent."""

    @property
    def in_batch(self) -> slice:
        """The extent's bytes in its batch."""
        return slice(self.at_bytes, self.at_bytes + self.end_bytes - self.begin_bytes)


class TensorSlice(NamedTuple):
    """The range of a flattened tensor's elements that a batch holds."""

    begin: int
    end: int
    dtype: str
    at_bytes: int
    """Where the slice begins in its batch."""

    @property
    def in_batch(self) -> slice:
        """The slice's bytes in its batch."""
        return slice(self.at_bytes, self.at_bytes + (self.end - self.begin) * itemsize(self.dtype))


class SliceRun(NamedTuple):
    """Slices of one dtype that follow one another in a batch, and are filled as one tensor."""

    dtype: str
    at_bytes: int
    end_bytes: int
    names: list[str]


@dataclass(frozen=True)
class WriteBatch:
    """One buffer's worth of a writer's files, seen both as ranges of files and of tensors."""

    extents: list[FileExtent]
    slices: dict[str, TensorSlice]
    """By tensor name."""

    @cached_property
    def runs(self) -> dict[str, SliceRun]:
        """By the name of each run's first tensor."""
        runs: list[SliceRun] = []
        for name, part in self.slices.items():
            in_batch = part.in_batch
            if runs and (runs[-1].dtype, runs[-1].end_bytes) == (part.dtype, in_batch.start):
                dtype, at_bytes, _, names = runs.pop()
            else:
                dtype, at_bytes, names = part.dtype, in_batch.start, []
            names.append(name)
            runs.append(SliceRun(dtype, at_bytes, in_batch.stop, names))
        return {run.names[0]: run for run in runs}

    @property
    def nbytes(self) -> int:
        """The bytes of the tensors, without headers and padding."""
        return sum(run.end_bytes - run.at_bytes for run in self.runs.values())


def batches_of(
    files: Mapping[int, Mapping[str, StoredTensor]], batch_bytes: int
) -> Iterator[WriteBatch]:
    """Cut files, which are given by number, into batches. `batch_bytes` is whole blocks."""
    batch = WriteBatch([], {})
    used_bytes = 0
    for number, tensors in files.items():
        header = file_header(tensors)
        file_bytes = len(header) + data_bytes(tensors)
        waiting = deque((name, tensor) for name, tensor in tensors.items() if tensor.nbytes)
        begin = 0
        while begin < file_bytes:
            end = min(file_bytes, begin + batch_bytes - used_bytes)
            is_last = end == file_bytes
            extent = FileExtent(number, begin, end, used_bytes, header[begin:end], is_last)
            batch.extents.append(extent)
            batch.slices.update(_take_slices(waiting, extent, len(header)))

            used_bytes = round_up(used_bytes + end - begin, BLOCK_BYTES)
            begin = end
            if used_bytes == batch_bytes:
                yield batch
                batch = WriteBatch([], {})
                used_bytes = 0
    if batch.extents:
        yield batch


def _take_slices(
    waiting: deque[tuple[str, StoredTensor]], extent: FileExtent, header_bytes: int
) -> dict[str, TensorSlice]:
    """The slices that lie in an extent. Each tensor that ends in it leaves `waiting`."""
    slices = {}
    while waiting:
        name, tensor = waiting[0]
        tensor_begin = header_bytes + tensor.offset_bytes
        if tensor_begin >= extent.end_bytes:
            break
        # The slice's first byte and its end, counted from the start of the tensor.
        low = max(extent.begin_bytes - tensor_begin, 0)
        high = min(extent.end_bytes - tensor_begin, tensor.nbytes)
        at_bytes = extent.at_bytes + tensor_begin + low - extent.begin_bytes
        size = itemsize(tensor.dtype)
        slices[name] = TensorSlice(low // size, high // size, tensor.dtype, at_bytes)
        if high < tensor.nbytes:
            break
        waiting.popleft()
    return slices


@remembered
def partly_held(model: ModelSpec) -> dict[str, list[StridedCopy]]:
    """The stored tensors that the live model holds only in part, each with the parts that it holds.

    A save fills the rest of such a tensor with zeros.
    """
    if not isinstance(model.structure, Converted):
        return {}
    held: dict[int, set[StridedCopy]] = {}
    for members in model.structure.members.values():
        for number, run in members:
            # Keep the stored tensor's side of the copy, without the dims that only repeat it.
            dims = [(size, step, step) for size, step, _ in run.dims if step]
            held.setdefault(number, set()).add(strided_copy(run.src, run.src, dims))

    parts = {}
    for number, (name, shape) in enumerate(model.shapes.items()):
        held_numel = sum(run.numel for run in held.get(number, ()))
        if 0 < held_numel < math.prod(shape):
            parts[name] = list(held[number])
    return parts


def layout_of_batches(
    model: ModelSpec, batches: Mapping[int, WriteBatch], held_parts: Mapping[str, list[StridedCopy]]
) -> Layout:
    """The layout in which each writer holds its batch's runs, as flat tensors.

    `batches` are by rank. `held_parts` is from `partly_held`, and its tensors are padding outside
    those parts.
    """
    names: list[str] = []
    for batch in batches.values():
        names += batch.slices
    model = model_with(model, dict.fromkeys(names))
    holdings = [_holding_of(model, batch, held_parts) for batch in batches.values()]
    return TracedLayout(
        model=model,
        ranks=tuple(batches),
        holdings=tuple(holdings),
        seats=tuple(range(len(holdings))),
    )


def _holding_of(
    model: ModelSpec, batch: WriteBatch, held_parts: Mapping[str, list[StridedCopy]]
) -> ShardMetadata:
    """One writer's local tensors, and the pieces of the model that fill them."""
    catalog = catalog_of(model)
    tensors = []
    wholes = []
    tables = []
    for local, (run_name, run) in enumerate(batch.runs.items()):
        size = itemsize(run.dtype)
        tensors.append(Held(run_name, ((run.end_bytes - run.at_bytes) // size,), run.dtype, ()))
        for name in run.names:
            begin, end, _, at_bytes = batch.slices[name]
            offset = (at_bytes - run.at_bytes) // size
            shape = catalog.shapes[name]
            if end - begin == math.prod(shape) and name not in held_parts:
                wholes.append((catalog.ids[name], local, offset))
                continue

            whole_slice = strided_copy(begin, offset, [(end - begin, 1, 1)])
            if name in held_parts:
                filled, padding = _split_off_padding(whole_slice, held_parts[name])
            else:
                filled, padding = [whole_slice], []
            for copy in filled:
                tables.append(piece_rows(catalog.ids[name], local, copy, shape, catalog.ndim))
            for copy in padding:
                tables.append(piece_rows(PADDING, local, copy, (), catalog.ndim))
    tables.append(Pieces.of_wholes(np.array(wholes, np.int64), catalog.padded_shapes).rows)
    rows = Pieces.join(tables, catalog.ndim).rows
    return ShardMetadata(tensors=tuple(tensors), pieces=FrozenMatrix(rows))


def _split_off_padding(
    whole_slice: StridedCopy, held: list[StridedCopy]
) -> tuple[list[StridedCopy], list[StridedCopy]]:
    """The parts of a slice that lie in the `held` parts of its tensor, and the other parts."""
    filled: list[StridedCopy] = []
    for part in held:
        filled += chain(part, whole_slice)

    padding = [whole_slice]
    for run in filled:
        remaining: list[StridedCopy] = []
        for part in padding:
            remaining += without(part, run)
        padding = remaining
    return filled, padding
