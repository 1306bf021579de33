"""Reads a Hugging Face folder: its config, its index, and the headers of its safetensors files.

It unpickles nothing, and imports torch only once a tensor's bytes are asked for.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Self

from pydist.checkpoint.formats.file_names import (
    ADAPTER_CONFIG,
    CONFIG,
    EXPLICIT_WEIGHTS,
    INDEX,
    QUANTISERS_FILES,
    SINGLE,
    SMALL_FILES,
    distributed_shards,
    is_inside,
    pickled_models,
)
from pydist.checkpoint.formats.headers import (
    LENGTH_BYTES,
    header_length,
    parse_header,
    unplaced_tensors,
)
from pydist.checkpoint.formats.packing import packed
from pydist.checkpoint.formats.stored import StoredTensor, StoredTensors, join_files, no_tensors
from pydist.checkpoint.formats.training_state import (
    INDEX_KEY,
    LISTING,
    POINTER,
    StateListing,
    parse_listing,
)
from pydist.checkpoint.readers.base import CheckpointReader, ReadRequest
from pydist.checkpoint.storage.base import PathLike, in_parallel
from pydist.checkpoint.storage.hub import HubStorage
from pydist.checkpoint.storage.lookup import stored_path
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.kinds.unsharded import Reading
from pydist.core.layouts.layout import Layout
from pydist.core.models.config import plain_config
from pydist.core.schema import json_object

if TYPE_CHECKING:
    from torch import Tensor

_COMPARED_BYTES = 16 << 20
_MOST_SMALL_FILE_BYTES = 1 << 30
_LFS_POINTER_START = b"version https://git-lfs"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_PICKLE_STARTS = (b"PK", b"\x80")
"""How a zip archive and a bare pickle begin. `torch.save` has written both."""
_NEVER_UNPICKLES = "pydist never unpickles; convert it with from_pretrained and save_pretrained"


@dataclass(frozen=True, eq=False)
class SafetensorsReader(CheckpointReader):
    """Reads whole tensors from mapped safetensors files."""

    stored: StoredTensors

    @classmethod
    def of(cls, config: dict[str, object] | None, stored: StoredTensors | None) -> Self:
        """The reader for what `read_folder` has returned."""
        if stored is None:
            return cls(config, None, frozenset(), no_tensors())
        return cls(config, stored.headers, frozenset(stored.files), stored)

    def source(self, reading: Reading, ranks: Iterable[int]) -> "tuple[Layout, dict[str, Tensor]]":
        from pydist.reshard.executor.unsharded import source_of

        return source_of(self.whole(), reading, ranks, self.pager)

    def source_to_load(
        self, reading: Reading, ranks: Iterable[int]
    ) -> "tuple[Layout, dict[str, Tensor]]":
        files = packed(reading, self.stored, ranks)
        if files is None:
            return self.source(reading, ranks)
        return files.layout, self.maps.views(files.runs)

    def whole(self) -> "Mapping[str, Tensor]":
        return self.maps.views(self.stored)

    def done_with(self, tensors: "Mapping[str, Tensor]") -> None:
        self.maps.forget()


@dataclass(frozen=True, eq=False)
class TrainingStateReader(CheckpointReader):
    """Says where a state of `save_state` lies. Each of its entries has a reader of its own."""

    path: StoredPath
    """The top folder."""
    folder: StoredPath
    """The state's own folder, within that."""

    def source(self, reading: Reading, ranks: Iterable[int]) -> "tuple[Layout, dict[str, Tensor]]":
        raise PydistError(f"{self.path} was opened as a training state, and not as a model")

    def whole(self) -> "Mapping[str, Tensor]":
        return {}


def read_training_state(folder: StoredPath, request: ReadRequest) -> TrainingStateReader | None:
    """The state that `save_state` last committed to a folder, if that is what is wanted."""
    state = current_state(folder) if request.wants_state else None
    return None if state is None else TrainingStateReader(None, None, frozenset(), folder, state)


def read_huggingface(folder: StoredPath, request: ReadRequest) -> SafetensorsReader | None:
    """The reader for a folder whose weights have one of the two usual names."""
    if {SINGLE, INDEX}.isdisjoint(folder.names()):
        return None
    return SafetensorsReader.of(*read_folder(folder))


