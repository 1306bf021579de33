"""Servers that are alike share one plan, and one that fails does not hold the others back."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import pydist
from pydist import RankError
from pydist.serving.client import ServerClient
from pydist.serving.trainer import driver
from pydist.serving.worker import sync
from tests import ranks
from tests.engines.servers import (
    assert_serves,
    become,
    build,
    call,
    gap,
    generating,
    serving,
    sharded,
)

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    yield from serving(tmp_path_factory, *[("qwen3",)] * 3)


@pytest.fixture
def urls(replicas):
    """The trainer seems to be on a host of its own."""
    with mock.patch.object(sync, "host_identity", return_value="trainer"):
        yield [server.url for server in replicas]


@pytest.fixture
def commands():
    """Each command that a server has answered, in order, as its name and the server's URL."""
    answered = []
    send = ServerClient.send

    def send_and_note(client, command):
        status = send(client, command)
        answered.append((command.name, client.name))
        return status

    with mock.patch.object(ServerClient, "send", send_and_note):
        yield answered


def paused_sets(commands):
    """The sets of servers that have been paused at the same time."""
    paused = set()
    sets = set()
    for name, url in commands:
        if name == "pause":
            paused.add(url)
            sets.add(frozenset(paused))
        elif name == "write":
            paused.remove(url)
    return sets


def copies_sent(report, model):
    return report.transfer.sent_bytes / sum(x.nbytes for x in model.parameters())


def assert_all_serve(urls, model, version):
    for url in urls:
        assert_serves(url, model)
        assert call(url, "weight_info") == {"weight_version": str(version)}


def train(rank, urls):
    mock.patch.object(sync, "host_identity", return_value="trainer").start()
    model = sharded(build("qwen3", 0))
    with pydist.connect_engines(urls, model) as engines:
        for step in (1, 2):
            whole = become(model, step)
            started = engines.start(version=step, verify=step == 2)
            model(torch.tensor([[1, 2, 3]])).logits.sum().backward()
            report = started.wait()
            assert_all_serve(urls, whole, step)
    return copies_sent(report, whole)


def test_a_trainer_sends_one_model_while_it_computes(urls):
    assert sum(ranks.run(2, train, urls)) == pytest.approx(1)


def test_the_set_changes(urls):
    with pydist.connect_engines(urls[0], model := build("qwen3", 3)) as engines:
        nobody = f"http://127.0.0.1:{ranks.free_port()}"
        with pytest.raises(RankError, match=f"cannot connect to {nobody}"):
            engines.add([*urls[1:], nobody])
        engines.add(urls[1:])
        assert copies_sent(engines.update(version=3), model) == 1
        engines.remove(urls[1])
        become(model, 4)
        assert copies_sent(engines.update(version=4), model) == 1
    assert_all_serve(urls[::2], model, 4)
    assert_all_serve(urls[1:2], build("qwen3", 3), 3)


def test_a_current_server_is_not_paused_when_another_joins(urls, commands):
    with pydist.connect_engines(urls[0], model := build("qwen3", 12)) as engines:
        engines.update(version=12)
        engines.add(urls[1])
        commands.clear()
        engines.update(version=12)
        assert paused_sets(commands) == {frozenset(urls[1:2])}
        assert engines.status() == dict.fromkeys(urls[:2], ("current", 12))

        # The same label on other weights must not be believed.
        engines.add(urls[2])
        become(model, 13)
        engines.update(version=12)
        engines.verify()
    assert_all_serve(urls, model, 12)


def test_no_more_than_max_unavailable_are_paused(urls, commands):
    with pydist.connect_engines(urls, model := build("qwen3", 14)) as engines:
        engines.update(version=14, max_unavailable=2)
    assert max(map(len, paused_sets(commands))) == 2
    assert_all_serve(urls, model, 14)


def test_an_idle_server_is_not_paused_while_another_drains(urls, commands):
    model = build("qwen3", 15)
    with pydist.connect_engines(urls, model) as engines, ThreadPoolExecutor() as pool:
        engines.update()
        become(model, 16)
        commands.clear()
        running = generating(pool, urls[0], 200)
        engines.update(version=16)
    assert all(len(paused) == 1 for paused in paused_sets(commands) if urls[0] in paused)
    assert gap(build("qwen3", 15), *running.result()) < 1e-4
    assert_all_serve(urls, model, 16)


def test_weights_that_change_under_a_start_are_never_served(urls):
    with pydist.connect_engines(urls[:2], model := build("qwen3", 5)) as engines:
        engines.update(version=5)
        has_changed, hold = threading.Event(), ServerClient.send
        with mock.patch.object(ServerClient, "send", lambda *x: has_changed.wait(60) and hold(*x)):
            started = engines.start(version=6)
            become(model, 6)
            has_changed.set()
            with pytest.raises(RankError, match="as they were.*was written between start"):
                started.wait()
        assert_all_serve(urls[:2], build("qwen3", 5), 5)
        assert copies_sent(engines.update(version=5), model) == 1
        engines.start(version=6)
    assert_all_serve(urls[:2], model, 6)


def test_servers_that_cannot_be_joined_together_say_so(urls):
    def alone(connection, *arguments, real=driver.DraftingSync):
        made = real(connection, *arguments)
        if connection.size() > 2:
            raise RankError("no route")
        return made

    model = build("qwen3", 7)
    with (
        mock.patch.object(driver, "DraftingSync", alone),
        pytest.warns(match="their own copy.*no route"),
    ):
        engines = pydist.connect_engines(urls, model)
    with engines:
        assert copies_sent(engines.update(version=7), model) == 3
    assert_all_serve(urls, model, 7)


@pytest.mark.parametrize("fault", ["raise", "stall", "die"])
def test_one_fails_midway(replicas, urls, fault):
    order, steady = replicas[1].folder / "fault", urls[::2]
    with pydist.connect_engines(urls, model := build("qwen3", 0), timeout=5) as engines:
        order.write_text(fault)
        try:
            for step in (8,) if fault == "stall" else (8, 9):
                become(model, step)
                with pytest.raises(RankError, match=f"{urls[1]} was not updated") as caught:
                    engines.update(version=step)
                assert not any(url in str(caught.value) for url in steady)
                assert_all_serve(steady, model, step)
        finally:
            order.unlink()
        if fault != "die":
            engines.update(version=10)
            assert copies_sent(engines.update(version=11), model) == 1
            assert_all_serve(urls, model, 11)
