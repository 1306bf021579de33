"""A saved training state as `load_state` sees it, and the reader of pydist's own."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from pydist.checkpoint.digests import checked_tensors
from pydist.checkpoint.formats.training_state import LISTING, MODEL, Entry, Kind
from pydist.checkpoint.readers.contents import CheckpointReader
from pydist.checkpoint.states import (
    current_state,
    kinds_listed,
    read_listing,
    remember_state,
)
from pydist.checkpoint.storage.local import reading
from pydist.core.errors import PydistError, some
from pydist.shell.packing import from_file, from_text


class Record(NamedTuple):
    """What was saved for a parameter, besides its moments."""

    groups: Sequence[Mapping[str, Any]]
    """Its group's settings. Several, where the files do not say which it was in."""
    scalars: Mapping[str, Any]


class Order(NamedTuple):
    """A live optimizer's parameters, for files that do not say whose they are."""

    module: str
    groups: Sequence[Sequence[str]]


class SavedOptimizer(NamedTuple):
    algorithms: Sequence[str]
    """Empty where the files do not say."""
    moments: Mapping[str, Mapping[str, CheckpointReader]]
    """By module, and then by key."""
    records: Mapping[str, Mapping[str, Record]]
    """By module, and then by any name that its model knows."""
    scaler: Mapping[str, Any] | None = None


class Value(NamedTuple):
    read: Callable[[int], Any]
    """A rank's."""
    differs: bool = False
    """Whether the ranks had values of their own."""
    tensors: CheckpointReader | None = None
    """Its DTensors."""


class Saved(ABC):
    path: Path
    token = ""
    """Differs between two saves to one folder."""
    size = 1
    arrangement: str | None = None

    @abstractmethod
    def module(self, name: str, *, has_adapters: bool) -> CheckpointReader: ...

    @abstractmethod
    def optimizer(self, name: str, order: Order) -> SavedOptimizer: ...

    @abstractmethod
    def value(self, name: str, kind: Kind, now: object, sharded: Mapping[str, Tensor]) -> Value:
        """`now` is what it would replace, and `sharded` the DTensors in that."""

    @abstractmethod
    def entries(self) -> dict[str, Kind]:
        """At least those that have not been asked for."""

    def extras(self, name: str) -> Value:
        """What a module's `state_dict()` had outside its layout."""
        return Value(lambda rank: {})

    def details(self, name: str) -> Value | None:
        """What was saved of an entry besides its values and its tensors, if anything."""
        return None

    def generators(self) -> Value | None:
        """The global random generators, if they were saved."""
        return None

    def arrangement_of(self, name: str) -> str | None:
        """A digest of what each rank had of a module, if the files say."""
        return None

    def padding(self, rank: int) -> Mapping[Path, Mapping[str, Tensor]]:
        """By the folder of the tensors."""
        return {}

    def mark_loaded(self) -> None:  # noqa: B027
        """Note that this process has loaded the state, so that its next save may replace it."""


