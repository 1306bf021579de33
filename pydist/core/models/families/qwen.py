"""Qwen2 and Qwen3, dense and with experts."""

from pydist.core.models.families import blocks

_ATTENTION = blocks.ATTENTION | blocks.QK_NORMS
_SHARED: blocks.Block = {
    "mlp.shared_expert.gate_proj": "shared_gate",
    "mlp.shared_expert.up_proj": "shared_up",
    "mlp.shared_expert.down_proj": "shared_down",
    "mlp.shared_expert_gate": "shared_router",
}
TABLES: blocks.Tables = {
    "qwen2": {
        "modules": blocks.decoder(blocks.ATTENTION, blocks.MLP, blocks.NORMS),
        "biases": {"q": True, "k": True, "v": True},
        "config_defaults": {"num_key_value_heads": 32},
    },
    "qwen2_moe": {
        "modules": blocks.decoder(
            blocks.ATTENTION, blocks.MLP, blocks.EXPERTS, _SHARED, blocks.NORMS
        ),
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
