"""A worker's side of a connection, in any engine."""

import logging

import torch

from pydist.core.serving.orders import Invitation, Order, WorkerReport
from pydist.engines import rendezvous
from pydist.engines.receiver import Receiver
from pydist.engines.sync import EngineSync
from pydist.tensors.warning import collecting_warnings

_logger = logging.getLogger("pydist")


class Worker:
    def __init__(self, receiver: Receiver, number: int) -> None:
        """`number` is its place among those of its engine's workers that get the same orders."""
        self._receiver, self._number = receiver, number
        self._sync: EngineSync | None = None
        self._rank = 0

    def obey(self, order: Order, *, has_slept: bool = False) -> WorkerReport:
        """A join, a write or a leave. It never raises."""
        failure, sync = None, self._sync if order.name == "write" else None
        with collecting_warnings() as told:
            try:
                if self._receiver.device.type != "cpu":  # This may be a new thread.
                    torch.accelerator.set_device_index(self._receiver.device)
                if order.name != "write":
                    self.leave()
                    if order.invitation:
                        self._join(order.invitation)
                elif sync:
                    sync.run(None, order.verify, has_slept=has_slept)
                else:
                    failure = "its workers have lost the trainer's connection"
            except Exception as error:
                _logger.exception("worker %d has left the trainer's connection", self._number)
                failure = f"rank {self._rank} failed: {type(error).__name__}: {error}"
                self.leave()
        notes = tuple(f"on rank {self._rank}, {message}" for message in told)
        return WorkerReport(failure, bool(sync and sync.has_begun), notes)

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
        sync, self._sync = self._sync, None
        if sync:
            sync.close()
