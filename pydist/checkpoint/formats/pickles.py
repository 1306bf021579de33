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


class Inert:
    """What a pickle has asked to be made."""

    kind: ClassVar[str]
    """The last part of the name."""
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any) -> Self:
        made = super().__new__(cls)
        made.arguments, made.state, made.items = arguments, None, {}
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def __getitem__(self, attribute: str) -> Any:
        """The state of a class with slots is a pair."""
        parts: Iterable[Any] = self.state if isinstance(self.state, tuple) else [self.state]
        return next((x[attribute] for x in parts if isinstance(x, dict) and attribute in x), None)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Inert]:
        if not _EXPECTED.fullmatch(f"{module}.{name}"):
            raise PydistError(f"it names {module}.{name}, and pydist runs no code from a file")
        return type(name, (Inert,), {"kind": name})

    def persistent_load(self, key: Any) -> Any:
        return key


def unpickle(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def _array(dtype: Inert, data: Any) -> Any:
    return np.frombuffer(plain(data, _array), np.dtype(dtype.state[1] + str(dtype.arguments[0])))


def plain(value: Any, tensor: Callable[..., Any]) -> Any:
    """With Python's and numpy's own values in place of theirs, and each tensor from `tensor`.

    What is neither stays inert.
    """
    if isinstance(value, dict):
        return {key: plain(item, tensor) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(plain(item, tensor) for item in value)
    if not isinstance(value, Inert):
        return value
    match value.kind, value.arguments:
        case "OrderedDict" | "defaultdict", _:
            return plain(value.items, tensor)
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
            return plain(data, tensor)
        case "_rebuild_tensor_v2" | "_rebuild_tensor_v3" | "_rebuild_from_type_v2", _:
            return tensor(value)
    return value
