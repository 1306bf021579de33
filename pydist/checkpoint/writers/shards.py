"""Writes a folder: reshards into a load for each writer while it writes the last, and commits."""

import errno
import fcntl
import os
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pydist.checkpoint.bad_steps import (
    Flaw,
    flaw_in,
    flaws_in_weights,
    narrowed_tensors,
    require_no_worse,
    vote_on_flaws,
)
from pydist.checkpoint.commit import commit, homes_of, shard_name
from pydist.checkpoint.companions import AuxFiles
from pydist.checkpoint.digests import Digester
from pydist.checkpoint.formats.loads import BLOCK_BYTES, Load
from pydist.checkpoint.formats.urls import without_secrets
from pydist.checkpoint.readers.folder import PathLike
from pydist.checkpoint.review import (
    NewModel,
    Replacement,
    holds_weights,
    refusing_together,
    review_folder,
)
from pydist.checkpoint.states import remove_states, states_at_stake
from pydist.checkpoint.storage.draft import Draft, drafting
from pydist.checkpoint.storage.history import History, is_url
from pydist.checkpoint.storage.local import Local, writing
from pydist.checkpoint.storage.pending import wait_before_saving
from pydist.checkpoint.waves import Waves, slices_in, writers_of
from pydist.copy import storage
from pydist.copy.memory import as_array
from pydist.core.errors import PydistError
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.planner import Planner
from pydist.core.values import EMPTY
from pydist.reshard.executor.progress import progress_bar
from pydist.shell.background import SerialQueue
from pydist.shell.channel import Collective
from pydist.shell.collectives import appears
from pydist.weights.binding.binding import BoundTensors, Weights


