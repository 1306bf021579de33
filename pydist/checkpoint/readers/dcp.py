"""Reads the folders of torch.distributed.checkpoint: `.metadata`, and the chunks that it lists.

DCP flattens a nested state into one key for each leaf. A tensor is stored as chunks, and any other
value whole. Each is a `torch.save` archive within one of the `.distcp` files.

With `use_collectives=False`, each rank lists only what it has written, in a `__<rank>.metadata`.
A sharded tensor is then the union of the ranks' chunks, and every rank has a copy of all the rest.
"""

import pickle
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

from pydist.checkpoint.formats.pickles import unknown_record_error
from pydist.checkpoint.formats.unpickling import PickledObject, unpickle
from pydist.checkpoint.readers.archives import ArchivedTensor, load_archive, parsing
from pydist.checkpoint.readers.base import ReadRequest
from pydist.checkpoint.readers.chunked_reader import ChunkedReader, chunked_reader
from pydist.checkpoint.readers.chunks import ChunkedTensor, TensorChunk
from pydist.checkpoint.readers.huggingface import path_inside
from pydist.checkpoint.readers.trees import ChunkedTensors, LazyValue, StateTree, module_in
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError
from pydist.core.geometry.windows import whole_window
from pydist.core.limits import MAX_NESTING, MAX_NUMEL, MAX_PICKLE_BYTES
from pydist.core.values import as_int, as_shape

METADATA = ".metadata"
_RANKS_METADATA = re.compile(r"__(\d{1,7})\.metadata")
_LIGHTNINGS_VALUES = "meta.pt"
"""Lightning gives DCP only the modules and the optimizers, and saves all else in this file."""
_SMALL_ARCHIVE_BYTES = 4 << 10
_BLOCK_BYTES = 1 << 20
_RANKS_FILE = re.compile(r"__(\d{1,7})_\d+\.distcp")


class _ArchiveLocation(NamedTuple):
    file: StoredPath
    span: tuple[int, int]
    """The archive's offset and length in the file."""


_Locations: TypeAlias = dict[tuple[str, tuple[int, ...] | None], _ArchiveLocation]
"""By flat key and by the chunk's first index. A value that is no tensor has None for an index."""


_Leaves: TypeAlias = dict[str, ChunkedTensor | LazyValue]
"""By their flat keys."""


def has_dcp(names: Collection[str]) -> bool:
    """Whether the names in a folder, hidden ones included, show a finished save of DCP's."""
    return METADATA in names or any(map(_RANKS_METADATA.fullmatch, names))


def read_dcp(path: StoredPath, request: ReadRequest) -> ChunkedReader | None:
    """The reader for a DCP folder."""
    names = path.names(hidden=True)
    if not has_dcp(names):
        return None
    dcp_folder = DcpFolder(path)
    values: StateTree = {}
    if request.wants_state and _LIGHTNINGS_VALUES in names:
        file = path / _LIGHTNINGS_VALUES
        saved = load_with_whole_tensors(file)
        with parsing(file):
            values = dict(saved.items())

    @cache
    def tree_of(rank: int) -> StateTree:
        return values | dcp_folder.tree_of(rank)

    tensors: ChunkedTensors = {}
    with suppress(PydistError):  # Its modules can still be asked for by name.
        _, tensors = module_in(tree_of(0), "model", path)
    reader = chunked_reader(path, dcp_folder.files, tensors, tree_of, dcp_folder.size)
    return replace(reader, is_flattened=True, is_by_rank=dcp_folder.is_by_rank)


def _is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return isinstance(value, int | float | str | None)


def _read_block(file: StoredPath, number: int) -> bytes:
    """A block of a file, and enough of the next for a small archive that begins in this one."""
    with file.open() as opened:
        return opened.read(number * _BLOCK_BYTES, _BLOCK_BYTES + _SMALL_ARCHIVE_BYTES)


class _ValueReader:
    """Reads plain values, with few reads for neighbours, and parses equal small ones only once.

    A flattened optimizer has an archive for each setting of each parameter.
    """

    def __init__(self) -> None:
        self._read_block = lru_cache(maxsize=8)(_read_block)
        self._values_by_archive: dict[bytes, object] = {}

    def read(self, location: _ArchiveLocation) -> Any:
        file, (begin, nbytes) = location
        if not (0 < nbytes <= _SMALL_ARCHIVE_BYTES and 0 <= begin < MAX_NUMEL):
            return load_with_whole_tensors(*location)
        number, offset = divmod(begin, _BLOCK_BYTES)
        archive = self._read_block(file, number)[offset : offset + nbytes]
        if archive in self._values_by_archive:
            return self._values_by_archive[archive]
        value = load_with_whole_tensors(*location)
        if _is_immutable(value):
            self._values_by_archive[archive] = value
        return value


