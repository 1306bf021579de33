"""The base and two adapters of one engine, each under its own trainer's random commands."""

import random

import pytest

from pydist import PydistError
from pydist.serving.protocol.commands import Activity, Command, Profile, WorkerReport
from pydist.serving.protocol.tenants import Tenants, checked_adapter_name
from tests.serving.protocol.engine import Clock

NAMES = ("", "a", "b")
LEASE_SECONDS = 5


class SharedEngine:
    """A `SharedScheduler`, and its `AdapterRequests`. It takes a random time to stop."""

    def __init__(self, rng, *, can_fence):
        self.clock = Clock()
        self._rng = rng
        self.is_stopped = False
        self._stopping = None
        self.is_rejecting = False
        self.will_tear = False
        self.weights = {"": "whole"}
        self.has_stale_cache = set()
        self.admitted = set()
        self.held = set()
        self._busy_until = {}
        self.sins = []
        reason = None if can_fence else "it has a connector"
        profile = Profile(
            instance="i", workers=1, dtype="", replica_key=None, cannot_keep_kv=reason
        )
        self.tenants = Tenants(profile, self, self)

    def check(self):
        assert not self.sins
        if not self.is_stopped:
            for name in {"", *self.admitted}:
                assert self.weights.get(name) == "whole"
                assert name not in self.has_stale_cache

    def run_requests(self, name):
        if name in self.admitted and not self.is_stopped:
            self._busy_until[name] = self.clock.now + self._rng.random()

    def freeze(self, on_frozen):
        def stop():
            if self._stopping is stop:
                self.is_stopped = True
                on_frozen(None)

        self._stopping = stop
        self.call_later(self._rng.choice([0, 0.1]), stop)

    def pause(self, pause, on_paused):
        self.is_rejecting = False
        self.freeze(on_paused)

    def resume(self):
        self._stopping = None
        self.is_stopped = self.is_rejecting = False

    def reject_requests(self):
        self.is_rejecting = True

    def set_label(self, version):
        self.has_stale_cache.discard("")

    def run_on_workers(self, command):
        if command.name != "write":
            return [WorkerReport()]
        if not self.is_stopped:
            self.sins.append("it was written while it ran")
        self.weights[command.adapter] = "torn" if self.will_tear else "whole"
        self.has_stale_cache.add(command.adapter)
        return [WorkerReport("it tore" if self.will_tear else None, has_written=True)]

    def activity(self):
        return Activity()

    def call_later(self, seconds, callback):
        self.clock.at(self.clock.now + seconds, callback)
        return lambda: None

    def hold(self, adapter):
        self.admitted.discard(adapter)
        self.held.add(adapter)

    def is_busy(self, adapter):
        return self.clock.now < self._busy_until.get(adapter, 0)

    has_begun = is_busy

    def abort(self, adapter):
        self._busy_until.pop(adapter, None)

    def renew(self, adapter, label, *, keep_kv_cache):
        if not self.is_stopped:
            self.sins.append("a fence was put up while it ran")
        self.has_stale_cache.discard(adapter)

    def admit(self, adapter):
        self.held.discard(adapter)
        self.admitted.add(adapter)

    def reject(self, adapter):
        self.abort(adapter)
        self.held.discard(adapter)
        self.admitted.discard(adapter)

    def forget(self, adapter):
        self.reject(adapter)
        self.weights.pop(adapter, None)


def send(engine, adapter, name, **fields):
    """Send a command that is up to date. Returns the list that gets its reply."""
    statuses, replies = [], []
    engine.tenants.handle(Command(name="status", adapter=adapter), statuses.append)
    fields = {"update": "u", "connection": "c", "lease_seconds": LEASE_SECONDS} | fields
    command = Command(name=name, adapter=adapter, instance="i", epoch=statuses[0].epoch, **fields)
    engine.tenants.handle(command, replies.append)
    engine.check()
    return replies


def update(engine, adapter):
    send(engine, adapter, "join")
    replies = send(engine, adapter, "pause", update="last")
    engine.clock.run(LEASE_SECONDS / 2, until=lambda: replies, check=engine.check)
    (status,) = send(engine, adapter, "write", update="last")
    assert (status.state, status.refusal) == ("serving", None)
    return status


@pytest.mark.parametrize("can_fence", [True, False])
def test_no_tenant_serves_a_mixture_and_none_stays_held(can_fence):
    commands = ["join", "pause", "pause", "write", "write", "commit", "release", "unload"]
    torn_ends = 0
    for seed in range(150):
        rng = random.Random(seed)
        engine = SharedEngine(rng, can_fence=can_fence)
        for adapter in NAMES:
            send(engine, adapter, "join")
        for _ in range(60):
            adapter, name = rng.choice(NAMES), rng.choice(commands)
            engine.will_tear = rng.random() < 0.2
            engine.run_requests(rng.choice(NAMES))
            if name != "unload":
                send(engine, adapter, name, in_flight=rng.choice(["wait", "abort", "keep"]))
            elif adapter and rng.random() < 0.3:
                engine.tenants.unload(adapter)
            engine.clock.run(rng.choice([0, 0.2, 1]), check=engine.check)

        # All trainers die.
        engine.clock.run(2 * LEASE_SECONDS, check=engine.check)
        assert not engine.held
        assert engine.is_stopped == engine.is_rejecting == (engine.weights[""] == "torn")
        torn_ends += "torn" in engine.weights.values()

        engine.will_tear = False
        statuses = [update(engine, adapter) for adapter in NAMES]
        assert statuses[-1].adapters == ("a", "b")
        assert (engine.is_stopped, engine.admitted) == (False, {"a", "b"})
    assert torn_ends > 10


@pytest.mark.parametrize("name", ["", " a", "a\n", "a" * 257, None, 7])
def test_a_name_that_no_request_could_give_is_refused(name):
    with pytest.raises(PydistError, match="adapter_name must be"):
        checked_adapter_name(name)
