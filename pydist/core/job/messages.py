"""What ranks tell one another: control messages, ballots, and the notes that a failure leaves.

A message is JSON, which is checked against a type on arrival. It is never a pickle.
"""

import json
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from pydantic import BaseModel, TypeAdapter, ValidationError

from pydist.core.errors import PydistError, RankError, explain

T = TypeVar("T")

PROTOCOL = 10
"""Raise it with any change to what ranks say to one another, or to how they cut their streams."""


def _dump_model(value: object) -> object:
    if not isinstance(value, BaseModel):
        raise TypeError(f"a {type(value).__name__} is not plain data")
    return value.model_dump(mode="json")


def encode(value: object) -> str:
    """Plain data, which may hold pydantic models, as compact JSON."""
    return json.dumps(value, separators=(",", ":"), default=_dump_model)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def checked(value: object, kind: type[T], sender: int) -> T:
    """Parsed JSON as a value of type `kind`. If it is none, the error blames rank `sender`."""
    try:
        result: T = _adapter(cast(Hashable, kind)).validate_python(value)
    except ValidationError as error:
        raise RankError(
            f"rank {sender} sent a bad message: {explain(error)}", ranks=[sender]
        ) from None
    return result


def decode(text: str | bytes, kind: type[T], sender: int) -> T:
    """Parse a message from rank `sender`, and check that it is of type `kind`."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RankError(f"rank {sender} sent a bad message: {error}", ranks=[sender]) from None
    return checked(value, kind, sender)


Votes: TypeAlias = dict[str, dict[str, int]]
"""For each topic, each distinct value as JSON, with the lowest rank that voted for it."""


def partners(rank: int, size: int) -> list[tuple[int, int]]:
    """For each exchange of a ballot, the rank that `rank` sends to and the one it receives from.

    The distance doubles each time, so after log2(size) exchanges every rank has every vote.
    """
    exchanges = (size - 1).bit_length()
    distances = (2**exchange for exchange in range(exchanges))
    return [((rank + distance) % size, (rank - distance) % size) for distance in distances]


class Ballot:
    """One rank's votes, into which those of the other ranks are then merged.

    Equal votes are kept once, so a ballot on which all agree stays small in a job of any size.
    """

    def __init__(self, rank: int) -> None:
        self.votes: Votes = {}
        self._rank = rank

    def vote(self, topic: str, value: object) -> None:
        """Set this rank's vote on a topic. Call it before any other votes are merged in."""
        self.votes[topic] = {encode(value): self._rank}

    def add(self, votes: Votes) -> None:
        """Merge in the votes that another rank has sent."""
        for topic, received in votes.items():
            lowest_voters = self.votes.setdefault(topic, {})
            for text, rank in received.items():
                lowest_voters[text] = min(rank, lowest_voters.get(text, rank))

    def tally(self, topic: str, kind: type[T]) -> dict[int, T]:
        """Each distinct vote on a topic, under the lowest rank that cast it, in rank order."""
        by_rank = sorted((rank, text) for text, rank in self.votes.get(topic, {}).items())
        return {rank: decode(text, kind, rank) for rank, text in by_rank}

    def values(self, topic: str, kind: type[T]) -> list[T]:
        """Each distinct vote on a topic, in the order of `tally`."""
        return list(self.tally(topic, kind).values())

    def require_same(self, topic: str) -> None:
        """Raise if two ranks have voted differently on a topic."""
        if len(self.votes.get(topic, ())) <= 1:
            return
        (rank, value), (other_rank, other_value), *_ = self.tally(topic, object).items()
        raise PydistError(
            f"the ranks disagree on {topic}: rank {rank} has {value}, "
            f"and rank {other_rank} has {other_value}"
        )


class FailureNote(NamedTuple):
    """Why a rank gave up a collective call. It leaves this where the other ranks can read it."""

    reason: str
    waited_for: int | None = None
    """The peer that it was waiting for, or None if the fault was its own."""
    timed_out: bool = False
    """Whether the wait timed out, as opposed to the connection closing."""


class PeerLost(Exception):
    """A peer's connection has closed, or the peer has not answered in time.

    It never reaches a user: the collective call that it ends raises a RankError in its place.
    """

    def __init__(self, peer: int, reason: str, *, timed_out: bool) -> None:
        self.note = FailureNote(reason, peer, timed_out)


class Verdict(NamedTuple):
    """The ranks at the root of a failure, and the message that says so."""

    ranks: tuple[int, ...]
    reason: str
    is_dead: bool = False
    """Whether the rank has died or left, as opposed to having stalled or raised an error."""
    timed_out: bool = False
    """Whether any of the waits that lead to the root ran out."""


def blame(rank: int, own: FailureNote, note_of: Callable[[int], FailureNote | None]) -> Verdict:
    """Find the root of a failure, by following who waited for whom.

    It begins with `own`, the note of `rank`. `note_of` fetches another rank's note. A rank that
    has left none has died, or is still stalled.
    """
    notes = {rank: own}
    note = own
    timed_out = own.timed_out
    while note.waited_for is not None and note.waited_for not in notes:
        peer = note.waited_for
        peer_note = note_of(peer)
        if peer_note is None:
            fate = "did not answer in time" if note.timed_out else "died or left"
            reason = f"rank {peer} {fate} ({note.reason})"
            return Verdict((peer,), reason, is_dead=not note.timed_out, timed_out=timed_out)
        notes[peer] = peer_note
        rank = peer
        note = peer_note
        timed_out = timed_out or note.timed_out

    if note.waited_for is None:
        return Verdict((rank,), f"rank {rank} failed: {note.reason}", timed_out=timed_out)

    # The waits form a circle: a stalled rank has woken to find that the others gave it up. It is
    # the one for which another timed out, and which did not time out itself.
    late = {
        waiter.waited_for
        for waiter in notes.values()
        if waiter.timed_out and waiter.waited_for is not None
    }
    stalled = tuple(peer for peer in sorted(late) if not notes[peer].timed_out)
    named = stalled[0] if stalled else note.waited_for
    return Verdict(stalled, f"rank {named} did not answer in time", timed_out=timed_out)
