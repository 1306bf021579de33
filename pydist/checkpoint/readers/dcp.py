"""Reads the folders of torch.distributed.checkpoint: `.metadata`, and the chunks that it lists.

DCP flattens a nested state into one key for each leaf. A tensor is stored as chunks, and any other
value whole. Each is a `torch.save` archive within one of the `.distcp` files.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from pydist.checkpoint.formats.pickles import PickledObject, unpickle
from pydist.checkpoint.readers.archives import ArchivedTensor, load_archive, parsing
from pydist.checkpoint.readers.base import ReadRequest
from pydist.checkpoint.readers.chunked_reader import ChunkedReader, chunked_reader
from pydist.checkpoint.readers.chunks import ChunkedTensor, TensorChunk
from pydist.checkpoint.readers.huggingface import path_inside
from pydist.checkpoint.readers.trees import ChunkedTensors, LazyValue, StateTree, module_in
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError
from pydist.core.values import as_int, as_shape

METADATA = ".metadata"
_MOST_METADATA_BYTES = 2 << 30
_RANKS_FILE = re.compile(r"__(\d{1,7})_\d+\.distcp")


class _ArchiveLocation(NamedTuple):
    file: StoredPath
    span: tuple[int, int]
    """The archive's offset and length in the file."""


_Locations: TypeAlias = dict[tuple[str, tuple[int, ...] | None], _ArchiveLocation]
"""By flat key and by the chunk's first index. A value that is no tensor has None for an index."""


def read_dcp(path: StoredPath, request: ReadRequest) -> ChunkedReader | None:
    """The reader for a DCP folder."""
    if not (path / METADATA).is_file():
        return None
    contents = DcpFolder(path)
    tree = _with_lists(contents.tree)
    tensors: ChunkedTensors = {}
    with suppress(PydistError):  # Its modules can still be asked for by name.
        _, tensors = module_in(tree, "model", path)
    size = _count_writers(path, contents.files)
    reader = chunked_reader(path, contents.files, tensors, lambda rank: tree, size)
    return replace(reader, is_flattened=True)


class DcpFolder:
    """What a DCP folder's `.metadata` says that it holds. No other file is opened yet."""

    files: set[StoredPath]
    """The metadata, and the files that it refers to."""
    items: dict[str, ChunkedTensor | LazyValue]
    """The leaves, by their flat keys."""
    tree: StateTree
    """The same leaves, nested as they were before DCP flattened them."""

    def __init__(self, folder: StoredPath) -> None:
        path = folder / METADATA
        data = path.read_bytes(_MOST_METADATA_BYTES)
        with parsing(path):
            metadata = unpickle(data)
            locations = _locations_in(metadata, path)
            self.files = {path, *(location.file for location in locations.values())}
            self.items = {}
            for key, description in metadata["state_dict_metadata"].items():
                self.items[str(key)] = _leaf(key, description, locations)
            self.tree = _nested(self.items, metadata["planner_data"] or {})


def _sizes(size: PickledObject | None) -> tuple[int, ...] | None:
    """The numbers in a pickled `torch.Size`."""
    return None if size is None else as_shape(size.arguments[0])


def _locations_in(metadata: PickledObject, metadata_path: StoredPath) -> _Locations:
    locations: _Locations = {}
    for index, stored in metadata["storage_data"].items():
        if stored["transform_descriptors"]:
            raise PydistError("its chunks are compressed or encrypted")
        span = as_int(stored["offset"]), as_int(stored["length"])
        file = path_inside(metadata_path.parent, stored["relative_path"], metadata_path)
        locations[index["fqn"], _sizes(index["offset"])] = _ArchiveLocation(file, span)
    return locations


def _leaf(key: str, description: PickledObject, locations: _Locations) -> ChunkedTensor | LazyValue:
    """The tensor or the plain value that the metadata describes under one flat key."""
    if description.kind == "BytesStorageMetadata":
        file, span = locations[key, None]
        return LazyValue(partial(load_with_whole_tensors, file, span))

    chunks = []
    for chunk in description["chunks"]:
        start = _sizes(chunk["offsets"]) or ()
        shape = _sizes(chunk["sizes"]) or ()
        window = tuple(((begin, begin + size),) for begin, size in zip(start, shape, strict=True))
        if all(shape):
            chunks.append(TensorChunk(window, partial(_locate_chunk, locations[key, start])))
    # The dtype is the first item in the pickled state of DCP's `TensorProperties`.
    dtype = dtype_name(description["properties"].state[0].kind)
    return ChunkedTensor(_sizes(description["size"]) or (), dtype, chunks)


def load_with_whole_tensors(file: StoredPath, span: tuple[int, int] | None = None) -> Any:
    """The value in an archive, with each of its tensors as a `ChunkedTensor` of one chunk."""
    return load_archive(file, span, lambda tensor, spec: ChunkedTensor.of(tensor))


def _locate_chunk(location: _ArchiveLocation) -> ArchivedTensor:
    tensor = load_archive(location.file, location.span)
    if not isinstance(tensor, ArchivedTensor):
        raise PydistError(f"{location.file} has no tensor at byte {location.span[0]}")
    return tensor


def _nested(items: Mapping[str, object], paths: Mapping[str, Sequence[Any]]) -> StateTree:
    """Undo DCP's flattening. `paths` has the keys that led to each leaf."""
    tree: StateTree = {}
    for key, item in items.items():
        *parents, last = paths.get(key) or [key]
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = item
    return tree


def _with_lists(node: Any) -> Any:
    """Restore a tree's lists. DCP makes text of a mapping's keys, so numbers are list indexes."""
    if not isinstance(node, dict):
        return node
    if node and node.keys() == set(range(len(node))):
        return [_with_lists(node[index]) for index in range(len(node))]
    return {key: _with_lists(item) for key, item in node.items()}


def _count_writers(folder: StoredPath, listed_files: Collection[StoredPath]) -> int:
    """The number of ranks that saved the folder, each of which has files with its number."""
    ranks = [0]
    for name in folder.names():
        match = _RANKS_FILE.fullmatch(name)
        if match is None:
            continue
        file = folder / name
        # A rank with nothing to write leaves an empty file. Any other unlisted file is stale.
        if file in listed_files or file.size() == 0:
            ranks.append(int(match[1]))
    return max(ranks) + 1
