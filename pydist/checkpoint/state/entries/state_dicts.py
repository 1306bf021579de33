"""Fills the tensors of a state dict in place, as a module's `load_state_dict` would."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any, TypeAlias

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from pydist.core.errors import PydistError, some
from pydist.shell.packing import check_depth, tensors_in, to_file

Write: TypeAlias = Callable[[], object]

_COPIES = (
    ("a scheduler", {"last_epoch", "_last_lr"}),
    ("a scheduler", {"last_epoch", "base_lrs"}),
    ("a scheduler", {"_schedulers"}),
    ("a scheduler", {"lr_decay_style", "num_steps", "wd_incr_steps"}),
    ("a gradient scaler", {"_growth_tracker"}),
    ("a loader", {"samples", "shuffle", "seed", "epoch", "taken"}),
    ("a loader", {"_iterator_finished"}),
)
"""Objects whose `state_dict()` is only a copy of their state, and keys that tell each."""
_OR_RETURNED = "or leave it out of the state, and load_state returns the saved one"


def is_flat_state_dict(value: object) -> bool:
    """Whether a value maps names to tensors and to nothing else."""
    if not isinstance(value, Mapping) or not value:
        return False
    return all(isinstance(key, str) and isinstance(item, Tensor) for key, item in value.items())


def _owner_of(state: Mapping[Any, Any]) -> str | None:
    groups = state.get("param_groups")
    if "state" in state and isinstance(groups, list):
        # DCP's `get_state_dict` names the parameters, and its `set_state_dict` always follows.
        keys = (key for group in groups for key in group.get("params", ()))
        if not all(isinstance(key, str) for key in keys):
            return "an optimizer"
    for owner, keys_that_tell in _COPIES:
        if state.keys() >= keys_that_tell:
            return owner
    return None


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple | deque) else []


def refuse_copies(value: object, path: str, depth: int = 0) -> None:
    """Refuse a state dict whose owner would not change if it were filled."""
    check_depth(depth, path)
    owner = _owner_of(value) if isinstance(value, Mapping) else None
    if owner is not None:
        raise PydistError(
            f"{path} is the state_dict() of {owner}, which is a copy, so filling it would resume "
            f"nothing; list the object itself, {_OR_RETURNED}"
        )
    for key, item in _items(value):
        refuse_copies(item, f"{path}.{key}", depth + 1)


def _cut_like(whole: Tensor, live: DTensor) -> Tensor:
    """Every rank has read the whole tensor, so nothing is sent."""
    return distribute_tensor(whole, live.device_mesh, live.placements, src_data_rank=None)


def _copy(live: Tensor, saved: Tensor) -> None:
    live.copy_(_cut_like(saved, live) if isinstance(live, DTensor) else saved)


def _put(live: Mapping[Any, Any], key: object, value: object) -> None:
    if isinstance(live, MutableMapping):
        live[key] = value


def writes_into(live: Any, saved: Any, path: str, *, has_owner: bool = False) -> Iterator[Write]:
    """The writes that fill a live value from the saved one. A misfit is refused at once.

    Args:
        live: Any value. One that holds no tensor is left alone.
        saved: Where it has a tensor of `live` itself, that one is filled from its shards.
        path: What errors call it.
        has_owner: Whether `live` then goes to its module's `load_state_dict`.
    """
    if isinstance(live, Mapping):
        if tensors_in(live, path):
            yield from _writes_into_mapping(live, saved, path, has_owner)
    elif isinstance(live, Tensor):
        # A lone tensor may only stand in for a value, such as a history that grows.
        fits = isinstance(saved, Tensor) and (saved.shape, saved.dtype) == (live.shape, live.dtype)
        if fits and saved is not live and 0 not in live.stride():
            yield partial(_copy, live, saved)
    elif len(_items(live)) == len(_items(saved)) and not isinstance(saved, Mapping):
        for (index, item), (_, saved_item) in zip(_items(live), _items(saved), strict=True):
            yield from writes_into(item, saved_item, f"{path}.{index}")
    elif any(isinstance(item, Mapping) and tensors_in(item, path) for _, item in _items(live)):
        raise PydistError(
            f"{path} has {len(live)} state dicts, and was saved with {len(_items(saved))} items; "
            f"give as many, {_OR_RETURNED}"
        )


def _writes_into_mapping(
    live: Mapping[Any, Any], saved: Any, path: str, has_owner: bool
) -> Iterator[Write]:
    way_out = f"give the state dict of the model that was saved, {_OR_RETURNED}"
    if not isinstance(saved, Mapping):
        raise PydistError(f"{path} was saved as a {type(saved).__name__}; {way_out}")
    absent = [key for key in live if key not in saved and tensors_in(live[key], path)]
    if absent:
        raise PydistError(f"{path} has {some(absent)}, which was not saved; {way_out}")
    strays = [key for key in saved if key not in live and tensors_in(saved[key], path)]
    if strays:
        raise PydistError(f"{path} has no place for the saved {some(strays)}; {way_out}")

    for key, saved_item in saved.items():
        item, label = live.get(key), f"{path}.{key}"
        is_extra_state = str(key).endswith("_extra_state")
        if is_extra_state and not has_owner:
            if to_file(item, label)[0] != to_file(saved_item, label)[0]:
                raise PydistError(f"{label} is a copy of a module's state; list the module itself")
        elif isinstance(item, Tensor) and item.ndim == 0 and isinstance(saved_item, int | float):
            yield partial(_put, live, key, saved_item)
        elif isinstance(item, Tensor) and not is_extra_state:
            shape = tuple(saved_item.shape) if isinstance(saved_item, Tensor) else None
            if shape != tuple(item.shape):
                raise PydistError(
                    f"{label} has shape {tuple(item.shape)}, and was saved with {shape}; {way_out}"
                )
            if saved_item is not item:
                yield partial(_copy, item, saved_item)
        elif tensors_in(item, label) and not is_extra_state:
            yield from writes_into(item, saved_item, label)
        else:
            yield partial(_put, live, key, saved_item)


def in_live_form(saved: Any, live: Any) -> Any:
    """An object's saved state, with the forms that only its present state can tell.

    A `defaultdict` gets its factory back, and a whole tensor is cut where a DTensor stands now.
    """
    if isinstance(live, DTensor) and type(saved) is Tensor and saved.shape == live.shape:
        return _cut_like(saved, live)
    if type(saved) is list and isinstance(live, list) and len(saved) == len(live):
        return [in_live_form(*pair) for pair in zip(saved, live, strict=True)]
    if isinstance(saved, dict) and isinstance(live, dict):
        for key in saved.keys() & live.keys():
            saved[key] = in_live_form(saved[key], live[key])
        if type(saved) is dict and isinstance(live, defaultdict):
            return defaultdict(live.default_factory, saved)
    return saved
