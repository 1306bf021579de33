"""Which training states a save would replace, whether it may, and their removal.

Each save gives its state's folder a random name, which no other state ever has. That name is how
a process recognises the states that it has loaded or written.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from pydist.checkpoint.formats.file_names import INDEX
from pydist.checkpoint.formats.training_state import (
    LISTING,
    POINTER,
    PREFIX,
    EntryKind,
    StateListing,
)
from pydist.checkpoint.readers.huggingface import current_state
from pydist.checkpoint.storage.base import StoreError, ignoring_damage
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError, abbreviate

TEMP_DIR_PREFIX = ".pydist-draft-"
"""A save's hidden folder has this name, followed by the same token as its state's folder."""

_STATE_NAME = re.compile(PREFIX + "[0-9a-f]{8}")

_known_states: dict[str, Mapping[str, EntryKind]] = {}
"""The entries of each state that this process has loaded or written, by its folder's name."""


def kinds_listed(listing: StateListing) -> dict[str, EntryKind]:
    """The kind of each of a state's entries, by name."""
    return {name: entry.kind for name, entry in listing.entries.items()}


def remember_state(name: str, listing: StateListing) -> None:
    """Note that this process has loaded or written the state whose folder has that name."""
    _known_states[name] = kinds_listed(listing)


def is_known(name: str) -> bool:
    """Whether this process has loaded or written the state whose folder has that name."""
    return name in _known_states


def state_folders(folder: StoredPath) -> list[StoredPath]:
    """The folders of all states in a checkpoint's folder, committed or not."""
    return [folder / name for name in folder.names() if _STATE_NAME.fullmatch(name)]


def _is_uncommitted(temp_dir: StoredPath) -> bool:
    """Whether a save's hidden folder still has its index, which is moved out at the commit."""
    return (temp_dir / INDEX).exists() or (temp_dir / POINTER).exists()


def _was_stopped(state: StoredPath) -> bool:
    """Whether a state's save has not come to its end."""
    temp_dir = state.parent / (TEMP_DIR_PREFIX + state.name.removeprefix(PREFIX))
    if temp_dir.is_dir() and _is_uncommitted(temp_dir):
        return True
    # An upload may land after its save has failed and tidied up.
    return state.storage.is_remote and not (state / LISTING).is_file()


def _orphans(folder: StoredPath) -> list[StoredPath]:
    """The states in a folder whose index names none, but for those of saves that were stopped."""
    return [state for state in state_folders(folder) if not _was_stopped(state)]


def uncommitted_states(folder: StoredPath) -> list[StoredPath]:
    """The states whose saves are under way, or were stopped before their switch."""
    current = None
    with ignoring_damage():
        current = current_state(folder)
    return [state for state in state_folders(folder) if state != current and _was_stopped(state)]


def states_at_stake(folder: StoredPath, *, is_state: bool) -> list[StoredPath]:
    """The training states that a save to `folder` would replace.

    `is_state` says whether that save is itself of a training state, or of a plain checkpoint.
    """
    if not folder.is_dir():
        return []
    try:
        current = current_state(folder)
    except StoreError:
        raise
    except PydistError:
        return _orphans(folder)  # The index is damaged, so any of them may be the one.
    if current is not None and current.is_dir():
        return [current]
    # Another program has replaced the index, or it names a state that is not there. What is left
    # may be a run's only moments. A plain checkpoint leaves them alone, and a state does not.
    return _orphans(folder) if is_state else []


def require_replaceable(states: Iterable[StoredPath], entries: Mapping[str, EntryKind]) -> None:
    """Refuse to replace other work, or a state of our own by one with fewer `entries`."""
    for state in states:
        if state.name not in _known_states:
            raise PydistError(
                f"{state.parent} holds a training state that this process has neither loaded nor "
                "written; resume it with load_state, save to another folder, or replace it with "
                "overwrite=True (--overwrite)"
            )
        lost = []
        for name, kind in _known_states[state.name].items():
            # A plain value, such as None, does not stand in for a module or an optimizer.
            if name not in entries or (entries[name] == "value" and kind != "value"):
                lost.append(repr(name))
        if lost:
            raise PydistError(
                f"the training state in {state.parent} has {abbreviate(lost, 12)}, which this save "
                "would lose; save all its entries with save_state, save to another folder, or "
                "replace it with overwrite=True (--overwrite)"
            )


def remove_states(
    folder: StoredPath, *, but: str | None = None, keeps_pointer: bool = False
) -> None:
    """Remove the states that a commit has replaced, which are all but the one named `but`."""
    if not keeps_pointer and (folder / POINTER).exists():
        (folder / POINTER).unlink()
        folder.sync()
    for state in state_folders(folder):
        if state.name != but:
            state.discard_folder()


def remove_uncommitted_state(temp_dir: StoredPath) -> None:
    """Remove the state that a save has moved out of its hidden folder, if it never committed."""
    if not _is_uncommitted(temp_dir):
        return
    folder = temp_dir.parent
    name = PREFIX + temp_dir.name.removeprefix(TEMP_DIR_PREFIX)
    with suppress(PydistError):
        # The switch comes a moment before the index is moved.
        if current_state(folder) == folder / name:
            return
    (folder / name).discard_folder()
