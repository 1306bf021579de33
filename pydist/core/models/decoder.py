"""A family with its sizes: lists the tensors."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from pydist.core.errors import PydistError
from pydist.core.limits import MAX_EXPERTS, MAX_HEADS, MAX_LAYERS, MAX_TENSORS
from pydist.core.models.catalog import Logical
from pydist.core.models.families.roles import (
    END_ROLES,
    EXPERT_ROLES,
    LOW_RANK_Q_ROLES,
    MLP_IN_ROLES,
    QKV_ROLES,
    SHARED_ROLES,
    Role,
)
from pydist.core.models.family import Family
from pydist.core.values import Count, Frozen, Size, as_int, as_shape

_COLUMN_WISE = {*QKV_ROLES, "latent_q", "q_up", "kv_up", "embedding", "head"}
_COLUMN_WISE |= {*MLP_IN_ROLES, "expert_gate", "expert_up", "shared_gate", "shared_up"}
_ROW_WISE = {"attention_out", "down", "expert_down", "shared_down"}
_SPARSE_ROLES = ("router", "router_bias", "shared_router", *EXPERT_ROLES, *SHARED_ROLES)


class Decoder(Frozen):
    family: Family
    layers: Annotated[Size, Field(le=MAX_LAYERS)]
    hidden: Size
    heads: Annotated[Size, Field(le=MAX_HEADS)]
    kv_heads: Size
    head_dim: Size
    intermediate: Size
    vocab: Size
    positions: Count = 0
    experts: Annotated[Count, Field(le=MAX_EXPERTS)] = 0
    expert_intermediate: Count = 0
    dense_layers: tuple[Count, ...] = ()
    """The layers of a mixture of experts that have a plain MLP."""
    biases: tuple[Role, ...] = ()
    tied: bool = False
    labels: Count = 0
    """The outputs of a critic's `score`, which stands in place of the head."""
    shared_intermediate: Count = 0
    """The size of the shared experts together."""
    q_rank: Count = 0
    """With latent attention, the size of the compressed queries, or 0 if they are not."""
    kv_rank: Count = 0
    rope_dim: Count = 0
    """The part of `head_dim` that is rotated, and that the heads' keys share."""
    value_dim: Count = 0
    """0: the same as `head_dim`."""
    absent: tuple[Role, ...] = ()
    """The family's optional roles that the config turns off."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % self.kv_heads:
            raise PydistError(f"{self.kv_heads} KV heads do not divide {self.heads} query heads")
        if self.layers * (len(self.family.modules) + 3 * self.experts) > MAX_TENSORS:
            raise PydistError(
                f"{self.layers} layers of {self.experts} experts are over "
                f"the limit of {MAX_TENSORS} tensors"
            )
        for fused in ({"q", "k", "v"}, {"gate", "up"} & set(self.family.modules.values())):
            if fused & set(self.biases) not in (set(), fused):
                raise PydistError(f"engines fuse {sorted(fused)}, so all or none must have a bias")
        for role, shape in self._shapes().items():
            as_shape(shape, f"the shape of {role}")
        return self

    @property
    def wide_tensors(self) -> dict[str, str]:
        """A router's bias moves in steps too small for half precision, so it stays float32."""
        is_sparse = self.experts > 0 and not set(range(self.layers)) <= set(self.dense_layers)
        return {
            name.replace("{layer}", "*"): "float32"
            for name, role in self.family.modules.items()
            if role == "router_bias" and is_sparse and role not in self.absent
        }

    @property
    def has_dense_mlp(self) -> bool:
        return not self.experts or bool(self.dense_layers)

    def _shapes(self) -> dict[Role, tuple[int, ...]]:
        hidden, inner, expert = self.hidden, self.intermediate, self.expert_intermediate
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        values = self.heads * (self.value_dim or self.head_dim)
        return {
            "embedding": (self.vocab, hidden),
            "positions": (self.positions, hidden),
            "attention_norm": (hidden,),
            "q": (q, hidden),
            "k": (kv, hidden),
            "v": (kv, hidden),
            "qkv": (q + 2 * kv, hidden),
            "q_norm": (self.head_dim,),
            "k_norm": (self.head_dim,),
            "latent_q": (q, hidden),
            "q_down": (self.q_rank, hidden),
            "q_down_norm": (self.q_rank,),
            "q_up": (q, self.q_rank),
            "kv_down": (self.kv_rank + self.rope_dim, hidden),
            "kv_down_norm": (self.kv_rank,),
            "kv_up": (q - self.heads * self.rope_dim + values, self.kv_rank),
            "attention_out": (hidden, values),
            "attention_post_norm": (hidden,),
            "mlp_norm": (hidden,),
            "gate": (inner, hidden),
            "up": (inner, hidden),
            "gate_up": (2 * inner, hidden),
            "down": (hidden, inner),
            "mlp_post_norm": (hidden,),
            "router": (self.experts, hidden),
            "router_bias": (self.experts,),
            "shared_gate": (self.shared_intermediate, hidden),
            "shared_up": (self.shared_intermediate, hidden),
            "shared_down": (hidden, self.shared_intermediate),
            "shared_router": (1, hidden),
            "expert_gate": (expert, hidden),
            "expert_up": (expert, hidden),
            "expert_down": (hidden, expert),
            "norm": (hidden,),
            "final_norm": (hidden,),
            "head": (self.vocab, hidden),
            "score": (self.labels, hidden),
        }

    def _modules(self) -> Iterator[tuple[str, Role, int, int | None]]:
        """Each module's name, role, layer and expert, in forward order."""
        unused = {*self.absent, *(["latent_q"] if self.q_rank else LOW_RANK_Q_ROLES)}
        unused.update(() if self.shared_intermediate else (*SHARED_ROLES, "shared_router"))
        rows = [(name, role) for name, role in self.family.modules.items() if role not in unused]
        yield from ((n, role, -1, None) for n, role in rows if role in ("embedding", "positions"))
        dense = set(self.dense_layers)
        for layer in range(self.layers):
            sparse = self.experts and layer not in dense
            absent = (*MLP_IN_ROLES, "down") if sparse else _SPARSE_ROLES
            present = [row for row in rows if row[1] not in (*absent, *END_ROLES)]
            for per_expert, group in groupby(present, lambda row: row[1] in EXPERT_ROLES):
                named = [(name.replace("{layer}", str(layer)), role) for name, role in group]
                for expert in range(self.experts) if per_expert else [None]:
                    for name, role in named:
                        yield name.replace("{expert}", str(expert)), role, layer, expert
        last = ("final_norm", "score" if self.labels else "head")
        if "score" not in self.family.modules.values():
            rows.append(("score", "score"))
        yield from ((name, role, self.layers, None) for name, role in rows if role in last)

    def tensors(self) -> Iterator[Logical]:
        """Every tensor in forward order, a tied head included."""
        shapes = self._shapes()
        for module, role, layer, expert in self._modules():
            shape = shapes[role]
            split = 0 if role in _COLUMN_WISE else 1 if role in _ROW_WISE else None
            if self.family.transposed and split is not None and role not in END_ROLES:
                yield Logical(f"{module}.weight", shape[::-1], layer, 1 - split, role, expert, True)
            elif role == "router_bias":
                yield Logical(module, shape, layer, None, role)
            else:
                yield Logical(f"{module}.weight", shape, layer, split, role, expert)
            if role in self.biases:
                yield Logical(f"{module}.bias", shape[:1], layer, 0 if split == 0 else None, role)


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
