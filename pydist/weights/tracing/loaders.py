"""Watches one rank's loader, and reads the pieces off what it wrote."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError, some
from pydist.core.geometry.matrix import FrozenMatrix
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.runs import Run, piece_rows, without
from pydist.core.geometry.views import Ints
from pydist.core.layouts.kinds.traced import Held, Holding
from pydist.core.models.spec import ModelSpec, catalog_of
from pydist.weights.binding.binding import Weights, entries_of
from pydist.weights.tracing.ledger import Origin, between, key_of
from pydist.weights.tracing.tracer import NeedsValues, Tracer

Loader: TypeAlias = Callable[[Iterable[tuple[str, Tensor]]], object]

_SKIP = "name such tensors in skip=, and send them whole through the loader"


def _not_only_moved(message: str, names: Iterable[str]) -> PydistError:
    vars(error := PydistError(message))["needs_values"] = sorted(names)
    return error


def needing_values(error: PydistError) -> list[str]:
    """The tensors that made `trace` raise, if the loader can take them with their values."""
    return list(vars(error).get("needs_values", ()))


def _where(tensor: Tensor) -> object:
    return key_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _fault(origin: Origin, dtype: str, live: torch.dtype) -> str | None:
    stored = getattr(torch, dtype)

    def is_exact(via: torch.dtype) -> bool:
        return via in (stored, live) or (
            via.is_floating_point and stored.is_floating_point and via.itemsize > stored.itemsize
        )

    lossy = [via for via in origin.casts if not is_exact(via)]
    return origin.fault or (f"a cast through {lossy[0]}" if lossy else None)


def _distinct(weights: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Each weight's other names. One that lies within a larger weight is left out."""
    names: dict[object, list[str]] = {}
    for name, weight in weights.items():
        names.setdefault(_where(weight), []).append(name)
    found, places = {}, dict[int, list[Run]]()
    for name, *aliases in sorted(names.values(), key=lambda same: -weights[same[0]].numel()):
        place, larger = between(w := weights[name], w), places.setdefault(key_of(w), [])
        around = (run for run in larger if run.dst <= place.dst < run.dst_end)
        if w.numel() and all(without(place, run) for run in around):
            found[name] = aliases
            larger.append(place)
    return {name: found[name] for name in weights if name in found}


def collect(tracer: Tracer, weights: Mapping[str, Tensor], model: ModelSpec) -> Holding:
    """What the traced loader put in `weights`. Tensors that `model` lacks count as not written."""
    catalog, held, refused = catalog_of(model), list[Held](), dict[str, str]()
    ndim, shapes = catalog.ndim, [*catalog.shapes.values(), ()]
    pieces, untouched = list[Ints](), list[Ints]()
    for name, aliases in _distinct(weights).items():
        weight, ledger = weights[name], tracer.ledgers.get(key_of(weights[name]))
        written = ledger.written(between(weight, weight)) if ledger else []
        if not any(o.is_zero or any(n in catalog.ids for n in o.names) for o, _ in written):
            continue
        for origin, run in tracer.read(weight):
            ours = [source for source in origin.names if source in catalog.ids]
            tensor = catalog.ids[ours[0]] if ours else PADDING
            if ours and (fault := _fault(origin, model.dtype_of(ours[0]), weight.dtype)):
                refused |= dict.fromkeys(ours, fault)
                continue
            try:
                table = piece_rows(tensor, len(held), run, shapes[tensor], ndim)
            except PydistError as error:
                raise PydistError(f"cannot follow {ours[0]} into {name}: {error}") from None
            (pieces if ours or origin.is_zero else untouched).append(table)
        held.append(Held(name, tuple(weight.shape), dtype_name(weight.dtype), tuple(aliases)))
    if refused:
        listed = some(f"{name} (by {fault})" for name, fault in refused.items())
        raise _not_only_moved(f"the loader changes the values of {listed}; {_SKIP}", refused)
    loaded = {name for each in held for name in (each.name, *each.aliases)}
    return Holding(
        tensors=tuple(held),
        pieces=FrozenMatrix(Pieces.join(pieces, ndim).rows),
        untouched=FrozenMatrix(Pieces.join(untouched, ndim).rows),
        others=tuple(name for name in weights if name not in loaded),
    )


def _attributes(owner: object) -> Iterator[tuple[str, object]]:
    for name, value in vars(owner).items():
        yield name, value
        if name in ("_parameters", "_buffers"):
            yield from value.items()


