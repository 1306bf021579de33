"""Reads a decoder's sizes from a Hugging Face config, through its family's spellings."""

from collections.abc import Mapping
from typing import Any

from pydist.core.errors import PydistError
from pydist.core.limits import MAX_EXPERTS, MAX_HEADS, MAX_LAYERS
from pydist.core.models.decoder import Decoder
from pydist.core.models.family import Family
from pydist.core.values import as_int


class _Config:
    """A config read through a family's spellings and defaults."""

    def __init__(self, config: Mapping[str, Any], family: Family) -> None:
        self.values = {**family.config_defaults, **config}
        self.keys = family.config_keys

    def size(self, key: str, default: int | None = None, *, most: int | None = None) -> int:
        key = self.keys.get(key, key)
        if (value := self.values.get(key)) is None:
            if default is None:
                raise PydistError(f"the config lacks {key}")
            return default
        size = as_int(value, f"the config's {key}", least=1)
        if most is not None and size > most:
            raise PydistError(f"the config's {key} is {size}, over the limit of {most}")
        return size

    def has(self, key: str) -> bool:
        return self.keys.get(key, key) in self.values

    def count(self, key: str) -> int:
        """A size that may be zero or null."""
        return self.size(key) if self.values.get(self.keys.get(key, key)) not in (None, 0) else 0

    def flag(self, key: str) -> bool:
        value = self.values.get(self.keys.get(key, key))
        if value not in (None, True, False):
            raise PydistError(f"the config's {key} must be true or false, not {value!r}")
        return bool(value)

    def items(self, key: str) -> list[Any]:
        value = self.values.get(key) or []
        if not isinstance(value, list | dict):
            raise PydistError(f"the config's {key} must be a list, not {value!r}")
        return list(value)


def head_kind(config: Mapping[str, Any]) -> str | None:
    """Which head the config's class has, or None for a class that no family describes."""
    classes = config.get("architectures") or ["ForCausalLM"]
    name = str(classes[0] if isinstance(classes, list) else classes)
    kinds = ("ForCausalLM", "LMHeadModel", "ForSequenceClassification", "ForTokenClassification")
    return next((kind for kind in kinds if name.endswith(kind)), None)


def _shared_size(read: _Config, expert_size: int) -> int:
    if read.has("n_shared_experts"):
        return read.count("n_shared_experts") * expert_size
    if read.has("shared_expert_intermediate_size"):
        return read.count("shared_expert_intermediate_size")
    raise PydistError(
        "the family has shared experts, and the config has neither n_shared_experts nor "
        "shared_expert_intermediate_size; give its own key in the family's config_keys"
    )


def read_decoder(config: Mapping[str, Any], family: Family) -> Decoder:
    read, roles = _Config(config, family), set(family.modules.values())
    if (kind := head_kind(config)) is None:
        raise PydistError(
            f"the architecture {config['architectures']} is neither a language model nor a critic; "
            "use ModelSpec.from_shapes or layout_of"
        )
    biases = [
        role
        for role in dict.fromkeys(family.modules.values())
        if (read.flag(key) if isinstance(key := family.biases.get(role, False), str) else key)
    ]
    if kind == "ForTokenClassification":
        biases.append("score")
    labels = 0
    if kind.endswith("Classification"):
        labels = read.size("num_labels", len(read.items("id2label")) or 2)

    optional = family.optional
    layers = read.size("num_hidden_layers", most=MAX_LAYERS)
    hidden, heads = read.size("hidden_size"), read.size("num_attention_heads", most=MAX_HEADS)
    ungated = "up" in roles and "gate" not in roles
    intermediate = read.size("intermediate_size", 4 * hidden if ungated else None)
    experts, dense = 0, []
    if "router" in roles:
        experts = read.size("num_local_experts", 0, most=MAX_EXPERTS)
        experts = experts or read.size("num_experts", most=MAX_EXPERTS)
        if "down" in roles:
            step, listed = read.size("decoder_sparse_step", 1), read.items("mlp_only_layers")
            dense = [layer for layer in range(layers) if layer in listed or (layer + 1) % step]
            dense = sorted({*dense, *range(min(read.count("first_k_dense_replace"), layers))})
    expert_intermediate = read.size("moe_intermediate_size", intermediate) if experts else 0
    shared = _shared_size(read, expert_intermediate) if "shared_up" in roles else 0
    if "q_down" in roles and "latent_q" not in roles:
        read.size("q_lora_rank")
    if "kv_up" in roles:
        rope = read.size("qk_rope_head_dim")
        attention = {
            "kv_heads": heads,
            "head_dim": read.size("qk_nope_head_dim") + rope,
            "q_rank": read.count("q_lora_rank"),
            "kv_rank": read.size("kv_lora_rank"),
            "rope_dim": rope,
            "value_dim": read.size("v_head_dim"),
        }
    else:
        kv_heads = read.size("num_key_value_heads", heads)
        attention = {"kv_heads": kv_heads, "head_dim": read.size("head_dim", hidden // heads)}
    return Decoder(
        family=family,
        layers=layers,
        hidden=hidden,
        heads=heads,
        **attention,
        intermediate=intermediate,
        vocab=read.size("vocab_size"),
        positions=read.size("max_position_embeddings") if "positions" in roles else 0,
        experts=experts,
        expert_intermediate=expert_intermediate,
        shared_intermediate=shared,
        absent=tuple(
            r for r in family.modules.values() if r in optional and not read.flag(optional[r])
        ),
        dense_layers=tuple(dense),
        biases=tuple(biases),
        tied=read.flag("tie_word_embeddings") and not labels,
        labels=labels,
    )
