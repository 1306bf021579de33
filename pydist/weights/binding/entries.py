"""Lists the live tensors of a user's weights, wherever the trainer keeps them.

As a rule those are the values of `state_dict()`. Three kinds of trainer need more:

- ZeRO-3 leaves placeholders there, and each is replaced by a view of this rank's partition.
- FSDP1 would gather, so its modules are walked without its hooks, and give views of its shards.
- A hook may split a fused parameter into copies. Once a trace has shown how, the hook is passed
  over, and the entry is the parameter itself.

A trainer may also keep other forms of a weight, such as a master or a gathered copy. A write must
reach those too, so every write lies between `require_writable` and `finish_write`.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain, compress
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pydist._warnings import warn
from pydist.core.errors import PydistError
from pydist.core.models.names import WRAPPER_COMPONENTS
from pydist.integrations.deepspeed import zero
from pydist.integrations.torch import fsdp1, wrapped

Weights: TypeAlias = nn.Module | Mapping[str, Any]
"""A module, read afresh on each use, or a mapping from names to tensors, used as given."""

_FSDP1_HOOKS = "torch.distributed.fsdp._state_dict_utils"
_RENAMING_HOOKS = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
"""These two modules' hooks take their wrappers out of the names, which the walk does itself."""


class SplitHooks(NamedTuple):
    """A module's `state_dict` hooks, which a trace has found only to rearrange its parameters."""

    hook_ids: tuple[int, ...]
    fused: tuple[str, ...]
    """The parameters that they take apart, by their names within the module."""


split_hooks: WeakKeyDictionary[nn.Module, SplitHooks] = WeakKeyDictionary()
"""The modules whose hooks may be passed over. `weights/split_parameters.py` fills it."""


def modules_in(root: nn.Module) -> list[nn.Module]:
    """A module and all below it. This runs at every step, so its loops run in C."""
    modules: list[nn.Module] = []
    level = [root]
    while level:
        modules += level
        children = chain.from_iterable(map(dict.values, map(attrgetter("_modules"), level)))
        level = [child for child in children if child is not None]
    return modules


def own_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """A module's `state_dict` hooks by their ids, other than those of torch's wrappers."""
    return {
        hook_id: hook
        for hook_id, hook in module._state_dict_hooks.items()
        if getattr(hook, "__module__", None) not in (_FSDP1_HOOKS, _RENAMING_HOOKS)
    }


