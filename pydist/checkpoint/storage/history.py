"""The versions in a place, which is a folder or an object store's URL. Only manifests are read."""

import hashlib
import os
import re
from bisect import bisect_left
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

from pydist.checkpoint.formats.urls import StoreUrl
from pydist.checkpoint.formats.versions import (
    MANIFESTS,
    Manifest,
    manifest_in,
    manifest_key,
    number_of_manifest,
)
from pydist.checkpoint.storage.local import Local
from pydist.checkpoint.storage.store import Listed, Storage
from pydist.core.errors import PydistError
from pydist.core.limits import MAX_JSON_BYTES
from pydist.core.values import as_int

_TIMEOUT = timedelta(minutes=30)
_MOST_REMEMBERED = 256


def is_url(place: str | os.PathLike[str]) -> bool:
    """`Path` makes one slash of a URL's two."""
    return bool(re.match(r"\s*[A-Za-z][A-Za-z0-9+]+:/", os.fspath(place)))


def store_at(place: str | os.PathLike[str], timeout: timedelta = _TIMEOUT) -> Storage:
    if not os.fspath(place).strip():
        raise PydistError("the place is empty; give a folder or an object store's URL")
    if not is_url(place):
        return Local(Path(place).expanduser())
    scheme, _, rest = os.fspath(place).strip().partition(":")
    if scheme.lower() == "file":
        return Local(Path("/", rest.lstrip("/")))
    if scheme.lower() == "memory":
        raise PydistError(f"no reader could see {place}; give a folder or an object store's URL")
    url = StoreUrl.parse(os.fspath(place))
    if not find_spec("obstore"):
        raise PydistError(f"{url} is a URL; for an object store, install pydist's `store` extra")
    from pydist.checkpoint.storage.bucket import Bucket

    return Bucket(url, timeout)


class History:
    def __init__(self, store: Storage) -> None:
        self.store = store
        self._read: dict[tuple[int, Listed], Manifest] = {}
        self.refresh()

    def refresh(self) -> None:
        listed = ((number_of_manifest(name), x) for name, x in self.store.files(MANIFESTS).items())
        self._listed = {number: x for number, x in listed if number is not None}
        self.numbers = sorted(self._listed)

    def _small_file(self, key: str, nbytes: int) -> bytes:
        if nbytes > MAX_JSON_BYTES:
            raise PydistError(f"{self.store.path(key)} is over the limit of {MAX_JSON_BYTES} bytes")
        return bytes(self.store.read(key, 0, nbytes)) if nbytes else b""

    def __getitem__(self, number: int) -> Manifest:
        what = self.store.path(key := manifest_key(number))
        if (listed := self._listed.get(number)) is None:
            raise PydistError(f"{what} is missing")
        if (manifest := self._read.pop((number, listed), None)) is None:
            manifest = manifest_in(self._small_file(key, listed.nbytes), what)
            if manifest.number != number:
                raise PydistError(f"{what} is a copy of {manifest_key(manifest.number)}")
        if len(self._read) >= _MOST_REMEMBERED:
            del self._read[next(iter(self._read))]
        self._read[number, listed] = manifest
        return manifest

    def newest(self) -> Manifest | None:
        return self[self.numbers[-1]] if self.numbers else None

    def find(self, revision: int | str | None) -> Manifest:
        """By default the newest."""
        if not self.numbers:
            raise PydistError(f"no version has been published in {self.store.name}")
        if revision is None:
            return self[self.numbers[-1]]
        is_text = isinstance(revision, str) and revision.strip().isdecimal()
        version = as_int(int(revision) if is_text else revision, "a published revision", least=0)
        at = bisect_left(self.numbers, version, key=lambda number: self[number].version)
        if at == len(self.numbers) or self[self.numbers[at]].version != version:
            first, last = (self[self.numbers[end]].version for end in (0, -1))
            raise PydistError(
                f"{self.store.name} has no version {version}; "
                f"its oldest is {first}, and its newest {last}"
            )
        return self[self.numbers[at]]

    def base_of(self, manifest: Manifest) -> Manifest:
        if (base := self[manifest.number - 1]).folder != manifest.base:
            raise PydistError(
                f"version {manifest.version} in {self.store.name} is based on {manifest.base}, "
                f"but follows {base.folder}; two runs have been mixed"
            )
        return base

    def from_anchor(self, manifest: Manifest) -> list[Manifest]:
        """The last anchor, and the versions after it up to this one."""
        chain = [manifest]
        while chain[-1].anchor is None:
            chain.append(self.base_of(chain[-1]))
        return chain[::-1]

    def companions(self, manifest: Manifest) -> dict[str, bytes]:
        """An anchor's config.json and its other small files."""
        assert manifest.anchor is not None
        listed, found = self.store.files(manifest.folder), {}
        for name, checksum in manifest.anchor.companions.items():
            key = f"{manifest.folder}/{name}"
            if name not in listed:
                raise PydistError(f"{self.store.path(key)} is missing")
            found[name] = self._small_file(key, listed[name].nbytes)
            if hashlib.sha256(found[name]).hexdigest() != checksum:
                raise PydistError(f"{self.store.path(key)} has been altered")
        return found
