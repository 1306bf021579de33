"""A decoder-only transformer: a family, with the sizes that a config gives it.

`Decoder` lists the logical tensors, whose shapes and splits follow from their roles. `read_decoder`
makes one from a Hugging Face config.
"""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, model_validator

from pydist.core.errors import PydistError
from pydist.core.limits import MAX_EXPERTS, MAX_HEADS, MAX_LAYERS, MAX_TENSORS
from pydist.core.models.catalog import LogicalTensor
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

# Tensor parallelism splits these roles' outputs, which is dim 0 of an (out, in) weight.
_COLUMN_WISE = {
    *QKV_ROLES,
    *MLP_IN_ROLES,
    "latent_q",
    "q_up",
    "kv_up",
    "expert_gate",
    "expert_up",
    "shared_gate",
    "shared_up",
    "embedding",
    "head",
}
# It splits these roles' inputs, which is dim 1. All other roles are replicated.
_ROW_WISE = {"attention_out", "down", "expert_down", "shared_down"}
_SPLIT_DIMS = dict.fromkeys(_COLUMN_WISE, 0) | dict.fromkeys(_ROW_WISE, 1)

# A layer has either a plain MLP or a mixture of experts.
_DENSE_ROLES = (*MLP_IN_ROLES, "down")
_SPARSE_ROLES = ("router", "router_bias", "shared_router", *EXPERT_ROLES, *SHARED_ROLES)


