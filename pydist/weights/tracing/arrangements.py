"""The operations that only place elements in a new tensor, each as a list of plain copies.

Each function here takes an operation's result and its arguments by name. To follow another such
operation, write its function and add it to `ARRANGEMENTS`.
"""

from collections.abc import Callable
from itertools import groupby
from typing import Any, TypeAlias

import torch
from torch import Tensor

aten = torch.ops.aten

_Moves: TypeAlias = list[tuple[Tensor, Tensor]] | None
"""Views of a result, each with what is copied there. None: this use is not understood."""
_IsUnreal: TypeAlias = Callable[[Tensor], bool]
"""Says whether a tensor's values are unknown to the trace."""


def _copy(out: Tensor, arguments: dict[str, Any], _: _IsUnreal) -> _Moves:
    return [(out, arguments["self"])]


def _stack(out: Tensor, arguments: dict[str, Any], _: _IsUnreal) -> _Moves:
    slices = out.unbind(arguments.get("dim", 0))
    return list(zip(slices, arguments["tensors"], strict=True))


def _cat(out: Tensor, arguments: dict[str, Any], _: _IsUnreal) -> _Moves:
    # cat accepts an empty tensor of another number of dims.
    parts = [part for part in arguments["tensors"] if part.numel()]
    if not parts:
        return []
    dim = arguments.get("dim", 0)
    slices = out.split([part.shape[dim] for part in parts], dim)
    return list(zip(slices, parts, strict=True))


def _repeat(out: Tensor, arguments: dict[str, Any], _: _IsUnreal) -> _Moves:
    """Split each dim of the result into (repeat, size), and broadcast the source over repeats."""
    src = arguments["self"]
    counts = arguments["repeats"]
    sizes = [1] * (len(counts) - src.ndim) + list(src.shape)
    out_shape = []
    src_shape = []
    for count, size in zip(counts, sizes, strict=True):
        out_shape += [count, size]
        src_shape += [1, size]
    return [(out.view(out_shape), src.view(src_shape))]


def _pad(out: Tensor, arguments: dict[str, Any], _: _IsUnreal) -> _Moves:
    """Peel the borders off the result, from the last dim on. A negative width crops the source."""
    src = arguments["self"]
    widths = arguments["pad"]
    value = torch.full((), arguments.get("value", 0), dtype=out.dtype, device="cpu")
    inner = out
    moves = []
    for from_end, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        dim = -from_end
        kept_size = src.shape[dim] + min(before, 0) + min(after, 0)
        if kept_size < 0:
            return None
        src = src.narrow(dim, max(-before, 0), kept_size)
        head, inner, tail = inner.split([max(before, 0), kept_size, max(after, 0)], dim)
        moves += [(head, value), (tail, value)]
    return [*moves, (inner, src)]


def _select(out: Tensor, arguments: dict[str, Any], is_unreal: _IsUnreal) -> _Moves:
    """Select rows along one dim, by a known list of numbers. Neighbouring rows make one move."""
    src = arguments["self"]
    # `index` has an index or None for each leading dim, and `index_select` has one and a dim.
    *leading, index = arguments.get("indices") or [arguments["index"]]
    dim = arguments.get("dim", len(leading))
    is_list = index is not None and index.ndim == 1 and index.dtype in (torch.int32, torch.int64)
    if not is_list or is_unreal(index) or not src.ndim:
        return None
    if any(other is not None for other in leading):
        return None

    rows = [row + src.shape[dim] if row < 0 else row for row in index.tolist()]
    moves = []
    # Along neighbouring rows, the source's row less the result's row stays the same.
    for _, group in groupby(enumerate(rows), lambda pair: pair[1] - pair[0]):
        neighbours = list(group)
        out_row, src_row = neighbours[0]
        count = len(neighbours)
        moves.append((out.narrow(dim, out_row, count), src.narrow(dim, src_row, count)))
    return moves


ARRANGEMENTS: dict[object, Callable[[Tensor, dict[str, Any], _IsUnreal], _Moves]] = {
    aten.clone: _copy,
    aten._to_copy: _copy,
    aten.stack: _stack,
    aten.cat: _cat,
    aten.repeat: _repeat,
    aten.constant_pad_nd: _pad,
    aten.index: _select,
    aten.index_select: _select,
}
