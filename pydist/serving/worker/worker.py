"""A worker's side of a connection, in any engine."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial

import torch

from pydist._warnings import collecting_warnings
from pydist.copy.cuda_streams import on_stream, own_stream
from pydist.serving import rendezvous
from pydist.serving.protocol.commands import Command, Invitation, WorkerReport
from pydist.serving.worker.draft_receiver import DraftReceiver
from pydist.serving.worker.drafts import DraftingSync
from pydist.serving.worker.receiver import Receiver
from pydist.serving.worker.sync import EngineSync
from pydist.shell.background import run_in_thread

_logger = logging.getLogger("pydist")


class Worker:
    """Handles the commands that reach one of an engine's worker processes.

    Args:
        receiver: The worker's model.
        number: The worker's index among those that get the same commands.
        drafts: The draft models that the worker runs beside it.
    """

    def __init__(
        self, receiver: Receiver, number: int, drafts: Sequence[DraftReceiver] = ()
    ) -> None:
        self._drafts = drafts
        self._receiver = receiver
        self._number = number
        self._sync: EngineSync | None = None
        self._rank = 0
        """The worker's rank on its connection."""
        self._prefetching: Future[None] | None = None

    @property
    def writes_in_place(self) -> bool:
        """Whether the next write is known to need no memory beyond its staging."""
        return self._sync is not None and self._sync.writes_in_place

    def handle(self, command: Command, *, has_slept: bool = False) -> WorkerReport:
        """Carry out a join, stage, write, verify or leave. A failure is reported, and not raised.

        `has_slept` says that the engine has been asleep since its last write.
        """
        # A failure drops `self._sync`, and the report must still say whether it had written.
        sync = self._sync
        failure = None
        with collecting_warnings() as warnings:
            try:
                # This may be a new thread, which begins on device 0.
                if self._receiver.device.type != "cpu":
                    torch.accelerator.set_device_index(self._receiver.device)

                if command.name in ("join", "leave"):
                    # The old connection's memory must be free before a new one is made.
                    sync = None
                    self.leave()
                    if command.invitation:
                        self._join(command.invitation)
                elif sync is None:
                    failure = "its workers have lost the trainer's connection"
                elif command.name == "stage":
                    self._await_prefetch()
                    self._prefetching = run_in_thread(partial(self._prefetch, sync.prefetch(None)))
                elif command.name == "verify":
                    self._await_prefetch()
                    sync.compare(None)
                else:
                    self._await_prefetch()
                    sync.run(None, command.verify, has_slept=has_slept)
            except Exception as error:
                _logger.exception("worker %d has left the trainer's connection", self._number)
                failure = f"rank {self._rank} failed: {type(error).__name__}: {error}"
                self.leave()

        has_written = command.name == "write" and sync is not None and sync.has_begun
        notes = tuple(f"on rank {self._rank}, {message}" for message in warnings)
        return WorkerReport(failure, has_written, notes)

    def _join(self, invitation: Invitation) -> None:
        self._rank = invitation.first + self._number
        store = rendezvous.arrive(invitation, self._rank)
        connection = rendezvous.enter(store, invitation, self._rank)
        try:
            self._sync = DraftingSync(connection, invitation, None, self._receiver, self._drafts)
        except BaseException:
            connection.close()
            raise

    def _prefetch(self, take_in_patches: Callable[[], None]) -> None:
        """Take in patches while the engine serves, in a thread and on a CUDA stream of its own."""
        device = self._receiver.device
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        with on_stream(own_stream(device)) if device.type == "cuda" else nullcontext():
            take_in_patches()

    def _await_prefetch(self) -> None:
        """Wait for a stage's thread. That is brief: the trainer has ended its part by now."""
        prefetching = self._prefetching
        self._prefetching = None
        if prefetching:
            prefetching.result()

    def invalidate(self) -> None:
        """Call this before anything other than pydist frees or replaces the weights."""
        if self._sync:
            self._sync.invalidate()

    def leave(self) -> None:
        """Close the connection, if there is one."""
        self.invalidate()
        sync = self._sync
        prefetching = self._prefetching
        self._sync = None
        self._prefetching = None
        if sync and prefetching:
            # The thread may be waiting for a trainer that has stalled, so it is not waited for.
            prefetching.add_done_callback(lambda _: sync.close())
        elif sync:
            sync.close()
