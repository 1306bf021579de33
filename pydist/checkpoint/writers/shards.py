"""Writes a model's shards: the ranks reshard into one batch while the disk takes the last."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pydist.checkpoint.formats.batches import BLOCK_BYTES, WriteBatch
from pydist.checkpoint.formats.file_names import shard_name, weight_map_of
from pydist.checkpoint.readers.digests import FileDigester
from pydist.checkpoint.storage.base import FileStream
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.writers.flaws import (
    Flaw,
    flaws_in_batch,
    flaws_in_weights,
    narrowed_tensors,
    vote_on_flaws,
)
from pydist.checkpoint.writers.schedule import WriteSchedule, runs_in
from pydist.copy.memory import as_array
from pydist.copy.paging import Pager, holding_views
from pydist.copy.storage import empty
from pydist.core.geometry.views import Views
from pydist.core.job.messages import Ballot
from pydist.core.layouts.layout import Layout
from pydist.core.memo import remembered
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.planner import local_shard_of
from pydist.core.planning.rank_work import LocalShard
from pydist.reshard.codecs.codec import RunTensors
from pydist.reshard.executor.progress import progress_bar
from pydist.reshard.runner import Runner
from pydist.shell.background import SerialQueue, run_in_thread
from pydist.shell.collective import Collective
from pydist.weights.binding.binding import BoundTensors, Weights

MAX_FILE_BYTES = 2 << 30
MOST_WRITERS = 64
_STAGING_BYTES = 64 << 20


class WriteJob(NamedTuple):
    """What `write_shards` is to write, and what it does on the way."""

    model: ModelSpec
    """What the files hold. Values are cast, quantised or dequantised to fit it."""
    max_file_bytes: int | None = MAX_FILE_BYTES
    """With None there is one file, whatever its size."""
    progress: bool | None = None
    """Whether rank 0 shows a bar. By default it does on a terminal, after a few seconds."""
    label: str = "save"
    """What the bar says."""
    each_wave: Callable[[list[str]], AbstractContextManager[object]] = nullcontext
    """Gives a context that is entered while the tensors with those names are read."""
    is_partial: bool = False
    """Whether the weights are only those of the layout's tensors that `model` has."""
    replaces_weights: bool = False
    """Whether the files replace others, so that every tensor must be scanned for flaws."""
    masks: Collection[str] | None = None
    """The local tensors that may be infinite. By default the weights tell which."""
    makes_digests: bool = False
    """Whether each file is digested, as a training state's files are."""
    suffix: str = ""
    """What each shard's name has before its ending."""
    pager: Pager | None = None
    """Given if the weights are views of a bucket's files, which each wave must fetch."""


class WrittenShards(NamedTuple):
    """What `write_shards` has written."""

    weight_map: dict[str, str]
    """The name of each tensor's shard."""
    total_bytes: int
    flaws: dict[str, Flaw]
    """The flaws that any rank has found, by tensor. A mask's infinity is no flaw."""
    digesters: dict[int, FileDigester]
    """The digests of the shards that this rank has written, by shard number."""


class ShardSet(NamedTuple):
    """One model's tensors, and the folder that gets their shards."""

    folder: StoredPath
    job: WriteJob
    layout: Layout
    weights: Weights | BoundTensors | None


def write_shards(
    channel: Collective, sets: Sequence[ShardSet], before: Callable[[], None] = lambda: None
) -> list[WrittenShards]:
    """Write each set's tensors as shards. Collective. On return, every file is durable.

    All sets go through one pair of buffers, so the disk has no pause between them. Each rank first
    calls `before`, whose failure reaches all ranks.
    """
    with ExitStack() as cleanup:
        with channel.all_or_raise():
            before()
            parts = [_SetWriter(channel, shard_set) for shard_set in sets]
            writer = _BatchWriter([part.schedule for part in parts], channel.rank)
            cleanup.callback(writer.close)
            runners = cleanup.enter_context(closing(_WaveRunners(channel)))
        for number, part in enumerate(parts):
            is_repeated = any(later.schedule is part.schedule for later in parts[number + 1 :])
            part.run_waves(writer, partial(runners.lend, part.schedule, keeps=is_repeated))
        with channel.all_or_raise() as ballot:
            writer.wait()
            for number, part in enumerate(parts):
                vote_on_flaws(ballot, part.inspector.flaws, f"flaws {number}")
    return [part.outcome(ballot, f"flaws {number}") for number, part in enumerate(parts)]


def unread_tensors(layout: Layout, job: WriteJob, rank: int) -> frozenset[str]:
    """The local tensors of which `write_shards` takes no value from this rank."""
    return _schedule_for(layout, job.model, MOST_WRITERS, job.max_file_bytes).unread_tensors(rank)


