"""One collective call: ballots and messages with a deadline, and errors that reach every rank."""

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
from pydist.core.job.ballot import Ballot, Votes, partners
from pydist.core.job.blame import Lost, Note
from pydist.core.job.messages import checked, decode, encode
from pydist.core.limits import MAX_MESSAGE_BYTES
from pydist.shell.connection import Connection
from pydist.shell.groups import Group, resolve, session_of
from pydist.shell.identity import launched_world_size
from pydist.shell.mailbox import Mailbox
from pydist.shell.session import Session, first_line
from pydist.shell.timeouts import TIMEOUT

T = TypeVar("T")
Messages: TypeAlias = Iterable[tuple[int, Tensor]]
"""Peers, and contiguous CPU tensors."""
Pending: TypeAlias = list[tuple[int, Work]]

TAKING_TURNS = "main_first"
_STEPS_THAT_ARE_RIGHT_ALONE = frozenset(
    ["layout_of", "trace_layout", "Resharder.run", "load_checkpoint"]
)
"""These concern only this process's tensors. `load_state` is not among them, since it would give
every rank the random generators and the data position of rank 0."""
_HEAD_BYTES = 1024
_LENGTH_BYTES = 8
_LONGEST_REASON = 4000
_CALL, _COUNT = "which call they are in", "how many calls they have made"


def _reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:_LONGEST_REASON]


class Collective:
    """Get one with `collective`."""

    def __init__(
        self, group: ProcessGroup | Connection | None, step: str, timeout: timedelta | None
    ) -> None:
        self.group, self.step = group, step
        self._session: Session | None = None if group is None else session_of(group)
        self.rank, self.size = (group.rank(), group.size()) if group is not None else (0, 1)
        self.timeout = timeout or (self._session.timeout if self._session else TIMEOUT)

    @property
    def call(self) -> int:
        """The same on all ranks, and on no other call of the group."""
        return self._session.calls if self._session else 0

    def post(self, messages: Messages, *, send: bool) -> Pending:
        pending = []
        for peer, tensor in messages:
            assert self._session is not None
            try:
                gloo = self._session.gloo
                pending.append((peer, (gloo.send if send else gloo.recv)([tensor], peer, 0)))
            except RuntimeError as error:
                raise Lost(peer, first_line(error), timed_out=False) from error
        return pending

    def wait(self, pending: Pending) -> None:
        for peer, work in pending:
            began = time.monotonic()
            try:
                work.wait(self.timeout)
            except RuntimeError as error:
                is_late = time.monotonic() - began > 0.99 * self.timeout.total_seconds()
                raise Lost(peer, first_line(error), timed_out=is_late) from error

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

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """Where peers wait for this rank's bytes and not for its vote, tell them at once."""
        try:
            yield
        except BaseException as error:
            if self._session and not isinstance(error, Lost):
                self._session.give_up(Note(_reason(error)))
            raise

    def exchange(
        self, sends: Mapping[int, object], sources: Iterable[int], kind: type[T]
    ) -> dict[int, T]:
        """Send plain data to some ranks, and get that of others. A little takes one message."""
        wholes = {}
        for peer, value in sends.items():
            if len(text := encode(value).encode()) > MAX_MESSAGE_BYTES:
                raise PydistError(f"a message is over the limit of {MAX_MESSAGE_BYTES} bytes")
            whole = (len(text).to_bytes(_LENGTH_BYTES, "little") + text).ljust(_HEAD_BYTES)
            wholes[peer] = torch.frombuffer(bytearray(whole), dtype=torch.uint8)
        heads = {peer: torch.zeros(_HEAD_BYTES, dtype=torch.uint8, device=CPU) for peer in sources}
        self.swap([(peer, data[:_HEAD_BYTES]) for peer, data in wholes.items()], heads.items())
        sizes, tails = {}, {}
        for peer, head in heads.items():
            size = sizes[peer] = int.from_bytes(as_array(head)[:_LENGTH_BYTES].data, "little")
            if size > MAX_MESSAGE_BYTES:
                raise RankError(
                    f"rank {peer} announced {size} bytes, over the limit of {MAX_MESSAGE_BYTES}",
                    ranks=[peer],
                )
            tails[peer] = head.new_zeros(max(_LENGTH_BYTES + size - _HEAD_BYTES, 0))
        self.swap(
            [(peer, x[_HEAD_BYTES:]) for peer, x in wholes.items() if len(x) > _HEAD_BYTES],
            [(peer, tail) for peer, tail in tails.items() if len(tail)],
        )
        texts = {p: as_array(heads[p]).tobytes() + as_array(tails[p]).tobytes() for p in heads}
        return {p: decode(text[_LENGTH_BYTES:][: sizes[p]], kind, p) for p, text in texts.items()}

    def _count(self, ballot: Ballot) -> None:
        """Spread the votes until every rank has all of them."""
        if (session := self._session) is None or self.size == 1:
            return
        with self.abort_on_error():
            mailbox = session.mailbox
            for step, (to, source) in enumerate(partners(self.rank, self.size)):
                is_posted = mailbox and mailbox.post(step, encode(ballot.votes).encode())
                text = mailbox.fetch(step, self.timeout) if mailbox else b""
                sends, sources = {} if is_posted else {to: ballot.votes}, [] if text else [source]
                got = self.exchange(sends, sources, Votes) if sends or sources else {}
                ballot.add(decode(text, Votes, source) if text else got[source])
            if mailbox:
                mailbox.end_ballot()
            else:
                session.mailbox = Mailbox(self.rank, self.size, self.exchange)
        # Ranks that have got out of step raise once, and then count alike.
        session.calls = max(ballot.values(_COUNT, int))

    @contextmanager
    def all_or_raise(self) -> Iterator[Ballot]:
        """All ranks run the body. If it raises on one, the others raise RankError quoting it."""
        ballot = Ballot(self.rank)
        ballot.vote(_CALL, self.step)
        ballot.vote(_COUNT, self.call)
        try:
            yield ballot
        except KeyboardInterrupt:
            with self.abort_on_error():
                raise
        except BaseException as error:
            ballot.vote("error", (self.rank, _reason(error)))
            try:
                self._count(ballot)
            except Lost as lost:
                if self._session:
                    self._session.give_up(lost.note)
            raise error
        self._count(ballot)
        if errors := dict(ballot.values("error", tuple[int, str])):
            first = min(errors)
            raise RankError(f"rank {first} failed in {self.step}: {errors[first]}", ranks=errors)
        ballot.require_same(_CALL)
        ballot.require_same(_COUNT)

    def gather(self, value: object, kind: type[T]) -> list[T]:
        """Every rank's value, by rank."""
        with self.all_or_raise() as ballot:
            ballot.vote("value", (self.rank, value))
        values = ballot.tally("value", tuple[int, object])
        if list(values) != list(range(self.size)):
            raise RankError(f"only {len(values)} of {self.size} ranks gave a value in {self.step}")
        return [checked(value, kind, rank) for rank, (_, value) in values.items()]


