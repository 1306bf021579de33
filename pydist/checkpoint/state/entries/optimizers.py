"""Finds, reads and writes each parameter's state in the parts of an optimizer entry.

`stepped_params` gives one `SteppedParam` for each parameter on this rank. In a torch part the
*outer* optimizer is what the user holds, and the *inner* one steps this rank's parameters. They
differ only under `ZeroRedundancyOptimizer`.

A torch part is read through its `state_dict`. If that or `load_state_dict` has a hook or an
override, it is also written through `load_state_dict`. Any other is written in place, which comes
to the same and needs no second copy of its moments. The `state_dict` of Megatron and of ZeRO does
not go by parameter, so their parts are read and written in place.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from pydist.checkpoint.formats.param_groups import POSITION
from pydist.checkpoint.state.entries import megatron_optimizers, wrappers
from pydist.checkpoint.state.entries.deepspeed_optimizers import (
    LossScale,
    is_zero_optimizer,
    zero_params,
)
from pydist.checkpoint.state.entries.stepped import (
    PoolRange,
    RestoredParam,
    ShardViews,
    SteppedParam,
    counts_steps_by_group,
    nest_state,
)
from pydist.checkpoint.state.entries.wrappers import Unwrapped, parameter_numbers, unwrap
from pydist.core.errors import PydistError
from pydist.integrations.torch.compat import TORCH
from pydist.integrations.torch.fsdp1 import is_flat_parameter
from pydist.integrations.torch.shard_views import view_origin

_MEMBER_KEYS = {"params", "param_names"}
"""The keys of a group that list its parameters."""
_UNSAVED_KEYS = {
    *_MEMBER_KEYS,
    *megatron_optimizers.HYBRID_KEYS,
    "is_expert_parallel",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
}
"""The keys of a group that say how and where it runs, and not what it computes."""
_SCHEDULER_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
"""The keys that torch's schedulers add to a group when they are made."""
_HOOKS = (
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)


def group_settings(group: Mapping[str, Any], position: int | None = None) -> dict[str, Any]:
    """What is saved of a group: its hyperparameters, its counters, and any `position`."""
    settings = {key: group[key] for key in sorted(group.keys() - _UNSAVED_KEYS)}
    if position is not None:
        settings[POSITION] = position
    return settings


def _is_customised(optimizer: Any, base: type) -> bool:
    """Whether its `state_dict` or `load_state_dict` does anything that `base`'s does not."""
    for method in ("state_dict", "load_state_dict"):
        if method in vars(optimizer):
            return True
        if getattr(type(optimizer), method) is not getattr(base, method):
            return True
    return any(TORCH.read(optimizer, hooks) for hooks in _HOOKS)


def _inner_optimizer(outer: Any) -> Any:
    """What steps this rank's parameters: the optimizer itself, or the one inside ZeRO's."""
    bases = [base for base in type(outer).__mro__ if base.__name__ == "ZeroRedundancyOptimizer"]
    if not bases:
        return outer
    if _is_customised(outer, bases[-1]):
        raise PydistError(
            f"{type(outer).__name__} has hooks or overrides of state_dict or load_state_dict, "
            "which need all ranks' state on one; put them on its inner optimizer, `optim`"
        )
    return outer.optim


def needs_load_state_dict(part: object) -> bool:
    """Whether writing a part in place would skip a hook or an override."""
    return isinstance(part, Optimizer) and _is_customised(_inner_optimizer(part), Optimizer)


def _is_megatrons(part: object) -> bool:
    return not isinstance(part, Optimizer) and not is_zero_optimizer(part)


def stepped_params(parts: Iterable[Any], views: ShardViews) -> list[SteppedParam]:
    """The parameters that some parts step on this rank, group by group."""
    params: list[SteppedParam] = []
    for part in parts:
        if isinstance(part, Optimizer):
            found = _torch_params(part, views)
        elif is_zero_optimizer(part):
            found = zero_params(part, views)
        else:
            found = megatron_optimizers.megatron_params(part)
        params += (param._replace(part=part) for param in found)
    return params


def _torch_params(outer: Any, views: ShardViews) -> Iterator[SteppedParam]:
    inner = _inner_optimizer(outer)
    inner_ids = parameter_numbers(inner)
    if not inner_ids and any(isinstance(key, Tensor) for key in inner.state):
        raise PydistError(
            f"{type(outer).__name__} has state, and lists no parameters; under DeepSpeed, list the "
            "optimizer that deepspeed.initialize returns"
        )
    # ZeRO gives each parameter whole to one replica.
    flat_offset = None if inner is outer else 0
    for group in outer.param_groups:
        for parameter in group["params"]:
            is_stepped_here = id(parameter) in inner_ids
            param = SteppedParam(parameter, parameter, flat_offset, group, inner, is_stepped_here)
            if id(parameter) in views:
                yield from _viewed_params(param, views[id(parameter)])
            else:
                yield param


