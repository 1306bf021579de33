"""A hidden folder in which a save writes its files, and the lock that keeps other saves out."""

import errno
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pydist.checkpoint.formats.training_state import POINTER
from pydist.checkpoint.readers.folder import CONFIG, file_names
from pydist.checkpoint.states import DRAFT_PREFIX as PREFIX
from pydist.checkpoint.states import remove_uncommitted_state
from pydist.checkpoint.storage.local import Local
from pydist.core.errors import PydistError

_LOCK = ".pydist-lock"
_ABANDONED_SECONDS = 24 * 3600


class Draft(NamedTuple):
    path: Path
    in_place: bool
    """Where nothing can be renamed, files go straight into the checkpoint's own, empty folder."""

    @property
    def token(self) -> str:
        return self.path.name.removeprefix(PREFIX)

    @property
    def shards(self) -> Path:
        return self.path.parent if self.in_place else self.path


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Yields whether there is a lock. Over NFS only a file that is open for writing has one."""
    path = folder / _LOCK
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The save before may have removed this file between our opening and our locking it.
            if not (path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())):
                raise BlockingIOError
            is_locked = True
        except BlockingIOError:
            raise PydistError(f"another process is saving to {folder}") from None
        except OSError:
            is_locked = False
        try:
            yield is_locked
        finally:
            with suppress(OSError):
                path.unlink()


def _is_abandoned(draft: Path) -> bool:
    with suppress(OSError):
        newest = max(path.stat().st_mtime for path in (draft, *draft.iterdir()))
        return time.time() - newest > _ABANDONED_SECONDS
    return False


def _can_rename(draft: Path) -> bool:
    """Also leaves a file, without which an object store shows no folder."""
    (draft / "probe").touch()
    try:
        (draft / "probe").replace(draft / "probed")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        return False
    return True


def _discard(draft: Path) -> None:
    """Remove a draft, and its training state if that was moved into place but never committed."""
    remove_uncommitted_state(draft)
    shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def drafting(folder: Path) -> Iterator[Draft]:
    """The draft is removed at the end, as are those of killed saves."""
    is_new = not folder.exists()
    if not is_new and not folder.is_dir():
        raise PydistError(f"{folder} is a file, and a checkpoint is a folder")
    folder.mkdir(parents=True, exist_ok=True)
    path, in_place = folder / f"{PREFIX}{uuid.uuid4().hex[:8]}", False
    try:
        with _locked(folder) as is_locked:
            for stale in folder.glob(f"{PREFIX}*"):
                if is_locked or _is_abandoned(stale):
                    _discard(stale)
            path.mkdir()
            before = set(file_names(folder))
            if not _can_rename(path):
                if any(".safetensors" in name or name in (CONFIG, POINTER) for name in before):
                    raise PydistError(
                        f"files in {folder} cannot be renamed, so its checkpoint cannot be "
                        "replaced safely; save to a new folder"
                    )
                in_place = True
            yield Draft(path, in_place)
    except BaseException:
        for name in set(file_names(folder)) - before if in_place else ():
            Local(folder).remove(name)
        raise
    finally:
        _discard(path)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
