"""DeepSeek-V3, and Kimi-K2, which has its architecture."""

from pydist.core.models.families import blocks

_ATTENTION: blocks.Block = {
    "self_attn.q_proj": "latent_q",
    "self_attn.q_a_proj": "q_down",
    "self_attn.q_a_layernorm": "q_down_norm",
    "self_attn.q_b_proj": "q_up",
    "self_attn.kv_a_proj_with_mqa": "kv_down",
    "self_attn.kv_a_layernorm": "kv_down_norm",
    "self_attn.kv_b_proj": "kv_up",
    "self_attn.o_proj": "attention_out",
}
_TABLE = {
    "modules": blocks.decoder(
        _ATTENTION, blocks.MLP, blocks.EXPERTS, blocks.SHARED_EXPERTS, blocks.NORMS
    ),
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
TABLES: blocks.Tables = {"deepseek_v3": _TABLE, "kimi_k2": _TABLE}
