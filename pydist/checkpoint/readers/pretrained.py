"""Loads files whose names or forms are not the layout's, as `from_pretrained` would."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pydist.core.dtypes import NAMES
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.flat_cuts import pieces_in_ranges
from pydist.core.geometry.pieces import PADDING
from pydist.core.geometry.windows import whole_window
from pydist.core.layouts.fusion import LiveTensors
from pydist.core.layouts.groups import Shard
from pydist.core.layouts.kinds.live import LiveLayout, stored_model_of, with_live_form
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.kinds.traced import Held, ShardMetadata, traced_layout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.converted import StoredPart
from pydist.core.models.names import likely_cause
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.planner import Planner
from pydist.core.values import FrozenMatrix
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


def _selected_locals(layout: Layout, shard: Shard, only: Sequence[str] | None) -> list[int]:
    """The numbers of the local tensors that `only` selects. Each must be selected whole."""
    if only is None:
        return list(range(len(shard.locals)))
    catalog = index_of(layout).catalog
    selected: set[int] = set()
    for pattern in only:
        selected.update(catalog.ids[name] for name in catalog.matching(pattern, "only"))

    pieces = shard.pieces[shard.pieces.tensor != PADDING]
    is_selected = np.isin(pieces.tensor, list(selected))
    split_locals = np.intersect1d(pieces.local[is_selected], pieces.local[~is_selected])
    if len(split_locals):
        name = shard.locals[split_locals[0]].name
        raise PydistError(f"only= selects a part of {name}, which these files hold in another form")
    return [number for number, local in enumerate(shard.locals) if local.tensor in selected]


class TracedLoad(NamedTuple):
    """A load, restated in terms of the files' own tensors."""

    layout: Layout
    """The rank's same local tensors, as a layout of a model whose tensors are `tensors`."""
    tensors: dict[str, Tensor]
    """The files' tensors, and any that transformers makes up because the files lack them."""
    used: set[str]
    """The stored names that the module has a place for."""


def as_transformers_loads(
    module: Any,
    files: Mapping[str, Tensor],
    layout: Layout,
    rank: int,
    into: Weights | None,
    only: Sequence[str] | None,
) -> TracedLoad:
    """Trace how transformers would load `files` into `module`, and restate a rank's load so."""
    shard = index_of(layout).shard(rank)
    if into is not None:
        # Binding checks `into` now, as only this layout knows where a DTensor's shard must lie.
        _, destination = Planner(layout, [layout], None, only).ends(rank)
        BoundTensors(into, destination, "destination")
    selected = _selected_locals(layout, shard, only)

    naming = trace_loading(module, headers_of(files))
    used: set[str] = set()
    for sources in naming.sources.values():
        used.update(source.name for source in sources if source.name)
    module_entries = placed_entries(skeleton_of(module))[0]
    entries = {entry.name: entry for entry in with_sources(module_entries, naming, complete=True)}

    names = [shard.locals[number].name for number in selected]
    absent = [name for name in names if name not in entries or entries[name].sources == ()]
    made_up = _make_up_optional(module, absent, entries)
    absent = [name for name in absent if name not in entries or entries[name].sources == ()]
    if absent:
        unknown = abbreviate(sorted(files.keys() - used), 3)
        instead = f"; it has {unknown}, which the model lacks" if unknown else ""
        raise PydistError(
            f"the source lacks {abbreviate(absent)}{instead}; only= loads the others alone"
            f"{likely_cause(absent, files)}"
        )

    # Aliases are listed too, so that files which hold a tie twice are checked to agree.
    owners = {entries[name].tied_to or name for name in names}
    needed = {}
    for name, entry in entries.items():
        if (entry.tied_to or name) in owners and entry.sources != ():
            needed[name] = entry
    model = with_live_form(stored_model_of(needed), needed, always=True)
    return TracedLoad(_layout_over(model, shard, selected, rank), {**files, **made_up}, used)


def _make_up_optional(
    module: Any, absent: Iterable[str], entries: dict[str, Any]
) -> dict[str, Tensor]:
    """Initialise the absent tensors that transformers allows a checkpoint to lack.

    Returns them under names of their own, and points their `entries` at those names.
    """
    optional = [name for name in absent if name in entries and may_be_absent(module, name)]
    if not optional:
        return {}
    made_up = {}
    for name, value in initial_values(module, optional).items():
        source_name = f"{name} as initialised"
        made_up[source_name] = value
        entries[name] = entries[name]._replace(
            sources=(StoredPart.whole(source_name, value.shape),)
        )
    return made_up


def _layout_over(model: ModelSpec, shard: Shard, selected: Sequence[int], rank: int) -> Layout:
    """A layout of `model` in which one rank holds the selected local tensors of `shard`."""
    local_tensors = [shard.locals[number] for number in selected]
    live = LiveTensors(model, ((local.name, local) for local in local_tensors))
    pieces = live.group([0], lambda local, shape: local.window or whole_window(shape)).pieces()
    if any(local.flat_range for local in local_tensors):
        ranges = [local.flat_range or (0, math.prod(local.shape)) for local in live.rules]
        begins, ends = np.array(ranges, np.int64).T
        pieces = pieces_in_ranges(pieces, begins, ends)
    held = [
        Held(local.name, local.shape, NAMES[shard.dtypes[number]], local.aliases)
        for number, local in zip(selected, local_tensors, strict=True)
    ]
    all_names: list[str] = []
    for local in shard.locals:
        all_names += [local.name, *local.aliases]
    holding = ShardMetadata(
        tensors=tuple(held), pieces=FrozenMatrix(pieces.rows), others=tuple(all_names)
    )
    return traced_layout(model, [holding], {rank: 0})
