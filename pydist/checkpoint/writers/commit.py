"""How a save becomes its folder's checkpoint: the files that say so, and the commits on a disk."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic_core import to_json

from pydist.checkpoint.formats.file_names import CONFIG, EXPLICIT_WEIGHTS, INDEX, SINGLE
from pydist.checkpoint.formats.training_state import INDEX_KEY, POINTER
from pydist.checkpoint.readers.huggingface import read_json, read_tensors, shard_files, weights_file
from pydist.checkpoint.storage.base import Commit, ignoring_damage
from pydist.checkpoint.storage.local import LocalStorage
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.writers.aux_files import AuxFiles, with_quantization_of
from pydist.checkpoint.writers.states import remove_states
from pydist.checkpoint.writers.temp_dir import TempDir
from pydist.core.models.config import in_strict_json, stated_dtype, with_dtype
from pydist.core.models.spec import ModelSpec
from pydist.core.values import EMPTY

_OWN_FILE_NAME = re.compile(
    r"model-\d+-of-\d+(-\w{8})?\.safetensors|model-\w{8}\.safetensors\.index\.json"
)
"""The names that pydist gives to shards and to private indexes, with or without a save's token."""
_COPY_CHUNK_BYTES = 8 << 20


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
    carried: Mapping[str, StoredPath] = EMPTY
    """Files to copy in from elsewhere, by their keys in the checkpoint."""


class NewState(NamedTuple):
    """A training state that has no model at its top."""

    state: str
    """The name of its folder."""
    exports: Mapping[str, str] = EMPTY
    """Files for other programs to open, such as an adapter's. By the name that each is to have, the
    one under which it has been written beside the state's folder. They follow the switch."""


class Obsolete(NamedTuple):
    """What goes with the old checkpoint, besides its weights."""

    files: Collection[str] = ()
    states: bool = False
    """Whether the folder's training states go."""


class OpenSave(NamedTuple):
    """A save that rank 0 has begun, and that keeps other saves out of its folder."""

    temp_dir: TempDir
    commit: Callable[[NewCheckpoint | NewState, Obsolete], None]


def commit_on_disk(temp_dir: TempDir, new: NewCheckpoint | NewState, obsolete: Obsolete) -> None:
    """Commit in the way that the folder's file system allows."""
    if isinstance(new, NewState):
        StateOnlyCommit(temp_dir, new).run()
    elif temp_dir.in_place:
        InPlaceCommit(temp_dir.files, new).run()
    else:
        RenameCommit(temp_dir, new).run()

    for name in obsolete.files:
        (temp_dir.folder / name).unlink()
    if obsolete.states:
        remove_states(temp_dir.folder, but=new.state, keeps_pointer=isinstance(new, NewState))


class SwitchingConfig(NamedTuple):
    """A new config in its two forms. `RenameCommit` explains why there are two."""

    private_index: str
    """The name of the copy of the new index that the first form names."""
    switching: bytes
    final: bytes

    @classmethod
    def of(cls, config: Mapping[str, Any], token: str) -> Self:
        final = {key: value for key, value in config.items() if key != EXPLICIT_WEIGHTS}
        private_index = f"model-{token}.safetensors.index.json"
        switching = {**final, EXPLICIT_WEIGHTS: private_index}
        return cls(private_index, _json_bytes(switching), _json_bytes(final))


