"""Writes a folder: reshards into a load for each writer while it writes the last, and commits."""

import errno
import fcntl
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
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

import torch
from torch import Tensor

from pydist.core import dtypes
from pydist.core.errors import PydistError, some
from pydist.core.formats.loads import BLOCK_BYTES, Load
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.planner import Planner
from pydist.core.values import EMPTY
from pydist.shell.checkpoints.commit import commit, homes_of, shard_name
from pydist.shell.checkpoints.companions import Companions
from pydist.shell.checkpoints.draft import Draft, drafting
from pydist.shell.checkpoints.folder import PathLike
from pydist.shell.checkpoints.waves import Waves, slices_in, writers_of
from pydist.shell.group.background import Turns
from pydist.shell.group.channel import Channel
from pydist.shell.group.collectives import appears
from pydist.shell.stores.history import History, is_url
from pydist.shell.stores.local import Local, writing
from pydist.tensors.copying import storage
from pydist.tensors.copying.memory import as_array
from pydist.tensors.running.progress import progress_bar
from pydist.tensors.warning import warn
from pydist.tensors.weights.binding import Bound, Weights


class Writer:
    def __init__(self, load_bytes: int, loads: int) -> None:
        """`load_bytes` is the size of a load."""
        buffers = (
            storage.empty(load_bytes + BLOCK_BYTES, torch.uint8, "cpu") for _ in range(2)[:loads]
        )
        self._buffers = deque(buffer[-buffer.data_ptr() % BLOCK_BYTES :] for buffer in buffers)
        # Not an executor, which takes no work once a script has ended before its save.
        self._turns, self._writes = Turns(), deque[Future[None]]()
        self._open, self._has_failed = ExitStack(), False

    def lay_out(self, load: Load) -> dict[str, Tensor]:
        """Wait for a buffer. Returns the load's slices in it, to be filled."""
        self.wait(but=1)
        return slices_in(self._buffers[0], load)

    def write(self, load: Load, path_of: Callable[[int], Path]) -> None:
        """Start on the load that was laid out last."""
        self._writes.append(
            self._turns.start(partial(self._write, load, self._buffers[0], path_of))
        )
        self._buffers.rotate()

    def wait(self, but: int = 0) -> None:
        """Until the disk has all loads but the last few."""
        while len(self._writes) > but:
            self._writes.popleft().result()

    def close(self) -> None:
        self._turns.wait()
        with suppress(OSError):
            self._open.close()

    def _write(self, load: Load, buffer: Tensor, path_of: Callable[[int], Path]) -> None:
        """A file is opened once and written in order, which is all that an S3 mount allows."""
        if self._has_failed:
            return
        self._has_failed = True
        for file, begin, end, at, header, is_last in load.extents:
            data, path = as_array(buffer).data[at : at + end - begin], path_of(file)
            data[: len(header)] = header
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


class Shards(NamedTuple):
    homes: dict[str, str]
    total_bytes: int


def _narrowed(layout: Layout, model: ModelSpec) -> set[str]:
    """The tensors that are saved in a dtype with a smaller range than their own."""
    index = index_of(layout)
    most = {name: torch.finfo(getattr(torch, name)).max for name in dtypes.CASTABLE}
    return {
        name
        for name, code in zip(index.names, index.dtypes, strict=False)
        if name in model.shapes and dtypes.NAMES[code] in most
        if most.get(model.dtype_of(name), math.inf) < most[dtypes.NAMES[code]]
    }


def folder_to_save(path: PathLike) -> Path:
    if is_url(path):
        raise PydistError(f"{path} is a URL; a save needs a folder, and Publisher takes a URL")
    return Path(path).expanduser()


@contextmanager
def shared_draft(channel: Channel, path: PathLike, layout: Layout | None) -> Iterator[Draft]:
    """Collective. Rank 0 owns it. The writers of `layout` must see it, or else every rank."""
    with ExitStack() as cleanup:
        with channel.together() as ballot:
            folder = folder_to_save(path)
            if channel.rank == 0:
                if History(Local(folder)).numbers if folder.is_dir() else ():
                    raise PydistError(f"{folder} has published versions; save to another folder")
                draft = cleanup.enter_context(drafting(folder))
                ballot.vote("draft", (draft.path.name, draft.in_place, str(path)))
        hidden, in_place, asked = ballot.tally("draft", tuple[str, bool, str])[0]
        draft = Draft(folder / Path(hidden).name, in_place)
        with channel.together():
            # A rank that names another folder may be in another save, and so must see this one.
            most = _MOST_WRITERS if asked == str(path) else channel.size
            if (not layout or channel.rank in writers_of(layout, most)) and not appears(draft.path):
                raise PydistError(f"this rank's {folder} is not rank 0's; save to a shared folder")
        yield draft
        with channel.together():
            cleanup.close()


def write_shards(
    channel: Channel, folder: Path, job: Job, layout: Layout, weights: Weights | None
) -> Shards:
    """Collective. When it returns, the disk has every file."""
    model, rank = job.model, channel.rank
    with ExitStack() as cleanup:
        with channel.together():
            waves = Waves(layout, model, _MOST_WRITERS, job.max_file_bytes, job.max_file_bytes // 2)
            only = list(model.shapes) if job.is_partial else None
            source = Bound(weights, Planner(layout, [layout], None, only).ends(rank)[0], "source")
            writer = Writer(waves.load_bytes, len(waves.loads.get(rank, ())))
            cleanup.callback(writer.close)
        narrowed, infinite, count = _narrowed(layout, model), list[str](), len(waves.files)
        shown = bool(job.progress) and rank == 0
        bar = progress_bar(str(job.progress), waves.total_bytes, shown=shown)
        advance = cleanup.enter_context(bar)
        for number in range(len(waves)):
            wave = waves[number]
            with ExitStack() as reading:
                with channel.together():
                    tensors = writer.lay_out(wave[rank]) if rank in wave else {}
                    reading.enter_context(job.each_wave(waves.names(number)))
                if sync := waves.runner(number, channel.group, _STAGING_BYTES, channel.timeout):
                    with closing(sync):
                        sync.run(partial(sync.bind, source, tensors))
            checked = (name for name in tensors if name in narrowed)
            infinite += [name for name in checked if any(map(math.isinf, tensors[name].aminmax()))]
            if rank in wave:
                writer.write(wave[rank], lambda file: folder / shard_name(file, count))
            advance(sum(load.nbytes for load in wave.values()))
        with channel.together() as ballot:
            writer.wait()
            ballot.vote("infinite", infinite)
    with channel.together():
        if infinite := sorted(set().union(*ballot.values("infinite", list[str]))):
            warn(f"{some(infinite)} has values that are infinite in {model.dtype}")
    return Shards(homes_of(waves.files), waves.total_bytes)


def write_folder(
    channel: Channel,
    path: PathLike,
    job: Job,
    layout: Layout,
    weights: Weights | None,
    companions: Companions,
    carried: Mapping[str, Path] = EMPTY,
    *,
    overwrite: bool = False,
) -> None:
    """Collective. `carried` has files to copy, by their paths in the folder, on rank 0."""
    with shared_draft(channel, path, layout) as draft:
        shards = write_shards(channel, draft.shards, job, layout, weights)
        with channel.together():
            if channel.rank == 0:
                commit(draft, *shards, companions, carried, job.model)
