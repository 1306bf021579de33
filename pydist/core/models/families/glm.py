"""GLM-4.5 and its successors of the same architecture."""

from pydist.core.models.families import blocks

_ATTENTION = blocks.ATTENTION | blocks.QK_NORMS
TABLES: blocks.Tables = {
    "glm4_moe": {
        "modules": blocks.decoder(
            _ATTENTION, blocks.MLP, blocks.EXPERTS, blocks.SHARED_EXPERTS, blocks.NORMS
        ),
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
}
