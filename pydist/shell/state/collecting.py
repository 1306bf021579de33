"""Finds out what a training state consists of, and checks it. Its tensors are not yet read."""

import hashlib
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from pydist.core.errors import PydistError, some
from pydist.core.formats.checkpoint import saved_model
from pydist.core.formats.training_state import (
    MODEL,
    Assignment,
    Entry,
    Kind,
    Settings,
    StateListing,
    assignments_in,
    settings_of,
)
from pydist.core.layouts.kinds.traced import Holding, traced_layout
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import ModelSpec, listed_model, stored_form
from pydist.shell.checkpoints.bad_steps import masks_in
from pydist.shell.checkpoints.companions import Companions, companions_of
from pydist.shell.group.channel import Channel
from pydist.shell.state.moments import Located, dtypes_of, locate_slots, ranges_of, retyped
from pydist.shell.state.placed import Layouts, Placed, arrangement_of, kinds_in, padding_of, place
from pydist.tensors.adapters.merging import with_adapters_merged
from pydist.tensors.training import optimizers
from pydist.tensors.training.objects import access_to
from pydist.tensors.training.values import to_file, to_text
from pydist.tensors.warning import warn
from pydist.tensors.weights.binding import Weights
from pydist.tensors.weights.expected import local_tensor
from pydist.tensors.weights.modules import has_adapters, unwrapped

TOP = ""


class Bundle(NamedTuple):
    """Sharded tensors that become one safetensors folder."""

    layout: Layout
    model: ModelSpec
    tensors: dict[str, Tensor]
    companions: Companions = Companions()
    masks: frozenset[str] = frozenset()
    """The local tensors that may be infinite."""
    weights: Weights | None = None
    """What the tensors were read from, for the review of the folder."""


class Collected(NamedTuple):
    listing: StateListing
    bundles: dict[str, Bundle]
    """By their folders."""
    files: dict[str, bytes]
    """The values that this rank is the first to have."""


def _assignments(
    name: str, slots: Iterable[tuple[Located, Mapping[str, object]]]
) -> Iterator[Assignment]:
    groups: dict[int, str] = {}
    for at, scalars in slots:
        if id(group := at.slot.group) not in groups:
            groups[id(group)] = to_text(optimizers.hyperparameters(group), name)
        texts = groups[id(group)], to_text(dict(sorted(scalars.items())), at.name)
        yield from (Assignment(at.placed.name, tensor, *texts) for tensor in at.logical)


def _for_serving(adapted: Any) -> Weights | None:
    inner: Any = unwrapped(adapted)
    if any(config.is_prompt_learning for config in inner.peft_config.values()):
        warn("a prompt cannot be merged, so transformers will find only the base model", once=True)
        base: Weights = inner.get_base_model()
        return base
    return with_adapters_merged(adapted)


