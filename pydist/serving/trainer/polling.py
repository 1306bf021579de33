"""A follower's view of its engines: which of them are due for an update, and what ails the others.

Only rank 0 has this view. No engine holds another up here: one that is silent is not waited for,
and one whose update has failed rests before it is tried again.
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

from pydist.core.errors import PydistError
from pydist.serving.client import EngineClient
from pydist.serving.protocol.commands import Command, Owner, Status
from pydist.serving.protocol.problems import UpdateFailure
from pydist.serving.trainer.options import new_owner
from pydist.shell.background import run_in_thread

_PATIENCE_SECONDS = 2.0
_FIRST_REST_SECONDS = 0.5
_LONGEST_REST_SECONDS = 10.0


class Trouble(NamedTuple):
    """Why an engine is not being kept up to date."""

    text: str
    is_mistake: bool = False
    """Whether waiting cannot help, since the engine is not for this follower or this model."""


class _Offer(NamedTuple):
    """Some weights, for one life of an engine."""

    instance: str
    weights_id: str


class _Rest(NamedTuple):
    """The wait after an engine's update has failed."""

    offer: _Offer
    trouble: Trouble
    seconds: float
    until: float


class _StatusPoll:
    """Keeps at most one status command on its way to each engine.

    An engine that has not answered in time is not waited for again. Its command stays open, and
    the answer counts for the first poll after it has come.
    """

    def __init__(self, clients: Mapping[str, EngineClient]) -> None:
        self._clients = clients
        self._adapter = ""
        self._pending: dict[str, Future[Status]] = {}

    def poll(self, adapter: str) -> dict[str, Status | Trouble]:
        """Each engine's status for an adapter or for its base model (""), or why there is none."""
        if adapter != self._adapter:
            self._adapter = adapter
            self._pending.clear()
        command = Command(name="status", adapter=adapter)
        asked = {
            url: run_in_thread(partial(client.send, command))
            for url, client in self._clients.items()
            if url not in self._pending
        }
        self._pending |= asked
        wait(asked.values(), _PATIENCE_SECONDS)
        return {url: self._answer_of(url) for url in self._clients}

    def _answer_of(self, url: str) -> Status | Trouble:
        if not self._pending[url].done():
            return Trouble(f"{url} does not answer")
        reply = self._pending.pop(url)
        error = reply.exception()
        if error is None:
            return reply.result()
        is_mistake = isinstance(error, PydistError)
        return Trouble(f"cannot connect to {url}: {error}", is_mistake)


class FleetWatch:
    """Follows how each engine stands, from one poll to the next.

    For each poll rank 0 calls `look`, then `due`, and if it has updated those, `note_update`.

    Attributes:
        owner: The follower's claim to the engines.
        troubles: By URL, as of this poll.
    """

    def __init__(self, clients: Mapping[str, EngineClient]) -> None:
        self._poll = _StatusPoll(clients)
        self.owner = new_owner()
        self.troubles: dict[str, Trouble] = {}
        self._has_looked = False
        self._statuses: dict[str, Status] = {}
        self._accepted: dict[str, _Offer] = {}
        """What each engine was last given, or was found to have."""
        self._rests: dict[str, _Rest] = {}

    def look(self, adapter: str) -> None:
        """Ask all engines how they stand."""
        self.troubles = {}
        urls_by_instance: dict[str, str] = {}
        self._statuses = {}
        for url, answer in self._poll.poll(adapter).items():
            if isinstance(answer, Trouble):
                self.troubles[url] = answer
            # Two URLs may be of one server.
            elif urls_by_instance.setdefault(answer.profile.instance, url) == url:
                self._statuses[url] = answer

        if not self._has_looked:
            # Whoever owns an engine now has come earlier, whatever its host's clock says.
            owners = filter(None, (status.owner for status in self._statuses.values()))
            since = max([self.owner.since, *(owner.since + 1 for owner in owners)])
            self.owner = Owner(since, self.owner.name)
        self._has_looked = True

    def due(self, weights_id: str, is_later: Callable[[str], bool]) -> list[str]:
        """The engines that are to be offered some weights now. It adds to `troubles`.

        `is_later` says whether an engine's own weights are of a later version than those.
        """
        due = []
        for url, status in self._statuses.items():
            offer = _Offer(status.profile.instance, weights_id)
            rest = self._rests.get(url)
            if status.owner and status.owner > self.owner:
                self.troubles[url] = Trouble(
                    f"{url} is left to a newer trainer or follower, {status.owner.name}; end this "
                    "follower, or start it again to take the engine back"
                )
            elif not self._lacks(url, offer, is_later):
                continue
            elif status.activity.are_weights_asleep:
                self.troubles[url] = Trouble(f"{url} is asleep, and is updated when it wakes")
            elif rest and rest.offer == offer and time.monotonic() < rest.until:
                self.troubles[url] = rest.trouble
            else:
                due.append(url)

        # Servers in lockstep can only be updated together.
        locksteps = {self._statuses[url].profile.lockstep for url in due} - {None}
        return [
            url
            for url, status in self._statuses.items()
            if url in due or status.profile.lockstep in locksteps
        ]

    def _lacks(self, url: str, offer: _Offer, is_later: Callable[[str], bool]) -> bool:
        """Whether an engine needs an offer. One that has the weights must still be claimed."""
        held = self._statuses[url].update
        if held == offer.weights_id:
            return self._accepted.get(url) != offer
        return held is None or not is_later(held)

    def note_update(
        self, weights_id: str, served: list[str], failures: Mapping[str, UpdateFailure]
    ) -> None:
        """Note which engines have the weights that they were offered, and why others do not."""
        for url in served:
            self._accepted[url] = _Offer(self._statuses[url].profile.instance, weights_id)
            self._rests.pop(url, None)
        for url, failure in failures.items():
            if not failure.fault.is_superseded:  # The next poll tells of that.
                text = f"{url} was not updated, and {failure.fate}: {failure.fault.text}"
                self.rest(url, weights_id, text, is_mistake=failure.fault.is_bad_input)

    def rest(self, url: str, weights_id: str, reason: str, *, is_mistake: bool) -> None:
        """Leave an engine alone for a while, and for longer each time that the same offer fails."""
        offer = _Offer(self._statuses[url].profile.instance, weights_id)
        seconds = _FIRST_REST_SECONDS
        last = self._rests.get(url)
        if last and last.offer == offer:
            seconds = min(2 * last.seconds, _LONGEST_REST_SECONDS)
        trouble = Trouble(reason, is_mistake)
        self._rests[url] = _Rest(offer, trouble, seconds, time.monotonic() + seconds)
        self.troubles[url] = trouble
