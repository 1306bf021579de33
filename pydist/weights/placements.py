"""Holds a layout that the user gave against what the live tensors know of their own places.

A DTensor knows its window of the whole tensor, and a row-parallel layer of Megatron's its place in
its group. A layout that was traced or written out by hand can contradict both.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.windows import placed_window
from pydist.core.layouts.layout import Layout
from pydist.integrations.megatron import module as megatron
from pydist.integrations.torch.dtensor import placements_of
from pydist.weights.binding.binding import Weights, entries_of
from pydist.weights.binding.modules import names_without_wrappers


class _KnownBox(NamedTuple):
    """Where a local tensor knows itself to lie in a whole tensor."""

    whole_shape: tuple[int, ...]
    start: tuple[int, ...]


def _start_of(name: str, tensor: DTensor) -> tuple[int, ...] | None:
    """Where a DTensor's shard begins in the whole tensor, or None if it is no single box of it."""
    placed = placements_of(name, tensor)
    if placed is None:
        return None
    placements, coordinates = placed
    window = placed_window(coordinates, placements, tensor.shape)
    if any(len(ranges) != 1 for ranges in window):
        return None
    return tuple(low for ((low, _),) in window)


def _known_boxes(weights: Weights) -> Iterator[tuple[str, _KnownBox]]:
    """The name and the box of each tensor that knows its place."""
    entries = entries_of(weights)
    tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    row_parallel = {
        id(weight): (part, part_count)
        for chunk in megatron.chunks_of(weights)
        for weight, part, part_count in megatron.row_parallel_weights(chunk)
    }
    for key, name in names_without_wrappers(weights, tensors).items():
        tensor = tensors[key]
        if isinstance(tensor, DTensor):
            start = _start_of(name, tensor)
            if start is not None:
                yield name, _KnownBox(tuple(tensor.shape), start)
        elif id(tensor) in row_parallel:
            part, part_count = row_parallel[id(tensor)]
            rows, columns = tensor.shape
            yield name, _KnownBox((rows, columns * part_count), (0, columns * part))


def require_own_places(weights: Weights, layout: Layout, rank: int) -> None:
    """Refuse a layout that puts one of this rank's tensors elsewhere than the tensor knows it is.

    Only a local tensor that the layout makes one plain box of a logical tensor is compared.
    """
    boxes = dict(_known_boxes(weights))
    if not boxes or rank not in layout.ranks:
        return
    pieces = layout.pieces(rank)
    piece_counts = Counter(piece.local for piece in pieces)
    misplaced = []
    for piece in pieces:
        if piece.tensor is None or piece.local not in boxes or piece_counts[piece.local] > 1:
            continue
        box = boxes[piece.local]
        is_plain_box = piece.shape == piece.local_shape
        is_same_tensor = layout.model.shapes[piece.tensor] == box.whole_shape
        if is_plain_box and is_same_tensor and piece.start != box.start:
            misplaced.append(piece.local)
    if misplaced:
        raise PydistError(
            f"layout= contradicts the model, whose {abbreviate(misplaced, 3)} on rank {rank} is "
            "another part of its tensor; put the layout's ranks in the model's order, or leave it "
            "out"
        )
