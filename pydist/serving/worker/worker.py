"""A worker's side of a connection, in any engine."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial

import torch

from pydist._warnings import collecting_warnings
from pydist.copy.cuda_streams import on_stream, own_stream
from pydist.serving import rendezvous
from pydist.serving.protocol.commands import Command, Invitation, WorkerReport
from pydist.serving.worker.receiver import Receiver
from pydist.serving.worker.sync import EngineSync
from pydist.shell.background import run_in_thread

_logger = logging.getLogger("pydist")


class Worker:
    def __init__(self, receiver: Receiver, number: int) -> None:
        """`number` is its place among those of its engine's workers that get the same orders."""
        self._receiver, self._number = receiver, number
        self._sync: EngineSync | None = None
        self._rank = 0
        self._first_half: Future[None] | None = None

    def handle(self, order: Command, *, has_slept: bool = False) -> WorkerReport:
        """A join, a stage, a write or a leave. It never raises."""
        failure, sync = None, self._sync if order.name in ("stage", "write") else None
        with collecting_warnings() as told:
            try:
                if self._receiver.device.type != "cpu":  # This may be a new thread.
                    torch.accelerator.set_device_index(self._receiver.device)
                if order.name in ("join", "leave"):
                    self.leave()
                    if order.invitation:
                        self._join(order.invitation)
                elif sync and order.name == "stage":
                    self._await_staging()
                    self._first_half = run_in_thread(partial(self._stage, sync.prefetch(None)))
                elif sync:
                    self._await_staging()
                    sync.run(None, order.verify, has_slept=has_slept)
                else:
                    failure = "its workers have lost the trainer's connection"
            except Exception as error:
                _logger.exception("worker %d has left the trainer's connection", self._number)
                failure = f"rank {self._rank} failed: {type(error).__name__}: {error}"
                self.leave()
        notes = tuple(f"on rank {self._rank}, {message}" for message in told)
        return WorkerReport(failure, bool(order.name == "write" and sync and sync.has_begun), notes)

    def _stage(self, call: Callable[[], None]) -> None:
        """In a thread and on a CUDA stream of its own, while the engine serves."""
        if (device := self._receiver.device).type != "cpu":
            torch.accelerator.set_device_index(device)
        with on_stream(own_stream(device)) if device.type == "cuda" else nullcontext():
            call()

    def _await_staging(self) -> None:
        """The trainer's half has ended by the time that another order comes."""
        staging, self._first_half = self._first_half, None
        if staging:
            staging.result()

    def invalidate(self) -> None:
        """Call it before anything else frees or replaces the weights."""
        if self._sync:
            self._sync.invalidate()

    def _join(self, invitation: Invitation) -> None:
        self._rank = invitation.first + self._number
        connection = rendezvous.enter(
            rendezvous.arrive(invitation, self._rank), invitation, self._rank
        )
        try:
            self._sync = EngineSync(connection, invitation, None, self._receiver)
        except BaseException:
            connection.close()
            raise

    def leave(self) -> None:
        self.invalidate()
        sync, staging, self._sync, self._first_half = self._sync, self._first_half, None, None
        if sync and staging:  # It may be waiting for a trainer that has stalled.
            staging.add_done_callback(lambda _: sync.close())
        elif sync:
            sync.close()
