"""What becomes of requests during an update. Each check holds for every engine and version."""

import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock
from urllib.error import HTTPError

import pytest
import torch

import pydist
from pydist import RankError
from pydist.serving.client import ServerClient
from pydist.serving.protocol.commands import Command
from pydist.serving.trainer.builtin import client_for
from tests import ranks
from tests.engines.servers import (
    API_KEY,
    PROMPT,
    _generated,
    _open,
    _request,
    assert_serves,
    become,
    build,
    call,
    gap,
    generate,
    is_sglang,
)
from tests.stacks.engines import sleep, thaw, wake_kv_cache

KEEP_KV = {"in_flight": "keep", "keep_kv_cache": True}
MODES = {
    "wait": {"in_flight": "wait"},
    "abort": {"in_flight": "abort"},
    "keep": {"in_flight": "keep"},
    "keep_kv_cache": KEEP_KV,
}
SHORT_PROMPT = PROMPT[:8]
LONGEST = 500
"""The tokens that fit behind the short prompt. They take seconds, so no test waits for all."""


def _send(url, command):
    return client_for(url, API_KEY, timedelta(seconds=60)).send(command)


def status_of(url):
    return _send(url, Command(name="status"))


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def freeze(url):
    """The user's pause that leaves running requests their KV."""
    if is_sglang(url):
        call(url, "pause_generation", {"mode": "in_place"})
    else:
        call(url, "pause?mode=keep&clear_cache=false", {})


def kind_of(server):
    return json.loads((server.folder / "model" / "config.json").read_text())["model_type"]


class Stream:
    """A streaming request that a thread reads. It has been sent when this returns."""

    def __init__(self, url, count, prompt=PROMPT, **options):
        self.prompt = prompt
        self.events = []
        self._is_left = False
        self._reply = _request(url, count, prompt, stream=True, **options)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self._reply:
            for line in self._reply:
                if line.startswith(b"data: {"):
                    self.events.append(json.loads(line[5:]))
                if self._is_left:
                    break

    def count(self):
        return len(_generated(self.events[:])[0]) if self.events else 0

    def reach(self, count):
        wait_until(lambda: self.count() >= count or not self._reader.is_alive())
        return self

    def leave_after(self, more):
        """Hang up once so many more tokens have come, and return all that have."""
        wanted = self.count() + more
        self.reach(wanted)
        self._is_left = True
        assert self.count() >= wanted, "it was cut short"
        return self.result()

    def join(self):
        self._reader.join(100)
        assert not self._reader.is_alive()
        return self.events

    def result(self):
        """Tokens and their log-probabilities."""
        return _generated(self.join())


def ask(url, prompt, **options):
    with _request(url, 2, prompt, **options) as reply:
        return _generated([json.load(reply)])


def cached_tokens(url, prompt, **options):
    """How many tokens of a prompt the engine finds in its prefix cache."""
    if is_sglang(url):
        with _request(url, 1, prompt, **options) as reply:
            return json.load(reply)["meta_info"]["cached_tokens"]

    def hits():
        with _open(url, "metrics", None) as reply:
            lines = [line for line in reply if line.startswith(b"vllm:prefix_cache_hits_total")]
        return sum(float(line.split()[-1]) for line in lines)

    before = hits()
    ask(url, prompt, **options)
    return hits() - before


def _errors(logits, tokens, logprobs):
    """How far each log-probability is from what the logits give."""
    return (logits.log_softmax(-1)[range(len(tokens)), tokens] - torch.tensor(logprobs)).abs()


