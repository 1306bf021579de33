"""What is particular to SGLang: its keys, its fleet with vLLM, block FP8 and derived weights."""

import json
from functools import partial

import pytest

import pydist
from pydist import RankError
from tests import ranks
from tests.engines.requantizing import compressed, plain, serve_and_update
from tests.engines.servers import (
    API_KEY,
    assert_serves,
    build,
    call,
    generate,
    serving,
)
from tests.stacks.engines import STACKS, connect, sleep, train, train_for_fp8, wake_kv_cache

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.skipif("sglang" not in STACKS, reason="not asked for"),
]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    specs = ("deepseek_v3", "--tp-size=2"), ("qwen3-fp8", "--tp-size=2"), ("llama", "--dp-size=2")
    yield from serving(tmp_path_factory, *specs, stack="sglang")


def test_derived_weights_follow(servers, tmp_path):
    """On a CPU, SGLang's latent attention is not transformers', so its own loader is the oracle."""
    url, model = servers[0].url, build("deepseek_v3", 1)
    model.save_pretrained(tmp_path)
    with connect(url, model) as engines:
        before, sent = generate(url), engines.update(version=1).transfer.sent_bytes
        ours = generate(url)
        for folder in (servers[0].folder / "model", tmp_path):
            call(url, "update_weights_from_disk", {"model_path": str(folder)})
        assert engines.status() == {url: ("stale", None)}
    assert before != ours == generate(url)
    assert sent < 1.2 * sum(parameter.nbytes for parameter in model.parameters())


def test_block_fp8(servers):
    """SGLang's loader of Llama drops block scales, so that model is refused."""
    ranks.run(2, train_for_fp8, servers[1].url, "qwen3")


@pytest.mark.wide
@pytest.mark.parametrize(
    ("save", "flag"),
    [
        (partial(compressed, presets=["FP8", "FP8_DYNAMIC", "W8A8"] * 2), "--tp-size=2"),
        (plain, "--quantization=fp8"),
    ],
    ids=["compressed-tensors", "online"],
)
def test_other_quantisations_end_as_a_fresh_engine(save, flag, tmp_path):
    serve_and_update(tmp_path, save, "made anew", flag, "--disable-radix-cache", stack="sglang")


@pytest.mark.wide
def test_weights_that_are_derived_from_compressed_ones_follow(tmp_path):
    def save(model, folder):
        compressed(model, folder, presets=["FP8_DYNAMIC", "W8A8"])

    sizes = {"first_k_dense_replace": 2, "dtype": "bfloat16"}
    flags = "--tp-size=2", "--disable-radix-cache", "--dtype=bfloat16"
    serve_and_update(
        tmp_path, save, "made anew", *flags, stack="sglang", kind="deepseek_v3", **sizes
    )


def test_an_engine_that_cannot_wake_says_so_and_is_not_waited_for(servers):
    server, model = servers[2], build("llama", 17)
    with connect(server.url, model, timeout=3000) as engines:
        sleep(server.url)
        (server.folder / "fault").write_text("raise")
        try:
            with pytest.raises(RankError, match="asked to fail"):
                engines.update()
        finally:
            (server.folder / "fault").unlink()
        engines.update()
    wake_kv_cache(server.url)
    assert_serves(server.url, model)


def test_one_fleet_with_data_parallel_sglang_and_vllm(servers, llamas):
    ranks.run(2, train, "llama", [servers[2].url, llamas[0].url])
    assert call(servers[2].url, "model_info")["weight_version"] == "3"


def test_the_key_is_asked_for(servers, monkeypatch):
    monkeypatch.delenv("PYDIST_API_KEY")
    with pytest.raises(RankError, match="gave 401.*no key was sent; give the api_key"):
        pydist.connect_engines(servers[2].url, build("llama", 0))
    assert API_KEY not in json.dumps(call(servers[2].url, "server_info"))


@pytest.mark.wide
def test_a_server_without_a_key_takes_no_weights(tmp_path_factory):
    for (server,) in serving(
        tmp_path_factory, ("llama",), stack="sglang", env={"PYDIST_API_KEY": ""}
    ):
        for key in ("", API_KEY):
            with pytest.raises(RankError, match="gave 403"):
                connect(server.url, build("llama", 1), api_key=key)


@pytest.mark.wide
def test_an_admin_key_comes_before_the_variable(tmp_path_factory):
    for (server,) in serving(tmp_path_factory, ("llama", "--admin-api-key=admin"), stack="sglang"):
        model = build("llama", 1)
        with pytest.raises(RankError, match="gave 401"):
            connect(server.url, model)
        with connect(server.url, model, api_key={server.url: "admin"}) as engines:
            engines.update()
        assert_serves(server.url, model)


def test_another_trainers_open_update_is_not_written_into(servers):
    url, model = servers[2].url, build("llama", 4)
    with connect(url, model, timeout=20) as engines:
        call(url, "begin_weight_update", {})
        with pytest.raises(RankError, match="as they were.*call /end_weight_update"):
            engines.update()
        call(url, "end_weight_update", {})
        engines.update()
    assert_serves(url, model)
