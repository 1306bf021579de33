"""One rank's part of megatron-core's own GPTModel, on the CPU. Use it in a process of its own."""

import contextlib
from unittest import mock

import torch
from torch import nn


def on_the_cpu():
    """megatron-core compiles for a GPU, and asks for its number, streams and random state."""
    for compiler in ("torch.compile", "torch.jit.script"):
        mock.patch(
            compiler, lambda function=None, **_: function or (lambda f: f), create=True
        ).start()
    mock.patch("torch.cuda.current_device", return_value="cpu").start()
    mock.patch("torch.Tensor.cuda", lambda self, *_, **__: self).start()
    for name in ("Stream", "current_stream", "stream"):
        mock.patch(f"torch.cuda.{name}").start()
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.moe import moe_utils

    # Without Transformer Engine, it uses two names that it has not defined.
    multi_latent_attention.TELinear = type("TELinear", (), {})
    moe_utils.te_general_gemm = None
    random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()


class Attention(nn.Module):
    """megatron-core's own takes no values that are narrower than their keys. It has no weights."""

    def __init__(self, **_):
        super().__init__()

    def forward(self, *qkv_and_mask, **_):
        q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in qkv_and_mask[:3])
        heads = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return heads.permute(2, 0, 1, 3).flatten(2)


def as_gemma(spec):
    """Gemma-3 as NVIDIA's Megatron Bridge builds it: norms of 1 + w, two inside linear layers."""
    from megatron.core.tensor_parallel import RowParallelLinear
    from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm

    class Norm(Gemma3RMSNorm):
        def __init__(self, config, hidden_size, eps):
            super().__init__(hidden_size, eps)

    class Normed(RowParallelLinear):
        def __init__(self, inputs, outputs, **options):
            super().__init__(inputs, outputs, **options)
            self.post_layernorm = Gemma3RMSNorm(outputs)

        def forward(self, x):
            return self.post_layernorm(super().forward(x)[0]), None

    spec.layer_norm = Norm
    for layer in (each.submodules for each in spec.layer_specs):
        attention = layer.self_attention.submodules
        layer.input_layernorm = layer.pre_mlp_layernorm = Norm
        attention.q_layernorm = attention.k_layernorm = Norm
        attention.linear_proj = layer.mlp.submodules.linear_fc2 = Normed


def gpt_model(hf, tp, ep=1, *, pp=1, vpp=None, order="tp-cp-ep-dp-pp", **changes):
    """With `vpp`, a list of chunks."""
    from megatron.core import parallel_state
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tp,
        pp,
        vpp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=max(tp // ep, 1),
        order=order,
    )
    is_gemma, is_latent = "gemma" in hf.model_type, "deepseek" in hf.model_type
    options = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vpp,
        "pipeline_dtype": torch.float32,
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "ffn_hidden_size": hf.intermediate_size,
        "num_attention_heads": hf.num_attention_heads,
        "num_query_groups": hf.num_key_value_heads,
        "kv_channels": hf.head_dim,
        "qk_layernorm": hf.model_type not in ("phi3", "llama", "qwen2_moe"),
        "add_qkv_bias": getattr(hf, "attention_bias", hf.model_type == "qwen2_moe"),
        "activation_func": nn.GELU("tanh") if is_gemma else nn.functional.silu,
        "layernorm_epsilon": hf.rms_norm_eps,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "use_cpu_initialization": True,
        "perform_initialization": False,
    }
    if hasattr(hf, "moe_intermediate_size"):
        options |= {
            "expert_model_parallel_size": ep,
            "expert_tensor_parallel_size": max(tp // ep, 1),
            "moe_ffn_hidden_size": hf.moe_intermediate_size,
            "moe_router_load_balancing_type": "none",
        }
    if hf.model_type == "qwen2_moe":
        options |= {
            "num_moe_experts": hf.num_experts,
            "moe_shared_expert_intermediate_size": hf.shared_expert_intermediate_size,
            "moe_shared_expert_gate": True,
            "moe_router_pre_softmax": not hf.norm_topk_prob,
        }
    if hasattr(hf, "n_routed_experts"):
        options |= {
            "num_moe_experts": hf.n_routed_experts,
            "moe_shared_expert_intermediate_size": hf.moe_intermediate_size * hf.n_shared_experts,
            "moe_layer_freq": [0, 1],
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
        }
    if is_latent:
        options |= {
            "q_lora_rank": hf.q_lora_rank,
            "kv_lora_rank": hf.kv_lora_rank,
            "qk_head_dim": hf.qk_nope_head_dim,
            "qk_pos_emb_head_dim": hf.qk_rope_head_dim,
            "v_head_dim": hf.v_head_dim,
            "rope_type": "rope",
            "rotary_scaling_factor": 1,
        }
    settings = (MLATransformerConfig if is_latent else TransformerConfig)(**options | changes)
    chunks = [_chunk(hf, settings, chunk if vpp else None) for chunk in range(vpp or 1)]
    return chunks if vpp else chunks[0]


def _chunk(hf, settings, chunk):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    is_gemma, is_latent = "gemma" in hf.model_type, "deepseek" in hf.model_type
    rope = hf.rope_parameters.get("full_attention", hf.rope_parameters)
    spec = get_gpt_decoder_block_spec(settings, False, normalization="RMSNorm", vp_stage=chunk)
    for layer in spec.layer_specs if is_latent else ():
        layer.submodules.self_attention.submodules.core_attention = Attention
    if is_gemma:
        as_gemma(spec)
    module = GPTModel(
        settings,
        spec,
        vocab_size=-(-hf.vocab_size // 4) * 4,
        pre_process=parallel_state.is_pipeline_first_stage(chunk is None, chunk),
        post_process=parallel_state.is_pipeline_last_stage(chunk is None, chunk),
        vp_stage=chunk,
        max_sequence_length=16,
        parallel_output=False,
        share_embeddings_and_output_weights=hf.tie_word_embeddings,
        position_embedding_type="rope",
        rotary_base=rope["rope_theta"],
        rotary_percent=rope.get("partial_rotary_factor", 1.0),
    )
    if is_gemma:
        settings.layernorm_zero_centered_gamma = True
        module.embedding.register_forward_hook(lambda _, __, x: x * hf.hidden_size**0.5)
    return module.eval()
