"""A publisher's rank 0: it names the next version in a place, and makes it exist.

It takes nothing for granted from one version to the next. A manifest whose upload seemed to fail
may have landed since, a file may have been lost, and another publisher may have written. So each
version begins with a look at the end of the place, and is an anchor unless all is as it was left.
"""

import secrets
import time
from contextlib import suppress
from typing import NamedTuple

from pydist.checkpoint.formats.versions import (
    MAX_VERSION,
    Manifest,
    NumberRanges,
    folder_name,
    merged,
)
from pydist.checkpoint.publishing.commit import (
    AnchorContents,
    FilesNotVisibleError,
    ManifestCommit,
    NextVersion,
    NumberTakenError,
    WrittenFiles,
)
from pydist.checkpoint.publishing.pruning import Pruner
from pydist.checkpoint.publishing.watch import ChainWatch
from pydist.checkpoint.storage.history import DamagedVersionError, VersionHistory
from pydist.core.errors import PydistError


class PlaceStanding(NamedTuple):
    """What rank 0 has found at the end of the place, as the other ranks need it."""

    version: int | None
    """The newest version that stays."""
    base: str | None
    """The folder of the last version that is known to be the writers' own, and whole."""
    damage: str | None
    """Why the newest version can no longer be read, if that is so."""


