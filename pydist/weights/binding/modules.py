"""Reads the structure of a user's model: its wrappers, its buffers, and a copy without values."""

import copy
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from pydist.core.models.names import (
    STAGE_COMPONENTS,
    WRAPPER_COMPONENTS,
    leading_wrappers,
    own_names,
    path_components,
)
from pydist.core.models.names import unwrapped as plain_name
from pydist.integrations.deepspeed import zero
from pydist.integrations.torch import fsdp1
from pydist.integrations.torch.dtensor import whole_shape
from pydist.weights.binding.entries import Weights, modules_in

_WRAPPERS = {
    "DataParallel",
    "DeepSpeedEngine",
    "DistributedDataParallel",
    "Float16Module",
    "FullyShardedDataParallel",
    "_BaseDataParallel",
}
"""Classes that hold a model as `module`. They go by name, so that none is imported."""
_AVERAGES = ("AveragedModel",)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
"""The buffers of torch's normalisation layers."""


def is_a(module: object, names: Collection[str]) -> bool:
    """Like `isinstance`, but by the names of the classes, whose libraries need not be imported."""
    return any(kind.__name__ in names for kind in type(module).__mro__)


def class_of(module: nn.Module) -> Any:
    """The class that a module was made with. FSDP2 puts a class of its own in front of that."""
    return type(module).__bases__[-1] if is_a(module, ["FSDPModule"]) else type(module)


def _is_wrapper(module: nn.Module) -> bool:
    """Whether a module only wraps its child called `module`.

    That is so for the known wrappers, and for anything that holds a transformers model under that
    name and nothing else. torch's `AveragedModel` also has its count.
    """
    inner = module._modules.get("module")
    if inner is None:
        return False
    if is_a(module, _WRAPPERS):
        return True
    if is_a(module, _AVERAGES):
        return pretrained_in(inner) is not None or has_adapters(inner)
    has_nothing_else = len(module._modules) == 1 and not module._parameters and not module._buffers
    return has_nothing_else and pretrained_in(inner) is not None


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside any wrappers, such as DistributedDataParallel or torch.compile's."""
    for name in module._modules:
        if name in WRAPPER_COMPONENTS:
            return unwrapped(module.get_submodule(name))
    if _is_wrapper(module):
        return unwrapped(module.get_submodule("module"))
    return module


def pretrained_in(weights: object) -> Any:
    """The transformers model that `weights` is or wraps, or None.

    For several pipeline stages it is a copy that has the live tensors of them all.
    """
    if not isinstance(weights, nn.Module) or not is_a(unwrapped(weights), ["PreTrainedModel"]):
        return None
    if len(stages_of(weights)) > 1:
        return skeleton_of(weights, lambda tensor: tensor)
    return unwrapped(weights)


def has_adapters(weights: object) -> bool:
    """Whether `weights` is or wraps a model to which peft has added adapters."""
    return isinstance(weights, nn.Module) and bool(getattr(unwrapped(weights), "peft_config", None))


def names_without_wrappers(weights: Weights, names: Collection[str]) -> dict[str, str]:
    """Map some of the names in `weights` to what they would be if the model had no wrappers."""
    if not isinstance(weights, nn.Module):
        return own_names(names, leading_wrappers(names))
    return own_names(names, wrapper_paths(weights))


def wrapper_paths(root: nn.Module) -> set[tuple[str, ...]]:
    """The `path_components` of each wrapper that holds a model as `module`."""
    modules = root.named_modules(remove_duplicate=False)
    return {tuple(path_components(path)) for path, module in modules if _is_wrapper(module)}


def wrappers_own_buffers(weights: object) -> set[str]:
    """The buffers of the wrappers around a whole model, such as `AveragedModel`'s count.

    They are no tensors of the model, so they have no place in its layout or its checkpoint.
    """
    names: set[str] = set()
    prefix = ""
    while isinstance(weights, nn.Module) and _is_wrapper(weights):
        names.update(prefix + name for name in weights._buffers)
        weights = weights.get_submodule("module")
        prefix += "module."
    return names


def stages_of(module: nn.Module) -> list[nn.Module]:
    """The stages that `as_module` has made one module of, or else the module alone."""
    return list(module.children()) if STAGE_COMPONENTS[0] in module._modules else [module]


def buffer_names(weights: Weights | None, entries: Mapping[str, Any]) -> set[str]:
    """The names in `entries`, which are some of those of `weights`, that are known to be buffers.

    Unlike a parameter, a buffer may be infinite, and may differ between replicas.
    """
    if isinstance(weights, nn.Module):
        buffers = {plain_name(name) for name, _ in weights.named_buffers(remove_duplicate=False)}
    else:
        mapping = weights or {}
        has_parameters = any(isinstance(value, nn.Parameter) for value in mapping.values())
        buffers = {
            plain_name(str(name))
            for name, value in mapping.items()
            if _is_buffer(str(name), value, has_parameters)
        }
    return {name for name in entries if plain_name(str(name)) in buffers}


