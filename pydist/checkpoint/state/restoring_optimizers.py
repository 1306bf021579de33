"""Prepares the writes that restore a rank's part of an optimizer, in any layout.

Saved state is matched with live parameters by logical name, and never by position. Each moment is
then loaded as a module's weights are, and each live group takes its settings from the groups that
its parameters were saved in. Nothing may be lost or made up in silence: a saved parameter that no
rank steps is refused, and so is a live one that was not saved.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pydist._warnings import warn
from pydist.checkpoint.formats.param_groups import (
    POSITION,
    GroupMember,
    GroupOrigin,
    SavedParam,
    empty_group_origins,
    group_origin,
)
from pydist.checkpoint.formats.training_state import MASTERS, MODEL
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.state.entries import optimizers, stepped, wrappers
from pydist.checkpoint.state.entries.optimizers import RestoredGroup, RestoredOptimizer
from pydist.checkpoint.state.entries.stepped import RestoredParam
from pydist.checkpoint.state.local_state import LOCAL, add_local_state
from pydist.checkpoint.state.modules import ModuleEntry
from pydist.checkpoint.state.moments import (
    LocatedParam,
    Moment,
    OptimizerEntry,
    divided_layout,
    divided_pieces,
    flat_offsets,
    moment_dtypes,
    moment_model,
    moment_tensors,
    order_digest,
    undivided_layout,
)
from pydist.checkpoint.state.padding import ModuleTensors
from pydist.checkpoint.state.restoring import LoadPlan, MatchedModule
from pydist.checkpoint.state.saved import ParamOrder, SavedValue
from pydist.checkpoint.state.tensor_sets import TensorSet, tensor_set
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.views import Ints
from pydist.core.job.messages import Ballot
from pydist.core.layouts.naming import entries_named, recognise
from pydist.core.memo import remembered
from pydist.core.models.spec import ModelSpec, catalog_of, stored_form
from pydist.integrations.torch.dtensor import whole_shape
from pydist.shell.collective import Collective
from pydist.shell.packing import pack_text

_ParamName: TypeAlias = tuple[str, str]
"""A parameter, as its module's name and its logical name."""


def add_optimizer(
    channel: Collective, plan: LoadPlan, name: str, optimizer: object, *, is_same_layout: bool
) -> dict[int, Sequence[GroupOrigin]]:
    """Collective. Check an optimizer against the saved one, and add its writes to the plan.

    Args:
        channel: The load.
        plan: Takes the writes. It has the modules already.
        name: The optimizer's name in the state.
        optimizer: The live optimizer.
        is_same_layout: Whether every rank has the part of each module that it had.

    Returns:
        By the id of each torch optimizer in the entry, where its groups were in the saved one.
    """
    with channel.all_or_raise() as ballot:
        modules = [matched.module for matched in plan.modules.values()]
        entry = OptimizerEntry(name, optimizer, modules)
        restorer = _OptimizerRestorer(plan, entry)
        restorer.add_writes(is_same_layout=is_same_layout)
        restorer.vote_on_params(ballot)
    with channel.all_or_raise():
        restorer.require_all_taken(ballot)
    return restorer.origins


@remembered
def _saved_names(model: ModelSpec, names: Collection[str]) -> dict[str, str]:
    """By logical name, the one of the saved `names` that has that tensor.

    A saved name that the model does not know stands for itself, so that it can be reported.
    """
    catalog = catalog_of(model)
    saved_names: dict[str, str] = {}
    for form in (model, stored_form(model)):
        recognised = recognise(form, names)
        for name, spelling in entries_named(form, recognised).items():
            for number in spelling.tensors:
                saved_names[catalog.names[number]] = recognised[name]
    for name in set(names).difference(saved_names.values(), catalog.ids):
        saved_names[name] = name
    return saved_names


def _distinct(params: Iterable[SavedParam]) -> list[SavedParam]:
    """Parameters that were saved alike are often one object, which then counts once."""
    return list({id(param): param for param in params}.values())


def _param_order(params: Sequence[LocatedParam]) -> ParamOrder:
    names_by_group: dict[int, list[str]] = {}
    for located in params:
        names_by_group.setdefault(id(located.param.group), []).append(located.name)
    module_name = params[0].module.name if params else MODEL
    return ParamOrder(module_name, list(names_by_group.values()))


