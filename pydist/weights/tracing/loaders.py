"""Runs one rank's loader under the tracer, and reads the pieces of a layout off what it wrote."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.strided_copy import StridedCopy, piece_rows, require_few_boxes, without
from pydist.core.geometry.views import Ints
from pydist.core.layouts.kinds.traced import Held, ShardMetadata
from pydist.core.models.spec import ModelSpec, catalog_of
from pydist.core.values import FrozenMatrix
from pydist.weights.binding.binding import Weights, entries_of
from pydist.weights.tracing.ledger import ValueOrigin, footprint, key_of
from pydist.weights.tracing.tracer import NeedsValues, Tracer

Loader: TypeAlias = Callable[[Iterable[tuple[str, Tensor]]], object]
"""Takes a checkpoint's names and whole tensors, and copies them into a model's weights."""

_INDEX_DTYPES = {torch.int16, torch.int32, torch.int64}
_SKIP_ADVICE = "name such tensors in skip=, and send them whole through the loader"
_CONTAINERS = (dict, set, list)


def trace(weights: Weights, load: Loader, model: ModelSpec, kept: ModelSpec) -> ShardMetadata:
    """What a loader would put into this rank's weights, which stay as they are.

    Args:
        weights: What the loader fills.
        load: The loader. It may be called more than once.
        model: The checkpoint. The loader is given all of it, as it may count on that.
        kept: The part of `model` that is not skipped, and that the pieces refer to.

    Raises:
        PydistError: The loader does more than move a kept tensor. See `needing_values`.
    """
    candidates = (weights, getattr(load, "__self__", None))
    roots = [candidate for candidate in candidates if isinstance(candidate, nn.Module)]
    tensors = _plain_tensors_of(weights)
    modules = {id(module): module for root in roots for module in root.modules()}
    owners = [*modules.values(), *tensors.values()]
    kept_names = catalog_of(kept).ids

    fed_names = list(model.shapes)
    while True:
        tracer = Tracer(tensors.values())
        try:
            with _changes_undone(owners, tensors):
                _feed(tracer, load, model, fed_names)
                filled = tensors | _renewed_parameters(tracer, roots, tensors)
                _require_nothing_escapes(tracer, owners, filled, kept_names)
        except NeedsValues as error:
            if error.names and not any(name in kept_names for name in error.names):
                # The loader stumbled over skipped tensors, so try again without any of those.
                fed_names = [name for name in fed_names if name in kept_names]
                continue
            if error.__cause__ is None:
                raise _needs_values_error(str(error), error.names) from None
            raise PydistError(str(error)) from error.__cause__

        shard = _collect(tracer, filled, kept)
        # Files hold a tied tensor once. A loader that keeps the two apart needs both names.
        untied = [name for name in kept.tied if name in shard.others and name not in fed_names]
        if not untied:
            return shard
        fed_names += untied


def needing_values(error: PydistError) -> list[str]:
    """The tensors that made `trace` raise, if the loader can take them with their values."""
    return list(vars(error).get("needs_values", ()))


def _needs_values_error(message: str, names: Iterable[str]) -> PydistError:
    """An error from which `needing_values` reads these names."""
    error = PydistError(message)
    vars(error)["needs_values"] = sorted(names)
    return error


def _plain_tensors_of(weights: Weights) -> dict[str, Tensor]:
    """All that a loader may fill, which includes the buffers that `state_dict()` leaves out."""
    entries = dict(entries_of(weights))
    if isinstance(weights, nn.Module):
        for name, buffer in weights.named_buffers(remove_duplicate=False):
            entries.setdefault(name, buffer)
    tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise PydistError(f"{name} is a {type(tensor).__name__}, and only plain tensors trace")
    return tensors


def _view_key(tensor: Tensor) -> object:
    """Equal for two tensors that are the same view of the same storage."""
    return key_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


# Running the loader


def _feed(tracer: Tracer, load: Loader, model: ModelSpec, names: Iterable[str]) -> None:
    """Call the loader with stand-ins for the named tensors. Its errors become `NeedsValues`."""
    sources = {}
    for name in names:
        shape = model.shapes[model.tied.get(name, name)]
        sources[name] = tracer.source(name, shape, getattr(torch, model.dtype_of(name)))

    current_name = None

    def named_sources() -> Iterator[tuple[str, Tensor]]:
        """Notes which tensor the loader is at, so that an error can name it."""
        nonlocal current_name
        for name, source in sources.items():
            current_name = name
            yield name, source
        current_name = None

    try:
        with torch.no_grad(), tracer:
            load(named_sources())
    except NeedsValues:
        raise
    except Exception as error:
        where = f" at {current_name}" if current_name else ""
        raise NeedsValues(
            f"the loader failed{where}, given tensors that have no values: "
            f"{type(error).__name__}: {error}",
            [current_name] if current_name else [],
        ) from error


@contextmanager
def _changes_undone(owners: Sequence[object], weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Put back what no dispatch mode sees: the owners' attributes, and a weight's storage.

    A loader that has replaced a weight's storage is refused as well.
    """
    containers: list[Any] = []
    for owner in owners:
        attributes = vars(owner)
        containers.append(attributes)
        containers += [value for value in attributes.values() if isinstance(value, _CONTAINERS)]
    saved_contents = [
        container[:] if isinstance(container, list) else copy.copy(container)
        for container in containers
    ]
    saved_data = {name: weight.detach() for name, weight in weights.items()}
    try:
        yield
    finally:
        for container, contents in zip(containers, saved_contents, strict=True):
            if isinstance(container, list):
                container[:] = contents
            else:
                container.clear()
                container.update(contents)
        replaced = [
            name
            for name, weight in weights.items()
            if _view_key(weight) != _view_key(saved_data[name])
        ]
        for name in replaced:
            weights[name].data = saved_data[name]
        if replaced:
            raise PydistError(
                f"the loader replaces or reshapes {abbreviate(replaced)}; it must copy in place"
            )


