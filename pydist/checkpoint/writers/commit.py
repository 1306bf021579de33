"""The three ways in which a save becomes its folder's checkpoint. Each is a `Commit`."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydist.checkpoint.formats.file_names import CONFIG, EXPLICIT_WEIGHTS, INDEX, SINGLE
from pydist.checkpoint.formats.training_state import INDEX_KEY, POINTER
from pydist.checkpoint.readers.huggingface import read_json, read_tensors, shard_files, weights_file
from pydist.checkpoint.storage.base import Commit, Storage
from pydist.checkpoint.storage.local import LocalStorage, file_names
from pydist.checkpoint.writers.aux_files import AuxFiles, with_quantization_of
from pydist.checkpoint.writers.temp_dir import TempDir
from pydist.core.errors import PydistError
from pydist.core.models.config import in_strict_json, stated_dtype, with_dtype
from pydist.core.models.spec import ModelSpec
from pydist.core.values import EMPTY

_OWN_FILE_NAME = re.compile(
    r"model-\d+-of-\d+(-\w{8})?\.safetensors|model-\w{8}\.safetensors\.index\.json"
)
"""The names that pydist gives to shards and to private indexes, with or without a save's token."""
_COPY_CHUNK_BYTES = 1 << 20


class NewCheckpoint(NamedTuple):
    """A model whose shards have been written, and all that is committed with them."""

    weight_map: Mapping[str, str]
    """The name of each tensor's shard."""
    total_bytes: int
    aux_files: AuxFiles
    model: ModelSpec
    """What the shards hold."""
    state: str | None = None
    """The name of a folder beside the shards, which becomes the checkpoint's training state."""
    carried: Mapping[str, Path] = EMPTY
    """Files to copy in from elsewhere, by their keys in the checkpoint."""


def model_commit(temp_dir: TempDir, checkpoint: NewCheckpoint) -> Commit:
    """The way to commit a model that the folder's file system allows."""
    if temp_dir.in_place:
        return InPlaceCommit(temp_dir.files, checkpoint)
    return RenameCommit(temp_dir, checkpoint)


class InPlaceCommit(Commit):
    """Commits a model whose shards were written straight into an empty folder.

    Readers take a folder of shards for a checkpoint only once it has an index, so that comes last.
    """

    def __init__(self, storage: Storage, checkpoint: NewCheckpoint) -> None:
        self._storage = storage
        self._checkpoint = checkpoint

    def prepare(self) -> None:
        checkpoint = self._checkpoint
        for key, source in checkpoint.carried.items():
            _copy_file(source, self._storage, key)
        files = small_files(
            checkpoint.weight_map,
            checkpoint.total_bytes,
            checkpoint.aux_files,
            checkpoint.model,
            checkpoint.state,
        )
        self._index = files.pop(INDEX)
        for name, data in files.items():
            self._storage.stage(name, [data])

    def switch(self) -> None:
        self._storage.stage(INDEX, [self._index])


class _Rename(NamedTuple):
    """One move out of the hidden folder."""

    temp_key: str
    """The file's key in the hidden folder."""
    final_key: str
    """The file's key in the checkpoint's folder."""


class RenameCommit(Commit):
    """Commits a model by renaming its files out of the hidden folder, over any old checkpoint.

    New shards get names that no old file has, and one rename then switches to them. That rename is
    of config.json, which for a moment names a private copy of the new index: the config, the index
    and a leftover model.safetensors could not otherwise change together. With no config, the rename
    of the index is the switch. Files that belong to neither checkpoint stay.
    """

    def __init__(self, temp_dir: TempDir, checkpoint: NewCheckpoint) -> None:
        self._temp_dir = temp_dir
        self._checkpoint = checkpoint
        self._temp = temp_dir.files
        self._folder = LocalStorage(temp_dir.folder)
        self._renames: list[_Rename] = []
        self._has_config = False
        self._obsolete_keys: set[str] = set()

    def prepare(self) -> None:
        """Write every file first, so that a full disk cannot stop the renames half-way."""
        checkpoint = self._checkpoint
        old_keys = _old_weight_files(self._folder.root)
        config = self._final_config()
        shard_names = self._final_shard_names()
        weight_map = {tensor: shard_names[name] for tensor, name in checkpoint.weight_map.items()}
        index = _index(weight_map, checkpoint.total_bytes, checkpoint.state)

        if checkpoint.state:
            self._renames.append(_Rename(checkpoint.state, checkpoint.state))
        # With no index, vLLM reads every safetensors file, and would mix old ones with new. So an
        # old model that has no index gets one before the new shards appear beside it.
        old_index = _index_of_lone_file(self._folder.root)
        if old_index:
            self._stage("guard", INDEX, _json_bytes(old_index))
        for name, final_name in shard_names.items():
            self._renames.append(_Rename(name, final_name))
        self._stage_aux_files()
        if config is not None:
            old_keys.add(self._stage_config(config, index))
        self._stage(INDEX, INDEX, _json_bytes(index))

        self._obsolete_keys = old_keys - {*shard_names.values(), *checkpoint.carried}

    def switch(self) -> None:
        for rename in self._renames:
            # A config or an index must not reach the disk before the files that it names.
            if rename.final_key in (CONFIG, INDEX):
                self._folder.sync()
            self._move(rename)
        self._folder.sync()

        # Once no old model.safetensors can win over the index, the config needs no private index.
        self._folder.unlink(SINGLE)
        if self._has_config:
            self._move(_Rename(CONFIG, CONFIG))
        self._folder.sync()

    def clean_up(self) -> None:
        for key in self._obsolete_keys:
            self._folder.unlink(key)

    def _final_config(self) -> dict[str, Any] | None:
        """The new config. If the model brings none, the folder's own stays, with the new dtype."""
        model = self._checkpoint.model
        config = json.loads(self._checkpoint.aux_files.config_json or "null")
        old_config_path = self._folder.root / CONFIG
        if config is None and old_config_path.exists():
            config = read_json(old_config_path)
            if stated_dtype(config):
                config = with_dtype(config, model.dtype)
        return with_quantization_of(config, model)

    def _final_shard_names(self) -> dict[str, str]:
        """Each written shard's final name. If any name is taken, all get this save's token."""
        names = dict.fromkeys(self._checkpoint.weight_map.values())
        if not any(os.path.lexists(self._folder.root / name) for name in names):
            return {name: name for name in names}
        ending = f"-{self._temp_dir.token}.safetensors"
        return {name: name.replace(".safetensors", ending) for name in names}

    def _stage(self, temp_key: str, final_key: str, data: bytes) -> None:
        """Write a file in the hidden folder, and add its move to those of the switch."""
        self._temp.stage(temp_key, [data])
        self._renames.append(_Rename(temp_key, final_key))

    def _stage_aux_files(self) -> None:
        for name, data in self._checkpoint.aux_files.as_bytes().items():
            self._stage(name, name, data)
        for key, source in self._checkpoint.carried.items():
            temp_key = f"carried/{key}"
            _copy_file(source, self._temp, temp_key)
            self._renames.append(_Rename(temp_key, key))
            self._folder.make_folder(os.path.dirname(key), parents=True)

    def _stage_config(self, config: Mapping[str, Any], index: Mapping[str, object]) -> str:
        """Write the config that switches, and the final one. Returns the private index's name."""
        final_config = {key: value for key, value in config.items() if key != EXPLICIT_WEIGHTS}
        private_index = f"model-{self._temp_dir.token}.safetensors.index.json"
        switching_config = {**final_config, EXPLICIT_WEIGHTS: private_index}
        self._stage(private_index, private_index, _json_bytes(index))
        self._stage("switch", CONFIG, _json_bytes(switching_config))
        self._temp.stage(CONFIG, [_json_bytes(final_config)])
        self._has_config = True
        return private_index

    def _move(self, rename: _Rename) -> None:
        self._folder.rename(f"{self._temp_dir.path.name}/{rename.temp_key}", rename.final_key)


