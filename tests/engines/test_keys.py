"""Where a trainer's key goes, that nothing shows it, and what odd servers are told to lack."""

import re
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

import pydist
from pydist import PydistError, RankError, cli
from pydist.core.job.messages import PROTOCOL
from pydist.serving import rendezvous
from pydist.serving.protocol.commands import Invitation
from pydist.serving.trainer.builtin import client_for
from tests import ranks
from tests.engines.canned import CONFIG, SGLANG, answering

SECRET = "hunter2"
WEIGHTS = {"w": torch.ones(2)}
INFO = {"pydist": "9.9", "vllm_config": CONFIG, "workers": 1}
NCCL = CONFIG | {"weight_transfer_config": {"backend": "nccl"}}
ODD = [
    ([404, 404], "no route for pydist; .*a key in PYDIST_API_KEY"),
    ([404, {"vllm_config": CONFIG}], "no route for pydist; .*a key in PYDIST_API_KEY"),
    (
        [404, {"vllm_config": CONFIG, "vllm_env": {"VLLM_PYDIST_VERSION": "0.3.0"}}],
        r"it has pydist 0.3.0, and the trainer 0\.\d+",
    ),
    ([401, 404], "give the api_key"),
    ([INFO | {"vllm_config": NCCL}], "backend is nccl, not pydist; .*no --weight-transfer-config"),
    ([INFO, {"protocol": 99, "pydist": "9.9"}], "it has pydist 9.9, and the"),
    *(([odd], "/server_info did not answer as an engine") for odd in ({}, [], None, b"<p>\xff")),
    ([{"vllm_config": "text"}], "/server_info did not answer as an engine"),
    ([404, {"internal_states": [], "version": "0.5.9"}], "SGLang 0.5.9 has not loaded pydist's"),
    ([404, SGLANG, 403], "/plugin_weight_update gave 403"),
    ([404, SGLANG, {"message": "text"}], "/plugin_weight_update did not answer as an engine"),
    ([404, SGLANG, {"message": '{"protocol": 99, "pydist": "9.9"}'}], "it has pydist 9.9, and"),
    ([INFO, 502], "/pydist/order gave 502"),
    ([INFO, [None]], "/pydist/order did not answer as an engine"),
    ([INFO, {"protocol": PROTOCOL, "state": 1}], "did not answer as pydist"),
]


@pytest.mark.parametrize(("replies", "message"), ODD)
def test_the_doctor_says_what_a_server_lacks(replies, message, capsys):
    with answering(*replies) as (url, keys):
        assert cli.main(["doctor", f"{url}/v1", "--api-key", f"{SECRET}\n"]) == 1
    assert re.match(f"{url}: PROBLEM: .*{message}", capsys.readouterr().out)
    assert set(keys) == {f"Bearer {SECRET}"}


def refused(rank, urls):
    errors = []
    for url in urls:
        with pytest.raises((PydistError, RankError)) as caught:
            pydist.connect_engines(url, WEIGHTS, timeout=30)
        errors.append(repr(caught.value))
    return errors


def test_no_reply_makes_ranks_part_ways():
    with ExitStack() as stack:
        urls = [stack.enter_context(answering(*replies))[0] for replies, _ in ODD]
        first, second = ranks.run(2, refused, urls)
    assert first == second
    for url, (_, message), error in zip(urls, ODD, first, strict=True):
        assert re.search(f"cannot connect to {url}: .*{message}", error)


def key_sent(make_api_key):
    with answering(502) as (url, keys), pytest.raises(RankError, match="gave 502"):
        pydist.connect_engines(url, WEIGHTS, api_key=make_api_key(url))
    return keys[0]


def test_which_key_is_sent(monkeypatch):
    assert key_sent(lambda url: None) == "Bearer made-up"
    assert key_sent(lambda url: " given\n") == "Bearer given"
    assert key_sent(lambda url: "") is None
    assert key_sent(lambda url: {f"{url.upper()}/v1/": "own", "other:80": "other"}) == "Bearer own"
    assert key_sent(lambda url: {"other:80": "other"}) == "Bearer made-up"
    monkeypatch.setenv("PYDIST_API_KEY", " \n")
    assert key_sent(lambda url: None) is None


