"""The files of a save as a layout, so that saving is a reshard like any other."""

import math
from collections.abc import Mapping

from pydist.core.formats.checkpoint import Stored
from pydist.core.geometry.matrix import FrozenMatrix
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.runs import Run, piece_rows, run_of, without
from pydist.core.layouts.kinds.traced import Held, Holding, TracedLayout
from pydist.core.layouts.layout import Layout
from pydist.core.models.converted import Converted, Source
from pydist.core.models.spec import ModelSpec, catalog_of


def partly_held(model: ModelSpec) -> dict[str, list[Run]]:
    """The stored tensors that have elements which no live one has, with the parts that do."""
    held: dict[int, set[Run]] = {}
    for members in (
        model.structure.members.values() if isinstance(model.structure, Converted) else ()
    ):
        for tensor, run in members:
            dims = [(size, step, step) for size, step, _ in run.dims if step]
            held.setdefault(tensor, set()).add(run_of(run.src, run.src, dims))
    return {
        name: list(held[number])
        for number, (name, shape) in enumerate(model.shapes.items())
        if 0 < sum(run.numel for run in held.get(number, ())) < math.prod(shape)
    }


def files_layout(
    model: ModelSpec, files: Mapping[int, Mapping[str, Stored]], parts: Mapping[str, list[Run]]
) -> Layout:
    """Each rank holding the whole tensors of one file. Outside `parts`, those named have zeros."""
    catalog, holdings = catalog_of(model), []
    for file in files.values():
        tables = []
        for local, (name, (_, _, shape, _)) in enumerate(file.items()):
            whole = [Source.whole(name, shape).run] * (0 not in shape)
            runs, rest = parts.get(name, whole), whole * (name in parts)
            for run in runs:
                rest = [part for each in rest for part in without(each, run)]
                tables.append(piece_rows(catalog.ids[name], local, run, shape, catalog.ndim))
            tables += [piece_rows(PADDING, local, run, (), catalog.ndim) for run in rest]
        held = tuple(Held(name, t.shape, t.dtype, ()) for name, t in file.items())
        rows = Pieces.join(tables, catalog.ndim).rows
        holdings.append(Holding(tensors=held, pieces=FrozenMatrix(rows)))
    return TracedLayout(
        model=model, ranks=tuple(files), holdings=tuple(holdings), seats=tuple(range(len(files)))
    )