class InPlaceCommit(Commit):
    """Commits a model whose shards were written straight into an empty folder.

    Readers take a folder of shards for a checkpoint only once it has an index, so that comes last.
    """

    def __init__(self, folder: StoredPath, checkpoint: NewCheckpoint) -> None:
        self._folder = folder
        self._checkpoint = checkpoint

    def prepare(self) -> None:
        checkpoint = self._checkpoint
        for key, source in checkpoint.carried.items():
            copy_file(source, self._folder / key)
        files = small_files(
            checkpoint.weight_map,
            checkpoint.total_bytes,
            checkpoint.aux_files,
            checkpoint.model,
            checkpoint.state,
        )
        self._index = files.pop(INDEX)
        for name, data in files.items():
            (self._folder / name).stage([data])

    def switch(self) -> None:
        (self._folder / INDEX).stage([self._index])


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
        self._folder = LocalStorage(Path(temp_dir.folder))
        self._renames: list[_Rename] = []
        self._has_config = False
        self._obsolete_keys: set[str] = set()

    def prepare(self) -> None:
        """Write every file first, so that a full disk cannot stop the renames half-way."""
        checkpoint = self._checkpoint
        old_keys = old_weight_files(self._temp_dir.folder)
        config = final_config(self._temp_dir.folder, checkpoint)
        shard_names = self._final_shard_names()
        weight_map = {tensor: shard_names[name] for tensor, name in checkpoint.weight_map.items()}
        index = index_bytes(weight_map, checkpoint.total_bytes, checkpoint.state)

        # With no index, vLLM reads every safetensors file, and would mix old ones with new. So an
        # old model that has no index gets one before the new shards appear beside it.
        old_index = index_of_lone_file(self._temp_dir.folder)
        if old_index:
            self._stage("guard", INDEX, old_index)
        for name, final_name in shard_names.items():
            self._renames.append(_Rename(name, final_name))
        self._stage_aux_files()
        if config is not None:
            old_keys.add(self._stage_config(config, index))
        self._stage(INDEX, INDEX, index)

        self._obsolete_keys = old_keys - {*shard_names.values(), *checkpoint.carried}

    def switch(self) -> None:
        state = self._checkpoint.state
        if state:
            self._folder.move_folder(f"{self._temp_dir.path.name}/{state}", state)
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

    def _final_shard_names(self) -> dict[str, str]:
        """Each written shard's final name. If any name is taken, all get this save's token."""
        names = dict.fromkeys(self._checkpoint.weight_map.values())
        if not any(os.path.lexists(self._folder.root / name) for name in names):
            return {name: name for name in names}
        ending = f"-{self._temp_dir.token}.safetensors"
        return {name: name.replace(".safetensors", ending) for name in names}

    def _stage(self, temp_key: str, final_key: str, data: bytes) -> None:
        """Write a file in the hidden folder, and add its move to those of the switch."""
        (self._temp / temp_key).stage([data])
        self._renames.append(_Rename(temp_key, final_key))

    def _stage_aux_files(self) -> None:
        for name, data in self._checkpoint.aux_files.as_bytes().items():
            self._stage(name, name, data)
        for key, source in self._checkpoint.carried.items():
            temp_key = f"carried/{key}"
            copy_file(source, self._temp / temp_key)
            self._renames.append(_Rename(temp_key, key))
            self._folder.make_folder(os.path.dirname(key), parents=True)

    def _stage_config(self, config: Mapping[str, Any], index: bytes) -> str:
        """Write the config that switches, and the final one. Returns the private index's name."""
        forms = SwitchingConfig.of(config, self._temp_dir.token)
        self._stage(forms.private_index, forms.private_index, index)
        self._stage("switch", CONFIG, forms.switching)
        (self._temp / CONFIG).stage([forms.final])
        self._has_config = True
        return forms.private_index

    def _move(self, rename: _Rename) -> None:
        self._folder.rename(f"{self._temp_dir.path.name}/{rename.temp_key}", rename.final_key)


