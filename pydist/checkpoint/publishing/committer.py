"""A publisher's rank 0: it names the next version in a place, makes it exist, and prunes."""

import hashlib
import secrets
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple, TypeAlias

from pydist._warnings import warn
from pydist.checkpoint.formats.versions import (
    Anchor,
    FilePart,
    Manifest,
    PartsByFile,
    VersionSummary,
    first_needed,
    folder_name,
    manifest_bytes,
    manifest_key,
    number_of_folder,
)
from pydist.checkpoint.publishing.share import File
from pydist.checkpoint.storage.history import History
from pydist.checkpoint.storage.store import Storage
from pydist.core.errors import PydistError, some
from pydist.core.layouts.kinds.unsharded import Headers


class WrittenFile(NamedTuple):
    """What a writer tells rank 0 of a file that it has written."""

    nbytes: int
    parts: tuple[FilePart, ...]


WrittenFiles: TypeAlias = dict[str, WrittenFile]
"""By the files' names."""


class AnchorContents(NamedTuple):
    """All that rank 0 needs in order to make a version an anchor."""

    headers: Headers
    aux_files: Mapping[str, bytes]
    """The files that have no tensors, such as config.json. They are still to be written."""
    tensor_files: WrittenFiles


def write_files(store: Storage, folder: str, files: Sequence[File]) -> WrittenFiles:
    """Write files into a version's folder. No reader looks there until the manifest exists."""
    written = {}
    for file in files:
        store.write(f"{folder}/{file.name}", file.chunks)
        written[file.name] = WrittenFile(sum(map(len, file.chunks)), file.parts)
    return written


def _parts_by_file(written: WrittenFiles) -> PartsByFile:
    return {name: file.parts for name, file in written.items()}


def checksums_of(files: Mapping[str, bytes]) -> dict[str, str]:
    """The SHA-256 of each file, as an anchor lists it."""
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


class Committer:
    """Adds versions to a place, one after another.

    For each version rank 0 calls `catch_up`, `next_folder`, `commit` and `prune`, in that order.

    Args:
        history: The place's versions.
        keep: How many of the newest versions to keep, or None for all.
        grace: How long a version stays for its readers, once it is no longer kept.

    Attributes:
        newest: The version that the next one will follow, or None in an empty place.
    """

    def __init__(self, history: History, keep: int | None, grace: timedelta) -> None:
        self._history = history
        self._store = history.store
        self._keep = keep
        self._grace = grace
        self.newest = history.newest()
        # The folder of a version that may exist, though the store has not said so.
        self._unconfirmed_folder: str | None = None
        self._summaries: dict[int, VersionSummary] = {}

    def catch_up(self) -> Manifest | None:
        """Look up the newest version, which must be this publisher's.

        It may be one whose commit seemed to fail, because only the store's reply was lost.
        """
        self._history.refresh()
        newest = self._history.newest()
        is_unconfirmed = newest is not None and newest.folder == self._unconfirmed_folder
        if newest != self.newest and not is_unconfirmed:
            raise self._rival_error()
        self.newest = newest
        return newest

    def next_folder(self, version: int) -> str:
        """Name the folder of the next version."""
        # If that version still appears, it is not what the writers will then hold.
        self._unconfirmed_folder = None
        if self.newest and version <= self.newest.version:
            raise PydistError(
                f"{self._store.name} has version {self.newest.version} already, "
                f"and versions must rise; {version} does not"
            )
        number = self.newest.number + 1 if self.newest else 0
        return folder_name(number, version, secrets.token_hex(4))

    def commit(
        self, version: int, folder: str, contents: AnchorContents | None, patch: WrittenFiles | None
    ) -> int:
        """Make a version of the files that the writers have put in `folder`. Returns its size.

        It is an anchor if it has `contents`. It may have a `patch` as well, or only that.
        """
        written = dict(patch or {})
        anchor = None
        if contents is not None:
            aux_files = [
                File(name, [memoryview(data)], ()) for name, data in contents.aux_files.items()
            ]
            written |= contents.tensor_files
            written |= write_files(self._store, folder, aux_files)
            anchor = Anchor(
                tensors=contents.headers,
                companions=checksums_of(contents.aux_files),
                parts=_parts_by_file(contents.tensor_files),
            )
        manifest = Manifest(
            version=version,
            folder=folder,
            base=self.newest.folder if self.newest else None,
            time=time.time(),
            anchor=anchor,
            patch=None if patch is None else _parts_by_file(patch),
        )
        self._require_visible(folder, written)
        manifest_nbytes = self._create_manifest(manifest)
        return manifest_nbytes + sum(file.nbytes for file in written.values())

    def _require_visible(self, folder: str, written: WrittenFiles) -> None:
        """Refuse to commit files that rank 0, and so a reader, does not see whole."""
        sizes_bytes = {name: listed.nbytes for name, listed in self._store.files(folder).items()}
        missing = [name for name, file in written.items() if sizes_bytes.get(name) != file.nbytes]
        if missing:
            self.catch_up()  # Another publisher may have pruned them, which is the better message.
            raise PydistError(
                f"rank 0 does not see {some(missing)} in {self._store.path(folder)}; "
                "publish to a place that all ranks share"
            )

    def _create_manifest(self, manifest: Manifest) -> int:
        """Make the version exist, unless another has its number. Returns the manifest's size."""
        data = manifest_bytes(manifest)
        self._unconfirmed_folder = manifest.folder
        if not self._store.create(manifest_key(manifest.number), data):
            self._history.refresh()
            raise self._rival_error()
        self.newest = manifest
        return len(data)

    def _rival_error(self) -> PydistError:
        newest = self._history.newest()
        deed = f"has published version {newest.version} in" if newest else "has emptied"
        return PydistError(
            f"another publisher {deed} {self._store.name}; give each run a place of its own, "
            "or make a new Publisher to go on from there"
        )

    def prune(self) -> None:
        """Remove the versions that are no longer needed, and what killed publishers have left.

        A failure here harms no version, and so is only a warning.
        """
        newest = self.newest
        assert newest is not None
        try:
            first_number = self._first_needed()
            # The newest go first, so that every version that is still listed is whole.
            for number in sorted(self._history.numbers, reverse=True):
                if number < first_number:
                    self._store.remove(manifest_key(number))
            for name in self._store.folders():
                folder_number = number_of_folder(name)
                if folder_number is None or name == newest.folder:
                    continue
                is_failed_attempt = folder_number == newest.number
                if folder_number < first_number or is_failed_attempt:
                    self._store.remove(name)
        except PydistError as error:
            warn(f"version {newest.version} is published, but old files remain: {error}")

    def _first_needed(self) -> int:
        """The number of the oldest version that must stay."""
        if self._keep is None:
            return 0
        self._history.refresh()
        for number in self._history.numbers - self._summaries.keys():
            manifest = self._history[number]
            is_anchor = manifest.anchor is not None
            self._summaries[number] = VersionSummary(number, manifest.time, is_anchor)
        versions = [self._summaries[number] for number in self._history.numbers]
        return first_needed(versions, self._keep, time.time() - self._grace.total_seconds())
