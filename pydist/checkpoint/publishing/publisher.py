"""`Publisher`: one call after each step puts the trainer's weights where engines can fetch them."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import nn

from pydist._warnings import warn
from pydist.checkpoint.formats.file_names import INDEX, weight_map_of
from pydist.checkpoint.formats.versions import Manifest
from pydist.checkpoint.publishing.commit import (
    AnchorContents,
    NextVersion,
    WrittenFiles,
    checksums_of,
    write_files,
)
from pydist.checkpoint.publishing.committer import Committer, PlaceStanding
from pydist.checkpoint.publishing.pruning import Pruner
from pydist.checkpoint.publishing.share import WriterShard
from pydist.checkpoint.readers.dispatch import holds_checkpoint
from pydist.checkpoint.saving import describe_save
from pydist.checkpoint.storage.base import PathLike
from pydist.checkpoint.storage.history import VersionHistory
from pydist.checkpoint.storage.local_copy import HostModel
from pydist.checkpoint.storage.lookup import open_storage
from pydist.checkpoint.storage.pending import wait_before_reading
from pydist.checkpoint.writers.aux_files import AuxFiles
from pydist.checkpoint.writers.commit import small_files
from pydist.checkpoint.writers.flaws import Flaw, flaws_in_batch, flaws_in_weights, vote_on_flaws
from pydist.checkpoint.writers.schedule import WriteSchedule, runs_in
from pydist.checkpoint.writers.shards import MAX_FILE_BYTES
from pydist.copy import storage
from pydist.copy.memory import as_array
from pydist.core.errors import PydistError, abbreviate
from pydist.core.job.messages import Ballot
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.core.layouts.layout import Layout
from pydist.core.models.adapter import LoraMode, checked_lora_mode
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.schedule import STAGING_BYTES
from pydist.core.planning.summary import in_units
from pydist.core.values import as_int
from pydist.reshard.executor.progress import Advance, progress_bar
from pydist.reshard.runner import Runner
from pydist.shell.collective import Collective, collective
from pydist.shell.groups import GroupLike
from pydist.shell.timeouts import TIMEOUT, Timeout, as_timedelta
from pydist.weights.base_sums import sums_file, sums_of_base
from pydist.weights.binding.binding import BoundTensors, Weights
from pydist.weights.sharded_model import ShardedModel

_logger = logging.getLogger("pydist")

_MOST_WRITERS = 512
_STAGING_USES = 4
"""`staging_bytes` is divided evenly among a wave's tensors, the transport that brings them here,
their patch records, and the store's requests."""


@dataclass(frozen=True)
class PublishReport:
    """What `Publisher.publish` did. All but `seconds` is the same on every rank.

    Attributes:
        version: The number that `publish` was given.
        nbytes: All that the ranks wrote.
        is_anchor: Whether the whole model was written, and not only a patch.
        seconds: How long it took on this rank, without the pruning.
    """

    version: int
    nbytes: int
    is_anchor: bool
    seconds: float


class _WrittenVersion(NamedTuple):
    folder: str
    is_anchor: bool


