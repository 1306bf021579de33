"""What becomes of a real server when the trainer, the network or a worker fails."""

import logging
import os
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock
from urllib.error import HTTPError

import pytest

import pydist
from pydist import PydistError, RankError
from pydist.serving import rendezvous
from pydist.serving.client import ServerClient
from tests import ranks
from tests.engines.in_flight import status_of, wait_until
from tests.engines.servers import (
    PROMPT,
    assert_serves,
    become,
    build,
    call,
    gap,
    generate,
    generating,
    sharded,
)
from tests.reshard.transports import faulty
from tests.serving.protocol.simulation import Mishap, World

pytestmark = [pytest.mark.engines, pytest.mark.filterwarnings("ignore:vLLM reloads layer by layer")]


def assert_refuses(url):
    with pytest.raises(HTTPError, match="503") as refusal:
        generate(url)
    refusal.value.close()


def heal(url, seed):
    with pydist.connect_engines(url, model := build("llama", seed)) as engines:
        engines.update()
    assert_serves(url, model)


def suffer(rank, url, mishap):
    """The error of an update that it strikes."""
    due, give = [mishap], ServerClient.send

    def strike(command, is_after):
        is_due_after = mishap.is_after or mishap.kind == "reply is lost"
        if due and (command.name, is_after) == (mishap.command, is_due_after):
            due.clear()
            if mishap.kind == "trainer dies":
                os._exit(1)
            raise RankError("/pydist/order gave 502")

    def send(client, command):
        strike(command, False)
        status = give(client, command)
        strike(command, True)
        return status

    with pydist.connect_engines(url, build("llama", 21), timeout=8) as engines:
        try:
            with mock.patch.object(ServerClient, "send", send):
                engines.update(version=21)
        except RankError as error:
            return str(error)


@pytest.mark.parametrize(
    "mishap",
    [
        Mishap("pause", "reply is lost"),
        Mishap("pause", "trainer dies", is_after=True),
        Mishap("write", "order is lost"),
        Mishap("write", "reply is lost"),
        Mishap("write", "trainer dies", is_after=True),
    ],
    ids=lambda mishap: f"{mishap.command}: {mishap.kind}",
)
def test_a_server_fares_as_the_simulation_says(llamas, mishap):
    url, world = llamas[0].url, World({"a": "x"}, [mishap])
    heal(url, 20)
    failures, engine = world.update(21), world.parts["a"][0]
    (error,) = ranks.run(1, suffer, url, mishap, may_die=True)
    if failures:
        assert error.startswith(f"{url} was not updated, and {failures['a'].fate}: ")
    else:
        assert error == (ranks.DIED if failures is None else None)
    # If no release has come, the lease ends the pause.
    world.wait()
    wait_until(lambda: status_of(url).state in ("serving", "torn"))
    assert status_of(url).state == engine.machine.state
    if engine.serves:
        assert_serves(url, build("llama", 21 if engine.weights == [21, 21] else 20))
    else:
        assert_refuses(url)


def test_a_preempted_request_ends_on_the_old_weights(llamas):
    url, model = llamas[1].url, build("llama", 22)
    prompts = [[(first + token) % 311 for token in PROMPT + PROMPT[:60]] for first in (1, 2)]
    with pydist.connect_engines(url, model) as engines, ThreadPoolExecutor() as pool:
        engines.update()
        running = [generating(pool, url, 90, prompt) for prompt in prompts]
        become(model, 23)
        engines.update()
    for prompt, request in zip(prompts, running, strict=True):
        assert gap(build("llama", 22), *request.result(), prompt) < 1e-4
    assert_serves(url, model)


def interrupt_the_drain(rank, url):
    with pydist.connect_engines(url, build("llama", 24)) as engines, ThreadPoolExecutor() as pool:

        def end():
            while not call(url, "is_paused")["is_paused"]:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        generating(pool, url, 80)
        pool.submit(end)
        with pytest.raises(KeyboardInterrupt):
            engines.update()
        return call(url, "is_paused")["is_paused"]


def test_ctrl_c_ends_the_pause(llamas):
    assert ranks.run(1, interrupt_the_drain, llamas[0].url) == [False]
    heal(llamas[0].url, 25)


def die_midway(rank, url):
    faulty.before("arrival", 1, lambda _: os._exit(1))
    with warnings.catch_warnings(action="ignore"):
        pydist.connect_engines(url, build("llama", 17), staging_bytes=1 << 16).update()


def lose_a_rank(rank, url):
    if rank:
        faulty.before("arrival", 1, lambda _: os._exit(1))
    engines = pydist.connect_engines(url, sharded(build("llama", 17)), staging_bytes=1 << 16)
    with pytest.raises(RankError, match="rank 1 died") as caught:
        engines.update()
    return caught.value.destination


def test_a_trainer_that_loses_a_rank_midway_says_so(llamas):
    assert ranks.run(2, lose_a_rank, llamas[0].url, may_die=True) == ["partial", ranks.DIED]
    assert_refuses(llamas[0].url)
    heal(llamas[0].url, 17)


