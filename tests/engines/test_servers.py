"""A trainer into live `vllm serve`, against transformers' log-probabilities."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pydist
from pydist import PydistError, RankError
from tests import ranks
from tests.engines.servers import FP8_SCHEME, assert_serves, build, call, gap, generate, tiny_server
from tests.fp8 import dequantized, quantized
from tests.shell.transports import faulty

pytestmark = pytest.mark.engines


def serving(factory, *specs):
    servers = [tiny_server(factory.mktemp("engine"), *spec).start() for spec in specs]
    try:
        yield [server.wait() for server in servers]
    finally:
        for server in servers:
            server.end()


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    """On vLLM's Transformers backend. The second reloads layer by layer."""
    first, second = ("llama", "-tp=2"), ("llama", "--enable-lora", "--enable-sleep-mode")
    yield from serving(tmp_path_factory, first, second)


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    moe = ("qwen3_moe", "-tp=2", "--enable-expert-parallel")
    yield from serving(tmp_path_factory, ("gemma2", "-pp=2"), moe, ("llama-fp8", "-tp=2"))


def become(model, seed):
    """Give a model, sharded or not, new weights in place. Returns a plain model that has them."""
    whole = build(model.config.model_type, seed)
    for live, new in zip(model.parameters(), whole.parameters(), strict=True):
        if hasattr(live, "to_local"):
            live, new = live.to_local(), new.chunk(dist.get_world_size())[dist.get_rank()]
        live.detach().copy_(new.detach())
    return whole


def sharded(model):
    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))


def train(rank, kind, url):
    model = sharded(build(kind, 0))
    with pydist.connect_engines(url, model) as engines:
        for step in (1, 2, 3):
            whole = become(model, step)
            report = engines.update(version=step, verify=step == 2)
            assert (report.version, report.transfer.p2p_peers) == (step, ())
            assert_serves(url, whole)
            assert call(url, "weight_info") == {"weight_version": str(step)}
        with pytest.raises(PydistError, match="disagree on the version"):
            engines.update(version=rank)


def test_fsdp2_into_llama(llamas):
    ranks.run(2, train, "llama", llamas[0].url)


def train_in_two_dimensions(rank, url):
    model, mesh = build("llama", 3), dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("d", "t"))
    plan = {"gate_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh["t"], plan)
    with pydist.connect_engines(url, fully_shard(model, mesh=mesh["d"])) as engines:
        engines.update()
    assert_serves(url, build("llama", 3))


def test_fsdp2_with_tensor_parallelism(llamas):
    ranks.run(4, train_in_two_dimensions, llamas[0].url)


def train_adapters(rank, urls):
    import peft

    def adapted():
        options = {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "r": 4}
        options |= {"modules_to_save": ["lm_head"], "init_lora_weights": False}
        return peft.get_peft_model(build("llama", 4), peft.LoraConfig(**options)).eval()

    model, whole = sharded(adapted()), adapted()
    before = [parameter.to_local().clone() for parameter in model.parameters()]
    with pytest.warns(RuntimeWarning, match="because of --enable-lora, so every tensor is sent"):
        engines = pydist.connect_engines(urls, model, staging_bytes=1 << 20)
    with engines:
        engines.update()
    for url in urls:
        assert_serves(url, whole)
    assert all(p.to_local().equal(old) for p, old in zip(model.parameters(), before, strict=True))


def test_lora_is_merged_into_two_kinds_of_engine(llamas):
    ranks.run(2, train_adapters, [server.url for server in llamas])


def from_megatron(rank, url):
    whole = build("llama", 5)
    layout = pydist.MegatronLayout(model=pydist.ModelSpec.from_hf_config(whole.config), tp=2)
    shard = pydist.shard_state_dict(whole.state_dict(), layout, rank)
    with pydist.connect_engines(f" {url.upper()}/v1/", shard, layout=layout) as engines:
        engines.update()
    assert_serves(url, whole)


def test_a_trainer_with_a_layout_of_its_own(llamas):
    ranks.run(2, from_megatron, llamas[0].url)


@pytest.mark.parametrize("in_flight", ["wait", "abort", "keep"])
def test_requests_in_flight(llamas, in_flight):
    url, model = llamas[0].url, build("llama", 1)
    with pydist.connect_engines(url, model) as engines, ThreadPoolExecutor() as pool:
        engines.update()
        old, new = build("llama", 1), become(model, 2)
        running = pool.submit(generate, url, 200)
        time.sleep(0.3)
        engines.update(in_flight=in_flight)
        tokens, logprobs = running.result()
    assert (len(tokens) == 200) == (in_flight != "abort")
    assert (gap(old, tokens, logprobs) < 1e-4) == (in_flight != "keep")
    assert_serves(url, new)


@pytest.mark.filterwarnings("ignore:vLLM reloads layer by layer")
@pytest.mark.parametrize("index", [0, 1])
def test_a_users_pause_stays(llamas, index):
    url, model = llamas[index].url, build("llama", 6)
    with pydist.connect_engines(url, model) as engines:
        call(url, "pause", {})
        engines.update()
        assert call(url, "is_paused")["is_paused"]
        call(url, "resume", {})
    assert_serves(url, model)
    assert "POST /wake_up" not in (llamas[index].folder / "log").read_text()


@pytest.mark.filterwarnings("ignore:vLLM reloads layer by layer")
def test_a_sleeping_engines_weights_are_woken(llamas):
    url, model = llamas[1].url, build("llama", 0)
    with pydist.connect_engines(url, model) as engines:
        for step in (7, 8):
            call(url, "sleep?level=2", {})
            become(model, step)
            engines.update()
            assert call(url, "is_sleeping")["is_sleeping"]
            call(url, "wake_up?tags=kv_cache", {})
            assert_serves(url, model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 256}, "intermediate_size is 192 there, and 256 on the trainer"),
        ({"attention_bias": True}, "no place for the trainer's .*q_proj.bias"),
    ],
)
def test_another_model_is_refused(llamas, changes, message):
    url, before = llamas[0].url, generate(llamas[0].url)
    with pytest.raises((PydistError, RankError), match=f"(?s)cannot connect to {url}.*{message}"):
        pydist.connect_engines(url, build("llama", 1, **changes))
    assert generate(url)[0] == before[0]


