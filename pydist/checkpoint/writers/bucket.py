"""A save to a bucket, where nothing can be renamed, but each file appears whole or not at all.

The ranks write straight to the final keys. Every shard has the save's token in its name, as the
training state's folder has, so nothing that an old checkpoint uses is touched. Readers see none of
it until one small file that names it is replaced: the index, the config or the pointer. That write
is made on the condition that the file is still as it was when the save began.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial

from pydist.checkpoint.formats.file_names import CONFIG, INDEX, SINGLE
from pydist.checkpoint.formats.training_state import POINTER, PREFIX
from pydist.checkpoint.storage.base import Commit
from pydist.checkpoint.storage.bucket import BucketStorage, VersionedFile
from pydist.checkpoint.storage.lease import SaveLease, leasing
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.writers.commit import (
    NewCheckpoint,
    NewState,
    Obsolete,
    OpenSave,
    SwitchingConfig,
    copy_file,
    final_config,
    index_bytes,
    index_of_lone_file,
    old_weight_files,
    pointer_bytes,
)
from pydist.checkpoint.writers.states import TEMP_DIR_PREFIX, state_folders, uncommitted_states
from pydist.checkpoint.writers.temp_dir import TempDir, new_hidden_folder
from pydist.core.errors import PydistError, abbreviate


class BucketSave:
    """What rank 0 keeps of a save to a bucket, from its beginning to its commit."""

    def __init__(self, temp_dir: TempDir, storage: BucketStorage, lease: SaveLease) -> None:
        self.temp_dir = temp_dir
        self.storage = storage
        self.lease = lease
        self.is_switching = False
        """Whether a write that commits the save has been sent, and so may have landed."""
        self.switches: dict[str, VersionedFile | None] = {}
        """The files that say what the folder holds, as this save has last seen or written them."""

    def begin(self) -> None:
        folder = self.temp_dir.folder
        # The hidden folder holds only a mark that this save's state is not yet committed.
        (self.temp_dir.path / INDEX).stage([b"{}"])
        names = [name for name in (CONFIG, INDEX, POINTER) if (folder / name).is_file()]
        found = self.storage.run_all([partial(self.storage.read_versioned, name) for name in names])
        self.switches = dict(zip(names, found, strict=True))

        # With no index, vLLM reads every safetensors file, and would mix old ones with new.
        old_index = index_of_lone_file(folder)
        if old_index is not None:
            self.replace(INDEX, old_index)

    def replace(self, name: str, data: bytes) -> None:
        """Write one of the files that say what the folder holds, unless another save has."""
        old = self.switches.get(name)
        if old is not None and old.data == data:
            return
        version = self.storage.swap(name, data, None if old is None else old.version)
        if version is None:
            raise PydistError(
                f"another process has written {self.storage.path(name)} during this save, so this "
                "one was not committed; save each run to a place of its own"
            )
        self.switches[name] = VersionedFile(data, version, datetime.now(UTC))

    def discard(self) -> None:
        """Remove what a failed save has written. What cannot be removed, the next save removes."""
        if self.is_switching:
            return
        storage = self.storage.hurried()
        token = self.temp_dir.token
        with suppress(PydistError):
            shards = [name for name in storage.files("") if name.endswith(f"-{token}.safetensors")]
            storage.remove_files([*shards, *storage.keys_under(PREFIX + token)])
            storage.remove(self.temp_dir.path.name)

    def commit(self, new: NewCheckpoint | NewState, obsolete: Obsolete) -> None:
        _BucketCommit(self, new, obsolete).run()


@contextmanager
def open_bucket_save(folder: StoredPath) -> Iterator[OpenSave]:
    """Take the lease of a bucket's folder, and begin a save there. Only rank 0 calls this."""
    storage = folder.as_storage()
    assert isinstance(storage, BucketStorage)
    with leasing(folder) as lease:
        temp_dir = TempDir(new_hidden_folder(folder), in_place=True)
        save = BucketSave(temp_dir, storage, lease)
        try:
            save.begin()
            yield OpenSave(temp_dir, save.commit)
        except BaseException:
            save.discard()
            raise


