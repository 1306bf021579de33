"""The training state in a folder: which one it is, and whether this process may replace it.

Each save gives its state's folder a random name, which no other state ever has. That name is how
a process recognises the states that it has loaded or written.
"""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from pydist.checkpoint.formats.training_state import (
    INDEX_KEY,
    LISTING,
    POINTER,
    PREFIX,
    Kind,
    StateListing,
    listing_in,
)
from pydist.checkpoint.readers.folder import (
    INDEX,
    file_names,
    inside,
    read_config,
    read_json,
    weights_file,
)
from pydist.checkpoint.storage.local import flush, reading
from pydist.core.errors import PydistError, some

DRAFT_PREFIX = ".pydist-draft-"
"""A save's hidden folder has this name, followed by the same token as its state's folder."""

_known_states: dict[str, Mapping[str, Kind]] = {}
"""The entries of each state that this process has loaded or written, by its folder's name."""


def current_state(folder: Path) -> Path | None:
    """The folder of the training state that was last committed to `folder`, if there is one."""
    names = file_names(folder)
    index: Path | None = None
    if POINTER in names:
        # It counts before a model's index, so that one rename can replace a state with a model.
        index = folder / POINTER
    elif any(".safetensors" in name for name in names):
        index = weights_file(folder, names, read_config(folder, names))
    if index is None or index.suffix != ".json":
        return None

    metadata = read_json(index).get("metadata")
    name = metadata.get(INDEX_KEY) if isinstance(metadata, dict) else None
    return inside(folder, name, index) if name else None


def read_listing(state: Path) -> StateListing:
    path = state / LISTING
    with reading(path):
        return listing_in(path.read_bytes(), str(path))


def kinds_listed(listing: StateListing) -> dict[str, Kind]:
    return {name: entry.kind for name, entry in listing.entries.items()}


def remember_state(name: str, listing: StateListing) -> None:
    """This process has loaded or written the state whose folder has that name."""
    _known_states[name] = kinds_listed(listing)


def _state_folders(folder: Path) -> list[Path]:
    return sorted(folder.glob(PREFIX + "[0-9a-f]" * 8))


def _still_has_its_index(draft: Path) -> bool:
    """The index is the last file that a save moves out of its draft."""
    return (draft / INDEX).exists() or (draft / POINTER).exists()


def _orphans(folder: Path) -> list[Path]:
    """The states of a folder that names none, but for those of saves that were stopped early."""
    orphans = []
    for state in _state_folders(folder):
        draft = folder / (DRAFT_PREFIX + state.name.removeprefix(PREFIX))
        if not _still_has_its_index(draft):
            orphans.append(state)
    return orphans


def states_at_stake(folder: Path, *, is_state: bool) -> list[Path]:
    """The training states that a save to `folder` would replace. `is_state` is of the new one."""
    if not folder.is_dir():
        return []
    try:
        current = current_state(folder)
    except PydistError:
        return _orphans(folder)  # The index is damaged, so any of them may be the one.
    if current is not None and current.is_dir():
        return [current]
    # Another program has replaced the index, or it names a state that is not there. What is left
    # may be a run's only moments. A plain checkpoint leaves them alone, and a state does not.
    return _orphans(folder) if is_state else []


def require_replaceable(states: Iterable[Path], entries: Mapping[str, Kind]) -> None:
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
                f"the training state in {state.parent} has {some(lost, 12)}, which this save "
                "would lose; save all its entries with save_state, save to another folder, or "
                "replace it with overwrite=True (--overwrite)"
            )


def remove_states(folder: Path, *, but: str | None = None, keeps_pointer: bool = False) -> None:
    """Remove the states that a commit has replaced."""
    pointer = folder / POINTER
    if not keeps_pointer and pointer.exists():
        pointer.unlink()
        flush(folder)
    for state in _state_folders(folder):
        if state.name != but:
            shutil.rmtree(state, ignore_errors=True)


def remove_uncommitted_state(draft: Path) -> None:
    """Remove what a draft's save has moved into place, if it was stopped before its commit."""
    if not _still_has_its_index(draft):
        return
    state = draft.with_name(PREFIX + draft.name.removeprefix(DRAFT_PREFIX))
    with suppress(PydistError):
        if current_state(state.parent) == state:
            return
    shutil.rmtree(state, ignore_errors=True)
