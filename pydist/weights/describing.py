"""One rank's live tensors as plain data: names, placements, ties, and what they are stored as.

The same description of a model that is built on the meta device gives a `ModelSpec` for any config
that transformers knows.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pydist.copy.memory import identity
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError
from pydist.core.geometry.flat_cuts import FlatCut
from pydist.core.geometry.windows import ShardPlacement, placed_window, window_shape
from pydist.core.layouts.kinds.live import LiveEntry, stored_model_of, with_live_form
from pydist.core.layouts.naming import entries_named
from pydist.core.models.block_fp8 import QUANTIZATION_KEY
from pydist.core.models.converted import StoredPart
from pydist.core.models.listing import Listing
from pydist.core.models.spec import ModelSpec, catalog_of
from pydist.integrations.torch.dtensor import local_tensor, placements_of, whole_shape
from pydist.integrations.torch.shard_views import flat_place
from pydist.integrations.transformers.compat import converts_weights
from pydist.integrations.transformers.config import module_for, saved_config_of
from pydist.integrations.transformers.mapping import (
    TracedSources,
    saved_of_ties,
    trace_loading,
    trace_saving,
)
from pydist.weights.binding.binding import Weights, entries_of
from pydist.weights.binding.liveness import refuse_placeholders
from pydist.weights.binding.modules import (
    has_adapters,
    names_without_wrappers,
    pretrained_in,
    wrappers_own_buffers,
)
from pydist.weights.split_parameters import split_parameters


class RankDescription(NamedTuple):
    """What one rank has of a model."""

    entries: tuple[LiveEntry, ...] = ()
    """Its tensors. They are equal on the ranks of a pipeline stage."""
    coordinates: tuple[int, ...] = ()
    """Its position along each mesh axis that the entries' placements name."""
    unsure: tuple[str, ...] = ()
    """As in `TracedSources`."""
    config_json: str | None = None
    """The config that a transformers model would save."""


def describe(weights: Weights, model: ModelSpec | None = None) -> RankDescription:
    """Describe this rank's weights, and what transformers makes each of them from.

    With `model`, the sources are its tensors. Without, they are what `save_pretrained` would write.
    """
    entries, coordinates = placed_entries(weights)
    if model:
        entries = tuple(_whole_if_known(entry, model) for entry in entries)
    module = convertible(weights)
    if module is None or (model and not _may_be_converted(entries, model)):
        return RankDescription(entries, coordinates)

    if model:
        catalog = catalog_of(model)
        stored = {
            name: (model.shapes[catalog.names[number]], model.dtype_of(name))
            for name, number in catalog.ids.items()
        }
        traced = trace_loading(module, stored)
        entries = tuple(with_sources(entries, traced, complete=True))
        return RankDescription(entries, coordinates, tuple(traced.unsure))

    traced = _sources_as_saved(module, entries)
    if any(entry.tied_to for entry in entries):
        entries = tuple(_ties_owned_by(saved_of_ties(module), entries))
    entries = tuple(with_sources(entries, traced, complete=False))
    return RankDescription(entries, coordinates, tuple(traced.unsure), saved_config_json(weights))


def saved_config_json(weights: object) -> str | None:
    """The config that `describe` gives the model of these weights, unless it is given one."""
    module = convertible(weights)
    return None if module is None else json.dumps(saved_config_of(module))


def _whole_if_known(entry: LiveEntry, model: ModelSpec) -> LiveEntry:
    """A fused parameter is stored as it is in a model that lacks the parts which its hooks give."""
    names = catalog_of(model).ids
    has_parts = all(part.name in names for part in entry.sources or ())
    return entry if has_parts else entry._replace(sources=None)


# Placements


@lru_cache(maxsize=256)
def _local_shape(
    coordinates: tuple[int, ...], placements: tuple[ShardPlacement, ...], shape: tuple[int, ...]
) -> tuple[int, ...]:
    """The shape of a rank's part of a DTensor. Every save asks, and all layers have the same."""
    return window_shape(placed_window(coordinates, placements, shape))


