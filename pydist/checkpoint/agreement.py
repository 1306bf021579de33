"""Keeps the ranks of a layout from loading different versions, though a load is not collective.

No rank may wait for another, so they meet in a *ledger*: the process group's store, or else a
table in this process. A process numbers its loads of each shard. The first rank to make load n
enters the version that it has found, and every later rank compares its own with that entry.

A rank that finds another version is refused. It could often take the entered one instead, but a
ledger cannot tell a slow rank from one that skipped a load, which would be given old weights.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from pydist.checkpoint.readers.dispatch import OpenedCheckpoint
from pydist.checkpoint.readers.published import PublishedReader
from pydist.core.errors import PydistError
from pydist.core.layouts.layout import Layout
from pydist.shell.background import run_in_thread
from pydist.shell.identity import get_world_size, host_identity
from pydist.shell.timeouts import TIMEOUT

_STORE_SECONDS = 10.0
_SAMPLED_FILES = 8
_SAMPLES_PER_FILE = 8
_SAMPLE_BYTES = 512


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _sample(files: list[Path]) -> list[bytes]:
    """A few bytes from all over some of the files."""
    samples = []
    step = max(len(files) // _SAMPLED_FILES, 1)
    for path in files[::step]:
        with suppress(OSError), path.open("rb", buffering=0) as file:
            stride = os.fstat(file.fileno()).st_size // _SAMPLES_PER_FILE
            for number in range(1, _SAMPLES_PER_FILE + 1):
                offset = max(number * stride - _SAMPLE_BYTES, 0)
                samples.append(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return samples


class CheckpointVersion(NamedTuple):
    """What a rank has found at a path, in a form that ranks can compare."""

    revision: str | None
    """What `revision=` calls it. A folder has none."""
    contents: str
    host: str = ""
    times: str = ""
    """A digest of when a folder's files were written."""

    @classmethod
    def of(cls, opened: OpenedCheckpoint) -> "CheckpointVersion":
        if opened.revision is not None:
            return cls(opened.revision, opened.contents.revision() or opened.revision)
        stamps = {file: stamp for file, stamp in sorted(opened.contents.stamps.items()) if stamp}
        sizes = [(file.name, stamp.nbytes) for file, stamp in stamps.items()]
        times = [stamp.modified_ns for stamp in stamps.values()]
        contents = _digest((sizes, _sample(list(stamps))))
        return cls(None, contents, _digest(host_identity()), _digest(times))

    def is_same(self, other: "CheckpointVersion") -> bool:
        """Each host may have a copy of a folder, so its times count only within one host."""
        if self.contents != other.contents:
            return False
        return self.host != other.host or self.times == other.times


class _Progress:
    """This process's loads of one shard."""

    def __init__(self) -> None:
        self.count = 0
        self.last: CheckpointVersion | None = None


_progress: dict[tuple[str, int], _Progress] = {}
"""By ledger key and by the layout's rank."""
_own_ledger: dict[str, str] = {}


def _enter_in_store(key: str, text: str) -> str:
    """Enter a version unless the key has one, and return the key's."""
    store = dist.distributed_c10d._get_default_store()
    # The store's host may have stalled, and a load must not wait for another rank.
    entered = run_in_thread(partial(store.compare_set, key, "", text))
    return entered.result(_STORE_SECONDS).decode()


def _conflict(
    enter: Callable[[str, str], str], key: str, rank: int, version: CheckpointVersion
) -> CheckpointVersion | None:
    """Enter this load. Returns the version that another rank has, if this one cannot join it."""
    progress = _progress.setdefault((key, rank), _Progress())
    missed = []
    while True:
        # Passing over the entries of other versions brings this rank in step with the others
        # again, so that a refused load can be repeated.
        entry = json.dumps([rank, version])
        owner, fields = json.loads(enter(f"{key}/{progress.count}", entry))
        if version.is_same(entered := CheckpointVersion(*fields)):
            break
        missed.append(entered)
        progress.count += 1

    is_joining = owner != rank
    conflicts = missed
    if is_joining:
        # Another rank has gone on to this version too. Its earlier loads were then its own affair
        # if they only repeated what this rank has had, or if this process made them.
        if any(its.last == version for (other, _), its in _progress.items() if other == key):
            conflicts = []
        elif progress.last is not None:
            conflicts = [entered for entered in missed if not entered.is_same(progress.last)]

    progress.last = version
    if not conflicts:
        progress.count += 1
    return conflicts[-1] if conflicts else None


def _refuse_if_still_publishing(contents: PublishedReader, path: object) -> None:
    """Ranks with no ledger can only tell that a place is in use, and so may change under them."""
    manifest = contents.manifest
    if manifest.number > 0 and time.time() - manifest.time < TIMEOUT.total_seconds():
        raise PydistError(
            f"versions are being published in {path}, and the job's ranks have no process group "
            f"in which to compare theirs; give them all revision={manifest.version}, or call "
            "pydist.init_process_group first"
        )


def require_one_version(
    opened: OpenedCheckpoint, path: object, revision: int | str | None, layout: Layout, rank: int
) -> None:
    """Refuse a load if another rank of the layout has loaded another version. It never waits."""
    if len(layout.ranks) == 1 or (opened.revision and str(revision) == opened.revision):
        return

    # A store may outlive the job's processes, which then begin to count again.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    kind = type(layout).__name__, tuple(layout.ranks), len(layout.model.shapes)
    key = f"pydist/loads/{_digest((attempt, opened.place, revision, kind))}"

    conflict, is_compared = None, False
    if dist.is_initialized() and dist.get_world_size() > 1:
        with suppress(RuntimeError, TimeoutError):  # The store's host has left.
            conflict = _conflict(_enter_in_store, key, rank, CheckpointVersion.of(opened))
            is_compared = True
    if not is_compared and opened.revision is not None:
        if isinstance(opened.contents, PublishedReader) and get_world_size() > 1:
            _refuse_if_still_publishing(opened.contents, path)
        conflict = _conflict(_own_ledger.setdefault, key, rank, CheckpointVersion.of(opened))

    if conflict is None:
        return
    if conflict.revision is None:
        raise PydistError(
            f"{path} has been saved to since another rank of the layout loaded it, so the ranks "
            "would hold different weights; load it again on all of them, or save each step to a "
            "folder of its own"
        )
    raise PydistError(
        f"another rank of the layout has loaded version {conflict.revision} of {path}, which is "
        f"now at {opened.revision}; give all ranks the same revision=, such as "
        f"revision={opened.revision!r}"
    )
