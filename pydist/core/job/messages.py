"""Control messages between ranks: JSON, checked against a type on arrival, and never a pickle."""

import json
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from pydantic import BaseModel, TypeAdapter, ValidationError

from pydist.core.errors import PydistError, RankError, explain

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


Votes: TypeAlias = dict[str, dict[str, int]]
"""For each topic, each value as JSON, and the lowest rank that voted for it."""


def partners(rank: int, size: int) -> list[tuple[int, int]]:
    """Whom it tells and whom it hears, in each step. The distance doubles, so all hear of all."""
    distances = (2**step for step in range((size - 1).bit_length()))
    return [((rank + distance) % size, (rank - distance) % size) for distance in distances]


class Ballot:
    def __init__(self, rank: int) -> None:
        self.votes: Votes = {}
        self._rank = rank

    def vote(self, topic: str, value: object) -> None:
        self.votes[topic] = {encode(value): self._rank}

    def add(self, votes: Votes) -> None:
        for topic, theirs in votes.items():
            ours = self.votes.setdefault(topic, {})
            for text, rank in theirs.items():
                ours[text] = min(rank, ours.get(text, rank))

    def tally(self, topic: str, kind: type[T]) -> dict[int, T]:
        """Each distinct value, by the lowest rank that voted for it, in rank order."""
        ordered = sorted((rank, text) for text, rank in self.votes.get(topic, {}).items())
        return {rank: decode(text, kind, rank) for rank, text in ordered}

    def values(self, topic: str, kind: type[T]) -> list[T]:
        return list(self.tally(topic, kind).values())

    def require_same(self, topic: str) -> None:
        if len(self.votes.get(topic, ())) > 1:
            (first, a), (second, b), *_ = self.tally(topic, object).items()
            raise PydistError(
                f"the ranks disagree on {topic}: rank {first} has {a}, and rank {second} has {b}"
            )


class Note(NamedTuple):
    reason: str
    waited_for: int | None = None
    """None: the fault was this rank's own."""
    timed_out: bool = False


class Lost(Exception):
    """A peer's connection has closed, or it has not answered. `collective` makes it a RankError."""

    def __init__(self, peer: int, reason: str, *, timed_out: bool) -> None:
        self.note = Note(reason, peer, timed_out)


class Verdict(NamedTuple):
    ranks: tuple[int, ...]
    reason: str
    is_dead: bool = False


def blame(rank: int, own: Note, note_of: Callable[[int], Note | None]) -> Verdict:
    """Follow who waited for whom. A rank that left no note has died, or is still stalled."""
    notes = {rank: (note := own)}
    while (peer := note.waited_for) is not None and peer not in notes:
        if (theirs := note_of(peer)) is None:
            fate = "did not answer in time" if note.timed_out else "died or left"
            return Verdict((peer,), f"rank {peer} {fate} ({note.reason})", not note.timed_out)
        rank, notes[peer], note = peer, theirs, theirs
    if peer is None:
        return Verdict((rank,), f"rank {rank} failed: {note.reason}")
    # A circle: a stalled rank has woken to find that the others gave it up.
    late = {n.waited_for for n in notes.values() if n.timed_out and n.waited_for is not None}
    ranks = tuple(r for r in sorted(late) if not notes[r].timed_out)
    return Verdict(ranks, f"rank {ranks[0] if ranks else peer} did not answer in time")