class Decoder(Frozen):
    """A family's roles and a model's sizes, from which every tensor follows."""

    family: Family
    layers: Annotated[Size, Field(le=MAX_LAYERS)]
    hidden: Size
    heads: Annotated[Size, Field(le=MAX_HEADS)]
    kv_heads: Size
    head_dim: Size
    intermediate: Size
    vocab: Size
    positions: Count = 0
    """The rows of a learned embedding of positions."""
    experts: Annotated[Count, Field(le=MAX_EXPERTS)] = 0
    expert_intermediate: Count = 0
    dense_layers: tuple[Count, ...] = ()
    """The layers of a mixture of experts that have a plain MLP."""
    biases: tuple[Role, ...] = ()
    """The roles that have a bias."""
    tied: bool = False
    """Whether the head is an alias of the embedding."""
    labels: Count = 0
    """The outputs of a critic's `score`, which stands in place of the head."""
    shared_intermediate: Count = 0
    """The size of the shared experts together."""
    q_rank: Count = 0
    """With latent attention, the size of the compressed queries, or 0 if they are not."""
    kv_rank: Count = 0
    """With latent attention, the size of the compressed keys and values."""
    rope_dim: Count = 0
    """The part of `head_dim` that is rotated, and that the heads' keys share."""
    value_dim: Count = 0
    """The size of a head's values, or 0 if that is `head_dim`."""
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
        gate_and_up = {"gate", "up"} & set(self.family.modules.values())
        for fused in ({"q", "k", "v"}, gate_and_up):
            biased = fused & set(self.biases)
            if biased and biased != fused:
                raise PydistError(f"engines fuse {sorted(fused)}, so all or none must have a bias")
        for role, shape in self._shapes().items():
            as_shape(shape, f"the shape of {role}")
        return self

    @property
    def wide_tensors(self) -> dict[str, str]:
        """The `dtypes` of the model: patterns of the tensors that are float32 in any precision.

        Those are the routers' biases, which move in steps too small for half precision.
        """
        is_sparse = self.experts > 0 and not set(range(self.layers)) <= set(self.dense_layers)
        return {
            name.replace("{layer}", "*"): "float32"
            for name, role in self.family.modules.items()
            if role == "router_bias" and is_sparse and role not in self.absent
        }

    @property
    def has_dense_mlp(self) -> bool:
        """Whether any layer has a plain MLP."""
        return not self.experts or bool(self.dense_layers)

    def _shapes(self) -> dict[Role, tuple[int, ...]]:
        """The shape of each role's weight, as (out, in)."""
        hidden = self.hidden
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        values = self.heads * (self.value_dim or self.head_dim)
        unrotated_keys = queries - self.heads * self.rope_dim  # With latent attention.
        return {
            "embedding": (self.vocab, hidden),
            "positions": (self.positions, hidden),
            "attention_norm": (hidden,),
            "q": (queries, hidden),
            "k": (keys, hidden),
            "v": (keys, hidden),
            "qkv": (queries + 2 * keys, hidden),
            "q_norm": (self.head_dim,),
            "k_norm": (self.head_dim,),
            "latent_q": (queries, hidden),
            "q_down": (self.q_rank, hidden),
            "q_down_norm": (self.q_rank,),
            "q_up": (queries, self.q_rank),
            "kv_down": (self.kv_rank + self.rope_dim, hidden),
            "kv_down_norm": (self.kv_rank,),
            "kv_up": (unrotated_keys + values, self.kv_rank),
            "attention_out": (hidden, values),
            "attention_post_norm": (hidden,),
            "mlp_norm": (hidden,),
            "gate": (self.intermediate, hidden),
            "up": (self.intermediate, hidden),
            "gate_up": (2 * self.intermediate, hidden),
            "down": (hidden, self.intermediate),
            "mlp_post_norm": (hidden,),
            "router": (self.experts, hidden),
            "router_bias": (self.experts,),
            "shared_gate": (self.shared_intermediate, hidden),
            "shared_up": (self.shared_intermediate, hidden),
            "shared_down": (hidden, self.shared_intermediate),
            "shared_router": (1, hidden),
            "expert_gate": (self.expert_intermediate, hidden),
            "expert_up": (self.expert_intermediate, hidden),
            "expert_down": (hidden, self.expert_intermediate),
            "norm": (hidden,),
            "final_norm": (hidden,),
            "head": (self.vocab, hidden),
            "score": (self.labels, hidden),
        }

    def _used_modules(self) -> list[tuple[str, Role]]:
        """The name patterns and roles of those of the family's modules that this model has."""
        unused: set[str] = set(self.absent)
        unused.update(["latent_q"] if self.q_rank else LOW_RANK_Q_ROLES)
        if not self.shared_intermediate:
            unused.update([*SHARED_ROLES, "shared_router"])
        modules = [(name, role) for name, role in self.family.modules.items() if role not in unused]
        if "score" not in self.family.modules.values():
            modules.append(("score", "score"))  # A critic's head has this name in every family.
        return modules

    def _modules(self) -> Iterator[tuple[str, Role, int, int | None]]:
        """Each module's name, role, layer and expert, in forward order."""
        modules = self._used_modules()
        for name, role in modules:
            if role in ("embedding", "positions"):
                yield name, role, -1, None

        in_layers = [(name, role) for name, role in modules if role not in END_ROLES]
        in_dense_layer = [(name, role) for name, role in in_layers if role not in _SPARSE_ROLES]
        in_sparse_layer = [(name, role) for name, role in in_layers if role not in _DENSE_ROLES]
        dense_layers = set(self.dense_layers)
        for layer in range(self.layers):
            is_sparse = self.experts > 0 and layer not in dense_layers
            in_layer = in_sparse_layer if is_sparse else in_dense_layer
            # All the modules of one expert come before those of the next.
            for is_expert, group in groupby(in_layer, lambda module: module[1] in EXPERT_ROLES):
                named = [(name.replace("{layer}", str(layer)), role) for name, role in group]
                experts = range(self.experts) if is_expert else [None]
                for expert in experts:
                    for name, role in named:
                        yield name.replace("{expert}", str(expert)), role, layer, expert

        head = "score" if self.labels else "head"
        for name, role in modules:
            if role in ("final_norm", head):
                yield name, role, self.layers, None

    def tensors(self) -> Iterator[LogicalTensor]:
        """Every tensor in forward order, a tied head included."""
        shapes = self._shapes()
        for module, role, layer, expert in self._modules():
            shape = shapes[role]
            split_dim = _SPLIT_DIMS.get(role)
            weight = f"{module}.weight"
            if self.family.transposed and split_dim is not None and role not in END_ROLES:
                yield LogicalTensor(
                    weight, shape[::-1], layer, 1 - split_dim, role, expert, transposed=True
                )
            elif role == "router_bias":  # The family gives this tensor's whole name.
                yield LogicalTensor(module, shape, layer, None, role)
            else:
                yield LogicalTensor(weight, shape, layer, split_dim, role, expert)

            if role in self.biases:
                # A bias has an element for each output, so it is split only if the outputs are.
                bias_split_dim = 0 if split_dim == 0 else None
                yield LogicalTensor(f"{module}.bias", shape[:1], layer, bias_split_dim, role)


