"""The one place that decides what a name holds, and gives its `CheckpointReader`.

`open_checkpoint` first finds the name's storage: a disk, a bucket, or else the hub. Then the rows
of `READERS` are tried on the folder, in order. If none takes it, they are tried on the subfolder
that a trainer would resume from (nearby.py).
"""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from pydist.checkpoint.formats.file_names import CONFIG
from pydist.checkpoint.formats.versions import MANIFESTS
from pydist.checkpoint.readers.accelerate import read_accelerate
from pydist.checkpoint.readers.adapting import adapted, lacks_base, on_base
from pydist.checkpoint.readers.base import CheckpointReader, ReadRequest
from pydist.checkpoint.readers.dcp import read_dcp
from pydist.checkpoint.readers.deepspeed import read_deepspeed
from pydist.checkpoint.readers.huggingface import (
    SafetensorsReader,
    read_folder,
    read_hub_headers,
    read_huggingface,
    read_training_state,
)
from pydist.checkpoint.readers.megatron import read_megatron
from pydist.checkpoint.readers.nearby import meant_subfolder, refuse_near_miss
from pydist.checkpoint.readers.published import PublishedReader
from pydist.checkpoint.readers.verl import read_verl
from pydist.checkpoint.storage.base import PathLike, Storage
from pydist.checkpoint.storage.history import VersionHistory
from pydist.checkpoint.storage.hub import HubStorage
from pydist.checkpoint.storage.lookup import find_path, stored_path
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.storage.pending import wait_before_reading
from pydist.checkpoint.storage.stamps import changed_files, stamps_for, stamps_in
from pydist.core.errors import PydistError
from pydist.core.models.spec import ModelSpec

ATTEMPTS = 3
"""How often a folder is read, if a save lands in it each time."""
_MOST_DESCENTS = 5
"""verl has its model four folders below that of the run. A link may lead in a circle."""

FolderReader: TypeAlias = Callable[[StoredPath, ReadRequest], CheckpointReader | None]
"""Gives the reader for a folder of one format, and None for a folder of any other."""


def holds_checkpoint(storage: Storage) -> bool:
    """Whether a storage has a plain checkpoint at its top, as opposed to published versions."""
    return any(name.endswith(".safetensors") for name in storage.files(""))


def read_published(folder: StoredPath, request: ReadRequest) -> PublishedReader | None:
    """The reader for one of the versions in a `Publisher`'s place."""
    if not (folder / MANIFESTS).is_dir():
        return None
    storage = folder.as_storage()
    history = VersionHistory(storage)
    if holds_checkpoint(storage):
        if history.numbers:
            raise PydistError(f"{folder} has both published versions and a checkpoint; move one")
        return None
    return PublishedReader.of(history, history.find(request.revision), request.progress)


READERS: list[FolderReader] = [
    read_hub_headers,
    read_published,
    read_training_state,
    # Where a folder has several formats, what `from_pretrained` would open counts.
    read_accelerate,
    read_huggingface,
    # Megatron's folders are DCP folders too, so its row comes first.
    read_megatron,
    read_dcp,
    read_verl,
    read_deepspeed,
]
"""The formats of a folder. Add a row here for a new one."""


class OpenedCheckpoint(NamedTuple):
    """A checkpoint that a user has named, and where it was found."""

    reader: CheckpointReader
    path: StoredPath | None
    """Its folder or file. A published version has none."""
    place: str
    """The user's name for it, in one spelling."""
    revision: str | None
    """The published version or the hub's commit, which gives these very contents again."""

    @property
    def folder(self) -> StoredPath | None:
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
    progress: bool | None = False,
    base: PathLike | None = None,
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
        base: The model whose weights are read too, if the checkpoint has only a LoRA.
        progress: As for `ReadRequest`.
    """
    wait_before_reading(name)
    path = find_path(name, weights=not only_headers, revision=revision, also=also, but=but)
    found, reader = _read_nearest(
        path, ReadRequest(model, revision, only_headers, progress=progress)
    )
    reader = reader.checked(allow_different)

    if isinstance(path.storage, HubStorage):
        opened = OpenedCheckpoint(reader, found, str(name), path.storage.commit)
    elif isinstance(reader, PublishedReader):
        opened = OpenedCheckpoint(reader, None, path.resolved(), str(reader.manifest.version))
    elif revision is not None:
        raise PydistError(
            f"{path} is a plain checkpoint, and revision= is for hub names and published versions"
        )
    else:
        if not only_headers:
            from pydist.checkpoint.readers.digests import with_states_digests  # It imports torch.

            reader = with_states_digests(reader, found)
        # Links are left unresolved, so that one called `latest` stays one place as it moves on.
        place = str(path) if path.storage.is_remote else os.path.abspath(path)
        opened = OpenedCheckpoint(reader, found, place, None)

    if entry is not None:
        reader = reader.entry(entry)
    if base is not None and lacks_base(reader):
        _, base_reader = _read_nearest(find_path(base), ReadRequest())
        reader = on_base(reader, base_reader)
    return opened._replace(reader=adapted(reader, model))


def read_checkpoint(
    path: PathLike,
    model: ModelSpec | None = None,
    *,
    allow_different: Collection[str] = (),
    wants_state: bool = False,
) -> CheckpointReader:
    """The reader for a file or a folder. With `wants_state`, it is for `load_state`."""
    request = ReadRequest(model, wants_state=wants_state)
    _, reader = _read_nearest(stored_path(path), request)
    return reader.checked(allow_different)


def _read_nearest(path: StoredPath, request: ReadRequest) -> tuple[StoredPath, CheckpointReader]:
    """The checkpoint that a path is or leads to, and its reader."""
    found = path
    for _ in range(_MOST_DESCENTS + 1):
        reader = _read_one_save(found, request)
        if isinstance(reader, CheckpointReader):
            return found, reader
        found = reader
    raise PydistError(f"{path} leads from subfolder to subfolder, and to no checkpoint")


def _read_one_save(path: StoredPath, request: ReadRequest) -> CheckpointReader | StoredPath:
    """The reader for a path, whose config and headers are all of one save; or else a subfolder."""
    folder = path if path.is_dir() else path.parent
    last_error = None
    for _ in range(ATTEMPTS):
        stamps_before = stamps_in(folder)
        try:
            reader = _read_any_format(path, request)
        except PydistError as error:
            # The error may only be that of a save which has landed meanwhile. If it comes again,
            # then what changes is something else, such as a log.
            folder.refresh()
            if str(error) == last_error or stamps_in(folder) == stamps_before:
                raise
            last_error = str(error)
            continue
        if isinstance(reader, StoredPath) or not reader.files:
            return reader
        stamps = stamps_for(reader.files, stamps_before)
        if not changed_files(stamps):
            return replace(reader, stamps=stamps)
    raise PydistError(
        f"{path} keeps changing while it is read, as another process saves there; try again, or "
        "save each step to a folder of its own"
    )


def _read_any_format(path: StoredPath, request: ReadRequest) -> CheckpointReader | StoredPath:
    if path.is_dir():
        for read in READERS:
            reader = read(path, request)
            if reader is not None:
                return reader
        subfolder = meant_subfolder(path, wants_state=request.wants_state)
        if subfolder is not None:
            return subfolder
    refuse_near_miss(path, takes_config=request.only_headers)
    # This leaves one named file, a bare config, or safetensors under unusual names. Those count
    # only now, since beside another library's checkpoint they are just side files.
    return SafetensorsReader.of(*read_folder(path))
