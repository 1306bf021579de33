"""Where an optimizer keeps each parameter's state: torch's own, its wrappers, and Megatron's.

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

from pydist.checkpoint.formats.training_state import MASTERS
from pydist.core.errors import PydistError
from pydist.weights.binding.expected import local_tensor
from pydist.weights.binding.modules import is_a

POSITION = "pydist.position"
"""Among a saved group's settings, its index in the `state_dict` of a torch optimizer."""
_NOT_SAVED = {"params", "param_names", "is_expert_parallel"}
_NOT_SAVED |= {"foreach", "fused", "capturable", "differentiable"}
"""Keys of a group that say how and where it runs, and not what it computes."""
_SCHEDULERS_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
_INSIDE = "::"
"""Joins the keys that lead to a moment in a nested state."""
_HOOKS = (
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)


def is_optimizer(value: object) -> bool:
    return isinstance(value, Optimizer) or is_a(value, ["MegatronOptimizer"])


def hyperparameters(group: Mapping[str, Any], position: int | None = None) -> dict[str, Any]:
    """The settings and counters of a group, which is at `position` in a torch `state_dict`."""
    settings = {key: group[key] for key in sorted(group.keys() - _NOT_SAVED)}
    return settings if position is None else settings | {POSITION: position}


def counts_in_group(optimizer: object) -> bool:
    """Transformer Engine's and apex's Adam have one step for a group, and torch's one for each."""
    modules = (kind.__module__ for kind in type(optimizer).__mro__ if kind.__name__ == "FusedAdam")
    return any(module.startswith(("apex.", "transformer_engine.")) for module in modules)


def is_torchs(optimizer: object) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _holds_tensors(value: object) -> bool:
    """Single numbers do not count."""
    if isinstance(value, Mapping):
        return any(map(_holds_tensors, value.values()))
    if isinstance(value, list | tuple | deque):
        return any(map(_holds_tensors, value))
    return bool(getattr(value, "ndim", 0))


