"""A LoRA that is sent by itself. Each check holds for every engine and version.

The oracle is always peft's own forward pass. A server has two slots, so a third adapter evicts one.
"""

import copy
import io
import json
import os
import re
import warnings
from contextlib import ExitStack, contextmanager, redirect_stdout
from urllib.error import HTTPError

import peft
import pytest
import torch
import torch.distributed as dist

import pydist
from pydist import PydistError, cli
from pydist.core.models.adapter import AdaptedWeight, AdapterSpec
from pydist.integrations.peft.adapter import LoraAdapter
from tests import ranks
from tests.engines.in_flight import KEEP_KV, LONGEST, SHORT_PROMPT, Stream, cached_tokens, freeze
from tests.engines.servers import (
    PROMPT,
    _generated,
    _open,
    _request,
    assert_serves,
    build,
    call,
    gap,
    is_sglang,
    serving,
    sharded,
)
from tests.reshard.transports import faulty
from tests.stacks.engines import sleep, thaw, wake_kv_cache

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LINEAR = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
FORMS = {
    "all linear": {"target_modules": LINEAR, "r": 16, "lora_alpha": 8},
    "peft's default": {"r": 3, "lora_alpha": 7},
    "patterns and rsLoRA": {
        "target_modules": LINEAR,
        "r": 4,
        "lora_alpha": 3,
        "use_rslora": True,
        "rank_pattern": {"k_proj": 9, "layers.1.mlp.up_proj": 2, "down_proj": 16},
        "alpha_pattern": {"v_proj": 11, "layers.0.mlp.gate_proj": 0.5},
    },
    "parts of fused layers": {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
    "embedding and head": {"target_modules": ["embed_tokens", "lm_head", "o_proj"], "r": 5},
}
_WORKERS = "tests.engines.cpu_platform"
_ENVIRONMENT = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "ENGINE_PINS_NOTHING": "1"}


def flags_for(stack, *, embeddings=True):
    """A server's flags for adapters up to rank 16, in two slots."""
    flags = ["--enable-lora", "--max-lora-rank=16"]
    if stack == "sglang":
        targets = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
        targets += ["embed_tokens", "lm_head"] * embeddings
        # The base model takes a slot here.
        flags += ["--lora-backend=torch_native", "--max-device-loras=3"]
        return [*flags, "--lora-target-modules", *targets]
    flags += ["--max-loras=2", "--enable-sleep-mode", f"--worker-cls={_WORKERS}.adapted.Worker"]
    has_flag = stack in (None, "vllm-0.35", "vllm-0.36")
    return flags + ["--enable-lora-embedding-modules"] * (embeddings and has_flag)


def serving_adapters(factory, kind, *flags, stack=None, embeddings=True, env=None):
    spec = kind, *flags_for(stack, embeddings=embeddings), *flags
    for (server,) in serving(factory, spec, stack=stack, env=_ENVIRONMENT | (env or {})):
        yield server


def adapted(seed, kind="llama", base_seed=0, **settings):
    """A peft model on the base that servers start with."""
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(build(kind, base_seed), peft.LoraConfig(**settings))
    return step(model.eval(), seed)


def step(model, seed):
    """Give the adapter of a model, sharded or not, new values in place."""
    generator = torch.Generator().manual_seed(seed)
    for name, factor in model.named_parameters():
        if "lora_" in name:
            values = 0.1 * torch.randn(factor.shape, generator=generator)
            if hasattr(factor, "to_local"):
                factor = factor.to_local()
                values = values.chunk(dist.get_world_size())[dist.get_rank()]
            factor.detach().copy_(values)
    return model


def asking_for(url, name):
    """What a request says to get an adapter."""
    return {"lora_path": name} if is_sglang(url) else {"model": name}


def assert_adapts(url, model, name="policy"):
    with _request(url, 4, PROMPT, **asking_for(url, name)) as reply:
        answer = _generated([json.load(reply)])
    assert (found := gap(model, *answer)) < 2e-4, f"{name} is off by {found}"


def status_code(url, name):
    try:
        _request(url, 1, SHORT_PROMPT, **asking_for(url, name)).close()
    except HTTPError as error:
        error.close()
        return error.code
    return 200


def manage(url, action, name, **body):
    """The engine's own routes, "load" and "unload"."""
    route = f"{action}_lora_adapter"
    _open(url, route if is_sglang(url) else f"v1/{route}", {"lora_name": name} | body).close()


