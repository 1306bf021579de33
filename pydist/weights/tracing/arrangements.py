"""The operations that only place elements in a new tensor, each as a list of plain copies."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_Moves = list[tuple[Tensor, Tensor]] | None
"""Parts of a result, each with what is copied there. None: this use is not understood."""
_IsUnreal = Callable[[Tensor], bool]


def _copy(out: Tensor, given: dict[str, Any], _: _IsUnreal) -> _Moves:
    return [(out, given["self"])]


def _stack(out: Tensor, given: dict[str, Any], _: _IsUnreal) -> _Moves:
    return list(zip(out.unbind(given.get("dim", 0)), given["tensors"], strict=True))


def _cat(out: Tensor, given: dict[str, Any], _: _IsUnreal) -> _Moves:
    parts, dim = [part for part in given["tensors"] if part.numel()], given.get("dim", 0)
    places = out.split([part.shape[dim] for part in parts], dim) if parts else ()
    return list(zip(places, parts, strict=True))


def _repeat(out: Tensor, given: dict[str, Any], _: _IsUnreal) -> _Moves:
    counts, src = given["repeats"], given["self"]
    sizes = [1] * (len(counts) - src.ndim) + list(src.shape)
    tiles = out.view([n for pair in zip(counts, sizes, strict=True) for n in pair])
    return [(tiles, src.view([n for size in sizes for n in (1, size)]))]


def _pad(out: Tensor, given: dict[str, Any], _: _IsUnreal) -> _Moves:
    src, pad, moves = given["self"], given["pad"], []
    value = torch.full((), given.get("value", 0), dtype=out.dtype, device="cpu")
    for dim, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        size = src.shape[-dim] + min(before, 0) + min(after, 0)
        if size < 0:
            return None
        src = src.narrow(-dim, max(-before, 0), size)
        head, out, tail = out.split([max(before, 0), size, max(after, 0)], -dim)
        moves += [(head, value), (tail, value)]
    return [*moves, (out, src)]


def _select(out: Tensor, given: dict[str, Any], is_unreal: _IsUnreal) -> _Moves:
    """Rows along one dim, by a known list of numbers. Neighbouring rows make one move."""
    *leading, index = given.get("indices") or [given["index"]]
    src, dim = given["self"], given.get("dim", len(leading))
    is_list = index is not None and index.ndim == 1 and index.dtype in (torch.int32, torch.int64)
    if not is_list or is_unreal(index) or not src.ndim or any(i is not None for i in leading):
        return None
    rows, moves = [row + src.shape[dim] * (row < 0) for row in index.tolist()], []
    for _, group in groupby(enumerate(rows), lambda pair: pair[1] - pair[0]):
        (at, row), *rest = group
        moves.append((out.narrow(dim, at, len(rest) + 1), src.narrow(dim, row, len(rest) + 1)))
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