def read_folder(path: PathLike) -> tuple[dict[str, object] | None, StoredTensors | None]:
    """The config and the stored tensors, each if present. `path` may also be one weights file."""
    path = stored_path(path)
    folder = path if path.is_dir() else path.parent
    names = folder.names()
    config = read_config(folder, names)
    is_whole_folder = path.is_dir() or path.name == CONFIG
    file = weights_file(folder, names, config) if is_whole_folder else path
    return without_file_name(config), read_tensors(file) if file else None


def read_hub_headers(folder: StoredPath, request: ReadRequest) -> SafetensorsReader | None:
    """A reader that has a hub model's config and headers, though its weights are not downloaded."""
    hub = folder.storage
    if not (isinstance(hub, HubStorage) and request.only_headers):
        return None
    names = folder.names()
    config = read_config(folder, names)
    file = weights_file(folder, names, config)
    if file is None:
        if not hub.has_remote_file(SINGLE):
            return SafetensorsReader.of(without_file_name(config), None)
        file = folder / SINGLE

    def header_of(shard: StoredPath) -> StoredTensors:
        if shard.exists():
            return read_header(shard)
        return unplaced_tensors(shard, hub.remote_header(shard.key))

    def headers_of(shards: list[StoredPath]) -> list[StoredTensors]:
        return in_parallel([partial(header_of, shard) for shard in shards])

    return SafetensorsReader.of(without_file_name(config), read_tensors(file, headers_of))


# The config and the other small files.


def _check_start(path: StoredPath, start: bytes) -> None:
    """Refuse what is often found in the place of a JSON or safetensors file, and say what it is."""
    if start.startswith(_LFS_POINTER_START):
        raise PydistError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")
    if path.suffix in _PICKLE_SUFFIXES and start.startswith(_PICKLE_STARTS):
        raise PydistError(f"{path} is a pickle, not a safetensors file. {_NEVER_UNPICKLES}")


def read_json(path: PathLike) -> dict[str, object]:
    """The JSON object in a file."""
    path = stored_path(path)
    data = path.read_bytes()
    _check_start(path, data)
    return json_object(data, str(path))


def read_config(folder: StoredPath, names: Collection[str]) -> dict[str, object] | None:
    """A folder's config.json as it is written, if that is among the folder's `names`."""
    return read_json(folder / CONFIG) if CONFIG in names else None


def without_file_name(config: Mapping[str, object] | None) -> dict[str, object] | None:
    """A config without the key that names a weights file, which is true only in its own folder."""
    if config is None:
        return None
    return plain_config({key: value for key, value in config.items() if key != EXPLICIT_WEIGHTS})


def small_files_in(folder: StoredPath) -> dict[str, bytes]:
    """A model's tokenizer, its generation config and its code, but not its config."""
    # These describe the folder's own weights, and would be untrue beside any others.
    of_the_weights = (CONFIG, "metadata.json", ADAPTER_CONFIG, POINTER, *QUANTISERS_FILES)
    files = {}
    for name in folder.names():
        is_small = any(fnmatchcase(name, pattern) for pattern in SMALL_FILES)
        if is_small and name not in of_the_weights and ".index." not in name:
            files[name] = (folder / name).read_bytes(_MOST_SMALL_FILE_BYTES)
    return files


# Which files hold the weights.


def path_inside(folder: StoredPath, name: object, named_by: StoredPath) -> StoredPath:
    """The path of a file that an index names. A name that leads out of the folder is refused.

    Only the spelling is checked, because the hub's cache is made of links that leave the folder.
    """
    if not isinstance(name, str) or not is_inside(name):
        raise PydistError(f"{named_by} names the file {name!r}, which is outside its folder")
    return folder / name


def weights_file(
    folder: StoredPath, names: Collection[str], config: Mapping[str, object] | None
) -> StoredPath | None:
    """The weights file or index that transformers would open, or else the only candidate."""
    if config and config.get(EXPLICIT_WEIGHTS):
        return path_inside(folder, config[EXPLICIT_WEIGHTS], folder / CONFIG)
    for name in (SINGLE, INDEX):
        if name in names:
            return folder / name

    candidates = [name for name in names if name.endswith(".safetensors.index.json")]
    if not candidates:
        candidates = [name for name in names if name.endswith(".safetensors")]
    if not candidates:
        pickles = [name for name in names if name.endswith(_PICKLE_SUFFIXES)]
        if pickles:
            raise PydistError(
                f"{folder} has {abbreviate(pickles)} but no safetensors file. {_NEVER_UNPICKLES}"
            )
        return None

    pickles = pickled_models(names)
    if pickles:
        raise PydistError(
            f"the model in {folder} is {abbreviate(pickles)}. {_NEVER_UNPICKLES}, "
            f"or give the path of {abbreviate(candidates)} if that is meant"
        )
    if len(candidates) > 1 or re.search(r"-\d+-of-\d+", candidates[0]):
        raise PydistError(f"{folder} has {abbreviate(candidates)} but no {INDEX}")
    return folder / candidates[0]