def _is_buffer(name: str, value: object, has_parameters: bool) -> bool:
    """Whether an entry of a mapping is a buffer.

    In a mapping that has parameters, everything else is one. But `state_dict()` detaches its
    parameters, and then only dtypes and names can tell.
    """
    if isinstance(value, nn.Parameter):
        return False
    is_counter = isinstance(value, Tensor) and value.dtype in (torch.int64, torch.bool)
    return has_parameters or is_counter or name.endswith(_STATISTICS)


def _on_meta(tensor: Tensor) -> Tensor:
    meta = torch.empty(whole_shape(tensor), dtype=tensor.dtype, device="meta")
    return nn.Parameter(meta, requires_grad=False) if isinstance(tensor, nn.Parameter) else meta


def skeleton_of(module: nn.Module, stand_in: Callable[[Tensor], Tensor] = _on_meta) -> Any:
    """A copy of a module's tree that has no wrappers or hooks, and that may be changed freely.

    No constructor runs, so the copy has whatever the user has added, removed or resized. Modules
    and tensors that are shared stay shared.

    Args:
        module: The model.
        stand_in: Gives the copy's tensor for each of the model's, or for the shard view that
            stands for it. By default that is a whole tensor on the meta device.
    """
    copies_by_id: dict[int, Any] = {}
    units = fsdp1.units_among(modules_in(module))
    views = {} if fsdp1.why_unreadable(units) else fsdp1.views_by_module(units)
    uncast = fsdp1.uncast_buffers(units)

    def copy_tensor(tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        if id(tensor) not in copies_by_id:
            live = uncast.get(id(tensor), tensor)
            copies_by_id[id(tensor)] = stand_in(zero.partition_view(live))
        return copies_by_id[id(tensor)]

    def copy_module(original: nn.Module | None) -> Any:
        if original is None:
            return None
        original = unwrapped(original)
        if id(original) in copies_by_id:
            return copies_by_id[id(original)]
        skeleton = _shallow_copy(original)
        copies_by_id[id(original)] = skeleton
        if views:
            _put_views(skeleton, views.get(original, {}))
        for tensors in (skeleton._parameters, skeleton._buffers):
            tensors.update({name: copy_tensor(tensor) for name, tensor in tensors.items()})
        for name, child in original._modules.items():
            skeleton._modules[name] = copy_module(child)
        return skeleton

    with torch.inference_mode(False):
        return reduce(_with_layers_of, map(copy_module, stages_of(module)))


def _with_layers_of(skeleton: Any, other: Any) -> Any:
    """The copy of one pipeline stage, once it has been given all that only `other` has."""
    if other is None or skeleton is other:
        return skeleton
    if skeleton is None or not skeleton.state_dict():
        return other  # A stage leaves None or an `Identity` in place of another stage's layer.
    for kind in ("_parameters", "_buffers"):
        tensors = getattr(skeleton, kind)
        tensors |= {
            name: x for name, x in getattr(other, kind).items() if tensors.get(name) is None
        }
    for name, child in other._modules.items():
        vars(skeleton).pop(name, None)
        skeleton._modules[name] = _with_layers_of(skeleton._modules.get(name), child)
    return skeleton


def _put_views(skeleton: nn.Module, views: Mapping[str, nn.Parameter]) -> None:
    """Give the copy of a module under FSDP1 these views as parameters, and no flat parameter."""
    skeleton._parameters.pop(fsdp1.FLAT_PARAMETER, None)
    for name, view in views.items():
        # FSDP1 leaves a plain attribute of this name, which would hide the parameter.
        vars(skeleton).pop(name, None)
        skeleton._parameters[name] = view


def _shallow_copy(original: nn.Module) -> nn.Module:
    """A module with the same attributes, but with containers of its own and no hooks."""
    module: nn.Module = object.__new__(class_of(original))
    attributes = vars(module)
    for name, value in vars(original).items():
        if name == "_parameters":
            # ZeRO-3's class of dict gathers a parameter that is looked up in it.
            value = dict(value.items())
        elif isinstance(value, dict | set | list):
            value = type(value)() if name.endswith("_hooks") else copy.copy(value)
        attributes[name] = value
    # transformers would not initialise a module that has this mark.
    attributes.pop("_is_hf_initialized", None)
    return module