def test_follow_ends_at_a_wrong_key_and_sends_the_variable(tmp_path, capsys):
    with pydist.Publisher(tmp_path, WEIGHTS) as publisher:
        publisher.publish(1)
    with answering(401, 404) as (url, keys):
        assert cli.main(["follow", str(tmp_path), url]) == 2
    assert "the key that was sent did not open it" in capsys.readouterr().err
    assert set(keys) == {"Bearer made-up"}


def assert_is_not_shown(error):
    """Neither in its message, nor in that of an error that led to it."""
    assert SECRET not in "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    ("api_key", "message"),
    [
        (f"{SECRET}\nmore", "a line break or another control character"),
        (SECRET.encode(), "must be a str, or a mapping from URL to str, not bytes"),
        ({f"{SECRET}:x": "127.0.0.1"}, "must map URLs like"),
        ({"host:80": SECRET, "http://host:80/v1": "other"}, "two keys for http://host:80"),
    ],
)
def test_bad_keys_are_refused_and_not_shown(api_key, message):
    with answering() as (url, keys), pytest.raises(PydistError, match=message) as caught:
        pydist.connect_engines(url, WEIGHTS, api_key=api_key)
    assert keys == []
    assert_is_not_shown(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        f"http://user:{SECRET}@127.0.0.1:1",
        f"{SECRET}@127.0.0.1:1",
        f"http://127.0.0.1:1/{SECRET}@127.0.0.1:1",
        f"http://127.0.0.1:1#{SECRET}@127.0.0.1:1",
        f"ftp://user:{SECRET}@[127.0.0.1",
        f"http://127.0.0.1:1/v1?api_key={SECRET}",
    ],
)
def test_a_url_with_a_secret_is_refused_and_not_shown(url, tmp_path, capsys):
    for engine in (url, [url.encode()]):
        with pytest.raises(PydistError, match="URL") as caught:
            pydist.connect_engines(engine, WEIGHTS)
        assert_is_not_shown(caught.value)
    for command in (["doctor"], ["follow", str(tmp_path)]):
        assert cli.main([*command, url]) == 2
        complaint = "".join(capsys.readouterr())
        assert "put the server's key in PYDIST_API_KEY" in complaint
        assert SECRET not in complaint


def examine(url):
    client_for(url, SECRET, timedelta(seconds=30)).examine()


def test_a_key_does_not_go_to_a_proxy(monkeypatch):
    with answering() as (proxy, proxys_keys), answering(INFO) as (url, keys):
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        examine(url)
    assert (proxys_keys, keys) == ([], [f"Bearer {SECRET}"])


@contextmanager
def echoing(status, location):
    """A server that repeats the key that it is given."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Location", location)
            self.end_headers()
            self.wfile.write(f"bad header: {self.headers['Authorization']}".encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("status", "message"),
    [(302, "a redirect"), (307, "a redirect"), (401, r"Bearer \*\*\*"), (500, r"Bearer \*\*\*")],
)
def test_a_key_follows_no_redirect_and_is_cut_out_of_replies(status, message):
    with (
        answering() as (elsewhere, keys),
        echoing(status, elsewhere) as url,
        pytest.raises(RankError, match=message) as caught,
    ):
        examine(url)
    assert keys == []
    assert_is_not_shown(caught.value)


def test_a_blank_address_does_not_open_every_interface():
    with pytest.raises(PydistError, match="address is blank"):
        pydist.connect_engines([], WEIGHTS, address=" ")


@pytest.mark.slow
def test_a_process_that_finds_the_meeting_but_has_no_token_is_refused():
    store = rendezvous.listen("127.0.0.1", 0)
    invitation = Invitation(
        address="127.0.0.1", port=store.port, token=SECRET, world_size=2, seconds=3, staging_bytes=1
    )
    guess = invitation.model_copy(update={"token": "guess"})
    trainers_view = rendezvous.meeting_store(store, invitation)
    strangers_view = rendezvous.meeting_store(rendezvous.reach("127.0.0.1", store.port), invitation)
    with ThreadPoolExecutor() as pool:
        trainer = pool.submit(rendezvous.enter, trainers_view, invitation, 0)
        stranger = pool.submit(rendezvous.enter, strangers_view, guess, 1)
        for side in (trainer, stranger):
            with pytest.raises((PydistError, RankError), match="another key|in time"):
                side.result()
    assert SECRET not in repr([invitation, store.list_keys(), store.multi_get(store.list_keys())])
