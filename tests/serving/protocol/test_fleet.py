"""Who is paused when, and who owns an engine, by the simulation's clock."""

import random

import pytest

from tests.serving.protocol.engine import LOCKSTEP
from tests.serving.protocol.simulation import LONG, TIMEOUT, Mishap, World

REPLICAS = dict.fromkeys("abcd", "x")


def settled(keys=REPLICAS):
    """A world after one update, and its engines by name, with no pause on their record."""
    world = World(keys)
    assert world.update(1) == {}
    engines = {name: parts[0] for name, parts in world.parts.items()}
    for engine in engines.values():
        engine.pauses.clear()
    return world, engines


@pytest.mark.parametrize("seed", range(10))
def test_each_replica_is_paused_only_for_its_own_requests(seed):
    draw = random.Random(seed)
    world, engines = settled()
    for version in (2, 3, 4):
        drains = {name: draw.choice([0, 0, 2, 5, 9]) for name in engines}
        began = world.clock.now
        for name, engine in engines.items():
            engine.busy_until = began + drains[name]
        assert world.update(version) == {}
        assert world.clock.now - began < max(drains.values()) + 0.5, "drains do not overlap"
        for name, engine in engines.items():
            assert engine.pauses.pop() < drains[name] + 0.2
            assert (engine.pauses, engine.aborts) == ([], 0)


def test_requests_that_come_after_the_status_hold_no_other_replica():
    world, engines = settled()
    world.mishaps = [Mishap("pause", "requests never end", engine="b")]
    failures = world.update(2)
    assert list(failures) == ["b"]
    assert "drain_timeout= would cut them short" in failures["b"].fault.text
    assert all(sum(engines[name].pauses) < 1 for name in "acd")
    assert (engines["b"].serves, engines["b"].weights) == (True, [1, 1])


@pytest.mark.parametrize("seconds", [0, 3, LONG - 1])
def test_a_drain_is_cut_short_on_time_even_past_the_timeout(seconds):
    world, engines = settled()
    engines["a"].busy_until = world.clock.now + LONG
    assert world.update(2, drain_timeout=seconds) == {}
    assert engines["a"].pauses == [pytest.approx(seconds, abs=0.1)]
    assert [engine.aborts for engine in engines.values()] == [1, 0, 0, 0]


@pytest.mark.parametrize("in_flight", ["wait", "keep"])
@pytest.mark.parametrize("limit", [1, 2, 3, None])
def test_as_many_are_paused_at_once_as_may_be(limit, in_flight):
    world, engines = settled()
    for number, engine in enumerate(engines.values()):
        engine.busy_until = world.clock.now + 3 + number
    assert world.update(2, max_unavailable=limit, in_flight=in_flight) == {}
    assert world.most_paused == (limit or len(engines))


def test_engines_in_lockstep_that_exceed_the_limit_are_not_paused():
    world, engines = settled({"a": LOCKSTEP, "b": LOCKSTEP})
    world.parts["a"][0].is_asleep = True  # So that the simulation expects no success.
    failures = world.update(2, max_unavailable=1)
    assert "raise max_unavailable from 1 to 2" in failures["b"].fault.text
    assert [engine.pauses for engine in engines.values()] == [[], []]


@pytest.mark.parametrize("command", ["status", "pause"])
def test_a_frozen_engine_does_not_keep_the_others_waiting(command):
    world, engines = settled()
    world.mishaps = [Mishap(command, "engine freezes")]
    began = world.clock.now
    world.clock.at(began + TIMEOUT / 3, lambda: seen.extend(x.weights[0] for x in engines.values()))
    seen = []
    assert list(world.update(2)) == ["a"]
    assert seen == [1, 2, 2, 2]
    assert world.clock.now - began < TIMEOUT + 2


def test_a_current_engine_is_not_paused_when_another_restarts():
    world, engines = settled()
    engines["b"].restart()
    assert world.update(1) == {}
    assert world.outcome.updated == ["b"]
    assert [len(engine.pauses) for engine in engines.values()] == [0, 1, 0, 0]


def test_an_equal_version_is_not_taken_for_equal_weights():
    world, engines = settled()
    engines["b"].restart()
    engines["a"].weights = ["other", "other"]
    assert world.update(1) == {}
    assert world.outcome.updated == list(engines)


@pytest.mark.parametrize("command", ["status", "pause", "write"])
def test_the_newer_trainer_wins_and_the_older_is_told(command):
    world, engines = settled()
    world.mishaps = [Mishap(command, "trainer is superseded")]
    failures = world.update(2)
    assert list(failures) == list(engines)
    assert all("a newer trainer or follower" in x.fault.text for x in failures.values())
    assert {engine.weights[0] for engine in engines.values()} == {"the successor's"}


def test_a_trainer_that_fails_to_connect_takes_no_engine():
    world, _ = settled({"a": "x", "b": "y"})
    older = world.trainer
    world.mishaps = [Mishap("join", "worker fails", engine="b")]
    world.connect()
    assert world.trainer is None
    world.trainer = older
    assert world.update(2) == {}


def test_a_follower_leaves_a_sleeping_engine_until_it_wakes():
    world, engines = settled()
    engines["c"].is_asleep = True
    assert world.update(2, weights_id="two") == {}
    assert (world.outcome.asleep, engines["c"].is_asleep) == (["c"], True)
    engines["c"].is_asleep = False
    assert world.update(2, weights_id="two") == {}
    assert world.outcome.updated == ["c"]
    assert [len(engine.pauses) for engine in engines.values()] == [1] * 4


def test_a_newer_follower_takes_engines_that_are_current():
    world, engines = settled()
    world.update(2, weights_id="two")
    older = world.trainer
    for coordinator in older:
        claims = coordinator.roster.claims
        claims |= {name: claim._replace(since=claim.since + 1) for name, claim in claims.items()}
    assert world.update(2, weights_id="two") == {}
    roster = older[0].roster
    assert {name: roster.first_status(name).owner for name in engines} == roster.claims
    assert [len(engine.pauses) for engine in engines.values()] == [1] * 4
