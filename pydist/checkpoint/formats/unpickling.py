"""Interprets a pickle as data: it runs nothing that the pickle names, and builds nothing huge.

A pickle is a program for a stack machine. Python's own machine can be kept from importing names,
but not from allocating: five bytes make it fill gigabytes with a table of references, and a hundred
make it hash a tuple for ever. So this module has a machine of its own, for protocols 2 to 5.

A name becomes a `PickledName`, and a call of a name a `PickledObject`, which only notes what it is
given. pickles.py makes real values of the records that it knows.

What a pickle builds is in proportion to its length, even where it refers to one container many
times. So whoever walks or prints the built-in containers of the result does bounded work.
"""

import pickle
import re
import struct
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain
from typing import Any

from pydist.core.dtypes import NAMES
from pydist.core.errors import PydistError
from pydist.core.limits import FREE_PICKLE_ITEMS, MAX_NESTING, MAX_PICKLE_GROWTH

_KNOWN = re.compile(
    rf"""
    collections\.(OrderedDict|Counter|defaultdict|deque) | _codecs\.encode | _io\.BytesIO
    | (builtins|__builtin__)\.(set|frozenset|dict|list|int|long|float|complex|bytes|bytearray)
    | argparse\.Namespace | pathlib(\._local)?\.PosixPath
    | datetime\.(date|datetime|timedelta|timezone)
    | numpy(\._?core\.multiarray)?\.(dtype|ndarray|scalar|_reconstruct)
    | torch\.({"|".join(NAMES)}|Size|Tensor|(storage\.)?[A-Z]\w+Storage)
    | torch\.nn\.parameter\.Parameter
    | torch\._utils\._rebuild_(tensor_v[23]|parameter(_with_state)?|wrapper_subclass)
    | torch\._tensor\._rebuild_from_type_v2
    | torch\.distributed\.(checkpoint\.(metadata|filesystem|planner)|device_mesh|_mesh_layout
        |_?tensor(\.(_?api|_dtensor_spec|placement_types))?)\._?[A-Z]\w+
    """,
    re.VERBOSE,
)
"""The names whose meaning some reader knows."""
_CONTAINERS = (dict, list, tuple, set, frozenset)
_TEXTS = (str, bytes, bytearray)
_CHARACTERS_PER_ITEM = 16
_LONGEST_NAME = 300
_LARGEST_KEY_ITEMS = 256
_BYTES_PER_OBJECT = 4
"""A real pickle spends more bytes than this on each container or record that it makes."""


class PickledName:
    """A class or a function that a pickle has named. It has not been imported."""

    __slots__ = ("kind",)

    def __init__(self, kind: str) -> None:
        self.kind = kind
        """A known name without its module, such as "Size". Any other has its module too."""


class PickledObject:
    """A record of an object that a pickle has asked to be made, or of a call that it asked for.

    Attributes:
        kind: As for the `PickledName` of its class or function.
        arguments: What the class or the function was to be called with.
        state: What the object's `__setstate__` was to be given.
        items: The items that were to be set, or by their indexes those that were to be appended.
    """

    __slots__ = ("arguments", "items", "kind", "state")

    def __init__(self, kind: str, arguments: tuple[Any, ...] = (), state: Any = None) -> None:
        self.kind = kind
        self.arguments = arguments
        self.state = state
        self.items: dict[Any, Any] = {}

    def __getitem__(self, attribute: str) -> Any:
        """One of the object's pickled attributes, or None if it has no such attribute."""
        # The state of a class with slots is a pair of dicts.
        parts: Iterable[Any] = self.state if isinstance(self.state, tuple) else [self.state]
        for part in parts:
            if isinstance(part, dict) and attribute in part:
                return part[attribute]
        return None

    __iter__ = None
    """Without this, Python would iterate by `__getitem__`, which never ends."""


