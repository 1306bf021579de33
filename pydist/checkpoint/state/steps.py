"""The steps in a `CheckpointManager`'s place: which are whole, and which a new one makes unneeded.

Each step has a folder, `step-N`. Nothing else records it, so a step is whole exactly when its
training state has been committed, and a user may copy or delete folders by hand. Nothing here is
collective.
"""

import logging
import re
from collections.abc import Container, Iterator
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from pydist.checkpoint.formats.file_names import INDEX, SINGLE
from pydist.checkpoint.formats.training_state import LISTING, POINTER
from pydist.checkpoint.readers.huggingface import current_state
from pydist.checkpoint.storage.base import ignoring_damage
from pydist.checkpoint.storage.local import LOCK_FILE
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.writers.removal import REMOVAL_MARK, remove_folder
from pydist.checkpoint.writers.states import TEMP_DIR_PREFIX, is_known
from pydist.core.errors import PydistError, abbreviate

_STEP_NAME = re.compile(r"step-(0|[1-9][0-9]*)")
_DCP_METADATA = ".metadata"
"""DCP writes this file last. torchtitan gives its steps the same names as we do."""

_log = logging.getLogger("pydist")


class StepContents(Enum):
    """What a step's folder holds."""

    OWN_STATE = auto()
    DCP_STATE = auto()
    """It can be resumed, and is never removed."""
    LEFTOVERS = auto()
    """Only the files of a save or a removal that has not come to its end."""
    OTHER = auto()
    """Anything else, such as a model that has lost its state. It is neither listed nor removed."""


class StepFolder(NamedTuple):
    """One look at a step's folder."""

    step: int
    path: StoredPath
    contents: StepContents
    state: str = ""
    """The name of its training state, which no other save has."""

    @property
    def is_whole(self) -> bool:
        return self.contents in (StepContents.OWN_STATE, StepContents.DCP_STATE)


def step_path(place: StoredPath, step: int) -> StoredPath:
    return place / f"step-{step}"


def look_at_step(place: StoredPath, step: int) -> StepFolder:
    """Find out what a step's folder holds. An outage raises, and is never taken for an answer."""
    path = step_path(place, step)
    with ignoring_damage():  # That includes a folder which another process has just removed.
        names = set(path.names(hidden=True))
        if REMOVAL_MARK in names:
            return StepFolder(step, path, StepContents.LEFTOVERS)
        state = current_state(path)
        if state is not None and (state / LISTING).is_file():
            return StepFolder(step, path, StepContents.OWN_STATE, state.name)
        if _DCP_METADATA in names:
            return StepFolder(step, path, StepContents.DCP_STATE)

    with ignoring_damage():
        names = set(path.names(hidden=True))
        has_begun = any(name.startswith(TEMP_DIR_PREFIX) for name in names)
        has_ended = not names.isdisjoint([INDEX, SINGLE, POINTER])
        if names <= {LOCK_FILE} or (has_begun and not has_ended):
            return StepFolder(step, path, StepContents.LEFTOVERS)
    return StepFolder(step, path, StepContents.OTHER)


def _numbers_in(place: StoredPath) -> list[int]:
    """The steps that have a folder, whole or not, in rising order."""
    if not place.is_dir():
        return []
    matches = map(_STEP_NAME.fullmatch, place.names())
    return sorted(int(match[1]) for match in matches if match)


def look_at_steps(place: StoredPath, but: Container[int] = ()) -> list[StepFolder]:
    """All the steps' folders, in rising order."""
    looks = [partial(look_at_step, place, step) for step in _numbers_in(place) if step not in but]
    return place.storage.run_all(looks)


def _newest_first(place: StoredPath) -> Iterator[StepFolder]:
    """The steps' folders, each of which is looked at only when it is asked for."""
    return (look_at_step(place, step) for step in reversed(_numbers_in(place)))


def latest_step(place: StoredPath) -> int | None:
    return next((folder.step for folder in _newest_first(place) if folder.is_whole), None)


def require_place_for_steps(place: StoredPath) -> None:
    """Refuse a place whose run would be overlooked, so that training would start from scratch."""
    if place.is_dir():
        if current_state(place) is not None or (place / _DCP_METADATA).is_file():
            raise PydistError(
                f"{place} is itself a training state, and a CheckpointManager's place has one for "
                f"each step; move it to a folder such as {step_path(place, 100)}, or resume it "
                "with load_state and give the manager another place"
            )
    elif place.on_disk is not None and place.exists():
        raise PydistError(f"{place} is a file, and a CheckpointManager needs a folder")


class StepPlan(NamedTuple):
    """What saving one step does to the others."""

    superseded: list[StepFolder]
    """The latest whole step, and then the whole steps that go."""
    removals: list[StepFolder]
    """What goes once the new step is whole, in this order."""


