"""One engine with several state machines: one for its base model, and one for each LoRA adapter.

Each of these is a *tenant*, with its own owner, version, lease and connection. A command names its
tenant in `Command.adapter`. Every machine believes that it has the engine to itself, and the
schedulers here keep that up.

An adapter's pause concerns only the requests that ask for that adapter:

1. Its new requests are *held*, and its running ones may be waited for. The other tenants go on
   generating.
2. The engine is *frozen* for the write: it takes no step, and loses no request and no cache.

Adapters share one freeze, which ends when the last of them is done. They never wait for one
another, so two trainers cannot deadlock across two engines. The base's pause drains and clears
everything, and so takes turns with the freeze.

A torn adapter rejects its own requests, and gives its share of the freeze up.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypeAlias

from pydist.core.errors import PydistError
from pydist.serving.protocol.commands import Activity, Command, Profile, Status, WorkerReport
from pydist.serving.protocol.machine import EngineStateMachine
from pydist.serving.protocol.scheduler import REQUESTS_CANNOT_END, Pause, Scheduler

_OnPaused: TypeAlias = Callable[[str | None], None]

DEFAULT_ADAPTER_NAME = "policy"
BEGINNINGS = ("status", "join", "pause")
"""The commands at which an engine may still refuse an adapter's name."""

_MOST_NAME_CHARACTERS = 256
_POLL_SECONDS = 0.01
_TORN_BASE = "an update of its base model has failed midway; update the base first"


def checked_adapter_name(name: object) -> str:
    """A user's `adapter_name`. A name that a request could not ask for is refused."""
    is_text = isinstance(name, str) and 0 < len(name) <= _MOST_NAME_CHARACTERS
    if not is_text or not str(name).isprintable() or name != str(name).strip():
        raise PydistError(
            f"adapter_name must be from 1 to {_MOST_NAME_CHARACTERS} printable characters with no "
            f'space at either end, such as "policy", not {name!r:.60}'
        )
    return str(name)


class SharedScheduler(Scheduler, Protocol):
    """The controls of an engine that has tenants."""

    def freeze(self, on_frozen: _OnPaused) -> None:
        """Stop until `resume`, and leave all requests and caches as they are.

        `on_frozen` is called as a pause's callback is.
        """


class AdapterRequests(Protocol):
    """An engine's requests for pydist's adapters. Each kind of engine implements these calls.

    All are made in the machines' thread. A good update calls `hold`, and waits or not. While the
    engine is frozen it may call `abort`, and then calls `renew` and `admit`.
    """

    def require_name(self, adapter: str) -> None:
        """Refuse an engine that serves no LoRA, or that has something else under this name."""

    def hold(self, adapter: str) -> None:
        """Make the adapter's new requests wait. If they are being rejected, that goes on."""

    def is_busy(self, adapter: str) -> bool:
        """Whether the adapter has requests that are not held."""

    def has_begun(self, adapter: str) -> bool:
        """Whether any request has tokens from the adapter, and is yet to end."""

    def abort(self, adapter: str) -> None:
        """Cut short those of the adapter's requests that have begun."""

    def renew(self, adapter: str, label: int | str, *, keep_kv_cache: bool) -> None:
        """The adapter's weights are new. List it, and stamp what it generates with `label`.

        No later request may hit what the old weights cached. Running requests compute their KV
        again, unless they are to keep it.
        """

    def admit(self, adapter: str) -> None:
        """Let the held requests run, and all that come later."""

    def reject(self, adapter: str) -> None:
        """End all the adapter's requests, held or not, and refuse new ones until `admit`."""

    def forget(self, adapter: str) -> None:
        """Give the name up, and have the workers free the adapter's memory."""


