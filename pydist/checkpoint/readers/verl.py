"""Reads what verl's FSDP trainers save: files of DTensors, one of each kind for each rank."""

import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from pydist.checkpoint.formats.pickles import Inert
from pydist.checkpoint.readers import archives
from pydist.checkpoint.readers.archives import View, parsing
from pydist.checkpoint.readers.chunks import Chunk, Chunked
from pydist.checkpoint.readers.folder import file_names
from pydist.checkpoint.readers.foreign import ChunkedReader, foreign
from pydist.checkpoint.readers.trees import Later, Tree, tensors_in
from pydist.core.errors import PydistError, some
from pydist.core.geometry.placement import Cut, in_order_applied, placed_window
from pydist.core.models.spec import ModelSpec
from pydist.core.values import as_shape

_NAME = r"model_world_size_([1-9]\d{0,5})_rank_\d+\.pt"


class _Local(NamedTuple):
    view: View
    spec: Inert | None


def _joined(parts: Sequence[_Local]) -> Chunked:
    """A plain tensor counts as replicated."""
    (view, spec), chunks = parts[0], []
    if spec is None:
        return Chunked.of(view)
    shape = as_shape(spec["tensor_meta"].arguments[0].arguments[0])
    places = [tuple(x.spec["mesh"]["_coordinate_on_dim"]) for x in parts if x.spec]
    cuts = []
    for axis, placement in enumerate(spec["placements"]):
        if placement.kind in ("Shard", "_StridedShard"):
            count = 1 + max(place[axis] for place in places)
            cuts.append(Cut(placement["dim"], axis, count, placement["split_factor"] or 1))
        elif placement.kind != "Replicate":
            raise PydistError(f"a tensor has the placement {placement.kind}")
    for part, place in zip(parts, places, strict=True):
        window = placed_window(place, in_order_applied(cuts), shape)
        chunks.append(Chunk(window, partial(View._make, part.view)))
    return Chunked(shape, view.dtype, chunks)


def _merged(trees: Sequence[Any]) -> Any:
    """The ranks' trees as one, with rank 0's plain values."""
    if isinstance(first := trees[0], _Local):
        return _joined(trees)
    if isinstance(first, dict):
        return {key: _merged([tree[key] for tree in trees]) for key in first}
    return (
        [_merged(each) for each in zip(*trees, strict=True)] if isinstance(first, list) else first
    )


def _read(files: Sequence[Path]) -> Any:
    trees = [archives.load(file, None, _Local) for file in files]
    with parsing(files[0]):
        return _merged(trees)


def read_verl(path: Path, model: ModelSpec | None) -> ChunkedReader | None:
    names = file_names(path)
    if not (sizes := {int(match[1]) for name in names if (match := re.fullmatch(_NAME, name))}):
        return None
    if len(sizes) > 1:
        raise PydistError(
            f"{path} has files of runs on {some(sorted(sizes))} ranks; keep one run's"
        )
    (size,) = sizes
    models, optimizers, extras = (
        [path / f"{kind}_world_size_{size}_rank_{rank}.pt" for rank in range(size)]
        for kind in ("model", "optim", "extra_state")
    )
    tensors, optimizer = tensors_in(_read(models)), cache(partial(_read, optimizers))

    def tree(rank: int) -> Tree:
        found: Tree = {"model": tensors}
        if any(file.name in names for file in optimizers):
            found["optimizer"] = {"param_groups": Later(lambda: optimizer()["param_groups"])}
            found["optimizer"]["state"] = Later(lambda: optimizer()["state"])
        if any(file.name in names for file in extras):
            extra = _read([extras[rank]])
            found |= {f"rng.{kind}": state for kind, state in extra.pop("rng", {}).items()}
            found |= {name: value for name, value in extra.items() if value is not None}
        return found

    return foreign(path, [*models, *optimizers, *extras], tensors, tree, size)
