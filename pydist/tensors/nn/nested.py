"""Applies a function to every tensor in nested data, and keeps the containers' types."""

import copy
import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pydist.core.errors import PydistError

T = TypeVar("T")


def _map(data: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(data, Tensor | PackedSequence):
        return change(data)
    rebuild: Any = getattr(type(data), "_make", type(data))
    # Copying keeps what a constructor would lose, such as a defaultdict's factory.
    if isinstance(data, MutableMapping):
        items = {key: _map(value, change) for key, value in data.items()}
        if not isinstance(data, dict) and not hasattr(data, "__copy__"):
            return rebuild(items)
        mapping = copy.copy(data)
        for key, value in items.items():
            mapping[key] = value
        return mapping
    if isinstance(data, Mapping):
        return rebuild({key: _map(value, change) for key, value in data.items()})
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        record = copy.copy(data)
        for field in dataclasses.fields(data):
            if hasattr(data, field.name):
                object.__setattr__(record, field.name, _map(getattr(data, field.name), change))
        return record
    if isinstance(data, list | deque | UserList):
        sequence = copy.copy(data)
        for index, value in enumerate(data):
            sequence[index] = _map(value, change)
        return sequence
    if isinstance(data, Sequence) and not isinstance(data, str | bytes | bytearray | range):
        values = [_map(value, change) for value in data]
        if any(new is not old for new, old in zip(values, data, strict=True)):
            return rebuild(values)
    return data


def to_device(data: T, device: torch.device | str | int, non_blocking: bool = False) -> T:
    """`data` with its tensors on `device`, through mappings, sequences and dataclasses."""
    moved: T = _map(data, lambda tensor: tensor.to(device, non_blocking=non_blocking))
    return moved


def to_float_dtype(data: T, dtype: torch.dtype) -> T:
    """`data` with its floating tensors cast to `dtype`. Other tensors stay as they are."""
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise PydistError(f"to_float_dtype needs a floating torch dtype, not {dtype!r}")
    cast: T = _map(data, lambda t: t.to(dtype) if t.data.is_floating_point() else t)
    return cast
