"""Runs a sync in a thread and on CUDA streams of its own, while its caller computes."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Generic, TypeVar

import torch

from pydist.copy.cuda_streams import on_stream, own_stream
from pydist.core.errors import PydistError
from pydist.shell.background import DeferredCalls, SerialQueue, capture, deferring
from pydist.shell.devices import get_current_device
from pydist.shell.groups import GroupLike, resolve, session_of
from pydist.weights.binding.lease import Lease, first_change

T = TypeVar("T")


def gpus_of(leases: Sequence[Lease]) -> set[torch.device]:
    """The accelerators that hold any of the leased tensors."""
    devices: set[torch.device] = set()
    for lease in leases:
        devices.update(lease.memory.device_numbers[0])
    return {device for device in devices if device.type != "cpu"}


def in_background(
    group: GroupLike | None, leases: Sequence[Lease], call: Callable[[], T]
) -> "Work[T]":
    """Start `call` in a thread, after any that was started on the group before.

    The call sees the results of all that the caller has queued on its current streams.
    """
    resolved_group = resolve(group)
    current = get_current_device()
    devices = gpus_of(leases)
    chores = DeferredCalls()

    streams = [own_stream(device) for device in devices if device.type == "cuda"]
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream(stream.device))
    for device in devices:
        if device.type != "cuda":
            torch.accelerator.synchronize(device)

    def call_on_own_streams() -> T:
        # A new thread is on device 0, and choosing a device makes a context there.
        if current.index:
            torch.accelerator.set_device_index(current)
        with ExitStack() as stack:
            for stream in streams:
                stack.enter_context(on_stream(stream))
            # Freeing a GPU's memory waits for the whole device, so leave that to the caller.
            stack.enter_context(deferring(chores))
            return call()

    queue = SerialQueue() if resolved_group is None else session_of(resolved_group).queue
    return Work(queue.start(call_on_own_streams), leases, chores)


class Work(Generic[T]):
    """A sync that is under way. Get one from `Resharder.start` or `Engines.start`."""

    def __init__(self, future: Future[T], leases: Sequence[Lease], chores: DeferredCalls) -> None:
        self._future = future
        self._chores = chores
        self._leases: Sequence[Lease] | None = leases
        """None once `wait` has been called."""

    def done(self) -> bool:
        """Whether it has ended, well or not, so that `wait` would return at once."""
        return self._future.done()

    def wait(self) -> T:
        """The sync's report, once it has ended. The sources may then change.

        Raises:
            PydistError: As the blocking call does, or a source was seen to move or be written.
            RankError: As the blocking call does.
        """
        await_end(self)
        leases = self._leases or ()
        self._leases = None
        try:
            # Keep the outcome, so that a second `wait` gives the same without the leases.
            self._future = capture(lambda: _unless_changed(self._future.result(), leases))
        finally:
            for lease in leases:
                lease.release()
        return self._future.result()


def _unless_changed(report: T, leases: Sequence[Lease]) -> T:
    change = first_change(leases)
    if change:
        error = PydistError(change)
        error.destination = "partial"
        raise error
    return report


def require_waited(started: Work[T] | None) -> None:
    """Refuse a new run while the last one that was started has not been waited for."""
    if started and started._leases is not None:
        raise PydistError("the last start() has not been waited for; call its wait() first")


def await_end(started: Work[T] | None) -> None:
    """Block until a started run has ended, and make its deferred calls. This raises no failure."""
    if started:
        started._future.exception()
        while started._chores:
            started._chores.pop(0)()


def wait_if_forgotten(started: Work[T] | None) -> None:
    """Wait for a started run that nobody has waited for, so that its failure is seen."""
    if started and started._leases is not None:
        started.wait()