@remembered
def _schedule_for(
    layout: Layout, model: ModelSpec, most_writers: int, max_file_bytes: int | None
) -> WriteSchedule:
    # A writer has two buffers, which together hold no more than one file.
    batch_bytes = (max_file_bytes or MAX_FILE_BYTES) // 2
    return WriteSchedule(layout, model, most_writers, max_file_bytes, batch_bytes)


class _WaveRunners:
    """The runners of one save's waves. A model and its moments most often have the same waves."""

    def __init__(self, channel: Collective) -> None:
        self._channel = channel
        self._kept: dict[tuple[WriteSchedule, int], Runner] = {}

    @contextmanager
    def lend(self, schedule: WriteSchedule, number: int, *, keeps: bool) -> Iterator[Runner | None]:
        """A wave's runner, if it has one. With `keeps`, what it compiles serves a later set."""
        channel = self._channel
        runner = self._kept.pop((schedule, number), None)
        runner = runner or schedule.runner(number, channel.group, _STAGING_BYTES, channel.timeout)
        if runner is None:
            yield None
        elif keeps and schedule.keeps_plan(number):
            self._kept[schedule, number] = runner
            yield runner
            runner.free_staging()
        else:
            with closing(runner):
                yield runner

    def close(self) -> None:
        for runner in self._kept.values():
            runner.close()


_LendRunner: TypeAlias = Callable[[int], AbstractContextManager[Runner | None]]


class _SetWriter:
    """One rank's part in writing a `ShardSet`."""

    def __init__(self, channel: Collective, shard_set: ShardSet) -> None:
        folder, job, layout, weights = shard_set
        self._channel = channel
        self._job = job
        self._layout = layout
        self.schedule = _schedule_for(layout, job.model, MOST_WRITERS, job.max_file_bytes)
        self._source = _bind_source(weights, layout, job, channel.rank)
        count = len(self.schedule.files)
        self._shards = [folder / shard_name(number, count, job.suffix) for number in range(count)]
        self.inspector = _BatchInspector(job, layout)

    def run_waves(self, writer: "_BatchWriter", lend_runner: _LendRunner) -> None:
        """Collective. Fill every batch, and hand this rank's to `writer`."""
        rank = self._channel.rank
        schedule = self.schedule
        shown = rank == 0 and self._job.progress
        with progress_bar(self._job.label, schedule.total_bytes, shown=shown) as advance:
            for number in range(len(schedule)):
                batches = schedule[number]
                own_batch = batches.get(rank)
                with lend_runner(number) as runner:
                    self._fill(number, runner, own_batch, writer)
                if own_batch is not None:
                    self.inspector.inspect(own_batch, writer.start_writing(own_batch, self._shards))
                advance(sum(batch.nbytes for batch in batches.values()))

    def _fill(
        self,
        number: int,
        runner: Runner | None,
        own_batch: WriteBatch | None,
        writer: "_BatchWriter",
    ) -> None:
        """Collective. Run one wave's reshard."""
        channel = self._channel
        runs: dict[str, Tensor] = {}
        with ExitStack() as reading:

            def bind(runner: Runner) -> RunTensors:
                run = runner.bind(self._source, runs)
                reading.enter_context(holding_views(self._job.pager, _views_read(run), run.source))
                return run

            with channel.all_or_raise():
                if own_batch is not None:
                    runs.update(writer.lay_out(own_batch))
                reading.enter_context(self._job.each_wave(self.schedule.names(number)))
            if runner is not None:
                runner.run(partial(bind, runner))

    def outcome(self, ballot: Ballot, topic: str) -> WrittenShards:
        """What has been written. Collective, once `ballot` has the writers' flaws under `topic`."""
        job = self._job
        flaws = flaws_in_weights(
            self._channel,
            ballot,
            self._layout,
            job.model,
            self._source,
            job.masks,
            job.each_wave,
            job.pager,
            topic,
        )
        weight_map = weight_map_of(self.schedule.files, job.suffix)
        digesters = dict(self.inspector.digesters)
        return WrittenShards(weight_map, self.schedule.total_bytes, flaws, digesters)


def _views_read(run: RunTensors) -> Iterator[Views]:
    """All that a run reads of this rank's source."""
    work = run.work
    yield work.flows.kept[0].views
    yield work.flows.sent.views
    if work.scaling is not None:
        yield work.scaling.measured[0]
        yield work.scaling.stored[0]


def _bind_source(
    weights: Weights | BoundTensors | None, layout: Layout, job: WriteJob, rank: int
) -> BoundTensors:
    """This rank's tensors, checked against the layout unless the caller has done that."""
    if isinstance(weights, BoundTensors):
        return weights
    part = job.model if job.is_partial else None
    return BoundTensors(weights, _shard_to_save(layout, rank, part), "source")


