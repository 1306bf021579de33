"""A model as vLLM 0.35's loader leaves it, before any kernel repacks the weights."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from pydist.core.geometry.partition import even_sizes, round_up
from pydist.core.geometry.windows import Window, along, everything, padded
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
from pydist.core.layouts.groups import RankGroup
from pydist.core.layouts.kinds.grid import GRID_KEYS, GridLayout
from pydist.core.layouts.naming import experts_module
from pydist.core.layouts.records import stored_as
from pydist.core.models.catalog import Logical
from pydist.core.models.families.roles import END_ROLES, EXPERT_ROLES
from pydist.core.models.spec import catalog_of
from pydist.core.schema import Key
from pydist.core.values import Size

_VOCAB_MULTIPLE = 64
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
        ranks: Who holds it. By default 0 to n - 1.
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
        decoder, usual = self._decoder, self.dtype or self.model.dtype
        routers = router_dtypes(decoder, "float32" if decoder.family.vllm_float32_router else usual)
        tensors = catalog_of(self.model).tensors if decoder.labels else ()
        return routers | {tensor.name: "float32" for tensor in tensors if tensor.role == "score"}

    def _validate(self) -> None:
        decoder = self._decoder
        self._stage_sizes()
        vocab = {"rows of the padded vocabulary": round_up(decoder.vocab, _VOCAB_MULTIPLE)}
        require("tp", self.tp, lambda tp: attention_objection(decoder, tp) or undivided(tp, vocab))
        if decoder.experts:
            require("dp x tp", self.dp * self.tp, self._expert_objection)

    def _expert_objection(self, ranks: int) -> str | None:
        decoder = self._decoder
        if not self.expert_parallel:
            return undivided(ranks, {"rows of each expert": decoder.expert_intermediate})
        return (
            f"leaves a rank none of {decoder.experts} experts" if ranks > decoder.experts else None
        )

    def _local_name(self, tensor: Logical) -> str:
        if tensor.role in EXPERT_ROLES:
            leaf = "w2_weight" if tensor.role == "expert_down" else "w13_weight"
            return f"{experts_module(tensor)}.routed_experts.{leaf}"
        module, _, leaf = tensor.name.rpartition(".")
        parent = module.rpartition(".")[0]
        if tensor.role in ("q", "k", "v"):
            return f"{parent}.qkv_proj.{leaf}"
        if tensor.role in ("gate", "up") and "gate" in self._decoder.family.modules.values():
            return f"{parent}.gate_up_proj.{leaf}"
        if tensor.role in ("shared_gate", "shared_up"):
            return f"{parent}.gate_up_proj.{leaf}"
        if tensor.role in ("q_down", "kv_down") and self._decoder.q_rank:
            return f"{parent}.fused_qkv_a_proj.{leaf}"
        return tensor.name

    def _entries(self, tensors: Iterable[Logical]) -> Iterator[tuple[Fused, Rule]]:
        members: dict[str, list[Logical]] = {}
        for tensor in tensors:
            members.setdefault(self._local_name(tensor), []).append(tensor)
        for name, group in members.items():
            role = group[0].role
            fused = fuse(self.model, name, group, stack=role in EXPERT_ROLES, transpose=True)
            is_plain = role == "gate_up" and self._decoder.family.vllm_gathers_gate_up
            yield fused, "rows" if is_plain else rule_of(group)
            if role == "router" and self._decoder.family.vllm_router_alias:
                alias = f"{name.rsplit('.', 2)[0]}.experts.gate.{name.rpartition('.')[2]}"
                yield fused._replace(name=alias), "whole"

    def _dense_window(self, tp: int, rule: Rule, shape: tuple[int, ...]) -> Window:
        decoder = self._decoder
        if rule == "vocab":
            rows = equal_parts([round_up(shape[0], _VOCAB_MULTIPLE)], self.tp, tp)
        elif rule == "qkv":
            # With fewer KV heads than ranks, neighbouring ranks hold the same head.
            q, kv = decoder.heads * decoder.head_dim, decoder.kv_heads * decoder.head_dim
            kv_parts = min(self.tp, decoder.kv_heads)
            rows = equal_parts([q], self.tp, tp)
            rows += equal_parts([q, kv, kv], kv_parts, tp * kv_parts // self.tp)[1:]
        else:
            return split_window(self.tp, tp, rule, shape)
        return along(everything(shape), 0, rows)

    def _expert_window(self, index: int, rule: Rule, shape: tuple[int, ...]) -> Window:
        ranks, experts = self.dp * self.tp, (0, shape[0])
        if self.expert_parallel:
            counts = even_sizes(shape[0], ranks)
            experts, ranks, index = (sum(counts[:index]), sum(counts[: index + 1])), 1, 0
        multiples = [self.expert_multiple, self.expert_hidden_multiple]
        dims = zip(
            split_window(ranks, index, rule, shape[1:]),
            shape[1:],
            multiples[::-1] if rule == "columns" else multiples,
            strict=True,
        )
        return ((experts,), *(padded(*dim) for dim in dims))

    def _stage_tensors(self) -> list[list[Logical]]:
        stages = self._by_stage(self._stage_sizes())
        ends = [tensor for tensor in catalog_of(self.model).tensors if tensor.role in END_ROLES]
        if self._decoder.family.vllm_ends_everywhere:
            first, last = [t for t in ends if t.layer < 0], [t for t in ends if t.layer >= 0]
            return [
                [*first, *(t for t in held if t.role not in END_ROLES), *last] for held in stages
            ]
        if self.model.tied and self.pp > 1:
            stages[-1][:0] = [tensor for tensor in ends if tensor.role == "embedding"]
        return stages

    def _make_groups(self) -> Iterable[RankGroup]:
        width = self.pp * self.tp
        for stage, tensors in enumerate(self._stage_tensors()):
            dense = StageTensors(self.model, self._entries(t for t in tensors if t.expert is None))
            for tp in range(self.tp):
                members = range(stage * self.tp + tp, self._size, width)
                yield dense.group(members, partial(self._dense_window, tp))
            if sparse := [tensor for tensor in tensors if tensor.expert is not None]:
                experts = StageTensors(self.model, self._entries(sparse))
                for index in range(self.dp * self.tp):
                    member = index // self.tp * width + stage * self.tp + index % self.tp
                    yield experts.group([member], partial(self._expert_window, index))
