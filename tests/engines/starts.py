"""Each way of starting vLLM's frontend, and which keys then open pydist's route."""

import os
import socket
import sys
import threading
import warnings
from contextlib import contextmanager
from datetime import timedelta
from http.client import HTTPConnection
from unittest import mock

import pytest

from pydist import PydistError
from pydist.serving.trainer.builtin import client_for
from tests.engines.servers import build, environment
from tests.stacks import site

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
