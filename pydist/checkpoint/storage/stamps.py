"""Tells whether a checkpoint's files have changed while they were being read.

A folder is read in several steps: its config, its index, each header, and then the mapped bytes.
Another process may save between any two of them. So each file is *stamped* before the first step,
and the stamps are compared once every file is mapped. From then on a save that renames its files
into place is harmless, as the maps keep the old ones. Only a save that writes into the old files,
as DCP's and `torch.save` do, can still mix two versions, and that is looked for after the copy.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias


class FileStamp(NamedTuple):
    """What changes when a file is written or replaced."""

    inode: int
    nbytes: int
    modified_ns: int


FileStamps: TypeAlias = Mapping[Path, FileStamp | None]
"""Each file's stamp. None stands for a file that is not there."""

_CHECKPOINT_FILES = (
    ".safetensors",
    ".index.json",
    "config.json",
    ".metadata",
    "metadata.json",
    ".distcp",
    ".pt",
)
"""How the names of a checkpoint's own files end. Logs and the like may change at any time."""


def stamp_of(file: Path) -> FileStamp | None:
    """A file's stamp as it is now, or None if the file cannot be found."""
    try:
        status = file.stat()
    except OSError:
        return None
    return FileStamp(status.st_ino, status.st_size, status.st_mtime_ns)


def stamps_in(folder: Path) -> FileStamps:
    """The stamps of all that may be a checkpoint's file in a folder."""
    names = []
    with suppress(OSError):  # The reader says what is wrong with the folder.
        names = os.listdir(folder)
    files = [folder / name for name in names if name.endswith(_CHECKPOINT_FILES)]
    return {file: stamp_of(file) for file in files}


def stamps_for(files: Iterable[Path], earlier: FileStamps) -> FileStamps:
    """The stamps of the files that a reader has used, and of those that led it to them.

    `earlier` was taken before the reader began. A file that it lacks is stamped now.
    """
    stamps = {file: earlier[file] if file in earlier else stamp_of(file) for file in files}
    for file, stamp in earlier.items():
        if file.name.endswith(".index.json") or file.name == "config.json":
            stamps[file] = stamp
    return stamps


def changed_files(stamps: FileStamps) -> list[Path]:
    """The files that have been written, replaced, made or removed since they were stamped."""
    return [file for file, stamp in stamps.items() if stamp_of(file) != stamp]


def rewritten_files(stamps: FileStamps) -> list[Path]:
    """The files that have been written in place, so that a map of one shows the new bytes."""
    rewritten = []
    for file, before in stamps.items():
        if file.suffix == ".json":  # These are read whole, and never mapped.
            continue
        now = stamp_of(file)
        if before and now and now.inode == before.inode and now != before:
            rewritten.append(file)
    return rewritten
