"""Reads a DTensor's placements as plain data. Only this module knows their classes.

The functions that take any tensor also know flat shards, and weights that torchao has wrapped.
"""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from pydist.core.errors import PydistError
from pydist.core.geometry.partition import ceil_div
from pydist.core.geometry.windows import ShardPlacement, Window, in_order_applied, placed_window
from pydist.integrations.torch.compat import DTENSOR, STRIDED_SHARD, TORCH
from pydist.integrations.torch.shard_views import flat_place, gather_flat, shard_view
from pydist.integrations.torch.wrapped import inner_weight

# From here on, hot code may read a DTensor's `_local_tensor` and `_spec` directly.
TORCH.require(*DTENSOR)
_StridedShard = TORCH.get(STRIDED_SHARD)


def local_tensor(value: Any) -> Any:
    """This rank's shard of a DTensor, without any wrapper. Any other value is returned as it is."""
    return inner_weight(value._local_tensor if isinstance(value, DTensor) else value)


def whole_shape(tensor: Tensor) -> tuple[int, ...]:
    """The shape of the whole tensor of which this rank may have only a shard."""
    place = flat_place(tensor)
    return tuple(tensor.shape) if place is None else place.shape


def is_sharded(tensor: Tensor) -> bool:
    """Whether a tensor is a DTensor or a flat shard."""
    return isinstance(tensor, DTensor) or flat_place(tensor) is not None


def whole(tensor: Tensor) -> Tensor:
    """The whole tensor. A DTensor or a flat shard is gathered, which is collective."""
    if flat_place(tensor):
        return gather_flat([tensor])[0]
    gathered: Tensor = inner_weight(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)
    return gathered


def placed_like(local: Tensor, pattern: Tensor) -> nn.Parameter:
    """A frozen parameter of which this rank holds `local`, where it holds its part of `pattern`."""
    place = flat_place(pattern)
    if place is not None:
        return shard_view(local, place)
    if isinstance(pattern, DTensor):
        mesh = pattern.device_mesh
        shape = pattern.shape
        local = DTensor.from_local(
            local, mesh, pattern.placements, shape=shape, stride=pattern.stride()
        )
    return nn.Parameter(local, requires_grad=False)


def sharded_like(values: Tensor, pattern: Tensor) -> nn.Parameter:
    """A whole tensor that every rank has, as a frozen parameter that is cut as `pattern` is."""
    place = flat_place(pattern)
    # A shard is cloned, since as a view it would keep the whole tensor alive.
    if place is not None:
        if place.shape != values.shape:  # `pattern` has the codes of these values.
            shard_numel = ceil_div(values.numel(), place.parts)
            place = place._replace(shape=tuple(values.shape), start=0, shard_numel=shard_numel)
        begin, end = place.range
        return shard_view(values.flatten()[begin:end].clone(), place)
    if isinstance(pattern, DTensor):
        mesh = pattern.device_mesh
        values = distribute_tensor(values, mesh, pattern.placements, src_data_rank=None).clone()
    return nn.Parameter(values, requires_grad=False)


def placements_of(
    name: str, tensor: DTensor
) -> tuple[tuple[ShardPlacement, ...], tuple[int, ...]] | None:
    """The placements that shard a DTensor, and this rank's coordinates in its mesh.

    Returns None if this rank is not on the mesh. `name` is for errors.
    """
    mesh = tensor.device_mesh
    coordinates = mesh.get_coordinate()
    if coordinates is None:
        return None
    _require_plain_shard_order(name, tensor)

    shardings = []
    for axis, (placement, parts) in enumerate(zip(tensor.placements, mesh.shape, strict=True)):
        # Compare exact types, because a subclass may mean anything.
        if type(placement) is Replicate:
            continue
        if type(placement) is not Shard and type(placement) is not _StridedShard:
            raise PydistError(
                f"{name} has the placement {placement!r}, which pydist cannot express; "
                "redistribute it to Shard or Replicate"
            )
        sharding: Any = placement
        sections = 1 if type(placement) is Shard else int(sharding.split_factor)
        shardings.append(ShardPlacement(sharding.dim % tensor.ndim, axis, parts, sections))
    try:
        return in_order_applied(shardings), tuple(coordinates)
    except PydistError as error:
        raise PydistError(f"{name}: {error}") from None


def _require_plain_shard_order(name: str, tensor: DTensor) -> None:
    """Refuse mesh axes that shard a dim out of order, unless a strided shard says as much."""
    order = tensor._spec.shard_order or ()
    is_reordered = any(list(entry.mesh_dims) != sorted(entry.mesh_dims) for entry in order)
    if is_reordered and _StridedShard not in map(type, tensor.placements):
        raise PydistError(f"{name} has the shard order {order}, which pydist cannot express")


def window_of(name: str, tensor: Tensor) -> Window:
    """The part of a tensor that this rank holds. The rank must be on the mesh of a DTensor."""
    placed = placements_of(name, tensor) if isinstance(tensor, DTensor) else None
    placements, coordinates = placed or ((), ())
    return placed_window(coordinates, placements, tensor.shape)
