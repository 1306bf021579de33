"""Checks that hold for a live server of any engine whose model is `build("llama", ...)`."""

import json
from urllib.request import Request, urlopen

import numpy as np
import peft
import pytest
import torch

import pydist
from pydist import PydistError
from tests.engines.servers import API_KEY, assert_serves, become, build, call, generate, is_sglang
from tests.stacks.engines import connect, heal

OTHER_BASE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}


def another_function_is_refused(url):
    heal(url, 30)
    other = build("llama", 31, **OTHER_BASE)
    adapted = peft.get_peft_model(build("llama", 31, **OTHER_BASE), peft.LoraConfig())
    described = pydist.TorchLayout(model=pydist.ModelSpec.from_hf_config(other.config))
    engines_model = pydist.ModelSpec.from_hf_config(build("llama", 0).config)
    message = "rope_theta is 1000000.0 for the trainer and 10000.0 for the engine.*allow_different"
    for weights, options in [
        (other, {}),
        (adapted, {}),
        (other.state_dict(), {"layout": described}),
        (other, {"model": engines_model, "allow_different": "rms_norm_eps"}),
    ]:
        with pytest.raises(PydistError, match=message):
            connect(url, weights, **options)
    with (
        connect([], build("llama", 31, hidden_act="relu")) as engines,
        pytest.raises(PydistError, match="hidden_act is 'relu' for the trainer"),
    ):
        engines.add(url)
    assert_serves(url, build("llama", 30))

    with connect(url, other, allow_different="rope_theta") as engines:
        engines.update()
    assert_serves(url, build("llama", 31))

    inert = {"max_position_embeddings": 4096, "use_cache": False, "attention_dropout": 0.1}
    with connect(url, model := build("llama", 32, **inert)) as engines:
        engines.update()
    assert_serves(url, model)


def a_trained_tensor_must_reach_it(url):
    model = build("llama", 33)
    model.register_buffer("reward_mean", torch.zeros(3))
    model.v_head = torch.nn.Linear(128, 1)
    with pytest.raises(PydistError, match=r"no place .* v_head.weight.* skip=\['v_head.\*'\]"):
        connect(url, model)
    with pytest.raises(PydistError, match="skip= leaves out lm_head.weight, which it loads"):
        connect(url, model, skip="*_head.*")
    with connect(url, model, skip="v_head.*") as engines:
        engines.update(verify=True)
    assert_serves(url, model)

    # Neither a frozen head nor a prediction layer is missed, until the head is trained.
    model.v_head.requires_grad_(False)
    model.mtp = torch.nn.Linear(128, 128)
    model.model.norm.weight.data *= 2
    with connect(url, model) as engines:
        engines.update()
        model.v_head.requires_grad_(True)
        for _ in range(2):
            with pytest.raises(PydistError, match="as they were.* no place .* v_head.weight"):
                engines.update()
    assert_serves(url, model)


def label_of(url):
    return call(url, "model_info" if is_sglang(url) else "weight_info")["weight_version"]


def the_label_follows_the_weights(url, *, has_label=True):
    model, labels = build("llama", 34), []
    versions = [7, None, None, 2**64, -(2**200), 'été 7 "b"', np.int64(8), torch.tensor(9), 0.5]
    wanted = [7, None, None, 2**64, -(2**200), 'été 7 "b"', 8, 9, "0.5"]
    with connect(url, model) as engines:
        for seed, (version, reported) in enumerate(zip(versions, wanted, strict=True)):
            become(model, seed)
            engines.update(version=version)
            assert engines.status() == {url: ("current", reported)}
            if has_label:
                labels.append(label_of(url))
                assert reported is None or labels[-1] == str(reported)
        for harmful in (10**5000, "x" * 10**6, "\ud800", "a\r\nb", "\0", ""):
            with pytest.raises(PydistError, match="version (must|has)"):
                engines.update(version=harmful)
    assert len(set(labels)) == len(labels)
    assert_serves(url, model)


def others_adapters_are_spared(url, folder):
    """The server has --enable-lora, and no adapter yet."""
    options = peft.LoraConfig(target_modules=["q_proj", "k_proj", "v_proj"])
    peft.get_peft_model(build("llama", 0), options).save_pretrained(folder)

    def order(route, **body):
        path = route if is_sglang(url) else f"v1/{route}"
        data = json.dumps({"lora_name": "theirs"} | body).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}
        urlopen(Request(f"{url}/{path}", data, headers), timeout=120).close()

    model = build("llama", 35)
    with connect(url, model) as engines:
        engines.update()
        before = generate(url)
        order("load_lora_adapter", lora_path=str(folder))
        try:
            become(model, 36)
            with pytest.raises(
                PydistError, match="as they were: .*adapters theirs.*allow_adapters"
            ):
                engines.update()
            assert engines.status()[url].state == "stale"
            with pytest.raises(PydistError, match="LoRA adapters theirs"):
                connect(url, model, allow_adapters="ours")
            assert generate(url)[0] == before[0]
            with connect(url, model, allow_adapters="the*") as meant:
                meant.update()
            assert_serves(url, model)
        finally:
            order("unload_lora_adapter")
    with connect(url, become(model, 37)) as engines:
        engines.update()
    assert_serves(url, model)
