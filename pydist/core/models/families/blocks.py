"""The groups of modules that most decoders name as Llama does."""

from typing import Any, TypeAlias

from pydist.core.models.families.roles import Role

Block: TypeAlias = dict[str, Role]
Tables: TypeAlias = dict[str, dict[str, Any]]
"""For each `model_type`, the arguments of its `Family` other than the name."""

ATTENTION: Block = {
    "self_attn.q_proj": "q",
    "self_attn.k_proj": "k",
    "self_attn.v_proj": "v",
    "self_attn.o_proj": "attention_out",
}
ATTENTION_BIASES = dict.fromkeys(ATTENTION.values(), "attention_bias")
QK_NORMS: Block = {"self_attn.q_norm": "q_norm", "self_attn.k_norm": "k_norm"}
MLP: Block = {"mlp.gate_proj": "gate", "mlp.up_proj": "up", "mlp.down_proj": "down"}
EXPERTS: Block = {
    "mlp.gate": "router",
    "mlp.experts.{expert}.gate_proj": "expert_gate",
    "mlp.experts.{expert}.up_proj": "expert_up",
    "mlp.experts.{expert}.down_proj": "expert_down",
}
SHARED_EXPERTS: Block = {
    "mlp.gate.e_score_correction_bias": "router_bias",
    "mlp.shared_experts.gate_proj": "shared_gate",
    "mlp.shared_experts.up_proj": "shared_up",
    "mlp.shared_experts.down_proj": "shared_down",
}
NORMS: Block = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}


def decoder(*layer: Block) -> Block:
    """A whole model's modules, from those of one layer."""
    inner = {f"model.layers.{{layer}}.{name}": block[name] for block in layer for name in block}
    last: Block = {"model.norm": "final_norm", "lm_head": "head"}
    return {"model.embed_tokens": "embedding", **inner, **last}