class StateOnlyCommit(Commit):
    """Commits a training state that has no model, and removes any model that the folder held.

    There is no index to name the state's folder, so a pointer file does. Readers look at a pointer
    before an index, so its arrival is the switch.
    """

    def __init__(self, temp_dir: TempDir, new: NewState) -> None:
        self._temp_dir = temp_dir
        self._state = new.state
        self._exports = new.exports
        self._folder = LocalStorage(Path(temp_dir.folder))

    def _write_pointer(self) -> None:
        (self._temp_dir.files / POINTER).stage([pointer_bytes(self._state)])

    def prepare(self) -> None:
        if not self._temp_dir.in_place:
            self._write_pointer()

    def switch(self) -> None:
        if self._temp_dir.in_place:
            self._write_pointer()
            folder = self._temp_dir.files
            for name, written in self._exports.items():
                copy_file(folder / written, folder / name)
                (folder / written).unlink()
            return
        hidden = self._temp_dir.path.name
        self._folder.move_folder(f"{hidden}/{self._state}", self._state)
        self._folder.sync()
        self._folder.rename(f"{hidden}/{POINTER}", POINTER)
        for name, written in self._exports.items():
            self._folder.rename(f"{hidden}/{written}", name)
        self._folder.sync()

    def clean_up(self) -> None:
        if self._temp_dir.in_place:  # The folder held no checkpoint.
            return
        old_keys = old_weight_files(self._temp_dir.folder).difference(self._exports)
        for key in (INDEX, SINGLE, *old_keys):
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
    files[INDEX] = index_bytes(weight_map, total_bytes, state)
    return files


def final_config(folder: StoredPath, checkpoint: NewCheckpoint) -> dict[str, Any] | None:
    """The new config. If the model brings none, the folder's own stays, with the new dtype."""
    config = json.loads(checkpoint.aux_files.config_json or "null")
    if config is None and (folder / CONFIG).exists():
        config = read_json(folder / CONFIG)
        if stated_dtype(config):
            config = with_dtype(config, checkpoint.model.dtype)
    return with_quantization_of(config, checkpoint.model)


def index_bytes(weight_map: Mapping[str, str], total_bytes: int, state: str | None) -> bytes:
    """The contents of an index file, which also names the folder of any training state."""
    metadata: dict[str, object] = {"total_size": total_bytes}
    if state:
        metadata[INDEX_KEY] = state
    index = {"metadata": metadata, "weight_map": dict(sorted(weight_map.items()))}
    return to_json(index, indent=2, ensure_ascii=True) + b"\n"  # json.dumps indents slowly.


def pointer_bytes(state: str) -> bytes:
    """The contents of the file that names the folder of a training state with no model."""
    return _json_bytes({"metadata": {INDEX_KEY: state}})


def index_of_lone_file(folder: StoredPath) -> bytes | None:
    """An index for the model in a folder that has none. None if it needs none, or is unreadable."""
    with ignoring_damage():
        names = folder.names()
        file = None if INDEX in names or POINTER in names else weights_file(folder, names, None)
        if file is not None:
            tensors = read_tensors(file)
            weight_map = {name: tensor.file.name for name, tensor in tensors.items()}
            return _json_bytes({"metadata": {}, "weight_map": weight_map})
    return None


def old_weight_files(folder: StoredPath) -> set[str]:
    """The keys of the shards that a folder's index lists, and of files that killed saves left."""
    keys = {name for name in folder.names() if _OWN_FILE_NAME.fullmatch(name)}
    with ignoring_damage():
        for path in shard_files(folder / INDEX):
            if path.suffix == ".safetensors":
                keys.add(path.relative_to(folder))
    return keys


def copy_file(source: StoredPath, target: StoredPath) -> None:
    """Copy a file of any size, from any storage to any."""
    target.parent.make_folder(parents=True)
    target.stage(_chunks_of(source))


def _chunks_of(path: StoredPath) -> Iterator[bytes]:
    """A file's bytes, from a generator, so that a failed write is not blamed on this file."""
    with path.open() as file:
        for offset in range(0, file.nbytes, _COPY_CHUNK_BYTES):
            yield file.read(offset, _COPY_CHUNK_BYTES)


def _json_bytes(value: Mapping[str, object]) -> bytes:
    return json.dumps(in_strict_json(dict(value)), indent=2, sort_keys=True).encode() + b"\n"
