"""Stored tensors as a layout in which each file is a few long tensors.

A mixture of experts stores tens of thousands of small tensors. To make a view of each, and to check
it, takes longer than to copy it. So a load takes all that a file has in one dtype as one flat local
tensor, a *run*, of which the stored tensors are the pieces.
"""

from collections.abc import Iterable
from itertools import compress
from typing import NamedTuple

import numpy as np

from pydist.checkpoint.formats.stored import StoredTensor, StoredTensors
from pydist.core.dtypes import ITEMSIZES, NAMES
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


def packed(reading: Reading, stored: StoredTensors, ranks: Iterable[int]) -> PackedFiles | None:
    """The tensors that `reading` names as runs, or None unless each is a logical tensor as it lies.

    Those that are fused, stored twice, or scales that must be widened, need a view of their own.
    """
    catalog = catalog_of(reading.model)
    numbers = list(map(catalog.ids.get, reading.names))
    if not numbers or catalog.live or None in numbers or len(set(numbers)) < len(numbers):
        return None
    places = stored.places_of(reading.names.values())
    itemsizes = ITEMSIZES[places.dtype]
    if reading.widens_scales:
        of_one_byte = compress(reading.names, itemsizes == 1)
        if any(name.endswith(SCALE_SUFFIX) for name in of_one_byte):
            return None

    offsets, misalignments = np.divmod(places.offset_bytes, itemsizes)
    # Tensors share a run if they agree in their file, their dtype and their misalignment.
    run_keys = (places.file * len(NAMES) + places.dtype) * ITEMSIZES.max() + misalignments
    _, firsts, run_numbers = np.unique(run_keys, return_index=True, return_inverse=True)
    placed = np.column_stack([np.array(numbers), run_numbers, offsets])
    pieces = Pieces.of_wholes(placed.ravel(), catalog.padded_shapes)
    pieces = pieces[np.asarray(pieces.shape.all(axis=1))]
    if len(np.unique(pieces.local)) < len(firsts):
        return None  # A run would be empty.

    runs = {}
    for run, rows in indices_by_key(pieces.local):
        begin = int(pieces.offset[rows].min())
        end = int((pieces.offset[rows] + pieces.shape[rows].prod(axis=1)).max())
        pieces.offset[rows] -= begin
        first = firsts[run]
        file = stored.files[places.file[first]]
        begin_bytes = int(begin * itemsizes[first] + misalignments[first])
        dtype = NAMES[places.dtype[first]]
        runs[f"run {run}"] = StoredTensor(file, begin_bytes, (end - begin,), dtype)

    named = zip(placed[:, 0].tolist(), places.dtype.tolist(), strict=True)
    dtypes = {catalog.names[number]: NAMES[code] for number, code in named}
    held = tuple(Held(name, run.shape, run.dtype, ()) for name, run in runs.items())
    ranks = tuple(ranks)
    layout = TracedLayout(
        model=with_dtypes(reading.model, dtypes),
        ranks=ranks,
        holdings=(ShardMetadata(tensors=held, pieces=FrozenMatrix(pieces.rows)),),
        seats=(0,) * len(ranks),
    )
    return PackedFiles(layout, runs)
