"""How the live ranks of a group find one another in a store that may hold anything from before.

A store can outlive its ranks, as torchrun's does over a restart. So a meeting trusts nothing that
was there before it began:

1. Rank 0 draws a new token, and writes a *call* with that token and its terms.
2. Each other rank writes an *answer* to every call that it sees, with a nonce of its own.
3. Once all have answered its token, rank 0 writes each of them a *go-ahead*, which repeats that
   rank's nonce and the token. A rank goes on only when it sees both.

The ranks then use only keys that begin with the token, which no dead process has written.

Calls and answers are "VERSION TOKEN JSON". The first two words are the same in every version of the
protocol, so that ranks with different releases of pydist can say so.
"""

import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch.distributed as dist

from pydist.core.errors import PydistError, RankError, abbreviate
from pydist.core.job.messages import PROTOCOL, decode, encode
from pydist.shell.stores import PathEnds, ends_towards_store, is_loopback, peek
from pydist.shell.timeouts import polling, wait_until

_REFUSAL_SECONDS = 2.0
"""How long rank 0 waits for the others to read why it has refused the meeting."""


class MeetingTerms(NamedTuple):
    """What all the ranks of a meeting must have alike."""

    world_size: int
    job: str | None = None
    """The launcher's name for the job, if it gives one."""
    key_fingerprint: str | None = None


class Meeting(NamedTuple):
    """What a rank knows once all have met."""

    store: dist.Store
    """A part of the store that nobody has used."""
    address: str | None
    """This host's address, on the interface by which the ranks reach the master."""
    shares_a_gpu: bool
    """Whether any two ranks use the same GPU."""
    token: str = ""
    """Rank 0 draws a new one for each meeting."""


class _Answer(NamedTuple):
    nonce: str
    master_address: str | None
    """The address by which this rank reached the store, unless that is loopback."""
    gpu: str | None


class _GoAhead(NamedTuple):
    nonce: str
    """The nonce of the rank that is to go ahead, followed by the token."""
    master_address: str | None
    shares_a_gpu: bool
    refusal: str | None
    """Why the ranks cannot work together, if they cannot."""


def meet(
    store: dist.Store,
    rank: int,
    terms: MeetingTerms,
    timeout: timedelta,
    *,
    gpu: str | None = None,
    size_may_change: bool = False,
) -> Meeting:
    """Collective. Wait until all the ranks are here.

    Args:
        store: One that all the ranks reach.
        rank: This process's.
        terms: What this rank expects of the others.
        timeout: For the whole meeting.
        gpu: The identity of this rank's GPU, to learn whether two ranks share one.
        size_may_change: A call for another world size is a leftover, and not a mistake.

    Raises:
        PydistError: The ranks' terms or versions differ, or this rank is taken.
        RankError: Not all ranks came in time.
    """
    ends = ends_towards_store(store)
    deadline = time.monotonic() + timeout.total_seconds()
    master_address = None if ends is None or is_loopback(ends.remote) else ends.remote
    own_answer = _Answer(secrets.token_hex(8), master_address, gpu)

    board = dist.PrefixStore("pydist/meeting", store)
    if rank == 0:
        token, go_ahead = _call_others(board, terms, own_answer, deadline)
    else:
        accepts = partial(_accepts, terms, size_may_change=size_may_change)
        token, go_ahead = _answer_calls(board, rank, own_answer, deadline, accepts)
    if go_ahead.refusal:
        raise PydistError(go_ahead.refusal)

    fresh_store = dist.PrefixStore(f"pydist/{token}", store)
    return Meeting(fresh_store, _own_address(ends, go_ahead), go_ahead.shares_a_gpu, token)


def _own_address(ends: PathEnds | None, go_ahead: _GoAhead) -> str | None:
    """The address at which the other ranks can reach this one."""
    if ends is None:
        return None
    if not is_loopback(ends.remote):
        return ends.local
    # A master may know itself by a loopback name, and must then use the address that others use.
    # If all of them came by loopback, that is the only address to listen on.
    return go_ahead.master_address or ends.remote


def _words(message: str) -> tuple[str, str, str]:
    """The version, the token and the JSON of a call or an answer. A missing part is empty."""
    version, _, rest = message.partition(" ")
    token, _, text = rest.partition(" ")
    return version, token, text