def _flattened(state: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in state.items():
        if isinstance(value, dict) and _holds_tensors(value):
            for inner_key, item in _flattened(value).items():
                flat[f"{key}{_INSIDE}{inner_key}"] = item
        else:
            flat[key] = value
    return flat


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for path, value in flat.items():
        *outer_keys, key = path.split(_INSIDE)
        level = state
        for outer_key in outer_keys:
            level = level.setdefault(outer_key, {})
        level[key] = value
    return state


class Slot(NamedTuple):
    """This rank's part of a parameter's state."""

    parameter: Tensor
    """The module's."""
    stepped: Tensor
    """What the optimizer steps: the parameter, a flat range of it, or a float32 copy of either."""
    first: int | None
    """Where that begins in the flat parameter, if replicas divide the state among them."""
    group: dict[str, Any]
    owner: Any
    """The torch optimizer that steps it."""
    is_own: bool = True
    """False if another replica has all of its state. It still tells what its group was."""

    @property
    def has_master(self) -> bool:
        return self.stepped.dtype != self.parameter.dtype

    @property
    def state(self) -> Mapping[str, Any]:
        state: Mapping[str, Any] = self.owner.state.get(self.stepped, {})
        return state

    def split(
        self, state: Mapping[str, Any], label: str
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The moments in its `state`, which are cut like the parameter, and the scalars."""
        moments = {MASTERS: self.stepped} if self.has_master else {}
        scalars: dict[str, Any] = {}
        if counts_in_group(self.owner) and "step" in self.group:
            scalars["step"] = torch.tensor(float(self.group["step"]), device="cpu")
        for key, value in _flattened(state).items():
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

    def room_for(self, key: str, saved: torch.dtype, *, in_place: bool) -> Tensor:
        """The tensor into which a saved moment is read.

        For a write in place, that is the moment itself, or a new one with the dtype that a step
        would give it. `load_state_dict` gets a new one, as it was saved.
        """
        dtype = saved
        if in_place:
            old = self.state.get(key)
            if isinstance(old, Tensor) and old.shape == self.stepped.shape:
                return old
            if is_torchs(self.owner) and saved.is_floating_point:
                dtype = self.stepped.dtype
        return torch.empty_like(self.stepped, dtype=dtype, requires_grad=False)

    def set(self, moments: Mapping[str, Tensor], scalars: Mapping[str, Any]) -> None:
        """Tensors go to the devices that torch's own `load_state_dict` gives them."""
        state: dict[str, Any] = dict(moments)
        counts_on_host = not (self.group.get("fused") or self.group.get("capturable"))
        for key, value in scalars.items():
            device = "cpu" if key == "step" and counts_on_host else self.stepped.device
            state[key] = (
                value.to(device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
            )
        self.owner.state.pop(self.stepped, None)
        if state:
            self.owner.state[self.stepped] = _nested(state)


def _parts(optimizer: Any) -> list[Any]:
    if is_a(optimizer, ["AcceleratedOptimizer"]):
        return _parts(optimizer.optimizer)
    if is_a(optimizer, ["ChainedOptimizer"]):
        return [part for each in optimizer.chained_optimizers for part in _parts(each)]
    return [] if getattr(optimizer, "is_stub_optimizer", False) else [optimizer]


def _megatron_slots(optimizer: Any) -> Iterator[Slot]:
    inner, groups = optimizer.optimizer, optimizer.optimizer.param_groups
    for option in ("use_precision_aware_optimizer", "optimizer_cpu_offload"):
        if getattr(optimizer.config, option, False):
            raise PydistError(f"pydist cannot read the state of Megatron's optimizer with {option}")
    if is_a(optimizer, ["DistributedOptimizer"]):
        # In each group, float32 parameters come before the others.
        pairs = zip(optimizer.model_fp32_groups, optimizer.model_float16_groups, strict=True)
        for group, (wide, narrow) in zip(groups, pairs, strict=True):
            for parameter, stepped in zip([*wide, *narrow], group["params"], strict=True):
                first = optimizer._get_model_param_range_map(parameter)["param"].start
                yield Slot(parameter, stepped, first, group, inner)
    elif is_a(optimizer, ["Float16OptimizerWithFloat16Params", "FP32Optimizer"]):
        owners = {
            id(x.main_param): x for its in getattr(optimizer, "float16_groups", ()) for x in its
        }
        for group in groups:
            yield from (Slot(owners.get(id(x), x), x, None, group, inner) for x in group["params"])
    else:
        raise PydistError(f"pydist does not know Megatron's {type(optimizer).__name__}")


def torch_optimizer(optimizer: object) -> Any | None:
    """The torch optimizer that an entry is, or that accelerate has wrapped. None for Megatron's."""
    parts = _parts(optimizer)
    return parts[0] if parts and isinstance(parts[0], Optimizer) else None


def _is_customised(optimizer: Any, base: type) -> bool:
    """Whether its `state_dict` or `load_state_dict` does anything that `base`'s does not."""
    for name in ("state_dict", "load_state_dict"):
        if name in vars(optimizer) or getattr(type(optimizer), name) is not getattr(base, name):
            return True
    return any(getattr(optimizer, hooks) for hooks in _HOOKS)


def _stepper(optimizer: Any) -> Any:
    """What steps this rank's parameters: the optimizer itself, or the one inside ZeRO's."""
    bases = [x for x in type(optimizer).__mro__ if x.__name__ == "ZeroRedundancyOptimizer"]
    if not bases:
        return optimizer
    if _is_customised(optimizer, bases[-1]):
        raise PydistError(
            f"{type(optimizer).__name__} has hooks or overrides of state_dict or load_state_dict, "
            "which need all ranks' state on one; put them on its inner optimizer, `optim`"
        )
    return optimizer.optim


def needs_load_state_dict(optimizer: object) -> bool:
    """Whether to write it in place would skip a hook or an override."""
    outer = torch_optimizer(optimizer)
    return outer is not None and _is_customised(_stepper(outer), Optimizer)


def _torch_slots(optimizer: Any) -> Iterator[Slot]:
    inner = _stepper(optimizer)
    first = None if inner is optimizer else 0
    own = {id(parameter) for group in inner.param_groups for parameter in group["params"]}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            yield Slot(parameter, parameter, first, group, inner, id(parameter) in own)


def slots_of(optimizer: object) -> list[Slot]:
    slots: list[Slot] = []
    for part in _parts(optimizer):
        slots += _torch_slots(part) if isinstance(part, Optimizer) else _megatron_slots(part)
    return slots


def _copy_settings(source: Any, destination: Any) -> None:
    """ZeRO's optimizer and the one inside it each have groups, which every step makes alike."""
    if source is not destination:
        for group, other in zip(source.param_groups, destination.param_groups, strict=True):
            other.update({key: group[key] for key in group.keys() - {"params", "param_names"}})


def _numbers(optimizer: Any) -> dict[int, int]:
    """The number that torch's `state_dict` gives each parameter, by the parameter's id."""
    numbers: dict[int, int] = {}
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for number, parameter in enumerate(parameters):
        numbers.setdefault(id(parameter), number)
    return numbers


class Exported(NamedTuple):
    """An optimizer's state on this rank, as its `state_dict` gives it."""

    states: dict[int, Mapping[str, Any]]
    """By the id of a slot's `stepped`."""
    groups: dict[int, dict[str, Any]]
    """The settings of each group, in order, by the id of a slot's `group`."""
    extras: dict[str, Any]
    """The rest of the `state_dict`. Its "state" has the keys there that are no parameter's."""


def export(optimizer: object, slots: Sequence[Slot]) -> Exported:
    """Megatron's `state_dict` leaves out the state that it divides, so that is read in place."""
    outer = torch_optimizer(optimizer)
    if outer is not None:
        exported = _export_torchs(outer)
    else:
        states = {id(slot.stepped): slot.state for slot in slots}
        groups = {id(slot.group): slot.group for slot in slots}
        exported = Exported(states, {key: hyperparameters(x) for key, x in groups.items()}, {})
    # `Slot.split` has such a step among the scalars, where torch's Adam would look for it.
    if slots and (outer is None or counts_in_group(slots[0].owner)):
        for settings in exported.groups.values():
            settings.pop("step", None)
    return exported


def _export_torchs(outer: Any) -> Exported:
    inner = _stepper(outer)
    _copy_settings(outer, inner)
    extras = dict(inner.state_dict())
    state, packed_groups = extras.pop("state", None), extras.pop("param_groups", None)

    numbers = _numbers(inner)
    numbered = [[numbers[id(x)] for x in group["params"]] for group in inner.param_groups]
    has_usual_form = isinstance(state, Mapping) and isinstance(packed_groups, list)
    if not has_usual_form or [group.get("params") for group in packed_groups] != numbered:
        raise PydistError(
            f"{type(inner).__name__}'s state_dict() does not have torch's numbered \"state\" and "
            '"param_groups", so pydist cannot tell which parameter owns what; if it wraps other '
            "optimizers, list those in its place"
        )

    states = {key: state.get(number, {}) for key, number in numbers.items()}
    groups = {}
    for position, group in enumerate(outer.param_groups):
        groups[id(group)] = hyperparameters(packed_groups[position], position)
    owned = set(numbers.values())
    unowned = {key: value for key, value in state.items() if key not in owned}
    if unowned:
        extras["state"] = unowned
    return Exported(states, groups, extras)


class Restored(NamedTuple):
    """What an optimizer is to have on this rank."""

    slots: list[tuple[Slot, Mapping[str, Tensor], Mapping[str, Any]]]
    """Each with its moments and its scalars."""
    groups: Sequence[tuple[dict[str, Any], Mapping[str, Any]]]
    """Live groups, each with the settings that it takes."""
    extras: Mapping[str, Any]
    """As in `Exported`."""
    is_whole: bool
    """Whether those settings are all that the groups had, so that any other counter is newer."""


def _newer_counters(optimizer: Any, group: Mapping[str, Any], saved: Mapping[str, Any]) -> set[str]:
    """Keys that steps have added to a group since the save. A new scheduler's are not such."""
    others = group.keys() - saved.keys() - _NOT_SAVED - _SCHEDULERS_KEYS
    others -= optimizer.defaults.keys()
    return {key for key in others if isinstance(group[key], int | float | Tensor)}


def _set_group(group: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """A tensor stays the one that it is, since a compiled step may hold it."""
    for key, value in settings.items():
        old = group.get(key)
        if isinstance(old, Tensor) and isinstance(value, Tensor) and old.shape == value.shape:
            old.copy_(value)
        elif isinstance(old, Tensor) and isinstance(value, int | float):
            old.fill_(value)
        elif isinstance(old, float) and isinstance(value, Tensor) and key in ("lr", "initial_lr"):
            # Only some kernels take a rate that is a tensor.
            group[key] = value.item()
        else:
            group[key] = copy.deepcopy(value)


def write_in_place(optimizer: object, restored: Restored) -> None:
    """Its moments have been filled already."""
    outer = torch_optimizer(optimizer)
    for group, settings in restored.groups:
        if outer is not None and restored.is_whole:
            for key in _newer_counters(outer, group, settings):
                del group[key]
        _set_group(group, settings)
    for slot, moments, scalars in restored.slots:
        slot.set(moments, scalars)
    if outer is None:
        return
    inner = _stepper(outer)
    _copy_settings(outer, inner)
    if restored.is_whole:
        for key in [key for key in inner.state if not isinstance(key, Tensor)]:
            del inner.state[key]
    inner.state.update(restored.extras.get("state", {}))
    # `load_state_dict` ends with this, and optimizers bring old states up to date in it.
    inner.__setstate__({"state": inner.state, "param_groups": inner.param_groups})
    _copy_settings(inner, outer)


def write_by_load_state_dict(optimizer: object, restored: Restored) -> None:
    """Make the `state_dict` that this rank's optimizer would have given, and load that."""
    outer: Any = torch_optimizer(optimizer)
    inner = _stepper(outer)
    numbers = _numbers(inner)

    state = dict(restored.extras.get("state", {}))
    for slot, moments, scalars in restored.slots:
        if moments or scalars:
            # Parameters that were saved alike share one record, and steps count in place.
            state[numbers[id(slot.stepped)]] = _nested({**moments, **copy.deepcopy(scalars)})

    settings_by_group = {id(group): settings for group, settings in restored.groups}
    packed_groups = []
    for group, inner_group in zip(outer.param_groups, inner.param_groups, strict=True):
        packed = dict(group)
        if id(group) in settings_by_group:
            settings = settings_by_group[id(group)]
            for key in _newer_counters(inner, group, settings) if restored.is_whole else ():
                del packed[key]
            packed |= settings
        packed["params"] = [numbers[id(parameter)] for parameter in inner_group["params"]]
        packed_groups.append(packed)

    inner.load_state_dict({**restored.extras, "state": state, "param_groups": packed_groups})
    _copy_settings(inner, outer)


def algorithm_of(slot: Slot) -> str:
    """Optimizers with the same one can take each other's state."""
    name = type(slot.owner).__name__.removeprefix("Fused")
    return "Adam" if name == "AdamW" else name


def scalers_of(optimizer: object) -> list[Any]:
    """Megatron keeps its gradient scalers inside."""
    return [part.grad_scaler for part in _parts(optimizer) if getattr(part, "grad_scaler", None)]


def gather_parameters(entries: Iterable[object]) -> None:
    """Megatron may leave that for the next forward pass, and its weights are stale until then."""
    parts = (part for optimizer in filter(is_optimizer, entries) for part in _parts(optimizer))
    for chunk in dict.fromkeys(x for part in parts for x in getattr(part, "model_chunks", ())):
        if chunk.ddp_config.overlap_param_gather:
            chunk.start_param_sync(force_sync=True)
