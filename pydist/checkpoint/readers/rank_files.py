"""Reads a value that each rank has saved by itself with `torch.save`, DTensors and all."""

from collections import deque
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from pydist.checkpoint.formats.unpickling import PickledObject
from pydist.checkpoint.readers.archives import ArchivedTensor, load_archive, parsing
from pydist.checkpoint.readers.chunks import ChunkedTensor, TensorChunk
from pydist.checkpoint.readers.trees import LazyValue, StateTree
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError
from pydist.core.geometry.windows import (
    ShardPlacement,
    in_order_applied,
    placed_window,
    window_shape,
)
from pydist.core.limits import MAX_HEADS
from pydist.core.values import as_int, as_shape


class _RanksTensor(NamedTuple):
    """A tensor in one rank's file."""

    local: ArchivedTensor
    spec: PickledObject | None
    """A DTensor's mesh, placements and whole shape. None for a plain tensor."""


def read_merged(files: Sequence[StoredPath]) -> Any:
    """The value of which each rank's file has a part. One file may have all of it."""
    loads = [partial(load_archive, file, None, _RanksTensor) for file in files]
    trees = files[0].storage.run_all(loads)
    with parsing(files[0]):
        return _merge_trees(trees)


def optimizer_in(files: Sequence[StoredPath]) -> StateTree:
    """The node of an optimizer's `state_dict()`. Its files are read only if it is asked for."""
    read = cache(partial(read_merged, files))

    def part(key: str) -> Any:
        state_dict = read()
        if not isinstance(state_dict, dict) or key not in state_dict:
            raise PydistError(f"{files[0]} has no {key!r}, so it is not one of torch's optimizers")
        return state_dict[key]

    return {key: LazyValue(partial(part, key)) for key in ("param_groups", "state")}


def _merge_trees(trees: Sequence[Any]) -> Any:
    """The ranks' trees as one, with whole tensors, and with the first rank's plain values."""
    first = trees[0]
    if isinstance(first, _RanksTensor):
        return _join_shards(trees)
    if isinstance(first, dict):
        merged = first.copy()  # It may be a Counter.
        for key in first:
            merged[key] = _merge_trees([tree[key] for tree in trees])
        return merged
    if isinstance(first, list | tuple | deque):
        items = [_merge_trees(items) for items in zip(*trees, strict=True)]
        return deque(items, first.maxlen) if isinstance(first, deque) else type(first)(items)
    return first


def _join_shards(shards: Sequence[_RanksTensor]) -> ChunkedTensor:
    """The whole tensor of which each rank has saved a shard. A plain tensor is a replica."""
    first, spec = shards[0]
    if spec is None:
        return ChunkedTensor.of(first)
    whole_size = spec["tensor_meta"].arguments[0]
    shape = as_shape(whole_size.arguments[0])
    coordinates = [
        tuple(map(as_int, shard.spec["mesh"]["_coordinate_on_dim"]))
        for shard in shards
        if shard.spec
    ]

    cuts = []
    for axis, placement in enumerate(spec["placements"]):
        if placement.kind in ("Shard", "_StridedShard"):
            axis_size = 1 + max(coordinate[axis] for coordinate in coordinates)
            dim = as_int(placement["dim"], "a placement's dim", least=0)
            sections = as_int(placement["split_factor"] or 1, "a split factor", least=1)
            if sections > MAX_HEADS:
                raise PydistError(f"a split factor is over the limit of {MAX_HEADS}")
            cuts.append(ShardPlacement(dim, axis, axis_size, sections))
        elif placement.kind != "Replicate":
            raise PydistError(f"a tensor has the placement {placement.kind}")

    chunks = []
    for shard, coordinate in zip(shards, coordinates, strict=True):
        window = placed_window(coordinate, in_order_applied(cuts), shape)
        if shard.local.span and shard.local.shape != window_shape(window):
            raise PydistError(
                f"its shards are not those of {len(shards)} ranks; the file of a rank is missing"
            )
        chunks.append(TensorChunk.located(window, shard.local))
    return ChunkedTensor(shape, first.dtype, chunks)