def _call_others(
    board: dist.Store, terms: MeetingTerms, own_answer: _Answer, deadline: float
) -> tuple[str, _GoAhead]:
    """Rank 0's side of a meeting. Returns the token, and what it told the others."""
    token = secrets.token_hex(8)
    others = range(1, terms.world_size)
    _wait_for_answers(board, token, terms, deadline)

    answers = {0: own_answer}
    refusal = None
    messages = board.multi_get([f"answer/{rank}" for rank in others]) if others else []
    for rank, message in zip(others, messages, strict=True):
        version, _, text = _words(message.decode(errors="replace"))
        if version == str(PROTOCOL):
            answers[rank] = decode(text, _Answer, rank)
        else:
            refusal = _other_version(f"rank {rank}", version)

    addresses = (answer.master_address for answer in answers.values())
    master_address = next(filter(None, addresses), None)
    gpus = [answer.gpu for answer in answers.values() if answer.gpu]
    shares_a_gpu = len(set(gpus)) < len(gpus)
    go_ahead = _GoAhead(own_answer.nonce, master_address, shares_a_gpu, refusal)
    for rank in answers.keys() - {0}:
        board.set(f"go/{rank}", encode(go_ahead._replace(nonce=answers[rank].nonce + token)))

    if refusal:
        # The store ends with this call if it is refused, so the others must have read why.
        wait_until(
            lambda: board.add(f"{token}/refused", 0) == len(answers) - 1,
            time.monotonic() + _REFUSAL_SECONDS,
        )
    return token, go_ahead


def _wait_for_answers(board: dist.Store, token: str, terms: MeetingTerms, deadline: float) -> None:
    """Keep the call up until every rank has answered it. Raises RankError at the deadline."""

    def has_answered(rank: int) -> bool:
        _, answered_token, _ = _words(peek(board, f"answer/{rank}"))
        return answered_token == token

    board.set("call", f"{PROTOCOL} {token} {encode(terms)}")
    # Each look stops at the first rank that is absent, so a large job does not flood the store.
    next_rank = 1
    for _ in polling(deadline):
        while next_rank < terms.world_size and has_answered(next_rank):
            next_rank += 1
        if next_rank == terms.world_size:
            break
    board.set("call", "")

    absent = [rank for rank in range(next_rank, terms.world_size) if not has_answered(rank)]
    if absent:
        raise RankError.timeout(f"rank {abbreviate(absent)} did not answer in time", ranks=absent)


def _answer_calls(
    board: dist.Store,
    rank: int,
    own_answer: _Answer,
    deadline: float,
    accepts: Callable[[MeetingTerms], bool],
) -> tuple[str, _GoAhead]:
    """The other ranks' side of a meeting. Returns the token, and what rank 0 has said."""
    token = ""  # Of the last call that this rank has answered.
    last_answer = ""
    for _ in polling(deadline):
        if last_answer:
            go_ahead = _go_ahead_for(board, rank, own_answer.nonce + token)
            if go_ahead is not None:
                if go_ahead.refusal:
                    board.add(f"{token}/refused", 1)
                return token, go_ahead
            if peek(board, f"answer/{rank}") != last_answer:
                raise PydistError(f"another process has also joined as rank {rank}")

        version, called_token, text = _words(peek(board, "call"))
        if called_token in ("", token):
            continue
        is_same_version = version == str(PROTOCOL)
        if is_same_version and not accepts(decode(text, MeetingTerms, 0)):
            continue
        # A call of another version is answered too, so that rank 0 learns of the difference.
        token = called_token
        last_answer = f"{PROTOCOL} {token} {encode(own_answer)}"
        board.set(f"answer/{rank}", last_answer)
        if not is_same_version:
            raise PydistError(_other_version("rank 0", version))

    # If rank 0 has called, the fault may be that of any rank that it waits for.
    blamed = [] if last_answer else [0]
    raise RankError.timeout(
        "rank 0, or a rank that it waits for, did not answer in time", ranks=blamed
    )


def _go_ahead_for(board: dist.Store, rank: int, nonce: str) -> _GoAhead | None:
    """This rank's go-ahead, unless there is none yet, or only that of an earlier meeting."""
    text = peek(board, f"go/{rank}")
    if not text:
        return None
    go_ahead = decode(text, _GoAhead, 0)
    return go_ahead if go_ahead.nonce == nonce else None


def _accepts(own: MeetingTerms, called: MeetingTerms, *, size_may_change: bool) -> bool:
    """Whether to answer a call. Raises if the terms show that the user has made a mistake."""
    if called.key_fingerprint != own.key_fingerprint:
        raise PydistError(_other_key(own, called))
    if called.job != own.job:
        raise PydistError(
            f"this rank is of job {own.job}, and the master that it reached of job "
            f"{called.job}; give each job its own MASTER_PORT"
        )
    if called.world_size != own.world_size and not size_may_change:
        raise PydistError(f"world_size is {own.world_size} here, but {called.world_size} on rank 0")
    return called == own


def _other_version(who: str, version: str) -> str:
    return (
        f"{who} speaks version {version[:20]} of pydist's protocol, and others {PROTOCOL}; "
        "install the same pydist on both sides"
    )


def _other_key(own: MeetingTerms, called: MeetingTerms) -> str:
    if own.key_fingerprint is None:
        fact = "rank 0 has a key, and this rank has none"
    elif called.key_fingerprint is None:
        fact = "this rank has a key, and rank 0 has none"
    else:
        fact = "this rank has another key than rank 0"
    return f"{fact}; give every rank the same api_key, or the same PYDIST_API_KEY"
