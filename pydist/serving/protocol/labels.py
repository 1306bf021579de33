"""An update's version: what a user may give, how it travels, and what an engine is labelled with.

An engine stamps each sample with its label, and trainers tell by that how old a sample is. So the
label must change whenever the weights do, and must be something that the engine can carry.
"""

import operator
from contextlib import suppress
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, PlainSerializer

from pydist.core.errors import PydistError

MOST_CHARACTERS = 256
"""Engines copy the label into every batch of outputs."""

_DIGITS = "digits"


def checked_version(version: Any) -> int | str | None:
    """A user's version as a plain int or str. One that an engine could not carry is refused."""
    if version is None:
        return None
    if not isinstance(version, bool):
        # A step counter may be a numpy integer, or a tensor of one.
        with suppress(TypeError):
            version = int(operator.index(version))

    if type(version) is int:
        # The text is not made first, since Python refuses to print a huge integer.
        if abs(version) >= 10**MOST_CHARACTERS:
            raise PydistError(f"version has over {MOST_CHARACTERS} digits; give a shorter one")
        return version

    # The slice makes a plain string of an instance of a subclass.
    text = str(version)[:]
    if not 0 < len(text) <= MOST_CHARACTERS:
        raise PydistError(
            f"version must have from 1 to {MOST_CHARACTERS} characters, not {len(text)}; "
            "give a step's number or a short name"
        )
    if not text.isprintable():
        raise PydistError(f"version must be printable text on one line, not {text!a}")
    return text


def label_of(version: int | str | None, update: str) -> int | str:
    """What an engine reports after an update. One with no version gets a label of its own."""
    return f"unversioned-{update}" if version is None else version


def _sent(version: int | str | None) -> object:
    """vLLM passes replies between its processes as msgpack, and dies of an integer over 64 bits."""
    if isinstance(version, int) and not -(2**63) <= version < 2**63:
        return {_DIGITS: str(version)}
    return version


def _received(value: object) -> int | str | None:
    if isinstance(value, dict) and list(value) == [_DIGITS]:
        value = int(str(value[_DIGITS]))
    return checked_version(value)


SentVersion: TypeAlias = Annotated[
    int | str | None, BeforeValidator(_received), PlainSerializer(_sent)
]
"""A version in an order or a status."""