def hooked_among(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules that have any `own_hooks`."""
    with_hooks = compress(modules, map(attrgetter("_state_dict_hooks"), modules))
    return [module for module in with_hooks if own_hooks(module)]


def entries_of(weights: Weights, knows: Callable[[str], bool] | None = None) -> Mapping[str, Any]:
    """The live entries of a module or a mapping.

    Args:
        weights: The module or the mapping.
        knows: Says whether the layout has a name. A layout that lacks a fused parameter's name is
            one of the parts that its hooks give.
    """
    if isinstance(weights, nn.Module):
        entries: Mapping[str, Any] = _entries_of_module(weights, knows)
    elif isinstance(weights, Mapping):
        entries = weights
    else:
        raise PydistError(
            "weights must be a module, a list of modules or a mapping of tensors, not "
            f"{type(weights).__name__}"
        )
    return zero.with_partition_views(entries) if zero.is_in_use() else entries


def _entries_of_module(root: nn.Module, knows: Callable[[str], bool] | None) -> dict[str, Any]:
    modules = modules_in(root)
    units = fsdp1.units_among(modules)
    passed_over = _hooks_to_pass_over(root, modules, knows) if split_hooks else set()
    if units and (reason := _why_gathered(modules, units, passed_over)):
        warn(
            f"FSDP1 gathers this model, which is slower: it has {reason}", RuntimeWarning, once=True
        )
    elif units or passed_over:
        entries: dict[str, Any] = {}
        _Walk(units, passed_over).add(root, "", entries)
        return entries
    # Not named_parameters(): after a forward pass, FSDP2's root shows unsharded copies there.
    return root.state_dict(keep_vars=True)


def _hooks_to_pass_over(
    root: nn.Module, modules: Sequence[nn.Module], knows: Callable[[str], bool] | None
) -> set[nn.Module]:
    """The modules whose fused parameters are entries, in place of what their hooks give."""
    splitting = {
        module
        for module in hooked_among(modules)
        if module in split_hooks and split_hooks[module].hook_ids == tuple(own_hooks(module))
    }
    if not splitting or knows is None:
        return splitting
    known = set()
    for path, module in root.named_modules():
        if module in splitting:
            parts = f"{path}.{split_hooks[module].fused[0]}".split(".")
            name = [part for part in parts if part and part not in WRAPPER_COMPONENTS]
            # The layout's name lacks the components of any wrappers, such as DDP's `module`.
            if knows(".".join(name)) or knows(".".join(p for p in name if p != "module")):
                known.add(module)
    return known


def why_gathered(root: nn.Module) -> str | None:
    """What a model under FSDP1 has for which its entries are gathered copies, if anything."""
    modules = modules_in(root)
    units = fsdp1.units_among(modules)
    return (
        _why_gathered(modules, units, _hooks_to_pass_over(root, modules, None)) if units else None
    )


def _why_gathered(
    modules: Sequence[nn.Module], units: Iterable[Any], passed_over: Collection[nn.Module]
) -> str | None:
    """What a model under FSDP1 has that only FSDP1's own `state_dict` can deal with."""
    if any(module not in passed_over for module in hooked_among(modules)):
        return "state_dict hooks that need whole parameters"
    return fsdp1.why_unreadable(units)


class _Walk:
    """Does what `Module.state_dict` does, without some hooks and with views of FSDP1's shards."""

    def __init__(self, units: Sequence[Any], passed_over: Collection[nn.Module]) -> None:
        self._uncast = fsdp1.uncast_buffers(units)
        self._views = fsdp1.views_by_module(units)
        self._passed_over = passed_over

    def add(self, module: nn.Module, prefix: str, entries: dict[str, Any]) -> None:
        """Add the entries of a module and of all below it."""
        for hook in module._state_dict_pre_hooks.values():
            if getattr(hook, "__module__", None) != _FSDP1_HOOKS:
                hook(module, prefix, True)

        # The views go in first to keep the parameters' order, and again to replace placeholders.
        views = {prefix + name: view for name, view in self._views.get(module, {}).items()}
        entries |= views
        module._save_to_state_dict(entries, prefix, True)
        entries |= views
        flat = module._parameters.get(fsdp1.FLAT_PARAMETER)
        if flat is not None and fsdp1.is_viewed(flat, self._views):
            del entries[prefix + fsdp1.FLAT_PARAMETER]
        for name, buffer in module._buffers.items():
            if id(buffer) in self._uncast and prefix + name in entries:
                entries[prefix + name] = self._uncast[id(buffer)]

        for name, child in module._modules.items():
            if child is not None:
                self.add(
                    child, prefix if name in WRAPPER_COMPONENTS else f"{prefix}{name}.", entries
                )
        if module._state_dict_hooks and module not in self._passed_over:
            run_hooks(own_hooks(module).values(), module, entries, prefix)


def run_hooks(
    hooks: Iterable[Callable[..., Any]], module: nn.Module, entries: dict[str, Any], prefix: str
) -> None:
    """Have `state_dict` hooks change a module's entries in place."""
    for hook in hooks:
        result = hook(module, entries, prefix, {"version": module._version})
        if result is not None and result is not entries:
            entries.clear()
            entries |= result


def require_writable(entries: Mapping[str, Any]) -> None:
    """Refuse weights whose trainer would undo a write to them."""
    if zero.is_in_use():
        zero.require_writable(entries.values())


def finish_write(entries: Mapping[str, Any], written: Sequence[Tensor]) -> None:
    """Make a trainer go on from what has been written to some of its entries."""
    if zero.is_in_use():
        zero.finish_write(entries.values(), written)
    if fsdp1.is_in_use():
        fsdp1.finish_write(entries.values())
    if wrapped.is_in_use():
        sharded = (value for value in entries.values() if isinstance(value, DTensor))
        wrapped.forget_scales(value._local_tensor for value in sharded)
