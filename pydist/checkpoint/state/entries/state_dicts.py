"""Fills the tensors of a plain value in place, as a module's `load_state_dict` would.

A state may list `model.state_dict()` and not the model. Its tensors are the model's own, so filling
them resumes the model. The `state_dict()` of a scheduler is only a copy, and is refused.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any, TypeAlias

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from pydist.core.errors import PydistError, abbreviate
from pydist.shell.packing import check_depth, packed_bytes, tensors_by_path

DeferredWrite: TypeAlias = Callable[[], object]
"""A change to a live object, which a load makes only once every check has passed."""

_COPIED_STATES = (
    ("a scheduler", {"last_epoch", "_last_lr"}),
    ("a scheduler", {"last_epoch", "base_lrs"}),
    ("a scheduler", {"_schedulers"}),
    ("a scheduler", {"lr_decay_style", "num_steps", "wd_incr_steps"}),
    ("a gradient scaler", {"_growth_tracker"}),
    ("a loader", {"samples", "shuffle", "seed", "epoch", "taken"}),
    ("a loader", {"_iterator_finished"}),
)
"""Objects whose `state_dict()` is only a copy of their state, and keys that identify each."""
_OR_LEAVE_OUT = "or leave it out of the state, and load_state returns the saved one"


def is_flat_state_dict(value: object) -> bool:
    """Whether a value maps names to tensors and to nothing else."""
    if not isinstance(value, Mapping) or not value:
        return False
    return all(isinstance(key, str) and isinstance(item, Tensor) for key, item in value.items())


def _copied_from(state: Mapping[Any, Any]) -> str | None:
    """The kind of object of whose state a mapping is a copy, in words. None if it is no copy."""
    groups = state.get("param_groups")
    if "state" in state and isinstance(groups, list):
        # DCP's `get_state_dict` names the parameters, and its `set_state_dict` always follows.
        keys = (key for group in groups for key in group.get("params", ()))
        if not all(isinstance(key, str) for key in keys):
            return "an optimizer"
    for owner, identifying_keys in _COPIED_STATES:
        if state.keys() >= identifying_keys:
            return owner
    return None


def _items(value: Any) -> list[tuple[Any, Any]]:
    """A container's items with their keys or indices. Any other value has none."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value))
    return []


def refuse_copies(value: object, path: str, depth: int = 0) -> None:
    """Refuse a state dict whose owner would not change if it were filled."""
    check_depth(depth, path)
    owner = _copied_from(value) if isinstance(value, Mapping) else None
    if owner is not None:
        raise PydistError(
            f"{path} is the state_dict() of {owner}, which is a copy, so filling it would resume "
            f"nothing; list the object itself, {_OR_LEAVE_OUT}"
        )
    for key, item in _items(value):
        refuse_copies(item, f"{path}.{key}", depth + 1)


def _shard_like(whole: Tensor, live: DTensor) -> Tensor:
    """Cut a whole tensor as `live` is cut. Every rank has read the whole, so nothing is sent."""
    return distribute_tensor(whole, live.device_mesh, live.placements, src_data_rank=None)


def _copy_into(live: Tensor, saved: Tensor) -> None:
    if isinstance(live, DTensor):
        saved = _shard_like(saved, live)
    live.copy_(saved)


def _set_item(live: Mapping[Any, Any], key: object, value: object) -> None:
    if isinstance(live, MutableMapping):
        live[key] = value


def writes_into(
    live: Any, saved: Any, path: str, *, has_owner: bool = False
) -> Iterator[DeferredWrite]:
    """The writes that fill a live value from the saved one. A misfit is refused at once.

    Args:
        live: Any value. One that holds no tensor is left alone.
        saved: The saved value. In the place of a DTensor it has the tensor of `live` itself, which
            is filled from the saved shards and needs no write here.
        path: What errors call the value.
        has_owner: Whether `live` then goes to its module's `load_state_dict`.
    """
    if isinstance(live, Mapping):
        if tensors_by_path(live, path):
            yield from _writes_into_mapping(live, saved, path, has_owner)
    elif isinstance(live, Tensor):
        # A lone tensor may only stand in for a value, such as a history that grows. So a misfit
        # is no error, and the caller has the saved tensor returned.
        fits = isinstance(saved, Tensor) and (saved.shape, saved.dtype) == (live.shape, live.dtype)
        if fits and saved is not live and 0 not in live.stride():
            yield partial(_copy_into, live, saved)
    else:
        yield from _writes_into_sequence(live, saved, path)


