"""The one place that decides what a name holds, and gives its `CheckpointReader`.

`open_checkpoint` first finds the storage. A URL, or a folder that has manifests, holds published
versions. Any other name is a local path, or else a hub model, which is downloaded. Then the rows of
`READERS` are tried on the folder, in order.
"""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

from pydist.checkpoint.formats.file_names import CONFIG
from pydist.checkpoint.formats.versions import MANIFESTS
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.readers.dcp import read_dcp
from pydist.checkpoint.readers.huggingface import (
    SafetensorsReader,
    read_folder,
    read_hub_headers,
    read_huggingface,
)
from pydist.checkpoint.readers.megatron import read_megatron
from pydist.checkpoint.readers.published import PublishedReader
from pydist.checkpoint.readers.verl import read_verl
from pydist.checkpoint.storage.base import PathLike, Storage
from pydist.checkpoint.storage.history import VersionHistory
from pydist.checkpoint.storage.local import LocalStorage
from pydist.checkpoint.storage.lookup import is_url, local_path, open_hub_model, open_storage
from pydist.checkpoint.storage.pending import wait_before_reading
from pydist.checkpoint.storage.stamps import changed_files, stamps_for, stamps_in
from pydist.core.errors import PydistError
from pydist.core.models.spec import ModelSpec

ATTEMPTS = 3
"""How often a folder is read, if a save lands in it each time."""

FolderReader: TypeAlias = Callable[[LocalStorage, ModelSpec | None], CheckpointReader | None]
"""Takes a folder and any model that the caller knows. It returns None for another format."""

READERS: list[FolderReader] = [
    # Where a folder has several formats, what `from_pretrained` would open counts.
    read_huggingface,
    # Megatron's folders are DCP folders too, so its row comes first.
    read_megatron,
    read_dcp,
    read_verl,
]
"""The formats of a folder. Add a row here for a new one."""


class OpenedCheckpoint(NamedTuple):
    """A checkpoint that a user has named, and where it was found."""

    contents: CheckpointReader
    path: Path | None
    """Its folder or file on this machine. A published version has none."""
    place: str
    """The user's name for it, in one spelling."""
    revision: str | None
    """The published version or the hub's commit, which gives these very contents again."""

    @property
    def folder(self) -> Path | None:
        """The folder that it is, or that its file is in."""
        if self.path is None or self.path.is_dir():
            return self.path
        return self.path.parent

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
) -> OpenedCheckpoint:
    """Open a folder, a file, a hub model or a published version.

    Args:
        name: What the user has given.
        model: The caller's model, for a format whose files do not describe theirs.
        revision: A published version, or a hub model's branch, tag or commit.
        entry: Which module, where the checkpoint has several.
        allow_different: Settings in which the files are meant to differ from their config.
        also: Patterns of files to download from the hub, besides the config and the weights.
        but: Patterns of files not to download.
        only_headers: Says that no tensor will be read. Then no weights are downloaded, and torch
            is not imported.
    """
    wait_before_reading(name)
    opened = _open_published(name, revision)
    if opened is None:
        path = local_path(name, revision)
        if path is not None:
            opened = _open_local(path, model, allow_different, only_headers=only_headers)
        elif only_headers:
            hub = open_hub_model(str(name), weights=False, revision=revision)
            opened = OpenedCheckpoint(read_hub_headers(hub), hub.root, str(name), hub.commit)
        else:
            hub = open_hub_model(str(name), revision=revision, also=also, but=but)
            reader = read_checkpoint(hub.root, model, allow_different=allow_different)
            opened = OpenedCheckpoint(reader, hub.root, str(name), hub.commit)
    if entry is None:
        return opened
    return opened._replace(contents=opened.contents.entry(entry))


def holds_checkpoint(storage: Storage) -> bool:
    """Whether a storage has a plain checkpoint at its top, as opposed to published versions."""
    return any(name.endswith(".safetensors") for name in storage.files(""))


def _open_published(name: PathLike, revision: int | str | None) -> OpenedCheckpoint | None:
    """Open a published version, or return None if the name is no publisher's place."""
    if not is_url(name) and not os.path.isdir(Path(name).expanduser() / MANIFESTS):
        return None
    storage = open_storage(name)
    history = VersionHistory(storage)
    if holds_checkpoint(storage):
        if history.numbers:
            raise PydistError(f"{name} has both published versions and a checkpoint; move one")
        if not is_url(name):
            return None
    reader = PublishedReader.of(history, history.find(revision))
    place = storage.name if is_url(name) else os.path.realpath(storage.name)
    return OpenedCheckpoint(reader, None, place, str(reader.manifest.version))


def _open_local(
    path: Path, model: ModelSpec | None, allow_different: Collection[str], *, only_headers: bool
) -> OpenedCheckpoint:
    """Open a local file or folder. If it has digests, they check whatever is read of it."""
    reader = read_checkpoint(path, model, allow_different=allow_different)
    if not only_headers:
        from pydist.checkpoint.readers.digests import with_states_digests  # It imports torch.

        reader = with_states_digests(reader, path)
    # Links are left unresolved, so that one called `latest` stays one place as it moves on.
    return OpenedCheckpoint(reader, path, os.path.abspath(path), None)


def read_checkpoint(
    path: Path, model: ModelSpec | None = None, *, allow_different: Collection[str] = ()
) -> CheckpointReader:
    """The reader for a local file or folder, whose config and headers are all of one save."""
    folder = path if path.is_dir() else path.parent
    for _ in range(ATTEMPTS):
        stamps_before = stamps_in(folder)
        try:
            reader = _read_any_format(path, model)
        except PydistError:
            if stamps_in(folder) == stamps_before:
                raise
            continue  # The error may only be that of a save which has landed meanwhile.
        stamps = stamps_for(reader.files, stamps_before)
        if not changed_files(stamps):
            return replace(reader, stamps=stamps).checked(allow_different)
    raise PydistError(
        f"{path} keeps changing while it is read, as another process saves there; try again, or "
        "save each step to a folder of its own"
    )


def _read_any_format(path: Path, model: ModelSpec | None) -> CheckpointReader:
    if path.is_dir():
        folder = LocalStorage(path)
        for read in READERS:
            reader = read(folder, model)
            if reader is not None:
                return reader
    # This leaves one named file, a bare config, or safetensors under unusual names. Those count
    # only now, since beside another library's checkpoint they are just side files.
    return SafetensorsReader.of(*read_folder(path))