def drifted(rank, url):
    model = torch.nn.parallel.DistributedDataParallel(build("llama", 1))
    with pydist.connect_engines(url, model) as engines:
        engines.update()
        become(model.module, 2 + rank)
        with pytest.raises(RankError, match="as they were.*differs between rank") as caught:
            engines.update(verify=True)
        assert caught.value.destination == "untouched"
        assert_serves(url, build("llama", 1))


def test_a_failure_before_the_first_byte_leaves_the_old_version(llamas):
    ranks.run(2, drifted, llamas[0].url)


def test_after_a_failure_midway_it_serves_nothing(llamas):
    server, model = llamas[0], build("llama", 9)
    with pydist.connect_engines(server.url, model) as engines:
        (server.folder / "fault").write_text("raise")
        with pytest.raises(RankError, match="serves nothing.*asked to fail") as caught:
            engines.update()
    (server.folder / "fault").unlink()
    assert caught.value.destination == "partial"
    with pytest.raises(HTTPError, match="503") as refusal:
        generate(server.url)
    refusal.value.close()
    with pydist.connect_engines(server.url, model) as engines:  # As a restarted trainer would.
        engines.update()
    assert_serves(server.url, model)


def test_a_stalled_engine_is_given_up_on_and_joined_again(llamas):
    server, model = llamas[0], build("llama", 15)
    with pydist.connect_engines(server.url, model, timeout=5) as engines:
        (server.folder / "fault").write_text("stall")
        try:
            with pytest.raises(RankError, match=f"{server.url} was not updated.*serves nothing"):
                engines.update()
        finally:
            (server.folder / "fault").unlink()
        become(model, 16)
        engines.update()
    assert_serves(server.url, model)


def die_midway(rank, url):
    faulty.before("arrival", 1, lambda _: os._exit(1))
    pydist.connect_engines(url, build("llama", 17), staging_bytes=1 << 16).update()


def test_a_trainer_dies_midway(llamas):
    url, model = llamas[0].url, build("llama", 18)
    assert ranks.run(1, die_midway, url, may_die=True) == [ranks.DIED]
    with pytest.raises(HTTPError, match="503") as refusal:
        generate(url)
    refusal.value.close()
    with pydist.connect_engines(url, model) as engines:
        engines.update()
    assert_serves(url, model)


def test_an_engine_that_has_forgotten_the_trainer_is_joined_again(llamas):
    url, model = llamas[0].url, build("llama", 10)
    with pydist.connect_engines([], model) as engines:
        engines.add(url)
        call(url, "shutdown_weight_transfer_engine", {})
        engines.update()
        assert_serves(url, model)
        engines.remove(url)
        become(model, 11)
        engines.update()
    assert_serves(url, build("llama", 10))


@pytest.mark.filterwarnings("ignore:vLLM reloads layer by layer")
def test_an_engine_is_killed_midway_and_comes_back(llamas):
    (steady, mortal), model = llamas, build("llama", 0)
    with pydist.connect_engines([mortal.url, steady.url], model, timeout=60) as engines:
        (mortal.folder / "fault").write_text("die")
        for step in (12, 13):
            become(model, step)
            with pytest.raises(RankError, match=f"{mortal.url} was not updated") as caught:
                engines.update(version=step)
            assert steady.url not in str(caught.value)
            assert_serves(steady.url, model)
        (mortal.folder / "fault").unlink()
        mortal.end()
        mortal.start().wait()
        engines.update(version=14)
    assert_serves(mortal.url, model)


@pytest.mark.parametrize(("index", "kind"), [(0, "gemma2"), (1, "qwen3_moe")])
def test_fsdp2_into_native_models(others, index, kind):
    ranks.run(2, train, kind, others[index].url)


def train_for_fp8(rank, url):
    model = sharded(build("llama", 0))
    coded = pydist.TorchLayout(model=pydist.ModelSpec.from_hf_config(model.config)).quantized(
        FP8_SCHEME
    )
    with pydist.connect_engines(url, model) as engines:
        for step in (1, 2):
            whole = become(model, step)
            engines.update(verify=step == 2)
            assert gap(whole, *generate(url)) > 1e-3
            tensors = quantized(whole.state_dict(), coded.model, FP8_SCHEME)
            whole.load_state_dict(dequantized(tensors, FP8_SCHEME.block))
            assert_serves(url, whole)


def test_fsdp2_into_block_fp8(others):
    ranks.run(2, train_for_fp8, others[2].url)
