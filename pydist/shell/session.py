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
from pydist.core.job.messages import FailureNote, Verdict, blame, decode, encode
from pydist.integrations.torch.compat import PROCESS_GROUPS, TORCH
from pydist.shell.background import SerialQueue, run_in_thread
from pydist.shell.communicator import Communicator
from pydist.shell.keys import SharedKey, SignedStore, challenge_peers
from pydist.shell.mailbox import Mailbox
from pydist.shell.meeting import Meeting, MeetingTerms, meet
from pydist.shell.stores import is_loopback, peek
from pydist.shell.timeouts import polling

T = TypeVar("T")

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"

_QUITTER_KEY = "quitter"
_UNANSWERED_TAG = 1
"""No rank ever sends with this tag."""
_NOTE_SECONDS = 1.0
"""How long to wait for a peer's note. A rank whose wait times out loses its connections first, and
only then writes its note."""
_STORE_SECONDS = 3.0


class Session:
    """The connections that pydist keeps for one group, and the state of its collective calls.

    Args:
        store: The group's.
        rank, size: This process's place in the group, and the group's size.
        timeout: For the waits of a call that gives none.
        host: The rank whose process serves the store, if that is known.
        shares_store: Others use this client of the store, so the session needs its own.
        key: Every rank must show that it has this key, each time that the ranks meet.
    """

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
        self.rank = rank
        self.size = size
        self.timeout = timeout
        self.key = key
        self._store: dist.Store | None = store
        self._store_host = host
        self._shares_store = shares_store

        self.queue = SerialQueue()
        """The calls that were started on the group, and that run in the background."""
        self.lock = threading.RLock()
        """Held by the one thread that is in a collective call."""
        self.open_calls: list[str] = []
        """The names of the calls that this thread is in, the outermost first."""
        self.call_count = 0
        """How many outermost calls have begun."""

        # These last as long as one set of connections.
        self.meeting: Meeting | None = None
        self.gloo: Any = None
        """The gloo backend, or None while the ranks are not connected."""
        self._gloo_store: dist.Store | None = None
        self.mailbox: Mailbox | None = None
        """The first ballot sets it up."""
        self.communicators: dict[tuple[int, ...], Communicator] = {}
        """NCCL's communicators, by their members."""
        self.nccl_failure: str | None = None
        """Why NCCL could not start on this rank. To try again could take minutes each time."""

        self._dead_rank: Verdict | None = None
        """Set once a rank has died, after which the ranks can never meet again."""
        self._side: Session | None = None
        self._side_lock = threading.Lock()

    def side(self) -> "Session":
        """A second session of the same ranks, whose calls do not wait for this one's."""
        with self._side_lock:
            if self._side is None:
                assert self._store is not None
                self._side = Session(
                    dist.PrefixStore("side", self._store),
                    self.rank,
                    self.size,
                    self.timeout,
                    self._store_host,
                    shares_store=True,
                    key=self.key,
                )
            return self._side

    def open(self, timeout: timedelta) -> None:
        """Meet the other ranks and connect to them. Collective, unless they are connected."""
        if self.gloo is not None or self.size == 1:
            return
        if self._dead_rank:
            raise RankError(
                f"{self._dead_rank.reason}, earlier; make a new group", ranks=self._dead_rank.ranks
            )
        assert self._store is not None
        if self._shares_store:
            # A client does one thing at a time, so two threads that wait on it can deadlock.
            # If its host is gone, a check fails at once, and a clone would keep trying.
            self._store.check(["pydist"])
            self._store = self._store.clone()
            self._shares_store = False

        fingerprint = self.key.fingerprint if self.key else None
        terms = MeetingTerms(self.size, key_fingerprint=fingerprint)
        meeting = meet(self._store, self.rank, terms, timeout)
        self.meeting = meeting

        # gloo does not keep a store that is written in Python alive, so the session does.
        self._gloo_store = dist.PrefixStore("gloo", meeting.store)
        if self.key:
            self._gloo_store = SignedStore(self._gloo_store, self.key, meeting.token)
        gloo = _gloo(self._gloo_store, meeting.address, self.rank, self.size, timeout)
        if self.key:
            challenge_peers(gloo, self.key, meeting.token, timeout)
        self.gloo = gloo

    def give_up(self, note: FailureNote) -> bool:
        """Leave a note that says why, and close the connections. Returns whether it was stored."""
        if self.gloo is None or self.meeting is None:
            return False
        store = self.meeting.store
        text = encode(note)

        def write_note() -> bool:
            store.set(f"note/{self.rank}", text)
            store.set(_QUITTER_KEY, str(self.rank))
            return True

        is_noted = bool(_ask_store(write_note))
        self._break_gloo()
        self._close_mailbox_and_nccl()
        return is_noted

    def quitter(self) -> int | None:
        """A rank that has given up, if any. It is for waits that closing gloo does not end."""

        def read_quitter() -> str:
            return peek(self.meeting.store, _QUITTER_KEY) if self.meeting else ""

        text = _ask_store(read_quitter)
        return int(text) if text and text.isdecimal() else None

    def find_root_of_failure(self, note: FailureNote, is_noted: bool) -> Verdict:
        """Which rank made this one give up. `is_noted` is what `give_up` returned for the note."""
        if is_noted:
            verdict = blame(self.rank, note, self._note_of)
        else:
            # The store has not answered, so there are no notes to read, and its host is to blame.
            if self._store_host not in (None, self.rank):
                note = note._replace(waited_for=self._store_host)
            verdict = blame(self.rank, note, lambda _: None)
        self._dead_rank = verdict if verdict.is_dead else None
        return verdict

    def close(self) -> None:
        """Drop every socket, even if someone still refers to the session. It is not collective."""
        self.queue.wait()
        if self._side:
            self._side.close()
        self._close_mailbox_and_nccl()
        self.gloo = None
        self.meeting = None
        self._store = None
        self._gloo_store = None

    def _note_of(self, peer: int) -> FailureNote | None:
        """The note that a peer has left, or leaves in a moment."""

        def wait_for_note() -> FailureNote | None:
            for _ in polling(time.monotonic() + _NOTE_SECONDS):
                text = peek(self.meeting.store, f"note/{peer}") if self.meeting else ""
                if text:
                    return decode(text, FailureNote, peer)
            return None

        return _ask_store(wait_for_note)

    def _break_gloo(self) -> None:
        """Close gloo's connections. It does so when a wait times out, and has no other way."""
        gloo = self.gloo
        self.gloo = None
        if gloo is None:
            return
        for peer in range(self.size):
            if peer == self.rank:
                continue
            with suppress(RuntimeError):
                never_filled = torch.empty(1, device="cpu")
                gloo.recv([never_filled], peer, _UNANSWERED_TAG).wait(timedelta(milliseconds=1))

    def _close_mailbox_and_nccl(self) -> None:
        if self.mailbox:
            self.mailbox.close()
        self.mailbox = None
        self.nccl_failure = None  # It may have come from the fault that ends these connections.
        while self.communicators:
            _, communicator = self.communicators.popitem()
            communicator.abort()