def listed(url):
    """The adapters among the server's models."""
    return sorted(model["id"] for model in call(url, "v1/models")["data"] if model.get("parent"))


def connect(url, model, name="policy", **options):
    return pydist.connect_engines(url, model, lora="adapter", adapter_name=name, **options)


@contextmanager
def tidy(url):
    """Leave the server with no adapter."""
    try:
        yield
    finally:
        for name in listed(url):
            manage(url, "unload", name)


def _train(rank, url, kind, settings):
    model = sharded(adapted(0, kind, **settings))
    with connect(url, model) as engines:
        for version in (1, 2):
            step(model, version)
            engines.update(version=version, verify=version == 2)
            assert engines.status() == {url: ("current", version)}
            engines.verify()
            if rank == 0:
                # From the second step on, the prompt is in the prefix cache.
                assert_adapts(url, adapted(version, kind, **settings))
                assert_serves(url, build(kind, 0))


def check_fsdp2(url, kind="llama", settings=FORMS["patterns and rsLoRA"]):
    with tidy(url):
        ranks.run(2, _train, url, kind, settings)


def check_forms(url, forms=FORMS, kind="llama"):
    """Each trainer takes the name over, so the last one's factors must leave nothing behind."""
    with tidy(url):
        for seed, settings in enumerate(forms.values()):
            model = adapted(seed, kind, **settings)
            with connect(url, model) as engines:
                engines.update()
            assert_adapts(url, model)


def check_tenants(url, folder):
    """Three trainers, a file's adapter and the base share two slots."""
    theirs = adapted(9, target_modules=LINEAR)
    theirs.save_pretrained(folder)
    forms = list(FORMS.values())
    models = {name: adapted(seed, **forms[seed]) for seed, name in enumerate(["a", "b/1", "ç d"])}
    with tidy(url), ExitStack() as stack:
        manage(url, "load", "theirs", lora_path=str(folder))
        trainers = {name: stack.enter_context(connect(url, models[name], name)) for name in models}
        assert status_code(url, "a") != 200, "it was served before its first update"
        for engines in trainers.values():
            engines.update(version=0)
        assert listed(url) == sorted([*models, "theirs"])

        # The first has just been evicted, and the second has a slot.
        for version, name in enumerate(["a", "ç d"], 1):
            step(models[name], 10 + version)
            with pytest.raises(PydistError, match="differs from the trainer's"):
                trainers[name].verify()
            trainers[name].update(version=version)
            for other, model in {"theirs": theirs, **models}.items():
                assert_adapts(url, model, other)
        for engines in trainers.values():
            engines.verify()
        assert_serves(url, build("llama", 0))
        assert [engines.status()[url].version for engines in trainers.values()] == [1, 0, 2]

        with pytest.raises(PydistError, match="called theirs that was loaded from a file"):
            connect(url, theirs, "theirs")
        with pytest.raises(HTTPError, match="400") as refusal:
            manage(url, "load", "a", lora_path=str(folder))
        refusal.value.close()
        with pytest.raises(PydistError, match="serves the LoRA adapters a, b/1"):
            pydist.connect_engines(url, build("llama", 1))

        manage(url, "unload", "a")
        assert "a" not in listed(url)
        assert status_code(url, "a") != 200
        assert trainers["a"].status() == {url: ("stale", None)}
        trainers["a"].update(version=3)
        assert_adapts(url, models["a"], "a")


def check_caches(url):
    """An update puts only its own adapter's prefixes out of reach."""
    ours, theirs = adapted(1), adapted(2)
    with tidy(url), connect(url, ours) as engines, connect(url, theirs, "theirs") as others:
        engines.update()
        others.update()
        requests = [asking_for(url, "policy"), asking_for(url, "theirs"), {}]
        for request in requests:
            cached_tokens(url, PROMPT, **request)
        step(ours, 3)
        engines.update()
        hits = [cached_tokens(url, PROMPT, **request) for request in requests]
        assert [bool(count) for count in hits] == [False, True, True]
        assert cached_tokens(url, PROMPT, **requests[0])
        assert_adapts(url, ours)


def _gap_from(model, answer, first):
    """How far the tokens of a stream are from a model's, from the token `first` on."""
    tokens, logprobs = answer
    return gap(model, tokens[first:], logprobs[first:], SHORT_PROMPT + tokens[:first])


