"""Gathers many small shards at once. A collective for each costs far more than its bytes."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from pydist.core.geometry.partition import ceil_div
from pydist.integrations.torch.dtensor import local_tensor, whole
from pydist.integrations.torch.shard_views import flat_place, gather_flat


def wholes(tensors: Sequence[Tensor]) -> list[Tensor]:
    """`whole` of each tensor. Collective over the ranks that have their other shards."""
    gathered = list(tensors)
    flat_indices = [index for index, tensor in enumerate(tensors) if flat_place(tensor)]
    flat_shards = [tensors[index] for index in flat_indices]
    for index, tensor in zip(flat_indices, gather_flat(flat_shards), strict=True):
        gathered[index] = tensor

    indices_by_kind: dict[tuple[DeviceMesh, int, torch.dtype], list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, DTensor):
            continue
        axis = _axis_that_cuts_rows(tensor)
        if axis is None:
            gathered[index] = whole(tensor)
        else:
            indices_by_kind[tensor.device_mesh, axis, tensor.dtype].append(index)

    for (mesh, axis, _), indices in indices_by_kind.items():
        alike = [tensors[index] for index in indices]
        for index, tensor in zip(indices, _gather_rows(alike, mesh, axis), strict=True):
            gathered[index] = tensor
    return gathered


def _axis_that_cuts_rows(tensor: DTensor) -> int | None:
    """The mesh's axis that shards dim 0, if nothing else is sharded, as under FSDP2."""
    placements = enumerate(tensor.placements)
    sharding = [(axis, each) for axis, each in placements if type(each) is not Replicate]
    if len(sharding) != 1:
        return None
    axis, placement = sharding[0]
    return axis if type(placement) is Shard and placement.dim == 0 else None


def _gather_rows(tensors: Sequence[Tensor], mesh: DeviceMesh, axis: int) -> list[Tensor]:
    ranks = mesh.size(axis)
    # Every rank sends as much as the first, whose shard is the largest.
    sizes = [ceil_div(len(tensor), ranks) * math.prod(tensor.shape[1:]) for tensor in tensors]
    parts = []
    for tensor, size in zip(tensors, sizes, strict=True):
        shard = local_tensor(tensor).reshape(-1)
        parts.append(shard)
        if len(shard) < size:
            parts.append(shard.new_zeros(size - len(shard)))

    # A shard that FSDP2 has offloaded is on the CPU, where its group may have no backend.
    sent = torch.cat(parts).to(mesh.device_type)
    received = sent.new_empty(ranks, len(sent))
    dist.all_gather(list(received), sent, group=mesh.get_group(axis))
    return [
        padded.reshape(-1)[: tensor.numel()].view(tensor.shape)
        for tensor, padded in zip(tensors, received.split(sizes, 1), strict=True)
    ]
