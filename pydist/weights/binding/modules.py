"""Sees through the wrappers around a module, and makes a copy of it that has no values."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from pydist.core.models.wrappers import HIDDEN, leading_wrappers, own_names, visible
from pydist.weights.binding.binding import Weights

_WRAPPERS = {
    "DataParallel",
    "DeepSpeedEngine",
    "DistributedDataParallel",
    "Float16Module",
    "FullyShardedDataParallel",
    "_BaseDataParallel",
}
"""Classes that hold a model as `module`. They go by name, so that none is imported."""


def is_a(module: object, names: Collection[str]) -> bool:
    return any(kind.__name__ in names for kind in type(module).__mro__)


def _wraps(module: nn.Module) -> bool:
    """Also true of anything that holds a transformers model as `module`, and nothing else."""
    if (inner := module._modules.get("module")) is None:
        return False
    is_bare = len(module._modules) == 1 and not module._parameters and not module._buffers
    return is_a(module, _WRAPPERS) or (is_bare and pretrained_in(inner) is not None)


def unwrapped(module: nn.Module) -> nn.Module:
    names = [name for name in module._modules if name in HIDDEN] or ["module"] * _wraps(module)
    return unwrapped(module.get_submodule(names[0])) if names else module


def pretrained_in(weights: object) -> Any:
    """The transformers model that `weights` is or wraps, if there is one."""
    inner = unwrapped(weights) if isinstance(weights, nn.Module) else None
    return inner if is_a(inner, ["PreTrainedModel"]) else None


def has_adapters(weights: object) -> bool:
    return isinstance(weights, nn.Module) and bool(getattr(unwrapped(weights), "peft_config", None))


def names_without_wrappers(weights: Weights, names: Collection[str]) -> dict[str, str]:
    if not isinstance(weights, nn.Module):
        return own_names(names, leading_wrappers(names))
    modules = weights.named_modules(remove_duplicate=False)
    return own_names(names, {tuple(visible(path)) for path, child in modules if _wraps(child)})


def class_of(module: nn.Module) -> Any:
    """FSDP2 puts a class of its own in front of the module's."""
    return type(module).__bases__[-1] if is_a(module, ["FSDPModule"]) else type(module)


def _on_meta(tensor: Tensor) -> Tensor:
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(meta, False) if isinstance(tensor, nn.Parameter) else meta


def skeleton_of(module: nn.Module, stand_in: Callable[[Tensor], Tensor] = _on_meta) -> Any:
    """The same tree with no wrapper or hook, and by default with whole meta tensors.

    No constructor runs, so it has whatever the user has added, removed or resized.
    """
    made: dict[int, Any] = {}

    def blank(tensor: Tensor | None) -> Any:
        if tensor is not None and id(tensor) not in made:
            made[id(tensor)] = stand_in(tensor)
        return None if tensor is None else made[id(tensor)]

    def visit(real: nn.Module | None) -> nn.Module | None:
        if real is None or id(real := unwrapped(real)) in made:
            return None if real is None else made[id(real)]
        twin: nn.Module = object.__new__(class_of(real))
        made[id(real)] = twin
        for name, value in vars(real).items():
            if isinstance(value, dict | set | list):
                value = type(value)() if name.endswith("_hooks") else copy.copy(value)
            vars(twin)[name] = value
        vars(twin).pop("_is_hf_initialized", None)
        for tensors in (twin._parameters, twin._buffers):
            tensors.update({name: blank(tensor) for name, tensor in tensors.items()})
        twin._modules.update({name: visit(child) for name, child in real._modules.items()})
        return twin

    with torch.inference_mode(False):
        return visit(module)