def _require_job_of_one(step: str) -> None:
    """With no group, a call would stand for the whole job on each of its ranks."""
    if step in _STEPS_THAT_ARE_RIGHT_ALONE:
        return
    job_size = launched_world_size()
    if job_size > 1:
        raise PydistError(
            f"the job has {job_size} ranks but no process group, so {step} would not reach the "
            "others; call pydist.init_process_group first, or pass group='alone' if this process "
            "is meant to act by itself"
        )


@contextmanager
def collective(
    group: Group | None, step: str, timeout: timedelta | None = None
) -> Iterator[Collective]:
    """A call that all ranks make. With no timeout, waits last as long as the group's own."""
    channel = Collective(resolved := resolve(group), step, timeout)
    if resolved is None:
        _require_job_of_one(step)
    if resolved is None or channel.size == 1:
        yield channel
        return
    session = session_of(resolved)
    session.turns.wait()
    if not session.lock.acquire(blocking=False):
        raise PydistError(
            f"{step} was called while another thread is in a collective call on the same group; "
            "give each thread a group of its own"
        )
    session.steps.append(step)
    try:
        if TAKING_TURNS in session.steps[:-1]:
            raise PydistError(
                f"{step} needs all ranks, and inside main_first the others are waiting"
            )
        session.calls += len(session.steps) == 1
        try:
            session.open(channel.timeout)
        except RuntimeError as error:
            ranks = getattr(error, "ranks", ())
            raise RankError(f"the ranks could not meet for {step}: {error}", ranks=ranks) from error
        yield channel
    except Lost as lost:
        verdict = session.judge(lost.note, session.give_up(lost.note))
        raise RankError(f"in {step}, {verdict.reason}", ranks=verdict.ranks) from lost.__cause__
    finally:
        session.steps.pop()
        session.lock.release()
