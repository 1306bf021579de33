"""Makes plain values of the records in other libraries' pickles, and runs nothing that they name.

unpickling.py reads a pickle into built-in containers and records. Here the records of a few types
of Python's and numpy's become real values. Any other record stays as it is, and is refused only if
somebody asks for the entry that holds it.
"""

import datetime
import re
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pydist.checkpoint.formats.unpickling import (
    ItemBudget,
    PickledName,
    PickledObject,
    checked_key,
    unpickle,
)
from pydist.core.errors import PydistError

Record: TypeAlias = PickledName | PickledObject
"""What stands in an unpickled value for something that is not of a built-in type."""


class Makers(NamedTuple):
    """Makes the values that have to do with files, and so cannot be made here."""

    tensor: Callable[[PickledObject], Any]
    """Takes the record of a call that rebuilds a tensor, and returns what is to stand for it."""
    path: Callable[..., Any]
    """Takes the parts of a path."""


_PLAIN_NUMPY_TYPE = re.compile(r"[<>|=][biufcSU]\d{1,6}")
_BUILT_IN_SCALARS = (type(None), bool, int, float, str, bytes)


def unknown_record_error(record: Record, holder: str) -> PydistError:
    """The error for a record that a reader cannot do without. `holder` is where it lies."""
    return PydistError(f"{holder} names {record.kind}, and pydist runs no code from a file")


def plain_value(data: bytes, makers: Makers) -> Any:
    """The value in a pickle, with the records of Python's and numpy's types as real values."""
    return _Builder(ItemBudget.for_bytes(len(data)), makers).build(unpickle(data), 0)


class _Builder:
    """Copies an unpickled value, as a tree in which nothing is shared."""

    def __init__(self, budget: ItemBudget, makers: Makers) -> None:
        self._budget = budget
        self._makers = makers

    def build(self, value: Any, depth: int) -> Any:
        """The plain form of a value that lies within `depth` others."""
        if type(value) in _BUILT_IN_SCALARS:
            return value
        self._budget.spend(1, depth)
        if isinstance(value, PickledObject):
            return self._build_record(value, depth + 1)
        if not isinstance(value, dict | list | tuple | set | frozenset):
            return value

        self._budget.spend(len(value))
        if isinstance(value, dict):
            keys = [checked_key(self.build(key, depth + 1)) for key in value]
            items = [self.build(item, depth + 1) for item in value.values()]
            return dict(zip(keys, items, strict=True))
        return type(value)(self.build(item, depth + 1) for item in value)

    def _build_record(self, record: PickledObject, depth: int) -> Any:
        match record.kind, record.arguments:
            case "_rebuild_tensor_v2" | "_rebuild_tensor_v3" | "_rebuild_from_type_v2", _:
                return self._makers.tensor(record)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", (data, *_):
                return self.build(data, depth)

            case "OrderedDict" | "defaultdict", () | (PickledName() | None,):
                return self.build(record.items, depth)
            case "Counter", (dict(counts),):
                return Counter(self.build(counts, depth))
            case "Size", (tuple(sizes),):
                return self.build(sizes, depth)
            case "set" | "frozenset", (list(members),):
                kind = set if record.kind == "set" else frozenset
                return kind(map(checked_key, self.build(members, depth)))
            case "deque", () | ((), int()):
                items = self.build(list(record.items.values()), depth)
                return deque(items, *record.arguments[1:])
            case "Namespace", () if isinstance(record.state, dict):
                return PickledObject(record.kind, (), self.build(record.state, depth))

            case "encode", (str(text), "latin1"):  # Protocol 2 has no other way to hold bytes.
                self._budget.spend(len(text))
                return text.encode("latin-1")
            case "bytes", ():
                return b""
            case "complex", (float(real), float(imaginary)):
                return complex(real, imaginary)
            case "PosixPath", parts if all(isinstance(part, str) for part in parts):
                self._budget.spend(sum(map(len, parts)))
                return self._makers.path(*parts)
            case "date" | "datetime" | "timedelta" | "timezone", arguments:
                values = self.build(arguments, depth)
                # A time zone of another library's stays a record, and so does a time in that zone.
                unknown = [value for value in values if isinstance(value, Record)]
                return unknown[0] if unknown else getattr(datetime, record.kind)(*values)

            case "scalar", (PickledObject() as dtype, data) if _numpy_type(dtype):
                return self._array(dtype, data, depth)[0]
            case "_reconstruct", _ if _numpy_type(record.state[2]):
                _, shape, dtype, is_fortran, data = record.state
                flat = self._array(dtype, data, depth)
                return flat.reshape(shape, order="F" if is_fortran else "C").copy()
        return record

    def _array(self, dtype: PickledObject, data: Any, depth: int) -> Any:
        """A flat numpy array, from a pickled numpy dtype and pickled bytes."""
        array_bytes = self.build(data, depth)
        self._budget.spend(len(array_bytes))
        return np.frombuffer(array_bytes, np.dtype(_numpy_type(dtype)))


def _numpy_type(dtype: PickledObject) -> str | None:
    """numpy's code for a pickled dtype, or None if its arrays may hold objects."""
    code = f"{dtype.state[1]}{dtype.arguments[0]}"
    return code if _PLAIN_NUMPY_TYPE.fullmatch(code) else None
