"""Each rank votes on topics, and then sees every distinct vote."""

from typing import TypeAlias, TypeVar

from pydist.core.errors import PydistError
from pydist.core.job.messages import decode, encode

T = TypeVar("T")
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
