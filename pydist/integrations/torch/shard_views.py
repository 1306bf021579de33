"""Views of the weights that a trainer keeps outside its modules, as ZeRO-3 and FSDP1 do.

Such a trainer leaves placeholders in its modules. pydist puts a *shard view* in the place of each:
a parameter that shares the memory of this rank's part, and that has up to two marks.

- Its `FlatPlace` says which part of the whole tensor it is, as a DTensor's placements do.
- Its `ViewOrigin` leads back to the trainer's own objects, for a write and for its optimizer.

Views are made afresh for each use. One that was kept would hold on to memory that the trainer has
since offloaded. The marks are attributes, so whatever makes a new tensor of a view drops them.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pydist.core.geometry.flat_cuts import range_in_shard

_PLACE = "pydist_flat_place"
_ORIGIN = "pydist_view_origin"


class FlatPlace(NamedTuple):
    """Where a whole tensor lies in a flat buffer, and which shard of that this rank has."""

    shape: tuple[int, ...]
    """The whole tensor's."""
    start: int
    shard_numel: int
    position: int
    """This rank's, among those that have a shard."""
    parts: int
    group: Any
    """The process group of those ranks."""
    device: torch.device
    """Where that group's collectives run. An offloaded shard is elsewhere."""

    @property
    def range(self) -> tuple[int, int]:
        """The tensor's elements that this rank has."""
        return range_in_shard(self.shape, self.start, self.shard_numel, self.position)


class ViewOrigin(NamedTuple):
    """The trainer's own objects behind a shard view."""

    owner: Tensor
    """What an optimizer is given for it: its parameter, or FSDP1's flat one. Or else its buffer."""
    number: int = 0
    """Which of the weights in `owner` it is."""
    offset: int = 0
    """Where it begins in this rank's shard of `owner`."""
    unit: Any = None
    """The FSDP1 module that manages it."""


def shard_view(
    values: Tensor, place: FlatPlace | None, origin: ViewOrigin | None = None
) -> nn.Parameter:
    """A marked parameter in the memory of `values`. It is frozen unless its owner is trained."""
    view = nn.Parameter(values, origin is not None and origin.owner.requires_grad)
    vars(view).update({_PLACE: place, _ORIGIN: origin})
    return view


def mark_origin(tensor: Tensor, origin: ViewOrigin) -> Tensor:
    """Give a tensor that is no parameter its origin, and return it."""
    vars(tensor)[_ORIGIN] = origin
    return tensor


def flat_place(value: object) -> FlatPlace | None:
    """The place of a flat shard. Any other value has none."""
    place: FlatPlace | None = getattr(value, _PLACE, None)
    return place


def view_origin(value: object) -> ViewOrigin | None:
    """The origin of a shard view. Any other value has none."""
    origin: ViewOrigin | None = getattr(value, _ORIGIN, None)
    return origin


def trainers_own(value: Any) -> Any:
    """The tensor that the trainer has for a shard view. Any other value is returned as it is."""
    origin = view_origin(value)
    return value if origin is None else origin.owner


def weight_key(value: object) -> tuple[int, int]:
    """A key that is equal for all shard views of one weight, and for the trainer's own tensor.

    It holds for as long as `trainers_own` of the value is alive.
    """
    origin = view_origin(value)
    return (id(value), 0) if origin is None else (id(origin.owner), origin.number)


def gather_flat(shards: list[Tensor]) -> list[Tensor]:
    """Collective. The whole tensors of some flat shards, with one exchange for each group."""
    indices_by_group: dict[int, list[int]] = {}
    places: list[FlatPlace] = [vars(shard)[_PLACE] for shard in shards]
    for index, place in enumerate(places):
        indices_by_group.setdefault(id(place.group), []).append(index)

    wholes = list(shards)
    for indices in indices_by_group.values():
        first = places[indices[0]]
        sizes = [math.prod(places[index].shape) * shards[index].itemsize for index in indices]
        # Each tensor begins at a multiple of 8 bytes, so that it can be viewed in its own dtype.
        padded_sizes = [size + -size % 8 for size in sizes]
        joined = torch.zeros(sum(padded_sizes), dtype=torch.uint8, device=first.device)
        for index, part, size in zip(indices, joined.split(padded_sizes), sizes, strict=True):
            begin, end = places[index].range
            flat = part[:size].view(shards[index].dtype)
            flat[begin:end] = shards[index].detach()
            wholes[index] = flat.view(places[index].shape)
        # The ranges are uneven, which all_gather cannot do. Every byte is zero on all ranks but
        # one, so their sum is exact.
        dist.all_reduce(joined, group=first.group)
    return [whole.to(shard.device) for whole, shard in zip(wholes, shards, strict=True)]
