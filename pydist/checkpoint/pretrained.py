"""Loads files whose names or forms are not the layout's, as `from_pretrained` would."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from pydist.core.dtypes import NAMES
from pydist.core.errors import PydistError, some
from pydist.core.geometry.matrix import FrozenMatrix
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.assembly import LiveTensors
from pydist.core.layouts.groups import Shard
from pydist.core.layouts.kinds.live import LiveLayout
from pydist.core.layouts.kinds.live_model import stored_model_of, with_live_form
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.kinds.traced import Held, Holding, traced_layout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.converted import Source
from pydist.core.models.wrappers import likely_cause
from pydist.core.planning.planner import Planner
from pydist.integrations.transformers.config import module_for
from pydist.integrations.transformers.mapping import initial_values, may_be_absent, trace_loading
from pydist.reshard.executor.unsharded import headers_of
from pydist.weights.binding.binding import BoundTensors, Weights
from pydist.weights.binding.modules import skeleton_of
from pydist.weights.describing import convertible, placed_entries, with_sources


def module_behind(layout: Layout, weights: Weights | None) -> Any:
    """The transformers model of whose tensors the layout's local ones are windows, if known."""
    if not isinstance(layout, LiveLayout | TorchLayout) or layout.renames:
        return None
    module = convertible(weights)
    if module is None and isinstance(layout, LiveLayout) and layout.model.config_json:
        with suppress(PydistError):
            return convertible(module_for(json.loads(layout.model.config_json)))
    return module


def _chosen(layout: Layout, shard: Shard, only: Sequence[str] | None) -> list[int]:
    """The local tensors that `only` selects. Each must be selected whole."""
    if only is None:
        return list(range(len(shard.locals)))
    catalog = index_of(layout).catalog
    numbers = [catalog.ids[name] for pattern in only for name in catalog.matching(pattern, "only")]
    pieces = shard.pieces[shard.pieces.tensor != PADDING]
    inside = np.isin(pieces.tensor, numbers)
    for split in np.intersect1d(pieces.local[inside], pieces.local[~inside]):
        name = shard.locals[split].name
        raise PydistError(f"only= selects a part of {name}, which these files hold in another form")
    return [index for index, local in enumerate(shard.locals) if local.tensor in set(numbers)]


def as_transformers_loads(
    module: Any,
    files: Mapping[str, Tensor],
    layout: Layout,
    rank: int,
    into: Weights | None,
    only: Sequence[str] | None,
) -> tuple[Layout, dict[str, Tensor], set[str]]:
    """The rank's same local tensors as a layout of the files' tensors; those tensors, with any
    that transformers makes up; and the stored names that the module has a place for.
    """
    shard, full = index_of(layout).shard(rank), dict(files)
    if into is not None:
        # Only the first layout knows where a DTensor's shard must lie.
        BoundTensors(into, Planner(layout, [layout], None, only).ends(rank)[1], "destination")
    chosen = _chosen(layout, shard, only)
    naming = trace_loading(module, headers_of(files))
    used = {source.name for each in naming.sources.values() for source in each if source.name}
    found = with_sources(placed_entries(skeleton_of(module))[0], naming, complete=True)
    entries = {entry.name: entry for entry in found}

    names = [shard.locals[index].name for index in chosen]
    absent = [name for name in names if name not in entries or entries[name].sources == ()]
    optional = [name for name in absent if name in entries and may_be_absent(module, name)]
    for name, value in initial_values(module, optional).items() if optional else ():
        full[made_up := f"{name} as initialised"] = value
        entries[name] = entries[name]._replace(sources=(Source.whole(made_up, value.shape),))
        absent.remove(name)
    if absent:
        unknown = some(sorted(files.keys() - used), 3)
        instead = f"; it has {unknown}, which the model lacks" if unknown else ""
        raise PydistError(
            f"the source lacks {some(absent)}{instead}; only= loads the others alone"
            f"{likely_cause(absent, files)}"
        )

    # Aliases are listed too, so that files which hold a tie twice are checked to agree.
    owners = {entries[name].tied_to or name for name in names}
    entries = {n: e for n, e in entries.items() if (e.tied_to or n) in owners and e.sources != ()}
    model = with_live_form(stored_model_of(entries), entries, always=True)
    locals_ = [shard.locals[index] for index in chosen]
    tensors = LiveTensors(model, ((local.name, local) for local in locals_))
    pieces = tensors.group([0], lambda local, _: local.window or ()).pieces()
    held = [
        Held(local.name, local.shape, NAMES[shard.dtypes[index]], local.aliases)
        for index, local in zip(chosen, locals_, strict=True)
    ]
    others = tuple(name for local in shard.locals for name in (local.name, *local.aliases))
    holding = Holding(tensors=tuple(held), pieces=FrozenMatrix(pieces.rows), others=others)
    return traced_layout(model, [holding], {rank: 0}), full, used
