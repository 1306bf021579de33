"""Prepares the writes that restore a rank's modules and optimizers. All checks come before any."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pydist.core.errors import PydistError, some
from pydist.core.formats.training_state import MASTERS, MODEL
from pydist.core.layouts.kinds.traced import traced_layout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.layouts.naming import entries_named, recognise
from pydist.core.models.spec import ModelSpec, catalog_of, stored_form
from pydist.shell.checkpoints.contents import Contents
from pydist.shell.checkpoints.loading import prepare_load
from pydist.shell.state.moments import Located, Moment, dtypes_of, locate_slots, ranges_of, retyped
from pydist.shell.state.placed import Placed, padding_of
from pydist.shell.state.saved import Order, Record, Saved
from pydist.tensors.training import optimizers
from pydist.tensors.training.values import to_text
from pydist.tensors.warning import warn
from pydist.tensors.weights.binding import Weights
from pydist.tensors.weights.expected import local_tensor
from pydist.tensors.weights.modules import has_adapters

_MEGATRONS_GROUP = ("wd_mult", "lr_mult", "is_decoupled_lr")
"""What tells its groups apart."""
_TELLING = ("betas", "momentum", "alpha", "rho")
"""Settings that tell algorithms apart, for files that do not name theirs."""


def _by_logical(model: ModelSpec, given: Collection[str]) -> dict[str, str]:
    """The given name that has each logical tensor. One that has none stands for itself."""
    found, names = dict[str, str](), catalog_of(model).names
    for form in (model, stored_form(model)):
        known = recognise(form, given)
        for name, spelling in entries_named(form, known).items():
            found |= {names[number]: known[name] for number in spelling.tensors}
    strays = set(given).difference(found.values(), catalog_of(model).ids)
    return found | {name: name for name in strays}


def _place_of(contents: Contents, saved: Saved) -> Path:
    return min(contents.files).parent if contents.files else saved.path


def _set_group(group: dict[str, Any], settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if isinstance(group.get(key), Tensor):
            group[key].fill_(value)
        else:
            group[key] = value.item() if isinstance(value, Tensor) and key in group else value


def _settings_for(
    name: str, members: Sequence[tuple[Located, Record]], *, is_named: bool
) -> dict[str, Any]:
    """What a live group takes from the groups that its parameters were saved in."""
    live, saved = members[0][0].slot.group, dict[int, tuple[Mapping[str, Any], str]]()
    marks = [key for key in _MEGATRONS_GROUP if key in live]
    for at, (groups, _) in members:
        alike = [x for x in groups if all(x.get(key) == live[key] for key in marks)]
        saved |= {id(group): (group, at.name) for group in alike or groups}
    found, keys = {}, dict.fromkeys(key for group, _ in saved.values() for key in group)
    if not is_named and (odd := [x for x in _TELLING if (x in keys) != (x in live)]):
        raise PydistError(f"{name} is not the kind that was saved: only one has {some(odd)}")
    for key in keys:
        values = {to_text(x[key], name): (x[key], owner) for x, owner in saved.values() if key in x}
        (value, first), *others = values.values()
        if not others:
            found[key] = value
        elif key in live and len(members[0][1].groups) > 1:
            warn(f"the files do not say which {key} each parameter had, so {name} keeps its own")
        elif key in live:
            raise PydistError(
                f"{name} has {first} and {others[0][1]} in one group, but they were saved with "
                f"{key} of {value} and {others[0][0]}; give it the same groups"
            )
    return found


class Restorer:
    def __init__(self, saved: Saved, rank: int, *, is_same: bool) -> None:
        """`is_same` says that every rank has the part of each module that it had."""
        self._saved, self._rank, self.modules = saved, rank, dict[str, tuple[Placed, Contents]]()
        self._padding = saved.padding(rank)
        self._is_same = is_same
        self.writes: list[Callable[[], object]] = []
        if self._padding and not is_same:
            logging.getLogger("pydist").warning("in this layout, the vocabulary's padding is zeros")

    def fill(
        self, contents: Contents, layout: Layout, into: Weights, only: list[str] | None = None
    ) -> None:
        if index_of(layout).holds(self._rank):
            place = _place_of(contents, self._saved)
            self.writes.append(prepare_load(contents, place, layout, self._rank, into, only))

    def _pad(self, contents: Contents, layout: Layout, tensors: Mapping[str, Tensor]) -> None:
        if self._is_same and (saved := self._padding.get(_place_of(contents, self._saved))):
            views = padding_of(layout, self._rank, tensors)
            self.writes += (
                partial(views[key].copy_, x) for key, x in saved.items() if key in views
            )

    def module(self, placed: Placed) -> None:
        contents = self._saved.module(placed.name, has_adapters=has_adapters(placed.weights))
        self.modules[placed.name] = placed, contents
        self.fill(contents, placed.layout, placed.weights)
        self._pad(contents, placed.layout, placed.bound.found)

    def _fill_moment(self, contents: Contents, moment: Moment) -> None:
        placed, dtypes = moment[0][0].placed, dtypes_of(moment)
        if any(at.slot.first is not None for at, _ in moment):
            model = stored_form(placed.layout.model)
            layout = traced_layout(model, [ranges_of(placed, moment)], {self._rank: 0})
        else:
            layout = retyped(placed.layout, dtypes)
        tensors = {at.name: local_tensor(x) for at, x in moment}
        self.fill(contents, layout, tensors, list(dtypes))
        self._pad(contents, layout, tensors)

    def _masters(self, module: str, slots: Sequence[Located], contents: Contents | None) -> None:
        """Masters that were not saved come from the weights, and float32 weights from masters."""
        placed, weights = self.modules[module]
        saved = set(_by_logical(placed.layout.model, (contents and contents.headers) or ()))
        masters = [(at, at.slot.stepped) for at in slots if at.slot.has_master]
        for source, is_saved in ((contents, True), (weights, False)):
            moment = [x for x in masters if saved.issuperset(x[0].logical) == is_saved]
            if source and moment:
                self._fill_moment(source, moment)
        wide = placed.logical_in(x for x in placed.bound.found.values() if x.dtype.itemsize >= 4)
        if contents and (names := wide & saved):
            self.fill(contents, placed.layout, placed.bound.found, sorted(names))
        narrow = saved - wide
        if lost := [
            x.name for x in slots if not (x.slot.has_master or narrow.isdisjoint(x.logical))
        ]:
            warn(f"{some(lost)} has no float32 master here, so the saved one is not loaded")

    def _moments(
        self, slots: Sequence[Located], saved: Mapping[str, Contents]
    ) -> list[dict[str, Tensor]]:
        """Each slot's, which are filled later."""
        found: list[dict[str, Tensor]] = [{} for _ in slots]
        for key, contents in ((key, x) for key, x in saved.items() if slots and key != MASTERS):
            headers, moment = contents.headers or {}, list[tuple[Located, Tensor]]()
            names = _by_logical(slots[0].placed.layout.model, headers)
            for at, its in zip(slots, found, strict=True):
                if len(known := [x for x in at.logical if x in names]) not in (0, len(at.logical)):
                    raise PydistError(f"only a part of {at.name} has a saved {key}")
                if known:
                    its[key] = at.slot.room_for(key, getattr(torch, headers[names[known[0]]][1]))
                    moment.append((at, its[key]))
            if moment:
                self._fill_moment(contents, moment)
        return found

    def optimizer(self, name: str, optimizer: object) -> tuple[list[str], list[str]]:
        """Returns the parameters that have saved state, and those of them that this rank takes."""
        modules = [placed for placed, _ in self.modules.values()]
        slots = list(locate_slots(name, optimizers.slots_of(optimizer), modules))
        order: dict[int, list[str]] = {}
        for at in slots:
            order.setdefault(id(at.slot.group), []).append(at.name)
        saved = self._saved.optimizer(
            name, Order(slots[0].placed.name if slots else MODEL, [*order.values()])
        )
        for ours in {optimizers.algorithm_of(at.slot) for at in slots}:
            if saved.algorithms and ours not in saved.algorithms:
                raise PydistError(f"{name} is {ours}, and was saved as {some(saved.algorithms)}")
        members: dict[int, list[tuple[Located, Record]]] = {}
        stored, taken, new = list[str](), list[str](), list[str]()
        stored += (f"the parameters of {x}" for x in saved.records.keys() - self.modules.keys())
        for module, (placed, _) in self.modules.items():
            records, tensors = saved.records.get(module, {}), saved.moments.get(module, {})
            names = _by_logical(placed.layout.model, records)
            stored += (f"{module}.{x}" for x in names)
            its = [at for at in slots if at.placed is placed]
            self._masters(module, its, tensors.get(MASTERS))
            for at, moments in zip(its, self._moments(its, tensors), strict=True):
                found = [records[names[x]] for x in at.logical if x in names]
                taken += (f"{module}.{x}" for x in at.logical)
                if len({to_text(dict(x.scalars), name) for x in found}) > 1:
                    raise PydistError(f"the parts of {at.name} were saved at different steps")
                new += [at.name] * (not found)
                members.setdefault(id(at.slot.group), []).extend((at, x) for x in found)
                self.writes.append(partial(at.slot.set, moments, found[0].scalars if found else {}))
        if new:
            warn(f"{name} has no saved state for {some(new)}, and starts it afresh")
        for each in filter(None, members.values()):
            settings = _settings_for(name, each, is_named=bool(saved.algorithms))
            self.writes.append(partial(_set_group, each[0][0].slot.group, settings))
        for scaler in optimizers.scalers_of(optimizer) if saved.scaler else ():
            self.writes.append(partial(scaler.load_state_dict, saved.scaler))
        return stored, taken
