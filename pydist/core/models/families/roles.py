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
    "attention_out",
    "mlp_norm",
    "gate",
    "up",
    "gate_up",
    "down",
    "router",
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
END_ROLES = ("embedding", "positions", "final_norm", "head", "score")
