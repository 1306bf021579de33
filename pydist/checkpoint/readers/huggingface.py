"""Reads a Hugging Face folder: its config, its index, and the headers of its safetensors files.

It unpickles nothing, and imports torch only once a tensor's bytes are asked for.
"""

import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Self

from safetensors import SafetensorError, safe_open

from pydist.checkpoint.formats.checkpoint import StoredTensor, headers_in
from pydist.checkpoint.formats.file_names import (
    ADAPTER_CONFIG,
    CONFIG,
    EXPLICIT_WEIGHTS,
    INDEX,
    QUANTISERS_FILES,
    SINGLE,
    SMALL_FILES,
    pickled_models,
)
from pydist.checkpoint.formats.training_state import (
    INDEX_KEY,
    LISTING,
    POINTER,
    StateListing,
    parse_listing,
)
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.storage.hub import HubStorage
from pydist.checkpoint.storage.local import (
    LocalStorage,
    file_names,
    open_to_read,
    read_file,
    translating_os_errors,
)
from pydist.core import dtypes
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.kinds.unsharded import Reading
from pydist.core.layouts.layout import Layout
from pydist.core.limits import MAX_JSON_BYTES
from pydist.core.models.block_fp8 import SCALE_SUFFIX
from pydist.core.models.config import plain_config
from pydist.core.models.spec import ModelSpec
from pydist.core.schema import json_object
from pydist.core.values import as_shape

if TYPE_CHECKING:
    from torch import Tensor

_COMPARED_BYTES = 16 << 20
_HUB_HEADERS_AT_ONCE = 16
_DTYPES = {stored: name for name, stored in dtypes.IN_SAFETENSORS.items()}
_LFS_POINTER_START = b"version https://git-lfs"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_PICKLE_STARTS = (b"PK", b"\x80")
"""How a zip archive and a bare pickle begin. `torch.save` has written both."""
_NEVER_UNPICKLES = "pydist never unpickles; convert it with from_pretrained and save_pretrained"


@dataclass(frozen=True, eq=False)
class SafetensorsReader(CheckpointReader):
    """Reads whole tensors from mapped safetensors files."""

    stored: Mapping[str, StoredTensor]

    @classmethod
    def of(
        cls, config: dict[str, object] | None, stored: Mapping[str, StoredTensor] | None
    ) -> Self:
        """The reader for what `read_folder` has returned."""
        if stored is None:
            return cls(config, None, frozenset(), {})
        files = frozenset(Path(tensor.file) for tensor in stored.values())
        return cls(config, headers_in(stored), files, stored)

    def source(self, reading: Reading, ranks: Iterable[int]) -> "tuple[Layout, dict[str, Tensor]]":
        from pydist.reshard.executor.unsharded import source_of

        return source_of(self.whole(), reading, ranks)

    def whole(self) -> "Mapping[str, Tensor]":
        from pydist.checkpoint.readers.mapping import map_tensors

        return map_tensors(self.stored)

    def done_with(self, tensors: "Mapping[str, Tensor]") -> None:
        from pydist.copy.storage import forget

        for name, tensor in tensors.items():
            if not name.endswith(
                SCALE_SUFFIX
            ):  # A scale may have been widened, into memory of our own.
                forget(tensor)


def read_huggingface(folder: LocalStorage, model: ModelSpec | None) -> SafetensorsReader | None:
    """The reader for a folder whose weights have one of the two usual names."""
    if {SINGLE, INDEX}.isdisjoint(folder.names()):
        return None
    return SafetensorsReader.of(*read_folder(folder.root))


def read_folder(path: Path) -> tuple[dict[str, object] | None, dict[str, StoredTensor] | None]:
    """The config and the stored tensors, each if present. `path` may also be one weights file."""
    folder = path if path.is_dir() else path.parent
    names = file_names(folder)
    config = read_config(folder, names)
    is_whole_folder = path.is_dir() or path.name == CONFIG
    file = weights_file(folder, names, config) if is_whole_folder else path
    return without_file_name(config), read_tensors(file) if file else None


