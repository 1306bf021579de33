"""SGLang's block FP8 as on Blackwell. The oracle is the server's own load at its start."""

import pytest
import torch

import pydist
from pydist.checkpoint.converting import convert
from tests.engines.draft_probe import differing, held_in
from tests.engines.servers import Server, build
from tests.stacks.engines import ENGINES, connect, sleep, tp, wake_kv_cache

pytestmark = [pytest.mark.stacks, pytest.mark.skipif("sglang" not in ENGINES, reason="no SGLang")]


def model_of(seed):
    sizes = {"hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 256}
    sizes["intermediate_size"] = 256
    return build("qwen3_moe", seed, **sizes)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    model_of(0).save_pretrained(folder / "plain")
    convert(folder / "plain", folder / "fp8", None, pydist.BlockFp8())
    flags = "--skip-tokenizer-init", "--dtype=float32", tp("sglang")
    started = Server(folder, folder / "fp8", *flags, stack="sglang", env={"ENGINE_BLACKWELL": "1"})
    try:
        yield started.start().wait()
    finally:
        started.end()


@pytest.mark.parametrize("delta", [False, True])
def test_an_update_leaves_what_sglangs_own_load_does(server, delta):
    """The probe also fails an update that moves a parameter."""
    start = held_in(server, "start")
    scales = {name for name in start if name.endswith("scale_inv")}
    assert {start[name].dtype for name in scales} == {torch.int32}
    assert any("w2_weight" in name for name in scales)

    model = model_of(1)
    for weight in model.parameters():
        weight.data *= 4
    with connect(server.url, model, delta=delta) as engines:
        engines.update(verify=True)
        assert scales <= differing(held_in(server), start)
        model.load_state_dict(model_of(0).state_dict())
        for sleeps in (False, False, True):
            if sleeps:
                sleep(server.url)
            engines.update()
            assert not differing(held_in(server), start)
    wake_kv_cache(server.url)
