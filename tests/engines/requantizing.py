"""Saves quantised checkpoints, and takes a server that has one to other weights and back."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import pydist
from tests import ranks
from tests.engines.servers import FP8_SCHEME, Server, build, gap, generate, sharded
from tests.fp8 import quantized
from tests.stacks.engines import connect, sleep, wake_kv_cache

LAYERS = {"num_hidden_layers": 6, "intermediate_size": 256, "head_dim": 64}


def plain(model, folder):
    model.save_pretrained(folder)


def compressed(model, folder, **options):
    from tests.engines.compressed import save_compressed

    with warnings.catch_warnings(action="ignore"):
        save_compressed(model, folder, **options)


def in_format(name):
    def save(model, folder):
        from tests.engines.formats import save_as

        with warnings.catch_warnings(action="ignore"):
            save_as(name, model, folder)

    return save


def calibrated_block_fp8(model, folder):
    layout = pydist.TorchLayout(model=pydist.ModelSpec.from_hf_config(model.config))
    coded = layout.quantized(FP8_SCHEME).model
    tensors = quantized(model.state_dict(), coded, FP8_SCHEME)
    for layer in range(model.config.num_hidden_layers):
        for key in ("k_proj.k_scale", "v_proj.v_scale"):
            tensors[f"model.layers.{layer}.self_attn.{key}"] = torch.tensor(0.25)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(coded.config_json)


def fp8_by_tensor(model, folder):
    compressed(model, folder, presets=["FP8"] * 6)
    stated = {"quant_method": "fp8", "activation_scheme": "static"}
    stated["ignored_layers"] = ["model.layers.1.self_attn.o_proj"]
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": stated}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    save_file({n: x for n, x in tensors.items() if "zero" not in n}, folder / "model.safetensors")


@torch.no_grad()
def smooth(model, factor):
    """Divide the inputs of the first layer's MLP, and multiply the columns that read them."""
    layer = model.model.layers[0]
    layer.post_attention_layernorm.weight /= factor
    layer.mlp.gate_proj.weight *= factor
    layer.mlp.up_proj.weight *= factor


def there_and_back(rank, url, cause, kind, sizes, has_static_scales):
    def on_first(function, *arguments):
        return pydist.share(None if rank else function(url, *arguments), 0)

    fresh, model = on_first(generate), sharded(build(kind, 0, **sizes))
    with warnings.catch_warnings(record=True, action="always") as caught:
        engines = connect(url, model, staging_bytes=400_000, timeout=60)
    assert [cause in str(each.message) for each in caught] == [True] * bool(cause)
    with engines:
        for seed in (1, 0):
            whole = build(kind, seed, **sizes)
            for live, new in zip(model.parameters(), whole.parameters(), strict=True):
                live.to_local().detach().copy_(new.chunk(2)[rank])
            engines.update()
            found = on_first(generate)
            assert (found == fresh) == (seed == 0)
            if kind == "llama":  # On a CPU, SGLang's latent attention is not transformers'.
                assert gap(whole, *found) < gap(build(kind, 1 - seed, **sizes), *found) / 2
        on_first(sleep)
        engines.update()
        on_first(wake_kv_cache)
        assert on_first(generate) == fresh

        if has_static_scales:
            # The same function, in the form of which the checkpoint is a smoothed one.
            smooth(model, 0.25)
            with pytest.raises(pydist.PydistError, match="as they were.*smoothed.*'calibration'"):
                engines.update()
            assert on_first(generate) == fresh
    if has_static_scales:
        with warnings.catch_warnings(action="ignore"):
            engines = connect(url, model, allow_different="calibration")
        with engines:
            engines.update()
        assert on_first(generate) != fresh


def serve_and_update(folder, save, cause, *flags, stack=None, kind="llama", **sizes):
    model = build(kind, 0, **(sizes := sizes or LAYERS))
    model.config.architectures = [type(model).__name__]
    save(model, folder / "model")
    flags = "--skip-tokenizer-init", "--dtype=float32", *flags
    server = Server(folder, folder / "model", *flags, stack=stack).start()
    stored = load_file(folder / "model" / "model.safetensors")
    has_static_scales = "model.layers.0.mlp.up_proj.input_scale" in stored
    try:
        ranks.run(2, there_and_back, server.wait().url, cause, kind, sizes, has_static_scales)
    finally:
        server.end()