class _SharedPause:
    """The engine's one pause. It is the base's `Scheduler`, and lends adapters the freeze.

    Without `can_fence`, a freeze must empty all caches to be rid of what one adapter has cached.
    """

    def __init__(self, engine: SharedScheduler, *, can_fence: bool) -> None:
        self._engine = engine
        self._freeze = engine.freeze if can_fence else partial(engine.pause, Pause("keep"))
        self._is_bases = False
        """Whether the base has paused the engine."""
        self._is_base_torn = False
        self._base_in_line: tuple[Pause, _OnPaused] | None = None
        self._in_line: dict[str, _OnPaused] = {}
        """The adapters that wait for the base to have had its turn."""
        self._sharers: dict[str, _OnPaused | None] = {}
        """The adapters that share the freeze, each with its callback until that is called."""
        self._attempt: object = None
        """A token for the freeze that is under way, by which one that was given up knows itself."""
        self._is_frozen = False

    # For the base

    def pause(self, pause: Pause, on_paused: _OnPaused) -> None:
        if self._sharers:
            self._base_in_line = pause, on_paused
            return
        self._is_bases = True
        self._engine.pause(pause, on_paused)

    def resume(self) -> None:
        self._base_in_line = None
        self._is_base_torn = False
        if self._is_bases:
            self._is_bases = False
            self._engine.resume()
        self._serve_line()

    def reject_requests(self) -> None:
        self._is_base_torn = True
        self._engine.reject_requests()
        self._serve_line()

    def set_label(self, version: int | str) -> None:
        self._engine.set_label(version)

    def run_on_workers(self, command: Command) -> Sequence[WorkerReport]:
        return self._engine.run_on_workers(command)

    def activity(self) -> Activity:
        return self._engine.activity()

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Callable[[], None]:
        return self._engine.call_later(seconds, callback)

    # For adapters

    def freeze(self, adapter: str, on_frozen: _OnPaused) -> None:
        """Take a share of the freeze. `on_frozen` is called as a pause's callback is."""
        if self._is_base_torn:
            on_frozen(_TORN_BASE)
        elif self._is_bases or (self._base_in_line and adapter not in self._sharers):
            self._in_line[adapter] = on_frozen
        else:
            self._sharers[adapter] = on_frozen
            if self._is_frozen:
                self._answer_sharers(self._attempt, None)
            elif self._attempt is None:
                self._attempt = object()
                self._freeze(partial(self._answer_sharers, self._attempt))

    def is_frozen_for(self, adapter: str) -> bool:
        return self._is_frozen and adapter in self._sharers

    def thaw(self, adapter: str) -> None:
        """Give a share of the freeze up, or a place in line."""
        self._in_line.pop(adapter, None)
        if adapter not in self._sharers:
            return
        del self._sharers[adapter]
        if self._sharers:
            return
        self._attempt = None
        self._is_frozen = False
        self._engine.resume()
        if base_in_line := self._base_in_line:
            self._base_in_line = None
            self.pause(*base_in_line)

    def _answer_sharers(self, attempt: object, refusal: str | None) -> None:
        if attempt is not self._attempt:
            return
        self._attempt = None
        self._is_frozen = refusal is None
        callbacks = list(filter(None, self._sharers.values()))
        self._sharers = dict.fromkeys(self._sharers)
        for on_frozen in callbacks:
            on_frozen(refusal)

    def _serve_line(self) -> None:
        waiting = self._in_line
        self._in_line = {}
        for adapter, on_frozen in waiting.items():
            self.freeze(adapter, on_frozen)


