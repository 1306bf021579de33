"""Describes every version in a place, for a user who wants to see them all."""

from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

from pydist.checkpoint.formats.versions import parts_nbytes
from pydist.checkpoint.storage.history import DamagedVersionError, VersionHistory

_READS_AT_ONCE = 16


class ListedVersion(NamedTuple):
    """One manifest of a place. The field names are the keys of `pydist versions --json`."""

    version: int | None
    time: float | None
    """In seconds since 1970."""
    nbytes: int | None
    """The size of its tensors and of its patch."""
    kind: Literal["anchor", "patch", "damaged"]
    folder: str | None
    is_dropped: bool
    """Whether a resumed run has taken it back."""
    damage: str | None = None
    """What is wrong with its manifest, of which nothing else is then known."""


def list_versions(history: VersionHistory) -> list[ListedVersion]:
    """Every manifest of a place, oldest first."""
    tip = history.before()
    line = set(tip.line(history.numbers)) if tip else set()

    def describe(number: int) -> ListedVersion:
        is_dropped = tip is not None and number < tip.number and number not in line
        try:
            manifest = history.read(number)
        except DamagedVersionError as error:
            return ListedVersion(None, None, None, "damaged", None, is_dropped, str(error))
        anchor = manifest.anchor
        nbytes = parts_nbytes(anchor.parts if anchor else None) + parts_nbytes(manifest.patch)
        kind: Literal["anchor", "patch"] = "anchor" if anchor else "patch"
        return ListedVersion(
            manifest.version, manifest.time, nbytes, kind, manifest.folder, is_dropped
        )

    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        return list(pool.map(describe, history.numbers))