def _shards_of(index: StoredPath) -> tuple[list[StoredPath], dict[str, int]]:
    """The files that an index names, and for each tensor that it lists, its file's number."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise PydistError(f"{index} has no weight_map")
    # An index has many tensors and few files, so each file's path is made once.
    shards: dict[StoredPath, int] = {}
    numbers: dict[str, int] = {}
    for file in weight_map.values():
        if not isinstance(file, str) or file not in numbers:
            path = path_inside(index.parent, file, index)
            numbers[file] = shards.setdefault(path, len(shards))
    return list(shards), {name: numbers[file] for name, file in weight_map.items()}


def shard_files(index: StoredPath) -> list[StoredPath]:
    """The files that an index names."""
    return _shards_of(index)[0]


# The tensors in those files.


def read_header(path: StoredPath) -> StoredTensors:
    """The tensors in one safetensors file, in the order in which they lie."""
    with path.open() as file:
        start = file.read(0, len(_LFS_POINTER_START))
        _check_start(path, start)
        length = header_length(path, start, file.nbytes)
        return parse_header(path, file.read(LENGTH_BYTES, length), file.nbytes)


def _read_headers(shards: list[StoredPath]) -> list[StoredTensors]:
    return shards[0].storage.run_all([partial(read_header, shard) for shard in shards])


def read_tensors(
    file: StoredPath,
    read_headers: Callable[[list[StoredPath]], list[StoredTensors]] = _read_headers,
) -> StoredTensors:
    """The tensors in one safetensors file, or in all the shards that an index names.

    As in transformers, every tensor in a shard counts, whether or not the index lists it.
    `read_headers` gives the headers of several shards. By default they come from the files.
    """
    if file.suffix != ".json":
        return read_headers([file])[0]
    shards, indexed = _shards_of(file)
    headers = read_headers(shards)
    try:
        tensors = join_files(headers, indexed)
    except KeyError as error:
        (name,) = error.args
        shard = shards[indexed[name]]
        raise PydistError(f"{file} puts {name} in {shard.name}, which does not hold it") from None
    if len(tensors) == sum(map(len, headers)):
        return tensors

    chosen = dict(indexed)
    for number, header in enumerate(headers):
        for name in header:
            first = chosen.setdefault(name, number)
            if first == number:
                continue
            message = f"{name} is in both {shards[first]} and {shards[number]}"
            if name not in indexed:
                raise PydistError(f"{message}, and {file} does not say which counts")
            # Whatever the index says, transformers and vLLM take the file that they read last.
            if _differ(headers[first][name], header[name]):
                raise PydistError(f"{message}, with different values; remove the stale one")
    return join_files(headers, chosen)


def _differ(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two stored tensors differ, as far as their files have been downloaded."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return True
    if not (first.file.exists() and second.file.exists()):
        return False
    with first.file.open() as first_file, second.file.open() as second_file:
        for begin in range(0, first.nbytes, _COMPARED_BYTES):
            nbytes = min(_COMPARED_BYTES, first.nbytes - begin)
            first_part = first_file.read(first.offset_bytes + begin, nbytes)
            if first_part != second_file.read(second.offset_bytes + begin, nbytes):
                return True
    return False


# The training state that `save_state` keeps in the same folder.


def current_state(folder: StoredPath) -> StoredPath | None:
    """The folder of the training state that was last committed to `folder`, if there is one."""
    names = folder.names()
    index: StoredPath | None = None
    if POINTER in names:
        # It counts before a model's index, so that one rename can replace a model with a state.
        index = folder / POINTER
    elif sum(".safetensors" in name for name in names) > len(distributed_shards(names)):
        index = weights_file(folder, names, read_config(folder, names))
    if index is None or index.suffix != ".json":
        return None

    metadata = read_json(index).get("metadata")
    name = metadata.get(INDEX_KEY) if isinstance(metadata, dict) else None
    return path_inside(folder, name, index) if name else None


def read_listing(state: StoredPath) -> StateListing:
    """The list of entries and digests in a training state's folder."""
    path = state / LISTING
    return parse_listing(path.read_bytes(), str(path))
