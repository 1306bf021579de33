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
from typing import NamedTuple

import torch.distributed as dist

from pydist.checkpoint.readers.dispatch import OpenedCheckpoint
from pydist.checkpoint.readers.published import PublishedReader
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError
from pydist.core.layouts.layout import Layout
from pydist.integrations.torch.compat import CHECKPOINT_STORE, TORCH
from pydist.shell.background import run_in_thread
from pydist.shell.identity import get_world_size, host_identity
from pydist.shell.timeouts import TIMEOUT

_STORE_SECONDS = 10.0
_SAMPLED_FILES = 8
_SAMPLES_PER_FILE = 8
_SAMPLE_BYTES = 512


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _sample(files: list[StoredPath]) -> list[bytes]:
    """A few bytes from all over some of the files."""
    samples = []
    step = max(len(files) // _SAMPLED_FILES, 1)
    for path in files[::step]:
        with suppress(PydistError), path.open() as file:
            stride = file.nbytes // _SAMPLES_PER_FILE
            for number in range(1, _SAMPLES_PER_FILE + 1):
                samples.append(file.read(max(number * stride - _SAMPLE_BYTES, 0), _SAMPLE_BYTES))
    return samples


class CheckpointVersion(NamedTuple):
    """What a rank has found at a path, in a form that ranks can compare."""

    revision: str | None
    """What `revision=` calls it. A folder has none."""
    contents: str
    """A name or a digest of the files' contents."""
    host: str = ""
    """A digest of the host on which a folder was read."""
    times: str = ""
    """A digest of when a folder's files were written."""

    @classmethod
    def of(cls, opened: OpenedCheckpoint) -> "CheckpointVersion":
        """The version of an open checkpoint. A folder has no name for it, so it is sampled."""
        reader = opened.reader
        if opened.revision is not None:
            return cls(opened.revision, reader.revision() or opened.revision)
        stamps = {file: stamp for file, stamp in sorted(reader.stamps.items()) if stamp}
        if reader.is_remote:
            # A bucket's tags change with the contents, and are the same for every host.
            return cls(None, _digest([(file.name, stamp) for file, stamp in stamps.items()]))
        sizes = [(file.name, stamp.nbytes) for file, stamp in stamps.items()]
        times = [stamp.modified_ns for stamp in stamps.values()]
        contents = _digest((sizes, _sample(list(stamps))))
        return cls(None, contents, _digest(host_identity()), _digest(times))

    def is_same(self, other: "CheckpointVersion") -> bool:
        """Whether two ranks have found the same version.

        Each host may have its own copy of a folder, so the files' times count only within one host.
        """
        if self.contents != other.contents:
            return False
        return self.host != other.host or self.times == other.times


class _ShardLoads:
    """This process's loads of one shard."""

    def __init__(self) -> None:
        self.count = 0
        """The number of the ledger's entry that the next load is compared with."""
        self.last: CheckpointVersion | None = None
        """The version that the last load found."""


_loads: dict[tuple[str, int], _ShardLoads] = {}
"""This process's loads, by ledger key and by the layout's rank."""
_own_ledger: dict[str, str] = {}
"""The ledger of a process that loads several ranks' shards itself, or that has no store."""


def _enter_in_store(key: str, text: str) -> str:
    """Enter a version unless the key has one, and return the key's."""
    store: dist.Store = TORCH.get(*CHECKPOINT_STORE)()
    # The store's host may have stalled, and a load must not wait for another rank.
    entered = run_in_thread(partial(store.compare_set, key, "", text))
    return entered.result(_STORE_SECONDS).decode()


def _conflict(
    enter: Callable[[str, str], str], key: str, rank: int, version: CheckpointVersion
) -> CheckpointVersion | None:
    """Enter this load. Returns the version that another rank has, if this one cannot join it.

    `enter` puts a text in the ledger unless the key is taken, and returns the key's text.
    """
    loads = _loads.setdefault((key, rank), _ShardLoads())
    own_entry = json.dumps([rank, version])
    missed = []
    while True:
        # Passing over the entries of other versions brings this rank in step with the others
        # again, so that a refused load can be repeated.
        owner, fields = json.loads(enter(f"{key}/{loads.count}", own_entry))
        entered = CheckpointVersion(*fields)
        if version.is_same(entered):
            break
        missed.append(entered)
        loads.count += 1

    conflicts = missed
    if owner != rank:
        # Another rank has gone on to this version too. Its earlier loads were then its own affair
        # if this process made them, or if they only repeated what this rank has had.
        if _was_last_loaded_here(key, version):
            conflicts = []
        elif loads.last is not None:
            conflicts = [entered for entered in missed if not entered.is_same(loads.last)]

    loads.last = version
    if conflicts:
        return conflicts[-1]
    loads.count += 1
    return None


def _was_last_loaded_here(key: str, version: CheckpointVersion) -> bool:
    """Whether this process's last load of any rank's shard found that version."""
    for (other_key, _), loads in _loads.items():
        if other_key == key and loads.last == version:
            return True
    return False


def _refuse_if_still_publishing(reader: PublishedReader, path: object) -> None:
    """Refuse the newest version of a place that is in use, for ranks that share no ledger.

    Such ranks cannot compare their versions, and the newest may change between their loads.
    """
    manifest = reader.manifest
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
    # A resumed run may publish a version again, so only its folder's name pins a published one.
    exact_revision = opened.reader.revision() or opened.revision
    is_pinned = bool(exact_revision) and str(revision) == exact_revision
    if len(layout.ranks) == 1 or is_pinned:
        return

    # A store may outlive the job's processes, which then begin to count again.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    layout_summary = type(layout).__name__, tuple(layout.ranks), len(layout.model.shapes)
    key = f"pydist/loads/{_digest((attempt, opened.place, revision, layout_summary))}"

    conflict = None
    is_compared = False
    if dist.is_initialized() and dist.get_world_size() > 1:
        with suppress(RuntimeError, TimeoutError):  # The store's host has left.
            conflict = _conflict(_enter_in_store, key, rank, CheckpointVersion.of(opened))
            is_compared = True
    if not is_compared and opened.revision is not None:
        if isinstance(opened.reader, PublishedReader) and get_world_size() > 1 and revision is None:
            _refuse_if_still_publishing(opened.reader, path)
        conflict = _conflict(_own_ledger.setdefault, key, rank, CheckpointVersion.of(opened))

    if conflict is None:
        return
    if conflict.revision is None:
        raise PydistError(
            f"{path} has been saved to since another rank of the layout loaded it, so the ranks "
            "would hold different weights; load it again on all of them, or save each step to a "
            "folder of its own"
        )
    if conflict.revision == opened.revision:
        raise PydistError(
            f"another rank of the layout has loaded version {conflict.revision} of {path}, which a "
            "resumed run has since published again; load it again on all ranks"
        )
    raise PydistError(
        f"another rank of the layout has loaded version {conflict.revision} of {path}, which is "
        f"now at {opened.revision}; give all ranks the same revision=, such as "
        f"revision={opened.revision!r}"
    )