@contextmanager
def _undone(owners: Sequence[object], weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Put back what no dispatch mode sees: attributes, and the storage under a weight."""
    containers: list[Any] = [vars(owner) for owner in owners]
    containers += [v for held in containers for v in held.values() if isinstance(v, dict | set)]
    saved = [(container, copy.copy(container)) for container in containers]
    lists = [(v, v[:]) for owner in owners for v in vars(owner).values() if isinstance(v, list)]
    data = {name: weight.detach() for name, weight in weights.items()}
    try:
        yield
    finally:
        for container, contents in saved:
            container.clear()
            container.update(contents)
        for values, contents in lists:
            values[:] = contents
        if moved := [name for name in weights if _where(weights[name]) != _where(data[name])]:
            for name in moved:
                weights[name].data = data[name]
            raise PydistError(
                f"the loader replaces or reshapes {some(moved)}; it must copy in place"
            )


def _feed(tracer: Tracer, load: Loader, model: ModelSpec, names: Iterable[str]) -> None:
    current = None

    def tensors(sources: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        nonlocal current
        for current in sources:
            yield current, sources[current]
        current = None

    sources = {
        name: tracer.source(
            name, model.shapes[model.tied.get(name, name)], getattr(torch, model.dtype_of(name))
        )
        for name in names
    }
    try:
        with torch.no_grad(), tracer:
            load(tensors(sources))
    except NeedsValues:
        raise
    except Exception as error:
        at = f" at {current}" if current else ""
        raise NeedsValues(
            f"the loader failed{at}, given tensors that have no values: "
            f"{type(error).__name__}: {error}",
            [current] if current else [],
        ) from error


def _renewed(
    tracer: Tracer, roots: Sequence[nn.Module], weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Parameters that the loader makes afresh and then fills, as vLLM does a head's bias."""
    return {
        name: new
        for root in roots
        for name, new in root.named_parameters(remove_duplicate=False)
        if key_of(new) in tracer.made and name in weights
        if (new.shape, new.dtype) == (weights[name].shape, weights[name].dtype)
    }


def _check_nothing_escapes(
    tracer: Tracer, owners: Sequence[object], weights: Mapping[str, Tensor], kept: Collection[str]
) -> None:
    """A copy that a sync would not refresh goes stale in silence."""
    keys = {key_of(weight) for weight in weights.values()}
    places = [("a tensor", ledger) for ledger in tracer.strangers]
    for owner in owners:
        for name, value in _attributes(owner):
            if not isinstance(value, Tensor) or value.layout != torch.strided:
                continue
            if (key := key_of(value)) in tracer.ledgers and key not in keys:
                places.insert(0, (f"{type(owner).__name__}.{name}", tracer.ledgers[key]))
    for place, ledger in places:
        if names := sorted(name for name in ledger.names if name in kept):
            raise _not_only_moved(
                f"the loader keeps {some(names)} in {place}, which is not among the weights as "
                f"they were given; {_SKIP}",
                names,
            )


def trace(weights: Weights, load: Loader, model: ModelSpec, kept: ModelSpec) -> Holding:
    """`load` is fed all of `model`, and `kept` is the part of it that is not skipped."""
    roots = [x for x in (weights, getattr(load, "__self__", None)) if isinstance(x, nn.Module)]
    given = dict(entries_of(weights))
    if isinstance(weights, nn.Module):
        given |= {n: b for n, b in weights.named_buffers(remove_duplicate=False) if n not in given}
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise PydistError(f"{name} is a {type(tensor).__name__}, and only plain tensors trace")
    owners = [*{id(m): m for root in roots for m in root.modules()}.values(), *tensors.values()]
    ours, names = catalog_of(kept).ids, list(model.shapes)
    while True:
        tracer = Tracer(tensors.values())
        try:
            with _undone(owners, tensors):
                _feed(tracer, load, model, names)
                filled = tensors | _renewed(tracer, roots, tensors)
                _check_nothing_escapes(tracer, owners, filled, ours)
        except NeedsValues as error:
            if not error.names or any(name in ours for name in error.names):
                if error.__cause__ is None:
                    raise _not_only_moved(str(error), error.names) from None
                raise PydistError(str(error)) from error.__cause__
            names = [name for name in names if name in ours]
            continue
        holding = collect(tracer, filled, kept)
        # Files hold a tied tensor once. A loader that keeps the two apart needs both names.
        if not (untied := [n for n in kept.tied if n in holding.others and n not in names]):
            return holding
        names += untied
