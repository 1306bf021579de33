"""The files of a save as a layout, so that saving is a reshard like any other."""

import math
from collections.abc import Mapping

from pydist.checkpoint.formats.loads import Slice
from pydist.core.geometry.matrix import FrozenMatrix
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.runs import Run, chain, piece_rows, run_of, without
from pydist.core.layouts.kinds.traced import Held, Holding, TracedLayout
from pydist.core.layouts.layout import Layout
from pydist.core.models.converted import Converted
from pydist.core.models.spec import ModelSpec, catalog_of, model_with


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
    model: ModelSpec, loads: Mapping[int, Mapping[str, Slice]], parts: Mapping[str, list[Run]]
) -> Layout:
    """Each rank holding some slices as flat tensors. Outside `parts`, those named have zeros."""
    model = model_with(model, dict.fromkeys(name for load in loads.values() for name in load))
    catalog, holdings = catalog_of(model), []
    for load in loads.values():
        tables = []
        for local, (name, (begin, end, _, _)) in enumerate(load.items()):
            whole = run_of(begin, 0, [(end - begin, 1, 1)])
            runs, rest = [whole], []
            if name in parts:
                runs, rest = [x for run in parts[name] for x in chain(run, whole)], [whole]
            for run in runs:
                rest = [part for each in rest for part in without(each, run)]
                shape = model.shapes[name]
                tables.append(piece_rows(catalog.ids[name], local, run, shape, catalog.ndim))
            tables += [piece_rows(PADDING, local, run, (), catalog.ndim) for run in rest]
        held = tuple(Held(name, (x.end - x.begin,), x.dtype, ()) for name, x in load.items())
        rows = Pieces.join(tables, catalog.ndim).rows
        holdings.append(Holding(tensors=held, pieces=FrozenMatrix(rows)))
    return TracedLayout(
        model=model, ranks=tuple(loads), holdings=tuple(holdings), seats=tuple(range(len(loads)))
    )
