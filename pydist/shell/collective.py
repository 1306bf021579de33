"""A collective call: ballots and messages with a timeout, and errors that reach every rank.

The package's docstring explains how the ranks of a call agree, and how they fail together.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from pydist.copy.memory import CPU, as_array
from pydist.core.errors import PydistError, RankError
from pydist.core.job.messages import (
    Ballot,
    FailureNote,
    PeerLost,
    Votes,
    checked,
    decode,
    encode,
    partners,
)
from pydist.core.limits import MAX_MESSAGE_BYTES
from pydist.shell.connection import Connection
from pydist.shell.groups import GroupLike, resolve, session_of
from pydist.shell.identity import launched_world_size
from pydist.shell.mailbox import Mailbox
from pydist.shell.session import Session, first_line
from pydist.shell.timeouts import TIMEOUT

T = TypeVar("T")

PeerTensors: TypeAlias = Iterable[tuple[int, Tensor]]
"""Contiguous CPU tensors, each with the rank that it goes to or comes from."""
PendingMessages: TypeAlias = list[tuple[int, Work]]
"""Sends and receives that are under way, each with its peer."""

MAIN_FIRST = "main_first"
"""The call in whose body the other ranks are waiting, so that no other call can be made there."""
_CALLS_THAT_ARE_RIGHT_ALONE = frozenset(
    ["layout_of", "trace_layout", "Resharder.run", "load_checkpoint"]
)
"""These concern only this process's tensors. `load_state` is not among them, since it would give
every rank the random generators and the data position of rank 0."""

# The topics of every ballot. They are worded to follow "the ranks disagree on".
_NAME_TOPIC = "which call they are in"
_NUMBER_TOPIC = "how many calls they have made"

# gloo must know a message's size before it receives it. So JSON travels as a *head* of fixed size,
# which begins with the text's length, and then a *tail* with whatever did not fit.
_HEAD_BYTES = 1024
_LENGTH_BYTES = 8

_DATA_TAG = 0
_LONGEST_REASON = 4000


class Collective:
    """One rank's handle on a collective call, which the function `collective` gives.

    Attributes:
        group: None if the process is alone and has no group.
        name: The call's name, as errors show it.
        rank, size: This process's place in the group, and the group's size.
        timeout: For each wait.
    """

    def __init__(
        self, group: ProcessGroup | Connection | None, name: str, timeout: timedelta | None
    ) -> None:
        self.group = group
        self.name = name
        self._session: Session | None = None if group is None else session_of(group)
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()
        self.timeout = timeout or (self._session.timeout if self._session else TIMEOUT)

    @property
    def number(self) -> int:
        """The call's number, which is the same on all ranks, and on no other call of the group."""
        return self._session.call_count if self._session else 0

    @contextmanager
    def all_or_raise(self) -> Iterator[Ballot]:
        """Collective. Run the body on every rank, and then give each rank the votes of all.

        If the body raises on one rank, the others raise a RankError that quotes it.
        """
        ballot = Ballot(self.rank)
        ballot.vote(_NAME_TOPIC, self.name)
        ballot.vote(_NUMBER_TOPIC, self.number)
        try:
            yield ballot
        except KeyboardInterrupt:
            # The user wants to stop now, and a ballot would first wait for the others.
            with self.abort_on_error():
                raise
        except BaseException as error:
            ballot.vote("error", (self.rank, _reason(error)))
            try:
                self._spread_votes(ballot)
            except PeerLost as lost:
                # This rank's own error tells its user more than the loss of a peer would.
                if self._session:
                    self._session.give_up(lost.note)
            raise error

        self._spread_votes(ballot)
        reasons = dict(ballot.values("error", tuple[int, str]))
        if reasons:
            first = min(reasons)
            raise RankError(f"rank {first} failed in {self.name}: {reasons[first]}", ranks=reasons)
        ballot.require_same(_NAME_TOPIC)
        ballot.require_same(_NUMBER_TOPIC)

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """If the body raises, close this rank's connections, so that its peers stop waiting.

        This is for code in which peers wait for this rank's bytes, and not for its vote.
        """
        try:
            yield
        except BaseException as error:
            # `collective` deals with a lost peer, as the call ends.
            if self._session and not isinstance(error, PeerLost):
                self._session.give_up(FailureNote(_reason(error)))
            raise

    @contextmanager
    def all_or_refuse(self, kind: type[Exception] = PydistError) -> Iterator[Ballot]:
        """As `all_or_raise`, but a `PydistError` on any rank is raised as `kind` on all."""
        with self.all_or_raise() as ballot:
            try:
                yield ballot
            except PydistError as error:
                ballot.vote("refusal", str(error))
        refusals = ballot.values("refusal", str)
        if refusals:
            raise kind(refusals[0])

    def gather(self, value: object, kind: type[T]) -> list[T]:
        """Collective. Every rank's value, in rank order. It is plain data of type `kind`."""
        with self.all_or_raise() as ballot:
            # The rank is part of the vote, since a ballot keeps equal votes only once.
            ballot.vote("value", (self.rank, value))
        votes = ballot.tally("value", tuple[int, object])
        if list(votes) != list(range(self.size)):
            raise RankError(f"only {len(votes)} of {self.size} ranks gave a value in {self.name}")
        return [checked(value, kind, rank) for rank, (_, value) in votes.items()]

    def post(self, messages: PeerTensors, *, send: bool) -> PendingMessages:
        """Begin to send tensors, or to receive into them. Hot: a sync calls it in every round."""
        pending = []
        for peer, tensor in messages:
            assert self._session is not None
            try:
                gloo = self._session.gloo
                begin = gloo.send if send else gloo.recv
                pending.append((peer, begin([tensor], peer, _DATA_TAG)))
            except RuntimeError as error:
                raise PeerLost(peer, first_line(error), timed_out=False) from error
        return pending

    def wait(self, pending: PendingMessages) -> None:
        """Wait for what `post` has begun. Raises PeerLost if a peer is gone or late."""
        for peer, work in pending:
            began = time.monotonic()
            try:
                work.wait(self.timeout)
            except RuntimeError as error:
                # gloo raises the same type for a timeout as for a closed connection.
                timed_out = time.monotonic() - began > 0.99 * self.timeout.total_seconds()
                raise PeerLost(peer, first_line(error), timed_out=timed_out) from error

    def swap(self, sends: PeerTensors, receives: PeerTensors) -> None:
        """Send some tensors and receive others, and wait for all of them."""
        pending = self.post(receives, send=False)
        pending += self.post(sends, send=True)
        self.wait(pending)

    def broadcast(self, data: Tensor, root: int) -> None:
        """Collective. Fill `data` from `root`'s. Each exchange doubles the ranks that have it."""
        position = (self.rank - root) % self.size  # The root's is 0.
        for exchange in range((self.size - 1).bit_length()):
            holders = 2**exchange  # The positions below this have the data.
            if position < holders and position + holders < self.size:
                receiver = (self.rank + holders) % self.size
                self.swap([(receiver, data)], [])
            elif holders <= position < 2 * holders:
                sender = (self.rank - holders) % self.size
                self.swap([], [(sender, data)])

    def exchange(
        self, sends: Mapping[int, object], sources: Iterable[int], kind: type[T]
    ) -> dict[int, T]:
        """Send plain data to some ranks, and return a value of type `kind` from each source."""
        frames = {peer: _frame(value) for peer, value in sends.items()}
        heads = {peer: torch.zeros(_HEAD_BYTES, dtype=torch.uint8, device=CPU) for peer in sources}
        own_heads = [(peer, frame[:_HEAD_BYTES]) for peer, frame in frames.items()]
        self.swap(own_heads, heads.items())

        lengths = {}
        tails = {}
        for peer, head in heads.items():
            lengths[peer] = _announced_length(head, peer)
            tail_bytes = _LENGTH_BYTES + lengths[peer] - _HEAD_BYTES
            if tail_bytes > 0:
                tails[peer] = head.new_zeros(tail_bytes)
        own_tails = [
            (peer, frame[_HEAD_BYTES:])
            for peer, frame in frames.items()
            if len(frame) > _HEAD_BYTES
        ]
        self.swap(own_tails, tails.items())

        values = {}
        for peer, head in heads.items():
            received = as_array(head).tobytes()
            if peer in tails:
                received += as_array(tails[peer]).tobytes()
            text = received[_LENGTH_BYTES : _LENGTH_BYTES + lengths[peer]]
            values[peer] = decode(text, kind, peer)
        return values

    def _spread_votes(self, ballot: Ballot) -> None:
        """Pass the votes around until every rank has all of them."""
        session = self._session
        if session is None or self.size == 1:
            return
        with self.abort_on_error():
            mailbox = session.mailbox
            for exchange, (receiver, sender) in enumerate(partners(self.rank, self.size)):
                ballot.add(self._swap_votes(ballot.votes, mailbox, exchange, receiver, sender))
            if mailbox:
                mailbox.end_ballot()
            else:
                session.mailbox = Mailbox(self.rank, self.size, self.exchange)
        # Ranks that have got out of step raise once, and then count alike.
        session.call_count = max(ballot.values(_NUMBER_TOPIC, int))

    def _swap_votes(
        self, votes: Votes, mailbox: Mailbox | None, exchange: int, receiver: int, sender: int
    ) -> Votes:
        """Send the votes so far, and return the sender's. gloo carries what the mailbox cannot."""
        is_posted = False
        fetched = b""
        if mailbox:
            is_posted = mailbox.post(exchange, encode(votes).encode())
            fetched = mailbox.fetch(exchange, self.timeout)

        sends = {} if is_posted else {receiver: votes}
        if not fetched:
            return self.exchange(sends, [sender], Votes)[sender]
        if sends:
            self.exchange(sends, [], Votes)
        return decode(fetched, Votes, sender)