@pytest.mark.parametrize("index", [0, 1])
def test_nothing_but_an_update_makes_a_torn_engine_serve(llamas, index):
    url, model = llamas[index].url, build("llama", 18)
    assert ranks.run(1, die_midway, url, may_die=True) == [ranks.DIED]
    with pydist.connect_engines(url, model) as engines:
        for route in ("pause?mode=wait", "wake_up", "resume"):
            call(url, route, {})
            assert_refuses(url)
        assert engines.status() == {url: ("torn", None)}
        engines.update(version="healed")
        assert engines.status() == {url: ("current", "healed")}
    assert_serves(url, model)


@pytest.mark.parametrize("index", [0, 1])
def test_a_users_pause_stays_as_it_was(llamas, index):
    url, model = llamas[index].url, build("llama", 6)
    with pydist.connect_engines(url, model) as engines, ThreadPoolExecutor() as pool:
        call(url, "pause?mode=abort", {})
        engines.update()
        assert_refuses(url)
        call(url, "pause?mode=keep", {})
        waiting = pool.submit(generate, url)
        become(model, 7)
        engines.update()
        assert (call(url, "is_paused")["is_paused"], waiting.done()) == (True, False)
        call(url, "resume", {})
        assert gap(model, *waiting.result()) < 1e-4


def test_requests_that_a_user_has_frozen_do_not_mix_versions_unasked(llamas):
    url, model = llamas[0].url, build("llama", 26)
    with pydist.connect_engines(url, model) as engines, ThreadPoolExecutor() as pool:
        engines.update()
        frozen = generating(pool, url, 80)
        call(url, "pause?mode=keep", {})
        become(model, 27)
        with pytest.raises(RankError, match="as they were: .*pass in_flight='keep' or 'abort'"):
            engines.update()
        call(url, "resume", {})
        assert gap(build("llama", 26), *frozen.result()) < 1e-4
        assert engines.status()[url].state == "stale"


def test_a_stalled_worker_is_named_and_the_wait_is_told(llamas, caplog):
    server, model = llamas[0], build("llama", 15)
    with pydist.connect_engines(server.url, model, timeout=6) as engines:
        (server.folder / "fault").write_text("stall")
        try:
            with pytest.raises(
                RankError, match=f"serves nothing.*worker . of {server.url} did not"
            ):
                engines.update()
        finally:
            (server.folder / "fault").unlink()
        assert f"for {server.url} to take the weights (phase: transfer)" in caplog.text
        assert_refuses(server.url)
        with caplog.at_level(logging.INFO, "pydist"):
            engines.update(version=16)
    assert f"reconnecting to {server.url}" in caplog.text
    assert f"updated {server.url} to version 16 in" in caplog.text
    assert_serves(server.url, model)


@pytest.mark.filterwarnings("ignore:vLLM reloads layer by layer")
def test_an_engine_that_cannot_wake_says_so_and_is_not_waited_for(llamas):
    server, model = llamas[1], build("llama", 17)
    with pydist.connect_engines(server.url, model, timeout=3000) as engines:
        call(server.url, "sleep?level=2", {})
        (server.folder / "fault").write_text("raise")
        try:
            with pytest.raises(RankError, match="asked to fail"):
                engines.update()
        finally:
            (server.folder / "fault").unlink()
        engines.update()
    call(server.url, "wake_up?tags=kv_cache", {})
    assert_serves(server.url, model)


def die_while_connecting(rank, url):
    rendezvous.enter = lambda *_: os._exit(1)
    pydist.connect_engines(url, build("llama", 0), timeout=3)


def test_a_trainer_that_dies_while_connecting_leaves_it_serving(llamas):
    before = generate(url := llamas[0].url)
    assert ranks.run(1, die_while_connecting, url, may_die=True) == [ranks.DIED]
    assert generate(url)[0] == before[0]


def test_a_nan_is_refused_and_the_old_version_stays(llamas):
    url, model = llamas[0].url, build("llama", 28)
    with pydist.connect_engines(url, model) as engines:
        engines.update(version=28)
        model.model.layers[1].mlp.up_proj.weight.data[5, 7] = float("nan")
        with pytest.raises(PydistError, match="model.layers.1.mlp.up_proj.weight has a NaN"):
            engines.update(version=29)
        assert engines.status() == {url: ("current", 28)}
    assert_serves(url, build("llama", 28))


def test_after_a_failure_midway_it_serves_nothing(llamas):
    server = llamas[0]
    with pydist.connect_engines(server.url, build("llama", 9)) as engines:
        (server.folder / "fault").write_text("raise")
        with pytest.raises(
            RankError, match="serves nothing.*worker . of .*asked to fail"
        ) as caught:
            engines.update()
    (server.folder / "fault").unlink()
    assert caught.value.destination == "partial"
    assert_refuses(server.url)
    heal(server.url, 9)
