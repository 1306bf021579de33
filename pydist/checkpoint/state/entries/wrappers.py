"""Looks through whatever holds optimizers, down to the *parts* that have the state.

A part is a torch optimizer, or one of Megatron's or ZeRO's. A *container* only holds parts, as a
list does. A *wrapper* may have state of its own as well, such as Lookahead's slow weights. That is
its `state_dict`, with a mark in place of all that it has taken from its parts. A load restores the
parts first, and then fills the marks from what the wrapper gives at that point.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from pydist.checkpoint.state.entries.deepspeed_optimizers import is_zero_optimizer
from pydist.shell.packing import check_depth, tensors_by_path
from pydist.weights.binding.modules import is_a

_FROM_PART = "pydist.from_part"
_MOST_DEPTH = 4
"""How deep wrappers are looked for within one another. An optimizer may also hold its holder."""


def has_optimizer_class(value: object) -> bool:
    """Whether a value is an optimizer by its class, and not only by what it holds."""
    is_framework = is_a(value, ["MegatronOptimizer"]) or is_zero_optimizer(value)
    return is_framework or isinstance(value, Optimizer)


def is_optimizer(value: object, depth: int = 0) -> bool:
    """Whether a value is an optimizer, a list or a dict of them, or a wrapper around some."""
    if has_optimizer_class(value):
        return True
    if depth > _MOST_DEPTH:
        return False
    if type(value) in (list, tuple, dict):
        items = _items_of(value)
        return bool(items) and all(is_optimizer(item, depth + 1) for item in items)
    if not all(callable(getattr(type(value), name, None)) for name in ("step", "zero_grad")):
        return False
    # A whole trainer may have those methods too.
    attributes = getattr(value, "__dict__", {}).values()
    is_trainer = any(isinstance(each, nn.Module) for each in (value, *attributes))
    return (hasattr(value, "param_groups") or not is_trainer) and bool(_held_by(value, depth))


def _items_of(value: Any) -> list[Any]:
    return list(value.values() if isinstance(value, dict) else value)


def _held_by(value: object, depth: int = 0) -> list[Any]:
    attributes = getattr(value, "__dict__", {}).values()
    return [each for each in attributes if each is not value and is_optimizer(each, depth + 1)]


def has_usual_form(state_dict: object, optimizer: Any) -> bool:
    """Whether a `state_dict` numbers an optimizer's parameters as torch's own does."""
    if not isinstance(state_dict, Mapping) or not isinstance(state_dict.get("state"), Mapping):
        return False
    groups = state_dict.get("param_groups")
    if not isinstance(groups, list) or not all(isinstance(group, Mapping) for group in groups):
        return False
    numbers = parameter_numbers(optimizer)
    numbers_by_group = []
    for group in optimizer.param_groups:
        numbers_by_group.append([numbers[id(parameter)] for parameter in group["params"]])
    return [group.get("params") for group in groups] == numbers_by_group


def parameter_numbers(optimizer: Any) -> dict[int, int]:
    """The number that torch's `state_dict` gives each parameter, by the parameter's id."""
    numbers: dict[int, int] = {}
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for number, parameter in enumerate(parameters):
        numbers.setdefault(id(parameter), number)
    return numbers


class Unwrapped(NamedTuple):
    """What an optimizer entry consists of on this rank."""

    parts: list[Any]
    wrappers: list[Any]
    """The outermost ones. Their state has that of any others."""


def unwrap(entry: object) -> Unwrapped:
    """Find the parts and the wrappers of an optimizer entry."""
    found = Unwrapped([], [])
    seen_ids = set()

    def visit(value: Any, is_in_wrapper: bool) -> None:
        if id(value) in seen_ids:
            return
        seen_ids.add(id(value))
        held = _contents_of_container(value)
        if held is None and _is_part(value):
            found.parts.append(value)
            return
        if held is None:
            held = _held_by(value)
            if not is_in_wrapper and hasattr(value, "load_state_dict"):
                found.wrappers.append(value)
                is_in_wrapper = True
        for inner in held:
            visit(inner, is_in_wrapper)

    visit(entry, False)
    return found


def _contents_of_container(value: Any) -> list[Any] | None:
    """What a container holds. None for anything that may have state of its own."""
    if type(value) in (list, tuple, dict):
        return _items_of(value)
    if is_a(value, ["AcceleratedOptimizer", "LightningOptimizer"]):
        return [value.optimizer]
    if is_a(value, ["ChainedOptimizer"]):
        return list(value.chained_optimizers)
    if getattr(value, "is_stub_optimizer", False):
        return []  # Megatron makes a stub on a rank that has nothing to step.
    # torchtitan's `state_dict` would take a step, so that a new optimizer has some state to show.
    state_dict = getattr(type(value), "state_dict", None)
    if getattr(state_dict, "__qualname__", None) == "OptimizersContainer.state_dict":
        return _held_by(value) or None
    return None


def _is_part(value: Any) -> bool:
    if not isinstance(value, Optimizer) or is_a(value, ["ZeroRedundancyOptimizer"]):
        return has_optimizer_class(value)
    held = _held_by(value)
    if not held:
        return True
    # An optimizer that stands in for another, and gives that one's state as its own, is a part.
    groups = getattr(value, "param_groups", None)
    if len(held) > 1 or getattr(held[0], "param_groups", ()) is not groups:
        return False
    if type(value).state_dict is Optimizer.state_dict:
        return held[0].state is value.state
    return has_usual_form(value.state_dict(), value)


def torch_optimizer(entry: object) -> Any | None:
    """The torch optimizer that an entry is or holds. None if it has other parts, or several."""
    parts = unwrap(entry).parts if is_optimizer(entry) else []
    return parts[0] if len(parts) == 1 and isinstance(parts[0], Optimizer) else None


# A wrapper's own state.


def own_state(wrapper: Any, owners: Sequence[Any], stepped: Iterable[Tensor]) -> Any:
    """A wrapper's `state_dict`, with marks for its parts' state. None if there is nothing else.

    Args:
        wrapper: The wrapper.
        owners: The torch optimizers within it.
        stepped: The tensors that those step.
    """
    given: list[Any] = []

    def record(_: Optimizer, state_dict: dict[str, Any]) -> None:
        given.extend(state_dict.values())

    with ExitStack() as hooks:
        for owner in owners:
            hooks.enter_context(owner.register_state_dict_post_hook(record))
        state = wrapper.state_dict()

    given += stepped
    for owner in owners:
        given += tensors_by_path(list(owner.state.values()), "an optimizer's state").values()
    taken_ids = {id(value) for value in given if isinstance(value, Tensor | dict | list)}
    has_own = False

    def marked(value: Any, depth: int) -> Any:
        nonlocal has_own
        check_depth(depth, "an optimizer's state")
        if id(value) in taken_ids:
            return _FROM_PART
        changed = _map_children(value, lambda _, item: marked(item, depth + 1))
        has_own |= changed is value
        return changed

    state = marked(state, 0)
    return state if has_own else None


def load_own_state(wrapper: Any, saved: Any) -> None:
    """Give a wrapper its `own_state`. Its parts have been restored already."""

    def filled(value: Any, live: Any) -> Any:
        if isinstance(value, str) and value == _FROM_PART:
            return live
        live_items = dict(enumerate(live)) if isinstance(live, list | tuple) else live
        live_items = live_items if isinstance(live_items, Mapping) else {}
        return _map_children(value, lambda key, item: filled(item, live_items.get(key)))

    wrapper.load_state_dict(filled(saved, wrapper.state_dict()))


def _map_children(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A copy of a container, with `change(key, item)` for each item. Any other value as it is."""
    if isinstance(value, dict):
        changed = value.copy()
        changed.update((key, change(key, item)) for key, item in value.items())
        return changed
    if type(value) in (list, tuple):
        return type(value)([change(index, item) for index, item in enumerate(value)])
    return value
