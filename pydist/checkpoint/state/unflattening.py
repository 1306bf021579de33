"""Undoes what DCP does to a plain value as it flattens it."""

import re
from collections.abc import Mapping
from typing import Any

from pydist.core.errors import PydistError, abbreviate


def is_dropped_by_dcp(value: object) -> bool:
    """Whether DCP saves nothing of a value, as of the `[{}, {}]` in a `LambdaLR` of partials."""
    if isinstance(value, Mapping):
        return all(map(is_dropped_by_dcp, value.values()))
    return isinstance(value, list) and bool(value) and all(map(is_dropped_by_dcp, value))


def unflatten(saved: Any, live: Any) -> Any:
    """A value that DCP has saved, in the form of the `live` value that it is to replace.

    DCP makes text of a mapping's keys, and leaves out every mapping that is empty.
    """
    if isinstance(live, list) and isinstance(saved, list | dict):
        return _unflatten_list(saved, live)
    if isinstance(live, dict) and isinstance(saved, dict):
        return _unflatten_dict(saved, live)
    return saved


def _unflatten_list(saved: list[Any] | dict[Any, Any], live: list[Any]) -> Any:
    # A list with gaps was read as a mapping from its indices.
    saved_items = dict(enumerate(saved)) if isinstance(saved, list) else dict(saved)
    if not all(isinstance(index, int) for index in saved_items):
        return saved

    live_items = dict(enumerate(live))
    for index, item in live_items.items():
        if index not in saved_items and is_dropped_by_dcp(item):
            saved_items[index] = item
    length = max(saved_items, default=-1) + 1
    return [unflatten(saved_items.get(index, {}), live_items.get(index)) for index in range(length)]


def _unflatten_dict(saved: dict[Any, Any], live: dict[Any, Any]) -> dict[Any, Any]:
    if not live and saved and all(str(name).isdecimal() for name in saved):
        raise PydistError(
            f"DCP has saved the keys {abbreviate(saved)} as text, and the mapping that is to take "
            "them is empty, so nothing says whether they were numbers; put one key in it first"
        )
    live_keys_by_text = {str(key): key for key in live}
    has_number_keys = any(isinstance(key, int) for key in live)

    restored = empty_like(live)
    for key, item in live.items():
        if is_dropped_by_dcp(item):
            restored[key] = item
    for name, item in saved.items():
        if name in live_keys_by_text:
            key = live_keys_by_text[name]
        elif has_number_keys and re.fullmatch(r"-?\d+", str(name)):
            key = int(name)
        else:
            key = name
        restored[key] = unflatten(item, live.get(key))
    return restored


def empty_like(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """An empty mapping of the same type, such as a `Counter`, and with any `default_factory`."""
    empty = mapping.copy()
    empty.clear()
    return empty
