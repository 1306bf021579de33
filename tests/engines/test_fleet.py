"""A real server whose trainer is told to end or is superseded, and `verify` and `doctor` on it."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest

import pydist
from pydist import PydistError, RankError
from pydist.cli import command as cli
from pydist.serving.client import ServerClient
from pydist.serving.protocol.commands import Command
from pydist.serving.trainer.builtin import client_for
from tests import ranks
from tests.engines.servers import assert_serves, become, build, call, sharded
from tests.reshard.transports import faulty

pytestmark = [pytest.mark.engines, pytest.mark.filterwarnings("ignore:vLLM reloads layer by layer")]


def status_of(url):
    return client_for(url, None, timedelta(seconds=60)).send(Command(name="status"))


def give(url, seed):
    with pydist.connect_engines(url, build("llama", seed)) as engines:
        engines.update(version=seed)


def signalling_once_paused(number, handled):
    """A patch that signals this process when an engine has first paused.

    The pause's reply is kept back until the event `handled` is set.
    """
    send = ServerClient.send
    due = [number]

    def send_and_signal(client, command):
        status = send(client, command)
        if command.name == "pause" and due:
            os.kill(os.getpid(), due.pop())
            handled.wait(60)
        return status

    return mock.patch.object(ServerClient, "send", send_and_signal)


def end_once_paused(rank, url, number, in_background):
    with (
        pydist.connect_engines(url, build("llama", 41)) as engines,
        signalling_once_paused(number, threading.Event()),
    ):
        engines.start().wait() if in_background else engines.update()


@pytest.mark.parametrize("in_background", [False, True])
def test_it_serves_at_once_after_sigterm(llamas, in_background):
    give(url := llamas[0].url, 40)
    arguments = url, signal.SIGTERM, in_background
    assert ranks.run(1, end_once_paused, *arguments, may_die=True) == [ranks.DIED]
    assert status_of(url).state == "serving"
    assert_serves(url, build("llama", 40))


def handle_sigterm(rank, url, exits):
    handled = threading.Event()
    states = []

    def handler(number, frame):
        states.append(status_of(url).state)
        handled.set()
        if exits:
            sys.exit(1)

    signal.signal(signal.SIGTERM, handler)
    with (
        pydist.connect_engines(url, build("llama", 42)) as engines,
        signalling_once_paused(signal.SIGTERM, handled),
    ):
        if exits:
            with pytest.raises(SystemExit):  # noqa: PT012 - The signal may come in either call.
                started = engines.start()
                time.sleep(60)
            with pytest.raises(RankError, match="given up, since a signal has interrupted rank 0"):
                started.wait()
        else:
            engines.update()
    assert signal.getsignal(signal.SIGTERM) is handler
    return states


@pytest.mark.parametrize(("exits", "seed"), [(False, 42), (True, 40)])
def test_a_users_handler_runs_after_the_release_and_decides(llamas, exits, seed):
    give(url := llamas[0].url, 40)
    assert ranks.run(1, handle_sigterm, url, exits) == [["serving"]]
    assert status_of(url).state == "serving"
    assert_serves(url, build("llama", seed))


def end_midway(rank, url):
    faulty.before("arrival", 1, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    model = sharded(build("llama", 43))
    pydist.connect_engines(url, model, staging_bytes=1 << 16).update(version=43)


def test_sigterm_in_a_write_does_not_tear_it(llamas):
    url = llamas[0].url
    assert ranks.run(2, end_midway, url, may_die=True) == [ranks.DIED] * 2
    assert (status_of(url).state, status_of(url).version) == ("serving", 43)
    assert_serves(url, build("llama", 43))


def test_the_doctor_tells_who_has_paused_it(llamas, capsys):
    url = llamas[0].url

    def doctor():
        return cli.main(["doctor", url]), capsys.readouterr().out.removeprefix(f"{url}: ")

    ranks.run(1, end_once_paused, url, signal.SIGKILL, False, may_die=True)
    code, text = doctor()
    assert (code, text.startswith("paused in an update by process")) == (1, True), text
    give(url, 44)
    call(url, "pause?mode=keep", {})
    try:
        assert doctor()[1].startswith("paused by its user")
    finally:
        call(url, "resume", {})
    assert doctor() == (0, "ready, with 2 workers in float32; version: 44\n")


def test_the_newer_trainer_wins_and_the_older_is_told(llamas):
    url = llamas[0].url
    with pydist.connect_engines(url, build("llama", 45)) as older:
        older.update()
        # One that only looks gives the engine back.
        with pydist.connect_engines(url, build("llama", 45)) as inspector:
            inspector.verify()
        older.update()
        give(url, 46)
        for _ in range(2):
            with pytest.raises(
                RankError, match=f"a newer trainer or follower, process {os.getpid()}"
            ):
                older.update()
    assert_serves(url, build("llama", 46))


@pytest.mark.parametrize("index", [0, 1])
def test_verify_names_a_weight_that_differs_and_changes_nothing(llamas, index):
    url = llamas[index].url
    model = build("llama", 0)
    with pydist.connect_engines(url, model) as engines:
        for seed in (47, 48):
            become(model, seed)
            engines.update(version=seed)
        epoch = status_of(url).epoch
        engines.verify()
        # The engine's kernels repack the second of these.
        for name in ("self_attn.k_proj", "mlp.down_proj", "input_layernorm"):
            weight = model.get_parameter(f"model.layers.1.{name}.weight").data.view(-1)
            weight[-1] = -weight[-1]
            with pytest.raises(PydistError, match=f"{url} does not hold .*layers.1.{name}.weight"):
                engines.verify()
            weight[-1] = -weight[-1]
        engines.verify()
        assert status_of(url).epoch == epoch, "it has been paused"
    assert_serves(url, model)


def test_verify_wakes_nothing_and_sees_what_a_sleep_has_lost(llamas):
    url = llamas[1].url
    with pydist.connect_engines(url, build("llama", 49)) as engines:
        engines.update()
        call(url, "sleep?level=2", {})
        with pytest.raises(RankError, match="cannot be compared: its user has put it to sleep"):
            engines.verify()
        assert status_of(url).activity.are_weights_asleep
        call(url, "wake_up", {})
        with pytest.raises(PydistError, match="has changed since the last update wrote it"):
            engines.verify()
        engines.update()
        engines.verify()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_kv_cache": True}, "pass in_flight='keep' too"),
        ({"in_flight": "keep", "keep_kv_cache": "yes"}, "keep_kv_cache must be a bool"),
        ({"in_flight": "abort", "drain_timeout": 3}, "leave one of the two out"),
        ({"drain_timeout": -1}, "drain_timeout must be a finite number"),
        ({"drain_timeout": float("nan")}, "drain_timeout must be a finite number"),
        ({"max_unavailable": 0}, "max_unavailable"),
        ({"max_unavailable": 0.5}, "max_unavailable"),
    ],
)
def test_bad_options_are_refused(options, message):
    with (
        pydist.connect_engines([], build("llama", 0)) as engines,
        pytest.raises(PydistError, match=message),
    ):
        engines.update(**options)
