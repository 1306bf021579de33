"""A trainer into live `vllm serve`, against transformers' log-probabilities."""

import json
import re
import sys
import warnings
from importlib.metadata import version
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pydist
from pydist import PydistError, RankError, cli
from pydist.core.job.messages import PROTOCOL
from pydist.weights import sharded_model
from tests import ranks
from tests.architectures.megatron_rank import on_the_cpu
from tests.engines.servers import (
    ROOT,
    assert_serves,
    become,
    build,
    call,
    generate,
    serving,
    sharded,
)
from tests.stacks.engines import train_by_patches, train_for_fp8

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    moe = ("qwen3_moe", "-tp=2", "--enable-expert-parallel")
    yield from serving(tmp_path_factory, ("gemma2", "-pp=2"), moe, ("llama-fp8", "-tp=2"))


def train(rank, kind, url):
    model = sharded(build(kind, 0))
    with pydist.connect_engines(url, model) as engines:
        for step in (1, 2, 3):
            whole = become(model, step)
            report = engines.update(version=step, verify=step == 2)
            assert (report.version, report.transfer.p2p_peers) == (step, ())
            assert_serves(url, whole)
            assert call(url, "weight_info") == {"weight_version": str(step)}
            engines.verify()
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


def run_the_megatron_recipe(rank, arguments):
    on_the_cpu()
    warnings.simplefilter("ignore")
    sys.argv[1:] = arguments
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    exec(next(code for code in programs if "GPTModel(" in code), {})


def test_the_manuals_megatron_program(llamas, tmp_path):
    (before := build("llama", 6)).save_pretrained(tmp_path / "in")
    arguments = [str(tmp_path / "in"), llamas[0].url, str(tmp_path / "out")]
    ranks.run(2, run_the_megatron_recipe, arguments, group=None)
    after = type(before).from_pretrained(tmp_path / "out")
    assert not after.lm_head.weight.equal(before.lm_head.weight)
    assert_serves(llamas[0].url, after)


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
        # The replicas drift beyond the sample that is compared before the pause.
        for weight in model.parameters():
            weight.data.view(-1)[8:] += 1 + rank
        with (
            mock.patch.object(sharded_model, "_SAMPLE_NUMEL", 8),
            pytest.raises(RankError, match="as they were.*differs between rank") as caught,
        ):
            engines.update(verify=True)
        assert caught.value.destination == "untouched"
        assert_serves(url, build("llama", 1))


def test_a_failure_before_the_first_byte_leaves_the_old_version(llamas):
    ranks.run(2, drifted, llamas[0].url)


@pytest.mark.filterwarnings("ignore:vLLM reloads layer by layer")
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("absent", ["model.layers.1.self_attn.k_proj.weight", "lm_head.weight"])
def test_a_trainer_that_lacks_a_weight_is_refused_on_every_route(llamas, index, absent):
    weights = build("llama", 1).state_dict()
    del weights[absent]
    with pytest.raises(RankError, match=f"it loads {absent}, which the trainer lacks"):
        pydist.connect_engines(llamas[index].url, weights)


def test_one_server_under_two_names_is_updated_once(llamas):
    url, model = llamas[0].url, build("llama", 12)
    other = f"localhost:{llamas[0].port}/v1/chat/completions"
    with pydist.connect_engines([url, other], model) as engines:
        assert engines.status()[url].state == "stale"
        metrics = engines.update(version=12).metrics()
        assert engines.status() == {url: ("current", 12)}
        engines.remove(other)
        assert engines.status() == {}
    assert_serves(url, model)
    phases = [
        metrics.pop(f"pydist/{x}_seconds")
        for x in ("check", "status", "connect", "pause", "transfer", "resume")
    ]
    assert 0 < metrics.pop("pydist/paused_seconds") < sum(phases) < metrics.pop("pydist/seconds")
    size = metrics["pydist/sent_bytes"]
    assert size > sum(parameter.nbytes for parameter in model.parameters())
    assert metrics == {
        "pydist/sent_bytes": size,
        "pydist/wire_bytes": size,
        "pydist/stage_seconds": 0,
        "pydist/GB_per_second": size / 1e9 / phases[4],
    }


def test_the_doctor(llamas, capsys):
    assert cli.main(["doctor", *(server.url for server in llamas)]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith(f"{llamas[0].url}: ready, with 2 workers in float32")
    assert second.endswith("because of --enable-lora, every tensor is sent whole")


def test_trainers_of_other_versions_are_refused_by_name(llamas):
    url, before = llamas[0].url, generate(llamas[0].url)
    order = json.dumps({"protocol": 99, "name": "something new"})
    reply = call(url, "pydist/order", {"order": order})
    assert reply == {"protocol": PROTOCOL, "pydist": version("pydist"), "adapters": []}
    assert generate(url)[0] == before[0]


def test_an_engine_that_has_forgotten_the_trainer_is_joined_again(llamas):
    url, model = llamas[0].url, build("llama", 10)
    with pydist.connect_engines([], model) as engines:
        engines.add(url)
        pydist.connect_engines(url, model).close()  # Another trainer comes and goes.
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
        assert [x.state for x in engines.status().values()] == ["away", "current"]
        mortal.start().wait()
        assert list(engines.status().values()) == [("stale", None), ("current", 13)]
        engines.update(version=14)
    assert_serves(mortal.url, model)


@pytest.mark.parametrize(("index", "kind"), [(0, "gemma2"), (1, "qwen3_moe")])
def test_fsdp2_into_native_models(others, index, kind):
    if kind == "gemma2":  # It was started on a saved training state.
        assert_serves(others[index].url, build(kind, 0))
    ranks.run(2, train, kind, others[index].url)


def train_experts_adapters(rank, url):
    import peft

    def adapted():
        options = {"target_modules": "all-linear", "init_lora_weights": False}
        return peft.get_peft_model(build("qwen3_moe", 4), peft.LoraConfig(**options)).eval()

    warnings.simplefilter("ignore")
    with pydist.connect_engines(url, sharded(adapted())) as engines:
        engines.update()
    assert_serves(url, adapted())


def test_lora_on_stacked_experts(others):
    ranks.run(2, train_experts_adapters, others[1].url)


def test_fsdp2_into_block_fp8(others):
    ranks.run(2, train_for_fp8, others[2].url)


def test_only_what_changed_is_sent(llamas):
    assert train_by_patches(llamas[0].url, can_sleep=False) < 0.03
