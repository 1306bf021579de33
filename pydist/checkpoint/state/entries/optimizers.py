"""Finds, reads and writes each parameter's state in an optimizer: torch's, or Megatron's.

`stepped_params` looks through the wrappers, and gives one `SteppedParam` for each parameter on this
rank. A parameter's state is its *moments*, which are tensors shaped like it, and its *scalars*,
such as its step. In torch's optimizers the *outer* one is what the user holds, and the *inner* one
steps this rank's parameters. They differ only under `ZeroRedundancyOptimizer`.

A torch optimizer is read through its `state_dict`. If that or `load_state_dict` has a hook or an
override, it is also written through `load_state_dict`. Any other is written in place, which comes
to the same and needs no second copy of its moments.
"""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from pydist.checkpoint.formats.param_groups import POSITION
from pydist.checkpoint.formats.training_state import MASTERS
from pydist.core.errors import PydistError
from pydist.integrations.megatron.compat import MEGATRON
from pydist.integrations.torch.compat import TORCH
from pydist.integrations.torch.dtensor import local_tensor
from pydist.weights.binding.modules import is_a

_MEMBER_KEYS = {"params", "param_names"}
"""The keys of a group that list its parameters."""
_UNSAVED_KEYS = {
    *_MEMBER_KEYS,
    "is_expert_parallel",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
}
"""The keys of a group that say how and where it runs, and not what it computes."""
_SCHEDULER_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
"""The keys that torch's schedulers add to a group when they are made."""
_KEY_SEPARATOR = "::"
"""Joins the keys that lead to a moment in a nested state."""
_HOOKS = (
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)


def is_optimizer(value: object) -> bool:
    return isinstance(value, Optimizer) or is_a(value, ["MegatronOptimizer"])


def is_built_into_torch(optimizer: object) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def counts_steps_by_group(optimizer: object) -> bool:
    """Whether an optimizer has one step count for each group, and not one for each parameter.

    That is so of the FusedAdam of Transformer Engine and of apex.
    """
    for base in type(optimizer).__mro__:
        is_fused_adam = base.__name__ == "FusedAdam"
        if is_fused_adam and base.__module__.startswith(("apex.", "transformer_engine.")):
            return True
    return False


def group_settings(group: Mapping[str, Any], position: int | None = None) -> dict[str, Any]:
    """What is saved of a group: its hyperparameters, its counters, and any `position`."""
    settings = {key: group[key] for key in sorted(group.keys() - _UNSAVED_KEYS)}
    if position is not None:
        settings[POSITION] = position
    return settings


def step_tensor(step: float) -> Tensor:
    """A step count in the form in which torch's Adam keeps it for a parameter."""
    return torch.tensor(float(step), device="cpu")


def _holds_tensors(value: object) -> bool:
    """Whether a value is or holds a tensor or an array. One that has no dims does not count."""
    if isinstance(value, Mapping):
        return any(map(_holds_tensors, value.values()))
    if isinstance(value, list | tuple | deque):
        return any(map(_holds_tensors, value))
    return bool(getattr(value, "ndim", 0))


def _flatten_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter's state, with the moments of any inner dicts brought to the top."""
    flat = {}
    for key, value in state.items():
        if isinstance(value, dict) and _holds_tensors(value):
            for inner_key, item in _flatten_state(value).items():
                flat[f"{key}{_KEY_SEPARATOR}{inner_key}"] = item
        else:
            flat[key] = value
    return flat


