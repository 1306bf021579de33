"""Control messages between ranks: JSON, checked against a type on arrival, and never a pickle."""

import json
from collections.abc import Hashable
from functools import cache
from typing import Any, TypeVar, cast

from pydantic import BaseModel, TypeAdapter, ValidationError

from pydist.core.errors import RankError, explain

T = TypeVar("T")

PROTOCOL = 7
"""Raise it with any change to what ranks say to one another, or to how they cut their streams."""


def _plain(value: object) -> object:
    if not isinstance(value, BaseModel):
        raise TypeError(f"a {type(value).__name__} is not plain data")
    return value.model_dump(mode="json")


def encode(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=_plain)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def checked(value: object, kind: type[T], sender: int) -> T:
    try:
        result: T = _adapter(cast(Hashable, kind)).validate_python(value)
    except ValidationError as error:
        raise RankError(
            f"rank {sender} sent a bad message: {explain(error)}", ranks=[sender]
        ) from None
    return result


def decode(text: str | bytes, kind: type[T], sender: int) -> T:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RankError(f"rank {sender} sent a bad message: {error}", ranks=[sender]) from None
    return checked(value, kind, sender)
