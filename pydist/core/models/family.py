"""Model families: a table that gives each module of an architecture its role in a decoder."""

from typing import Literal, Self, TypeAlias

from pydantic import model_validator

from pydist.core.errors import PydistError
from pydist.core.values import EMPTY, Frozen, Map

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


class Family(Frozen):
    """How an architecture names its tensors. Shapes and splits follow from the roles."""

    name: str
    modules: Map[Role]
    """Module names as `save_pretrained` writes them, with `{layer}` and `{expert}`, in order."""
    biases: Map[bool | str] = EMPTY
    """Roles that have a bias: always, or when the config key given here is true."""
    config_keys: Map[str] = EMPTY
    """The config's own spelling of a Llama config key."""
    config_defaults: Map[bool | int] = EMPTY
    """What the config class assumes for a key that is absent."""
    transposed: bool = False
    """Whether the layers' weights are (in, out), as in GPT-2's Conv1D."""
    live_names: Map[str] = EMPTY
    """Text in a saved name, and what stands for it in a live transformers module."""
    vllm_ends_everywhere: bool = False
    """Whether vLLM holds the embedding, final norm and head on every pipeline stage."""
    vllm_router_alias: bool = False
    """Whether vLLM's experts module lists the router as its own `gate`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for module, role in self.modules.items():
            wanted = (role not in END_ROLES, role in EXPERT_ROLES)
            if (module.count("{layer}"), module.count(".{expert}.")) != wanted:
                fields = ["no field", "{layer} alone", "{layer} and .{expert}."][sum(wanted)]
                raise PydistError(f"{module} has the role {role}, so its name needs {fields}")
        roles = [role for role in self.modules.values() if role != "norm"]
        if len(set(roles)) < len(roles):
            raise PydistError("only the role 'norm' may be given to more than one module")
        for choices in (
            [{"embedding"}],
            [{"q", "k", "v"}, {"qkv"}],
            [{"gate", "up"}, {"up"}, {"gate_up"}, set()],
            [{"router", *EXPERT_ROLES}, set()],
        ):
            if set().union(*choices).intersection(roles) not in choices:
                wanted_roles = " or ".join(str(sorted(choice)) for choice in choices if choice)
                raise PydistError(f"the family {self.name} needs the roles {wanted_roles}")
        if wrong := set(self.biases) - set(self.modules.values()).difference(EXPERT_ROLES):
            raise PydistError(f"biases names {sorted(wrong)}: no module or an expert has that role")
        return self

    @staticmethod
    def builtin(model_type: str) -> "Family":
        """pydist's own table for a config's `model_type`, to use or to start from."""
        if model_type not in BUILTIN:
            raise PydistError(
                f"unknown architecture {model_type!r}; pydist knows {', '.join(BUILTIN)}. "
                "Describe it with family=pydist.Family(...), or, where no engine layout is "
                "needed, use ModelSpec.from_shapes or layout_of"
            )
        return BUILTIN[model_type]


def _decoder(*layer: dict[str, Role]) -> dict[str, Role]:
    inner = {f"model.layers.{{layer}}.{name}": part[name] for part in layer for name in part}
    last: dict[str, Role] = {"model.norm": "final_norm", "lm_head": "head"}
    return {"model.embed_tokens": "embedding", **inner, **last}


_ATTENTION: dict[str, Role] = {
    "self_attn.q_proj": "q",
    "self_attn.k_proj": "k",
    "self_attn.v_proj": "v",
    "self_attn.o_proj": "attention_out",
}
_QK_NORMS: dict[str, Role] = {"self_attn.q_norm": "q_norm", "self_attn.k_norm": "k_norm"}
_MLP: dict[str, Role] = {"mlp.gate_proj": "gate", "mlp.up_proj": "up", "mlp.down_proj": "down"}
_NORMS: dict[str, Role] = {
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "mlp_norm",
}
_QWEN_EXPERTS: dict[str, Role] = {
    "mlp.gate": "router",
    "mlp.experts.{expert}.gate_proj": "expert_gate",
    "mlp.experts.{expert}.up_proj": "expert_up",
    "mlp.experts.{expert}.down_proj": "expert_down",
}
_MIXTRAL_EXPERTS: dict[str, Role] = {
    "block_sparse_moe.gate": "router",
    "block_sparse_moe.experts.{expert}.w1": "expert_gate",
    "block_sparse_moe.experts.{expert}.w3": "expert_up",
    "block_sparse_moe.experts.{expert}.w2": "expert_down",
}
_ATTENTION_BIASES: dict[str, bool | str] = dict.fromkeys(_ATTENTION.values(), "attention_bias")

_FAMILIES = (
    Family(
        name="llama",
        modules=_decoder(_ATTENTION, _MLP, _NORMS),
        biases={**_ATTENTION_BIASES, **dict.fromkeys(_MLP.values(), "mlp_bias")},
    ),
    Family(
        name="mistral",
        modules=_decoder(_ATTENTION, _MLP, _NORMS),
        config_defaults={"num_key_value_heads": 8},
    ),
    Family(
        name="qwen2",
        modules=_decoder(_ATTENTION, _MLP, _NORMS),
        biases={"q": True, "k": True, "v": True},
        config_defaults={"num_key_value_heads": 32},
    ),
    Family(
        name="qwen3",
        modules=_decoder(_ATTENTION, _QK_NORMS, _MLP, _NORMS),
        biases=_ATTENTION_BIASES,
        config_defaults={"num_key_value_heads": 32, "head_dim": 128},
    ),
    Family(
        name="qwen3_moe",
        modules=_decoder(_ATTENTION, _QK_NORMS, _MLP, _QWEN_EXPERTS, _NORMS),
        biases=_ATTENTION_BIASES,
        config_defaults={"num_key_value_heads": 4, "moe_intermediate_size": 768},
        vllm_ends_everywhere=True,
        vllm_router_alias=True,
    ),
    Family(
        name="mixtral",
        modules=_decoder(_ATTENTION, _MIXTRAL_EXPERTS, _NORMS),
        config_defaults={"num_key_value_heads": 8},
        live_names={".block_sparse_moe.": ".mlp."},
        vllm_ends_everywhere=True,
    ),
    Family(
        name="gpt2",
        modules={
            "transformer.wte": "embedding",
            "transformer.wpe": "positions",
            "transformer.h.{layer}.ln_1": "attention_norm",
            "transformer.h.{layer}.attn.c_attn": "qkv",
            "transformer.h.{layer}.attn.c_proj": "attention_out",
            "transformer.h.{layer}.ln_2": "mlp_norm",
            "transformer.h.{layer}.mlp.c_fc": "up",
            "transformer.h.{layer}.mlp.c_proj": "down",
            "transformer.ln_f": "final_norm",
            "lm_head": "head",
        },
        biases=dict.fromkeys(
            ["attention_norm", "qkv", "attention_out", "mlp_norm", "up", "down", "final_norm"], True
        ),
        config_keys={
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "max_position_embeddings": "n_positions",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
        },
        config_defaults={"tie_word_embeddings": True},
        transposed=True,
        vllm_ends_everywhere=True,
    ),
)
BUILTIN = {family.name: family for family in _FAMILIES}
