"""The list of versions that have been published in a storage. No weights are read here.

A place may have many thousands of manifests, so they are all listed only once. They are numbered in
a row, so a later look begins at the last one that is known, and costs the same in any place.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count

from pydist.checkpoint.formats.versions import (
    MANIFESTS,
    Manifest,
    NewerFormatError,
    manifest_key,
    manifest_name,
    number_of_folder,
    number_of_manifest,
    parse_manifest,
    version_of_folder,
)
from pydist.checkpoint.storage.base import FileInfo, Storage
from pydist.core.errors import PydistError
from pydist.core.limits import MAX_JSON_BYTES
from pydist.core.values import as_int

_MOST_CACHED_MANIFESTS = 80
"""A little more than a usual chain has. A parsed manifest takes some 250 bytes for each tensor."""


class DamagedVersionError(PydistError):
    """A version's file is missing, cut or altered. A store that only fails to answer is not this.

    Attributes:
        number: That of the version's manifest. Earlier versions may well be whole.
    """

    number: int

    @classmethod
    def of(cls, number: int, reason: object) -> "DamagedVersionError":
        error = cls(str(reason))
        error.number = number
        return error


def _by_number(files: Mapping[str, FileInfo]) -> dict[int, FileInfo]:
    """The manifests among the files of a listing."""
    listed = {}
    for name, info in files.items():
        number = number_of_manifest(name)
        if number is not None:
            listed[number] = info
    return listed


def _version_or_folder(revision: int | str) -> int | str:
    """A user's `revision=` as a version, or as the name of a version's folder."""
    if isinstance(revision, str):
        text = revision.strip()
        if number_of_folder(text) is not None:
            return text
        if text.isdecimal() and len(text) < 256:
            return int(text)
    return as_int(revision, "a published revision", least=0)


class VersionHistory:
    """A storage's published versions, as of the last `refresh`.

    A manifest's *number* counts the versions from 0. Its *version* is the publisher's own label,
    such as the training step, which only has to rise along a line.
    """

    numbers: list[int]
    """The numbers of the manifests that the storage has, in rising order."""

    def __init__(self, store: Storage) -> None:
        self.store = store
        self._listed: dict[int, FileInfo] = {}
        # The key includes the file's listing, so that a manifest which was replaced is read again.
        self._cache: dict[tuple[int, FileInfo], Manifest] = {}
        self._expected: dict[bytes, Manifest] = {}
        self.relist()

    # Listing

    def relist(self) -> None:
        """List all the manifests. Only this finds those that follow a lost one."""
        self._listed = _by_number(self.store.files(MANIFESTS))
        self.numbers = sorted(self._listed)

    def _list_from(self, number: int) -> dict[int, FileInfo]:
        return _by_number(self.store.files_from(MANIFESTS, map(manifest_name, count(number))))

    def refresh(self, since: int | None = None) -> None:
        """Look for new manifests, and for changes to the last one, or to those from `since` on."""
        known = self.numbers[-1:]
        if since is not None:
            known = self.numbers[bisect_left(self.numbers, since) :] or known
        found = self._list_from(known[0]) if known else {}
        if not known or any(found.get(number) != self._listed[number] for number in known):
            # The place has been pruned past what is known, emptied, or damaged.
            self.relist()
            return
        for number in sorted(found):
            if number > known[-1]:
                self._listed[number] = found[number]
                self.numbers.append(number)

    def remove(self, number: int) -> None:
        """Delete a manifest, and with that its version."""
        self.store.remove(manifest_key(number))
        del self._listed[number]
        del self.numbers[bisect_left(self.numbers, number)]

    def listing(self, number: int) -> FileInfo:
        """What the store has said of a manifest's file. It differs once that is replaced."""
        return self._listed[number]

    # Single manifests

    def _read_small_file(self, number: int, key: str, nbytes: int) -> bytes:
        if nbytes > MAX_JSON_BYTES:
            reason = f"{self.store.path(key)} is over the limit of {MAX_JSON_BYTES} bytes"
            raise DamagedVersionError.of(number, reason)
        return bytes(self.store.read(key, 0, nbytes)) if nbytes else b""

    def expect(self, manifest: Manifest, text: bytes) -> None:
        """Note the manifest that this process is about to write, which then needs no parsing."""
        self._expected = {text: manifest}

    def read(self, number: int) -> Manifest:
        """Read a listed manifest, past the cache. Threads may call this at once."""
        info = self._listed[number]
        key = manifest_key(number)
        path = self.store.path(key)
        try:
            text = self._read_small_file(number, key, info.nbytes)
        except PydistError:
            if number in self._list_from(number):
                raise
            raise DamagedVersionError.of(number, f"{path} is missing") from None

        try:
            manifest = self._expected.get(text) or parse_manifest(text, path)
        except NewerFormatError:
            raise
        except PydistError as error:
            raise DamagedVersionError.of(number, error) from None
        if manifest.number != number:
            reason = f"{path} is a copy of {manifest_key(manifest.number)}"
            raise DamagedVersionError.of(number, reason)
        return manifest

    def __getitem__(self, number: int) -> Manifest:
        """The manifest with that number."""
        info = self._listed.get(number)
        if info is None:
            path = self.store.path(manifest_key(number))
            raise DamagedVersionError.of(number, f"{path} is missing")

        # Taking an entry out and putting it back keeps the least recently used one first.
        manifest = self._cache.pop((number, info), None)
        if manifest is None:
            manifest = self.read(number)
        if len(self._cache) >= _MOST_CACHED_MANIFESTS:
            del self._cache[next(iter(self._cache))]
        self._cache[number, info] = manifest
        return manifest

    def get(self, number: int) -> Manifest | None:
        """The manifest with that number, or None if it is missing or damaged."""
        try:
            return self[number]
        except DamagedVersionError:
            return None

    def before(self, number: int | None = None) -> Manifest | None:
        """The last manifest that is not damaged, of all or of those below a number."""
        end = len(self.numbers) if number is None else bisect_left(self.numbers, number)
        for position in reversed(range(end)):
            manifest = self.get(self.numbers[position])
            if manifest is not None:
                return manifest
        return None

    # Finding versions

    def split(self, tip: Manifest, version: int) -> tuple[Manifest | None, Manifest | None]:
        """In the line of `tip`, the last manifest below a version, and the first that is not."""
        line = tip.line(self.numbers)
        while True:
            try:
                position = bisect_left(line, version, key=lambda number: self[number].version)
                below = self[line[position - 1]] if position else None
                return below, self[line[position]] if position < len(line) else None
            except DamagedVersionError as error:
                line.remove(error.number)

    def find(self, revision: int | str | None) -> Manifest:
        """The manifest that a user's `revision=` names, by default the newest.

        A version means that of the newest line. A folder's name means that very manifest.
        """
        if not self.numbers:
            raise PydistError(f"no version has been published in {self.store.name}")
        if revision is None:
            return self[self.numbers[-1]]
        wanted = _version_or_folder(revision)
        return self._find_folder(wanted) if isinstance(wanted, str) else self._find_version(wanted)

    def require_possible(self, revision: int | str) -> None:
        """Refuse a revision that the place neither has, nor may yet get. A damaged one may heal."""
        wanted = _version_or_folder(revision)
        tip = self.before()
        if isinstance(wanted, str) or (tip is not None and wanted < tip.version):
            with suppress(DamagedVersionError):
                self.find(wanted)

    def _find_folder(self, folder: str) -> Manifest:
        number = number_of_folder(folder)
        if number is None or number not in self._listed or self[number].folder != folder:
            raise PydistError(f"{self.store.name} has no version {folder}")
        return self[number]

    def _find_version(self, version: int) -> Manifest:
        tip = self.before() or self[self.numbers[-1]]
        if tip.number != self.numbers[-1]:
            # A damaged manifest may have begun a new line, and taken this version back.
            for number, later_version in self._versions_by_folders():
                if number > tip.number and number in self._listed and later_version <= version:
                    self[number]

        _, found = self.split(tip, version)
        if found is not None and found.version == version:
            return found
        line = set(tip.line(self.numbers))
        for number, other_version in self._versions_by_folders():
            if other_version == version and number in line:
                self[number]  # If its manifest is damaged, that is the better message.
        _, oldest = self.split(tip, 0)
        raise PydistError(
            f"{self.store.name} has no version {version}; "
            f"its oldest is {(oldest or tip).version}, and its newest {tip.version}"
        )

    def _versions_by_folders(self) -> Iterator[tuple[int, int]]:
        """The number and the version in each folder's name, which outlive a damaged manifest."""
        for name in self.store.folders():
            number = number_of_folder(name)
            version = version_of_folder(name)
            if number is not None and version is not None:
                yield number, version

    # Chains

    def base_of(self, manifest: Manifest) -> Manifest:
        """The version before this one, to which its patch applies."""
        base = self[manifest.number - 1]
        if base.folder != manifest.base:
            raise DamagedVersionError.of(
                manifest.number,
                f"version {manifest.version} in {self.store.name} is based on {manifest.base}, "
                f"but follows {base.folder}; two runs have been mixed",
            )
        return base

    def from_anchor(self, manifest: Manifest, held: Manifest | None = None) -> list[Manifest]:
        """The versions that rebuild this one: the last anchor, and each version from there on.

        If they pass through the version `held`, they begin with that instead.
        """
        chain = [manifest]
        while chain[-1].anchor is None and not (held and chain[-1].folder == held.folder):
            follows_held = held is not None and chain[-1].base == held.folder
            chain.append(held if held and follows_held else self.base_of(chain[-1]))
        return chain[::-1]

    # A version's files

    def require_files(
        self, manifest: Manifest, sizes_bytes: Mapping[str, int]
    ) -> dict[str, FileInfo]:
        """List a version's folder, and refuse it unless it has files of at least those sizes."""
        listed = self.store.files(manifest.folder)
        for name, nbytes in sizes_bytes.items():
            path = self.store.path(f"{manifest.folder}/{name}")
            if name not in listed:
                raise DamagedVersionError.of(manifest.number, f"{path} is missing")
            if listed[name].nbytes < nbytes:
                raise DamagedVersionError.of(manifest.number, f"{path} is cut short")
        return listed

    def aux_files(self, manifest: Manifest) -> dict[str, bytes]:
        """An anchor's config.json and its other small files, checked against their checksums."""
        assert manifest.anchor is not None
        checksums = manifest.anchor.companions
        listed = self.require_files(manifest, dict.fromkeys(checksums, 0))
        files = {}
        for name, checksum in checksums.items():
            key = f"{manifest.folder}/{name}"
            files[name] = self._read_small_file(manifest.number, key, listed[name].nbytes)
            if hashlib.sha256(files[name]).hexdigest() != checksum:
                reason = f"{self.store.path(key)} has been altered"
                raise DamagedVersionError.of(manifest.number, reason)
        return files
