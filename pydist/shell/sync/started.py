"""A sync that runs in a thread and on streams of its own, while its caller computes."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

import torch

from pydist.core.errors import PydistError
from pydist.shell.group.background import Turns, outcome
from pydist.shell.group.devices import get_current_device
from pydist.shell.group.groups import Group, resolve, session_of
from pydist.tensors.weights.hold import Hold, first_change

T = TypeVar("T")


def in_background(group: Group | None, holds: Sequence[Hold], call: Callable[[], T]) -> Future[T]:
    """It sees all that the caller has queued on its current streams."""
    resolved, current = resolve(group), get_current_device()
    devices = {device for hold in holds for device in hold.memory.device_numbers[0]}
    # A high priority lets its copies in between the trainer's kernels.
    streams = [torch.Stream(device, priority=-1) for device in devices if device.type == "cuda"]
    for stream in streams:
        stream.wait_stream(torch.accelerator.current_stream(stream.device))
    for device in (device for device in devices if device.type not in ("cpu", "cuda")):
        torch.accelerator.synchronize(device)

    def on_its_streams() -> T:
        for stream in streams:
            torch.accelerator.set_stream(stream)
        if current.type != "cpu":
            torch.accelerator.set_device_index(current)
        try:
            return call()
        finally:
            for stream in streams:  # A failed run may still be reading what the holds keep.
                stream.synchronize()

    return (Turns() if resolved is None else session_of(resolved).turns).start(on_its_streams)


class Started(Generic[T]):
    """A sync that is under way. Get one from `Resharder.start` or `Engines.start`."""

    def __init__(self, future: Future[T], holds: Sequence[Hold]) -> None:
        self._future = future
        self._holds: Sequence[Hold] | None = holds

    def done(self) -> bool:
        """Whether it has ended, well or not, so that `wait` would return at once."""
        return self._future.done()

    def wait(self) -> T:
        """The sync's report, once it has ended. The sources may then change.

        Raises:
            PydistError: As the blocking call does, or a source was seen to move or be written.
            RankError: As the blocking call does.
        """
        self._future.exception()
        holds, self._holds = self._holds or (), None
        try:
            self._future = outcome(lambda: _unless_changed(self._future.result(), holds))
        finally:
            for hold in holds:
                hold.release()
        return self._future.result()


def _unless_changed(report: T, holds: Sequence[Hold]) -> T:
    if change := first_change(holds):
        (error := PydistError(change)).destination = "partial"
        raise error
    return report


def require_waited(started: Started[T] | None) -> None:
    if started and started._holds is not None:
        raise PydistError("the last start() has not been waited for; call its wait() first")


def await_end(started: Started[T] | None) -> None:
    """Its outcome is left for `wait`."""
    if started:
        started._future.exception()


def wait_if_forgotten(started: Started[T] | None) -> None:
    """Its failure must not go unseen."""
    if started and started._holds is not None:
        started.wait()
