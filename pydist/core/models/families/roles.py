"""The parts that a decoder is made of. A role fixes a module's shape and how engines cut it."""

from typing import Literal, TypeAlias

Role: TypeAlias = Literal[
    "embedding",
    "positions",
    "attention_norm",
    "q",
    "k",
    "v",
    "qkv",
    "q_norm",
    "k_norm",
    "latent_q",
    "q_down",
    "q_down_norm",
    "q_up",
    "kv_down",
    "kv_down_norm",
    "kv_up",
    "attention_out",
    "attention_post_norm",
    "mlp_norm",
    "gate",
    "up",
    "gate_up",
    "down",
    "mlp_post_norm",
    "router",
    "router_bias",
    "shared_gate",
    "shared_up",
    "shared_down",
    "shared_router",
    "expert_gate",
    "expert_up",
    "expert_down",
    "norm",
    "final_norm",
    "head",
    "score",
]

QKV_ROLES = ("q", "k", "v", "qkv")
MLP_IN_ROLES = ("gate", "up", "gate_up")
EXPERT_ROLES = ("expert_gate", "expert_up", "expert_down")
SHARED_ROLES = ("shared_gate", "shared_up", "shared_down")
LOW_RANK_Q_ROLES = ("q_down", "q_down_norm", "q_up")
LATENT_KV_ROLES = ("kv_down", "kv_down_norm", "kv_up")
LINEAR_ROLES = (
    *QKV_ROLES,
    *("latent_q", "q_down", "q_up", "kv_down", "kv_up", "attention_out"),
    *(*MLP_IN_ROLES, "down", *EXPERT_ROLES, *SHARED_ROLES),
)
END_ROLES = ("embedding", "positions", "final_norm", "head", "score")
FUSED_MODULES = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
"""The usual names of the modules that engines join into one."""