class ItemBudget:
    """Counts the items of a value, each as often as it is referred to, and refuses too many."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._spent = 0

    @classmethod
    def for_bytes(cls, nbytes: int) -> "ItemBudget":
        """The budget of the value that is written in so many bytes."""
        return cls(FREE_PICKLE_ITEMS + MAX_PICKLE_GROWTH * nbytes)

    def spend(self, items: int, depth: int = 0) -> None:
        """Count some items, which lie within `depth` containers."""
        self._spent += items
        if self._spent > self._limit:
            raise PydistError(f"it builds a value that is over the limit of {self._limit} items")
        if depth > MAX_NESTING:
            raise PydistError(f"it has a value that holds itself, or is over {MAX_NESTING} deep")

    def spend_on(self, value: Any, depth: int = 0) -> None:
        """Count all that lies in a built-in container, or in a text."""
        if isinstance(value, _TEXTS):
            self.spend(len(value) // _CHARACTERS_PER_ITEM)
        elif isinstance(value, _CONTAINERS):
            self.spend(len(value), depth)
            for item in chain(value, value.values()) if isinstance(value, dict) else value:
                self.spend_on(item, depth + 1)


@lru_cache(maxsize=1024)
def _name_of(module: str, name: str) -> PickledName:
    path = f"{module}.{name}"[:_LONGEST_NAME]
    return PickledName(name if _KNOWN.fullmatch(path) else path)


def checked_key(key: Any) -> Any:
    """A key of a mapping or a set, once it is known to be quick to hash and to look up."""
    if isinstance(key, tuple | frozenset):
        ItemBudget(_LARGEST_KEY_ITEMS).spend_on(key)
    elif isinstance(key, int) and key.bit_length() > 64:
        # Any number of such keys can have one hash.
        raise PydistError("it has a key that is a number of over 64 bits")
    return key


class _Stop(Exception):
    """The pickle has ended."""


class _Machine:
    """One run through a pickle. A method whose name begins with `op_` carries out an opcode."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0
        self._stack: list[Any] = []
        """What has been pushed since the last mark."""
        self._outer_stacks: list[list[Any]] = []
        self._memo: list[Any] = []
        self._shared: list[Any] = []
        """A container or a long text, for each further time that the pickle has referred to it."""
        self._object_count = 0

    def run(self) -> Any:
        data = self._data
        try:
            while True:
                opcode = data[self._position]
                self._position += 1
                _OPERATIONS[opcode](self)
        except _Stop:
            pass
        # A container may grow after it has been referred to, so they are counted only now.
        budget = ItemBudget.for_bytes(len(data))
        for container in self._shared:
            budget.spend_on(container)
        return self._stack.pop()

    def _take(self, nbytes: int) -> bytes:
        begin = self._position
        self._position += nbytes
        if self._position > len(self._data):
            raise pickle.UnpicklingError("the pickle is cut short")
        return self._data[begin : self._position]

    def _take_number(self, nbytes: int) -> int:
        # A number that is cut short is noticed at the next opcode.
        begin = self._position
        self._position = end = begin + nbytes
        return self._data[begin] if nbytes == 1 else int.from_bytes(self._data[begin:end], "little")

    def _take_line(self) -> str:
        end = self._data.index(b"\n", self._position, self._position + _LONGEST_NAME)
        return self._take(end + 1 - self._position)[:-1].decode()

    def _take_marked(self) -> list[Any]:
        marked = self._stack
        self._stack = self._outer_stacks.pop()
        return marked

    def _take_top(self, count: int) -> list[Any]:
        if len(self._stack) < count:
            raise pickle.UnpicklingError("the stack is too short")
        top = self._stack[-count:]
        del self._stack[-count:]
        return top

    def _count_object(self) -> None:
        """Refuse a pickle whose bytes each take a hundred times their size in memory."""
        self._object_count += 1
        if self._object_count > FREE_PICKLE_ITEMS + self._position // _BYTES_PER_OBJECT:
            raise PydistError(
                f"it builds {self._object_count} objects in {self._position} bytes, which is over "
                "the limit"
            )

    def _push_object(self, value: object) -> None:
        self._count_object()
        self._stack.append(value)

    def op_unknown(self) -> None:
        opcode = self._data[self._position - 1]
        raise pickle.UnpicklingError(
            f"byte {self._position - 1}, {opcode:#x}, is no opcode of a pickle"
        )

    def op_stop(self) -> None:
        raise _Stop

    def op_skip(self, nbytes: int) -> None:
        self._take(nbytes)

    # Values that hold no others.

    def op_constant(self, value: object) -> None:
        self._stack.append(value)

    def op_unsigned(self, nbytes: int) -> None:
        self._stack.append(self._take_number(nbytes))

    def op_signed(self, nbytes: int) -> None:
        self._stack.append(int.from_bytes(self._take(nbytes), "little", signed=True))

    def op_long(self, length_bytes: int) -> None:
        self.op_signed(self._take_number(length_bytes))

    def op_float(self) -> None:
        self._stack += struct.unpack(">d", self._take(8))

    def op_text(self, length_bytes: int) -> None:
        encoded = self._take(self._take_number(length_bytes))
        self._stack.append(encoded.decode("utf-8", "surrogatepass"))

    def op_bytes(self, length_bytes: int, kind: Callable[[bytes], object] = bytes) -> None:
        self._stack.append(kind(self._take(self._take_number(length_bytes))))

    # Containers. An opcode takes a `count` of values, or with None all since the last mark.

    def op_mark(self) -> None:
        self._count_object()
        self._outer_stacks.append(self._stack)
        self._stack = []

    def op_drop(self, count: int | None) -> None:
        self._take_values(count)

    def _take_values(self, count: int | None) -> list[Any]:
        return self._take_marked() if count is None else self._take_top(count)

    def op_empty(self, kind: Callable[[], object]) -> None:
        self._push_object(kind())

    def op_tuple(self, count: int | None) -> None:
        self._push_object(tuple(self._take_values(count)))

    def op_frozenset(self) -> None:
        self._push_object(frozenset(map(checked_key, self._take_marked())))

    def op_add(self) -> None:
        members = self._take_marked()
        set.update(self._stack[-1], map(checked_key, members))

    def op_append(self, count: int | None) -> None:
        items = self._take_values(count)
        target = self._stack[-1]
        if isinstance(target, PickledObject):
            target.items.update(enumerate(items, len(target.items)))
        else:
            list.extend(target, items)

    def op_set_items(self, count: int | None) -> None:
        items = self._take_values(count)
        target = self._stack[-1]
        mapping = target.items if isinstance(target, PickledObject) else target
        keys = [key if type(key) is str else checked_key(key) for key in items[::2]]
        dict.update(mapping, zip(keys, items[1::2], strict=True))

    # References to earlier values.

    def op_memoize(self) -> None:
        self._memo.append(self._stack[-1])

    def op_put(self, nbytes: int) -> None:
        if self._take_number(nbytes) != len(self._memo):
            raise pickle.UnpicklingError("its references are not numbered in order")
        self.op_memoize()

    def op_get(self, nbytes: int) -> None:
        value = self._memo[self._take_number(nbytes)]
        kind = type(value)
        if kind in _CONTAINERS or (kind in _TEXTS and len(value) > _LONGEST_NAME):
            self._shared.append(value)
        self._stack.append(value)

    # Names and calls.

    def op_name(self) -> None:
        module = self._take_line()
        self._stack.append(_name_of(module, self._take_line()))

    def op_stack_name(self) -> None:
        module, name = self._take_top(2)
        if not (isinstance(module, str) and isinstance(name, str)):
            raise pickle.UnpicklingError("a name is no text")
        self._stack.append(_name_of(module[:_LONGEST_NAME], name[:_LONGEST_NAME]))

    def op_call(self) -> None:
        arguments = self._stack.pop()
        called = self._stack.pop()
        if not isinstance(arguments, tuple):
            raise pickle.UnpicklingError("a call's arguments are no tuple")
        # What a call has returned may be called in turn, and is nothing that a reader knows.
        kind = called.kind if isinstance(called, PickledName) else "the result of a call"
        self._push_object(PickledObject(kind, arguments))

    def op_call_with_keywords(self) -> None:
        keywords = self._stack.pop()
        self.op_call()
        record = self._stack[-1]
        record.arguments = (record.arguments, keywords)

    def op_set_state(self) -> None:
        state = self._stack.pop()
        self._stack[-1].state = state

    def op_persistent(self) -> None:
        """Keep torch's reference to a storage as it is, so that its bytes are not read."""