def _renewed_parameters(
    tracer: Tracer, roots: Sequence[nn.Module], weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The parameters that the loader made afresh and then filled, as vLLM does a head's bias."""
    renewed: dict[str, Tensor] = {}
    for root in roots:
        for name, parameter in root.named_parameters(remove_duplicate=False):
            if key_of(parameter) not in tracer.made or name not in weights:
                continue
            original = weights[name]
            if parameter.shape == original.shape and parameter.dtype == original.dtype:
                renewed[name] = parameter
    return renewed


def _tensor_attributes(owner: object) -> Iterator[tuple[str, Tensor]]:
    """An object's attributes that are strided tensors, with a module's parameters and buffers."""
    for name, value in vars(owner).items():
        is_table = name in ("_parameters", "_buffers")
        for key, member in value.items() if is_table else [(name, value)]:
            if isinstance(member, Tensor) and member.layout == torch.strided:
                yield key, member


def _require_nothing_escapes(
    tracer: Tracer,
    owners: Sequence[object],
    weights: Mapping[str, Tensor],
    kept_names: Collection[str],
) -> None:
    """Refuse a loader that keeps a tensor outside the weights, where no sync would refresh it."""
    weight_keys = {key_of(weight) for weight in weights.values()}
    # A place that has a name makes the better message, so those come first.
    places = [("a tensor", ledger) for ledger in tracer.strangers]
    for owner in owners:
        for name, tensor in _tensor_attributes(owner):
            key = key_of(tensor)
            if key in tracer.ledgers and key not in weight_keys:
                places.insert(0, (f"{type(owner).__name__}.{name}", tracer.ledgers[key]))

    for place, ledger in places:
        escaped = sorted(name for name in ledger.names if name in kept_names)
        if escaped:
            raise _needs_values_error(
                f"the loader keeps {abbreviate(escaped)} in {place}, which is not among the "
                f"weights as they were given; {_SKIP_ADVICE}",
                escaped,
            )


# Reading the ledgers


def _parts_of(
    tracer: Tracer, weight: Tensor, model: ModelSpec, faults: dict[str, str]
) -> list[tuple[int, StridedCopy, ValueOrigin]]:
    """The copies into a weight, each with its logical tensor's number or PADDING, and its origin.

    A tensor that the loader does more to than move is left out, and entered in `faults`.
    """
    ids = catalog_of(model).ids
    parts = []
    for origin, strided in tracer.read(weight):
        sources = [source for source in origin.names if source in ids]
        if sources and (fault := _fault_of(origin, model.dtype_of(sources[0]), weight.dtype)):
            faults |= dict.fromkeys(sources, fault)
        else:
            parts.append((ids[sources[0]] if sources else PADDING, strided, origin))
    return parts


def _collect(tracer: Tracer, weights: Mapping[str, Tensor], model: ModelSpec) -> ShardMetadata:
    """What the traced loader put in `weights`. Tensors that `model` lacks count as not written."""
    catalog = catalog_of(model)
    shapes = [*catalog.shapes.values(), ()]  # PADDING finds the last.
    local_tensors: list[Held] = []
    pieces: list[Ints] = []
    untouched: list[Ints] = []
    faults: dict[str, str] = {}

    for name, aliases in _distinct_weights(weights).items():
        weight = weights[name]
        if not _is_loaded(tracer, weight, catalog.ids):
            continue
        try:
            parts = _parts_of(tracer, weight, model, faults)
            copies = [(copy, shapes[number]) for number, copy, _ in parts if number != PADDING]
            require_few_boxes(copies, catalog.ndim)
        except PydistError as error:
            raise PydistError(f"cannot follow what the loader puts in {name}: {error}") from None
        for number, strided, origin in parts:
            rows = piece_rows(number, len(local_tensors), strided, shapes[number], catalog.ndim)
            # A sync writes the model's values and zeros. It leaves any other constant alone.
            (pieces if number != PADDING or origin.is_zero else untouched).append(rows)
        dtype = dtype_name(weight.dtype)
        local_tensors.append(Held(name, tuple(weight.shape), dtype, tuple(aliases)))

    if faults:
        listed = abbreviate(f"{name} (by {fault})" for name, fault in faults.items())
        message = f"the loader changes the values of {listed}; {_SKIP_ADVICE}"
        raise _needs_values_error(message, faults)
    loaded = {name for local in local_tensors for name in (local.name, *local.aliases)}
    return ShardMetadata(
        tensors=tuple(local_tensors),
        pieces=FrozenMatrix(Pieces.join(pieces, catalog.ndim).rows),
        untouched=FrozenMatrix(Pieces.join(untouched, catalog.ndim).rows),
        others=tuple(name for name in weights if name not in loaded),
    )


def _distinct_weights(weights: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """The first name of each distinct weight, with its aliases.

    An empty weight is left out, and so is one that lies within a larger weight.
    """
    names_by_view: dict[object, list[str]] = {}
    for name, weight in weights.items():
        names_by_view.setdefault(_view_key(weight), []).append(name)
    largest_first = sorted(names_by_view.values(), key=lambda names: -weights[names[0]].numel())

    distinct = {}
    footprints_by_storage: dict[int, list[StridedCopy]] = {}
    for name, *aliases in largest_first:
        weight = weights[name]
        elements = footprint(weight)
        larger = footprints_by_storage.setdefault(key_of(weight), [])
        around = (other for other in larger if other.dst <= elements.dst < other.dst_end)
        if weight.numel() and all(without(elements, other) for other in around):
            distinct[name] = aliases
            larger.append(elements)
    return {name: distinct[name] for name in weights if name in distinct}


def _is_loaded(tracer: Tracer, weight: Tensor, kept_names: Collection[str]) -> bool:
    """Whether the loader wrote zeros, or any of the kept tensors, into a weight."""
    ledger = tracer.ledgers.get(key_of(weight))
    if ledger is None:
        return False
    for origin, _ in ledger.written(footprint(weight)):
        if origin.is_zero or any(name in kept_names for name in origin.names):
            return True
    return False


def _fault_of(origin: ValueOrigin, stored_name: str, live: torch.dtype) -> str | None:
    """What makes some values more than a plain cast from their stored dtype to their live one."""
    if origin.fault:
        return origin.fault
    stored = getattr(torch, stored_name)
    if stored != live and {stored, live} <= _INDEX_DTYPES:
        # A sync casts only floats. DeepSeek-V4's loader narrows its table of experts.
        return f"a cast to {live}"
    for dtype in origin.casts:
        are_floats = dtype.is_floating_point and stored.is_floating_point
        is_widening = are_floats and dtype.itemsize > stored.itemsize
        if dtype not in (stored, live) and not is_widening:
            return f"a cast through {dtype}"
    return None
