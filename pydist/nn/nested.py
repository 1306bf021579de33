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


def _map_tensors(data: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested data with `change` applied to each tensor. Other leaves are shared.

    A mutable container is copied and then filled. That keeps what its constructor would lose, such
    as a defaultdict's factory.
    """
    if isinstance(data, Tensor | PackedSequence):
        return change(data)
    rebuild: Any = getattr(type(data), "_make", type(data))  # A named tuple has `_make`.

    if isinstance(data, Mapping):
        items = {key: _map_tensors(value, change) for key, value in data.items()}
        # A copy of any other mapping might share its storage with the original.
        is_safe_to_copy = isinstance(data, dict) or hasattr(data, "__copy__")
        if not isinstance(data, MutableMapping) or not is_safe_to_copy:
            return rebuild(items)
        mapping = copy.copy(data)
        for key, value in items.items():
            mapping[key] = value
        return mapping

    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        record = copy.copy(data)
        for field in dataclasses.fields(data):
            if hasattr(data, field.name):
                value = _map_tensors(getattr(data, field.name), change)
                object.__setattr__(record, field.name, value)  # The dataclass may be frozen.
        return record

    if isinstance(data, list | deque | UserList):
        sequence = copy.copy(data)
        for index, value in enumerate(data):
            sequence[index] = _map_tensors(value, change)
        return sequence

    if isinstance(data, Sequence) and not isinstance(data, str | bytes | bytearray | range):
        values = [_map_tensors(value, change) for value in data]
        # An unknown constructor may not take a list, so it is called only if something changed.
        if any(new is not old for new, old in zip(values, data, strict=True)):
            return rebuild(values)
    return data


def to_device(data: T, device: torch.device | str | int, non_blocking: bool = False) -> T:
    """Nested data with its tensors on a device. Containers keep their types.

    Args:
        data: Tensors in mappings, sequences and dataclasses. It is left as it is.
        device, non_blocking: As for `Tensor.to`.

    Example:
        >>> pydist.nn.to_device({"ids": [torch.ones(2)]}, "meta")["ids"][0].is_meta
        True
    """
    moved: T = _map_tensors(data, lambda tensor: tensor.to(device, non_blocking=non_blocking))
    return moved


def to_float_dtype(data: T, dtype: torch.dtype) -> T:
    """Nested data with its floating tensors cast. Other tensors stay as they are.

    Args:
        data: As for `to_device`.
        dtype: A floating dtype.

    Raises:
        PydistError: `dtype` is not a floating dtype.

    Example:
        >>> batch = [torch.ones(1), torch.arange(1)]
        >>> [tensor.dtype for tensor in pydist.nn.to_float_dtype(batch, torch.half)]
        [torch.float16, torch.int64]
    """
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise PydistError(f"to_float_dtype needs a floating torch dtype, not {dtype!r}")

    def cast_if_floating(tensor: Any) -> Any:
        # It may be a PackedSequence, which keeps its values in `data`.
        return tensor.to(dtype) if tensor.data.is_floating_point() else tensor

    cast: T = _map_tensors(data, cast_if_floating)
    return cast