_BY_OPCODE: dict[bytes, Callable[[_Machine], None]] = {
    pickle.STOP: _Machine.op_stop,
    pickle.PROTO: lambda machine: machine.op_skip(1),
    pickle.FRAME: lambda machine: machine.op_skip(8),
    pickle.NONE: lambda machine: machine.op_constant(None),
    pickle.NEWTRUE: lambda machine: machine.op_constant(True),
    pickle.NEWFALSE: lambda machine: machine.op_constant(False),
    pickle.EMPTY_TUPLE: lambda machine: machine.op_constant(()),
    pickle.BININT1: lambda machine: machine.op_unsigned(1),
    pickle.BININT2: lambda machine: machine.op_unsigned(2),
    pickle.BININT: lambda machine: machine.op_signed(4),
    pickle.LONG1: lambda machine: machine.op_long(1),
    pickle.LONG4: lambda machine: machine.op_long(4),
    pickle.BINFLOAT: _Machine.op_float,
    pickle.SHORT_BINUNICODE: lambda machine: machine.op_text(1),
    pickle.BINUNICODE: lambda machine: machine.op_text(4),
    pickle.BINUNICODE8: lambda machine: machine.op_text(8),
    pickle.SHORT_BINBYTES: lambda machine: machine.op_bytes(1),
    pickle.BINBYTES: lambda machine: machine.op_bytes(4),
    pickle.BINBYTES8: lambda machine: machine.op_bytes(8),
    pickle.BYTEARRAY8: lambda machine: machine.op_bytes(8, bytearray),
    pickle.MARK: _Machine.op_mark,
    pickle.POP: lambda machine: machine.op_drop(1),
    pickle.POP_MARK: lambda machine: machine.op_drop(None),
    pickle.EMPTY_LIST: lambda machine: machine.op_empty(list),
    pickle.EMPTY_DICT: lambda machine: machine.op_empty(dict),
    pickle.EMPTY_SET: lambda machine: machine.op_empty(set),
    pickle.TUPLE1: lambda machine: machine.op_tuple(1),
    pickle.TUPLE2: lambda machine: machine.op_tuple(2),
    pickle.TUPLE3: lambda machine: machine.op_tuple(3),
    pickle.TUPLE: lambda machine: machine.op_tuple(None),
    pickle.FROZENSET: _Machine.op_frozenset,
    pickle.ADDITEMS: _Machine.op_add,
    pickle.APPEND: lambda machine: machine.op_append(1),
    pickle.APPENDS: lambda machine: machine.op_append(None),
    pickle.SETITEM: lambda machine: machine.op_set_items(2),
    pickle.SETITEMS: lambda machine: machine.op_set_items(None),
    pickle.MEMOIZE: _Machine.op_memoize,
    pickle.BINPUT: lambda machine: machine.op_put(1),
    pickle.LONG_BINPUT: lambda machine: machine.op_put(4),
    pickle.BINGET: lambda machine: machine.op_get(1),
    pickle.LONG_BINGET: lambda machine: machine.op_get(4),
    pickle.GLOBAL: _Machine.op_name,
    pickle.STACK_GLOBAL: _Machine.op_stack_name,
    pickle.REDUCE: _Machine.op_call,
    pickle.NEWOBJ: _Machine.op_call,
    pickle.NEWOBJ_EX: _Machine.op_call_with_keywords,
    pickle.BUILD: _Machine.op_set_state,
    pickle.BINPERSID: _Machine.op_persistent,
}
_OPERATIONS = [_BY_OPCODE.get(bytes([opcode]), _Machine.op_unknown) for opcode in range(256)]


def unpickle(data: bytes) -> Any:
    """The value in a pickle, with a record for all but the built-in types.

    A pickle that is past a limit raises `PydistError`. A damaged one may raise nearly anything.
    """
    return _Machine(data).run()
