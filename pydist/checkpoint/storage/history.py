"""The list of versions that have been published in a storage. No weights are read here."""

import hashlib
from bisect import bisect_left

from pydist.checkpoint.formats.versions import (
    MANIFESTS,
    Manifest,
    manifest_key,
    number_of_manifest,
    parse_manifest,
)
from pydist.checkpoint.storage.base import FileInfo, Storage
from pydist.core.errors import PydistError
from pydist.core.limits import MAX_JSON_BYTES
from pydist.core.values import as_int

_MOST_CACHED_MANIFESTS = 256


class VersionHistory:
    """A storage's published versions, as of the last `refresh`.

    A manifest's *number* counts the versions from 0, with no gaps. Its *version* is the
    publisher's own label, such as the training step, which only has to rise.
    """

    numbers: list[int]
    """The numbers of the manifests that the storage has, in rising order."""

    def __init__(self, store: Storage) -> None:
        self.store = store
        self._listed: dict[int, FileInfo] = {}
        # The key includes the file's listing, so that a manifest which was replaced is read again.
        self._cache: dict[tuple[int, FileInfo], Manifest] = {}
        self.refresh()

    def refresh(self) -> None:
        """List the manifests again."""
        listed = {}
        for name, info in self.store.files(MANIFESTS).items():
            number = number_of_manifest(name)
            if number is not None:
                listed[number] = info
        self._listed = listed
        self.numbers = sorted(listed)

    def _read_small_file(self, key: str, nbytes: int) -> bytes:
        if nbytes > MAX_JSON_BYTES:
            raise PydistError(f"{self.store.path(key)} is over the limit of {MAX_JSON_BYTES} bytes")
        return bytes(self.store.read(key, 0, nbytes)) if nbytes else b""

    def __getitem__(self, number: int) -> Manifest:
        """The manifest with that number."""
        key = manifest_key(number)
        path = self.store.path(key)
        info = self._listed.get(number)
        if info is None:
            raise PydistError(f"{path} is missing")

        # Taking an entry out and putting it back keeps the least recently used one first.
        manifest = self._cache.pop((number, info), None)
        if manifest is None:
            manifest = parse_manifest(self._read_small_file(key, info.nbytes), path)
            if manifest.number != number:
                raise PydistError(f"{path} is a copy of {manifest_key(manifest.number)}")
        if len(self._cache) >= _MOST_CACHED_MANIFESTS:
            del self._cache[next(iter(self._cache))]
        self._cache[number, info] = manifest
        return manifest

    def newest(self) -> Manifest | None:
        """The last version's manifest, or None if nothing has been published."""
        return self[self.numbers[-1]] if self.numbers else None

    def find(self, revision: int | str | None) -> Manifest:
        """The manifest of the version that a user's `revision=` names, by default the newest."""
        if not self.numbers:
            raise PydistError(f"no version has been published in {self.store.name}")
        if revision is None:
            return self[self.numbers[-1]]
        if isinstance(revision, str) and revision.strip().isdecimal():
            revision = int(revision)
        version = as_int(revision, "a published revision", least=0)

        position = bisect_left(self.numbers, version, key=lambda number: self[number].version)
        if position == len(self.numbers) or self[self.numbers[position]].version != version:
            oldest = self[self.numbers[0]].version
            newest = self[self.numbers[-1]].version
            raise PydistError(
                f"{self.store.name} has no version {version}; "
                f"its oldest is {oldest}, and its newest {newest}"
            )
        return self[self.numbers[position]]

    def base_of(self, manifest: Manifest) -> Manifest:
        """The version before this one, to which its patch applies."""
        base = self[manifest.number - 1]
        if base.folder != manifest.base:
            raise PydistError(
                f"version {manifest.version} in {self.store.name} is based on {manifest.base}, "
                f"but follows {base.folder}; two runs have been mixed"
            )
        return base

    def from_anchor(self, manifest: Manifest) -> list[Manifest]:
        """The versions that rebuild this one: the last anchor, and each version from there on."""
        chain = [manifest]
        while chain[-1].anchor is None:
            chain.append(self.base_of(chain[-1]))
        return chain[::-1]

    def companions(self, manifest: Manifest) -> dict[str, bytes]:
        """An anchor's config.json and its other small files, checked against their checksums."""
        assert manifest.anchor is not None
        listed = self.store.files(manifest.folder)
        files = {}
        for name, checksum in manifest.anchor.companions.items():
            key = f"{manifest.folder}/{name}"
            if name not in listed:
                raise PydistError(f"{self.store.path(key)} is missing")
            files[name] = self._read_small_file(key, listed[name].nbytes)
            if hashlib.sha256(files[name]).hexdigest() != checksum:
                raise PydistError(f"{self.store.path(key)} has been altered")
        return files