class Writer:
    def __init__(self, load_bytes: int, loads: int) -> None:
        """`load_bytes` is the size of a load."""
        buffers = (
            storage.empty(load_bytes + BLOCK_BYTES, torch.uint8, "cpu") for _ in range(2)[:loads]
        )
        self._buffers = deque(buffer[-buffer.data_ptr() % BLOCK_BYTES :] for buffer in buffers)
        # Not an executor, which takes no work once a script has ended before its save.
        self._turns, self._writes = SerialQueue(), deque[Future[None]]()
        self._open, self._has_failed = ExitStack(), False

    def lay_out(self, load: Load) -> dict[str, Tensor]:
        """Wait for a buffer. Returns the load's slices in it, to be filled."""
        self.wait(but=1)
        return slices_in(self._buffers[0], load)

    def write(self, load: Load, path_of: Callable[[int], Path]) -> NDArray[np.uint8]:
        """Start on the load that was laid out last. Its bytes may be read until the next is."""
        buffer = as_array(self._buffers[0])
        for extent in load.extents:
            buffer.data[extent.at_bytes : extent.at_bytes + len(extent.header)] = extent.header
        self._writes.append(self._turns.start(partial(self._write, load, buffer, path_of)))
        self._buffers.rotate()
        return buffer

    def wait(self, but: int = 0) -> None:
        """Until the disk has all loads but the last few."""
        while len(self._writes) > but:
            self._writes.popleft().result()

    def close(self) -> None:
        self._turns.wait()
        with suppress(OSError):
            self._open.close()

    def _write(self, load: Load, buffer: NDArray[np.uint8], path_of: Callable[[int], Path]) -> None:
        """A file is opened once and written in order, which is all that an S3 mount allows."""
        if self._has_failed:
            return
        self._has_failed = True
        for file, begin, end, at, _, is_last in load.extents:
            data = buffer.data[at : at + end - begin]
            path = path_of(file)
            with writing(path):
                if not begin:
                    self._file = self._open.enter_context(path.open("xb", buffering=0))
                blocks = data[: len(data) // BLOCK_BYTES * BLOCK_BYTES]
                done = _write_directly(descriptor := self._file.fileno(), blocks, begin)
                while done < len(data):
                    done += os.pwrite(descriptor, data[done:], begin + done)
                if is_last:
                    os.fsync(descriptor)
                    self._open.close()
        self._has_failed = False


def _write_directly(descriptor: int, blocks: memoryview, offset: int) -> int:
    """Write past the page cache where that is allowed. It saves a copy, and the memory for it."""
    flags, done = fcntl.fcntl(descriptor, fcntl.F_GETFL), 0
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
        while done < len(blocks):
            done += os.pwrite(descriptor, blocks[done:], offset + done)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return done


_MOST_WRITERS = 64
_STAGING_BYTES = 64 << 20
MAX_FILE_BYTES = 2 << 30


class Job(NamedTuple):
    model: ModelSpec
    """What the files hold. Values are cast, quantised or dequantised to fit it."""
    max_file_bytes: int = MAX_FILE_BYTES
    progress: str | None = None
    """The label of a progress bar, if one is wanted."""
    each_wave: Callable[[list[str]], AbstractContextManager[object]] = nullcontext
    """Entered while the tensors with those names are read."""
    is_partial: bool = False
    """Whether the weights are only those that `model` has."""
    replaces_weights: bool = False
    """Whether the files replace others, so that every tensor must be scanned for flaws."""
    masks: Collection[str] | None = None
    """The local tensors that may be infinite. By default the weights tell which."""
    makes_digests: bool = False


class Shards(NamedTuple):
    homes: dict[str, str]
    total_bytes: int
    flaws: dict[str, Flaw]
    """Those of the scanned tensors, on every rank. A mask's infinity is none."""
    digesters: dict[int, Digester]
    """Those of the files that this rank has written, by their numbers."""


class _Inspector:
    """Reads each load of one writer while the disk takes it."""

    def __init__(self, job: Job, layout: Layout) -> None:
        self._job = job
        self._narrowed = narrowed_tensors(layout, job.model)
        self.flaws: dict[str, Flaw] = {}
        self.digesters: defaultdict[int, Digester] = defaultdict(Digester)

    def inspect(self, load: Load, buffer: NDArray[np.uint8], slices: Mapping[str, Tensor]) -> None:
        if self._job.makes_digests:
            for file, begin, end, at, _, is_last in load.extents:
                self.digesters[file].add(buffer[at : at + end - begin], is_last=is_last)
        for name, tensor in slices.items():
            if self._job.replaces_weights or name in self._narrowed:
                flaw = flaw_in(tensor)
                if flaw > self.flaws.get(name, Flaw.NONE):
                    self.flaws[name] = flaw


def folder_to_save(path: PathLike) -> Path:
    if is_url(path):
        url = without_secrets(str(path))
        raise PydistError(f"{url} is a URL; a save needs a folder, and Publisher takes a URL")
    return Path(path).expanduser()


@contextmanager
def shared_draft(
    channel: Collective, path: PathLike, layout: Layout | None, replacement: Replacement
) -> Iterator[tuple[Draft, bool]]:
    """Collective. Yields the draft, and whether it replaces any weights.

    Rank 0 owns the draft. The writers of `layout` must see it, or else every rank.
    """
    with ExitStack() as cleanup:
        with channel.all_or_raise() as ballot:
            folder = folder_to_save(path)
            if channel.rank == 0:
                if folder.is_dir() and History(Local(folder)).numbers:
                    raise PydistError(f"{folder} has published versions; save to another folder")
                draft = cleanup.enter_context(drafting(folder))
                # Again, now that the lock is held: another process may have saved since the review.
                replacement.require_allowed(folder)
                ballot.vote("draft", (draft.path.name, draft.in_place, str(path)))
                ballot.vote("replaces weights", holds_weights(folder))
        hidden_name, in_place, asked_path = ballot.tally("draft", tuple[str, bool, str])[0]
        (replaces_weights,) = ballot.values("replaces weights", bool)
        draft = Draft(folder / Path(hidden_name).name, in_place)

        with channel.all_or_raise():
            # A rank that names another folder may be in another save, and so must see this one.
            most_writers = _MOST_WRITERS if asked_path == str(path) else channel.size
            must_see = not layout or channel.rank in writers_of(layout, most_writers)
            if must_see and not appears(draft.path):
                raise PydistError(f"this rank's {folder} is not rank 0's; save to a shared folder")
        yield draft, replaces_weights
        with channel.all_or_raise():
            cleanup.close()


def write_shards(
    channel: Collective,
    folder: Path,
    job: Job,
    layout: Layout,
    weights: Weights | BoundTensors | None,
) -> Shards:
    """Collective. When it returns, the disk has every file."""
    model, rank = job.model, channel.rank
    with ExitStack() as cleanup:
        with channel.all_or_raise():
            waves = Waves(layout, model, _MOST_WRITERS, job.max_file_bytes, job.max_file_bytes // 2)
            only = list(model.shapes) if job.is_partial else None
            if isinstance(weights, BoundTensors):
                source = weights
            else:
                end = Planner(layout, [layout], None, only).ends(rank)[0]
                source = BoundTensors(weights, end, "source")
            writer = Writer(waves.load_bytes, len(waves.loads.get(rank, ())))
            cleanup.callback(writer.close)
            inspector = _Inspector(job, layout)

        def path_of(file: int) -> Path:
            return folder / shard_name(file, len(waves.files))

        shows_bar = bool(job.progress) and rank == 0
        bar = progress_bar(str(job.progress), waves.total_bytes, shown=shows_bar)
        advance = cleanup.enter_context(bar)
        for number in range(len(waves)):
            wave = waves[number]
            with ExitStack() as reading:
                with channel.all_or_raise():
                    slices = writer.lay_out(wave[rank]) if rank in wave else {}
                    reading.enter_context(job.each_wave(waves.names(number)))
                if sync := waves.runner(number, channel.group, _STAGING_BYTES, channel.timeout):
                    with closing(sync):
                        sync.run(partial(sync.bind, source, slices))
            if rank in wave:
                buffer = writer.write(wave[rank], path_of)
                inspector.inspect(wave[rank], buffer, slices)
            advance(sum(load.nbytes for load in wave.values()))
        with channel.all_or_raise() as ballot:
            writer.wait()
            vote_on_flaws(ballot, inspector.flaws)

    flaws = flaws_in_weights(channel, ballot, layout, model, source, job.masks, job.each_wave)
    return Shards(homes_of(waves.files), waves.total_bytes, flaws, dict(inspector.digesters))


def write_folder(
    channel: Collective,
    path: PathLike,
    job: Job,
    layout: Layout,
    weights: Weights | BoundTensors | None,
    companions: AuxFiles,
    carried: Mapping[str, Path] = EMPTY,
    *,
    overwrite: bool = False,
    is_copy: bool = True,
) -> None:
    """Collective. `carried` has files to copy, by their paths in the folder, on rank 0.

    `is_copy` says that the config and the weights come from one checkpoint.
    """
    with channel.all_or_raise():
        folder = folder_to_save(path)
        wait_before_saving()
    replacement = Replacement(bool(overwrite))
    given = weights.weights if isinstance(weights, BoundTensors) else weights
    new_model = NewModel(layout, given, companions, is_copy)
    review = review_folder(channel, folder, replacement, new_model)
    companions = review.companions_for(companions)

    with shared_draft(channel, path, layout, replacement) as (draft, replaces_weights):
        job = job._replace(replaces_weights=replaces_weights)
        shards = write_shards(channel, draft.shards, job, layout, weights)
        with refusing_together(channel):
            if channel.rank == 0:
                if replaces_weights:
                    require_no_worse(shards.flaws, folder, "the model", folder)
                replaces_state = bool(states_at_stake(folder, is_state=False))
                commit(draft, shards.homes, shards.total_bytes, companions, carried, job.model)
                review.remove_stale_files(folder)
                if replaces_state:
                    remove_states(folder)
