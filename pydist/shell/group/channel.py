"""How ranks agree: small messages over gloo, with a deadline, and with errors passed to all.

It is built on sends and receives, whose waits have timeouts of their own and which cannot be
confused with the user's collectives.
"""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.distributed import Work

from pydist.core.errors import PydistError, RankError
from pydist.shell.group.groups import TIMEOUT, Group, first_line, on_host, resolve
from pydist.shell.group.pickling import announced_bytes, object_to_tensor, tensor_to_object

H = TypeVar("H", bound=Hashable)
Messages: TypeAlias = Iterable[tuple[int, Tensor]]
"""Peers, and contiguous CPU tensors."""
Pending: TypeAlias = list[tuple[int, Work]]

_TAG = 0x70796469
_UNANSWERED_TAG = _TAG + 1
_FIRST_MESSAGE_BYTES = 512


class Ballot:
    """Each rank votes on topics, and then sees every distinct vote."""

    def __init__(self) -> None:
        self.votes: dict[tuple[str, Any], int] = {}
        self._mine: dict[str, Hashable] = {}

    def vote(self, topic: str, value: Hashable) -> None:
        self._mine[topic] = value

    def tally(self, topic: str) -> dict[Any, int]:
        """Each value, and the lowest rank that voted for it, in the order of those ranks."""
        ordered = sorted(self.votes.items(), key=lambda vote: vote[1])
        return {value: rank for (its_topic, value), rank in ordered if its_topic == topic}

    def require_same(self, topic: str) -> None:
        if len(tally := self.tally(topic)) > 1:
            (a, first), (b, second), *_ = tally.items()
            raise PydistError(
                f"the ranks disagree on {topic}: rank {first} has {a}, and rank {second} has {b}"
            )


class Channel:
    """With no timeout, waits last as long as the group's own."""

    def __init__(self, group: Group | None, timeout: timedelta | None = None) -> None:
        self.group = resolve(group)
        self.rank, self.size = (self.group.rank(), self.group.size()) if self.group else (0, 1)
        self.timeout = timeout
        if self.group and self.size > 1:
            with self._blaming("another rank"):
                self._host = on_host(self.group, timeout or TIMEOUT)
            if self._host is not self.group:
                self.timeout = timeout or TIMEOUT

    @contextmanager
    def _blaming(self, who: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankError(
                f"{who} died, failed or did not answer in time; the process group is no longer "
                f"usable ({first_line(error)})"
            ) from error

    def post(self, messages: Messages, *, send: bool) -> Pending:
        pending = []
        for peer, tensor in messages:
            with self._blaming(f"rank {peer}"):
                start = self._host.send if send else self._host.recv
                pending.append((peer, start([tensor], peer, _TAG)))
        return pending

    def wait(self, pending: Pending) -> None:
        for peer, work in pending:
            with self._blaming(f"rank {peer}"):
                work.wait(self.timeout or timedelta(0))

    def swap(self, sends: Messages, receives: Messages) -> None:
        self.wait(self.post(receives, send=False) + self.post(sends, send=True))

    def broadcast(self, data: Tensor, root: int) -> None:
        """Fill `data` from `root`'s. Each step doubles the number of ranks that have it."""
        place = (self.rank - root) % self.size
        for distance in (2**step for step in range((self.size - 1).bit_length())):
            if place < distance and place + distance < self.size:
                self.swap([((self.rank + distance) % self.size, data)], [])
            elif distance <= place < 2 * distance:
                self.swap([], [((self.rank - distance) % self.size, data)])

    def sever(self) -> None:
        """Close gloo's connections: no peer then waits for this rank, and no receive lands late."""
        for peer in set(range(self.size)) - {self.rank}:
            with suppress(RuntimeError):
                nothing = torch.empty(1, device="cpu")
                self._host.recv([nothing], peer, _UNANSWERED_TAG).wait(timedelta(milliseconds=1))

    def _pass_on(self, obj: object, to: int, source: int) -> Any:
        """Send one object and receive another. A short one takes a single message."""
        data = object_to_tensor(obj)
        head, theirs = torch.zeros((2, _FIRST_MESSAGE_BYTES), dtype=torch.uint8, device="cpu")
        head[: len(data)] = data[: len(head)]
        self.swap([(to, head)], [(source, theirs)])
        rest = theirs.new_empty(max(announced_bytes(theirs) - len(head), 0))
        self.swap(
            [(to, data[len(head) :])] * (len(data) > len(head)), [(source, rest)] * bool(len(rest))
        )
        return tensor_to_object(torch.cat([theirs, rest]))

    def _count(self, ballot: Ballot) -> None:
        """Spread the votes by doubling distances: every rank has all after log2(size) steps."""
        votes = ballot.votes = dict.fromkeys(ballot._mine.items(), self.rank)
        try:
            for step in range((self.size - 1).bit_length()):
                to, source = ((self.rank + sign * 2**step) % self.size for sign in (1, -1))
                for vote, rank in self._pass_on(votes, to, source).items():
                    votes[vote] = min(rank, votes.get(vote, rank))
        except BaseException:
            self.sever()
            raise

    @contextmanager
    def together(self, step: str) -> Iterator[Ballot]:
        """All ranks run the body. If it raises on one, the others raise RankError quoting it."""
        ballot = Ballot()
        ballot.vote("which call they are in", step)
        try:
            yield ballot
        except BaseException as error:
            ballot.vote("error", f"{type(error).__name__}: {error}")
            if not isinstance(error, KeyboardInterrupt):
                with suppress(RankError):
                    self._count(ballot)
            raise
        self._count(ballot)
        for message, rank in ballot.tally("error").items():
            raise RankError(f"rank {rank} failed in {step}: {message}")
        ballot.require_same("which call they are in")

    def gather(self, step: str, value: H) -> list[H]:
        """Every rank's value, by rank."""
        with self.together(step) as ballot:
            ballot.vote("value", (self.rank, value))
        return [value for _, value in ballot.tally("value")]
