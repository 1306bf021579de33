"""Writes one version's files, and commits them by creating its manifest."""

import hashlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from pydist.checkpoint.formats.versions import (
    Anchor,
    FilePart,
    Manifest,
    NumberRanges,
    PartsByFile,
    manifest_bytes,
    manifest_key,
)
from pydist.checkpoint.publishing.share import VersionFile
from pydist.checkpoint.storage.base import Commit, Storage
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.reshard.executor.progress import Advance, progress_bar

_COUNTED_BYTES = 64 << 20


class NextVersion(NamedTuple):
    """Where a version that is still to be written will stand in its place."""

    version: int
    folder: str
    base: str | None
    """The folder of the version to which it may be a patch. With none, it must be an anchor."""
    dropped: NumberRanges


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


def _counted(chunks: Iterable[memoryview], advance: Advance) -> Iterator[memoryview]:
    """The same bytes in pieces, each of which is counted once the store asks for the next."""
    for chunk in chunks:
        for begin in range(0, len(chunk), _COUNTED_BYTES):
            piece = chunk[begin : begin + _COUNTED_BYTES]
            yield piece
            advance(len(piece))


def write_files(store: Storage, folder: str, files: Sequence[VersionFile]) -> WrittenFiles:
    """Write files into a version's folder. No reader looks there until the manifest exists."""
    written = {file.name: WrittenFile(sum(map(len, file.chunks)), file.parts) for file in files}
    total_bytes = sum(file.nbytes for file in written.values())
    with progress_bar("publish: write", total_bytes) as advance:
        for file in files:
            store.write(f"{folder}/{file.name}", _counted(file.chunks, advance))
    return written


def _parts_by_file(written: WrittenFiles) -> PartsByFile:
    # A block table has no parts. Readers know its name, and can do without it.
    return {name: file.parts for name, file in written.items() if file.parts}


def checksums_of(files: Mapping[str, bytes]) -> dict[str, str]:
    """The SHA-256 of each file, as an anchor lists it."""
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


class FilesNotVisibleError(PydistError):
    """Rank 0, and so a reader, does not see some of a version's files whole."""


class NumberTakenError(PydistError):
    """Another manifest has got the version's number first."""


class ManifestCommit(Commit):
    """Commits a version by creating its manifest, which fails if another version has its number.

    Args:
        store: The place.
        planned: The version. The writers have put its files in its folder.
        contents: What makes it an anchor, if it is one.
        patch: The files that lead from its base to it, if it has any.

    Attributes:
        manifest: The version's manifest, once it is prepared.
        text: What its file holds.
        nbytes: The size of all its files, once it is prepared.
    """

    def __init__(
        self,
        store: Storage,
        planned: NextVersion,
        contents: AnchorContents | None,
        patch: WrittenFiles | None,
    ) -> None:
        self._store = store
        self._planned = planned
        self._folder = planned.folder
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
            version=self._planned.version,
            folder=self._folder,
            base=self._planned.base,
            dropped=self._planned.dropped,
            time=time.time(),
            anchor=anchor,
            patch=None if self._patch is None else _parts_by_file(self._patch),
        )
        self._require_visible(written)
        self.text = manifest_bytes(self.manifest)
        self.nbytes = len(self.text) + sum(file.nbytes for file in written.values())

    def _require_visible(self, written: WrittenFiles) -> None:
        sizes_bytes = {name: info.nbytes for name, info in self._store.files(self._folder).items()}
        missing = [name for name, file in written.items() if sizes_bytes.get(name) != file.nbytes]
        if missing:
            raise FilesNotVisibleError(
                f"rank 0 does not see {abbreviate(missing)} in {self._store.path(self._folder)}; "
                "publish to a place that all ranks share"
            )

    def switch(self) -> None:
        key = manifest_key(self.manifest.number)
        if not self._store.create(key, self.text):
            raise NumberTakenError(f"{self._store.path(key)} exists already")
