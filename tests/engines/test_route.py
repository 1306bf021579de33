"""Who may use pydist's route in vLLM, for each way of starting a server."""

import json
from urllib.error import HTTPError

import pytest

import pydist
from pydist import cli
from pydist.serving.envelope import encode_command
from pydist.serving.protocol.commands import Command
from tests import ranks
from tests.engines.servers import assert_serves, become, build, call, serving
from tests.engines.starts import DEV_MODE, FLAG, try_every_start

pytestmark = pytest.mark.engines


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
