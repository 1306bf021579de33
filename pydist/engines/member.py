"""One engine as the trainer knows it, through any number of connections."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import partial

from pydist.engines.controls import Control, InFlight, Outline
from pydist.engines.feed import State
from pydist.shell.group.background import meanwhile


class Member:
    def __init__(self, name: str, control: Control | None) -> None:
        """`control` is None on a rank that gives no orders to it."""
        self.name, self.control = name, control
        self.outline = Outline(0, False, None)
        """The same on all ranks."""
        self.workers = range(0)
        """Those that this rank answers for, by their ranks on the connection."""
        self.is_torn = False
        """Whether it may hold parts of two versions, and so has been barred."""
        self.has_failed = self.keeps_apart = False
        """Either gives it a connection of its own: for the next update, or for good."""
        self.held_seconds = 0.0
        """In its last update."""
        self._held_since: float | None = None
        self._owes_resume, self._is_new = False, True

    def order(self, name: str, **arguments: object) -> None:
        assert self.control is not None
        self.control.order(name, **arguments)

    def wake(self) -> bool:
        """Returns whether it was paused or asleep."""
        assert self.control is not None
        is_paused = self.control.is_paused()
        if is_paused and self.outline.may_sleep and self.control.wake_weights():
            self._owes_resume = False
        return is_paused

    def take_over(self, states: Sequence[State]) -> None:
        """An update may have been left half done, by this trainer or by one that died."""
        self.is_torn = any(state.is_torn for state in states)
        if any(state.is_open for state in states):
            self.order("finish_weight_update")
        if self._is_new and any(map(any, states)):
            self._owes_resume = True
        self._is_new = False

    def hold(self, in_flight: InFlight) -> None:
        assert self.control is not None
        self._held_since = self._held_since or time.perf_counter()
        was_paused = self.wake()
        self._owes_resume |= not was_paused
        self.control.pause("keep" if was_paused and in_flight == "wait" else in_flight)
        self.order("start_weight_update")

    def let_go(self) -> None:
        if self.control and self._owes_resume:
            self.control.resume()
        self._owes_resume, since, self._held_since = False, self._held_since, None
        self.held_seconds = time.perf_counter() - since if since else 0.0

    def give_up(self) -> None:
        """It serves the old version if it still has that, and otherwise nothing."""
        if self.control:
            with suppress(Exception):
                self.control.bar() if self.is_torn else self.let_go()
        self._held_since = None


def at_once(members: Iterable[Member], call: Callable[[Member], object]) -> None:
    """For each that takes this rank's orders. An error is raised only when all have answered."""
    ours = [member for member in members if member.control]
    if len(ours) == 1:
        call(ours[0])
        return
    wait(replies := [meanwhile(partial(call, member)) for member in ours])
    for reply in replies:
        reply.result()
