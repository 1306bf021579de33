"""Phi-3, whose files hold attention and the MLP already fused."""

from pydist.core.models.families import blocks

_LAYER: blocks.Block = {
    "self_attn.o_proj": "attention_out",
    "self_attn.qkv_proj": "qkv",
    "mlp.gate_up_proj": "gate_up",
    "mlp.down_proj": "down",
}
TABLES: blocks.Tables = {
    "phi3": {"modules": blocks.decoder(_LAYER, blocks.NORMS), "vllm_gathers_gate_up": True},
}