def check_running_requests(url, options):
    """The options apply to the adapter's own requests. All others go on untouched."""
    mode = options["in_flight"]
    ours, theirs = adapted(1), adapted(2)
    old = copy.deepcopy(ours)
    with tidy(url), connect(url, ours) as engines, connect(url, theirs, "theirs") as others:
        engines.update(version=1)
        others.update(version=1)
        count = 30 if mode == "wait" else LONGEST
        other = Stream(url, LONGEST, SHORT_PROMPT, **asking_for(url, "theirs"))
        own = Stream(url, count, SHORT_PROMPT, **asking_for(url, "policy")).reach(3)
        step(ours, 3)
        if mode != "wait":
            freeze(url)
        try:
            engines.update(version=2, **options)
            # A few tokens may still be on their way to the client.
            done = own.count() + 3
        finally:
            if mode != "wait":
                thaw(url)

        assert _gap_from(theirs, other.leave_after(5), 0) < 2e-4
        if mode == "keep":
            answer = own.leave_after(10)
            is_recomputed = _gap_from(ours, answer, done) < 2e-4
            assert is_recomputed == (options != KEEP_KV)
            assert _gap_from(old, answer, done) > 1e-2
        else:
            answer = own.result()
            assert (len(answer[0]) == count) == (mode == "wait")
            assert _gap_from(old, answer, 0) < 2e-4
        assert_adapts(url, ours)


def _die_midway(rank, url):
    faulty.before("arrival", 1, lambda _: os._exit(1))
    connect(url, adapted(5, **FORMS["all linear"]), staging_bytes=1 << 14).update()


def check_a_torn_adapter(url):
    """It refuses its own requests until an update heals it, and the others are served meanwhile."""
    model, theirs = adapted(1), adapted(2)
    with tidy(url), connect(url, theirs, "theirs") as others:
        others.update()
        with connect(url, model) as engines:
            engines.update()
        assert ranks.run(1, _die_midway, url, may_die=True) == [ranks.DIED]
        with connect(url, model) as engines:
            assert engines.status() == {url: ("torn", None)}
            assert status_code(url, "policy") == 503
            with redirect_stdout(io.StringIO()) as report:
                assert cli.main(["doctor", url]) != 0
            assert re.search("policy is .*torn.*theirs is ready", report.getvalue())
            assert_serves(url, build("llama", 0))
            others.update()
            assert_adapts(url, theirs, "theirs")
            engines.update()
        assert_adapts(url, model)


def check_patches(url):
    model = adapted(1, **FORMS["all linear"])
    with tidy(url), connect(url, model, delta=True) as engines:
        engines.update()
        for factor in model.parameters():
            if factor.requires_grad:
                factor.data += 0.3 * (torch.rand_like(factor) < 0.01)
        assert engines.update().metrics()["pydist/changed_share"] < 0.02
        assert_adapts(url, model)


def check_refusals(url):
    """Each leaves the version that the engine serves as it is."""
    model = adapted(1)
    merged = adapted(2)
    merged.get_base_model().model.layers[1].self_attn.q_proj.base_layer.weight.data[70, 3] += 0.01
    other_function = adapted(2)
    other_function.config.rms_norm_eps = 1e-2
    cases = [
        (adapted(2, r=17), "rank 17 .* --max-lora-rank is 16"),
        (adapted(2, use_dora=True), "such as DoRA"),
        (adapted(2, modules_to_save=["norm"]), "it also trains"),
        (adapted(2, base_seed=1), "base model is not the trainer's"),
        (merged, "base model is not the trainer's: .*q_proj"),
    ]
    with tidy(url):
        with connect(url, model) as engines:
            engines.update()
        for refused, message in cases:
            with pytest.raises(PydistError, match=f"{message}.*lora='merge'"):
                connect(url, refused)
        with pytest.raises(PydistError, match="rms_norm_eps"):
            connect(url, other_function)
        base_name = next(each["id"] for each in call(url, "v1/models")["data"])
        with pytest.raises(PydistError, match="its base model is called"):
            connect(url, model, base_name)
        connect(url, merged, "never updated", allow_different="base").close()
        assert listed(url) == ["policy"]
        assert_adapts(url, model)


