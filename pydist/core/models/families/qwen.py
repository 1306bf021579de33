"""Qwen2, Qwen3 and Qwen3-MoE."""

from pydist.core.models.families import blocks

_ATTENTION = blocks.ATTENTION | blocks.QK_NORMS
TABLES: blocks.Tables = {
    "qwen2": {
        "modules": blocks.decoder(blocks.ATTENTION, blocks.MLP, blocks.NORMS),
        "biases": {"q": True, "k": True, "v": True},
        "config_defaults": {"num_key_value_heads": 32},
    },
    "qwen3": {
        "modules": blocks.decoder(_ATTENTION, blocks.MLP, blocks.NORMS),
        "biases": blocks.ATTENTION_BIASES,
        "config_defaults": {"num_key_value_heads": 32, "head_dim": 128},
    },
    "qwen3_moe": {
        "modules": blocks.decoder(_ATTENTION, blocks.MLP, blocks.EXPERTS, blocks.NORMS),
        "biases": blocks.ATTENTION_BIASES,
        "config_defaults": {"num_key_value_heads": 4, "moe_intermediate_size": 768},
        "vllm_router_alias": True,
    },
}