class _ConfigReader:
    """Reads a config by Llama's keys, through a family's own spellings and defaults."""

    def __init__(self, config: Mapping[str, Any], family: Family) -> None:
        self._values = {**family.config_defaults, **config}
        self._spellings = family.config_keys

    def _spelled(self, key: str) -> str:
        return self._spellings.get(key, key)

    def has(self, key: str) -> bool:
        return self._spelled(key) in self._values

    def size(self, key: str, default: int | None = None, *, most: int | None = None) -> int:
        """A positive number up to `most`. Without a `default`, the config must give it."""
        key = self._spelled(key)
        value = self._values.get(key)
        if value is None:
            if default is None:
                raise PydistError(f"the config lacks {key}")
            return default
        size = as_int(value, f"the config's {key}", least=1)
        if most is not None and size > most:
            raise PydistError(f"the config's {key} is {size}, over the limit of {most}")
        return size

    def count(self, key: str) -> int:
        """A size that may also be zero, null or absent, all of which give 0."""
        if self._values.get(self._spelled(key)) in (None, 0):
            return 0
        return self.size(key)

    def flag(self, key: str) -> bool:
        """A switch, which is off if it is null or absent."""
        value = self._values.get(self._spelled(key))
        if value not in (None, True, False):
            raise PydistError(f"the config's {key} must be true or false, not {value!r}")
        return bool(value)

    def items(self, key: str) -> list[Any]:
        """The items of a list, or the keys of a mapping. There are none if it is absent."""
        value = self._values.get(key) or []
        if not isinstance(value, list | dict):
            raise PydistError(f"the config's {key} must be a list, not {value!r}")
        return list(value)


def head_kind(config: Mapping[str, Any]) -> str | None:
    """How the name of the config's model class ends, or None if no family describes its head."""
    classes = config.get("architectures") or ["ForCausalLM"]
    class_name = str(classes[0] if isinstance(classes, list) else classes)
    kinds = ("ForCausalLM", "LMHeadModel", "ForSequenceClassification", "ForTokenClassification")
    return next((kind for kind in kinds if class_name.endswith(kind)), None)


def read_decoder(config: Mapping[str, Any], family: Family) -> Decoder:
    """The decoder that a config describes, in the terms of `family`."""
    reader = _ConfigReader(config, family)
    roles = set(family.modules.values())
    head = head_kind(config)
    if head is None:
        raise PydistError(
            f"the architecture {config['architectures']} is neither a language model nor a critic; "
            "use ModelSpec.from_shapes or layout_of"
        )

    biases = _read_biases(reader, family)
    if head == "ForTokenClassification":
        biases.append("score")
    labels = 0
    if head.endswith("Classification"):
        labels = reader.size("num_labels", len(reader.items("id2label")) or 2)

    layers = reader.size("num_hidden_layers", most=MAX_LAYERS)
    hidden = reader.size("hidden_size")
    heads = reader.size("num_attention_heads", most=MAX_HEADS)
    # A config with an ungated MLP, such as GPT-2's, may leave that MLP's size out.
    is_ungated = "up" in roles and "gate" not in roles
    intermediate = reader.size("intermediate_size", 4 * hidden if is_ungated else None)
    mixture = _read_mixture(reader, roles, layers, intermediate)
    attention = _read_attention(reader, roles, hidden, heads)
    vocab = reader.size("vocab_size")
    positions = reader.size("max_position_embeddings") if "positions" in roles else 0
    absent = [
        role
        for role in family.modules.values()
        if role in family.optional and not reader.flag(family.optional[role])
    ]
    return Decoder(
        family=family,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        q_rank=attention.q_rank,
        kv_rank=attention.kv_rank,
        rope_dim=attention.rope_dim,
        value_dim=attention.value_dim,
        intermediate=intermediate,
        experts=mixture.experts,
        expert_intermediate=mixture.expert_intermediate,
        shared_intermediate=mixture.shared_intermediate,
        dense_layers=mixture.dense_layers,
        vocab=vocab,
        positions=positions,
        absent=tuple(absent),
        biases=tuple(biases),
        tied=reader.flag("tie_word_embeddings") and not labels,
        labels=labels,
    )


