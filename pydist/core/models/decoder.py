"""A family with its sizes: reads them from a Hugging Face config, and lists the tensors."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from pydist.core.errors import PydistError
from pydist.core.limits import MAX_EXPERTS, MAX_HEADS, MAX_LAYERS, MAX_TENSORS
from pydist.core.models.catalog import Logical
from pydist.core.models.families.roles import END_ROLES, EXPERT_ROLES, MLP_IN_ROLES, QKV_ROLES, Role
from pydist.core.models.family import Family
from pydist.core.values import Count, Frozen, Size, as_int, as_shape

_COLUMN_WISE = (*QKV_ROLES, *MLP_IN_ROLES, "expert_gate", "expert_up", "embedding", "head")
_ROW_WISE = ("attention_out", "down", "expert_down")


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
    def has_dense_mlp(self) -> bool:
        return not self.experts or bool(self.dense_layers)

    def _shapes(self) -> dict[Role, tuple[int, ...]]:
        hidden, inner, expert = self.hidden, self.intermediate, self.expert_intermediate
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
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
            "attention_out": (hidden, q),
            "mlp_norm": (hidden,),
            "gate": (inner, hidden),
            "up": (inner, hidden),
            "gate_up": (2 * inner, hidden),
            "down": (hidden, inner),
            "router": (self.experts, hidden),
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
        rows = list(self.family.modules.items())
        yield from ((n, role, -1, None) for n, role in rows if role in ("embedding", "positions"))
        dense = set(self.dense_layers)
        for layer in range(self.layers):
            sparse = self.experts and layer not in dense
            absent = (*MLP_IN_ROLES, "down") if sparse else ("router", *EXPERT_ROLES)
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
    return Decoder(
        family=family,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=read.size("num_key_value_heads", heads),
        head_dim=read.size("head_dim", hidden // heads),
        intermediate=intermediate,
        vocab=read.size("vocab_size"),
        positions=read.size("max_position_embeddings") if "positions" in roles else 0,
        experts=experts,
        expert_intermediate=read.size("moe_intermediate_size", intermediate) if experts else 0,
        dense_layers=tuple(dense),
        biases=tuple(biases),
        tied=read.flag("tie_word_embeddings") and not labels,
        labels=labels,
    )
