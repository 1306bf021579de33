"""Mistral and Mixtral."""

from pydist.core.models.families import blocks

_EXPERTS: blocks.Block = {
    "block_sparse_moe.gate": "router",
    "block_sparse_moe.experts.{expert}.w1": "expert_gate",
    "block_sparse_moe.experts.{expert}.w3": "expert_up",
    "block_sparse_moe.experts.{expert}.w2": "expert_down",
}
TABLES: blocks.Tables = {
    "mistral": {
        "modules": blocks.decoder(blocks.ATTENTION, blocks.MLP, blocks.NORMS),
        "config_defaults": {"num_key_value_heads": 8},
    },
    "mixtral": {
        "modules": blocks.decoder(blocks.ATTENTION, _EXPERTS, blocks.NORMS),
        "config_defaults": {"num_key_value_heads": 8},
        "live_names": {".block_sparse_moe.": ".mlp."},
        "vllm_ends_everywhere": True,
    },
}
