"""What a user does to a server, in each engine's own words, and the servers of each stack."""

import copy
import os
from functools import partial
from unittest import mock
from urllib.error import HTTPError

import pytest
import torch

import pydist
from pydist.serving.trainer.driver import Driver
from tests.engines.servers import (
    FP8_SCHEME,
    assert_serves,
    become,
    build,
    call,
    gap,
    generate,
    is_sglang,
    sharded,
)
from tests.fp8 import dequantized, quantized

STACKS = os.environ.get("STACKS", "bridge sglang verl vllm-0.24").split()
ENGINES = [stack for stack in STACKS if stack.startswith(("vllm", "sglang"))]


def tp(stack, size=2):
    return f"--tp-size={size}" if stack == "sglang" else f"-tp={size}"


def connect(urls, weights, **options):
    return pydist.connect_engines(urls, weights, **options)


def freeze(url):
    call(
        url,
        *(
            ("pause_generation", {"mode": "in_place"})
            if is_sglang(url)
            else ("pause?mode=keep", {})
        ),
    )


def thaw(url):
    call(url, "continue_generation" if is_sglang(url) else "resume", {})


def sleep(url):
    call(url, "release_memory_occupation" if is_sglang(url) else "sleep?level=2", {})


def wake_kv_cache(url):
    if is_sglang(url):
        call(url, "resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})
    else:
        call(url, "wake_up?tags=kv_cache", {})


def assert_refuses(url):
    with pytest.raises(HTTPError, match="503") as refusal:
        generate(url)
    refusal.value.close()


def heal(url, seed):
    with connect(url, model := build("llama", seed)) as engines:
        engines.update()
    assert_serves(url, model)


def train(rank, kind, urls):
    """Each prompt is in the prefix cache by the next step."""
    model = sharded(build(kind, 0))
    with connect(urls, model) as engines:
        for step in (1, 2, 3):
            whole = become(model, step)
            engines.update(version=step, verify=step == 2)
            assert engines.status() == dict.fromkeys(urls, ("current", step))
            engines.verify()
            for url in urls * 2:  # A server may have two replicas, and take turns.
                assert_serves(url, whole)


def train_for_fp8(rank, url, kind="llama"):
    model = sharded(build(kind, 0))
    coded = pydist.TorchLayout(model=pydist.ModelSpec.from_hf_config(model.config)).quantized(
        FP8_SCHEME
    )
    with connect(url, model) as engines:
        for step in (1, 2):
            whole = become(model, step)
            engines.update(verify=step == 2)
            engines.verify()
            assert gap(whole, *generate(url)) > 1e-3
            tensors = quantized(whole.state_dict(), coded.model, FP8_SCHEME)
            whole.load_state_dict(dequantized(tensors, FP8_SCHEME.block))
            assert_serves(url, whole)


def train_by_patches(url, *, can_sleep=True):
    """A few weights move far enough for the log-probabilities to show each."""
    model, take = build("llama", 3), Driver._execute

    def step(before_pause=lambda: None):
        def taking(driver, channel, step, *more):
            if step.name == "pause":
                before_pause()
            return take(driver, channel, step, *more)

        for weight in model.parameters():
            weight.data += 0.1 * (torch.rand_like(weight) < 0.005)
        with mock.patch.object(Driver, "_execute", taking):
            return engines.update().metrics()

    def still_serves():
        assert_serves(url, old)

    with connect(url, model, delta=True, staging_bytes=1 << 22) as engines:
        engines.update()
        for _ in range(3):
            old = copy.deepcopy(model)
            metrics = step(still_serves)
            assert_serves(url, model)
            assert metrics["pydist/changed_share"] < 0.01
        share = metrics["pydist/wire_bytes"] / metrics["pydist/sent_bytes"]
        old = copy.deepcopy(model)
        with pytest.raises(KeyboardInterrupt):
            step(mock.Mock(side_effect=KeyboardInterrupt))
        still_serves()
    with connect(url, model, delta=True, staging_bytes=1 << 22) as engines:
        step()
        for is_midway in (False, True) * can_sleep:
            step(partial(sleep, url)) if is_midway else (sleep(url), step())
            wake_kv_cache(url)
            assert_serves(url, model)
        step()
    assert_serves(url, model)
    return share
