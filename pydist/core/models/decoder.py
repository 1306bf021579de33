"""A family with its sizes: lists the tensors."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Self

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
from pydist.core.values import Count, Frozen, Size, as_shape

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