class DcpFolder:
    """What a DCP folder's metadata says that it holds. No other file is opened yet.

    Attributes:
        files: The metadata, and the files that it refers to.
        items: The leaves. Of one that each rank has saved for itself, this has the first rank's.
        size: The number of ranks that saved the folder.
        is_by_rank: Whether each of them has written metadata of its own.
    """

    def __init__(self, folder: StoredPath) -> None:
        self._folder = folder
        metadata_files = _metadata_files(folder)
        self.files = set(metadata_files)
        self._values = _ValueReader()
        self._paths: dict[str, Sequence[Any]] = {}
        self._items_by_rank = [self._read_metadata(file) for file in metadata_files]
        self.is_by_rank = len(metadata_files) > 1
        self.size = max(len(metadata_files), _count_writers(folder, self.files))
        self.items = _joined(self._items_by_rank) if self.is_by_rank else self._items_by_rank[0]

    def _read_metadata(self, path: StoredPath) -> _Leaves:
        with path.open() as file, parsing(path):
            if file.nbytes > MAX_PICKLE_BYTES:
                raise PydistError(f"it is over the limit of {MAX_PICKLE_BYTES} bytes")
            if file.read(0, 1) != pickle.PROTO:
                raise PydistError("it is no pickle")
            metadata = unpickle(file.read(0, file.nbytes))
            if metadata.kind != "Metadata":
                raise unknown_record_error(metadata, "it")
            locations = _locations_in(metadata, path)
            self.files.update(location.file for location in locations.values())
            self._paths |= metadata["planner_data"] or {}
            leaves: _Leaves = {}
            for key, description in metadata["state_dict_metadata"].items():
                if description.kind == "BytesStorageMetadata":
                    location = locations[key, None]
                    leaves[str(key)] = LazyValue(
                        partial(self._values.read, location), location.span[1]
                    )
                else:
                    leaves[str(key)] = _listed_tensor(key, description, locations)
            return leaves

    def tree_of(self, rank: int) -> StateTree:
        """The leaves as one rank saved them, nested as they were before DCP flattened them."""
        items = self.items
        if self.is_by_rank:
            own = self._items_by_rank[rank]
            items = items | {key: item for key, item in own.items() if not _is_shard(item)}
        with parsing(self._folder):
            return {key: _with_lists(node) for key, node in _nested(items, self._paths).items()}


def _metadata_files(folder: StoredPath) -> list[StoredPath]:
    """The one file of metadata, which DCP too prefers, or else that of each rank."""
    names = set(folder.names(hidden=True))
    if METADATA in names:
        return [folder / METADATA]
    matches = (_RANKS_METADATA.fullmatch(name) or _RANKS_FILE.fullmatch(name) for name in names)
    files = []
    for rank in range(1 + max((int(match[1]) for match in matches if match), default=0)):
        files.append(folder / f"__{rank}{METADATA}")
        if files[-1].name not in names:
            raise PydistError(
                f"{files[-1]} is missing, so that rank's save did not finish, or its files are on "
                "another host; put all ranks' files into one folder"
            )
    return files


def _is_shard(item: ChunkedTensor | LazyValue) -> bool:
    """Whether one rank's leaf is only a part of a tensor."""
    if not isinstance(item, ChunkedTensor):
        return False
    return [chunk.window for chunk in item.chunks] != [whole_window(item.shape)]


def _joined(items_by_rank: Sequence[_Leaves]) -> _Leaves:
    """All ranks' leaves, with the shards of each tensor brought together."""
    joined: _Leaves = {}
    chunks: dict[str, list[TensorChunk]] = {}
    for items in items_by_rank:
        for key, item in items.items():
            if isinstance(item, ChunkedTensor):
                chunks.setdefault(key, []).extend(item.chunks)
                joined.setdefault(
                    key, item._replace(chunks=chunks[key]) if _is_shard(item) else item
                )
            else:
                joined.setdefault(key, item)
    return joined


def _sizes(size: PickledObject | None) -> tuple[int, ...] | None:
    """The numbers in a pickled `torch.Size`."""
    return None if size is None else as_shape(size.arguments[0])


def _locations_in(metadata: PickledObject, metadata_path: StoredPath) -> _Locations:
    locations: _Locations = {}
    file_named = cache(partial(path_inside, metadata_path.parent, named_by=metadata_path))
    for index, stored in metadata["storage_data"].items():
        if stored["transform_descriptors"]:
            raise PydistError("its chunks are compressed or encrypted")
        span = as_int(stored["offset"]), as_int(stored["length"])
        file = file_named(stored["relative_path"])
        locations[index["fqn"], _sizes(index["offset"])] = _ArchiveLocation(file, span)
    return locations


def _listed_tensor(key: str, description: PickledObject, locations: _Locations) -> ChunkedTensor:
    """The tensor that the metadata describes under one flat key."""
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
        if len(parents) > MAX_NESTING:
            raise PydistError(f"{key:.60} is nested over {MAX_NESTING} deep")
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
