"""vLLM with its own kernels: CUDA graphs, a dummy start, sleep, and block FP8."""

import pytest
import torch

import pydist
from pydist.checkpoint.converting import convert
from tests.engines.servers import Server, build, call, gap, generate

pytestmark = pytest.mark.gpu
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "initializer_range": 0.05}


@pytest.mark.parametrize("form", ["plain", "fp8"])
def test_a_server_follows_a_trainer_through_sleeps(tmp_path, form):
    build("qwen3", 0, **SIZES).save_pretrained(tmp_path / "plain")
    convert(tmp_path / "plain", tmp_path / "fp8", None, pydist.BlockFp8())
    flags = "--skip-tokenizer-init --dtype=bfloat16 --load-format=dummy --enable-sleep-mode"
    flags += " --gpu-memory-utilization=0.3 --max-num-seqs=8"
    server = Server(
        tmp_path, tmp_path / form, *flags.split(), has_gpu=torch.cuda.is_available()
    ).start()
    try:
        url, model = server.wait().url, build("qwen3", 0, **SIZES).to(pydist.get_current_device())
        with pydist.connect_engines(url, model) as engines:
            for step, sleep_level in enumerate([None, None, None, 1, 2], 1):
                model.load_state_dict((new := build("qwen3", step, **SIZES)).state_dict())
                if sleep_level:
                    call(url, f"sleep?level={sleep_level}", {})
                engines.update(version=step)
                if sleep_level:
                    call(url, "wake_up?tags=kv_cache", {})
                answer, old = generate(url), build("qwen3", step - 1, **SIZES)
                assert gap(new, *answer) < gap(old, *answer) / 4
    finally:
        server.end()