def first_line(error: BaseException) -> str:
    """An error's message, without the C++ stack that torch adds to it."""
    return str(error).partition("\n")[0]


def _ask_store(question: Callable[[], T]) -> T | None:
    """Use the store after a failure, or return None if it is gone or does not answer.

    Its host may be the very rank that has stalled, so the question runs in another thread.
    """
    with suppress(RuntimeError, TimeoutError):
        return run_in_thread(question).result(_STORE_SECONDS)
    return None


def _gloo(store: dist.Store, address: str | None, rank: int, size: int, timeout: timedelta) -> Any:
    """Collective. Make a gloo backend that listens on `address`, where the others can reach it.

    Left to itself, gloo binds to whatever the host's name resolves to, or to loopback.
    """
    TORCH.require(*PROCESS_GROUPS)
    backend: Any = dist.ProcessGroupGloo
    try:
        # Ranks that have met on loopback open no port to the network, whatever the variable says.
        if address is None or (os.environ.get(INTERFACE_VARIABLE) and not is_loopback(address)):
            return backend(store, rank, size, timeout)
        options = backend._Options()
        options._devices = [backend.create_device(hostname=address)]
        options._timeout = timeout
        return backend(store, rank, size, options)
    except RuntimeError as error:
        raise RankError(
            f"rank {rank} met the others, but gloo could not connect them ({first_line(error)}); "
            f"if they are alive, set {INTERFACE_VARIABLE} to an interface that joins all the hosts"
        ) from error
