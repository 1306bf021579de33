"""The built-in tables. `Family` explains their keys.

Most decoders name their modules as Llama does, so the tables are put together from shared blocks.
"""

from typing import Any, TypeAlias

from pydist.core.models.families.roles import Role

_Block: TypeAlias = dict[str, Role]
"""Some modules of one layer, in forward order, each with its role."""

_ATTENTION: _Block = {
    "self_attn.q_proj": "q",
    "self_attn.k_proj": "k",
    "self_attn.v_proj": "v",
    "self_attn.o_proj": "attention_out",
}
_ATTENTION_BIASES = dict.fromkeys(_ATTENTION.values(), "attention_bias")
_QK_NORMS: _Block = {"self_attn.q_norm": "q_norm", "self_attn.k_norm": "k_norm"}
_MLP: _Block = {"mlp.gate_proj": "gate", "mlp.up_proj": "up", "mlp.down_proj": "down"}
_EXPERTS: _Block = {
    "mlp.gate": "router",
    "mlp.experts.{expert}.gate_proj": "expert_gate",
    "mlp.experts.{expert}.up_proj": "expert_up",
    "mlp.experts.{expert}.down_proj": "expert_down",
}
_SHARED_EXPERTS: _Block = {
    "mlp.gate.e_score_correction_bias": "router_bias",
    "mlp.shared_experts.gate_proj": "shared_gate",
    "mlp.shared_experts.up_proj": "shared_up",
    "mlp.shared_experts.down_proj": "shared_down",
}
_NORMS: _Block = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}

# Blocks that only one architecture has.
_MIXTRAL_EXPERTS: _Block = {
    "block_sparse_moe.gate": "router",
    "block_sparse_moe.experts.{expert}.w1": "expert_gate",
    "block_sparse_moe.experts.{expert}.w3": "expert_up",
    "block_sparse_moe.experts.{expert}.w2": "expert_down",
}
_QWEN2_SHARED_EXPERT: _Block = {
    "mlp.shared_expert.gate_proj": "shared_gate",
    "mlp.shared_expert.up_proj": "shared_up",
    "mlp.shared_expert.down_proj": "shared_down",
    "mlp.shared_expert_gate": "shared_router",
}
_DEEPSEEK_ATTENTION: _Block = {
    "self_attn.q_proj": "latent_q",
    "self_attn.q_a_proj": "q_down",
    "self_attn.q_a_layernorm": "q_down_norm",
    "self_attn.q_b_proj": "q_up",
    "self_attn.kv_a_proj_with_mqa": "kv_down",
    "self_attn.kv_a_layernorm": "kv_down_norm",
    "self_attn.kv_b_proj": "kv_up",
    "self_attn.o_proj": "attention_out",
}
_GEMMA_NORMS: _Block = {
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "attention_post_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_post_norm",
}
# Phi-3's files hold attention and the MLP already fused.
_PHI3_FUSED: _Block = {
    "self_attn.o_proj": "attention_out",
    "self_attn.qkv_proj": "qkv",
    "mlp.gate_up_proj": "gate_up",
    "mlp.down_proj": "down",
}


def _decoder(*layer_blocks: _Block) -> dict[str, Role]:
    """A whole model's modules under Llama's names, from the blocks of one layer."""
    modules: dict[str, Role] = {"model.embed_tokens": "embedding"}
    for block in layer_blocks:
        for name, role in block.items():
            modules["model.layers.{layer}." + name] = role
    modules["model.norm"] = "final_norm"
    modules["lm_head"] = "head"
    return modules


