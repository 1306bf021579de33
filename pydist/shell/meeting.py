"""How the live ranks of a group find one another in a store that may hold anything from before.

Rank 0 calls with a new token. Each other rank answers every call that it sees, with a number of its
own, and goes on when rank 0 repeats that number. What dead processes left is thus never taken up.
Calls and answers begin with the protocol's version and the token, in every version.
"""

import ipaddress
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from pydist.core.errors import PydistError, RankError, some
from pydist.core.job.messages import PROTOCOL, decode, encode

_LAST_WORD_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 0.2


class Terms(NamedTuple):
    world_size: int
    job: str | None = None
    key_fingerprint: str | None = None


class _Answer(NamedTuple):
    nonce: str
    master: str | None
    fact: str | None


class _Go(NamedTuple):
    nonce: str
    master: str | None
    has_twins: bool
    refusal: str | None


class Meeting(NamedTuple):
    store: dist.Store
    """A part of the store that nobody has used."""
    address: str | None
    """This host's, on the interface by which the ranks reach the master."""
    has_twins: bool
    """Whether two ranks gave the same fact."""
    token: str = ""
    """Rank 0 draws a new one for each meeting."""


def polling(deadline: float) -> Iterator[None]:
    """Yields at once, and then ever less often until `time.monotonic()` passes the deadline."""
    pause = 0.0005
    yield
    while time.monotonic() < deadline:
        time.sleep(pause := min(1.3 * pause, _LONGEST_PAUSE_SECONDS))
        yield


def peek(store: dist.Store, key: str) -> str:
    """Empty where the key is absent."""
    return store.get(key).decode(errors="replace") if store.check([key]) else ""


def ends_towards(host: str) -> tuple[str, str] | None:
    """This end's address and the host's. Connecting a datagram socket sends nothing."""
    with suppress(OSError):
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        family, kind, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0], str(address[0])
    return None


def _ends(store: dist.Store) -> tuple[str, str] | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return ends_towards(store.host) if isinstance(store, dist.TCPStore) else None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _other_version(who: str, version: str) -> str:
    return (
        f"{who} speaks version {version[:20]} of pydist's protocol, and others {PROTOCOL}; "
        "install the same pydist on both sides"
    )


def _other_key(ours: Terms, theirs: Terms) -> str:
    if ours.key_fingerprint is None:
        fact = "rank 0 has a key, and this rank has none"
    elif theirs.key_fingerprint is None:
        fact = "this rank has a key, and rank 0 has none"
    else:
        fact = "this rank has another key than rank 0"
    return f"{fact}; give every rank the same api_key, or the same PYDIST_API_KEY"


def _call(store: dist.Store, terms: Terms, own: _Answer, deadline: float) -> tuple[str, _Go]:
    token, others = secrets.token_hex(8), range(1, terms.world_size)
    keys = [f"answer/{rank}" for rank in others]

    def has_answered(rank: int) -> bool:
        return peek(store, f"answer/{rank}").split(" ", 2)[1:2] == [token]

    store.set("call", f"{PROTOCOL} {token} {encode(terms)}")
    waiting = list(reversed(others))
    for _ in polling(deadline):
        while waiting and has_answered(waiting[-1]):
            waiting.pop()
        if not waiting:
            break
    store.set("call", "")
    if absent := [rank for rank in reversed(waiting) if not has_answered(rank)]:
        raise RankError(f"rank {some(absent)} did not answer in time", ranks=absent)
    answers, refusal = {0: own}, None
    for rank, raw in zip(others, store.multi_get(keys) if keys else (), strict=True):
        version, _, text = raw.decode(errors="replace").split(" ", 2)
        if version == str(PROTOCOL):
            answers[rank] = decode(text, _Answer, rank)
        else:
            refusal = _other_version(f"rank {rank}", version)
    master = next((a.master for a in answers.values() if a.master), None)
    facts = [answer.fact for answer in answers.values() if answer.fact]
    go = _Go(own.nonce, master, len(set(facts)) < len(facts), refusal)
    for rank in answers.keys() - {0}:
        store.set(f"go/{rank}", encode(go._replace(nonce=answers[rank].nonce + token)))
    # The store ends with this call if it is refused, so the others must have read why.
    for _ in polling(time.monotonic() + _LAST_WORD_SECONDS) if refusal else ():
        if store.add(f"{token}/refused", 0) == len(answers) - 1:
            break
    return token, go


def _answer(
    store: dist.Store, rank: int, own: _Answer, deadline: float, accepts: Callable[[Terms], bool]
) -> tuple[str, _Go]:
    token, said = "", ""
    for _ in polling(deadline):
        text = said and peek(store, f"go/{rank}")
        if text and (go := decode(text, _Go, 0)).nonce == own.nonce + token:
            if go.refusal:
                store.add(f"{token}/refused", 1)
            return token, go
        if said and peek(store, f"answer/{rank}") != said:
            raise PydistError(f"another process has also joined as rank {rank}")
        version, new, text = [*peek(store, "call").split(" ", 2), "", ""][:3]
        if new not in ("", token) and (version != str(PROTOCOL) or accepts(decode(text, Terms, 0))):
            store.set(f"answer/{rank}", said := f"{PROTOCOL} {new} {encode(own)}")
            token = new
            if version != str(PROTOCOL):
                raise PydistError(_other_version("rank 0", version))
    raise RankError(
        "rank 0, or a rank that it waits for, did not answer in time", ranks=[0] * (not said)
    )


def meet(
    store: dist.Store,
    rank: int,
    terms: Terms,
    timeout: timedelta,
    *,
    fact: str | None = None,
    size_may_change: bool = False,
) -> Meeting:
    """With `size_may_change`, a call for another size is a leftover, and not a mistake."""

    def accepts(theirs: Terms) -> bool:
        if theirs.key_fingerprint != terms.key_fingerprint:
            raise PydistError(_other_key(terms, theirs))
        if theirs.job != terms.job:
            raise PydistError(
                f"this rank is of job {terms.job}, and the master that it reached of job "
                f"{theirs.job}; give each job its own MASTER_PORT"
            )
        if theirs.world_size != terms.world_size and not size_may_change:
            raise PydistError(
                f"world_size is {terms.world_size} here, but {theirs.world_size} on rank 0"
            )
        return theirs == terms

    ends, deadline = _ends(store), time.monotonic() + timeout.total_seconds()
    is_remote = ends is not None and not is_loopback(ends[1])
    own = _Answer(secrets.token_hex(8), ends[1] if ends and is_remote else None, fact)
    calls = dist.PrefixStore("pydist/meeting", store)
    token, go = (
        _answer(calls, rank, own, deadline, accepts) if rank else _call(calls, terms, own, deadline)
    )
    if go.refusal:
        raise PydistError(go.refusal)
    if ends is None:
        address = None
    elif is_remote:
        address = ends[0]
    else:
        # A master may know itself by a loopback name, and must then use the address that others
        # use. If all of them came by loopback, that is the only address to listen on.
        address = go.master or ends[1]
    return Meeting(dist.PrefixStore(f"pydist/{token}", store), address, go.has_twins, token)
