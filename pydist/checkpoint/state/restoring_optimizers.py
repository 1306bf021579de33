"""Prepares the writes that restore a rank's part of an optimizer, in any layout."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pydist._warnings import warn
from pydist.checkpoint.formats.param_groups import Member, origin_of, origins_of_empty_groups
from pydist.checkpoint.formats.training_state import MASTERS, MODEL
from pydist.checkpoint.readers.contents import CheckpointReader
from pydist.checkpoint.state.entries import optimizers
from pydist.checkpoint.state.entries.optimizers import POSITION, Restored, Slot
from pydist.checkpoint.state.entries.schedulers import GroupOrigin
from pydist.checkpoint.state.moments import (
    Located,
    Moment,
    dtypes_of,
    firsts_of,
    locate_slots,
    order_digest,
    ranges_of,
    retyped,
)
from pydist.checkpoint.state.restoring import Restorer
from pydist.checkpoint.state.saved import Order, Record
from pydist.core.errors import PydistError, some
from pydist.core.job.ballot import Ballot
from pydist.core.layouts.kinds.traced import traced_layout
from pydist.core.layouts.naming import entries_named, recognise
from pydist.core.models.spec import ModelSpec, catalog_of, stored_form
from pydist.shell.packing import to_text
from pydist.weights.binding.expected import local_tensor

_Names = list[tuple[str, str]]
"""Parameters, each as its module's name and its logical name."""


def _by_logical(model: ModelSpec, given: Collection[str]) -> dict[str, str]:
    """The given name that has each logical tensor. One that has none stands for itself."""
    catalog = catalog_of(model)
    found: dict[str, str] = {}
    for form in (model, stored_form(model)):
        known = recognise(form, given)
        for name, spelling in entries_named(form, known).items():
            found |= {catalog.names[number]: known[name] for number in spelling.tensors}
    strays = set(given).difference(found.values(), catalog.ids)
    return found | {name: name for name in strays}