class _Collector:
    """Every method is collective."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.bundles: dict[str, Bundle] = {}
        self.files: dict[str, bytes] = {}
        self.modules: list[Placed] = []
        self.padding: dict[str, dict[str, Tensor]] = {}

    def _add(self, label: str | None, bundle: Bundle) -> str:
        tidy = re.sub(r"[^A-Za-z0-9_.]", "_", label or "")[:80]
        folder = TOP if label is None else f"{len(self.bundles)}-{tidy}"
        self.bundles[folder] = bundle
        padding = padding_of(bundle.layout, self._channel.rank, bundle.tensors)
        if padding := {key: view for key, view in padding.items() if view.any()}:
            self.padding[folder] = padding
        return folder

    def _add_module(self, label: str | None, placed: Placed) -> str:
        """A peft model's tensors keep the names that they have."""
        layout, bound, first = placed.layout, placed.bound, placed.layout.ranks[0]
        weights = bound.found if has_adapters(placed.weights) else placed.weights
        with placed.sharded.checking(self._channel, lambda: bound) as (ballot, _):
            if self._channel.rank == first:
                ballot.vote("companions", companions_of(layout, weights, None))
        companions = ballot.tally("companions", Companions)[first]
        model = saved_model(layout, None, (), ())
        bundle = Bundle(layout, model, dict(bound.found), companions, masks_in(bound), weights)
        return self._add(label, bundle)

    def values(self, name: str, value: object) -> tuple[tuple[str, ...], dict[str, Tensor]]:
        """The ranks' files, and the DTensors that are not in them."""
        with self._channel.together():
            data, sharded = to_file(value, name)
        own = f"{hashlib.sha256(data).hexdigest()[:32]}.values"
        files = self._channel.gather(own, str)
        if files.index(own) == self._channel.rank:
            self.files[own] = data
        return tuple(files[:1] if len(set(files)) == 1 else files), sharded

    def module(self, placed: Placed) -> Entry:
        self.modules.append(placed)
        is_top = placed.name == MODEL and not has_adapters(placed.weights)
        folder = self._add_module(None if is_top else placed.name, placed)
        if placed.name == MODEL and not is_top:
            with self._channel.together():
                merged = _for_serving(placed.weights)
            self._add_module(None, place(self._channel, MODEL, merged, None, None))
        unplaced = placed.bound.unplaced().items()
        extras = {name: x for name, x in unplaced if not isinstance(x, Tensor) or x.numel()}
        files, sharded = self.values(placed.name, extras)
        with self._channel.together():
            if sharded:
                raise PydistError(f"the layout has no place for the DTensors {some(sharded)}")
        return Entry(kind="module", values=files, tensors=folder or None)

    def other(self, name: str, kind: Kind, value: object) -> Entry:
        with self._channel.together():
            value = access.get() if (access := access_to(value)) else value
        files, sharded = self.values(name, value)
        if not any(self._channel.gather(bool(sharded), bool)):
            return Entry(kind=kind, values=files)
        folder = self._add_module(name, place(self._channel, name, sharded, None, None))
        return Entry(kind=kind, values=files, tensors=folder)

    def _moment(self, label: str, placed: Placed, moment: list[tuple[Located, Tensor]]) -> str:
        channel = self._channel
        with channel.together() as ballot:
            ballot.vote("dtypes", dtypes_of(moment))
            ballot.vote("is divided", any(at.slot.first is not None for at, _ in moment))
        dtypes = dict(ChainMap(*ballot.values("dtypes", dict[str, str])))
        shapes = placed.layout.model.shapes
        model = listed_model(
            {name: (shapes[name], dtypes[name]) for name in shapes if name in dtypes}
        )
        if any(ballot.values("is divided", bool)):
            with channel.together():
                own = [ranges_of(placed, moment)] if moment else []
            everyone = enumerate(channel.gather(own, list[Holding]))
            held = {rank: its[0] for rank, its in everyone if its}
            seats = {rank: seat for seat, rank in enumerate(held)}
            layout = traced_layout(stored_form(placed.layout.model), [*held.values()], seats)
        else:
            layout = retyped(placed.layout, dtypes)
        tensors = {at.name: local_tensor(tensor) for at, tensor in moment}
        return self._add(label, Bundle(layout, model, tensors))

    def optimizer(self, name: str, optimizer: object) -> Entry:
        moments: dict[tuple[str, str], list[tuple[Located, Tensor]]] = {}
        with self._channel.together() as ballot:
            slots, scalars = optimizers.slots_of(optimizer), []
            for at in locate_slots(name, slots, self.modules):
                tensors, numbers = at.slot.split(at.name)
                scalars.append((at, numbers))
                for key, tensor in tensors.items():
                    moments.setdefault((at.placed.name, key), []).append((at, tensor))
            own = settings_of(map(optimizers.algorithm_of, slots), _assignments(name, scalars))
            ballot.vote("settings", own)
            ballot.vote("keys", sorted(moments))
        everyone = ballot.values("settings", Settings)
        algorithms = (x for its in everyone for x in its.algorithms)
        settings = settings_of(algorithms, (x for its in everyone for x in assignments_in(its)))
        folders: dict[str, dict[str, str]] = {}
        for module, key in sorted(set().union(*ballot.values("keys", list[tuple[str, str]]))):
            placed = next(each for each in self.modules if each.name == module)
            folder = self._moment(f"{name}.{module}.{key}", placed, moments.get((module, key), []))
            folders.setdefault(module, {})[key] = folder
        scalers = [scaler.state_dict() for scaler in optimizers.scalers_of(optimizer)]
        return Entry(
            kind="optimizer",
            values=self.values(name, scalers[:1])[0],
            moments=folders,
            settings=settings,
        )


def collect(
    channel: Channel,
    state: Mapping[str, object],
    layout: Layouts | None,
    model: ModelSpec | None,
) -> Collected:
    """Collective."""
    kinds, collector, entries = kinds_in(channel, state, layout), _Collector(channel), {}
    optimizers.gather_parameters(state[name] for name in kinds)
    for name in (name for name, kind in kinds.items() if kind == "module"):
        entries[name] = collector.module(place(channel, name, state[name], layout, model))
    for name, kind in kinds.items():
        if kind == "optimizer":
            entries[name] = collector.optimizer(name, state[name])
        elif kind != "module":
            entries[name] = collector.other(name, kind, state[name])
    listing = StateListing(
        size=channel.size,
        arrangement=arrangement_of(channel, collector.modules),
        entries=entries,
        padding=collector.values("the padding", collector.padding)[0],
    )
    return Collected(listing, collector.bundles, collector.files)
