"""The hidden folder in which a save writes its files until it commits them."""

import errno
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pydist.checkpoint.formats.file_names import CONFIG
from pydist.checkpoint.formats.training_state import POINTER
from pydist.checkpoint.storage.base import PathLike
from pydist.checkpoint.storage.local import LocalStorage
from pydist.checkpoint.storage.lookup import stored_path
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.writers.states import TEMP_DIR_PREFIX, remove_uncommitted_state
from pydist.core.errors import PydistError

_ABANDONED_SECONDS = 24 * 3600
"""Where there are no locks, a temporary folder that is untouched for so long is a killed save's."""


class TempDir(NamedTuple):
    """A save's hidden folder. It lies inside the checkpoint's, so that files can be renamed out."""

    path: StoredPath
    in_place: bool
    """Whether files go straight into the checkpoint's own folder, for lack of a rename."""

    @property
    def token(self) -> str:
        """The random part of the folder's name, which also names this save's files and state."""
        return self.path.name.removeprefix(TEMP_DIR_PREFIX)

    @property
    def folder(self) -> StoredPath:
        """The checkpoint's own folder."""
        return self.path.parent

    @property
    def files(self) -> StoredPath:
        """The folder in which the ranks write the new checkpoint's files."""
        return self.folder if self.in_place else self.path

    @property
    def shard_suffix(self) -> str:
        """What the ranks add to the names of the model's shards.

        In a bucket they write beside the old checkpoint, and beside any save that has stalled.
        """
        return f"-{self.token}" if self.path.storage.is_remote else ""


def new_hidden_folder(folder: StoredPath) -> StoredPath:
    """A name for a save's hidden folder, with a new token."""
    return folder / f"{TEMP_DIR_PREFIX}{uuid.uuid4().hex[:8]}"


@contextmanager
def open_temp_dir(place: PathLike) -> Iterator[TempDir]:
    """Lock a checkpoint's folder on a disk, and make a hidden folder in it. Only rank 0 calls this.

    The hidden folder is removed at the end, and those of killed saves at the start. A save that
    fails leaves nothing behind, not even the checkpoint's folder if that was new.
    """
    folder = Path(place)
    is_new = not folder.exists()
    if not is_new and not folder.is_dir():
        raise PydistError(f"{folder} is a file, and a checkpoint is a folder")
    storage = LocalStorage(folder)
    storage.make_folder("", parents=True)
    path = Path(new_hidden_folder(stored_path(place)))
    in_place = False
    try:
        with storage.lock() as is_locked:
            for leftover in folder.glob(f"{TEMP_DIR_PREFIX}*"):
                if is_locked or is_abandoned(leftover):
                    _discard(leftover)
            path.mkdir()
            names_before = set(stored_path(place).names())
            if not _can_rename(path):
                _require_no_checkpoint(folder, names_before)
                in_place = True
            yield TempDir(stored_path(path), in_place)
    except BaseException:
        if in_place:
            for name in set(stored_path(place).names()) - names_before:
                storage.remove(name)
        raise
    finally:
        _discard(path)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def is_abandoned(temp_dir: Path) -> bool:
    """Whether a hidden folder has been untouched for so long that its save must be dead."""
    with suppress(OSError):
        last_change = max(path.stat().st_mtime for path in (temp_dir, *temp_dir.iterdir()))
        return time.time() - last_change > _ABANDONED_SECONDS
    return False


def _can_rename(temp_dir: Path) -> bool:
    """Try a rename. This also leaves a file, without which a mounted bucket shows no folder."""
    (temp_dir / "probe").touch()
    try:
        LocalStorage(temp_dir).rename("probe", "probed")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        return False
    return True


def _require_no_checkpoint(folder: Path, names: Collection[str]) -> None:
    """Refuse to write in place over an old checkpoint, which a crash would leave half replaced."""
    if any(".safetensors" in name or name in (CONFIG, POINTER) for name in names):
        raise PydistError(
            f"files in {folder} cannot be renamed, so its checkpoint cannot be "
            "replaced safely; save to a new folder"
        )


def _discard(temp_dir: Path) -> None:
    """Remove a hidden folder, and its training state if that was moved out but never committed."""
    remove_uncommitted_state(stored_path(temp_dir))
    LocalStorage(temp_dir.parent).discard_folder(temp_dir.name)