class OptimizerRestorer:
    """Matches one live optimizer with its saved state.

    All ranks call `prepare` in a ballot, and then `require_all_taken`.

    Attributes:
        origins: For a torch optimizer, where each of its groups was in the saved one.
    """

    def __init__(self, restorer: Restorer, name: str, optimizer: object) -> None:
        self._restorer = restorer
        self._name = name
        self._optimizer = optimizer
        self.origins: list[GroupOrigin] = []

        modules = [placed for placed, _ in restorer.modules.values()]
        self._slots = list(locate_slots(name, optimizers.slots_of(optimizer), modules))
        names_by_group: dict[int, list[str]] = {}
        for located in self._slots:
            names_by_group.setdefault(id(located.slot.group), []).append(located.name)
        first_module = self._slots[0].placed.name if self._slots else MODEL
        self._saved = restorer.saved.optimizer(
            name, Order(first_module, [*names_by_group.values()])
        )

        # Hooks and overrides may undo what `state_dict` did, so they get only what it has given.
        records = (record for its in self._saved.records.values() for record in its.values())
        self._is_from_state_dict = all(POSITION in record.groups[0] for record in records)
        needs_call = self._is_from_state_dict and optimizers.needs_load_state_dict(optimizer)
        self._in_place = not needs_call
        self._with_state: _Names = []
        """The saved parameters that have been stepped."""

    def prepare(self, ballot: Ballot, *, is_same: bool) -> None:
        """`is_same` says that every rank has the part of each module that it had."""
        name, saved, restorer = self._name, self._saved, self._restorer
        for algorithm in {optimizers.algorithm_of(located.slot) for located in self._slots}:
            if saved.algorithms and algorithm not in saved.algorithms:
                raise PydistError(
                    f"{name} is {algorithm}, and was saved as {some(saved.algorithms)}; leave it "
                    "out of the state to start it afresh"
                )

        states: list[tuple[Slot, Mapping[str, Tensor], Mapping[str, Any]]] = []
        members: dict[int, list[Member]] = {}
        for module in restorer.modules:
            states += self._states_in(module, members)
        for module in saved.records.keys() - restorer.modules.keys():
            self._with_state += ((module, parameter) for parameter in saved.records[module])

        saved_details = restorer.saved.details(name)
        details = saved_details.read(restorer.rank) if saved_details else {}
        groups = self._groups(members, details.get("groups", ()))
        extras = self._extras(details)
        if extras and saved_details and saved_details.differs and not is_same:
            raise PydistError(
                f"{name}'s {some(extras)} may have differed between the ranks that saved it, and "
                f'so fits no other layout; pass skip="{name}.KEY" to leave a key out'
            )

        states = self._with_steps_in_place(states, groups)
        is_whole = self._is_from_state_dict and bool(details) and not restorer.skip.patterns
        restored = Restored(states, groups, extras, is_whole)
        write = optimizers.write_in_place if self._in_place else optimizers.write_by_load_state_dict
        restorer.writes.append(partial(write, self._optimizer, restored))
        for scaler in optimizers.scalers_of(self._optimizer) if saved.scaler else ():
            restorer.writes.append(partial(scaler.load_state_dict, saved.scaler))

        taken = [(x.placed.name, logical) for x in self._slots for logical in x.logical]
        ballot.vote("taken", taken)
        modules = restorer.modules.items()
        frozen = [(module, x) for module, (placed, _) in modules for x in sorted(placed.frozen())]
        ballot.vote("frozen", frozen)

    def require_all_taken(self, ballot: Ballot) -> None:
        """Saved state that no rank's optimizer has a place for would be lost."""
        left = set(self._with_state).difference(*ballot.values("taken", _Names))
        left = {parameter for parameter in left if not self._restorer.skips(*parameter)}
        frozen = set().union(*ballot.values("frozen", _Names))
        if lost := sorted(".".join(parameter) for parameter in left - frozen):
            raise PydistError(
                f"{self._name} does not step {some(lost)}, whose saved state would be lost; give "
                "it those parameters, or name them in skip= if that is meant"
            )
        if left:
            names = sorted(".".join(parameter) for parameter in left)
            warn(f"{some(names)} is frozen now, so {self._name}'s state for it is not loaded")

    def _states_in(
        self, module: str, members: dict[int, list[Member]]
    ) -> list[tuple[Slot, dict[str, Tensor], Mapping[str, Any]]]:
        """The states of a module's own slots. All its slots are added to their groups' members."""
        placed, _ = self._restorer.modules[module]
        model = placed.layout.model
        records = self._saved.records.get(module, {})
        moments = self._saved.moments.get(module, {})
        spellings = _by_logical(model, records)

        moment_names = {key: _by_logical(model, x.headers or ()) for key, x in moments.items()}
        stepped = set().union(*(x for key, x in moment_names.items() if key != MASTERS))
        for logical, spelling in spellings.items():
            if logical in stepped or records[spelling].scalars:
                self._with_state.append((module, logical))

        own_slots, scalars, unsaved = [], [], []
        for located in (located for located in self._slots if located.placed is placed):
            found = [records[spellings[x]] for x in located.logical if x in spellings]
            ndim = located.slot.parameter.ndim
            group_members = members.setdefault(id(located.slot.group), [])
            group_members += (Member(located.name, ndim, record) for record in found)
            if not found and located.slot.parameter.requires_grad:
                unsaved.append(located)
            if located.slot.is_own:
                own_slots.append(located)
                scalars.append(self._scalars_of(located, found))
        self._require_meant_afresh(unsaved)

        self._masters(module, own_slots, moments.get(MASTERS), moment_names.get(MASTERS, {}))
        rooms: list[dict[str, Tensor]] = [{} for _ in own_slots]
        for key in sorted(moments.keys() - {MASTERS}):
            self._moment(key, own_slots, rooms, moments[key], moment_names[key])
        return list(zip((located.slot for located in own_slots), rooms, scalars, strict=True))

    def _scalars_of(self, located: Located, records: Sequence[Record]) -> Mapping[str, Any]:
        """A fused parameter has a record for each of its logical tensors."""
        if len(records) > 1 and len({to_text(dict(x.scalars), self._name) for x in records}) > 1:
            raise PydistError(f"the parts of {located.name} were saved at different steps")
        return records[0].scalars if records else {}

    def _is_skipped(self, located: Located) -> bool:
        names = (located.name, *located.logical)
        return any(self._restorer.skips(located.placed.name, name) for name in names)

    def _require_meant_afresh(self, unsaved: Sequence[Located]) -> None:
        """A parameter that never had a gradient is not such: it was saved, with an empty state."""
        names = [f"{x.placed.name}.{x.name}" for x in unsaved if not self._is_skipped(x)]
        if names:
            raise PydistError(
                f"{self._name} has no saved state for {some(names)}, which the saved optimizer "
                "did not have; name them in skip= to start their state afresh"
            )

    def _fill_moment(self, contents: CheckpointReader, moment: Moment) -> None:
        placed, dtypes, firsts = moment[0][0].placed, dtypes_of(moment), firsts_of(moment)
        if firsts:
            model = stored_form(placed.layout.model)
            layout = traced_layout(model, [ranges_of(placed, moment)], {placed.rank: 0})
        else:
            layout = retyped(placed.layout, dtypes)
        tensors = {located.name: local_tensor(tensor) for located, tensor in moment}
        self._restorer.fill(contents, layout, tensors, list(dtypes))
        self._restorer.pad(contents, placed, layout, tensors, firsts)

    def _masters(
        self,
        module: str,
        slots: Sequence[Located],
        contents: CheckpointReader | None,
        saved_names: Collection[str],
    ) -> None:
        """Masters that were not saved come from the weights, and float32 weights from masters."""
        placed, weights = self._restorer.modules[module]
        saved = set(saved_names)
        masters = [(located, located.slot.stepped) for located in slots if located.slot.has_master]
        from_masters = [pair for pair in masters if saved.issuperset(pair[0].logical)]
        from_weights = [pair for pair in masters if not saved.issuperset(pair[0].logical)]
        if from_weights:
            self._fill_moment(weights, from_weights)
        if contents is None:
            return
        if from_masters:
            self._fill_moment(contents, from_masters)

        found = placed.bound.found
        wide = placed.logical_in(tensor for tensor in found.values() if tensor.dtype.itemsize >= 4)
        if widened := wide & saved:
            self._restorer.fill(contents, placed.layout, found, sorted(widened))
            tensors = {x: its for x, its in found.items() if placed.logical_in([its]) <= widened}
            self._restorer.pad(contents, placed, placed.layout, tensors, {})

        narrow = saved - wide
        unmastered = (located for located in slots if not located.slot.has_master)
        lost = [located.name for located in unmastered if not narrow.isdisjoint(located.logical)]
        if lost and not self._restorer.skips(self._name, MASTERS):
            raise PydistError(
                f"{some(lost)} has no float32 master here, so the saved one would be rounded "
                f'away; make the parameters float32, or pass skip="{MASTERS}" if that is meant'
            )

    def _moment(
        self,
        key: str,
        slots: Sequence[Located],
        rooms: Sequence[dict[str, Tensor]],
        contents: CheckpointReader,
        spellings: Mapping[str, str],
    ) -> None:
        """Give each slot that has this moment a tensor for it in `rooms`, to be filled later."""
        headers = contents.headers or {}
        moment = []
        for located, room in zip(slots, rooms, strict=True):
            known = [logical for logical in located.logical if logical in spellings]
            if not known:
                continue
            if len(known) < len(located.logical):
                raise PydistError(f"only a part of {located.name} has a saved {key}")
            _, dtype_name = headers[spellings[known[0]]]
            dtype = getattr(torch, dtype_name)
            room[key] = located.slot.room_for(key, dtype, in_place=self._in_place)
            moment.append((located, room[key]))
        if moment:
            self._fill_moment(contents, moment)

    def _groups(
        self, members: Mapping[int, Sequence[Member]], saved_groups: Sequence[Mapping[str, Any]]
    ) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """The live groups that take saved settings, each with those."""
        groups = {id(located.slot.group): located.slot.group for located in self._slots}
        skip, is_named = self._restorer.skip, bool(self._saved.algorithms)
        origins = {
            key: origin_of(self._name, groups[key], its, skip, is_named=is_named)
            for key, its in members.items()
            if its
        }
        outer = optimizers.torch_optimizer(self._optimizer)
        if outer is not None:
            groups = {id(group): group for group in outer.param_groups}
            origins |= origins_of_empty_groups(outer.param_groups, origins, saved_groups)
            for key, group in groups.items():
                # An empty group that nothing tells of is taken to be where it was.
                unmatched = GroupOrigin(frozenset() if group["params"] else None, {})
                self.origins.append(origins.get(key, unmatched))
        return [(groups[key], dict(origin.settings)) for key, origin in origins.items()]

    def _extras(self, details: Mapping[str, Any]) -> dict[str, Any]:
        """What the saved `state_dict` had besides its parameters' states and its groups."""
        name = self._name
        saved = details.get("extras", {})
        extras = {
            x: its for x, its in saved.items() if not self._restorer.skip.matches(f"{name}.{x}")
        }
        if not extras:
            return extras
        if optimizers.torch_optimizer(self._optimizer) is None:
            raise PydistError(
                f'{name} has no place for the saved {some(extras)}; pass skip="{name}.KEY" to '
                "leave a key out"
            )
        if details["order"] != order_digest(self._slots):
            numbered = [key for key, value in extras.items() if _may_be_numbered(value)]
            if numbered:
                raise PydistError(
                    f"{name}'s {some(numbered)} may go by the order of its parameters or groups, "
                    "which is not the saved one; give it the same groups in the same order"
                )
        return extras

    def _with_steps_in_place(
        self,
        states: Sequence[tuple[Slot, Mapping[str, Tensor], Mapping[str, Any]]],
        groups: Sequence[tuple[dict[str, Any], dict[str, Any]]],
    ) -> list[tuple[Slot, Mapping[str, Tensor], Mapping[str, Any]]]:
        """FusedAdam counts its steps in each group, and torch's Adam for each parameter."""
        settings_by_group = {id(group): settings for group, settings in groups}
        moved = []
        for slot, moments, scalars in states:
            settings = settings_by_group.get(id(slot.group), {})
            if optimizers.counts_in_group(slot.owner):
                if "step" in scalars:
                    settings["step"] = int(scalars["step"])
                    scalars = {key: value for key, value in scalars.items() if key != "step"}
                settings.setdefault("step", 0)
            elif "step" in settings and "exp_avg" in moments and optimizers.is_torchs(slot.owner):
                step = torch.tensor(float(settings["step"]), device="cpu")
                scalars = {"step": step, **scalars}
            moved.append((slot, moments, scalars))
        return moved


def _may_be_numbered(value: object) -> bool:
    """Whether a value has items by position or by number, and not only by name."""
    if isinstance(value, Mapping):
        has_numbers = any(not isinstance(key, str) for key in value)
        return has_numbers or any(map(_may_be_numbered, value.values()))
    if isinstance(value, Tensor):
        return value.numel() > 1
    return isinstance(value, list | tuple) and len(value) > 1
