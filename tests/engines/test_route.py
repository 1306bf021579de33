"""Who may use pydist's route in vLLM, for each way of starting a server."""

import json
import os
import socket
import sys
import threading
import warnings
from contextlib import contextmanager
from datetime import timedelta
from http.client import HTTPConnection
from unittest import mock
from urllib.error import HTTPError

import pytest

import pydist
from pydist import PydistError, cli
from pydist.serving.envelope import encode_command
from pydist.serving.protocol.commands import Command
from pydist.serving.trainer.builtin import client_for
from tests import ranks
from tests.engines.servers import assert_serves, become, build, call, environment, serving
from tests.stacks import site

pytestmark = pytest.mark.engines

FLAG = '--weight-transfer-config={"backend": "pydist"}'
DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}
HF_TOKEN = "hf_made_up"
KEYS = ("", "own", "flag", "flag2", "variable", "schlüssel €")
STARTS = [
    # The variables, the flags, the keys that open the route, and the status that others get.
    ({"PYDIST_API_KEY": "own"}, [], ["own"], 401),
    ({"PYDIST_API_KEY": "own"} | DEV_MODE, [FLAG, "--api-key=flag"], ["own"], 401),
    ({"PYDIST_API_KEY": " schlüssel €\n"}, [], ["schlüssel €"], 401),
    ({"PYDIST_API_KEY": "own"}, ["--root-path=/team"], ["own"], 401),
    ({"VLLM_API_KEY": "variable"}, [FLAG, "--api-key", "flag", "flag2"], ["flag", "flag2"], 401),
    ({"PYDIST_API_KEY": "", "VLLM_API_KEY": "variable"} | DEV_MODE, [FLAG], ["variable"], 401),
    (DEV_MODE, [FLAG], KEYS, None),
    (DEV_MODE, [FLAG, "--api-key= "], [], 403),
    ({}, [FLAG], [], 403),
    ({"PYDIST_API_KEY": " "}, [FLAG], [], 403),
    ({"PYDIST_API_KEY": ""}, ["--api-key=flag"], [], 404),
    (DEV_MODE, [], [], 404),
]


@contextmanager
def frontend(model, variables, flags):
    """vLLM's own app on a port, with its config and no engine behind it. Yields the port."""
    import uvicorn
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.openai.api_server import build_app
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    with mock.patch.dict(os.environ, variables):
        parser = FlexibleArgumentParser()
        ServeSubcommand().subparser_init(parser.add_subparsers())
        arguments = parser.parse_args(["serve", model, f"--hf-token={HF_TOKEN}", *flags])
        arguments.model, arguments.skip_tokenizer_init = model, True
        engine_arguments = AsyncEngineArgs.from_cli_args(arguments)
        config = engine_arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
        app = build_app(arguments, ("generate",))
    app.state.vllm_config = config
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def ask(port, path, key, body=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    headers = {"Authorization": f"Bearer {key}".encode()}
    connection.request("GET" if body is None else "POST", path, body, headers)
    reply = connection.getresponse()
    text = reply.read().decode()
    connection.close()
    return reply.status, text


def examine(port, key, root=""):
    return client_for(f"http://127.0.0.1:{port}{root}", key, timedelta(seconds=60)).examine()


def try_every_start(rank, folder, stack):
    del os.environ["PYDIST_API_KEY"]
    os.environ.update(environment(folder, stack))
    sys.path[:0] = [*site(stack), str(folder / "plugins")]
    warnings.simplefilter("ignore")
    build("llama", 0).save_pretrained(model := str(folder / "model"))

    for variables, flags, good_keys, refusal in STARTS:
        roots = ["", "/team"] if "--root-path=/team" in flags else [""]
        with frontend(model, variables, flags) as port:
            for root, key in ((root, key) for root in roots for key in KEYS):
                info_status, info = ask(port, f"{root}/pydist/server_info", key)
                order_status, _ = ask(port, f"{root}/pydist/order", key, "{not JSON")
                wanted = (200, 400) if key in good_keys else (refusal, refusal)
                assert (info_status, order_status) == wanted, (variables, flags, key)
                assert HF_TOKEN not in info
                if key in good_keys:
                    examine(port, key, root)

    flags = ['--weight-transfer-config={"backend": "nccl"}']
    with (
        frontend(model, {"PYDIST_API_KEY": "own"}, flags) as port,
        pytest.raises(PydistError, match="backend is nccl, not pydist"),
    ):
        examine(port, "own")

    # A trainer's key does not change an LLM that it makes.
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    os.environ["PYDIST_API_KEY"] = "own"
    arguments = EngineArgs(model=model, skip_tokenizer_init=True)
    assert arguments.create_engine_config(UsageContext.LLM_CLASS).weight_transfer_config is None


def test_who_may_use_the_route(tmp_path):
    ranks.run(1, try_every_start, tmp_path, None, group=None, seconds=500)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """A server in development mode, with pydist's backend by flag and no key."""
    variables = DEV_MODE | {"PYDIST_API_KEY": ""}
    for (server,) in serving(tmp_path_factory, ("llama", FLAG), env=variables, has_controls=False):
        yield server.url


def test_development_mode_without_a_key_takes_weights(url, monkeypatch, capsys):
    monkeypatch.delenv("PYDIST_API_KEY")
    with pydist.connect_engines(url, model := build("llama", 1)) as engines:
        engines.update()
    assert_serves(url, model)
    assert cli.main(["doctor", url]) == 0
    assert "whoever reaches it can replace its weights" in capsys.readouterr().out


def test_development_modes_own_routes_reach_neither_the_core_nor_the_backend(url):
    order = encode_command(Command(name="status"))
    calls = [
        ("collective_rpc", {"method": "pydist", "args": [order]}),
        ("collective_rpc", {"method": "pydist_order", "args": [order]}),
        ("collective_rpc", {"method": "start_weight_update"}),
        ("start_weight_update", {}),
        ("update_weights", {"update_info": {}}),
        ("finish_weight_update", {}),
    ]
    with pydist.connect_engines(url, model := build("llama", 2)) as engines:
        for route, body in calls:
            with pytest.raises(HTTPError) as refusal:
                call(url, route, body)
            with refusal.value:
                assert "takes weights only from pydist" in json.dumps(json.load(refusal.value))
        call(url, "shutdown_weight_transfer_engine", {})
        become(model, 3)
        assert engines.update().metrics()["pydist/connect_seconds"] == 0
    assert_serves(url, model)
