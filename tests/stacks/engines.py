"""What a user does to a server, in each engine's own words, and the servers of each stack."""

import os
from urllib.error import HTTPError

import pytest

import pydist
from tests.engines.servers import API_KEY, assert_serves, build, call, generate, is_sglang

STACKS = os.environ.get("STACKS", "vllm-0.24 sglang").split()
ENGINES = [stack for stack in STACKS if stack.startswith(("vllm", "sglang"))]


def tp(stack, size=2):
    return f"--tp-size={size}" if stack == "sglang" else f"-tp={size}"


def connect(urls, weights, **options):
    return pydist.connect_engines(urls, weights, api_key=API_KEY, **options)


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
    with pytest.raises(HTTPError, match="50[03]") as refusal:
        generate(url)
    refusal.value.close()


def heal(url, seed):
    with connect(url, model := build("llama", seed)) as engines:
        engines.update()
    assert_serves(url, model)