def _nest_state(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `_flatten_state`."""
    state: dict[str, Any] = {}
    for path, value in flat.items():
        *outer_keys, key = path.split(_KEY_SEPARATOR)
        level = state
        for outer_key in outer_keys:
            level = level.setdefault(outer_key, {})
        level[key] = value
    return state


class SteppedParam(NamedTuple):
    """One parameter of an optimizer, and this rank's part of its state."""

    parameter: Tensor
    """The tensor that the module holds."""
    stepped: Tensor
    """What the optimizer steps: the parameter, a flat range of it, or a float32 copy of either."""
    flat_offset: int | None
    """Where `stepped` begins in the flat parameter, if replicas divide the state among them."""
    group: dict[str, Any]
    owner: Any
    """The torch optimizer that steps it."""
    is_stepped_here: bool = True
    """False if another replica has all of its state. It still tells what its group was."""

    @property
    def has_master(self) -> bool:
        """Whether the optimizer steps a float32 copy, and not the parameter itself."""
        return self.stepped.dtype != self.parameter.dtype

    @property
    def state(self) -> Mapping[str, Any]:
        """Its live state, which is empty before its first step."""
        state: Mapping[str, Any] = self.owner.state.get(self.stepped, {})
        return state

    @property
    def algorithm(self) -> str:
        """The algorithm that steps it. Optimizers with the same one can take each other's state."""
        name = type(self.owner).__name__.removeprefix("Fused")
        return "Adam" if name == "AdamW" else name

    def split_state(
        self, state: Mapping[str, Any], label: str
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Divide its exported `state` into moments and scalars. Errors call it `label`."""
        moments = {MASTERS: self.stepped} if self.has_master else {}
        scalars: dict[str, Any] = {}
        if counts_steps_by_group(self.owner) and "step" in self.group:
            scalars["step"] = step_tensor(self.group["step"])
        for key, value in _flatten_state(state).items():
            if isinstance(value, Tensor) and key != "step" and value.shape == self.stepped.shape:
                moments[key] = value
            elif not _holds_tensors(value):
                scalars[key] = local_tensor(value)
            else:
                raise PydistError(
                    f"{type(self.owner).__name__}'s {key} for {label} is neither a number nor "
                    "shaped like the parameter, so it cannot be cut for another layout"
                )
        return moments, scalars

    def moment_destination(self, key: str, saved_dtype: torch.dtype, *, in_place: bool) -> Tensor:
        """The tensor into which a saved moment is read.

        For a write in place, that is the live moment itself, or a new one with the dtype that a
        step would give it. `load_state_dict` gets a new one, with the dtype that was saved.
        """
        dtype = saved_dtype
        if in_place:
            live = self.state.get(key)
            if isinstance(live, Tensor) and live.shape == self.stepped.shape:
                return live
            if is_built_into_torch(self.owner) and saved_dtype.is_floating_point:
                dtype = self.stepped.dtype
        return torch.empty_like(self.stepped, dtype=dtype, requires_grad=False)

    def set_state(self, moments: Mapping[str, Tensor], scalars: Mapping[str, Any]) -> None:
        """Replace its state. Scalars go to the devices that torch's `load_state_dict` chooses."""
        state: dict[str, Any] = dict(moments)
        counts_on_host = not (self.group.get("fused") or self.group.get("capturable"))
        for key, value in scalars.items():
            if isinstance(value, Tensor):
                device = "cpu" if key == "step" and counts_on_host else self.stepped.device
                state[key] = value.to(device, copy=True)
            else:
                state[key] = copy.deepcopy(value)

        self.owner.state.pop(self.stepped, None)
        if state:
            self.owner.state[self.stepped] = _nest_state(state)


# Looking through wrappers.


def _unwrap(optimizer: Any) -> list[Any]:
    """The optimizers inside accelerate's wrapper or Megatron's chain, or else the optimizer."""
    if is_a(optimizer, ["AcceleratedOptimizer"]):
        return _unwrap(optimizer.optimizer)
    if is_a(optimizer, ["ChainedOptimizer"]):
        parts = []
        for chained in optimizer.chained_optimizers:
            parts += _unwrap(chained)
        return parts
    if getattr(optimizer, "is_stub_optimizer", False):
        return []  # Megatron makes a stub on a rank that has nothing to step.
    return [optimizer]


def torch_optimizer(optimizer: object) -> Any | None:
    """The torch optimizer that an entry is, or that accelerate has wrapped. None for Megatron's."""
    parts = _unwrap(optimizer)
    if parts and isinstance(parts[0], Optimizer):
        return parts[0]
    return None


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


def needs_load_state_dict(optimizer: object) -> bool:
    """Whether writing an optimizer in place would skip a hook or an override."""
    outer = torch_optimizer(optimizer)
    return outer is not None and _is_customised(_inner_optimizer(outer), Optimizer)


def stepped_params(optimizer: object) -> list[SteppedParam]:
    """An optimizer's parameters on this rank, group by group."""
    params: list[SteppedParam] = []
    for part in _unwrap(optimizer):
        if isinstance(part, Optimizer):
            params += _torch_params(part)
        else:
            params += _megatron_params(part)
    return params


def _torch_params(outer: Any) -> Iterator[SteppedParam]:
    inner = _inner_optimizer(outer)
    # ZeRO gives each parameter whole to one replica.
    flat_offset = None if inner is outer else 0
    inner_ids = {id(parameter) for parameter in _parameters(inner)}
    for group in outer.param_groups:
        for parameter in group["params"]:
            is_stepped_here = id(parameter) in inner_ids
            yield SteppedParam(parameter, parameter, flat_offset, group, inner, is_stepped_here)


def _megatron_params(optimizer: Any) -> Iterator[SteppedParam]:
    for option in ("use_precision_aware_optimizer", "optimizer_cpu_offload"):
        if getattr(optimizer.config, option, False):
            raise PydistError(f"pydist cannot read the state of Megatron's optimizer with {option}")
    if is_a(optimizer, ["DistributedOptimizer"]):
        return _megatron_distributed_params(optimizer)
    if is_a(optimizer, ["Float16OptimizerWithFloat16Params", "FP32Optimizer"]):
        return _megatron_replicated_params(optimizer)
    raise PydistError(f"pydist does not know Megatron's {type(optimizer).__name__}")


def _megatron_distributed_params(optimizer: Any) -> Iterator[SteppedParam]:
    """Each replica steps a flat range of the parameters."""
    inner = optimizer.optimizer
    ranges_of = MEGATRON.read(optimizer, "_get_model_param_range_map")
    groups = zip(
        inner.param_groups, optimizer.model_fp32_groups, optimizer.model_float16_groups, strict=True
    )
    for group, float32_parameters, float16_parameters in groups:
        # In each group, float32 parameters come before the others.
        parameters = [*float32_parameters, *float16_parameters]
        for parameter, stepped in zip(parameters, group["params"], strict=True):
            flat_offset = ranges_of(parameter)["param"].start
            yield SteppedParam(parameter, stepped, flat_offset, group, inner)


def _megatron_replicated_params(optimizer: Any) -> Iterator[SteppedParam]:
    """Each replica steps every parameter, or its float32 master."""
    inner = optimizer.optimizer
    parameters_by_master = {}
    if is_a(optimizer, ["Float16OptimizerWithFloat16Params"]):
        for parameters in MEGATRON.read(optimizer, "float16_groups"):
            for parameter in parameters:
                parameters_by_master[id(parameter.main_param)] = parameter

    for group in inner.param_groups:
        for stepped in group["params"]:
            parameter = parameters_by_master.get(id(stepped), stepped)
            yield SteppedParam(parameter, stepped, None, group, inner)


def _parameters(optimizer: Any) -> Iterator[Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]


def _parameter_numbers(optimizer: Any) -> dict[int, int]:
    """The number that torch's `state_dict` gives each parameter, by the parameter's id."""
    numbers: dict[int, int] = {}
    for number, parameter in enumerate(_parameters(optimizer)):
        numbers.setdefault(id(parameter), number)
    return numbers


def _copy_settings(source: Any, destination: Any) -> None:
    """Copy the groups' settings between ZeRO's optimizer and its inner one, as every step does."""
    if source is destination:
        return
    for group, other_group in zip(source.param_groups, destination.param_groups, strict=True):
        other_group.update({key: group[key] for key in group.keys() - _MEMBER_KEYS})


def grad_scalers(optimizer: object) -> list[Any]:
    """The gradient scalers that Megatron keeps inside its optimizer."""
    return [part.grad_scaler for part in _unwrap(optimizer) if getattr(part, "grad_scaler", None)]


def finish_param_gathers(entries: Iterable[object]) -> None:
    """Collective. Bring the weights up to date with the last step of each of Megatron's optimizers.

    Megatron may leave that all-gather for the next forward pass, and is stale until then.
    """
    chunks: list[Any] = []
    for optimizer in filter(is_optimizer, entries):
        for part in _unwrap(optimizer):
            chunks += getattr(part, "model_chunks", ())
    for chunk in dict.fromkeys(chunks):
        if chunk.ddp_config.overlap_param_gather:
            chunk.start_param_sync(force_sync=True)


# Reading.


class ExportedOptimizer(NamedTuple):
    """An optimizer's state on this rank, as its `state_dict` gives it."""

    states: dict[int, Mapping[str, Any]]
    """Each parameter's state, by the id of its `SteppedParam.stepped`."""
    groups: dict[int, dict[str, Any]]
    """Each group's settings, in order, by the id of the live group."""
    extras: dict[str, Any]
    """The rest of the `state_dict`. Its "state" has the keys there that are no parameter's."""


def export_optimizer(optimizer: object, params: Sequence[SteppedParam]) -> ExportedOptimizer:
    """Read an optimizer whose `stepped_params` are `params`."""
    outer = torch_optimizer(optimizer)
    if outer is not None:
        exported = _export_state_dict(outer)
    else:
        # Megatron's `state_dict` leaves out the state that it divides, so that is read in place.
        states = {id(param.stepped): param.state for param in params}
        groups = {id(param.group): param.group for param in params}
        settings_by_group = {key: group_settings(group) for key, group in groups.items()}
        exported = ExportedOptimizer(states, settings_by_group, {})

    # `split_state` puts a group's step among the scalars, where torch's Adam would look for it.
    if params and (outer is None or counts_steps_by_group(params[0].owner)):
        for settings in exported.groups.values():
            settings.pop("step", None)
    return exported


def _export_state_dict(outer: Any) -> ExportedOptimizer:
    inner = _inner_optimizer(outer)
    _copy_settings(outer, inner)
    extras = dict(inner.state_dict())
    state = extras.pop("state", None)
    packed_groups = extras.pop("param_groups", None)

    numbers = _parameter_numbers(inner)
    numbers_by_group = []
    for group in inner.param_groups:
        numbers_by_group.append([numbers[id(parameter)] for parameter in group["params"]])
    has_usual_form = isinstance(state, Mapping) and isinstance(packed_groups, list)
    if not has_usual_form or [group.get("params") for group in packed_groups] != numbers_by_group:
        raise PydistError(
            f"{type(inner).__name__}'s state_dict() does not have torch's numbered \"state\" and "
            '"param_groups", so pydist cannot tell which parameter owns what; if it wraps other '
            "optimizers, list those in its place"
        )

    states = {parameter_id: state.get(number, {}) for parameter_id, number in numbers.items()}
    groups = {}
    for position, group in enumerate(outer.param_groups):
        groups[id(group)] = group_settings(packed_groups[position], position)
    parameter_keys = set(numbers.values())
    other_state = {key: value for key, value in state.items() if key not in parameter_keys}
    if other_state:
        extras["state"] = other_state
    return ExportedOptimizer(states, groups, extras)


# Writing.


class RestoredParam(NamedTuple):
    """The state that one parameter is to have."""

    param: SteppedParam
    moments: Mapping[str, Tensor]
    scalars: Mapping[str, Any]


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


def write_in_place(optimizer: object, restored: RestoredOptimizer) -> None:
    """Give an optimizer its restored state. The moments in that have been filled already."""
    outer = torch_optimizer(optimizer)
    for group, settings in restored.groups:
        if outer is not None and restored.is_complete:
            for key in _newer_counters(outer, group, settings):
                del group[key]
        _update_group(group, settings)
    for param, moments, scalars in restored.params:
        param.set_state(moments, scalars)
    if outer is None:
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


def write_by_load_state_dict(optimizer: object, restored: RestoredOptimizer) -> None:
    """Make the `state_dict` that this rank's optimizer would have given, and load that."""
    outer: Any = torch_optimizer(optimizer)
    inner = _inner_optimizer(outer)
    numbers = _parameter_numbers(inner)

    state = dict(restored.extras.get("state", {}))
    for param, moments, scalars in restored.params:
        if moments or scalars:
            # Parameters that were saved alike share their scalars, and steps count in place.
            own_scalars = copy.deepcopy(scalars)
            state[numbers[id(param.stepped)]] = _nest_state({**moments, **own_scalars})

    settings_by_group = {id(group): settings for group, settings in restored.groups}
    packed_groups = []
    for group, inner_group in zip(outer.param_groups, inner.param_groups, strict=True):
        packed = dict(group)
        if id(group) in settings_by_group:
            settings = settings_by_group[id(group)]
            if restored.is_complete:
                for key in _newer_counters(inner, group, settings):
                    del packed[key]
            packed |= settings
        packed["params"] = [numbers[id(parameter)] for parameter in inner_group["params"]]
        packed_groups.append(packed)

    inner.load_state_dict({**restored.extras, "state": state, "param_groups": packed_groups})
    _copy_settings(inner, outer)
