"""Removes a checkpoint's whole folder, so that a kill leaves nothing that looks like a checkpoint.

A folder has many files, and no storage removes them in one step. So the first step is to add a
mark, and the last is to remove it. A folder with that mark counts as gone, and whoever finds one
may finish the removal. Saves are kept out of the folder meanwhile.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydist.checkpoint.formats.file_names import INDEX
from pydist.checkpoint.formats.training_state import POINTER
from pydist.checkpoint.storage.local import LOCK_FILE, LocalStorage, translating_os_errors
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.writers.states import TEMP_DIR_PREFIX
from pydist.checkpoint.writers.temp_dir import is_abandoned
from pydist.core.errors import PydistError

REMOVAL_MARK = ".pydist-removed"


@contextmanager
def _excluding_saves(folder: StoredPath) -> Iterator[None]:
    """Keep saves out of a folder. This raises if one is under way there."""
    storage = folder.as_storage()
    if not isinstance(storage, LocalStorage):
        from pydist.checkpoint.storage.lease import leasing  # It imports obstore.

        with leasing(folder):
            yield
        return
    with translating_os_errors(folder, "remove"), storage.lock() as is_locked:
        temp_dirs = Path(folder).glob(f"{TEMP_DIR_PREFIX}*")
        if not is_locked and not all(map(is_abandoned, temp_dirs)):
            raise PydistError(f"another process may be saving to {folder}")
        yield


def remove_folder(folder: StoredPath, is_unwanted: Callable[[], bool]) -> None:
    """Remove a folder with all that it holds. A failure raises, and the removal can be repeated.

    `is_unwanted` is asked once saves are kept out, since one may have landed until then.
    """
    storage = folder.as_storage()
    with _excluding_saves(folder):
        folder.refresh()
        if not is_unwanted():
            return
        (folder / REMOVAL_MARK).stage([b""])
        folder.sync()
        # Readers that know nothing of the mark begin at these files.
        storage.remove_files([POINTER, INDEX])
        storage.remove_all(but=[REMOVAL_MARK, LOCK_FILE])
        folder.sync()
        storage.unlink(REMOVAL_MARK)
    if folder.on_disk is not None:
        with suppress(OSError):  # Another save has just begun there.
            folder.on_disk.rmdir()
