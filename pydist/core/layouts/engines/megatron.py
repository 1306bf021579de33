"""A model as megatron-core's GPTModel holds it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Literal

from pydist.core.errors import PydistError
from pydist.core.geometry.partition import round_up
from pydist.core.geometry.windows import Window, along, everything, take
from pydist.core.layouts.engines.tp_rules import (
    Rule,
    attention_objection,
    equal_parts,
    require,
    router_dtypes,
    rule_of,
    split_window,
    undivided,
)
from pydist.core.layouts.fusion import Fused, StageTensors, fuse
from pydist.core.layouts.groups import ZERO_CENTERED, RankGroup
from pydist.core.layouts.kinds.grid import GRID_KEYS, GridLayout
from pydist.core.layouts.records import stored_as
from pydist.core.models.catalog import Logical
from pydist.core.models.families.roles import END_ROLES, MLP_IN_ROLES, QKV_ROLES
from pydist.core.schema import Key
from pydist.core.values import Degree, Size

_MODULES: dict[str | None, str] = {
    "embedding": "embedding.word_embeddings",
    "positions": "embedding.position_embeddings",
    "attention_norm": "input_layernorm",
    **dict.fromkeys(QKV_ROLES, "self_attention.linear_qkv"),
    "q_norm": "self_attention.q_layernorm",
    "k_norm": "self_attention.k_layernorm",
    "latent_q": "self_attention.linear_q_proj",
    "q_down": "self_attention.linear_q_down_proj",
    "q_down_norm": "self_attention.q_layernorm",
    "q_up": "self_attention.linear_q_up_proj",
    "kv_down": "self_attention.linear_kv_down_proj",
    "kv_down_norm": "self_attention.kv_layernorm",
    "kv_up": "self_attention.linear_kv_up_proj",
    "attention_out": "self_attention.linear_proj",
    "attention_post_norm": "self_attention.linear_proj.post_layernorm",
    "mlp_norm": "pre_mlp_layernorm",
    **dict.fromkeys(MLP_IN_ROLES, "mlp.linear_fc1"),
    "down": "mlp.linear_fc2",
    "mlp_post_norm": "mlp.linear_fc2.post_layernorm",
    "router": "mlp.router",
    "router_bias": "mlp.router",
    "shared_gate": "mlp.shared_experts.linear_fc1",
    "shared_up": "mlp.shared_experts.linear_fc1",
    "shared_down": "mlp.shared_experts.linear_fc2",
    "shared_router": "mlp.shared_experts",
    "expert_gate": "linear_fc1",
    "expert_up": "linear_fc1",
    "expert_down": "linear_fc2",
    "final_norm": "decoder.final_layernorm",
    "head": "output_layer",
    "score": "output_layer",
}
_FUSED_NORMS: dict[str | None, str] = {
    "attention_norm": "q",
    "mlp_norm": "up",
    "q_down_norm": "q_up",
    "kv_down_norm": "kv_up",
}
"""Transformer Engine puts each of these norms inside the linear layer that follows it."""
_KEYS = {
    "cp": Key("cp"),
    "vpp": Key("vpp"),
    "ep": Key("ep"),
    "etp": Key("etp"),
    "padded_vocab": Key("padded_vocab"),
    "layer_spec": Key("layer_spec"),
    "grouped_experts": Key("grouped_experts"),
    "glu_interleave": Key("glu_interleave"),
}


@stored_as("megatron", GRID_KEYS | _KEYS)
class MegatronLayout(GridLayout):
    """Megatron's parameters, element for element. Ranks run pp, dp, cp, tp from slow to fast.

    Args:
        model: A model of a `Family`.
        dp, tp, pp, cp: The degrees of data, tensor, pipeline and context parallelism.
        vpp: Model chunks on each stage. With several, names start with their chunk's number.
        ep, etp: Experts use a second grid over each stage's ranks: replicas, `ep`, `etp`.
        padded_vocab: Megatron's `padded_vocab_size`.
        layer_spec: Whether layers are Transformer Engine's or megatron-core's own.
        grouped_experts: Whether experts are one grouped layer. By default, with "te".
        glu_interleave: The rows of gate and of up that alternate in an expert's first layer.
        stages: The layers on each stage, or on each virtual stage.
        ranks: Who holds it. By default 0 to n - 1.
        dtype, dtypes: A default floating dtype, and patterns of names with others.

    Raises:
        pydantic.ValidationError: Megatron would refuse the sizes. The message says which work.

    Example:
        >>> sizes = dict(hidden_size=8, intermediate_size=16, vocab_size=10)
        >>> counts = dict(num_hidden_layers=1, num_attention_heads=2)
        >>> model = pydist.ModelSpec.from_hf_config({"model_type": "llama"} | sizes | counts)
        >>> pydist.MegatronLayout(model=model, tp=2).shapes(0)["output_layer.weight"]
        (128, 8)
    """

    cp: Degree = 1
    vpp: Degree = 1
    ep: Degree = 1
    etp: Degree | None = None
    """None: the same as `tp`."""
    padded_vocab: Size | None = None
    """None: the next multiple of 128 x tp."""
    layer_spec: Literal["te", "local"] = "te"
    grouped_experts: bool | None = None
    """Megatron's `moe_grouped_gemm`. None: true for "te", and false for "local"."""
    glu_interleave: Size | None = None
    """Megatron's `moe_mlp_glu_interleave_size`."""

    @property
    def _size(self) -> int:
        return super()._size * self.cp

    @property
    def _etp(self) -> int:
        return self.etp or self.tp

    def _default_stages(self, layers: int) -> Sequence[int]:
        require("pp", self.pp, lambda pp: undivided(pp, {"layers without stages=": layers}))
        return [layers // self.pp] * self.pp

    def _chunk_sizes(self) -> Sequence[int]:
        """The layers of each virtual stage: every stage's first chunk, then its second."""
        stages, layers = self.stages or (), self._decoder.layers
        if len(stages) == self.pp * self.vpp and sum(stages) == layers:
            return stages
        counts = {f"layers of stage {i}": size for i, size in enumerate(self._stage_sizes())}
        require("vpp", self.vpp, lambda vpp: undivided(vpp, counts))
        return [size // self.vpp for size in counts.values()] * self.vpp

    def _own_dtypes(self) -> Mapping[str, str]:
        return router_dtypes(self._decoder, self.dtype or self.model.dtype)

    def _settings(self) -> Mapping[str, tuple[object, str]]:
        decoder = self._decoder
        settings: dict[str, tuple[object, str]] = {
            ZERO_CENTERED: (
                decoder.family.zero_centered_norms,
                "every norm would be off by one, and pydist does not add or subtract it",
            )
        }
        if decoder.experts:
            settings["moe_mlp_glu_interleave_size"] = self.glu_interleave, "pass glu_interleave="
            settings["moe_single_grouped_weight"] = False, "pydist needs a parameter per expert"
        return settings

    def _validate(self) -> None:
        decoder = self._decoder
        if unknown := [n for n, role in decoder.family.modules.items() if role not in _MODULES]:
            raise PydistError(f"Megatron's layers have no place for {unknown[0]}")
        if self.vpp > 1 and self.pp == 1:
            raise PydistError(f"vpp={self.vpp} needs a pipeline; use pp=2 or more, or vpp=1")
        self._chunk_sizes()
        if self.padded_vocab and self.padded_vocab < decoder.vocab:
            raise PydistError(
                f"padded_vocab={self.padded_vocab} is less than the vocabulary of {decoder.vocab}"
            )
        rows = {
            "rows of the fused QKV": (decoder.heads + 2 * decoder.kv_heads) * decoder.head_dim,
            "rows of padded_vocab": self.padded_vocab or 0,
        }
        if self.layer_spec == "local" and decoder.kv_rank:
            rows["rows of the compressed queries"] = decoder.q_rank
            rows["rows of the compressed keys"] = decoder.kv_rank + decoder.rope_dim
        require("tp", self.tp, lambda tp: attention_objection(decoder, tp) or undivided(tp, rows))
        if not decoder.experts:
            if self.ep > 1:
                raise PydistError(f"ep={self.ep} needs experts, and the model has none; use ep=1")
            return
        width = self.dp * self.cp * self.tp
        sizes = {"rows of each expert": decoder.expert_intermediate, "ranks of a stage": width}
        require("etp", self._etp, lambda etp: undivided(etp, sizes))
        if (rows_held := decoder.expert_intermediate // self._etp) % (self.glu_interleave or 1):
            raise PydistError(
                f"glu_interleave={self.glu_interleave} cannot divide the {rows_held} rows that a "
                "rank has of each expert"
            )
        counts = {"experts": decoder.experts, "etp groups of a stage": width // self._etp}
        require("ep", self.ep, lambda ep: undivided(ep, counts))

    def _local_name(self, tensor: Logical, first_layer: int) -> str:
        decoder, role, te = self._decoder, tensor.role, self.layer_spec == "te"
        module, leaf = _MODULES[role], tensor.name.rpartition(".")[2]
        if role in END_ROLES:
            return f"{module}.{leaf}"
        # A norm that feeds several linear layers stays a module of its own.
        sparse = decoder.experts and tensor.layer not in decoder.dense_layers
        apart = {"attention_norm": decoder.kv_rank, "mlp_norm": sparse}
        if tensor.expert is not None:
            expert = tensor.expert % (decoder.experts // self.ep)
            name = f"{module}.{leaf}{expert}"
            if not (te if self.grouped_experts is None else self.grouped_experts):
                name = f"local_experts.{expert}.{module}.{leaf}"
            name = f"mlp.experts.{name}"
        elif role == "router_bias":
            name = f"{module}.expert_bias"
        elif role == "shared_router":
            name = f"{module}.gate_weight"
        elif te and role in _FUSED_NORMS and not apart.get(role or ""):
            name = f"{_MODULES[_FUSED_NORMS[role]]}.layer_norm_{leaf}"
        else:
            name = f"{module}.{leaf}"
        return f"decoder.layers.{tensor.layer - first_layer}.{name}"

    def _entries(self, held: Iterable[tuple[str, Logical]]) -> Iterator[tuple[Fused, Rule]]:
        members: dict[str, list[Logical]] = {}
        for name, tensor in held:
            # A tied head on the embedding's own stage has no parameter.
            if self.pp > 1 or tensor.name not in self.model.tied:
                members.setdefault(name, []).append(tensor)
        for name, group in members.items():
            # Only megatron-core's own layers cut the projections into the latent spaces.
            is_cut = self.layer_spec == "local" and group[0].role in ("q_down", "kv_down")
            yield (
                fuse(self.model, name, group, transpose=True),
                "rows" if is_cut else rule_of(group),
            )

    def _dense_window(self, tp: int, rule: Rule, shape: tuple[int, ...]) -> Window:
        decoder = self._decoder
        if rule == "vocab":
            padded = self.padded_vocab or round_up(shape[0], 128 * self.tp)
            return along(everything(shape), 0, equal_parts([padded], self.tp, tp))
        if rule == "qkv":
            # Each KV group's queries, key and value in turn, cut evenly even inside a head.
            groups, kv = decoder.kv_heads, decoder.kv_heads * decoder.head_dim
            sections = [shape[0] - 2 * kv, kv, kv]
            rows = tuple(r for g in range(groups) for r in equal_parts(sections, groups, g))
            return along(everything(shape), 0, take(rows, *equal_parts(shape[:1], self.tp, tp)[0]))
        return split_window(self.tp, tp, rule, shape)

    def _expert_window(self, etp: int, rule: Rule, shape: tuple[int, ...]) -> Window:
        window, size = split_window(self._etp, etp, rule, shape), self.glu_interleave
        if rule != "gated" or size is None:
            return window
        (gate, end), (up, _) = window[0]
        blocks = [(at + k, at + k + size) for k in range(0, end - gate, size) for at in (gate, up)]
        return along(window, 0, blocks)

    def _make_groups(self) -> Iterable[RankGroup]:
        sizes, width = self._chunk_sizes(), self._size // self.pp
        chunks, per_rank = self._by_stage(sizes), self._decoder.experts // self.ep
        for stage in range(self.pp):
            # Keyed by expert-parallel rank, with None for what is no expert's.
            held: dict[int | None, list[tuple[str, Logical]]] = {None: []}
            for chunk in range(self.vpp):
                virtual = chunk * self.pp + stage
                prefix, first_layer = f"{chunk}." if self.vpp > 1 else "", sum(sizes[:virtual])
                for tensor in chunks[virtual]:
                    owner = None if tensor.expert is None else tensor.expert // per_rank
                    name = prefix + self._local_name(tensor, first_layer)
                    held.setdefault(owner, []).append((name, tensor))
            tables = {owner: StageTensors(self.model, self._entries(held[owner])) for owner in held}
            ranks = range(stage * width, (stage + 1) * width)
            for tp in range(self.tp):
                yield tables[None].group(ranks[tp :: self.tp], partial(self._dense_window, tp))
            for ep, etp in product(range(len(tables) - 1), range(self._etp)):
                members = ranks[ep * self._etp + etp :: self.ep * self._etp]
                yield tables[ep].group(members, partial(self._expert_window, etp))
