"""`SavedState`, which is all that `load_state` sees of a folder, and the reader of pydist's own.

To resume from another library's files, implement `SavedState`, and register it for the class of
their reader with `state_in`, as `foreign` does.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import singledispatch
from typing import Any, NamedTuple

from torch import Tensor

from pydist.checkpoint.formats.param_groups import SavedParam
from pydist.checkpoint.formats.training_state import (
    LISTING,
    MODEL,
    TOP_FOLDER,
    EntryKind,
    ListedEntry,
)
from pydist.checkpoint.readers.archives import parsing
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.readers.digests import checked_tensors
from pydist.checkpoint.readers.huggingface import (
    TrainingStateReader,
    current_state,
    read_header,
    read_listing,
)
from pydist.checkpoint.state.entries.generators import try_global_streams
from pydist.checkpoint.storage.base import StoreError
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.writers.states import kinds_listed, remember_state
from pydist.core.errors import PydistError, abbreviate
from pydist.core.models.names import SkipPatterns
from pydist.core.models.spec import ModelSpec
from pydist.shell.packing import unpack_file, unpack_text


class Loader(NamedTuple):
    """The rank that loads a state."""

    rank: int
    size: int
    """The number of ranks that load."""
    models: Mapping[str, ModelSpec]
    """The model of each live module, by the module's name."""
    skip: SkipPatterns
    """What the caller means not to load."""


class ParamOrder(NamedTuple):
    """A live optimizer's parameters, for files that only number theirs."""

    module: str
    """The entry that has the first of them."""
    groups: Sequence[Sequence[str]]
    """Their names, group by group."""


class SavedOptimizer(NamedTuple):
    """What was saved of an optimizer, by the names of its parameters."""

    algorithms: Sequence[str]
    """Empty if the files do not say."""
    moments: Mapping[str, Mapping[str, CheckpointReader]]
    """By module, and then by the moment's key."""
    params: Mapping[str, Mapping[str, SavedParam]]
    """By module, and then by any name that the module's model knows for the parameter."""
    scaler: Mapping[str, Any] | None = None
    """The state of the gradient scaler inside Megatron's optimizer."""


class SavedValue(NamedTuple):
    """Something that was saved rank by rank, and is read on demand."""

    read: Callable[[int], Any]
    """Gives what a rank saved. The rank is taken modulo the number of ranks that saved."""
    differs_by_rank: bool = False
    tensors: CheckpointReader | None = None
    """The DTensors in it, by their paths."""


class SavedState(ABC):
    """A saved training state. No method is collective, and none changes a live object.

    After `begin`, a load asks for its modules, then for its optimizers, objects and values, and
    then for the `entries` that are left. Asking for one that was not saved raises `PydistError`.

    Attributes:
        path: The folder that the user named.
        token: Differs between two saves to one folder, so that ranks can tell if they see the same.
        size: The number of ranks that saved it.
        arrangement: A digest of which part of the modules each of them had, if the files say.
        is_native: Whether `save_state` wrote it. Only then is each entry known to be complete, and
            does `entries` give the kinds that they really had.
    """

    path: StoredPath
    token = ""
    size = 1
    arrangement: str | None = None
    is_native = False

    def begin(self, loader: Loader) -> None:  # noqa: B027
        """Learn who loads. Files that do not say what their entries are may need to know."""

    @abstractmethod
    def module(self, name: str, *, has_adapters: bool) -> CheckpointReader:
        """A module's weights. `has_adapters` says whether the live module is a peft model."""

    @abstractmethod
    def optimizer(self, name: str, order: ParamOrder) -> SavedOptimizer:
        """An optimizer's state. `order` describes the live optimizer."""

    @abstractmethod
    def value(
        self, name: str, kind: EntryKind, live: object, sharded: Mapping[str, Tensor]
    ) -> SavedValue:
        """A plain value, or the state of an object or a generator.

        `live` is what it would replace. `sharded` has, by path, the tensors in `live` that may
        stand in for saved DTensors.
        """

    @abstractmethod
    def entries(self) -> dict[str, EntryKind]:
        """The saved entries. Those that have been asked for may be left out."""

    def extras(self, name: str) -> SavedValue:
        """What a module's `state_dict()` had outside its layout."""
        return SavedValue(lambda rank: {})

    def details(self, name: str) -> SavedValue | None:
        """What was saved of an entry besides its values and its tensors, if anything."""
        return None

    def generators(self) -> SavedValue | None:
        """The global random generators, if they were saved."""
        return None

    def arrangement_of(self, name: str) -> str | None:
        """A digest of which part of one module each rank had, if the files say."""
        return None

    def padding(self, rank: int) -> Mapping[StoredPath, Mapping[str, Tensor]]:
        """The trained padding that a rank saved, by the folder of the tensors that it pads."""
        return {}

    def mark_loaded(self) -> None:  # noqa: B027
        """Note that this process has loaded the state, so that its next save may replace it."""