def _viewed_params(param: SteppedParam, views: Sequence[Tensor]) -> Iterator[SteppedParam]:
    """The weights in one of FSDP1's parameters: all in a flat one, or the one of an original."""
    listed = param.parameter
    restored: dict[str, Tensor] = {}
    for view in views:
        viewed = param._replace(parameter=view, stepped=view, listed_as=listed)
        origin = view_origin(view)
        if origin is not None and is_flat_parameter(listed):
            yield viewed._replace(pool=PoolRange(origin.offset, restored))
        else:
            # FSDP1 gives no gradient to a parameter that lies in the other ranks' shards.
            yield viewed._replace(is_stepped_here=param.is_stepped_here and view.numel() > 0)


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values if value is not None}.values())


def _params_of(part: object, params: Iterable[SteppedParam]) -> list[SteppedParam]:
    return [param for param in params if param.part is part]


def _groups_of(part: Any, params: Iterable[SteppedParam]) -> list[dict[str, Any]]:
    if isinstance(part, Optimizer):
        return part.param_groups
    return _distinct(param.group for param in _params_of(part, params))


def _copy_settings(source: Any, destination: Any) -> None:
    """Copy the groups' settings between ZeRO's optimizer and its inner one, as every step does."""
    if source is destination:
        return
    for group, other_group in zip(source.param_groups, destination.param_groups, strict=True):
        other_group.update({key: group[key] for key in group.keys() - _MEMBER_KEYS})


def grad_scalers(parts: Iterable[Any]) -> list[Any]:
    """The gradient scalers that Megatron and ZeRO keep inside their optimizers."""
    scalers = []
    for part in parts:
        if is_zero_optimizer(part) and getattr(part, "dynamic_loss_scale", False):
            scalers.append(LossScale(part))
        elif getattr(part, "grad_scaler", None):
            scalers.append(part.grad_scaler)
    return scalers


def finish_param_gathers(entries: Iterable[object]) -> None:
    """Collective. Bring the weights up to date with the last step of each of Megatron's optimizers.

    Megatron may leave that all-gather for the next forward pass, and is stale until then.
    """
    chunks: list[Any] = []
    for optimizer in filter(wrappers.is_optimizer, entries):
        for part in filter(_is_megatrons, unwrap(optimizer).parts):
            chunks += getattr(part, "model_chunks", ())
    for chunk in dict.fromkeys(chunks):
        if chunk.ddp_config.overlap_param_gather:
            chunk.start_param_sync(force_sync=True)


# Reading.


class OptimizerReading(NamedTuple):
    """All that an entry's own methods give. Those may be collective, so each is called once."""

    state_dicts: list[Any]
    """For each part, its `state_dict`, or None if it is read in place."""
    wrapper_states: list[Any]
    """For each wrapper, its own state or None."""


def read_optimizer(entry: Unwrapped, params: Sequence[SteppedParam]) -> OptimizerReading:
    """Call the `state_dict` of an entry's parts and wrappers."""
    state_dicts = []
    for part in entry.parts:
        if isinstance(part, Optimizer):
            _copy_settings(part, _inner_optimizer(part))
        owner = _owner_of_state_dict(part)
        state_dicts.append(None if owner is None else owner.state_dict())
    if not entry.wrappers:
        return OptimizerReading(state_dicts, [])
    owners = _distinct(param.owner for param in params)
    stepped = [param.key for param in params]
    wrapper_states = [wrappers.own_state(each, owners, stepped) for each in entry.wrappers]
    return OptimizerReading(state_dicts, wrapper_states)


def _owner_of_state_dict(part: Any) -> Any:
    """The torch optimizer whose `state_dict` has all of a part's state, if there is one."""
    if isinstance(part, Optimizer):
        return _inner_optimizer(part)
    is_scaled = _is_megatrons(part) and megatron_optimizers.has_scaled_state(part)
    return part.optimizer if is_scaled else None


def why_only_local(entry: Unwrapped, strays: Sequence[SteppedParam]) -> str | None:
    """What keeps an entry's state from going by parameter, whatever that state has."""
    if strays:
        return "steps tensors that are in no module"
    if any(map(megatron_optimizers.has_scaled_state, filter(_is_megatrons, entry.parts))):
        return "has Transformer Engine's scaled state, for use_precision_aware_optimizer"
    return None


