"""Removes the versions that are no longer kept, and the files of publishes that have failed.

Rank 0 lists the place's folders once. From then on it knows each new folder, since it names them.
So a publish costs the same however many versions the place has.
"""

import math
import time
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from concurrent.futures import wait
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from pydist._warnings import warn
from pydist.checkpoint.formats.versions import Manifest, number_of_folder
from pydist.checkpoint.storage.base import FileInfo
from pydist.checkpoint.storage.history import VersionHistory
from pydist.core.errors import PydistError
from pydist.shell.background import run_in_thread

_REMOVAL_SECONDS = 3.0


class _VersionSummary(NamedTuple):
    """What pruning needs to know of a manifest."""

    time: float
    is_anchor: bool


class Pruner:
    """Keeps one place tidy, for its publisher's rank 0.

    Args:
        history: The place's versions.
        keep: How many of the newest versions to keep, or None for all.
        grace: How long a version stays for its readers, once it is no longer kept.
    """

    def __init__(self, history: VersionHistory, keep: int | None, grace: timedelta) -> None:
        self._history = history
        self._store = history.store
        self._keep = keep
        self._grace = grace
        self._folders: dict[int, set[str]] = {}
        """The folders that are known to be in the place, by number. One number may have several."""
        self._is_listed = False
        self._attempts: dict[str, int] = {}
        """The number of each folder of which it is not settled whether it is a version's."""
        self._has_failed = False
        self._summaries: dict[tuple[int, FileInfo], _VersionSummary | None] = {}
        self._aged_number: int | None = None
        """That of the last manifest which was found to be older than `grace`."""

    # Folders that are no version's

    def note_attempt(self, folder: str) -> None:
        """Note a folder into which the writers are about to write."""
        number = number_of_folder(folder)
        assert number is not None
        self._attempts[folder] = number
        self._folders.setdefault(number, set()).add(folder)

    def _list_folders(self, first_number: int) -> None:
        """Learn of all folders. Those from a number on are what killed publishers have left."""
        for name in self._store.folders():
            number = number_of_folder(name)
            if number is not None:
                self._folders.setdefault(number, set()).add(name)
                if number >= first_number:
                    self._attempts[name] = number
        self._is_listed = True

    def _remove_overtaken(self, newest: Manifest) -> None:
        """Remove the attempts whose numbers other manifests have got."""
        for folder, number in list(self._attempts.items()):
            if number > newest.number:
                continue
            manifest = newest if number == newest.number else self._history.get(number)
            if manifest is not None and manifest.folder != folder:
                self._store.remove(folder)
            del self._attempts[folder]

    def remove_failed(self, folder: str | None) -> None:
        """Note that a publish has failed, and remove its folder, which may have filled the disk.

        A failure is often the store's, so this does not wait long. `make_room` tries again.
        """
        self._has_failed = True
        if folder is not None:
            wait([run_in_thread(partial(self._store.remove, folder))], _REMOVAL_SECONDS)

    def make_room(self, unanswered: Collection[str]) -> None:
        """If the last publish has failed, remove all that can go before the next one is written.

        The history is fresh, and its last manifest is no rival's.
        """
        if not self._has_failed:
            return
        numbers = self._history.numbers
        next_number = numbers[-1] + 1 if numbers else 0
        try:
            self._list_folders(next_number)
            for folder, number in list(self._attempts.items()):
                if number >= next_number and folder not in unanswered:
                    self._store.remove(folder)
                    del self._attempts[folder]
            newest = self._history.before()
            if newest is not None:
                self._prune(newest)
        except PydistError:
            return  # The publish may work even so, and says what is wrong if it does not.
        self._has_failed = False

    # Versions that are no longer kept

    def prune(self, newest: Manifest) -> None:
        """Remove what a new version has made needless.

        This is not the commit's `clean_up`, because the other ranks need not wait for it. A failure
        here harms no version, and so is only a warning.
        """
        try:
            if not self._is_listed:
                self._list_folders(newest.number)
            self._prune(newest)
        except PydistError as error:
            warn(f"version {newest.version} is published, but old files remain: {error}")

    def _prune(self, newest: Manifest) -> None:
        self._remove_overtaken(newest)
        if self._keep is None:
            return
        history = self._history
        history.refresh()
        first_number = self._first_needed(newest, self._keep)

        # The newest go first, so that every version that is still listed is whole.
        for number in reversed(history.numbers[: bisect_left(history.numbers, first_number)]):
            self._summaries.pop((number, history.listing(number)), None)
            history.remove(number)
        for number in [number for number in self._folders if number < first_number]:
            for folder in self._folders[number]:
                self._store.remove(folder)
            del self._folders[number]

    def _summary(self, number: int) -> _VersionSummary | None:
        """The summary of a manifest, or None if the manifest is damaged."""
        key = (number, self._history.listing(number))
        if key not in self._summaries:
            manifest = self._history.get(number)
            summary = None
            if manifest is not None:
                summary = _VersionSummary(manifest.time, manifest.anchor is not None)
            self._summaries[key] = summary
        return self._summaries[key]

    def _time_of(self, number: int) -> float:
        summary = self._summary(number)
        return summary.time if summary else math.inf

    def _newest_before(self, moment: float) -> Manifest | None:
        """The version that was the newest at some moment. Each call has a later moment."""
        numbers = self._history.numbers
        if self._aged_number is None or self._aged_number > numbers[-1]:
            end = bisect_right(numbers, moment, key=self._time_of)
        else:
            end = bisect_right(numbers, self._aged_number)
        while end < len(numbers):
            summary = self._summary(numbers[end])
            if summary is not None and summary.time > moment:
                break
            end += 1
        self._aged_number = numbers[end - 1] if end else -1
        return self._history.before(self._aged_number + 1)

    def _first_needed(self, newest: Manifest, keep: int) -> int:
        """The number of the oldest version that must stay.

        A reader may still be on any of the `keep` versions that were the newest `grace` ago. The
        oldest of those needs the last anchor up to it, and every patch since. A resumed run may
        keep still older ones, which were not among those.
        """
        numbers = self._history.numbers
        aged = self._newest_before(time.time() - self._grace.total_seconds()) if numbers else None
        if aged is None:
            return 0
        kept = aged.line(numbers)[-keep:] + newest.line(numbers)[-keep:]
        for position in reversed(range(bisect_right(numbers, min(kept)))):
            summary = self._summary(numbers[position])
            if summary is not None and summary.is_anchor:
                return numbers[position]
        return 0
