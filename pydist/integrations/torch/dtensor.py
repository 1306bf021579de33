"""Reads a DTensor's placements as plain data. Only this module knows their classes."""

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from pydist.core.errors import PydistError
from pydist.core.geometry.placement import Cut, in_order_applied, placed_window
from pydist.core.geometry.windows import Window


def cuts_of(name: str, tensor: DTensor) -> tuple[tuple[Cut, ...], tuple[int, ...]] | None:
    """The tensor's cuts and this rank's mesh coordinates, or None if it is not on the mesh."""
    mesh = tensor.device_mesh
    if (coordinates := mesh.get_coordinate()) is None:
        return None
    order = getattr(tensor._spec, "shard_order", None) or ()
    reordered = any(list(entry.mesh_dims) != sorted(entry.mesh_dims) for entry in order)
    if reordered and _StridedShard not in map(type, tensor.placements):
        raise PydistError(f"{name} has the shard order {order}, which pydist cannot express")
    cuts = []
    for axis, (placement, parts) in enumerate(zip(tensor.placements, mesh.shape, strict=True)):
        # Exact types: a subclass may mean anything.
        if type(placement) is Shard or type(placement) is _StridedShard:
            sections = int(getattr(placement, "split_factor", 1))
            cuts.append(Cut(placement.dim % tensor.ndim, axis, parts, sections))
        elif type(placement) is not Replicate:
            raise PydistError(
                f"{name} has the placement {placement!r}, which pydist cannot express; "
                "redistribute it to Shard or Replicate"
            )
    try:
        return in_order_applied(cuts), tuple(coordinates)
    except PydistError as error:
        raise PydistError(f"{name}: {error}") from None


def window_of(name: str, tensor: Tensor) -> Window:
    """What this rank holds of a tensor of which it holds anything."""
    cuts, coordinates = (isinstance(tensor, DTensor) and cuts_of(name, tensor)) or ((), ())
    return placed_window(coordinates, cuts, tensor.shape)


def whole(tensor: Tensor) -> Tensor:
    """Collective for a DTensor."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