class Own(Saved):
    """A state that `save_state` wrote. All that it gives is of one save, and matches its digests.

    Files in the state's own folder can belong to no other save. The model at the top can, so its
    files are mapped first, and count only if this state is still the current one afterwards.
    """

    def __init__(self, path: Path, folder: Path) -> None:
        self.path = path
        self.token = folder.name
        self._folder = folder
        self._opened: dict[str, CheckpointReader] = {}
        with self._naming_a_replacement():
            self._listing = read_listing(folder)
        self.size = self._listing.size
        self.arrangement = self._listing.arrangement

    @contextmanager
    def _naming_a_replacement(self) -> Iterator[None]:
        """A file that another save has just removed is not to be called missing or damaged."""
        try:
            yield
        except (PydistError, OSError) as error:
            if current_state(self.path) != self._folder:
                raise _replaced(self.path) from error
            raise

    def _entry(self, name: str, kind: Kind) -> Entry:
        entry = self._listing.entries.get(name)
        if entry is None:
            raise PydistError(
                f"{self.path} has no {name!r}; it has {some(self._listing.entries, 12)}"
            )
        if entry.kind != kind:
            raise PydistError(f"{name!r} is a saved {entry.kind} in {self.path}, and no {kind}")
        return entry

    def _read(self, files: Sequence[str], rank: int, sharded: Mapping[str, Tensor]) -> Any:
        file = self._folder / files[rank % len(files)]
        with self._naming_a_replacement(), reading(file):
            data = file.read_bytes()
        if not hashlib.sha256(data).hexdigest().startswith(file.stem):
            raise PydistError(f"{file} has been altered or cut short")
        return from_file(data, sharded)

    def _tensors(self, name: str) -> CheckpointReader:
        """Those of one of the state's folders, or with the name "" the model at the top."""
        if name in self._opened:
            return self._opened[name]
        folder = self._folder / name if name else self.path
        all_digests = self._listing.digests
        if all_digests is not None and name not in all_digests:
            raise PydistError(f"the training state in {self.path} has no tensors in {folder}")
        digests = None if all_digests is None else all_digests[name]

        with self._naming_a_replacement():
            contents = checked_tensors(folder, digests, self._folder)
        if not name and current_state(self.path) != self._folder:
            raise _replaced(self.path)
        self._opened[name] = contents
        return contents

    def _value(self, files: Sequence[str], sharded: Mapping[str, Tensor]) -> Value:
        return Value(lambda rank: self._read(files, rank, sharded), differs=len(files) > 1)

    def module(self, name: str, *, has_adapters: bool) -> CheckpointReader:
        folder = self._entry(name, "module").tensors
        if folder is None or (name == MODEL and not has_adapters):
            return self._tensors("")
        return self._tensors(folder)

    def optimizer(self, name: str, order: Order) -> SavedOptimizer:
        entry = self._entry(name, "optimizer")
        settings = entry.settings
        if settings is None:
            raise PydistError(f"{self._folder / LISTING} has no settings for {name}")

        moments = {}
        for module, folders in entry.moments.items():
            moments[module] = {key: self._tensors(folder) for key, folder in folders.items()}

        groups = [from_text(text) for text in settings.groups]
        scalars = [from_text(text) for text in settings.scalars]
        records: dict[str, dict[str, Record]] = {}
        for module, parameters in settings.parameters.items():
            records[module] = {
                parameter: Record([groups[group_number]], scalars[scalars_number])
                for parameter, (group_number, scalars_number) in parameters.items()
            }

        scalers = self._read(entry.values, 0, {})
        return SavedOptimizer(settings.algorithms, moments, records, next(iter(scalers), None))

    def value(self, name: str, kind: Kind, now: object, sharded: Mapping[str, Tensor]) -> Value:
        entry = self._entry(name, kind)
        tensors = self._tensors(entry.tensors) if entry.tensors else None
        return self._value(entry.values, sharded)._replace(tensors=tensors)

    def entries(self) -> dict[str, Kind]:
        return kinds_listed(self._listing)

    def extras(self, name: str) -> Value:
        return self._value(self._entry(name, "module").values, {})

    def details(self, name: str) -> Value | None:
        entry = self._listing.entries.get(name)
        return self._value(entry.details, {}) if entry and entry.details else None

    def generators(self) -> Value | None:
        files = self._listing.generators
        return self._value(files, {}) if files else None

    def arrangement_of(self, name: str) -> str | None:
        entry = self._listing.entries.get(name)
        return entry.arrangement if entry else None

    def padding(self, rank: int) -> Mapping[Path, Mapping[str, Tensor]]:
        found = self._read(self._listing.padding, rank, {})
        return {self._folder / name if name else self.path: its for name, its in found.items()}

    def mark_loaded(self) -> None:
        remember_state(self.token, self._listing)


def _replaced(path: Path) -> PydistError:
    return PydistError(
        f"another save replaced the training state in {path} while it was being loaded; "
        "nothing has been written, so load it again"
    )


def open_own(path: Path) -> Own | None:
    """The state that `save_state` last committed to a folder, if there is one."""
    folder = current_state(path)
    return None if folder is None else Own(path, folder)
