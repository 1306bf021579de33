"""Notices that the newest version can no longer be read, so that the next one heals the place.

A patch is of no use without every file since its anchor. Before each version, rank 0 looks for
those files in the store's listings. It reads no weights, and so finds what is missing or cut, and
not what is altered. The number of its requests is bounded, however long the chain is.
"""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

from pydist.checkpoint.formats.versions import Manifest, least_sizes_bytes, manifest_key
from pydist.checkpoint.storage.history import DamagedVersionError, VersionHistory

_MOST_WATCHED = 64
_FOLDERS_AT_THE_END = 4
_FOLDERS_IN_TURN = 3


class ChainWatch:
    """The anchor and the latest patches on which the next patch would depend."""

    def __init__(self, history: VersionHistory, chain: list[Manifest]) -> None:
        self._history = history
        self._anchor = chain[0]
        self._watched = deque(chain, _MOST_WATCHED)
        self._turn = 0
        """Which of the folders in the middle of the chain is listed next."""

    @property
    def last(self) -> Manifest:
        return self._watched[-1]

    @property
    def first_watched(self) -> int:
        """The number from which the history must be refreshed before a `check`."""
        return self._watched[0].number

    def append(self, manifest: Manifest) -> None:
        self._watched.append(manifest)

    def check(self) -> None:
        """Raise `DamagedVersionError` if a manifest has changed, or a file is gone or cut."""
        history = self._history
        for manifest in self._watched:
            if history[manifest.number].folder != manifest.folder:
                path = history.store.path(manifest_key(manifest.number))
                raise DamagedVersionError.of(manifest.number, f"{path} has been replaced")

        patches = [manifest for manifest in self._watched if manifest is not self._anchor]
        chosen = [self._anchor, *patches[-_FOLDERS_AT_THE_END:]]
        middle = patches[:-_FOLDERS_AT_THE_END]
        for _ in range(min(_FOLDERS_IN_TURN, len(middle))):
            self._turn = (self._turn + 1) % len(middle)
            chosen.append(middle[self._turn])
        with ThreadPoolExecutor(len(chosen)) as pool:
            list(pool.map(self._check_folder, chosen))

    def _check_folder(self, manifest: Manifest) -> None:
        anchor = manifest.anchor
        if anchor is None:
            sizes_bytes = least_sizes_bytes(manifest.patch)
        else:
            sizes_bytes = dict.fromkeys(anchor.companions, 0) | least_sizes_bytes(anchor.parts)
        if sizes_bytes:
            self._history.require_files(manifest, sizes_bytes)
