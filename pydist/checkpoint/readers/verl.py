"""Reads what verl's FSDP trainers save: for each rank, files of that rank's DTensors.

The files are named `<kind>_world_size_<size>_rank_<rank>.pt`, and the kinds are `model`, `optim`
and `extra_state`.
"""

import re
from collections.abc import Iterable
from functools import cache

from pydist.checkpoint.readers.archives import parsing
from pydist.checkpoint.readers.base import ReadRequest
from pydist.checkpoint.readers.chunked_reader import ChunkedReader, chunked_reader
from pydist.checkpoint.readers.rank_files import optimizer_in, read_merged
from pydist.checkpoint.readers.trees import StateTree, module_tensors
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError, abbreviate

_MODEL_FILE = re.compile(r"model_world_size_([1-9]\d{0,5})_rank_\d+\.pt")


def read_verl(path: StoredPath, request: ReadRequest) -> ChunkedReader | None:
    """The reader for one of verl's folders."""
    names = set(path.names())
    size = _world_size(path, names)
    if size is None:
        return None

    for rank in range(size):  # One by one, so that a wild size costs nothing.
        if f"model_world_size_{size}_rank_{rank}.pt" not in names:
            raise PydistError(f"{path}/model_world_size_{size}_rank_{rank}.pt is missing")

    def files_of(kind: str) -> list[StoredPath]:
        return [path / f"{kind}_world_size_{size}_rank_{rank}.pt" for rank in range(size)]

    model_files = files_of("model")
    optimizer_files = files_of("optim")
    extra_files = files_of("extra_state")
    tensors = module_tensors(read_merged(model_files), model_files[0])
    common: StateTree = {"model": tensors}
    if any(file.name in names for file in optimizer_files):
        common["optimizer"] = optimizer_in(optimizer_files)

    @cache
    def tree_of(rank: int) -> StateTree:
        if not any(file.name in names for file in extra_files):
            return common
        extra = read_merged([extra_files[rank]])
        with parsing(extra_files[rank]):
            generators = {f"rng.{kind}": state for kind, state in extra.pop("rng", {}).items()}
            values = {name: value for name, value in extra.items() if value is not None}
        return values | generators | common

    files = [*model_files, *optimizer_files, *extra_files]
    return chunked_reader(path, files, tensors, tree_of, size)


def _world_size(path: StoredPath, names: Iterable[str]) -> int | None:
    """The number of ranks that saved a folder, or None if it has none of verl's files."""
    matches = map(_MODEL_FILE.fullmatch, names)
    sizes = sorted({int(match[1]) for match in matches if match})
    if len(sizes) > 1:
        raise PydistError(f"{path} has files of runs on {abbreviate(sizes)} ranks; keep one run's")
    return sizes[0] if sizes else None
