"""A fault before and after every command, and thousands of seeded schedules of several."""

import itertools
import os
import random
from pathlib import Path
from unittest import mock

import pytest

from pydist.serving.protocol import machine
from pydist.serving.protocol.coordinator import Coordinator
from pydist.serving.protocol.machine import EngineStateMachine
from pydist.serving.protocol.roster import Roster
from pydist.serving.protocol.steps import WorkerId, in_users_terms
from tests.serving.protocol.engine import LOCKSTEP
from tests.serving.protocol.simulation import COMMANDS, KINDS, Mishap, World

FLEETS = [
    {"a": "x"},
    {"a": None},
    {"a": "x", "b": "x", "c": "x"},
    {"a": "x", "b": "y", "c": "x"},
    {"a": LOCKSTEP, "b": "x", "c": LOCKSTEP},
]
MODES = [
    {},
    {"in_flight": "keep", "keep_kv_cache": True},
    {"drain_timeout": 1},
    {"max_unavailable": 2},
    {"weights_id": "a follower's"},
]
SEEDS = int(os.environ.get("SCHEDULES", "1000"))


def live_through(keys, mishaps, seed=0, **options):
    world = World(keys, mishaps, seed)
    for version in (1, 2, 3):
        if "weights_id" in options:
            options["weights_id"] = f"version {version}"
        world.update(version, **options)
        # The next trainer may come at once, or find that every pause has ended by itself.
        if (seed + version) % 2:
            world.wait()
    world.heal(4)
    return world


def every_single_fault(keys):
    for command, kind, is_after in itertools.product(COMMANDS, KINDS, (False, True)):
        # Only a failure leads to a release.
        first = [Mishap("write", "worker stalls")] * (command == "release")
        # Only an engine in lockstep is told to commit, or one that has not said that it has.
        if command == "commit" and keys["a"] != LOCKSTEP:
            first = [Mishap("write", "reply is lost")]
        mishaps = [*first, Mishap(command, kind, is_after)]
        try:
            assert live_through(keys, mishaps).struck == mishaps
        except AssertionError as error:
            error.add_note(str(mishaps))
            raise


@pytest.mark.parametrize("keys", FLEETS, ids=str)
def test_a_fault_before_and_after_every_command(keys):
    every_single_fault(keys)


def seeded_schedule(seed):
    draw = random.Random(seed)
    keys = draw.choice(FLEETS)
    choices = COMMANDS, KINDS, (False, True), list(keys)
    mishaps = [Mishap(*map(draw.choice, choices)) for _ in range(draw.randint(2, 7))]
    options = draw.choice(MODES)
    try:
        live_through(keys, mishaps, seed, **options)
    except AssertionError as error:
        error.add_note(f"seed {seed}: {keys}, {options}, {mishaps}")
        raise


def test_seeded_schedules():
    for seed in range(SEEDS):
        seeded_schedule(seed)


@pytest.mark.parametrize(
    ("state", "event", "wrong", "broken"),
    [
        ("torn", "release", ("serving", "resume"), "serves a mixture"),
        ("paused", "wrote part", ("paused", None), "serves a mixture"),
        (
            "paused",
            "release",
            ("serving", None),
            "left it paused|as they were|live owner",
        ),
        ("written", "commit", ("serving", None), "not up to date"),
        ("written", "release", ("written", None), "left it paused|without a live owner"),
        ("torn", "wrote all", ("torn", None), "held another back|does not heal"),
    ],
)
def test_the_simulation_notices_a_wrong_transition(state, event, wrong, broken):
    # Only engines in lockstep stay in the state "written".
    keys = dict.fromkeys("ac", LOCKSTEP) if (state, event) == ("written", "release") else FLEETS[0]
    with (
        mock.patch.dict(machine.TRANSITIONS[state], {event: wrong}),
        pytest.raises(AssertionError, match=broken),
    ):
        every_single_fault(keys)


def test_the_simulation_notices_an_engine_that_handles_late_commands():
    def gullible(self, command, allows=EngineStateMachine._allows):
        return command.name == "pause" or allows(self, command)

    with mock.patch.object(EngineStateMachine, "_allows", gullible), pytest.raises(AssertionError):
        list(map(seeded_schedule, range(SEEDS)))


def test_the_simulation_notices_engines_in_lockstep_that_are_written_apart():
    with (
        mock.patch.object(Roster, "_unit_of", lambda _, engine: engine),
        mock.patch.object(Roster, "lacking_partners", return_value={}),
        pytest.raises(AssertionError, match="its partner ran"),
    ):
        live_through(FLEETS[-1], [Mishap("pause", "order is lost")])


def test_the_simulation_notices_a_pause_with_no_lease():
    def forgetful(self, hold, name, *arguments, set_timer=EngineStateMachine._set_timer):
        if name != "lease":
            set_timer(self, hold, name, *arguments)

    with (
        mock.patch.object(EngineStateMachine, "_set_timer", forgetful),
        pytest.raises(AssertionError, match="without a live owner"),
    ):
        live_through(FLEETS[0], [Mishap("write", "trainer dies")])


def test_the_simulation_notices_an_engine_that_obeys_an_older_owner():
    def obliging(self, command, allows=EngineStateMachine._allows):
        return allows(self, command.model_copy(update={"owner": None}))

    with (
        mock.patch.object(EngineStateMachine, "_allows", obliging),
        mock.patch.object(Roster, "superseded", return_value={}),
        pytest.raises(AssertionError, match="an older owner has written"),
    ):
        live_through(FLEETS[0], [Mishap("pause", "trainer is superseded")])


def test_only_a_whole_write_mends_torn_weights():
    for state, events in machine.TRANSITIONS.items():
        for event, (after, action) in events.items():
            assert state != "torn" or after == "torn" or event == "wrote all"
            assert (action == "resume") == (after == "serving" != state)


def picture():
    arrows = [
        f"    {state} --> {after}: {event}"
        for state, events in machine.TRANSITIONS.items()
        for event, (after, _) in events.items()
        if after != state
    ]
    return "\n".join(["```mermaid", "stateDiagram-v2", "    [*] --> serving", *arrows, "```"])


def test_the_manuals_picture_is_the_table():
    assert picture() in (Path(__file__).parents[3] / "docs" / "engines.md").read_text()


def test_standings():
    world = World({"a": "x", "b": "x", "c": "y", "d": "z"})
    world.update(1)
    world.mishaps = [Mishap("write", "worker fails", engine="c")]
    world.update("two")
    world.parts["b"][0].restart()
    world.parts["d"][0].is_up = False
    assert world.run(Coordinator.standings) == {
        "a": ("current", "two"),
        "b": ("stale", None),
        "c": ("torn", None),
        "d": ("away", None),
    }


def test_replicas_come_together_again_after_a_failure():
    world = World(FLEETS[2], [Mishap("write", "worker stalls", engine="b")])
    groups = []
    for version in (1, 2, 3):
        world.update(version)
        groups.append(sorted(world.trainer[0].roster.connections))
    assert groups[1:] == [[("a", "c"), ("b",)], [("a", "b", "c")]]


def test_no_message_has_a_connections_rank_numbers():
    workers = [
        WorkerId("http://a", 0, 0),
        WorkerId("http://a", 1, 0),
        WorkerId("http://b", 0, 0),
    ]
    text = "ranks 1 and 3 differ; rank 2, 4 and 9 more did not answer; max_lora_rank 2"
    assert in_users_terms(text, 2, workers) == (
        "rank 1 of the trainer and worker 1 of http://a differ; worker 0 of http://a, worker 0 of "
        "http://b and 9 more did not answer; max_lora_rank 2"
    )