class StateOnlyCommit(Commit):
    """Commits a training state that has no model, and removes any model that the folder held.

    There is no index to name the state's folder, so a pointer file does. Readers look at a pointer
    before an index, so its arrival is the switch.
    """

    def __init__(self, temp_dir: TempDir, state: str) -> None:
        self._temp_dir = temp_dir
        self._state = state
        self._folder = LocalStorage(temp_dir.folder)

    def _write_pointer(self) -> None:
        pointer = {"metadata": {INDEX_KEY: self._state}}
        self._temp_dir.files.stage(POINTER, [_json_bytes(pointer)])

    def prepare(self) -> None:
        if not self._temp_dir.in_place:
            self._write_pointer()

    def switch(self) -> None:
        if self._temp_dir.in_place:
            self._write_pointer()
            return
        for name in (self._state, POINTER):
            self._folder.rename(f"{self._temp_dir.path.name}/{name}", name)
            self._folder.sync()

    def clean_up(self) -> None:
        if self._temp_dir.in_place:  # The folder held no checkpoint.
            return
        for key in (INDEX, SINGLE, *_old_weight_files(self._folder.root)):
            self._folder.unlink(key)


def small_files(
    weight_map: Mapping[str, str],
    total_bytes: int,
    aux_files: AuxFiles,
    model: ModelSpec,
    state: str | None = None,
) -> dict[str, bytes]:
    """All that a new folder has beside its shards, by name. The index comes last."""
    files = aux_files.as_bytes()
    config = with_quantization_of(json.loads(aux_files.config_json or "null"), model)
    if config:
        files[CONFIG] = _json_bytes(config)
    files[INDEX] = _json_bytes(_index(weight_map, total_bytes, state))
    return files


def _index(weight_map: Mapping[str, str], total_bytes: int, state: str | None) -> dict[str, object]:
    """The contents of an index file, which also names the folder of any training state."""
    metadata: dict[str, object] = {"total_size": total_bytes}
    if state:
        metadata[INDEX_KEY] = state
    return {"metadata": metadata, "weight_map": dict(weight_map)}


def _index_of_lone_file(folder: Path) -> dict[str, object] | None:
    """An index for the model in a folder that has none. None if it needs none, or is unreadable."""
    with suppress(PydistError):
        names = file_names(folder)
        file = None if INDEX in names else weights_file(folder, names, None)
        if file is not None:
            tensors = read_tensors(file)
            weight_map = {name: Path(tensor.file).name for name, tensor in tensors.items()}
            return {"metadata": {}, "weight_map": weight_map}
    return None


def _old_weight_files(folder: Path) -> set[str]:
    """The keys of the shards that a folder's index lists, and of files that killed saves left."""
    keys = {path.name for path in folder.iterdir() if _OWN_FILE_NAME.fullmatch(path.name)}
    with suppress(PydistError):
        for path in set(shard_files(folder / INDEX).values()):
            if path.suffix == ".safetensors":
                keys.add(str(path.relative_to(folder)))
    return keys


def _copy_file(source: Path, storage: Storage, key: str) -> None:
    storage.make_folder(os.path.dirname(key), parents=True)
    with source.open("rb") as file:
        storage.stage(key, iter(partial(file.read, _COPY_CHUNK_BYTES), b""))


def _json_bytes(value: Mapping[str, object]) -> bytes:
    return json.dumps(in_strict_json(dict(value)), indent=2, sort_keys=True).encode() + b"\n"
