"""Tells whether a checkpoint's files have changed while they were being read.

A folder is read in several steps: its config, its index, each header, and then the mapped bytes.
Another process may save between any two of them. So each file is *stamped* before the first step,
and the stamps are compared once every file is mapped. From then on a save that renames its files
into place is harmless, as the maps keep the old ones. Only a save that writes into the old files,
as DCP's and `torch.save` do, can still mix two versions, and that is looked for after the copy.

A bucket keeps no old file for its readers. Every request there names the stamp that it expects, and
fails if the file has another.
"""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from pydist.checkpoint.storage.base import FileStamp, ignoring_damage
from pydist.checkpoint.storage.paths import StoredPath

FileStamps: TypeAlias = Mapping[StoredPath, FileStamp | None]
"""Each file's stamp. None stands for a file that is not there."""


def stamps_in(folder: StoredPath) -> FileStamps:
    """The stamps of all the files in a folder."""
    names = []
    with ignoring_damage():  # The reader says what is wrong with the folder.
        names = folder.names(hidden=True)
    files = [folder / name for name in names]
    return {file: file.stamp() for file in files}


def stamps_for(files: Iterable[StoredPath], earlier: FileStamps) -> FileStamps:
    """The stamps of the files that a reader has used, and of those that led it to them.

    `earlier` was taken before the reader began. A file that it lacks is stamped now.
    """
    stamps = {file: earlier[file] if file in earlier else file.stamp() for file in files}
    for file, stamp in earlier.items():
        if file.name.endswith(".index.json") or file.name == "config.json":
            stamps[file] = stamp
    return stamps


def changed_files(stamps: FileStamps) -> list[StoredPath]:
    """The files that have been written, replaced, made or removed since they were stamped."""
    for storage in {file.storage for file in stamps}:
        storage.refresh()
    return [file for file, stamp in stamps.items() if file.stamp() != stamp]


def rewritten_files(stamps: FileStamps) -> list[StoredPath]:
    """The files that have been written in place, so that a map of one shows the new bytes."""
    rewritten = []
    for file, before in stamps.items():
        # JSON files are read whole, and a bucket's files are only ever replaced.
        if file.suffix == ".json" or file.storage.is_remote:
            continue
        now = file.stamp()
        if before and now and now.identity == before.identity and now != before:
            rewritten.append(file)
    return rewritten
