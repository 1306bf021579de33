"""Reads what verl's FSDP trainers save: for each rank, files of that rank's DTensors.

The files are named `<kind>_world_size_<size>_rank_<rank>.pt`, and the kinds are `model`, `optim`
and `extra_state`.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from pydist.checkpoint.formats.pickles import PickledObject
from pydist.checkpoint.readers.archives import ArchivedTensor, load_archive, parsing
from pydist.checkpoint.readers.base import ReadRequest
from pydist.checkpoint.readers.chunked_reader import ChunkedReader, chunked_reader
from pydist.checkpoint.readers.chunks import ChunkedTensor, TensorChunk
from pydist.checkpoint.readers.trees import LazyValue, StateTree, tensors_in
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.windows import ShardPlacement, in_order_applied, placed_window
from pydist.core.values import as_shape

_MODEL_FILE = re.compile(r"model_world_size_([1-9]\d{0,5})_rank_\d+\.pt")


def read_verl(path: StoredPath, request: ReadRequest) -> ChunkedReader | None:
    """The reader for one of verl's folders."""
    names = path.names()
    size = _world_size(path, names)
    if size is None:
        return None

    def files_of(kind: str) -> list[StoredPath]:
        return [path / f"{kind}_world_size_{size}_rank_{rank}.pt" for rank in range(size)]

    model_files = files_of("model")
    optimizer_files = files_of("optim")
    extra_files = files_of("extra_state")
    tensors = tensors_in(_read_merged(model_files))
    read_optimizer = cache(partial(_read_merged, optimizer_files))

    def tree_of(rank: int) -> StateTree:
        tree: StateTree = {"model": tensors}
        if any(file.name in names for file in optimizer_files):
            tree["optimizer"] = {
                "param_groups": LazyValue(lambda: read_optimizer()["param_groups"]),
                "state": LazyValue(lambda: read_optimizer()["state"]),
            }
        if any(file.name in names for file in extra_files):
            extra = _read_merged([extra_files[rank]])
            tree |= {f"rng.{kind}": state for kind, state in extra.pop("rng", {}).items()}
            tree |= {name: value for name, value in extra.items() if value is not None}
        return tree

    files = [*model_files, *optimizer_files, *extra_files]
    return chunked_reader(path, files, tensors, tree_of, size)


def _world_size(path: StoredPath, names: Iterable[str]) -> int | None:
    """The number of ranks that saved a folder, or None if it has none of verl's files."""
    matches = map(_MODEL_FILE.fullmatch, names)
    sizes = sorted({int(match[1]) for match in matches if match})
    if len(sizes) > 1:
        raise PydistError(f"{path} has files of runs on {abbreviate(sizes)} ranks; keep one run's")
    return sizes[0] if sizes else None


class _RanksTensor(NamedTuple):
    """A tensor in one rank's file."""

    local: ArchivedTensor
    spec: PickledObject | None
    """A DTensor's mesh, placements and whole shape. None for a plain tensor."""


def _read_merged(files: Sequence[StoredPath]) -> Any:
    """The value of which each rank's file has a part."""
    loads = [partial(load_archive, file, None, _RanksTensor) for file in files]
    trees = files[0].storage.run_all(loads)
    with parsing(files[0]):
        return _merge_trees(trees)


def _merge_trees(trees: Sequence[Any]) -> Any:
    """The ranks' trees as one, with whole tensors, and with the first rank's plain values."""
    first = trees[0]
    if isinstance(first, _RanksTensor):
        return _join_shards(trees)
    if isinstance(first, dict):
        return {key: _merge_trees([tree[key] for tree in trees]) for key in first}
    if isinstance(first, list):
        return [_merge_trees(items) for items in zip(*trees, strict=True)]
    return first


def _join_shards(shards: Sequence[_RanksTensor]) -> ChunkedTensor:
    """The whole tensor of which each rank has saved a shard. A plain tensor is a replica."""
    first, spec = shards[0]
    if spec is None:
        return ChunkedTensor.of(first)
    whole_size = spec["tensor_meta"].arguments[0]
    shape = as_shape(whole_size.arguments[0])
    coordinates = [
        tuple(shard.spec["mesh"]["_coordinate_on_dim"]) for shard in shards if shard.spec
    ]

    cuts = []
    for axis, placement in enumerate(spec["placements"]):
        if placement.kind in ("Shard", "_StridedShard"):
            axis_size = 1 + max(coordinate[axis] for coordinate in coordinates)
            cuts.append(
                ShardPlacement(placement["dim"], axis, axis_size, placement["split_factor"] or 1)
            )
        elif placement.kind != "Replicate":
            raise PydistError(f"a tensor has the placement {placement.kind}")

    chunks = []
    for shard, coordinate in zip(shards, coordinates, strict=True):
        window = placed_window(coordinate, in_order_applied(cuts), shape)
        chunks.append(TensorChunk.located(window, shard.local))
    return ChunkedTensor(shape, first.dtype, chunks)
