"""`MegatronLayout` against megatron-core's own GPTModel, which must give transformers' logits."""

import pytest
import torch
from torch import nn

import pydist
from tests import ranks
from tests.architectures.megatron_rank import gpt_model, on_the_cpu
from tests.models import config, spoiled, transformers_model

pytestmark = pytest.mark.slow
SIZES = {"hidden_size": 32, "rms_norm_eps": 1e-6, "max_position_embeddings": 16}
ROUTING = {"routed_scaling_factor": 1.0, "norm_topk_prob": True}
GEMMA = {"layer_types": ["full_attention"] * 2, "query_pre_attn_scalar": 4}
CONFIGS = {
    "qwen3": config("qwen3"),
    "qwen2-moe": config("qwen2_moe"),
    "phi3": config("phi3"),
    "gemma3": config("gemma3_text", **GEMMA),
    "glm4.5": config("glm4_moe", use_qk_norm=True, attention_bias=True, **ROUTING),
    "deepseek-v3": config("deepseek_v3", **ROUTING),
    "deepseek-v3 with whole queries": config("deepseek_v3", q_lora_rank=None, **ROUTING),
}


def compare(rank):
    on_the_cpu()
    tokens, errors = torch.arange(3, 11)[None], {}
    mask = torch.ones(1, 1, 8, 8).triu(1).bool()
    for name, values in CONFIGS.items():
        reference = transformers_model(values | SIZES)
        for key, buffer in reference.named_buffers():
            if "e_score_correction_bias" in key:
                buffer.normal_(std=0.3)
        src = pydist.layout_of(reference)
        model = pydist.ModelSpec.from_hf_config(reference.config)
        for ep in (1, 2) if "moe_intermediate_size" in values else (1,):
            module = gpt_model(reference.config, 2, ep)
            grid = {"tp": 2, "ep": ep, "etp": 2 // ep, "padded_vocab": 52}
            dst = pydist.layout_of(module, model=model)
            described = pydist.MegatronLayout(model=model, layer_spec="local", **grid)
            assert dst.pieces(rank) == described.pieces(rank)
            spoiled({n: t for n, t in module.state_dict().items() if torch.is_tensor(t)})
            pydist.Resharder(pydist.plan_reshard(src, dst)).run(reference, module, verify=True)
            with torch.no_grad():
                logits = module(tokens, torch.arange(8)[None], mask)[..., :50]
                errors[name, ep] = (logits - reference(tokens).logits).abs().max().item()
    return errors


def test_megatron_computes_what_transformers_does():
    for errors in ranks.run(2, compare):
        assert {case: error for case, error in errors.items() if not error < 1e-5} == {}
        assert len(errors) == 11


def stages(rank):
    on_the_cpu()
    reference = transformers_model(config("qwen3", num_hidden_layers=4, **SIZES))
    model, whole = pydist.ModelSpec.from_hf_config(reference.config), reference.state_dict()
    for options, order in [
        ({"vpp": 2}, (0, 1, 2, 3)),
        ({"order": "tp-pp-dp", "num_layers_in_first_pipeline_stage": 1}, (0, 1, 2, 3)),
        ({"params_dtype": torch.bfloat16}, (0, 1, 2, 3)),
    ]:
        chunks = gpt_model(reference.config, 2, pp=2, **options)
        layout = pydist.layout_of(chunks, model=model)
        assert (layout.tp, layout.pp, layout.vpp, layout.ranks) == (
            2,
            2,
            options.get("vpp", 1),
            order,
        )
        module = nn.ModuleList(chunks) if "vpp" in options else chunks
        pydist.Resharder(pydist.plan_reshard(pydist.layout_of(reference), layout)).run(
            reference, module
        )
        layers = [x for x in module.modules() if hasattr(x, "pre_mlp_layernorm")]
        for layer in layers:  # Megatron numbers them itself.
            wanted = whole[f"model.layers.{layer.layer_number - 1}.mlp.down_proj.weight"]
            weight = layer.mlp.linear_fc2.weight
            assert weight.equal(wanted.chunk(2, 1)[rank % 2].to(weight.dtype))
        assert layers
    chunks = gpt_model(reference.config, 1, pp=2, order="tp-pp-dp")
    assert pydist.layout_of([chunks], model=model).ranks == (0, 2, 1, 3)


def test_stages_chunks_and_the_order_of_ranks_are_read_off_the_module():
    ranks.run(4, stages)


def slips(rank):
    on_the_cpu()
    hf = transformers_model(CONFIGS["qwen3"] | SIZES).config
    model = pydist.ModelSpec.from_hf_config(hf)
    for changes, message in [
        ({"rotary_interleaved": True}, "has rotary_interleaved=True, and so computes"),
        ({"layernorm_epsilon": 1e-5}, "layernorm_epsilon=1e-05, .*rms_norm_eps means 1e-06"),
        ({"activation_func": nn.functional.gelu}, "activation_func='gelu'"),
        ({"add_qkv_bias": True}, "has .*linear_qkv.bias.*, which its config lacks"),
        ({"qk_layernorm": False}, "lacks .*q_layernorm.weight"),
        ({"ffn_hidden_size": 2 * hf.intermediate_size}, "lacks .*linear_fc1.weight.* in the shape"),
    ]:
        with pytest.raises(pydist.PydistError, match=message):
            pydist.connect_engines([], gpt_model(hf, 2, **changes), model=model)
    module = gpt_model(hf, 2)
    with pytest.raises(pydist.PydistError, match="give model=read_model"):
        pydist.connect_engines([], module)
    layout = pydist.MegatronLayout(model=model, tp=2, layer_spec="local", padded_vocab=52)
    pydist.connect_engines([], [module], layout=layout).close()
    listed = pydist.Layout.from_pieces(model, {rank: layout.pieces(rank) for rank in (0, 1)})
    pydist.connect_engines([], module, layout=listed).close()
    for each in (layout, listed):
        with pytest.raises(pydist.PydistError, match="layout= contradicts the Megatron model"):
            pydist.connect_engines([], module, layout=each.with_ranks([1, 0]))


def test_a_module_that_is_not_what_it_is_said_to_be_is_refused():
    ranks.run(2, slips)
