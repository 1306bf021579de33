"""A saved training state as `load_state` sees it, and the reader of pydist's own."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from pydist.core.errors import PydistError, some
from pydist.core.formats.training_state import LISTING, MODEL, Entry, Kind, listing_in
from pydist.shell.checkpoints.contents import Contents
from pydist.shell.checkpoints.folder import state_folder
from pydist.shell.checkpoints.readers import contents_of
from pydist.shell.stores.local import reading
from pydist.tensors.training.values import from_file, from_text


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
    moments: Mapping[str, Mapping[str, Contents]]
    """By module, and then by key."""
    records: Mapping[str, Mapping[str, Record]]
    """By module, and then by any name that its model knows."""
    scaler: Mapping[str, Any] | None = None


class Value(NamedTuple):
    read: Callable[[int], Any]
    """A rank's."""
    differs: bool = False
    """Whether the ranks had values of their own."""
    tensors: Contents | None = None
    """Its DTensors."""


class Saved(ABC):
    path: Path
    token = ""
    """Differs between two saves to one folder."""
    size = 1
    arrangement: str | None = None

    @abstractmethod
    def module(self, name: str, *, has_adapters: bool) -> Contents: ...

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

    def padding(self, rank: int) -> Mapping[Path, Mapping[str, Tensor]]:
        """By the folder of the tensors."""
        return {}

    def mark_loaded(self) -> None:  # noqa: B027
        """Note that this process has loaded the state, so that its next save may replace it."""


class Own(Saved):
    def __init__(self, path: Path, folder: Path) -> None:
        self.path, self._folder, self.token = path, folder, folder.name
        with reading(file := folder / LISTING):
            self._listing = listing_in(file.read_bytes(), str(file))
        self.size, self.arrangement = self._listing.size, self._listing.arrangement

    def _entry(self, name: str, kind: Kind) -> Entry:
        if (entry := self._listing.entries.get(name)) is None:
            raise PydistError(
                f"{self.path} has no {name!r}; it has {some(self._listing.entries, 12)}"
            )
        if entry.kind != kind:
            raise PydistError(f"{name!r} is a saved {entry.kind} in {self.path}, and no {kind}")
        return entry

    def _read(self, files: Sequence[str], rank: int, sharded: Mapping[str, Tensor]) -> Any:
        with reading(file := self._folder / files[rank % len(files)]):
            data = file.read_bytes()
        if not hashlib.sha256(data).hexdigest().startswith(file.stem):
            raise PydistError(f"{file} has been altered or cut short")
        return from_file(data, sharded)

    def _tensors(self, folder: str) -> Contents:
        with reading(path := self._folder / folder):
            path.stat()
        return contents_of(path)

    def _value(self, entry: Entry, sharded: Mapping[str, Tensor]) -> Value:
        return Value(lambda rank: self._read(entry.values, rank, sharded), len(entry.values) > 1)

    def module(self, name: str, *, has_adapters: bool) -> Contents:
        folder = self._entry(name, "module").tensors
        is_top = folder is None or (name == MODEL and not has_adapters)
        return contents_of(self.path) if is_top else self._tensors(folder or "")

    def optimizer(self, name: str, order: Order) -> SavedOptimizer:
        if (settings := (entry := self._entry(name, "optimizer")).settings) is None:
            raise PydistError(f"{self._folder / LISTING} has no settings for {name}")
        groups, scalars = (
            dict(enumerate(map(from_text, x))) for x in (settings.groups, settings.scalars)
        )
        return SavedOptimizer(
            settings.algorithms,
            {
                x: {key: self._tensors(at) for key, at in its.items()}
                for x, its in entry.moments.items()
            },
            {
                module: {x: Record([groups[a]], scalars[b]) for x, (a, b) in its.items()}
                for module, its in settings.parameters.items()
            },
            next(iter(self._read(entry.values, 0, {})), None),
        )

    def value(self, name: str, kind: Kind, now: object, sharded: Mapping[str, Tensor]) -> Value:
        entry = self._entry(name, kind)
        return self._value(entry, sharded)._replace(
            tensors=self._tensors(entry.tensors) if entry.tensors else None
        )

    def entries(self) -> dict[str, Kind]:
        return {name: entry.kind for name, entry in self._listing.entries.items()}

    def extras(self, name: str) -> Value:
        return self._value(self._entry(name, "module"), {})

    def padding(self, rank: int) -> Mapping[Path, Mapping[str, Tensor]]:
        found = self._read(self._listing.padding, rank, {})
        return {self._folder / name if name else self.path: its for name, its in found.items()}


def open_own(path: Path) -> Own | None:
    """The state that `save_state` last committed to a folder, if there is one."""
    folder = state_folder(path)
    return None if folder is None else Own(path, folder)
