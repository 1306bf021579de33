"""What `connect_engines` refuses before it needs a running vLLM."""

import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import torch

import pydist
from pydist import PydistError, RankError
from pydist.engines import door
from pydist.engines.controls import url_of
from pydist.engines.vllm_model import VllmModel, _refuse_settings
from tests.ranks import free_port, on_ranks

WEIGHTS = {"w": torch.ones(1)}


@pytest.mark.parametrize("typed", ["host:80", " HTTP://Host:80/ ", "http://host:80/v1/"])
def test_urls_as_users_type_them(typed):
    assert url_of(typed) == "http://host:80"


@pytest.mark.parametrize(
    ("engines", "options", "message"),
    [
        ("file:///weights", {}, "URL must be like"),
        ("http://127.0.0.1:port", {}, "URL must be like"),
        ([8000], {}, "a URL or a vllm.LLM, not 8000"),
        ([], {"lora": "apart"}, "lora must be 'merge'"),
        ([], {"port": 70000}, "port must be from 1 to 65535"),
    ],
)
def test_bad_arguments(engines, options, message):
    with pytest.raises(PydistError, match=message):
        pydist.connect_engines(engines, WEIGHTS, **options)


def test_bad_calls():
    with pydist.connect_engines([], weights := dict(WEIGHTS)) as engines:
        with pytest.raises(PydistError, match="in_flight must be one of"):
            engines.update(in_flight="drop")
        with pytest.raises(PydistError, match="not among these Engines"):
            engines.remove("127.0.0.1:1")
        with pytest.raises(RankError, match=f"127.0.0.1:{(port := free_port())}: .*no answer"):
            engines.add(f"127.0.0.1:{port}")
        weights.clear()
        with pytest.raises(PydistError, match="source lacks w"):
            engines.update()
    with pytest.raises(PydistError, match="closed"):
        engines.update()


@pytest.mark.parametrize(
    ("status", "message"), [(404, "VLLM_SERVER_DEV_MODE=1"), (200, "--weight-transfer-config")]
)
def test_a_server_that_was_not_started_for_pydist(status, message):
    keys = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            keys.append(self.headers["Authorization"])
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({"vllm_config": {"weight_transfer_config": None}}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request).start()
        with pytest.raises(PydistError, match=message):
            pydist.connect_engines(f"127.0.0.1:{server.server_port}", WEIGHTS, api_key="key\n")
    assert keys == ["Bearer key"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"enable_eplb": True}, "--enable-eplb"),
        ({"expert_placement_strategy": "round_robin"}, "must be linear, not round_robin"),
        ({"quantization": "awq"}, "quantised .awq."),
    ],
)
def test_settings_that_a_cpu_engine_cannot_start_with(change, message):
    plain = {"enable_eplb": False, "expert_placement_strategy": "linear", "quantization": None}
    settings = SimpleNamespace(**plain | change)
    with pytest.raises(PydistError, match=message):
        _refuse_settings(SimpleNamespace(parallel_config=settings, model_config=settings))


def test_the_trainer_listens_only_on_its_address():
    store = door.listen("127.0.0.2", 0)
    socket.create_connection(("127.0.0.2", store.port)).close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", store.port))


def test_a_process_that_finds_the_room_but_has_no_token_is_refused():
    store = door.listen("127.0.0.1", 0)
    invitation = door.Invitation("127.0.0.1", store.port, "secret", 2, 30, 1)
    with ThreadPoolExecutor() as pool:
        trainer = pool.submit(door.enter, door.room(store, invitation), invitation, 0)
        room = door.room(door.reach("127.0.0.1", store.port), invitation)
        pool.submit(door.enter, room, invitation._replace(token="guess"), 1)
        with pytest.raises(RankError, match="joined as rank 1 was not invited"):
            trainer.result()
    assert not any("secret" in key for key in store.list_keys())


def test_a_vllm_without_the_reload_hooks(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.12.0"))
    monkeypatch.setitem(sys.modules, "vllm.model_executor.model_loader.reload", None)
    with pytest.raises(PydistError, match="vLLM 0.12.0 lacks 0.35's reload hooks"):
        VllmModel(None, None, torch.device("cpu")).inspect(None)


@on_ranks(2)
def test_ranks_that_give_different_layouts(rank):
    layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (1,)}), ranks=[rank])
    with pytest.raises(PydistError, match="disagree on the layout"):
        pydist.connect_engines([], WEIGHTS, layout=layout)