class _AdapterScheduler:
    """The `Scheduler` of one adapter's machine."""

    def __init__(self, name: str, engine: _SharedPause, requests: AdapterRequests) -> None:
        self._name = name
        self._engine = engine
        self._requests = requests
        self.has_version = False
        """Whether the adapter has ever been whole. Until then, no request may run on it."""
        self._keeps_kv_cache = False
        self._attempt: object = None
        """A token for the pause that is under way, by which a superseded one knows itself."""

    def pause(self, pause: Pause, on_paused: _OnPaused) -> None:
        attempt = self._attempt = object()
        self._keeps_kv_cache = pause.keep_kv_cache
        self._requests.hold(self._name)
        if pause.in_flight == "wait":
            # An earlier pause may have frozen the requests that this one is to wait for.
            self._engine.thaw(self._name)
            self._drain(attempt, on_paused)
            return

        def on_frozen(refusal: str | None) -> None:
            if pause.in_flight == "abort" and not refusal:
                self._requests.abort(self._name)
            on_paused(refusal)

        self._engine.freeze(self._name, on_frozen)

    def _drain(self, attempt: object, on_paused: _OnPaused) -> None:
        """Freeze the engine once the adapter's running requests have ended."""
        if attempt is not self._attempt:
            return
        if self._requests.is_busy(self._name):
            activity = self._engine.activity()
            if not (activity.is_paused_by_user or activity.is_asleep):
                self._engine.call_later(_POLL_SECONDS, partial(self._drain, attempt, on_paused))
                return
            if self._requests.has_begun(self._name):
                on_paused(REQUESTS_CANNOT_END)
                return

        def on_frozen(refusal: str | None) -> None:
            # The user may have resumed the engine while this waited for the base's turn.
            if not refusal and self._requests.is_busy(self._name):
                refusal = REQUESTS_CANNOT_END if self._requests.has_begun(self._name) else None
            on_paused(refusal)

        self._engine.freeze(self._name, on_frozen)

    def resume(self) -> None:
        if not self.has_version:
            self.reject_requests()
            return
        self._attempt = None
        self._requests.admit(self._name)
        self._engine.thaw(self._name)

    def reject_requests(self) -> None:
        self._attempt = None
        self._requests.reject(self._name)
        self._engine.thaw(self._name)

    def set_label(self, version: int | str) -> None:
        self.has_version = True
        self._requests.renew(self._name, version, keep_kv_cache=self._keeps_kv_cache)

    def run_on_workers(self, command: Command) -> Sequence[WorkerReport]:
        if command.name == "write" and not self._engine.is_frozen_for(self._name):
            # A machine takes a torn engine to be stopped. The trainer is waiting for the workers,
            # and stops when they leave.
            self._engine.run_on_workers(command.model_copy(update={"name": "leave"}))
            return [WorkerReport("it serves its other tenants again, and must be paused anew")]
        reports = self._engine.run_on_workers(command)
        if not self.has_version:
            # The name is reserved for as long as a trainer is connected.
            has_failed = any(report.failure for report in reports)
            if command.name == "leave" or (has_failed and command.name == "join"):
                self._requests.forget(self._name)
            elif command.name == "join":
                self._requests.reject(self._name)
        return reports

    def activity(self) -> Activity:
        is_busy = self._requests.is_busy(self._name)
        return self._engine.activity().model_copy(update={"is_busy": is_busy})

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Callable[[], None]:
        return self._engine.call_later(seconds, callback)


class Tenants:
    """Hands each command that reaches an engine to its tenant's state machine.

    Attributes:
        base: The machine of the base model.
    """

    def __init__(
        self, profile: Profile, engine: SharedScheduler, requests: AdapterRequests
    ) -> None:
        self._engine = _SharedPause(engine, can_fence=profile.cannot_keep_kv is None)
        self._requests = requests
        self.base = EngineStateMachine(profile, self._engine)
        # A worker takes one write at a time. If connections spanned engines, two trainers could
        # each be writing to one engine, and waiting for the other.
        self._adapter_profile = profile.model_copy(update={"replica_key": None})
        self._adapters: dict[str, tuple[EngineStateMachine, _AdapterScheduler]] = {}

    def require_fit(self, command: Command) -> None:
        """Refuse to begin on an adapter that the engine has no room for by that name."""
        if command.adapter and command.name in BEGINNINGS:
            self._requests.require_name(command.adapter)

    def handle(self, command: Command, reply: Callable[[Status], None]) -> None:
        """As `EngineStateMachine.handle`. The status lists the adapters that have had a version."""

        def reply_with_adapters(status: Status) -> None:
            names = [name for name, (_, adapter) in self._adapters.items() if adapter.has_version]
            reply(status.model_copy(update={"adapters": tuple(sorted(names))}) if names else status)

        self._machine_of(command.adapter).handle(command, reply_with_adapters)

    def _machine_of(self, name: str) -> EngineStateMachine:
        if not name:
            return self.base
        if name not in self._adapters:
            scheduler = _AdapterScheduler(name, self._engine, self._requests)
            self._adapters[name] = EngineStateMachine(self._adapter_profile, scheduler), scheduler
        return self._adapters[name][0]

    def unload(self, name: str) -> None:
        """Drop an adapter at its user's wish. A trainer's next update brings it back."""
        machine, scheduler = self._adapters[name]
        # The machine stays, since its epoch and its owner still count. It gives up any pause, and
        # its connection, as it would for its trainer.
        statuses: list[Status] = []
        machine.handle(Command(name="status"), statuses.append)
        last = statuses[0]
        release = Command(
            name="release", adapter=name, instance=last.profile.instance, epoch=last.epoch
        )
        machine.handle(release, statuses.append)
        machine.forget_version()
        scheduler.has_version = False
        scheduler.reject_requests()
        if last.connection:
            leave = Command(name="leave", adapter=name, connection=last.connection)
            machine.handle(leave, statuses.append)
        self._requests.forget(name)
