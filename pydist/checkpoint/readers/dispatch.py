"""Finds the reader for a checkpoint. The first of them is here: safetensors."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from pydist.checkpoint.formats.checkpoint import Stored, headers_in
from pydist.checkpoint.formats.versions import MANIFESTS
from pydist.checkpoint.readers.contents import CheckpointReader
from pydist.checkpoint.readers.dcp import read_dcp
from pydist.checkpoint.readers.folder import (
    CONFIG,
    INDEX,
    SINGLE,
    PathLike,
    file_names,
    read_folder,
)
from pydist.checkpoint.readers.hub import local_path, locate
from pydist.checkpoint.readers.published import Published
from pydist.checkpoint.readers.stamps import changed_files, stamps_for, stamps_in
from pydist.checkpoint.readers.torch_dist import read_torch_dist
from pydist.checkpoint.readers.verl import read_verl
from pydist.checkpoint.storage.history import History, is_url, store_at
from pydist.checkpoint.storage.pending import wait_before_reading
from pydist.checkpoint.storage.store import Storage
from pydist.core.errors import PydistError
from pydist.core.layouts.kinds.unsharded import Reading
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import SCALE
from pydist.core.models.spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

ATTEMPTS = 3
"""How often a folder is read, if a save lands in it each time."""


@dataclass(frozen=True, eq=False)
class _Safetensors(CheckpointReader):
    stored: Mapping[str, Stored]

    def source(self, reading: Reading, ranks: Iterable[int]) -> "tuple[Layout, dict[str, Tensor]]":
        from pydist.reshard.executor.unsharded import source_of

        return source_of(self.whole(), reading, ranks)

    def whole(self) -> "Mapping[str, Tensor]":
        from pydist.checkpoint.readers.mapping import mapped

        return mapped(self.stored)

    def done_with(self, tensors: "Mapping[str, Tensor]") -> None:
        from pydist.copy.storage import forget

        for name, tensor in tensors.items():
            if not name.endswith(SCALE):  # That may have been widened, into memory of our own.
                forget(tensor)


def of_safetensors(
    config: dict[str, object] | None, stored: Mapping[str, Stored] | None
) -> CheckpointReader:
    files = frozenset(Path(tensor.file) for tensor in (stored or {}).values())
    return _Safetensors(config, None if stored is None else headers_in(stored), files, stored or {})


Reader: TypeAlias = Callable[[Path, ModelSpec | None], CheckpointReader | None]
"""It gets a folder and any model that the caller knows, and returns None for another format."""
READERS: list[Reader] = [read_torch_dist, read_dcp, read_verl]


def _read(path: Path, model: ModelSpec | None) -> CheckpointReader:
    """Where a folder has several formats, what `from_pretrained` would open counts.

    Any other safetensors file beside another library's checkpoint is only a side file.
    """
    if path.is_dir() and not {SINGLE, INDEX}.intersection(file_names(path)):
        for read in READERS:
            if (contents := read(path, model)) is not None:
                return contents
    return of_safetensors(*read_folder(path))


def contents_of(
    path: Path, model: ModelSpec | None = None, *, allow_different: Collection[str] = ()
) -> CheckpointReader:
    """The checkpoint at a path, whose config and headers are all of one save."""
    folder = path if path.is_dir() else path.parent
    for _ in range(ATTEMPTS):
        before = stamps_in(folder)
        try:
            contents = _read(path, model)
        except PydistError:
            if stamps_in(folder) == before:
                raise
            continue
        stamps = stamps_for(contents.files, before)
        if not changed_files(stamps):
            return replace(contents, stamps=stamps).checked(allow_different)
    raise PydistError(
        f"{path} keeps changing while it is read, as another process saves there; try again, or "
        "save each step to a folder of its own"
    )


def holds_checkpoint(store: Storage) -> bool:
    return any(name.endswith(".safetensors") for name in store.files(""))


def published(place: PathLike, revision: int | str | None) -> Published | None:
    """None unless it is a URL, or a folder in which versions have been published."""
    if not is_url(place) and not os.path.isdir(Path(place).expanduser() / MANIFESTS):
        return None
    history = History(store := store_at(place))
    if holds_checkpoint(store):
        if history.numbers:
            raise PydistError(f"{place} has both published versions and a checkpoint; move one")
        if not is_url(place):
            return None
    return Published.of(history, history.find(revision))


class Opened(NamedTuple):
    """A checkpoint that a user has named, and where it was found."""

    contents: CheckpointReader
    path: Path | None
    """Its folder or file on this machine. A published version has none."""
    place: str
    """The user's name for it, in one spelling."""
    revision: str | None
    """The published version or the hub's commit, which gives these very contents again."""

    @property
    def is_lone(self) -> bool:
        """Whether one file was named, so that its neighbours may belong to another model."""
        return self.path is not None and not self.path.is_dir() and self.path.name != CONFIG


def open_checkpoint(
    name: PathLike,
    model: ModelSpec | None,
    *,
    revision: int | str | None,
    entry: str | None,
    allow_different: Collection[str],
    also: Sequence[str] = (),
    but: Sequence[str] = (),
    only_headers: bool = False,
) -> Opened:
    """Open a folder, a file, a hub name or a place. `also` and `but` are as for `locate`.

    `only_headers` says that no tensor will be read, so that torch need not be imported.
    """
    wait_before_reading(name)
    if version := published(name, revision):
        store = version.history.store
        place = store.name if is_url(name) else os.path.realpath(store.name)
        opened = Opened(version, None, place, str(version.manifest.version))
    elif path := local_path(name, revision):
        contents = contents_of(path, model, allow_different=allow_different)
        if not only_headers:
            from pydist.checkpoint.digests import with_states_digests

            contents = with_states_digests(contents, path)
        # Links are left unresolved, so that one called `latest` stays one place as it moves on.
        opened = Opened(contents, path, os.path.abspath(path), None)
    else:
        snapshot = locate(name, revision=revision, also=also, but=but)
        contents = contents_of(snapshot, model, allow_different=allow_different)
        opened = Opened(contents, snapshot, str(name), snapshot.name)
    return opened if entry is None else opened._replace(contents=opened.contents.entry(entry))
