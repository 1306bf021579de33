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
from pydist.checkpoint.publishing.share import VersionFile
from pydist.checkpoint.storage.base import Commit, Storage
from pydist.checkpoint.storage.history import VersionHistory
from pydist.core.errors import PydistError, abbreviate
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


def write_files(store: Storage, folder: str, files: Sequence[VersionFile]) -> WrittenFiles:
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


def _rival_error(history: VersionHistory) -> PydistError:
    newest = history.newest()
    deed = f"has published version {newest.version} in" if newest else "has emptied"
    return PydistError(
        f"another publisher {deed} {history.store.name}; give each run a place of its own, "
        "or make a new Publisher to go on from there"
    )


class _FilesNotVisibleError(PydistError):
    """Rank 0, and so a reader, does not see some of a version's files whole."""


class ManifestCommit(Commit):
    """Commits a version by creating its manifest, which fails if another version has its number.

    Args:
        history: The place's versions.
        version: The caller's number for the new one.
        folder: Where the writers have put its files.
        base: The folder of the version before, if there is one.
        contents: What makes it an anchor, if it is one.
        patch: The files that lead from `base` to it, if it has any.

    Attributes:
        manifest: The version's manifest, once it is prepared.
        nbytes: The size of all its files, once it is prepared.
    """

    def __init__(
        self,
        history: VersionHistory,
        version: int,
        folder: str,
        base: str | None,
        contents: AnchorContents | None,
        patch: WrittenFiles | None,
    ) -> None:
        self._history = history
        self._store = history.store
        self._version = version
        self._folder = folder
        self._base = base
        self._contents = contents
        self._patch = patch

    def prepare(self) -> None:
        """Write an anchor's small files, make the manifest, and check that every file is there."""
        contents = self._contents
        written = dict(self._patch or {})
        anchor = None
        if contents is not None:
            aux_files = [
                VersionFile(name, [memoryview(data)], ())
                for name, data in contents.aux_files.items()
            ]
            written |= contents.tensor_files
            written |= write_files(self._store, self._folder, aux_files)
            anchor = Anchor(
                tensors=contents.headers,
                companions=checksums_of(contents.aux_files),
                parts=_parts_by_file(contents.tensor_files),
            )
        self.manifest = Manifest(
            version=self._version,
            folder=self._folder,
            base=self._base,
            time=time.time(),
            anchor=anchor,
            patch=None if self._patch is None else _parts_by_file(self._patch),
        )
        self._require_visible(written)
        self._manifest_data = manifest_bytes(self.manifest)
        self.nbytes = len(self._manifest_data) + sum(file.nbytes for file in written.values())

    def _require_visible(self, written: WrittenFiles) -> None:
        sizes_bytes = {name: info.nbytes for name, info in self._store.files(self._folder).items()}
        missing = [name for name, file in written.items() if sizes_bytes.get(name) != file.nbytes]
        if missing:
            raise _FilesNotVisibleError(
                f"rank 0 does not see {abbreviate(missing)} in {self._store.path(self._folder)}; "
                "publish to a place that all ranks share"
            )

    def switch(self) -> None:
        if not self._store.create(manifest_key(self.manifest.number), self._manifest_data):
            self._history.refresh()
            raise _rival_error(self._history)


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

    def __init__(self, history: VersionHistory, keep: int | None, grace: timedelta) -> None:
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
            raise _rival_error(self._history)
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
        base = self.newest.folder if self.newest else None
        commit = ManifestCommit(self._history, version, folder, base, contents, patch)
        try:
            commit.prepare()
        except _FilesNotVisibleError as error:
            self.catch_up()  # Another publisher may have pruned them, which is the better message.
            raise PydistError(str(error)) from None

        self._unconfirmed_folder = folder
        commit.switch()
        self.newest = commit.manifest
        return commit.nbytes

    def prune(self) -> None:
        """Remove the versions that are no longer needed, and what killed publishers have left.

        This is not the commit's `clean_up`, because the other ranks need not wait for it. A failure
        here harms no version, and so is only a warning.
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