@remembered
def _shard_to_save(layout: Layout, rank: int, part: ModelSpec | None) -> LocalShard:
    return local_shard_of(layout, rank, None if part is None else list(part.shapes))


class _BatchWriter:
    """Writes one rank's batches in a thread, from two buffers that take turns.

    For each batch the caller calls `lay_out`, fills the tensors that it returns, and calls
    `start_writing`.
    """

    def __init__(self, schedules: Sequence[WriteSchedule], rank: int) -> None:
        batch_count = sum(len(schedule.batches.get(rank, ())) for schedule in schedules)
        batch_bytes = max((schedule.batch_bytes for schedule in schedules), default=0)
        self._buffers = deque(_aligned_buffer(batch_bytes) for _ in range(min(batch_count, 2)))
        # Not an executor, which takes no work once a script has ended before its save.
        self._queue = SerialQueue()
        self._writes: deque[Future[None]] = deque()
        self._stream: FileStream | None = None
        self._finishing: Future[None] | None = None
        """The end of the last file, which a store or a disk takes long over. The next goes on."""
        self._has_failed = False

    def lay_out(self, batch: WriteBatch) -> dict[str, Tensor]:
        """Wait for a free buffer. Returns the batch's runs as tensors in it, to be filled."""
        self._await_writes(unfinished=1)
        return runs_in(self._buffers[0], batch)

    def start_writing(self, batch: WriteBatch, shards: Sequence[StoredPath]) -> Tensor:
        """Queue the batch that was laid out last. Returns its bytes, valid until the next one."""
        buffer = as_array(self._buffers[0])
        for extent in batch.extents:
            buffer.data[extent.at_bytes : extent.at_bytes + len(extent.header)] = extent.header
        self._writes.append(self._queue.start(partial(self._write, batch, buffer, shards)))
        written = self._buffers[0]
        self._buffers.rotate()
        return written

    def _await_writes(self, unfinished: int) -> None:
        """Wait until at most so many batches are unwritten, and raise any write's failure."""
        while len(self._writes) > unfinished:
            self._writes.popleft().result()

    def _await_last_file(self) -> None:
        if self._finishing is not None:
            self._finishing.result()

    def wait(self) -> None:
        """Wait until every file is durable, or raise why one is not."""
        self._await_writes(unfinished=0)
        self._await_last_file()

    def close(self) -> None:
        """Wait for the threads, and close the file that a failure may have left open."""
        self._queue.wait()
        if self._finishing is not None:
            self._finishing.exception()
        if self._stream is not None:
            self._stream.abandon()

    def _write(
        self, batch: WriteBatch, buffer: NDArray[np.uint8], shards: Sequence[StoredPath]
    ) -> None:
        # A batch may already be queued when the one before it fails, and must not leave a gap.
        if self._has_failed:
            return
        self._has_failed = True
        for extent in batch.extents:
            if self._stream is None:
                self._stream = shards[extent.file].open_stream()
            self._stream.append(buffer.data[extent.in_batch])
            if extent.is_last:
                self._await_last_file()
                self._finishing = run_in_thread(partial(_finish, self._stream), daemon=False)
                self._stream = None
        self._has_failed = False


def _finish(stream: FileStream) -> None:
    try:
        stream.finish()
    except BaseException:
        stream.abandon()
        raise


def _aligned_buffer(nbytes: int) -> Tensor:
    """At least so many bytes of host memory that begin on a block, as direct writes need."""
    buffer = empty(nbytes + BLOCK_BYTES, torch.uint8, "cpu")
    return buffer[-buffer.data_ptr() % BLOCK_BYTES :]


class _BatchInspector:
    """Digests one rank's batches and scans them for flaws, while the disk takes them."""

    def __init__(self, job: WriteJob, layout: Layout) -> None:
        self._job = job
        self._narrowed = narrowed_tensors(layout, job.model)
        self.flaws: dict[str, Flaw] = {}
        self.digesters: defaultdict[int, FileDigester] = defaultdict(FileDigester)

    def inspect(self, batch: WriteBatch, buffer: Tensor) -> None:
        if self._job.makes_digests:
            data = as_array(buffer)
            for extent in batch.extents:
                self.digesters[extent.file].add(data[extent.in_batch], is_last=extent.is_last)
        if self._job.replaces_weights or self._narrowed:
            for name, flaw in flaws_in_batch(batch, buffer).items():
                if self._job.replaces_weights or name in self._narrowed:
                    self.flaws[name] = max(flaw, self.flaws.get(name, Flaw.NONE))
