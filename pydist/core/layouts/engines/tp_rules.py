"""The tensor-parallel rules that vLLM and Megatron share, on weights stored as (out, in).

An *objection* to a degree of parallelism says why the engine would refuse it, in words that follow
"tp=3". Checks return one, or None, so that `require_degree` can also try other degrees.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias

from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.windows import Window, whole_window, with_ranges
from pydist.core.limits import MAX_HEADS
from pydist.core.models.catalog import LogicalTensor
from pydist.core.models.decoder import Decoder
from pydist.core.models.families.roles import QKV_ROLES

TpRule: TypeAlias = Literal["whole", "rows", "columns", "gated", "qkv", "vocab"]
"""How tensor parallelism cuts a fused weight.

"whole" is not cut. "rows" and "columns" are cut evenly along dim 0 and dim 1. In "gated", a rank
takes the same rows of the gate and of the up projection. Each engine has its own way for "qkv",
and pads "vocab" in its own way.
"""
_GATE_ROLES = ("gate", "gate_up", "expert_gate", "shared_gate")


def rule_of(members: Sequence[LogicalTensor]) -> TpRule:
    """How the tensor that fuses `members` is cut."""
    first = members[0]
    if first.split_dim is None:
        return "whole"
    if first.role in ("embedding", "head"):
        return "vocab"
    if first.role in QKV_ROLES:
        return "qkv"
    if any(member.role in _GATE_ROLES for member in members):
        return "gated"
    out_dim = 1 if first.transposed else 0
    return "rows" if first.split_dim == out_dim else "columns"


def split_window(parts: int, index: int, rule: TpRule, shape: tuple[int, ...]) -> Window:
    """The window of part `index` of `parts`, under the rules that mean the same in both engines."""
    if rule == "whole":
        return whole_window(shape)
    dim = 1 if rule == "columns" else 0
    sections = [shape[0] // 2] * 2 if rule == "gated" else [shape[dim]]
    return with_ranges(whole_window(shape), dim, equal_parts(sections, parts, index))


def require_degree(name: str, value: int, objection: Callable[[int], str | None]) -> None:
    """Refuse a degree of parallelism that has an objection, and list those that have none."""
    reason = objection(value)
    if not reason:
        return
    working = [degree for degree in range(1, MAX_HEADS + 1) if not objection(degree)]
    fix = f"use {name}={abbreviate(working, 12)}" if working else f"no {name} fits the other sizes"
    raise PydistError(f"{name}={value} {reason}; {fix}")


def indivisible(parts: int, sizes: Mapping[str, int]) -> str | None:
    """An objection if `parts` does not divide all `sizes`, which are keyed by what they count."""
    for counted, size in sizes.items():
        if size % parts:
            return f"cannot divide {size} {counted}"
    return None


def attention_objection(decoder: Decoder, tp: int) -> str | None:
    """The objection that both engines have to a `tp` that does not fit the heads or the MLP."""
    if decoder.kv_heads % tp and tp % decoder.kv_heads:
        return f"and the model's {decoder.kv_heads} KV heads must divide one another"
    sizes = {
        "attention heads": decoder.heads,
        "rows of the MLP": decoder.intermediate if decoder.has_dense_mlp else 0,
        "rows of the shared experts": decoder.shared_intermediate,
    }
    return indivisible(tp, sizes)


def equal_parts(sizes: Sequence[int], parts: int, index: int) -> list[tuple[int, int]]:
    """The range of part `index` of `parts`, in each of several sections that lie end to end."""
    ranges = []
    section_begin = 0
    for size in sizes:
        part_size = size // parts
        begin = section_begin + part_size * index
        ranges.append((begin, begin + part_size))
        section_begin += size
    return ranges


def router_dtypes(decoder: Decoder, dtype: str) -> dict[str, str]:
    """Patterns of dtypes for the routers of a model that keeps some tensors wide.

    Whatever the files hold, engines keep such a router's bias wide, and its weight as `dtype`.
    """
    dtypes = dict(decoder.wide_tensors)
    if dtypes:
        for module, role in decoder.family.modules.items():
            if role == "router":
                dtypes[module.replace("{layer}", "*") + ".weight"] = dtype
    return dtypes
