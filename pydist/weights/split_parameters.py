"""Learns how `state_dict` hooks take fused parameters apart, so that no copy of a part is needed.

A model may compute with one fused QKV weight, and show three in its state dict. Those are copies,
which a sharded parameter must gather for, and to which a load would write in vain. So the hooks are
traced once, on tensors that have no values. If they only move elements, the fused parameter is
read and written in place, as a live tensor that is made of the stored parts.

Any other hook is run as it is, each time that the weights are read.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pydist.core.models.converted import StoredPart
from pydist.core.models.names import own_names
from pydist.integrations.torch import fsdp1
from pydist.weights.binding.entries import (
    SplitHooks,
    hooked_among,
    modules_in,
    own_hooks,
    run_hooks,
    split_hooks,
)
from pydist.weights.binding.modules import skeleton_of, unwrapped, wrapper_paths
from pydist.weights.tracing.tracer import Tracer

PartsByName: TypeAlias = Mapping[str, tuple[StoredPart, ...]]
"""The stored parts of each fused parameter, by the parameter's name."""


class _TracedHooks(NamedTuple):
    hook_ids: tuple[int, ...]
    prefix: str
    parts: PartsByName


_traced: WeakKeyDictionary[nn.Module, _TracedHooks] = WeakKeyDictionary()


def split_parameters(weights: object) -> PartsByName:
    """The parameters that hooks only take apart. From now on they are among the entries."""
    modules = modules_in(weights) if isinstance(weights, nn.Module) else []
    hooked = set(hooked_among(modules))
    if not hooked:
        return {}
    # From now on, a module below one of FSDP1's units leads to its parameters.
    fsdp1.units_among(modules)

    wrappers = wrapper_paths(modules[0])
    parts: dict[str, tuple[StoredPart, ...]] = {}
    for path, module in modules[0].named_modules():
        if module not in hooked or unwrapped(module) is not module:
            continue
        # This is the start of the names of its entries, once those have lost their wrappers.
        (marked,) = own_names([f"{path}.*" if path else "*"], wrappers).values()
        key = tuple(own_hooks(module)), marked.removesuffix("*")
        if module not in _traced or _traced[module][:2] != key:
            _traced[module] = _TracedHooks(*key, _trace_hooks(module, key[1]))

        hook_ids, prefix, own_parts = _traced[module]
        if own_parts:
            fused = tuple(name.removeprefix(prefix) for name in own_parts)
            split_hooks[module] = SplitHooks(hook_ids, fused)
        parts |= own_parts
    return parts


def _trace_hooks(module: nn.Module, prefix: str) -> PartsByName:
    """What a module's hooks make of its entries. Empty unless they only move all the elements."""
    tracer = Tracer()
    given: dict[str, Any] = skeleton_of(module).state_dict(prefix=prefix)
    for name, value in given.items():
        if isinstance(value, Tensor) and value.numel():
            given[name] = tracer.source(name, value.shape, value.dtype)
    results = dict(given)
    try:
        with torch.no_grad(), tracer:
            run_hooks(own_hooks(module).values(), module, results, prefix)
    except Exception:  # A hook may need values, or anything else.
        return {}

    changed = {name for name in given.keys() | results if given.get(name) is not results.get(name)}
    parts: dict[str, list[StoredPart]] = defaultdict(list)
    for name, result in results.items():
        if name not in changed:
            continue
        if not isinstance(result, Tensor) or not result.is_meta:
            return {}
        for origin, strided in tracer.read(result):
            source = origin.names[0] if origin.names else None
            is_moved = not origin.fault and not origin.casts and strided.reads_once
            if source not in changed or not is_moved:
                return {}
            parts[source].append(StoredPart(name, tuple(result.shape), strided.reversed))

    for name in changed & given.keys():
        moved_numel = sum(part.run.numel for part in parts[name])
        if not isinstance(given[name], Tensor) or moved_numel != given[name].numel():
            return {}
    return {name: tuple(own_parts) for name, own_parts in parts.items()}
