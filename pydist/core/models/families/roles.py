"""The parts that a decoder is made of. A role fixes a module's shape and how engines cut it."""

from typing import Literal, TypeAlias

Role: TypeAlias = Literal[
    # Before the layers.
    "embedding",
    "positions",  # A learned embedding of positions.
    # Attention.
    "attention_norm",
    "q",
    "k",
    "v",
    "qkv",  # The three, stored as one.
    "q_norm",
    "k_norm",
    # Latent attention, as in DeepSeek. Its queries come from "latent_q", or from the next three.
    "latent_q",
    "q_down",
    "q_down_norm",
    "q_up",
    "kv_down",
    "kv_down_norm",
    "kv_up",
    # The end of either kind of attention.
    "attention_out",
    "attention_post_norm",
    # The MLP.
    "mlp_norm",
    "gate",
    "up",
    "gate_up",  # The two, stored as one.
    "down",
    "mlp_post_norm",
    # A mixture of experts, in place of "gate", "up" and "down".
    "router",
    "router_bias",
    "shared_gate",
    "shared_up",
    "shared_down",
    "shared_router",  # Weighs the shared expert's output.
    "expert_gate",
    "expert_up",
    "expert_down",
    # Any other vector of the hidden size in a layer. Only this role may occur more than once.
    "norm",
    # After the layers.
    "final_norm",
    "head",
    "score",  # The head of a critic or a reward model.
]

QKV_ROLES = ("q", "k", "v", "qkv")
MLP_IN_ROLES = ("gate", "up", "gate_up")
EXPERT_ROLES = ("expert_gate", "expert_up", "expert_down")
SHARED_ROLES = ("shared_gate", "shared_up", "shared_down")
LOW_RANK_Q_ROLES = ("q_down", "q_down_norm", "q_up")
LATENT_KV_ROLES = ("kv_down", "kv_down_norm", "kv_up")
LINEAR_ROLES = (
    *QKV_ROLES,
    "latent_q",
    "q_down",
    "q_up",
    "kv_down",
    "kv_up",
    "attention_out",
    *MLP_IN_ROLES,
    "down",
    *EXPERT_ROLES,
    *SHARED_ROLES,
)
"""The linear layers that are quantised by default. Routers and the head are not."""
END_ROLES = ("embedding", "positions", "final_norm", "head", "score")
"""The roles at the two ends of a model, which belong to no layer."""

FUSED_MODULES = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
"""The usual names of the modules that engines join into one."""