def check_no_answer_from_the_base(url):
    """On OpenAI's route the adapter's name is a model, which the base never stands in for."""
    with tidy(url), connect(url, adapted(1)), pytest.raises(HTTPError, match="404|503") as refusal:
        call(url, "v1/completions", {"model": "policy", "prompt": SHORT_PROMPT, "max_tokens": 1})
    refusal.value.close()


def check_a_new_base(url):
    """A trainer of the base may change it under an adapter, whose own trainer is then refused."""
    model = adapted(1)
    with tidy(url), connect(url, model) as engines, warnings.catch_warnings(action="ignore"):
        engines.update()
        base = build("llama", 1)
        with pydist.connect_engines(url, base, allow_adapters="policy") as of_base:
            try:
                of_base.update()
                assert_adapts(url, adapted(1, base_seed=1))
                with pytest.raises(PydistError, match="base model is not the trainer's"):
                    engines.update()
            finally:
                base.load_state_dict(build("llama", 0).state_dict())
                of_base.update()
        step(model, 2)
        engines.update()
        assert_adapts(url, model)


def check_a_sleep(url):
    """A sleep discards the base and the slots. Only the base has to be sent again."""
    model = adapted(1)
    with tidy(url), connect(url, model) as engines, warnings.catch_warnings(action="ignore"):
        engines.update(version=1)
        sleep(url)
        try:
            with pytest.raises(PydistError, match="base model is lost"):
                connect(url, model, "another")
        finally:
            with pydist.connect_engines(url, build("llama", 0), allow_adapters="*") as of_base:
                of_base.update()
            wake_kv_cache(url)
        assert engines.status() == {url: ("current", 1)}
        assert_adapts(url, model)
        step(model, 2)
        engines.update()
        assert_adapts(url, model)


def check_labels(url):
    """A response has the version of its adapter, and not that of the base."""
    with tidy(url), connect(url, adapted(1)) as engines:
        engines.update(version="step 7")
        labels = []
        for request in (asking_for(url, "policy"), {}):
            request |= {} if is_sglang(url) else {"return_weight_versions": True}
            with _request(url, 2, SHORT_PROMPT, **request) as reply:
                labels.append('"step 7"' in reply.read().decode())
        assert labels == [True, False]


def _on_single_experts():
    """A pair of factors for each projection, as Megatron's trainers have, and the merged model."""
    merged = build("qwen3_moe", 0)
    tensors, weights = {}, []
    for layer, expert in [(0, 0), (0, 3), (1, 1), (1, 2), (1, 3)]:
        stacks = merged.model.layers[layer].mlp.experts
        gate, up = stacks.gate_up_proj.data[expert].chunk(2)
        matrices = {"gate": gate, "up": up, "down": stacks.down_proj.data[expert]}
        for rank, (projection, matrix) in enumerate(matrices.items(), 2 + expert):
            path = f"model.layers.{layer}.mlp.experts.{expert}.{projection}_proj"
            a, b = (f"base_model.model.{path}.lora_{letter}.weight" for letter in "AB")
            tensors[a] = 0.1 * torch.randn(rank, matrix.shape[1])
            tensors[b] = 0.1 * torch.randn(matrix.shape[0], rank)
            weights.append(AdaptedWeight(weight=f"{path}.weight", a=a, b=b, rank=rank, scale=1.5))
            matrix += 1.5 * tensors[b] @ tensors[a]
    return LoraAdapter(tensors, AdapterSpec(config_json="{}", weights=tuple(weights))), merged


def check_experts(url):
    """peft's stacks, each projection alone, single experts, and a module that has no buffer."""
    adapter, merged = _on_single_experts()
    with tidy(url), connect(url, adapter) as engines:
        engines.update()
        assert_adapts(url, merged)
    on_all = {"target_modules": ATTENTION, "target_parameters": EXPERTS, "r": 4, "lora_alpha": 6}
    check_fsdp2(url, "qwen3_moe", on_all)
    forms = {name: {"target_modules": [], "target_parameters": [name], "r": 3} for name in EXPERTS}
    check_forms(url, forms | {"no expert": {"target_modules": ATTENTION}}, "qwen3_moe")
    with pytest.raises(PydistError, match="no place for a LoRA on lm_head.*lora='merge'"):
        connect(url, adapted(1, "qwen3_moe", target_modules=["q_proj", "lm_head"]))