def read_hub_headers(hub: HubStorage) -> SafetensorsReader:
    """A reader that has a hub model's config and headers, though its weights are not downloaded."""
    names = hub.names()
    config = read_config(hub.root, names)
    file = weights_file(hub.root, names, config)
    if file is None:
        if not hub.has_remote_file(SINGLE):
            return SafetensorsReader.of(without_file_name(config), None)
        file = hub.root / SINGLE

    def header_of(shard: Path) -> dict[str, StoredTensor]:
        if shard.exists():
            return read_header(shard)
        header = hub.remote_header(shard.relative_to(hub.root).as_posix())
        return {
            name: _stored_tensor(shard, name, shape, dtype)
            for name, (shape, dtype) in header.items()
        }

    with ThreadPoolExecutor(_HUB_HEADERS_AT_ONCE) as pool:
        stored = read_tensors(file, lambda shards: pool.map(header_of, shards))
    return SafetensorsReader.of(without_file_name(config), stored)


# The config and the other small files.


def _check_file(path: Path) -> None:
    """Refuse what is often found in the place of a JSON or safetensors file, and say what it is."""
    with translating_os_errors(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise PydistError(f"{path} is missing: something other than a file has its name")
    with open_to_read(path) as file:
        start = file.read(len(_LFS_POINTER_START))
    if start == _LFS_POINTER_START:
        raise PydistError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")
    if path.suffix in _PICKLE_SUFFIXES and start.startswith(_PICKLE_STARTS):
        raise PydistError(f"{path} is a pickle, not a safetensors file. {_NEVER_UNPICKLES}")


def read_json(path: Path) -> dict[str, object]:
    """The JSON object in a file."""
    _check_file(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise PydistError(f"{path} is over the limit of {MAX_JSON_BYTES} bytes")
    return json_object(read_file(path), str(path))


def read_config(folder: Path, names: Collection[str]) -> dict[str, object] | None:
    """A folder's config.json as it is written, if that is among the folder's `names`."""
    return read_json(folder / CONFIG) if CONFIG in names else None


def without_file_name(config: Mapping[str, object] | None) -> dict[str, object] | None:
    """A config without the key that names a weights file, which is true only in its own folder."""
    if config is None:
        return None
    return plain_config({key: value for key, value in config.items() if key != EXPLICIT_WEIGHTS})


def small_files_in(folder: Path) -> dict[str, bytes]:
    """A model's tokenizer, its generation config and its code, but not its config."""
    # These describe the folder's own weights, and would be untrue beside any others.
    of_the_weights = (CONFIG, "metadata.json", ADAPTER_CONFIG, POINTER, *QUANTISERS_FILES)
    files = {}
    for name in file_names(folder):
        is_small = any(fnmatchcase(name, pattern) for pattern in SMALL_FILES)
        if is_small and name not in of_the_weights and ".index." not in name:
            files[name] = read_file(folder / name)
    return files


# Which files hold the weights.


def path_inside(folder: Path, name: object, named_by: Path) -> Path:
    """The path of a file that an index names. A name that leads out of the folder is refused.

    Only the spelling is checked, because the hub's cache is made of links that leave the folder.
    """
    if not isinstance(name, str) or name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise PydistError(f"{named_by} names the file {name!r}, which is outside its folder")
    return folder / name


def weights_file(
    folder: Path, names: Collection[str], config: Mapping[str, object] | None
) -> Path | None:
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


def shard_files(index: Path) -> dict[str, Path]:
    """The file of each tensor that an index lists."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise PydistError(f"{index} has no weight_map")
    return {name: path_inside(index.parent, file, index) for name, file in weight_map.items()}


# The tensors in those files.


def _stored_tensor(path: Path, name: str, shape: Sequence[int], dtype: str) -> StoredTensor:
    """A header's entry, as yet with no offset. `dtype` is spelt as safetensors spells it."""
    if dtype not in _DTYPES:
        raise PydistError(f"{path} holds {name} as {dtype}, a quantised dtype")
    return StoredTensor(str(path), 0, as_shape(shape, f"the shape of {name}"), _DTYPES[dtype])


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The tensors in one safetensors file, in the order in which they lie."""
    _check_file(path)
    entries = []
    try:
        with safe_open(path, "numpy") as file:
            for name in file.offset_keys():
                entry = file.get_slice(name)
                entries.append((name, entry.get_shape(), entry.get_dtype()))
    except (SafetensorError, OSError) as error:
        raise PydistError(f"{path} is truncated or is no safetensors file: {error}") from error

    # The library gives no offsets, but it has checked that the tensors fill the end of the file
    # with no gaps. So the offsets can be counted back from there.
    tensors = {}
    offset_bytes = path.stat().st_size
    for name, shape, dtype in reversed(entries):
        tensor = _stored_tensor(path, name, shape, dtype)
        offset_bytes -= tensor.nbytes
        tensors[name] = tensor._replace(offset_bytes=offset_bytes)
    return dict(reversed(tensors.items()))


def read_tensors(
    file: Path,
    read_headers: Callable[[list[Path]], Iterable[dict[str, StoredTensor]]] | None = None,
) -> dict[str, StoredTensor]:
    """The tensors in one safetensors file, or in all the shards that an index names.

    As in transformers, every tensor in a shard counts, whether or not the index lists it.
    `read_headers` gives the headers of several shards. By default they are read from the disk.
    """
    indexed = shard_files(file) if file.suffix == ".json" else {}
    shards = list(dict.fromkeys(indexed.values())) if indexed else [file]
    shard_headers = read_headers(shards) if read_headers else map(read_header, shards)
    headers = dict(zip(shards, shard_headers, strict=True))

    tensors = {}
    for name, shard in indexed.items():
        if name not in headers[shard]:
            raise PydistError(f"{file} puts {name} in {shard.name}, which does not hold it")
        tensors[name] = headers[shard][name]

    for shard, header in headers.items():
        for name, tensor in header.items():
            first = tensors.setdefault(name, tensor)
            if first is tensor:
                continue
            message = f"{name} is in both {first.file} and {shard}"
            if name not in indexed:
                raise PydistError(f"{message}, and {file} does not say which counts")
            # Whatever the index says, transformers and vLLM take the file that they read last.
            if _differ(first, tensor):
                raise PydistError(f"{message}, with different values; remove the stale one")
    return tensors


def _differ(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two stored tensors differ, as far as this machine has their files."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return True
    if not (os.path.exists(first.file) and os.path.exists(second.file)):
        return False
    with (
        translating_os_errors(Path(second.file)),
        open(first.file, "rb") as first_file,
        open(second.file, "rb") as second_file,
    ):
        first_file.seek(first.offset_bytes)
        second_file.seek(second.offset_bytes)
        for begin in range(0, first.nbytes, _COMPARED_BYTES):
            nbytes = min(_COMPARED_BYTES, first.nbytes - begin)
            if first_file.read(nbytes) != second_file.read(nbytes):
                return True
    return False


# The training state that `save_state` keeps in the same folder.


def current_state(folder: Path) -> Path | None:
    """The folder of the training state that was last committed to `folder`, if there is one."""
    names = file_names(folder)
    index: Path | None = None
    if POINTER in names:
        # It counts before a model's index, so that one rename can replace a model with a state.
        index = folder / POINTER
    elif any(".safetensors" in name for name in names):
        index = weights_file(folder, names, read_config(folder, names))
    if index is None or index.suffix != ".json":
        return None

    metadata = read_json(index).get("metadata")
    name = metadata.get(INDEX_KEY) if isinstance(metadata, dict) else None
    return path_inside(folder, name, index) if name else None


def read_listing(state: Path) -> StateListing:
    """The list of entries and digests in a training state's folder."""
    path = state / LISTING
    return parse_listing(read_file(path), str(path))
