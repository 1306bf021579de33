"""A model as megatron-core's GPTModel holds it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Literal

from pydist.core.errors import PydistError
from pydist.core.geometry.partition import round_up
from pydist.core.geometry.windows import Ranges, Window, slice_ranges, whole_window, with_ranges
from pydist.core.layouts.engines.tp_rules import (
    TpRule,
    attention_objection,
    equal_parts,
    indivisible,
    require_degree,
    router_dtypes,
    rule_of,
    split_window,
)
from pydist.core.layouts.fusion import Fused, StageTensors, fuse
from pydist.core.layouts.groups import ZERO_CENTERED, EngineSettings, RankGroup
from pydist.core.layouts.kinds.grid import GRID_KEYS, GridLayout
from pydist.core.layouts.records import stored_as
from pydist.core.models.catalog import LogicalTensor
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
"""Megatron's module for each role: within a layer, an expert, or else the whole model."""
_FUSED_NORMS: dict[str | None, str] = {
    "attention_norm": "q",
    "mlp_norm": "up",
    "q_down_norm": "q_up",
    "kv_down_norm": "kv_up",
}
"""Transformer Engine puts each of these norms inside the linear layer that follows it."""
_VOCAB_MULTIPLE = 128
"""By default, Megatron pads each rank's part of the vocabulary to a multiple of this."""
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
        ranks: The ranks that hold the layout. By default 0 to n - 1.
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
    """The experts' degree of tensor parallelism. None: the same as `tp`."""
    padded_vocab: Size | None = None
    """The rows of the embedding and the head. None: the next multiple of 128 x tp."""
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

    @property
    def _ranks_per_stage(self) -> int:
        return self.dp * self.cp * self.tp

    @property
    def _has_grouped_experts(self) -> bool:
        return self.layer_spec == "te" if self.grouped_experts is None else self.grouped_experts

    def _default_stages(self, layers: int) -> Sequence[int]:
        require_degree(
            "pp", self.pp, lambda pp: indivisible(pp, {"layers without stages=": layers})
        )
        return [layers // self.pp] * self.pp

    def _chunk_sizes(self) -> Sequence[int]:
        """The layers of each virtual stage: every stage's first chunk, then its second."""
        layers = self._decoder.layers
        stages = self.stages or ()
        if len(stages) == self.pp * self.vpp and sum(stages) == layers:
            return stages
        stage_sizes = self._stage_sizes()
        counts = {f"layers of stage {stage}": size for stage, size in enumerate(stage_sizes)}
        require_degree("vpp", self.vpp, lambda vpp: indivisible(vpp, counts))
        return [size // self.vpp for size in stage_sizes] * self.vpp

    def _own_dtypes(self) -> Mapping[str, str]:
        return router_dtypes(self._decoder, self.dtype or self.model.dtype)

    def _settings(self) -> EngineSettings:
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
        unknown = [name for name, role in decoder.family.modules.items() if role not in _MODULES]
        if unknown:
            raise PydistError(f"Megatron's layers have no place for {unknown[0]}")
        if self.vpp > 1 and self.pp == 1:
            raise PydistError(f"vpp={self.vpp} needs a pipeline; use pp=2 or more, or vpp=1")
        self._chunk_sizes()
        if self.padded_vocab and self.padded_vocab < decoder.vocab:
            raise PydistError(
                f"padded_vocab={self.padded_vocab} is less than the vocabulary of {decoder.vocab}"
            )
        require_degree("tp", self.tp, self._tp_objection)
        if decoder.experts:
            self._validate_experts()
        elif self.ep > 1:
            raise PydistError(f"ep={self.ep} needs experts, and the model has none; use ep=1")

    def _tp_objection(self, tp: int) -> str | None:
        decoder = self._decoder
        rows = {
            "rows of the fused QKV": (decoder.heads + 2 * decoder.kv_heads) * decoder.head_dim,
            "rows of padded_vocab": self.padded_vocab or 0,
        }
        if self.layer_spec == "local" and decoder.kv_rank:
            rows["rows of the compressed queries"] = decoder.q_rank
            rows["rows of the compressed keys"] = decoder.kv_rank + decoder.rope_dim
        return attention_objection(decoder, tp) or indivisible(tp, rows)

    def _validate_experts(self) -> None:
        decoder = self._decoder
        sizes = {
            "rows of each expert": decoder.expert_intermediate,
            "ranks of a stage": self._ranks_per_stage,
        }
        require_degree("etp", self._etp, lambda etp: indivisible(etp, sizes))
        rows_held = decoder.expert_intermediate // self._etp
        if self.glu_interleave and rows_held % self.glu_interleave:
            raise PydistError(
                f"glu_interleave={self.glu_interleave} cannot divide the {rows_held} rows that a "
                "rank has of each expert"
            )
        counts = {
            "experts": decoder.experts,
            "etp groups of a stage": self._ranks_per_stage // self._etp,
        }
        require_degree("ep", self.ep, lambda ep: indivisible(ep, counts))

    def _local_name(self, tensor: LogicalTensor, first_layer: int) -> str:
        """The name of the parameter that holds a logical tensor, within its model chunk.

        Each chunk counts its layers from 0, and each rank its experts.
        """
        role = tensor.role
        module = _MODULES[role]
        _, _, leaf = tensor.name.rpartition(".")
        if role in END_ROLES:
            return f"{module}.{leaf}"
        if tensor.expert is not None:
            expert = tensor.expert % (self._decoder.experts // self.ep)
            if self._has_grouped_experts:
                name = f"mlp.experts.{module}.{leaf}{expert}"
            else:
                name = f"mlp.experts.local_experts.{expert}.{module}.{leaf}"
        elif role == "router_bias":
            name = f"{module}.expert_bias"
        elif role == "shared_router":
            name = f"{module}.gate_weight"
        elif self._is_fused_norm(tensor):
            name = f"{_MODULES[_FUSED_NORMS[role]]}.layer_norm_{leaf}"
        else:
            name = f"{module}.{leaf}"
        return f"decoder.layers.{tensor.layer - first_layer}.{name}"

    def _is_fused_norm(self, tensor: LogicalTensor) -> bool:
        """Whether a tensor is a norm that lies inside the linear layer which follows it."""
        if self.layer_spec != "te" or tensor.role not in _FUSED_NORMS:
            return False
        # A norm that feeds several linear layers stays a module of its own.
        decoder = self._decoder
        if tensor.role == "attention_norm":
            return not decoder.kv_rank
        if tensor.role == "mlp_norm":
            return not decoder.experts or tensor.layer in decoder.dense_layers
        return True

    def _entries(
        self, named: Iterable[tuple[str, LogicalTensor]]
    ) -> Iterator[tuple[Fused, TpRule]]:
        """The parameters, each with its rule, for logical tensors that come with local names."""
        members_by_name: dict[str, list[LogicalTensor]] = {}
        for name, tensor in named:
            # A tied head on the embedding's own stage has no parameter.
            if self.pp > 1 or tensor.name not in self.model.tied:
                members_by_name.setdefault(name, []).append(tensor)
        for name, members in members_by_name.items():
            fused = fuse(self.model, name, members, transpose=True)
            # Only megatron-core's own layers cut the projections into the latent spaces.
            if self.layer_spec == "local" and members[0].role in ("q_down", "kv_down"):
                yield fused, "rows"
            else:
                yield fused, rule_of(members)

    def _dense_window(self, tp_rank: int, rule: TpRule, shape: tuple[int, ...]) -> Window:
        """What a tensor-parallel rank keeps of a parameter that is no expert's."""
        if rule == "vocab":
            padded_vocab = self.padded_vocab or round_up(shape[0], _VOCAB_MULTIPLE * self.tp)
            return with_ranges(
                whole_window(shape), 0, equal_parts([padded_vocab], self.tp, tp_rank)
            )
        if rule == "qkv":
            return with_ranges(whole_window(shape), 0, self._qkv_rows(tp_rank, shape[0]))
        return split_window(self.tp, tp_rank, rule, shape)

    def _qkv_rows(self, tp_rank: int, row_count: int) -> Ranges:
        """A rank's rows of the concatenated queries, keys and values.

        Megatron has each KV group's queries, key and value in turn. It cuts that order evenly,
        even inside a head.
        """
        kv_groups = self._decoder.kv_heads
        kv_rows = kv_groups * self._decoder.head_dim
        sections = [row_count - 2 * kv_rows, kv_rows, kv_rows]
        interleaved = []
        for kv_group in range(kv_groups):
            interleaved += equal_parts(sections, kv_groups, kv_group)
        begin, end = equal_parts([row_count], self.tp, tp_rank)[0]
        return slice_ranges(tuple(interleaved), begin, end)

    def _expert_window(self, etp_rank: int, rule: TpRule, shape: tuple[int, ...]) -> Window:
        """What an expert-tensor-parallel rank keeps of one expert's parameter."""
        window = split_window(self._etp, etp_rank, rule, shape)
        block_rows = self.glu_interleave
        if rule != "gated" or block_rows is None:
            return window
        # Blocks of the gate's rows alternate with blocks of the up projection's.
        (gate_begin, gate_end), (up_begin, _) = window[0]
        blocks = []
        for row in range(0, gate_end - gate_begin, block_rows):
            blocks.append((gate_begin + row, gate_begin + row + block_rows))
            blocks.append((up_begin + row, up_begin + row + block_rows))
        return with_ranges(window, 0, blocks)

    def _stage_tensors(
        self, stage: int, chunk_sizes: Sequence[int], chunks: Sequence[Sequence[LogicalTensor]]
    ) -> dict[int | None, StageTensors[TpRule]]:
        """A stage's uncut parameters, by expert-parallel rank, and under None if no expert's."""
        experts_per_rank = self._decoder.experts // self.ep
        named: dict[int | None, list[tuple[str, LogicalTensor]]] = {None: []}
        for chunk in range(self.vpp):
            virtual_stage = chunk * self.pp + stage
            prefix = f"{chunk}." if self.vpp > 1 else ""
            first_layer = sum(chunk_sizes[:virtual_stage])
            for tensor in chunks[virtual_stage]:
                ep_rank = None if tensor.expert is None else tensor.expert // experts_per_rank
                name = prefix + self._local_name(tensor, first_layer)
                named.setdefault(ep_rank, []).append((name, tensor))
        return {key: StageTensors(self.model, self._entries(named[key])) for key in named}

    def _make_groups(self) -> Iterable[RankGroup]:
        chunk_sizes = self._chunk_sizes()
        chunks = self._by_stage(chunk_sizes)
        for stage in range(self.pp):
            positions = range(stage * self._ranks_per_stage, (stage + 1) * self._ranks_per_stage)
            by_ep_rank = self._stage_tensors(stage, chunk_sizes, chunks)
            dense = by_ep_rank.pop(None)
            for tp_rank in range(self.tp):
                members = positions[tp_rank :: self.tp]
                yield dense.group(members, partial(self._dense_window, tp_rank))
            # A stage may have only dense layers, and then has no experts for any rank.
            for ep_rank, etp_rank in product(range(len(by_ep_rank)), range(self._etp)):
                members = positions[ep_rank * self._etp + etp_rank :: self.ep * self._etp]
                yield by_ep_rank[ep_rank].group(members, partial(self._expert_window, etp_rank))
