"""Stored forms that are written down key by key, so that renaming a field changes no format."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from pydist.core.errors import PydistError, repeated, some
from pydist.core.values import Frozen, arguments_of


def json_object(text: str | bytes, what: str) -> dict[str, Any]:
    """Parse a JSON object, with or without a byte-order mark."""
    try:
        value = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise PydistError(f"{what} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise PydistError(f"{what} must hold a JSON object, not a {type(value).__name__}")
    return value


class Place(NamedTuple):
    """Where a reader is in a text."""

    version: int
    path: tuple[object, ...] = ()

    def within(self, *keys: object) -> "Place":
        return Place(self.version, (*self.path, *keys))

    def fault(self, reason: str) -> PydistError:
        where = ".".join(map(str, self.path))
        return PydistError(f"{where}: {reason}" if where else reason)


class Codec:
    """Stores a value as it is. The class that it belongs to validates what is read."""

    def write(self, value: Any) -> Any:
        return value

    def read(self, stored: Any, place: Place) -> Any:
        return stored


class Pairs(Codec):
    """A map as a list of pairs, whose order no tool changes. Version 1 wrote an object."""

    def write(self, value: Mapping[str, object] | None) -> Any:
        return None if value is None else list(value.items())

    def read(self, stored: Any, place: Place) -> Any:
        if stored is None or place.version == 1:
            return stored
        if not isinstance(stored, list) or not all(
            isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str)
            for pair in stored
        ):
            raise place.fault("must be a list of [name, value] pairs")
        if twice := repeated(name for name, _ in stored):
            raise place.fault(f"lists {some(twice)} more than once")
        return dict(stored)


class Key(NamedTuple):
    """What stands under one key of a record."""

    argument: str
    codec: Codec = Codec()
    unless: object = ...
    """A default that is not written, so that a reader without this key can open the rest."""


def pairs(argument: str) -> Key:
    return Key(argument, Pairs())


class Record(Codec):
    """A value as a JSON object. An absent key takes its argument's default."""

    def __init__(self, kind: type[Frozen], keys: Mapping[str, Key]) -> None:
        self.kind, self.keys = kind, keys

    def write(self, value: Frozen) -> dict[str, Any]:
        arguments = arguments_of(value)
        return {
            name: key.codec.write(arguments[key.argument])
            for name, key in self.keys.items()
            if key.unless is ... or arguments[key.argument] != key.unless
        }

    def read(self, stored: Any, place: Place) -> Any:
        if not isinstance(stored, dict):
            raise place.fault("must be a JSON object")
        arguments = {}
        for name, value in stored.items():
            if (key := self.keys.get(name)) is None:
                raise place.within(name).fault(f"is not one of {', '.join(self.keys)}")
            arguments[key.argument] = key.codec.read(value, place.within(name))
        try:
            return self.kind.model_validate(arguments)
        except ValidationError as error:
            first = error.errors()[0]
            names: dict[object, str] = {key.argument: name for name, key in self.keys.items()}
            path = [names.get(step, step) for step in first["loc"][:1]] + list(first["loc"][1:])
            raise place.within(*path).fault(first["msg"].removeprefix("Value error, ")) from error


class OneOf(Codec):
    """One of several records. A stored object is the one with which it shares the most keys."""

    def __init__(self, *records: Record) -> None:
        self.records = records

    def write(self, value: Frozen) -> dict[str, Any]:
        return next(r for r in self.records if type(value) is r.kind).write(value)

    def read(self, stored: Any, place: Place) -> Any:
        given = stored.keys() if isinstance(stored, dict) else set()
        return max(self.records, key=lambda r: len(r.keys.keys() & given)).read(stored, place)


class Rows(Codec):
    """A matrix as a list of lists."""

    def write(self, value: Any) -> Any:
        return value.rows.tolist()


class Each(Codec):
    """A list of records."""

    def __init__(self, record: Record) -> None:
        self.record = record

    def write(self, value: Iterable[Frozen]) -> list[Any]:
        return [self.record.write(item) for item in value]

    def read(self, stored: Any, place: Place) -> Any:
        if not isinstance(stored, list):
            raise place.fault("must be a list")
        return [self.record.read(item, place.within(at)) for at, item in enumerate(stored)]