class Committer:
    """Adds versions to a place, one after another.

    For each version rank 0 calls `catch_up`, `plan` and `commit`, in that order.

    Args:
        history: The place's versions.
        pruner: It is told of each folder, which it removes if no version comes of it.
        resume_from: The first version of a dead run, which the next commit takes back.

    Attributes:
        tip: The last manifest that can be read, or None in an empty place.
        version: The newest version that stays, or None.
    """

    def __init__(self, history: VersionHistory, pruner: Pruner, resume_from: int | None) -> None:
        self._history = history
        self._store = history.store
        self._pruner = pruner
        self._resume_from = resume_from
        self._began = time.time()

        self.tip = history.before()
        self.version = self._last_version_kept()
        self._promised_version = self.version
        """What later versions must exceed. One whose publish has failed does not count."""
        self._last_known = self.tip
        """The last manifest that this publisher has made or accepted. It may since be lost."""
        self._has_committed = False
        self._chain: ChainWatch | None = None
        """The chain of the version from which the writers' changes count."""
        self._uncommitted: str | None = None
        """The folder of this publish, while no manifest of it can exist."""
        self._unanswered: set[str] = set()
        """The folders of versions that may yet appear, since the store has not said."""
        self._last_attempt: Manifest | None = None
        """The one of those that has the very values which the writers hold."""

    def _last_version_kept(self) -> int | None:
        kept = self.tip
        if kept is not None and self._resume_from is not None:
            kept, _ = self._history.split(kept, self._resume_from)
        return None if kept is None else kept.version

    @property
    def can_patch(self) -> bool:
        """Whether the next version will follow `tip` directly, so that it pays to read that."""
        tip = self.tip
        if tip is None or tip.number != self._history.numbers[-1]:
            return False
        return tip.version == self.version

    def start_from(self, chain: list[Manifest]) -> None:
        """Note that the writers have read the last version of this chain."""
        self._chain = ChainWatch(self._history, chain)

    def _note(self, manifest: Manifest) -> None:
        """Note that one of this publisher's own manifests exists."""
        self._last_known = manifest
        self._has_committed = True
        self._resume_from = None
        self._unanswered.remove(manifest.folder)

        attempt = self._last_attempt
        self._last_attempt = None
        if attempt is None or attempt.folder != manifest.folder:
            # It has landed so late that the writers have gone on to other values.
            self._chain = None
        elif manifest.anchor is not None:
            self.start_from([manifest])
        elif self._chain is not None:
            self._chain.append(manifest)

    def _is_known(self, manifest: Manifest) -> bool:
        """Whether a manifest is the last that is known, or is before that."""
        known = self._last_known
        return known is not None and manifest.number <= known.number and manifest.time <= known.time

    def catch_up(self) -> PlaceStanding:
        """Look at the end of the place, which no other publisher may have written."""
        self._history.refresh(self._chain.first_watched if self._chain else None)
        tip = self._history.before()
        is_straggler = False
        if tip is not None and tip.folder in self._unanswered:
            self._note(tip)
        elif tip is not None and not self._is_known(tip):
            # The last upload of the publisher before may land after this one has begun.
            is_straggler = tip.time < self._began and not self._has_committed
            if not is_straggler:
                raise PydistError(
                    f"another publisher has published version {tip.version} in "
                    f"{self._store.name}; give each run a place of its own, or make a new "
                    "Publisher to go on from there"
                )
        self.tip = tip
        self.version = self._last_version_kept()
        if is_straggler:
            self._last_known = tip
            self._promised_version = self.version

        damage = None
        try:
            if self._chain is not None:
                self._chain.check()
        except DamagedVersionError as error:
            damage = str(error)
            self._chain = None
        self._pruner.make_room(self._unanswered)
        base = self._chain.last.folder if self._chain else None
        return PlaceStanding(self.version, base, damage)

    def plan(self, version: int) -> NextVersion:
        """Name the folder of the next version, and find what it follows and what it drops."""
        promised = self._promised_version
        if promised is not None and version <= promised:
            raise PydistError(
                f"{self._store.name} has version {promised} already, and versions must rise; "
                f"{version} does not. If this run has resumed from an earlier step, make the "
                f"Publisher with resume_from={version}"
            )
        if version > MAX_VERSION:
            raise PydistError("version has over 200 digits; give a shorter one")
        # If that version still appears, it is not what the writers will then hold.
        self._last_attempt = None

        numbers = self._history.numbers
        number = numbers[-1] + 1 if numbers else 0
        first_dropped = self._first_dropped(version)
        folder = folder_name(number, version, secrets.token_hex(4))
        self._pruner.note_attempt(folder)
        self._uncommitted = folder

        base = None
        if self._chain is not None and self._chain.last.number + 1 == first_dropped == number:
            base = self._chain.last.folder
        return NextVersion(version, folder, base, self._all_dropped(first_dropped, number))

    def _first_dropped(self, version: int) -> int:
        """The number from which the next version drops all manifests.

        Those are a dead run's, and any damaged ones at the end, whose versions nobody knows.
        """
        first_version = version if self._resume_from is None else min(version, self._resume_from)
        kept = self.tip
        if kept is not None and kept.version >= first_version:
            kept, _ = self._history.split(kept, first_version)
        return 0 if kept is None else kept.number + 1

    def _all_dropped(self, first_dropped: int, number: int) -> NumberRanges:
        """What the next manifest lists as dropped: the new range, and the earlier ones."""
        ranges = [(first_dropped, number)]
        for manifest in (self.tip, self._last_known):
            if manifest is not None:
                ranges += [(begin, min(end, number)) for begin, end in manifest.dropped]
        # A range whose manifests have all been pruned need not be carried on.
        oldest = self._history.numbers[0] if self._history.numbers else 0
        return merged((begin, end) for begin, end in ranges if end > oldest)

    def commit(
        self, planned: NextVersion, contents: AnchorContents | None, patch: WrittenFiles | None
    ) -> int | None:
        """Make a version of the files that the writers have put in its folder.

        It is an anchor if it has `contents`. It may have a `patch` as well, or only that.

        Returns its size. None means that an earlier manifest, which is no rival's, has landed
        meanwhile and taken its number. It must then be planned and written again.
        """
        commit = ManifestCommit(self._store, planned, contents, patch)
        try:
            commit.prepare()
        except FilesNotVisibleError as error:
            self.catch_up()  # Another publisher may have pruned them, which is the better message.
            raise PydistError(str(error)) from None

        self._uncommitted = None
        self._unanswered.add(planned.folder)
        self._last_attempt = commit.manifest
        self._history.expect(commit.manifest, commit.text)
        with suppress(NumberTakenError):
            commit.switch()
            self._note(commit.manifest)
            self.tip = commit.manifest
            self.version = planned.version
            self._promised_version = planned.version
            return commit.nbytes

        self._unanswered.remove(planned.folder)
        self._uncommitted = planned.folder
        self._last_attempt = None
        self.catch_up()
        if commit.manifest.number not in self._history.numbers:
            raise PydistError(
                f"{self._store.name} refuses manifest number {commit.manifest.number} as taken, "
                "and does not list it; try again"
            )
        return None

    def give_up(self) -> None:
        """After a failed publish, remove its files, unless its manifest may still land."""
        folder = self._uncommitted
        self._uncommitted = None
        if folder is not None or self._last_attempt is not None:
            self._pruner.remove_failed(folder)
