"""The JSON forms of frozen values.

A stored form is written down key by key, and not derived from the class, so that renaming a field
changes no format. A `RecordCodec` maps each JSON key to a `Key`, which names the constructor's
argument and the `JsonCodec` that writes and reads its value:

    RecordCodec(BlockFp8, {"block": Key("block"), "only": Key("only")})

Codecs nest as the values do. They check only the JSON's structure, and leave the values to the
class. An error gives the path to the fault in the JSON's own keys.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from pydist.core.errors import PydistError, abbreviate, repeated
from pydist.core.values import Frozen, arguments_of


def json_object(text: str | bytes, what: str) -> dict[str, Any]:
    """Parse a JSON object, with or without a byte-order mark. `what` names it in the error."""
    if isinstance(text, str):
        text = text.removeprefix("\ufeff")  # `json.loads` skips the mark only in bytes.
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise PydistError(f"{what} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise PydistError(f"{what} must hold a JSON object, not a {type(value).__name__}")
    return value


class ReadPosition(NamedTuple):
    """Where a codec is in the document that it reads."""

    version: int
    """The version of the document's format."""
    path: tuple[object, ...] = ()
    """The keys and list indices that lead here from the top."""

    def within(self, *keys: object) -> "ReadPosition":
        return ReadPosition(self.version, (*self.path, *keys))

    def fault(self, reason: str) -> PydistError:
        """An error that gives this position, for the caller to raise."""
        path = ".".join(map(str, self.path))
        return PydistError(f"{path}: {reason}" if path else reason)


class JsonCodec:
    """Turns a value into JSON data, and back. This base class stores the value as it is."""

    def write(self, value: Any) -> Any:
        return value

    def read(self, stored: Any, position: ReadPosition, /) -> Any:
        return stored


class _PairsCodec(JsonCodec):
    """Stores a mapping as a list of pairs, whose order no tool changes as it may an object's."""

    def write(self, value: Mapping[str, object] | None) -> Any:
        return None if value is None else list(value.items())

    def read(self, stored: Any, position: ReadPosition, /) -> Any:
        if stored is None or position.version == 1:  # Version 1 stored an object.
            return stored
        if not isinstance(stored, list) or not all(map(_is_named_pair, stored)):
            raise position.fault("must be a list of [name, value] pairs")
        duplicates = repeated(name for name, _ in stored)
        if duplicates:
            raise position.fault(f"lists {abbreviate(duplicates)} more than once")
        return dict(stored)


def _is_named_pair(item: object) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str)


class Key(NamedTuple):
    """What one key of a JSON object holds."""

    argument: str
    """The constructor's argument that gets the value."""
    codec: JsonCodec = JsonCodec()
    unless: object = ...
    """A value for which the key is left out, so that a reader that lacks the key opens the rest."""


def pairs(argument: str) -> Key:
    """The key for an argument that is a mapping whose order matters."""
    return Key(argument, _PairsCodec())


class RecordCodec(JsonCodec):
    """Stores a frozen value as a JSON object. An absent key takes its argument's default."""

    def __init__(self, kind: type[Frozen], keys: Mapping[str, Key]) -> None:
        self.kind = kind
        self.keys = keys

    def write(self, value: Frozen) -> dict[str, Any]:
        arguments = arguments_of(value)
        stored = {}
        for name, key in self.keys.items():
            argument = arguments[key.argument]
            if key.unless is ... or argument != key.unless:
                stored[name] = key.codec.write(argument)
        return stored

    def read(self, stored: Any, position: ReadPosition, /) -> Any:
        if not isinstance(stored, dict):
            raise position.fault("must be a JSON object")
        arguments = {}
        for name, value in stored.items():
            key = self.keys.get(name)
            if key is None:
                raise position.within(name).fault(f"is not one of {', '.join(self.keys)}")
            arguments[key.argument] = key.codec.read(value, position.within(name))
        try:
            return self.kind.model_validate(arguments)
        except ValidationError as error:
            raise self._fault_in_json_terms(error, position) from error

    def _fault_in_json_terms(self, error: ValidationError, position: ReadPosition) -> PydistError:
        """pydantic's first fault, under the JSON key in place of the argument's name."""
        fault = error.errors()[0]
        json_keys: dict[object, str] = {key.argument: name for name, key in self.keys.items()}
        path = list(fault["loc"])
        if path:
            path[0] = json_keys.get(path[0], path[0])
        reason = fault["msg"].removeprefix("Value error, ")
        return position.within(*path).fault(reason)


class OneOfCodec(JsonCodec):
    """Stores a value of one of several classes, with no tag that says which.

    A stored object is read as the record with which it shares the most keys.
    """

    def __init__(self, *records: RecordCodec) -> None:
        self.records = records

    def write(self, value: Frozen) -> dict[str, Any]:
        record = next(record for record in self.records if type(value) is record.kind)
        return record.write(value)

    def read(self, stored: Any, position: ReadPosition, /) -> Any:
        stored_keys = stored.keys() if isinstance(stored, dict) else set()
        closest = max(self.records, key=lambda record: len(record.keys.keys() & stored_keys))
        return closest.read(stored, position)


class MatrixCodec(JsonCodec):
    """Stores a `FrozenMatrix` as a list of lists."""

    def write(self, value: Any) -> Any:
        return value.rows.tolist()


class ListCodec(JsonCodec):
    """Stores frozen values of one class as a list of JSON objects."""

    def __init__(self, record: RecordCodec) -> None:
        self.record = record

    def write(self, value: Iterable[Frozen]) -> list[Any]:
        return [self.record.write(item) for item in value]

    def read(self, stored: Any, position: ReadPosition, /) -> Any:
        if not isinstance(stored, list):
            raise position.fault("must be a list")
        return [self.record.read(item, position.within(index)) for index, item in enumerate(stored)]