class NativeState(SavedState):
    """A state that `save_state` wrote. All that it gives is of one save, and matches its digests.

    Files in the state's own folder can belong to no other save. Those of the top folder can, so
    they are mapped first, and count only if this state is still the current one afterwards.

    Args:
        path: The top folder.
        folder: The state's own folder, within that.
    """

    is_native = True

    def __init__(self, path: StoredPath, folder: StoredPath) -> None:
        self.path = path
        self.token = folder.name
        self._folder = folder
        self._readers: dict[str, CheckpointReader] = {}
        with self._reporting_replacement():
            self._listing = read_listing(folder)
        self.size = self._listing.size
        self.arrangement = self._listing.arrangement

    def module(self, name: str, *, has_adapters: bool) -> CheckpointReader:
        folder_name = self._entry(name, "module").tensors
        # A plain model takes the merged weights of a peft model that was saved.
        if folder_name is None or (name == MODEL and not has_adapters):
            folder_name = TOP_FOLDER
            digests = self._listing.digests
            if digests is not None and TOP_FOLDER not in digests:
                raise PydistError(
                    f"{self.path} has a peft model's adapters, and no merged model; load it into "
                    "a peft model that has the same adapters"
                )
        return self._tensors(folder_name)

    def optimizer(self, name: str, order: ParamOrder) -> SavedOptimizer:
        entry = self._entry(name, "optimizer")
        settings = entry.settings
        if settings is None:
            raise PydistError(f"{self._folder / LISTING} has no settings for {name}")

        moments = {}
        for module, folders in entry.moments.items():
            moments[module] = {key: self._tensors(folder) for key, folder in folders.items()}

        with parsing(self._folder / LISTING):
            groups = [_named_items(unpack_text(text)) for text in settings.groups]
            scalars = [_named_items(unpack_text(text)) for text in settings.scalars]
        params = {}
        for module, module_parameters in settings.parameters.items():
            distinct = {
                indices: SavedParam([groups[indices[0]]], scalars[indices[1]])
                for indices in set(module_parameters.values())
            }
            params[module] = {name: distinct[at] for name, at in module_parameters.items()}

        scaler_states = self._unpack_values(entry.values, 0, {})
        scaler = scaler_states[0] if scaler_states else None
        return SavedOptimizer(settings.algorithms, moments, params, scaler)

    def value(
        self, name: str, kind: EntryKind, live: object, sharded: Mapping[str, Tensor]
    ) -> SavedValue:
        entry = self._entry(name, kind)
        tensors = self._tensors(entry.tensors) if entry.tensors else None
        return self._value_in(entry.values, sharded)._replace(tensors=tensors)

    def entries(self) -> dict[str, EntryKind]:
        return kinds_listed(self._listing)

    def extras(self, name: str) -> SavedValue:
        return self._named_items_in(self._entry(name, "module").values)

    def details(self, name: str) -> SavedValue | None:
        entry = self._listing.entries.get(name)
        if entry is None or entry.details is None:
            return None
        return self._named_items_in(entry.details)

    def generators(self) -> SavedValue | None:
        files = self._listing.generators
        return tried_streams(self._named_items_in(files), self.path) if files else None

    def arrangement_of(self, name: str) -> str | None:
        entry = self._listing.entries.get(name)
        return entry.arrangement if entry else None

    def padding(self, rank: int) -> Mapping[StoredPath, Mapping[str, Tensor]]:
        by_folder_name = self._named_items_in(self._listing.padding).read(rank)
        return {self._path_of(name): padding for name, padding in by_folder_name.items()}

    def mark_loaded(self) -> None:
        remember_state(self.token, self._listing)

    def _entry(self, name: str, kind: EntryKind) -> ListedEntry:
        entry = self._listing.entries.get(name)
        if entry is None:
            raise PydistError(
                f"{self.path} has no {name!r}; it has {abbreviate(self._listing.entries, 12)}"
            )
        if entry.kind != kind:
            raise PydistError(f"{name!r} is a saved {entry.kind} in {self.path}, and no {kind}")
        return entry

    def _value_in(self, files: Sequence[str], sharded: Mapping[str, Tensor]) -> SavedValue:
        def read(rank: int) -> Any:
            return self._unpack_values(files, rank, sharded)

        return SavedValue(read, differs_by_rank=len(files) > 1)

    def _named_items_in(self, files: Sequence[str]) -> SavedValue:
        """A value of pydist's own making, which is a mapping by names."""
        saved = self._value_in(files, {})

        def read(rank: int) -> dict[str, Any]:
            value = saved.read(rank)
            with parsing(self._folder / files[rank % len(files)]):
                return _named_items(value)

        return saved._replace(read=read)

    def _unpack_values(self, files: Sequence[str], rank: int, sharded: Mapping[str, Tensor]) -> Any:
        """Unpack a rank's file of values, after checking it against the digest in its name."""
        file = self._folder / files[rank % len(files)]
        with self._reporting_replacement():
            # The file has no limit, so it is read only if it is as long as its header says.
            try:
                read_header(file)
            except PydistError as error:
                if isinstance(error, StoreError) or not file.exists():
                    raise
                raise PydistError(f"{file} has been altered or cut short") from error
            data = file.read_bytes(file.size())
        if not hashlib.sha256(data).hexdigest().startswith(file.stem):
            raise PydistError(f"{file} has been altered or cut short")
        with parsing(file):
            return unpack_file(data, sharded)

    def _path_of(self, folder_name: str) -> StoredPath:
        return self.path if folder_name == TOP_FOLDER else self._folder / folder_name

    def _tensors(self, folder_name: str) -> CheckpointReader:
        """Open one of the state's folders of tensors, once."""
        if folder_name in self._readers:
            return self._readers[folder_name]

        folder = self._path_of(folder_name)
        digests = None
        if self._listing.digests is not None:
            if folder_name not in self._listing.digests:
                raise PydistError(f"the training state in {self.path} has no tensors in {folder}")
            digests = self._listing.digests[folder_name]

        with self._reporting_replacement():
            reader = checked_tensors(folder, digests, self._folder)
        if folder_name == TOP_FOLDER and self._is_replaced():
            raise _replaced_error(self.path)
        self._readers[folder_name] = reader
        return reader

    def _is_replaced(self) -> bool:
        self.path.refresh()
        return current_state(self.path) != self._folder

    @contextmanager
    def _reporting_replacement(self) -> Iterator[None]:
        """Report a file that another save has just removed as that, and not as damage."""
        try:
            yield
        except (PydistError, OSError) as error:
            if self._is_replaced():
                raise _replaced_error(self.path) from error
            raise


def tried_streams(saved: SavedValue, folder: StoredPath) -> SavedValue:
    """The saved global generators, whose every read refuses states that could not be set."""

    def read(rank: int) -> Any:
        streams = saved.read(rank)
        with parsing(folder):
            try_global_streams(streams)
        return streams

    return saved._replace(read=read)


def _named_items(value: object) -> dict[str, Any]:
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise PydistError("it has something else in the place of a mapping by names")
    return value


def _replaced_error(path: StoredPath) -> PydistError:
    return PydistError(
        f"another save replaced the training state in {path} while it was being loaded; "
        "nothing has been written, so load it again"
    )


@singledispatch
def state_in(reader: CheckpointReader) -> SavedState | None:
    """The training state that a reader's files hold, or None if they hold only a model."""
    return None


@state_in.register
def _native_state_in(reader: TrainingStateReader) -> SavedState:
    return NativeState(reader.path, reader.folder)
