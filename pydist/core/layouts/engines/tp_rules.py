"""The tensor-parallel rules that vLLM and Megatron share, on weights stored as (out, in)."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Literal, TypeAlias

from pydist.core.errors import PydistError, some
from pydist.core.geometry.windows import Window, along, everything
from pydist.core.limits import MAX_HEADS
from pydist.core.models.catalog import Logical
from pydist.core.models.decoder import Decoder
from pydist.core.models.families.roles import QKV_ROLES

Rule: TypeAlias = Literal["whole", "rows", "columns", "gated", "qkv", "vocab"]


def rule_of(members: Sequence[Logical]) -> Rule:
    """How the tensor that fuses `members` is cut."""
    first = members[0]
    if first.split_dim is None:
        return "whole"
    if first.role in ("embedding", "head"):
        return "vocab"
    if first.role in QKV_ROLES:
        return "qkv"
    if any(member.role in ("gate", "gate_up", "expert_gate", "shared_gate") for member in members):
        return "gated"
    return "rows" if first.split_dim == first.transposed else "columns"


def split_window(parts: int, index: int, rule: Rule, shape: tuple[int, ...]) -> Window:
    """The window under the rules that mean the same in both engines."""
    if rule == "whole":
        return everything(shape)
    dim = int(rule == "columns")
    sections = [shape[0] // 2] * 2 if rule == "gated" else [shape[dim]]
    return along(everything(shape), dim, equal_parts(sections, parts, index))


def require(name: str, value: int, objection: Callable[[int], str | None]) -> None:
    """Refuse a degree of parallelism that has an objection, and list those that have none."""
    if reason := objection(value):
        working = [str(size) for size in range(1, MAX_HEADS + 1) if not objection(size)]
        fix = f"use {name}={some(working, 12)}" if working else f"no {name} fits the other sizes"
        raise PydistError(f"{name}={value} {reason}; {fix}")


def undivided(parts: int, sizes: Mapping[str, int]) -> str | None:
    """An objection if `parts` does not divide all `sizes`, which are keyed by what they count."""
    return next((f"cannot divide {n} {what}" for what, n in sizes.items() if n % parts), None)


def attention_objection(decoder: Decoder, tp: int) -> str | None:
    """What both engines require of a layer's heads and its MLP."""
    if decoder.kv_heads % tp and tp % decoder.kv_heads:
        return f"and the model's {decoder.kv_heads} KV heads must divide one another"
    mlp = decoder.intermediate if decoder.has_dense_mlp else 0
    rows = {"rows of the MLP": mlp, "rows of the shared experts": decoder.shared_intermediate}
    return undivided(tp, {"attention heads": decoder.heads, **rows})


def equal_parts(sizes: Sequence[int], parts: int, index: int) -> list[tuple[int, int]]:
    """RankGroup `index` of each of several sections that lie end to end."""
    begins = accumulate(sizes, initial=0)
    return [
        (begin + size // parts * index, begin + size // parts * (index + 1))
        for begin, size in zip(begins, sizes, strict=False)
    ]


def router_dtypes(decoder: Decoder, dtype: str) -> dict[str, str]:
    """Whatever the files hold, engines keep a router's bias wide and its weight as `dtype`."""
    routers = [name for name, role in decoder.family.modules.items() if role == "router"]
    wide = decoder.wide_tensors
    return wide | {f"{name.replace('{layer}', '*')}.weight": dtype for name in routers if wide}