class _BucketCommit(Commit):
    """Commits a model, or a training state that has no model."""

    def __init__(self, save: BucketSave, new: NewCheckpoint | NewState, obsolete: Obsolete) -> None:
        self._save = save
        self._folder = save.temp_dir.folder
        self._new = new
        self._obsolete = obsolete

    def prepare(self) -> None:
        self._folder.refresh()
        self._names = self._folder.names(hidden=True)
        if isinstance(self._new, NewCheckpoint):
            missing = set(self._new.weight_map.values()) - set(self._names)
            if missing:
                raise PydistError(f"{self._folder} has lost {abbreviate(sorted(missing))}")
            self._config = final_config(self._folder, self._new)
        # What will be removed is listed before the lease is renewed. So none of it can belong to a
        # save that takes the lease over later.
        self._unused_keys = self._list_unused()
        self._save.lease.renew()

    def _list_unused(self) -> list[str]:
        """The keys of the files of the old checkpoint, and of those that killed saves have left."""
        new = self._new
        keys = old_weight_files(self._folder) | set(self._obsolete.files)
        if isinstance(new, NewCheckpoint):
            keys -= {*new.weight_map.values(), *new.carried}
        else:
            keys |= {INDEX, SINGLE} & set(self._names)
            keys -= set(new.exports)
            keys.update(new.exports.values())

        states = uncommitted_states(self._folder)
        if self._obsolete.states:
            states = state_folders(self._folder)
        for state in states:
            if state.name != new.state:
                keys.update(self._save.storage.keys_under(state.name))
        return sorted(keys)

    def switch(self) -> None:
        if isinstance(self._new, NewCheckpoint):
            self._switch_model(self._new)
        else:
            self._save.is_switching = True
            self._save.replace(POINTER, pointer_bytes(self._new.state))
            for name, written in self._new.exports.items():
                copy_file(self._folder / written, self._folder / name)

    def _switch_model(self, checkpoint: NewCheckpoint) -> None:
        save = self._save
        folder = self._folder
        for key, source in checkpoint.carried.items():
            copy_file(source, folder / key)
        for name, data in checkpoint.aux_files.as_bytes().items():
            (folder / name).stage([data])

        index = index_bytes(checkpoint.weight_map, checkpoint.total_bytes, checkpoint.state)
        config = None
        if self._config is not None:
            config = SwitchingConfig.of(self._config, save.temp_dir.token)
        save.is_switching = True
        if config is not None and self._needs_private_index(config):
            (folder / config.private_index).stage([index])
            self._unused_keys.append(config.private_index)
            save.replace(CONFIG, config.switching)
        elif config is not None:
            save.replace(CONFIG, config.final)
        save.replace(INDEX, index)

        # Readers take these before the index.
        winners = [SINGLE, POINTER] if self._obsolete.states else [SINGLE]
        save.storage.remove_files(name for name in winners if name in self._names)
        if config is not None:
            save.replace(CONFIG, config.final)

    def _needs_private_index(self, config: SwitchingConfig) -> bool:
        """Whether more than the index must change at once, as `RenameCommit` explains."""
        old_config = self._save.switches.get(CONFIG)
        if old_config is not None and old_config.data == config.final:
            return SINGLE in self._names
        return any(name.endswith(".index.json") or name == SINGLE for name in self._names)

    def clean_up(self) -> None:
        """The save has succeeded, even if the store now fails. The next one tidies up then."""
        marks = [f"{name}/{INDEX}" for name in self._names if name.startswith(TEMP_DIR_PREFIX)]
        with suppress(PydistError):
            self._save.storage.remove_files(self._unused_keys)
            # The marks go last, since they tell a killed save's state from a run's only one.
            self._save.storage.remove_files(marks)