class ExportedOptimizer(NamedTuple):
    """An optimizer's state on this rank, by parameter."""

    states: dict[int, Mapping[str, Any]]
    """Each parameter's state, by the id of its `SteppedParam.key`."""
    groups: dict[int, dict[str, Any]]
    """Each group's settings, in order, by the id of the live group."""
    extras: dict[str, Any]
    """The rest of the `state_dict`. Its "state" has the keys there that are no parameter's."""


def export_optimizer(
    entry: Unwrapped, params: Sequence[SteppedParam], reading: OptimizerReading
) -> ExportedOptimizer:
    """Sort an entry's state by parameter. The `PydistError` says why that cannot be done."""
    exported = ExportedOptimizer({}, {}, {})
    for part, state_dict in zip(entry.parts, reading.state_dicts, strict=True):
        own_params = _params_of(part, params)
        if isinstance(part, Optimizer):
            states, groups, extras = _export_state_dict(part, state_dict)
        else:
            states = {id(param.key): param.state for param in own_params}
            groups = {id(group): group_settings(group) for group in _groups_of(part, params)}
            extras = {}
        if extras and len(entry.parts) > 1:
            raise PydistError(f"{type(part).__name__}'s {min(extras)} belongs to no parameter")

        # `split_state` puts a group's step among the scalars, where torch's Adam would look for it.
        if not isinstance(part, Optimizer) or counts_steps_by_group(_inner_optimizer(part)):
            for settings in groups.values():
                settings.pop("step", None)
        exported.states.update(states)
        exported.groups.update(groups)
        exported.extras.update(extras)
    return exported


def _export_state_dict(outer: Any, state_dict: Any) -> ExportedOptimizer:
    inner = _inner_optimizer(outer)
    if not wrappers.has_usual_form(state_dict, inner):
        raise PydistError(
            f"{type(inner).__name__}'s state_dict() does not have torch's numbered \"state\" and "
            '"param_groups"'
        )
    extras = dict(state_dict)
    state = extras.pop("state")
    packed_groups = extras.pop("param_groups")
    numbers = parameter_numbers(inner)
    states = {parameter_id: state.get(number, {}) for parameter_id, number in numbers.items()}
    groups = {}
    for position, group in enumerate(outer.param_groups):
        groups[id(group)] = group_settings(packed_groups[position], position)
    parameter_keys = set(numbers.values())
    other_state = {key: value for key, value in state.items() if key not in parameter_keys}
    if other_state:
        extras["state"] = other_state
    return ExportedOptimizer(states, groups, extras)


def local_states(
    entry: Unwrapped, params: Sequence[SteppedParam], reading: OptimizerReading
) -> list[Any]:
    """Each part's state as this rank has it, without its masters."""
    states = []
    for part, state_dict in zip(entry.parts, reading.state_dicts, strict=True):
        if _owner_of_state_dict(part) is not None:
            states.append(state_dict)
            continue
        keyed, groups = _holders_of_state(part, params)
        param_states = [dict(param.state) for param in keyed]
        states.append({"state": param_states, "groups": list(map(group_settings, groups))})
    return states


def _holders_of_state(
    part: Any, params: Sequence[SteppedParam]
) -> tuple[list[SteppedParam], list[dict[str, Any]]]:
    """For a part that is read in place, one parameter for each state, and all its groups."""
    own_params = _params_of(part, params)
    keyed = {id(param.key): param for param in own_params}
    inner_groups = _distinct(param.inner_group for param in own_params)
    return list(keyed.values()), _groups_of(part, params) + inner_groups


# Writing.


class RestoredGroup(NamedTuple):
    """A live group, and the settings that it is to take."""

    group: dict[str, Any]
    settings: dict[str, Any]


class RestoredOptimizer(NamedTuple):
    """What an optimizer is to have on this rank."""

    params: Sequence[RestoredParam]
    groups: Sequence[RestoredGroup]
    extras: Mapping[str, Any]
    """As in `ExportedOptimizer`."""
    is_complete: bool
    """Whether this is all that the saved optimizer had, so that any other counter is newer."""


def _newer_counters(optimizer: Any, group: Mapping[str, Any], saved: Mapping[str, Any]) -> set[str]:
    """The keys that steps have added to a group since the save. A new scheduler's do not count."""
    added = group.keys() - saved.keys() - _UNSAVED_KEYS - _SCHEDULER_KEYS
    added -= optimizer.defaults.keys()
    return {key for key in added if isinstance(group[key], int | float | Tensor)}