def _read_biases(reader: _ConfigReader, family: Family) -> list[Role]:
    """The roles that have a bias: always in this family, or because the config says so."""
    biases = []
    for role in dict.fromkeys(family.modules.values()):
        rule = family.biases.get(role, False)
        has_bias = reader.flag(rule) if isinstance(rule, str) else rule
        if has_bias:
            biases.append(role)
    return biases


class _AttentionSizes(NamedTuple):
    """The fields of `Decoder` that describe attention."""

    kv_heads: int
    head_dim: int
    q_rank: int = 0
    kv_rank: int = 0
    rope_dim: int = 0
    value_dim: int = 0


def _read_attention(
    reader: _ConfigReader, roles: set[Role], hidden: int, heads: int
) -> _AttentionSizes:
    if "q_down" in roles and "latent_q" not in roles:
        reader.size("q_lora_rank")  # This family has only compressed queries, so it must be given.
    if "kv_up" not in roles:
        return _AttentionSizes(
            kv_heads=reader.size("num_key_value_heads", heads),
            head_dim=reader.size("head_dim", hidden // heads),
        )
    rope_dim = reader.size("qk_rope_head_dim")
    return _AttentionSizes(
        kv_heads=heads,
        head_dim=reader.size("qk_nope_head_dim") + rope_dim,
        q_rank=reader.count("q_lora_rank"),
        kv_rank=reader.size("kv_lora_rank"),
        rope_dim=rope_dim,
        value_dim=reader.size("v_head_dim"),
    )


class _MixtureSizes(NamedTuple):
    """The fields of `Decoder` that describe a mixture of experts."""

    experts: int = 0
    expert_intermediate: int = 0
    shared_intermediate: int = 0
    dense_layers: tuple[int, ...] = ()


def _read_mixture(
    reader: _ConfigReader, roles: set[Role], layers: int, intermediate: int
) -> _MixtureSizes:
    if "router" not in roles:
        return _MixtureSizes()
    experts = reader.size("num_local_experts", 0, most=MAX_EXPERTS)
    if not experts:
        experts = reader.size("num_experts", most=MAX_EXPERTS)
    dense_layers = _read_dense_layers(reader, layers) if "down" in roles else ()
    expert_size = reader.size("moe_intermediate_size", intermediate)
    shared_size = _read_shared_size(reader, expert_size) if "shared_up" in roles else 0
    return _MixtureSizes(experts, expert_size, shared_size, dense_layers)


def _read_dense_layers(reader: _ConfigReader, layers: int) -> tuple[int, ...]:
    """The layers of a mixture that have a plain MLP, by Qwen's two keys or DeepSeek's one."""
    sparse_every = reader.size("decoder_sparse_step", 1)
    listed = reader.items("mlp_only_layers")
    first_sparse = reader.count("first_k_dense_replace")
    return tuple(
        layer
        for layer in range(layers)
        if layer in listed or (layer + 1) % sparse_every or layer < first_sparse
    )


def _read_shared_size(reader: _ConfigReader, expert_size: int) -> int:
    """The intermediate size of all the shared experts together."""
    if reader.has("n_shared_experts"):
        return reader.count("n_shared_experts") * expert_size
    if reader.has("shared_expert_intermediate_size"):
        return reader.count("shared_expert_intermediate_size")
    raise PydistError(
        "the family has shared experts, and the config has neither n_shared_experts nor "
        "shared_expert_intermediate_size; give its own key in the family's config_keys"
    )