_DEEPSEEK_V3 = {
    "modules": _decoder(_DEEPSEEK_ATTENTION, _MLP, _EXPERTS, _SHARED_EXPERTS, _NORMS),
    "biases": dict.fromkeys(["q_down", "kv_down", "attention_out"], "attention_bias"),
    "config_keys": {"num_experts": "n_routed_experts"},
    "config_defaults": {
        "first_k_dense_replace": 3,
        "kv_lora_rank": 512,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
}

BUILTIN: dict[str, dict[str, Any]] = {
    "llama": {
        "modules": _decoder(_ATTENTION, _MLP, _NORMS),
        "biases": _ATTENTION_BIASES | dict.fromkeys(_MLP.values(), "mlp_bias"),
    },
    "mistral": {
        "modules": _decoder(_ATTENTION, _MLP, _NORMS),
        "config_defaults": {"num_key_value_heads": 8},
    },
    "mixtral": {
        "modules": _decoder(_ATTENTION, _MIXTRAL_EXPERTS, _NORMS),
        "config_defaults": {"num_key_value_heads": 8},
        "live_names": {".block_sparse_moe.": ".mlp."},
        "vllm_ends_everywhere": True,
    },
    "qwen2": {
        "modules": _decoder(_ATTENTION, _MLP, _NORMS),
        "biases": {"q": True, "k": True, "v": True},
        "config_defaults": {"num_key_value_heads": 32},
    },
    "qwen2_moe": {
        "modules": _decoder(_ATTENTION, _MLP, _EXPERTS, _QWEN2_SHARED_EXPERT, _NORMS),
        "biases": dict.fromkeys(["q", "k", "v"], "qkv_bias"),
        "config_defaults": {
            "moe_intermediate_size": 1408,
            "num_experts": 60,
            "num_key_value_heads": 16,
            "qkv_bias": True,
            "shared_expert_intermediate_size": 5632,
        },
    },
    "qwen3": {
        "modules": _decoder(_ATTENTION, _QK_NORMS, _MLP, _NORMS),
        "biases": _ATTENTION_BIASES,
        "config_defaults": {"num_key_value_heads": 32, "head_dim": 128},
    },
    "qwen3_moe": {
        "modules": _decoder(_ATTENTION, _QK_NORMS, _MLP, _EXPERTS, _NORMS),
        "biases": _ATTENTION_BIASES,
        "config_defaults": {"num_key_value_heads": 4, "moe_intermediate_size": 768},
        "vllm_router_alias": True,
    },
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    # GLM-4.5, and its successors of the same architecture.
    "glm4_moe": {
        "modules": _decoder(_ATTENTION, _QK_NORMS, _MLP, _EXPERTS, _SHARED_EXPERTS, _NORMS),
        "optional": dict.fromkeys(["q_norm", "k_norm"], "use_qk_norm"),
        "biases": dict.fromkeys(["q", "k", "v"], "attention_bias"),
        "vllm_float32_router": True,
        "config_keys": {"num_experts": "n_routed_experts"},
        "config_defaults": {
            "first_k_dense_replace": 1,
            "moe_intermediate_size": 1408,
            "n_shared_experts": 1,
            "num_key_value_heads": 8,
        },
    },
    "gemma3_text": {
        "modules": _decoder(_ATTENTION, _QK_NORMS, _MLP, _GEMMA_NORMS),
        "biases": _ATTENTION_BIASES,
        "zero_centered_norms": True,
        "config_defaults": {
            "head_dim": 256,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "tie_word_embeddings": True,
            "vocab_size": 262_208,
        },
    },
    "phi3": {
        "modules": _decoder(_PHI3_FUSED, _NORMS),
        "vllm_gathers_gate_up": True,
    },
    "gpt2": {
        "modules": {
            "transformer.wte": "embedding",
            "transformer.wpe": "positions",
            "transformer.h.{layer}.ln_1": "attention_norm",
            "transformer.h.{layer}.attn.c_attn": "qkv",
            "transformer.h.{layer}.attn.c_proj": "attention_out",
            "transformer.h.{layer}.ln_2": "mlp_norm",
            "transformer.h.{layer}.mlp.c_fc": "up",
            "transformer.h.{layer}.mlp.c_proj": "down",
            "transformer.ln_f": "final_norm",
            "lm_head": "head",
        },
        "biases": dict.fromkeys(
            ["attention_norm", "qkv", "attention_out", "mlp_norm", "up", "down", "final_norm"], True
        ),
        "config_keys": {
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "max_position_embeddings": "n_positions",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
        },
        "config_defaults": {"tie_word_embeddings": True},
        "transposed": True,
        "vllm_ends_everywhere": True,
    },
}
"""For each `model_type` of a config, the arguments of its `Family` other than the name."""