def _writes_into_sequence(live: Any, saved: Any, path: str) -> Iterator[DeferredWrite]:
    """`writes_into`, item by item. A sequence may change its length unless it has state dicts."""
    live_items = _items(live)
    saved_items = _items(saved)
    if len(live_items) == len(saved_items) and not isinstance(saved, Mapping):
        for (index, live_item), (_, saved_item) in zip(live_items, saved_items, strict=True):
            yield from writes_into(live_item, saved_item, f"{path}.{index}")
    elif any(isinstance(item, Mapping) and tensors_by_path(item, path) for _, item in live_items):
        raise PydistError(
            f"{path} has {len(live)} state dicts, and was saved with {len(saved_items)} items; "
            f"give as many, {_OR_LEAVE_OUT}"
        )


def _writes_into_mapping(
    live: Mapping[Any, Any], saved: Any, path: str, has_owner: bool
) -> Iterator[DeferredWrite]:
    """`writes_into` for a state dict, whose tensors must be those that were saved."""
    advice = f"give the state dict of the model that was saved, {_OR_LEAVE_OUT}"
    if not isinstance(saved, Mapping):
        raise PydistError(f"{path} was saved as a {type(saved).__name__}; {advice}")
    unsaved = [key for key in live if key not in saved and tensors_by_path(live[key], path)]
    if unsaved:
        raise PydistError(f"{path} has {abbreviate(unsaved)}, which was not saved; {advice}")
    unexpected = [key for key in saved if key not in live and tensors_by_path(saved[key], path)]
    if unexpected:
        raise PydistError(f"{path} has no place for the saved {abbreviate(unexpected)}; {advice}")

    for key, saved_item in saved.items():
        item = live.get(key)
        label = f"{path}.{key}"
        is_extra_state = str(key).endswith("_extra_state")
        if is_extra_state and not has_owner:
            # Only the module's `set_extra_state` could take it, so it must be right already.
            if packed_bytes(item, label) != packed_bytes(saved_item, label):
                raise PydistError(f"{label} is a copy of a module's state; list the module itself")
        elif isinstance(item, Tensor) and item.ndim == 0 and isinstance(saved_item, int | float):
            yield partial(_set_item, live, key, saved_item)
        elif isinstance(item, Tensor) and not is_extra_state:
            shape = tuple(saved_item.shape) if isinstance(saved_item, Tensor) else None
            if shape != tuple(item.shape):
                raise PydistError(
                    f"{label} has shape {tuple(item.shape)}, and was saved with {shape}; {advice}"
                )
            if saved_item is not item:
                yield partial(_copy_into, item, saved_item)
        elif tensors_by_path(item, label) and not is_extra_state:
            yield from writes_into(item, saved_item, label)
        else:
            yield partial(_set_item, live, key, saved_item)


def in_live_form(saved: Any, live: Any) -> Any:
    """An object's saved state, with the forms that only its present state can tell.

    A `defaultdict` gets its factory back, and a whole tensor is cut where a DTensor stands now.
    The mappings in `saved` are changed in place.
    """
    if isinstance(live, DTensor) and type(saved) is Tensor and saved.shape == live.shape:
        return _shard_like(saved, live)
    if type(saved) is list and isinstance(live, list) and len(saved) == len(live):
        return [
            in_live_form(saved_item, live_item)
            for saved_item, live_item in zip(saved, live, strict=True)
        ]
    if isinstance(saved, dict) and isinstance(live, dict):
        for key in saved.keys() & live.keys():
            saved[key] = in_live_form(saved[key], live[key])
        if type(saved) is dict and isinstance(live, defaultdict):
            return defaultdict(live.default_factory, saved)
    return saved