def _reason(error: BaseException) -> str:
    """An error as the other ranks quote it."""
    return f"{type(error).__name__}: {error}"[:_LONGEST_REASON]


def _frame(value: object) -> Tensor:
    """A value's length and JSON, padded to fill at least a head."""
    text = encode(value).encode()
    if len(text) > MAX_MESSAGE_BYTES:
        raise PydistError(f"a message is over the limit of {MAX_MESSAGE_BYTES} bytes")
    frame = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return torch.frombuffer(bytearray(frame.ljust(_HEAD_BYTES)), dtype=torch.uint8)


def _announced_length(head: Tensor, peer: int) -> int:
    """The length of the JSON that a head begins, checked before any memory is taken for it."""
    length = int.from_bytes(as_array(head)[:_LENGTH_BYTES].data, "little")
    if length > MAX_MESSAGE_BYTES:
        raise RankError(
            f"rank {peer} announced {length} bytes, over the limit of {MAX_MESSAGE_BYTES}",
            ranks=[peer],
        )
    return length


@contextmanager
def collective(
    group: GroupLike | None, name: str, timeout: timedelta | None = None
) -> Iterator[Collective]:
    """Enter a call that all the ranks of a group make. Calls may nest.

    It first waits for the calls that were started on the group, and opens the group's session if
    need be. A peer that is lost within the block becomes a RankError, which names the rank at the
    root of the failure.

    Args:
        group: By default the default process group.
        name: The call's name, which must be the same on all ranks.
        timeout: For each wait; by default the group's own.
    """
    resolved = resolve(group)
    call = Collective(resolved, name, timeout)
    if resolved is None:
        _require_job_of_one(name)
    if resolved is None or call.size == 1:
        yield call
        return

    session = session_of(resolved)
    session.queue.wait()
    if not session.lock.acquire(blocking=False):
        raise PydistError(
            f"{name} was called while another thread is in a collective call on the same group; "
            "give each thread a group of its own"
        )
    session.open_calls.append(name)
    try:
        outer_calls = session.open_calls[:-1]
        if MAIN_FIRST in outer_calls:
            raise PydistError(
                f"{name} needs all ranks, and inside main_first the others are waiting"
            )
        if not outer_calls:
            session.call_count += 1
        _open(session, call)
        yield call
    except PeerLost as lost:
        is_noted = session.give_up(lost.note)
        verdict = session.find_root_of_failure(lost.note, is_noted)
        raise _rank_error(
            f"in {name}, {verdict.reason}",
            verdict.ranks,
            timed_out=verdict.timed_out or lost.note.timed_out,
        ) from lost.__cause__
    finally:
        session.open_calls.pop()
        session.lock.release()


def _open(session: Session, call: Collective) -> None:
    """Open the session for a call. torch's errors become a RankError too."""
    try:
        session.open(call.timeout)
    except RuntimeError as error:
        message = f"the ranks could not meet for {call.name}: {error}"
        if isinstance(error, RankError):
            raise _rank_error(message, error.ranks, timed_out=error.timed_out) from error
        raise RankError(message) from error


def _rank_error(message: str, ranks: Iterable[int], *, timed_out: bool) -> RankError:
    make_error = RankError.timeout if timed_out else RankError
    return make_error(message, ranks=ranks)


def _require_job_of_one(name: str) -> None:
    """Refuse a call with no group in a larger job, where each rank would act for the whole job."""
    if name in _CALLS_THAT_ARE_RIGHT_ALONE:
        return
    job_size = launched_world_size()
    if job_size > 1:
        raise PydistError(
            f"the job has {job_size} ranks but no process group, so {name} would not reach the "
            "others; call pydist.init_process_group first, or pass group='alone' if this process "
            "is meant to act by itself"
        )