class _MeshAxes:
    """Numbers the axes of all the meshes that a model's tensors lie on, in one series."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[object, int], int] = {}
        self.coordinates: list[int] = []
        """This rank's position along each axis, by its number."""

    def placements_of(self, name: str, tensor: DTensor) -> tuple[ShardPlacement, ...] | None:
        """A DTensor's placements, by those numbers. None if this rank is not on its mesh."""
        placed = placements_of(name, tensor)
        if placed is None:
            return None
        placements, coordinates = placed

        local = local_tensor(tensor)
        expected = _local_shape(coordinates, placements, tensor.shape)
        if expected != local.shape and (local.numel() or 0 not in expected):
            raise PydistError(
                f"{name} has the local shape {tuple(local.shape)}, but its placements "
                f"{tensor.placements} give {expected}; pydist cannot express that"
            )

        renumbered = []
        for placement in placements:
            axis = (tensor.device_mesh, placement.axis)
            number = self._numbers.setdefault(axis, len(self._numbers))
            if number == len(self.coordinates):
                self.coordinates.append(coordinates[placement.axis])
            renumbered.append(placement._replace(axis=number))
        return tuple(renumbered)

    def flat_cut_of(self, tensor: Tensor) -> FlatCut | None:
        """How a flat shard is cut, with its process group as an axis. Other tensors have none."""
        place = flat_place(tensor)
        if place is None:
            return None
        number = self._numbers.setdefault((place.group, 0), len(self._numbers))
        if number == len(self.coordinates):
            self.coordinates.append(place.position)
        return FlatCut(number, place.parts, place.shard_numel, place.start)


def placed_entries(weights: Weights) -> tuple[tuple[LiveEntry, ...], tuple[int, ...]]:
    """This rank's entries, which equal its peers', and its coordinates, which do not."""
    parts_by_name = split_parameters(weights)
    left_out = wrappers_own_buffers(weights)
    tensors = {
        key: value
        for key, value in entries_of(weights).items()
        if isinstance(value, Tensor) and not key.endswith("_extra_state") and key not in left_out
    }
    refuse_placeholders(tensors)
    names = names_without_wrappers(weights, tensors)

    axes = _MeshAxes()
    first_names: dict[object, str] = {}
    entries = []
    for key, tensor in tensors.items():
        name = names[key]
        placements = axes.placements_of(name, tensor) if isinstance(tensor, DTensor) else ()
        if placements is None:
            continue
        first_name = first_names.setdefault(identity(local_tensor(tensor)), name)
        tied_to = None if first_name == name else first_name
        is_parameter = isinstance(tensor, nn.Parameter)
        dtype = dtype_name(tensor.dtype)
        entry = LiveEntry(name, whole_shape(tensor), dtype, placements, is_parameter, tied_to)
        sources = parts_by_name.get(name)
        entries.append(entry._replace(sources=sources, flat_cut=axes.flat_cut_of(tensor)))
    return tuple(entries), tuple(axes.coordinates)


# What transformers stores the tensors as


def convertible(weights: object) -> Any:
    """The transformers model in `weights`, if its tensors are those that transformers converts."""
    module = pretrained_in(weights)
    if module is None or has_adapters(module):
        return None
    if getattr(module.config, "quantization_config", None):
        return None
    return module if converts_weights() else None


def _tie_of(entry: LiveEntry) -> str:
    """The name that all the entries of a tie have in common: that of its owner."""
    return entry.tied_to or entry.name


def _ties_owned_by(saved: Collection[str], entries: Sequence[LiveEntry]) -> list[LiveEntry]:
    """The entries, with the first name that is saved as the owner of each tie."""
    owners: dict[str, str] = {}
    for entry in entries:
        if entry.name in saved:
            owners.setdefault(_tie_of(entry), entry.name)

    retied = []
    for entry in entries:
        owner = owners.get(_tie_of(entry), entry.tied_to)
        retied.append(entry._replace(tied_to=None if owner == entry.name else owner))
    return retied