class _OptimizerRestorer:
    """Matches this rank's part of one live optimizer with its saved state.

    Attributes:
        origins: By the id of each torch part, where its groups were. `add_writes` fills it.
    """

    def __init__(self, plan: LoadPlan, entry: OptimizerEntry) -> None:
        self._plan = plan
        self._entry = entry
        self._name = entry.name
        self._params = entry.located
        self._saved = plan.saved.optimizer(entry.name, _param_order(self._params))

        # Hooks and overrides may undo what `state_dict` did, so they get only what it has given.
        self._is_from_state_dict = all(
            POSITION in saved_param.groups[0]
            for module_params in self._saved.params.values()
            for saved_param in _distinct(module_params.values())
        )
        self._is_in_place = {
            id(part): not (self._is_from_state_dict and optimizers.needs_load_state_dict(part))
            for part in entry.unwrapped.parts
        }

        # By the id of each live group, those of its parameters that were saved.
        self._members: dict[int, list[GroupMember]] = {}
        # By module, the saved parameters that have been stepped, and so have state to lose.
        self._stepped_names: dict[str, set[str]] = {}
        self.origins: dict[int, Sequence[GroupOrigin]] = {}

    def add_writes(self, *, is_same_layout: bool) -> None:
        """Check all that this rank can check alone, and add the writes."""
        plan = self._plan
        saved_details = plan.saved.details(self._name)
        details = saved_details.read(plan.rank) if saved_details else {}
        if LOCAL in details:
            add_local_state(plan, self._entry, details[LOCAL], is_same_layout=is_same_layout)
        else:
            self._add_writes_by_parameter(saved_details, details, is_same_layout)

        saved_scaler = self._saved.scaler or {}
        for scaler in optimizers.grad_scalers(self._entry.unwrapped.parts):
            # Another library's scaler has other keys, and a scale finds its level by itself.
            if saved_scaler and saved_scaler.keys() >= scaler.state_dict().keys():
                plan.writes.append(partial(scaler.load_state_dict, saved_scaler))

    def _add_writes_by_parameter(
        self, saved_details: SavedValue | None, details: Mapping[str, Any], is_same_layout: bool
    ) -> None:
        plan = self._plan
        if reason := optimizers.why_only_local(self._entry.unwrapped, self._entry.strays):
            raise PydistError(
                f"{self._name} {reason}, so it takes only a state that it has saved itself; "
                f'pass skip="{self._name}" to start it afresh'
            )
        self._require_same_algorithm()

        params: list[RestoredParam] = []
        for matched in plan.modules.values():
            params += self._restore_module_params(matched)
        for module_name in self._saved.params.keys() - plan.modules.keys():
            self._stepped_names[module_name] = set(self._saved.params[module_name])

        groups = self._restore_groups(details.get("groups", ()))
        extras = self._restore_extras(details)
        wrapper_states = self._wrapper_states(details)
        by_rank = [*extras, *(["wrapper"] if wrapper_states else [])]
        if by_rank and saved_details and saved_details.differs_by_rank and not is_same_layout:
            raise PydistError(
                f"{self._name}'s {abbreviate(by_rank)} may have differed between the ranks that "
                "saved it, "
                f'and so fits no other layout; pass skip="{self._name}.KEY" to leave a key out'
            )

        params, blanks = stepped.join_pools(self._name, _move_step_counts(params, groups))
        plan.writes += [blank.zero_ for blank in blanks]
        is_complete = self._is_from_state_dict and bool(details) and not plan.skip.patterns
        restored = RestoredOptimizer(params, groups, extras, is_complete)
        for part in self._entry.unwrapped.parts:
            in_place = self._is_in_place[id(part)]
            plan.writes.append(partial(optimizers.write_part, part, restored, in_place=in_place))
        for wrapper, state in wrapper_states:
            plan.writes.append(partial(wrappers.load_own_state, wrapper, state))

    def _wrapper_states(self, details: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        """The live wrappers that take a saved state of their own, each with that."""
        states = details.get("wrappers")
        if not states or self._plan.skip.matches(f"{self._name}.wrapper"):
            return []
        parts, live = self._entry.unwrapped
        if (len(live), len(parts)) != (len(states), details["parts"]):
            raise PydistError(
                f"{self._name} was saved as {len(states)} wrapper(s) with state of their own "
                f"around {details['parts']} optimizer(s), and is {len(live)} around {len(parts)}; "
                f'pass skip="{self._name}.wrapper" to load only the optimizers'
            )
        return [pair for pair in zip(live, states, strict=True) if pair[1] is not None]

    def vote_on_params(self, ballot: Ballot) -> None:
        """Tell the other ranks which parameters this one has in the optimizer, or has frozen."""
        taken: dict[str, list[Ints]] = {}
        for located in self._params:
            taken.setdefault(located.module.name, []).append(located.logical_numbers)
        ballot.vote("taken", {name: tensor_set(numbers) for name, numbers in taken.items()})

        frozen: list[_ParamName] = []
        for module_name, matched in self._plan.modules.items():
            stepped_names = self._stepped_names.get(module_name, set())
            names = sorted(matched.module.frozen_names() & stepped_names)
            frozen += [(module_name, name) for name in names]
        ballot.vote("frozen", frozen)

    def require_all_taken(self, ballot: Ballot) -> None:
        """Refuse to lose saved state that no rank's optimizer takes, unless it is frozen now."""
        votes = ballot.values("taken", dict[str, TensorSet])
        untaken: set[_ParamName] = set()
        for module_name, stepped_names in self._stepped_names.items():
            left = set(stepped_names)
            for vote in votes:
                for begin, end in vote.get(module_name, ()):
                    layout = self._plan.modules[module_name].module.layout
                    left.difference_update(catalog_of(layout.model).names[begin:end])
            untaken |= {(module_name, name) for name in left}
        untaken = {param_name for param_name in untaken if not self._plan.skips(*param_name)}
        lost = untaken.difference(*ballot.values("frozen", list[_ParamName]))
        if lost:
            raise PydistError(
                f"{self._name} does not step {_listed(lost)}, whose saved state would be lost; "
                "give it those parameters, or name them in skip= if that is meant"
            )
        if untaken:
            warn(f"{_listed(untaken)} is frozen now, so {self._name}'s state for it is not loaded")

    def _require_same_algorithm(self) -> None:
        saved_algorithms = self._saved.algorithms
        for algorithm in self._entry.algorithms:
            if saved_algorithms and algorithm not in saved_algorithms:
                raise PydistError(
                    f"{self._name} is {algorithm}, and was saved as "
                    f"{abbreviate(saved_algorithms)}; leave it out of the state to start it afresh"
                )

    def _restore_module_params(self, matched: MatchedModule) -> list[RestoredParam]:
        """The states of a module's parameters that this rank steps. Their reads join the plan."""
        module = matched.module
        model = module.layout.model
        saved_params = self._saved.params.get(module.name, {})
        readers = self._saved.moments.get(module.name, {})
        params_by_logical = {
            logical_name: saved_params[saved_name]
            for logical_name, saved_name in _saved_names(model, list(saved_params)).items()
        }
        names_by_moment = {
            key: _saved_names(model, list(reader.headers or ())) for key, reader in readers.items()
        }
        moment_keys = sorted(readers.keys() - {MASTERS})

        # Masters exist before the first step, so they do not show that there has been one.
        stepped_names = {name for name, param in params_by_logical.items() if param.scalars}
        for key in moment_keys:
            stepped_names |= names_by_moment[key].keys() & params_by_logical.keys()
        self._stepped_names[module.name] = stepped_names

        own_params, scalars = self._match_params(module, params_by_logical)
        saved_masters = set(names_by_moment.get(MASTERS, ()))
        self._add_masters(matched, own_params, readers.get(MASTERS), saved_masters)
        moments: list[dict[str, Tensor]] = [{} for _ in own_params]
        for key in moment_keys:
            self._add_moment(key, readers[key], names_by_moment[key], own_params, moments)

        params = (located.param for located in own_params)
        return list(map(RestoredParam, params, moments, scalars))

    def _match_params(
        self, module: ModuleEntry, params_by_logical: Mapping[str, SavedParam]
    ) -> tuple[list[LocatedParam], list[Mapping[str, Any]]]:
        """A module's parameters that this rank steps, and the saved scalars of each.

        All its saved parameters, wherever they are stepped, become members of their live groups.
        """
        own_params = []
        scalars = []
        unsaved = []
        for located in self._params:
            if located.module is not module:
                continue
            param = located.param
            # A fused parameter was saved as each of its logical tensors.
            found = filter(None, map(params_by_logical.get, located.logical_names))
            parts = _distinct(found)
            members = self._members.setdefault(id(param.group), [])
            ndim = len(whole_shape(param.parameter))
            members += [GroupMember(located.name, ndim, part) for part in parts]
            if not parts and param.parameter.requires_grad:
                unsaved.append(located)
            if param.is_stepped_here:
                own_params.append(located)
                scalars.append(self._common_scalars(located, parts))
        self._require_skipped(unsaved)
        return own_params, scalars

    def _common_scalars(
        self, located: LocatedParam, parts: Sequence[SavedParam]
    ) -> Mapping[str, Any]:
        """The scalars that all the saved parts of a parameter must share."""
        if not parts:
            return {}
        if len(parts) > 1:
            distinct = {pack_text(dict(part.scalars), self._name) for part in parts}
            if len(distinct) > 1:
                raise PydistError(f"the parts of {located.name} were saved at different steps")
        return parts[0].scalars

    def _require_skipped(self, unsaved: Sequence[LocatedParam]) -> None:
        """Refuse parameters that the saved optimizer did not have, unless `skip` names them.

        A parameter that never had a gradient is not among them: it was saved, with an empty state.
        """
        refused = []
        for located in unsaved:
            module_name = located.module.name
            names = (located.name, *located.logical_names)
            if not any(self._plan.skips(module_name, name) for name in names):
                refused.append(f"{module_name}.{located.name}")
        if refused:
            raise PydistError(
                f"{self._name} has no saved state for {abbreviate(refused)}, which the saved "
                "optimizer did not have; name them in skip= to start their state afresh"
            )

    def _add_read(self, reader: CheckpointReader, module: ModuleEntry, moment: Moment) -> None:
        """Add the writes that fill a moment's tensors, and their padding, from `reader`."""
        model = moment_model(module.layout, moment_dtypes(moment))
        offsets = flat_offsets(moment)
        if offsets:
            # A load is not collective, so the layout needs only this rank's pieces.
            layout = divided_layout(module, {module.rank: divided_pieces(module, moment)})
        else:
            layout = undivided_layout(module.layout, model)
        tensors = moment_tensors(moment)
        self._plan.add_tensors(reader, layout, tensors, list(model.shapes))
        self._plan.add_padding(reader, ModuleTensors(module, layout, tensors, offsets))

    def _add_masters(
        self,
        matched: MatchedModule,
        params: Sequence[LocatedParam],
        reader: CheckpointReader | None,
        saved_names: set[str],
    ) -> None:
        """Fill the live masters: from the saved ones if there are any, or else from the weights.

        `reader` has the saved masters, and `saved_names` are their logical names.
        """
        from_masters = []
        from_weights = []
        for located in params:
            if not located.param.has_master:
                continue
            if saved_names.issuperset(located.logical_names):
                from_masters.append((located, located.param.stepped))
            else:
                from_weights.append((located, located.param.stepped))

        if from_weights:
            self._add_read(matched.saved_weights, matched.module, from_weights)
        if reader is None:
            return
        if from_masters:
            self._add_read(reader, matched.module, from_masters)
        self._add_masters_as_weights(matched.module, params, reader, saved_names)

    def _add_masters_as_weights(
        self,
        module: ModuleEntry,
        params: Sequence[LocatedParam],
        reader: CheckpointReader,
        saved_names: set[str],
    ) -> None:
        """Fill float32 weights from the saved masters, and refuse to round any master away."""
        weights = module.bound.found
        wide_tensors = (tensor for tensor in weights.values() if tensor.dtype.itemsize >= 4)
        wide_names = module.logical_names_in(wide_tensors)
        widened_names = wide_names & saved_names
        if widened_names:
            self._plan.add_tensors(reader, module.layout, weights, sorted(widened_names))
            widened = {
                name: tensor
                for name, tensor in weights.items()
                if module.logical_names_in([tensor]) <= widened_names
            }
            self._plan.add_padding(reader, ModuleTensors(module, module.layout, widened, {}))

        narrow_names = saved_names - wide_names
        rounded = [
            located.name
            for located in params
            if not located.param.has_master and not narrow_names.isdisjoint(located.logical_names)
        ]
        if rounded and not self._plan.skips(self._name, MASTERS):
            raise PydistError(
                f"{abbreviate(rounded)} has no float32 master here, so the saved one would be "
                "rounded "
                f'away; make the parameters float32, or pass skip="{MASTERS}" if that is meant'
            )

    def _add_moment(
        self,
        key: str,
        reader: CheckpointReader,
        saved_names: Mapping[str, str],
        params: Sequence[LocatedParam],
        moments_by_param: Sequence[dict[str, Tensor]],
    ) -> None:
        """Add the read of one moment, and put its destinations in `moments_by_param`."""
        headers = reader.headers or {}
        moment = []
        for located, moments in zip(params, moments_by_param, strict=True):
            names = [saved_names[name] for name in located.logical_names if name in saved_names]
            if not names:
                continue
            if len(names) < len(located.logical_names):
                raise PydistError(f"only a part of {located.name} has a saved {key}")
            _, dtype_name = headers[names[0]]
            dtype = getattr(torch, dtype_name)
            in_place = self._is_in_place[id(located.param.part)]
            moments[key] = located.param.moment_destination(key, dtype, in_place=in_place)
            moment.append((located, moments[key]))
        if moment:
            self._add_read(reader, params[0].module, moment)

    def _restore_groups(self, saved_groups: Sequence[Mapping[str, Any]]) -> list[RestoredGroup]:
        """The live groups that take saved settings, each with those. It also fills `origins`."""
        groups_by_id = {id(located.param.group): located.param.group for located in self._params}
        origins_by_id = {}
        for group_id, members in self._members.items():
            if members:
                origins_by_id[group_id] = group_origin(
                    self._name,
                    groups_by_id[group_id],
                    members,
                    self._plan.skip,
                    pack_text,
                    names_algorithm=len(self._saved.algorithms) == 1,
                )

        outer = self._entry.torch_optimizer
        if outer is not None:
            origins_by_id |= empty_group_origins(outer.param_groups, origins_by_id, saved_groups)
        for part in self._entry.unwrapped.parts:
            if not isinstance(part, torch.optim.Optimizer):
                continue
            origins = []
            for group in part.param_groups:
                groups_by_id[id(group)] = group
                # An unmatched group is new if it has parameters, and else may be where it was.
                unmatched = GroupOrigin(frozenset() if group["params"] else None, {})
                origins.append(origins_by_id.get(id(group), unmatched))
            self.origins[id(part)] = origins

        return [
            RestoredGroup(groups_by_id[group_id], dict(origin.settings))
            for group_id, origin in origins_by_id.items()
        ]

    def _restore_extras(self, details: Mapping[str, Any]) -> dict[str, Any]:
        """What the saved `state_dict` had besides its parameters' states and its groups."""
        name = self._name
        extras = {
            key: value
            for key, value in details.get("extras", {}).items()
            if not self._plan.skip.matches(f"{name}.{key}")
        }
        if not extras:
            return extras
        if self._entry.torch_optimizer is None:
            raise PydistError(
                f"{name} has no place for the saved {abbreviate(extras)}; "
                f'pass skip="{name}.KEY" to leave a key out'
            )
        if details["order"] != order_digest(self._params):
            numbered = [key for key, value in extras.items() if _may_be_numbered(value)]
            if numbered:
                raise PydistError(
                    f"{name}'s {abbreviate(numbered)} may go by the order of its parameters or "
                    "groups, which is not the saved one; give it the same groups in the same "
                    "order"
                )
        return extras


def _listed(param_names: Iterable[_ParamName]) -> str:
    return abbreviate(sorted(f"{module_name}.{name}" for module_name, name in param_names))


def _move_step_counts(
    params: Sequence[RestoredParam], groups: Sequence[RestoredGroup]
) -> list[RestoredParam]:
    """Put each step count where the live optimizer keeps it. The groups' settings are changed.

    FusedAdam counts its steps in each group, and torch's Adam for each parameter.
    """
    settings_by_group = {id(group): settings for group, settings in groups}
    moved = []
    for param, moments, scalars in params:
        settings = settings_by_group.get(id(param.group), {})
        if stepped.counts_steps_by_group(param.owner) and param.inner_group is None:
            if "step" in scalars:
                settings["step"] = int(scalars["step"])
                scalars = {key: value for key, value in scalars.items() if key != "step"}
            settings.setdefault("step", 0)
        elif (
            "step" in settings and "exp_avg" in moments and stepped.is_built_into_torch(param.owner)
        ):
            scalars = {"step": stepped.step_tensor(settings["step"]), **scalars}
        moved.append(RestoredParam(param, moments, scalars))
    return moved


def _may_be_numbered(value: object) -> bool:
    """Whether a value has items by position or by number, and not only by name."""
    if isinstance(value, Mapping):
        has_number_keys = any(not isinstance(key, str) for key in value)
        return has_number_keys or any(map(_may_be_numbered, value.values()))
    if isinstance(value, Tensor):
        return value.numel() > 1
    return isinstance(value, list | tuple) and len(value) > 1
