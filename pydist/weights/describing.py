"""One rank's live tensors as plain data: names, placements, ties, and what they are stored as."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pydist.copy.memory import identity
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError
from pydist.core.geometry.placement import Cut, placed_window
from pydist.core.geometry.windows import window_shape
from pydist.core.layouts.kinds.live import Entry
from pydist.core.layouts.kinds.live_model import stored_model_of, with_live_form
from pydist.core.layouts.naming import entries_named
from pydist.core.models.block_fp8 import CONFIG_KEY
from pydist.core.models.converted import Source
from pydist.core.models.listing import Listing
from pydist.core.models.spec import ModelSpec, catalog_of
from pydist.integrations.torch.dtensor import cuts_of
from pydist.integrations.transformers.config import module_for, saved_config_of
from pydist.integrations.transformers.mapping import (
    Naming,
    saved_of_ties,
    trace_loading,
    trace_saving,
)
from pydist.weights.binding.binding import Weights, entries_of
from pydist.weights.binding.modules import has_adapters, names_without_wrappers, pretrained_in
from pydist.weights.binding.placeholders import refuse_placeholders
from pydist.weights.binding.specs import local_tensor


class Description(NamedTuple):
    entries: tuple[Entry, ...] = ()
    """Equal on the ranks of a pipeline stage."""
    coordinates: tuple[int, ...] = ()
    unsure: tuple[str, ...] = ()
    config_json: str | None = None


def placed_entries(weights: Weights) -> tuple[tuple[Entry, ...], tuple[int, ...]]:
    """This rank's entries, which equal its peers', and its coordinates, which do not."""
    given = {
        name: value
        for name, value in entries_of(weights).items()
        if isinstance(value, Tensor) and not name.endswith("_extra_state")
    }
    refuse_placeholders(given)
    names, entries = names_without_wrappers(weights, given), []
    owners: dict[object, str] = {}
    axes: dict[object, tuple[int, int]] = {}
    for key, tensor in given.items():
        name, local, cuts = names[key], local_tensor(tensor), tuple[Cut, ...]()
        if isinstance(tensor, DTensor):
            if (placed := cuts_of(name, tensor)) is None:
                continue
            mesh, (own_cuts, coordinates) = tensor.device_mesh, placed
            expected = window_shape(placed_window(coordinates, own_cuts, tensor.shape))
            if expected != local.shape and (local.numel() or 0 not in expected):
                raise PydistError(
                    f"{name} has the local shape {tuple(local.shape)}, but its placements "
                    f"{tensor.placements} give {expected}; pydist cannot express that"
                )
            # Tensors may lie on different meshes, whose axes are numbered in one series.
            for cut in own_cuts:
                axis, _ = axes.setdefault((mesh, cut.axis), (len(axes), coordinates[cut.axis]))
                cuts += (cut._replace(axis=axis),)
        owner = owners.setdefault(identity(local), name)
        is_parameter, tied_to = isinstance(tensor, nn.Parameter), None if owner == name else owner
        dtype = dtype_name(tensor.dtype)
        entries.append(Entry(name, tuple(tensor.shape), dtype, cuts, is_parameter, tied_to))
    return tuple(entries), tuple(at for _, at in axes.values())


def convertible(weights: object) -> Any:
    """The transformers model in `weights`, if its tensors are those that transformers converts."""
    module = pretrained_in(weights)
    if (
        module is None
        or has_adapters(module)
        or getattr(module.config, "quantization_config", None)
    ):
        return None
    # Before version 5, transformers has no such mapping.
    return module if find_spec("transformers.core_model_loading") else None


def _owned_by(saved: Collection[str], entries: Sequence[Entry]) -> list[Entry]:
    """Make the name that is saved the owner of each tie."""
    owners = {e.tied_to or e.name: e.name for e in reversed(entries) if e.name in saved}
    found = [(entry, owners.get(entry.tied_to or entry.name, entry.tied_to)) for entry in entries]
    return [e._replace(tied_to=None if owner == e.name else owner) for e, owner in found]


def with_sources(entries: Sequence[Entry], naming: Naming, *, complete: bool) -> list[Entry]:
    """An entry that `naming` lacks takes the sources of its tie. With none, it has no source if
    `naming` is `complete`, and is otherwise stored as it is.
    """
    sources = naming.sources
    of_tie = {e.tied_to or e.name: sources[e.name] for e in entries if e.name in sources}
    found = []
    for entry in entries:
        its = sources.get(entry.name)
        if its is None and complete and 0 not in entry.shape:
            its = of_tie.get(entry.tied_to or entry.name, ())
        is_plain = its == (Source.whole(entry.name, entry.shape),)
        found.append(entry._replace(sources=None if is_plain else its))
    return found


def _needs_mapping(entries: Iterable[Entry], model: ModelSpec) -> bool:
    """Files may hold a tensor rearranged under its live name, so names alone prove nothing."""
    parameters = {entry.name: entry.shape for entry in entries if entry.is_parameter}
    known = {name: each.shape for name, each in entries_named(model, parameters).items()}
    return known != parameters or (type(model.structure) is Listing and bool(model.config_json))


def _stored_naming(module: Any, entries: Sequence[Entry]) -> Naming:
    """How `save_pretrained` stores the module; or its live names, if transformers loads those."""
    try:
        return trace_saving(module)
    except Exception as error:  # A model's own conversions may raise anything.
        failure = error
    live = {entry.name: (entry.shape, entry.dtype) for entry in entries}
    with suppress(PydistError):
        loaded = with_sources(entries, trace_loading(module, live), complete=True)
        if all(entry.sources is None for entry in loaded):
            return Naming({}, [])
    raise PydistError(
        f"pydist cannot tell how transformers stores a {type(module).__name__} "
        f"({type(failure).__name__}: {failure}); pass its state_dict(), which keeps the live names"
    ) from failure


def describe(weights: Weights, model: ModelSpec | None = None) -> Description:
    """With `model`, sources are its tensors. Without, they are what `save_pretrained` writes."""
    entries, coordinates = placed_entries(weights)
    if (module := convertible(weights)) is None or (model and not _needs_mapping(entries, model)):
        return Description(entries, coordinates)
    if model:
        catalog = catalog_of(model)
        shapes = {name: model.shapes[catalog.names[number]] for name, number in catalog.ids.items()}
        naming = trace_loading(module, {n: (s, model.dtype_of(n)) for n, s in shapes.items()})
        found = with_sources(entries, naming, complete=True)
        return Description(tuple(found), coordinates, tuple(naming.unsure))
    naming = _stored_naming(module, entries)
    if any(entry.tied_to for entry in entries):
        entries = tuple(_owned_by(saved_of_ties(module), entries))
    found, config = with_sources(entries, naming, complete=False), saved_config_of(module)
    return Description(tuple(found), coordinates, tuple(naming.unsure), json.dumps(config))


def _split_dim(plan: Mapping[str, str], name: str, ndim: int) -> int | None:
    key = re.sub(r"\.\d+(?=\.|$)", ".*", name)
    style, is_bias = plan.get(key) or plan.get(key.rpartition(".")[0], ""), name.endswith("bias")
    if "embedding" in style and ndim == 2:
        return int("colwise" in style)
    if "colwise" in style and ndim:
        return ndim - 1 if is_bias else max(ndim - 2, 0)
    return ndim - 1 if "rowwise" in style and ndim and not is_bias else None


def _layers(names: list[str]) -> dict[str, int]:
    """The numbers in the longest list of blocks."""
    lists: dict[str, dict[str, int]] = {}
    for name in names:
        if found := re.match(r"(.*?)\.(\d+)\.", name):
            lists.setdefault(found[1], {})[name] = int(found[2])
    return max(lists.values(), key=lambda numbers: max(numbers.values()), default={})


def model_for(values: Mapping[str, Any], like: Any = None) -> ModelSpec:
    """`like` is as for `module_for`."""
    module = module_for({key: x for key, x in values.items() if key != CONFIG_KEY}, like)
    entries = {entry.name: entry for entry in describe(module).entries}
    plan = getattr(module, "tp_plan", None) or {}
    dims = {name: _split_dim(plan, name, len(entry.shape)) for name, entry in entries.items()}
    model = with_live_form(
        stored_model_of(entries),
        entries,
        always=True,
        split_dims={name: dim for name, dim in dims.items() if dim is not None},
        layers=_layers(list(entries)),
    )
    return model.model_copy(update={"config_json": json.dumps(values)})