def _update_group(group: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """Set a group's settings. A tensor is filled in place, since a compiled step may hold it."""
    for key, value in settings.items():
        live = group.get(key)
        if isinstance(live, Tensor) and isinstance(value, Tensor) and live.shape == value.shape:
            live.copy_(value)
        elif isinstance(live, Tensor) and isinstance(value, int | float):
            live.fill_(value)
        elif isinstance(live, float) and isinstance(value, Tensor) and key in ("lr", "initial_lr"):
            # Only some kernels take a rate that is a tensor.
            group[key] = value.item()
        else:
            group[key] = copy.deepcopy(value)


def write_part(part: Any, restored: RestoredOptimizer, *, in_place: bool) -> None:
    """Give one part its share of a restored state. The moments in that have been filled already."""
    params = [each for each in restored.params if each.param.part is part]
    group_ids = set(map(id, _groups_of(part, (each.param for each in params))))
    groups = [each for each in restored.groups if id(each.group) in group_ids]
    own = restored._replace(params=params, groups=groups)
    if in_place:
        _write_in_place(part, own)
    else:
        _write_by_load_state_dict(part, own)


def _write_in_place(outer: Any, restored: RestoredOptimizer) -> None:
    is_torchs = isinstance(outer, Optimizer)
    for group, settings in restored.groups:
        if is_torchs and restored.is_complete:
            for key in _newer_counters(outer, group, settings):
                del group[key]
        _update_group(group, settings)
    for param, moments, scalars in restored.params:
        param.set_state(moments, scalars)
    if _is_megatrons(outer):
        megatron_optimizers.finish_restoring(outer)
    if not is_torchs:
        return

    inner = _inner_optimizer(outer)
    _copy_settings(outer, inner)
    if restored.is_complete:
        other_keys = [key for key in inner.state if not isinstance(key, Tensor)]
        for key in other_keys:
            del inner.state[key]
    inner.state.update(restored.extras.get("state", {}))
    # `load_state_dict` ends with this, and optimizers bring old states up to date in it.
    inner.__setstate__({"state": inner.state, "param_groups": inner.param_groups})
    _copy_settings(inner, outer)


def _write_by_load_state_dict(outer: Any, restored: RestoredOptimizer) -> None:
    """Make the `state_dict` that this rank's optimizer would have given, and load that."""
    inner = _inner_optimizer(outer)
    numbers = parameter_numbers(inner)

    state = dict(restored.extras.get("state", {}))
    for param, moments, scalars in restored.params:
        if moments or scalars:
            # Parameters that were saved alike share their scalars, and steps count in place.
            own_scalars = copy.deepcopy(scalars)
            state[numbers[id(param.key)]] = nest_state({**moments, **own_scalars})

    settings_by_group = {id(group): settings for group, settings in restored.groups}
    packed_groups = []
    for group, inner_group in zip(outer.param_groups, inner.param_groups, strict=True):
        packed = dict(group)
        if id(group) in settings_by_group:
            settings = settings_by_group[id(group)]
            if restored.is_complete:
                for key in _newer_counters(inner, group, settings):
                    del packed[key]
            _update_group(packed, settings)
        packed["params"] = [numbers[id(parameter)] for parameter in inner_group["params"]]
        packed_groups.append(packed)

    inner.load_state_dict({**restored.extras, "state": state, "param_groups": packed_groups})
    _copy_settings(inner, outer)


def load_local_states(
    entry: Unwrapped,
    params: Sequence[SteppedParam],
    states: Sequence[Any],
    is_kept: Callable[[str], bool],
) -> None:
    """The inverse of `local_states`. The groups keep their own values of some settings."""
    for part, state in zip(entry.parts, states, strict=True):
        owner = _owner_of_state_dict(part)
        keyed, groups = _holders_of_state(part, params)
        groups = groups if owner is None else owner.param_groups
        kept = [{key: group[key] for key in filter(is_kept, group)} for group in groups]

        if owner is not None:
            owner.load_state_dict(state)
            groups = owner.param_groups
        else:
            for group, settings in zip(groups, state["groups"], strict=True):
                _update_group(group, settings)
            for param, param_state in zip(keyed, state["state"], strict=True):
                _replace_state(param, param_state)

        for group, settings in zip(groups, kept, strict=True):
            group.update(settings)
        if isinstance(part, Optimizer):
            _copy_settings(owner, part)
        elif _is_megatrons(part):
            megatron_optimizers.finish_restoring(part)


def _replace_state(param: SteppedParam, state: dict[str, Any]) -> None:
    """Replace a state. Its tensors are filled in place, since ZeRO keeps views of them."""
    for key, live in param.state.items():
        saved = state.get(key)
        if isinstance(live, Tensor) and isinstance(saved, Tensor) and live.shape == saved.shape:
            state[key] = live.copy_(saved) if live.dtype == saved.dtype else saved
    param.owner.state[param.key] = state
