"""Reads the pickles in other libraries' checkpoints, and runs nothing that they name.

Every name becomes an empty class that only notes what it is given. Nothing is imported, and a name
that those libraries do not write is refused.
"""

import io
import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np

from pydist.core.dtypes import NAMES
from pydist.core.errors import PydistError

_EXPECTED = re.compile(
    rf"""
    collections\.(OrderedDict|Counter|defaultdict) | _codecs\.encode | _io\.BytesIO
    | (builtins|__builtin__)\.(set|frozenset|dict|list|int|float|bytes|bytearray)
    | argparse\.Namespace | signal\.Signals | datetime\.timedelta | pathlib(\._local)?\.PosixPath
    | numpy(\._?core\.multiarray)?\.(dtype|ndarray|scalar|_reconstruct)
    | torch\.({"|".join(NAMES)}|Size|Tensor|device|(storage\.)?[A-Z]\w+Storage)
    | torch\._utils\._rebuild_(tensor_v[23]|parameter|wrapper_subclass)
    | torch\._tensor\._rebuild_from_type_v2 | torch\.serialization\._get_layout
    | torch\.(nn\.functional|_C\._nn)\.(silu|gelu|relu)
    | torch\.distributed\.(checkpoint\.(metadata|filesystem|planner)|device_mesh|_mesh_layout
        |_?tensor(\.(_?api|_dtensor_spec|placement_types))?)\._?[A-Z]\w+
    | megatron(\.[a-z_]+)+\.[A-Z]\w+
    """,
    re.VERBOSE,
)
"""The names that torch, DCP, verl and Megatron put in their checkpoints."""


class PickledObject:
    """A record of an object that a pickle has asked to be made, or of a call that it asked for."""

    kind: ClassVar[str]
    """The name of the class or the function, without its module."""
    arguments: tuple[Any, ...]
    """What the class or the function was to be called with."""
    state: Any
    """What the object's `__setstate__` was to be given."""
    items: dict[Any, Any]
    """The items that were to be set, if the object is a mapping."""

    def __new__(cls, *arguments: Any) -> Self:
        record = super().__new__(cls)
        record.arguments = arguments
        record.state = None
        record.items = {}
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def __getitem__(self, attribute: str) -> Any:
        """One of the object's pickled attributes, or None if it has no such attribute."""
        # The state of a class with slots is a pair of dicts.
        parts: Iterable[Any] = self.state if isinstance(self.state, tuple) else [self.state]
        for part in parts:
            if isinstance(part, dict) and attribute in part:
                return part[attribute]
        return None


class _Unpickler(pickle.Unpickler):
    """Gives a `PickledObject` class for each expected name, and refuses any other."""

    def find_class(self, module: str, name: str) -> type[PickledObject]:
        if not _EXPECTED.fullmatch(f"{module}.{name}"):
            raise PydistError(f"it names {module}.{name}, and pydist runs no code from a file")
        return type(name, (PickledObject,), {"kind": name})

    def persistent_load(self, key: Any) -> Any:
        """Keep torch's reference to a storage as it is, so that its bytes are not read."""
        return key


def unpickle(data: bytes) -> Any:
    """The value in a pickle, with a `PickledObject` for all but the built-in types."""
    return _Unpickler(io.BytesIO(data)).load()


def _array(dtype: PickledObject, data: Any) -> Any:
    """A flat numpy array, from a pickled numpy dtype and pickled bytes."""
    byte_order = dtype.state[1]
    type_code = str(dtype.arguments[0])
    return np.frombuffer(plain_value(data, _array), np.dtype(byte_order + type_code))


def plain_value(value: Any, make_tensor: Callable[..., Any]) -> Any:
    """An unpickled value, with the records of Python's and numpy's types made into real values.

    `make_tensor` is given the record of each tensor, and returns what is to stand for it. Any other
    record stays a `PickledObject`.
    """
    if isinstance(value, dict):
        return {key: plain_value(item, make_tensor) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(plain_value(item, make_tensor) for item in value)
    if not isinstance(value, PickledObject):
        return value
    match value.kind, value.arguments:
        case "OrderedDict" | "defaultdict", _:
            return plain_value(value.items, make_tensor)
        case "Counter", (counts,):
            return Counter(dict(counts))
        case "Size", (sizes,):
            return tuple(sizes)
        case "set" | "frozenset", (list(items),):
            return set(items)
        case "encode", (str(text), "latin1"):
            return text.encode("latin-1")
        case "scalar", (dtype, data):
            return _array(dtype, data)[0]
        case "_reconstruct", _:
            _, shape, dtype, is_fortran, data = value.state
            return _array(dtype, data).reshape(shape, order="F" if is_fortran else "C").copy()
        case "_rebuild_parameter", (data, *_):
            return plain_value(data, make_tensor)
        case "_rebuild_tensor_v2" | "_rebuild_tensor_v3" | "_rebuild_from_type_v2", _:
            return make_tensor(value)
    return value
