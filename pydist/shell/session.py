"""pydist's own side of a process group: a gloo group that only it uses, and that it may break.

When a call fails half-way, the ranks leave notes in the store and close their connections, so that
nobody keeps waiting and no message lands late. The next call meets again and makes new ones.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pydist.core.errors import RankError
from pydist.core.job.blame import Note, Verdict, blame
from pydist.core.job.messages import decode, encode
from pydist.shell.background import SerialQueue, run_in_thread
from pydist.shell.communicator import Communicator
from pydist.shell.keys import SharedKey, SignedStore, challenge_peers
from pydist.shell.mailbox import Mailbox
from pydist.shell.meeting import Meeting, MeetingTerms, is_loopback, meet, peek, polling

T = TypeVar("T")

INTERFACE = "GLOO_SOCKET_IFNAME"
_QUITTER = "quitter"
_UNANSWERED_TAG = 1
_NOTE_SECONDS = 1.0
"""A rank whose wait times out loses its connections first, and only then writes its note."""
_STORE_SECONDS = 3.0


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


def _briefly(ask: Callable[[], T]) -> list[T]:
    """Empty if the store is gone. Its host may also be the rank that has stalled."""
    with suppress(RuntimeError, TimeoutError):
        return [run_in_thread(ask).result(_STORE_SECONDS)]
    return []


def _gloo(store: dist.Store, address: str | None, rank: int, size: int, timeout: timedelta) -> Any:
    """Left to itself, gloo binds to whatever the host's name resolves to, or to loopback."""
    backend: Any = dist.ProcessGroupGloo
    try:
        # Ranks that have met on loopback open no port to the network, whatever the variable says.
        if address is None or (os.environ.get(INTERFACE) and not is_loopback(address)):
            return backend(store, rank, size, timeout)
        options = backend._Options()
        options._devices = [backend.create_device(hostname=address)]
        options._timeout = timeout
        return backend(store, rank, size, options)
    except RuntimeError as error:
        raise RankError(
            f"rank {rank} met the others, but gloo could not connect them ({first_line(error)}); "
            f"if they are alive, set {INTERFACE} to an interface that joins all the hosts"
        ) from error


class Session:
    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        host: int | None,
        *,
        shares_store: bool = False,
        key: SharedKey | None = None,
    ) -> None:
        """`host` is the rank whose process serves the store, if that is known.

        With a `key`, every rank must show that it has it, each time that the ranks meet.
        """
        self.key = key
        self.rank, self.size, self.timeout = rank, size, timeout
        self.lock, self.turns = threading.RLock(), SerialQueue()
        self.steps: list[str] = []
        """The collective calls that the lock's holder is in, the outermost first."""
        self.calls = 0
        self.gloo: Any = None
        self.mailbox: Mailbox | None = None
        """The first ballot sets it up, and it ends with the connections."""
        self.meeting: Meeting | None = None
        self.communicators: dict[tuple[int, ...], Communicator] = {}
        """By their members."""
        self.nccl_failure: str | None = None
        """Why NCCL could not start on this rank. To try again could take minutes each time."""
        self._gloo_store: dist.Store | None = None
        self._making_side = threading.Lock()
        self._store: dist.Store | None = store
        self._host, self._shares_store = host, shares_store
        self._death: Verdict | None = None
        self._side: Session | None = None

    def side(self) -> "Session":
        """A second one of the same ranks, whose calls do not wait for this one's."""
        with self._making_side:
            if self._side is None:
                assert self._store is not None
                self._side = Session(
                    dist.PrefixStore("side", self._store),
                    self.rank,
                    self.size,
                    self.timeout,
                    self._host,
                    shares_store=True,
                    key=self.key,
                )
            return self._side

    def open(self, timeout: timedelta) -> None:
        """Collective, unless the connections are there already."""
        if self.gloo is not None or self.size == 1:
            return
        if self._death:
            raise RankError(
                f"{self._death.reason}, earlier; make a new group", ranks=self._death.ranks
            )
        assert self._store is not None
        if self._shares_store:
            # A client does one thing at a time, so two threads that wait on it can deadlock.
            # If its host is gone, a check fails at once, and a clone would keep trying.
            self._store.check(["pydist"])
            self._store, self._shares_store = self._store.clone(), False
        fingerprint = self.key.fingerprint if self.key else None
        terms = MeetingTerms(self.size, key_fingerprint=fingerprint)
        self.meeting = meeting = meet(self._store, self.rank, terms, timeout)
        # gloo does not keep a store that is written in Python alive, so the session does.
        self._gloo_store = dist.PrefixStore("gloo", meeting.store)
        if self.key:
            self._gloo_store = SignedStore(self._gloo_store, self.key, meeting.token)
        gloo = _gloo(self._gloo_store, meeting.address, self.rank, self.size, timeout)
        if self.key:
            challenge_peers(gloo, self.key, meeting.token, timeout)
        self.gloo = gloo

    def give_up(self, note: Note) -> bool:
        """Say why, and close the connections. Returns whether the store took the note."""
        if self.gloo is None or self.meeting is None:
            return False
        store = self.meeting.store
        entries = {f"note/{self.rank}": encode(note), _QUITTER: str(self.rank)}
        written = _briefly(lambda: list(map(store.set, entries, entries.values())))
        self._sever()
        self._abort()
        return bool(written)

    def quitter(self) -> int | None:
        """A rank that has given up, for one whose wait does not end with gloo's connections."""
        found = _briefly(lambda: self.meeting and peek(self.meeting.store, _QUITTER))
        return next((int(text) for text in found if text and text.isdecimal()), None)

    def _abort(self) -> None:
        if self.mailbox:
            self.mailbox.close()
        self.mailbox = None
        self.nccl_failure = None  # It may have come from the fault that ends these connections.
        while self.communicators:
            self.communicators.popitem()[1].abort()

    def _sever(self) -> None:
        """gloo closes its connections when a wait times out, and has no other way."""
        gloo, self.gloo = self.gloo, None
        for peer in set(range(self.size)) - {self.rank} if gloo is not None else ():
            with suppress(RuntimeError):
                nothing = torch.empty(1, device="cpu")
                gloo.recv([nothing], peer, _UNANSWERED_TAG).wait(timedelta(milliseconds=1))

    def _note_of(self, peer: int) -> Note | None:
        def wait() -> Note | None:
            for _ in polling(time.monotonic() + _NOTE_SECONDS):
                if self.meeting and (text := peek(self.meeting.store, f"note/{peer}")):
                    return decode(text, Note, peer)
            return None

        return next(iter(_briefly(wait)), None)

    def judge(self, note: Note, is_written: bool) -> Verdict:
        """Who is at the root of what made this rank give up."""
        if not is_written and self._host not in (None, self.rank):
            note = note._replace(waited_for=self._host)
        verdict = blame(self.rank, note, self._note_of if is_written else lambda _: None)
        self._death = verdict if verdict.is_dead else None
        return verdict

    def close(self) -> None:
        """Not collective. Whoever still refers to the session holds no socket through it."""
        self.turns.wait()
        if self._side:
            self._side.close()
        self._abort()
        self.gloo = self.meeting = self._store = self._gloo_store = None