@torch.no_grad()
def count_old_tokens(old, prompt, tokens, logprobs):
    """How many tokens of an answer the old weights made."""
    logits = old(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    changed = (_errors(logits, tokens, logprobs) > 1e-4).nonzero()
    assert len(changed), "the answer ended before the update"
    return int(changed[0])


@torch.no_grad()
def fate_of(old, new, prompt, tokens, logprobs):
    """How an answer went on after an update: over the old KV, or with its KV computed again."""
    ids = torch.tensor([prompt + tokens])
    switch = count_old_tokens(old, prompt, tokens, logprobs)
    cut = len(prompt) + switch - 1
    cache = old(ids[:, :cut], use_cache=True).cache
    # One token at a time, since a recurrent state takes no more.
    steps = [new(token, cache=cache).logits[0] for token in ids[:, cut:-1].split(1, 1)]
    logits = {"kept": torch.cat(steps), "recomputed": new(ids).logits[0, cut:-1]}
    gaps = {
        fate: float(_errors(each, tokens[switch:], logprobs[switch:]).max())
        for fate, each in logits.items()
    }
    return next((fate for fate, largest in gaps.items() if largest < 1e-4), gaps)


@contextmanager
def once_paused(action):
    """Within an update, call `action` when the engine has stopped and has its old weights."""
    send = ServerClient.send
    results = []

    def sending(client, command):
        status = send(client, command)
        if command.name == "pause" and not status.is_pausing and not results:
            results.append(action())
        return status

    with mock.patch.object(ServerClient, "send", sending):
        yield results


def check_kept_kv(server):
    """The oracle is transformers: the new weights over a cache that the old weights filled."""
    url, kind = server.url, kind_of(server)
    model = build(kind, 30)
    own_salt = {"extra_key" if is_sglang(url) else "cache_salt": "tenant"}
    with pydist.connect_engines(url, model) as engines:
        engines.update()
        # The version stays the same, and the second time a fence is up already.
        for seed in (31, 32):
            old = build(kind, seed - 1)
            ask(url, PROMPT, **own_salt)
            # Its third block of 128 tokens is filled a few tokens after the update.
            running = Stream(url, 135, PROMPT + PROMPT[:72]).reach(1)
            freeze(url)
            waiting = Stream(url, 4)
            new = become(model, seed)
            engines.update(version="same", **KEEP_KV)
            thaw(url)

            tokens, logprobs = running.leave_after(16)
            assert fate_of(old, new, running.prompt, tokens, logprobs) == "kept"
            assert gap(new, *waiting.result()) < 1e-4
            assert gap(new, *ask(url, PROMPT, **own_salt)) < 1e-4
            next_turn = running.prompt + tokens
            assert gap(new, *ask(url, next_turn), next_turn) < 1e-4


def check_each_token_is_labelled(server, options):
    """A step that the old weights began must not be put down to the new ones."""
    url, kind = server.url, kind_of(server)
    model = build(kind, 46)
    with pydist.connect_engines(url, model) as engines:
        engines.update(version=46)
        asks_for_labels = {} if is_sglang(url) else {"return_weight_versions": True}
        running = Stream(url, 120, SHORT_PROMPT, **asks_for_labels).reach(1)
        freeze(url)
        become(model, 47)
        engines.update(version=47, **options)
        thaw(url)
    switch = count_old_tokens(build(kind, 46), SHORT_PROMPT, *running.result())
    last = running.events[-1]
    labelled = last["meta_info"] if is_sglang(url) else last["choices"][0]
    assert labelled["weight_versions"] == [
        {"version": "46", "start": 0, "end": switch},
        {"version": "47", "start": switch, "end": 120},
    ]


def check_the_cache_behind_a_fence(server):
    """It still works, and still keeps apart what clients keep apart."""
    url, kind = server.url, kind_of(server)
    field = "extra_key" if is_sglang(url) else "cache_salt"
    with pydist.connect_engines(url, build(kind, 33)) as engines:
        engines.update(**KEEP_KV)
    salts = [{}, {}, {field: "a"}, {field: "a"}, {field: "b"}]
    are_hits = [cached_tokens(url, PROMPT, **salt) >= 256 for salt in salts]
    assert are_hits == [False, True, False, True, False]


def check_arrivals_wait(server, options):
    url, kind = server.url, kind_of(server)
    model = build(kind, 34)
    count = 20 if options["in_flight"] == "wait" else LONGEST
    with pydist.connect_engines(url, model) as engines, ThreadPoolExecutor() as pool:
        engines.update()
        old = build(kind, 34)
        new = become(model, 35)
        running = Stream(url, count, SHORT_PROMPT).reach(1)

        def arrive():
            plain, stream = pool.submit(generate, url), Stream(url, 8)
            time.sleep(0.2)
            return plain, stream, plain.done() or bool(stream.events)

        with once_paused(arrive) as arrivals:
            engines.update(**options)
        ((plain, stream, was_answered_early),) = arrivals
        assert not was_answered_early
        for tokens, logprobs in (plain.result(), stream.result()):
            assert len(tokens) == 8
            assert gap(new, tokens, logprobs) < 1e-4

    if options["in_flight"] == "keep":
        fate = "kept" if options == KEEP_KV else "recomputed"
        assert fate_of(old, new, SHORT_PROMPT, *running.leave_after(2)) == fate
    else:
        tokens, logprobs = running.result()
        assert (len(tokens) == count) == (options["in_flight"] == "wait")
        assert gap(old, tokens, logprobs, SHORT_PROMPT) < 1e-4


def check_drain_timeout(server):
    url, kind = server.url, kind_of(server)
    model = build(kind, 36)
    with pydist.connect_engines(url, model) as engines, ThreadPoolExecutor() as pool:
        engines.update()
        new = become(model, 37)
        running = Stream(url, LONGEST, SHORT_PROMPT).reach(1)

        def arrive_in_the_drain():
            wait_until(lambda: update.done() or status_of(url).state != "serving")
            return generate(url)

        update = pool.submit(engines.update, drain_timeout=0.5)
        waiting = pool.submit(arrive_in_the_drain)
        update.result()
    tokens, logprobs = running.result()
    assert 0 < len(tokens) < LONGEST
    assert gap(build(kind, 36), tokens, logprobs, SHORT_PROMPT) < 1e-4
    assert len(waiting.result()[0]) == 8
    assert gap(new, *waiting.result()) < 1e-4


def assert_says_to_retry(request):
    with pytest.raises(HTTPError) as caught:
        request()
    with caught.value as reply:
        assert (reply.code, reply.headers["Retry-After"]) == (503, "1")
        assert b"has failed midway" in reply.read()


def check_a_torn_engine(server):
    url, kind = server.url, kind_of(server)
    model = build(kind, 38)
    fault = server.folder / "fault"
    with pydist.connect_engines(url, model) as engines, ThreadPoolExecutor() as pool:
        engines.update()
        running = Stream(url, LONGEST, SHORT_PROMPT).reach(1)

        def arrive():
            arrivals = pool.submit(generate, url), Stream(url, 8)
            time.sleep(0.2)
            return arrivals

        new = become(model, 39)
        fault.write_text("raise")
        try:
            with once_paused(arrive) as arrivals, pytest.raises(RankError, match="serves nothing"):
                engines.update(**KEEP_KV)
        finally:
            fault.unlink()

        ((plain, stream),) = arrivals
        assert_says_to_retry(plain.result)
        assert "error" in stream.join()[0]
        tokens, logprobs = running.result()
        assert 0 < len(tokens) < LONGEST
        assert gap(build(kind, 38), tokens, logprobs, SHORT_PROMPT) < 1e-4
        assert_says_to_retry(lambda: Stream(url, 8))
        assert_says_to_retry(lambda: generate(url))

        with once_paused(arrive) as arrivals:
            engines.update(**KEEP_KV)
        for request in arrivals[0]:
            assert gap(new, *request.result()) < 1e-4
    assert_serves(url, new)


def _pause_and_fall_silent(url, **options):
    """As a trainer that is cut off. Returns once the engine has ended the pause by itself."""
    status = status_of(url)
    lease = {"lease_seconds": 0.3, "reply_seconds": 0, "update": f"lost {status.epoch}"}
    turn = {"instance": status.profile.instance, "epoch": status.epoch}
    assert _send(url, Command(name="pause", **lease, **turn, **options)).state != "serving"
    wait_until(lambda: status_of(url).state == "serving")


def check_a_lease_that_runs_out(server):
    """Running requests go on as if nothing had happened, and the user's pause stays."""
    url, kind = server.url, kind_of(server)
    with pydist.connect_engines(url, model := build(kind, 48)) as engines:
        engines.update()
    running = Stream(url, LONGEST, SHORT_PROMPT).reach(1)
    _pause_and_fall_silent(url, in_flight="wait")
    _pause_and_fall_silent(url, **KEEP_KV)
    freeze(url)
    _pause_and_fall_silent(url, in_flight="keep")
    assert status_of(url).activity.is_paused_by_user
    thaw(url)
    assert gap(model, *running.leave_after(4), SHORT_PROMPT) < 1e-4
    assert_serves(url, model)


def _die_in_the_drain(rank, url, kind, how, timeout, folder):
    def die():
        wait_until(lambda: status_of(url).state != "serving")
        os.kill(os.getpid(), how)

    with pydist.connect_engines(url, build(kind, 41), timeout=timeout) as engines:
        (folder / "connected").touch()
        wait_until((folder / "generating").exists)
        threading.Thread(target=die, daemon=True).start()
        engines.update()


def check_a_trainer_that_is_killed(server, how, folder):
    """No other trainer comes. SIGTERM ends the pause at once, and the lease does after SIGKILL."""
    url, kind = server.url, kind_of(server)
    with pydist.connect_engines(url, old := build(kind, 40)) as engines:
        engines.update(version=40)

    def generate_once_connected():
        wait_until((folder / "connected").exists)
        stream = Stream(url, LONGEST, SHORT_PROMPT).reach(1)
        (folder / "generating").touch()
        return stream

    timeout = 8 if how == signal.SIGKILL else 600
    with ThreadPoolExecutor() as pool:
        running = pool.submit(generate_once_connected)
        ranks.run(1, _die_in_the_drain, url, kind, how, timeout, folder, may_die=True)
    if how == signal.SIGTERM:
        assert status_of(url).state == "serving"
    # A user who finds the engine paused may well try this. It must do no harm.
    thaw(url)
    assert_serves(url, old)
    status = status_of(url)
    assert (status.state, status.version) == ("serving", 40)
    tokens, logprobs = running.result().leave_after(0)
    assert len(tokens) > 8
    assert gap(old, tokens, logprobs, SHORT_PROMPT) < 1e-4


def check_the_users_pause_is_told_and_kept(server):
    """The user's pause and resume during an update take effect when it ends."""
    url, kind = server.url, kind_of(server)
    model = build(kind, 42)
    with pydist.connect_engines(url, model) as engines, ThreadPoolExecutor() as pool:
        with once_paused(lambda: freeze(url)):
            engines.update(**KEEP_KV)
        assert status_of(url).activity.is_paused_by_user
        waiting = pool.submit(generate, url)

        def resume():
            thaw(url)
            time.sleep(0.2)
            return waiting.done()

        new = become(model, 43)
        with once_paused(resume) as was_answered_early:
            engines.update(**KEEP_KV)
        assert was_answered_early == [False]
        assert gap(new, *waiting.result()) < 1e-4
    assert not status_of(url).activity.is_paused_by_user


def check_a_sleep_during_an_update(server):
    """The weights are woken for the write, and the rest sleeps on until its user wakes it."""
    url, model = server.url, build(kind_of(server), 49)
    with pydist.connect_engines(url, model) as engines, once_paused(lambda: sleep(url)):
        engines.update(**KEEP_KV)
    activity = status_of(url).activity
    assert (activity.is_asleep, activity.are_weights_asleep) == (True, False)
    wake_kv_cache(url)
    assert not status_of(url).activity.is_asleep
    assert_serves(url, model)
