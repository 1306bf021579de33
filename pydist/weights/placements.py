"""Holds a layout that the user gave against what the live tensors know of their own places.

A DTensor knows its window of the whole tensor, and a row-parallel layer of Megatron's its place in
its group. A layout that was traced or written out by hand can contradict both.
"""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor
from torch.distributed.tensor import DTensor

from pydist.core.errors import PydistError, some
from pydist.core.geometry.placement import placed_window
from pydist.core.layouts.layout import Layout
from pydist.integrations.megatron import module as megatron
from pydist.integrations.torch.dtensor import cuts_of
from pydist.weights.binding.binding import Weights, entries_of
from pydist.weights.binding.modules import names_without_wrappers


def _corner_of(name: str, tensor: DTensor) -> tuple[int, ...] | None:
    """Where the local tensor begins in the whole one, or None if it is no single box of it."""
    placed = cuts_of(name, tensor)
    if placed is None:
        return None
    cuts, coordinates = placed
    window = placed_window(coordinates, cuts, tensor.shape)
    if any(len(ranges) != 1 for ranges in window):
        return None
    return tuple(ranges[0][0] for ranges in window)


def _known_boxes(weights: Weights) -> Iterator[tuple[str, tuple[int, ...], tuple[int, ...]]]:
    """Each tensor that knows its place: its name, the whole tensor's shape, and its corner."""
    tensors = {name: x for name, x in entries_of(weights).items() if isinstance(x, Tensor)}
    parts = {
        id(weight): (part, count)
        for chunk in megatron.chunks_of(weights)
        for weight, part, count in megatron.row_parallel_weights(chunk)
    }
    for key, name in names_without_wrappers(weights, tensors).items():
        tensor = tensors[key]
        if isinstance(tensor, DTensor):
            if (corner := _corner_of(name, tensor)) is not None:
                yield name, tuple(tensor.shape), corner
        elif id(tensor) in parts:
            (part, count), (rows, columns) = parts[id(tensor)], tensor.shape
            yield name, (rows, columns * count), (0, columns * part)


def require_own_places(weights: Weights, layout: Layout, rank: int) -> None:
    """Only a local tensor that the layout makes one plain box of a logical tensor is compared."""
    known = {name: (shape, corner) for name, shape, corner in _known_boxes(weights)}
    if not known or rank not in layout.ranks:
        return
    pieces = layout.pieces(rank)
    counts = Counter(piece.local for piece in pieces)
    misplaced = []
    for piece in pieces:
        if piece.tensor is None or piece.local not in known or counts[piece.local] > 1:
            continue
        whole_shape, corner = known[piece.local]
        is_plain_box = piece.shape == piece.local_shape
        is_same_tensor = layout.model.shapes[piece.tensor] == whole_shape
        if is_plain_box and is_same_tensor and piece.start != corner:
            misplaced.append(piece.local)
    if misplaced:
        raise PydistError(
            f"layout= contradicts the model, whose {some(misplaced, 3)} on rank {rank} is another "
            "part of its tensor; put the layout's ranks in the model's order, or leave it out"
        )
