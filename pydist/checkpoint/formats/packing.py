"""Stored tensors as a layout in which each file is a few long tensors.

A mixture of experts stores tens of thousands of small tensors. To make a view of each, and to check
it, takes longer than to copy it. So a load takes all that a file has in one dtype as one flat local
tensor, a *run*, of which the stored tensors are the pieces.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from pydist.checkpoint.formats.checkpoint import StoredTensor
from pydist.core.dtypes import itemsize
from pydist.core.geometry.pieces import Pieces
from pydist.core.geometry.views import indices_by_key
from pydist.core.layouts.kinds.traced import Held, ShardMetadata, TracedLayout
from pydist.core.layouts.kinds.unsharded import Reading
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import SCALE_SUFFIX
from pydist.core.models.spec import catalog_of, with_dtypes
from pydist.core.values import FrozenMatrix


class PackedFiles(NamedTuple):
    """A layout in which some ranks each hold all the runs."""

    layout: Layout
    runs: dict[str, StoredTensor]
    """Where each local tensor lies."""


def packed(
    reading: Reading, stored: Mapping[str, StoredTensor], ranks: Iterable[int]
) -> PackedFiles | None:
    """The tensors that `reading` names as runs, or None unless each is a logical tensor as it lies.

    Those that are fused, stored twice, or scales that must be widened, need a view of their own.
    """
    catalog = catalog_of(reading.model)
    tensors = {name: stored[key] for name, key in reading.names.items()}
    numbers = [catalog.ids.get(name) for name in tensors]
    if catalog.live or None in numbers or len(set(numbers)) < len(numbers):
        return None
    if reading.widens_scales:
        scales = (tensor for name, tensor in tensors.items() if name.endswith(SCALE_SUFFIX))
        if any(itemsize(scale.dtype) == 1 for scale in scales):
            return None

    run_numbers: dict[tuple[int, str, int], int] = {}
    firsts: list[StoredTensor] = []
    placed: list[int] = []
    dtypes = {}
    for name, tensor in tensors.items():
        file, offset_bytes, _, dtype = tensor
        offset, misalignment = divmod(offset_bytes, itemsize(dtype))
        run = run_numbers.setdefault((id(file), dtype, misalignment), len(run_numbers))
        if run == len(firsts):
            firsts.append(tensor)
        number = catalog.ids[name]
        placed += (number, run, offset)
        dtypes[catalog.names[number]] = dtype
    pieces = Pieces.of_wholes(np.array(placed, np.int64), catalog.padded_shapes)
    pieces = pieces[np.asarray(pieces.shape.all(axis=1))]
    if len(set(pieces.local.tolist())) < len(firsts) or not firsts:
        return None  # A run would be empty.

    runs = {}
    for run, rows in indices_by_key(pieces.local):
        begin = int(pieces.offset[rows].min())
        end = int((pieces.offset[rows] + pieces.shape[rows].prod(axis=1)).max())
        pieces.offset[rows] -= begin
        file, offset_bytes, _, dtype = firsts[run]
        begin_bytes = begin * itemsize(dtype) + offset_bytes % itemsize(dtype)
        runs[f"run {run}"] = StoredTensor(file, begin_bytes, (end - begin,), dtype)

    held = tuple(Held(name, run.shape, run.dtype, ()) for name, run in runs.items())
    ranks = tuple(ranks)
    layout = TracedLayout(
        model=with_dtypes(reading.model, dtypes),
        ranks=ranks,
        holdings=(ShardMetadata(tensors=held, pieces=FrozenMatrix(pieces.rows)),),
        seats=(0,) * len(ranks),
    )
    return PackedFiles(layout, runs)
