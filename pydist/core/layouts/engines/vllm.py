"""A model as vLLM 0.35's loader leaves it, before any kernel repacks the weights."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from pydist.core.geometry.partition import even_sizes, round_up
from pydist.core.geometry.windows import Window, pad_ranges, whole_window, with_ranges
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
from pydist.core.layouts.groups import RankGroup
from pydist.core.layouts.kinds.grid import GRID_KEYS, GridLayout
from pydist.core.layouts.naming import experts_module
from pydist.core.layouts.records import stored_as
from pydist.core.models.catalog import LogicalTensor
from pydist.core.models.families.roles import END_ROLES, EXPERT_ROLES
from pydist.core.models.spec import catalog_of
from pydist.core.schema import Key
from pydist.core.values import Size

_VOCAB_MULTIPLE = 64
"""vLLM pads the vocabulary to a multiple of this, whatever the degree of tensor parallelism."""
_KEYS = {
    "expert_parallel": Key("expert_parallel"),
    "expert_multiple": Key("expert_multiple", unless=1),
    "expert_hidden_multiple": Key("expert_hidden_multiple", unless=1),
}


@stored_as("vllm", GRID_KEYS | _KEYS)
class VllmLayout(GridLayout):
    """vLLM 0.35's parameters, element for element. Ranks run dp, pp, tp from slow to fast.

    This table needs no engine. Where one is at hand, `trace_layout` is right for any version.

    Args:
        model: A model of a `Family`.
        dp, tp, pp: The degrees of data, tensor and pipeline parallelism.
        expert_parallel: Spread whole experts over a stage's dp x tp ranks. Otherwise each
            expert is cut over them, along its intermediate size.
        expert_multiple, expert_hidden_multiple: Some kernels pad each expert with zeros. These
            round up its intermediate size on a rank, and its hidden size.
        stages: The layers on each stage. By default as vLLM divides them.
        ranks: The ranks that hold the layout. By default 0 to n - 1.
        dtype, dtypes: A default floating dtype, and patterns of names with others.

    Raises:
        pydantic.ValidationError: vLLM would refuse the sizes. The message says which work.

    Example:
        >>> sizes = dict(hidden_size=8, intermediate_size=16, vocab_size=10)
        >>> counts = dict(num_hidden_layers=1, num_attention_heads=2)
        >>> model = pydist.ModelSpec.from_hf_config({"model_type": "llama"} | sizes | counts)
        >>> engine = pydist.VllmLayout(model=model, tp=2)
        >>> engine.shapes(0)["model.layers.0.self_attn.qkv_proj.weight"]
        (12, 8)
    """

    expert_parallel: bool = False
    expert_multiple: Size = 1
    expert_hidden_multiple: Size = 1

    def _default_stages(self, layers: int) -> Sequence[int]:
        # Spare layers go to the second-last stage and then backwards.
        *others, last = even_sizes(layers, self.pp)
        return [*reversed(others), last]

    def _own_dtypes(self) -> Mapping[str, str]:
        decoder = self._decoder
        default = self.dtype or self.model.dtype
        router_dtype = "float32" if decoder.family.vllm_float32_router else default
        dtypes = router_dtypes(decoder, router_dtype)
        if decoder.labels:  # vLLM keeps a classifier's head in float32.
            tensors = catalog_of(self.model).tensors
            dtypes |= {tensor.name: "float32" for tensor in tensors if tensor.role == "score"}
        return dtypes

    def _validate(self) -> None:
        decoder = self._decoder
        self._stage_sizes()
        require_degree("tp", self.tp, self._tp_objection)
        if decoder.experts:
            require_degree("dp x tp", self.dp * self.tp, self._expert_objection)

    def _tp_objection(self, tp: int) -> str | None:
        decoder = self._decoder
        vocab = {"rows of the padded vocabulary": round_up(decoder.vocab, _VOCAB_MULTIPLE)}
        return attention_objection(decoder, tp) or indivisible(tp, vocab)

    def _expert_objection(self, ranks: int) -> str | None:
        decoder = self._decoder
        if not self.expert_parallel:
            return indivisible(ranks, {"rows of each expert": decoder.expert_intermediate})
        if ranks > decoder.experts:
            return f"leaves a rank none of {decoder.experts} experts"
        return None

    def _local_name(self, tensor: LogicalTensor) -> str:
        """The name of the parameter into which vLLM loads a logical tensor."""
        if tensor.role in EXPERT_ROLES:
            leaf = "w2_weight" if tensor.role == "expert_down" else "w13_weight"
            return f"{experts_module(tensor)}.routed_experts.{leaf}"
        module, _, leaf = tensor.name.rpartition(".")
        parent, _, _ = module.rpartition(".")
        if tensor.role in ("q", "k", "v"):
            return f"{parent}.qkv_proj.{leaf}"
        if tensor.role in ("gate", "up") and "gate" in self._decoder.family.modules.values():
            return f"{parent}.gate_up_proj.{leaf}"
        if tensor.role in ("shared_gate", "shared_up"):
            return f"{parent}.gate_up_proj.{leaf}"
        if tensor.role in ("q_down", "kv_down") and self._decoder.q_rank:
            return f"{parent}.fused_qkv_a_proj.{leaf}"
        return tensor.name

    def _entries(self, tensors: Iterable[LogicalTensor]) -> Iterator[tuple[Fused, TpRule]]:
        """The parameters that vLLM makes of some logical tensors, each with its rule."""
        family = self._decoder.family
        members_by_name: dict[str, list[LogicalTensor]] = {}
        for tensor in tensors:
            members_by_name.setdefault(self._local_name(tensor), []).append(tensor)
        for name, members in members_by_name.items():
            role = members[0].role
            fused = fuse(self.model, name, members, stack=role in EXPERT_ROLES, transpose=True)
            if role == "gate_up" and family.vllm_gathers_gate_up:
                yield fused, "rows"
            else:
                yield fused, rule_of(members)
            if role == "router" and family.vllm_router_alias:
                # The experts' module holds the router too, which gives it a second name.
                parent = name.rsplit(".", 2)[0]
                _, _, leaf = name.rpartition(".")
                yield fused._replace(name=f"{parent}.experts.gate.{leaf}"), "whole"

    def _dense_window(self, tp_rank: int, rule: TpRule, shape: tuple[int, ...]) -> Window:
        """What a tensor-parallel rank keeps of a parameter that is no expert's."""
        if rule == "vocab":
            rows = equal_parts([round_up(shape[0], _VOCAB_MULTIPLE)], self.tp, tp_rank)
            return with_ranges(whole_window(shape), 0, rows)
        if rule == "qkv":
            return with_ranges(whole_window(shape), 0, self._qkv_rows(tp_rank))
        return split_window(self.tp, tp_rank, rule, shape)

    def _qkv_rows(self, tp_rank: int) -> list[tuple[int, int]]:
        """A rank's rows of the queries, of the keys and of the values."""
        decoder = self._decoder
        q_rows = decoder.heads * decoder.head_dim
        kv_rows = decoder.kv_heads * decoder.head_dim
        # With fewer KV heads than ranks, neighbouring ranks hold the same head.
        kv_parts = min(self.tp, decoder.kv_heads)
        kv_part = tp_rank * kv_parts // self.tp
        (queries,) = equal_parts([q_rows], self.tp, tp_rank)
        _, keys, values = equal_parts([q_rows, kv_rows, kv_rows], kv_parts, kv_part)
        return [queries, keys, values]

    def _expert_window(self, expert_rank: int, rule: TpRule, shape: tuple[int, ...]) -> Window:
        """What one of a stage's dp x tp ranks keeps of a stack of experts."""
        expert_count = shape[0]
        expert_shape = shape[1:]
        rank_count = self.dp * self.tp
        if self.expert_parallel:
            counts = even_sizes(expert_count, rank_count)
            first_expert = sum(counts[:expert_rank])
            experts = first_expert, first_expert + counts[expert_rank]
            window = split_window(1, 0, rule, expert_shape)
        else:
            experts = 0, expert_count
            window = split_window(rank_count, expert_rank, rule, expert_shape)

        multiples = [self.expert_multiple, self.expert_hidden_multiple]
        if rule == "columns":  # The down projection is (hidden, intermediate).
            multiples.reverse()
        dims = zip(window, expert_shape, multiples, strict=True)
        return (
            (experts,),
            *(pad_ranges(ranges, size, multiple) for ranges, size, multiple in dims),
        )

    def _stage_tensors(self) -> list[list[LogicalTensor]]:
        """The logical tensors of each pipeline stage. Some outside the layers are on several."""
        stages = self._by_stage(self._stage_sizes())
        ends = [tensor for tensor in catalog_of(self.model).tensors if tensor.role in END_ROLES]
        if self._decoder.family.vllm_ends_everywhere:
            before = [tensor for tensor in ends if tensor.layer < 0]
            after = [tensor for tensor in ends if tensor.layer >= 0]
            for tensors in stages:
                layers = [tensor for tensor in tensors if tensor.role not in END_ROLES]
                tensors[:] = [*before, *layers, *after]
        elif self.model.tied and self.pp > 1:
            # The last stage has an embedding of its own, to which the head is tied.
            embeddings = [tensor for tensor in ends if tensor.role == "embedding"]
            stages[-1] = [*embeddings, *stages[-1]]
        return stages

    def _position(self, dp_rank: int, stage: int, tp_rank: int) -> int:
        return (dp_rank * self.pp + stage) * self.tp + tp_rank

    def _make_groups(self) -> Iterable[RankGroup]:
        for stage, tensors in enumerate(self._stage_tensors()):
            dense_tensors = [tensor for tensor in tensors if tensor.expert is None]
            dense = StageTensors(self.model, self._entries(dense_tensors))
            for tp_rank in range(self.tp):
                replicas = range(self._position(0, stage, tp_rank), self._size, self.pp * self.tp)
                yield dense.group(replicas, partial(self._dense_window, tp_rank))

            # Experts are spread over the dp ranks too, so no two ranks hold them alike.
            expert_tensors = [tensor for tensor in tensors if tensor.expert is not None]
            if not expert_tensors:
                continue
            experts = StageTensors(self.model, self._entries(expert_tensors))
            for expert_rank in range(self.dp * self.tp):
                dp_rank, tp_rank = divmod(expert_rank, self.tp)
                member = self._position(dp_rank, stage, tp_rank)
                yield experts.group([member], partial(self._expert_window, expert_rank))