def with_sources(
    entries: Sequence[LiveEntry], traced: TracedSources, *, complete: bool
) -> list[LiveEntry]:
    """The entries, each with the sources that a trace has found for it.

    Args:
        entries: The live tensors.
        traced: What transformers makes them from.
        complete: Whether the trace has every tensor that is loaded. Then an entry that it lacks
            takes the sources of its tie, or has none. Otherwise such an entry is stored as it is.
    """
    sources_by_tie = {
        _tie_of(entry): traced.sources[entry.name]
        for entry in entries
        if entry.name in traced.sources
    }
    result = []
    for entry in entries:
        sources = entry.sources or traced.sources.get(entry.name)
        if sources is None and complete and 0 not in entry.shape:
            sources = sources_by_tie.get(_tie_of(entry), ())
        is_stored_as_it_is = sources == (StoredPart.whole(entry.name, entry.shape),)
        result.append(entry._replace(sources=None if is_stored_as_it_is else sources))
    return result


def _may_be_converted(entries: Iterable[LiveEntry], model: ModelSpec) -> bool:
    """Whether only a trace can tell how a model's tensors become these live ones."""
    live_shapes = {entry.name: entry.shape for entry in entries if entry.is_parameter}
    known = entries_named(model, live_shapes)
    if {name: entry.shape for name, entry in known.items()} != live_shapes:
        return True
    # Files may hold a tensor rearranged under its live name, so a mere list of them proves nothing.
    return type(model.structure) is Listing and bool(model.config_json)


def _sources_as_saved(module: Any, entries: Sequence[LiveEntry]) -> TracedSources:
    """How `save_pretrained` stores a model; or its live names, if transformers can load those."""
    try:
        return trace_saving(module)
    except Exception as error:  # A model's own conversions may raise anything.
        failure = error

    live = {entry.name: (entry.shape, entry.dtype) for entry in entries}
    with suppress(PydistError):
        loaded = with_sources(entries, trace_loading(module, live), complete=True)
        if all(entry.sources is None for entry in loaded):
            return TracedSources({}, [])
    raise PydistError(
        f"pydist cannot tell how transformers stores a {type(module).__name__} "
        f"({type(failure).__name__}: {failure}); pass its state_dict(), which keeps the live names"
    ) from failure


# The model of any config


def model_for(values: Mapping[str, Any], like: Any = None) -> ModelSpec:
    """The model of any config that transformers knows, with its layers and its tensor parallelism.

    The arguments are those of `module_for`.
    """
    unquantized = {key: value for key, value in values.items() if key != QUANTIZATION_KEY}
    module = module_for(unquantized, like)
    entries = {entry.name: entry for entry in describe(module).entries}

    tp_plan = getattr(module, "tp_plan", None) or {}
    dims = {name: _split_dim(tp_plan, name, len(entry.shape)) for name, entry in entries.items()}
    model = with_live_form(
        stored_model_of(entries),
        entries,
        always=True,
        split_dims={name: dim for name, dim in dims.items() if dim is not None},
        layers=_layer_numbers(entries),
    )
    return model.model_copy(update={"config_json": json.dumps(values)})


def _split_dim(tp_plan: Mapping[str, str], name: str, ndim: int) -> int | None:
    """The dim along which transformers' `tp_plan` splits a tensor, or None if it does not."""
    # The plan has a * for each number in a name, and may name a tensor or its module.
    pattern = re.sub(r"\.\d+(?=\.|$)", ".*", name)
    module_pattern = pattern.rpartition(".")[0]
    style = tp_plan.get(pattern) or tp_plan.get(module_pattern, "")
    is_bias = name.endswith("bias")

    if ndim == 0:
        return None
    if "embedding" in style and ndim == 2:
        return 1 if "colwise" in style else 0
    # A linear layer's weight ends in (out, in). "colwise" splits its outputs, "rowwise" its inputs.
    if "colwise" in style:
        return ndim - 1 if is_bias else max(ndim - 2, 0)
    if "rowwise" in style and not is_bias:
        return ndim - 1
    return None


def _layer_numbers(names: Iterable[str]) -> dict[str, int]:
    """The layer of each tensor in the model's longest list of blocks."""
    numbers_by_list: dict[str, dict[str, int]] = {}
    for name in names:
        if match := re.match(r"(.*?)\.(\d+)\.", name):
            list_path, number = match.groups()
            numbers_by_list.setdefault(list_path, {})[name] = int(number)
    return max(numbers_by_list.values(), key=lambda numbers: max(numbers.values()), default={})
