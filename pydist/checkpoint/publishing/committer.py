"""A publisher's rank 0: it decides what comes next in a place, makes it a version, and prunes."""

import hashlib
import secrets
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple, TypeAlias

from pydist._warnings import warn
from pydist.checkpoint.formats.versions import (
    Anchor,
    Manifest,
    Part,
    Parts,
    Stamp,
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

Written: TypeAlias = dict[str, tuple[int, tuple[Part, ...]]]
"""Each file's size and parts."""


class Whole(NamedTuple):
    """What makes an anchor."""

    headers: Headers
    companions: Mapping[str, bytes]
    shards: Written


def write_files(store: Storage, folder: str, files: Sequence[File]) -> Written:
    for file in files:
        store.write(f"{folder}/{file.name}", file.chunks)
    return {file.name: (sum(map(len, file.chunks)), file.parts) for file in files}


def _parts(written: Written) -> Parts:
    return {name: parts for name, (_, parts) in written.items()}


def checksums_of(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


class Committer:
    def __init__(self, history: History, keep: int | None, grace: timedelta) -> None:
        self._history, self._store, self._keep, self._grace = history, history.store, keep, grace
        self.newest = history.newest()
        self._tried: str | None = None
        """The folder of a version that may exist, though the store has not said so."""
        self._stamps: dict[int, Stamp] = {}

    def _rival(self) -> PydistError:
        newest = self._history.newest()
        fact = f"has published version {newest.version} in" if newest else "has emptied"
        return PydistError(
            f"another publisher {fact} {self._store.name}; give each run a place of its own, "
            "or make a new Publisher to go on from there"
        )

    def catch_up(self) -> Manifest | None:
        """The newest version, which must be this publisher's."""
        self._history.refresh()
        newest = self._history.newest()
        if newest != self.newest and not (newest and newest.folder == self._tried):
            raise self._rival()
        self.newest = newest
        return newest

    def next_folder(self, version: int) -> str:
        self._tried = None  # If it still comes, it is not what the ranks will then hold.
        if self.newest and version <= self.newest.version:
            raise PydistError(
                f"{self._store.name} has version {self.newest.version} already, "
                f"and versions must rise; {version} does not"
            )
        number = self.newest.number + 1 if self.newest else 0
        return folder_name(number, version, secrets.token_hex(4))

    def commit(self, version: int, folder: str, whole: Whole | None, patch: Written | None) -> int:
        """Make a version of the ranks' files. Returns all its bytes."""
        written, anchor = dict(patch or {}), None
        if whole:
            headers, companions, shards = whole
            small = [File(name, [memoryview(data)], ()) for name, data in companions.items()]
            written |= shards | write_files(self._store, folder, small)
            anchor = Anchor(
                tensors=headers, companions=checksums_of(companions), parts=_parts(shards)
            )
        manifest = Manifest(
            version=version,
            folder=folder,
            base=self.newest.folder if self.newest else None,
            time=time.time(),
            anchor=anchor,
            patch=None if patch is None else _parts(patch),
        )
        sizes_bytes = {name: size for name, (size, _) in written.items()}
        return self._create(manifest, sizes_bytes) + sum(sizes_bytes.values())

    def _create(self, manifest: Manifest, sizes_bytes: Mapping[str, int]) -> int:
        listed = {name: x.nbytes for name, x in self._store.files(manifest.folder).items()}
        if absent := [name for name, size in sizes_bytes.items() if listed.get(name) != size]:
            self.catch_up()
            raise PydistError(
                f"rank 0 does not see {some(absent)} in {self._store.path(manifest.folder)}; "
                "publish to a place that all ranks share"
            )
        self._tried = manifest.folder
        if not self._store.create(manifest_key(manifest.number), data := manifest_bytes(manifest)):
            self._history.refresh()
            raise self._rival()
        self.newest = manifest
        return len(data)

    def _first_needed(self) -> int:
        if self._keep is None:
            return 0
        self._history.refresh()
        for number in self._history.numbers - self._stamps.keys():
            manifest = self._history[number]
            self._stamps[number] = Stamp(number, manifest.time, manifest.anchor is not None)
        stamps = [self._stamps[number] for number in self._history.numbers]
        return first_needed(stamps, self._keep, time.time() - self._grace.total_seconds())

    def prune(self) -> None:
        """Also what killed publishers have left. A failure here harms no version."""
        newest = self.newest
        assert newest is not None
        try:
            first = self._first_needed()
            # The newest go first, so that every version that is still listed is whole.
            for number in reversed([x for x in self._history.numbers if x < first]):
                self._store.remove(manifest_key(number))
            for name in self._store.folders():
                if (at := number_of_folder(name)) is None or name == newest.folder:
                    continue
                if at < first or at == newest.number:
                    self._store.remove(name)
        except PydistError as error:
            warn(f"version {newest.version} is published, but old files remain: {error}")