class Publisher:
    """Publishes a trainer's weights as versions, most of them as small patches. Collective.

    `load_checkpoint`, `pydist convert` and `pydist follow` read them. On a place that has versions
    it reads the newest, and goes on from there. The ranks keep one copy of the model between them,
    in host memory.

    Args:
        place: A folder that all ranks see, or an object store's URL, such as `s3://bucket/run`.
        weights: As for `connect_engines`.
        model: As for `layout_of`.
        layout: That of `weights`, where `layout_of` cannot tell it.
        lora: Publish a LoRA merged into its base ("merge"), or by itself ("adapter").
        dtype: As for `save_checkpoint`. Give the engines' dtype, in which few values change.
        group: The trainer's ranks. By default the default process group.
        resume_from: The first version that this run will publish, if it resumes a dead one. That
            run's versions from this one on are taken back, once `publish` first succeeds.
        anchor_every: The most versions from one anchor, which has the whole model, to the next.
        keep: How many of the newest versions to keep. By default none is ever deleted.
        grace: How long a version stays for its readers, once it is no longer kept.
        staging_bytes: The most that a rank holds beyond its part of that copy and of a patch.
        timeout: The longest wait for another rank, in seconds or as a timedelta.
        skip: Shell-style patterns of trained tensors that are not to be published.

    Attributes:
        version: The newest in the place that is not to be taken back, or None if it has none.

    Raises:
        PydistError: An argument is bad, or the place is out of reach or has another model.
        RankError: Another rank failed.

    Example:
        >>> with pydist.Publisher("run", module := torch.nn.Linear(64, 64)) as publisher:
        ...     [publisher.publish(version).is_anchor for version in (1, 2)]
        [True, False]
        >>> pydist.read_model("run", revision=2).shapes["bias"]
        (64,)
    """

    def __init__(
        self,
        place: PathLike,
        weights: Weights | Sequence[nn.Module] | None,
        *,
        model: ModelSpec | None = None,
        layout: Layout | None = None,
        lora: LoraMode = "merge",
        dtype: str | torch.dtype | None = None,
        group: GroupLike | None = None,
        resume_from: int | None = None,
        anchor_every: int = 50,
        keep: int | None = None,
        grace: Timeout = timedelta(hours=1),
        staging_bytes: int = STAGING_BYTES,
        timeout: Timeout = TIMEOUT,
        skip: str | Iterable[str] = (),
    ) -> None:
        self._group = group
        self._timeout = as_timedelta(timeout)
        # By wave, what brings its tensors to the writers. None if the wave has none.
        self._runners: dict[int, Runner | None] = {}
        # The version that has the values which the writers hold, until it is known to exist.
        self._unconfirmed: _WrittenVersion | None = None
        with collective(group, "Publisher", self._timeout) as channel:
            with channel.all_or_raise() as ballot:
                self._anchor_every = as_int(anchor_every, "anchor_every", least=1)
                staging_limit_bytes = as_int(staging_bytes, "staging_bytes", least=1)
                lora = checked_lora_mode(lora)
                keep = None if keep is None else as_int(keep, "keep", least=1)
                if resume_from is not None:
                    resume_from = as_int(resume_from, "resume_from", least=0)
                grace = as_timedelta(grace) if grace else timedelta(0)

                wait_before_reading(place)
                self._store = open_storage(place, self._timeout)
                history = VersionHistory(self._store)
                if channel.rank == 0 and holds_checkpoint(self._store):
                    raise PydistError(f"{place} holds a checkpoint; publish to a place of its own")
                self._pruner = Pruner(history, keep, grace)
                self._committer = Committer(history, self._pruner, resume_from)
                ballot.vote("the place", (self._store.name, history.numbers[-1:]))
                ballot.vote("the options", (anchor_every, staging_bytes))
                ballot.vote("resume_from", resume_from)
            ballot.require_same("the place")
            ballot.require_same("the options")
            ballot.require_same("resume_from")
            self._wave_bytes = staging_limit_bytes // _STAGING_USES

            sharded = ShardedModel(
                channel,
                weights,
                layout=layout,
                model=model,
                skip=skip,
                lora=lora,
                staging_bytes=staging_limit_bytes,
            )
            self._model: ShardedModel | None = sharded
            with channel.all_or_raise():
                tensors = sharded.bind()
            saved_model, aux_files = describe_save(channel, sharded, tensors, dtype)
            extra_files = {}
            if sharded.adapter is not None:
                # With these, a follower refuses an engine that has another base.
                base_sums = sums_of_base(channel, sharded, sharded.adapter.weights)
                extra_files = sums_file(base_sums)
            self._assign_writers(
                channel, history, sharded.layout, saved_model, aux_files, extra_files
            )

    def _assign_writers(
        self,
        channel: Collective,
        history: VersionHistory,
        layout: Layout,
        model: ModelSpec,
        aux_files: AuxFiles,
        extra_files: Mapping[str, bytes],
    ) -> None:
        """Collective. Divide the model among the writers, who start from the newest version."""
        newest = self._committer.tip
        with channel.all_or_raise() as ballot:
            waves = WriteSchedule(layout, model, _MOST_WRITERS, MAX_FILE_BYTES, self._wave_bytes)
            self._waves = waves
            self._saved_model = model
            weight_map = weight_map_of(waves.files)
            self._aux_files = small_files(weight_map, waves.total_bytes, aux_files, model)
            self._aux_files.update(extra_files)
            self._headers = {
                name: (shape, model.dtype_of(name)) for name, shape in model.shapes.items()
            }
            shard = WriterShard(
                HostModel(history, self._headers), waves.shares.get(channel.rank, {})
            )
            self._shard: WriterShard | None = shard

            patch_count = None if newest is None else self._resume(history, newest, shard)
            if patch_count is None:
                ballot.vote("no base", True)
            if channel.rank == 0:
                self._store.require_exclusive_writes()

        # How many patches follow the last anchor. None if some writer has no base for another.
        self._patch_count = None if ballot.values("no base", bool) else patch_count
        self.version = self._committer.version

    def _resume(self, history: VersionHistory, newest: Manifest, shard: WriterShard) -> int | None:
        """Read the newest version into this rank's shard.

        Returns how many patches count as following its anchor, or None if no patch can follow it.
        """
        try:
            chain = history.from_anchor(newest)
            anchored, *patches = chain
            assert anchored.anchor is not None
            published_headers = dict(anchored.anchor.tensors)
            is_same_model = published_headers == self._headers
            if is_same_model and not self._committer.can_patch:
                return None
            if is_same_model:
                history.aux_files(anchored)  # Readers need those too, so they must be whole.
                shard.start_from(newest)
                self._committer.start_from(chain)
        except PydistError as error:
            warn(f"the next version will be an anchor, as the newest cannot be read: {error}")
            return None
        if not is_same_model:
            raise self._other_model_error(published_headers)

        # Only an anchor can bring a new config. The index may differ, as it follows the writers.
        published_checksums = dict(anchored.anchor.companions)
        checksums = checksums_of(self._aux_files) | {INDEX: published_checksums.get(INDEX)}
        return len(patches) if checksums == published_checksums else self._anchor_every

    def _other_model_error(self, published: Headers) -> PydistError:
        differing = sorted({name for name, _ in published.items() ^ self._headers.items()})
        name = differing[0]
        return PydistError(
            f"{self._store.name} holds a model that differs in {abbreviate(differing, 3)}: {name} "
            f"is {published.get(name, 'absent')} there, and {self._headers.get(name, 'absent')} "
            "here"
        )

    def publish(self, version: int) -> PublishReport:
        """Publish the weights as they are now. Collective.

        Readers see all of a version or none of it. After an error, call this again or go on. If
        a file of the versions before has been lost or cut, this one is an anchor.

        Args:
            version: The same on all ranks, and above `self.version`.

        Raises:
            PydistError: The version or the weights are bad, as with a NaN or an infinity; the
                place cannot take them; or another publisher has written there.
            RankError: Another rank failed.

        Example:
            >>> pydist.Publisher("run", {"w": torch.ones(2)}).publish(7).version
            7
        """
        began = time.perf_counter()
        if self._model is None or self._shard is None:
            raise PydistError("this Publisher is closed")
        try:
            with collective(self._group, "Publisher.publish", self._timeout) as channel:
                nbytes, is_anchor = self._publish(channel, self._model, self._shard, version)
        except BaseException:
            self._close_runners()  # A runner that has failed part-way runs no more.
            self._committer.give_up()
            raise
        report = PublishReport(int(version), nbytes, is_anchor, time.perf_counter() - began)

        if channel.rank == 0:
            assert self._committer.tip is not None
            self._pruner.prune(self._committer.tip)
            _logger.info(
                "published version %d in %s, as %s of %s, in %.3f s",
                version,
                self._store.name,
                "an anchor" if is_anchor else "a patch",
                in_units(nbytes),
                report.seconds,
            )
        return report

    def _publish(
        self, channel: Collective, model: ShardedModel, shard: WriterShard, version: int
    ) -> tuple[int, bool]:
        """Collective. Returns the version's size, and whether it is an anchor."""
        self._catch_up(channel, shard, version)
        with model.checking(channel) as (ballot, source):
            if channel.rank == 0:
                ballot.vote("plan", self._committer.plan(int(version)))
        (planned,) = ballot.values("plan", NextVersion)

        self._unconfirmed = None
        with progress_bar("publish: compare", shard.nbytes) as advance:
            own_flaws = self._update_shard(channel, shard, source, advance)
        with channel.all_or_raise() as ballot:
            ballot.vote("patch bytes", (channel.rank, shard.patch_bytes))
            vote_on_flaws(ballot, own_flaws)
        _require_finite(flaws_in_weights(channel, ballot, model.layout, self._saved_model, source))
        patch_bytes = sum(nbytes for _, nbytes in ballot.values("patch bytes", tuple[int, int]))

        # A patch of more than half the model saves a reader too little.
        is_patch_small = 2 * patch_bytes <= self._waves.total_bytes
        is_anchor_due = (self._patch_count or 0) + 1 >= self._anchor_every
        while True:
            has_base = self._patch_count is not None and planned.base is not None
            has_patch = has_base and is_patch_small
            is_anchor = is_anchor_due or not has_patch
            self._unconfirmed = _WrittenVersion(planned.folder, is_anchor)
            nbytes = self._write_version(
                channel, shard, planned, is_anchor=is_anchor, has_patch=has_patch
            )
            if nbytes is not None:
                break
            # An earlier manifest, whose upload had seemed to fail, has taken this one's number.
            with channel.all_or_raise() as ballot:
                if channel.rank == 0:
                    ballot.vote("plan", self._committer.plan(planned.version))
            (planned,) = ballot.values("plan", NextVersion)
        self._confirm(shard, is_anchor=is_anchor)
        self.version = planned.version
        return nbytes, is_anchor

    def _catch_up(self, channel: Collective, shard: WriterShard, version: int) -> None:
        """Collective. Check `version`, and confirm the last publish if it only seemed to fail."""
        with channel.all_or_raise() as ballot:
            ballot.vote("the version", as_int(version, "version", least=0))
            if channel.rank == 0:
                ballot.vote("standing", self._committer.catch_up())
        (standing,) = ballot.values("standing", PlaceStanding)
        self.version = standing.version
        if self._unconfirmed and self._unconfirmed.folder == standing.base:
            self._confirm(shard, is_anchor=self._unconfirmed.is_anchor)
        if standing.damage and channel.rank == 0:
            _logger.warning("version %d will be an anchor, since %s", version, standing.damage)
        ballot.require_same("the version")

    def _update_shard(
        self, channel: Collective, shard: WriterShard, source: BoundTensors, advance: Advance
    ) -> dict[str, Flaw]:
        """Collective. Bring the writers their tensors, wave by wave, to note what has changed.

        Returns the flaws in this rank's tensors.
        """
        flaws: dict[str, Flaw] = {}
        with channel.all_or_raise():
            buffer = storage.empty(self._waves.batch_bytes, torch.uint8, "cpu")
        for wave in range(len(self._waves)):
            with channel.all_or_raise():
                batch = self._waves[wave].get(channel.rank)
                runs = runs_in(buffer, batch) if batch else {}
                runner = self._runner_for(wave)
            if runner is not None:
                runner.run(partial(runner.bind, source, runs))
                runner.free_staging()
            with channel.all_or_raise():
                if batch:
                    for name, flaw in flaws_in_batch(batch, buffer).items():
                        flaws[name] = max(flaw, flaws.get(name, Flaw.NONE))
                    shard.take(batch, as_array(buffer))
                    advance(batch.nbytes)
        return flaws

    def _runner_for(self, wave: int) -> Runner | None:
        """A wave's runner, which is planned once and used for every version."""
        if wave not in self._runners:
            staging_bytes = max(self._wave_bytes, 1)
            self._runners[wave] = self._waves.runner(
                wave, self._group, staging_bytes, self._timeout
            )
        return self._runners[wave]

    def _write_version(
        self,
        channel: Collective,
        shard: WriterShard,
        planned: NextVersion,
        *,
        is_anchor: bool,
        has_patch: bool,
    ) -> int | None:
        """Collective. The writers write their files, and rank 0 commits them.

        Returns the version's size, or None as `Committer.commit` does.
        """
        with channel.all_or_raise() as written:
            files = shard.anchor(len(self._waves.files)) if is_anchor else []
            written.vote("anchor", write_files(self._store, planned.folder, files))
            files = shard.patch(channel.rank) if has_patch else []
            written.vote("patch", write_files(self._store, planned.folder, files))

        with channel.all_or_raise() as ballot:
            if channel.rank == 0:
                anchor_files = _files_of_all_writers(written, "anchor")
                contents = AnchorContents(self._headers, self._aux_files, anchor_files)
                patch_files = _files_of_all_writers(written, "patch")
                nbytes = self._committer.commit(
                    planned,
                    contents if is_anchor else None,
                    patch_files if has_patch else None,
                )
                if nbytes is not None:
                    ballot.vote("bytes", nbytes)
        return next(iter(ballot.values("bytes", int)), None)

    def _confirm(self, shard: WriterShard, *, is_anchor: bool) -> None:
        """Note that the version last written exists, and has the values that the writers hold."""
        shard.confirm()
        self._unconfirmed = None
        self._patch_count = 0 if is_anchor else (self._patch_count or 0) + 1

    def _close_runners(self) -> None:
        for runner in self._runners.values():
            if runner is not None:
                runner.close()
        self._runners.clear()

    def close(self) -> None:
        """Free the copy of the model. Not collective."""
        self._close_runners()
        self._shard = None
        self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _require_finite(flaws: Mapping[str, Flaw]) -> None:
    """Refuse weights that have any flaw, and name those with the worst."""
    if not flaws:
        return
    worst = max(flaws.values())
    names = [name for name, flaw in flaws.items() if flaw is worst]
    raise PydistError(f"{abbreviate(names)} has {worst.words}, so nothing was published")


def _files_of_all_writers(ballot: Ballot, topic: str) -> WrittenFiles:
    files: WrittenFiles = {}
    for writer_files in ballot.values(topic, WrittenFiles):
        files |= writer_files
    return files
