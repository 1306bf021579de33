"""Part of the sweeps of today's models and of drafts, in a worker whose vLLM they may change."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

import pytest

pytestmark = pytest.mark.slow


def _check(sweep, name, folder):
    import_module("tests.architectures.tiny").quiet()
    return import_module(f"tests.architectures.{sweep}").check(name, folder)


@pytest.fixture(scope="module")
def worker():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield executor


@pytest.mark.parametrize(
    ("name", "place"),
    [
        # transformers saves these three under other names than they were published with.
        ("DeepseekV4ForCausalLM", "deepseek_v4.nvidia"),
        ("Kimi_K25ForConditionalGeneration", "kimi_k25"),
        ("KimiLinearForCausalLM", "kimi_k3.nvidia"),
        # It saves this one's experts transposed.
        ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe"),
        # vLLM's reload by layers misses what this loader writes, and fails at the next one's.
        ("InklingForConditionalGeneration", "inkling.nvidia"),
        ("MiniMaxM2ForCausalLM", "minimax_m2"),
    ],
)
def test_an_update_leaves_what_a_start_does(worker, name, place, tmp_path):
    assert place in worker.submit(_check, "todays_models", name, tmp_path).result()


@pytest.mark.parametrize("name", ["DeepseekV3ForCausalLM", "Qwen3_5ForConditionalGeneration"])
def test_an_update_leaves_the_draft_as_a_start_does(worker, name, tmp_path):
    assert worker.submit(_check, "drafts", name, tmp_path).result().endswith("MTP")
