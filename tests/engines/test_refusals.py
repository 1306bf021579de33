"""What `connect_engines` refuses before it needs a running vLLM."""

import math
import socket

import pytest
import torch

import pydist
from pydist import PydistError, RankError, _native
from pydist.copy.memory import as_array
from pydist.integrations.vllm.settings import VllmSettings
from pydist.serving import rendezvous
from pydist.serving.http import url_of
from tests.engines.canned import CONFIG, SGLANG, answering
from tests.ranks import free_port, on_ranks

WEIGHTS = {"w": torch.ones(2)}


@pytest.mark.parametrize(
    "typed",
    [
        "host:80",
        " HTTP://Host:80/ ",
        "http://host:80/v1/",
        "host:80/V1/chat/completions",
        "host:80/docs#/",
        "host:80/health",
    ],
)
def test_urls_as_users_type_them(typed):
    assert url_of(typed) == "http://host:80"
    assert url_of("host/v1/team/v1/models") == "http://host/v1/team"


@pytest.mark.parametrize(
    ("engines", "options", "message"),
    [
        ("file:///weights", {}, "URL must be like"),
        ("http://127.0.0.1:port", {}, "URL must be like"),
        ([8000], {}, "a URL or a vllm.LLM, not 8000"),
        ([], {"lora": "apart"}, "lora must be 'merge'"),
        ([], {"allow_different": True}, "allow_different takes names"),
        ([], {"allow_adapters": True}, "allow_adapters takes patterns"),
        ([], {"port": 70000}, "port must be from 1 to 65535"),
    ],
)
def test_bad_arguments(engines, options, message):
    with pytest.raises(PydistError, match=message):
        pydist.connect_engines(engines, WEIGHTS, **options)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_nan_is_found_wherever_it_lies(dtype):
    values = torch.ones(size := 2 * 32768 + 200, dtype=getattr(torch, dtype))
    for at in (*range(130), 32767, 32768, *range(size - 202, size)):
        values[at] = -3
        assert _native.largest(as_array(values), dtype, 2) == 3
        values[at] = -torch.nan
        assert math.isnan(_native.largest(as_array(values), dtype, 2))
        values[at] = 1


def test_bad_calls():
    with pydist.connect_engines([], weights := dict(WEIGHTS)) as engines:
        with pytest.raises(PydistError, match="in_flight must be one of"):
            engines.update(in_flight="drop")
        with pytest.raises(PydistError, match="not among these Engines"):
            engines.remove("127.0.0.1:1")
        with pytest.raises(RankError, match=f"127.0.0.1:{(port := free_port())}: .*no answer"):
            engines.add(f"127.0.0.1:{port}")
        for bad, what in [(torch.nan, "a NaN"), (-torch.inf, "an infinity")]:
            weights["w"] = torch.tensor([1.0, bad])
            with pytest.raises(PydistError, match=f"w has {what}, so no engine was updated"):
                engines.update()
        weights.clear()
        with pytest.raises(PydistError, match="source lacks w"):
            engines.update()
    with pytest.raises(PydistError, match="closed"):
        engines.update()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"enable_eplb": True}, "--enable-eplb"),
        ({"expert_placement_strategy": "round_robin"}, "must be linear, not round_robin"),
    ],
)
def test_settings_that_a_cpu_engine_cannot_start_with(change, message):
    config = CONFIG | {part: CONFIG[part] | change for part in ("model_config", "parallel_config")}
    with pytest.raises(PydistError, match=message):
        VllmSettings.model_validate(config).examine()


def test_the_trainer_listens_only_on_its_address():
    store = rendezvous.listen("127.0.0.2", 0)
    socket.create_connection(("127.0.0.2", store.port)).close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", store.port))


@pytest.mark.parametrize(
    ("name", "value"), [("pp_size", 2), ("enable_eplb", True), ("hicache_storage_backend", "file")]
)
def test_settings_of_sglang_are_refused_by_their_flags(name, value):
    flag = f"--{name.replace('_', '-')} "
    with answering(SGLANG | {name: value}) as (url, _), pytest.raises(PydistError, match=flag):
        pydist.connect_engines(url, WEIGHTS)


@on_ranks(2)
def test_ranks_that_give_different_layouts(rank):
    layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (2,)}), ranks=[rank])
    with pytest.raises(PydistError, match="disagree on the layout"):
        pydist.connect_engines([], WEIGHTS, layout=layout)