class Retention:
    """Decides which steps a run keeps. Only rank 0 uses it.

    It removes only its own run's steps: those that this process has loaded or written, and all
    before one that the run has resumed from.

    Args:
        keep: How many whole steps stay, or None for all.
    """

    def __init__(self, keep: int | None) -> None:
        self._keep = keep
        self._saved_steps: set[int] = set()
        self._empty_steps: set[int] = set()
        """Earlier steps that have no files. Some stores go on listing an emptied folder."""
        self._resumed_step = -1
        self._has_seen_all = False
        self._has_warned = False

    def plan(
        self, place: StoredPath, step: int, *, loaded_step: int | None, overwrite: bool
    ) -> StepPlan:
        """Refuse a save of `step`, or say what it supersedes. `loaded_step` was the last loaded."""
        self._empty_steps = {earlier for earlier in self._empty_steps if earlier < step}
        folders = self._look(place, step)
        own_folder = next((folder for folder in folders if folder.step == step), None)
        if own_folder is not None and own_folder.contents is StepContents.DCP_STATE:
            raise PydistError(f"{own_folder.path} holds DCP's checkpoint; save a later step")
        if own_folder is not None and (own_folder.path / REMOVAL_MARK).exists():
            _remove(own_folder)

        whole = [folder for folder in folders if folder.is_whole]
        later = [folder for folder in whole if folder.step > step]
        has_gone_back = loaded_step is not None and loaded_step <= step
        _require_dispensable(later, step, has_gone_back=has_gone_back, overwrite=overwrite)
        earlier = [folder for folder in whole if folder.step < step]
        unneeded = self._unneeded(earlier, overwrite=overwrite)
        self._saved_steps.add(step)

        leftovers = [
            folder
            for folder in folders
            if folder.contents is StepContents.LEFTOVERS and folder.step < step
        ]
        if place.storage.is_remote:
            self._empty_steps.update(folder.step for folder in leftovers if _is_empty(folder))
            leftovers = [folder for folder in leftovers if folder.step not in self._empty_steps]
        # The later steps go first, since they would be resumed in place of the new one.
        return StepPlan([*whole[-1:], *later, *unneeded], [*later[::-1], *unneeded, *leftovers])

    def _look(self, place: StoredPath, step: int) -> list[StepFolder]:
        """The folders that matter. A run that keeps every step looks at them all only once."""
        if self._keep is not None or not self._has_seen_all:
            self._has_seen_all = True
            return look_at_steps(place, but=self._empty_steps)
        folders = []
        for folder in _newest_first(place):
            folders.append(folder)
            if folder.is_whole and folder.step < step:
                break
        return folders[::-1]

    def _unneeded(self, earlier: list[StepFolder], *, overwrite: bool) -> list[StepFolder]:
        """Those of the whole steps before a new one that need not be kept."""
        if self._keep is None:
            return []
        for folder in earlier:
            if is_known(folder.state) and folder.step not in self._saved_steps:
                self._resumed_step = max(self._resumed_step, folder.step)

        own: list[StepFolder] = []
        others: list[StepFolder] = []
        for folder in earlier:
            if folder.contents is StepContents.OWN_STATE:
                is_own = overwrite or is_known(folder.state) or folder.step <= self._resumed_step
                (own if is_own else others).append(folder)
        if others and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s also has %s, from which this run has not resumed, so they are not pruned",
                others[0].path.parent,
                abbreviate([folder.path.name for folder in others]),
            )
        return own[: max(len(own) + 1 - self._keep, 0)]


def _is_empty(folder: StepFolder) -> bool:
    return not folder.path.storage.keys_under(folder.path.key)


def _require_dispensable(
    later: list[StepFolder], step: int, *, has_gone_back: bool, overwrite: bool
) -> None:
    """Refuse a step that comes before others, unless those may go."""
    if not later:
        return
    latest = later[-1]
    problem = f"{latest.path.parent} has step {latest.step}, which is later than step {step}"
    if any(folder.contents is StepContents.DCP_STATE for folder in later):
        raise PydistError(f"{problem}; resume from it, or save to another place")
    if not overwrite and not (has_gone_back and all(is_known(folder.state) for folder in later)):
        raise PydistError(
            f"{problem}; resume from it with load(state), save to another place, or pass "
            "overwrite=True to delete the later steps"
        )


def _remove(folder: StepFolder) -> None:
    """Remove a step's folder, unless a save has landed there since it was looked at."""
    if folder.path.on_disk is not None and folder.path.on_disk.is_symlink():
        folder.path.unlink()  # What it leads to lies outside the place.
        return

    def is_unchanged() -> bool:
        now = look_at_step(folder.path.parent, folder.step)
        return now == folder or now.contents is StepContents.LEFTOVERS

    remove_folder(folder.path, is_unchanged)


def prune(plan: StepPlan, step: int) -> None:
    """Remove what a step that is now whole has made unneeded."""
    for folder in plan.removals:
        try:
            _remove(folder)
        except (PydistError, OSError) as error:
            if folder.step > step:
                raise PydistError(
                    f"step {step} is saved, but the later step {folder.step} is still there, and "
                    f"would be resumed in its place: {error}"
                ) from error
            _log.warning("step %d was not pruned, and stays for now: %s", folder.step, error)
